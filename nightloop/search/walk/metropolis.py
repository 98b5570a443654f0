"""One Metropolis-Hastings step over designs.

The target distribution is proportional to exp(-score/T - λ·N), where N is the design's description length.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nightloop.search.design import Design
from nightloop.search.walk.distributions import Choose
from nightloop.search.walk.moves import Move, Moves


class Position(NamedTuple):
    """Where a chain stands: at a design, and part of the way through a mode."""

    design: Design
    mode: str | None = None
    steps_left: int = 0
    """In that mode. At 0 the next step draws a new one."""

    def ready(self, moves: Moves, choose: Choose) -> "Position":
        """The position with a step left to take, in a new mode if need be. Which mode never depends on the design."""
        if self.steps_left:
            return self
        mode = moves.modes.draw(choose)
        steps = moves.inner_steps if mode else 1
        return Position(self.design, mode, steps)

    def after(self, design: Design) -> "Position":
        """The position after a step that ended at this design."""
        return Position(design, self.mode, self.steps_left - 1)


class Step(NamedTuple):
    """What one step did."""

    position: Position
    move: Move | None
    """None if the move that was drawn is illegal, breaks a constraint on size, or has no way back."""
    accepted: bool | None
    """None while the move's target has no score; the position is then the one before the step."""


@dataclass(frozen=True)
class Kernel:
    """The chain's transition kernel. `temperature` is T, and `node_cost` is λ."""

    moves: Moves
    temperature: float
    node_cost: float

    def step(self, start: Position, score_of: Callable[[Design], float | None], choose: Choose) -> Step:
        """Draw a move, and accept it with the chance min(1, exp(the fall in energy) · Hastings ratio)."""
        position = start.ready(self.moves, choose)
        here = position.design
        move = self.moves.propose(here, position.mode, choose)
        no_move = Step(position.after(here), move=None, accepted=False)
        if move is None or not self.moves.keeps_constraints(move.target):
            return no_move
        ratio = self.hastings_ratio(move, position.mode)
        if ratio == 0:
            return no_move  # with no way back it would be rejected whatever its score, so it costs no trial

        score = score_of(here)
        proposed_score = score_of(move.target)
        if score is None or proposed_score is None:
            return Step(start, move=move, accepted=None)

        chance = 0.0
        if math.isfinite(proposed_score):
            gain = self.energy(here, score) - self.energy(move.target, proposed_score)
            chance = math.exp(min(0.0, gain + math.log(ratio)))
        if choose((True, False), (chance, 1 - chance)):
            return Step(position.after(move.target), move=move, accepted=True)
        return Step(position.after(here), move=move, accepted=False)

    def hastings_ratio(self, move: Move, mode: str | None) -> float:
        """The chance of proposing the way back, over that of proposing the move.

        Each side sums over the moves of one name. Detailed balance then holds name by name, and so in all.
        """
        back = self.moves.chance(move.name, move.target, move.source, mode)
        if back == 0:
            return 0.0
        return back / self.moves.chance(move.name, move.source, move.target, mode)

    def energy(self, design: Design, score: float) -> float:
        return score / self.temperature + self.node_cost * design.length
