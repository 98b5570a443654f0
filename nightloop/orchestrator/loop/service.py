"""The background service: it keeps an engine running and an agent working, until the switch is off."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from apscheduler.schedulers.background import BackgroundScheduler
from filelock import Timeout

from nightloop.errors import NightloopError
from nightloop.orchestrator.engine.notify import DEADLINE_SECONDS, Event, Notifier
from nightloop.orchestrator.loop.agent_runner import Agent
from nightloop.orchestrator.loop.control import DISABLED, RESTARTED, control_lock, remove_boot_service
from nightloop.orchestrator.loop.stuck import StuckWatch
from nightloop.runs import switch as switches
from nightloop.runs.workspace import Workspace, open_workspace, service_lock
from nightloop.system.logs import open_shared_log
from nightloop.system.processes import NEW_SESSION

POLL_SECONDS = 0.5
FIRST_RESTART_SECONDS = 2
STEADY_SECONDS = 600
"""An engine that ran for this long before it ended is restarted without the delay that has built up."""
LONGEST_LOG = 2**23


def serve(root: Path, standby: bool) -> None:
    """Runs the service, unless another does. On `standby`, it then waits to take that one's place."""
    lock = service_lock(root)
    while switches.read(root).enabled and not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            if not standby:
                return
    if not lock.is_locked:
        return
    with switches.editing(root) as switch:
        switch.service_pid = os.getpid()
        switch.token = ""
    os.environ.update(switch.environment or {})
    with open_shared_log(switches.path_in(root, "loop.log")) as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with suppress(KeyboardInterrupt):
        if switch.enabled:
            _Service(open_workspace(root)).run()
        with suppress(Timeout), control_lock(root).acquire(timeout=0):  # if it is taken, `disable` is at work
            remove_boot_service(root)


class _Service:
    """Polls the switch, the engine and the agent, and acts on the scheduler's ticks."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._root = workspace.root
        self._ticked = threading.Event()
        self._engine: subprocess.Popen[bytes] | None = None
        self._engine_began = 0.0
        self._restart_at = 0.0
        self._engine_failures = 0
        self._notifier = Notifier(workspace)
        self._stuck_watch = StuckWatch()
        self._trouble: str | None = None

    def run(self) -> None:
        loop = self._workspace.config.loop
        scheduler = BackgroundScheduler(timezone=UTC)
        # However many ticks a suspend has missed, one runs. Nothing is stored, as there is one at every start.
        options = {"misfire_grace_time": None, "coalesce": True, "next_run_time": datetime.now(UTC)}
        job = scheduler.add_job(self._ticked.set, "interval", seconds=loop.every, **options)
        scheduler.start()
        switches.log(self._root, "service: started")
        with closing(Agent(self._root, loop)) as agent:
            switch = switches.read(self._root)
            while switch.enabled:
                scheduler.wakeup()  # it would sleep through a suspend, or a jump of the clock
                with self._logging_trouble():
                    if self._ticked.is_set() or switch.woken:
                        self._ticked.clear()
                        self._restart_at = 0
                        agent.tick()
                        self._tick(scheduler.get_job(job.id).next_run_time.timestamp())
                    self._keep_the_engine_running()
                    agent.poll(switch)
                    self._tell_if_stuck()
                time.sleep(POLL_SECONDS)
                switch = switches.read(self._root)
        scheduler.shutdown()
        switches.log(self._root, f"service: stopped: {switch.why}")
        self._tell_of_the_end(switch.why)

    def _tell_if_stuck(self) -> None:
        cause = self._stuck_watch.new_cause(switches.read(self._root), self._engine_failures)
        if cause:
            switches.log(self._root, f"service: stuck. {cause}")
            self._notifier.send(Event.STUCK, cause)

    def _tell_of_the_end(self, why: str) -> None:
        """Tell of an end that the user did not ask for, once the engine has told of its last promotion."""
        if self._workspace.config.loop.notify and why not in (DISABLED, RESTARTED):
            if self._engine:
                with suppress(subprocess.TimeoutExpired):
                    self._engine.wait(DEADLINE_SECONDS)
            self._notifier.send(Event.END, f"Stopped: {why}.")
        self._notifier.close()

    @contextmanager
    def _logging_trouble(self) -> Iterator[None]:
        """Survive a fault, and log it once for as long as it lasts."""
        try:
            yield
        except (NightloopError, OSError, sqlite3.Error) as error:
            if str(error) != self._trouble:
                switches.log(self._root, f"service: {error}")
            self._trouble = str(error)
        else:
            self._trouble = None

    def _tick(self, next_tick: float) -> None:
        if next_tick <= time.time():  # the job may run just before its next time is set
            next_tick = time.time() + self._workspace.config.loop.every
        with switches.editing(self._root) as switch:
            switch.next_tick = next_tick
            switch.woken = False
            switch.last_tick = time.time()
        self._rotate_log()
        switches.log(self._root, "service: tick")

    def _rotate_log(self) -> None:
        """Empties a long log in place. `logging` would rename it, under the other processes that append to it."""
        log = Path(switches.path_in(self._root, "loop.log"))
        if log.stat().st_size > LONGEST_LOG:
            log.with_suffix(".log.1").write_bytes(log.read_bytes()[-LONGEST_LOG:])
            log.write_bytes(b"")

    def _keep_the_engine_running(self) -> None:
        """Restarts an engine that has ended: at once on a tick, and between ticks ever more slowly."""
        if self._engine and self._engine.poll() is not None:
            switches.log(self._root, f"service: the engine ended with status {self._engine.returncode}")
            self._engine = None
            self._schedule_restart()
        is_due = self._engine is None and time.monotonic() >= self._restart_at
        if is_due and not self._workspace.engine_running():
            self._start_engine()

    def _schedule_restart(self) -> None:
        was_steady = time.monotonic() - self._engine_began > STEADY_SECONDS
        if was_steady:
            self._engine_failures = 0
        self._restart_at = time.monotonic() + FIRST_RESTART_SECONDS * 2 ** min(self._engine_failures, 20)
        self._engine_failures += 1

    def _start_engine(self) -> None:
        with switches.editing(self._root) as switch:
            if switch.enabled:  # in a session of its own, so that the search goes on if we are killed
                command = [sys.executable, *switches.PROGRAM, "-C", str(self._root), "engine"]
                self._engine = subprocess.Popen(command, cwd=self._root, stdin=subprocess.DEVNULL, **NEW_SESSION)
                self._engine_began = time.monotonic()
                switch.engine_pid = self._engine.pid
