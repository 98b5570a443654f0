"""The queue of submissions: which are waiting for a verdict, and what the others were told.

`submission_trials` gets a waiting submission its trials, and `dismissals` rules on one that needs no test.
"""

from collections.abc import Iterator
from dataclasses import replace

from nightloop.config.overrides import overridden
from nightloop.config.space import Space
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Ruling, Submission, Trial, Verdict, candidate_id
from nightloop.search.proposal import Situation


def waiting(history: History) -> list[Submission]:
    """The submissions that have had no verdict since they were sent, oldest first."""
    latest_verdict = {
        verdict.challenger: verdict.id for verdict in history.verdicts if verdict.ruling is not Ruling.OPEN
    }
    return [
        submission
        for submission in history.submissions
        if latest_verdict.get(submission.candidate.id, 0) <= submission.verdicts_before
    ]


def has_senders(situation: Situation) -> bool:
    """Whether somebody besides the tuner has a use for the search's trials: an agent at work, or a submission."""
    return situation.agent_is_active or bool(waiting(situation.history))


def verdict_on(history: History, submission: Submission) -> Verdict | None:
    """The first verdict on the submission's candidate since it was sent. It may still be open."""
    for verdict in history.verdicts[submission.verdicts_before :]:
        if verdict.challenger == submission.candidate.id:
            return verdict
    return None


def answer(history: History, submission: Submission) -> tuple[Ruling, str] | None:
    """The ruling and the reason that the sender is told, or None while there are none."""
    foul = history.fouls.get(submission.candidate.id)
    if foul:
        return Ruling.REJECTED, foul.reason or ""
    verdict = verdict_on(history, submission)
    if verdict is None or verdict.ruling is Ruling.OPEN:
        return None
    if verdict.ruling is Ruling.FIRST:
        return Ruling.TIE, "it became the first champion, as there was none to beat"
    return verdict.ruling, verdict.reason


def amendments(history: History, space: Space) -> Iterator[Submission]:
    """New versions of the waiting submissions whose parameters are no longer the champion's.

    A submission is judged at the champion's parameters, apart from its own, and the champion may change while it waits.
    """
    crowning = history.champion_verdict
    if crowning is None or history.open_verdict:
        return
    champion = history.candidates[crowning.challenger]
    for submission in waiting(history):
        params = overridden(space, champion.params, submission.own_params)
        amended_id = candidate_id(submission.candidate.setting_id, params)
        if amended_id == submission.candidate.id:
            continue
        amended = replace(submission.candidate, id=amended_id, params=params, parent=champion.id)
        verdicts_before = len(history.verdicts)
        if amended_id == champion.id:  # it is the new champion itself, so the verdict that crowned it is its answer
            verdicts_before = crowning.id - 1
        yield replace(submission, candidate=amended, verdicts_before=verdicts_before)


def trials_for(history: History, submission: Submission) -> list[Trial]:
    """The trials that a submission is judged on. Those that went wrong before it was sent are not held against it."""
    return [
        trial
        for trial in history.comparable_trials(submission.candidate.id)
        if not trial.pruned and (trial.id > submission.trials_before or trial.sound or not trial.state.finished)
    ]
