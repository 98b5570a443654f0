"""`optuna`: Optuna's TPE sampler tunes the recipe of the setting in the lead.

The study is rebuilt from the history for every proposal, so Optuna stores nothing.
"""

import math
from collections.abc import Iterator
from itertools import tee
from statistics import fmean
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from nightloop.config.constraints import total_excess
from nightloop.config.recipe import Params, Value
from nightloop.config.space import Choices, Range, Space, value_key
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, ImportedTrial, State, candidate_id
from nightloop.search.design import Design
from nightloop.search.proposal import Proposal, Situation, proposal_of, recipe_edit
from nightloop.search.proposers.imported import imported_excess, imported_sample
from nightloop.search.proposers.observations import guiding_losses

optuna.logging.set_verbosity(optuna.logging.ERROR)  # it warns that a conditional parameter is sampled alone

RANDOM_TRIALS = 5
"""How many recipes are random before TPE begins to learn."""
TPE_DRAWS = 2
RANDOM_DRAWS = 200
"""A setting on which all of these draws are known is used up, and the next best is tuned."""
LEADING_SETTINGS = 32
"""How far down the ranking that goes."""
BEST_KEPT = 128
LATEST_KEPT = 384
"""TPE learns from so many of the best candidates, and of the latest."""


def tune(situation: Situation) -> Proposal | None:
    """The first of TPE's suggestions that is new."""
    return first_untried(situation, suggestions(situation, RANDOM_DRAWS), "optuna")


def first_untried(situation: Situation, suggested: Iterator[Params], proposer: str) -> Proposal | None:
    """The first suggested recipe that is new, on the best setting for which any is."""
    history = situation.history
    parents = _best_of_each_setting(history) or _unscored_starts(situation)
    parents = parents[:LEADING_SETTINGS]
    # Every setting gets the same suggestions, and they are drawn only as far as they are needed.
    recipes_by_parent = tee(suggested, len(parents))
    for parent, recipes in zip(parents, recipes_by_parent, strict=True):
        for params in recipes:
            if candidate_id(parent.setting_id, params) not in history.candidates:
                design = Design(situation.moves.design(parent).setting, params)
                return proposal_of(situation, design, proposer, parent, recipe_edit(parent, params))
    return None


def _best_of_each_setting(history: History) -> list[Candidate]:
    """Each setting's best candidate, best first."""
    best: dict[str, Candidate] = {}
    for candidate in history.ranked() or history.ranked(comparable=False):
        best.setdefault(candidate.setting_id, candidate)
    return list(best.values())


def _unscored_starts(situation: Situation) -> list[Candidate]:
    """The start candidates to tune while nothing has a score, for a few trials.

    While they run there is nothing else to tune, and another recipe may yet rescue one that has failed.
    """
    history = situation.history
    last_start_trial = history.trials_of(situation.start_ids[-1])[0]
    tries = [
        trial
        for trial in history.trials.values()
        if trial.proposer in ("gp", "optuna") and not trial.starved and trial.id > last_start_trial.id
    ]
    if len(tries) >= RANDOM_TRIALS:
        return []
    return [
        history.candidates[start_id]
        for start_id in situation.start_ids
        if history.trials_of(start_id)[-1].state is not State.REJECTED
    ]


def suggestions(situation: Situation, random_draws: int) -> Iterator[Params]:
    """The recipes that TPE favours, and then random ones, since TPE's may all be known already."""
    space = situation.config.space
    rng = situation.rng("optuna", len(situation.history.trials))
    sampler = optuna.samplers.TPESampler(
        seed=rng.getrandbits(32),
        n_startup_trials=RANDOM_TRIALS,
        multivariate=True,
        constant_liar=True,
    )
    study = optuna.create_study(direction="minimize", sampler=sampler)
    study.add_trials(observations(situation.history, space))

    distributions = _distributions(space)
    for _ in range(TPE_DRAWS):
        drawn = study.ask(distributions).params
        yield situation.within_space({name: _from_optuna(number, space[name]) for name, number in drawn.items()})
    for _ in range(random_draws):
        yield situation.within_space({name: dimension.at(rng.random()) for name, dimension in space.items()})


