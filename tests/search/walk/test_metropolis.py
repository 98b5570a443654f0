"""The walk's real step function, with every branch of its randomness followed."""

import math
import random
from collections import defaultdict
from copy import deepcopy
from functools import cache

import numpy as np
import pytest

from nightloop.config.constraints import Constraint
from nightloop.config.loop_yaml import Locks
from nightloop.config.space import DEFAULT_RECIPE, starting_params
from nightloop.config.space_reader import read_command_space
from nightloop.models.canonical import canonical, nodes
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.runs.code.store import Code
from nightloop.search.design import Design
from nightloop.search.walk.metropolis import Kernel, Position
from nightloop.search.walk.moves import Moves
from tests.support import ATTENTION, MLP, stack

T = 0.5
NODE_COST = 0.3
MAMBA = {"type": "mamba"}
SPACES = {
    # Three heads do not divide the width, a field comes and goes with its type, and one field is in two groups.
    "types": (
        stack(depth=1),
        {
            "A.type": ["attention", "kda", "mamba"],
            "M.type": ["mlp", "none"],
            "attention.n_heads": [2, 3, 4],
            "attention.n_kv_heads": [None, 1, 2],
            "kda.n_heads": [1, 2],
            "mlp.gated": [False, True],
            "mlp.clamp": [0, 10],
            "act": ["silu", "gelu"],
        },
        {
            "mixer": {"members": ["A.type", "*.n_heads"], "weak_lock": ["attention.n_kv_heads"]},
            "gates": {"members": ["mlp.gated", "attention.n_heads"], "weak_lock": ["mlp.clamp"]},
        },
    ),
    "layers": (
        stack(),
        {
            "layer_loop.iteration": [1, 2, 3],
            "mlp.hidden_dim": [32, 64],
            "layer_loop.share_weights": [False, True],
            "M.override": "free",
            "share.mlp_weights": "free",
            "share.attn_weights": "free",
        },
        {},
    ),
    "wiring": (
        stack(MAMBA),
        {
            "layer_loop.repeats": [0, 1],
            "layer_loop.residual": ["standard", "parallel", "attnres"],
            "attnres.block_size": [1, 2],
            "layer_loop.over-encoding": [False, True],
            "over-encoding.heads": [2, 3],
            "over-encoding.layers": "free",
            "train.batch": [1, 2],
        },
        {"pace": ["train.batch", "layer_loop.repeats"]},
    ),
    "untying": (
        stack(ATTENTION, MLP, depth=1, loop={"execution": [1, 1]}),
        {"layer_loop.repeats": [0, 1], "layer_loop.repeat_untie": "free"},
        {},
    ),
    # A command's parameters, two of which come and go with another.
    "command": (
        {
            "optimizer": ["adam", "sgd", "lion"],
            "momentum": {"low": "0.5", "high": "0.9", "step": "0.2", "when": {"optimizer": ["sgd", "lion"]}},
            "nesterov": {"values": ["true", "false"], "when": {"optimizer": "sgd"}},
            "model": {"width": ["8", "16"]},
        },
        {"*": "free"},
        {"steps": {"members": ["optimizer", "momentum"], "weak_lock": ["nesterov"]}},
    ),
    "loops": (
        stack(MAMBA, MLP, depth=1),
        {"forward.loops": [1, 2], "time_loop.cells": [1, 2], "elman.bias": [True, False], "cell.override": "free"},
        {},
    ),
    "operations": (
        stack(MAMBA, depth=1, d_model=64),
        {
            "forward.loops": [1, 2],
            "operation.type": ["workspace", "coherence"],
            "layer_loop.workspace": [False, True],
            "workspace.n_heads": [1, 4],
        },
        {},
    ),
}


def branches(program):
    """Every result of `program(choose)`, with its probability."""
    scripts = [[]]
    while scripts:
        script = scripts.pop()
        taken = []
        chance = 1.0

        def choose(values, weights, script=script, taken=taken):
            nonlocal chance
            possible = [index for index, weight in enumerate(weights) if weight > 0]
            if len(taken) < len(script):
                index = script[len(taken)]
            else:
                index = possible[0]
                scripts.extend([*taken, other] for other in possible[1:])
            taken.append(index)
            chance *= weights[index] / sum(weights)
            return values[index]

        yield program(choose), chance


def score(design):
    draw = random.Random(design.id).random()
    return math.inf if 0.5 < draw < 0.55 else 2 + draw  # a few candidates fail


class Uncorrected(Kernel):
    """The kernel without its Hastings ratio."""

    def hastings_ratio(self, move, mode):
        return 1.0


def enumerated(space, kernel_type, constraints=()):
    """The designs that the chain can reach, and the matrix from the start of one mode to the start of the next."""
    document, domains, groups = SPACES[space]
    locks = Locks(domains={"*": "fixed"} | domains, groups=groups, entry_weight=0.4, inner_steps=3)
    parameters = read_command_space(deepcopy(document)) if space == "command" else None
    start = (
        Design(Code("a", "b"), starting_params(parameters, {}))
        if parameters
        else Design(parse(document), DEFAULT_RECIPE)
    )
    moves = Moves(locks, [start], context=31, space=parameters, constraints=constraints)
    moves.chance = cache(moves.chance)
    kernel = kernel_type(moves, T, NODE_COST)
    designs = {start.id: start}

    @cache
    def onward(key, mode, steps_left):
        ends = defaultdict(float)
        position = Position(designs[key], mode, steps_left)
        for step, probability in branches(lambda choose: kernel.step(position, score, choose)):
            ends[step.position.design.id, step.position.mode, step.position.steps_left] += probability
            designs.setdefault(step.position.design.id, step.position.design)
        result = defaultdict(float)
        for (reached, *rest), probability in ends.items():
            for end, further in (onward(reached, *rest) if rest[1] else {reached: 1.0}).items():
                result[end] += probability * further
        return result

    rows = {}
    while unvisited := designs.keys() - rows.keys():
        rows |= {key: onward(key, None, 0) for key in unvisited}
    return list(designs.values()), np.array([[rows[a].get(b, 0.0) for b in designs] for a in designs])


def drift(designs, matrix):
    """In total variation: how far one sweep moves the target."""
    lengths = [0 if isinstance(design.setting, Code) else nodes(canonical(design.setting)) for design in designs]
    target = np.exp(-np.array(list(map(score, designs))) / T - NODE_COST * np.array(lengths))
    target /= target.sum()
    assert matrix.sum(1) == pytest.approx(1)
    return np.abs(target @ matrix - target).sum() / 2


@pytest.mark.parametrize("space", SPACES)
def test_the_target_is_stationary_and_only_with_the_hastings_ratio(space):
    designs, matrix = enumerated(space, Kernel)
    assert len(designs) >= 12
    assert drift(designs, matrix) < 1e-12
    assert drift(*enumerated(space, Uncorrected)) > 1e-5


def test_under_a_constraint_on_size_the_target_is_stationary_among_the_designs_that_keep_it():
    limit = size(parse(SPACES["untying"][0]), 31).parameters + 600
    designs, matrix = enumerated("untying", Kernel, [Constraint(metric="parameters", max=limit)])
    sizes = [size(design.setting, 31).parameters for design in designs]
    assert len(designs) >= 12
    assert limit - 100 < max(sizes) <= limit
    assert drift(designs, matrix) < 1e-12
