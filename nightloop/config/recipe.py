"""The training parameters. In `space`, and in a candidate's `params`, each is spelled `train.NAME`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from nightloop.config.fields import Real, Section, Whole, Word

PREFIX = "train."
Value = Any
"""A parameter's value. In a recipe it is a number or a word, and for a command it may be any JSON."""
Params = Mapping[str, Value]


class Recipe(Section):
    """How a model is trained. What is left out is as in the Q protocol: see docs/training.md."""

    optimizer: Word[Literal["muon", "adamw"]] = "muon"
    lr: Annotated[Real, Field(gt=0, le=1e30)] = 0.01
    embedding_lr: Annotated[Real, Field(gt=0, le=1e30)] = 0.02
    batch: Annotated[Whole, Field(ge=1, le=2**16)] = 2
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.7
    weight_decay: Annotated[Real, Field(ge=0, le=1e6)] = 0.0
    warmup: Annotated[Real, Field(ge=0, le=1)] = 0.02
    cooldown: Annotated[Real, Field(ge=0, le=1)] = 0.6
    positions: Word[Literal["output", "all"]] = "output"
    order: Word[Literal["random", "shuffled"]] = "random"
    growth: Annotated[Real, Field(ge=0, le=1)] = 0.0
    first_window: Annotated[Whole, Field(ge=1, le=2**20)] = 32
    decay: Word[Literal["plain", "cautious"]] = "plain"
    table_decay: Annotated[Real, Field(ge=0, le=1e6)] = 0.0
    dropout: Annotated[Real, Field(ge=0, le=0.9)] = 0.0

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Read the recipe from a candidate's parameters."""
        return cls.model_validate({name.removeprefix(PREFIX): value for name, value in params.items()})

    @property
    def params(self) -> dict[str, Value]:
        """The recipe as a candidate's parameters."""
        return {PREFIX + name: value for name, value in self.model_dump().items()}


_Q_NAMES = ("optimizer", "lr", "embedding_lr", "batch", "momentum", "weight_decay", "warmup", "cooldown")
Q_RECIPE: Params = {PREFIX + name: getattr(Recipe(), name) for name in _Q_NAMES}
"""The Q protocol's recipe. Every language model's candidate has these parameters, and may have the others."""
_NEUTRAL: Params = {name: value for name, value in Recipe().params.items() if name not in Q_RECIPE}


def identifying(params: Params) -> Params:
    """The parameters that a candidate's id is made of. A recipe is the same with or without those that are neutral."""
    is_recipe = Q_RECIPE.keys() <= params.keys() <= Q_RECIPE.keys() | _NEUTRAL.keys()
    if not is_recipe:
        return params
    return {name: value for name, value in params.items() if name in Q_RECIPE or value != _NEUTRAL[name]}
