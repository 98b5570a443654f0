"""Trials from an Optuna study, in a SQLite database or a journal file."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from sqlalchemy import URL

from nightloop.errors import InputError, NightloopError, first_line
from nightloop.orchestrator.commands.importing.source import (
    METRICS,
    PARAMS,
    Record,
    Source,
    columns_of,
    prefixed,
    require_few_enough,
)

STUDIES_NAMED = 12


def read_study(copy: Path, is_journal: bool, study: str | None, fits: Callable[[Source], bool]) -> Source:
    """Read the named study, or else the only one that `fits` the search. The file may be upgraded in place."""
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            storage = JournalStorage(JournalFileBackend(str(copy))) if is_journal else _open_database(copy, stack)
            names = optuna.get_all_study_names(storage)
            if study is not None and study not in names:
                raise InputError(f"{copy.name} has no study {study[:80]}. It has {_listed(names)}.")
            sources = {name: _read(storage, name, copy.name) for name in names if study in (None, name)}
    except NightloopError:
        raise
    except Exception as error:  # a damaged file may make Optuna or its libraries raise anything
        raise InputError(f"Optuna cannot read {copy.name}: {first_line(error)[:300]}.") from error

    if not sources:
        raise InputError(f"{copy.name} has no study.")
    fitting = [name for name, source in sources.items() if fits(source)] or list(sources)
    if len(fitting) > 1:
        raise InputError(f"{copy.name} has several studies: {_listed(fitting)}. Name one with --study.")
    return sources[fitting[0]]


def _open_database(copy: Path, stack: ExitStack) -> RDBStorage:
    url = URL.create("sqlite", database=str(copy)).render_as_string()
    storage = RDBStorage(url, skip_compatibility_check=True, skip_table_creation=True)
    stack.callback(storage.engine.dispose)
    stack.callback(storage.remove_session)
    if storage.get_current_version() != storage.get_head_version():
        silence = logging.NullHandler()  # without any handler, the upgrade would set up the whole process's logging
        logging.root.addHandler(silence)
        stack.callback(logging.root.removeHandler, silence)
        storage.upgrade()
    return storage


def _read(storage: BaseStorage, name: str, file_name: str) -> Source:
    # A study's default sampler would be made in vain.
    study = optuna.load_study(study_name=name, storage=storage, sampler=optuna.samplers.RandomSampler())
    source_name = f"{file_name}, study {name}"
    trials = study.get_trials(deepcopy=False)
    require_few_enough(len(trials), source_name)

    objectives = study.metric_names or [f"values_{index}" for index in range(len(study.directions))]
    if objectives == ["values_0"]:
        objectives = ["value"]
    records = []
    for trial in trials:
        values = dict(zip(objectives, trial.values or (), strict=False))
        cells = prefixed(PARAMS, trial.params) | prefixed(METRICS, trial.user_attrs | values)
        records.append(Record(cells, state=trial.state.name))
    maximizes = {
        METRICS + objective: direction is StudyDirection.MAXIMIZE
        for objective, direction in zip(objectives, study.directions, strict=True)
    }
    return Source(name=source_name, columns=columns_of(records), records=records, maximizes=maximizes)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:STUDIES_NAMED]) or "none"
