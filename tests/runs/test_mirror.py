"""The mirror against real MLflow on SQLite."""

import csv
import io
import json
import math
import shutil
import sqlite3
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import yaml

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.errors import InputError, NightloopError
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Point, State
from nightloop.runs.mirror import run_contents
from nightloop.runs.mirror.client import connect, describe_fault, load_mlflow, open_experiment, tracking_uri
from nightloop.runs.mirror.own_store import OwnStore
from nightloop.runs.mirror.process import BackgroundMirror
from nightloop.runs.mirror.store import ClientStore, Metric
from nightloop.runs.mirror.training import TrainingMirror
from nightloop.runs.mirror.trials import Mirror
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import ReadyLm
from nightloop.training.job import Outcome
from tests.fake_search import landscape, really, search
from tests.runs.mirroring import assert_standings, client_of, figures, mirror, runs_of, table_of
from tests.support import history_of, make_project, make_workspace, mlflow_runs, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    calls = count(1)
    folder = make_workspace(tmp_path_factory.mktemp("original") / "a 100% naïve? #path")
    search(folder, 3, lambda job: Outcome(State.FAILED, reason="diverged") if next(calls) == 3 else landscape(job))
    mirror(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def on_the_users_store(folder):
    """Name the workspace's store in loop.yaml. It is then written through MLflow's client, as a server is."""
    connect(Workspace(folder))
    change_config(folder, tracking_uri=tracking_uri(Workspace(folder)))
    return folder


def change_config(folder, **sections):
    config = yaml.safe_load((folder / "loop.yaml").read_text("utf-8"))
    (folder / "loop.yaml").write_text(yaml.safe_dump(config | sections), "utf-8")


@pytest.fixture(params=["own store", "user's store"])
def either(request, folder):
    return folder if request.param == "own store" else on_the_users_store(folder)


@contextmanager
def lasting_mirror(folder):
    workspace = Workspace(folder)
    with open_ledger(workspace.ledger) as ledger:
        yield Mirror(workspace, ledger)


def assert_mirrored(folder):
    history = history_of(folder)
    client, runs = mlflow_runs(folder)
    assert [int(run.data.tags["trial"]) for run in runs] == list(history.trials)
    for run, trial in zip(runs, history.trials.values(), strict=True):
        assert run.info.status == ("FINISHED" if trial.state is State.DONE else "FAILED")
        assert run.data.metrics.get("score") == trial.score
        curve = client.get_metric_history(run.info.run_id, "loss")
        assert [(point.step, point.value) for point in curve] == [(50, 5.0), (100, 4.0)]
        with open(client.download_artifacts(run.info.run_id, "setting.json")) as file:  # noqa: PTH123
            assert json.load(file) == history.candidates[trial.candidate].setting


def test_everything_about_a_trial_is_there(original, cli):
    assert_mirrored(original)
    assert_standings(original, cli)
    assert table_of(original)[-1].data.tags["standing"] == "failed"
    first, second, failed = mlflow_runs(original)[1]
    assert second.data.tags["parent"] == first.data.tags["candidate"]
    assert (second.data.tags["proposer"], second.data.tags["hardware.device"]) == ("graft", "abacus")
    assert (second.data.params["train.optimizer"], second.data.params["seed"]) == ("muon", "0")
    assert second.data.metrics["tokens_per_second"] == 100
    assert failed.data.tags["reason"] == "diverged"
    assert [path.name for path in original.parent.iterdir()] == [original.name]


def test_other_metrics_breaches_and_pruned_trials_are_there(folder):
    metrics = {"flops": 2e9, "score": 7, "Acc@1": 1, "Acc_1": 2}
    outcomes = iter([Outcome(State.DONE, score=1, metrics=metrics), Outcome(State.PRUNED, estimate=3)])
    search(folder, 5, lambda job: next(outcomes))
    with open_ledger(Workspace(folder).ledger) as ledger:
        ledger.update_metadata(objective=Objective(constraints=(Constraint(metric="flops", max=1e9),)))
    mirror(folder)
    *_, scored, pruned = mlflow_runs(folder)[1]
    assert scored.data.metrics.items() >= {"score": 1, "score_": 7, "flops": 2e9, "Acc_1": 1, "Acc_1_": 2}.items()
    assert scored.data.tags["breach"] == "flops is 2,000,000,000, over the maximum of 1,000,000,000"
    assert (pruned.info.status, "score" in pruned.data.metrics) == ("KILLED", False)


def test_the_architecture_is_in_the_parameters_as_in_the_spreadsheet(original, cli):
    sheet = {row["candidate"]: row for row in csv.DictReader(io.StringIO(cli(original, "leaderboard", "--csv")))}
    runs = [run for run in runs_of(original) if run.data.tags["candidate"] in sheet]
    assert len(runs) == 4
    for run in runs:
        row = sheet[run.data.tags["candidate"]]
        cells = {
            name.removeprefix("params."): text for name, text in row.items() if name.startswith("params.") and text
        }
        as_logged = {name: text.lower() for name, text in run.data.params.items()}
        assert {name: text.lower() for name, text in cells.items()}.items() <= as_logged.items()
        shown = json.loads(cli(original, "setting", "show", row["candidate"], "--json"))
        assert run.data.metrics["parameters"] == shown["parameters"]
        assert 0 < run.data.metrics["flops"] <= shown["flops"]  # which is for a longer window
    assert runs[0].data.params.items() >= {"d_model": "32", "layer_loop.iteration": "1", "A.type": "attention"}.items()


def a_better_idea(job):
    """Every edit of the start candidate beats it."""
    return Outcome(State.DONE, landscape(job).score / 100 + (2 if job.model["d_model"] == 32 else 1))


def all_about(folder):
    """Every run as MLflow's client reads it, but for its id."""
    client = client_of(folder)
    runs = runs_of(folder)
    names = {run.info.run_id: (run.data.tags["candidate"], run.data.tags.get("trial")) for run in runs}
    return {
        names[run.info.run_id]: (
            run.data.tags | {"mlflow.parentRunId": names.get(run.data.tags.get("mlflow.parentRunId"))},
            run.data.params,
            figures(run),
            dict(run.info) | {"run_id": None, "artifact_uri": None},
            client.get_metric_history(run.info.run_id, "loss"),
            [file.path for file in client.list_artifacts(run.info.run_id)],
        )
        for run in runs
    }


def test_standings_stay_current_and_sql_writes_what_mlflows_client_does(folder, cli):
    twin = shutil.copytree(folder, folder.with_name("twin"))
    ledger = Workspace(folder).ledger
    Workspace(on_the_users_store(twin)).ledger.unlink()
    Workspace(twin).ledger.symlink_to(ledger)
    champions = []
    with lasting_mirror(folder) as own, lasting_mirror(twin) as through_the_client:
        for trials in (5, 16):
            champions.append(search(folder, trials, a_better_idea).history.champion().id)
            own.catch_up()
            through_the_client.catch_up()
            assert_standings(folder, cli)
    assert champions[0] != champions[1]
    assert all_about(folder) == all_about(twin)


def test_numbers_that_sql_cannot_hold_are_stored_as_mlflow_does(folder):
    workspace = Workspace(folder)
    client, [run, other, _] = mlflow_runs(folder)
    values = {"nan": math.nan, "inf": math.inf, "minus inf": -math.inf, "whole": 3}
    metrics = [Metric(key, value, timestamp=5, step=2) for key, value in values.items()] + [Metric("nan", 7.0, 9, 1)]
    own = OwnStore(workspace.mlflow, run.info.experiment_id, workspace.search / "artifacts")
    with own.batch():
        own.add_metrics(run.info.run_id, metrics * 2)
    ClientStore(client, run.info.experiment_id).add_metrics(other.info.run_id, metrics)
    ours, theirs = (client.get_run(each.info.run_id).data.metrics for each in (run, other))
    assert [repr(ours[key]) for key in values] == [repr(theirs[key]) for key in values]


@pytest.mark.parametrize("call", ["create", "add_metrics", "add_file", "replace_figures", "set_tags", "set_status"])
def test_dying_after_any_call_doubles_nothing(either, monkeypatch, call, cli):
    search(either, 5, a_better_idea)
    store = ClientStore if Workspace(either).config.tracking_uri else OwnStore
    real = getattr(store, call)

    def then_die(*arguments):
        real(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, call, then_die)
        mirror(either)
    mirror(either)
    assert_mirrored(either)
    assert_standings(either, cli)


def begin_a_trial(folder):
    """Leave the search's next trial running, as a killed engine does, and return its number."""
    [trial] = search(folder, turns=1).history.trials_in(State.RUNNING)
    return trial.id


def curve_of(folder, run):
    return [(point.step, point.value) for point in client_of(folder).get_metric_history(run.info.run_id, "loss")]


def test_a_running_trial_shows_its_curve_so_far_and_keeps_its_run(either, cli):
    number = begin_a_trial(either)
    curve = [Point(50, 0.5, 5.0), Point(100, 1.0, 4.0)]
    with lasting_mirror(either) as lasting:
        for length in range(3):
            lasting.catch_up({number: curve[:length]})
            running = runs_of(either, "trial")[-1]
            assert (running.info.status, running.data.tags["trial"]) == ("RUNNING", str(number))
            assert curve_of(either, running) == [(50, 5.0), (100, 4.0)][:length]
        assert [run.info.status for run in table_of(either)[:2]] == ["FINISHED", "RUNNING"]

        with open_ledger(Workspace(either).ledger) as ledger:
            trial = replace(ledger.history().trials[number], state=State.DONE, score=3.0, ended=time.time())
            ledger.update_trial(trial, elapsed=1.0, curve=curve)
        lasting.catch_up({number: curve})
    finished = runs_of(either, "trial")[-1]
    assert (finished.info.run_id, finished.data.tags["state"]) == (running.info.run_id, "done")
    assert_mirrored(either)
    assert_standings(either, cli)


def test_a_curve_that_begins_again_and_an_attempt_that_is_lost_leave_nothing_behind(either, cli):
    number = begin_a_trial(either)
    before = {run.info.run_id for run in runs_of(either)}
    with lasting_mirror(either) as lasting:
        lasting.catch_up({number: [Point(50, 0.5, 9.0)]})
        for _ in range(2):
            lasting.catch_up({number: [Point(50, 0.7, 8.0)]})
    [running] = runs_of(either, "trial")[3:]
    assert curve_of(either, running) == [(50, 8.0)]

    mirror(either)  # as `ui` does after a kill
    assert {run.info.run_id for run in runs_of(either)} == before
    search(either, number)
    mirror(either)
    assert_mirrored(either)
    assert_standings(either, cli)


def test_rungs_are_never_in_one_column_and_follow_the_final_budget(either, cli):
    change_config(either, budget={"tokens": 2000, "final_tokens": 8000})
    history = search(either, 6).history
    assert history.rungs == [2000, 8000]
    mirror(either)
    for run, trial in zip(runs_of(either, "trial"), history.trials.values(), strict=True):
        scores = {key: value for key, value in figures(run).items() if "score" in key}
        key = "score" if trial.budget == 8000 else "score_at_2000_tokens"
        assert scores == ({} if trial.score is None else {key: trial.score})
        assert run.data.tags["budget"] == f"{trial.budget:,} tokens"
    with_a_mean = {run.data.tags["candidate"] for run in table_of(either) if "mean" in figures(run)}
    assert with_a_mean == {trial.candidate for trial in history.trials.values() if trial.budget == 8000}
    assert_standings(either, cli)


def test_files_that_cannot_be_stored_hold_up_nothing_and_follow_later(folder):
    artifacts = folder / "runs/test/artifacts"
    elsewhere = artifacts.rename(folder / "elsewhere")
    artifacts.write_text("in the way")
    scores = [trial.score for trial in search(folder, 8).history.trials.values()]
    with closing(BackgroundMirror(Workspace(folder))) as background:
        assert background.catch_up(patience=60).startswith("it did not take setting.json: NotADirectoryError")
    artifacts.unlink()
    elsewhere.rename(artifacts)
    runs = mlflow_runs(folder)[1]
    assert [run.data.metrics.get("score") for run in runs] == scores
    assert [(run.info.status, run.data.tags["missing"]) for run in runs[3:]] == [("FINISHED", "setting.json")] * 5

    hopeless = artifacts / runs[5].info.run_id
    hopeless.write_text("in the way")
    assert "setting.json" in mirror(folder)
    assert [run.data.tags["trial"] for run in mlflow_runs(folder)[1] if "missing" in run.data.tags] == ["6"]
    hopeless.unlink()
    assert mirror(folder) is None
    assert_mirrored(folder)


def test_a_training_ends_in_mlflow_though_its_previews_cannot_be_stored(folder):
    (folder / "runs/test-training").mkdir()
    (folder / "runs/test-training/artifacts").write_text("in the way")
    training = TrainingMirror(Workspace(folder), "an id", "tiny", {})
    training.catch_up([{"tokens": 5, "time": 1.0, "loss": 2.0, "preview": "Once"}], "FINISHED")
    assert "NotADirectoryError" in training.fault
    client, _ = mlflow_runs(folder)
    [run] = client.search_runs([client.get_experiment_by_name("test-training").experiment_id])
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 2.0})


