"""The rulings: what the finished trials say about who is champion.

The best start candidate becomes the first champion. After that a challenger has to win a test, in which `evidence`
weighs its gains pair by pair. It wins as soon as the evidence reaches its bar, and is dropped as soon as the evidence
is hopeless, or when the pairs run out. Only where scores repeat is a champion replaced without a test.
"""

from dataclasses import dataclass, field
from statistics import fmean

from nightloop.rounding import format_with_error
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role, Ruling, Verdict
from nightloop.search.verdicts.champion import crowned_champion
from nightloop.search.verdicts.decisions import Decision, by_constraints, by_repeated_scores
from nightloop.search.verdicts.dismissals import dismissal
from nightloop.search.verdicts.evidence import Prior, evidence, needed
from nightloop.search.verdicts.paired_test import FEWEST_PAIRS, MOST_PAIRS, Pair, pairs_of
from nightloop.search.verdicts.prior import prior_of
from nightloop.search.verdicts.screen import best_untested
from nightloop.stats import interval
from nightloop.units import count_seeds

HOPELESS = 0.05
"""The evidence below which a challenger is dropped."""
FEWEST_GAINS_TO_DROP = 2
"""A single gain says nothing about the noise, so no challenger is dropped for it."""
SIDE_BY_SIDE_SHARE = 0.5
"""How much of a winner's mean gain the pairs that ran side by side have to show."""


def next_ruling(history: History, starts_done: bool) -> Verdict | None:
    """The verdict that the finished trials settle, if any. It depends on nothing else, so a kill cannot change it."""
    verdict = history.open_verdict
    if verdict:
        decision = _decide_test(history, verdict)
        if decision is None:
            return None
        return decision.to_verdict(history, verdict.challenger)

    if history.champion_verdict is None and starts_done:
        first = _first_champion(history)
        if first:
            return first
    return _promotion_without_test(history) or dismissal(history)


def _first_champion(history: History) -> Verdict | None:
    """The verdict that gives a champion to a search that has none, or whose champion cheated or is infeasible."""
    crownings = [verdict for verdict in history.verdicts if verdict.ruling.crowns]
    former_champions = [verdict.challenger for verdict in crownings if history.is_final(verdict.budget)]
    feasible = [candidate for candidate in history.ranked() if not history.is_infeasible(candidate.id)]
    breach = history.breach(former_champions[-1]) if former_champions else None
    if breach and feasible:  # the champion before it may be far behind the rest, as the start is
        reason = f"the last champion breaks a constraint ({breach}), and it leads the rest, which may be luck"
        return Decision(Ruling.FIRST, reason).to_verdict(history, feasible[0].id)

    fit = [former for former in former_champions if not (former in history.fouls or history.is_infeasible(former))]
    if fit:
        return Decision(Ruling.FIRST, "the champion that had replaced it was rejected").to_verdict(history, fit[-1])

    if len(history.rungs) > 1:
        return _first_on_a_ladder(history, feasible)
    starts = [candidate for candidate in feasible if candidate.proposer == Role.START]
    entrants = starts or feasible
    if not entrants:
        return None
    if len(entrants) > 1:
        reason = f"it had the best score of the first {len(entrants)} candidates, which may be luck"
    elif history.objective.constraints and not starts:
        reason = "it is the first that keeps the constraints"
    else:
        reason = "the search begins with it"
    return Decision(Ruling.FIRST, reason).to_verdict(history, entrants[0].id)


def _first_on_a_ladder(history: History, feasible: list[Candidate]) -> Verdict | None:
    """The verdict that crowns the best at the final budget. Only start candidates are there, if a test will follow."""
    if not feasible:
        return None
    reason = "it is the only one that has a score at the final budget"
    if len(feasible) > 1:
        reason = f"it had the best score of the first {len(feasible)} at the final budget, which may be luck"
    return Decision(Ruling.FIRST, reason).to_verdict(history, feasible[0].id)


def _promotion_without_test(history: History) -> Verdict | None:
    """The verdict that promotes the best candidate outright, because no rerun would change either score."""
    champion = crowned_champion(history)
    if champion is None or not history.repeats(champion.id):
        return None
    best = best_untested(history, champion)
    if best is None:
        return None
    decision = by_repeated_scores(history, best.id, champion.id)
    if decision is None or decision.ruling is not Ruling.BETTER:
        return None
    return decision.to_verdict(history, best.id)


