"""The inputs that the commands are timed on. Each function fills a folder, with the usual input times `scale`."""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import optuna
import yaml

from benchmarks.speed.engine import FormulaWorker
from benchmarks.speed.prepare import documents
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import Ledger, open_ledger
from nightloop.runs.ledger.records import Candidate, Ruling, State, candidate_id
from nightloop.runs.switch import path_in
from nightloop.runs.workspace import Workspace
from nightloop.search.proposers import auto
from nightloop.tasks.opening import open_task

TRIALS = 1000
PROPOSED_TRIALS = 200
"""So many trials of a search are the real proposers'. Those take their time, so the rest are varied copies."""
WORKERS = 12
PROJECT_FILES = 100
SWEEP_PARAMETERS = 10
LOG_LINES = 10_000
TEXT_BYTES = 2_000_000
LARVA = {"neurons": 2952, "edges": 110_140}
SPACE = {f"x{number}": {"low": 0.0, "high": 1.0} for number in range(5)}


def nightloop(folder: Path, *words: str) -> None:
    subprocess.run([sys.executable, "-m", "nightloop", "-C", folder, *words], check=True, capture_output=True)


def search(folder: Path, scale: int, budget: dict[str, str]) -> None:
    """A language model's search of 1,000 trials, with the loop's log."""
    proposed = folder.with_name("-".join(["proposed", *budget]))
    if not proposed.exists():
        _run_search(proposed, budget)
    shutil.copytree(proposed, folder, dirs_exist_ok=True)
    path = Workspace(folder).ledger
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        connection.execute("PRAGMA synchronous = OFF")
        ledger = Ledger(connection, path)
        history = ledger.history()
        for copy in range(1, TRIALS * scale // PROPOSED_TRIALS):
            _add_copy(ledger, history, copy)
    log = Path(path_in(folder, "loop.log"))
    log.parent.mkdir(exist_ok=True)
    log.write_text("".join(f"Trial {number} has its score.\n" for number in range(LOG_LINES * scale)))


def _run_search(folder: Path, budget: dict[str, str]) -> None:
    folder.mkdir()
    _write_config(folder, task={"kind": "lm"}, budget=budget, workers={"gpus": 0})
    workspace = Workspace(folder)
    workspace.create_storage()
    one_round_for_all_workers = mock.patch.object(auto, "WORKERS_PER_OFFER", 1)
    with open_ledger(workspace.ledger, create=True) as ledger, one_round_for_all_workers:
        task = open_task(workspace, ledger, lambda text: None)
        engine = Engine(search_plan(workspace), task, ledger, Limits(trials=PROPOSED_TRIALS))
        pool = [FormulaWorker({"device": "formula"}) for _ in range(WORKERS)]
        while not (reason := engine.stop_reason()):
            for worker in pool:
                worker.due = True
            engine.turn(pool)
        engine.close(reason)


def _add_copy(ledger: Ledger, history: History, copy: int) -> None:
    """Add every candidate, trial and verdict once more. The settings and recipes are new, so no cache is flattered."""
    twins: dict[str, Candidate] = {}
    for candidate in history.candidates.values():
        setting = candidate.setting | {"embed_std": 0.1 + copy / 1e4}
        setting_id = parse(setting).id
        params = candidate.params | {"train.lr": round(candidate.params["train.lr"] * (1 - copy / 1e3), 8)}
        twins[candidate.id] = replace(
            candidate,
            id=candidate_id(setting_id, params),
            name=f"{candidate.name}-{copy}",
            setting=setting,
            setting_id=setting_id,
            params=params,
            parent=twins[candidate.parent].id if candidate.parent else candidate.id,
        )
    for trial in history.trials.values():
        twin = twins[trial.candidate]
        again = replace(trial, id=copy * len(history.trials) + trial.id, candidate=twin.id)
        ledger.add_trial(twin, replace(again, state=State.QUEUED, score=None), None, {})
        _, _, curve = ledger.finished_trial(trial.id)
        ledger.update_trial(replace(again, score=trial.score + copy / 1e3), elapsed=again.id, curve=curve)
    champion = history.champion()
    for verdict in history.verdicts:
        lost = replace(verdict, challenger=twins[verdict.challenger].id, champion=champion.id, ruling=Ruling.TIE)
        ledger.put_verdict(replace(lost, id=copy * len(history.verdicts) + verdict.id))


def project(folder: Path, scale: int) -> None:
    """A command's search that has yet to run, over 100 files of code."""
    task = {"kind": "command", "run": ["python", "train.py", "{args}"], "metric": "loss", "direction": "minimize"}
    _write_config(folder, task=task | {"root": "."}, space=SPACE)
    (folder / "train.py").write_text("print('loss: 1')\n")
    for number in range(PROJECT_FILES * scale):
        path = folder / f"package{number // 20}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"def step{line}(x):\n    return x * {number} + {line}\n" for line in range(100)))


def edited_project(folder: Path, scale: int) -> None:
    """The same, with one file changed since it was last submitted."""
    project(folder, scale)
    nightloop(folder, "submit")
    (folder / "train.py").write_text("print('loss: 0.5')\n")


def earlier_trials(folder: Path, scale: int) -> None:
    """A command's search, beside 1,000 trials as a table and as Optuna's database."""
    project(folder, scale=0)
    rng = random.Random(0)
    rows = [[rng.random() for _ in range(1 + len(SPACE))] for _ in range(TRIALS * scale)]
    (folder / "trials.csv").write_text("\n".join(",".join(map(str, row)) for row in [["loss", *SPACE], *rows]))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(storage=f"sqlite:///{folder / 'study.db'}")
    distribution = optuna.distributions.distribution_to_json(optuna.distributions.FloatDistribution(0, 1))
    # Optuna itself would take a minute to add them.
    with closing(sqlite3.connect(folder / "study.db")) as study, study:
        for number, (score, *values) in enumerate(rows, 1):
            trial = [number, number - 1]
            study.execute("INSERT INTO trials VALUES (?, ?, 1, 'COMPLETE', datetime(), datetime())", trial)
            study.execute("INSERT INTO trial_values VALUES (NULL, ?, 0, ?, 'FINITE')", [number, score])
            params = [[number, name, value, distribution] for name, value in zip(SPACE, values, strict=True)]
            study.executemany("INSERT INTO trial_params VALUES (NULL, ?, ?, ?, ?)", params)


def sweep(folder: Path, scale: int) -> None:
    """A W&B sweep of 10 parameters."""
    parameters = {f"x{number}": {"min": 0.0, "max": 1.0} for number in range(SWEEP_PARAMETERS * scale)}
    metric = {"name": "loss", "goal": "minimize"}
    document = {"program": "train.py", "method": "bayes", "metric": metric, "parameters": parameters}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(document))
    (folder / "train.py").write_text("print('loss: 1')\n")


