"""Who is champion: the first title, and the pairs of trials that decide each challenge."""

from dataclasses import replace
from statistics import fmean

from nightloop.runs.history import History, machine_of
from nightloop.runs.leaderboard import FRESH_SEEDS, interval
from nightloop.runs.records import Ruling, Verdict
from nightloop.search.confirm import MOST_PAIRS, pairs
from nightloop.search.evidence import evidence, needed
from nightloop.search.submissions import dismissal

HOPELESS = 0.15
"""The evidence below which a challenger is dropped."""


def next_ruling(history: History, starts_done: bool) -> Verdict | None:
    """The verdict that the finished trials settle, if any. It depends on nothing else, so a kill cannot change it."""
    if verdict := history.open_verdict:
        decision = _decide(history, verdict)
        return decision and replace(verdict, ruling=decision[0], reason=decision[1], trials=len(history.trials))
    if history.title is None and starts_done and (first := _first_champion(history)):
        return Verdict(len(history.verdicts) + 1, first[0], None, 0, (), Ruling.FIRST, first[1], len(history.trials))
    return (history.objective.exact and _outright(history)) or dismissal(history)


def _first_champion(history: History) -> tuple[str, str] | None:
    crowned = [verdict.challenger for verdict in history.verdicts if verdict.ruling.crowns]
    if sound := [former for former in crowned if former not in history.fouls]:
        return sound[-1], "the champion that had replaced it was rejected"
    field = [one for one in history.ranked() if one.proposer == "start"] or history.ranked()
    reason = f"the best of the first {len(field)}, which may be luck" if field[1:] else "the search begins with it"
    return (field[0].id, reason) if field else None


def _outright(history: History) -> Verdict | None:
    """Where the objective is deterministic, one score is proof."""
    champion, leader = history.title.challenger if history.title else None, history.leader()
    theirs, own = history.loss(champion or ""), history.loss(leader.id if leader else "")
    if leader is None or theirs is None or own is None or own >= theirs:
        return None
    reason = f"ahead by {theirs - own:.3g}, and the objective is declared deterministic"
    return Verdict(len(history.verdicts) + 1, leader.id, champion, 0, (), Ruling.BETTER, reason, len(history.trials))


def _decide(history: History, verdict: Verdict) -> tuple[Ruling, str] | None:
    gains: list[float] = []
    forfeits = 0
    if foul := history.fouls.get(verdict.challenger):
        return Ruling.REJECTED, foul.reason or ""
    if verdict.champion in history.fouls or history.objective.exact:
        cause = "no seed matters" if history.title else "the champion was rejected"
        return Ruling.TIE, f"the test was called off, as {cause}"
    for number, (challenger, champion) in enumerate(pairs(history, verdict), 1):
        if challenger and challenger.at_fault:
            return Ruling.FAILED, f"it failed on seed {challenger.seed}: {challenger.reason}"
        if not (challenger and champion and challenger.state.finished and champion.state.finished):
            return None
        # A pair that the machine lost, or that a move to other hardware split, says nothing.
        whole = not history.machine or machine_of(challenger.hardware) == machine_of(champion.hardware)
        if whole and challenger.score is not None:
            forfeits += champion.at_fault
            gains += [] if champion.score is None else [history.objective.loss(champion.score - challenger.score)]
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
    exact = history.objective.exact and history.title
    fresh = history.alike(exact.challenger) if exact else history.since_title()
    losses = history.losses(fresh)
    measured = len(losses) >= (1 if exact else FRESH_SEEDS) and not any(trial.at_fault for trial in fresh)
    return target is not None and measured and fmean(losses) <= history.objective.loss(target)
