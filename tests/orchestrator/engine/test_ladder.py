"""The engine with trials of unequal length. It is real, and only the scores and the clock are not."""

import json
import math
import random
import time
from dataclasses import replace
from itertools import count

import pytest
import yaml

from nightloop.errors import InputError
from nightloop.hooks.rounds import has_champion
from nightloop.orchestrator.commands.importing.other_search import read_ledger
from nightloop.orchestrator.engine.plan import comparison_plan, search_plan
from nightloop.runs.ledger.records import Point, Role, Ruling, State
from nightloop.runs.views.leaderboard import Standing, leaderboard
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.training.job import Outcome
from tests.fake_search import FormulaWorker, engine_of, landscape, really, search, story
from tests.support import history_of, make_project, make_workspace, stack

SHORT, FINAL = 2000, 32000
TIMED = {"tokens": None, "trial": 15, "final": 240}
RATES = {"train.lr": {"low": 1e-3, "high": 3e-2, "log": True}}


def longer_is_better(job):
    outcome = landscape(job, best_rate=0.002)
    return replace(outcome, score=outcome.score - 0.1 * math.log(job.budget.tokens or job.budget.seconds))


def ladder(folder, **budget):
    return make_workspace(folder, budget=budget, space=RATES, search={"strategy": "random"})


def set_final(folder, tokens):
    config = yaml.safe_load((folder / "loop.yaml").read_text())
    config["budget"]["final_tokens"] = tokens
    (folder / "loop.yaml").write_text(yaml.safe_dump(config))


def rungs_of(history):
    return [trial.budget for trial in history.trials.values()]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = ladder(tmp_path_factory.mktemp("ladder"), final_tokens=FINAL)
    return folder, search(folder, 50, longer_is_better).history


def test_a_ladder_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path, unbroken):
    _, whole = unbroken
    ladder(tmp_path, final_tokens=FINAL)
    turns = random.Random(0)
    while (resumed := search(tmp_path, 50, longer_is_better, turns=turns.randint(4, 12)).history).finished < 50:
        pass
    resumed = search(tmp_path, 50, longer_is_better).history
    assert (story(resumed), rungs_of(resumed), resumed.verdicts) == (story(whole), rungs_of(whole), whole.verdicts)
    assert len(whole.rungs) == 3


def test_every_view_names_the_rung_and_only_the_final_one_is_judged(unbroken, cli):
    folder, history = unbroken
    assert [trial["budget"] for trial in json.loads(cli(folder, "trials", "--json"))] == rungs_of(history)
    rows = json.loads(cli(folder, "leaderboard", "--top", "99", "--json"))
    budgets = [row["budget"] for row in rows]
    assert budgets == sorted(budgets, reverse=True)
    assert (rows[0]["champion"], budgets[0], budgets[-1]) == (True, FINAL, SHORT)
    assert {trial.budget for trial in history.trials.values() if trial.proposer == Role.VERDICT} <= {FINAL}
    assert {verdict.budget for verdict in history.verdicts} == {FINAL}
    assert "32,000 tokens" in cli(folder, "status")
    assert "32,000 tokens" in cli(folder, "brief")


def test_another_search_imports_one_rung(unbroken):
    folder, history = unbroken
    source = read_ledger(Workspace(folder).ledger, "ladder")
    short = rungs_of(history).count(SHORT)
    assert (len(source.records), dict(source.left_out)) == (short, {"had another budget than most": 50 - short})


def test_a_comparison_at_another_final_budget_is_another_comparison(tmp_path, unbroken):
    entries = [("champion", Design.of(unbroken[1].champion()))]
    names = set()
    for final in (None, FINAL, 2 * FINAL):
        plan = comparison_plan(Workspace(ladder(tmp_path, final_tokens=final)), entries, 2, "test", print)
        names.add(plan.workspace.config.name)
    assert len(names) == 3


