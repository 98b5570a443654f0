"""Which trial a ladder runs next, and at which rung.

`propose` takes the first of these that has a trial to offer:

1. the start candidates, and the climbs that the first champion waits for (`opening`);
2. whatever a waiting submission needs, unless it is the turn of a tuner that pays;
3. a rerun at the final budget (`reruns`);
4. a climb or a grown child, at a rung that is behind its share of the time (`turns`, `climbs`, `growth`);
5. another try for a candidate whose short trials the machine spoiled (`retries`);
6. a short trial of a new candidate, from a proposer that sees the forecasts in the place of scores (`outlook`);
7. with nothing new left to try, the climbs, reruns and retries that were not worth a turn before.

Under the strategy `none` there are only the first three, and the climbs of start candidates that were added later.
"""

from dataclasses import replace
from itertools import pairwise

from nightloop.runs.ledger.records import Role
from nightloop.search import retries
from nightloop.search.ladder import opening
from nightloop.search.ladder.climbs import CLIMB, best_climber
from nightloop.search.ladder.forecast import forecasts_of
from nightloop.search.ladder.growth import grown_child, trial_below
from nightloop.search.ladder.night import Night
from nightloop.search.ladder.outlook import Outlook
from nightloop.search.ladder.reruns import rerun, short_repeat_check
from nightloop.search.ladder.turns import due_rungs
from nightloop.search.near_misses import retuning_trial
from nightloop.search.proposal import Proposal, Situation
from nightloop.search.proposers.costs import counts_costs
from nightloop.search.proposers.registry import PROPOSERS
from nightloop.search.sharing import is_tuners_turn, tuner_pays, tuner_rests
from nightloop.search.verdicts import submission_trials
from nightloop.search.verdicts.submissions import waiting


def propose(situation: Situation) -> Proposal | None:
    """The ladder's next trial, or None if there is none until another trial finishes."""
    night = Night(situation)
    return opening.required_trial(situation, night) or _after_the_opening(situation, night)


def for_submissions(situation: Situation) -> Proposal | None:
    """The next trial of a run that only judges the waiting submissions."""
    night = Night(situation)
    return opening.required_trial(situation, night) or _for_the_queue(situation, night)


def _after_the_opening(situation: Situation, night: Night) -> Proposal | None:
    history = situation.history
    if situation.config.search.strategy not in PROPOSERS:
        return _for_the_queue(situation, night) or _confirm_only(situation, night) or _late_start(situation, night)
    if not waiting(history):
        return rerun(situation, night) or _explore(situation, night) or _when_idle(situation, night)
    if is_tuners_turn(situation):
        proposal = rerun(situation, night) or (_explore(situation, night) if tuner_pays(situation) else None)
        if proposal:
            return proposal
    return _for_the_queue(situation, night) or _explore(situation, night)


def _for_the_queue(situation: Situation, night: Night) -> Proposal | None:
    """The next trial that a waiting submission needs. It waits for the first champion, unless there can be none."""
    if opening.is_under_way(situation, night):
        return None
    proposal = submission_trials.next_trial(situation, screening_rung=night.rungs[-2])
    if proposal and proposal.proposer == Role.CONTROL:
        return replace(proposal, budget=night.short)
    return proposal if proposal and night.fits(proposal.budget or night.final) else None


def _confirm_only(situation: Situation, night: Night) -> Proposal | None:
    """The next rerun under the strategy `none`."""
    if submission_trials.has_more_to_confirm(situation):
        return rerun(situation, night, idle=True)
    return None


def _late_start(situation: Situation, night: Night) -> Proposal | None:
    """Under the strategy `none`, a climb of a start candidate that was added after the opening."""
    history = situation.history
    if history.champion_verdict is None:
        return None
    end_of_opening = history.verdicts[0].trials
    late = {key for key in situation.start_ids if history.trials_of(key)[0].id > end_of_opening}
    if not late:
        return None
    forecasts = forecasts_of(situation, night.rungs)
    for source, target in pairwise(night.rungs):
        climber = best_climber(history, forecasts, source=source, target=target, counts_costs=False, among=late)
        if climber and night.fits(target):
            return Proposal(climber, CLIMB, budget=target)
    return None


