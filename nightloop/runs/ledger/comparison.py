"""What a comparison's history shows: each arm's scores, and its difference from the first arm, seed by seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from statistics import fmean

from nightloop.config.objective import Objective
from nightloop.config.recipe import Params
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Trial
from nightloop.stats import interval

FIRST_SEED = 1_000_000
"""Added to the search's seed, so that no seed of a comparison has had a part in picking an arm."""
ERROR_RATE = 0.05
"""The chance that any of the differences lies outside its interval."""
NO_DIFFERENCE = "no measurable difference"
GRAPH = "task.wiring"
GRAPH_ID = "task.wiring_id"
"""The parameters of an arm that has a graph of its own: the file's path from the workspace, and its hash."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One arm's row in a comparison's results."""

    name: str
    candidate: str
    score: float | None
    interval: tuple[float, float] | None
    seeds: int
    scores: dict[int, float]
    """Those that count, by their seeds."""
    failures: list[str]
    tokens: float
    """The mean number that a trial read."""
    parameters: float | None
    flops: float | None
    """Of the forward pass, for each token. A command has these two only if it reports metrics of those names."""
    params: Params
    """Its recipe, or the values of a command's `space`."""
    graph: str | None
    """The file of its graph, if that is not the task's."""
    difference: float | None = None
    """From the first arm, on the seeds that both finished."""
    difference_interval: tuple[float, float] | None = None
    verdict: str | None = None
    largest_gain: float | None = None
    largest_loss: float | None = None
    """Where there is no measurable difference, the most by which it may still be better or worse than the first."""


def entries_of(history: History, arms: Sequence[tuple[str, str]], search_seed: int, seeds: int) -> list[Entry]:
    """A row for each arm, which is given as its name and its candidate's id.

    The differences' intervals are widened so that all of them hold together 95% of the time (Bonferroni).
    """
    wanted_seeds = seeds_of(history, search_seed, seeds)
    entries: list[Entry] = []
    for name, candidate in arms:
        trials = history.comparable_trials(candidate)
        trials = [trial for trial in trials if trial.seed in wanted_seeds and trial.state.finished]
        entry = _entry(history, name, candidate, trials)
        if entries:
            level = 1 - ERROR_RATE / (len(arms) - 1)
            entry = _against(entries[0], entry, level, history.objective)
            if any(trial.at_fault for trial in trials):
                entry = replace(entry, verdict="failed", largest_gain=None, largest_loss=None)
        entries.append(entry)
    return entries


def seeds_of(history: History, search_seed: int, wanted: int) -> list[int]:
    """The comparison's seeds.

    A seed is replaced, for all arms, if one of them ran on it under other conditions. So is one on which the machine
    spoiled a trial, but only `wanted` times, so that a comparison ends even on a broken machine.
    """
    trials = history.trials.values()
    outdated = {trial.seed for trial in trials if not history.is_comparable(trial)}
    spoiled = sorted({trial.seed for trial in trials if trial.spoiled} - outdated)
    replaced = outdated.union(spoiled[:wanted])
    usable = (seed for seed in count(search_seed + FIRST_SEED) if seed not in replaced)
    return list(islice(usable, wanted))


def without_graph(params: Params) -> Params:
    """An arm's parameters, but for those that name its graph."""
    return {name: value for name, value in params.items() if name not in (GRAPH, GRAPH_ID)}


def _entry(history: History, name: str, candidate: str, trials: list[Trial]) -> Entry:
    scores = _scores_by_seed(history, trials)
    record = history.candidates.get(candidate)
    params = record.params if record else {}
    measures = history.mean_measures(trials)
    counted_parameters = record.parameters if record else 0
    return Entry(
        name=name,
        candidate=candidate,
        score=_mean(list(scores.values())),
        interval=interval(list(scores.values())),
        seeds=len(scores),
        scores=scores,
        failures=[f"seed {trial.seed}: {trial.reason}" for trial in trials if not trial.sound],
        tokens=_mean([trial.tokens for trial in trials]) or 0.0,
        parameters=counted_parameters or measures.get("parameters"),
        flops=measures.get("flops"),
        params=without_graph(params),
        graph=params.get(GRAPH) if history.traits.trains_models else None,
    )


def _scores_by_seed(history: History, trials: list[Trial]) -> dict[int, float]:
    """The scores that count. A candidate that was caught cheating has none."""
    return {
        trial.seed: trial.score
        for trial in trials
        if trial.score is not None and trial.sound and trial.candidate not in history.fouls
    }


def _against(first: Entry, entry: Entry, level: float, objective: Objective) -> Entry:
    """The entry with its difference from the first, and what that amounts to."""
    differences = [score - first.scores[seed] for seed, score in entry.scores.items() if seed in first.scores]
    bounds = interval(differences, level)
    entry = replace(entry, difference=_mean(differences), difference_interval=bounds)
    if bounds is None:
        return replace(entry, verdict="too few seeds")
    lowest_loss, highest_loss = sorted(objective.loss(bound) for bound in bounds)
    if highest_loss < 0:
        return replace(entry, verdict="better")
    if lowest_loss > 0:
        return replace(entry, verdict="worse")
    return replace(entry, verdict=NO_DIFFERENCE, largest_gain=abs(lowest_loss), largest_loss=abs(highest_loss))


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
