"""Which trials are stopped early, and what becomes of them."""

import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Point, Role, State, Trial
from nightloop.search.pruning import pruning_for
from nightloop.tasks.command.reports import Reports
from tests.fake_search import really, search
from tests.support import make_project

EPOCHS = 12


def points(values):
    return [Point(step, 0.0, value) for step, value in enumerate(values) if math.isfinite(value)]


def falling(level):
    return [level + 1 / epoch for epoch in range(1, EPOCHS + 1)]


class Night:
    """A history of finished trials with these curves."""

    def __init__(self, *curves, sign=1, constraints=()):
        self.history = History(objective=Objective(maximize=sign < 0, constraints=constraints))
        self._sign = sign
        self._curves = {}
        for values in curves:
            self.finish(values)

    def finish(self, values, **metrics):
        trial = self.queue()
        self._curves[trial.id] = points(self._sign * value for value in values)
        score = self._sign * values[-1]
        self.history.put_trial(replace(trial, state=State.DONE, score=score, curve_source="output", metrics=metrics))

    def queue(self, proposer="random", code="code"):
        number = len(self.history.trials) + 1
        trial = Trial(number, str(number), 0, proposer)
        self.history.add_proposal(Candidate(str(number), "", code, {}, {}, 0, proposer, None, ""), trial, None)
        return trial

    def stop(self, values, **options):
        """After how many values a new trial is stopped, and with what estimate."""
        pruning = pruning_for(self.history, self.queue(**options), lambda trial: self._curves[trial.id])
        for steps in range(1, len(values) + 1) if pruning else ():
            estimate = pruning.estimate_if_hopeless(points(self._sign * value for value in values[:steps]), steps)
            if estimate is not None:
                return steps, estimate
        return None


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_best_third_goes_on(sign):
    night = Night(*map(falling, range(6)), sign=sign)
    assert night.stop(falling(1)) is None
    assert night.stop(falling(1.5)) == (2, pytest.approx(sign * falling(0.75)[-1]))


def test_a_trial_that_stalls_or_diverges_is_stopped_at_a_later_checkpoint():
    night = Night(falling(0))
    assert night.stop([0.4] * EPOCHS)[0] == night.stop([1, 0.5, *[math.nan] * 10])[0] == 4
    assert night.stop([math.nan] * EPOCHS) == (2, math.inf)


def test_neither_the_first_value_nor_one_bad_epoch_decides():
    assert Night(falling(0)).stop([9, 0.4, 0.2, 9, *falling(-1)[4:]]) is None


def test_a_leader_that_started_slowly_makes_room_for_its_like():
    slow = [5] * 9 + [0, 0, 0]
    assert Night(*[falling(1)] * 5, slow).stop(slow) is None


def test_a_trial_whose_pace_would_catch_the_leader_goes_on():
    steep = [3 - 0.9 * math.log2(epoch) for epoch in range(1, EPOCHS + 1)]
    night = Night(*[falling(0)] * 5)
    assert night.stop(steep, proposer="gp") is None
    assert night.stop([loss + 3 for loss in steep], proposer="gp")[0] == 2


def test_the_infeasible_set_no_bar():
    night = Night(constraints=(Constraint(metric="size", max=1),))
    for _ in range(5):
        night.finish(falling(0), size=2)
    assert night.stop(falling(9)) is None
    night.finish(falling(3), size=1)
    assert night.stop(falling(2)) is None


@pytest.mark.parametrize("options", [*({"proposer": role} for role in Role), {"code": "other"}])
def test_no_rerun_start_submission_or_other_code_is_pruned(options):
    assert Night(falling(0)).stop(falling(9), **options) is None


SCRIPT = """
import json, sys, time
level = float(sys.argv[1].partition("=")[2])
{opening}
for epoch in range(1, 13):
    loss = level + 1 / epoch
    {report}
    if level == 5 and epoch == 4:
        time.sleep(120)
"""
PLACES = {
    "output": ("", "print(f'epoch {epoch} loss: {loss}')", {}),
    "errors": ("", "print(f'epoch {epoch} loss: {loss}', file=sys.stderr)", {}),
    "result": (
        "file = open('log.csv', 'w'); print('epoch,loss', file=file)",
        "print(f'{epoch},{loss}', file=file, flush=True)",
        {"result": "*.csv"},
    ),
    "wandb": ("import wandb; wandb.init()", "wandb.log({'loss': loss, 'cost': {'ms': 3}})", {"wandb": True}),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_real_program_is_stopped_wherever_it_reports(tmp_path, cli, monkeypatch, place):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # the Python that has wandb
    opening, report, task = PLACES[place]
    script = SCRIPT.format(opening=opening, report=report)
    options = {"space": {"level": [1, 5]}, "search": {"strategy": "grid", "prune": True}}
    history = search(make_project(tmp_path, script, task=task, **options), 2, really).history
    whole, stopped = history.trials.values()
    assert (whole.state, stopped.state, stopped.curve_source) == (State.DONE, State.PRUNED, place), stopped.reason
    assert whole.metrics == ({"cost.ms": 3} if place == "wandb" else {})
    assert stopped.estimate == pytest.approx(3 + 1 / 12)
    assert not (stopped.at_fault or stopped.spoiled)
    assert [row["params"] for row in json.loads(cli(tmp_path, "leaderboard", "--json"))] == [{"level": 1}]


def test_a_program_that_is_stopped_while_it_rewrites_its_file_is_still_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(Reports, "curve_so_far", lambda *arguments: (points(falling(5)[:4]), 4))
    whole_curve = Reports.curve
    monkeypatch.setattr(Reports, "curve", lambda own: ("result", []) if own._job.pruning else whole_curve(own))
    opening, report, task = PLACES["result"]
    options = {"space": {"level": [1, 5]}, "search": {"strategy": "grid", "prune": True}}
    project = make_project(tmp_path, SCRIPT.format(opening=opening, report=report), task=task, **options)
    assert search(project, 2, really).history.trials[2].pruned
