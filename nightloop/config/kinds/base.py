"""What the `task` section of every kind provides."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

from pydantic import Field

from nightloop.config.budget import Budget
from nightloop.config.constraints import MOST_CONSTRAINTS, Bounds, Constraint, MetricName
from nightloop.config.defaults import Defaults
from nightloop.config.fields import Section, Word
from nightloop.config.objective import Objective
from nightloop.config.recipe import Params
from nightloop.config.space import Space
from nightloop.config.space_reader import read_command_space
from nightloop.config.traits import TaskTraits

Quote = Callable[[str], str]
"""Makes the user's text fit to be shown to an agent: short, and without secrets."""


class TaskSection(Section):
    """The keys under `task`, and what they mean for the rest of loop.yaml.

    A kind must define `traits`, `objective` and `submit_help`. Every command loads its section, `status` too, so it
    must import nothing slow.
    """

    traits: ClassVar[TaskTraits]
    can_be_pruned: ClassVar[bool] = False
    kind: Word[str]
    constraints: dict[MetricName, Bounds] = Field(default={}, max_length=MOST_CONSTRAINTS, exclude=True)
    """No score depends on them, so they are left out of the dump that a search records."""

    @property
    @abstractmethod
    def objective(self) -> Objective:
        """The number that the search ranks by."""

    @abstractmethod
    def submit_help(self, quote: Quote) -> str:
        """Tell an agent, in a few sentences, what to edit and what to submit."""

    def describe_data(self) -> list[str]:
        """Tell an agent, in a sentence or two, what the candidates learn from."""
        if not self.input_patterns:
            return []
        return [f"Data: {', '.join(self.input_patterns)}."]

    @property
    def constraint_list(self) -> tuple[Constraint, ...]:
        """`constraints`, each with the name of its metric."""
        return tuple(
            Constraint(metric=metric, min=bounds.min, max=bounds.max) for metric, bounds in self.constraints.items()
        )

    @property
    def default_goal(self) -> str:
        """The goal, if loop.yaml states none."""
        verb = "Maximize" if self.objective.maximize else "Minimize"
        return f"{verb} {self.objective.metric}."

    @property
    def variables(self) -> Mapping[str, str]:
        """The environment variables that loop.yaml sets for trials. Any of them may be a secret."""
        return {}

    @property
    def project_root(self) -> str | None:
        """The top folder of the user's project, from the workspace, if loop.yaml names one."""
        return None

    @property
    def project_home(self) -> str:
        """The folder in which the user's code runs, from the workspace."""
        return "."

    @property
    def input_patterns(self) -> Sequence[str]:
        """The project's files that loop.yaml declares to be data, and not code."""
        return ()

    @property
    def protected_patterns(self) -> Sequence[str]:
        """The project's files that no candidate may change."""
        return ()

    def read_space(self, written: object) -> Space:
        """Read the `space` section. `written` is None if loop.yaml has none."""
        return read_command_space(written or {})

    def check_space(self, space: Space) -> None:
        """Raise BadKeyError if this section does not fit the space."""

    def complete_budget(self, budget: Budget) -> Budget:
        """Return the budget with this kind's defaults, or raise BadKeyError if the kind cannot keep to it."""
        return budget

    def usual_params(self, defaults: Defaults) -> Params:
        """Return the parameters that a candidate has even if `space` does not name them."""
        return {}

    def with_defaults(self, defaults: Defaults) -> Self:
        """Return this section with a device's defaults in place of the keys that loop.yaml leaves out."""
        return self
