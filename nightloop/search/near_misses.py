"""Which submitted ideas get a few trials at other parameters.

A submission is judged at parameters that were tuned for other code. So one that only just missed may win at its own,
and one that has won may do better still. A step that looks better challenges the champion like any other candidate.
"""

from itertools import islice
from statistics import median

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role, Ruling, Verdict
from nightloop.search.proposal import Proposal, Situation
from nightloop.search.proposers.retune import RETUNE, retune
from nightloop.search.verdicts.champion import crowned_champion
from nightloop.search.verdicts.noise import LOOK_BACK

RETUNING = ("auto", "optuna")
"""The strategies that retune. The others keep to their own points."""
RETUNE_TRIALS = 3
"""The most that one idea gets: a step down, a step up, and one more."""
RETUNE_WINDOW = 24
"""Among so many of the latest trials, only one idea is retuned, and only a near miss among them counts."""


def retuning_trial(situation: Situation) -> Proposal | None:
    """The next trial of other parameters for a submitted idea, if one deserves it."""
    history = situation.history
    if situation.config.search.strategy not in RETUNING or not history.submissions:
        return None
    latest = islice(reversed(history.trials.values()), RETUNE_WINDOW)
    steps = [history.candidates[trial.candidate] for trial in latest if trial.proposer == RETUNE]
    if not steps:
        idea = _idea_to_retune(history)
        return retune(situation, idea) if idea else None

    family = _family(history, steps[0])
    idea = family[0]
    if len(family) < RETUNE_TRIALS:
        return retune(situation, idea)

    # The last step goes on from one of the others, if that was a step in the right direction.
    is_awaited = any(not history.trials_of(step.id)[-1].state.finished for step in family)
    best = _best(history, family)
    if len(family) > RETUNE_TRIALS or is_awaited or best is None or best is idea:
        return None
    return retune(situation, best)


def _idea_to_retune(history: History) -> Candidate | None:
    """The best of the latest near misses, or else a champion that has lasted, if it has met no other parameters."""
    oldest = len(history.trials) - RETUNE_WINDOW
    recent = [verdict for verdict in history.verdicts[-RETUNE_WINDOW:] if verdict.trials > oldest]
    near_misses = [verdict.challenger for verdict in recent if _is_near_miss(history, verdict)]
    crowning = history.champion_verdict
    lasting = [crowning.challenger] if crowning and crowning.trials <= oldest else []

    for group in (near_misses, lasting):
        ideas = [history.candidates[idea] for idea in group]
        untuned = [idea for idea in ideas if idea.proposer == Role.SUBMIT and len(_family(history, idea)) == 1]
        if untuned:
            return _best(history, untuned)
    return None


def _is_near_miss(history: History, verdict: Verdict) -> bool:
    """Whether a challenger of this champion lost by no more than noise, or than other parameters usually make up."""
    champion = crowned_champion(history)
    if champion is None or verdict.champion != champion.id or verdict.void:
        return False
    if verdict.ruling is Ruling.TIE:
        return True
    loss = history.loss(verdict.challenger)
    champion_loss = history.loss(champion.id)
    if verdict.ruling is not Ruling.WORSE or loss is None or champion_loss is None:
        return False
    return loss - champion_loss < _usual_effect_of_parameters(history)


def _usual_effect_of_parameters(history: History) -> float:
    """The median change of the loss from a parent to a child that differs only in its parameters."""
    effects = []
    for child in islice(reversed(history.candidates.values()), LOOK_BACK):
        parent = history.candidates.get(child.parent or "")
        if parent is None or parent.setting_id != child.setting_id:
            continue
        loss = history.loss(child.id)
        parent_loss = history.loss(parent.id)
        if loss is not None and parent_loss is not None:
            effects.append(abs(loss - parent_loss))
    return median(effects) if effects else 0.0


def _family(history: History, member: Candidate) -> list[Candidate]:
    """The candidates with this one's setting or code: first the idea, and then its steps."""
    return [candidate for candidate in history.candidates.values() if candidate.setting_id == member.setting_id]


def _best(history: History, candidates: list[Candidate]) -> Candidate | None:
    """The feasible one with the best mean."""
    losses = {
        candidate.id: loss
        for candidate in candidates
        if (loss := history.loss(candidate.id)) is not None and not history.is_infeasible(candidate.id)
    }
    return history.candidates[min(losses, key=losses.__getitem__)] if losses else None