def observations(history: History, space: Space) -> Iterator[FrozenTrial]:
    """An Optuna trial for each recipe that was tried and lies in the present space, valued at its effect."""
    distributions = _distributions(space)
    for params, effect, excess in recipe_results(history):
        used = {name: dimension for name, dimension in space.items() if name in params}
        if all(dimension.nearest(params[name]) == params[name] for name, dimension in used.items()):
            yield create_trial(
                state=TrialState.RUNNING if effect is None else TrialState.COMPLETE,
                value=effect,
                params={name: _to_optuna(params[name], dimension) for name, dimension in used.items()},
                distributions={name: distributions[name] for name in used},
                constraints={"excess": excess} if history.objective.constraints else None,
            )


class RecipeResult(NamedTuple):
    """What is known of a recipe, whichever setting it was tried on."""

    params: Params
    effect: float | None
    """What it adds to a loss. It is None while the recipe is in flight."""
    excess: float = 0.0
    """How far it is beyond the constraints, in all."""


def recipe_results(history: History) -> list[RecipeResult]:
    """The results of the search's own recipes, and then of the imported ones.

    A loss is taken as the setting's level plus the recipe's effect. The walk brings each new setting in on a known
    recipe, which gives its level. So what was learnt on earlier leaders carries over to the present one.
    """
    levels: dict[str, float] = {}
    results: dict[str, RecipeResult] = {}
    kept = history.best_and_latest(BEST_KEPT, LATEST_KEPT)
    for candidate in sorted(kept, key=lambda candidate: history.trials_of(candidate.id)[0].id):
        if candidate.id in history.fouls:
            continue
        recipe = value_key(candidate.params)
        known_effect = results[recipe].effect if recipe in results else None
        trials = history.comparable_trials(candidate.id)
        losses = guiding_losses(history, trials)

        if losses and known_effect is not None and math.isfinite(known_effect):
            levels.setdefault(candidate.setting_id, fmean(losses) - known_effect)
        elif losses:
            level = levels.setdefault(candidate.setting_id, fmean(losses))
            excess = total_excess(history.objective.constraints, history.mean_measures(trials))
            results[recipe] = RecipeResult(candidate.params, fmean(losses) - level, excess)
        elif known_effect is None and any(trial.at_fault for trial in trials):
            results[recipe] = _failure(candidate.params)
        elif not all(trial.state.finished for trial in trials):
            results.setdefault(recipe, RecipeResult(candidate.params, effect=None))

    first_level = next(iter(levels.values()), 0.0)
    for trial in imported_sample(history):
        results.setdefault(value_key(trial.params), _imported_result(history, trial, first_level))
    return list(results.values())


def _imported_result(history: History, trial: ImportedTrial, level: float) -> RecipeResult:
    if trial.score is None:
        return _failure(trial.params)
    return RecipeResult(trial.params, history.objective.loss(trial.score) - level, imported_excess(history, trial))


def _failure(params: Params) -> RecipeResult:
    """The worst of results. TPE would ignore a failed trial, and keep proposing near it."""
    return RecipeResult(params, effect=math.inf, excess=math.inf)


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    return {name: _distribution(dimension) for name, dimension in space.items()}


def _distribution(dimension: Range | Choices) -> BaseDistribution:
    """The dimension in Optuna's terms. It gets a choice's index, as it takes no lists, and cannot tell 1 from true."""
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(dimension.size))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), dimension.log)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def _to_optuna(value: Value, dimension: Range | Choices) -> Value:
    if isinstance(dimension, Choices):
        return dimension.index(value)
    return value


def _from_optuna(number: float, dimension: Range | Choices) -> Value:
    if isinstance(dimension, Choices):
        return dimension.point(int(number))
    return dimension.readable(number)
