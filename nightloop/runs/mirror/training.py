"""Copies a long training's record from its checkpoint to MLflow, as one run, however often it is stopped."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nightloop.runs.mirror.client import connect, describe_fault, milliseconds, open_experiment
from nightloop.runs.mirror.names import as_text, legal_key
from nightloop.runs.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

_NOT_METRICS = ("tokens", "time", "preview")

Entry = Mapping[str, Any]
"""One evaluation in a training's record: its `tokens` and `time`, its figures, and perhaps a `preview` of its text."""

_log = logging.getLogger(__name__)


class TrainingMirror:
    """Keeps the MLflow run of one long training up to date."""

    def __init__(self, workspace: Workspace, training_id: str, name: str, params: Mapping[str, Any]) -> None:
        self._workspace = workspace.changed(name=f"{workspace.config.name}-training")
        self._training_id = training_id
        self._name = name
        self._params = params
        self._run: str | None = None
        self._entries_logged = 0
        self.fault: str | None = None
        """Why MLflow is behind. That never stops a training."""

    def catch_up(self, entries: Sequence[Entry], status: str) -> None:
        """Log what is new among all of the training's entries, and give the run this status of MLflow's."""
        try:
            self._log_entries(entries[self._entries_logged :], status)
        except Exception as error:
            self.fault = describe_fault(error)
            _log.debug("MLflow is behind: %s", self.fault)
            # What has arrived is unknown, so the next call begins again.
            self._run = None
            self._entries_logged = 0
        else:
            self.fault = None
            self._entries_logged = len(entries)

    def log_evaluation(self, variant: Sequence[str], figures: Mapping[str, float]) -> None:
        """Log what `eval` measured, as `eval.test.perplexity`. `variant` names the text, and any unusual option."""
        try:
            self._log_figures({".".join(["eval", *variant, name]): value for name, value in figures.items()})
        except Exception as error:
            self.fault = describe_fault(error)

    def _log_figures(self, figures: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        self._workspace.create_storage()
        client = connect(self._workspace)
        run, is_new = self._find_or_create_run(client)
        if is_new:  # the model was trained elsewhere
            client.set_terminated(run)
        now = milliseconds(time.time())
        client.log_batch(run, [Metric(legal_key(name), value, now, step=0) for name, value in figures.items()])

    def _log_entries(self, entries: Sequence[Entry], status: str) -> None:
        self._workspace.create_storage()  # or MLflow would make the previews' folder, open to all
        client = connect(self._workspace)
        if self._run is None:
            self._run, _ = self._find_or_create_run(client)
        client.log_batch(self._run, _metrics(entries))
        if status == "RUNNING":
            client.update_run(self._run, status)
        else:
            client.set_terminated(self._run, status)
        for entry in entries:  # last, since a server may take the numbers and have no place for files
            if "preview" in entry:
                client.log_text(self._run, entry["preview"], f"previews/{entry['tokens']:012}.txt")

    def _find_or_create_run(self, client: "MlflowClient") -> tuple[str, bool]:
        """Return the id of the training's run, and whether that has only now been made."""
        from mlflow.entities import Param

        experiment = open_experiment(client, self._workspace)
        found = client.search_runs([experiment], f"tags.training = '{self._training_id}'")
        if found:
            run = found[0]
        else:
            run = client.create_run(experiment, tags={"training": self._training_id}, run_name=self._name)
        params = [Param(key, _as_text(value)) for key, value in self._params.items()]
        client.log_batch(run.info.run_id, params=params)
        return run.info.run_id, not found


def _metrics(entries: Sequence[Entry]) -> list["Metric"]:
    """The entries' figures. They carry their own time, so MLflow ignores one that is logged again."""
    from mlflow.entities import Metric

    metrics = []
    for entry in entries:
        timestamp = milliseconds(entry["time"])
        for key, value in entry.items():
            if key not in _NOT_METRICS:
                metrics.append(Metric(key, value, timestamp, step=entry["tokens"]))
    return metrics


def _as_text(value: object) -> str:
    return as_text(json.dumps(value) if isinstance(value, dict) else value)
