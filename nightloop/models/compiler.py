"""From a setting to a torch model with fresh weights."""

from functools import cache
from importlib import import_module
from typing import Any

from nightloop.models.modules.model import LanguageModel
from nightloop.models.plan import Call, plan
from nightloop.models.setting import Setting


def build(setting: Setting) -> LanguageModel:
    def evaluate(value: object) -> Any:
        if isinstance(value, list):
            return [evaluate(entry) for entry in value]
        return construct(value) if isinstance(value, Call) else value

    @cache
    def construct(call: Call) -> Any:
        file, name = call.target.split(".")
        constructor = getattr(import_module(f"nightloop.models.modules.{file}"), name)
        return constructor(**{keyword: evaluate(value) for keyword, value in call.keywords.items()})

    try:
        return construct(plan(setting))
    finally:
        construct.cache_clear()  # the two closures form a cycle, which would keep the weights alive
