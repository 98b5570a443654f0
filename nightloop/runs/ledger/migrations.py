"""The ledger's tables, as the steps that lead from an empty file to the present format."""

import sqlite3

_TRIALS = [
    "CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE candidates (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, setting_id TEXT NOT NULL, setting TEXT NOT NULL,
        params TEXT NOT NULL, parameters INTEGER NOT NULL, proposer TEXT NOT NULL,
        parent TEXT REFERENCES candidates, edit TEXT NOT NULL)""",
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, candidate TEXT NOT NULL REFERENCES candidates, seed INTEGER NOT NULL,
        proposer TEXT NOT NULL, state TEXT NOT NULL, score REAL, reason TEXT, tokens INTEGER NOT NULL,
        seconds REAL NOT NULL, machine_faults INTEGER NOT NULL, at_fault INTEGER NOT NULL,
        hardware TEXT NOT NULL, started REAL, ended REAL,
        UNIQUE (candidate, seed), CHECK ((state = 'done') = (score IS NOT NULL)))""",
    "CREATE TABLE curves (trial INTEGER PRIMARY KEY REFERENCES trials, points TEXT NOT NULL)",
]
_VERDICTS_AND_SUBMISSIONS = [
    "CREATE TABLE IF NOT EXISTS diagnostics (trial INTEGER PRIMARY KEY REFERENCES trials, figures TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS verdicts (
        id INTEGER PRIMARY KEY, challenger TEXT NOT NULL REFERENCES candidates, champion TEXT REFERENCES candidates,
        test INTEGER NOT NULL, seeds TEXT NOT NULL, ruling TEXT NOT NULL, reason TEXT NOT NULL,
        trials INTEGER NOT NULL)""",
    "CREATE TABLE IF NOT EXISTS submissions (id INTEGER PRIMARY KEY, candidate TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, text TEXT NOT NULL)",
]
_CONDITIONS_OF_A_RESULT = [
    "ALTER TABLE trials ADD COLUMN starved INTEGER NOT NULL DEFAULT 0",
    "UPDATE trials SET starved = 1 WHERE score IS NOT NULL AND reason IS NOT NULL",
    "ALTER TABLE trials ADD COLUMN inputs INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE verdicts ADD COLUMN void INTEGER NOT NULL DEFAULT 0",
    "UPDATE verdicts SET void = 1 WHERE ruling = 'failed' AND reason LIKE '% (3 attempts)'",
    "ALTER TABLE submissions ADD COLUMN sent_as TEXT NOT NULL DEFAULT ''",
    "UPDATE submissions SET sent_as = json_extract(candidate, '$.id')",
    "ALTER TABLE submissions ADD COLUMN trials_before INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE submissions ADD COLUMN verdicts_before INTEGER NOT NULL DEFAULT 0",
]
_METRICS_AND_IMPORTS = [
    "ALTER TABLE trials ADD COLUMN metrics TEXT NOT NULL DEFAULT '{}'",
    """UPDATE trials SET metrics = (SELECT figures FROM diagnostics WHERE trial = trials.id)
        WHERE id IN (SELECT trial FROM diagnostics)""",
    "DROP TABLE diagnostics",
    """UPDATE trials
        SET metrics = json_set(metrics, '$.parameters', (SELECT parameters FROM candidates WHERE id = candidate))
        WHERE score IS NOT NULL AND candidate IN (SELECT id FROM candidates WHERE parameters > 0)""",
    "ALTER TABLE trials ADD COLUMN estimate REAL",
    "ALTER TABLE trials ADD COLUMN curve_source TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE submissions ADD COLUMN note TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE submissions ADD COLUMN sender TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE submissions ADD COLUMN own_params TEXT NOT NULL DEFAULT '{}'",
    """CREATE TABLE imported (
        key TEXT NOT NULL UNIQUE, source TEXT NOT NULL, params TEXT NOT NULL, score REAL, metrics TEXT NOT NULL)""",
    """CREATE TABLE exchanges (
        id INTEGER PRIMARY KEY, round INTEGER NOT NULL, began REAL NOT NULL, seconds REAL, model TEXT NOT NULL,
        messages TEXT NOT NULL, reply TEXT NOT NULL, prompt_tokens INTEGER NOT NULL, reply_tokens INTEGER NOT NULL,
        estimated INTEGER NOT NULL, dollars REAL, outcome TEXT NOT NULL, detail TEXT NOT NULL, submission INTEGER)""",
]
# SQLite cannot drop a constraint, so the table is made anew. Its indexes take NULLs to differ, hence the `ifnull`.
_RUNGS = [
    """CREATE TABLE trials_with_budgets (
        id INTEGER PRIMARY KEY, candidate TEXT NOT NULL REFERENCES candidates, seed INTEGER NOT NULL,
        proposer TEXT NOT NULL, state TEXT NOT NULL, score REAL, reason TEXT, tokens INTEGER NOT NULL,
        seconds REAL NOT NULL, machine_faults INTEGER NOT NULL, at_fault INTEGER NOT NULL,
        hardware TEXT NOT NULL, started REAL, ended REAL, starved INTEGER NOT NULL DEFAULT 0,
        inputs INTEGER NOT NULL DEFAULT 0, metrics TEXT NOT NULL DEFAULT '{}', estimate REAL,
        curve_source TEXT NOT NULL DEFAULT '', budget NUMERIC,
        CHECK ((state = 'done') = (score IS NOT NULL)))""",
    """INSERT INTO trials_with_budgets SELECT *, (
        SELECT coalesce(json_extract(value, '$."budget.tokens"'), json_extract(value, '$."budget.trial"'))
        FROM facts WHERE key = 'fingerprint'
    ) FROM trials""",
    "DROP TABLE trials",
    "ALTER TABLE trials_with_budgets RENAME TO trials",
    "CREATE UNIQUE INDEX one_trial_of_a_kind ON trials (candidate, seed, ifnull(budget, 0))",
    "ALTER TABLE verdicts ADD COLUMN budget NUMERIC",
]
MIGRATIONS = [_TRIALS, _VERDICTS_AND_SUBMISSIONS, _CONDITIONS_OF_A_RESULT, _METRICS_AND_IMPORTS, _RUNGS]
"""The first n of them give format n. One that has been released never changes."""
FORMAT = len(MIGRATIONS)


def format_of(connection: sqlite3.Connection) -> int:
    """The format of the ledger on this connection, which is 0 for an empty file."""
    return connection.execute("PRAGMA user_version").fetchone()[0]


def migrate(connection: sqlite3.Connection) -> None:
    """Bring a ledger to the present format, in one transaction. Foreign keys must not be enforced yet."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[format_of(connection) :]:  # read under the lock: another process may be first
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {FORMAT}")
