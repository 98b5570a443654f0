"""`optimize` in a real IPython kernel, with real Ray and MLflow."""

import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from nightloop.api import open_search
from nightloop.runs.mirror.client import load_mlflow, tracking_uri
from nightloop.runs.workspace import Workspace

pytestmark = pytest.mark.slow

CELL = """
import os, time
from nightloop.api import optimize

def bowl_at(best):
    def objective(x):
        while x == 3 and not os.path.exists(RELEASE):
            time.sleep(0.1)
        return {"error": abs(x - best), "cost": x}
    return objective

bowl = bowl_at(best=int(open("best.txt").read()))
search = optimize(
    lambda params: bowl(params["x"]), {"x": [1, 2, 3, 4]}, direction="minimize", trials=4, folder="search",
    metric="error", constraints={"cost": {"max": 3}}, workers=1, history="earlier.csv",
    config={"task": {"deterministic": True}, "search": {"strategy": "grid"}},
)
"""


def test_a_cell_is_interrupted_and_run_again(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "best.txt").write_text("4")
    (project / "earlier.csv").write_text("x,error\n1,-50\n")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=project)
    shown = []

    def execute(code, on_output=lambda: None):
        def hear(message):
            shown.append(message["content"].get("text", ""))
            on_output()

        return client.execute_interactive(code, output_hook=hear, timeout=240)["content"]

    def interrupt_after_the_first_trial():
        *earlier, latest = ("start" in text.split() for text in shown)  # later trials name it as their parent
        if latest and not any(earlier):
            time.sleep(1)
            manager.interrupt_kernel()

    try:
        execute(f"RELEASE = {str(tmp_path / 'release')!r}")
        assert execute(CELL, interrupt_after_the_first_trial)["ename"] == "KeyboardInterrupt"
        assert psutil.Process(manager.provisioner.pid).children(recursive=True) == []
        before = [trial for trial in open_search(project / "search").trials() if trial.state.finished]
        assert 1 <= len(before) < 4

        (tmp_path / "release").touch()
        assert execute(CELL)["status"] == "ok"
        assert "it differs in bowl" in execute(CELL.replace("abs(x - best)", "x"))["evalue"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    search = open_search(project / "search")
    assert search.trials()[: len(before)] == before
    assert {trial.params["x"]: trial.score for trial in search.trials()} == {1: 3, 2: 2, 3: 1, 4: 0}
    assert (search.champion().params, search.champion().metrics) == ({"x": 3}, {"cost": 3})
    assert 'with 1.0000 at {"x": 3}' in "".join(shown)
    mlflow = load_mlflow()(tracking_uri(Workspace(project / "search")))
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("search").experiment_id], "tags.kind = 'trial'")
    assert sorted(run.data.metrics["cost"] for run in runs) == [1, 2, 3, 4]
