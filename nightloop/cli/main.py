"""The `nightloop` program: its global options, its commands, and how an error becomes an exit status."""

import gc
import logging
import os
import signal
import sqlite3
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from nightloop.cli import (
    agent,
    candidates,
    compare,
    connectome,
    data,
    doctor,
    evaluate,
    export,
    generate,
    loop,
    report,
    rounds,
    search,
    settings,
    show,
    status,
    tables,
    teacher,
    train,
    ui,
)
from nightloop.cli.diagnostics import DEBUG_VARIABLE, configure_logging, show_debug_lines
from nightloop.cli.help import GroupedByJob
from nightloop.cli.output import complain
from nightloop.errors import InputError, NightloopError
from nightloop.system.console import prepare_output

_COMMAND_MODULES = (
    agent,
    candidates,
    compare,
    connectome,
    data,
    doctor,
    evaluate,
    export,
    generate,
    loop,
    report,
    rounds,
    search,
    settings,
    show,
    status,
    tables,
    teacher,
    train,
    ui,
)
_NEED_NO_FOLDER = ("init", "service")
"""`init` makes the folder, and a boot service may outlive it."""
_log = logging.getLogger(__name__)

app = typer.Typer(
    cls=GroupedByJob,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in _COMMAND_MODULES:
    app.add_typer(module.commands)


@app.callback()
def global_options(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("-C", metavar="DIR", help="Act as if started in DIR.")] = Path(),
    debug: Annotated[
        bool, typer.Option("--debug", envvar=DEBUG_VARIABLE, help="Print diagnostics on standard error.")
    ] = False,
) -> None:
    """Leave a machine searching overnight for a better language model."""
    if debug:
        show_debug_lines()
    _log.debug("Running `%s` in %s with %s", context.invoked_subcommand, folder, sys.executable)
    if not folder.is_dir() and context.invoked_subcommand not in _NEED_NO_FOLDER:
        raise InputError(f"-C {folder}: there is no such folder.")
    # Every command finds the folder here, and takes the user's relative paths from it.
    context.obj = folder


def main() -> None:
    """Run the command line, and end the process."""
    # Both signals raise KeyboardInterrupt, so that we unwind and stop what we started.
    # SIGINT is set too because a script's background job inherits it ignored, and Python leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepare_output()
    configure_logging()
    exit_status = _run_command()
    if threading.active_count() > 1:
        # A mirror that we stopped waiting for may be inside a C library, and would crash the interpreter's teardown.
        sys.stdout.flush()
        os._exit(exit_status)
    gc.freeze()  # a last collection would be a tenth of a quick command
    sys.exit(exit_status)


def _run_command() -> int:
    """Return the exit status. An error that is no bug of ours is printed as one message, without a traceback."""
    try:
        app(prog_name="nightloop")
    except SystemExit as end:
        return int(end.code or 0)
    except NightloopError as error:
        _print_error(error)
        return error.exit_status
    except (OSError, sqlite3.OperationalError) as error:
        _print_error(error)
        return NightloopError.exit_status
    return 0


def _print_error(error: Exception) -> None:
    _log.debug("The command failed.", exc_info=error)
    complain(f"Error: {error}")
