"""The one source of truth: a SQLite file in which every change is one transaction."""

import gc
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightloop.config.recipe import Params
from nightloop.errors import NightloopError
from nightloop.runs.ledger import rows
from nightloop.runs.ledger.errors import backup_of, explain, explaining_errors
from nightloop.runs.ledger.excerpts import candidates_of_an_excerpt, ranked_candidates
from nightloop.runs.ledger.exchanges import USAGE, Exchange, Usage, exchange_from_row, exchange_to_row
from nightloop.runs.ledger.history import History, hardware_key
from nightloop.runs.ledger.metadata import Metadata, ProposerState, from_stored, to_stored
from nightloop.runs.ledger.migrations import FORMAT, format_of, migrate
from nightloop.runs.ledger.records import Candidate, ImportedTrial, Point, State, Submission, Trial, Verdict

LOCK_WAIT_SECONDS = 30


class Ledger:
    """A connection to one search's ledger. Open one for each thread, with `open_ledger`.

    Any process may read, and add submissions, notes and imported trials. Only the engine writes trials and verdicts,
    by its `Recorder`.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._db = connection
        self._path = path

    # Reading

    def history(self) -> History:
        with self._snapshot():
            history = self._whole_history(self.metadata())
            history.imported = self.imported()
            return history

    def excerpt(self, top: int) -> tuple[History, int]:
        """Enough of the history for its counts and its best `top` rows, and the length of the whole leaderboard."""
        with self._snapshot():
            metadata = self.metadata()
            if self._has_other_conditions(metadata):  # the ranking in SQL knows none
                history = self._whole_history(metadata)
                return history, len(history.in_order())

            ranked = ranked_candidates(self._db, metadata)
            chosen = json.dumps(candidates_of_an_excerpt(self._db, metadata, ranked, top))
            is_chosen = "IN (SELECT value FROM json_each(?))"
            history = self._history_of(
                metadata,
                candidates=self._select(f"candidates WHERE id {is_chosen} ORDER BY rowid", chosen),
                trials=self._select(f"trials WHERE candidate {is_chosen} ORDER BY id", chosen),
            )
            self._count_all_trials(history)
            return history, len(ranked)

    def metadata(self) -> Metadata:
        with explaining_errors(self._path):
            return from_stored({row["key"]: rows.from_json(row["value"]) for row in self._select("facts")})

    def submissions(self, after: int = 0) -> list[Submission]:
        """The submissions whose number is above `after`."""
        with explaining_errors(self._path):
            found = self._select("submissions WHERE id > ? ORDER BY id", after)
            return [rows.submission_from_row(row) for row in found]

    def imported(self, after: int = 0) -> list[ImportedTrial]:
        """The imported trials in the order of their arrival, but for the first `after` of them."""
        with explaining_errors(self._path):
            found = self._select("imported WHERE rowid > ? ORDER BY rowid", after)
            return [rows.imported_from_row(row) for row in found]

    def imported_count(self) -> int:
        with explaining_errors(self._path):
            return self._db.execute("SELECT count(*) FROM imported").fetchone()[0]

    def notes(self, latest: int = 10) -> list[str]:
        """The latest notes, oldest first."""
        with explaining_errors(self._path):
            newest_first = [row["text"] for row in self._select("notes ORDER BY id DESC LIMIT ?", latest)]
        return newest_first[::-1]

    def metric_names(self) -> list[str] | None:
        """The names of the metrics of all trials that have a score, or None if none has."""
        with explaining_errors(self._path):
            if self._db.execute("SELECT 1 FROM trials WHERE score IS NOT NULL").fetchone() is None:
                return None
            names = self._db.execute("SELECT DISTINCT key FROM trials, json_each(metrics) WHERE score IS NOT NULL")
            return [name for [name] in names]

    def version(self) -> int:
        """A number that changes whenever another connection has changed the ledger."""
        with explaining_errors(self._path):
            return self._db.execute("PRAGMA data_version").fetchone()[0]

    def has_trials(self) -> bool:
        with explaining_errors(self._path):
            return self._db.execute("SELECT 1 FROM trials").fetchone() is not None

    def exchanges(self, round_number: int | None = None) -> list[Exchange]:
        """The built-in agent's requests and their replies, of one round or of all."""
        with explaining_errors(self._path):
            found = self._select("exchanges WHERE round = coalesce(?, round) ORDER BY id", round_number)
            return list(map(exchange_from_row, found))

    def agent_usage(self) -> Usage:
        with explaining_errors(self._path):
            return Usage(**self._db.execute(USAGE).fetchone())

    def finished(self) -> list[tuple[int, float]]:
        """Each finished trial's number, and when it began."""
        query = "SELECT id, coalesce(started, ended) FROM trials WHERE state NOT IN ('queued', 'running') ORDER BY id"
        with explaining_errors(self._path):
            return [(number, began) for number, began in self._db.execute(query)]

    def finished_trial(self, number: int) -> tuple[Candidate, Trial, list[Point]]:
        """A finished trial, between its candidate and its curve."""
        with explaining_errors(self._path):
            [trial] = self._select("trials WHERE id = ?", number)
            [candidate] = self._select("candidates WHERE id = ?", trial["candidate"])
            [curve] = self._select("curves WHERE trial = ?", number)
            points = [Point(*point) for point in rows.from_json(curve["points"])]
            return rows.candidate_from_row(candidate), rows.trial_from_row(trial), points

    # Writing, by any process

    def submit(
        self,
        candidate: Candidate,
        trials_before: int,
        verdicts_before: int,
        *,
        note: str = "",
        sender: str = "",
        own_params: Params | None = None,
    ) -> int:
        """Add a submission, and return its number."""
        row = {
            "candidate": rows.candidate_to_json(candidate),
            "sent_as": candidate.id,
            "trials_before": trials_before,
            "verdicts_before": verdicts_before,
            "note": note,
            "sender": sender,
            "own_params": json.dumps(own_params or {}),
        }
        with self._transaction():
            self._insert("submissions", row)
            return self._db.execute("SELECT last_insert_rowid()").fetchone()[0]

    def add_imported(self, trials: Iterable[ImportedTrial]) -> int:
        """Add those of these trials whose key is new, and return how many that are."""
        changes_before = self._db.total_changes
        with self._transaction():
            for trial in trials:
                self._insert("imported", rows.imported_to_row(trial), on_conflict="IGNORE")
        return self._db.total_changes - changes_before

    def add_note(self, text: str) -> None:
        with self._transaction():
            self._insert("notes", {"text": text})

    def put_exchange(self, exchange: Exchange) -> Exchange:
        """Add an exchange, or replace it by its next state. Returns it with its id."""
        with self._transaction():
            self._insert("exchanges", exchange_to_row(exchange), on_conflict="REPLACE")
            return replace(exchange, id=self._db.execute("SELECT last_insert_rowid()").fetchone()[0])

    def update_metadata(self, **changes: Any) -> None:
        """Store new values for some fields of `Metadata`."""
        with self._transaction():
            self._write_metadata(**changes)

    # Writing, by the engine

    def add_trial(
        self, candidate: Candidate, trial: Trial, verdict: Verdict | None, state_updates: ProposerState
    ) -> None:
        """Add a queued trial, with its candidate, the verdict that it serves, and the proposers' state after it."""
        with self._transaction():
            self._insert("candidates", rows.candidate_to_row(candidate), on_conflict="IGNORE")  # a rerun's is known
            self._insert("trials", rows.trial_to_row(trial))
            if verdict:
                self._insert("verdicts", rows.verdict_to_row(verdict), on_conflict="REPLACE")
            self._write_metadata(proposers=state_updates)

    def update_trial(
        self,
        trial: Trial,
        *,
        elapsed: float,
        curve: Sequence[Point] = (),
        parameters: int | None = None,
    ) -> None:
        """Move a trial to its next state. A finished trial has a curve, and never changes again."""
        row = rows.trial_to_row(trial)
        assignments = ", ".join(f"{column} = :{column}" for column in row)
        update = f"UPDATE trials SET {assignments} WHERE id = :id AND state IN ('queued', 'running')"
        with self._transaction():
            if self._db.execute(update, row).rowcount != 1:
                raise AssertionError(f"trial {trial.id} is not waiting for a result")
            if trial.state.finished:
                self._insert("curves", {"trial": trial.id, "points": json.dumps(curve)})
            if parameters is not None:
                self._db.execute("UPDATE candidates SET parameters = ? WHERE id = ?", (parameters, trial.candidate))
            self._write_metadata(elapsed=elapsed)

    def put_verdict(self, verdict: Verdict) -> None:
        """Add a verdict, or replace the open one by its next state."""
        with self._transaction():
            self._insert("verdicts", rows.verdict_to_row(verdict), on_conflict="REPLACE")

    def change_final_budget(self, before: float | None, final: float, void: Verdict | None) -> None:
        """Rank the trials of another rung from now on. `void` takes the place of the verdict that was open."""
        with self._transaction():
            if void:
                self._insert("verdicts", rows.verdict_to_row(void), on_conflict="REPLACE")
            self._db.execute("UPDATE verdicts SET budget = ? WHERE budget IS NULL", (before,))
            self._write_metadata(final_budget=final)

    def change_short_budget(self, before: float | None, short: float) -> None:
        """Move the trials that have yet to finish at the old short budget to the new one."""
        with self._transaction():
            self._db.execute(
                "UPDATE OR IGNORE trials SET budget = ? WHERE budget IS ? AND state IN ('queued', 'running')",
                (short, before),
            )

    def amend_submission(self, submission: Submission) -> None:
        with self._transaction():
            self._insert("submissions", rows.submission_to_row(submission), on_conflict="REPLACE")

    def end_run(self, reason: str, elapsed: float) -> None:
        """Store why the run stops, and put the running trials back in the queue."""
        with self._transaction():
            self._db.execute("UPDATE trials SET state = 'queued', started = NULL WHERE state = 'running'")
            self._write_metadata(stopped=reason, elapsed=elapsed)

    # The file as a whole

    def check(self) -> None:
        """Raise if any page is damaged. Ordinary reads would miss the pages that they do not need."""
        with explaining_errors(self._path):
            [finding] = self._db.execute("PRAGMA quick_check(1)").fetchone()
            if finding != "ok":
                raise sqlite3.DatabaseError(finding.rpartition("\n")[2])

    def copy_to(self, path: Path) -> None:
        """Write a copy, and check that it is sound. An OperationalError is about the place that it was to go."""
        try:
            with closing(sqlite3.connect(path)) as copy:
                self._db.backup(copy)
                copy.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
                Ledger(copy, self._path).check()  # damage in the copy came from the original
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            raise explain(error, self._path) from error

    def _whole_history(self, metadata: Metadata) -> History:
        with _collector_paused():
            return self._history_of(
                metadata,
                candidates=self._select("candidates ORDER BY rowid"),
                trials=self._select("trials ORDER BY id"),
            )

    def _history_of(self, metadata: Metadata, candidates: Iterator[rows.Row], trials: Iterator[rows.Row]) -> History:
        history = History(
            candidates=map(rows.candidate_from_row, candidates),
            trials=map(rows.trial_from_row, trials),
            verdicts=map(rows.verdict_from_row, self._select("verdicts ORDER BY id")),
            hardware_key=metadata.hardware_key,
            objective=metadata.objective,
            input_change=metadata.input_change,
            seed_uses=metadata.seed_uses,
            kind=metadata.kind,
            final_budget=metadata.final_budget,
            budget_is_tokens=bool(metadata.fingerprint.get("budget.tokens")),
        )
        history.submissions = self.submissions()
        return history

    def _count_all_trials(self, excerpt: History) -> None:
        excerpt.counts = Counter()
        excerpt.finished_by_budget = Counter()
        for state, budget, count in self._db.execute("SELECT state, budget, count(*) FROM trials GROUP BY 1, 2"):
            excerpt.counts[State(state)] += count
            if State(state).finished:
                excerpt.finished_by_budget[budget] += count

    def _has_other_conditions(self, metadata: Metadata) -> bool:
        """Whether some trial may have run on other inputs or other hardware than the present."""
        if metadata.input_change:
            return True
        if not metadata.hardware_key:
            return False
        used = self._db.execute("SELECT DISTINCT hardware FROM trials WHERE hardware != '{}'")
        return any(hardware_key(rows.from_json(hardware)) != metadata.hardware_key for [hardware] in used)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with explaining_errors(self._path), self._db:
            yield

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        """Make several reads see the same state, though the engine may be writing."""
        with self._transaction():
            self._db.execute("BEGIN")
            yield

    def _select(self, table_and_clauses: str, *arguments: object) -> Iterator[rows.Row]:
        for row in self._db.execute(f"SELECT * FROM {table_and_clauses}", arguments):
            yield dict(row)

    def _insert(self, table: str, row: rows.Row, on_conflict: str = "ABORT") -> None:
        columns = ", ".join(row)
        values = ", ".join(f":{column}" for column in row)
        self._db.execute(f"INSERT OR {on_conflict} INTO {table} ({columns}) VALUES ({values})", row)

    def _write_metadata(self, **changes: Any) -> None:
        for key, value in to_stored(changes).items():
            self._insert("facts", {"key": key, "value": json.dumps(value)}, on_conflict="REPLACE")


