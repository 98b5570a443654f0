"""The searches that a campaign may strike. Each has a ladder of budgets, and the built-in agent beside its tuner."""

import json
import os
import random
from typing import Any

from tests.chat_stand_in import idea

_SCRIPT = """\
import pathlib, random, sys, time
x, budget = map(float, sys.argv[1:])
pathlib.Path("model.txt").write_text(f"trained with {x}")  # which must never reach the project
time.sleep(budget / 5)
print("loss:", x**2 + 1 / budget + random.random() / 100)
"""
_TINY = {"d_model": 16, "forward": [{"layer_loop": {"iteration": 1, "body": [{"type": "mamba"}]}}, {"lm_head": {}}]}
PROJECT_FILES = {
    "train.py": _SCRIPT,
    "model.txt": "the user's own model",
    "tiny.json": json.dumps(_TINY),
    "text.txt": " ".join(random.Random(0).choices(dir(os), k=20_000)),
}
SEARCHES: dict[str, dict[str, Any]] = {
    "command": {
        "task": {"kind": "command", "run": "python train.py {x} {budget}", "metric": "loss", "direction": "minimize"},
        "space": {"x": {"low": 0.001, "high": 1.0, "log": True}},
        "budget": {"trial": "1s", "final": "3s"},
    },
    "lm": {
        "task": {
            "kind": "lm",
            "defaults": "q",
            "data": "text.txt",
            "start": "tiny.json",
            "prefix": 16,
            "output": 16,
            "score_tokens": 256,
        },
        "space": {"train.lr": {"low": 0.001, "high": 0.01, "log": True}},
        "budget": {"trial": "1s", "final": "3s"},
        "search": {"strategy": "optuna"},
    },
}


def random_idea(kind: str) -> str:
    """A reply that the agent's model might give in the search of this kind."""
    space = SEARCHES[kind]["space"]
    return idea(params={name: random.uniform(bounds["low"], bounds["high"]) for name, bounds in space.items()})
