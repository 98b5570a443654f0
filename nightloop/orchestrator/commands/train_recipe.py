"""The recipes of a `nightloop train`: the one that it starts from, scaled to each of its cycles."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from nightloop.config.defaults import Defaults
from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import Params, Recipe
from nightloop.config.scaling import scaled_recipe
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Trial
from nightloop.training.long.cycles import FIRST_PASSES, Cycle, plan_cycles
from nightloop.training.long.run import TrainOptions


@dataclass(frozen=True, kw_only=True)
class Found:
    """The trials in which a candidate's recipe proved itself."""

    params: Params
    """The recipe as they ran it."""
    tokens: int
    tokens_per_second: float | None
    context: int


@dataclass(frozen=True, kw_only=True)
class Scale:
    """What a recipe has to suit."""

    options: TrainOptions
    context: int
    training_tokens: int
    defaults: Defaults

    def first_end(self, found: Found | None = None) -> int:
        """The tokens after which the first cycle ends. A candidate's is no shorter than its trials."""
        end = max(FIRST_PASSES * self.training_tokens, found.tokens if found else 0)
        return min(end, self.options.tokens or end)

    def first_tokens(self, found: Found | None = None) -> int:
        """The tokens that the first cycle is expected to read."""
        if not self.options.seconds:
            return self.first_end(found)
        speed = (found and found.tokens_per_second) or self.defaults.tokens_per_second
        return max(1, min(self.first_end(found), round(speed * self.options.seconds)))


def found_at(history: History, candidate: Candidate, config: Config) -> Found | None:
    """A candidate's trials at the final budget, or else on its highest rung. It is None if none has a score."""
    for rung in [config.budget.final_rung, *reversed(history.rungs)]:
        there = history.at(rung)
        trials = [*there.comparable_trials(candidate.id), *there.incomparable_trials(candidate.id)]
        if trials := [trial for trial in trials if trial.sound and trial.tokens]:
            return _found_in(trials, config.params_at(candidate.params, rung), config.lm.context)
    return None


def _found_in(trials: Sequence[Trial], params: Params, context: int) -> Found:
    speeds = [trial.tokens_per_second for trial in trials if trial.tokens_per_second]
    return Found(
        params=params,
        tokens=round(fmean(trial.tokens for trial in trials)),
        tokens_per_second=fmean(speeds) if speeds else None,
        context=context,
    )


def cycles_for(params: Params, found: Found | None, stated: Params, scale: Scale) -> list[Cycle]:
    """Plan a training's cycles. A recipe that no trial has `found` is taken to suit the first.

    The values that the user has `stated` hold in all of them, except that windows grow only in the first.
    """
    own = Recipe.from_params(params).model_copy(update={"positions": "all"})
    if found:  # a step keeps its tokens
        own = own.model_copy(update={"batch": max(1, round(own.batch * found.context / scale.context))})

    def recipe_for(tokens: int) -> Recipe:
        scaled = scaled_recipe(
            own,
            found_tokens=found.tokens if found else scale.first_tokens(),
            tokens=tokens,
            context=scale.context,
            training_tokens=scale.training_tokens,
            most_step_tokens=scale.defaults.most_step_tokens,
        )
        return Recipe.from_params({**scaled.params, **stated})

    def later_recipe_for(tokens: int) -> Recipe:
        """Only a fresh model gains from short windows."""
        return Recipe.from_params({**recipe_for(tokens).params, "train.growth": 0.0})

    first = Cycle(end=scale.first_end(found), recipe=recipe_for(scale.first_tokens(found)))
    return plan_cycles(first, scale.options.tokens, later_recipe_for)
