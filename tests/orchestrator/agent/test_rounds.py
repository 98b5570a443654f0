"""The built-in agent's rounds, against a stand-in endpoint, with the real ledger, store, `submit` and engine."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
from jsonschema import Draft202012Validator

from nightloop.agent.access import agent_key
from nightloop.agent.activity import Phase
from nightloop.errors import InputError
from nightloop.orchestrator.agent import asking
from nightloop.orchestrator.agent.rounds import Rounds
from nightloop.orchestrator.commands.agent import check_chat_agent, probe_chat_agent
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.code import working_tree
from tests.chat_stand_in import chat_stand_in, completion, idea
from tests.fake_search import in_process, search
from tests.support import BIGRAM, MLP, git, history_of, make_project, make_workspace, stack

KEY = "k3y-of-no-known-form"
GATED = stack({"type": "attention", "n_heads": 2}, MLP | {"gated": True}, depth=1, d_model=32)
SCRIPT = 'api_key = "written-in-code"\nshift = 1.0\nprint("loss", x + shift)\n'
FILES = {"score.py": "ANSWERS = 42\n", ".env": "DB_PASSWORD=in-a-file\n", "other.py": "unlisted = 1\n"}
LOWER_SHIFT = "Shift less.\ntrain.py\n<<<<<<< SEARCH\nshift = 1.0\n=======\nshift = 0.5\n>>>>>>> REPLACE"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("LOCAL_LLM", KEY)
    monkeypatch.setattr(asking, "FIRST_WAIT", 0.001)
    with chat_stand_in() as server:
        yield server


def loop_of(server, limits=None, **agent):
    return {"agent": {"url": server.url, "model": "small", "key_env": "LOCAL_LLM", **agent}, **(limits or {})}


def lm(folder, server, limits=None, **agent):
    make_workspace(folder, search={"strategy": "none"}, loop=loop_of(server, limits, **agent))
    search(folder)
    return folder


def project(folder, server, limits=None, **agent):
    task = {"protect": ["score.py"], "deterministic": True, "check_parameters": False}
    sections = {"space": {"x": [1, 2, 3]}, "search": {"strategy": "none"}, "loop": loop_of(server, limits, **agent)}
    make_project(folder, SCRIPT, FILES, task=task, **sections)
    search(folder, formula=in_process)
    return folder


@contextmanager
def rounds_of(folder):
    workspace = Workspace(folder)
    told = []
    with open_ledger(workspace.ledger) as ledger:
        rounds = Rounds(workspace, workspace.config.loop.chat_agent, agent_key(workspace), ledger, told.append)
        yield rounds, ledger, told


def play(folder):
    with rounds_of(folder) as (rounds, _, _):
        return rounds.play_round()


def why_it_stops(folder):
    with rounds_of(folder) as (rounds, _, told):
        rounds.run()
    assert told[-1].phase is (Phase.FINISHED if "limit of" in told[-1].text else Phase.STOPPED)
    return told[-1].text


def usage_of(folder):
    with rounds_of(folder) as (_, ledger, _):
        return ledger.agent_usage()


def complaint_in(request):
    return request["messages"][-1]["content"]


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in (folder / "runs").rglob("*") if path.is_file())


def test_errors_come_back_and_cost_no_trial_and_the_idea_wins(tmp_path, server, cli):
    lm(tmp_path, server, repairs=4)
    champion = history_of(tmp_path).champion()
    trials = len(history_of(tmp_path).trials)
    server.plan = [
        idea(setting=stack({"type": "atention"}, MLP)),
        idea(setting=champion.setting, params=champion.params),
        f"```python\n{BIGRAM}```",
        completion(idea(setting=GATED)[:-20], "length"),
        f"<think>{idea(setting=stack())} {KEY}</think>" + idea("Gate it.", setting=GATED, params={"lr": 0.008}),
    ]
    assert play(tmp_path)
    causes = ["Did you mean attention?", "the champion itself", "Code is not allowed", "cut off"]
    assert all(cause in complaint_in(request) for cause, request in zip(causes, server.seen[1:], strict=True))
    assert len(history_of(tmp_path).trials) == trials
    assert {request["key"] for request in server.seen} == {f"Bearer {KEY}"}

    winner = search(tmp_path).history.champion()
    assert (winner.name, winner.edit, winner.params["train.lr"]) == ("agent-1", "Gate it.", 0.008)
    record = json.loads(cli(tmp_path, "rounds", "--json"))
    assert [exchange["messages"] for exchange in record] == [request["messages"] for request in server.seen]
    assert [exchange["verdict"] for exchange in record] == [None] * 4 + ["better"]
    assert cli(tmp_path, "rounds", 1).count("The champion's setting") == 1
    assert "1 of 100; 1 of 5 replies valid; 5,500 of 2,000,000 tokens" in cli(tmp_path, "status")
    assert KEY.encode() not in stored_bytes(tmp_path)

    server.plan = ['{"d_model": 64}']
    assert play(tmp_path)
    assert "Gate it." in complaint_in(server.seen[-1])
    assert "nightloop submit" not in complaint_in(server.seen[-1])
    assert history_of(tmp_path).submissions[-1].candidate.setting == winner.setting | {"d_model": 64}


def test_a_model_file_runs_only_if_it_is_allowed(tmp_path, server):
    ran = tmp_path / "ran"
    server.otherwise = f"```python\nopen({str(ran)!r}, 'w').close()\n{BIGRAM}```"
    assert not play(lm(tmp_path, server))
    assert not ran.exists()
    assert play(lm(tmp_path, server, model_files=True))
    assert ran.exists()


def test_an_edit_is_made_in_the_store_and_nothing_secret_is_sent(tmp_path, server):
    project(tmp_path, server, editable=["train.py", "s*.py", ".env"], repairs=3)
    server.plan = [
        LOWER_SHIFT.replace("train.py", "score.py"),
        LOWER_SHIFT.replace("0.5", "(0.5"),
        idea(params={"x": 9}),
        LOWER_SHIFT,
    ]
    assert play(tmp_path)
    causes = ["score.py may not be edited", "train.py:2", "9 is not among its values"]
    assert all(cause in complaint_in(request) for cause, request in zip(causes, server.seen[1:], strict=True))
    sent = json.dumps([request["messages"] for request in server.seen])
    assert "shift = 1.0" in sent
    assert not any(secret in sent for secret in ("written-in-code", "ANSWERS", "in-a-file", "unlisted", KEY))
    assert git(tmp_path, "status", "--porcelain") == ""

    champion = search(tmp_path, formula=in_process).history.champion()
    (tmp_path / "train.py").write_text(SCRIPT.replace("1.0", "0.5"))
    assert (champion.code, champion.edit) == (working_tree(Workspace(tmp_path)), "Shift less.")


def test_a_block_of_code_is_a_whole_file_unless_it_is_far_shorter(tmp_path, server):
    project(tmp_path, server, editable=["train.py", "other.py"])
    whole = SCRIPT.replace("written-in-code", "[masked]").replace("1.0", "0.5")
    server.plan = ["In train.py:\n```python\nshift = 0.5\n```", f"```python train.py\n{whole}```"]
    assert play(tmp_path)
    assert "only a part of train.py" in complaint_in(server.seen[1])
    store = Workspace(tmp_path).store
    files = store.files(history_of(tmp_path).submissions[0].candidate.code)
    assert store.get(files["train.py"].digest).decode() == SCRIPT.replace("1.0", "0.5")


def test_without_editable_files_no_code_is_sent_or_taken(tmp_path, server):
    server.plan = [LOWER_SHIFT, f"```python\n{SCRIPT}```", '{"x": 2}']
    assert play(project(tmp_path, server))
    assert "shift" not in complaint_in(server.seen[0])
    assert all("No file may be edited" in complaint_in(request) for request in server.seen[1:])
    history = search(tmp_path, formula=in_process).history
    assert (history.submissions[0].candidate.code, history.submissions[0].own_params) == (
        history.champion().code,
        {"x": 2},
    )
    server.plan = ['{"x": 2}']
    assert not play(tmp_path)
    assert "a repeat of" in complaint_in(server.seen[-2])


def test_a_reply_that_is_cut_off_after_its_json_counts_unless_edits_could_follow(tmp_path, server):
    server.otherwise = completion(idea(params={"x": 2}) + "\nThis should", "length")
    assert not play(project(tmp_path, server, editable="train.py"))
    assert not any("response_format" in request for request in server.seen)
    assert play(project(tmp_path, server))


@pytest.mark.parametrize("complaint", ["'response_format.type' must be 'text'", "Invalid request"])
def test_a_repair_has_a_schema_where_the_endpoint_takes_one(tmp_path, server, complaint):
    server.plan = ["Hm.", (400, {}, complaint), '{"x": 2}']
    assert play(project(tmp_path, server))
    assert ["response_format" in request for request in server.seen] == [False, True, False]
    schema = Draft202012Validator(server.seen[1]["response_format"]["json_schema"]["schema"])
    assert [schema.is_valid({"hypothesis": "", "params": {"x": x}}) for x in (2, 9)] == [True, False]


def test_it_waits_while_a_new_constraint_leaves_no_champion(tmp_path, server, monkeypatch):
    config = project(tmp_path, server) / "loop.yaml"
    config.write_text(config.read_text().replace("task:\n", "task:\n  constraints: {loss: {max: 0}}\n"))
    assert search(tmp_path, formula=in_process).history.champion() is None
    monkeypatch.setattr("nightloop.orchestrator.agent.rounds.time", mock.Mock(**{"sleep.side_effect": TimeoutError}))
    with rounds_of(tmp_path) as (rounds, _, told), pytest.raises(TimeoutError):
        rounds.run()
    assert ([activity.text for activity in told], server.seen) == (["waiting for a champion"], [])


def test_an_outage_spends_no_round_and_no_token(tmp_path, server):
    server.plan = [(429, {"Retry-After": "0"}, "Slow down"), (503, {}, ""), (200, {}, "<html>"), '{"x": 2}']
    assert play(project(tmp_path, server, {"max_rounds": 1}))
    usage = usage_of(tmp_path)
    assert (len(server.seen), usage.rounds, usage.replies, usage.tokens) == (4, 1, 1, 1100)


@pytest.mark.parametrize(
    ("limits", "agent", "reply", "requests", "reason"),
    [
        ({"max_rounds": 2}, {}, "No.", 6, "the limit of 2 rounds is reached"),
        ({}, {"repairs": 0}, "No.", 10, "10 rounds in a row brought no valid reply"),
        ({"max_tokens": 4400}, {"reply_tokens": 1000}, "No.", 3, "could pass the limit of 4,400 tokens"),
        ({"max_spend": 1}, {"input_price": 0, "output_price": 3000, "reply_tokens": 100}, "No.", 3, "limit of $1"),
        ({"max_spend": 1}, {}, completion("No.", usage={"cost": 0.6}), 2, "the limit of $1 is reached"),
        ({}, {}, (401, {}, f"{KEY} is wrong"), 1, "401: '[key] is wrong'. Check the key"),
        ({}, {}, (400, {}, "No such option"), 3, "No such option"),
    ],
)
def test_it_stops_and_says_why(tmp_path, server, limits, agent, reply, requests, reason):
    server.otherwise = reply
    assert reason in why_it_stops(project(tmp_path, server, limits, **agent))
    assert len(server.seen) == requests
    if limits:  # a limit holds for the whole search
        assert reason in why_it_stops(tmp_path)
        assert len(server.seen) == requests


@pytest.mark.parametrize("complaint", ["maximum context length is 2048 tokens", "context_length_exceeded"])
def test_a_prompt_shrinks_until_it_fits(tmp_path, server, complaint):
    def answer(request):
        tokens = len(json.dumps(request["messages"])) / 3.2 + request["max_tokens"]
        return (400, {}, complaint) if tokens > 2048 else replies.pop(0)

    replies = ["Words. " * 500, idea(setting=GATED)]
    server.otherwise = answer
    assert play(lm(tmp_path, server))
    assert (usage_of(tmp_path).rounds, usage_of(tmp_path).replies) == (1, 2)
    assert all(part in server.seen[-1]["messages"][0]["content"] for part in ("Goal:", '"d_model": 32', "Reply with"))


def test_a_context_that_nothing_fits_in_stops_it(tmp_path, server):
    server.otherwise = (413, {}, "")
    assert "needs a context of about" in why_it_stops(project(tmp_path, server))
    assert usage_of(tmp_path).rounds == 0


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ({"key_env": "NOT_SET"}, "key_env: Put the API key in the environment variable NOT_SET"),
        ({"key_env": "sk-the-key"}, "never the key.$"),
        ({"url": "http://models.invalid/v1"}, "unencrypted"),
        ({"url": "127.0.0.1:11434"}, "url: must be like"),
        ({"url": "https://models.invalid/v1?api_key=abc"}, "no password or key"),
        ({"editable": ["train.py", "score.py"]}, r"editable\[1\]: score.py matches no text file"),
        ({"editable": "tran.py"}, "tran.py matches no text file"),
        ({"model_files": True}, "list its files under `editable`"),
        ({"input_price": 1}, "output_price: missing"),
        ({}, "nothing to change"),
    ],
)
def test_a_wrong_set_up_is_named_before_anything_is_sent(tmp_path, server, agent, cause):
    make_project(tmp_path, SCRIPT, FILES, False, task={"protect": ["score.py"]}, loop=loop_of(server, **agent))
    with pytest.raises(InputError, match=cause):
        check_chat_agent(Workspace(tmp_path))


def test_the_probe_finds_the_key_in_a_dot_env_file_and_tells_a_fault(tmp_path, server):
    make_workspace(tmp_path, loop=loop_of(server, key_env="FROM_FILE", options={"temperature": 0.5}))
    (tmp_path / ".env").write_text(f'export FROM_FILE="{KEY}"\r\n', "utf-8-sig")
    server.plan = ["ready", (404, {}, "no such model")]
    assert probe_chat_agent(Workspace(tmp_path)).startswith("answers in")
    assert (server.seen[0]["key"], server.seen[0]["temperature"]) == (f"Bearer {KEY}", 0.5)
    assert "no such model" in probe_chat_agent(Workspace(tmp_path))
