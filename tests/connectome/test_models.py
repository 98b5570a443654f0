import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nightloop.config.recipe import Recipe
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.models.modules.brain import participation_ratio
from nightloop.models.modules.graph import Wiring
from nightloop.models.modules.neurons import Lif
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.workspace import Workspace
from nightloop.training.device import Hardware
from nightloop.training.diagnostics.diagnose import diagnose
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers
from tests.models.drawn import redrawn
from tests.support import (
    ATTENTION,
    MLP,
    REPOSITORY,
    SMALL_BRAIN,
    graph_file,
    make_workspace,
    mlflow_runs,
    nightloop,
    report,
    stack,
)

pytestmark = pytest.mark.slow

GRAPH = synthetic(400, 3000)
FLY = [name for name, anchor in ANCHORS.items() if anchor.group == "fly"]


def pure(**fields):
    head = {"lm_head": {"tie_embedding": False, "norm": "none"}}
    return parse(
        {"vocab_size": 8, "d_model": 16, **SMALL_BRAIN, "forward": [{"connectome": {"rank": 12} | fields}, head]}
    )


def learner_of(model, vocab_size, **recipe):
    optimizers = make_optimizers(model, Recipe(**recipe), torch.float32, vocab_size)
    return LocalLearner(model, optimizers, Hardware(torch.device("cpu"), torch.float32), vocab_size)


def normed(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-6).sqrt()


def naive_step(brain, normed_x, state, fields):
    """The cell's equations, with a dense matrix. The state is the activity and the membrane. Returns the latent too."""
    a, v = state
    norm = normed if fields.get("normalise", True) else lambda x: x
    neuron = fields.get("neuron", "spiking")
    counts = torch.zeros(400, 400, dtype=torch.float64)
    counts[GRAPH.post, GRAPH.pre] = torch.tensor(GRAPH.counts).double()
    matrix = counts / counts.sum(1, keepdim=True).clamp(min=1e-9) * torch.tensor(GRAPH.sign)
    m_in, m_out = (torch.tensor(m) if fields.get("input_ports") else 1 for m in (GRAPH.inputs, GRAPH.outputs))
    c = m_in * (1 + F.softplus(brain.raw_drive)) * norm(brain.up.weight @ brain.down.weight @ normed_x)
    for _ in range(fields.get("sweeps", 1)):
        u = (1 + F.softplus(brain.raw_step)) * (matrix @ ((0.5 + F.softplus(brain.raw_gain)) * a) + c)
        if neuron == "rate":
            a = (u - 0.5).sigmoid()
            continue
        v = v + (u - v) / (1 + F.softplus(brain.cells.raw_tau))
        a = (v > 0.5).double()
        if neuron == "integrating":
            u, v = v, v * (1 - a)  # its smooth views show the membrane
        else:
            v = 0
    analog = {"rate": (4 * (u - 0.5)).sigmoid(), "current": norm(u)}.get(fields.get("view", "current"))
    return (a, v), brain.read.weight @ (m_out * (a if analog is None else a + F.softplus(brain.raw_analog) * analog))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"neuron": "rate", "view": "rate"},
        {"view": "spike", "sweeps": 3, "input_ports": "real", "output_ports": "real"},
        {"neuron": "integrating", "view": "spike", "normalise": False},
        {"neuron": "integrating", "sweeps": 2},
        {"neuron": "rate", "normalise": False},
    ],
)
def test_the_pure_model_against_its_equations(fields):
    model, ids = redrawn(pure(**fields), std=0.3), torch.randint(8, (1, 6))
    brain = model.loops[0].sublayers[0].branch
    state, expected = (brain.raw_rest.sigmoid(), 0), []
    for x in model.embedding.tokens(ids[0]):
        state, latent = naive_step(brain, brain.norm(x), state, fields)
        assert 0 < state[0].mean() < 1
        expected.append(model.head.logits(latent))
    torch.testing.assert_close(model(ids)[0], torch.stack(expected), atol=1e-5, rtol=1e-5)


def test_the_hybrid_reads_before_it_writes_and_keeps_the_brain_out_of_the_stream():
    mamba = {"type": "mamba", "state_dim": 2}
    model = redrawn(parse(stack(mamba, MLP, loop={"brain": {"chunk": 3, "rank": 5}}, **SMALL_BRAIN)))
    own, ids = model.loops[0], torch.randint(1024, (1, 8))
    a = own.brain.raw_rest.sigmoid()
    latent, states, outputs = own.brain.read(a), {}, []
    for x in model.embedding.tokens(ids).split(3, dim=1):
        for layer in own.loop.sublayers:
            y, states[layer] = layer.branch(layer.norm(x + own.back(latent)), states.get(layer), None)
            x = x + y
        outputs.append(x)
        (a, _), latent = naive_step(own.brain, own.brain.norm(x[0]).mean(0), (a, 0), {})
    torch.testing.assert_close(model(ids), model.head(torch.cat(outputs, dim=1)), atol=1e-6, rtol=1e-5)


