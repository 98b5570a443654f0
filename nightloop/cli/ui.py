"""MLflow's UI."""

import re
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer

from nightloop.cli.output import say
from nightloop.errors import NightloopError
from nightloop.runs.workspace import open_workspace

commands = typer.Typer()


@commands.command()
def ui(
    context: typer.Context,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or any free one.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Open MLflow's UI on the search's runs, best first."""
    from nightloop.orchestrator.dashboard import ranked_page, serve

    workspace = open_workspace(context.obj)
    page, uri = ranked_page(workspace), workspace.config.tracking_uri or ""

    def announce(address: str) -> None:
        say(address + page)
        if browser:
            webbrowser.open(address + page)

    if uri.startswith("http"):
        return announce(re.sub(r"//[^/]*@", "//", uri).rstrip("/"))
    with suppress(KeyboardInterrupt), serve(workspace, port) as (address, server):
        say("MLflow is serving this machine only. Ctrl-C stops it.")
        announce(address)
        if server.wait():
            raise NightloopError(f"MLflow's UI stopped. Its log is {workspace.search / 'ui.log'}.")
    return None
