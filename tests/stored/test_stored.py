"""What users have stored must open in every later release. Never rebuild an archive: add one for each new format.

workspace-1 has ledger 2, and format 1 of the code store, the switch, token files, a graph and an unfinished model.
Its told.json is what the commands said of it when it was made.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from nightloop.errors import NightloopError
from nightloop.runs import switch as switches
from nightloop.runs.ledger.records import State
from tests.support import history_of, mlflow_runs, nightloop, report

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def folder(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


def assert_includes(now, then):
    if isinstance(then, dict):
        for key, value in then.items():
            assert_includes(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_includes(*pair)
    else:
        assert now == (pytest.approx(then, rel=1e-4) if isinstance(then, float) else then)


def test_it_reads_as_it_did(folder, cli):
    for command, told in json.loads((folder / "told.json").read_text()).items():
        assert_includes(json.loads(cli(folder, *command.split(), "--json")), told)
    assert "Try a wider MLP." in cli(folder, "brief")
    assert "+def build(size):" in cli(folder, "show", "bigram")
    assert (switches.read(folder).why, switches.read(folder).rounds) == ("it was disabled", 3)


def test_its_search_and_its_training_carry_on_in_another_place(folder):
    trials, before = len(history_of(folder).trials), report(folder, "eval", "model")["loss"]
    nightloop(folder, "train", "champion", "--out", "model", "--tokens", "4000")
    assert report(folder, "eval", "model")["loss"] < before
    nightloop(folder, "run", "--trials", str(trials + 2))
    assert history_of(folder).counts[State.DONE] == len(mlflow_runs(folder)[1]) == trials + 2  # MLflow is built anew
    assert list(report(folder, "status")["baselines"]) == ["unigram", "bigram", "ngram", "ngram_cache"]


def from_the_future(path):
    if path.name == "loop.db":
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE switch SET state = json_set(state, '$.format', 9)")
    else:
        content = path.read_bytes()
        place = content.index(b"1", content.index(b"format"))
        path.write_bytes(content[:place] + b"9" + content[place + 1 :])


@pytest.mark.parametrize(
    ("file", "command"),
    [
        (".nightloop/loop.db", "status"),
        ("runs/.cache/corpora/*/manifest.json", "data prepare"),
        ("small.graph", "connectome inspect small.graph"),
        ("model/model.json", "eval model"),
    ],
)
def test_a_newer_format_is_refused(folder, cli, file, command):
    from_the_future(next(folder.glob(file)))
    with pytest.raises((NightloopError, OSError), match="newer nightloop"):
        cli(folder, *command.split())
