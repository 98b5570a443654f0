"""The stop hook: `python -m nightloop.hooks.stop CLIENT WORKSPACE`, with the client's JSON on standard input.

Whatever happens, it prints one object and exits with 0: to some clients any other status means "go on".
"""

import json
import os
import sys
import time

from nightloop.hooks import rounds
from nightloop.hooks.clients.base import Client, Payload
from nightloop.hooks.clients.registry import sender
from nightloop.runs import switch as switches
from nightloop.runs.switch import Switch

LONGEST_INPUT = 2**26
SAME_STOP_SECONDS = 5
REMINDERS = 3
"""An agent that will not wait for its verdict is told to this many times."""
REFRESH_SECONDS = 20
WAIT = "Your submission is still running. Call `nightloop wait`, which blocks until its verdict, and go on from that."
WAIT_FOR_CHAMPION = "There is no champion yet. Change no file. Call `nightloop wait`, which blocks until there is one."


class _Decision:
    """What to tell the agent, and why. Without a prompt it may stop."""

    def __init__(self, reason: str, prompt: str = "") -> None:
        self.reason = reason
        self.prompt = prompt


def answer(entry: str, root: str, payload: Payload) -> dict[str, str]:
    """The reply to one stop of an agent.

    `entry` is the client whose settings named us. Another client may be reading them, so the payload says who asks.
    """
    client = sender(payload, entry)
    session = client.session(payload)
    if not os.path.isdir(switches.path_in(root, "")):
        return {}
    _refresh_brief(root)

    with switches.editing(root) as switch:
        prompt = _prompt_already_given(switch, session, entry)
        if prompt is not None:
            return _reply(client, prompt)

        switch.hook_fired = time.time()
        try:
            decision = _decide(switch, client, payload, session)
        except Exception as error:
            decision = _Decision(f"the ledger cannot be read ({error})")
        switch.last_stop = (session, [entry], decision.prompt)
        if not decision.prompt:
            switch.hook_released = time.time()
            switch.release_reason = decision.reason

    outcome = "goes on" if decision.prompt else "may stop"
    switches.log(root, f"hook: {client.name} {session[:40]!r} {outcome}: {decision.reason}")
    return _reply(client, decision.prompt)


def _reply(client: Client, prompt: str) -> dict[str, str]:
    return client.block(prompt) if prompt else {}


def _prompt_already_given(switch: Switch, session: str, entry: str) -> str | None:
    """What this same stop was told through another entry. A client may run the hooks in other clients' files too."""
    if not (switch.enabled and switch.last_stop):
        return None
    last_session, entries, prompt = switch.last_stop
    is_recent = 0 <= time.time() - switch.hook_fired < SAME_STOP_SECONDS
    if not is_recent or session != last_session or entry in entries:
        return None
    switch.last_stop = (session, [*entries, entry], prompt)
    return prompt


def _decide(switch: Switch, client: Client, payload: Payload, session: str) -> _Decision:
    if not switch.enabled:
        return _Decision(f"the loop is off: {switch.why}")
    if not session or not client.finished_its_turn(payload):
        return _Decision("this is not the end of a turn")

    headless = _is_our_run(switch, session)
    if not headless and not _is_owner(switch, client, payload, session):
        return _Decision("this conversation does not own the loop")
    if headless and rounds.owner_shows_life(switch):
        return _Decision("an attached conversation has the loop")

    submissions, pending = rounds.count_submissions(switch.ledger)
    if pending and headless:
        return _Decision("a submission is running; the service will resume it with the verdict")
    if pending:
        return _remind(switch, WAIT)
    if not rounds.has_champion(switch.ledger):
        return _remind(switch, WAIT_FOR_CHAMPION)
    switch.reminders = 0

    refusal = rounds.begin_round(switch, submissions)
    if refusal:
        return _Decision(refusal)
    return _Decision(f"round {switch.rounds}", prompt=rounds.prompt(switch, headless))


def _remind(switch: Switch, reminder: str) -> _Decision:
    """Tells the agent to wait, which costs no round, unless it has ignored that too often."""
    switch.reminders += 1
    if switch.reminders > REMINDERS:
        return _Decision("it would not wait")
    return _Decision("it is to wait", prompt=reminder)


def _is_our_run(switch: Switch, session: str) -> bool:
    """Whether this is the service's own run. Only its first conversation is: any that it starts inherit the token."""
    if not switch.token or os.environ.get(switches.AGENT_MARK) != switch.token:
        return False
    if switch.bound_token != switch.token:
        switch.bound_token = switch.token
        switch.conversation = session
    return session == switch.conversation


def _is_owner(switch: Switch, client: Client, payload: Payload, session: str) -> bool:
    """Whether this is the attached conversation. If `enable --attach` still waits for one, this becomes it."""
    if switch.attach == client.name and switches.AGENT_MARK not in os.environ:
        switch.attach = ""
        switch.owner = session
    if session != switch.owner:
        return False
    switch.owner_seen = time.time()
    switch.transcript = str(payload.get("transcript_path") or "")
    return True


def _refresh_brief(root: str) -> None:
    """Has the brief written anew if loop.yaml has changed. The engine may not yet have seen a new goal."""
    switch = switches.read(root)
    if switch.enabled and switch.brief_stamp != switches.stamp_of_config(root):
        import subprocess

        command = [sys.executable, *switches.PROGRAM, "-C", root, "brief"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=REFRESH_SECONDS)
        except subprocess.TimeoutExpired:
            switches.log(root, "hook: the brief could not be renewed in time")


def main() -> None:
    root = sys.argv[-1]
    result = {}
    try:
        payload = json.loads(sys.stdin.buffer.read(LONGEST_INPUT))
        if not isinstance(payload, dict):
            raise ValueError("the input is not a JSON object")
        result = answer(sys.argv[1], root, payload)
    except BaseException as error:
        switches.log(root, f"hook: the agent may stop: {type(error).__name__}: {str(error)[:200]}")
    try:
        os.write(1, json.dumps(result).encode())
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
