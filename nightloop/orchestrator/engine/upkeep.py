"""Keeps MLflow and the ledger's backup current beside a running search, and warns when either falls behind."""

import time
from collections.abc import Callable, Sequence

from nightloop.orchestrator.workers.protocol import Worker
from nightloop.runs.backup import Backups
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.mirror.process import BackgroundMirror
from nightloop.runs.mirror.running import Curves
from nightloop.runs.workspace import Workspace

SHOWN_AFTER_SECONDS = 45
"""A trial that has run for so long is shown in MLflow before it ends."""


class _Warning:
    """A warning that is told once when it begins and once when it ends. In between, `status` finds it in the ledger."""

    def __init__(self, ledger: Ledger, field: str, tell: Callable[[str], None], all_clear: str) -> None:
        self._ledger = ledger
        self._field = field
        """The field of `Metadata` that holds its text."""
        self._tell = tell
        self._all_clear = all_clear
        self._stored: str | None = getattr(ledger.metadata(), field)
        self._told = False

    def report(self, text: str | None) -> None:
        """Tell and store the warning's present text, which is None when all is well."""
        # The words of a fault may differ at every try, so new words alone are not told.
        if text and not self._told:
            self._tell(text)
        elif self._told and not text:
            self._tell(self._all_clear)
        self._told = bool(text)
        self.store(text)

    def store(self, text: str | None) -> None:
        if text != self._stored:
            self._ledger.update_metadata(**{self._field: text})
            self._stored = text


class Upkeep:
    """Looks after the two copies of a running search's results: MLflow's, and the backup."""

    def __init__(
        self, workspace: Workspace, ledger: Ledger, mirror: BackgroundMirror, tell: Callable[[str], None]
    ) -> None:
        self._workspace = workspace
        self._mirror = mirror
        self._backups = Backups(workspace.ledger, ledger)
        self._mlflow_warning = _Warning(ledger, "mlflow_warning", tell, all_clear="MLflow has caught up.")
        self._backup_warning = _Warning(ledger, "backup_warning", tell, all_clear="The ledger is backed up again.")

    def tend(self, workers: Sequence[Worker] = ()) -> None:
        """Do whatever is due. This is cheap enough to call at every turn."""
        self._mirror.show_running(_curves_of_long_trials(workers))
        self._mirror.keep_running()
        self._backups.keep_fresh()
        if self._mirror.heard:
            self._mlflow_warning.report(self._mlflow_trouble())
        self._backup_warning.report(self._backup_trouble())

    def back_up(self) -> None:
        """Back the ledger up now."""
        self._backups.take()
        self._backup_warning.report(self._backup_trouble())

    def catch_mlflow_up(self, patience: float) -> str | None:
        """Give MLflow a last pass. Returns why it stays behind, for the caller to tell with its results."""
        fault = self._mirror.catch_up(patience)
        self._mlflow_warning.store(self._mlflow_trouble())
        return fault

    def _mlflow_trouble(self) -> str | None:
        fault = self._mirror.fault
        if fault is None:
            return None
        text = f"MLflow is behind ({fault}). Nothing is lost: a running search, or `ui`, catches it up once it can."
        if self._workspace.config.tracking_uri:
            return text
        return f"{text} If {self._workspace.mlflow} is damaged, delete it, and it is rebuilt."

    def _backup_trouble(self) -> str | None:
        fault = self._backups.fault
        if fault is None:
            return None
        return f"The ledger cannot be backed up ({fault}). Check the disk under {self._workspace.search}."


def _curves_of_long_trials(workers: Sequence[Worker]) -> Curves:
    long_ago = time.monotonic() - SHOWN_AFTER_SECONDS
    attempts = [worker.attempt for worker in workers if worker.attempt]
    return {attempt.trial: attempt.curve or attempt.whole_curve for attempt in attempts if attempt.began <= long_ago}
