"""From a setting to a torch model with fresh weights."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from nightloop.errors import InputError
from nightloop.models.modules.model import LanguageModel
from nightloop.models.parse import GET_WIRING
from nightloop.models.plan import GRAPH, Call, plan
from nightloop.models.setting import Setting


def build(setting: Setting, graph: Path | None = None) -> LanguageModel:
    if setting.wired and graph is None:
        raise InputError(f"This setting runs on a connectome, and was given none. {GET_WIRING}")

    def evaluate(value: object) -> Any:
        if isinstance(value, list):
            return [evaluate(entry) for entry in value]
        return construct(value) if isinstance(value, Call) else value

    @cache
    def construct(call: Call) -> Any:
        file, name = call.target.split(".")
        constructor = getattr(import_module(f"nightloop.models.modules.{file}"), name)
        keywords = {"path": graph} if call is GRAPH else call.keywords
        return constructor(**{keyword: evaluate(value) for keyword, value in keywords.items()})

    try:
        return construct(plan(setting))
    finally:
        construct.cache_clear()  # the two closures form a cycle, which would keep the weights alive
