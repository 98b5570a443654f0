"""The mirror against real MLflow on SQLite."""

import json
import shutil
from contextlib import closing
from itertools import count

import pytest

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.errors import InputError, NightloopError
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import State
from nightloop.runs.mirror.client import describe_fault, load_mlflow, open_experiment
from nightloop.runs.mirror.process import BackgroundMirror
from nightloop.runs.mirror.training import TrainingMirror
from nightloop.runs.mirror.trials import Mirror
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import ReadyLm
from nightloop.training.job import Outcome
from tests.fake_search import landscape, search
from tests.support import history_of, make_project, make_workspace, mlflow_runs, until

pytestmark = pytest.mark.slow


def mirror(folder):
    workspace = Workspace(folder)
    with open_ledger(workspace.ledger) as ledger:
        return Mirror(workspace, ledger).catch_up()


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


def test_everything_about_a_trial_is_there(original):
    assert_mirrored(original)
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


@pytest.mark.parametrize("call", ["create_run", "log_batch", "log_text", "set_terminated"])
def test_dying_after_any_call_doubles_nothing(folder, monkeypatch, call):
    search(folder, 5)
    real = getattr(load_mlflow(), call)

    def then_die(*arguments, **options):
        real(*arguments, **options)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(load_mlflow(), call, then_die)
        mirror(folder)
    mirror(folder)
    assert_mirrored(folder)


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
    search(folder, 4)
    with closing(BackgroundMirror(Workspace(folder))) as background:
        first = background._start()
        until(lambda: len(list(folder.glob("runs/test/artifacts/*"))) == 4)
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


def ranked_runs(folder):
    """The runs that the saved view lists, in its order."""
    client, _ = mlflow_runs(folder)
    experiment = client.get_experiment_by_name("test")
    [view] = [json.loads(value) for key, value in experiment.tags.items() if "sharedViewState" in key]
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    return client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[order])


def test_a_starved_score_is_marked_and_never_ranked_first(folder):
    search(folder, 4, lambda job: Outcome(State.DONE, 0.5, reason="starved of CPU for 3.0 of 4.0 s"))
    mirror(folder)
    runs = ranked_runs(folder)
    [starved] = [run for run in runs if run.data.tags.get("starved") == "true"]
    assert starved.data.metrics["starved_score"] == 0.5
    assert "score" not in starved.data.metrics
    assert runs[0].data.metrics["score"] > 0.5


def test_scores_from_earlier_inputs_leave_the_ranked_view(folder, monkeypatch):
    monkeypatch.setattr(ReadyLm, "inputs", lambda self, fresh=False: "other data")
    search(folder, 5)
    mirror(folder)
    assert [run.data.tags["inputs"] for run in mlflow_runs(folder)[1]] == ["0", "0", "0", "1", "1"]
    assert {run.data.tags["trial"] for run in ranked_runs(folder)} == {"4", "5"}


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
