"""The `task` section for `kind: lm`, a language model that nightloop trains and scores."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nightloop.config.budget import Budget
from nightloop.config.constraints import SIZE_METRICS, Bounds
from nightloop.config.defaults import FOR_CPU, Defaults
from nightloop.config.fields import BadKeyError, Count, Name, Names, Real, Section, Whole, Word, as_list
from nightloop.config.kinds.base import Quote, TaskSection
from nightloop.config.objective import Objective
from nightloop.config.recipe import Params
from nightloop.config.space import Space
from nightloop.config.space_reader import read_recipe_space
from nightloop.config.traits import TaskTraits
from nightloop.errors import suggest

DEFAULT_TRIAL_SECONDS = 30.0
METRICS = (*SIZE_METRICS, "tokens_per_second", "seconds", Objective.metric)


class Weighted(Section):
    """One entry of `task.data`: a path or a data set's name, and its weight in the mix."""

    path: Name
    weight: Annotated[Real, Field(ge=0.01, le=1000)] = 1.0
    encoding: str | None = Field(default=None, exclude=True)
    """It is left out of the dump that a search records, where only a named data set's entry matters."""

    @field_validator("encoding")
    @classmethod
    def _require_a_text_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("there is no such encoding. Write one such as cp1252, gb18030 or utf-16") from None
        return encoding

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_path(cls, written: Any) -> Any:
        return written if isinstance(written, dict) else {"path": written}


class LmSection(TaskSection):
    """The text, the windows that are cut from it, and the models to start from."""

    traits: ClassVar[TaskTraits] = TaskTraits(
        trains_models=True,
        counts_tokens=True,
        scores_in_bits=True,
        has_test_split=True,
        edits_settings=True,
        snapshots_project=False,
        budget_is_deadline=False,
        may_ignore_seed=False,
    )

    data: Annotated[list[Weighted], BeforeValidator(as_list), Field(min_length=1)] = Field(
        default=[Weighted(path=FOR_CPU.data)]
    )
    tokenizer: Name | None = None
    text_field: str = "text"
    vocab_size: Annotated[Whole, Field(ge=257, le=2**20)] = 1024
    prefix: Annotated[Whole, Field(ge=1, le=2**19)] = 256
    output: Annotated[Whole, Field(ge=1, le=2**19)] = 256
    score_tokens: Count = 16384
    defaults: Word[Literal["auto", "q"]] = "auto"
    start: Names = Field(default=list(FOR_CPU.start))
    wiring: Name | None = None

    @field_validator("constraints")
    @classmethod
    def _require_known_metrics(cls, constraints: dict[str, Bounds]) -> dict[str, Bounds]:
        for name in constraints:
            is_a_diagnostic = "." in name  # these depend on the model's mechanisms
            if name not in METRICS and not is_a_diagnostic:
                raise BadKeyError((name,), f"a language model has no such metric. {suggest(name, METRICS)}")
        return constraints

    @property
    def context(self) -> int:
        """The number of inputs in one window, whose last token is only a target."""
        return self.prefix + self.output - 1

    @property
    def objective(self) -> Objective:
        return Objective()

    @property
    def default_goal(self) -> str:
        return "Lower the validation bits per byte."

    def submit_help(self, quote: Quote) -> str:
        return (
            "Write a setting (JSON) or a Python file with `build(vocab_size)`, and submit its path. "
            "A model that sees later tokens is rejected."
        )

    def describe_data(self) -> list[str]:
        return [
            f"Data: {', '.join(entry.path for entry in self.data)}.",
            f"Scoring reads {self.prefix} tokens, and predicts the next {self.output}. "
            f"Tokenizer: {self.tokenizer or f'BPE of {self.vocab_size} tokens'}.",
        ]

    def read_space(self, written: object) -> Space:
        return FOR_CPU.space if written is None else read_recipe_space(written)

    def complete_budget(self, budget: Budget) -> Budget:
        if budget.trial or budget.tokens:
            return budget
        return budget.model_copy(update={"trial": DEFAULT_TRIAL_SECONDS})

    def usual_params(self, defaults: Defaults) -> Params:
        return defaults.recipe

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.fill_in(data=[Weighted(path=defaults.data)], start=list(defaults.start))
