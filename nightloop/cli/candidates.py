"""The commands that enter a candidate, wait for its verdict and bring its code back, and that import trials."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nightloop.cli.options import CandidateId
from nightloop.cli.output import AsJson, complain, print_json, printable, say
from nightloop.errors import InputError
from nightloop.runs.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from nightloop.orchestrator.commands.submit import Receipt

commands = typer.Typer()
Entry = Annotated[str | None, typer.Argument(help="A setting, a model file, or `champion`. Default: the working tree.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A parameter, in place of the champion's.")
]
Note = Annotated[str, typer.Option(metavar="TEXT", help="What you changed, and why.")]
Wait = Annotated[bool, typer.Option("--wait", help="For the verdict. With no engine up, run it here.")]


@commands.command()
def submit(
    context: typer.Context,
    path: Entry = None,
    assignments: Assignments = None,
    note: Note = "",
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Enter code, a setting or parameters of your own against the champion."""
    from nightloop.config.overrides import read_assignments
    from nightloop.orchestrator.commands.submit import is_attended

    workspace = open_workspace(context.obj)
    params = read_assignments(assignments or [], "--set")
    receipt = _submit(workspace, path and _path_or_anchor(context.obj, path), params, note, wait)
    answer = receipt.as_json()
    if as_json:
        print_json(answer)
    elif receipt.settled:
        _print_verdict(answer)
    elif is_attended(workspace):
        say(f"{answer['candidate']}: {answer['reason']}. `nightloop wait` gives its verdict.")
    else:
        say(f"{answer['candidate']}: {answer['reason']}. `nightloop run` will try it.")


@commands.command(hidden=True)
def submit_for_api(
    context: typer.Context, path: Entry = None, params: str = "{}", note: Note = "", wait: Wait = False
) -> None:
    """Submit on behalf of `nightloop.api`, which gives the parameters, and reads the answer or the error, as JSON."""
    from nightloop.orchestrator.commands.child_engine import answer_the_parent

    entry = path and _path_or_anchor(context.obj, path)
    answer_the_parent(lambda: _submit(open_workspace(context.obj), entry, json.loads(params), note, wait).as_json())


def _path_or_anchor(folder: Path, entry: str) -> str:
    """Make the entry a full path if it is a file or looks like one. Otherwise it names an anchor."""
    path = folder / entry
    if path.is_file() or Path(entry).suffix:
        return str(path.absolute())
    return entry


def _submit(workspace: Workspace, entry: str | None, params: dict[str, Any], note: str, wait: bool) -> "Receipt":
    """Submit, and wait if asked to. To one who does not wait for a verdict, a rejection is an error."""
    from nightloop.orchestrator.commands import submit as submissions

    receipt = submissions.submit(workspace, entry, note, params)
    if receipt.settled and not receipt.repeat and not wait:
        advice = "Change that, and submit again"
        if workspace.config.task.traits.snapshots_project:
            advice = "Put it back, or undo all your edits with `nightloop checkout champion`"
        raise InputError(f"Rejected: {receipt.as_json()['reason']}. {advice}.")
    if receipt.settled or not wait:
        return receipt

    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands.wait import await_verdict

    with live_display(aside=True) as display:
        return await_verdict(workspace, receipt, display)


@commands.command("wait")
def wait_for_verdicts(context: typer.Context, as_json: AsJson = False) -> None:
    """Wait until every submission has its verdict, and give the last."""
    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands.submit import last_answer
    from nightloop.orchestrator.commands.wait import await_verdicts

    workspace = open_workspace(context.obj)
    with live_display(aside=True) as display:
        await_verdicts(workspace, display)
    answer = last_answer(workspace)
    if as_json:
        print_json(answer)
    elif answer:
        _print_verdict(answer)
    else:
        say("Nothing has been submitted.")


def _print_verdict(answer: dict[str, Any]) -> None:
    say(f"{answer['candidate']}: {answer['verdict']}: {answer['reason']}")


@commands.command("import")
def import_(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help="An Optuna database or journal, a CSV file, or another search.")],
    study: Annotated[str | None, typer.Option(metavar="NAME", help="Which of Optuna's studies.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What the score is called there.")] = None,
    negate: Annotated[bool, typer.Option("--negate", help="That score is minus this search's.")] = False,
    renamed: Annotated[
        list[str] | None, typer.Option("--param", metavar="OURS=THEIRS", help="What a parameter is called there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Let trials that ran elsewhere guide this search.

    They win nothing without being run here.
    """
    from nightloop.config.overrides import read_assignments
    from nightloop.orchestrator.commands.importing.command import import_trials
    from nightloop.orchestrator.commands.importing.conversion import Choice

    choice = Choice(study=study, metric=metric, negate=negate, renamed=read_assignments(renamed or [], "--param"))
    done = import_trials(open_workspace(context.obj), path, context.obj, choice)
    if as_json:
        print_json(asdict(done))
    else:
        say(printable(done.summary))


@commands.command()
def checkout(
    context: typer.Context,
    name: CandidateId,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write it here, not in the working tree.")] = None,
    outputs: Annotated[bool, typer.Option("--outputs", help="Also the files that its best trial wrote.")] = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Move unsaved work to a folder, where it is kept.")
    ] = False,
) -> None:
    """Bring a candidate's code back.

    Unsaved work is never overwritten.
    """
    from nightloop.orchestrator.commands.checkout import check_out

    folder = out and context.obj / out
    done = check_out(open_workspace(context.obj), name, folder, with_outputs=outputs, abandon=abandon)
    if done.lost_outputs:
        complain(f"Some of its files were removed to save disk, such as {printable(done.lost_outputs[0])}.")
    say("\n".join(done.changes) or f"The code of {done.candidate.name} is there already.")
    if done.candidate.params:
        complain(f"Its parameters are not in the code: {json.dumps(done.candidate.params)}", style=None)
