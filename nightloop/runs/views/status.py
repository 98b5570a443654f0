"""A search and its loop, at a glance."""

from dataclasses import asdict, dataclass
from typing import Any

from nightloop.config.constraints import Constraint
from nightloop.runs.ledger.history import History
from nightloop.runs.switch import Switch
from nightloop.runs.views.agent import AgentStatus, agent_status
from nightloop.runs.views.format import cautions
from nightloop.runs.views.leaderboard import Row, Standing, leaderboard
from nightloop.runs.views.passes import passes_of
from nightloop.runs.views.read import SearchState
from nightloop.runs.views.trial import VerdictView, verdict_view
from nightloop.runs.workspace import Workspace, service_running

ROWS_NEEDED = 20
"""The leader is looked for among so many of the leaderboard's first rows, so no more need be read."""


@dataclass(frozen=True, kw_only=True)
class WalkStatus:
    """The present epoch of the MCMC walk."""

    chains: int
    ended: int
    """How many of the chains have stopped, having found nothing new."""
    modes: dict[str, dict[str, int]]
    """For each kind of move, the number of its `steps`, and how many of those were `legal` and `accepted`."""


@dataclass(frozen=True, kw_only=True)
class RungStatus:
    """One of a ladder's budgets, and how many trials have finished at it."""

    budget: float
    trials: int


@dataclass(frozen=True, kw_only=True)
class LoopStatus:
    """The background loop. Times are seconds since the epoch, and whatever has no value is None."""

    why: str | None
    """Why the loop is off."""
    boot: str | None
    """The service manager that starts it after a reboot."""
    next_tick: float | None
    spent: float | None
    owner: str | None
    """The conversation that the stop hook keeps going."""
    hook_fired: float | None
    hook_released: float | None
    """When the hook last let the agent stop."""
    release_reason: str | None
    service: bool
    """Whether the service is running."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """How far a search is, and who leads. Its fields are the keys of `status --json`."""

    name: str
    goal: str
    enabled: bool
    running: bool
    rounds: int
    promotions: int
    trials: dict[str, int]
    """How many there are in each state."""
    rungs: list[RungStatus]
    """Shortest first. A search that never had a ladder has none."""
    imported: int
    constraints: tuple[Constraint, ...]
    elapsed: float
    stopped: str | None
    baselines: dict[str, float] | None
    champion: Row | None
    leader: Row | None
    last_verdict: VerdictView | None
    walk: WalkStatus | None
    target: float | None
    passes: float | None
    """Over the training text, in a trial of the champion."""
    wiring: str | None
    warnings: dict[str, str]
    """By their subject. JSON has only the sentences."""
    loop: LoopStatus
    agent: AgentStatus | None
    """The built-in one."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "last_verdict": self.last_verdict and self.last_verdict.as_json(),
            "warnings": list(self.warnings.values()),
        }


def status_of(workspace: Workspace, search: SearchState, switch: Switch) -> Status:
    config = workspace.config
    history = search.history
    rows = leaderboard(history, top=ROWS_NEEDED)
    agent = agent_status(workspace)
    rounds = switch.rounds if is_the_loops_search(workspace, switch) else 0
    champion = next((row for row in rows if row.champion), None)
    return Status(
        name=config.name,
        goal=config.goal,
        enabled=switch.enabled,
        running=search.running,
        rounds=agent.rounds if agent else rounds,
        promotions=history.promotions,
        trials=search.trials_by_state,
        rungs=_rungs(history),
        imported=search.imported,
        constraints=history.objective.constraints,
        elapsed=search.metadata.elapsed,
        stopped=search.why_stopped,
        baselines=search.metadata.baselines or None,
        champion=champion,
        leader=next((row for row in rows if row.standing is Standing.LEADER), None),
        last_verdict=_last_verdict(history),
        walk=_walk_status(search),
        target=config.target,
        passes=passes_of(search, champion.candidate) if champion else None,
        wiring=search.metadata.wiring,
        warnings=_warnings(search),
        loop=_loop_status(workspace, switch),
        agent=agent,
    )


def is_the_loops_search(workspace: Workspace, switch: Switch) -> bool:
    """Whether the switch's rounds and spend belong to this search. A workspace has one switch for all its searches."""
    return switch.ledger == str(workspace.ledger)


def _rungs(history: History) -> list[RungStatus]:
    return [RungStatus(budget=rung, trials=history.finished_by_budget[rung]) for rung in history.rungs]


def _last_verdict(history: History) -> VerdictView | None:
    if not history.verdicts:
        return None
    return verdict_view(history, history.verdicts[-1])


def _warnings(search: SearchState) -> dict[str, str]:
    upkeep = {"MLflow": search.metadata.mlflow_warning, "Backup": search.metadata.backup_warning}
    return {subject: warning for subject, warning in upkeep.items() if warning} | cautions(search.history)


def _walk_status(search: SearchState) -> WalkStatus | None:
    walk = search.metadata.proposers.get("walk")
    if walk is None:
        return None
    return WalkStatus(
        chains=len(walk["chains"]),
        ended=len([chain for chain in walk["chains"] if chain["ended"]]),
        modes=dict(sorted(walk["modes"].items())),
    )


def _loop_status(workspace: Workspace, switch: Switch) -> LoopStatus:
    return LoopStatus(
        why=switch.why or None,
        boot=switch.boot or None,
        next_tick=switch.next_tick or None,
        spent=switch.spent or None,
        owner=switch.owner or None,
        hook_fired=switch.hook_fired or None,
        hook_released=switch.hook_released or None,
        release_reason=switch.release_reason or None,
        service=service_running(workspace.root),
    )
