"""Whether the goal is reissued once more. The hook and the service share these rules, and only the standard library."""

import os
import sqlite3
import time
from contextlib import closing, suppress

from nightloop.runs.switch import Switch

BARREN_ROUNDS = 3
"""After so many rounds without a new submission, the agent rests until the next tick."""
_PENDING = """
SELECT count(*), total(coalesce(latest, 0) <= {verdicts_before}) FROM submissions
LEFT JOIN (SELECT challenger, max(id) AS latest FROM verdicts WHERE ruling != 'open' GROUP BY challenger)
ON challenger = json_extract(candidate, '$.id')
"""
_CROWNING = "SELECT 1 FROM verdicts WHERE ruling = 'first'"
_AT_THE_FINAL_BUDGET = " AND budget IS (SELECT json_extract(value, '$') FROM facts WHERE key = 'final_budget')"


def count_submissions(ledger: str) -> tuple[int, int]:
    """How many submissions there are, and how many have no verdict. It reads no trial, so it is always quick."""
    with closing(_connect(ledger)) as db:
        query = _PENDING.format(verdicts_before="verdicts_before" if _format_of(db) >= 3 else 0)
        count, pending = db.execute(query).fetchone()
    return count, int(pending)


def has_champion(ledger: str) -> bool:
    """Whether there is a champion. Until then, an agent has nothing to improve on, and no round begins."""
    with closing(_connect(ledger)) as db:
        query = _CROWNING + _AT_THE_FINAL_BUDGET if _format_of(db) >= 5 else _CROWNING
        return db.execute(query).fetchone() is not None


def _format_of(db: sqlite3.Connection) -> int:
    """The ledger may be in an earlier format, as the hook may be the first to run after an upgrade."""
    return db.execute("PRAGMA user_version").fetchone()[0]


def _connect(ledger: str) -> sqlite3.Connection:
    os.stat(ledger)  # or connecting would make one
    return sqlite3.connect(ledger, timeout=5)


def used_up(switch: Switch) -> str:
    """The limit on rounds or spend that has been reached, in words, or nothing."""
    if switch.rounds >= switch.max_rounds:
        return f"the limit of {switch.max_rounds} rounds is reached"
    if switch.spent >= switch.max_spend:
        return f"the limit of ${switch.max_spend:g} is reached"
    return ""


def begin_round(switch: Switch, submissions: int) -> str:
    """Counts a round, or returns why there is none."""
    if submissions != switch.submissions:
        switch.submissions = submissions
        switch.barren = 0
    switch.retired = used_up(switch)
    if switch.retired:
        return switch.retired
    if switch.barren >= BARREN_ROUNDS:
        return f"{BARREN_ROUNDS} rounds brought no new submission; the next tick tries again"
    switch.rounds += 1
    switch.barren += 1
    switch.round_began = time.time()
    return ""


def prompt(switch: Switch, headless: bool) -> str:
    """What the agent is sent at the start of a round."""
    if headless:
        waiting = "After you submit, end your turn: you will be resumed with the verdict."
    else:
        waiting = "After you submit, call `nightloop wait`, which blocks until the verdict."
    return f"Round {switch.rounds} of {switch.max_rounds}, sent by nightloop. {waiting}\n\n{switch.brief}"


def owner_shows_life(switch: Switch) -> bool:
    """Whether an attached conversation has been active lately, so that no headless run should start."""
    seen = switch.owner_seen
    with suppress(OSError, ValueError):
        seen = max(seen, os.stat(switch.transcript).st_mtime)
    return bool(switch.owner or switch.attach) and time.time() - seen < switch.patience
