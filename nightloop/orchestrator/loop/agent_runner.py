"""Headless rounds: one run of the agent at a time, under a deadline, resuming its conversation."""

import os
import re
import secrets
import subprocess
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from nightloop.config.loop_yaml import Loop
from nightloop.hooks import rounds
from nightloop.hooks.clients.registry import CLIENTS
from nightloop.orchestrator.engine.brief import write_brief
from nightloop.orchestrator.loop.spend import count_spend
from nightloop.runs import switch as switches
from nightloop.runs.capped_log import CappedLog, WholeLines, drain
from nightloop.runs.switch import Switch
from nightloop.runs.views.diff import mask_of
from nightloop.runs.workspace import open_workspace
from nightloop.system.processes import keeping
from nightloop.units import format_duration

FIRST_DELAY = 30
LONGEST_DELAY = 4 * 3600
"""The seconds between a failed run and the next double from the first to the longest."""
FAILURES_TO_START_AFRESH = 3
# Within a JSON string the quotes are escaped, so nothing that the model says can match these.
_SESSION = re.compile(r'"(?:session_id|thread_id|sessionId)":\s*"(\w[\w.-]*)"')
_ERROR = re.compile(r'"is_error":\s*true|"type":\s*"turn\.failed"|"stopReason":\s*"[Cc]ancelled"')


def agent_command(loop: Loop, switch: Switch, prompt: str, prompt_file: str) -> list[str]:
    """The command of one run: the user's own, or that of the client which loop.yaml names."""
    if isinstance(loop.coding_agent, list):
        words = [word.replace("{prompt_file}", prompt_file) for word in loop.coding_agent]
        return [word.replace("{prompt}", prompt) for word in words] + loop.args
    client = CLIENTS[loop.coding_agent or ""]
    session = switch.conversation
    if not re.fullmatch(r"\w[\w.-]*", session):  # a hook was told it, so it could be anything, even an option
        session = ""
    dollars_left = switch.max_spend - switch.spent
    return [client.program, *client.headless(prompt_file, session, dollars_left, loop.args)]


@dataclass
class _Run:
    """A run of the agent in progress."""

    process: "subprocess.Popen[bytes]"
    reader: threading.Thread
    log: CappedLog
    submissions: int
    """How many there were when it began."""


class Agent:
    """Starts the headless agent when a round is due, and accounts for each run when it ends."""

    def __init__(self, root: Path, loop: Loop) -> None:
        self._root = root
        self._loop = loop
        self._stack = ExitStack()
        self._due = False
        self._run: _Run | None = None

    def tick(self) -> None:
        """Makes a round due, even for an agent that rests after rounds without a submission."""
        if self._run is None:
            self._due = True
            with switches.editing(self._root) as switch:
                switch.barren %= rounds.BARREN_ROUNDS

    def poll(self, switch: Switch) -> None:
        """Ends the run in progress if it is over or late, or else starts one if that is due."""
        if self._run:
            self._run.log.save()
            late = time.time() - switch.round_began > self._loop.deadline
            if late or self._run.process.poll() is not None:
                self._finish(self._run, switch.ledger)
        elif self._loop.coding_agent and not switch.retired and not rounds.owner_shows_life(switch):
            submissions, pending = rounds.count_submissions(switch.ledger)
            has_new_verdict = submissions != switch.submissions
            # At a limit, the attempt to begin a round is what records that there will be no more.
            wanted = self._due or has_new_verdict or rounds.used_up(switch)
            is_ready = not pending and time.time() >= switch.not_before
            if wanted and is_ready and rounds.has_champion(switch.ledger):
                self._start(submissions)

    def close(self) -> None:
        self._stack.close()

    def _start(self, submissions: int) -> None:
        workspace = open_workspace(self._root)
        write_brief(workspace)
        mask = mask_of(workspace)
        with switches.editing(self._root) as switch:
            refusal = rounds.begin_round(switch, submissions) if switch.enabled else "the loop is off"
            switch.token = "" if refusal else secrets.token_hex(8)
        self._due = False
        if refusal:
            switches.log(self._root, f"agent: {refusal}")
            return
        switches.log(self._root, f"agent: round {switch.rounds} begins")
        process = self._launch(switch)
        log = CappedLog(Path(switches.path_in(self._root, "agent.log")))
        reader = drain(process.stdout, WholeLines(log, mask).feed)
        self._run = _Run(process=process, reader=reader, log=log, submissions=submissions)

    def _launch(self, switch: Switch) -> "subprocess.Popen[bytes]":
        """Starts a run. A client reads its prompt as input: on Windows, its arguments would end at a line break."""
        prompt = rounds.prompt(switch, headless=True).replace("\0", " ")
        prompt_file = Path(switches.path_in(self._root, "prompt.txt"))
        prompt_file.write_bytes(prompt.encode(errors="replace"))
        command = agent_command(self._loop, switch, prompt, str(prompt_file))
        environment = os.environ | {switches.AGENT_MARK: switch.token, "PWD": str(self._root)}
        is_client = isinstance(self._loop.coding_agent, str)
        input_file = prompt_file if is_client else Path(os.devnull)
        with input_file.open("rb") as stdin:
            pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
            return self._stack.enter_context(keeping(command, environment, cwd=self._root, **pipes))

    def _finish(self, run: _Run, ledger: str) -> None:
        status = run.process.poll()
        if status is not None:
            run.reader.join(5)
        self._stack.close()
        self._run = None
        output = run.log.text()
        run.log.save()
        failure = self._failure(status, output)
        with switches.editing(self._root) as switch:
            switch.token = ""
            session = _SESSION.search(output)
            if session:
                switch.conversation = session[1]
            count_spend(switch, output, from_claude=self._loop.coding_agent == "claude")
            if failure:
                delay = self._back_off(switch)
            else:
                switch.failures = 0
        submissions, _ = rounds.count_submissions(ledger)
        self._due = bool(failure) or submissions != run.submissions
        if not failure:
            switches.log(self._root, "agent: its turn has ended")
            return
        last_line = "".join(run.log.last_lines()[-1:])
        switches.log(self._root, f"agent: failed, {failure}: {last_line}; the next try is in {format_duration(delay)}")
        if status is not None:  # one that ran to its deadline has had its round
            self._refund_the_round(submissions)

    def _failure(self, status: int | None, output: str) -> str | None:
        """How a run failed, if it did. One without a status was killed."""
        if status is None:
            return f"it was killed after {format_duration(self._loop.deadline)} (loop.deadline)"
        if status:
            return f"exit status {status}"
        if _ERROR.search(output):
            return "an error"
        return None

    def _back_off(self, switch: Switch) -> float:
        """Count a failure, and return the seconds until the next try."""
        first_delay = min(FIRST_DELAY, self._loop.every)
        delay = min(first_delay * 2 ** min(switch.failures, 20), LONGEST_DELAY)
        switch.failures += 1
        switch.not_before = time.time() + delay
        switch.barren = max(0, switch.barren - 1)
        if switch.failures % FAILURES_TO_START_AFRESH == 0:  # the conversation itself may be what is broken
            switch.conversation = ""
        return delay

    def _refund_the_round(self, submissions: int) -> None:
        """Give back a failed run's last round, unless it brought a submission. The growing delay limits the cost."""
        with switches.editing(self._root) as switch:
            if submissions == switch.submissions and not switch.retired:
                switches.log(self._root, f"agent: round {switch.rounds} is not counted")
                switch.rounds = max(0, switch.rounds - 1)
