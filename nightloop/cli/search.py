"""The commands that start a search and carry it on."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from nightloop.cli.options import seconds_in
from nightloop.cli.output import complain, print_facts, print_heading, say
from nightloop.cli.rounds import agent_facts
from nightloop.cli.tables import print_leaderboard
from nightloop.config.loop_yaml import Config
from nightloop.runs import switch as switches
from nightloop.runs.ledger.history import History
from nightloop.runs.views.agent import agent_status
from nightloop.runs.workspace import open_workspace, require_root
from nightloop.units import format_duration

commands = typer.Typer()
Trials = Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop at N trials in all.")]
Duration = Annotated[str | None, typer.Option("--for", metavar="2h", help="Stop after this much more.")]
ROWS_AFTER_A_RUN = 10
TRIALS_FOR_A_NIGHT = 1000


@commands.command()
def init(
    context: typer.Context,
    template: Annotated[
        str | None, typer.Argument(help="lm (the default), q, fly, mt-lnn, or command for your own program.")
    ] = None,
    sweep: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="A Weights & Biases sweep.")] = None,
) -> None:
    """Write a commented loop.yaml."""
    from nightloop.orchestrator.commands.init import write_first_config

    written = write_first_config(context.obj, template, sweep)
    for note in written.notes:
        say(note)
    if written.blanks:
        blanks = " and ".join(written.blanks)
        say(f"Wrote a draft, {written.path}. Fill in {blanks} there, then start with `nightloop run`.")
    else:
        say(f"Wrote {written.path}. Look it over, then start with `nightloop run`.")


@commands.command()
def run(context: typer.Context, trials: Trials = None, duration: Duration = None) -> None:
    """Search until a limit, or until Ctrl-C.

    Run again, it carries on.
    """
    seconds = seconds_in(duration, "--for")
    workspace = open_workspace(context.obj)

    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands.run import run_in_foreground

    with live_display() as display:
        result = run_in_foreground(workspace, display, trials, seconds)
    say(f"\nStopped: {result.ending.reason}.\n")
    print_leaderboard(result.search, top=ROWS_AFTER_A_RUN)
    if absence := result.search.history.why_no_final_score():
        say(f"\n{absence}", style="yellow")
    agent = agent_status(workspace)
    if agent:
        say()
        print_facts(agent_facts(agent, workspace.config.loop))
    if result.ending.doubt:
        say(f"\nWarning: {result.ending.doubt.text}.", style="yellow")
    _complain_if_mlflow_is_behind(result.ending.mlflow_fault)
    result.raise_if_failed()
    _suggest_next_steps(workspace.config, result.search.history, result.ending.is_complete)


@commands.command(hidden=True)
def run_for_api(context: typer.Context) -> None:
    """Run on behalf of `nightloop.api`, which shows the progress and reads any error as JSON."""
    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands.child_engine import answer_the_parent
    from nightloop.orchestrator.commands.run import run_in_foreground

    def search() -> dict[str, Any]:
        with live_display(aside=True) as display:
            result = run_in_foreground(open_workspace(context.obj), display, trials=None, seconds=None)
        complain(f"Stopped: {result.ending.reason}.", style=None)
        _complain_if_mlflow_is_behind(result.ending.mlflow_fault)
        result.raise_if_failed()
        return {}

    answer_the_parent(search)


@commands.command()
def resume(context: typer.Context, trials: Trials = None, duration: Duration = None) -> None:
    """Carry on after a stop or a reboot.

    If the loop is on, the search goes on in the background. Otherwise this does what `run` does.
    """
    root = require_root(context.obj)
    if trials or duration or not switches.read(root).enabled:
        run(context, trials, duration)
        return

    from nightloop.orchestrator.loop.control import resume as resume_loop

    resume_loop(root)
    say("The loop is on, and its service is running. Follow it with `nightloop status`.")


@commands.command()
def restore(context: typer.Context) -> None:
    """Bring a damaged ledger back from its automatic backup.

    The damaged one is kept.
    """
    from nightloop.runs import backup

    restored = backup.restore(open_workspace(context.obj))
    age = format_duration(int(max(0, restored.seconds_old)))
    say(f"Restored {restored.trials} finished trials, as they were {age} ago.")
    say(f"What was damaged is in {restored.set_aside}. Carry on with `nightloop resume`.")


def _complain_if_mlflow_is_behind(fault: str | None) -> None:
    if fault:
        complain(f"MLflow is behind ({fault}). Nothing is lost: the next `run` or `ui` catches it up.")


def _suggest_next_steps(config: Config, history: History, is_complete: bool) -> None:
    program = _how_to_start_us()
    ways_to_carry_on = {} if is_complete else _ways_to_carry_on(program, config, history)
    if config.task.traits.snapshots_project:
        champions_design = "parameters"
        last_step = {f"{program} submit --wait": "after an edit to your code, whether it helps"}
    else:
        champions_design = "setting"
        last_step = {"edit loop.yaml": "your own text in task.data, and a new name"}
    steps = {
        f"{program} report": "one page with all that it found",
        f"{program} show champion": f"its {champions_design}, and the edits behind it",
        f"{program} ui": "every trial's curve, in MLflow",
        **ways_to_carry_on,
        **last_step,
    }
    if history.why_no_final_score():
        del steps[f"{program} show champion"]
    print_heading("What to try next:")
    print_facts({f"  {step}": purpose for step, purpose in steps.items()})


def _ways_to_carry_on(program: str, config: Config, history: History) -> dict[str, str]:
    overnight = "run --for 8h"
    if config.budget.trials:
        overnight += f" --trials {history.finished + TRIALS_FOR_A_NIGHT}"
    return {
        f"{program} {overnight}": "carry on overnight",
        f"{program} enable": "or in the background, through reboots, to the limits in loop.yaml",
    }


def _how_to_start_us() -> str:
    """Return what the user has to type for `nightloop`. `make run` and `python -m` may leave it off the PATH."""
    if shutil.which("nightloop"):
        return "nightloop"
    if Path(sys.argv[0]).name == "__main__.py":
        return f"{sys.executable} -m nightloop"
    return sys.argv[0]
