"""The defaults of an `lm` search on each device. In one trial, a GPU reads what a core would in hours."""

from collections.abc import Mapping
from dataclasses import dataclass

from nightloop.config.recipe import Params
from nightloop.config.space import DEFAULT_RECIPE, DEFAULT_SPACE, Choices, Range, Space

Sizes = Mapping[str, tuple[int, ...]]
"""By field, the values that the walk may give it beyond those of its own domain."""


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What stands in for `task.data`, `task.start`, the recipe and `space` where loop.yaml leaves them out."""

    device: str
    """The name under which the ledger records the choice."""
    data: str
    start: tuple[str, ...]
    recipe: Params
    space: Space
    larger_sizes: Sizes


FOR_CPU = Defaults(
    device="cpu",
    data="builtin",
    start=("q",),
    recipe=DEFAULT_RECIPE,
    space=DEFAULT_SPACE,
    larger_sizes={},
)
FOR_GPU = Defaults(
    device="gpu",
    data="builtin-large",
    start=("gpu", "q"),
    recipe={**DEFAULT_RECIPE, "train.batch": 32, "train.lr": 8e-3, "train.momentum": 0.9, "train.weight_decay": 0.05},
    space={
        "train.lr": Range(1e-3, 2.5e-2, log=True),
        "train.embedding_lr": Range(4e-3, 6e-2, log=True),
        "train.batch": Choices((16, 32, 64, 128, 256)),
        "train.momentum": Range(0.7, 0.97),
        "train.weight_decay": Range(5e-3, 0.3, log=True),
    },
    larger_sizes={
        "root.d_model": (384, 512, 768),
        "layer_loop.iteration": (12,),
        "mlp.hidden_dim": (1024, 1536, 2048),
        "moe.hidden_dim": (384, 512),
    },
)
BY_DEVICE = {defaults.device: defaults for defaults in (FOR_CPU, FOR_GPU)}
