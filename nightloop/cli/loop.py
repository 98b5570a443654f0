"""The commands that turn the background loop on and off, and the hidden ones that it runs."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from nightloop.cli.output import clock_time, print_facts, say
from nightloop.cli.rounds import agent_facts
from nightloop.config.loop_yaml import Config
from nightloop.errors import InputError
from nightloop.runs import switch as switches
from nightloop.runs.views.agent import agent_status
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace, require_root
from nightloop.units import format_duration

if TYPE_CHECKING:
    from nightloop.hooks.clients.base import Client

commands = typer.Typer()
FIRST_PROMPT = "Run `nightloop brief`, or call the nightloop MCP tool `brief`, and work towards its goal."
TAIL_BYTES = 2**16
FOLLOW_SECONDS = 0.5


@commands.command()
def enable(
    context: typer.Context,
    attach: Annotated[str | None, typer.Option(metavar="CLIENT", help="Loop its next conversation to stop.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Loop this conversation.")] = None,
    no_boot: Annotated[bool, typer.Option("--no-boot", help="Register no boot service.")] = False,
) -> None:
    """Search in the background, through stops, crashes and reboots.

    It goes on until a limit, or until `disable`.
    """
    from nightloop.hooks.install import client_named
    from nightloop.orchestrator.loop import control

    if session is not None and (attach or not session.strip()):
        raise InputError("Give --attach CLIENT, or --session with a conversation's id, and not both.")
    client = client_named(attach) if attach else None
    session = (session or "").strip()
    workspace = control.enable(require_root(context.obj), client, session, with_boot=not no_boot, tell=say)
    _print_loop(workspace, has_conversation=bool(client or session))
    _print_steps_in_clients(workspace, client, session)
    say("\nFollow it with `nightloop status` or `nightloop logs`. Stop it with `nightloop disable`.")


def _print_loop(workspace: Workspace, has_conversation: bool) -> None:
    """Say what the loop is to do, and within which limits."""
    config = workspace.config
    loop = config.loop
    switch = switches.read(workspace.root)
    if switch.enabled:
        say(f"The loop is on for {config.name}.", style="bold")
    else:
        say(f"The loop has ended already: {switch.why}.", style="bold")
    facts = {"Goal": config.goal, "Limits": _limits(config), "Ends": _expected_end(workspace)}
    if config.budget.is_ladder:
        facts["Ladder"] = _ladder(workspace)
    if loop.coding_agent:
        agent = loop.coding_agent if isinstance(loop.coding_agent, str) else loop.coding_agent[0]
        facts["Agent"] = f"{agent}, for up to {format_duration(loop.deadline)} a round"
    if loop.coding_agent or has_conversation:
        rounds = f"{loop.max_rounds} rounds ({switch.rounds} used)"
        facts["Rounds"] = f"{rounds}, ${loop.max_spend:g} where the client reports spend"
    built_in_agent = agent_status(workspace)
    if built_in_agent:
        facts |= agent_facts(built_in_agent, loop)
    facts["Reboot"] = switch.boot_note
    print_facts(facts)


def _limits(config: Config) -> str:
    limits = []
    if config.budget.trials:
        limits.append(f"{config.budget.trials} trials")
    if config.budget.total:
        limits.append(format_duration(config.budget.total))
    if config.target is not None:
        limits.append(f"a target of {config.target:g}")
    return ", ".join(limits) or "none"


def _ladder(workspace: Workspace) -> str:
    from nightloop.orchestrator.commands.forecast import describe_ladder

    search = read_search(workspace)
    return describe_ladder(workspace.config, search.history, search.metadata)


def _expected_end(workspace: Workspace) -> str:
    from nightloop.orchestrator.commands.forecast import expected_seconds_left, trials_left

    config = workspace.config
    search = read_search(workspace)
    has_target = config.target is not None
    seconds = expected_seconds_left(config, search)
    if seconds is not None:
        end = f"about {clock_time(time.time() + seconds)}"
        if has_target:
            return f"{end}, or at the target"
        return end
    trials = trials_left(config, search)
    if trials is not None:
        return f"in {trials} trials, however long those take"
    end = "when you disable it. Set budget.total for a limit"
    if has_target:
        return f"at the target, or {end}"
    return end


def _print_steps_in_clients(workspace: Workspace, attached: "Client | None", session: str) -> None:
    """Say what is left for the user to do in the agent's client."""
    from nightloop.hooks.install import client_named, installed

    clients = [attached] if attached else []
    headless = workspace.config.loop.coding_agent
    if isinstance(headless, str):
        clients.append(client_named(headless))
    for client in dict.fromkeys(clients):
        say(f"\nIn {client.name}, once: {client.approval}.")
    if attached:
        say(f"Then open {attached.name} in {workspace.root}, and type:\n  {FIRST_PROMPT}")
    elif session and not installed(workspace.root):
        say("\nNo client has the hook yet: run `nightloop hook install CLIENT`.")


@commands.command()
def disable(context: typer.Context) -> None:
    """Stop the background search, and remove its boot service.

    That stops the hook, the service, our agent and the workers.
    """
    from nightloop.orchestrator.loop import control

    root = require_root(context.obj)
    was_on = control.disable(root)
    switch = switches.read(root)
    if switch.damaged:
        say(f"The loop is off, and nothing of it is running: {switch.why}.")
    elif was_on:
        say("The loop is off. Trials that were running are back in the queue.")
    else:
        say("The loop was not on.")


@commands.command()
def logs(
    context: typer.Context,
    follow: Annotated[bool | None, typer.Option("--follow/--no-follow", "-f", help="Default: on a terminal.")] = None,
) -> None:
    """Print what the service, the engine and the hook have said.

    It follows the log until the loop is off, or until Ctrl-C.
    """
    root = require_root(context.obj)
    path = Path(switches.path_in(root, "loop.log"))
    if not path.exists():
        say("There is no log yet: try `nightloop enable`.")
        return
    if follow is None:
        follow = sys.stdout.isatty()
    with path.open("rb") as log:
        start = max(0, path.stat().st_size - TAIL_BYTES)
        if start:
            log.seek(start)
            log.readline()  # the rest of a line whose beginning was skipped
        while follow and switches.read(root).enabled:
            _print_new_lines(log, path)
            time.sleep(FOLLOW_SECONDS)
        _print_new_lines(log, path)


def _print_new_lines(log: BinaryIO, path: Path) -> None:
    was_truncated = path.stat().st_size < log.tell()
    if was_truncated:
        log.seek(0)
    print(log.read().decode(errors="replace"), end="", flush=True)


@commands.command(hidden=True)
def service(context: typer.Context, standby: Annotated[bool, typer.Option("--standby")] = False) -> None:
    """Run the loop's service, as the boot service does. It does nothing unless the loop is on."""
    if switches.read(context.obj).enabled:
        from nightloop.orchestrator.loop.service import serve

        serve(context.obj.resolve(), standby)


@commands.command(hidden=True)
def engine(context: typer.Context) -> None:
    """Run the search's engine, as the loop's service does."""
    from nightloop.cli.live import live_display
    from nightloop.orchestrator.loop.background_engine import run_engine

    with live_display() as display:
        run_engine(context.obj.resolve(), display)
