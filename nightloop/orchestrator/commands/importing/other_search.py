"""Trials from another search of ours."""

from collections import Counter
from pathlib import Path

from nightloop.config.loop_yaml import load_config
from nightloop.config.recipe import Params
from nightloop.errors import InputError
from nightloop.orchestrator.commands.importing.source import METRICS, PARAMS, Record, Source, columns_of, prefixed
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import ImportedTrial, Trial
from nightloop.runs.workspace import CONFIG_NAME

LEDGER_NAME = "ledger.db"


def ledger_in(folder: Path) -> Path:
    """Return the ledger of a workspace, or of a search's own folder."""
    search = folder
    if (folder / CONFIG_NAME).is_file():
        config, _ = load_config(folder / CONFIG_NAME)
        search = folder / Path(config.storage).expanduser() / config.name
    if not (search / LEDGER_NAME).is_file():
        raise InputError(f"{folder} holds no search that has run. Name its workspace, or its folder in runs/.")
    return search / LEDGER_NAME


def read_ledger(copy: Path, name: str) -> Source:
    """Read the trials that are ranked together, and those that were imported. The file may be upgraded in place.

    An imported trial has only parameters, so just the trials of the most tried code or setting are taken,
    and of a ladder those of the most tried rung.
    """
    with open_ledger(copy) as ledger:
        history = ledger.history()
    finished = [trial for trial in history.trials.values() if trial.state.finished]
    tried_rungs = Counter(trial.budget for trial in finished)
    history = history.at(max(tried_rungs, key=lambda rung: tried_rungs[rung], default=None))
    tried = Counter(history.candidates[trial.candidate].setting_id for trial in finished)
    most_tried = max(tried, key=lambda setting: tried[setting], default="")

    score_column = METRICS + history.objective.metric
    records = [_record(trial, trial.params, score_column) for trial in history.imported]
    left_out: Counter[str] = Counter()
    for trial in finished:
        reason = _why_left_out(history, trial, most_tried)
        if reason:
            left_out[reason] += 1
        else:
            records.append(_record(trial, history.candidates[trial.candidate].params, score_column))
    return Source(
        name=name,
        columns=columns_of(records),
        records=records,
        maximizes={score_column: history.objective.maximize},
        left_out=left_out,
    )


def _why_left_out(history: History, trial: Trial, most_tried: str) -> str | None:
    if history.candidates[trial.candidate].setting_id != most_tried:
        return "ran other code, or another model, than most"
    if not history.is_final(trial.budget):
        return "had another budget than most"
    if trial.pruned:
        return "pruned"
    if trial.spoiled or trial.candidate in history.fouls or not history.is_comparable(trial):
        return "not ranked there"
    return None


def _record(trial: Trial | ImportedTrial, params: Params, score_column: str) -> Record:
    cells = prefixed(PARAMS, params) | prefixed(METRICS, trial.metrics)
    if trial.score is None:
        return Record(cells, state="failed")
    return Record(cells | {score_column: trial.score})
