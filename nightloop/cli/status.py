"""The command that shows a search and its loop at a glance."""

import time

import typer

from nightloop.cli.output import AsJson, clock_time, print_facts, print_json, print_table, say
from nightloop.cli.rounds import agent_facts
from nightloop.config.loop_yaml import Config
from nightloop.runs import switch as switches
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import State
from nightloop.runs.switch import Switch
from nightloop.runs.views.format import (
    constrained_measures,
    describe_constraints,
    describe_score,
    describe_verdict,
    format_scores,
)
from nightloop.runs.views.leaderboard import Row
from nightloop.runs.views.passes import describe_passes
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.views.scores import ScoreWriter, at_rung, format_gap
from nightloop.runs.views.status import ROWS_NEEDED, Status, WalkStatus, is_the_loops_search, status_of
from nightloop.runs.workspace import open_workspace
from nightloop.search.verdicts.target import effective_target
from nightloop.units import format_duration

commands = typer.Typer()


@commands.command("status")
def print_status(context: typer.Context, as_json: AsJson = False) -> None:
    """Show whether it is running, how far it is, and who leads."""
    workspace = open_workspace(context.obj)
    search = read_search(workspace, top=ROWS_NEEDED)
    switch = switches.read(workspace.root)
    status = status_of(workspace, search, switch)
    if as_json:
        print_json(status.as_json())
        return
    facts = _search_facts(status, workspace.config, search.history)
    if workspace.config.budget.is_ladder:
        facts["Ladder"] = _ladder_line(workspace.config, search)
    facts |= status.warnings
    if is_the_loops_search(workspace, switch):
        if switch.enabled:
            facts["Reboot"] = switch.boot_note
        facts |= _agent_facts(switch)
    if status.agent:
        facts |= agent_facts(status.agent, workspace.config.loop)
    print_facts(facts)
    if status.walk and status.walk.modes:
        _print_modes(status.walk)


def _search_facts(status: Status, config: Config, history: History) -> dict[str, object]:
    walk = status.walk
    return {
        "Search": f"{status.name}, {_search_line(status)}",
        "Loop": _loop_line(status),
        "Goal": status.goal,
        "Constraints": describe_constraints(history) or None,
        "Wiring": status.wiring,
        "Champion": status.champion and _candidate_line(history, status.champion),
        "Leader": status.leader and _candidate_line(history, status.leader),
        "Verdict": status.last_verdict and describe_verdict(history, status.last_verdict),
        "Target": _target_line(config, history, status.champion),
        "Baselines": status.baselines and format_scores(status.baselines),
        "Text": status.passes and f"{describe_passes(status.passes)}, in a trial of the champion",
        "Trials": ", ".join(f"{count} {state}" for state, count in status.trials.items() if count) or "none",
        "Rungs": ", ".join(f"{rung.trials} at {history.describe_budget(rung.budget)}" for rung in status.rungs) or None,
        "Imported": f"{status.imported:,} trials, which only guide the proposers" if status.imported else None,
        "In flight": _running_trials(history),
        "Time": format_duration(int(status.elapsed)),
        "Left": _budget_left(config, history.finished, status.elapsed),
        "Chains": walk and f"{walk.chains}, of which {walk.ended} ended, having found nothing new",
    }


def _search_line(status: Status) -> str:
    if status.running:
        return "running"
    if status.stopped:
        return f"stopped: {status.stopped}"
    if status.enabled:
        return "starting"
    return "not started: try `nightloop run`"


def _loop_line(status: Status) -> str:
    loop = status.loop
    if not status.enabled:
        return f"off: {loop.why}"
    if not loop.service:
        return "on, but its service is not running: try `nightloop resume`"
    if loop.next_tick and loop.next_tick > time.time():
        return f"on, next tick at {clock_time(loop.next_tick)}"
    return "on"


def _candidate_line(history: History, row: Row) -> str:
    line = f"{row.name} ({row.candidate}), {describe_score(history, row)}"
    measures = {name: value for name, value in constrained_measures(history, row).items() if value is not None}
    return f"{line}, with {ScoreWriter(history).of_metrics(measures)}" if measures else line


def _running_trials(history: History) -> str | None:
    running = [trial for trial in history.trials.values() if trial.state is State.RUNNING]
    names = [
        f"{history.candidates[trial.candidate].name}{at_rung(history, trial.budget)} ({trial.proposer})"
        for trial in running
    ]
    return ", ".join(names) or None


def _ladder_line(config: Config, search: SearchState) -> str:
    from nightloop.orchestrator.commands.forecast import describe_ladder

    return describe_ladder(config, search.history, search.metadata)


def _target_line(config: Config, history: History, champion: Row | None) -> str | None:
    if config.target is None:
        return None
    if champion is None or not champion.standing.is_ranked:
        return f"{config.target:g}"
    target = effective_target(history, config.target)
    distance = config.objective.loss(champion.score - target)
    progress = "which the champion's figure meets"
    if distance > 0:
        progress = f"{format_gap(distance, champion)} to go"
    if target == config.target:
        return f"{target:g}, {progress}"
    return f"{target:.4g}, {progress}. The change of inputs alone met {config.target:g}; edit `target` to set another"


def _budget_left(config: Config, finished_trials: int, elapsed: float) -> str | None:
    budget = config.budget
    parts = []
    if budget.trials:
        trials_left = max(0, budget.trials - finished_trials)
        parts.append(f"{trials_left} of {budget.trials} trials")
    if budget.total:
        seconds_left = int(max(0, budget.total - elapsed))
        parts.append(f"{format_duration(seconds_left)} of {format_duration(budget.total)}")
    return ", ".join(parts) or None


def _agent_facts(switch: Switch) -> dict[str, object]:
    has_an_agent = switch.headless or switch.owner or switch.attach or switch.hook_fired
    if not has_an_agent:
        return {}
    rounds = f"{switch.rounds} of {switch.max_rounds}"
    if switch.spent:
        rounds += f", ${switch.spent:.2f} of ${switch.max_spend:g}"
    facts: dict[str, object] = {}
    if switch.enabled:
        facts["Agent"] = _agent_line(switch)
    facts["Rounds"] = rounds
    facts["Hook"] = "has never fired"
    if switch.hook_fired:
        facts["Hook"] = f"last fired at {clock_time(switch.hook_fired)}"
    if switch.hook_released:
        facts["Let stop"] = f"at {clock_time(switch.hook_released)}: {switch.release_reason}"
    return facts


def _agent_line(switch: Switch) -> str:
    if switch.retired:
        return switch.retired
    if switch.owner:
        return f"attached to {switch.owner}"
    if switch.attach:
        return f"waiting for {switch.attach} to stop"
    if switch.not_before > time.time():
        return f"failed {switch.failures} in a row; next try at {clock_time(switch.not_before)}. See `nightloop logs`"
    return "working" if switch.token else "idle"


def _print_modes(walk: WalkStatus) -> None:
    rows = []
    for mode, counts in walk.modes.items():
        acceptance = counts["accepted"] / counts["steps"]
        rows.append([mode, counts["steps"], counts["legal"], counts["accepted"], f"{acceptance:.0%}"])
    say()
    print_table(["mode", ">steps", ">legal", ">accepted", ">of steps"], rows)
