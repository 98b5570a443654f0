"""tests/runs/test_mirror.py reads the stores that MLflow itself writes. These are the odd cases."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

from nightloop.runs.mirror.script_runs import read_script_runs
from nightloop.runs.secrets import Mask
from nightloop.tasks.command import program
from nightloop.tasks.command.mlflow_runs import MOST_METRICS, MOST_POINTS, runs_among
from nightloop.tasks.command.runner import send_back
from nightloop.tasks.command.trial import run_command
from nightloop.training.job import Progress
from tests.support import make_project
from tests.tasks.command.helpers import first_job

RUN = "a" * 32
META = f"run_id: {RUN}\nstatus: 1\nstart_time: 9000000000000\nend_time: null\nlifecycle_stage: active\n"


def written(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def test_files_that_only_look_like_a_store_hold_no_runs(tmp_path):
    with closing(sqlite3.connect(tmp_path / "study.db")) as database:
        database.execute("CREATE TABLE runs (run_uuid)")
    texts = {"thumbs.db": "scribble" * 99, "empty.db": "", f"out/{RUN}/meta.yaml": "[", f"b/{RUN}/meta.yaml": "- 1"}
    assert runs_among(written(tmp_path, texts), 0, Mask()) == []


def test_a_killed_programs_long_curve_is_thinned_and_keeps_its_last_whole_value(tmp_path):
    lines = "".join(f"{step} {step / 2} {step}\n" for step in range(2500)) + "2500 12"
    files = written(tmp_path, {f"mlruns/0/{RUN}/meta.yaml": META, f"mlruns/0/{RUN}/metrics/val/loss": lines})
    [run] = runs_among(files, 0, Mask())
    assert MOST_POINTS / 2 < len(run.metrics) <= MOST_POINTS
    assert run.metrics[-1] == ("val/loss", 1249.5, 2499, 2499)


def test_of_many_metrics_those_with_the_shortest_names_are_kept_from_either_kind_of_store(tmp_path):
    keys = [f"grad_norm/layers.{layer}" for layer in range(150)] + ["val_loss"]
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store, store:
        store.executescript("""
            CREATE TABLE runs (run_uuid, status, start_time, end_time, lifecycle_stage);
            INSERT INTO runs VALUES ('b', 'FINISHED', 5, 6, 'active');
            CREATE TABLE tags (run_uuid, key, value);
            CREATE TABLE params (run_uuid, key, value);
            CREATE TABLE metrics (run_uuid, key, value, timestamp, step, is_nan);
        """)
        points = [(key, step, step) for step in (1, 0) for key in keys]
        store.executemany("INSERT INTO metrics VALUES ('b', ?, 0.5, ?, ?, 0)", points)
    texts = {f"mlruns/0/{RUN}/metrics/{key}": "1 0.5 1\n0 0.5 0\n" for key in keys}
    texts |= {f"mlruns/0/{RUN}/meta.yaml": META}
    in_database, in_folder = runs_among(written(tmp_path, texts), 0, Mask())

    kept = ["val_loss", *keys[: MOST_METRICS - 1]]
    expected = sorted((key, 0.5, step, step) for key in kept for step in (0, 1))
    assert sorted(in_database.metrics) == sorted(in_folder.metrics) == expected


def test_a_command_reports_its_curve_while_it_runs_and_a_node_sends_its_runs_back(tmp_path, monkeypatch):
    script = f"""
        import os, pathlib, time
        folder = pathlib.Path("mlruns/0/{RUN}")
        folder.mkdir(parents=True)
        (folder / "meta.yaml").write_text({META!r})
        print("loss: 3\\nloss: 2")
        while not os.path.exists({str(tmp_path / "seen")!r}):
            time.sleep(0.05)
        print("loss: 1")
    """
    monkeypatch.setattr(program, "CURVE_SECONDS", 0)
    job = first_job(make_project(tmp_path / "project", script, task={"run": [sys.executable, "train.py"]}))
    for event in run_command(job):
        if isinstance(event, Progress) and [point.loss for point in event.curve] == [3, 2]:
            (tmp_path / "seen").touch()
    assert event.score == 1

    at_home = replace(job, log=tmp_path / job.log.name, folder=tmp_path / job.folder.name)
    for chunk in send_back(job):
        chunk.write_to(at_home.output_paths)
    assert [run.id for run in read_script_runs(at_home.log)] == [RUN]
