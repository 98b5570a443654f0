"""Looking at a search, running or not."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from nightloop.cli.output import AsJson, compact, figure, format_scores, print_facts, print_json, print_table, say
from nightloop.cli.wording import print_trials, score_words, trial_json, verdict_json, verdict_line
from nightloop.runs import leaderboard as ranking
from nightloop.runs.leaderboard import Row, Snapshot, Standing, snapshot
from nightloop.runs.records import State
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
        return print_json(report | {"last_verdict": last and verdict_json(history, last), "walk": walk})
    idle = f"stopped: {stopped}" if stopped else "not started: try `nightloop run`"
    total = f" of {format_duration(config.budget.total)}" if config.budget.total else ""
    print_facts(
        {
            "Search": f"{config.name}, {'running' if search.running else idle}",
            "Goal": config.goal,
            "Champion": champion and f"{champion.name} ({champion.candidate}), {score_words(history, champion)}",
            "Leader": leader and f"{leader.name} ({leader.candidate}), {score_words(history, leader)}",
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
    """The champion, then the other candidates by their mean score."""
    search = snapshot(open_workspace(context.obj))
    if as_json:
        print_json([asdict(row) for row in ranking.leaderboard(search.history, top)])
    else:
        print_leaderboard(search, top or TOP)


def print_leaderboard(search: Snapshot, top: int) -> None:
    rows = ranking.leaderboard(search.history, top)
    if not rows:
        return say("No trial has a score yet.")
    objective = search.history.objective
    details = ["params"] if objective.self_reported else [">size", ">tokens/s"]
    cells = [
        [
            rank,
            row.candidate[:8],
            row.name,
            figure(row.score),
            row.interval and f"±{row.interval[1] - row.score:.2g}",
            f"{row.seeds} of {row.seeds + row.failed_seeds}" if row.failed_seeds else row.seeds,
            *_details(row),
        ]
        for rank, row in enumerate(rows, 1)
    ]
    details.insert(0 if objective.self_reported else 2, "standing")
    print_table([">#", "candidate", "name", f">{objective.metric}", ">95%", ">seeds", *details], cells)
    baselines = format_scores(search.facts.get("baselines", {}))
    remark = "Scores are self-reported." if objective.self_reported else f"Count baselines: {baselines}."
    say(f"{remark} Showing {len(rows)} of {len(ranking.in_order(search.history))} candidates.")
    if rows[0].standing is Standing.UNSEEDED:
        say("Every seed gave one score. Have the script use NIGHTLOOP_SEED, or set `task.deterministic: true`.")
    return None


def _details(row: Row) -> list[str]:
    if row.self_reported:
        return [row.standing, " ".join(f"{name}={value}" for name, value in row.params.items())]
    return [compact(row.parameters), compact(row.tokens_per_second), row.standing]


@commands.command()
def trials(context: typer.Context, as_json: AsJson = False) -> None:
    """Every trial, in order of creation."""
    history = snapshot(open_workspace(context.obj)).history
    if as_json:
        print_json([trial_json(history, trial) for trial in history.trials.values()])
    elif history.trials:
        print_trials(history, list(history.trials.values()))
    else:
        say("No trials yet: try `nightloop run`.")


@commands.command()
def verdicts(context: typer.Context, as_json: AsJson = False) -> None:
    """Every challenge to the champion, with the reason for its verdict."""
    history = snapshot(open_workspace(context.obj)).history
    if as_json:
        return print_json([verdict_json(history, verdict) for verdict in history.verdicts])
    return say("\n".join(verdict_line(history, verdict) for verdict in history.verdicts) or "No verdicts yet.")