def test_the_test_score_of_a_ladder_is_measured_at_its_final_budget(tmp_path, monkeypatch):
    workspace = Workspace(ladder(tmp_path, final_tokens=FINAL))
    plan = comparison_plan(workspace, search_plan(workspace).starts, 2, "test", print)
    monkeypatch.setattr("tests.fake_search.Workspace", lambda folder: plan.workspace)
    monkeypatch.setattr("tests.fake_search.search_plan", lambda workspace: plan)
    assert rungs_of(search(tmp_path, formula=longer_is_better).history) == [FINAL, FINAL]


def test_a_search_keeps_its_history_when_a_final_budget_is_added_raised_and_removed(tmp_path):
    flat = search(ladder(tmp_path), 20, longer_is_better).history
    ledger = str(Workspace(tmp_path).ledger)
    assert flat.promotions and has_champion(ledger)

    set_final(tmp_path, FINAL)
    with engine_of(tmp_path) as engine:
        assert engine.history.champion() is None and not has_champion(ledger)
        assert {row.standing for row in leaderboard(engine.history)} == {Standing.OTHER_BUDGET}
    for final, trials in ((FINAL, 50), (4 * FINAL, 80)):
        set_final(tmp_path, final)
        history = search(tmp_path, trials, longer_is_better).history
        assert (history.champion_verdict.budget, leaderboard(history)[0].budget) == (final, final)
        assert has_champion(ledger)
    assert history.at(FINAL).scores(flat.champion().id)
    assert story(history)[:20] == story(flat)
    assert history.verdicts[: flat.rulings] == [replace(one, budget=SHORT) for one in flat.verdicts[: flat.rulings]]

    set_final(tmp_path, None)
    with engine_of(tmp_path) as engine:
        assert engine.history.champion() == flat.champion()
    assert set(rungs_of(search(tmp_path, 90, longer_is_better).history)[80:]) == {SHORT}


def test_an_idea_that_lost_at_the_short_budget_is_judged_again_at_a_new_final_one(tmp_path, cli):
    def slow_starter(job):
        outcome = longer_is_better(job)
        handicap = 0.1 if job.budget.tokens < FINAL else -0.1
        return replace(outcome, score=outcome.score + handicap) if job.params["train.lr"] == 0.01001 else outcome

    make_workspace(tmp_path, space={"train.lr": [0.01, 0.01001]}, search={"strategy": "none"})
    idea = ("submit", "--set", "train.lr=0.01001")
    search(tmp_path, formula=slow_starter)
    cli(tmp_path, *idea)
    search(tmp_path, formula=slow_starter)
    assert "repeat" in cli(tmp_path, *idea)
    set_final(tmp_path, FINAL)
    assert "repeat" not in cli(tmp_path, *idea)
    assert search(tmp_path, formula=slow_starter).history.champion().params["train.lr"] == 0.01001


@pytest.mark.parametrize(("advantage", "champion"), [(0.3, "late"), (-3.0, "tiny")])
def test_a_start_that_is_added_later_may_become_champion_without_a_tuner(tmp_path, advantage, champion):
    def by_width(job):
        outcome = longer_is_better(job)
        return replace(outcome, score=outcome.score - advantage) if job.model["d_model"] == 48 else outcome

    options = {"budget": {"final_tokens": FINAL}, "search": {"strategy": "none"}}
    search(make_workspace(tmp_path, **options), formula=by_width)
    (tmp_path / "late.json").write_text(json.dumps(stack(depth=1, d_model=48)))
    make_workspace(tmp_path, task={"start": ["tiny.json", "late.json"]}, **options)
    engine = search(tmp_path, formula=by_width)
    assert engine.metadata.stopped == "the proposers have nothing new to try"
    assert engine.history.champion().name == champion


