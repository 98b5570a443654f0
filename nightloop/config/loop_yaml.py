"""loop.yaml, read and validated. The `task` section of each kind is in kinds/, and `budget` is in budget.py."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nightloop.config.budget import Budget
from nightloop.config.chat_agent import ChatAgent
from nightloop.config.defaults import FOR_CPU, Defaults
from nightloop.config.fields import (
    BadKeyError,
    Count,
    Duration,
    Memory,
    Name,
    Names,
    OrAuto,
    Real,
    Section,
    Whole,
    Word,
    explain,
)
from nightloop.config.kinds.base import TaskSection
from nightloop.config.kinds.lm import LmSection
from nightloop.config.kinds.table import read_task_section
from nightloop.config.objective import Objective
from nightloop.config.placeholders import read_words
from nightloop.config.recipe import Params, Recipe
from nightloop.config.scaling import scaled_recipe
from nightloop.config.space import Space
from nightloop.config.yaml_file import YamlFile
from nightloop.errors import InputError, suggest

AGENTS = ("claude", "codex", "cursor", "gemini", "grok")
_VERBATIM = [
    ("space",),
    *(("task", key) for key in ("run", "env", "wandb")),
    *(("loop", key) for key in ("agent", "args", "notify")),
]
"""The keys below which values are kept as they were typed, as they end up in a command line."""
_HOST_AND_PORT = r"(?:[\w.-]+|\[[\da-f:]+\]):(?P<port>\d{1,5})"
_HIGHEST_PORT = 65535
_PORTABLE_FOLDER_NAME = r'(?![. ])[^<>:"/\\|?*]{1,64}(?<![. ])'

Weight = Annotated[Real, Field(ge=0, le=1e6)]


class Group(Section):
    """One lock group under `search.locks.groups`: fields that are to be changed together."""

    members: Names
    weak_lock: Names = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_members(cls, written: Any) -> Any:
        return written if isinstance(written, dict) else {"members": written}


class Locks(Section):
    """The `search.locks` section: what the random walk may change, and what it changes together."""

    entry_weight: Weight = 0.1
    weak_weight: Weight = 0.1
    inner_steps: Annotated[Whole, Field(ge=1, le=100)] = 4
    builtin: bool = True
    groups: dict[str, Group] = Field(default={})
    domains: dict[str, Any] = Field(default={})


class Search(Section):
    """The `search` section: how new candidates are proposed."""

    strategy: Word[Literal["auto", "mcmc", "optuna", "random", "grid", "none"]] = "auto"
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    temperature: Annotated[Real, Field(gt=0)] | None = None
    node_cost: Weight = 0.05
    prune: bool = False
    locks: Locks = Locks()


class Workers(Section):
    """The `workers` section: where trials run, and what each gets. None stands for `auto`."""

    count: OrAuto[Annotated[Whole, Field(ge=1, le=1024)]] = None
    cpus: Annotated[Whole, Field(ge=1, le=1024)] = 1
    gpus: OrAuto[Annotated[Whole, Field(ge=0, le=1)]] = None
    memory: OrAuto[Memory] = None
    address: str = "local"

    @field_validator("address")
    @classmethod
    def _require_local_or_a_ray_head(cls, written: str) -> str:
        address = written.strip().lower()
        head = re.fullmatch(_HOST_AND_PORT, address)
        if address == "local" or (head and int(head["port"]) <= _HIGHEST_PORT):
            return address
        raise ValueError(f"{address[:80]!r} is no Ray head. Write local, or the HOST:PORT that `ray start` printed")


def _read_agent(written: Any) -> str | list[str] | ChatAgent:
    """Read `loop.agent`: the name of a known client, a command that takes the prompt, or a chat endpoint."""
    if isinstance(written, dict):
        return ChatAgent.model_validate(written)
    words = read_words(written)
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise ValueError("not a client's name, a list of words or {url: ..., model: ...}. Write one of them, or null")
    if any("{prompt}" in word or "{prompt_file}" in word for word in words):
        return list(map(str, words))
    if len(words) == 1 and words[0].lower() in AGENTS:
        return words[0].lower()
    cause = 'neither a client, nor a command with "{prompt}" or "{prompt_file}" in it'
    raise ValueError(f"{cause}. {suggest(''.join(words), AGENTS)}")


class Loop(Section):
    """The `loop` section: the agent that works on the goal, its limits, and who is told of the search's progress."""

    every: Duration = 3600.0
    agent: Annotated[str | list[str] | ChatAgent, PlainValidator(_read_agent)] | None = None
    args: Annotated[list[str], BeforeValidator(read_words)] = Field(default=[])
    deadline: Duration = 3600.0
    max_rounds: Count = 100
    max_spend: Annotated[Real, Field(gt=0)] = 25.0
    max_tokens: Count = 2_000_000
    notify: Annotated[list[str], BeforeValidator(read_words)] = Field(default=[])

    @property
    def chat_agent(self) -> ChatAgent | None:
        """The built-in agent, if `agent` names an endpoint. It works beside the engine."""
        return self.agent if isinstance(self.agent, ChatAgent) else None

    @property
    def coding_agent(self) -> str | list[str] | None:
        """The client or the command that the service starts, if `agent` names one."""
        return None if isinstance(self.agent, ChatAgent) else self.agent


