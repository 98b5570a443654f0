"""Headless rounds, with a script for the agent and the test for the service."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from nightloop.hooks.clients.registry import CLIENTS
from nightloop.orchestrator.loop.agent_runner import Agent
from nightloop.orchestrator.loop.stuck import StuckWatch
from nightloop.runs import switch as switches
from nightloop.runs.workspace import open_workspace
from tests.fake_search import really, search
from tests.orchestrator.loop.project import GOAL, hook, processes_of, project
from tests.support import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_service")]
RECORDING = f"""#!{sys.executable}
import json, os, pathlib, sys, time
with open(pathlib.Path.home() / "runs", "a") as file:
    print(json.dumps([sys.stdin.read(), *sys.argv[1:]]), file=file)
"""


@pytest.fixture
def start(root, cli, home):
    agents = []

    def start(behaviour="", attach=(), **loop):
        (home / "bin/claude").write_text(RECORDING + behaviour)
        (home / "bin/claude").chmod(0o755)
        (home / "runs").touch()
        search(project(root, loop={"agent": "claude"} | loop), formula=really)
        cli(root, "enable", "--no-boot", *attach)
        agents.append(Agent(root, open_workspace(root).config.loop))
        agents[-1].tick()
        return agents[-1]

    yield start
    for agent in agents:
        agent.close()


@pytest.fixture
def settle(root, home):
    """Polls until no run is in progress or about to begin, and gives the input and arguments of all runs so far."""

    def settle(agent):
        def quiet():
            agent.poll(switches.read(root))
            agent.poll(switches.read(root))
            return not switches.read(root).token

        until(quiet)
        return [json.loads(line) for line in (home / "runs").read_text().splitlines()]

    return settle


@pytest.mark.parametrize("name", CLIENTS)
def test_no_client_is_given_all_permissions(name):
    words = CLIENTS[name].headless("prompt.txt", "the-id", 5, [])
    assert "the-id" in words
    assert not [
        word for word in words for sign in ("danger", "yolo", "bypass", "force", "always") if sign in word.lower()
    ]


def test_an_idle_agent_gets_the_goal_once_a_tick_and_resumes_its_conversation(start, settle):
    agent = start(
        'print(json.dumps({"result": \'"session_id": "fake"\', "session_id": "abc-1"}))', args=["--model", "x"]
    )
    [first] = settle(agent)
    assert (GOAL in first[0], "--resume" in first, first[-2:]) == (True, False, ["--model", "x"])
    agent.tick()
    agent.tick()
    _, second = settle(agent)
    assert second[second.index("--resume") + 1] == "abc-1"


def test_a_command_of_your_own_may_read_the_prompt_from_a_file(start, settle):
    [(given, path)] = settle(start(agent=["claude", "{prompt_file}"]))
    assert (given, GOAL in Path(path).read_text("utf-8")) == ("", True)


def test_it_waits_for_a_verdict_at_no_cost_and_is_resumed_with_it_at_once(root, cli, start, settle):
    agent = start("time.sleep(0.5)")
    agent.poll(switches.read(root))
    token = {switches.AGENT_MARK: switches.read(root).token}
    assert (bool(hook(root, session="ours", env=token)), hook(root, session="its-child", env=token)) == (True, {})
    (root / "lib.py").write_text("BONUS = 1\n")
    cli(root, "submit")
    assert hook(root, session="ours", env=token) == {}
    assert len(settle(agent)) == 1
    search(root, formula=really)
    _, resumed = settle(agent)
    assert ("better, and in the champion" in resumed[0], resumed[-2:]) == (True, ["--resume", "ours"])


def test_after_each_failure_it_waits_longer(root, start, settle):
    agent, delays = start("sys.exit('rate limit')"), []
    for runs in range(1, 4):
        agent.tick()
        assert len(settle(agent)) == runs
        agent.tick()
        assert len(settle(agent)) == runs
        with switches.editing(root) as switch:
            delays.append(switch.not_before - time.time())
            switch.not_before = 0
    assert [30 * 2**number - 15 < delay <= 30 * 2**number for number, delay in enumerate(delays)] == [True] * 3


def test_a_run_that_overruns_is_killed(root, cli, home, start, settle):
    settle(start("time.sleep(600)", deadline="1s"))
    assert (processes_of(home), "killed after 1s (loop.deadline)" in cli(root, "logs")) == ([], True)


def test_spend_is_shown_passed_on_and_capped(root, cli, start, settle):
    agent = start('print(json.dumps({"total_cost_usd": 0.75}))', max_spend=1)
    for _ in range(3):
        agent.tick()
        runs = settle(agent)
    assert [run[run.index("--max-budget-usd") + 1] for run in runs] == ["1.00", "0.25"]
    assert all(part in cli(root, "status") for part in ("$1.50 of $1", "the limit of $1 is reached"))


def test_a_resumed_conversation_is_not_paid_for_again(root, start, settle):
    total = "0.5 * len((pathlib.Path.home() / 'runs').read_text().splitlines())"
    agent = start(f"print(json.dumps(dict(session_id='abc', total_cost_usd={total})))")
    for _ in range(3):
        agent.tick()
        settle(agent)
    assert switches.read(root).spent == 1.5


def test_none_starts_while_the_attached_conversation_shows_life(root, start, settle, tmp_path):
    agent = start(attach=["--session", "mine"])
    (transcript := tmp_path / "transcript").touch()
    hook(root, transcript_path=str(transcript))
    with switches.editing(root) as switch:
        switch.owner_seen = 0  # it has been in one long turn since
    assert settle(agent) == []
    transcript.unlink()
    assert len(settle(agent)) == 1


def fail_and_count_rounds(root, agent, settle, tries):
    for _ in range(tries):
        runs = settle(agent)
        with switches.editing(root) as switch:
            switch.not_before = 0
    return len(runs), switch.rounds


@pytest.mark.parametrize(
    "behaviour",
    [
        "sys.exit('429 Too Many Requests')",
        'print(json.dumps({"is_error": True, "result": "Usage limit reached"}))',
        'print(json.dumps({"text": "", "stopReason": "cancelled"}))',
    ],
)
def test_a_failure_spends_no_round_and_the_third_is_told_once(root, start, settle, behaviour):
    agent = start(behaviour, max_rounds=2)
    watch = StuckWatch()
    assert fail_and_count_rounds(root, agent, settle, tries=2) == (2, 0)
    assert watch.new_cause(switches.read(root), engine_failures=0) is None
    assert fail_and_count_rounds(root, agent, settle, tries=1) == (3, 0)
    assert "failed 3 times" in watch.new_cause(switches.read(root), engine_failures=0)
    assert watch.new_cause(switches.read(root), engine_failures=0) is None


def test_no_run_starts_before_there_is_a_champion(root, cli, settle, home):
    (home / "runs").touch()
    cli(project(root, loop={"agent": ["sh", "-c", "echo [] >> ~/runs", "{prompt}"]}), "enable", "--no-boot")
    with closing(Agent(root, open_workspace(root).config.loop)) as agent:
        agent.tick()
        assert settle(agent) == []
        search(root, formula=really)
        assert settle(agent) == [[]]


def test_a_round_that_brought_a_submission_is_spent_though_a_rate_limit_ends_it(root, start, settle):
    submit = "pathlib.Path('lib.py').write_text('BONUS = 1'); os.system('nightloop submit'); sys.exit('rate limit')"
    assert fail_and_count_rounds(root, start(submit), settle, tries=1) == (1, 1)


def test_its_log_holds_no_secret(root, cli, start, settle, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-shell")
    (root / ".env").write_text("PASSWORD=from-a-file\n")
    settle(start("sys.exit(os.environ['MY_API_KEY'] + ' ' + open('.env').read().strip())"))
    assert (root / ".nightloop/agent.log").read_text() == "[masked] PASSWORD=[masked]\n"
    assert "exit status 1: [masked] PASSWORD=[masked]" in cli(root, "logs")
