"""On a ladder, a submission first runs below the final budget, and goes no further if it fails there or is hopeless.

That can only turn a submission away. Nothing that it scores there counts for it.
"""

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role, Ruling, Submission
from nightloop.search.proposal import Proposal
from nightloop.search.verdicts.champion import crowned_champion
from nightloop.search.verdicts.decisions import Decision, by_failure
from nightloop.search.verdicts.noise import LOOK_BACK, noise_of
from nightloop.search.verdicts.submissions import trials_for

BEYOND_NOISE = 4.0
"""A gap of fewer standard deviations of one trial is never hopeless."""
BEYOND_CATCHING_UP = 1.5
"""Nor is one of under so many times the most that any candidate has gained on the champion on its way up."""


def is_over(history: History, submitted: Candidate, champion: Candidate, rung: float) -> bool:
    """Whether both sides have had their trial at that rung."""
    sides = [history.at(rung).comparable_trials(side.id) for side in (submitted, champion)]
    return all(trials and trials[-1].state.finished for trials in sides)


def next_trial(history: History, submitted: Candidate, champion: Candidate, rung: float) -> Proposal | None:
    """The trial of a side that has had none at that rung."""
    for side, role in ((submitted, Role.SUBMIT), (champion, Role.MEASURE)):
        if not history.at(rung).comparable_trials(side.id):
            return Proposal(side, role, budget=rung)
    return None


def decision(history: History, submission: Submission) -> Decision | None:
    """The decision on a submission that has not run at the final budget, if its highest trial below settles it."""
    lower = [rung for rung in history.rungs if history.final_budget and rung < history.final_budget]
    tried = [rung for rung in lower if trials_for(history.at(rung), submission)]
    if not tried or tried[-1] != lower[-1]:
        return None
    rung = tried[-1]
    failure = by_failure(trials_for(history.at(rung), submission))
    champion = crowned_champion(history)
    if failure or champion is None:
        return failure

    loss = history.at(rung).loss(submission.candidate.id)
    champions_loss = history.at(rung).loss(champion.id)
    reach = _reach(history, champion, rung)
    if loss is None or champions_loss is None or reach is None or loss - champions_loss <= reach:
        return None
    gap = f"it was behind by {loss - champions_loss:.3g} at {history.describe_budget(rung)}"
    return Decision(Ruling.WORSE, f"{gap}, and the final budget is unlikely to make up more than {reach:.2g}")


def _reach(history: History, champion: Candidate, rung: float) -> float | None:
    """The widest gap at that rung that a slow starter might close. It is not known before the noise is."""
    gains = {}
    for candidate in (champion, *history.ranked(top=LOOK_BACK)):
        below, above = history.at(rung).loss(candidate.id), history.loss(candidate.id)
        if below is not None and above is not None:
            gains[candidate.id] = below - above
    noise = 0.0 if history.repeats(champion.id) else noise_of(history, champion.id).at_most
    if champion.id not in gains:
        return None
    catching_up = max(gains.values()) - gains[champion.id]
    return max(abs(gains[champion.id]), BEYOND_CATCHING_UP * catching_up, BEYOND_NOISE * noise)
