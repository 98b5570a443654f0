"""What a test may expect of the noise in its gains.

That is settled by the trials before the test, and none of them is in one of its pairs.
"""

import math
from statistics import fmean

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Trial, Verdict
from nightloop.search.verdicts.champion import RECENT_TRIALS
from nightloop.search.verdicts.evidence import NO_PRIOR, Prior
from nightloop.search.verdicts.noise import Losses, last_rerun, noise_in

MOST_DEGREES = 4
"""However well the others' noise is known, a challenger's may differ. So it counts as no more than so many pairs."""
FAR_OUT = 5.0
"""A challenger that has been so many standard deviations from the champion may be far noisier, and gets no prior."""


def prior_of(history: History, verdict: Verdict) -> Prior:
    """The prior for the verdict's test."""
    assert verdict.champion
    test_trials = [trial for trial in history.final_trials(verdict.challenger) if trial.seed in verdict.seeds]
    if not test_trials:
        return NO_PRIOR
    first = test_trials[0]
    earlier = {candidate: _losses_before(history, candidate, first) for candidate in last_rerun(history, first.id)}
    challenger = _losses_before(history, verdict.challenger, first)
    champion = _losses_before(history, verdict.champion, first)

    cannot_be_lent = {seed: loss for seed, loss in champion.items() if seed in challenger}
    others = [losses for candidate, losses in earlier.items() if candidate != verdict.champion]
    noise = noise_in(history, cannot_be_lent, others)
    if not (noise.deviation and champion):
        return NO_PRIOR

    level = fmean(list(champion.values())[-RECENT_TRIALS:])
    for seed, loss in challenger.items():
        reference = champion.get(seed, level) if noise.by_seed else level
        if abs(loss - reference) > FAR_OUT * noise.deviation:
            return NO_PRIOR
    # Successive gaps share their scores, and are worth about half as many degrees of freedom.
    return Prior(deviation=math.sqrt(2) * noise.deviation, degrees=min(noise.gaps // 2, MOST_DEGREES))


def _losses_before(history: History, candidate: str, first: Trial) -> Losses:
    trials = [trial for trial in history.comparable_trials(candidate) if trial.id < first.id and trial.sound]
    return dict(zip((trial.seed for trial in trials), history.losses(trials), strict=True))
