"""How far scores differ by luck alone, as the latest reruns show it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import CONFIRMING
from nightloop.search.verdicts.accounts import latest_trials

NOISE_SAMPLES = 16
"""From how many of the candidates that were last rerun the noise is estimated."""
LOOK_BACK = 256
"""How many trials back, and how far down the ranking, anything is looked for."""
GAPS_TO_KNOW = 4
"""From so many gaps between scores on, the estimate is good enough to turn a candidate away."""
PAIRING_PAYS = 0.5
"""Candidates are compared seed by seed if that leaves no more than this share of the noise."""
MEAN_NORMAL_GAP = 1.128
"""The mean of |a - b|, where a and b are drawn from the standard normal distribution."""
WIDEST_GAP = 3.5
"""A gap counts as no more than so many median gaps, so that one diverging run does not pass for the noise of all."""

Losses = dict[int, float]
"""One candidate's losses by their seeds, oldest first."""


@dataclass(frozen=True, kw_only=True)
class Noise:
    """An estimate of the standard deviation of one trial."""

    deviation: float
    gaps: int
    """From how many gaps between two scores it was estimated."""
    by_seed: bool = False
    """Whether a seed may move every candidate's score alike, so that only scores on the same seed compare."""
    is_overstated: bool = False
    """Whether `deviation` may hold what a seed does to all candidates, as too few have met the same seeds to tell."""

    @property
    def is_known(self) -> bool:
        return self.gaps >= GAPS_TO_KNOW and not self.is_overstated

    @property
    def at_most(self) -> float:
        """The deviation on the high side. It is infinite if nothing has been rerun."""
        return with_allowance(self.deviation, self.gaps) if self.gaps else math.inf


def with_allowance(deviation: float, gaps: int) -> float:
    """A deviation that the true one exceeds about one time in five, given an estimate from so many gaps."""
    return deviation * (1 + 2.5 / gaps)


def noise_of(history: History, champion: str) -> Noise:
    """The noise of the champion and its latest challengers."""
    others = [history.losses_by_seed(candidate) for candidate in last_rerun(history) if candidate != champion]
    return noise_in(history, history.losses_by_seed(champion), others)


def noise_in(history: History, champion: Losses, others: list[Losses]) -> Noise:
    """The noise in these candidates' losses."""
    # A challenger's first score got it rerun, and so is likely to be lucky.
    gaps = _gaps([list(champion.values()), *(list(losses.values())[1:] for losses in others)])
    unpaired = _deviation(gaps)
    if not history.traits.may_ignore_seed:
        return Noise(deviation=unpaired, gaps=len(gaps))

    paired_gaps = _gaps(_differences(first, second) for first, second in pairwise([champion, *others]))
    if len(paired_gaps) < GAPS_TO_KNOW - 1:
        return Noise(deviation=unpaired, gaps=len(gaps), by_seed=True, is_overstated=True)
    paired = _deviation(paired_gaps) / math.sqrt(2)  # a difference holds the noise of two trials
    if paired <= PAIRING_PAYS * unpaired:
        return Noise(deviation=paired, gaps=len(paired_gaps), by_seed=True)
    return Noise(deviation=unpaired, gaps=len(gaps))


def last_rerun(history: History, before: float = math.inf) -> list[str]:
    """The ids of the candidates that were last rerun, latest first. `before` is the number of a trial."""
    latest = (trial for trial in latest_trials(history, LOOK_BACK) if history.is_final(trial.budget))
    rerun = dict.fromkeys(trial.candidate for trial in latest if trial.proposer in CONFIRMING and trial.id < before)
    return list(rerun)[:NOISE_SAMPLES]


def _differences(first: Losses, second: Losses) -> list[float]:
    return [loss - second[seed] for seed, loss in first.items() if seed in second]


def _gaps(samples: Iterable[list[float]]) -> list[float]:
    """The gaps between successive values of each sample, which a slow drift hardly widens."""
    return [abs(first - second) for sample in samples for first, second in pairwise(sample)]


def _deviation(gaps: list[float]) -> float:
    """The standard deviation that these gaps show. Most gaps of a coarse score may be 0, and then none is cut."""
    if not gaps:
        return 0.0
    widest = WIDEST_GAP * median(gaps) or math.inf
    return fmean(min(gap, widest) for gap in gaps) / MEAN_NORMAL_GAP
