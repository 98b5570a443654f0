"""Scores, trials and verdicts, as the commands put them in words, tables and JSON."""

from dataclasses import asdict
from typing import Any

from nightloop.cli.output import compact, figure, print_table
from nightloop.runs.history import History
from nightloop.runs.leaderboard import Row, Standing
from nightloop.runs.records import Ruling, Trial, Verdict

_RULINGS = {
    Ruling.BETTER: "replaces",
    Ruling.WORSE: "is worse than",
    Ruling.TIE: "is not proven better than",
    Ruling.FAILED: "loses to",
}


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


def print_trials(history: History, listed: list[Trial]) -> None:
    work = "seconds" if history.objective.self_reported else "tokens"
    cells = [
        [
            trial.id,
            trial.candidate[:8],
            history.candidates[trial.candidate].name,
            trial.seed,
            trial.proposer,
            trial_result(trial),
            f"{trial.seconds:.1f}" if work == "seconds" else compact(trial.tokens) if trial.tokens else None,
            trial_note(history, trial),
        ]
        for trial in listed
    ]
    print_table([">trial", "candidate", "name", ">seed", "proposer", "result", f">{work}", "edit or reason"], cells)
