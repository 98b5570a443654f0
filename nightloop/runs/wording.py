"""Scores, trials and verdicts, in words and as JSON."""

from dataclasses import asdict
from typing import Any

from nightloop.runs.history import History
from nightloop.runs.leaderboard import Row, Standing
from nightloop.runs.records import Ruling, Trial, Verdict

_RULINGS = {
    Ruling.BETTER: "replaces",
    Ruling.WORSE: "is worse than",
    Ruling.TIE: "is not proven better than",
    Ruling.FAILED: "loses to",
}


def figure(score: float, sign: str = "") -> str:
    """Four decimals, unless that would hide a small score or bloat a large one."""
    return f"{score:{sign}.4f}" if 0.1 <= abs(score) < 1e4 else f"{score:{sign}.5g}"


def score_words(history: History, row: Row) -> str:
    objective = history.objective
    spread = f" ± {row.interval[1] - row.score:.2g}" if row.interval else ""
    fresh = row.standing is Standing.CHAMPION and not objective.exact
    remarks = ["self-reported"] * objective.self_reported
    remarks += [] if row.standing in (Standing.CHAMPION, Standing.UNTESTED) else [row.standing]
    seeds = f"{row.seeds}{' fresh' * fresh} seed{'s' * (row.seeds > 1)}"
    return f"{figure(row.score)}{spread} {objective.metric} over {seeds}" + f" ({'; '.join(remarks)})" * bool(remarks)


def verdict_line(history: History, verdict: Verdict) -> str:
    challenger, reason = history.candidates[verdict.challenger].name, verdict.reason.partition("\n")[0]
    if verdict.ruling is Ruling.FIRST:
        return f"{challenger} is champion without a test: {reason}."
    if verdict.ruling is Ruling.REJECTED or verdict.champion is None:
        return f"{challenger} is out: {reason}."
    champion = history.candidates[verdict.champion].name
    if verdict.ruling is Ruling.OPEN:
        return f"{challenger} is challenging {champion}: undecided at pair {len(verdict.seeds)}."
    return f"{challenger} {_RULINGS[verdict.ruling]} {champion}: {reason}."


def verdict_json(history: History, verdict: Verdict) -> dict[str, Any]:
    report = asdict(verdict)
    ruling = report.pop("ruling")
    return report | {"verdict": ruling, "name": history.candidates[verdict.challenger].name}


def trial_note(history: History, trial: Trial) -> str:
    candidate = history.candidates[trial.candidate]
    first = history.trials_of(candidate.id)[0] is trial and trial.proposer != "compare"
    return (trial.reason or "").partition("\n")[0] or (candidate.edit if first else f"seed {trial.seed}")


def trial_result(trial: Trial) -> str:
    return trial.state.value if trial.score is None else figure(trial.score)


def trial_json(history: History, trial: Trial) -> dict[str, Any]:
    candidate = history.candidates[trial.candidate]
    own = {"name": candidate.name, "params": candidate.params, "self_reported": history.objective.self_reported}
    return asdict(trial) | own
