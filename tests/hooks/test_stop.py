import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from nightloop.config.loop_yaml import AGENTS
from nightloop.errors import InputError
from nightloop.hooks.clients.registry import CLIENTS
from nightloop.hooks.install import hook_command
from nightloop.orchestrator.commands import submit
from nightloop.runs import switch as switches
from nightloop.runs.workspace import open_workspace
from tests.fake_search import really, search
from tests.orchestrator.loop.project import GOAL, hook, project
from tests.support import make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_service")]


@pytest.fixture
def looping(root, cli):
    search(project(root, loop={"max_rounds": 8}), formula=really)
    cli(root, "enable", "--session", "mine", "--no-boot")
    return root


def improve(root, cli, bonus):
    (root / "lib.py").write_text(f"BONUS = {bonus}\n")
    cli(root, "submit", "--note", f"a bonus of {bonus}")


def status(root, cli):
    return json.loads(cli(root, "status", "--json"))


def test_every_client_can_be_the_agent():
    assert set(AGENTS) == set(CLIENTS)


@pytest.mark.parametrize("client", CLIENTS)
def test_attach_takes_the_next_conversation_to_stop_and_no_other(root, cli, client):
    search(project(root), formula=really)
    printed = cli(root, "enable", "--attach", client.upper(), "--no-boot")
    assert (CLIENTS[client].approval in printed, "nightloop brief" in printed) == (True, True)
    assert hook(root, "codex" if client == "claude" else "claude", "elsewhere") == {}
    answer = hook(root, client, "first")
    key = "followup_message" if client == "cursor" else "reason"
    assert answer == {key: answer[key]} | ({} if client == "cursor" else {"decision": "block"})
    assert f"Goal: {GOAL}\n" in answer[key]
    assert (hook(root, client, "second"), key in hook(root, client, "first")) == ({}, True)
    cli(root, "disable")
    assert hook(root, client, "first") == {}
    assert "the loop is off: it was disabled" in cli(root, "status")
    assert "a@b.c" not in cli(root, "logs")


@pytest.mark.parametrize(
    ("client", "fields"),
    [
        ("cursor", {"status": "aborted"}),
        ("grok", {"reason": "shutdown"}),
        ("claude", {"hook_event_name": "SubagentStop"}),
    ],
)
def test_only_the_end_of_a_turn_is_continued(looping, client, fields):
    assert (hook(looping, client, **fields), bool(hook(looping, client))) == ({}, True)


def test_one_stop_that_reaches_us_through_three_files_is_one_round(looping, cli):
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda entry: hook(looping, "grok", entry=entry), ["grok", "claude", "cursor"]))
        assert answers == [{"decision": "block", "reason": answers[0]["reason"]}] * 3
    assert status(looping, cli)["rounds"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop": {"agent": ["no-such-agent", "{prompt}"]}}, "loop.agent: no-such-agent is not on the PATH"),
        ({"loop": {"agent": "cladue"}}, "Did you mean claude"),
        ({"task": {"data": "nowhere/"}}, "task.data: nothing matches"),
        ({"task": {"start": "lama"}}, "is no anchor"),
    ],
)
def test_a_mistake_is_met_before_the_user_walks_away(root, cli, changes, message):
    with pytest.raises(InputError, match=message):
        cli(make_workspace(root, **changes), "enable")
    assert not switches.read(root).enabled


def test_simultaneous_hooks_agree_on_one_owner(root, cli):
    search(project(root), formula=really)
    cli(root, "enable", "--attach", "claude", "--no-boot")
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda number: hook(root, session=f"s{number}"), range(12)))
    assert (sum(map(bool, answers)), status(root, cli)["rounds"]) == (1, 1)


def test_no_round_begins_before_there_is_a_champion(root, cli):
    cli(project(root), "enable", "--session", "mine", "--no-boot")
    assert "no champion yet" in hook(root)["reason"]
    assert not submit.wait(open_workspace(root), seconds=0)
    search(root, formula=really)
    assert submit.wait(open_workspace(root), seconds=0)
    assert hook(root)["reason"].startswith("Round 1 of")


def test_barren_rounds_end_a_turn_and_waiting_is_none_of_them(looping, cli):
    assert [bool(hook(looping)) for _ in range(4)] == [True, True, True, False]
    assert "3 rounds brought no new submission" in cli(looping, "status")
    improve(looping, cli, 1)
    for _ in range(5):
        assert "Call `nightloop wait`" in hook(looping)["reason"]
        with switches.editing(looping) as switch:
            switch.reminders = 0  # as a call of it does
    assert [bool(hook(looping)) for _ in range(4)] == [True, True, True, False]  # it will not listen
    search(looping, formula=really)
    assert json.loads(cli(looping, "wait", "--json"))["verdict"] == "better"
    assert hook(looping)["reason"].startswith("Round 4 of 8")


def test_an_edit_changes_the_goal_and_may_lower_a_limit_but_raises_none(looping, cli):
    project(looping, goal="Anew.", loop={"max_rounds": 999, "agent": ["sh", "{prompt}"]}, name="other", target=99)
    text = hook(looping)["reason"]
    assert (text.startswith("Round 1 of 8"), "Goal: Anew." in text) == (True, True)
    config = open_workspace(looping).config
    assert (config.name, config.target, config.loop.agent) == ("test", None, None)
    (looping / "loop.yaml").write_text("task: [")
    assert hook(looping)["reason"].startswith("Round 2 of 8")
    project(looping, loop={"max_rounds": 2})
    assert (hook(looping), status(looping, cli)["loop"]["release_reason"]) == ({}, "the limit of 2 rounds is reached")
    cli(project(looping, loop={"max_rounds": 3}), "enable", "--session", "mine", "--no-boot")
    assert hook(looping)["reason"].startswith("Round 3 of 3")