def test_a_store_whose_creation_was_cut_short_is_made_again(folder):
    (folder / "runs/mlflow.db").write_bytes(b"half")
    (folder / "runs/mlflow.db.unfinished").touch()
    mirror(folder)
    assert_mirrored(folder)


def test_a_copied_workspace_keeps_to_its_own_folder(original, folder):
    before = sorted((original / "runs/test/artifacts").iterdir())
    search(folder, 4)
    mirror(folder)
    assert sorted((original / "runs/test/artifacts").iterdir()) == before
    assert all(run.info.artifact_uri.startswith(folder.as_uri()) for run in mlflow_runs(folder)[1])


def test_what_the_user_adds_to_a_run_stays(either):
    client = client_of(either)
    candidate, trial = (runs_of(either, kind)[0].info.run_id for kind in ("candidate", "trial"))
    client.log_metric(candidate, "my_accuracy", 0.5)
    client.update_run(trial, name="my favourite")
    mirror(either)
    assert figures(client.get_run(candidate))["my_accuracy"] == 0.5
    assert client.get_run(trial).info.run_name == "my favourite"


def test_deletions_in_the_ui(folder):
    client, runs = mlflow_runs(folder)
    client.delete_run(runs[0].info.run_id)
    mirror(folder)
    assert len(mlflow_runs(folder)[1]) == 2
    client.delete_experiment(runs[0].info.experiment_id)
    search(folder, 4)
    mirror(folder)
    assert mlflow_runs(folder)[1][-1].data.tags["trial"] == "4"


