"""The table of mechanisms, by the `type` that names them in a setting."""

from nightloop.models.specs.attention import Attention
from nightloop.models.specs.base import Mechanism
from nightloop.models.specs.compressed import Csa, Hca, SlidingAttention
from nightloop.models.specs.elman import Elman
from nightloop.models.specs.fly import Brain, Connectome, MushroomBody
from nightloop.models.specs.kda import Kda
from nightloop.models.specs.mamba import Mamba
from nightloop.models.specs.microtubule import Coherence, GlobalWorkspace, MtAttention, MtLnn
from nightloop.models.specs.mla import Mla
from nightloop.models.specs.mlp import Mlp, MlpCell, Moe
from nightloop.models.specs.over_encoding import OverEncoding

MECHANISMS: dict[str, Mechanism] = {
    "attention": Attention(),
    "sliding_attention": SlidingAttention(),
    "mla": Mla(),
    "kda": Kda(),
    "mamba": Mamba(),
    "csa": Csa(),
    "hca": Hca(),
    "mt_attention": MtAttention(),
    "mlp": Mlp(),
    "moe": Moe(),
    "mt_lnn": MtLnn(),
    "mushroom_body": MushroomBody(),
    "elman": Elman(),
    "over-encoding": OverEncoding(),
    "connectome": Connectome(),
    "workspace": GlobalWorkspace(),
    "coherence": Coherence(),
    "brain": Brain(),
}
OPERATIONS = tuple(name for name, spec in MECHANISMS.items() if spec.slot == "operation")
CELLS = {name: spec for name, spec in MECHANISMS.items() if spec.slot == "cell"} | {"mlp": MlpCell()}
"""What a time_loop's body may hold. One that can also stand elsewhere has the same fields in both places."""


def mechanisms_in(*slots: str) -> dict[str, Mechanism]:
    """Find the mechanisms that fit one of these slots, by their types."""
    return {name: spec for name, spec in [*MECHANISMS.items(), *CELLS.items()] if spec.slot in slots}
