"""The one source of truth: a SQLite file in which every change is one transaction."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nightloop.errors import NightloopError
from nightloop.runs.history import History, machine_of
from nightloop.runs.records import FOUL, Candidate, Objective, Point, Ruling, State, Trial, Verdict

FORMAT = 2
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS candidates (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, setting_id TEXT NOT NULL, setting TEXT NOT NULL,
    params TEXT NOT NULL, parameters INTEGER NOT NULL, proposer TEXT NOT NULL,
    parent TEXT REFERENCES candidates, edit TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY, candidate TEXT NOT NULL REFERENCES candidates, seed INTEGER NOT NULL,
    proposer TEXT NOT NULL, state TEXT NOT NULL, score REAL, reason TEXT, tokens INTEGER NOT NULL,
    seconds REAL NOT NULL, machine_faults INTEGER NOT NULL, at_fault INTEGER NOT NULL,
    hardware TEXT NOT NULL, started REAL, ended REAL,
    UNIQUE (candidate, seed), CHECK ((state = 'done') = (score IS NOT NULL)));
CREATE TABLE IF NOT EXISTS curves (trial INTEGER PRIMARY KEY REFERENCES trials, points TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS diagnostics (trial INTEGER PRIMARY KEY REFERENCES trials, figures TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS verdicts (
    id INTEGER PRIMARY KEY, challenger TEXT NOT NULL REFERENCES candidates, champion TEXT REFERENCES candidates,
    test INTEGER NOT NULL, seeds TEXT NOT NULL, ruling TEXT NOT NULL, reason TEXT NOT NULL, trials INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS submissions (id INTEGER PRIMARY KEY, candidate TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_RANKING = """SELECT candidate FROM trials GROUP BY candidate
    HAVING count(score) AND NOT total(state = 'rejected' AND instr(reason, ?) = 1)
    ORDER BY max(at_fault), ? * avg(score), min(id)"""
_OF_INTEREST = """SELECT value FROM json_each(?) UNION SELECT candidate FROM trials WHERE state = 'running'
    UNION SELECT challenger FROM verdicts WHERE ruling IN ('first', 'better') OR id = (SELECT max(id) FROM verdicts)"""
_JSON_COLUMNS = ("setting", "params", "hardware", "seeds")


class Ledger:
    """Open one per thread, with `open_ledger`. Only the engine writes, but for submissions and notes."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def history(self) -> History:
        with self._db:
            self._db.execute("BEGIN")  # one snapshot, though the engine may be writing
            return self._history("")

    def excerpt(self, top: int) -> tuple[History, int]:
        """Enough of the history for its counts and its best `top` rows, and how many rows it has in all."""
        with self._db:
            self._db.execute("BEGIN")
            facts, kinds = self.facts(), self._db.execute("SELECT DISTINCT hardware FROM trials WHERE hardware != '{}'")
            if facts.get("machine") and any(machine_of(_decoded(kind)) != facts["machine"] for [kind] in kinds):
                return (history := self._history("")), len(history.in_order())
            sign = Objective(**facts.get("objective", {})).loss(1)
            ranked = [candidate for [candidate] in self._db.execute(_RANKING, (FOUL, sign))]
            history = self._history(_OF_INTEREST, json.dumps(ranked[: top + 8]))  # sums may round near ties apart
            counts = self._db.execute("SELECT state, count(*) FROM trials GROUP BY state")
            history.counts = Counter({State(state): count for state, count in counts})
            return history, len(ranked)

    def _history(self, only: str, *arguments: object) -> History:
        candidates = self._rows(f"candidates {only and f'WHERE id IN ({only})'} ORDER BY rowid", *arguments)
        trials = self._rows(f"trials {only and f'WHERE candidate IN ({only})'} ORDER BY id", *arguments)
        verdicts, facts = map(_verdict, self._rows("verdicts ORDER BY id")), self.facts()
        rest = facts.get("machine"), Objective(**facts.get("objective", {}))
        history = History((Candidate(**row) for row in candidates), map(_trial, trials), verdicts, *rest)
        history.submissions = self.submissions()
        return history

    def submissions(self, after: int = 0) -> list[Candidate]:
        rows = self._rows("submissions WHERE id > ? ORDER BY id", after)
        return [Candidate(**_decoded(row["candidate"])) for row in rows]

    def submit(self, candidate: Candidate) -> None:
        with self._db:
            self._insert("INTO submissions", {"candidate": json.dumps(asdict(candidate))})

    def notes(self, latest: int = 10) -> list[str]:
        return [row["text"] for row in self._rows("notes ORDER BY id DESC LIMIT ?", latest)][::-1]

    def add_note(self, text: str) -> None:
        with self._db:
            self._insert("INTO notes", {"text": text})

    def resize(self, candidate: Candidate) -> None:
        """A model file's size is known only once it has been built."""
        with self._db:
            self._db.execute("UPDATE candidates SET parameters = ? WHERE id = ?", (candidate.parameters, candidate.id))

    def facts(self) -> dict[str, Any]:
        return {row["key"]: _decoded(row["value"]) for row in self._rows("facts")}

    def check(self) -> None:
        """Raises if any page is damaged. Ordinary reads would miss those that they do not need."""
        if (found := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(found.rpartition("\n")[2])

    def copy_to(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # so that it is one file

    def has_trials(self) -> bool:
        return self._db.execute("SELECT 1 FROM trials").fetchone() is not None

    def finished(self) -> list[tuple[int, float]]:
        """Each finished trial's number, and when it began."""
        query = "SELECT id, coalesce(started, ended) FROM trials WHERE state NOT IN ('queued', 'running') ORDER BY id"
        return list(map(tuple, self._db.execute(query)))

    def finished_trial(self, number: int) -> tuple[Candidate, Trial, list[Point]]:
        [trial] = map(_trial, self._rows("trials WHERE id = ?", number))
        [candidate] = self._rows("candidates WHERE id = ?", trial.candidate)
        [curve] = self._rows("curves WHERE trial = ?", number)
        return Candidate(**candidate), trial, [Point(*point) for point in _decoded(curve["points"])]

    def diagnostics(self, trial: int) -> dict[str, float]:
        return next((_decoded(row["figures"]) for row in self._rows("diagnostics WHERE trial = ?", trial)), {})

    def note(self, facts: Mapping[str, Any]) -> None:
        with self._db:
            self._note(facts)

    def enqueue(self, candidate: Candidate, trial: Trial, verdict: Verdict | None, facts: Mapping[str, Any]) -> None:
        """A proposal, together with the verdict that it serves and the proposers' state after it."""
        with self._db:
            self._insert("OR IGNORE INTO candidates", asdict(candidate))  # a repeat's is known
            self._insert("INTO trials", asdict(trial))
            if verdict:
                self._insert("OR REPLACE INTO verdicts", asdict(verdict))
            self._note(facts)

    def rule(self, verdict: Verdict) -> None:
        with self._db:
            self._insert("OR REPLACE INTO verdicts", asdict(verdict))

    def update(
        self,
        trial: Trial,
        curve: Sequence[Point],
        facts: Mapping[str, Any],
        diagnostics: Mapping[str, float] | None = None,
    ) -> None:
        """Move a trial to its next state. A finished trial has a curve, and never changes again."""
        row = _encoded(asdict(trial))
        assignments = ", ".join(f"{column} = :{column}" for column in row)
        with self._db:
            query = f"UPDATE trials SET {assignments} WHERE id = :id AND state IN ('queued', 'running')"
            if self._db.execute(query, row).rowcount != 1:
                raise AssertionError(f"trial {trial.id} is not waiting for a result")
            if trial.state.finished:
                self._insert("INTO curves", {"trial": trial.id, "points": json.dumps(curve)})
            if diagnostics:
                self._insert("INTO diagnostics", {"trial": trial.id, "figures": json.dumps(diagnostics)})
            self._note(facts)

    def requeue_interrupted(self) -> None:
        with self._db:
            self._db.execute("UPDATE trials SET state = 'queued', started = NULL WHERE state = 'running'")

    def _note(self, facts: Mapping[str, Any]) -> None:
        for key, value in facts.items():
            self._insert("OR REPLACE INTO facts", {"key": key, "value": json.dumps(value)})

    def _insert(self, where: str, row: dict[str, Any]) -> None:
        places = ", ".join(f":{column}" for column in row)
        self._db.execute(f"INSERT {where} ({', '.join(row)}) VALUES ({places})", _encoded(row))

    def _rows(self, where: str, *arguments: object) -> Iterator[dict[str, Any]]:
        for row in self._db.execute(f"SELECT * FROM {where}", arguments):
            yield {key: _decoded(value) if key in _JSON_COLUMNS else value for key, value in dict(row).items()}


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a record is garbled") from None


def _encoded(row: dict[str, Any]) -> dict[str, Any]:
    return {key: json.dumps(value) if key in _JSON_COLUMNS else value for key, value in row.items()}


def _trial(row: dict[str, Any]) -> Trial:
    row.update(state=State(row["state"]), at_fault=bool(row["at_fault"]))
    return Trial(**row)


def _verdict(row: dict[str, Any]) -> Verdict:
    row.update(ruling=Ruling(row["ruling"]), seeds=tuple(row["seeds"]))
    return Verdict(**row)


class DamagedError(NightloopError):
    pass


def backup_of(ledger: Path) -> Path:
    return ledger.with_suffix(".backup.db")


@contextmanager
def open_ledger(path: Path, *, create: bool = False) -> Iterator[Ledger]:
    """Without `create`, a search that has not started reads as an empty ledger, and no file appears."""
    try:
        if backup_of(path).exists() and not (path.exists() and path.stat().st_size):
            raise sqlite3.DatabaseError("it is missing or empty")  # SQLite would take that for a new one
        with closing(sqlite3.connect(path if create or path.exists() else ":memory:", timeout=30)) as connection:
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise NightloopError(f"{path} was written by a newer nightloop (format {version}). Upgrade to open it.")
            if version == 0 and not create:  # the engine is only now making it
                connection = sqlite3.connect(":memory:")
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA synchronous = FULL")  # a commit must survive a power cut
            connection.execute("PRAGMA foreign_keys = ON")
            if create:
                Ledger(connection).check()  # nothing is written to a damaged one
                connection.execute("PRAGMA journal_mode = WAL")  # readers never block the engine
            if version < FORMAT:  # each format has only added tables
                connection.executescript(_SCHEMA)
            yield Ledger(connection)
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            mend = "`nightloop restore` brings back its backup" if backup_of(path).exists() else "It has no backup"
            raise DamagedError(f"The ledger {path} is damaged: {error}. It is left as it is. {mend}.") from error
        mend = "Its finished trials are untouched. Check the disk, and run again."
        raise NightloopError(f"Cannot use the ledger {path}: {error}. {mend}") from error
