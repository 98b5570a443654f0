"""Finds the runs beneath some runs. MLflow's filters would need a search for each parent."""

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy

from nightloop.runs.mirror.client import load_mlflow
from nightloop.runs.mirror.store import PARENT_TAG

IDS_IN_A_SEARCH = 400

_TAGS = sqlalchemy.table("tags", sqlalchemy.column("key"), sqlalchemy.column("value"), sqlalchemy.column("run_uuid"))


class Descendants:
    """Reads one experiment of a store that is a database."""

    def __init__(self, uri: str, experiment: str) -> None:
        self._client = load_mlflow()(uri)
        self._database = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
        self._experiment = experiment

    def of(self, parents: Sequence[str]) -> list[dict[str, Any]]:
        """The active runs beneath these, at any depth and oldest first, as MLflow's server would send them."""
        from mlflow.utils.proto_json_utils import message_to_json

        seen = set(parents)
        runs: list[Any] = []
        while parents := [run for run in self._children(parents) if run not in seen]:
            seen.update(parents)
            for start in range(0, len(parents), IDS_IN_A_SEARCH):
                ids = ", ".join(f"'{run}'" for run in parents[start : start + IDS_IN_A_SEARCH])
                runs += self._client.search_runs([self._experiment], f"attributes.run_id IN ({ids})")
        runs.sort(key=lambda run: run.info.start_time)
        return [json.loads(message_to_json(run.to_proto())) for run in runs]

    def _children(self, parents: Sequence[str]) -> list[str]:
        query = sqlalchemy.select(_TAGS.c.run_uuid).where(_TAGS.c.key == PARENT_TAG, _TAGS.c.value.in_(parents))
        with self._database.connect() as connection:
            return list(connection.scalars(query))