def _explore(situation: Situation, night: Night) -> Proposal | None:
    """The trial of the rung whose turn it is."""
    if tuner_rests(situation):
        return _retuning_trial(situation, night)
    proposal = short_repeat_check(situation, night) or _grown_childs_trial(situation, night)
    for rung in due_rungs(night):
        proposal = proposal or _at_a_higher_rung(situation, night, rung)
    if proposal or not _may_spare(night, night.short):
        return proposal
    return _retry(situation, night) or _retuning_trial(situation, night) or _new_candidate(situation, night)


def _when_idle(situation: Situation, night: Night) -> Proposal | None:
    """A climb, a rerun or a retry that takes nothing from the search, as the proposer has nothing to try."""
    if tuner_rests(situation) or night.is_closing:
        return None
    for rung in night.rungs[1:]:
        if proposal := _at_a_higher_rung(situation, night, rung):
            return proposal
    history = situation.history
    if history.finished < len(history.trials):
        return None
    return rerun(situation, night, idle=True) or _retry(situation, night, idle=True)


def _may_spare(night: Night, rung: float) -> bool:
    """Whether a lower rung's trial fits. In the closing it must not cost a final one that a result may yet call for."""
    is_in_the_way = night.is_closing and night.awaits_a_final_trial and night.costs_a_final_trial(rung)
    return night.fits(rung) and not is_in_the_way


def _grown_childs_trial(situation: Situation, night: Night) -> Proposal | None:
    proposal = trial_below(situation.history, night)
    if proposal and proposal.budget and night.fits(proposal.budget) and not night.is_closing:
        return proposal
    return None


def _at_a_higher_rung(situation: Situation, night: Night, rung: float) -> Proposal | None:
    """A grown child or a climber at that rung, if one fits and is worth its time."""
    history = situation.history
    if rung == night.final:
        # A candidate that got there before the first champion could be crowned without a test.
        if opening.is_under_way(situation, night) or not night.fits(rung):
            return None
    elif not _may_spare(night, rung) or night.finals_left(after=[rung]) < 1:
        return None

    forecasts = forecasts_of(situation, night.rungs)
    if proposal := grown_child(situation, night, forecasts, rung):
        return proposal
    sources = [source for source in reversed(night.rungs) if source < rung]
    is_last_chance = rung == night.final and night.finals_left(after=[night.final]) < 1
    for source in sources if is_last_chance else sources[:1]:
        climber = best_climber(history, forecasts, source=source, target=rung, counts_costs=counts_costs(situation))
        if climber:
            return Proposal(climber, CLIMB, budget=rung)
    return None


def _new_candidate(situation: Situation, night: Night) -> Proposal | None:
    strategy = situation.config.search.strategy
    # The walk is exact only if a state's energy never changes, as a forecast does.
    seen = _with_short_scores(situation, night) if strategy == "mcmc" else _with_outlook(situation, night)
    return _as_short(PROPOSERS[strategy](seen), night)


def _retry(situation: Situation, night: Night, idle: bool = False) -> Proposal | None:
    return _as_short(retries.next_trial(_with_short_scores(situation, night), idle), night)


def _retuning_trial(situation: Situation, night: Night) -> Proposal | None:
    if not situation.history.submissions:
        return None
    return _as_short(retuning_trial(_with_outlook(situation, night)), night)


def _as_short(proposal: Proposal | None, night: Night) -> Proposal | None:
    return replace(proposal, budget=night.short) if proposal else None


def _with_short_scores(situation: Situation, night: Night) -> Situation:
    return replace(situation, history=situation.history.at(night.short))


def _with_outlook(situation: Situation, night: Night) -> Situation:
    outlook = Outlook(situation.history, night.rungs, forecasts_of(situation, night.rungs))
    return replace(situation, history=outlook)
