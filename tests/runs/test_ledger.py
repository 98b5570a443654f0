"""Damage, backups, and reading only a part."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.errors import InputError, NightloopError
from nightloop.hooks.rounds import count_submissions
from nightloop.runs.backup import Backups
from nightloop.runs.ledger.costs import measured_cost
from nightloop.runs.ledger.errors import DamagedError, backup_of
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.migrations import FORMAT, MIGRATIONS
from nightloop.runs.ledger.records import FOUL, Candidate, Ruling, State, Trial, Verdict
from nightloop.runs.mirror.trials import Mirror
from nightloop.runs.views.leaderboard import leaderboard
from nightloop.runs.workspace import Workspace
from nightloop.stats import critical_value
from nightloop.training.job import Outcome
from tests.fake_search import landscape, search, story
from tests.support import history_of, make_workspace, mlflow_runs


def back_up(folder):
    with open_ledger(path := Workspace(folder).ledger) as ledger:
        Backups(path, ledger).take()


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


DAMAGES = {
    "its header": lambda path: overwrite(path, 0, b"scribble" * 9),
    "a page in the middle": lambda path: overwrite(path, path.stat().st_size // 8192 * 4096, b"\xff" * 4096),
    "a record": lambda path: overwrite(path, path.read_bytes().rindex(b'{"device"'), b"}"),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:10_000]),
    "emptied": lambda path: path.write_bytes(b""),
}


@pytest.fixture(scope="module")
def backed_up(tmp_path_factory):
    search(folder := make_workspace(tmp_path_factory.mktemp("backed-up"), search={"strategy": "random"}), 6)
    back_up(folder)
    search(folder, 9)
    return folder


@pytest.fixture
def folder(backed_up, tmp_path):
    return shutil.copytree(backed_up, tmp_path / "copy")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_ledger_is_left_alone_and_restored(folder, cli, damage):
    path = Workspace(folder).ledger
    before = story(history_of(folder))
    DAMAGES[damage](path)
    damaged = path.read_bytes()
    backup = backup_of(path).read_bytes()
    with pytest.raises(DamagedError, match="nightloop restore"):
        cli(folder, "run", "--trials", 12)
    assert (path.read_bytes(), backup_of(path).read_bytes()) == (damaged, backup)
    assert "Restored 6 finished trials" in cli(folder, "restore")
    assert [kept.read_bytes() for kept in path.parent.glob("damaged-*/ledger.db")] == [damaged]
    assert story(search(folder, 9).history) == before


def test_a_ledger_that_is_damaged_while_open_never_replaces_its_backup(folder):
    path = Workspace(folder).ledger
    backup = backup_of(path).read_bytes()
    DAMAGES["a page in the middle"](path)
    with pytest.raises(DamagedError):
        back_up(folder)
    assert backup_of(path).read_bytes() == backup


def test_a_sound_ledger_is_not_restored_and_a_newer_one_not_opened(folder, cli):
    with pytest.raises(InputError, match="sound, with 9 trials"):
        cli(folder, "restore")
    with closing(sqlite3.connect(Workspace(folder).ledger)) as db:
        db.execute("PRAGMA user_version = 99")
    for command in ("status", "restore", "run"):
        with pytest.raises(NightloopError, match="newer nightloop"):
            cli(folder, command)


def test_after_a_restore_mlflow_gets_the_trials_that_have_old_numbers(folder, cli):
    workspace = Workspace(folder)
    for step in ("before", "after"):
        with open_ledger(workspace.ledger) as ledger:
            Mirror(workspace, ledger).catch_up()
        if step == "before":
            workspace.ledger.unlink()
            cli(folder, "restore")
            search(folder, 7)
    assert [int(run.data.tags["trial"]) for run in mlflow_runs(folder)[1]] == [1, 2, 3, 4, 5, 6, 7, 7, 8, 9]


def downgrade(path, version):
    """Rewrites a ledger with only the tables and columns that an earlier format had."""
    path.rename(newer := path.with_name("newer.db"))
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(";".join(statement for migration in MIGRATIONS[:version] for statement in migration))
        tables = [name for [name] in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        db.execute("ATTACH ? AS newer", [str(newer)])
        db.execute("CREATE TABLE newer.diagnostics AS SELECT id AS trial, metrics AS figures FROM newer.trials")
        for table in tables:
            columns = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO main.{table} SELECT {columns} FROM newer.{table}")
        db.execute("DELETE FROM main.facts WHERE key IN ('input_stamps', 'seed_uses', 'target')")
        db.execute(f"PRAGMA main.user_version = {version}")


@pytest.mark.parametrize("version", range(1, FORMAT))
def test_an_earlier_format_opens_whole_and_carries_on(tmp_path, version):
    def starved_once(job):
        reason = "starved of CPU" if job.params["train.batch"] == 4 else None
        return replace(landscape(job), reason=reason, metrics={"gate.mean": 0.5})

    make_workspace(tmp_path, space={"train.batch": [2, 4, 8]}, search={"strategy": "grid"})
    before = search(tmp_path, 4, starved_once).history
    downgrade(Workspace(tmp_path).ledger, version)
    metrics = {"parameters": before.champion().parameters} | ({"gate.mean": 0.5} if version > 1 else {})
    migrated = {id: replace(trial, metrics=metrics) for id, trial in before.trials.items()}
    assert history_of(tmp_path).trials == (migrated if version < 4 else before.trials)
    assert any(trial.starved for trial in before.trials.values())
    after = search(tmp_path, 6).history
    assert (after.finished, after.input_change, after.champion_verdict is not None) == (6, None, True)


def test_a_submission_that_format_2_lost_to_the_machine_can_be_sent_again(tmp_path, cli):
    search(make_workspace(tmp_path, search={"strategy": "none"}))
    path = Workspace(tmp_path).ledger
    cli(tmp_path, "submit", "gpt2")
    search(tmp_path, formula=lambda job: Outcome(State.FAILED, reason="the worker died (3 attempts)"))
    cli(tmp_path, "submit", "llama")
    downgrade(path, 2)
    assert count_submissions(str(path)) == (2, 1)  # the hook does not migrate
    assert "repeat" not in cli(tmp_path, "submit", "gpt2")
    assert count_submissions(str(path)) == (3, 2)


def test_only_the_ledgers_own_troubles_are_blamed_on_it(folder):
    path = Workspace(folder).ledger
    with closing(sqlite3.connect(":memory:")) as other:
        for statement, error in [("SELECT * FROM switch", "OperationalError"), ("SELECT ?", "ProgrammingError")]:
            with pytest.raises(getattr(sqlite3, error)), open_ledger(path):
                other.execute(statement)
    with pytest.raises(sqlite3.IntegrityError), open_ledger(path) as ledger:
        history = ledger.history()
        ledger.add_trial(history.champion(), history.trials[1], None, {})
    with pytest.raises(NightloopError, match="Check the disk"), open_ledger(path) as ledger:
        ledger._db.execute("PRAGMA max_page_count = 1")
        ledger.add_note("full" * 9999)


RESULTS = st.sampled_from(
    ["done"] * 8 + ["diverged", "lost", "starved", "starved", "foul", "running", "queued", "elsewhere", "pruned"]
)

BUDGETS = st.sampled_from([1, 1, 1, 4, 16])
CONSTRAINTS = st.builds(
    Constraint,
    metric=st.sampled_from(['a."b"', "seconds", "loss", "tokens_per_second"]),
    min=st.sampled_from([None, 1]),
    max=st.sampled_from([1, 2, 3]),
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 60), RESULTS, st.integers(0, 40), BUDGETS), max_size=120),
    st.sampled_from([None, 4, 16]),
    st.booleans(),
    st.booleans(),
    st.lists(CONSTRAINTS, max_size=2),
    st.data(),
)
def test_an_excerpt_shows_what_the_whole_history_does(
    tmp_path_factory, results, final, maximize, timed, constraints, data
):
    with open_ledger(tmp_path_factory.mktemp("excerpt") / "ledger.db", create=True) as ledger:
        ledger._db.execute("PRAGMA synchronous = OFF")
        objective = Objective(metric="loss", maximize=maximize, constraints=tuple(constraints))
        ledger.update_metadata(objective=objective, hardware_key="here" if timed else None, final_budget=final)
        for number, (name, result, score, budget) in enumerate(results, 1):
            metrics = {'a."b"': number % 5} if number % 7 else {}
            trial = Trial(number, str(name), number, "random", tokens=number % 4, seconds=number % 3, metrics=metrics)
            trial = replace(trial, budget=budget, started=number, ended=number + score)
            ledger.add_trial(Candidate(str(name), str(name), "", {}, {}, 0, "random", None, ""), trial, None, {})
            ending = {
                "diverged": {"state": State.FAILED, "at_fault": True},
                "pruned": {"state": State.PRUNED, "estimate": 0.0},
                "lost": {"state": State.FAILED},
                "starved": {"state": State.DONE, "score": score / 8, "starved": True},
                "foul": {"state": State.REJECTED, "at_fault": True, "reason": FOUL},
            }.get(result) or (
                {"state": State(result)}
                if result in ("running", "queued")
                else {"state": State.DONE, "score": score / 8}
            )
            ledger.update_trial(
                replace(trial, **ending, hardware={"device": result if result == "elsewhere" else "here"}), elapsed=0
            )
        for number, (name, *_) in enumerate(
            data.draw(st.lists(st.sampled_from(results), max_size=3)) if results else [], 1
        ):
            ledger.put_verdict(Verdict(number, str(name), None, 0, ruling=data.draw(st.sampled_from(Ruling))))
        whole = ledger.history()
        part, rows = ledger.excerpt(top=3)
    assert leaderboard(part, 3) == leaderboard(whole, 3)
    assert (+part.counts, rows) == (+whole.counts, len(leaderboard(whole)))
    if final:
        assert (part.rungs, part.finished_by_budget) == (whole.rungs, whole.finished_by_budget)
        assert measured_cost(part, is_timed=False) == measured_cost(whole, is_timed=False)


@pytest.mark.parametrize("last_rerun_repeats", [True, False])
def test_an_excerpt_of_a_long_ladder_is_short_and_knows_its_rungs_costs_and_repeats(tmp_path, last_rerun_repeats):
    runs = [(name, 1, name) for name in range(200)]
    runs[100:100] = [(90, 1, 90), (91, 1, 91), (92, 1, 92 if last_rerun_repeats else 93), (50, 4, 5), (50, 16, 4)]
    runs[110:110] = [(name, 4, name / 100) for name in range(30)] + [(80, 2, 80)]
    with open_ledger(tmp_path / "ledger.db", create=True) as ledger:
        ledger._db.execute("PRAGMA synchronous = OFF")
        ledger.update_metadata(kind="command", final_budget=16)
        for number, (name, budget, score) in enumerate(runs, 1):
            trial = Trial(number, str(name), number, "random", budget=budget, started=1, ended=number, seconds=number)
            ledger.add_trial(Candidate(str(name), str(name), "", {}, {}, 0, "random", None, ""), trial, None, {})
            ledger.update_trial(replace(trial, state=State.DONE, score=score), elapsed=0)
        whole = ledger.history()
        part, rows = ledger.excerpt(top=3)
    assert len(part.candidates) < 50
    assert leaderboard(part, 3) == leaderboard(whole, 3)
    assert [(row.name, row.budget) for row in leaderboard(part, 3)] == [("50", 16), ("0", 4), ("1", 4)]
    assert (rows, part.rungs, part.finished_by_budget) == (200, [1, 2, 4, 16], {1: 203, 2: 1, 4: 31, 16: 1})
    assert measured_cost(part, is_timed=False) == measured_cost(whole, is_timed=False)
    assert part.repeats("0") is last_rerun_repeats


@given(st.integers(1, 400), st.floats(0.5, 0.9999))
def test_students_t_against_scipy(degrees, level):
    assert critical_value(degrees, level) == pytest.approx(stats.t.ppf((1 + level) / 2, degrees), rel=1e-7)
