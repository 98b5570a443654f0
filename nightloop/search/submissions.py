"""Every submission gets a verdict, and soon: somebody is waiting. One that does not lead is spared the full test."""

import math
from dataclasses import replace
from statistics import fmean, stdev

from nightloop.runs.history import History
from nightloop.runs.leaderboard import FRESH_SEEDS
from nightloop.runs.records import Candidate, Ruling, State, Trial, Verdict
from nightloop.runs.student import critical_value
from nightloop.search.confirm import RECENT, challenge, next_of_pair
from nightloop.search.proposal import Proposal, Situation, unused_name

SCREEN_SEEDS = 2


def waiting(history: History) -> list[Candidate]:
    judged = {verdict.challenger for verdict in history.verdicts if verdict.ruling is not Ruling.OPEN}
    return [candidate for candidate in history.submissions if candidate.id not in judged]


def next_trial(situation: Situation) -> Proposal | None:
    """What the oldest verdict that is owed needs next. These reruns are not held to a share of the trials."""
    history = situation.history
    if not (queue := waiting(history)):
        return None
    if new := next((one for one in queue if one.id not in history.candidates), None):
        return Proposal(replace(new, name=unused_name(history, new.name)), "submit")
    if verdict := history.open_verdict:
        return next_of_pair(situation, verdict, math.inf, hurry=True)
    if history.title is None or history.objective.exact:
        return None
    challenger, champion = history.candidates[queue[0].id], history.candidates[history.title.challenger]
    own, theirs = history.alike(challenger.id), _recent(history, champion.id)
    if len(theirs) < FRESH_SEEDS:
        return Proposal(champion, "measure")
    if not all(trial.state.finished for trial in own + theirs):
        return None
    return Proposal(challenger, "screen") if len(own) < SCREEN_SEEDS else challenge(situation, challenger, math.inf)


def dismissal(history: History) -> Verdict | None:
    """The verdict on a submission that has failed, or does not look better. It leaves the next one's bar as it is."""
    champion = history.title.challenger if history.title else None
    for candidate in waiting(history):
        own = history.alike(candidate.id)
        if own and all(trial.state.finished for trial in own) and (found := _grounds(history, own, champion)):
            closed = (found[0], found[1], len(history.trials))
            return Verdict(len(history.verdicts) + 1, candidate.id, champion, history.tests, (), *closed)
    return None


def _grounds(history: History, own: list[Trial], champion: str | None) -> tuple[Ruling, str] | None:
    losses = history.losses(own)
    if failure := next((trial for trial in own if trial.at_fault or not losses), None):
        return Ruling.REJECTED if failure.state is State.REJECTED else Ruling.FAILED, failure.reason or ""
    recent = _recent(history, champion or "")
    theirs = history.losses(recent)
    if not theirs or len(theirs) < len(recent) or (behind := fmean(losses) - fmean(theirs)) < 0:
        return None
    reason = f"behind by {behind:.3g}" if behind else "the same score"
    if history.objective.exact:
        return Ruling.WORSE if behind else Ruling.TIE, f"{reason}, and the objective is declared deterministic"
    if len(theirs) < FRESH_SEEDS:
        return None
    reach = critical_value(len(theirs) - 1) * stdev(theirs) * math.sqrt(1 / len(losses) + 1 / len(theirs))
    reason += f" on {len(losses)} seed{'s' * (len(losses) > 1)}, where the champion's noise explains {reach:.2g}"
    if behind > reach:
        return Ruling.WORSE, reason
    return (Ruling.TIE, reason) if len(own) >= SCREEN_SEEDS else None


def _recent(history: History, champion: str) -> list[Trial]:
    """Without those that the machine lost."""
    own = history.alike(champion)
    return [trial for trial in own if trial.score is not None or trial.at_fault or not trial.state.finished][-RECENT:]


def answer(history: History, candidate: str) -> tuple[Ruling, str] | None:
    """Where a candidate stands against the champion, once it has had a verdict."""
    own = [one for one in history.verdicts if one.challenger == candidate and one.ruling is not Ruling.OPEN]
    if foul := history.fouls.get(candidate):
        return Ruling.REJECTED, foul.reason or ""
    if not own:
        return None
    if own[-1].ruling is Ruling.FIRST:
        return Ruling.TIE, "it became the first champion, with none to beat"
    return own[-1].ruling, own[-1].reason
