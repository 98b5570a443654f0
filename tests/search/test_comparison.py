import random
from statistics import fmean

import pytest
import scipy.stats

from benchmarks.replay import replay
from nightloop.models.parse import parse
from nightloop.runs.config import Config
from nightloop.search import comparison
from nightloop.search.moves import Design
from tests.support import history_of, make_workspace, nightloop, report, stack

ENTRIES = [(f"depth-{depth}", Design(parse(stack(depth=depth)), {})) for depth in (1, 2, 3)]


def compared(truths, seed):
    rng, by_name = random.Random(seed), dict(zip(dict(ENTRIES), truths, strict=True))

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
    assert 0.93 <= fmean(own == {"no measurable difference"} for own in verdicts) <= 0.98


def test_the_command_leaves_the_search_alone_and_does_not_train_twice(tmp_path):
    make_workspace(tmp_path, budget={"tokens": 4000})
    (tmp_path / "narrow.json").write_text('{"d_model": 2, "forward": [{"lm_head": {}}]}')
    arguments = ("compare", "tiny.json", "narrow.json", "--seeds", "3")
    tiny, narrow = report(tmp_path, *arguments)["entries"]
    assert (tiny["seeds"], narrow["seeds"], narrow["verdict"]) == (3, 3, "worse")
    again = nightloop(tmp_path, *arguments)
    assert f"{narrow['difference']:+.4f}" in again.stdout
    assert not again.stderr.strip()
    assert not history_of(tmp_path).trials
    held_out = report(tmp_path, "compare", "tiny.json", "--seeds", "3", "--test")
    assert held_out["split"] == "test"
    assert 0 < abs(held_out["entries"][0]["score"] - tiny["score"]) < 0.3
