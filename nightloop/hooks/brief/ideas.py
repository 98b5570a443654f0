"""The brief's table of results, with one row for each idea that was submitted."""

from statistics import fmean

from nightloop.hooks.brief.adoption import is_in_champion
from nightloop.rounding import format_estimate, format_score
from nightloop.runs.code.store import Store
from nightloop.runs.ledger.history import History, means_by_name
from nightloop.runs.ledger.records import Candidate, Ruling, Submission, Verdict
from nightloop.runs.views.format import format_metrics, headline
from nightloop.runs.views.leaderboard import rung_of
from nightloop.runs.views.scores import at_rung, trial_noise
from nightloop.search.verdicts.submissions import verdict_on
from nightloop.stats import interval
from nightloop.text import one_line

MOST_ROWS = 60
MOST_METRICS = 4
CELL = 200
"""The most characters of a note or a reason."""


def heading(history: History) -> str:
    count = len({submission.candidate.id for submission in history.submissions})
    return (
        f"Ideas so far ({count}), latest first. The difference is from the champion that the idea met.\n"
        f"idea | note | {history.objective.metric} | difference | other metrics | verdict"
    )


def rows(history: History, store: Store) -> list[str]:
    latest: dict[str, Submission] = {}
    for submission in reversed(history.submissions[-MOST_ROWS:]):
        latest.setdefault(submission.candidate.id, submission)
    noise = trial_noise(history)
    return [_row(history, store, submission, noise) for submission in latest.values()]


def label(history: History, candidate: Candidate) -> str:
    """The one name that a candidate has in the brief. A submission keeps the id that its sender was told."""
    told = (submission.sent_as for submission in history.submissions if submission.candidate.id == candidate.id)
    name = history.candidates.get(candidate.id, candidate).name
    return f"{name} ({next(told, candidate.id)})"


def _row(history: History, store: Store, submission: Submission, noise: float | None) -> str:
    candidate = submission.candidate
    verdict = verdict_on(history, submission)
    opponent = verdict.champion if verdict else candidate.parent
    budget = rung_of(history, candidate.id)  # an idea may have been turned away below the final one
    rung = history.at(budget)
    scores = rung.scores(candidate.id)
    cells = [
        label(history, candidate),
        _note(submission),
        format_score(fmean(scores), noise=noise) + at_rung(history, budget) if scores else "",
        _difference(rung, candidate.id, opponent or "", noise),
        _metrics(rung, candidate.id),
        _outcome(history, store, submission, verdict),
    ]
    return " | ".join(one_line(cell, CELL).replace("|", "/") or "-" for cell in cells)


def _note(submission: Submission) -> str:
    if not submission.note:
        return submission.candidate.edit
    own = ", ".join(f"{name}={value}" for name, value in submission.own_params.items())
    return f"[{own}] {submission.note}" if own else submission.note


def _difference(history: History, candidate: str, opponent: str, noise: float | None) -> str:
    """The mean difference on the seeds that both have run or, if there are none, that between their means."""
    ours = _scores_by_seed(history, candidate)
    theirs = _scores_by_seed(history, opponent)
    if not ours or not theirs:
        return ""
    paired = [score - theirs[seed] for seed, score in ours.items() if seed in theirs]
    rival = history.candidates[opponent].name
    if not paired:
        difference = fmean(ours.values()) - fmean(theirs.values())
        return f"{format_score(difference, sign='+', noise=noise)} from {rival}, unpaired"
    pairs = "1 pair" if len(paired) == 1 else f"{len(paired)} pairs"
    return f"{format_estimate(fmean(paired), interval(paired), sign='+', noise=noise)} from {rival}, {pairs}"


def _scores_by_seed(history: History, candidate: str) -> dict[int, float]:
    trials = history.comparable_trials(candidate)
    return {trial.seed: trial.score for trial in trials if trial.sound and trial.score is not None}


def _metrics(history: History, candidate: str) -> str:
    """A few of its other metrics, beginning with those that have constraints."""
    trials = [trial for trial in history.comparable_trials(candidate) if trial.sound]
    measures = history.mean_measures(trials)
    constrained = [constraint.metric for constraint in history.objective.constraints]
    reported = means_by_name(trial.metrics for trial in trials)
    names = [name for name in dict.fromkeys([*constrained, *reported, "seconds"]) if name in measures]
    return format_metrics({name: measures[name] for name in names[:MOST_METRICS]})


def _outcome(history: History, store: Store, submission: Submission, verdict: Verdict | None) -> str:
    foul = history.fouls.get(submission.candidate.id)
    if foul:
        return f"rejected: {headline(foul.reason)}"
    if verdict is None or verdict.ruling is Ruling.OPEN:
        return "being judged"
    if is_in_champion(history, store, submission):
        return "better, and in the champion" if verdict.ruling.crowns else "now in the champion"
    if verdict.ruling.crowns:
        return "better, but since replaced"
    if verdict.void:
        return "not judged, as the machine lost or starved its trials; it may be sent again"
    if not history.stands(verdict):
        return "not judged under the present conditions; it may be sent again"
    if verdict.ruling in (Ruling.FAILED, Ruling.REJECTED):
        return f"{verdict.ruling}: {headline(verdict.reason)}"
    return "tie: not proven better" if verdict.ruling is Ruling.TIE else verdict.ruling