def test_the_mushroom_body_against_its_equations():
    body = redrawn(parse(stack(ATTENTION, {"type": "mushroom_body", "sparsity": 0.2}, **SMALL_BRAIN))).loops[0]
    body, x = body.sublayers[1].branch, torch.randn(1, 9, 16).double()
    counts = np.zeros((400, 400))
    counts[GRAPH.pre, GRAPH.post] = GRAPH.counts
    p, q, apl = (
        torch.tensor(counts[GRAPH.having(a)][:, GRAPH.having(b)])
        for a, b in [("PN", "KC"), ("KC", "MBON"), ("APL", "KC")]
    )
    h = body.norm(body.up(x) @ F.normalize(p, 1, dim=1))
    h = h - F.softplus(body.raw_apl) * h.relu().mean(-1, keepdim=True) * apl[0] / apl.max()
    z = (h / (1 + F.softplus(body.cells.raw_tau)) > 0.5) & (h >= h.sort(descending=True).values[..., 3:4])
    assert z.any()
    torch.testing.assert_close(
        body(x, None, None)[0], body.down(z.double() @ F.normalize(q, 1, dim=1)), atol=1e-6, rtol=0
    )


def test_lif_counts_spikes_and_has_the_superspike_gradient():
    current = torch.tensor([0.4, 0.6, 0.8, 1.2], requires_grad=True)  # τ = 2: after n steps v = I (1 − 2⁻ⁿ)
    assert Lif(steps=4)(current).tolist() == [0, 1, 2, 4]
    Lif()(current).sum().backward()
    torch.testing.assert_close(current.grad, 0.5 / (1 + 10 * (current / 2 - 0.5).abs()) ** 2)


@pytest.mark.parametrize("name", FLY)
def test_a_fresh_anchor_is_alive_and_training_moves_all_but_its_wiring(name):
    torch.manual_seed(0)
    model, windows = build(load(ANCHORS[name].path), graph_file()), torch.randint(1024, (8, 33))
    figures, before = diagnose(model, windows), {key: value.clone() for key, value in model.state_dict().items()}
    is_pure = name in ("fly-pure", "fly-spiking")
    if not is_pure:
        assert 0.04 < figures["mushroom_body.firing_share"] <= 7 / 144 + 1e-6
        assert figures["mushroom_body.silent_tokens_share"] == 0
    if "mb" not in name:
        assert 0.05 < figures["brain.firing_share"] < 0.6
        assert figures["brain.sweeps_per_pass"] == (32 if is_pure else 3)
    learner = learner_of(model, 1024)
    learner.step(windows, 32, 1.0)
    assert learner.mean_loss() == pytest.approx(math.log(1024), abs=0.25 if is_pure else 6)
    for _ in range(2):
        learner.step(windows, 32, 1.0)
    moved = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert moved == {key for key, _ in model.named_parameters(remove_duplicate=False)}


def test_the_floors_hold_and_masked_cells_get_no_drive():
    brain = build(pure(input_ports="random"), graph_file(400, 3000)).loops[0].sublayers[0].branch
    with torch.no_grad():
        for name in ("raw_gain", "raw_step", "raw_drive"):
            brain.get_parameter(name).fill_(-1e4)
    trace, _ = brain.run(torch.randn(4, 2, 16), None)
    assert (trace.last_drive[0] != 0).sum() == GRAPH.inputs.sum()
    assert (trace.last_drive[0] != 0).tolist() != GRAPH.inputs.tolist()
    assert trace.firing > 0
    assert (trace.level[:, -1] - trace.last_drive).abs().max() > 0.01


