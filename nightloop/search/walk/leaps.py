"""Several moves in one go, with no score in between. They reach edits that pay only together."""

import random

from nightloop.search.design import Design
from nightloop.search.walk.distributions import chooser
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.names import SIZES

LONGEST_LEAP = 3
GROUP_SHARE = 0.5
"""How often a leap is within a lock group, and not among the sizes."""
FITTING_DRAWS = 24
"""How many moves are drawn at most, to bring a design within the constraints on its size."""


def leap(moves: Moves, design: Design, rng: random.Random) -> Design:
    """The design after moves at two or three names that belong together: its sizes, or the members of a lock group."""
    present = moves.sites(design.setting)
    sizes = [name for name in SIZES if name in present]
    groups = [[name for name in group.members if name in present] for group in moves.groups.values()]
    groups = [members for members in groups if len(members) > 1]
    names = sizes
    if groups and (len(sizes) < 2 or rng.random() < GROUP_SHARE):
        names = rng.choice(groups)
    if len(names) < 2:
        return design
    for name in rng.sample(names, rng.randint(2, min(LONGEST_LEAP, len(names)))):
        design = _moved(moves, design, name, rng)
    return design


def fitted(moves: Moves, design: Design, rng: random.Random) -> Design:
    """The design with other sizes, if its own break the constraints. Only the moves that bring it nearer are kept."""
    for _ in range(FITTING_DRAWS):
        if moves.keeps_constraints(design):
            break
        if sizes := [name for name in SIZES if name in moves.sites(design.setting)]:
            design = min(design, _moved(moves, design, rng.choice(sizes), rng), key=moves.size_excess)
    return design


def _moved(moves: Moves, design: Design, name: str, rng: random.Random) -> Design:
    """The design after a move at this name, or as it is if it has lost the name or the move is illegal."""
    if name not in moves.sites(design.setting):
        return design
    move = moves.move_at(name, design, chooser(rng))
    return move.target if move else design
