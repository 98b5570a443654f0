"""Our hook and MCP server in a client's project settings. All else in those files is left as it is."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nightloop.errors import InputError, suggest
from nightloop.hooks.clients.base import Client
from nightloop.hooks.clients.registry import CLIENTS
from nightloop.hooks.settings_edits import (
    BYTE_ORDER_MARK,
    HOOK,
    Server,
    with_hook,
    with_json_server,
    with_rules,
    with_toml_server,
    without_hook,
    without_rules,
)
from nightloop.runs.switch import PROGRAM
from nightloop.system.files import move
from nightloop.system.programs import join_for_powershell_and_bash

MAX_BYTES = 2**20
EMPTY_SETTINGS = ("", "{}", '{"version":1}', '{"permissions":{"allow":[],"deny":[]}}')
"""A file that is left with only this, white space aside, is deleted."""
Edit = Callable[[str], str]


def client_named(name: str) -> Client:
    if name.lower() not in CLIENTS:
        raise InputError(f"{name[:40]!r} is no client that nightloop knows. {suggest(name, sorted(CLIENTS))}")
    return CLIENTS[name.lower()]


def hook_command(client: Client, root: Path) -> str:
    """The shell command that runs our stop hook. It must never change, as Codex ties its trust to it."""
    words = [Path(sys.executable).as_posix(), "-P", "-m", HOOK, client.name, root.as_posix()]
    if sys.platform == "win32":
        return join_for_powershell_and_bash(words)
    return f"{shlex.join(words)} || true"  # Gemini would take a missing interpreter's error for a prompt


def install(client: Client, root: Path, headless: bool = False) -> list[Path]:
    """Adds our hook and MCP server to a client's project settings. Returns the files that changed."""
    entry = client.hook_entry(hook_command(client, root))
    server = {"command": sys.executable, "args": [*PROGRAM, "-C", str(root), "mcp"]} | client.mcp_options()
    edits: list[tuple[str, Edit]] = [
        (client.hook_file, partial(with_hook, client=client, entry=entry)),
        (client.mcp_file, _server_edit(client, server)),
        (client.rules_file, partial(with_rules, client=client, may_edit=headless)),
    ]
    return _apply(root, edits)


def uninstall(client: Client, root: Path) -> list[Path]:
    """Takes them out again. Returns the files that changed."""
    edits: list[tuple[str, Edit]] = [
        (client.hook_file, partial(without_hook, client=client)),
        (client.mcp_file, _server_edit(client, None)),
        (client.rules_file, partial(without_rules, client=client)),
    ]
    return _apply(root, edits)


def installed(root: Path) -> list[str]:
    """The names of the clients whose settings have our hook."""
    files = {name: root / client.hook_file for name, client in CLIENTS.items()}
    return sorted(name for name, path in files.items() if path.is_file() and HOOK.encode() in path.read_bytes())


def _server_edit(client: Client, server: Server) -> Edit:
    with_server = with_toml_server if client.mcp_file.endswith(".toml") else with_json_server
    return partial(with_server, server=server)


def _apply(root: Path, edits: Sequence[tuple[str, Edit]]) -> list[Path]:
    """Edits those of the files that the client has. Two may be the same, and all are edited before any is written."""
    before: dict[Path, str] = {}
    after: dict[Path, str] = {}
    for name, edit in edits:
        if not name:
            continue
        path = root / name
        try:
            before[path] = _read(path)
            after[path] = edit(after.get(path, before[path]))
        except (ValueError, RecursionError) as error:
            mend = "Save it as UTF-8" if isinstance(error, UnicodeError) else "Mend it"
            raise InputError(
                f"{path} cannot be read, so nothing was changed: {error}. {mend}, and try again."
            ) from None

    changed = [path for path in after if after[path] != before[path]]
    for path in changed:
        is_empty = re.sub(r"\s", "", after[path]) in EMPTY_SETTINGS
        if is_empty and not path.is_symlink():
            _delete(path, root)
        else:
            _replace(path, after[path])
    return changed


def _read(path: Path) -> str:
    """The text of a settings file. One that is missing or blank reads as empty settings."""
    text = ""
    if path.exists():
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        text = path.read_bytes().decode()
    is_blank = not text.strip(f"{BYTE_ORDER_MARK} \t\r\n")
    if is_blank and path.suffix != ".toml":
        return "{}\n"
    return text


def _delete(path: Path, root: Path) -> None:
    """Deletes a file, and the folders below `root` that held nothing else."""
    path.unlink()
    for folder in path.relative_to(root).parents[:-1]:
        with suppress(OSError):
            (root / folder).rmdir()


def _replace(path: Path, text: str) -> None:
    """Replaces a file at once. It keeps its permissions, and a link to it stays a link."""
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".{real.name}.nightloop")
    draft.touch()
    if real.exists():
        shutil.copymode(real, draft)
    draft.write_bytes(text.encode())
    move(draft, real)
