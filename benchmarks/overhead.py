"""What a trial of a Python function costs beyond the function: python -m benchmarks.overhead [TRIALS] [WHO...]

The function has scikit-learn loaded and returns at once, on one worker. It notes when each call begins and ends, so
the overhead is the gap between two calls. CPU time is that of all the tuner's processes, over the same calls.
Ray Tune has `reuse_actors`, which is its fastest way.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks.timing import print_table
from nightloop.orchestrator.workers.local_ray import local_ray
from nightloop.runs.mirror.client import NO_OUTSIDE_CONTACT

NAMES = ("a", "b", "c", "d")
WARM_UP = 20
"""The calls before this one are not counted."""
CONTESTANTS = {
    "tune-random": "Ray Tune, random search, no MLflow",
    "tune-optuna": "Ray Tune, Optuna's TPE, MLflow",
    "random": "nightloop, `random`, MLflow",
    "optuna": "nightloop, `optuna`, MLflow",
    "auto": "nightloop, `auto`, MLflow",
}


def objective(log, tuner, trials, params):
    began = time.monotonic()
    import sklearn.ensemble  # noqa: F401

    number = len(log.read_bytes().splitlines()) + 1
    cpu = cpu_seconds(tuner) if number in (WARM_UP, trials) else None
    with log.open("a") as file:
        print(json.dumps({"began": began, "ended": time.monotonic(), "cpu": cpu}), file=file)
    return {"score": sum((params[name] - 0.3) ** 2 for name in NAMES) + random.gauss(0, 0.01)}


def cpu_seconds(pid):
    """Of a process and its descendants, those that have ended too."""
    top = psutil.Process(pid)
    seconds = 0.0
    for process in [top, *top.children(recursive=True)]:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def run_ours(function, strategy, trials):
    from nightloop.api import optimize

    space = {name: {"low": 0.0, "high": 1.0} for name in NAMES}
    config = {"search": {"strategy": strategy}}
    optimize(function, space, direction="minimize", trials=trials, folder="search", workers=1, config=config)


def run_tune(function, with_optuna, trials):
    os.environ.update(NO_OUTSIDE_CONTACT)
    with local_ray(1, {"OMP_NUM_THREADS": "1"}):
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback
        from ray.tune.search.optuna import OptunaSearch

        searcher = OptunaSearch() if with_optuna else None
        callbacks = [MLflowLoggerCallback("sqlite:///mlflow.db", experiment_name="peer")] if with_optuna else []
        how = tune.TuneConfig("min", "score", searcher, num_samples=trials, reuse_actors=True)
        where = tune.RunConfig(storage_path=str(Path.cwd()), callbacks=callbacks, verbose=0)
        space = {name: tune.uniform(0, 1) for name in NAMES}
        tuner = tune.Tuner(lambda params: function(params), param_space=space, tune_config=how, run_config=where)
        if errors := tuner.fit().errors:
            raise errors[0]


def contend(who, log, trials):
    function = partial(objective, Path(log), os.getpid(), trials)
    if who.startswith("tune-"):
        run_tune(function, who == "tune-optuna", trials)
    else:
        run_ours(function, who, trials)


def measure(who, trials):
    """The median and the mean gap between two calls, and the CPU time of a trial, in milliseconds."""
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "benchmarks.overhead", "contend", who, log.name, str(trials)]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        calls = [json.loads(line) for line in log][WARM_UP - 1 : trials]
    gaps = [later["began"] - earlier["ended"] for earlier, later in pairwise(calls)]
    cpu = (calls[-1]["cpu"] - calls[0]["cpu"]) / len(gaps)
    return [1000 * seconds for seconds in (median(gaps), fmean(gaps), cpu)]


def main(trials="120", *chosen):
    results = {who: measure(who, int(trials)) for who in chosen or CONTESTANTS}
    _, first_mean, _ = next(iter(results.values()))
    rows = [
        [CONTESTANTS[who], f"{typical:.0f}", f"{mean:.0f}", f"{mean / first_mean:.2f}", f"{cpu:.0f}"]
        for who, (typical, mean, cpu) in results.items()
    ]
    print_table("Overhead of a trial.", ["Tuner", "Median, ms", "Mean, ms", "Of the first's", "CPU, ms"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["contend"]:
        contend(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main(*sys.argv[1:])
