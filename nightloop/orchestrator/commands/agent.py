"""Checking the built-in agent's set-up before it runs, and reading its record afterwards."""

import time
from dataclasses import dataclass

from nightloop.agent.access import agent_key
from nightloop.agent.files import editable_files
from nightloop.config.chat_agent import ChatAgent
from nightloop.errors import InputError, NightloopError
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.exchanges import Exchange
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.submissions import answer
from nightloop.tasks.registry import task_of

PROBE_PROMPT = "Reply with the word: ready"
PROBE_TOKENS = 16
PROBE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Judged:
    """An exchange, and what became of its submission."""

    exchange: Exchange
    candidate: str | None = None
    verdict: str | None = None


def check_chat_agent(workspace: Workspace) -> None:
    """Raise InputError for anything in `loop.agent` that would keep the built-in agent from working."""
    config = workspace.config
    agent = config.loop.chat_agent
    if agent is None:
        return
    agent_key(workspace)
    if config.task.traits.edits_settings:
        if agent.editable:
            cause = "a language model's search has no files to edit. To allow code, write `model_files: true`."
            raise workspace.file.error(("loop", "agent", "editable"), cause)
    elif agent.model_files:
        cause = "that is for `task.kind: lm`. To allow code, list its files under `editable`."
        raise workspace.file.error(("loop", "agent", "model_files"), cause)
    elif agent.editable:
        _require_editable_files(workspace, agent)
    elif not config.space:
        cause = "it would have nothing to change. List some files under `editable`, or add a `space`."
        raise workspace.file.error(("loop", "agent"), cause)


def _require_editable_files(workspace: Workspace, agent: ChatAgent) -> None:
    champion = read_search(workspace, top=1).history.champion()
    code = champion.code if champion else task_of(workspace).start_designs()[0].design.setting
    for index, pattern in enumerate(agent.editable):
        if not (isinstance(code, Code) and editable_files(workspace, code, [pattern])):
            raise workspace.file.error(
                ("loop", "agent", "editable", index),
                f"{pattern} matches no text file in the search's code. Check the path. "
                "Protected files, secrets, links and data cannot be edited.",
            )


def probe_chat_agent(workspace: Workspace) -> str:
    """Check the set-up, send one short request that holds nothing of the search's, and say how that went."""
    from nightloop.llm.client import ChatClient, Message

    agent = workspace.config.loop.chat_agent
    assert agent is not None
    try:
        check_chat_agent(workspace)
        client = ChatClient(agent.url, agent.model, agent_key(workspace), patience=PROBE_SECONDS)
        began = time.monotonic()
        client.complete([Message(role="user", content=PROBE_PROMPT)], PROBE_TOKENS, options=agent.options)
    except NightloopError as error:
        return f"does NOT work: {error}"
    return f"answers in {time.monotonic() - began:.1f} s"


def read_rounds(workspace: Workspace, round_number: int | None) -> list[Judged]:
    """Return the exchanges of one round, or of all."""
    with open_ledger(workspace.ledger) as ledger:
        exchanges = ledger.exchanges(round_number)
        history = ledger.history()
    if round_number and not exchanges:
        raise InputError(f"There is no round {round_number}. `nightloop rounds` lists them.")
    judged = []
    for exchange in exchanges:
        if exchange.submission is None:
            judged.append(Judged(exchange=exchange))
            continue
        submission = history.submissions[exchange.submission - 1]
        ruling, _ = answer(history, submission) or (None, "")
        judged.append(Judged(exchange=exchange, candidate=submission.candidate.id, verdict=ruling))
    return judged
