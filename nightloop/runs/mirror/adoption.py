"""Puts a command's own runs beneath their trials, where it has logged them to the very store that we mirror to."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nightloop.runs.mirror.client import describe_fault
from nightloop.runs.mirror.script_runs import SEARCH_TAG, TRIAL_TAG
from nightloop.runs.mirror.store import PARENT_TAG, RUNNING, StoredRun, all_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient

_log = logging.getLogger(__name__)


def adopt_script_runs(client: "MlflowClient", search_id: str, trial_runs: Mapping[int, StoredRun]) -> None:
    """Give a parent to each run that a finished trial began, in whichever experiment.

    They are the user's runs, so nothing else of them changes, and a server that forbids this holds nothing up.
    """
    from mlflow.entities import ViewType

    try:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        orphans = f"tags.`{SEARCH_TAG}` = '{search_id}' AND tags.`{PARENT_TAG}` IS NULL"
        for run in list(all_runs(client, experiments, orphans, ViewType.ACTIVE_ONLY)):
            parent = trial_runs.get(int(run.data.tags[TRIAL_TAG]))
            if parent and parent.status != RUNNING:
                client.set_tag(run.info.run_id, PARENT_TAG, parent.id)
    except Exception as error:
        _log.debug("A program's own runs were not put beneath their trials: %s", describe_fault(error))
