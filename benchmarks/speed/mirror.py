"""How fast a backlog of trials reaches MLflow, beside logging each trial by the usual calls of MLflow's client.

python -m benchmarks.speed.mirror [TRIALS ...]

The peer logs less: no candidates' runs, no standings and no architecture. Both sides write to an empty SQLite store
that exists already, and the figures are CPU time.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.timing import print_table
from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical
from nightloop.models.parse import parse
from nightloop.runs.ledger.ledger import Ledger, open_ledger
from nightloop.runs.ledger.records import Candidate, Point, State, Trial, candidate_id
from nightloop.runs.mirror.client import connect, milliseconds, open_experiment
from nightloop.runs.mirror.trials import Mirror
from nightloop.runs.workspace import Workspace
from nightloop.training.trainer import CURVE_POINTS

BACKLOGS = (50, 1000)
TRIALS_IN_ALL_ROUNDS = 150
"""A small backlog is timed in several rounds."""
RERUN_SHARE = 0.3
CONFIG = "task: {kind: lm, start: [llama]}\nbudget: {trial: 30s}\nworkers: {count: 1, gpus: 0}\n"
FINGERPRINT = {"task.vocab_size": 1024, "task.prefix": 256, "task.output": 256, "budget.trial": 30.0}
HARDWARE = {"device": "a CPU", "precision": "fp32", "threads": 1}


def new_candidate(number: int, parent: Candidate | None) -> Candidate:
    """Each has a setting of its own, so that no cache helps."""
    written = json.loads(ANCHORS["llama"].path.read_text())
    setting = parse(written | {"vocab_size": 1024 + number})
    params = Recipe().params
    return Candidate(
        id=candidate_id(setting.id, params),
        name=f"llama~{number}",
        setting_id=setting.id,
        setting=canonical(setting),
        params=params,
        parameters=984_000,
        proposer="mcmc",
        parent=parent and parent.id,
        edit=f"vocab_size 1024 -> {1024 + number}",
    )


def fabricate(workspace: Workspace, trials: int) -> None:
    rng = random.Random(0)
    candidates: list[Candidate] = []
    workspace.create_storage()
    with open_ledger(workspace.ledger, create=True) as ledger:
        ledger.update_metadata(search_id="0" * 32, kind="lm", fingerprint=FINGERPRINT, baselines={"ngram": 1.5})
        for number in range(1, trials + 1):
            if candidates and rng.random() < RERUN_SHARE:
                candidate = rng.choice(candidates)
            else:
                candidate = new_candidate(number, rng.choice(candidates) if candidates else None)
                candidates.append(candidate)
            queued = Trial(id=number, candidate=candidate.id, seed=number, proposer="mcmc", budget=30)
            ledger.add_trial(candidate, queued, None, {})
            curve = [Point(5110 * step, 0.6 * step, 4 + rng.random()) for step in range(1, CURVE_POINTS + 1)]
            began = 1e9 + 31 * number
            finished = replace(queued, state=State.DONE, score=rng.gauss(2, 0.1), started=began, ended=began + 30)
            finished = replace(finished, tokens=curve[-1].tokens, seconds=30, hardware=HARDWARE)
            ledger.update_trial(finished, elapsed=31 * number, curve=curve)


def with_the_mirror(workspace: Workspace, ledger: Ledger) -> None:
    assert Mirror(workspace, ledger).catch_up() is None


def with_the_client(workspace: Workspace, ledger: Ledger) -> None:
    client = connect(workspace)
    from mlflow.entities import Metric, Param

    experiment = open_experiment(client, workspace)
    for number, _ in ledger.finished():
        candidate, trial, curve = ledger.finished_trial(number)
        started = milliseconds(trial.started)
        tags = {"trial": str(number), "candidate": candidate.id, "edit": candidate.edit, "proposer": trial.proposer}
        run = client.create_run(experiment, started, tags, candidate.name).info.run_id
        metrics = [Metric("loss", point.loss, started + milliseconds(point.seconds), point.tokens) for point in curve]
        results = {"score": trial.score, "seconds": trial.seconds, "tokens": trial.tokens}
        metrics += [Metric(key, value, started, 0) for key, value in results.items()]
        params = [Param(key, str(value)) for key, value in (candidate.params | FINGERPRINT).items()]
        client.log_batch(run, metrics, params)
        client.log_text(run, json.dumps(candidate.setting, indent=2), "setting.json")
        client.set_terminated(run)


def trials_a_second(log: Callable[[Workspace, Ledger], None], backlog: Path, trials: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(shutil.copytree(backlog, Path(scratch, "copy")))
        client = connect(workspace)
        with open_ledger(workspace.ledger) as ledger:
            began = time.process_time()
            log(workspace, ledger)
            seconds = time.process_time() - began
        last = client.search_runs([open_experiment(client, workspace)], f"tags.trial = '{trials}'")
        assert [run.info.status for run in last] == ["FINISHED"]
    return trials / seconds


def main(backlogs: tuple[int, ...] = BACKLOGS) -> None:
    rows = []
    for trials in backlogs:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "loop.yaml").write_text(CONFIG)
            workspace = Workspace(Path(folder))
            fabricate(workspace, trials)
            connect(workspace)
            rounds = [
                [trials_a_second(log, Path(folder), trials) for log in (with_the_mirror, with_the_client)]
                for _ in range(max(1, TRIALS_IN_ALL_ROUNDS // trials))
            ]
        ours, theirs = (median(side) for side in zip(*rounds, strict=True))
        rows.append([f"{trials:,}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}x"])
    print_table(
        "Trials mirrored in a CPU-second (target: 3x)", ["backlog", "nightloop", "MLflow's client", "ratio"], rows
    )


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or BACKLOGS)
