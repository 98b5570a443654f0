"""From a design to a candidate."""

from dataclasses import replace

from nightloop.config.loop_yaml import Config
from nightloop.models.parse import parse
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role
from nightloop.search.design import Design
from nightloop.search.proposal import Situation, proposal_of
from nightloop.search.walk.moves import Moves


def fly(wiring):
    return parse({"forward": [{"connectome": {"wiring": wiring}}, {"lm_head": {"tie_embedding": False}}]})


def test_a_child_that_has_lost_its_connectome_loses_the_flys_name():
    config = Config(task={"kind": "lm"})
    start = Design(fly("real"), {})
    moves = Moves(config.search.locks, [start], config.lm.context)
    situation = Situation(config=config, starts=[], moves=moves, history=History(), state={})
    parent = proposal_of(situation, start, Role.START, "fly-pure").candidate
    names = [
        proposal_of(situation, child, "mcmc", parent).candidate.name
        for child in (replace(start, params={"train.lr": 0.1}), Design(fly("none"), {}))
    ]
    assert names == ["fly-pure~1", "edgeless~1"]
