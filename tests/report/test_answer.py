"""The report's opening sentence in each state of a search, and the figures behind it and the ladder's section."""

import random

import pytest
from scipy import stats

from nightloop.report.answer import answer
from nightloop.report.ladder import predictions, summary
from nightloop.runs.ledger.records import InputChange, Ruling
from nightloop.runs.views.leaderboard import leaderboard
from nightloop.stats import error_of_difference, interval
from tests.report.nights import Night, ladder
from tests.support import history_of

START = (2.0, 2.01, 1.99, 2.0)
LUCKY = (1.4, 1.4, 1.41)
"""The scores on which a challenger wins. They are no part of its figure."""
MEASURED = (1.5, 1.51, 1.49)


def opening(night, baselines=None):
    history = history_of(night.save())
    rows = [row for row in leaderboard(history) if history.is_final(row.budget)]
    found = answer(history, rows, baselines or {})
    return f"{found.head}{found.rest} {found.afterword}".strip()


def test_a_measured_champion_against_the_start_and_the_best_baseline(tmp_path):
    night = Night(tmp_path).begin(*START).promote("wide", *LUCKY, *MEASURED)
    assert opening(night, {"bigram": 2.5, "ngram_cache": 1.3}) == (
        "wide won: it scores 1.500 ± 0.025 loss, 0.500 ± 0.023 better than the start (start) "
        "and 0.200 ± 0.025 worse than the best baseline (5-gram with cache); "
        "it won its test on fresh seeds, and was then measured on 3 more."
    )


def test_a_start_that_is_still_champion_is_not_called_confirmed(tmp_path):
    night = Night(tmp_path).begin(*START).run("lucky", 1.7)
    assert opening(night, {"ngram": 2.01}) == (
        "Nothing was proven better than the start, start, which scores 2.000 ± 0.025 loss, "
        "within noise of the best baseline (5-gram), at 0.010 ± 0.025 better. "
        "lucky looks better, with 1.700 loss on 1 seed, but has had no test: that may be luck."
    )


@pytest.mark.parametrize(
    ("changes", "story", "words"),
    [
        ({}, lambda night: night, "Nothing has won: this search has not begun."),
        ({}, lambda night: night.run("start", None), "Nothing has won: no trial has a score."),
        ({}, lambda night: night.run("start", 2.0), "than the start, start, which scores 2.0000 loss on 1 seed."),
        (
            {},
            lambda night: night.run("start", None).run("other", 2.0).rule("other", Ruling.FIRST),
            "Nothing was proven better than other, which leads without a test",
        ),
        ({}, lambda night: night.begin(*START).promote("wide", *LUCKY), "so these figures may flatter it."),
        ({}, lambda night: night.begin(*START).promote("wide", *LUCKY, 1.5), "about 0.5 better than the start"),
        (
            {},
            lambda night: night.ignore_the_seed().begin(*START).promote("wide", *LUCKY, *MEASURED),
            "the seed does not reach the script, so the gain may be one seed's luck.",
        ),
        ({}, lambda night: night.begin(2, 2, 2).promote("wide", 1, 1, 1), "reruns give the same scores"),
        (
            {"task": {"deterministic": True, "direction": "maximize"}},
            lambda night: night.begin(0.5).promote("wide", 0.75),
            "0.2500 better than the start (start); that is exact",
        ),
        (
            {"task": {"constraints": {"ms": {"max": 1}}}},
            lambda night: night.run("start", 2.0, metrics={"ms": 2}),
            "Nothing has won: every candidate that has a score breaks a constraint.",
        ),
        (
            {},
            lambda night: night.begin(*START).promote("wide", *LUCKY).know(input_change=InputChange(1, 7)),
            "wide won, but on other hardware or inputs",
        ),
        (
            {"final": 240, "budget": {"trial": "15s", "final": "4m"}},
            lambda night: night.run("start", 2.0, budget=15),
            "Nothing has won: no trial has a score at 4m.",
        ),
    ],
)
def test_the_sentence_claims_no_more_than_was_shown(tmp_path, changes, story, words):
    assert words in opening(story(Night(tmp_path, **changes)))


def test_the_error_of_a_difference_is_welchs_or_a_little_wider():
    rng = random.Random(0)
    for _ in range(50):
        samples = [[rng.gauss(0, spread) for _ in range(rng.randint(4, 12))] for spread in (1, rng.uniform(0.1, 5))]
        low, high = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
        ours = error_of_difference([(interval(sample), len(sample)) for sample in samples])
        assert 1 - 1e-9 <= ours / ((high - low) / 2) < 1.15  # the degrees of freedom are rounded down


def test_how_well_short_trials_predicted_long_ones(tmp_path):
    history = history_of(ladder(tmp_path, climbers=8).save())
    found = predictions(history)
    assert [(one.short, one.long, len(one.scores)) for one in found] == [(15, 240, 9), (60, 240, 8), (15, 60, 16)]
    first = found[0]
    assert first.tau == pytest.approx((first.kept - first.swapped) / 36)
    for words in (f"{first.kept} of 36 pairs", "only the ones that climbed, of 31", "champion is number 3 of 31"):
        assert words in summary(history, first)


def test_a_few_climbers_show_nothing_however_well_they_agree(tmp_path):
    history = history_of(ladder(tmp_path, climbers=1).save())
    first, *_ = predictions(history)
    assert first.swapped == 0
    assert summary(history, first).startswith("It is too early to say")
