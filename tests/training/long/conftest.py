import json
import random

import pytest
import torch

from nightloop.cli.main import app
from nightloop.runs.mirror.training import TrainingMirror
from tests.support import make_workspace, mt_lnn, prose

ANSWERS = {"你好": "你好，世界！", "colour?": "<img src=x onerror=alert(1)> blue", "animal?": "A cat."}


@pytest.fixture(autouse=True)
def one_thread():
    """The commands take every core."""
    yield
    torch.set_num_threads(1)


@pytest.fixture
def no_mlflow(monkeypatch):
    monkeypatch.setattr(TrainingMirror, "catch_up", lambda *arguments: None)
    monkeypatch.setattr(TrainingMirror, "log_evaluation", lambda *arguments: None)


def trained_in(folder, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingMirror, "catch_up", lambda *arguments: None)
        options = ["--out", "model", "--threads", "1", "--validations", "1", "--precision", "fp32", *arguments]
        app(["-C", str(folder), "train", *options], standalone_mode=False)
    return folder / "model"


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """It has learned ANSWERS by heart."""
    folder, rng = make_workspace(tmp_path_factory.mktemp("talker"), task={"vocab_size": 270}), random.Random(0)
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(300):
            pairs = [zip(["user", "assistant"], pair, strict=True) for pair in rng.choices([*ANSWERS.items()], k=6)]
            messages = [{"role": role, "content": text} for pair in pairs for role, text in pair]
            print(json.dumps({"messages": messages}), file=file)
    return trained_in(folder, "tiny.json", "--tokens", "120000", "--context", "64", "--batch", "8")


@pytest.fixture(scope="session")
def liquid(tmp_path_factory):
    folder = make_workspace(tmp_path_factory.mktemp("liquid"))
    (folder / "liquid.json").write_text(json.dumps(mt_lnn({"polarity": "low_rank"})))
    (folder / "other.txt").write_text("\n".join(prose(2, seed=9)))
    return trained_in(folder, "liquid.json", "--tokens", "6000", "--batch", "8")
