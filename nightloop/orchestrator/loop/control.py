"""Turning the loop on and off."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from nightloop.errors import NightloopError
from nightloop.hooks.clients.base import Client
from nightloop.orchestrator.commands.agent import check_chat_agent
from nightloop.orchestrator.commands.guard import refuse_an_agent
from nightloop.orchestrator.loop.boot import registration
from nightloop.orchestrator.loop.boot.command import service_command
from nightloop.orchestrator.loop.processes import loop_process, stop_loop_processes
from nightloop.runs import switch as switches
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.switch import Switch
from nightloop.runs.workspace import CONFIG_NAME, Workspace, enabled_copy, open_workspace, service_running
from nightloop.system.logs import open_shared_log
from nightloop.system.processes import NEW_SESSION
from nightloop.system.programs import find_program, is_batch_file

REMEMBERED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH", "HF_HOME", "HF_ENDPOINT"),
    *("RAY_AUTH_MODE", "NIGHTLOOP_KERNELS"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "GROK_HOME"),
)
"""The variables that the service gets back after a reboot. None is a secret."""
DISABLED = "it was disabled"
RESTARTED = "it is being restarted"
START_SECONDS = 30
DOUBT_SECONDS = 2
POLL_SECONDS = 0.05


def control_lock(root: Path) -> FileLock:
    """The lock that keeps two commands from turning the loop on or off at once."""
    return FileLock(switches.path_in(root, "control.lock"))


def enable(
    root: Path, attach: Client | None, session: str, with_boot: bool, tell: Callable[[str], None] = print
) -> Workspace:
    """Turns the loop on, after checking everything. One that is on is restarted only if loop.yaml has changed."""
    from nightloop.hooks.install import client_named, install
    from nightloop.orchestrator.engine.brief import write_brief
    from nightloop.orchestrator.engine.plan import search_plan
    from nightloop.tasks.fingerprint import require_same_task
    from nightloop.tasks.registry import task_of

    refuse_an_agent("`enable`")
    workspace = Workspace(root)
    loop_yaml = (root / CONFIG_NAME).read_bytes()
    loop = workspace.config.loop
    client = client_named(loop.coding_agent) if isinstance(loop.coding_agent, str) else None
    if loop.coding_agent:
        _check_agent(workspace, [client.program] if client else loop.coding_agent)
    workspace.create_storage()
    with open_ledger(workspace.ledger, create=True) as ledger:
        require_same_task(workspace, ledger.history(), ledger.metadata())
    task_of(workspace).check_inputs()
    search_plan(workspace)
    check_chat_agent(workspace)
    if switches.read(root).damaged:
        _set_the_switch_aside(root, tell)
    if _runs_in_the_foreground(workspace):
        raise NightloopError("The search is running in the foreground. Stop it there with Ctrl-C, then enable.")
    if client:
        install(client, root, headless=True)
    if attach:
        install(attach, root)

    with switches.editing(root):
        pass  # makes the folder that the lock is in
    switches.keep_private(switches.path_in(root, ""))
    with control_lock(root):
        is_unchanged = switches.read(root).enabled and enabled_copy(root).read_bytes() == loop_yaml
        if not is_unchanged:
            _stop(root, RESTARTED)
            _keep_enabled_copy(root, loop_yaml)
        brief = write_brief(workspace)
        with switches.editing(root) as switch:
            _turn_on(switch, workspace, attach, session)
            switch.brief = brief
            switch.brief_stamp = workspace.stamp
        switches.log(root, "on")
        start_service(root)
        _set_boot_service(root, with_boot)
        remove_boot_service(root)  # if the search has ended already
    return open_workspace(root)


def _keep_enabled_copy(root: Path, loop_yaml: bytes) -> None:
    copy = enabled_copy(root)
    copy.touch(0o600)
    with copy.open("wb") as file:
        file.write(loop_yaml)
        file.flush()
        os.fsync(file.fileno())


def _set_boot_service(root: Path, wanted: bool) -> None:
    if wanted:
        manager, note = registration.register(root)
    else:
        registration.unregister(root, switches.read(root).boot)
        manager = None
        note = "it will not start by itself: run `nightloop resume`"
    with switches.editing(root) as switch:
        switch.boot = manager
        switch.boot_note = note


def _set_the_switch_aside(root: Path, tell: Callable[[str], None]) -> None:
    disable(root)
    with control_lock(root):
        if switches.read(root).damaged:  # unless another `enable` came first
            folder = switches.set_aside(root)
            note = f"The loop's state file was damaged, and is kept in {folder}. Rounds and spend count from 0 again."
            switches.log(root, note)
            tell(note)


def _runs_in_the_foreground(workspace: Workspace) -> bool:
    """Whether `nightloop run` has the search. The loop's engine looks the same for a moment as it starts or ends."""
    root = workspace.root
    deadline = time.monotonic() + DOUBT_SECONDS
    while workspace.engine_running() and not loop_process(switches.read(root).engine_pid, root, "engine"):
        if time.monotonic() > deadline:
            return True
        time.sleep(POLL_SECONDS)
    return False


