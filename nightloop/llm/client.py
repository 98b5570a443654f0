"""One chat completion, from any of the APIs that follow OpenAI's. When to try again is for the caller to decide."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import httpx

from nightloop.llm.errors import AccessError, BadRequestError, ContextError, NoAnswerError, OutageError, UnfinishedError
from nightloop.llm.key import is_loopback, without_key
from nightloop.system.download import pause_asked

CONNECT_SECONDS = 20
HOPELESS = (401, 402, 403, 404, 405)
WORTH_REPEATING = (408, 409, 429)
TOO_LARGE = 413
COMPLAINT_SHOWN = 200
LARGEST_AMOUNT = 2**40
_PATH = "/chat/completions"
_OVERFLOW = re.compile(
    r"context[ _](?:length|size|window)|(?:prompt|input) is too long|maximum number of tokens|maximum model length",
    re.IGNORECASE,
)
_CONTEXT_SIZE = re.compile(r'(?:"n_ctx":|context length (?:is|of)(?: only)?|tokens >|tokens allowed) ?\(?(\d{3,8})')
_TAG = r"(?:think|thinking|thought|reasoning)"
_THINKING = re.compile(rf"\A\s*(?:<{_TAG}>.*?(?:</{_TAG}>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z)|.*?</think>)", re.DOTALL)
"""Reasoning at the start of a reply. Some chat templates put the opening tag in the prompt."""


class Message(TypedDict):
    role: Literal["user", "assistant"]
    content: str


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A model's reply. A count is None if the endpoint did not report it."""

    text: str
    """All that the model wrote as its message."""
    finish_reason: str
    prompt_tokens: int | None
    reply_tokens: int | None
    """Those of its reasoning are included."""
    dollars: float | None

    @property
    def answer(self) -> str:
        """The text without its reasoning."""
        return _THINKING.sub("", self.text).strip()

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length"


class ChatClient:
    """The client of one model at one endpoint. Threads may share it. Nothing that it returns or raises has the key.

    `before_request` is called before every request that it makes, and may raise to prevent it.
    """

    def __init__(
        self, url: str, model: str, key: str, *, patience: float, before_request: Callable[[], None] = lambda: None
    ) -> None:
        base = httpx.URL(url)
        self._url = base.copy_with(path=base.path.rstrip("/").removesuffix(_PATH) + _PATH)
        self._model = model
        self._key = key
        self._before_request = before_request
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(patience, connect=CONNECT_SECONDS),
            trust_env=not is_loopback(url),  # or a proxy would get what is meant to stay on this machine
        )
        self._length_field = "max_tokens"
        self._refused_hints: set[str] = set()

    def complete(
        self,
        messages: Sequence[Message],
        most_tokens: int,
        hints: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Ask for the next message. `hints` and `options` are more fields for the request.

        A hint that the API refuses, as some do `seed`, is not sent again. OpenAI's reasoning models refuse
        `max_tokens`, which is remembered too.
        """
        wanted = {name: value for name, value in (hints or {}).items() if name not in self._refused_hints}
        length = {self._length_field: most_tokens}
        body = {"model": self._model, "messages": messages, **length, **wanted, **(options or {})}
        try:
            return self._read(self._post(body))
        except BadRequestError as error:
            refused = {name for name in wanted if re.search(rf"\b{name}\b", error.complaint)}
            if "max_tokens" in body and "max_completion_tokens" in error.complaint:
                self._length_field = "max_completion_tokens"
            elif refused:
                self._refused_hints |= refused
            else:
                raise
        return self.complete(messages, most_tokens, hints, options)

    def _post(self, body: Mapping[str, Any]) -> httpx.Response:
        self._before_request()
        try:
            response = self._http.post(self._url, json=body)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise OutageError(self._hidden(f"{self._url} did not answer: {error}"), is_unreachable=True) from None
        except httpx.HTTPError as error:
            raise UnfinishedError(self._hidden(f"{self._url} did not answer: {error}")) from None
        if not response.is_success:
            raise self._error_of(response)
        return response

    def _error_of(self, response: httpx.Response) -> Exception:
        status = response.status_code
        complaint = self._hidden(response.text)
        fault = f"the endpoint answered {status}: {complaint[:COMPLAINT_SHOWN]!r}"
        if status in HOPELESS or response.is_redirect:
            return AccessError(fault)
        if status == TOO_LARGE or (status not in WORTH_REPEATING and _OVERFLOW.search(complaint)):
            size = _CONTEXT_SIZE.search(complaint)
            return ContextError(fault, int(size[1]) if size else None)
        if response.is_client_error and status not in WORTH_REPEATING:
            return BadRequestError(fault, complaint)
        return OutageError(fault, pause_asked(response))

    def _read(self, response: httpx.Response) -> Completion:
        try:
            reply = response.json()
            choice = reply["choices"][0]
            text = _text_of(choice["message"].get("content"))
            text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
            usage = reply.get("usage") or {}
            prompt_tokens, reply_tokens = _tokens_of(usage)
            return Completion(
                text=self._hidden(text),
                finish_reason=self._hidden(str(choice.get("finish_reason"))),
                prompt_tokens=prompt_tokens,
                reply_tokens=reply_tokens,
                dollars=_amount(usage.get("cost")),
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            beginning = self._hidden(response.text)[:COMPLAINT_SHOWN]
            raise NoAnswerError(f"the reply is no chat completion: {beginning!r}") from None

    def _hidden(self, text: str) -> str:
        return without_key(text, self._key)


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    """Return the text of a message, which some APIs give as a list of parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def _tokens_of(usage: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Return the tokens of the prompt and of the reply. Some APIs count reasoning only in the total."""
    prompt = int(_amount(usage.get("prompt_tokens")) or 0)
    reply = int(_amount(usage.get("completion_tokens")) or 0)
    total = int(_amount(usage.get("total_tokens")) or 0)
    if not (prompt or reply or total):
        return None, None
    return prompt, max(reply, total - prompt)


def _amount(value: object) -> float | None:
    """Return a reported count or cost, or None if it could be neither."""
    if isinstance(value, int | float) and 0 <= value < LARGEST_AMOUNT:
        return value
    return None
