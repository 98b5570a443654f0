"""Optuna's TPE over the recipe, for the setting in the lead. The study is rebuilt from the history each time."""

import math
from collections.abc import Iterator
from itertools import tee
from statistics import fmean

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from nightloop.runs.history import History
from nightloop.runs.recipe import Params, Value
from nightloop.runs.records import Candidate, State, candidate_id
from nightloop.runs.space import Choices, Range, Space, starting_params
from nightloop.search.moves import Design
from nightloop.search.proposal import Proposal, Situation, best_of_each_setting, proposal_of, recipe_edit

RANDOM_TRIALS = 5
TPE_DRAWS, RANDOM_DRAWS = 2, 200
LEADING_SETTINGS = 32


def tune(situation: Situation) -> Proposal | None:
    history = situation.history
    parents = (best_of_each_setting(history) or _failed_starts(history))[:LEADING_SETTINGS]
    for parent, recipes in zip(parents, tee(suggestions(situation, RANDOM_DRAWS), len(parents)), strict=True):
        for params in recipes:
            if candidate_id(parent.setting_id, params) not in history.candidates:
                design = Design(situation.moves.design(parent).setting, params)
                return proposal_of(situation, design, "optuna", parent, recipe_edit(parent, design))
    return None


def _failed_starts(history: History) -> list[Candidate]:
    """With no score at all, another recipe may yet rescue a setting that diverged. A few tries will tell."""
    failed = [trial for trial in history.trials.values() if trial.state is State.FAILED and trial.at_fault]
    if history.turns["optuna"] >= RANDOM_TRIALS:
        return []
    return [history.candidates[trial.candidate] for trial in failed if trial.proposer == "start"]


def suggestions(situation: Situation, random_draws: int) -> Iterator[Params]:
    """TPE's favourites. They may be known already, or all alike, so random draws follow."""
    space, rng = situation.config.space, situation.rng("optuna", len(situation.history.trials))
    distributions, usual = {name: _distribution(dimension) for name, dimension in space.items()}, starting_params(space)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    tpe = optuna.samplers.TPESampler(
        seed=rng.getrandbits(32), n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True
    )
    study = optuna.create_study(direction="minimize", sampler=tpe)
    study.add_trials(_observations(situation.history, space, distributions))
    for _ in range(TPE_DRAWS):
        yield usual | {name: _readable(value, space[name]) for name, value in study.ask(distributions).params.items()}
    for _ in range(random_draws):
        yield usual | {name: dimension.at(rng.random()) for name, dimension in space.items()}


def _readable(value: Value, dimension: Range | Choices) -> Value:
    return dimension.readable(float(value)) if isinstance(dimension, Range) else value


def _distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int) and isinstance(dimension.high, int):
        return IntDistribution(dimension.low, dimension.high, dimension.log)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def _observations(history: History, space: Space, distributions: dict[str, BaseDistribution]) -> Iterator[FrozenTrial]:
    for params, effect in recipe_effects(history):
        if all(name in params and space[name].nearest(params[name]) == params[name] for name in space):
            state = TrialState.RUNNING if effect is None else TrialState.COMPLETE
            tuned = {name: params[name] for name in space}
            yield create_trial(state=state, value=effect, params=tuned, distributions=distributions)


def recipe_effects(history: History) -> list[tuple[Params, float | None]]:
    """What each recipe adds to a score, whichever setting it was tried on. None while it is in flight.

    A score is taken as the setting's level plus the recipe's effect. The walk brings each new setting in on a
    known recipe, which gives its level; so what was learnt on earlier leaders carries over to the present one.
    """
    levels: dict[str, float] = {}
    effects: dict[frozenset[tuple[str, Value]], float | None] = {}
    for candidate in history.candidates.values():
        recipe, trials = frozenset(candidate.params.items()), history.alike(candidate.id)
        known = effects.get(recipe)
        if scores := history.scores(candidate.id):
            finite = known if known is not None and math.isfinite(known) else None
            level = levels.setdefault(candidate.setting_id, fmean(scores) - (finite or 0))
            effects[recipe] = fmean(scores) - level if finite is None else finite
        elif known is None and any(trial.at_fault for trial in trials):
            effects[recipe] = math.inf  # TPE would ignore a failed trial, and keep proposing near it
        elif not all(trial.state.finished for trial in trials):
            effects.setdefault(recipe, None)
    return [(dict(recipe), effect) for recipe, effect in effects.items()]
