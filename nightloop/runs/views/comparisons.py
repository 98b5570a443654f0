"""A search's comparisons, as the terminal and the report show them."""

import json
import logging
import re
from dataclasses import asdict, dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import Any

from nightloop.config.budget import describe_rung
from nightloop.config.objective import Objective
from nightloop.config.recipe import PREFIX, Params
from nightloop.config.space import value_key
from nightloop.errors import NightloopError
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.rounding import format_with_error
from nightloop.runs.ledger.comparison import FIRST_SEED, NO_DIFFERENCE, Entry, entries_of
from nightloop.runs.ledger.history import History
from nightloop.runs.views.format import seed_warning
from nightloop.runs.views.read import SearchState, context_of, read_search
from nightloop.runs.workspace import Workspace
from nightloop.system.files import replacing

_log = logging.getLogger(__name__)

SETUP_FILE = "comparison.json"
BOUND_DIGITS = 2


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What was last asked of a comparison, which its ledger does not say. The fields' names are stored."""

    search: str
    arms: list[tuple[str, str]]
    """Each one's name and its candidate's id. The first is the one that the others are measured against."""
    seeds: int
    search_seed: int
    split: str | None
    """It is None if the comparison has only a ledger."""
    tuning_trials: int = 0
    """How many trials each arm was allowed for tuning."""
    tuned: list[str] = field(default_factory=list)
    """The parameters that those could change."""
    graphs: dict[str, str] = field(default_factory=dict)
    """The label of each graph that an arm has of its own, by its file."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The results of a comparison, as far as it has got."""

    setup: Setup
    objective: Objective
    entries: list[Entry]
    baselines: dict[str, float]
    wiring: str | None
    """The label of the task's own graph."""
    trial_seconds: float | None
    trial_tokens: int | None
    warnings: list[str]
    ended: float
    """When its last trial ended."""

    @property
    def split(self) -> str | None:
        return self.setup.split

    @property
    def budget(self) -> str | None:
        """What each trial got, in words."""
        rung = self.trial_tokens or self.trial_seconds
        return describe_rung(rung, in_tokens=bool(self.trial_tokens)) if rung else None

    @property
    def tuning(self) -> str | None:
        """How the arms were tuned, as a sentence, if they were."""
        if not self.setup.tuning_trials:
            return None
        names = ", ".join(name.removeprefix(PREFIX) for name in self.setup.tuned)
        return f"Each arm was first tuned for {self.setup.tuning_trials} trials, on another seed, over {names}."

    @property
    def shared_params(self) -> Params:
        """The parameters in which all arms agree."""
        first, *others = [entry.params for entry in self.entries if entry.params] or [{}]
        return {
            name: value
            for name, value in first.items()
            if all(name in other and value_key(other[name]) == value_key(value) for other in others)
        }

    def own_params(self, entry: Entry) -> Params:
        """An arm's parameters, but for those in which all arms agree."""
        shared = self.shared_params
        return {name: value for name, value in entry.params.items() if name not in shared}

    def conclusion(self, entry: Entry) -> str:
        """What an arm other than the first has shown, in one sentence. A null is stated as a bound."""
        first = self.entries[0].name
        if entry.verdict == "failed":
            return f"{entry.name} failed, so it cannot be ranked against {first}."
        if entry.difference is None or entry.difference_interval is None:
            return f"{entry.name} shares too few seeds with {first} to be compared."
        if entry.verdict != NO_DIFFERENCE:
            margin = (entry.difference_interval[1] - entry.difference_interval[0]) / 2
            amount = format_with_error(abs(entry.difference), margin)
            return f"{entry.name} is {entry.verdict} than {first} by {amount} {self.objective.metric}."
        if not entry.largest_gain and not entry.largest_loss:
            return f"{entry.name} scored exactly as {first} did on every seed."
        gain = format_bound(entry.largest_gain or 0)
        loss = format_bound(entry.largest_loss or 0)
        metric = self.objective.metric
        return f"{entry.name} against {first}: any gain is under {gain} {metric}, and any loss under {loss}."

    def as_json(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "metric": self.objective.metric,
            "budget": {"trial": self.trial_seconds, "tokens": self.trial_tokens},
            "tuning": {"trials": self.setup.tuning_trials, "over": self.setup.tuned} if self.tuning else None,
            "baselines": self.baselines or None,
            "wiring": self.wiring,
            "graphs": self.setup.graphs,
            "entries": [asdict(entry) for entry in self.entries],
            "conclusions": [self.conclusion(entry) for entry in self.entries[1:]],
        }