@pytest.mark.parametrize("arguments", [["enable"], ["run"], ["compare", "champion", "--test"]])
def test_the_loops_own_agent_can_neither_extend_it_nor_see_the_test_split(looping, cli, monkeypatch, arguments):
    monkeypatch.setenv(switches.AGENT_MARK, "token")
    with pytest.raises(InputError, match="is for the user"):
        cli(looping, *arguments)


@pytest.mark.parametrize(
    "stdin", [b"", b"[]", b"{", b"\xff\xfe\x00", b"[" * 10**5, b'{"session_id": ["mine"]}'], ids=range(6)
)
def test_no_input_breaks_it(looping, cli, stdin):
    assert hook(looping, stdin=stdin) == {}
    assert "may stop" in cli(looping, "logs").splitlines()[-1]


def test_a_byte_order_mark_is_no_obstacle(looping):
    assert hook(looping, stdin=json.dumps({"session_id": "mine"}).encode("utf-8-sig"))["decision"] == "block"


@pytest.mark.parametrize("damaged", ["runs/test/ledger.db", ".nightloop/loop.db"])
def test_no_state_breaks_it_and_disable_still_works(looping, cli, damaged):
    (looping / damaged).write_bytes(b"scribble" * 999)
    assert hook(looping) == {}
    assert ("ledger cannot be read" if "ledger" in damaged else "the loop is off") in cli(looping, "logs")
    (looping / "loop.yaml").unlink()
    cli(looping, "disable")
    assert not switches.read(looping).enabled
    assert "ledger" not in damaged or (looping / damaged).read_bytes() == b"scribble" * 999


def test_nor_does_a_workspace_or_an_interpreter_that_is_gone(root):
    assert hook(root / "gone") == {}
    command = hook_command(CLIENTS["gemini"], root).replace(sys.executable, "/gone/python")
    assert subprocess.run(command, shell=True, capture_output=True).returncode == 0


def test_a_copy_of_a_workspace_is_not_enabled(looping, cli, tmp_path):
    subprocess.run(["cp", "-r", looping, tmp_path / "copy"], check=True)
    assert (hook(tmp_path / "copy"), status(tmp_path / "copy", cli)["enabled"]) == ({}, False)
    cli(tmp_path / "copy", "disable")
    assert status(looping, cli)["enabled"]


def test_it_needs_only_the_standard_library_and_reads_no_trial(looping):
    with closing(sqlite3.connect(looping / "runs/test/ledger.db")) as ledger:
        ledger.executescript("DROP TABLE curves; DROP TABLE trials")
    assert hook(looping)["decision"] == "block"
    script = "import sys; before = {*sys.modules}; import nightloop.hooks.stop; print(*{*sys.modules} - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"nightloop"}


def test_a_round_has_the_brief_with_the_last_rejection(looping, cli):
    (looping / "lib.py").write_text("BONUS = (")
    with pytest.raises(InputError):
        cli(looping, "submit", "--note", "a larger bonus")
    text = hook(looping)["reason"]
    assert text.endswith(cli(looping, "brief").rstrip())
    assert all(part in text for part in ("was rejected", "lib.py", "a larger bonus", "checkout champion --abandon"))


def rewritten(script):
    def damage(path):
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)

    return damage


DAMAGE = {
    "overwritten": lambda path: path.write_bytes(b"scribble" * 999),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:4200]),
    "another database": rewritten("ALTER TABLE switch RENAME TO other"),
    "no JSON": rewritten("UPDATE switch SET state = '{'"),
    "no object": rewritten("UPDATE switch SET state = '[1]'"),
    "no text": rewritten("UPDATE switch SET state = CAST(x'ff' AS TEXT)"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_switch_is_named_and_kept(looping, cli, kind):
    path = looping / ".nightloop/loop.db"
    DAMAGE[kind](path)
    damaged = path.read_bytes()
    assert hook(looping) == {}
    for command in ("logs", "status", "disable", "status"):
        assert f"{path} is damaged" in " ".join(cli(looping, command).split())
    assert path.read_bytes() == damaged

    printed = cli(looping, "enable", "--session", "mine", "--no-boot")
    [kept] = looping.glob(".nightloop/damaged-*/loop.db")
    assert str(kept.parent) in printed
    assert kept.read_bytes() == damaged
    assert hook(looping)["decision"] == "block"


def test_the_switch_is_private_and_remembers_which_gpus_to_use(root, cli, monkeypatch):
    variables = {
        "HIP_VISIBLE_DEVICES": "0",
        "ROCR_VISIBLE_DEVICES": "1",
        "HSA_OVERRIDE_GFX_VERSION": "10.3.0",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "HF_ENDPOINT": "http://127.0.0.1:9",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (root / ".nightloop").mkdir(0o755)
    cli(project(root), "enable", "--no-boot")
    assert variables.items() <= switches.read(root).environment.items()
    assert (root / ".nightloop").stat().st_mode & 0o077 == 0
