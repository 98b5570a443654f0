import socket
import subprocess
import sys

import pytest

from nightloop.errors import NightloopError
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.orchestrator.workers.cluster import file_sync
from nightloop.orchestrator.workers.cluster.node_agent import NodeAgent
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.job import LmJob
from nightloop.tasks.opening import open_task
from nightloop.training.data.corpus import Corpus
from tests.fake_search import FormulaWorker, landscape
from tests.support import REPOSITORY, make_workspace, namespaces, nightloop

pytestmark = pytest.mark.slow


def test_a_real_cluster_whose_nodes_share_no_files(tmp_path):
    command = [*namespaces(), sys.executable, "-m", "tests.orchestrator.workers.cluster.scenario", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600)
    assert done.stdout.endswith("All is well.\n"), done.stderr


def test_a_head_that_is_not_there(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
    make_workspace(tmp_path, workers={"address": address})
    assert f"No Ray cluster answers at {address}" in nightloop(tmp_path, "run", status=1).stderr


def test_files_travel_once_in_chunks_and_again_if_they_were_written_to(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(file_sync, "CHUNK_BYTES", 1000)
    agent = NodeAgent()
    job = LmJob({}, {}, 0, corpus.folder, None, None, 0)

    def deliver():
        chunks = []

        def ask(method, *arguments):
            if method == "receive":
                chunks.append(arguments[2])
            return getattr(agent, method)(*arguments)

        there = job.relocated(file_sync.FileSync(ask)).corpus
        assert (Corpus(there).tokens("train") == corpus.tokens("train")).all()
        return there, sum(map(len, chunks))

    there, sent = deliver()
    assert sent == sum(path.stat().st_size for path in corpus.folder.iterdir())
    assert deliver() == (there, 0)
    (there / "train.bin").chmod(0o600)
    (there / "train.bin").write_bytes(b"scribble")
    assert deliver() == (there, (corpus.folder / "train.bin").stat().st_size)
    with pytest.raises(NightloopError, match="changed while"):
        agent.receive("0" * 64, 0, b"other content", is_last=True)


@pytest.mark.parametrize(("budget", "used"), [({"tokens": None, "trial": "30s"}, {"new"}), ({}, {"new", "old"})])
def test_in_equal_time_only_the_commonest_hardware_trains(tmp_path, budget, used):
    workspace = Workspace(make_workspace(tmp_path, budget=budget, search={"strategy": "random"}))
    with workspace.engine_lock(), open_ledger(workspace.ledger, create=True) as ledger:
        engine = Engine(search_plan(workspace), open_task(workspace, ledger, print), ledger, Limits())
        old, *new = (FormulaWorker(landscape, device) for device in ("old", "new", "new"))

        def devices(pool):
            return {trial.hardware["device"] for _ in range(4) for trial in engine.turn(pool)}

        assert devices([old, *new]) == used
        assert "old" in devices([old])  # the others have left, so the search moves
        earlier = engine.history.ranked(comparable=False)
        trials = [trial for candidate in earlier for trial in engine.history.trials_of(candidate.id)]
        assert ("new" in {trial.hardware.get("device") for trial in trials}) == bool(budget)