@pytest.mark.parametrize("wiring", ["real", "none"])
def test_only_edges_carry_the_past(wiring):
    """Each target is the token before the last input."""
    torch.manual_seed(0)
    model = build(pure(neuron="rate", wiring=wiring), graph_file(400, 3000))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        ids = torch.randint(8, (32, 5))
        loss = F.cross_entropy(model(ids)[:, 1:].mT, ids[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2 if wiring == "real" else loss > 0.95 * math.log(8)
    assert torch.allclose(model(ids)[:, -1], model(ids[:, -1:])[:, 0], atol=1e-5) == (wiring == "none")


def test_shuffled_wiring_is_renormalised_and_keeps_the_mushroom_bodys_degrees():
    wiring = Wiring(graph_file(400, 3000))
    weights, targets, _ = wiring.synapses(shuffled=True)
    torch.testing.assert_close(targets.bincount(weights.abs()), (targets.bincount() > 0).float())
    for real, control in zip(wiring.real_pathway[:2], wiring.shuffled_pathway[:2], strict=True):
        assert not torch.equal(real, control)
        assert all(torch.equal((real > 0).sum(axis), (control > 0).sum(axis)) for axis in (0, 1))


def test_the_penalties():
    vectors = torch.randn(8, 30, dtype=torch.float64)
    spread = torch.linalg.eigvalsh(vectors.T.cov())
    torch.testing.assert_close(participation_ratio(vectors), spread.sum() ** 2 / spread.square().sum())
    assert participation_ratio(torch.ones(8, 30)) == 1
    model, auxiliary = build(pure(firing=2, orthogonality=1, participation=0.1), graph_file(400, 3000)), []
    brain = model.loops[0].sublayers[0].branch
    brain.up.weight.data[:] = brain.up.weight.data[:, :1]  # collapsed to one direction
    model(ids := torch.zeros(5, 4, dtype=torch.long), auxiliary=auxiliary)
    activity = brain.cells(brain.run(brain.norm(model.embedding.tokens(ids)), None)[0].level)
    expected = [2 * (activity.mean().item() - 0.05) ** 2, 11 / 12, 0.1 * 2 * (1 - 1 / 4)]
    assert [penalty.item() for penalty in auxiliary] == pytest.approx(expected, rel=1e-4)
    assert diagnose(model, ids)["brain.rank_up"] == 1


def test_the_published_size_less_its_unused_matrix_and_time_constant():
    setting = load(REPOSITORY / "examples" / "settings" / "fly-pure-malecns.json")
    assert size(setting, 32).parameters == 186_168_794 - 512 * 512 - 1


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"start": ["fly-mb"]}, "nightloop connectome get larva"),
        ({"wiring": "malecns"}, r"task\.wiring: .*nightloop connectome get malecns"),
        ({"wiring": "text.jsonl"}, r"nightloop connectome build text\.jsonl"),
        ({"wiring": "bare.graph", "start": ["fly-mb"]}, "no whole mushroom body"),
    ],
)
def test_missing_wiring_is_never_replaced(tmp_path, cli, task, message):
    (make_workspace(tmp_path, task=task) / "bare.csv").write_text("1,2\n2,3\n")
    cli(tmp_path, "connectome", "build", "bare.csv", "--out", "bare.graph")
    with pytest.raises(InputError, match=message):
        search_plan(Workspace(tmp_path))


def test_init_fly_then_run_then_export(tmp_path, cli):
    cli(tmp_path, "init", "fly")
    make_workspace(tmp_path / "other")
    write_graph(GRAPH, tmp_path / "small.graph")
    config = (
        (tmp_path / "loop.yaml").read_text().replace("name: fly", "name: test").replace("trial: 30s", "tokens: 2100")
    )
    config = config.replace("final: 8m", "")
    config = config.replace("# data: tinystories", "data: other/text.jsonl\n  score_tokens: 256\n  vocab_size: 300")
    (tmp_path / "loop.yaml").write_text(config.replace("wiring: synthetic", "wiring: small.graph"))
    assert "SYNTHETIC" in nightloop(tmp_path, "run", "--trials", "10").stdout
    trials = report(tmp_path, "trials")
    assert {trial["state"] for trial in trials} == {"done"}
    assert {"mcmc", "gp"} <= {trial["proposer"] for trial in trials}
    run = mlflow_runs(tmp_path)[1][0]
    assert {"brain.firing_share", "brain.loss_without_edges", "brain.penalty.participation"} <= run.data.metrics.keys()
    assert "SYNTHETIC" in run.data.tags["wiring"]

    cli(tmp_path, "setting", "export", "champion", "--out", "model.py")
    use = "import sys; sys.modules['nightloop'] = None; import model, torch\n"
    use += "print(model.build(9)(torch.ones(1, 2).long()).shape[2])"
    assert json.loads(subprocess.check_output([sys.executable, "-c", use], cwd=tmp_path)) == 9

    (tmp_path / "loop.yaml").write_text(config)
    assert "task.wiring: it is another graph" in nightloop(tmp_path, "run", status=2).stderr
