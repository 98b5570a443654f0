"""Looking at a search, running or not."""

import difflib
import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from nightloop.cli.output import AsJson, compact, format_scores, print_facts, print_json, print_table, say
from nightloop.runs import leaderboard as ranking
from nightloop.runs.history import History
from nightloop.runs.leaderboard import Row, Snapshot, Standing, snapshot
from nightloop.runs.recipe import PREFIX
from nightloop.runs.records import Candidate, Ruling, State, Trial, Verdict
from nightloop.runs.units import format_duration
from nightloop.runs.workspace import open_workspace

commands = typer.Typer()
TOP = 20


@commands.command()
def status(context: typer.Context, as_json: AsJson = False) -> None:
    """Whether the search is running, how far it is, and who leads."""
    workspace = open_workspace(context.obj)
    config, search = workspace.config, snapshot(workspace)
    history, top = search.history, ranking.leaderboard(search.history, top=TOP)
    champion, leader = next(iter(top), None), next((row for row in top if row.standing is Standing.LEADER), None)
    last, walk = history.verdicts[-1] if history.verdicts else None, _walk(search)
    counts, elapsed = ({state.value: search.history.counts[state] for state in State}, search.facts.get("elapsed", 0))
    stopped = None if search.running or not search.history.trials else search.facts.get("stopped") or "it was killed"
    if as_json:
        report = {"name": config.name, "goal": config.goal, "enabled": False, "running": search.running, "rounds": 0}
        report |= {"promotions": history.promotions, "trials": counts, "elapsed": elapsed}
        report |= {"stopped": stopped, "baselines": search.facts.get("baselines")}
        report |= {"champion": champion and asdict(champion), "leader": leader and asdict(leader)}
        return print_json(report | {"last_verdict": last and _verdict_json(history, last), "walk": walk})
    idle = f"stopped: {stopped}" if stopped else "not started: try `nightloop run`"
    total = f" of {format_duration(config.budget.total)}" if config.budget.total else ""
    print_facts(
        {
            "Search": f"{config.name}, {'running' if search.running else idle}",
            "Goal": config.goal,
            "Champion": champion and f"{champion.name} ({champion.candidate}), {_score(champion)}",
            "Leader": leader and f"{leader.name} ({leader.candidate}), {_score(leader)}",
            "Verdict": last and verdict_line(history, last),
            "Target": config.target,
            "Baselines": format_scores(search.facts.get("baselines", {})) or None,
            "Trials": ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none",
            "Time": format_duration(int(elapsed)) + total,
            "Chains": walk and f"{walk['chains']}, of which {walk['ended']} ended, having found nothing new",
        }
    )
    if walk and walk["modes"]:
        say()
        cells = [
            [mode, *tally.values(), f"{tally['accepted'] / tally['steps']:.0%}"]
            for mode, tally in walk["modes"].items()
        ]
        print_table(["mode", ">steps", ">legal", ">accepted", ">of steps"], cells)
    return None


def _walk(search: Snapshot) -> dict[str, Any] | None:
    """The exact walk's present epoch."""
    if (state := search.facts.get("walk")) is None:
        return None
    ended = sum(chain["ended"] for chain in state["chains"])
    return {"chains": len(state["chains"]), "ended": ended, "modes": dict(sorted(state["modes"].items()))}


@commands.command()
def leaderboard(
    context: typer.Context,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the best N (a table has 20).")] = None,
    as_json: AsJson = False,
) -> None:
    """The champion, then the other candidates by their mean bits per byte."""
    search = snapshot(open_workspace(context.obj))
    if as_json:
        print_json([asdict(row) for row in ranking.leaderboard(search.history, top)])
    else:
        print_leaderboard(search, top or TOP)


def print_leaderboard(search: Snapshot, top: int) -> None:
    rows = ranking.leaderboard(search.history, top)
    if not rows:
        return say("No trial has a score yet.")
    cells = [
        [
            rank,
            row.candidate[:8],
            row.name,
            f"{row.score:.4f}",
            row.interval and f"±{row.interval[1] - row.score:.3f}",
            f"{row.seeds} of {row.seeds + row.failed_seeds}" if row.failed_seeds else row.seeds,
            compact(row.parameters),
            compact(row.tokens_per_second),
            row.standing,
        ]
        for rank, row in enumerate(rows, 1)
    ]
    print_table([">#", "candidate", "name", ">bits/byte", ">95%", ">seeds", ">size", ">tokens/s", "standing"], cells)
    baselines = format_scores(search.facts["baselines"])
    return say(
        f"Count baselines: {baselines}. Showing {len(rows)} of {len(ranking.in_order(search.history))} candidates."
    )


@commands.command()
def trials(context: typer.Context, as_json: AsJson = False) -> None:
    """Every trial, in order of creation."""
    history = snapshot(open_workspace(context.obj)).history
    if as_json:
        print_json([_trial_json(history, trial) for trial in history.trials.values()])
    elif history.trials:
        _print_trials(history, list(history.trials.values()))
    else:
        say("No trials yet: try `nightloop run`.")