def format_bound(bound: float) -> str:
    """Write an upper bound in two digits. It is rounded up, so that it stays true."""
    rounded = Context(prec=BOUND_DIGITS, rounding=ROUND_CEILING).create_decimal(str(bound))
    return f"{rounded.normalize():f}"


def save_setup(own: Workspace, setup: Setup) -> None:
    """Keep the setup beside the ledger. `own` is the workspace under the comparison's name."""
    own.create_storage()
    with replacing(own.search / SETUP_FILE) as draft:
        draft.write_text(json.dumps(asdict(setup), indent=2), "utf-8")


def read_comparison(own: Workspace, setup: Setup | None = None) -> Comparison:
    """Read one comparison, by default as it was last asked for. `own` is the workspace under its name."""
    state = read_search(own)
    history = state.history
    setup = setup or _stored_setup(own) or _setup_from(history)
    entries = entries_of(history, setup.arms, setup.search_seed, setup.seeds)
    return Comparison(
        setup=setup,
        objective=history.objective,
        entries=[_with_counted_flops(entry, state) for entry in entries],
        baselines=state.metadata.baselines,
        wiring=state.metadata.wiring,
        trial_seconds=state.metadata.fingerprint.get("budget.trial"),
        trial_tokens=state.metadata.fingerprint.get("budget.tokens"),
        warnings=_seed_warnings(history, entries),
        ended=max((trial.ended or 0.0 for trial in history.trials.values()), default=0.0),
    )


def read_comparisons(workspace: Workspace) -> list[Comparison]:
    """The search's comparisons of two arms or more that have a score, the newest first. A damaged one is left out."""
    search = workspace.config.name
    pattern = re.escape(search[:40]) + "-compare-[0-9a-f]{8}"
    found = []
    for ledger in workspace.storage.glob(f"*/{workspace.ledger.name}"):
        if not re.fullmatch(pattern, ledger.parent.name):
            continue
        try:
            comparison = read_comparison(workspace.changed(name=ledger.parent.name))
        except NightloopError as error:
            _log.warning("The comparison %s cannot be read: %s", ledger.parent.name, error)
            continue
        is_of_this_search = comparison.setup.search in (search, "")
        if is_of_this_search and len(comparison.entries) > 1 and any(entry.seeds for entry in comparison.entries):
            found.append(comparison)
    return sorted(found, key=lambda comparison: comparison.ended, reverse=True)


def _stored_setup(own: Workspace) -> Setup | None:
    try:
        stored = json.loads((own.search / SETUP_FILE).read_text("utf-8"))
        return Setup(**stored | {"arms": [(name, candidate) for name, candidate in stored["arms"]]})
    except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
        _log.debug("The comparison %s is read from its ledger alone: %r", own.config.name, error)
        return None


def _setup_from(history: History) -> Setup:
    """As much of the setup as the trials tell. The arms are in the order in which they first ran."""
    seeds = {trial.seed for trial in history.trials.values()}
    return Setup(
        search="",
        arms=[(candidate.name, candidate.id) for candidate in history.candidates.values()],
        seeds=len(seeds),
        search_seed=min(seeds, default=FIRST_SEED) - FIRST_SEED,
        split=None,
    )


def _with_counted_flops(entry: Entry, state: SearchState) -> Entry:
    """A setting's FLOPs are known even if no trial has reported them."""
    candidate = state.history.candidates.get(entry.candidate)
    if entry.flops or candidate is None or candidate.code:
        return entry
    return replace(entry, flops=size(parse(candidate.setting), context_of(state.metadata)).flops)


def _seed_warnings(history: History, entries: list[Entry]) -> list[str]:
    """Collect the warnings about the arms' seeds, each once."""
    warnings = [seed_warning(history, entry.candidate) for entry in entries if entry.candidate in history.candidates]
    return [warning for warning in dict.fromkeys(warnings) if warning]
