"""The verdicts on submissions that need no test: those that cheat, fail, are infeasible or are not far ahead.

Where scores repeat, a submission can also win here. None of these verdicts raises the bar for the next challenger.
"""

from statistics import fmean

from nightloop.rounding import format_with_error
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate, Ruling, Submission, Trial, Verdict
from nightloop.search import retries
from nightloop.search.verdicts import short_screen
from nightloop.search.verdicts.bounds import BoundNoise
from nightloop.search.verdicts.champion import crowned_champion, is_failing, reference_trials
from nightloop.search.verdicts.decisions import Decision, by_constraints, by_failure, by_repeated_scores
from nightloop.search.verdicts.noise import Noise, noise_of
from nightloop.search.verdicts.screen import Lead, lead_of
from nightloop.search.verdicts.submissions import trials_for, waiting
from nightloop.stats import critical_value, interval
from nightloop.units import count_seeds

MOST_STARVED = 4
"""After this many starved trials for one submission, its sender is told that the machine is too busy."""
WORTHWHILE_GAIN = 3.0
"""The gain that a screen has to let through, in standard deviations of one trial."""
BAD_LUCK = 2.0
"""By how many standard errors the lead of such a gain may fall short, without being turned away."""
HIGHEST_BAR = 1.0
"""A lead of so many standard deviations is never turned away, which gives smaller gains their chance."""


def dismissal(history: History) -> Verdict | None:
    """The verdict on the oldest waiting submission that can be judged without a test."""
    for submission in waiting(history):
        decision = _decide(history, submission)
        if decision:
            return decision.to_verdict(history, submission.candidate.id)
    return None


def _decide(history: History, submission: Submission) -> Decision | None:
    challenger = submission.candidate
    foul = history.fouls.get(challenger.id)
    if foul:
        return Decision(Ruling.REJECTED, foul.reason or "")

    trials = trials_for(history, submission)
    if not trials:
        return short_screen.decision(history, submission)
    if not all(trial.state.finished for trial in trials):
        return None
    failure = by_failure(trials) or _machine_failure(history, submission, trials)
    if failure:
        return failure

    champion = crowned_champion(history)
    if champion is None or not BoundNoise(history).is_in_doubt(challenger):
        infeasible = by_constraints(history, challenger.id)
        if infeasible:
            return infeasible
    if champion is None:
        return None
    decision = by_repeated_scores(history, challenger.id, champion.id)
    if decision:
        return decision
    if history.repeats(champion.id):
        return _behind_a_fixed_score(history, challenger, champion)
    return _not_far_enough_ahead(history, challenger, champion)


def _machine_failure(history: History, submission: Submission, trials: list[Trial]) -> Decision | None:
    """The void decision on a submission whose trials, or the champion's since it was sent, keep being spoiled."""
    champion = crowned_champion(history)
    champion_trials = []
    if champion:
        all_trials = history.comparable_trials(champion.id)
        champion_trials = [trial for trial in all_trials if trial.id > submission.trials_before]
    both_sides = trials + champion_trials

    starved = [trial for trial in both_sides if trial.starved]
    is_too_busy = len(starved) >= MOST_STARVED
    if not (is_too_busy or retries.given_up(history, trials) or retries.given_up(history, champion_trials)):
        return None
    latest = max((trial for trial in both_sides if trial.spoiled), key=lambda trial: trial.id)
    reason = f"the machine lost or disturbed too many trials to judge it, so it may be sent again: {latest.reason}"
    return Decision(Ruling.FAILED, reason, void=True)


def _not_far_enough_ahead(history: History, challenger: Candidate, champion: Candidate) -> Decision | None:
    """The decision on a submission whose lead over a noisy champion is too small to be worth another trial."""
    reference = reference_trials(history, champion)
    if len(history.losses(reference)) < FRESH_SEEDS or is_failing(history, champion):
        return None
    noise = noise_of(history, champion.id)
    lead = lead_of(history, challenger, champion, noise)
    if lead is None or lead.by_seed != noise.by_seed or lead.mean > _lead_to_go_on(lead, noise):
        return None

    both_take_seeds = history.takes_seed(challenger.id) and history.takes_seed(champion.id)
    seeds = count_seeds(lead.seeds, "shared" if lead.by_seed else "", both_take_seeds)
    noise_bound = critical_value(max(noise.gaps, 1)) * lead.error
    if -lead.mean > noise_bound:
        deficit = format_with_error(-lead.mean, noise_bound)
        reason = f"it was behind by {deficit} on {seeds}, which is more than noise could explain"
        return Decision(Ruling.WORSE, reason)
    if lead.mean == 0:
        return Decision(Ruling.TIE, f"it got the same score as the champion on {seeds}")
    side = "ahead" if lead.mean > 0 else "behind"
    reason = f"it was {side} by {format_with_error(abs(lead.mean), noise_bound)} on {seeds}, which may be noise"
    return Decision(Ruling.TIE, reason)


def _lead_to_go_on(lead: Lead, noise: Noise) -> float:
    """The lead that a submission needs for another trial. Until the noise is known, it need only be ahead."""
    if not noise.is_known:
        return 0.0
    unlucky_gain = WORTHWHILE_GAIN * noise.deviation - BAD_LUCK * lead.error
    return min(unlucky_gain, HIGHEST_BAR * noise.deviation)


def _behind_a_fixed_score(history: History, challenger: Candidate, champion: Candidate) -> Decision | None:
    """The decision on a submission that is not ahead of a champion whose score is the same on every seed."""
    champion_loss = history.loss(champion.id)
    if champion_loss is None:
        return None
    gains = [champion_loss - loss for loss in history.losses(history.comparable_trials(challenger.id))]
    if not gains or fmean(gains) > 0:
        return None
    if len(set(gains)) > 1:
        return _not_ahead(gains, f"{len(gains)} runs")
    if history.seed_use(challenger.id).reaches and not history.seed_use(champion.id).reaches:
        return None  # it has begun to use the seed, so one score is not the whole story
    if gains[0] == 0:
        return Decision(Ruling.TIE, "it got the same score as the champion gets on every run")
    return Decision(
        Ruling.WORSE, f"it was behind by {-gains[0]:.3g}, and the champion gets the same score on every run"
    )


def _not_ahead(gains: list[float], seeds: str) -> Decision | None:
    """A loss if the 95% interval of the gains lies below 0, and otherwise a tie. A single gain decides nothing."""
    bounds = interval(gains)
    if bounds is None:
        return None
    if not any(gains):
        return Decision(Ruling.TIE, f"it got the same score as the champion on {seeds}")
    _, upper_bound = bounds
    mean_gain = fmean(gains)
    reason = f"it was behind by {format_with_error(-mean_gain, upper_bound - mean_gain)} on {seeds}"
    if upper_bound < 0:
        return Decision(Ruling.WORSE, reason)
    return Decision(Ruling.TIE, f"{reason}, which may be noise")
