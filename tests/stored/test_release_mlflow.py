"""`lm-mlflow` is the MLflow store into which release ce2e266 mirrored the search `lm`."""

import pytest

from nightloop.runs.mirror.client import connect, load_mlflow, tracking_uri
from nightloop.runs.workspace import Workspace
from tests.runs.mirroring import assert_standings, mirror, runs_of
from tests.stored.release import unpack

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_the_users_own", [False, True])
def test_its_runs_keep_all_that_they_had_and_gain_the_rest(tmp_path, cli, is_the_users_own):
    unpack("lm", tmp_path)
    workspace = unpack("lm-mlflow", tmp_path)
    uri = tracking_uri(Workspace(workspace))
    client = load_mlflow()(uri)
    before = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    curve = client.get_metric_history(before[0].info.run_id, "loss")
    client.set_tag(before[0].info.run_id, "mine", "a note")
    if is_the_users_own:
        connect(Workspace(workspace))  # which points the store at the folder that it is in now
        with (workspace / "loop.yaml").open("a") as config:
            config.write(f"tracking_uri: {uri}\n")

    assert mirror(workspace) is None
    after = {run.info.run_id: run for run in runs_of(workspace, "trial")}
    assert len(before) == len(after) == 8
    for old in before:
        new = after[old.info.run_id]
        assert old.data.tags.items() <= new.data.tags.items()
        assert old.data.params.items() <= new.data.params.items()
        assert old.data.metrics.items() <= new.data.metrics.items()
        assert (old.info.status, old.info.end_time) == (new.info.status, new.info.end_time)
        assert int(new.data.params["d_model"]) > 0 < new.data.metrics["flops"]
    assert client.get_metric_history(before[0].info.run_id, "loss") == curve
    assert after[before[0].info.run_id].data.tags["mine"] == "a note"
    assert_standings(workspace, cli)
