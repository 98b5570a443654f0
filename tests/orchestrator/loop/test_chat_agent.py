"""The built-in agent's process beside a real engine, under `run` and under `enable`."""

import signal
import threading

import pytest

from nightloop.runs import switch as switches
from tests.chat_stand_in import chat_stand_in, idea
from tests.support import background, family, git, history_of, make_project, nightloop, report, until

pytestmark = pytest.mark.slow

KEY = "k3y-of-no-known-form"
SCRIPT = f"""import os
assert not any({KEY[:8]!r} in value for value in os.environ.values())
shift = 1.0
print("loss", shift)
"""


def lower(old, new):
    return idea(f"Shift to {new}.", edits=[{"file": "train.py", "search": f"= {old}", "replace": f"= {new}"}])


def test_it_works_on_after_a_kill_and_holds_up_no_worker(root, monkeypatch):
    monkeypatch.setenv("LOCAL_LLM", KEY)
    released = threading.Event()

    def hang(request):
        released.wait(120)
        return "Too late."

    with chat_stand_in() as server:
        server.plan = [(503, {}, ""), lower(1.0, 0.5), hang, lower(0.5, 0.25)]
        agent = {"url": server.url, "model": "small", "key_env": "LOCAL_LLM", "editable": "train.py"}
        sections = {"search": {"strategy": "none"}, "loop": {"agent": agent, "max_rounds": 2}}
        make_project(root, SCRIPT, task={"deterministic": True}, **sections)
        with background(root, "run") as run:
            until(lambda: len(server.seen) == 3)
            until(lambda: "round 2: asking small" in report(root, "status")["agent"]["activity"])

            (root / "train.py").write_text(SCRIPT.replace("1.0", "3.0"))
            assert report(root, "submit", "--wait")["verdict"] == "worse"  # while the model is silent
            git(root, "checkout", "train.py")

            run.send_signal(signal.SIGKILL)
            until(lambda: not family(run))
            assert "Agent: round 1 submitted: Shift to 0.5." in run.stdout.read()
        released.set()
        killed = report(root, "status")["agent"]
        assert (killed["phase"], killed["rounds"], killed["tokens"] > 1100) == ("idle", 1, True)

        assert "1 of 2" in nightloop(root, "enable", "--no-boot").stdout
        until(lambda: not switches.read(root).enabled)

    ended = report(root, "status")["agent"]
    assert (ended["activity"], ended["tokens"]) == (
        "stopped: the limit of 2 rounds is reached",
        killed["tokens"] + 1100,
    )
    assert history_of(root).champion().edit == "Shift to 0.25."
    assert git(root, "status", "--porcelain") == ""
    assert not any(KEY.encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())
