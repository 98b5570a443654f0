"""The tuner and an agent share the trials by what pays."""

import math
import time

from benchmarks.ideas import rulings
from nightloop.runs.ledger.records import Role, Ruling
from nightloop.search.verdicts.submissions import waiting
from nightloop.training.job import Outcome
from tests.fake_search import FormulaWorker, engine_of, landscape
from tests.search.verdicts.simulated import Simulated
from tests.support import make_workspace

RATE = {"lr": {"low": 1e-4, "high": 1e-1, "log": True}}


def tuned_search(ideas):
    """`ideas` gives each piece of code its level and its best rate. The start's rate is its best."""

    def score(candidate, trial, luck):
        level, best_rate = ideas.get(candidate.setting_id, (0, 0.003))
        return level + 40 * math.log10(candidate.params["lr"] / best_rate) ** 2 + luck

    search = Simulated(score, space=RATE, start={"lr": 0.003}, tuner="auto")
    search.agent_is_active = True
    return search


def test_a_flat_tuner_rests_while_an_agent_is_at_work_and_goes_on_when_it_is_not():
    search = tuned_search({})
    assert len(search.run(200).candidates) == 1 + 12
    search.agent_is_active = False
    assert len(search.run(60).trials) == 60


def test_a_tuner_that_pays_gets_its_turn_in_a_long_queue():
    search = tuned_search({"start": (0, 0.03)} | {f"idea{number}": (20, 0.03) for number in range(90)})
    search.run(stop_at=1)
    for number in range(90):
        search.submit(f"idea{number}", lr=0.003)
    history = search.run(stop_at=70)
    assert waiting(history)
    assert 0.015 < history.champion().params["lr"] < 0.06
    assert search.roles().count(Role.SUBMIT) > 30


def test_a_near_miss_is_retuned_and_wins_at_its_own_rate_and_a_clear_loser_is_not():
    search = tuned_search({"loser": (500, 0.003), "shifted": (-11, 0.01)})
    search.run(200)
    assert search.judge("loser")[0] is Ruling.WORSE
    assert not search.run(200).trials_by_proposer["retune"]
    assert search.judge("shifted")[0] is Ruling.TIE
    champion = search.run(200).champion()
    assert (champion.setting_id, 0.006 < champion.params["lr"] < 0.016) == ("shifted", True)
    assert search.history.trials_by_proposer["retune"] <= 3


def test_most_ideas_cost_one_trial_and_few_gains_are_lost():
    """A sample of `benchmarks.ideas`, with room for its smallness."""
    counts = rulings("Gaussian", 15, harmful=1)
    assert counts["judged"] / 15 > 36
    assert counts["gains better"] > 0.88 * counts["gains"]
    assert not counts["others better"]


def test_the_clock_stands_still_while_the_workers_wait_for_the_agent(tmp_path):
    make_workspace(tmp_path, space={"train.lr": {"low": 1e-3, "high": 0.1}}, search={"strategy": "random"})
    workers = [FormulaWorker(lambda job: Outcome(landscape(job).state, 2 + job.seed % 2 / 100), "abacus")]
    with engine_of(tmp_path, seconds=3600) as engine:
        engine.agent_is_active = True
        while engine.stop_reason() is None:
            engine.turn(workers)
        resting = (engine.elapsed, len(engine.history.trials))
        time.sleep(0.01)
        engine.turn(workers)
        assert (engine.elapsed, len(engine.history.trials)) == resting

        engine.agent_is_active = False
        engine.turn(workers)
        assert engine.elapsed > resting[0]
        assert len(engine.history.trials) > resting[1]
