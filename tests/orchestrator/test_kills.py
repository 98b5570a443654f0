"""The real command, on real Ray and MLflow, ended in every way."""

import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from nightloop.runs.ledger.records import State
from tests.fake_search import story
from tests.support import background, family, history_of, make_workspace, mlflow_runs, nightloop, report, until

pytestmark = pytest.mark.slow

TRIALS = 12
IGNORING_SIGINT = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")


def name_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


def assert_nothing_left(engine):
    engine.wait(15)
    until(lambda: not family(engine), seconds=10)


def test_after_any_number_of_kills_the_search_equals_an_unbroken_one(tmp_path):
    changes = {"budget": {"tokens": 10_000}, "search": {"locks": {"domains": {"*": "fixed", "mlp.*": "free"}}}}
    unbroken = make_workspace(tmp_path / "unbroken", **changes)
    nightloop(unbroken, "run", "--trials", str(TRIALS))
    folder = make_workspace(tmp_path / "killed", **changes)
    rng = random.Random(0)
    runs = folder / "runs"

    def finished():
        return {trial.id: trial for trial in history_of(folder).trials.values() if trial.state.finished}

    moments = {
        "preparing the data": lambda engine: list(runs.glob(".cache/corpora/*.lock")),
        "starting Ray": lambda engine: "gcs_server" in map(name_of, family(engine)),
        "the first trial": lambda engine: history_of(folder).counts[State.RUNNING],
        "logging a trial": lambda engine: len(finished()) >= 2,
        "the search": lambda engine: len(finished()) >= 6,
    }
    kept = {}
    for name, has_come in moments.items():
        with background(folder, "run", "--trials", str(TRIALS)) as engine:
            until(lambda: has_come(engine))  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            engine.kill()
            assert_nothing_left(engine)
        assert kept.items() <= finished().items(), name
        kept = finished()

    status = report(folder, "status")
    assert (status["running"], status["trials"]["running"], status["stopped"]) == (False, 0, "it was killed")
    nightloop(folder, "resume", "--trials", str(TRIALS))
    assert kept.items() <= finished().items()
    assert story(history_of(folder)) == story(history_of(unbroken))
    assert {trial.proposer for trial in finished().values()} >= {"start", "graft", "gp"}

    client, logged = mlflow_runs(folder)
    assert [(run.info.status, run.data.metrics["score"]) for run in logged] == [
        ("FINISHED", trial.score) for trial in finished().values()
    ]
    for run in logged:
        steps = [point.step for point in client.get_metric_history(run.info.run_id, "loss")]
        assert len(set(steps)) == len(steps) > 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_stops_cleanly_and_a_second_engine_is_refused(tmp_path, number):
    make_workspace(tmp_path, budget={"tokens": None, "trial": "10m"})
    with background(tmp_path, "run") as engine:
        until(lambda: history_of(tmp_path).counts[State.RUNNING])
        assert "Another engine is already running" in nightloop(tmp_path, "run", status=1).stderr
        assert report(tmp_path, "status")["running"]
        for process in family(engine) if number == signal.SIGINT else [engine]:
            if os.getpgid(process.pid) == engine.pid:  # as a terminal does
                process.send_signal(number)
        assert_nothing_left(engine)
        output = engine.stdout.read()
    assert engine.returncode == 0
    assert "Stopped: it was interrupted." in output
    assert "Traceback" not in output
    assert [trial.state for trial in history_of(tmp_path).trials.values()] == [State.QUEUED]


def test_ctrl_c_while_ray_starts(tmp_path):
    with background(make_workspace(tmp_path), "run") as engine:
        until(lambda: len(family(engine)) >= 2)
        os.killpg(engine.pid, signal.SIGINT)
        assert_nothing_left(engine)
        assert "Traceback" not in engine.stdout.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_background_job_is_stopped_while_ray_starts(tmp_path, number):
    with background(make_workspace(tmp_path), "run", prefix=IGNORING_SIGINT) as engine:
        until(lambda: "gcs_server" in map(name_of, family(engine)))
        engine.send_signal(number)
        assert_nothing_left(engine)
        output = engine.stdout.read()
    assert "Stopped: it was interrupted." in output
    assert "Traceback" not in output


def test_losing_ray_itself_is_an_error_that_blames_no_candidate(tmp_path):
    make_workspace(tmp_path, budget={"tokens": None, "trial": "10m"})
    with background(tmp_path, "run") as engine:
        until(lambda: history_of(tmp_path).counts[State.RUNNING])
        [raylet] = [process for process in family(engine) if process.name() == "raylet"]
        raylet.kill()
        engine.wait(60)
        assert_nothing_left(engine)
        assert "Run again to carry on" in engine.stdout.read()
    assert engine.returncode == 1
    assert history_of(tmp_path).finished == 0
