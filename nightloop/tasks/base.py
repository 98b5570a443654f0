"""What a kind of task provides. The engine, the workers and the commands know a task only through these types.

A `Task` answers questions about a workspace, and is cheap to make. A run opens it, which gives a `ReadyTask`. That
writes a `Job` for each trial, and a worker hands the job to its `Runner`.

To add a kind, write these four in a new folder here, write its section of loop.yaml (config/kinds/base.py), and enter
both in config/kinds/table.py. tests/tasks/third_kind.py is a complete example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from nightloop.config.kinds.base import TaskSection
from nightloop.errors import InputError
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate, SeedUse, Trial
from nightloop.runs.views.read import SearchState
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves
from nightloop.tasks.file_chunks import FileChunk
from nightloop.tasks.resources import WorkerResources
from nightloop.training.job import Outcome, Progress, TrialBudget

SectionT = TypeVar("SectionT", bound=TaskSection)
Fingerprint = dict[str, Any]
"""The values that a search's scores depend on, as JSON, by their keys in loop.yaml."""
Report = Callable[[str], None]
"""Tells the user which slow step has begun."""
Event = Progress | FileChunk | Outcome
"""What a worker sends while it runs a job. The last is always an `Outcome`."""
RESTARTING = "restarting"
"""The phase by which a trial says that it begins again, with its whole budget."""


class NamedDesign(NamedTuple):
    """A design, and the name that its candidate gets."""

    name: str
    design: Design


class Doubt(NamedTuple):
    """A sign that the search is ranking noise, as the end of a sentence. A certain one stops the search."""

    text: str
    is_certain: bool


class StoredFile(NamedTuple):
    """A file on the engine's machine, and the SHA-256 of its content."""

    path: Path
    digest: str


class NodeFiles(Protocol):
    """The files that a cluster's node keeps for us. Each is sent at most once."""

    visit: str
    """A random id, which is new for each run on each node."""

    def folder(self) -> Path:
        """Return the node's folder in which each file that was sent lies under its digest."""

    def send(self, files: Mapping[str, Path]) -> None:
        """Put those files, which are given by their digests, into `folder()`."""

    def arrange(self, files: Mapping[str, StoredFile]) -> Path:
        """Send those files, and return a folder on the node in which they have those names."""


class Job(Protocol):
    """All that a worker needs to run one trial. It is pickled on its way there."""

    @property
    def budget(self) -> TrialBudget:
        """The trial's budget. Its worker is killed after these seconds, `budget.grace` and `extra_seconds`."""

    @property
    def extra_seconds(self) -> float:
        """The time that it may take for work that is not charged to its budget."""

    @property
    def may_be_quiet(self) -> bool:
        """Whether it may send nothing for `extra_seconds` in any phase, and not only while it is building."""

    @property
    def memory(self) -> int | None:
        """The bytes that it may take, if there is a limit."""

    @property
    def output_paths(self) -> Sequence[Path]:
        """The files and folders that it leaves. From a cluster's node they come back in chunks."""

    def relocated(self, node: NodeFiles) -> Self:
        """Send the files that it reads to a cluster's node, and return the job in that node's paths."""


class Runner(Protocol):
    """A task's side of a worker process. It loads what trials need once, and then runs one job after another."""

    def __init__(self, resources: WorkerResources) -> None: ...

    def describe_hardware(self) -> dict[str, Any]:
        """Return what is stored with each trial as its hardware."""

    def run(self, job: Any) -> Iterator[Event]:
        """Run a job of this kind of task. It has to send an event at least once in every `budget.grace`."""


class ReadyTask(ABC):
    """A task that a run has opened: its data are prepared, and it writes the job of each trial."""

    budget: TrialBudget

    @abstractmethod
    def job(self, history: History, trial: Trial, resources: WorkerResources, may_retry: bool) -> Job:
        """Write the job for a trial. With `may_retry`, the trial has another attempt if the machine spoils this one."""

    def inputs(self, fresh: bool = False) -> str:
        """Return a stamp of whatever trials read that may change during a search.

        When it changes, the ranking begins anew. Unless `fresh` is set, this has to be cheap to ask often.
        """
        return ""

    def seed_use(self, candidate: Candidate) -> SeedUse | None:
        """Return what the candidate's code does with the trial's seed, if there is any doubt that it uses it."""
        return None

    def remarks(self) -> list[str]:
        """Return what the user should hear before the first trial."""
        return []

    def warning(self, finished: Sequence[Trial]) -> str | None:
        """Return a warning about trials that have just finished. A run shows only its first."""
        return None

    def doubt(self, history: History) -> Doubt | None:
        """Return what suggests that the parameters have no way of changing a score. It is asked after each result."""
        return None

    def tidy(self, history: History) -> None:  # noqa: B027
        """Remove what finished trials no longer need. It is called after each result."""

    def close(self) -> None:  # noqa: B027
        """Remove what only running trials need. It is called when none runs any more."""


