"""Asking the teacher: patiently, from many threads, and within a cap."""

import os
import random
import threading
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from nightloop.config.chat_agent import check_chat_url, check_key_variable
from nightloop.errors import InputError, NightloopError
from nightloop.llm.client import ChatClient, Completion, Message
from nightloop.llm.errors import AccessError, NoAnswerError, OutageError
from nightloop.llm.key import read_key

DEEPSEEK = "https://api.deepseek.com"
DEEPSEEK_MODEL = "deepseek-flash"
TRIES = 3
FIRST_WAIT = 2.0
LONGEST_WAIT = 900.0
REPLY_SECONDS = 600


class CapReachedError(NightloopError):
    """No more requests may be made."""


@dataclass(frozen=True)
class Api:
    """An OpenAI-compatible chat endpoint, and the model to ask there."""

    url: str = DEEPSEEK
    model: str = DEEPSEEK_MODEL
    key_variable: str | None = None
    max_tokens: int = 2048

    def key(self) -> str:
        """The API key from the environment, which may be empty. DeepSeek's goes to DeepSeek alone, unless named."""
        try:
            check_chat_url(self.url)
        except ValueError as error:
            raise InputError(f"--url {error}.") from None
        is_deepseek = urlsplit(self.url).hostname == urlsplit(DEEPSEEK).hostname
        usual_variable = "DEEPSEEK_API_KEY" if is_deepseek else "TEACHER_API_KEY"
        try:
            variable = check_key_variable(self.key_variable or usual_variable)
        except ValueError as error:
            raise InputError(f"--key-env {error}.") from None
        return read_key(os.environ, variable, self.url, required=is_deepseek or bool(self.key_variable))


class Teacher:
    """The model that writes a corpus. Threads may share it, and when one is told to wait, all do."""

    def __init__(self, api: Api, most_requests: int) -> None:
        self._api = api
        self._client = ChatClient(api.url, api.model, api.key(), patience=REPLY_SECONDS, before_request=self._take_turn)
        self._most_requests = most_requests
        self._lock = threading.Lock()
        self._not_before = 0.0
        self.requests = 0
        self.tokens = 0
        self.stopping = threading.Event()

    def ask(self, prompt: str, seed: int) -> str:
        """The answer to a prompt. A reasoning model that thinks until its budget is gone gets twice as much, once."""
        for budget in (self._api.max_tokens, 2 * self._api.max_tokens):
            completion = self._complete(prompt, budget, seed)
            with self._lock:
                self.tokens += (completion.prompt_tokens or 0) + (completion.reply_tokens or 0)
            if not completion.is_cut_off:
                if not completion.answer:
                    raise NoAnswerError(f"the answer was empty ({completion.finish_reason})")
                return completion.answer
        raise NoAnswerError(f"no whole answer fitted in {budget} tokens. Raise --max-tokens")

    def _complete(self, prompt: str, budget: int, seed: int) -> Completion:
        hints: dict[str, Any] = {"temperature": 1, "seed": seed}
        if self._api.model == DEEPSEEK_MODEL:
            hints["thinking"] = {"type": "disabled"}  # or it would spend the budget on that
        for attempt in range(TRIES):
            try:
                return self._client.complete([Message(role="user", content=prompt)], budget, hints)
            except AccessError as error:
                raise NightloopError(f"Check the key, --url and --model: {error}.") from None
            except OutageError as error:
                fault = str(error)
                self._pause(max(error.pause, FIRST_WAIT * 2**attempt * random.uniform(0.5, 1)))
        raise NoAnswerError(fault)

    def _pause(self, seconds: float) -> None:
        if seconds > LONGEST_WAIT:
            raise NightloopError(f"The teacher asks for a pause of {seconds:,.0f} s. Run again then.")
        with self._lock:
            self._not_before = max(self._not_before, time.monotonic() + seconds)

    def _take_turn(self) -> None:
        """Waits out any pause, and counts one request against the cap."""
        while time.monotonic() < self._not_before and not self.stopping.is_set():
            self.stopping.wait(self._not_before - time.monotonic())
        with self._lock:
            if self.requests >= self._most_requests or self.stopping.is_set():
                raise CapReachedError(f"the cap of {self._most_requests} requests is reached")
            self.requests += 1