def test_an_open_verdict_is_given_up_when_the_final_budget_changes(tmp_path):
    ladder(tmp_path)
    trials = 1
    while not search(tmp_path, formula=longer_is_better, turns=3).history.open_verdict:
        trials += 1
        assert trials < 30
    set_final(tmp_path, FINAL)
    with engine_of(tmp_path) as engine:
        last = engine.history.verdicts[-1]
    assert (last.ruling, last.void, last.budget) == (Ruling.FAILED, True, SHORT)


class Night:
    """Two workers on a clock that jumps from the end of one trial to the next. A trial takes 2 s beyond its budget."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "time", lambda: self.now)

    def run(self, folder, seconds, until=lambda history: False, formula=longer_is_better):
        workers = [BudgetedWorker(self, formula) for _ in range(2)]
        with engine_of(folder, seconds=seconds) as engine:
            while (reason := engine.stop_reason()) is None and not until(engine.history):
                engine.turn(workers)
                self.now = min([worker.ends for worker in workers if not worker.idle], default=self.now)
            engine.close(reason or "it was interrupted")
        return engine, reason


class BudgetedWorker(FormulaWorker):
    def __init__(self, night, formula):
        super().__init__(formula, "abacus")
        self.ends = 0.0
        self._night = night

    def launch(self, trial, job):
        super().launch(trial, job)
        self.ends = self._night.now + job.budget.seconds + 2

    def poll(self):
        return super().poll() if self._night.now >= self.ends else None


@pytest.mark.parametrize("seconds", [200, 600, 1800])
def test_the_time_is_used_and_no_trial_is_cut_off(tmp_path, monkeypatch, seconds):
    engine, reason = Night(monkeypatch).run(ladder(tmp_path, **TIMED), seconds)
    history = engine.history
    assert reason.startswith("no further trial fits")
    assert engine.elapsed <= seconds + 2
    assert sum(trial.budget + 2 for trial in history.trials_in(State.DONE)) > 0.8 * 2 * seconds
    assert (history.champion_verdict is not None) == (seconds > 240)


@pytest.mark.parametrize(
    ("total", "words"),
    [("8h", "kept for the closing verdict"), ("10m", "no room for a test"), ("3m", "they make no champion")],
)
def test_status_says_what_the_limit_affords(tmp_path, cli, total, words):
    assert words in " ".join(cli(ladder(tmp_path, **TIMED, total=total), "status").split())


def test_an_interrupted_final_trial_waits_for_a_run_that_has_time_for_it(tmp_path, monkeypatch):
    def final_is_running(history):
        return any(trial.budget == 240 for trial in history.trials_in(State.RUNNING))

    night = Night(monkeypatch)
    engine, _ = night.run(ladder(tmp_path, **TIMED), 3600, until=final_is_running)
    waiting = next(trial.id for trial in engine.history.trials_in(State.QUEUED) if trial.budget == 240)
    brief, _ = night.run(tmp_path, engine.elapsed + 100)
    assert brief.history.trials[waiting].state is State.QUEUED
    assert brief.history.finished >= engine.history.finished + 4
    longer, _ = night.run(tmp_path, history_seconds(tmp_path) + 300)
    assert longer.history.trials[waiting].state is State.DONE


def test_a_final_trial_that_is_lost_too_late_to_run_again_holds_up_no_crowning(tmp_path, monkeypatch):
    finals = count()

    def second_final_is_lost(job):
        if job.budget.seconds == 240 and next(finals) >= 1:
            return Outcome(State.FAILED, reason="starved of CPU", machine_fault=True)
        return longer_is_better(job)

    engine, _ = Night(monkeypatch).run(ladder(tmp_path, **TIMED), 600, formula=second_final_is_lost)
    assert [trial for trial in engine.history.trials_in(State.QUEUED) if trial.budget == 240]
    assert engine.history.champion_verdict


def grid(folder):
    space = {"train.lr": [0.002, 0.004, 0.01]}
    return make_workspace(folder, budget={"final_tokens": 4 * SHORT}, space=space, search={"strategy": "grid"})


def test_a_night_too_short_for_a_test_names_a_champion_when_nothing_is_left_to_try(tmp_path):
    engine = search(grid(tmp_path), 30, longer_is_better)
    assert engine.metadata.stopped == "the proposers have nothing new to try"
    assert engine.history.candidates[engine.history.champion_verdict.challenger].params["train.lr"] == 0.002


def test_a_point_whose_short_trial_was_lost_runs_again(tmp_path):
    def loses_the_best_point_once(job):
        if (job.params["train.lr"], job.seed, job.budget.tokens) == (0.002, 0, SHORT):
            return Outcome(State.FAILED, reason="the worker died", machine_fault=True)
        return longer_is_better(job)

    history = search(grid(tmp_path), 30, loses_the_best_point_once).history
    assert [trial.budget for trial in history.trials.values() if trial.proposer == Role.RETRY] == [SHORT]
    assert history.champion().params["train.lr"] == 0.002


def test_a_trial_that_was_queued_before_there_was_any_budget_is_a_short_one(tmp_path):
    task = {"run": ["python", "train.py"], "deterministic": True}
    script = "import os; os.getenv('NIGHTLOOP_BUDGET_S')"
    search(make_project(tmp_path, script, task=task, budget={"trial": None}), turns=1)
    assert rungs_of(history_of(tmp_path)) == [None]
    make_project(tmp_path, script, task=task, budget={"trial": 100, "final": 400})
    history = search(tmp_path, 2, lambda job: Outcome(State.DONE, job.budget.seconds)).history
    assert [(trial.budget, trial.score) for trial in history.trials.values()] == [(100, 100), (400, 400)]


def history_seconds(folder):
    with engine_of(folder) as engine:
        return engine.elapsed


def test_a_command_is_told_its_own_rung_and_has_a_grace_to_match(tmp_path):
    script = "import os, sys; print('loss:', float(sys.argv[1]) + float(os.environ['NIGHTLOOP_BUDGET_S']))"
    task = {"run": ["python", "train.py", "{budget}"], "deterministic": True}
    graces = {}

    def run(job):
        graces[job.budget.seconds] = job.grace
        return really(job)

    search(make_project(tmp_path, script, task=task, budget={"trial": 100, "final": 400}), 2, run)
    assert [(trial.budget, trial.score) for trial in history_of(tmp_path).trials.values()] == [(100, 200), (400, 800)]
    assert graces == {100: 25, 400: 100}


def test_curves_are_compared_only_within_a_rung(tmp_path):
    lengths = set()

    def run(job):
        if job.pruning:
            lengths.add((job.budget.seconds, job.pruning.length))
        score = job.params["x"] + 1 / job.budget.seconds
        curve = [Point(epoch, epoch, score + 1 / (epoch + 1)) for epoch in range(int(job.budget.seconds))]
        return Outcome(State.DONE, score, curve=curve, curve_source="stdout")

    task = {"run": ["python", "train.py", "{budget}", "{x}"], "deterministic": True}
    options = {"space": {"x": {"low": 0.0, "high": 1.0}}, "search": {"strategy": "random", "prune": True}}
    make_project(tmp_path, "import sys", task=task, budget={"trial": 20, "final": 80}, **options)
    assert search(tmp_path, 16, run).history.rungs == [20, 80]
    assert lengths == {(20, 20)}


def test_a_command_that_cannot_know_its_rung_is_refused(tmp_path):
    make_project(tmp_path, "print('loss: 1')", budget={"trial": 100})
    search(tmp_path, 1, lambda job: Outcome(State.DONE, 1.0))
    make_project(tmp_path, "print('loss: 1')", budget={"trial": 100, "final": 400})
    with pytest.raises(InputError, match=r"budget\.final.*nothing reads a trial's budget"):
        search(tmp_path, 2)
    assert history_of(tmp_path).champion_verdict
