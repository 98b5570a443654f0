"""The command that shows one candidate."""

import json
from typing import TYPE_CHECKING

import typer

from nightloop.cli.options import CandidateId
from nightloop.cli.output import (
    AsJson,
    print_facts,
    print_heading,
    print_json,
    print_table,
    print_table_with_notes,
    printable,
    say,
)
from nightloop.cli.tables import print_trials
from nightloop.config.recipe import PREFIX
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.format import describe_score, describe_verdict, short_id
from nightloop.runs.views.passes import describe_passes
from nightloop.runs.views.read import read_search
from nightloop.runs.views.scores import ScoreWriter
from nightloop.runs.workspace import Workspace, open_workspace
from nightloop.search.walk.parentage import describe_edit

if TYPE_CHECKING:
    from nightloop.runs.views.candidate import CandidateView, TrialOutputs

commands = typer.Typer()
FILES_SHOWN = 10
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


@commands.command()
def show(context: typer.Context, name: CandidateId, as_json: AsJson = False) -> None:
    """Show one candidate in full.

    That is its trials, its files, its lineage, and how it differs from its parent.
    """
    from nightloop.orchestrator.commands.show import look_up

    workspace = open_workspace(context.obj)
    search = read_search(workspace)
    history = search.history
    view = look_up(workspace, search, name)
    if as_json:
        print_json(view.as_json())
        return
    _print_summary(workspace, history, view)
    print_heading("Trials")
    print_trials(workspace, history, view.trials)
    _print_last_failure(view)
    if view.outputs and not view.outputs.is_empty:
        _print_outputs(view.candidate, view.outputs)
    if view.verdicts:
        print_heading("Verdicts")
        say("\n".join(describe_verdict(history, verdict) for verdict in view.verdicts))
    _print_lineage(history, view)
    if view.diff:
        _print_diff(view)


def _print_summary(workspace: Workspace, history: History, view: "CandidateView") -> None:
    from nightloop.runs.views.candidate import describe_scaling

    candidate = view.candidate
    facts: dict[str, object] = {"Candidate": f"{candidate.name} ({candidate.id})", "Score": "none"}
    if view.row:
        facts["Score"] = describe_score(history, view.row)
        if view.row.champion:
            facts["Candidate"] = f"{candidate.name} ({candidate.id}), the champion"
    if view.row and view.row.metrics:
        facts["Metrics"] = ScoreWriter(history).of_metrics(view.row.metrics)
    if candidate.parameters:
        facts["Size"] = f"{candidate.parameters:,} parameters"
    if view.passes:
        facts["Text"] = f"{describe_passes(view.passes)} in a trial"
    if candidate.params:
        # A recipe's names all begin alike, but a command's are the user's own.
        prefix = PREFIX if history.traits.edits_settings else ""
        facts["Params"] = ", ".join(f"{name.removeprefix(prefix)} {value}" for name, value in candidate.params.items())
    if view.row:
        facts["Scaled"] = describe_scaling(workspace.config, history, view.row)
    if candidate.code:
        facts["Code"] = f"{candidate.setting_id}: `nightloop checkout {short_id(candidate.id)}` brings it back"
    else:
        facts["Setting"] = json.dumps(candidate.setting)
    if history.traits.snapshots_project and view.trials:
        facts["Output"] = workspace.log_of(view.trials[-1].id)
    print_facts(facts)


def _print_last_failure(view: "CandidateView") -> None:
    """Print the end of a failed command's output, which follows the first line of the trial's reason."""
    for trial in reversed(view.trials):
        _, has_output, output = (trial.reason or "").partition("\n")
        if has_output:
            print_heading("The end of its last failure's output")
            say(output)
            return


def _print_outputs(candidate: Candidate, outputs: "TrialOutputs") -> None:
    print_heading(f"Files of trial {outputs.trial}, in {outputs.folder}")
    sizes = outputs.files
    if sizes:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:FILES_SHOWN]
        print_table([">bytes", "file"], [[f"{sizes[name]:,}", printable(name)] for name in largest])
        hint = f"`nightloop checkout {short_id(candidate.id)} --outputs --out DIR` brings them with the code."
        not_shown = len(sizes) - len(largest)
        if not_shown:
            hint = f"There are {not_shown:,} more. {hint}"
        say(hint)
    if outputs.removed:
        removed = ", ".join(outputs.removed[:FILES_SHOWN])
        say(f"Removed to save disk, since it was no leader: {printable(removed)}")


def _print_lineage(history: History, view: "CandidateView") -> None:
    scores = ScoreWriter(history)
    rows = []
    for step in view.lineage:
        edit = describe_edit(history, step.candidate, scores.row_from_parent(step.row) if step.row else "")
        score = scores.marked(step.row) if step.row else None
        rows.append([step.candidate.name, step.candidate.proposer, score, printable(edit)])
    print_heading("Lineage")
    print_table_with_notes(["name", "proposer", f">{history.objective.metric}", "edit"], rows)


def _print_diff(view: "CandidateView") -> None:
    parent = view.lineage[-2].candidate
    print_heading(f"Changes from {parent.name}")
    for line in view.diff:
        say(line.replace("\x1b", "^["), style=_DIFF_STYLES.get(line[:1]))  # an escape would command the terminal
