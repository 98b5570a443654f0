"""The table that `ui` opens on: the search's candidates, in the leaderboard's order."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.mirror.names import (
    KIND_TAG,
    MEAN,
    ORDER_TAG,
    SCORE,
    STANDING_TAG,
    STARVED_SCORE,
    UNRANKED_MEAN,
    Kind,
    key_at_rung,
    legal_key,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

ONLY_CANDIDATES = f"tags.{KIND_TAG} = '{Kind.CANDIDATE}'"
NUMBER_WIDTH = 90
_ALWAYS_SHOWN = {"attributes.`Run Name`": 180, "runDateAndNestInfo": 40}
"""The second is cut down to the sign of the run's status, to leave room on a small screen."""


@dataclass(frozen=True, kw_only=True)
class View:
    """A table of one search's runs."""

    experiment: str
    search_id: str
    columns: dict[str, int]
    """Each column's width in pixels, by its name in MLflow's spelling. One that no run has is not shown."""

    @property
    def key(self) -> str:
        return self.search_id[:8]

    @property
    def state(self) -> dict[str, Any]:
        """The table as MLflow's pages store one."""
        return {
            "searchFilter": f"{ONLY_CANDIDATES} AND tags.search = '{self.search_id}'",
            "orderByKey": f"tags.`{ORDER_TAG}`",
            "orderByAsc": True,
            "selectedColumns": list(self.columns),
            "columnOrder": [*_ALWAYS_SHOWN, *self.columns],
            "columnWidths": _ALWAYS_SHOWN | self.columns,
            "runsHiddenMode": "SHOW_ALL",  # or a plot has only the first ten
        }

    @property
    def shared_page(self) -> str:
        """The path of the saved view. A URL alone cannot choose columns."""
        return f"/#/experiments/{self.experiment}/runs?viewStateShareKey={self.key}&workflowType=machine_learning"

    @property
    def own_page(self) -> str:
        """The path of the experiment's table, as the browser has stored it."""
        return f"/#/experiments/{self.experiment}/runs?workflowType=machine_learning"


def view_of(experiment: str, metadata: Metadata, history: History) -> View:
    short_rungs = [rung for rung in reversed(history.rungs) if not history.is_final(rung)]
    costs = ("parameters", "flops", "tokens_per_second") if history.traits.counts_tokens else ("seconds",)
    columns = _numbers(MEAN) | {"tags.`interval`": 135} | _numbers("seeds") | {f"tags.`{STANDING_TAG}`": 150}
    columns |= _numbers(SCORE)
    if short_rungs:
        columns["tags.`budget`"] = NUMBER_WIDTH
    for rung in short_rungs:
        columns |= _numbers(key_at_rung(MEAN, history, rung), key_at_rung(SCORE, history, rung))
    columns |= {"tags.`parent_name`": 130, "tags.`edit`": 320, "tags.`caveat`": 150}
    columns |= _numbers(UNRANKED_MEAN, STARVED_SCORE, *map(legal_key, metadata.objective.required_metrics), *costs)
    columns |= {"params.`seed`": NUMBER_WIDTH, "tags.`proposer`": NUMBER_WIDTH, "tags.`reason`": 320}
    if history.input_change:
        columns["tags.`inputs`"] = NUMBER_WIDTH
    return View(experiment=experiment, search_id=metadata.search_id, columns=columns)


def _numbers(*metrics: str) -> dict[str, int]:
    return {f"metrics.`{name}`": max(NUMBER_WIDTH, 45 + 7 * len(name)) for name in metrics}


def save_view(client: "MlflowClient", view: View) -> None:
    """Save the table in its experiment, where `shared_page` finds it."""
    client.set_experiment_tag(view.experiment, f"mlflow.sharedViewState.{view.key}", json.dumps(view.state))
