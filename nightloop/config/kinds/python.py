"""The `task` section for `kind: python`, a function of the user's that returns its own score."""

import sys
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from nightloop.config.budget import Budget
from nightloop.config.fields import BadKeyError, Name
from nightloop.config.kinds.command import CommandSection, ProjectSection
from nightloop.config.traits import TaskTraits

DEFAULT_METRIC = "score"
IMPORT_SECONDS = 600.0
"""The default of `budget.build`. A module may load a data set as it is imported."""


class PythonSection(ProjectSection):
    """The function, and where it runs."""

    traits: ClassVar[TaskTraits] = replace(ProjectSection.traits, seeds_generators=True)

    call: str
    metric: Annotated[str, Field(min_length=1, max_length=200)] = DEFAULT_METRIC
    home: Name = "."
    pickled: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """Where the code store has the function, if `optimize` was given it. Then `call` is only its name."""

    @field_validator("call")
    @classmethod
    def _require_a_module_and_a_name(cls, written: str) -> str:
        path, _, name = written.strip().rpartition(":")
        module = path.removeprefix("./").removesuffix(".py").replace("/", ".")
        is_module = all(part.replace("-", "_").isidentifier() for part in module.split("."))
        if not (is_module and all(map(str.isidentifier, name.split(".")))):
            raise ValueError(f"{written[:80]!r} names no function. Write MODULE:FUNCTION, such as train:objective")
        return f"{module}:{name}"

    @property
    def command(self) -> CommandSection:
        """Its words are never run. They say which Python and which module to watch, and that the seed is passed."""
        shared = {key: getattr(self, key) for key in ProjectSection.model_fields}
        words = [sys.executable, self.call.partition(":")[0], "{seed}"]
        return CommandSection.model_construct(**shared, run=words, check_parameters=False)

    @property
    def entry_point(self) -> str:
        return self.call

    @property
    def project_home(self) -> str:
        return self.home

    def complete_budget(self, budget: Budget) -> Budget:
        if budget.final:
            cause = "a function is not told its budget, so a longer trial would do the same"
            raise BadKeyError(("final",), f"{cause}. Remove it, or run a command that reads {{budget}}")
        return super().complete_budget(budget).fill_in(build=IMPORT_SECONDS)