def test_a_damaged_store_is_reported_and_left_alone(folder):
    (folder / "runs/mlflow.db").write_bytes(b"scribble" * 999)
    with closing(BackgroundMirror(Workspace(folder))) as background:
        assert "not a database" in background.catch_up(patience=60)
    assert (folder / "runs/mlflow.db").read_bytes() == b"scribble" * 999


def test_a_store_that_is_deleted_under_the_mirror_and_a_kill_while_it_is_made_again(folder):
    store = folder / "runs/mlflow.db"
    folders_before = len(list(folder.glob("runs/test/artifacts/*")))
    search(folder, 4)
    with closing(BackgroundMirror(Workspace(folder))) as background:
        first = background._start()
        until(lambda: len(list(folder.glob("runs/test/artifacts/*"))) > folders_before)
        store.unlink()
        until(lambda: first.poll() is not None)
        second = background._start()
        until(store.exists)
        second.kill()
        assert background.catch_up(patience=120) is None
    assert_mirrored(shutil.copytree(folder, folder.with_name("for a client that has not seen the first store")))


def test_a_fault_never_shows_a_password():
    assert describe_fault(OSError("to http://me:secret@host/api failed\nmore")) == "OSError: to http://host/api failed"


def test_no_key_in_the_command_reaches_mlflow(folder, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-shell")
    words = ["--amp", "--api-key=k3y-one-1", "--password", "k3y-two-2", "from-the-shell", "--data", "set-2024"]
    make_project(folder, "", name="script", task={"run": ["python", "train.py", *words]})
    search(folder, 1, lambda job: Outcome(State.DONE, 1.0))
    mirror(folder)
    client, _ = mlflow_runs(folder)
    [run] = client.search_runs([client.get_experiment_by_name("script").experiment_id], "tags.kind = 'trial'")
    masked = ["--amp", "--api-key=[masked]", "--password", "[masked]", "[masked]", "--data", "set-2024"]
    assert run.data.params["task.run"] == str(["python", "train.py", *masked])


def test_a_comparison_has_no_champion(folder):
    with closing(sqlite3.connect(Workspace(folder).ledger)) as ledger, ledger:
        ledger.execute("UPDATE trials SET proposer = 'compare'")
    mirror(folder)
    assert [run.data.tags["standing"] for run in table_of(folder)] == ["compared", "compared", "failed"]
    assert not any("★" in run.info.run_name for run in table_of(folder))


def test_after_a_restore_the_lost_trials_keep_their_runs_and_no_standing(folder):
    ledger = Workspace(folder).ledger
    backup = ledger.read_bytes()
    lost_champion = search(folder, 16, a_better_idea).history.champion()
    mirror(folder)
    ledger.write_bytes(backup)
    mirror(folder)
    champion = history_of(folder).champion()
    assert champion.id != lost_champion.id
    assert len(runs_of(folder, "trial")) == 16
    marked = [run for run in runs_of(folder) if run.data.tags.get("standing") == "champion" or "★" in run.info.run_name]
    assert {run.data.tags["candidate"] for run in marked} == {champion.id}


def test_a_starved_score_is_marked_and_never_ranked(folder, cli):
    search(folder, 4, lambda job: Outcome(State.DONE, 0.5, reason="starved of CPU for 3.0 of 4.0 s"))
    mirror(folder)
    [starved] = [run for run in runs_of(folder) if run.data.tags.get("starved") == "true"]
    assert starved.data.metrics["starved_score"] == 0.5
    assert all(run.data.metrics.get(key) != 0.5 for run in runs_of(folder) for key in ("score", "mean"))
    assert_standings(folder, cli)


def test_means_from_earlier_inputs_leave_the_column_of_means(folder, monkeypatch, cli):
    monkeypatch.setattr(ReadyLm, "inputs", lambda self, fresh=False: "other data")
    history = search(folder, 4).history
    mirror(folder)
    assert [run.data.tags["inputs"] for run in mlflow_runs(folder)[1]] == ["0", "0", "0", "1"]
    assert [run.data.tags["candidate"] for run in table_of(folder) if "mean" in figures(run)] == [
        history.trials[4].candidate
    ]
    assert "older data or libraries" in {run.data.tags["standing"] for run in table_of(folder)}
    assert_standings(folder, cli)


LOGS_TO_MLFLOW = """
    import os, sys, mlflow
    with mlflow.start_run(run_name="mine"):
        mlflow.log_params({"depth": 3, "api_key": "k3y-one-12345678"})
        mlflow.set_tag("trial", "not ours")
        for step in range(3):
            mlflow.log_metric("score", step / 2, step)
        mlflow.log_text("hello", "notes/a.txt")
        with mlflow.start_run(run_name="inner", nested=True):
            print("loss: 1.5")
"""


@pytest.mark.parametrize("store", ["sqlite:///mlflow.db", "mlruns"])
def test_a_scripts_own_runs_land_under_its_trial(folder, store, cli):
    """The script's database is a copy of one with earlier runs in it, which is quicker than making one."""
    shutil.copyfile(folder / "runs/mlflow.db", folder / "mlflow.db")
    environment = {"MLFLOW_TRACKING_URI": store, "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_EXPERIMENT_NAME": "own"}
    task = {"run": [sys.executable, "train.py"], "env": environment}
    make_project(folder, LOGS_TO_MLFLOW, committed=False, name="script", task=task)
    before = (folder / "mlflow.db").read_bytes()
    assert search(folder, 1, really).history.trials[1].score == 1.5
    assert (folder / "mlflow.db").read_bytes() == before
    for _ in range(2):
        assert mirror(folder) is None

    [trial] = runs_of(folder, "trial")
    outer, inner = runs_of(folder, "script")
    assert [run.info.run_name for run in (outer, inner)] == ["mine", "inner"]
    assert [run.data.tags["mlflow.parentRunId"] for run in (outer, inner)] == [trial.info.run_id, outer.info.run_id]
    assert outer.data.params == {"depth": "3", "api_key": "[masked]"}
    assert (outer.data.metrics, outer.data.tags["trial_"]) == ({"score_": 1}, "not ours")
    client = client_of(folder)
    assert [point.value for point in client.get_metric_history(outer.info.run_id, "score_")] == [0, 0.5, 1]
    assert Path(client.download_artifacts(outer.info.run_id, "notes/a.txt")).read_text() == "hello"
    assert_standings(folder, cli)


def test_a_scripts_runs_on_the_users_own_store_stay_there_and_get_their_trial_as_parent(folder, monkeypatch):
    uri = tracking_uri(Workspace(folder))
    make_project(folder, "", committed=False, name="script", tracking_uri=uri)
    client = client_of(folder)

    from mlflow.tracking.context.registry import resolve_tags

    def start_a_run(job):
        monkeypatch.setenv("MLFLOW_RUN_CONTEXT", job.environment["MLFLOW_RUN_CONTEXT"])
        client.create_run("0", tags=resolve_tags())  # as `mlflow.start_run` does
        return Outcome(State.DONE, 1.0)

    search(folder, 1, start_a_run)
    mirror(folder)
    [theirs] = client.search_runs(["0"])
    assert [theirs.data.tags["mlflow.parentRunId"]] == [run.info.run_id for run in runs_of(folder, "trial")]


def test_a_deleted_experiment_on_the_users_own_server_stays_deleted(tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"
    client = load_mlflow()(uri)
    client.delete_experiment(client.create_experiment("test", str(tmp_path)))
    with pytest.raises(NightloopError, match="the experiment test is deleted there"):
        open_experiment(client, Workspace(make_workspace(tmp_path, tracking_uri=uri)))
    assert client.get_experiment_by_name("test").lifecycle_stage == "deleted"


def test_databricks_is_refused_with_the_cause(tmp_path):
    with pytest.raises(InputError, match="names an experiment by a path"):
        Workspace(make_workspace(tmp_path, tracking_uri="databricks"))


def test_a_store_that_is_up_to_date_costs_no_parsing(folder, monkeypatch):
    before = [figures(run) for run in runs_of(folder, "candidate")]
    assert all(found["flops"] > 0 for found in before)
    monkeypatch.setattr(run_contents, "_design_of", lambda *_: pytest.fail("a setting was parsed"))
    assert mirror(folder) is None
    assert [figures(run) for run in runs_of(folder, "candidate")] == before