@dataclass
class _Tally:
    """What the finished pairs of a test have shown so far."""

    prior: Prior
    gains: list[float] = field(default_factory=list)
    """By how much the challenger was ahead, in each pair in which both got a score."""
    side_by_side_gains: list[float] = field(default_factory=list)
    """Those of the gains whose pairs were not borrowed."""
    champion_failures: int = 0
    spoiled_pairs: int = 0

    def add(self, history: History, pair: Pair) -> None:
        """Count a finished pair in which the challenger did not fail."""
        if any(trial.spoiled for trial in pair.proposed):
            self.spoiled_pairs += 1
        elif any(trial.at_fault for trial in pair.proposed):
            self.champion_failures += 1
        else:
            challenger_loss, champion_loss = history.losses(pair.proposed)
            self.gains.append(champion_loss - challenger_loss)
            if not pair.is_borrowed:
                self.side_by_side_gains.append(self.gains[-1])

    def is_conclusive(self) -> bool:
        """Whether the pairs are enough, and show no sign that the machine has only got faster since it lent some."""
        if len(self.gains) + self.champion_failures < FEWEST_PAIRS:
            return False
        if len(self.side_by_side_gains) == len(self.gains):
            return True
        if not self.side_by_side_gains:
            return self.champion_failures >= FEWEST_PAIRS
        return fmean(self.side_by_side_gains) >= SIDE_BY_SIDE_SHARE * fmean(self.gains)

    def total_evidence(self) -> float:
        """The evidence of the gains, doubled for each failure of the champion.

        Either of two equals is as likely to fail, and the challenger's failure ends the test. So this is a fair bet.
        """
        return evidence(self.gains, self.prior) * 2**self.champion_failures


def _decide_test(history: History, verdict: Verdict) -> Decision | None:
    """The decision that ends the open test, or None if the test goes on."""
    foul = history.fouls.get(verdict.challenger)
    if foul:
        return Decision(Ruling.REJECTED, foul.reason or "")
    if verdict.champion is None or verdict.champion in history.fouls:
        return Decision(Ruling.TIE, "the test was called off, as the champion was rejected", void=True)
    if history.is_infeasible(verdict.champion):
        return Decision(Ruling.TIE, "the test was called off, as the champion breaks a constraint", void=True)
    decision = by_constraints(history, verdict.challenger)
    decision = decision or by_repeated_scores(history, verdict.challenger, verdict.champion)
    if decision:
        return decision
    if history.objective.exact:
        return Decision(Ruling.TIE, "the test was called off, as the objective is declared deterministic", void=True)
    return _decide_by_pairs(history, verdict)


def _decide_by_pairs(history: History, verdict: Verdict) -> Decision | None:
    """Weigh the pairs in the order in which they began, so that it does not matter which finished first."""
    tally = _Tally(prior_of(history, verdict))
    for number, pair in enumerate(pairs_of(history, verdict), start=1):
        if pair.challenger and pair.challenger.at_fault:
            return Decision(Ruling.FAILED, f"it failed on seed {pair.challenger.seed}: {pair.challenger.reason}")
        if not pair.finished:
            return None
        tally.add(history, pair)

        total = tally.total_evidence()
        if total >= needed(verdict.test) and tally.is_conclusive():
            return Decision(Ruling.BETTER, _reason(history, verdict, tally))
        is_hopeless = total < HOPELESS and len(tally.gains) >= FEWEST_GAINS_TO_DROP
        if is_hopeless or number == MOST_PAIRS:
            return _champion_stays(history, verdict, tally, is_hopeless)
    return None


def _champion_stays(history: History, verdict: Verdict, tally: _Tally, is_hopeless: bool) -> Decision:
    """A loss if the 95% interval of the gains lies below 0, and otherwise a tie."""
    reason = _reason(history, verdict, tally)
    bounds = interval(tally.gains)
    if bounds and bounds[1] < 0:
        return Decision(Ruling.WORSE, reason)
    # If the pairs ran out and the machine had spoiled some, the challenger has not had its full chance.
    return Decision(Ruling.TIE, reason, void=tally.spoiled_pairs > 0 and not is_hopeless)


def _reason(history: History, verdict: Verdict, tally: _Tally) -> str:
    """What the test showed, and how that compares with what the challenger needed."""
    findings = []
    if tally.gains:
        findings.append(_describe_gains(history, verdict, tally.gains))
    if tally.champion_failures:
        findings.append(f"the champion failed on {tally.champion_failures} of the seeds")
    if tally.total_evidence() >= needed(verdict.test) and not tally.is_conclusive():
        findings.append("the trials that ran side by side did not bear that out")
    if tally.spoiled_pairs:
        findings.append(f"the machine lost or starved {tally.spoiled_pairs} of the pairs of trials")
    return (
        f"{', and '.join(findings)}. "
        f"The evidence for a real gain is {_format_odds(tally.total_evidence())}, "
        f"and as this champion's challenger number {verdict.test} it needed {_format_odds(needed(verdict.test))}"
    )


def _describe_gains(history: History, verdict: Verdict, gains: list[float]) -> str:
    """As in `it was ahead by 0.178 ± 0.061 over 4 fresh seeds`."""
    assert verdict.champion
    mean_gain = fmean(gains)
    side = "ahead" if mean_gain >= 0 else "behind"
    bounds = interval(gains)
    amount = format_with_error(abs(mean_gain), bounds[1] - mean_gain) if bounds else f"{abs(mean_gain):.3g}"
    both_take_seeds = history.takes_seed(verdict.challenger) and history.takes_seed(verdict.champion)
    return f"it was {side} by {amount} over {count_seeds(len(gains), 'fresh', both_take_seeds)}"


def _format_odds(ratio: float) -> str:
    """As in `0.035 to 1` or `1,440 to 1`."""
    if ratio >= 100:
        return f"{ratio:,.0f} to 1"
    return f"{ratio:.3g} to 1"
