"""Keeps `wandb` offline inside a trial, whatever its script asks for.

A trial gets a copy of this file as its `sitecustomize`, because `wandb.init(mode="online")` outranks every variable.
It runs in the user's Python, from 3.7 on, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import operator
import os
import sys
from pathlib import Path
from typing import Any

SWEEP_ID = os.environ.get("WANDB_SWEEP_ID", "")
TRIAL_FOLDER = os.environ.get("NIGHTLOOP_TRIAL_DIR", ".")
METRIC = os.environ.get("NIGHTLOOP_WANDB_METRIC", "")
CURVE_FILE = os.environ.get("NIGHTLOOP_WANDB_CURVE", "")
PRIVACY_VARIABLES = ("WANDB_ERROR_REPORTING", "WANDB__DISABLE_META", "WANDB__DISABLE_STATS")
PRIVACY = {name: os.environ[name] for name in PRIVACY_VARIABLES if name in os.environ}
"""Some scripts clear W&B's variables, to start a run of their own for each fold."""


class WandbFinder:
    """An import hook that finds `wandb` in the usual way, and changes it once it has loaded."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "wandb" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader and spec.origin:
            spec.loader = WandbLoader(name, spec.origin)
        return spec


class WandbLoader(importlib.machinery.SourceFileLoader):
    """Loads `wandb`, and then replaces the calls that would need a server."""

    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        if hasattr(module, "init"):  # or it is some other module of that name
            module.init = offline(module.init)
            module.login = lambda *arguments, **options: True
            module.sweep = lambda *arguments, **options: SWEEP_ID
            module.agent = run_once
            with contextlib.suppress(AttributeError):
                run_class = module.sdk.wandb_run.Run
                run_class.log = noting_the_metric(run_class.log)


def offline(init: Any) -> Any:
    """Returns a `wandb.init` that writes its run into the trial's folder, and nowhere else."""

    @functools.wraps(init)
    def init_offline(*arguments: Any, **options: Any) -> Any:
        settings = options.get("settings")
        mode_in_settings = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
        # All ranks but one of a distributed training are often disabled, and must stay so.
        is_disabled = "disabled" in (options.get("mode") or os.environ.get("WANDB_MODE"), mode_in_settings)
        options["mode"] = "disabled" if is_disabled else "offline"
        folder = Path(options.get("dir") or os.environ.get("WANDB_DIR") or ".").resolve()
        if Path(TRIAL_FOLDER).resolve() not in (folder, *folder.parents):
            options["dir"] = TRIAL_FOLDER
        os.environ.update(PRIVACY)
        run = init(*arguments, **options)
        # A script may read `wandb.config` only in a sweep, and older versions learn of one from the server alone.
        if "WANDB_SWEEP_ID" in os.environ and not run.sweep_id:
            type(run).sweep_id = SWEEP_ID
        return run

    return init_offline


def noting_the_metric(log: Any) -> Any:
    """Returns a `Run.log` that also appends the metric to a file, by which a hopeless trial can be stopped."""

    @functools.wraps(log)
    def log_and_note(run: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):  # most calls lack the metric, and none may fail on our account
            value = data[METRIC] if METRIC in data else functools.reduce(operator.getitem, METRIC.split("."), data)
            with Path(CURVE_FILE).open("a") as file:
                file.write(f"{float(value.item() if hasattr(value, 'item') else value)}\n")
        return log(run, data, *arguments, **options)

    return log_and_note


def run_once(sweep_id: str, function: Any = None, *arguments: Any, **options: Any) -> None:
    """Stands in for `wandb.agent`, in a script that starts its own: a trial is one run."""
    if function is None:
        sys.exit("wandb.agent has no function to call. Name the training script itself in task.run.")
    function()
    sys.modules["wandb"].finish()


def load_shadowed_sitecustomize() -> None:
    """Runs the `sitecustomize` that Python would have found, had this one not come first."""
    here = Path(__file__).parent
    others = [folder for folder in sys.path if Path(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, WandbFinder())
    load_shadowed_sitecustomize()
