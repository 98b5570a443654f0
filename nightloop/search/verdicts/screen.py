"""How far ahead of the champion a candidate looks, and which of the search's own candidates is its best guess.

The estimates here are rough, and may be: they only choose who is tested, and when. No verdict is won by them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role
from nightloop.search.proposal import Proposal, Situation
from nightloop.search.proposers.beliefs import believed_best_first
from nightloop.search.verdicts.accounts import latest_trials
from nightloop.search.verdicts.bounds import BoundNoise
from nightloop.search.verdicts.champion import is_failing, reference_trials, telling_trials
from nightloop.search.verdicts.noise import LOOK_BACK, Noise

SCREEN_SEEDS = 3
"""On how many seeds a challenger is screened at most, its first trial included."""
MARGIN = 0.7
"""How far ahead a challenger must look on its first seed, in standard deviations of one trial.

By the third seed that has risen to 1.2. Each test raises the bar for the next challenger, so a test is not spent on one
that is barely ahead.
"""
HUGE_LEAD = 5.0
"""A lead of so many standard deviations of one trial is no luck, and needs no screen."""
CONTENDERS = 6
"""How many of the candidates that have run once, and how many of those that were rerun, are looked at."""
NEAR_THE_TOP = 2.0
"""The surrogate chooses among those whose own scores are within so many standard deviations of the best."""


@dataclass(frozen=True, kw_only=True)
class Lead:
    """By how much a candidate looks better than the champion, in units of the loss."""

    candidate: Candidate
    mean: float
    error: float
    """The standard error of `mean`."""
    seeds: int
    """How many of the candidate's scores it rests on."""
    spread: float = 0.0
    """The standard deviation of one trial, as those scores alone show it. The candidate may be noisier than others."""
    by_seed: bool = False
    """Whether it is the mean gain on the seeds that both have met, and not the difference of their means."""

    def is_huge(self, noise: Noise) -> bool:
        return self.mean > HUGE_LEAD * max(noise.at_most, self.spread)

    def is_screened(self, noise: Noise) -> bool:
        """Whether more seeds are unlikely to take the lead away."""
        return self.seeds >= SCREEN_SEEDS or self.is_huge(noise)


def lead_of(history: History, candidate: Candidate, champion: Candidate, noise: Noise) -> Lead | None:
    """The candidate's lead, if both sides have a score."""
    return next(_leads(history, [candidate], champion, noise), None)


def _leads(history: History, candidates: list[Candidate], champion: Candidate, noise: Noise) -> Iterator[Lead]:
    """The leads of those candidates that have a score.

    A script's seed may move every candidate's score alike, as when it picks the data. Means over different seeds then
    mislead, so only the seeds that both have met count, if there are any.
    """
    champion_losses = history.losses(reference_trials(history, champion))
    for candidate in candidates:
        gains = history.gains(candidate.id, champion.id) if noise.by_seed else []
        losses = history.losses(history.comparable_trials(candidate.id))
        if gains:
            yield Lead(
                candidate=candidate,
                mean=fmean(gains),
                error=noise.deviation * math.sqrt(2 / len(gains)),
                seeds=len(gains),
                spread=_spread(gains) / math.sqrt(2),
                by_seed=True,
            )
        elif losses and champion_losses:
            yield Lead(
                candidate=candidate,
                mean=fmean(champion_losses) - fmean(losses),
                error=noise.deviation * math.sqrt(1 / len(losses) + 1 / len(champion_losses)),
                seeds=len(losses),
                spread=_spread(losses),
            )


def _spread(values: list[float]) -> float:
    """The standard deviation of a sample, or 0 of a single value. `statistics.stdev` takes twenty times as long."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(max(len(values) - 1, 1))


def best_guess(
    situation: Situation, champion: Candidate, noise: Noise, margin: float, safely_feasible: bool = False
) -> Lead | None:
    """The likeliest challenger, of those that look ahead by more than `margin` standard deviations of one trial.

    `safely_feasible` prefers those that noise is unlikely to take across a constraint, for a test that must not fail.
    """
    history = situation.history
    if safely_feasible:
        safe = _contenders(history, champion, is_barred=BoundNoise(history).is_in_doubt)
        guess = _best_of(situation, safe, champion, noise, margin)
        if guess or not history.objective.constraints:
            return guess
    contenders = _contenders(history, champion, is_barred=lambda _: False)
    return _best_of(situation, contenders, champion, noise, margin)


def screening_trial(history: History, challenger: Candidate) -> Proposal | None:
    """The challenger's next trial, unless a result is on its way that may take its lead away."""
    if not telling_trials(history, challenger)[-1].state.finished:
        return None
    return Proposal(challenger, Role.SCREEN)


