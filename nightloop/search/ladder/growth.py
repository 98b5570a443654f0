"""Grown children: a rung's leader with more layers or more width, which a longer training can afford.

Short trials would never favour such a child, so it enters at its parent's rung. It then runs on the rungs below too,
which cost little, and show the forecasts what size is worth.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Trial
from nightloop.search.design import Design
from nightloop.search.ladder.climbs import CLIMB
from nightloop.search.ladder.forecast import Forecasts
from nightloop.search.ladder.night import Night
from nightloop.search.proposal import Proposal, Situation, design_edit, proposal_of
from nightloop.search.walk.distributions import chooser

GROW = "grow"
"""The name of this proposer."""
GROWING = ("auto",)
"""The strategies that grow candidates. The others keep to their own points."""
DEEPER = ("layer_loop.iteration", "time_loop.cells")
WIDER = ("root.d_model", "mlp.hidden_dim", "moe.hidden_dim")
DRAWS = 16
"""So many moves are drawn at a name, in search of its next larger value."""
CLIMBS_PER_CHILD = 2
"""A rung gets a grown child after so many climbs, and waits as many more for each child in a row that did not pay."""


def grown_child(situation: Situation, night: Night, forecasts: Forecasts, rung: float) -> Proposal | None:
    """A grown child of the best candidate that has reached that rung, if one is due there."""
    history = situation.history
    if situation.config.search.strategy not in GROWING or not history.traits.trains_models:
        return None
    parent = next((forecast.candidate for forecast in forecasts if forecast.rung >= rung), None)
    if parent is None or not _is_due(history, night, forecasts, rung):
        return None
    design = situation.moves.design(parent)
    for child in _children(situation, design):
        if child.id not in history.candidates and situation.moves.keeps_constraints(child):
            return replace(proposal_of(situation, child, GROW, parent, design_edit(design, child)), budget=rung)
    return None


def trial_below(history: History, night: Night) -> Proposal | None:
    """The trial of the latest grown child at the rung below its lowest."""
    latest = next((trial for trial in night.latest if trial.proposer == GROW), None)
    if latest is None or not latest.sound:
        return None
    for below, rung in pairwise(night.rungs):
        if rung == latest.budget and not history.at(below).comparable_trials(latest.candidate):
            return Proposal(history.candidates[latest.candidate], GROW, budget=below)
    return None


def _is_due(history: History, night: Night, forecasts: Forecasts, rung: float) -> bool:
    arrivals = [trial for trial in night.latest if trial.budget == rung and trial.proposer in (CLIMB, GROW)]
    children = [trial for trial in arrivals if trial.proposer == GROW]
    climbs_since = arrivals.index(children[0]) if children else len(arrivals)
    has_paid = [_has_paid(history, forecasts, trial) for trial in children]
    misses = has_paid.index(True) if any(has_paid) else len(has_paid)
    return climbs_since >= CLIMBS_PER_CHILD * max(1, misses)


def _has_paid(history: History, forecasts: Forecasts, trial: Trial) -> bool:
    child = history.candidates[trial.candidate]
    own, parents = forecasts.by_id.get(child.id), forecasts.by_id.get(child.parent or "")
    return own is not None and parents is not None and own.gap < parents.gap


def _children(situation: Situation, parent: Design) -> Iterator[Design]:
    """The parent grown in each way that the walk's domains allow. The ways take turns to be first."""
    history = situation.history
    rng = situation.rng(GROW, len(history.trials))
    ways = [DEEPER, WIDER]
    if sum(1 for candidate in history.candidates.values() if candidate.proposer == GROW) % 2:
        ways.reverse()
    for names in (*ways, DEEPER + WIDER):
        yield _enlarged(situation, parent, names, rng)


def _enlarged(situation: Situation, design: Design, names: tuple[str, ...], rng: random.Random) -> Design:
    """The design with the next larger value at each of these names, as far as there is one."""
    moves = situation.moves

    def parameters(other: Design) -> int:
        assert isinstance(other.setting, Setting)
        return size(other.setting, situation.config.lm.context).parameters

    for name in names:
        if name in moves.sites(design.setting):
            drawn = filter(None, (moves.move_at(name, design, chooser(rng)) for _ in range(DRAWS)))
            larger = [move.target for move in drawn if parameters(move.target) > parameters(design)]
            design = min(larger, key=parameters, default=design)
    return design
