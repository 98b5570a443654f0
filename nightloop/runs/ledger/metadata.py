"""What the ledger knows about a search as a whole. It is stored in the table `facts`, a JSON value under each key."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.runs.ledger.records import InputChange, SeedUse


class ProposerState(TypedDict, total=False):
    """What the proposers remember between proposals, as JSON. Each entry is stored under its own key."""

    walk: dict[str, Any]
    """The MCMC chains, and the epoch that they belong to."""
    grid: list[Any]
    """Which grid is being searched, and how many of its points have been proposed."""
    waited: dict[str, int]
    """For each proposer of the `auto` strategy, how many of its offers in a row were passed over."""
    surrogate: dict[str, Any]
    """The Gaussian process's hyperparameters, and how many trials there were when they were fitted."""


@dataclass(frozen=True, kw_only=True)
class Rejection:
    """A submission that was turned away before it reached the queue."""

    reason: str
    note: str
    submissions: int
    """How many had reached the queue by then."""
    snapshot: str | None
    """The id, in the code store, of the table of its files, if it was code."""


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """A search's metadata. A field has its default until something is stored for it."""

    # Stored by the task, when a run opens it.
    search_id: str = ""
    """A random id, by which MLflow tells this search from others of the same name."""
    kind: str | None = None
    """`task.kind`. Older ledgers do not have it."""
    objective: Objective = field(default_factory=Objective)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    """What the scores depend on, by its key in loop.yaml. Every later run has to agree with it."""
    final_budget: float | None = None
    """The rung whose trials are ranked. It is None as long as the search has never had a ladder."""

    # Stored by a language-model task.
    data: list[Any] = field(default_factory=list)
    """`task.data` and `task.tokenizer`, as loop.yaml named them."""
    corpus: str = ""
    """The name of the folder that holds the tokenised text."""
    baselines: dict[str, float] = field(default_factory=dict)
    wiring: str | None = None
    """The label of the connectome graph, if the task has one."""
    defaults_device: str | None = None
    """The kind of device whose defaults the search began with."""
    default_recipe: dict[str, Any] | None = None
    """The recipe that was fitted to its budget and its text. It is None if the search has the Q protocol's."""
    training_tokens: int | None = None
    """The length of the training text."""

    # Stored by a command task.
    seals: str | None = None
    """The id, in the code store, of the table of the protected files' hashes."""
    parameter_names: list[str] = field(default_factory=list)
    """Every parameter that `space` has ever had."""
    bounded_from: int | None = None
    """The first trial whose outputs may be cut down."""

    # Stored by `submit`.
    last_rejection: Rejection | None = None

    # Stored by the engine.
    elapsed: float = 0.0
    """The running time over all runs, in seconds."""
    stopped: str | None = None
    """Why the last run stopped. It is None while a run goes on, and so it stays if that is killed."""
    target: float | None = None
    """loop.yaml's `target` at the last run."""
    hardware_key: str | None = None
    """Under a time budget, the kind of hardware whose trials are ranked."""
    workers: int | None = None
    """How many workers a ladder last had."""
    input_stamps: list[str] = field(default_factory=list)
    """The stamp of each version of the data and the libraries. Its index is the version."""
    input_change: InputChange | None = None
    seed_uses: dict[str, SeedUse] = field(default_factory=dict)
    """What a command's code does with the trial's seed, by the id of the code."""
    proposers: ProposerState = field(default_factory=lambda: ProposerState())
    mlflow_warning: str | None = None
    """Why MLflow is behind, while it is."""
    backup_warning: str | None = None
    """Why the ledger cannot be backed up, while that is so."""
    agent_activity: dict[str, str] | None = None
    """The `phase` that the built-in agent was last in, and the `text` for it."""


_STORED_UNDER_ANOTHER_KEY = {"defaults_device": "defaults", "parameter_names": "parameters", "hardware_key": "machine"}
_KEYS = {
    entry.name: _STORED_UNDER_ANOTHER_KEY.get(entry.name, entry.name)
    for entry in fields(Metadata)
    if entry.name != "proposers"
}
"""The stored key of each field."""


def from_stored(stored: Mapping[str, Any]) -> Metadata:
    """Build the metadata from the stored keys and their JSON values."""
    values = {name: stored[key] for name, key in _KEYS.items() if stored.get(key) is not None}
    values["proposers"] = {key: stored[key] for key in ProposerState.__annotations__ if key in stored}
    if "objective" in values:
        values["objective"] = _objective(values["objective"])
    if "input_change" in values:
        values["input_change"] = InputChange(**values["input_change"])
    if "last_rejection" in values:
        values["last_rejection"] = Rejection(**values["last_rejection"])
    if "seed_uses" in values:
        values["seed_uses"] = {code: SeedUse(**use) for code, use in values["seed_uses"].items()}
    return Metadata(**values)


def _objective(stored: Mapping[str, Any]) -> Objective:
    constraints = tuple(Constraint(**constraint) for constraint in stored.get("constraints", ()))
    return Objective(**{**stored, "constraints": constraints})


def to_stored(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn new values for some fields of `Metadata` into stored keys and their JSON values."""
    stored = {}
    for name, value in changes.items():
        if name == "proposers":
            stored.update(value)
        elif name == "seed_uses":
            stored[name] = {code: asdict(use) for code, use in value.items()}
        elif isinstance(value, Objective | InputChange | Rejection):
            stored[name] = asdict(value)
        else:
            stored[_KEYS[name]] = value
    return stored