def setting(folder: Path, scale: int) -> None:
    """`llama`, which has 4 layers."""
    document = read_document(ANCHORS["llama"].path)
    document["forward"][0]["layer_loop"]["iteration"] *= scale
    (folder / "model.json").write_text(json.dumps(document))


def text(folder: Path, scale: int) -> None:
    """2 MB of JSON Lines."""
    lines = (json.dumps({"text": text}) for text in documents(TEXT_BYTES * scale, usual_bytes=1500, copies=1))
    (folder / "text.jsonl").write_text("\n".join(lines))
    _write_config(folder, task={"kind": "lm", "data": "text.jsonl"}, workers={"gpus": 0})


def connectome(folder: Path, scale: int) -> None:
    """As many edges as the larva has, as a list and as a graph."""
    graph = synthetic(neurons=LARVA["neurons"] * scale, edges=LARVA["edges"] * scale)
    edges = np.column_stack([graph.pre, graph.post, graph.counts])
    np.savetxt(folder / "edges.csv", edges, fmt="%d", delimiter=",", header="pre,post,weight", comments="")
    write_graph(graph, folder / "made.graph")


def model(folder: Path, scale: int) -> None:
    """`llama`, with a million parameters, after a step of training."""
    setting(folder, scale)
    _write_config(folder, task={"kind": "lm", "data": "../text.txt"}, workers={"gpus": 0})
    folder.with_name("text.txt").write_text("\n\n".join(documents(TEXT_BYTES, usual_bytes=1500, copies=1)))
    nightloop(folder, "train", "model.json", "--out", "model", "--tokens", "512", "--validations", "1")


def nothing(folder: Path, scale: int) -> None:
    """An empty folder, for the commands that read no input."""


def _write_config(folder: Path, **sections: object) -> None:
    (folder / "loop.yaml").write_text(yaml.safe_dump(sections))


MAKERS: dict[str, Callable[[Path, int], None]] = {
    "flat": partial(search, budget={"trial": "15s"}),
    "ladder": partial(search, budget={"trial": "15s", "final": "4m"}),
    "project": project,
    "edited": edited_project,
    "trials": earlier_trials,
    "sweep": sweep,
    "setting": setting,
    "text": text,
    "connectome": connectome,
    "model": model,
    "none": nothing,
}


def folder_of(root: Path, kind: str, scale: int) -> Path:
    """The folder of that input, which is made unless it is there already."""
    folder = root / f"{kind}-{scale}"
    if not folder.exists():
        draft = root / f"{kind}-{scale}.draft"  # so that one that was cut short is never taken for whole
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        MAKERS[kind](draft, scale)
        draft.rename(folder)
    return folder
