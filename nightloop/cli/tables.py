"""The commands that list a search's candidates, trials and verdicts, whether or not it is running."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from nightloop.cli.output import AsJson, print_heading, print_json, print_table_with_notes, printable, say
from nightloop.cli.spreadsheet import as_csv
from nightloop.cli.trial_notes import trial_note
from nightloop.errors import InputError
from nightloop.rounding import estimate_parts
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
    format_scores,
    short_id,
)
from nightloop.runs.views.leaderboard import Row, leaderboard
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.views.scores import ScoreWriter, has_rank, rows_by_rung, rung_heading
from nightloop.runs.views.trial import all_trials, all_verdicts
from nightloop.runs.workspace import Workspace, open_workspace
from nightloop.search.walk.parentage import describe_edit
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
    history = read_search(workspace, top).history
    rows = leaderboard(history, top)
    if as_json:
        print_json([vars(row) for row in rows])
    else:
        # As bytes, so that it is UTF-8 on every system and its line ends are not translated.
        sys.stdout.buffer.write(as_csv(rows, history.candidates).encode(errors="replace"))


@commands.command("trials")
def list_trials(context: typer.Context, as_json: AsJson = False) -> None:
    """List every trial, in order of creation."""
    workspace = open_workspace(context.obj)
    history = read_search(workspace).history
    if as_json:
        print_json([trial.as_json() for trial in all_trials(history)])
    elif history.trials:
        print_trials(workspace, history, history.trials.values())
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
    scores = ScoreWriter(history)
    for budget, alike in rows_by_rung(history, rows).items():
        if budget:
            print_heading(rung_heading(history, budget))
        cells = [_cells(history, scores, rank, row) for rank, row in enumerate(alike, 1)]
        print_table_with_notes(_leaderboard_headers(history, rows[0]), cells)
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
        return [*headers, ">size", ">tokens/s", "standing", "edit"]
    return [*headers, "standing", "params and edit"]


def _cells(history: History, scores: ScoreWriter, rank: int, row: Row) -> list[object]:
    score, error = estimate_parts(row.score, row.interval, noise=scores.noise)
    edit = printable(describe_edit(history, history.candidates[row.candidate], scores.row_from_parent(row)))
    cells: list[object] = [
        rank if has_rank(row) else None,
        short_id(row.candidate),
        row.name,
        score,
        error and f"±{error}",
        describe_seeds(row),
    ]
    measures = constrained_measures(history, row)
    for name in constraint_columns(history):
        value = measures[name]
        cells.append(None if value is None else scores.of_metric(name, value))
    if history.traits.counts_tokens:
        return [*cells, compact(row.parameters), compact(row.tokens_per_second), describe_standing(row), edit]
    params = " ".join(f"{name}={value}" for name, value in row.params.items())
    return [*cells, describe_standing(row), "; ".join(filter(None, [params, edit]))]


def _remarks_on_scores(search: SearchState) -> list[str]:
    remarks = []
    if search.history.objective.self_reported:
        remarks.append("Scores are self-reported.")
    if search.history.objective.constraints:
        remarks.append(f"Constraints: {describe_constraints(search.history)}.")
    if search.metadata.baselines:
        remarks.append(f"Count baselines: {format_scores(search.metadata.baselines)}.")
    return remarks


def print_trials(workspace: Workspace, history: History, trials: Iterable[Trial]) -> None:
    scores = ScoreWriter(history)
    work = ">tokens" if history.traits.counts_tokens else ">seconds"
    budget = [">budget"] if history.final_budget else []
    rows = [
        [
            trial.id,
            short_id(trial.candidate),
            history.candidates[trial.candidate].name,
            trial.seed,
            trial.proposer,
            *_budget_cell(history, trial),
            scores.of_trial(trial),
            _work_done(history, trial),
            trial_note(history, scores, trial, workspace.log_of(trial.id), names_seed=False),
        ]
        for trial in trials
    ]
    headers = [">trial", "candidate", "name", ">seed", "proposer", *budget, "result", work, "edit or reason"]
    print_table_with_notes(headers, rows)


def _budget_cell(history: History, trial: Trial) -> list[str]:
    """Only a ladder has a column of budgets."""
    if not history.final_budget:
        return []
    return [history.describe_budget(trial.budget or history.final_budget)]


def _work_done(history: History, trial: Trial) -> str | None:
    if not history.traits.counts_tokens:
        return f"{trial.seconds:.1f}"
    if trial.tokens:
        return compact(trial.tokens)
    return None