@contextmanager
def open_ledger(path: Path, *, create: bool = False) -> Iterator[Ledger]:
    """Open a ledger, and bring it to the present format.

    Without `create`, a search that has not started reads as an empty ledger, and no file appears.
    """
    with ExitStack() as stack:
        with explaining_errors(path):
            _require_file_if_backed_up(path)
            connection = stack.enter_context(_connect(path if create or path.exists() else ":memory:"))
            version = format_of(connection)
            if version > FORMAT:
                raise NightloopError(f"{path} was written by a newer nightloop (format {version}). Upgrade to open it.")
            if version == 0 and not create:  # the engine is only now making it
                connection = stack.enter_context(_connect(":memory:"))
            connection.execute("PRAGMA synchronous = FULL")  # a commit must survive a power cut

            ledger = Ledger(connection, path)
            if create or version < FORMAT:
                ledger.check()  # nothing is written to a damaged ledger
            if create:
                connection.execute("PRAGMA journal_mode = WAL")  # readers never block the engine
            if version < FORMAT:
                migrate(connection)
            connection.execute("PRAGMA foreign_keys = ON")
        yield ledger


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records hold no cycles, and looking for some would take a third of the time in which a long search loads."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _require_file_if_backed_up(path: Path) -> None:
    """A backup shows that there was a ledger. SQLite would take a missing or empty file for a new one."""
    if backup_of(path).exists() and not (path.exists() and path.stat().st_size):
        raise sqlite3.DatabaseError("it is missing or empty")


def _connect(path: Path | str) -> closing[sqlite3.Connection]:
    connection = sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS)
    connection.row_factory = sqlite3.Row
    return closing(connection)
