"""The challenges that left the champion in its place."""

import re
from dataclasses import dataclass

from nightloop.rounding import Interval
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Ruling, Verdict

_OUTCOMES = {
    Ruling.OPEN: "undecided",
    Ruling.WORSE: "worse",
    Ruling.TIE: "not proven better",
    Ruling.FAILED: "failed",
    Ruling.REJECTED: "rejected",
}
_FIGURE = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"
_LEAD = re.compile(rf"it was (?P<side>ahead|behind) by (?P<amount>{_FIGURE})(?: ± (?P<error>{_FIGURE}))?")
"""A verdict stores the lead that it was decided on only in its reason."""


@dataclass(frozen=True, kw_only=True)
class Challenge:
    """A verdict that did not crown its challenger."""

    verdict: Verdict
    outcome: str
    difference: float | None = None
    """The challenger's score less the champion's, if the verdict weighed one."""
    difference_interval: Interval | None = None


def lost_challenges(history: History) -> list[Challenge]:
    """List them, latest first. One that is still open is among them."""
    return [_challenge(history, verdict) for verdict in reversed(history.verdicts) if not verdict.ruling.crowns]


def _challenge(history: History, verdict: Verdict) -> Challenge:
    outcome = "not judged" if verdict.void and verdict.ruling is not Ruling.REJECTED else _OUTCOMES[verdict.ruling]
    lead = _LEAD.match(verdict.reason)
    if lead is None or not history.is_final(verdict.budget):
        return Challenge(verdict=verdict, outcome=outcome)
    amount = float(lead["amount"])
    difference = history.objective.loss(-amount if lead["side"] == "ahead" else amount)
    interval = None
    if lead["error"]:
        interval = (difference - float(lead["error"]), difference + float(lead["error"]))
    return Challenge(verdict=verdict, outcome=outcome, difference=difference, difference_interval=interval)


def screened_only(history: History) -> list[str]:
    """Name the candidates that were rerun because they looked good, and got no further. The latest comes first."""
    screened = [trial.candidate for trial in reversed(history.trials.values()) if trial.proposer == Role.SCREEN]
    judged = {verdict.challenger for verdict in history.verdicts}
    return [history.candidates[candidate].name for candidate in dict.fromkeys(screened) if candidate not in judged]