@commands.command()
def verdicts(context: typer.Context, as_json: AsJson = False) -> None:
    """Every challenge to the champion, with the reason for its verdict."""
    history = snapshot(open_workspace(context.obj)).history
    if as_json:
        return print_json([_verdict_json(history, verdict) for verdict in history.verdicts])
    return say("\n".join(verdict_line(history, verdict) for verdict in history.verdicts) or "No verdicts yet.")


def verdict_line(history: History, verdict: Verdict) -> str:
    challenger = history.candidates[verdict.challenger].name
    if verdict.champion is None:
        return f"{challenger} is the first champion: {verdict.reason}."
    champion = history.candidates[verdict.champion].name
    if verdict.ruling is Ruling.OPEN:
        return f"{challenger} is challenging {champion}: undecided at pair {len(verdict.seeds)}."
    words = {"better": "replaces", "worse": "is worse than", "tie": "is not proven better than", "failed": "loses to"}
    return f"{challenger} {words[verdict.ruling]} {champion}: {verdict.reason}."


def _verdict_json(history: History, verdict: Verdict) -> dict[str, Any]:
    report = asdict(verdict)
    ruling = report.pop("ruling")
    return report | {"verdict": ruling, "name": history.candidates[verdict.challenger].name}


@commands.command()
def show(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="ID", help="An id or its start, a name, or `champion`.")],
    as_json: AsJson = False,
) -> None:
    """One candidate: its trials, its lineage, and how it differs from its parent."""
    history = snapshot(open_workspace(context.obj)).history
    candidate = history.find(name)
    lineage, own = history.lineage(candidate), history.trials_of(candidate.id)
    row = ranking.row(history, candidate)
    met = [verdict for verdict in history.verdicts if candidate.id in (verdict.challenger, verdict.champion)]
    diff = _diff(lineage[-2], candidate) if candidate.parent else []
    if as_json:
        report = asdict(candidate) | (asdict(row) if row else {"candidate": candidate.id, "score": None})
        report["lineage"] = [{"candidate": step.id, "name": step.name, "edit": step.edit} for step in lineage]
        report["verdicts"] = [_verdict_json(history, verdict) for verdict in met]
        return print_json(report | {"diff": diff, "trials": [_trial_json(history, trial) for trial in own]})
    print_facts(
        {
            "Candidate": f"{candidate.name} ({candidate.id}){', the champion' if row and row.champion else ''}",
            "Score": _score(row) if row else "none",
            "Size": f"{candidate.parameters:,} parameters",
            "Recipe": ", ".join(f"{name.removeprefix(PREFIX)} {value}" for name, value in candidate.params.items()),
            "Setting": json.dumps(candidate.setting),
        }
    )
    say("\nTrials", style="bold")
    _print_trials(history, own)
    if met:
        say("\nVerdicts", style="bold")
        say("\n".join(verdict_line(history, verdict) for verdict in met))
    say("\nLineage", style="bold")
    scores = [history.mean(step.id) for step in lineage]
    cells = [[s.name, s.proposer, score and f"{score:.4f}", s.edit] for s, score in zip(lineage, scores, strict=True)]
    print_table(["name", "proposer", ">bits/byte", "edit"], cells)
    if diff:
        say(f"\nChanges from {lineage[-2].name}", style="bold")
    for line in diff:
        say(line, style={"+": "green", "-": "red", "@": "dim"}.get(line[0]))
    return None


def _score(row: Row) -> str:
    spread = f" ± {row.interval[1] - row.score:.3f}" if row.interval else ""
    seeds = f"{row.seeds}{' fresh' * (row.standing is Standing.CHAMPION)} seed{'s' * (row.seeds > 1)}"
    remark = "" if row.standing in (Standing.CHAMPION, Standing.UNTESTED) else f" ({row.standing})"
    return f"{row.score:.4f}{spread} bits per byte over {seeds}{remark}"


def trial_note(history: History, trial: Trial) -> str:
    candidate = history.candidates[trial.candidate]
    first = history.trials_of(candidate.id)[0] is trial and trial.proposer != "compare"
    return trial.reason or (candidate.edit if first else f"seed {trial.seed}")


def _diff(*pair: Candidate) -> list[str]:
    old, new = (json.dumps({"setting": one.setting, "params": one.params}, indent=2).splitlines() for one in pair)
    return list(difflib.unified_diff(old, new, lineterm="", n=2))[2:]


def _trial_json(history: History, trial: Trial) -> dict[str, Any]:
    candidate = history.candidates[trial.candidate]
    return asdict(trial) | {"name": candidate.name, "params": candidate.params}


def _print_trials(history: History, listed: list[Trial]) -> None:
    cells = [
        [
            trial.id,
            trial.candidate[:8],
            history.candidates[trial.candidate].name,
            trial.seed,
            trial.proposer,
            trial.state.value if trial.score is None else f"{trial.score:.4f}",
            compact(trial.tokens) if trial.tokens else None,
            trial_note(history, trial),
        ]
        for trial in listed
    ]
    print_table([">trial", "candidate", "name", ">seed", "proposer", "result", ">tokens", "edit or reason"], cells)
