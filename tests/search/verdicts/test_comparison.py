import random
from dataclasses import replace
from statistics import fmean

import pytest
import scipy.stats

from benchmarks.replay import replay
from nightloop.config.loop_yaml import Config
from nightloop.models.parse import parse
from nightloop.orchestrator.engine.plan import comparison_plan, search_plan
from nightloop.rounding import format_estimate
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import State
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.verdicts import comparison
from tests.support import history_of, make_project, make_workspace, nightloop, report, stack

pytestmark = pytest.mark.slow

ENTRIES = [(f"depth-{depth}", Design(parse(stack(depth=depth)), {})) for depth in (1, 2, 3)]


def compared(truths, seed):
    rng = random.Random(seed)
    by_name = dict(zip(dict(ENTRIES), truths, strict=True))

    def score(candidate, trial):
        return by_name[candidate.name] + trial.seed % 7 + rng.gauss(0, 1)  # some seeds are harder for everyone

    *_, history = replay(
        Config(task={"kind": "lm"}), ENTRIES, None, lambda now: comparison.next_trial(5, now), score, 99
    )
    return history, comparison.results(history, ENTRIES, 0, 5)


def test_differences_are_paired_by_seed():
    history, (first, better, worse) = compared([0, -9, 9], seed=0)
    assert (first.verdict, better.verdict, worse.verdict) == (None, "better", "worse")
    paired = scipy.stats.ttest_rel(history.scores(better.candidate), history.scores(first.candidate))
    assert better.difference_interval == pytest.approx(tuple(paired.confidence_interval(0.975)))


def test_equals_show_no_measurable_difference():
    verdicts = [{entry.verdict for entry in compared([0, 0, 0], seed)[1][1:]} for seed in range(400)]
    assert 0.93 <= fmean(found == {"no measurable difference"} for found in verdicts) <= 0.98


def test_a_seed_that_the_machine_spoils_is_replaced_for_every_entry():
    history = History()
    situation = Situation(config=Config(task={"kind": "lm"}), starts=ENTRIES, moves=None, history=history, state={})
    while proposal := comparison.next_trial(3, situation):
        trial = proposal.to_trial(situation)
        history.add_proposal(proposal.candidate, trial, proposal.verdict)
        history.put_trial(replace(trial, state=State.DONE, score=9.0 if trial.id == 2 else 1.0, starved=trial.id == 2))
    assert [(entry.score, entry.seeds) for entry in comparison.results(history, ENTRIES, 0, 3)] == [(1.0, 3)] * 3


def test_a_comparison_is_named_after_the_commands_variables_and_stores_none(tmp_path):
    def ledger_with(env):
        workspace = Workspace(make_project(tmp_path, "", committed=False, task={"env": env}))
        return comparison_plan(workspace, search_plan(workspace).starts, 2, "validation", print).workspace.ledger

    variants = [{}, {"MODE": "fast", "API_KEY": "hunter2hunter2"}, {"MODE": "slow", "API_KEY": "hunter2hunter2"}]
    ledgers = [ledger_with(env) for env in variants]
    assert len(set(ledgers)) == 3
    assert ledger_with(dict(reversed(variants[1].items()))) == ledgers[1]
    assert "hunter2" not in str(ledgers)


def test_the_command_leaves_the_search_alone_and_does_not_train_twice(tmp_path):
    make_workspace(tmp_path, budget={"tokens": 4000})
    (tmp_path / "narrow.json").write_text('{"d_model": 2, "forward": [{"lm_head": {}}]}')
    arguments = ("compare", "tiny.json", "narrow.json", "--seeds", "3", "--tune", "2")
    tiny, narrow = report(tmp_path, *arguments)["entries"]
    assert (tiny["seeds"], narrow["seeds"], narrow["verdict"]) == (3, 3, "worse")
    again = nightloop(tmp_path, *arguments)
    assert format_estimate(narrow["difference"], narrow["difference_interval"], sign="+") in again.stdout
    assert not again.stderr.strip()
    assert not history_of(tmp_path).trials
