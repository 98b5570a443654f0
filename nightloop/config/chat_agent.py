"""`loop.agent` as a mapping: the built-in agent, which needs only a chat endpoint."""

import re
from typing import Annotated, Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nightloop.config.fields import BadKeyError, Name, Real, Section, Whole, as_list
from nightloop.config.yaml_file import typed

Price = Annotated[Real, Field(ge=0, le=1e6)]
"""In dollars for a million tokens."""
_SECRET_PARAMETER = re.compile(r"key|token|secret|password|sig", re.IGNORECASE)


def check_chat_url(url: str) -> str:
    """Return the address of a chat endpoint, or raise a ValueError that does not repeat it, as it may hold a key."""
    try:
        parts = urlsplit(url.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not url.isprintable():
        raise ValueError("must be like https://HOST/v1 or http://127.0.0.1:11434/v1")
    if "@" in parts.netloc or any(_SECRET_PARAMETER.search(name) for name, _ in parse_qsl(parts.query)):
        raise ValueError("must have no password or key in it. Put the key in an environment variable")
    return url.strip()


def check_key_variable(name: str) -> str:
    """Return the name of a key's variable, or raise a ValueError that does not repeat it, as it may be the key."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("takes the name of an environment variable, in capitals, and never the key")
    return name


class ChatAgent(Section):
    """The endpoint, the model to ask there, and what code that model may write."""

    url: str
    model: Name
    key_env: str | None = None
    editable: Annotated[list[Name], BeforeValidator(as_list)] = Field(default=[])
    """The files of a project that the model is shown, and may edit."""
    model_files: bool = False
    """Whether it may submit a language model in Python, and not only a setting."""
    repairs: Annotated[Whole, Field(ge=0, le=10)] = 2
    """How often in one round it gets an error back."""
    context: Annotated[Whole, Field(ge=1024, le=10**7)] | None = None
    """The tokens that a prompt and its reply must fit in."""
    reply_tokens: Annotated[Whole, Field(ge=16, le=10**6)] = 4096
    input_price: Price | None = None
    output_price: Price | None = None
    options: Annotated[dict[str, Any], BeforeValidator(typed)] = Field(default={})
    """More fields for each request."""

    @model_validator(mode="before")
    @classmethod
    def _read_like_other_sections(cls, written: Any) -> Any:
        """All below `loop.agent` comes as it was typed, since it may be a command line."""
        if not isinstance(written, dict):
            return written
        return {key.lower(): value for key, value in written.items() if typed(value) is not None}

    _check_url = field_validator("url")(check_chat_url)
    _check_key_env = field_validator("key_env")(check_key_variable)

    @field_validator("options")
    @classmethod
    def _refuse_our_own_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens"):
            if name in options:
                raise ValueError(f"nightloop sets {name} itself. Remove it")
        return options

    @model_validator(mode="after")
    def _require_both_prices_or_none(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            missing = "input_price" if self.input_price is None else "output_price"
            raise BadKeyError((missing,), "missing. Give both prices, in dollars for a million tokens")
        return self
