"""What the chat client makes of the replies of real kinds of server. The teacher's tests cover the rest."""

import pytest

from nightloop.llm.client import ChatClient
from nightloop.llm.errors import ContextError, OutageError
from tests.chat_stand_in import chat_stand_in, completion


@pytest.fixture(scope="module")
def server():
    with chat_stand_in() as server:
        server.client = ChatClient(server.url, "small", "", patience=10)
        yield server


def ask(server, planned):
    server.plan = [planned]
    return server.client.complete([{"role": "user", "content": "Well?"}], 10)


@pytest.mark.parametrize(
    "content",
    [
        '<think>\n```json\n{"a": 1}\n```</think>\nYes.',
        "The template opened the tag.</think>Yes.",
        "<thinking>Hm.</thinking> Yes.",
        "[THINK]Hm.[/THINK]Yes.",
        [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Yes."}],
    ],
)
def test_reasoning_is_no_part_of_the_answer(server, content):
    assert ask(server, completion(content)).answer == "Yes."


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 40, "cost": 0.5}, (5, 35, 0.5)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, (None, None, None)),
        ({"prompt_tokens": -5, "completion_tokens": "2", "cost": float("nan")}, (None, None, None)),
        (None, (None, None, None)),
    ],
)
def test_usage_has_hidden_reasoning_and_no_nonsense(server, usage, expected):
    reply = ask(server, completion("Yes.", usage=usage))
    assert (reply.prompt_tokens, reply.reply_tokens, reply.dollars) == expected


@pytest.mark.parametrize(
    ("status", "complaint", "context"),
    [
        (
            400,
            '{"message":"exceeds the available context size (1024 tokens)","n_prompt_tokens":3923,"n_ctx":1024}',
            1024,
        ),
        (400, "'max_completion_tokens' is too large: 4096. This model's maximum context length is 2048 tokens", 2048),
        (400, '{"code": "context_length_exceeded"}', None),
        (413, "", None),
    ],
)
def test_an_overflow_is_recognised_with_its_size(server, status, complaint, context):
    with pytest.raises(ContextError) as raised:
        ask(server, (status, {}, complaint))
    assert raised.value.context == context


def test_a_rate_limit_is_no_overflow(server):
    with pytest.raises(OutageError) as raised:
        ask(server, (429, {"Retry-After": "7"}, "You reached the maximum number of tokens a minute."))
    assert raised.value.pause == 7


def test_the_address_may_be_the_whole_one_and_no_proxy_sees_loopback(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))  # a proxy is sent the host in the path
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    ChatClient(f"{server.url}/chat/completions/?api-version=1", "small", "", patience=10).complete([], 10)
    assert server.seen[-1]["path"] == "/v1/chat/completions?api-version=1"
