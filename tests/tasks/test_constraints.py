"""`task.constraints` and the metrics that they bound, from loop.yaml to every view."""

import csv
import io
import json
from dataclasses import replace

import pytest

from nightloop.api import Search
from nightloop.config.constraints import MOST_METRICS, Constraint
from nightloop.errors import InputError
from nightloop.models.parse import parse
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.ledger.excerpts import ranked_candidates
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import State
from nightloop.runs.workspace import Workspace
from nightloop.training.job import Outcome
from nightloop.training.sizes import sizes_of_setting
from tests.fake_search import really, search
from tests.support import make_project, make_workspace, stack

SCRIPT = """
import sys
width = int(sys.argv[1].partition("=")[2])
print(f"width: {width}")
print(f"loss: {1 / width}, latency_ms: {10 * width}")
"""


def project(folder, constraints, script=SCRIPT):
    task = {"constraints": constraints, "deterministic": True}
    return make_project(folder, script, task=task, space={"width": [1, 2, 4]}, search={"strategy": "grid"})


def by_formula(job):
    width = job.params["width"]
    return Outcome(State.DONE, score=1 / width, metrics={"latency_ms": 10 * width})


def test_the_champion_keeps_the_constraint_in_every_view(tmp_path, cli):
    search(project(tmp_path, {"latency_ms": {"max": 20}}), formula=really)
    rows = json.loads(cli(tmp_path, "leaderboard", "--json"))
    assert [(row["score"], row["metrics"], row["champion"]) for row in rows] == [
        (0.5, {"latency_ms": 20}, True),
        (1, {"latency_ms": 10}, False),
        (0.25, {"latency_ms": 40}, False),
    ]
    assert (rows[2]["standing"], rows[2]["breach"]) == ("infeasible", "latency_ms is 40, over the maximum of 20")
    sheet = csv.DictReader(io.StringIO(cli(tmp_path, "leaderboard", "--csv")))
    assert [float(row["metrics.latency_ms"]) for row in sheet] == [20, 10, 40]
    trials = json.loads(cli(tmp_path, "trials", "--json"))
    assert [trial["metrics"] for trial in trials] == [trial.metrics for trial in Search(tmp_path).trials()]
    assert "latency_ms at most 20" in cli(tmp_path, "status")
    assert "latency_ms 20" in cli(tmp_path, "show", "champion")
    assert "infeasible" in cli(tmp_path, "leaderboard")


def test_a_changed_constraint_judges_the_earlier_trials_again(tmp_path, cli):
    def champion_under(constraints):
        champion = search(project(tmp_path, constraints), formula=by_formula).history.champion()
        return champion and champion.params["width"]

    assert champion_under({}) == 4
    assert champion_under({"latency_ms": {"max": 20}}) == 2
    assert champion_under({"latency_ms": {"max": 5}}) is None
    assert "No candidate so far keeps" in cli(tmp_path, "status")
    assert champion_under({"loss": {"min": 0.75}}) == 1
    assert champion_under({}) == 4
    with pytest.raises(InputError, match=r"latency: no trial of test has reported it: there is `latency_ms`"):
        champion_under({"latency": {"max": 20}})


def test_a_metric_that_never_comes_fails_its_trials_and_can_be_mended(tmp_path):
    history = search(project(tmp_path, {"memory": {"max": 3}}), 1, really).history
    assert history.trials[1].state is State.FAILED
    assert "bounds `memory`" in history.trials[1].reason
    assert "there is `latency_ms`" in history.trials[1].reason
    mended = project(tmp_path, {"memory": {"max": 3}}, script=f"{SCRIPT}print('memory 2')")
    assert search(mended, 2, really).history.champion()


def test_a_result_file_outranks_what_is_printed(tmp_path):
    script = """
    print("size: 1, f1: 0.5")
    open("out.yaml", "w").write("loss: 1\\nsize: 2\\ntime:\\n  fit: 3\\n")
    """
    history = search(make_project(tmp_path, script, task={"result": "out.yaml"}), 1, really).history
    assert history.trials[1].metrics == {"size": 2, "time.fit": 3, "f1": 0.5}


