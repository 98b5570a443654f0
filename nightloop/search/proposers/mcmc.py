"""`mcmc`: the exact Metropolis-Hastings walk, as a proposer.

A chain steps through known candidates at no cost. Where it needs a score that nobody has, it stops, and that trial is
proposed. At a later turn it replays the step, with the same draws, and goes on.
"""

import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.proposal import Proposal, Situation, design_edit, proposal_of
from nightloop.search.proposers.state_keys import space_key, walk_options_key
from nightloop.search.walk.distributions import chooser
from nightloop.search.walk.metropolis import Kernel, Position, Step

PATIENCE = 2000
"""A chain that meets nothing new in this many steps has ended."""
DEFAULT_MODE = "default"
"""The name under which the steps outside all lock groups are counted."""
BITS_TEMPERATURE = 0.02
"""The default temperature for scores in bits per byte."""
FIRST_SCORE_PER_TEMPERATURE = 100
"""For a metric of the user's, whose scale is unknown, the default is the first score divided by this."""


@dataclass(frozen=True, kw_only=True)
class Chain:
    """One Markov chain, just before its step number `step`. Its draws depend only on `number` and `step`."""

    number: int
    origin: str
    """The id of the start candidate at which it began."""
    current: str
    """The id of the candidate at which it stands."""
    step: int = 0
    mode: str | None = None
    steps_left: int = 0
    """In that mode."""
    ended: bool = False


@dataclass(kw_only=True)
class WalkState:
    """What the walk stores between turns."""

    epoch: list[Any]
    """All that the target distribution and the moves depend on. The walk is exact only while these stay the same."""
    chains: list[Chain] = field(default_factory=list)
    earlier_chains: int = 0
    """How many chains the earlier epochs had. Numbers go on from there, so that no two chains share their draws."""
    modes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each mode, how many `steps` it has had, and how many of those were `legal` and `accepted`."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "WalkState":
        return cls(
            epoch=stored["epoch"],
            chains=[Chain(**chain) for chain in stored["chains"]],
            earlier_chains=stored["earlier_chains"],
            modes=deepcopy(stored["modes"]),
        )

    def add_chain(self, origin: str, current: str) -> None:
        self.chains.append(Chain(number=self.earlier_chains + len(self.chains), origin=origin, current=current))

    def count_step(self, step: Step) -> None:
        """Add a step to the counts of its mode, which `status` shows."""
        counts = self.modes.setdefault(step.position.mode or DEFAULT_MODE, {"steps": 0, "legal": 0, "accepted": 0})
        counts["steps"] += 1
        if step.move:
            counts["legal"] += 1
        if step.accepted:
            counts["accepted"] += 1


def walk(situation: Situation) -> Proposal | None:
    """The trial that the first chain needs, of those that are not waiting for one already."""
    state = _load_state(situation)
    proposal = _advance_chains(situation, state)
    situation.state_updates["walk"] = asdict(state)
    return proposal


def _load_state(situation: Situation) -> WalkState:
    """The stored state, or the first of a new epoch. In that, the chains go on from where they stood."""
    epoch = _epoch(situation)
    stored = situation.state.get("walk")
    if not stored:
        return WalkState(epoch=epoch)
    previous = WalkState.from_json(stored)
    if previous.epoch == epoch:
        return previous

    state = WalkState(epoch=epoch, earlier_chains=previous.earlier_chains + len(previous.chains))
    for chain in previous.chains:
        if chain.origin not in situation.start_ids:
            continue
        if situation.moves.can_leave(situation.moves.design(situation.history.candidates[chain.current])):
            state.add_chain(chain.origin, chain.current)
    return state


def _epoch(situation: Situation) -> list[Any]:
    config = situation.config
    history = situation.history
    epoch: list[Any] = [
        walk_options_key(config.search),
        history.hardware_key,
        situation.start_ids,
        space_key(config.space),
    ]
    if history.inputs:  # version 0 is not stored
        epoch.append(history.inputs)
    return epoch + [str(constraint) for constraint in history.objective.constraints]


