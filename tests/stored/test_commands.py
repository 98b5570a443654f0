"""Stored searches over a command, one for each format of the ledger. Never rebuild one.

Each has a finished comparison, and a submission in the queue. Its told.json is what the commands said when it was made.
That of format 5 is a ladder.
"""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest

from nightloop.orchestrator.commands.submit import last_answer
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.comparison import results
from nightloop.tasks.designs import find_designs
from tests.fake_search import really, search
from tests.stored.test_stored import assert_includes

pytestmark = pytest.mark.slow

COMPARISON = "compare train champion --seeds 2"


@pytest.fixture(params=sorted(Path(__file__).with_name("commands").iterdir()), ids=lambda path: path.name)
def folder(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


def test_it_reads_as_it_did_and_its_comparison_is_found(folder, cli):
    told = json.loads(folder.with_name("told.json").read_text())
    for command in ("leaderboard", "trials", "verdicts"):
        assert_includes(json.loads(cli(folder, command, "--json")), told[command])
    workspace = Workspace(folder)
    entries = find_designs(workspace, "train") + find_designs(workspace, "champion")
    stored = read_search(comparison_plan(workspace, entries, 2, "validation", print).workspace).history
    found = [asdict(entry) for entry in results(stored, entries, search_seed=0, seeds=2)]
    assert_includes(json.loads(json.dumps(found)), told[COMPARISON]["entries"])


def test_the_submission_in_its_queue_gets_its_verdict(folder):
    assert last_answer(Workspace(folder))["verdict"] is None
    search(folder, formula=really)
    assert last_answer(Workspace(folder))["verdict"] == "better"
