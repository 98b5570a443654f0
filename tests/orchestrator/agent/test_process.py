"""The engine's handle on the agent's real process, when the endpoint or the process fails."""

import socket
import sys
import time
from contextlib import closing, contextmanager
from unittest import mock

from nightloop.orchestrator.engine import agent_process
from nightloop.orchestrator.engine.agent_process import AgentProcess
from nightloop.runs import switch as switches
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.workspace import Workspace
from tests.chat_stand_in import chat_stand_in
from tests.fake_search import FormulaWorker, engine_of, in_process, search
from tests.support import history_of, make_project, until


@contextmanager
def exhausted_search(folder, url, in_the_loop=False):
    """Yields a function that tends the agent and gives the engine's reason to stop, and what is notified."""
    sections = {"space": {"x": [1, 2]}, "search": {"strategy": "none"}, "loop": {"agent": {"url": url, "model": "m"}}}
    make_project(folder, "print('loss', x)", committed=False, task={"deterministic": True}, **sections)
    search(folder, formula=in_process)
    with switches.editing(folder) as switch:
        switch.enabled = in_the_loop
    (folder / ".nightloop/enabled.yaml").write_text((folder / "loop.yaml").read_text())
    workspace = Workspace(folder)
    notifier = mock.Mock()
    workers = [FormulaWorker(in_process, "abacus")]
    with (
        engine_of(folder) as engine,
        open_ledger(workspace.ledger) as ledger,
        closing(AgentProcess(workspace, ledger, print, notifier, wanted=True)) as agent,
    ):

        def stop_reason():
            agent.tend()
            agent.inform(engine)
            engine.turn(workers)
            return engine.stop_reason()

        yield stop_reason, notifier.send


def test_a_run_gives_up_on_an_address_where_nothing_listens(tmp_path, monkeypatch):
    monkeypatch.setattr(agent_process, "UNREACHABLE_SECONDS", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with exhausted_search(tmp_path, f"http://127.0.0.1:{deaf.getsockname()[1]}") as (stop_reason, _):
            assert stop_reason() is None
            assert until(stop_reason).endswith("nothing new to try, and the agent gets no answer from its endpoint")


def test_a_process_that_keeps_ending_is_given_up_with_its_last_words(tmp_path, monkeypatch):
    monkeypatch.setattr(agent_process, "_COMMAND", [sys.executable, "-c", "import sys; sys.exit('broken')"])
    with chat_stand_in() as server, exhausted_search(tmp_path, server.url) as (stop_reason, notified):
        assert until(stop_reason).endswith("its process keeps ending: broken")
    assert notified.call_count == 1


def test_a_tick_of_the_loop_starts_an_agent_that_a_fault_has_stopped(tmp_path):
    with chat_stand_in() as server, exhausted_search(tmp_path, server.url, in_the_loop=True) as (stop_reason, notified):
        server.plan = [(404, {}, "no such model"), '{"x": 2}']
        assert "no such model" in until(stop_reason)
        assert notified.call_args.args[0] == "stuck"
        with switches.editing(tmp_path) as switch:
            switch.last_tick = time.time()
        until(lambda: stop_reason() is None and history_of(tmp_path).submissions)
