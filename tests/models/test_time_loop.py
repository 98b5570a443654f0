"""An MLP among a time_loop's cells."""

import torch
import torch.nn.functional as F

from nightloop.models.compiler import build
from nightloop.models.distance import semantic_edits
from nightloop.models.parse import parse
from tests.models.drawn import redrawn
from tests.support import MLP

ELMAN = {"type": "elman"}


def time_loop(*body):
    forward = [{"time_loop": {"body": list(body)}}, {"lm_head": {"norm": "none"}}]
    return parse({"vocab_size": 9, "d_model": 16, "act": "tanh", "norm": "post_layer_norm", "forward": forward})


def test_it_has_no_residual_and_inherits_no_norm():
    model = redrawn(time_loop(ELMAN, MLP))
    elman, mlp = (sublayer.branch for sublayer in model.loops[0].sublayers)
    ids = torch.randint(9, (1, 5))
    h = torch.zeros(16).double()
    outputs = []
    for x in model.embedding.tokens(ids[0]):
        h = (elman.input(x) + elman.recurrent(h)).tanh()
        outputs.append(mlp.down(mlp.up(h).tanh()))
    torch.testing.assert_close(model(ids)[0], model.head(torch.stack(outputs)))


def test_every_weight_of_a_fresh_one_gets_a_gradient():
    model = build(time_loop(MLP, ELMAN, MLP, MLP))
    ids = torch.randint(9, (2, 6))
    F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
    assert all(weight.grad.abs().max() > 1e-5 for weight in model.parameters())


def test_each_is_a_layer_of_its_own_in_the_distance():
    assert semantic_edits(time_loop(MLP, ELMAN), time_loop(ELMAN, MLP))
    assert semantic_edits(time_loop(ELMAN, MLP), time_loop(ELMAN, MLP, MLP))
