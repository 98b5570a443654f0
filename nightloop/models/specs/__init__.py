"""The table of mechanisms, by the `type` that names them in a setting."""

from nightloop.models.specs.attention import Attention
from nightloop.models.specs.base import Mechanism
from nightloop.models.specs.elman import Elman
from nightloop.models.specs.mlp import Mlp

MECHANISMS: dict[str, Mechanism] = {"attention": Attention(), "mlp": Mlp(), "elman": Elman()}
