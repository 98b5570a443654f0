"""loop.yaml, validated."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PlainValidator, ValidationError, field_validator, model_validator

from nightloop.runs.schema import (
    BadKeyError,
    Count,
    Duration,
    Memory,
    Names,
    OrAuto,
    Real,
    Section,
    Whole,
    Word,
    explain,
)
from nightloop.runs.space import DEFAULT_SPACE, Space, read_space
from nightloop.runs.yaml_file import YamlFile

DEFAULT_TRIAL_SECONDS = 30.0
Weight = Annotated[Real, Field(ge=0, le=1e6)]


class Task(Section):
    kind: Word[Literal["lm"]]
    data: Names = Field(default=["builtin"])
    text_field: str = "text"
    vocab_size: Annotated[Whole, Field(ge=257, le=2**20)] = 1024
    prefix: Annotated[Whole, Field(ge=1, le=2**19)] = 256
    output: Annotated[Whole, Field(ge=1, le=2**19)] = 256
    score_tokens: Count = 16384
    start: Names = Field(default=["q"])

    @property
    def context(self) -> int:
        """The inputs of one window: its last token is only a target."""
        return self.prefix + self.output - 1


class Budget(Section):
    trial: Duration | None = None
    tokens: Count | None = None
    grace: Duration = 60.0
    trials: Count | None = None
    total: Duration | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.trial and self.tokens:
            raise BadKeyError(("tokens",), "a trial has a time budget or a token budget. Remove trial or tokens")
        return self

    @property
    def seconds(self) -> float | None:
        """A trial's training time, unless its budget is in tokens."""
        return None if self.tokens else self.trial or DEFAULT_TRIAL_SECONDS


class Group(Section):
    members: Names
    weak_lock: Names = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _only_members(cls, written: Any) -> Any:
        return written if isinstance(written, dict) else {"members": written}


class Locks(Section):
    entry_weight: Weight = 0.1
    weak_weight: Weight = 0.1
    inner_steps: Annotated[Whole, Field(ge=1, le=100)] = 4
    builtin: bool = True
    groups: dict[str, Group] = Field(default={})
    domains: dict[str, Any] = Field(default={})


class Search(Section):
    strategy: Word[Literal["auto", "mcmc", "optuna", "random", "grid", "none"]] = "auto"
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    temperature: Annotated[Real, Field(gt=0)] = 0.02
    node_cost: Weight = 0.05
    locks: Locks = Locks()


class Workers(Section):
    count: OrAuto[Annotated[Whole, Field(ge=1, le=1024)]] = None
    cpus: Annotated[Whole, Field(ge=1, le=1024)] = 1
    gpus: OrAuto[Annotated[Whole, Field(ge=0, le=1)]] = None
    memory: OrAuto[Memory] = None
    address: Word[Literal["local"]] = "local"


class Loop(Section):
    every: Duration = 3600.0
    agent: None = None
    max_rounds: Count = 100

    @field_validator("agent", mode="before")
    @classmethod
    def _no_agent(cls, agent: Any) -> None:
        raise ValueError("this version cannot drive an agent. Write null, or remove the key")


class Config(Section):
    name: str = "search"
    goal: str = "Lower the validation bits per byte."
    storage: Annotated[str, Field(min_length=1)] = "runs"
    tracking_uri: str | None = None
    target: Real | None = None
    task: Task
    budget: Budget = Budget()
    space: Annotated[Space, PlainValidator(read_space)] = Field(default_factory=lambda: DEFAULT_SPACE)
    search: Search = Search()
    workers: Workers = Workers()
    loop: Loop = Loop()

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)  # or one name could stand for two folders
        portable = re.fullmatch(r'(?![. ])[^<>:"/\\|?*]{1,64}(?<![. ])', name) and name.isprintable()
        if not portable or name.lower().startswith("mlflow.db"):
            raise ValueError(f"{name[:80]!r} cannot name a folder. Use up to 64 letters, digits, - and _")
        return name

    @field_validator("tracking_uri")
    @classmethod
    def _has_a_scheme(cls, uri: str) -> str:
        if not re.match(r"[\w+]+://|databricks", uri) or urlsplit(uri).scheme == "file":
            raise ValueError("not an MLflow server or database. Write http://HOST:PORT or sqlite:////PATH")
        return uri


def load_config(path: Path) -> tuple[Config, YamlFile]:
    """The validated file, and the file itself, so that later checks can point at a line too."""
    file = YamlFile(path)
    if file.content is None:
        raise file.error((), "the file is empty. It needs at least `task: {kind: lm}`.")
    try:
        return Config.model_validate(file.content), file
    except ValidationError as invalid:
        raise file.error(*explain(invalid)) from None
