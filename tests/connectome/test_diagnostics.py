"""Each diagnostic on a model whose answer is known."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nightloop.connectome.graph import Graph, write_graph
from nightloop.errors import InputError
from nightloop.models.compiler import build
from nightloop.models.parse import parse
from nightloop.training.diagnostics.diagnose import diagnose
from tests.models.drawn import redrawn
from tests.support import SMALL_BRAIN, graph_file


def pure(*, tied=False, positions="rope", **fields):
    forward = [{"connectome": {"rank": 16} | fields}, {"lm_head": {"tie_embedding": tied, "norm": "none"}}]
    root = {"vocab_size": 8, "d_model": 16, "embed_std": 1, "positions": positions}
    return parse({**root, **SMALL_BRAIN, "forward": forward})


def memory_of(model, windows):
    prefix = "brain.memory_beyond_"
    return {name.removeprefix(prefix): value for name, value in diagnose(model, windows).items() if prefix in name}


@pytest.mark.parametrize("positions", ["rope", "learned"])
@pytest.mark.parametrize("neuron", ["rate", "spiking"])
def test_without_edges_there_is_no_memory(neuron, positions):
    model = redrawn(pure(wiring="none", neuron=neuron, positions=positions), std=0.5)
    memory = memory_of(model, torch.randint(8, (8, 33)))
    assert memory == {f"{context}{end}": 0 for context in (1, 2, 4, 8, 16) for end in ("", ".low", ".high")}


def pairs(rows):
    """Random tokens, of which each is followed by a copy of the one before it: a b a b a b."""
    return torch.randint(8, (rows, 2)).repeat(1, 5)[:, :9]


@pytest.mark.parametrize(
    "fields",
    [{"neuron": "rate"}, {"neuron": "integrating", "normalise": False, "view": "spike", "wiring": "none"}],
    ids=["in the edges", "in the membranes"],
)
def test_a_model_that_learned_to_look_two_tokens_back_gains_ln_8_from_the_second(fields):
    torch.manual_seed(0)
    model = build(pure(**fields), graph_file(400, 3000))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        windows = pairs(32)
        optimizer.zero_grad()
        F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
    memory = memory_of(model, pairs(8))
    assert memory["1"] == pytest.approx(math.log(8), abs=0.6)  # without that token, it can at best guess one of 8
    assert 1 < memory["1.low"] < memory["1"] < memory["1.high"]
    assert abs(memory["2"]) < 0.3


def test_the_gain_is_that_of_each_target_read_alone_and_one_window_has_no_interval():
    model = redrawn(pure(neuron="rate"), std=0.5)
    [window] = torch.randint(8, (1, 9))

    def nats(start, target):
        return F.cross_entropy(model(window[None, start:target])[0, -1], window[target]).item()

    expected = {
        str(context): np.mean([nats(target - context, target) - nats(0, target) for target in range(5, 9)])
        for context in (1, 2, 4)
    }
    assert abs(expected["1"]) > 1e-3
    assert memory_of(model, [window]) == pytest.approx(expected, abs=1e-5)


def test_a_tied_head_does_not_count_as_a_gradient_through_the_brain():
    tied = redrawn(pure(tied=True))
    untied = redrawn(pure())
    untied.load_state_dict(tied.state_dict())
    windows = torch.randint(8, (2, 9))
    F.cross_entropy(untied(windows[:, :-1]).mT, windows[:, 1:]).backward()
    expected = untied.embedding.tokens.weight.grad.norm() / untied.head.logits.weight.grad.norm()
    assert diagnose(tied, windows)["brain.gradient_embedding"] == pytest.approx(expected.item())
    assert tied.head.logits.weight is tied.embedding.tokens.weight

    tied.loops[0].sublayers[0].branch.down.weight.data.zero_()  # nothing gets in
    assert diagnose(tied, windows)["brain.gradient_embedding"] == 0


def chains(path, *, sign=1, sensory=10):
    """Ten chains of four cells, each from a sensory cell to an output cell."""
    cells = np.arange(40)
    graph = Graph(
        pre=cells[:30],
        post=cells[10:],
        counts=np.ones(30),
        ids=cells,
        sign=np.full(40, sign),
        role=np.zeros(40),
        inputs=cells < sensory,
        outputs=cells >= 30,
        name="chains",
        signs="chosen",
    )
    write_graph(graph, path)


def test_a_drive_moves_down_a_chain_by_one_cell_a_hop_and_not_at_all_through_inhibition(tmp_path, cli):
    def spread(**options):
        chains(tmp_path / "chains.graph", **options)
        printed = cli(tmp_path, "connectome", "spread", "chains.graph", "--hops", 4, "--seeds", 3, "--json")
        return json.loads(printed)["spread"]

    rows = spread()
    assert [(row["cells"]["real"], row["outputs"]["real"]) for row in rows] == [(10, 0), (20, 0), (30, 10), (30, 10)]
    assert rows[0]["cells"] == {"real": 10, "shuffled": 10, "interval": [0, 0]}  # a shuffle keeps the degrees
    assert rows[0]["outputs"]["shuffled"] > 0  # but it makes short cuts
    assert "±" in cli(tmp_path, "connectome", "spread", "chains.graph", "--hops", 1, "--seeds", 2)
    assert {row["cells"][wiring] for row in spread(sign=-1) for wiring in ("real", "shuffled")} == {0}
    with pytest.raises(InputError, match="marks 0 of its 40 cells as sensory"):
        spread(sensory=0)
