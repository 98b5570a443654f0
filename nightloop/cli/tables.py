"""The commands that list a search's candidates, trials and verdicts, whether or not it is running."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

import typer

from nightloop.cli.output import AsJson, print_json, print_table, say
from nightloop.cli.spreadsheet import as_csv
from nightloop.config.constraints import figure
from nightloop.errors import InputError
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Trial
from nightloop.runs.views.format import (
    cautions,
    constrained_measures,
    constraint_columns,
    describe_constraints,
    describe_seeds,
    describe_standing,
    describe_verdict,
    format_score,
    format_scores,
    short_id,
    trial_note,
    trial_result,
)
from nightloop.runs.views.leaderboard import Row, leaderboard
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.views.trial import all_trials, all_verdicts
from nightloop.runs.workspace import open_workspace
from nightloop.units import compact

commands = typer.Typer()
ROWS_IN_A_TABLE = 20


@commands.command("leaderboard")
def list_candidates(
    context: typer.Context,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the best N (a table has 20).")] = None,
    as_json: AsJson = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print every row, for a spreadsheet.")] = False,
) -> None:
    """List the champion, then the others by their mean score."""
    if as_json and csv:
        raise InputError("Give --json or --csv, not both.")
    workspace = open_workspace(context.obj)
    if not as_json and not csv:
        top = top or ROWS_IN_A_TABLE
        print_leaderboard(read_search(workspace, top), top)
        return
    rows = leaderboard(read_search(workspace, top).history, top)
    if as_json:
        print_json([asdict(row) for row in rows])
    else:
        # As bytes, so that it is UTF-8 on every system and its line ends are not translated.
        sys.stdout.buffer.write(as_csv(rows).encode(errors="replace"))


@commands.command("trials")
def list_trials(context: typer.Context, as_json: AsJson = False) -> None:
    """List every trial, in order of creation."""
    history = read_search(open_workspace(context.obj)).history
    if as_json:
        print_json([trial.as_json() for trial in all_trials(history)])
    elif history.trials:
        print_trials(history, history.trials.values())
    else:
        say("No trials yet: try `nightloop run`.")


@commands.command("verdicts")
def list_verdicts(context: typer.Context, as_json: AsJson = False) -> None:
    """List every challenge to the champion, and how it ended."""
    history = read_search(open_workspace(context.obj)).history
    if as_json:
        print_json([verdict.as_json() for verdict in all_verdicts(history)])
    elif history.verdicts:
        say("\n".join(describe_verdict(history, verdict) for verdict in history.verdicts))
    else:
        say("No verdicts yet.")


def print_leaderboard(search: SearchState, top: int) -> None:
    """Print the first rows as a table, and under it what is needed to read them."""
    history = search.history
    rows = leaderboard(history, top)
    if not rows:
        say("No trial has a score yet.")
        return
    print_table(
        _leaderboard_headers(history, rows[0]), [_cells(history, rank, row) for rank, row in enumerate(rows, 1)]
    )
    length = f"Showing {len(rows)} of {search.leaderboard_length} candidates."
    say(" ".join([*_remarks_on_scores(search), length]))
    if search.metadata.wiring:
        say(f"Wiring: {search.metadata.wiring}.")
    for caution in cautions(history).values():
        say(caution, style="yellow")


def _leaderboard_headers(history: History, first: Row) -> list[str]:
    seeds = ">seeds" if first.seeded or history.objective.exact else ">runs"
    headers = [">#", "candidate", "name", f">{history.objective.metric}", ">95%", seeds]
    headers += [f">{name}" for name in constraint_columns(history)]
    if history.traits.counts_tokens:
        return [*headers, ">size", ">tokens/s", "standing"]
    return [*headers, "standing", "params"]


def _cells(history: History, rank: int, row: Row) -> list[object]:
    cells: list[object] = [
        rank if row.standing.is_ranked else None,
        short_id(row.candidate),
        row.name,
        format_score(row.score),
        row.interval and f"±{row.interval[1] - row.score:.2g}",
        describe_seeds(row),
    ]
    measures = constrained_measures(history, row)
    for name in constraint_columns(history):
        value = measures[name]
        cells.append(None if value is None else figure(value))
    if history.traits.counts_tokens:
        return [*cells, compact(row.parameters), compact(row.tokens_per_second), describe_standing(row)]
    params = " ".join(f"{name}={value}" for name, value in row.params.items())
    return [*cells, describe_standing(row), params]


def _remarks_on_scores(search: SearchState) -> list[str]:
    remarks = []
    if search.history.objective.self_reported:
        remarks.append("Scores are self-reported.")
    if search.history.objective.constraints:
        remarks.append(f"Constraints: {describe_constraints(search.history)}.")
    if search.metadata.baselines:
        remarks.append(f"Count baselines: {format_scores(search.metadata.baselines)}.")
    return remarks


def print_trials(history: History, trials: Iterable[Trial]) -> None:
    work = ">tokens" if history.traits.counts_tokens else ">seconds"
    rows = [
        [
            trial.id,
            short_id(trial.candidate),
            history.candidates[trial.candidate].name,
            trial.seed,
            trial.proposer,
            trial_result(trial),
            _work_done(history, trial),
            trial_note(history, trial),
        ]
        for trial in trials
    ]
    print_table([">trial", "candidate", "name", ">seed", "proposer", "result", work, "edit or reason"], rows)


def _work_done(history: History, trial: Trial) -> str | None:
    if not history.traits.counts_tokens:
        return f"{trial.seconds:.1f}"
    if trial.tokens:
        return compact(trial.tokens)
    return None
