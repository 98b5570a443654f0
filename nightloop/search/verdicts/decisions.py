"""A ruling with its reason, and how one is reached where scores repeat."""

from dataclasses import KW_ONLY, dataclass, replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Ruling, State, Trial, Verdict
from nightloop.search.verdicts.bounds import BoundNoise
from nightloop.search.verdicts.champion import crowned_champion


@dataclass(frozen=True)
class Decision:
    """A ruling that has been reached, but is not yet a verdict in the history."""

    ruling: Ruling
    reason: str
    """Shown after a colon, as in `A replaces B: REASON.` So it has no capital at its start, or full stop at its end."""
    _: KW_ONLY
    void: bool = False
    """Whether the question is still open, so that the challenger may meet this champion again."""

    def to_verdict(self, history: History, challenger: str) -> Verdict:
        """The open verdict, closed by this decision. If none is open it is a new one, which counts as no test."""
        verdict = history.open_verdict
        if verdict is None:
            champion = crowned_champion(history)
            verdict = Verdict(
                id=len(history.verdicts) + 1,
                challenger=challenger,
                champion=champion.id if champion else None,
                test=0 if self.ruling.crowns else history.challengers_met,
            )
        return replace(verdict, ruling=self.ruling, reason=self.reason, void=self.void, trials=len(history.trials))


def by_failure(trials: list[Trial]) -> Decision | None:
    """The decision on a submission that is itself why one of its trials has no score."""
    for trial in trials:
        if trial.at_fault:
            ruling = Ruling.REJECTED if trial.state is State.REJECTED else Ruling.FAILED
            return Decision(ruling, trial.reason or "")
    return None


def by_constraints(history: History, challenger: str) -> Decision | None:
    """The decision on a challenger that is infeasible. It is void, so that it holds no longer than the constraint."""
    breach = history.breach(challenger)
    if breach is None:
        return None
    return Decision(Ruling.REJECTED, f"it breaks a constraint: {breach}", void=True)


def by_repeated_scores(history: History, challenger: str, champion: str) -> Decision | None:
    """The decision from one score of each side, which is proof if reruns would only repeat both. Otherwise None."""
    challenger_loss = history.loss(challenger)
    champion_loss = history.loss(champion)
    if challenger_loss is None or not (history.repeats(challenger) and history.repeats(champion)):
        return None
    if history.is_infeasible(challenger) or BoundNoise(history).is_in_doubt(history.candidates[challenger]):
        return None

    grounds = "reruns give the same scores again"
    if history.objective.exact:
        grounds = "the objective is declared deterministic"

    if champion_loss is None:
        if any(trial.at_fault for trial in history.comparable_trials(champion)):
            return Decision(Ruling.BETTER, f"the champion now fails, and {grounds}")
        return None
    gain = champion_loss - challenger_loss
    if gain > 0:
        return Decision(Ruling.BETTER, f"it was ahead by {gain:.3g}, and {grounds}")
    if gain < 0:
        return Decision(Ruling.WORSE, f"it was behind by {-gain:.3g}, and {grounds}")
    return Decision(Ruling.TIE, f"it got the same score as the champion, and {grounds}")