@dataclass(frozen=True, kw_only=True)
class Opening:
    """What a task is told when a run opens it."""

    metadata: Metadata
    recorded: Fingerprint
    """The fingerprint that the search is held to. It is empty while the search may still change its task."""
    trial_count: int
    split: str
    report: Report


@dataclass(frozen=True, kw_only=True)
class Opened:
    """A ready task, and what the ledger is to record about it."""

    task: ReadyTask
    fingerprint: Fingerprint = field(default_factory=dict)
    """The entries that are known only now, such as the hash of the data. The task has checked them."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """New values for fields of `Metadata`."""


class Task(ABC, Generic[SectionT]):
    """The task of one workspace. A kind must define `runner` and the abstract methods; the others have defaults."""

    runner: ClassVar[type[Runner]]

    def __init__(self, workspace: Workspace, section: SectionT) -> None:
        self.workspace = workspace
        self.section = section

    # What is searched.

    def settled(self, report: Report) -> Workspace:
        """Return the workspace with the defaults that depend on the task's data. This may be slow."""
        return self.workspace

    @abstractmethod
    def start_designs(self) -> list[NamedDesign]:
        """Return the candidates that the search starts from."""

    def moves(self, starts: Sequence[Design]) -> Moves:
        """Return the random walk's moves. By default they change the parameters in `space`."""
        config = self.workspace.config
        return Moves(config.search.locks, starts, context=0, space=config.space)

    def read_design(self, path: Path) -> Design:
        """Read a file that the user has named, with the starting parameters."""
        raise InputError(f"A search with `task.kind: {self.section.kind}` takes no file as a candidate.")

    def on_graph(self, design: Design, graph: Path) -> Design:
        """Return the design as an arm of a comparison that has that connectome in place of the task's."""
        raise InputError(f"A search with `task.kind: {self.section.kind}` runs on no connectome.")

    # What makes scores comparable.

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """Return the values under `task` that scores depend on. The budget is added for every kind."""

    def is_committed(self, history: History) -> bool:
        """Return whether the search is held to its fingerprint by now."""
        return history.counts.total() > 0

    def without_harmless_changes(self, present: Fingerprint, metadata: Metadata) -> Fingerprint:
        """Return the present fingerprint, with the recorded value wherever a change would alter no score."""
        return present

    def comparison_key(self, split: str, report: Report) -> str:
        """Return all that a comparison's scores depend on, as text.

        A comparison's folder is named by its hash. If it ever changes, the comparisons that users have are lost.
        """
        budget = self.workspace.config.budget
        return repr(
            (
                sorted(self.fingerprint().items()),
                budget.final or budget.trial,
                budget.final_tokens or budget.tokens,
                split,
            )
        )

    # A run.

    def check_inputs(self) -> None:
        """Raise InputError for anything that would keep a run from starting. Nothing may be downloaded."""

    def remark_before_run(self) -> str | None:
        """Return what a user who starts a run by hand should hear first."""
        return None

    @abstractmethod
    def open(self, opening: Opening) -> Opened:
        """Prepare what trials need. This may be slow."""

    # Submissions, in the order in which `submit` asks.

    @abstractmethod
    def read_submission(self, entry: str | None) -> NamedDesign:
        """Read what the user submits. `entry` is the name or path that they gave, if any."""

    def why_submitting_is_barred(self, search: SearchState) -> str | None:
        """Return why any submission is rejected now, even a repeat."""
        return None

    def changed_protected_files(self, metadata: Metadata) -> dict[Path, str | None]:
        """Return the protected files that are not as they were sealed, each with its digest then, if it had one."""
        return {}

    def may_fare_better(self, search: SearchState, candidate: Candidate) -> bool:
        """Return whether a candidate that has lost to this champion deserves another verdict."""
        return False

    def vet_submission(self, candidate: Candidate, history: History, entry: str | None) -> str | None:
        """Return why the candidate is rejected without a trial. Raise InputError if it is merely broken."""
        return None


def has_been_tried(history: History, candidate: Candidate) -> bool:
    """Return whether the search has run the candidate's setting or code, with any parameters."""
    return any(other.setting_id == candidate.setting_id for other in history.candidates.values())
