"""The command that opens MLflow's UI."""

import re
import time
import webbrowser
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Annotated

import typer

from nightloop.cli.output import complain, progress_console, say, working
from nightloop.runs.workspace import open_workspace

CATCHING_UP = "Bringing MLflow up to date"
SECONDS_BETWEEN_LINES = 5

commands = typer.Typer()


@commands.command()
def ui(
    context: typer.Context,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or any free one.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Open MLflow's UI on the search's candidates, the champion first."""
    from nightloop.runs.mirror.ui import UiServer, current_view, listen, opened_in_browser

    workspace = open_workspace(context.obj)
    with working(CATCHING_UP) as spinner:
        view = current_view(workspace, _Progress(spinner), complain)
    uri = workspace.config.tracking_uri or ""
    if uri.startswith("http"):
        _link_to_server(uri, view.shared_page, browser)
        return

    with suppress(KeyboardInterrupt), listen(port) as listener:
        server = UiServer(workspace, view, listener)
        link = server.address + view.own_page
        say("MLflow is serving this machine only, and only through this link: keep it to yourself. Ctrl-C stops it.")
        say(link)
        with opened_in_browser(link, workspace.search) if browser else nullcontext():
            server.run()


class _Progress:
    """Shows how far MLflow has caught up: beside the spinner or, where that cannot be seen, in a line now and then."""

    def __init__(self, spinner: Callable[[str], None]) -> None:
        self._spinner = spinner
        self._next_line = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        words = f"{CATCHING_UP}: {done:,} of {total:,} trials"
        self._spinner(words)
        is_due = time.monotonic() >= self._next_line or done == total
        if is_due and not progress_console.is_terminal:
            complain(words, style=None)
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES


def _link_to_server(tracking_uri: str, page: str, browser: bool) -> None:
    """Point to the page on the user's own MLflow server, which has a UI already."""
    without_password = re.sub(r"//[^/]*@", "//", tracking_uri)
    link = without_password.rstrip("/") + page
    say(link)
    if browser:
        webbrowser.open(link)
