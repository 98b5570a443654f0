"""Scores, trials and verdicts in words, the same for the terminal, the report and the agent's brief."""

from collections.abc import Mapping

from nightloop.config.constraints import figure
from nightloop.rounding import format_estimate
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Ruling, Verdict
from nightloop.runs.views.leaderboard import Row, Standing
from nightloop.runs.views.scores import at_rung, trial_noise
from nightloop.units import count_seeds

SHORT_ID_LENGTH = 8
BASELINE_NAMES = {"unigram": "unigram", "bigram": "bigram", "ngram": "5-gram", "ngram_cache": "5-gram with cache"}
_VERB_FOR = {
    Ruling.BETTER: "replaces",
    Ruling.WORSE: "is worse than",
    Ruling.TIE: "is not proven better than",
    Ruling.FAILED: "loses to",
}
_READ_THE_SEED = 'int(os.environ["NIGHTLOOP_SEED"])'


def short_id(candidate: str) -> str:
    """Cut a candidate's id to a length that is easy to type, and that the commands still accept."""
    return candidate[:SHORT_ID_LENGTH]


def headline(reason: str | None) -> str:
    """Return the first line of a reason. That of a failed command goes on with the end of its output."""
    return (reason or "").partition("\n")[0]


def format_scores(scores: Mapping[str, float]) -> str:
    """List scores by name, with the baselines among them in words."""
    return ", ".join(f"{BASELINE_NAMES.get(name, name)} {score:.3f}" for name, score in scores.items())


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figure(value)}" for name, value in metrics.items())


def describe_constraints(history: History) -> str:
    return "; ".join(map(str, history.objective.constraints))


def constrained_measures(history: History, row: Row) -> dict[str, float | None]:
    """The row's value of each metric that has a constraint, or None where it has none."""
    means = history.mean_measures(history.comparable_trials(row.candidate)) | row.metrics
    return {constraint.metric: means.get(constraint.metric) for constraint in history.objective.constraints}


def constraint_columns(history: History) -> list[str]:
    """The metrics that have a constraint, but for those that a leaderboard shows anyway."""
    shown = [history.objective.metric]
    if history.traits.counts_tokens:
        shown += ["parameters", "tokens_per_second"]
    return [constraint.metric for constraint in history.objective.constraints if constraint.metric not in shown]


def best_baseline(baselines: Mapping[str, float]) -> str:
    """Name the strongest baseline, with its score."""
    name = min(baselines, key=baselines.__getitem__)
    return format_scores({name: baselines[name]})


def describe_score(history: History, row: Row) -> str:
    """Write a row's score in full, as in `1.901 ± 0.012 loss over 3 fresh seeds (self-reported)`."""
    kind_of_seeds = "fresh" if row.standing is Standing.CHAMPION else ""
    seeds = count_seeds(row.seeds, kind_of_seeds, row.seeded)
    score = format_estimate(row.score, row.interval, noise=trial_noise(history))
    words = f"{score} {history.objective.metric}{at_rung(history, row.budget)} over {seeds}"
    remarks = []
    if history.objective.self_reported:
        remarks.append("self-reported")
    remarks += [remark for remark in _standing_remarks(row) if remark != Standing.CHAMPION]
    if row.breach:
        remarks.append(row.breach)
    if remarks:
        return f"{words} ({'; '.join(remarks)})"
    return words


def describe_standing(row: Row) -> str:
    return "; ".join(_standing_remarks(row))


def _standing_remarks(row: Row) -> list[str]:
    remarks: list[str] = []
    if row.standing not in (Standing.UNTESTED, Standing.OTHER_BUDGET):  # a budget is named beside its scores
        remarks.append(row.standing)
    if row.starved_seeds and row.standing is not Standing.STARVED:
        remarks.append(f"{row.starved_seeds} starved, left out")
    return remarks


def describe_seeds(row: Row) -> str:
    """Count the seeds that have a score, out of all if some failed."""
    if row.failed_seeds:
        return f"{row.seeds} of {row.seeds + row.failed_seeds}"
    return str(row.seeds)


def describe_verdict(history: History, verdict: Verdict) -> str:
    challenger = history.candidates[verdict.challenger].name
    reason = headline(verdict.reason)
    if verdict.ruling is Ruling.FIRST:
        return f"{challenger} is champion without a test: {reason}."
    if verdict.ruling is Ruling.REJECTED or verdict.champion is None:
        return f"{challenger} is out: {reason}."
    champion = history.candidates[verdict.champion].name
    if verdict.ruling is Ruling.OPEN:
        return f"{challenger} is challenging {champion}: undecided at pair {len(verdict.seeds)}."
    return f"{challenger} {_VERB_FOR[verdict.ruling]} {champion}: {reason}."


def cautions(history: History) -> dict[str, str]:
    """Collect what a reader of the ranking has to know, by its subject."""
    champion = history.champion()
    found = {"Seed": champion and seed_warning(history, champion.id), "Inputs": _inputs_warning(history)}
    if champion is None and history.leader():
        bounds = describe_constraints(history)
        found["Infeasible"] = f"No candidate so far keeps task.constraints ({bounds}), so there is no champion."
    elif champion is None and (only_short_scores := history.why_no_final_score()):
        found["Budget"] = only_short_scores
    elif champion is None and any(trial.starved for trial in history.trials.values()):
        found["Starved"] = "The machine took time from every trial that has a score, so there is no champion."
    return {subject: text for subject, text in found.items() if text}


def seed_warning(history: History, candidate: str) -> str | None:
    """Tell the user of a command whose trials do not differ by their seeds what follows, and what to do."""
    if history.objective.exact or history.takes_seed(candidate):
        return None
    use = history.seed_use(candidate)
    if use.reaches and history.traits.seeds_generators and not use.fixed_at:
        return (
            "Every seed gave the same score, so nothing is rerun. If the function should depend on chance, "
            "give its `seed` to whatever draws numbers, such as `random_state`, and start a new search."
        )
    if use.reaches:
        finding = "Every seed gave the same score, so the script may be ignoring it, and nothing is rerun."
    elif use.fixed_at:
        finding = "The trial's seed does not reach the script, so a gain may be the luck of its one seed."
    else:
        finding = "The trial's seed does not reach the script, so its runs are not paired by seed."
    if use.fixed_at:
        fix = f"Put {_READ_THE_SEED} in place of the number in {use.fixed_at}."
    else:
        fix = f"Add a line that seeds its generators with {_READ_THE_SEED}."
    return f"{finding} {fix} Then start a search with a new `name`. If no seed matters, set `task.deterministic: true`."


def _inputs_warning(history: History) -> str | None:
    if history.input_change is None:
        return None
    return (
        f"The data or the installed libraries changed after trial {history.input_change.trials}. "
        "Scores from other inputs are not ranked with those from the present ones."
    )