def _check_agent(workspace: Workspace, command: Sequence[str]) -> None:
    program = find_program(command[0], workspace.root, os.environ.get("PATH", os.defpath))
    if program is None:
        raise workspace.file.error(("loop", "agent"), f"{command[0]} is not on the PATH. Install it, or write null.")
    if is_batch_file(program) and any("{prompt}" in word for word in command):
        cause = f"{program.name} is a batch file, which would get only the prompt's first line"
        raise workspace.file.error(("loop", "agent"), f'{cause}. Give it "{{prompt_file}}" to read.')


def _turn_on(switch: Switch, workspace: Workspace, attach: Client | None, session: str) -> None:
    loop = workspace.config.loop
    if switch.ledger != str(workspace.ledger):  # rounds and spend belong to a search
        switch.rounds = 0
        switch.spent = 0.0
        switch.conversation = ""
    if attach or session or not switch.enabled:
        switch.attach = attach.name if attach else ""
        switch.owner = session
        switch.transcript = ""
        switch.owner_seen = time.time()

    switch.enabled = True
    switch.why = ""
    switch.root = str(workspace.root)
    switch.ledger = str(workspace.ledger)
    switch.environment = {name: os.environ[name] for name in REMEMBERED if name in os.environ}
    switch.max_rounds = loop.max_rounds
    switch.max_spend = loop.max_spend
    switch.patience = loop.every
    switch.headless = bool(loop.coding_agent)

    # Whatever held the agent back is forgotten.
    switch.retired = ""
    switch.last_stop = None
    switch.barren = 0
    switch.reminders = 0
    switch.failures = 0
    switch.not_before = 0.0


def resume(root: Path) -> None:
    """Starts the service if it is down, and has it tick now, which wakes an agent that rests or waits to try again."""
    with switches.editing(root) as switch:
        switch.woken = True
        switch.not_before = 0.0
        switch.reminders = 0
    start_service(root)


def start_service(root: Path) -> None:
    """Starts the service unless it is running, and waits until it is."""
    if service_running(root):
        return
    with open_shared_log(switches.path_in(root, "loop.log")) as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        service = psutil.Popen(service_command(root), cwd=root, **streams, **NEW_SESSION)
    deadline = time.monotonic() + START_SECONDS
    while not service_running(root) and switches.read(root).enabled:
        if service.poll() or time.monotonic() > deadline:
            raise NightloopError("The service did not start. See `nightloop logs`.")
        time.sleep(POLL_SECONDS)


def disable(root: Path) -> bool:
    """Turns the loop off, and returns whether it was on. The switch comes first, so all else would stop by itself."""
    was_on = switches.read(root).enabled
    if Path(switches.path_in(root, "")).is_dir():
        switches.switch_off(root, DISABLED)
        with control_lock(root):
            _stop(root, DISABLED)
            remove_boot_service(root)
    return was_on


def _stop(root: Path, why: str) -> None:
    switches.switch_off(root, why)
    stop_loop_processes(root)


def remove_boot_service(root: Path) -> None:
    """Removes the boot service, unless the loop is on."""
    switch = switches.read(root)
    if switch.damaged:
        registration.unregister_if_there(root)
    elif switch.boot and not switch.enabled:
        try:
            registration.unregister(root, switch.boot)
        except NightloopError as error:
            raise NightloopError(f"The loop is off, but its idle boot service is still registered: {error}.") from None
        with switches.editing(root) as switch:
            switch.boot = None
            switch.boot_note = ""
