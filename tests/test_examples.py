"""The examples, run as a user would run them."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import nightloop, report
from tests.tasks.python.helpers import run

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def copy_of(name, folder):
    return shutil.copytree(EXAMPLES / name, folder / name, ignore=shutil.ignore_patterns("runs"))


def test_own_script(tmp_path):
    folder = copy_of("own-script", tmp_path)
    nightloop(folder, "run")
    trials, rows = report(folder, "trials"), report(folder, "leaderboard")
    assert len(trials) == 48
    assert min(row["score"] for row in rows) < trials[0]["score"] / 2


def test_scikit_learn(tmp_path):
    history = run(copy_of("scikit-learn", tmp_path), trials=4)
    for trial in history.trials.values():
        assert 0.1 < trial.score <= 1
        assert trial.metrics.keys() == {"latency_ms", "nodes"}
    assert [str(constraint) for constraint in history.objective.constraints] == ["latency_ms at most 2"]


def test_own_model(tmp_path):
    folder = copy_of("own-model", tmp_path)
    # In tokens, since a timed trial does not count while another test takes its core.
    config = yaml.safe_load((folder / "loop.yaml").read_text())
    (folder / "loop.yaml").write_text(yaml.safe_dump(config | {"budget": {"tokens": 30_000}}))
    nightloop(folder, "run")
    rows = {row["name"]: row for row in report(folder, "leaderboard")}
    assert rows.keys() == {"llama", "model"}
    assert rows["model"]["parameters"] == 1024 * 128 + 2 * (128 + 5 * 128 + 129 * 512 + 257 * 128) + 128
    assert rows["model"]["score"] < report(folder, "status")["baselines"]["unigram"]