def _task_so_far(info: ValidationInfo) -> TaskSection | None:
    """Return the `task` section, which is validated before the keys that depend on it. It is None if that failed."""
    return info.data.get("task")


def _read_space(written: object, info: ValidationInfo) -> Space:
    task = _task_so_far(info)
    return task.read_space(written) if task else {}


class Config(Section):
    """All of loop.yaml."""

    name: str = "search"
    storage: Name = "runs"
    tracking_uri: str | None = None
    target: Real | None = None
    task: Annotated[TaskSection, PlainValidator(read_task_section)]
    goal: str = Field(default="", validate_default=True)
    budget: Budget = Field(default=Budget(), validate_default=True)
    space: Annotated[Space, PlainValidator(_read_space)] = Field(default=None, validate_default=True)
    search: Search = Search()
    workers: Workers = Workers()
    loop: Loop = Loop()
    _defaults: Defaults = PrivateAttr(default_factory=lambda: FOR_CPU)

    @property
    def defaults(self) -> Defaults:
        """The device's defaults that are in force."""
        return self._defaults

    def with_defaults(self, defaults: Defaults) -> Self:
        """Return a copy with a device's defaults for what the file leaves out. It is for a task that trains models."""
        task = self.task.with_defaults(defaults)
        config = self.fill_in(space=defaults.space).model_copy(update={"task": task})
        config._defaults = defaults
        return config

    @property
    def lm(self) -> LmSection:
        """The `task` section, for code that only a language model's search can use. Any other kind is refused."""
        if not isinstance(self.task, LmSection):
            raise InputError(f"This is for `task.kind: lm`, and this search has `task.kind: {self.task.kind}`.")
        return self.task

    @property
    def usual_params(self) -> Params:
        """The parameters that a candidate has even if `space` does not name them."""
        return self.task.usual_params(self.defaults)

    def params_at(self, params: Params, rung: float | None) -> Params:
        """The parameters with which a candidate runs on a rung. Its own are those for a short trial.

        Only a fitted recipe follows the budget, and only in the parameters that loop.yaml's `space` does not name.
        """
        defaults = self.defaults
        if not defaults.is_fitted or rung in (None, self.budget.short_rung):
            return params
        kept = self.space.keys() if "space" in self.model_fields_set else ()
        recipe = Recipe.from_params(params)
        context = self.lm.context
        scaled = scaled_recipe(
            recipe,
            found_tokens=defaults.tokens_in(self.budget),
            tokens=defaults.tokens_in(self.budget, rung),
            context=context,
            training_tokens=defaults.training_tokens,
            most_step_tokens=recipe.batch * context if "train.batch" in kept else defaults.most_step_tokens,
        )
        unscaled = recipe.params
        changed = {name: value for name, value in scaled.params.items() if value != unscaled[name] and name not in kept}
        return {**params, **changed}

    @property
    def objective(self) -> Objective:
        return replace(self.task.objective, constraints=self.task.constraint_list)

    @field_validator("name")
    @classmethod
    def _require_a_folder_name(cls, written: str) -> str:
        name = unicodedata.normalize("NFC", written)  # or one name could stand for two folders
        is_portable = re.fullmatch(_PORTABLE_FOLDER_NAME, name) and name.isprintable()
        if not is_portable or name.lower().startswith("mlflow.db"):
            raise ValueError(f"{name[:80]!r} cannot name a folder. Use up to 64 letters, digits, - and _")
        return name

    @field_validator("tracking_uri")
    @classmethod
    def _require_a_server_or_database(cls, uri: str) -> str:
        if uri.startswith("databricks"):
            raise ValueError("Databricks names an experiment by a path, which `name` cannot be. Name another server")
        if not re.match(r"[\w+]+://", uri) or urlsplit(uri).scheme == "file":
            raise ValueError("not an MLflow server or database. Write http://HOST:PORT or sqlite:////PATH")
        return uri

    @field_validator("goal")
    @classmethod
    def _complete_goal(cls, goal: str, info: ValidationInfo) -> str:
        task = _task_so_far(info)
        if goal or task is None:
            return goal
        return task.default_goal

    @field_validator("budget")
    @classmethod
    def _complete_budget(cls, budget: Budget, info: ValidationInfo) -> Budget:
        task = _task_so_far(info)
        if task is None:
            return budget
        completed = task.complete_budget(budget)
        completed.check_final()
        return completed

    @model_validator(mode="after")
    def _check_task_against_space(self) -> Self:
        self.task.check_space(self.space)
        if self.search.prune and not self.task.can_be_pruned:
            raise BadKeyError(("search", "prune"), "only the trials of `task.kind: command` can be pruned. Remove it")
        return self


def load_config(path: Path) -> tuple[Config, YamlFile]:
    """Read and validate a loop.yaml. The file itself is returned too, so that later checks can point at a line."""
    file = YamlFile(path, _VERBATIM)
    if file.content is None:
        raise file.error((), "the file is empty. It needs at least `task: {kind: lm}`.")
    try:
        return Config.model_validate(file.content), file
    except ValidationError as invalid:
        raise file.error(*explain(invalid)) from None
