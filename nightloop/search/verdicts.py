"""Who is champion: the first title, and the pairs of trials that decide each challenge."""

from dataclasses import replace
from statistics import fmean

from nightloop.runs.history import History, machine_of
from nightloop.runs.leaderboard import FRESH_SEEDS, interval
from nightloop.runs.records import Ruling, Trial, Verdict
from nightloop.search.evidence import evidence, needed

MOST_PAIRS = 16
HOPELESS = 0.15
"""The evidence below which a challenger is dropped."""


def next_ruling(history: History, starts_done: bool) -> Verdict | None:
    """The verdict that the finished trials settle, if any. It depends on nothing else, so a kill cannot change it."""
    if history.title is None:
        if not starts_done or (leader := history.leader()) is None:
            return None
        count = len(history.ranked())
        reason = f"the best of the first {count} candidates, which may be luck" if count > 1 else "the first to score"
        return Verdict(1, leader.id, None, 0, (), Ruling.FIRST, reason, len(history.trials))
    if (verdict := history.open_verdict) and (decision := _decide(history, verdict)):
        return replace(verdict, ruling=decision[0], reason=decision[1], trials=len(history.trials))
    return None


def pairs(history: History, verdict: Verdict) -> list[tuple[Trial | None, Trial | None]]:
    """The challenger's and the champion's trial on each seed, where it has been proposed."""
    sides = (history.trials_of(side or "") for side in (verdict.challenger, verdict.champion))
    challenger, champion = ({trial.seed: trial for trial in trials} for trials in sides)
    return [(challenger.get(seed), champion.get(seed)) for seed in verdict.seeds]


def _decide(history: History, verdict: Verdict) -> tuple[Ruling, str] | None:
    gains: list[float] = []
    forfeits = 0
    for number, (challenger, champion) in enumerate(pairs(history, verdict), 1):
        if challenger and challenger.at_fault:
            return Ruling.FAILED, f"it failed on seed {challenger.seed}: {challenger.reason}"
        if not (challenger and champion and challenger.state.finished and champion.state.finished):
            return None
        # A pair that the machine lost, or that a move to other hardware split, says nothing.
        whole = not history.machine or machine_of(challenger.hardware) == machine_of(champion.hardware)
        if whole and challenger.score is not None:
            forfeits += champion.at_fault
            gains += [] if champion.score is None else [champion.score - challenger.score]
        # Either of two equals is as likely to fail, and the challenger's failure ends the test: a fair bet at evens.
        strength, bar = evidence(gains) * 2**forfeits, needed(verdict.test)
        if strength >= bar or (strength < HOPELESS and len(gains) > 1) or number == MOST_PAIRS:
            return _explain(gains, forfeits, strength, bar, verdict.test)
    return None


def _explain(gains: list[float], forfeits: int, strength: float, bar: float, test: int) -> tuple[Ruling, str]:
    bounds, facts = interval(gains), []
    if gains:
        spread = f" ± {bounds[1] - fmean(gains):.2g}" if bounds else ""
        side = "ahead" if fmean(gains) >= 0 else "behind"
        facts.append(f"{side} by {abs(fmean(gains)):.3g}{spread} over {len(gains)} fresh seed{'s' * (len(gains) > 1)}")
    if forfeits:
        facts.append(f"the champion failed on {forfeits}")
    facts.append(f"evidence {strength:.3g}, where challenger {test} needs {bar:.0f}")
    ruling = Ruling.BETTER if strength >= bar else Ruling.WORSE if bounds and bounds[1] < 0 else Ruling.TIE
    return ruling, "; ".join(facts)


def target_reached(history: History, target: float | None) -> bool:
    fresh = history.since_title()
    scores = [trial.score for trial in fresh if trial.score is not None]
    measured = len(scores) >= FRESH_SEEDS and not any(trial.at_fault for trial in fresh)
    return target is not None and measured and fmean(scores) <= target
