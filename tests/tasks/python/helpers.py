"""Real trials of a function, with no Ray around them."""

import math
import textwrap
from contextlib import closing

import yaml

from nightloop.tasks.python.runner import PythonRunner
from nightloop.tasks.resources import WorkerResources
from tests.fake_search import search


def make_function(folder, source, space=None, files=(), **changes):
    task = {"kind": "python", "call": "train:objective", "direction": "minimize", "deterministic": True}
    config = {"name": "test", "space": space or {}, "search": {"strategy": "grid"}} | changes
    config["task"] = task | changes.get("task", {})
    texts = {"train.py": textwrap.dedent(source), "loop.yaml": yaml.safe_dump(config, sort_keys=False), **dict(files)}
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


def run(folder, trials=math.inf):
    """Run the search on one worker, and return its history."""
    with closing(PythonRunner(WorkerResources(threads=1, memory=10**10, gpu=None))) as runner:
        return search(folder, trials, formula=lambda job: list(runner.run(job))[-1]).history


def by_case(history):
    return {history.candidates[trial.candidate].params["case"]: trial for trial in history.trials.values()}