def _best_of(
    situation: Situation, contenders: list[Candidate], champion: Candidate, noise: Noise, margin: float
) -> Lead | None:
    history = situation.history
    if contenders and is_failing(history, champion):
        best = contenders[0]
        return Lead(candidate=best, mean=0.0, error=math.inf, seeds=len(history.scores(best.id)))

    leads = _leads(history, contenders, champion, noise)
    ahead = [lead for lead in leads if lead.mean > margin * noise.deviation * _rise(lead)]
    if not ahead:
        return None
    top = max(lead.mean for lead in ahead)
    near_the_top = [lead for lead in ahead if top - lead.mean <= NEAR_THE_TOP * noise.at_most]
    return _most_believed(situation, near_the_top)


def _rise(lead: Lead) -> float:
    """The factor by which the margin has risen. A lead gets the benefit of the doubt only while there is much doubt."""
    return math.sqrt(min(lead.seeds, SCREEN_SEEDS))


def _most_believed(situation: Situation, leads: list[Lead]) -> Lead:
    """Of candidates that their own scores cannot tell apart, the one whose neighbours' scores speak for it most."""
    believed = believed_best_first(situation) if len(leads) > 1 else []
    by_id = {lead.candidate.id: lead for lead in leads}
    for candidate in believed:
        if candidate.id in by_id:
            return by_id[candidate.id]
    return max(leads, key=lambda lead: lead.mean)


def best_untested(history: History, champion: Candidate) -> Candidate | None:
    """The best-looking feasible candidate that has no standing verdict against the champion."""
    excluded = _champion_and_tested(history, champion)
    for candidate in history.ranked(top=len(excluded) + 1):
        if candidate.id not in excluded and not history.is_infeasible(candidate.id):
            return candidate
    return None


def _contenders(history: History, champion: Candidate, is_barred: Callable[[Candidate], bool]) -> list[Candidate]:
    """The untested candidates that work, are feasible and may be the best, in the order of the ranking.

    Where seeds move all scores alike, a rerun moves a candidate up or down the ranking by its seed alone. So those that
    were rerun are counted apart from the others, and the one that was last screened is always among them.
    """
    excluded = _champion_and_tested(history, champion)

    def may_challenge(candidate: Candidate) -> bool:
        if candidate.id in excluded or history.is_infeasible(candidate.id):
            return False
        return not (history.has_failed(candidate.id) or is_barred(candidate))

    contenders = []
    places_left = {"run once": CONTENDERS, "rerun": CONTENDERS}
    for candidate in filter(may_challenge, history.ranked(top=len(excluded) + LOOK_BACK)):
        group = "run once" if len(history.comparable_trials(candidate.id)) == 1 else "rerun"
        if places_left[group]:
            places_left[group] -= 1
            contenders.append(candidate)
        if not places_left["run once"]:
            break

    latest = latest_trials(history, LOOK_BACK)
    screened = (history.candidates[trial.candidate] for trial in latest if trial.proposer == Role.SCREEN)
    last_screened = next(screened, None)
    if last_screened and last_screened not in contenders and may_challenge(last_screened):
        contenders.append(last_screened)
    return [candidate for candidate in contenders if history.loss(candidate.id) is not None]


def _champion_and_tested(history: History, champion: Candidate) -> set[str]:
    """The ids of the champion, and of the candidates whose verdict against it stands."""
    crowning = history.champion_verdict
    verdicts = history.verdicts[crowning.id :] if crowning else []  # those of an earlier reign of its own are past
    tested = {verdict.challenger for verdict in verdicts if verdict.champion == champion.id and history.stands(verdict)}
    return {champion.id} | tested
