"""`compare --tune`: before the arms are compared, each gets the same number of trials to tune its parameters.

The tuner is the search's own. It sees one arm's trials at a time, so no arm learns from another.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import Params
from nightloop.config.space import Space, within
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Trial
from nightloop.search.design import Design
from nightloop.search.proposal import Cache, Proposal, Situation, proposal_of, recipe_edit
from nightloop.search.proposers.initial_design import DESIGN_SIZE, initial_points
from nightloop.search.proposers.recipe_offers import best_untried
from nightloop.search.proposers.surrogate import surrogate_of

TUNE = "tune"
"""The name of this proposer."""
FIRST_SEED = 500_000
"""Added to the search's seed. It lies far from the seeds of the search, and from those of the comparison."""
RANDOM_DRAWS = 100
"""If so many draws in a row are known already, the space is taken to be used up."""


def next_trial(trials: int, situation: Situation) -> Proposal | None:
    """The next of the `trials` that each start candidate gets. The arm that has had the fewest goes first."""
    history = situation.history
    for name, arm in sorted(situation.starts, key=lambda start: len(trials_of_arm(history, start[1]))):
        if len(trials_of_arm(history, arm)) >= trials or _spoiled_in_this_run(situation, arm) >= trials:
            continue
        if proposal := _proposal_for(situation, name, arm):
            return replace(proposal, seed=_seed_for(situation, proposal.candidate.id))
    return None


def trials_of_arm(history: History, arm: Design) -> list[Trial]:
    """The trials that count towards an arm's tuning, in order. One that the machine spoiled does not."""
    return [trial for trial in _all_trials_of(history, arm) if history.is_comparable(trial) and not trial.spoiled]


def best_of(history: History, arm: Design, trials: int) -> Design:
    """The design with the best score in the arm's first so many trials, or the arm itself if none has a score."""
    scored = [trial for trial in trials_of_arm(history, arm)[:trials] if trial.sound]
    if not scored:
        return arm
    best = min(scored, key=lambda trial: history.losses([trial]))
    return replace(arm, params=history.candidates[best.candidate].params)


def untuned_part(design: Design, space: Space) -> Design:
    """What tuning leaves as it is: the design without the parameters of the space."""
    return replace(design, params={name: value for name, value in design.params.items() if name not in space})


def _all_trials_of(history: History, arm: Design) -> list[Trial]:
    own = {candidate.id for candidate in history.candidates.values() if arm.id in (candidate.id, candidate.parent)}
    return [trial for trial in history.trials.values() if trial.candidate in own]


def _spoiled_in_this_run(situation: Situation, arm: Design) -> int:
    """These are made up for, but only so often, so that a run ends even on a broken machine."""
    trials = _all_trials_of(situation.history, arm)
    return len([trial for trial in trials if trial.spoiled and trial.id > situation.resumed_at])


def _seed_for(situation: Situation, candidate: str) -> int:
    """All points meet the same seed, so that they differ by their parameters alone. A repeat takes the next."""
    used = {trial.seed for trial in situation.history.trials_of(candidate)}
    return next(seed for seed in count(situation.config.search.seed + FIRST_SEED) if seed not in used)


def _proposal_for(situation: Situation, name: str, arm: Design) -> Proposal | None:
    """The arm as it stands, and after that the first promising point that it has not tried."""
    trials = trials_of_arm(situation.history, arm)
    tried = {trial.candidate for trial in trials}
    if arm.id not in tried:
        return proposal_of(situation, arm, Role.COMPARE, name)

    space = situation.config.space
    parent = situation.history.candidates[arm.id]
    for point in _promising_points(_alone(situation, arm, trials)):
        design = replace(arm, params=within(space, point, usual={}) | dict(untuned_part(arm, space).params))
        if design.id not in tried:
            return proposal_of(situation, design, TUNE, parent, recipe_edit(parent, design.params))
    return None


def _promising_points(alone: Situation) -> Iterator[Params]:
    """The points to try next, as `auto` would choose them. A language model starts from a good recipe already."""
    history = alone.history
    leader = history.leader()
    if not history.traits.trains_models and len(history.candidates) < DESIGN_SIZE:
        yield from initial_points(alone)
    if leader is None and history.finished < len(history.trials):
        return  # the first score is on its way
    if leader and (design := best_untried(alone, surrogate_of(alone), leader)):
        yield design.params

    rng = alone.rng(TUNE, len(history.trials))
    for _ in range(RANDOM_DRAWS):
        yield {name: dimension.at(rng.random()) for name, dimension in alone.config.space.items()}


def _alone(situation: Situation, arm: Design, trials: list[Trial]) -> Situation:
    """The situation of a search that had run only these trials, with the usual values of all that is not tuned."""
    whole = situation.history
    history = History(objective=whole.objective, kind=whole.kind, seed_uses=whole.seed_uses)
    for number, trial in enumerate(trials, start=1):
        candidate = whole.candidates[trial.candidate]
        design = replace(arm, params=_as_the_tuner_sees(candidate.params, situation.config))
        seen = replace(candidate, id=design.id, params=design.params, parent=None)
        history.add_proposal(seen, replace(trial, id=number, candidate=design.id, inputs=0), verdict=None)
    return replace(situation, starts=[(TUNE, arm)], history=history, state={}, state_updates={}, cache=Cache())


def _as_the_tuner_sees(params: Params, config: Config) -> Params:
    return {**config.usual_params, **{name: value for name, value in params.items() if name in config.space}}
