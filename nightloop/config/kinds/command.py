"""The `task` section for `kind: command`, a program of the user's that reports its own score."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from nightloop.config.budget import Budget
from nightloop.config.fields import BadKeyError, Name, Names, Word, as_list
from nightloop.config.kinds.base import Quote, TaskSection
from nightloop.config.objective import Objective
from nightloop.config.pattern import ScorePattern
from nightloop.config.placeholders import check_placeholders, read_words
from nightloop.config.space import Space
from nightloop.config.traits import TaskTraits
from nightloop.config.wandb.layout import Layout, check_layout, read_layout

LEAST_GRACE_SECONDS = 15.0
GRACE_SHARE = 0.25
"""The default grace, as a share of the trial's budget."""
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]


class ProjectSection(TaskSection):
    """What a command and a function share: code in the user's project, which reports its own score."""

    traits: ClassVar[TaskTraits] = TaskTraits(
        trains_models=False,
        counts_tokens=False,
        scores_in_bits=False,
        has_test_split=False,
        edits_settings=False,
        snapshots_project=True,
        budget_is_deadline=True,
        may_ignore_seed=True,
    )

    metric: Annotated[str, Field(min_length=1, max_length=200)]
    direction: Word[Literal["minimize", "maximize"]]
    protect: Names = Field(default=[])
    inputs: Annotated[list[Name], BeforeValidator(as_list)] = Field(default=[], exclude=True)
    """No score depends on it, so it is left out of the dump that names a comparison."""
    env: dict[VariableName, str] = Field(default={})
    deterministic: bool = False
    root: str | None = None

    @property
    @abstractmethod
    def command(self) -> "CommandSection":
        """The command that it comes to."""

    @property
    @abstractmethod
    def entry_point(self) -> str:
        """What a trial runs, as loop.yaml has it."""

    @property
    def objective(self) -> Objective:
        return Objective(
            metric=self.metric,
            maximize=self.direction == "maximize",
            self_reported=True,
            exact=self.deterministic,
        )

    @property
    def variables(self) -> Mapping[str, str]:
        return self.env

    @property
    def project_root(self) -> str | None:
        return self.root

    @property
    def input_patterns(self) -> Sequence[str]:
        return self.inputs

    @property
    def protected_patterns(self) -> Sequence[str]:
        return self.protect

    def submit_help(self, quote: Quote) -> str:
        sentences = [
            f"Edit the code that `{quote(self.entry_point)}` runs, and submit the working tree, with no path.",
            "Your edits stay there whatever the verdict.",
        ]
        if self.protect:
            sentences.append(f"Never change {quote(', '.join(self.protect))}.")
        return " ".join(sentences)

    def complete_budget(self, budget: Budget) -> Budget:
        if budget.tokens:
            raise BadKeyError(("tokens",), "a command's tokens cannot be counted. Write `trial: 10m`, or nothing")
        if budget.final_tokens:
            raise BadKeyError(("final_tokens",), "a command's tokens cannot be counted. Write `final` and a time")
        return budget.fill_in(grace=grace_at(budget, budget.trial))


def grace_at(budget: Budget, rung: float | None) -> float:
    """For how many seconds a command may overrun that budget."""
    if "grace" in budget.model_fields_set:
        return budget.grace
    return max(LEAST_GRACE_SECONDS, GRACE_SHARE * (rung or 0))


class CommandSection(ProjectSection):
    """The command line, and where its score is read from."""

    can_be_pruned: ClassVar[bool] = True

    run: Annotated[list[str], BeforeValidator(read_words), Field(min_length=1)]
    pattern: ScorePattern | None = Field(default=None, exclude_if=lambda pattern: pattern is None)
    """While unset it is left out of the dump that names a comparison, so earlier comparisons keep their names."""
    result: str | None = None
    wandb: Annotated[Layout | None, BeforeValidator(read_layout)] = Field(
        default=None, exclude_if=lambda layout: layout is None
    )
    """Unless it is None, a trial gets what `wandb agent` would give it. `true` is the empty layout."""
    check_parameters: bool = Field(default=True, exclude=True)
    """Whether the search stops when its parameters evidently reach nothing."""

    @field_validator("result")
    @classmethod
    def _require_a_path_in_the_trials_folder(cls, result: str) -> str:
        path = Path(result)
        if path.is_absolute() or ".." in path.parts or not path.name:
            raise ValueError("parallel trials would share that file. Give a path below the folder that they run in")
        return result

    @property
    def command(self) -> Self:
        return self

    @property
    def entry_point(self) -> str:
        return " ".join(self.run)

    def check_space(self, space: Space) -> None:
        check_placeholders(self.run, space, allows_macros=self.wandb is not None)
        check_layout(self.wandb or {}, space)
