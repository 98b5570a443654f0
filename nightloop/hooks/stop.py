"""The stop hook: `python -m nightloop.hooks.stop CLIENT WORKSPACE`, with the client's JSON on standard input.

Whatever happens, it prints one object and exits with 0: to some clients any other status means "go on".
"""

import json
import os
import sys
import time

from nightloop.hooks import rounds
from nightloop.hooks.clients import Client, Payload, sender
from nightloop.runs import switch as switches
from nightloop.runs.switch import Switch

LONGEST_INPUT = 2**26
SAME_STOP_SECONDS = 5
REMINDERS = 3
REFRESH_SECONDS = 20
WAIT = "Your submission is still running. Call `nightloop wait`, which blocks until its verdict, and go on from that."


def answer(entry: str, root: str, payload: Payload) -> dict[str, str]:
    """`entry` is the client whose settings named us. Another may be reading them, so the payload says who asks."""
    client = sender(payload, entry)
    session = client.session(payload)
    if not os.path.isdir(switches.path_in(root, "")):
        return {}
    _refresh_brief(root)
    with switches.editing(root) as switch:
        last = switch.last_stop
        if switch.enabled and last and last[0] == session and entry not in last[1] and _just(switch.hook_fired):
            switch.last_stop = (session, [*last[1], entry], last[2])
            return client.block(last[2]) if last[2] else {}
        switch.hook_fired = time.time()
        try:
            text, reason = _decide(switch, client, payload, session)
        except Exception as error:
            text, reason = "", f"the ledger cannot be read ({error})"
        switch.last_stop = (session, [entry], text)
        if not text:
            switch.hook_released, switch.release_reason = time.time(), reason
    switches.log(root, f"hook: {client.name} {session[:40]!r} {'goes on' if text else 'may stop'}: {reason}")
    return client.block(text) if text else {}


def _just(moment: float) -> bool:
    return 0 <= time.time() - moment < SAME_STOP_SECONDS


def _decide(switch: Switch, client: Client, payload: Payload, session: str) -> tuple[str, str]:
    """What to tell the agent, or nothing, and why."""
    if not switch.enabled:
        return "", f"the loop is off: {switch.why}"
    if not session or not client.finished_its_turn(payload):
        return "", "this is not the end of a turn"
    headless = _is_our_run(switch, session)
    if not headless and not _is_owner(switch, client, payload, session):
        return "", "this conversation does not own the loop"
    if headless and rounds.owner_shows_life(switch):
        return "", "an attached conversation has the loop"
    submissions, pending = rounds.count_submissions(switch.ledger)
    if pending and headless:
        return "", "a submission is running; the service will resume it with the verdict"
    if pending:
        switch.reminders += 1
        return (WAIT, "it is to wait") if switch.reminders <= REMINDERS else ("", "it would not wait for its verdict")
    switch.reminders = 0
    if refusal := rounds.begin_round(switch, submissions):
        return "", refusal
    return rounds.prompt(switch, headless), f"round {switch.rounds}"


def _is_our_run(switch: Switch, session: str) -> bool:
    """Its first conversation only: one that the agent itself starts inherits the token too."""
    if not switch.token or os.environ.get(switches.AGENT_MARK) != switch.token:
        return False
    if switch.bound_token != switch.token:
        switch.bound_token, switch.conversation = switch.token, session
    return session == switch.conversation


def _is_owner(switch: Switch, client: Client, payload: Payload, session: str) -> bool:
    if switch.attach == client.name and switches.AGENT_MARK not in os.environ:
        switch.attach, switch.owner = "", session
    if session == switch.owner:
        switch.owner_seen, switch.transcript = time.time(), str(payload.get("transcript_path") or "")
    return session == switch.owner


def _refresh_brief(root: str) -> None:
    """The engine keeps it current, but may not yet have seen a new goal."""
    switch = switches.read(root)
    if switch.enabled and switch.brief_stamp != switches.stamp_of_config(root):
        import subprocess

        command = [sys.executable, *switches.PROGRAM, "-C", root, "brief"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=REFRESH_SECONDS)
        except subprocess.TimeoutExpired:
            switches.log(root, "hook: the brief could not be renewed in time")


def main() -> None:
    result, root = {}, sys.argv[-1]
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
