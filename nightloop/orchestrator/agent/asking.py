"""One request of the agent's: within the limits, on record, and tried again for as long as the endpoint is down."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from nightloop.agent.activity import Activity, Phase
from nightloop.agent.limits import bar_to_a_request, price_of
from nightloop.agent.prompt import Context, estimate_tokens
from nightloop.config.chat_agent import ChatAgent
from nightloop.config.loop_yaml import Loop
from nightloop.errors import NightloopError
from nightloop.llm.client import ChatClient, Completion, Message
from nightloop.llm.errors import AccessError, ContextError, NoAnswerError, OutageError, UnfinishedError
from nightloop.llm.key import is_loopback
from nightloop.runs.ledger.exchanges import Exchange, Fate
from nightloop.runs.ledger.ledger import Ledger
from nightloop.units import format_duration

FIRST_WAIT = 1.0
LONGEST_WAIT = 600.0
"""The seconds between two tries double from the first to the longest."""
LONGEST_PAUSE_ASKED = 24 * 3600
REFUSALS_TO_STOP = 3
LOCAL_CONTEXT = 4096
"""What a server on this machine is assumed to have. It is Ollama's least default, and Ollama cuts prompts silently."""
SHRINKAGE = 0.75


class StopError(NightloopError):
    """The agent can do no more in this run. The message is the end of a sentence."""


class LimitError(StopError):
    """The agent has reached one of its limits."""


class Asker:
    """The agent's line to its model."""

    def __init__(
        self, loop: Loop, agent: ChatAgent, key: str, ledger: Ledger, tell: Callable[[Activity], None]
    ) -> None:
        self.loop = loop
        """It may be replaced by one with lower limits."""
        self.context = Context()
        if agent.context:
            self.context = Context(agent.context, is_known=True)
        elif is_loopback(agent.url):
            self.context = Context(LOCAL_CONTEXT)
        self._agent = agent
        self._ledger = ledger
        self._tell = tell
        self._client = ChatClient(agent.url, agent.model, key, patience=loop.deadline)
        self._has_connected = False

    def ask(
        self, round_number: int, messages: Sequence[Message], hints: Mapping[str, Any]
    ) -> tuple[Exchange, Completion]:
        """Return a reply, with its record. After a ContextError, `context` is smaller.

        `hints` are more fields for the request. They are left out after a refusal, which may not name its cause.
        """
        refusals = 0
        for failures in count():
            self._tell(Activity(Phase.ASKING, f"round {round_number}: asking {self._agent.model}"))
            try:
                return self._ask_once(round_number, messages, {} if refusals else hints)
            except AccessError as error:
                raise StopError(f"{error}. Check the key, the url and the model in loop.agent") from None
            except ContextError:
                raise
            except NoAnswerError as error:
                if not isinstance(error, OutageError):
                    refusals += 1
                if refusals == REFUSALS_TO_STOP:
                    raise StopError(f"{error}. Check loop.agent") from None
                self._wait_after(error, failures)
        raise AssertionError

    def _ask_once(
        self, round_number: int, messages: Sequence[Message], hints: Mapping[str, Any]
    ) -> tuple[Exchange, Completion]:
        agent = self._agent
        prompt_tokens = estimate_tokens(message["content"] for message in messages)
        most_tokens = agent.reply_tokens
        if self.context.is_known:
            most_tokens = max(1, min(most_tokens, int(self.context.tokens) - prompt_tokens))
        most_dollars = price_of(agent, prompt_tokens, most_tokens)
        bar = bar_to_a_request(self.loop, self._ledger.agent_usage(), prompt_tokens + most_tokens, most_dollars)
        if bar:
            raise LimitError(bar)

        asked = Exchange(
            round=round_number,
            began=time.time(),
            model=agent.model,
            messages=[{"role": message["role"], "content": message["content"]} for message in messages],
            prompt_tokens=prompt_tokens,
            dollars=price_of(agent, prompt_tokens, 0),
        )
        asked = self._ledger.put_exchange(asked)
        try:
            completion = self._client.complete(messages, most_tokens, hints, agent.options)
        except NightloopError as error:
            self._ledger.put_exchange(_unanswered(asked, error))
            if isinstance(error, ContextError):
                self._shrink_context(error, refused=prompt_tokens + most_tokens)
            raise
        received = self._ledger.put_exchange(self._received(asked, completion))
        self._has_connected = True
        self._tell(Activity(Phase.ANSWERED, f"round {round_number}: checking a reply"))
        return received, completion

    def _received(self, asked: Exchange, completion: Completion) -> Exchange:
        prompt_tokens = completion.prompt_tokens
        reply_tokens = completion.reply_tokens
        if prompt_tokens is None or reply_tokens is None:
            prompt_tokens = asked.prompt_tokens
            reply_tokens = estimate_tokens([completion.text])
        dollars = price_of(self._agent, prompt_tokens, reply_tokens)
        return replace(
            asked,
            seconds=time.time() - asked.began,
            reply=completion.text,
            prompt_tokens=prompt_tokens,
            reply_tokens=reply_tokens,
            estimated=completion.prompt_tokens is None,
            dollars=completion.dollars if dollars is None else dollars,
            outcome=Fate.RECEIVED,
        )

    def _shrink_context(self, error: ContextError, refused: int) -> None:
        """Take the endpoint's word for its context. If we had kept to that, our count of tokens was too low."""
        if error.context and error.context < refused:
            self.context = Context(error.context, is_known=True)
        else:
            self.context = Context(int(SHRINKAGE * refused), is_known=True)

    def _wait_after(self, error: NoAnswerError, failures: int) -> None:
        seconds = min(FIRST_WAIT * 2 ** min(failures, 20), LONGEST_WAIT)
        if isinstance(error, OutageError):
            seconds = max(seconds, min(error.pause, LONGEST_PAUSE_ASKED))
        if not (isinstance(error, OutageError) and error.is_unreachable):
            self._has_connected = True
        phase = Phase.FAILING if self._has_connected else Phase.UNREACHABLE
        text = f"{error}; no round is spent, and it tries again after {format_duration(seconds)}"
        self._tell(Activity(phase, text, is_news=failures == 0))
        time.sleep(seconds)


def _unanswered(asked: Exchange, error: NightloopError) -> Exchange:
    """A request that was turned away is free. One that was broken off may be charged for, so its prompt counts."""
    failed = replace(asked, seconds=time.time() - asked.began, outcome=Fate.UNANSWERED, detail=str(error))
    if isinstance(error, UnfinishedError):
        return failed
    return replace(failed, prompt_tokens=0, estimated=False, dollars=None)
