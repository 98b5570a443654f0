"""The loop's switch, and what the service, the engine and the stop hook tell each other.

It has one place in a workspace, whatever loop.yaml says, so that a broken or edited file cannot hide it from `disable`.
The hook imports this, so it imports little.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

FORMAT = 1
FOLDER = ".nightloop"
AGENT_MARK = "NIGHTLOOP_AGENT_RUN"
"""In the environment of an agent that the service started."""
PROGRAM = ("-P", "-m", "nightloop")
ENABLED_COPY = "enabled.yaml"
_SIGNS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
Folder = str | os.PathLike[str]


class Switch:
    """The state of a workspace's loop. It is stored as JSON, under these names.

    It is no dataclass, since importing that module would slow the stop hook.
    """

    # Whether the loop is on, and for which search.
    format = FORMAT
    enabled = False
    why = "it has not been enabled"
    """Why it is off."""
    damaged = False
    """Whether its file cannot be read. The loop is then off, and nothing is written to the file."""
    root = ""
    ledger = ""

    # The service.
    environment: dict[str, str] | None = None
    """The user's variables, for a service that starts after a reboot."""
    boot: str | None = None
    """The service manager that has our boot service."""
    boot_note = ""
    """What will happen after a reboot, in words."""
    service_pid = 0
    engine_pid = 0
    last_tick = 0.0
    next_tick = 0.0
    woken = False
    """Whether `resume` has asked for a tick now."""

    # Rounds, and their limits.
    brief = ""
    brief_stamp = ""
    """The stamp of the loop.yaml that the brief has its goal from."""
    rounds = 0
    max_rounds = 0
    spent = 0.0
    max_spend = 0.0
    submissions = 0
    """As many as there were when the last round began."""
    barren = 0
    """How many rounds have passed since the last new submission."""
    round_began = 0.0
    retired = ""
    """Why there will be no more rounds."""

    # The agent that the service starts.
    headless = False
    """Whether there is one."""
    token = ""
    """A random mark in the environment of its run in progress."""
    conversation = ""
    """The conversation that its next run resumes."""
    bound_token = ""
    """The token of the run whose conversation the hook has already seen."""
    last_bill: tuple[str, float, int] | None = None
    """A conversation, and the dollars and output tokens that its last run reported."""
    failures = 0
    """How many runs have failed in a row."""
    not_before = 0.0
    """When the next run may start."""

    # A conversation of the user's own that is attached to the loop.
    attach = ""
    """The client whose next conversation to stop becomes the owner."""
    owner = ""
    """The session that is sent the rounds."""
    transcript = ""
    """The file of its transcript. A write to it is a sign of life."""
    owner_seen = 0.0
    patience = 0.0
    """For how long a sign of life counts."""
    reminders = 0
    """How often in a row it has been told to wait for its verdict."""

    # What the stop hook did last.
    hook_fired = 0.0
    hook_released = 0.0
    release_reason = ""
    """Why it let the agent stop."""
    last_stop: tuple[str, list[str], str] | None = None
    """A session, the hook entries that have reported this stop, and what they were told."""


def path_in(root: Folder, name: str) -> str:
    """The path of a file in the loop's folder."""
    return os.path.join(root, FOLDER, name)


def stamp_of_config(root: Folder) -> str:
    """A text that changes whenever loop.yaml does."""
    with suppress(OSError):
        status = os.stat(os.path.join(root, "loop.yaml"))
        return f"{status.st_mtime_ns} {status.st_size}"
    return ""


def read(root: Folder) -> Switch:
    """The switch as it is now. Changes to it are not stored."""
    if not os.path.exists(path_in(root, "loop.db")):
        return Switch()
    with closing(sqlite3.connect(path_in(root, "loop.db"), timeout=10)) as db:
        switch = _load(db, root)
    # SQLite takes an emptied file for a new one. But the switch is written before the copy of loop.yaml is.
    if not vars(switch) and os.path.exists(path_in(root, ENABLED_COPY)):
        return _damaged(root, "it is empty")
    return switch


@contextmanager
def editing(root: Folder) -> Iterator[Switch]:
    """Edits the switch in one transaction. Changes to a damaged switch are dropped."""
    if not os.path.isdir(path_in(root, "")):
        os.mkdir(path_in(root, ""), 0o700)
        with open(path_in(root, ".gitignore"), "w") as file:
            file.write("*\n")
    switch = read(root)
    if switch.damaged:
        yield switch
        return
    with closing(sqlite3.connect(path_in(root, "loop.db"), timeout=10)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("CREATE TABLE IF NOT EXISTS switch (id INTEGER PRIMARY KEY, state TEXT NOT NULL)")
        switch = _load(db, root)
        before = json.dumps(vars(switch))
        yield switch
        after = json.dumps(vars(switch) | {"format": switch.format})
        if after != before and not switch.damaged:
            db.execute("INSERT OR REPLACE INTO switch VALUES (1, ?)", (after,))


def _load(db: sqlite3.Connection, root: Folder) -> Switch:
    switch = Switch()
    try:
        vars(switch).update(_stored_state(db))
    except (sqlite3.DatabaseError, ValueError) as error:
        if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_SIGNS_OF_DAMAGE):
            return _damaged(root, str(error))
        raise  # a lock or a full disk, which passes
    if switch.format > FORMAT:
        raise OSError(f"{path_in(root, 'loop.db')} was written by a newer nightloop. Upgrade to open it.")
    if switch.root and switch.root != os.path.realpath(root):  # its processes and boot service are the original's
        switch = Switch()
        switch.why = "the workspace has been moved or copied"
    return switch


def _stored_state(db: sqlite3.Connection) -> dict[str, object]:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return {}
    row = db.execute("SELECT state FROM switch").fetchone()
    if row is None:
        return {}
    state = json.loads(str(row[0]))
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise ValueError("it holds no switch")
    return state


def _damaged(root: Folder, cause: str) -> Switch:
    switch = Switch()
    switch.damaged = True
    switch.why = (
        f"its state file {path_in(root, 'loop.db')} is damaged ({cause[:100]}). "
        "`nightloop enable` sets that file aside and starts the loop again"
    )
    return switch


def set_aside(root: Folder) -> str:
    """Move a damaged switch to a new folder, whose path is returned. The loop is then as if never enabled."""
    import tempfile

    folder = tempfile.mkdtemp(prefix=time.strftime("damaged-%Y%m%d-%H%M%S-"), dir=path_in(root, ""))
    for name in (ENABLED_COPY, "loop.db-journal", "loop.db"):
        with suppress(FileNotFoundError):
            os.rename(path_in(root, name), os.path.join(folder, name))
    return folder


def keep_private(path: Folder) -> None:
    """Take away what the group and others may do with a file or folder, where its file system allows that."""
    with suppress(OSError):
        os.chmod(path, os.stat(path).st_mode & 0o700)


def switch_off(root: Folder, why: str) -> None:
    with editing(root) as switch:
        if switch.enabled:
            switch.enabled = False
            switch.why = why
            log(root, f"off: {why}")


def log(root: Folder, line: str) -> None:
    """Adds a line to what `nightloop logs` shows. A full disk must not stop the loop, so a failure is ignored."""
    with suppress(OSError), open(path_in(root, "loop.log"), "a", encoding="utf-8", errors="replace") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
