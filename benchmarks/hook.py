"""The stop hook's time over that of `python -c pass`, with 100,000 trials and 1,000 submissions on record.

python -m benchmarks.hook    # half a minute
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from nightloop.hooks.settings_edits import HOOK
from nightloop.runs import switch as switches
from nightloop.runs.ledger.ledger import open_ledger

TRIALS, SUBMISSIONS, REPEATS = 100_000, 1000, 100
ADD_TRIAL = """INSERT INTO trials
    (candidate, seed, proposer, state, score, tokens, seconds, machine_faults, at_fault, hardware)
    VALUES (?, 0, 'mcmc', 'done', 2.0, 1, 30.0, 0, 0, '{}')"""
ADD_SUBMISSION = "INSERT INTO submissions (candidate) VALUES (?)"
ADD_VERDICT = """INSERT INTO verdicts (challenger, champion, test, seeds, ruling, reason, trials)
    VALUES (?, '0', 0, '[]', ?, '', 0)"""


def fill(ledger: Path) -> None:
    with open_ledger(ledger, create=True), closing(sqlite3.connect(ledger)) as db, db:
        db.executemany(ADD_TRIAL, ([str(number)] for number in range(TRIALS)))
        db.execute(ADD_VERDICT, ["0", "first"])  # no round begins without a champion
        for number in range(SUBMISSIONS):
            db.execute(ADD_SUBMISSION, [json.dumps({"id": str(number), "edit": "x" * 800})])
            db.execute(ADD_VERDICT, [str(number), "worse"])


def timed(*arguments: str) -> tuple[float, bytes]:
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], input=b'{"session_id": "mine"}')
    return time.perf_counter() - began, printed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root, hook, bare = Path(folder).resolve(), [], []
        fill(root / "ledger.db")
        for _ in range(REPEATS):
            with switches.editing(root) as switch:
                switch.enabled, switch.root, switch.ledger, switch.owner = (
                    True,
                    str(root),
                    str(root / "ledger.db"),
                    "mine",
                )
                switch.brief, switch.barren, switch.max_rounds, switch.max_spend = "x" * 7500, 0, REPEATS, 1
            seconds, printed = timed("-P", "-m", HOOK, "claude", str(root))
            assert json.loads(printed)["decision"] == "block"
            hook.append(seconds)
            bare.append(timed("-c", "pass")[0])
    print(f"{1000 * median(hook):.0f} ms against {1000 * median(bare):.0f} ms: {median(hook) / median(bare):.1f} times")


if __name__ == "__main__":
    main()
