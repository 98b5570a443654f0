"""What the tests of the mirror share."""

import json
import math

from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.mirror.client import load_mlflow, tracking_uri
from nightloop.runs.mirror.trials import Mirror
from nightloop.runs.workspace import Workspace


def mirror(folder):
    workspace = Workspace(folder)
    with open_ledger(workspace.ledger) as ledger:
        return Mirror(workspace, ledger).catch_up()


def client_of(folder):
    return load_mlflow()(tracking_uri(Workspace(folder)))


def runs_of(folder, kind=None):
    client = client_of(folder)
    experiment = client.get_experiment_by_name(Workspace(folder).config.name)
    runs = client.search_runs([experiment.experiment_id], f"tags.kind = '{kind}'" if kind else "")
    return sorted(runs, key=lambda run: run.info.start_time)


def table_of(folder):
    """The runs that the saved view lists, in its order."""
    client = client_of(folder)
    experiment = client.get_experiment_by_name(Workspace(folder).config.name)
    [view] = [json.loads(value) for key, value in experiment.tags.items() if "sharedViewState" in key]
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    return client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[order])


def figures(run):
    """Its metrics, but for those that were taken away: a server can only make them NaN."""
    return {key: value for key, value in run.data.metrics.items() if not math.isnan(value)}


def assert_standings(folder, cli):
    """MLflow's table is the leaderboard, each trial is beneath its candidate, and only the champion is marked."""
    rows = json.loads(cli(folder, "leaderboard", "--json"))
    table = table_of(folder)
    assert [run.data.tags["candidate"] for run in table[: len(rows)]] == [row["candidate"] for row in rows]
    for run, row in zip(table, rows, strict=False):
        found = figures(run)
        assert [value for key, value in found.items() if "mean" in key] == [row["score"]]
        assert found["seeds"] == row["seeds"]
        assert run.info.run_name == ("★ " if row["champion"] else "") + row["name"]
        if "mean" in found:
            assert [found.get("low"), found.get("high")] == (row["interval"] or [None, None])
            assert ("interval" in run.data.tags) == bool(row["interval"])
        if not row["champion"]:
            assert run.data.tags["standing"] == (row["standing"] or "untested")

    by_candidate = {run.data.tags["candidate"]: run for run in table}
    assert len(by_candidate) == len(table)
    champions = {row["candidate"] for row in rows if row["champion"]}
    for run in runs_of(folder):
        tags = run.data.tags
        candidate = by_candidate[tags["candidate"]]
        assert run.info.status != "RUNNING"
        assert (tags["standing"] == "champion") == (tags["candidate"] in champions)
        assert tags["standing"] == candidate.data.tags["standing"]
        if tags["kind"] == "trial":
            assert tags["mlflow.parentRunId"] == candidate.info.run_id
