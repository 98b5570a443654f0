"""The task of a search over the user's own function."""

from dataclasses import replace
from typing import Any

from nightloop.config.kinds.python import PythonSection
from nightloop.config.recipe import Params
from nightloop.errors import InputError
from nightloop.runs.code.model_file import checked_source
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate, SeedUse, Trial
from nightloop.runs.workspace import Workspace
from nightloop.tasks.base import Fingerprint, NamedDesign, Report
from nightloop.tasks.command.deadline import is_raised
from nightloop.tasks.command.job import SETUP_SECONDS
from nightloop.tasks.command.ready import ReadyCommand
from nightloop.tasks.command.task import CommandTask
from nightloop.tasks.python.job import PythonJob
from nightloop.tasks.python.runner import PythonRunner
from nightloop.tasks.python.stored_function import PYTHON, StoredFunction
from nightloop.tasks.resources import WorkerResources

_LONGEST_NAME = 39


class PythonTask(CommandTask):
    """Its candidates are snapshots of the project's code with parameters, and its score is what a function returns."""

    runner = PythonRunner

    def __init__(self, workspace: Workspace, section: PythonSection) -> None:
        super().__init__(workspace, section.command)
        self._function = section

    def start_designs(self) -> list[NamedDesign]:
        return [self._renamed(start) for start in super().start_designs()]

    def fingerprint(self) -> Fingerprint:
        keys = ["pickled" if self._function.pickled else "call", "metric", "direction", "protect", "root"]
        return {f"task.{key}": getattr(self._function, key) for key in keys}

    def without_harmless_changes(self, present: Fingerprint, metadata: Metadata) -> Fingerprint:
        """A function is not told its deadline, so a later one changes no score."""
        recorded = metadata.fingerprint["budget.trial"]
        if is_raised(recorded, present["budget.trial"]):
            return present | {"budget.trial": recorded}
        return present

    def comparison_key(self, split: str, report: Report) -> str:
        budget = self.workspace.config.budget
        return repr((sorted(self.fingerprint().items()), budget.trial, sorted(self.section.env.items())))

    def check_inputs(self) -> None:
        home = self.workspace.root / self._function.home
        if not home.is_dir():
            raise self.workspace.file.error(("task", "home"), f"there is no folder {home}. Check the path.")
        source = home / f"{self._module.replace('.', '/')}.py"
        if not self._function.pickled and source.is_file():
            checked_source(source.read_bytes(), source)
        super().check_inputs()

    def remark_before_run(self) -> str | None:
        return None if self._function.pickled else super().remark_before_run()

    def read_submission(self, entry: str | None) -> NamedDesign:
        if entry:
            raise InputError("This search calls a function, so it takes no file. Leave the path out.")
        if self._function.pickled:  # no edit in the working tree would reach it
            return self.start_designs()[0]
        return self._renamed(super().read_submission(None))

    def _ready(self, seals: str, bounded_from: int) -> "ReadyFunction":
        return ReadyFunction(self.workspace, self._function, seals, bounded_from)

    @property
    def _module(self) -> str:
        return self._function.call.partition(":")[0]

    def _renamed(self, named: NamedDesign) -> NamedDesign:
        return named._replace(name=self._function.call.partition(":")[2][:_LONGEST_NAME])


class ReadyFunction(ReadyCommand):
    """Writes the jobs of a function's trials."""

    def __init__(self, workspace: Workspace, section: PythonSection, seals: str, bounded_from: int) -> None:
        self._call = section.call
        self._stored = StoredFunction.read(workspace.store, section.pickled) if section.pickled else None
        if self._stored and self._stored.python != PYTHON:
            raise InputError(f"This search's function was stored by Python {self._stored.python}. Run it with that.")
        super().__init__(workspace, section.command, seals, bounded_from)

    def job(self, history: History, trial: Trial, resources: WorkerResources, may_retry: bool) -> PythonJob:
        workspace = self._workspace
        job = super().job(history, trial, resources, may_retry)
        import_seconds = workspace.config.budget.build
        environment = self._environment_for(resources)  # an interpreter outlives its trial, so this names none
        return PythonJob(
            **vars(replace(job, environment=environment, extra_seconds=SETUP_SECONDS + import_seconds)),
            call=self._call,
            stored=self._stored,
            arguments=_nested_like(workspace.file.content.get("space") or {}, job.params),
            import_seconds=import_seconds,
            inputs=history.inputs,
        )

    def seed_use(self, candidate: Candidate) -> SeedUse:
        return SeedUse() if self._stored else super().seed_use(candidate)  # a pickle has no source to read


def _nested_like(written: dict[str, Any], params: Params) -> dict[str, Any]:
    """Return the parameters under the keys that `space` is written with: `a.b` as one name, or as `b` inside `a`."""
    nested = dict(params)
    for key, entry in written.items():
        if key in params or not isinstance(entry, dict):
            continue
        inner = [name for name in params if name.startswith(f"{key}.") and name not in written]
        if inner:
            nested[key] = _nested_like(entry, {name.removeprefix(f"{key}."): nested.pop(name) for name in inner})
    return nested