def _advance_chains(situation: Situation, state: WalkState) -> Proposal | None:
    """Advance the chains in turn, until one needs a new trial. If all wait, start more, so that no worker is idle."""
    most_chains = len(state.chains) + len(situation.starts) + 1
    for index in range(most_chains):
        if index == len(state.chains):
            origin = _next_origin(situation, state.chains)
            if origin is None:
                return None
            state.add_chain(origin, current=origin)
        if state.chains[index].ended:
            continue
        state.chains[index], proposal = _advance(situation, state, state.chains[index])
        if proposal and not _in_flight(situation.history, proposal.candidate.id):
            return proposal
    return None


def _next_origin(situation: Situation, chains: list[Chain]) -> str | None:
    """The id of the start candidate for a new chain: the best of those that have the fewest chains."""
    history = situation.history
    exhausted = {chain.origin for chain in chains if chain.ended}
    priorities: dict[str, tuple[int, float]] = {}
    for _, start in situation.starts:
        loss = _first_loss(history, start)
        is_awaited = loss is None and _in_flight(history, start.id)
        has_failed = loss == math.inf and not history.is_infeasible(start.id)  # a neighbour may keep the constraints
        if start.id in exhausted or has_failed or is_awaited:
            continue
        its_chains = [chain for chain in chains if chain.origin == start.id]
        priorities[start.id] = (len(its_chains), math.inf if loss is None else loss)
    return min(priorities, key=lambda origin: priorities[origin], default=None)


def _advance(situation: Situation, state: WalkState, chain: Chain) -> tuple[Chain, Proposal | None]:
    """The chain at its first step that lacks a score, and the trial that would give that score."""
    history = situation.history
    kernel = Kernel(situation.moves, _temperature(situation), situation.config.search.node_cost)
    loss_of = partial(_first_loss, history)
    current = history.candidates[chain.current]
    position = Position(situation.moves.design(current), chain.mode, chain.steps_left)
    if loss_of(position.design) is None:
        return chain, Proposal(current, "mcmc")

    for number in range(chain.step, chain.step + PATIENCE):
        step = kernel.step(position, loss_of, chooser(situation.rng("chain", chain.number, number)))
        position = step.position
        if step.move and step.accepted is None:
            current = history.candidates[position.design.id]
            stopped = replace(
                chain, current=current.id, step=number, mode=position.mode, steps_left=position.steps_left
            )
            edit = design_edit(step.move.source, step.move.target)
            return stopped, proposal_of(situation, step.move.target, "mcmc", current, edit)
        state.count_step(step)
    return replace(chain, current=position.design.id, step=chain.step + PATIENCE, ended=True), None


def _temperature(situation: Situation) -> float:
    history = situation.history
    if situation.config.search.temperature:
        return situation.config.search.temperature
    if history.traits.scores_in_bits:
        return BITS_TEMPERATURE
    first_score = next((trial.score for trial in history.trials.values() if trial.score), 1.0)
    return abs(first_score) / FIRST_SCORE_PER_TEMPERATURE


def _in_flight(history: History, candidate: str) -> bool:
    return not all(trial.state.finished for trial in history.trials_of(candidate))


def _first_loss(history: History, design: Design) -> float | None:
    """The design's first result, as a loss: infinite for a failure or a breach, and None while it has none.

    Later seeds are left out, because a state's energy must not change under the chain.
    """
    trials = history.comparable_trials(design.id)
    for trial in trials:
        if trial.at_fault or (trial.sound and history.breach_in([trial])):
            return math.inf
        if trial.pruned:
            return math.inf if trial.estimate is None else history.objective.loss(trial.estimate)
        if not trial.spoiled:
            return next(iter(history.losses([trial])), None)
    if len(trials) > 1:
        return math.inf  # a candidate that the machine loses twice over is likely to be what breaks it
    return None