def test_what_is_stored_is_bounded_and_has_what_is_constrained(tmp_path):
    metrics = {"nan": float("nan"), "x" * 101: 1} | {f"m{number}": number for number in range(100)}
    folder = project(tmp_path, {"m99": {"max": 99}})
    trial = search(folder, 1, lambda job: Outcome(State.DONE, score=1, metrics=metrics)).history.trials[1]
    assert list(trial.metrics) == ["m99", *(f"m{number}" for number in range(MOST_METRICS - 1))]


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"parameters": 5}, "is not a mapping"),
        ({"parameters": {}}, "no bound"),
        ({"parameters": {"maximum": 5}}, "Did you mean max"),
        ({"parameters": {"min": 2, "max": 1}}, "above `max`"),
        ({"parameters": {"max": "5m"}}, "valid number"),
        ({"params": {"max": 5}}, "Did you mean parameters"),
        ({"parameters": {"max": 5}}, "no start candidate keeps them"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_line(tmp_path, constraints, message):
    with pytest.raises(InputError, match=rf"loop\.yaml.*task\.constraints.*{message}"):
        search_plan(Workspace(make_workspace(tmp_path, task={"constraints": constraints})))


def test_the_mean_of_values_on_the_bound_keeps_it():
    assert Constraint(metric="x", max=0.1).is_kept_by(sum([0.1] * 3) / 3)
    assert not Constraint(metric="x", max=0.1).is_kept_by(0.1000001)


def test_a_memory_cannot_hide_from_a_bound_on_the_parameters(tmp_path, cli):
    from nightloop.models.compiler import build

    task = {"start": ["recall"], "constraints": {"parameters": {"max": "1M"}}}
    plan = search_plan(Workspace(make_workspace(tmp_path, task=task)))
    [(_, design)] = plan.starts
    assert design.setting.root["recall"] == 8
    assert sum(tensor.numel() for tensor in build(design.setting).state_dict().values()) <= 10**6

    with_memory = stack(recall=4, memory_rows=2**17)
    assert not plan.moves.keeps_constraints(replace(design, setting=parse(with_memory)))
    (tmp_path / "large.json").write_text(json.dumps(with_memory))
    with pytest.raises(InputError, match="if the entries of recall's memory are counted"):
        cli(tmp_path, "submit", "large.json")


def test_starts_are_narrowed_and_no_trial_is_spent_on_a_model_that_is_too_large(tmp_path, cli):
    from nightloop.models.compiler import build

    task = {"start": ["llama", "rnn", "over-encoding"], "constraints": {"parameters": {"max": "0.1M"}}}
    starts = dict(search_plan(Workspace(make_workspace(tmp_path, task=task))).starts)
    assert list(starts)[:2] == ["llama-d32", "rnn"]
    for design in starts.values():
        assert sum(weight.numel() for weight in build(design.setting).parameters()) <= 100_000

    (tmp_path / "wide.json").write_text(json.dumps(stack(depth=2, d_model=256)))
    with pytest.raises(InputError, match="Rejected: parameters is 635,136, over the maximum of 100,000"):
        cli(tmp_path, "submit", "wide.json")


def test_a_new_bound_on_the_parameters_unseats_a_champion_whose_memory_breaks_it(tmp_path):
    def the_memory_helps(job):
        sizes = sizes_of_setting(parse(job.model), 31)
        return Outcome(State.DONE, score=1.0 if "memory_entries" in sizes else 2.0, metrics=sizes)

    def champion_under(constraints):
        task = {"start": ["memory.json", "tiny.json"], "constraints": constraints}
        make_workspace(tmp_path, task=task, search={"strategy": "none"})
        return search(tmp_path, formula=the_memory_helps).history.champion()

    (tmp_path / "memory.json").write_text(json.dumps(stack(recall=4, memory_rows=4096)))
    with_memory = champion_under({})
    assert with_memory.name == "memory"
    assert "memory_rows" not in champion_under({"parameters": {"max": "100k"}}).setting
    with open_ledger(Workspace(tmp_path).ledger) as ledger:
        assert ranked_candidates(ledger._db, ledger.metadata())[-1] == with_memory.id
