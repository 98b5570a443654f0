"""Whether a connectome is alive, and whether the model uses it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

import torch
from torch import Tensor
from torch.func import functional_call

from nightloop.models.modules.brain import Brain, Trace, participation_ratio
from nightloop.models.modules.model import LanguageModel
from nightloop.models.modules.mushroom import MushroomBody
from nightloop.models.modules.neurons import THRESHOLD, Rate
from nightloop.training.diagnostics.inspection import modules_of
from nightloop.training.diagnostics.memory import memory
from nightloop.training.scoring import target_nats

LONGEST = 128
"""A brain's whole trace is kept, so a window is cut to this."""
RATE_FIRING = 0.5
"""A rate cell counts as firing above this activity."""
SILENT = 1e-3
NEAR_THRESHOLD = 0.5


def connectome(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """The figures of the model's first whole connectome, if it has one."""
    brains = modules_of(model, Brain)
    if not brains:
        return {}
    brain = brains[0]
    windows = windows[:, : LONGEST + 1]
    traces: list[Trace] = []
    with brain.penalties.register_forward_pre_hook(lambda module, inputs: traces.extend(inputs[0])):
        nats = target_nats(model(windows[:, :-1], auxiliary=[]), windows)

    figures = {"loss": nats.mean().item()}
    figures |= _ranks(brain)
    figures |= _gradients(model, brain, windows)
    figures |= memory(model, windows, nats)
    if brain.synapses:
        with _without_edges(brain):
            figures["loss_without_edges"] = target_nats(model(windows[:, :-1]), windows).mean().item()
    if traces:
        figures |= _activity(brain, traces)
    return {f"brain.{name}": value for name, value in figures.items()}


@contextmanager
def _without_edges(brain: Brain) -> Iterator[None]:
    synapses = brain.synapses
    brain.synapses = None
    try:
        yield
    finally:
        brain.synapses = synapses


def _activity(brain: Brain, traces: list[Trace]) -> dict[str, float]:
    level = torch.cat([trace.level for trace in traces], dim=1)
    latent = torch.cat([trace.latent for trace in traces], dim=1)
    activity = brain.cells(level)
    firing = RATE_FIRING if isinstance(brain.cells, Rate) else 0
    figures = {
        "firing_share": _share(activity > firing),
        "silent_share": _share(activity <= SILENT),
        "near_threshold_share": _share((level - THRESHOLD).abs() < NEAR_THRESHOLD),
        "drive_participation": participation_ratio(traces[-1].last_drive).item(),
        "latent_participation": participation_ratio(latent[:, -1]).item(),
        "latent_std": latent.std().item(),
    }
    for name in brain.penalties.weights:
        penalty = getattr(brain.penalties, name)
        figures[f"penalty.{name}"] = penalty(traces, brain.up.weight).item()

    edges = brain.synapses
    if not edges:
        return figures | {"sweeps_per_pass": 0}
    outgoing_weight = edges.sources.bincount(edges.weights.abs(), edges.neurons)
    used_weight = activity.mean((0, 1)) * outgoing_weight
    figures["synapse_use"] = (used_weight.sum() / outgoing_weight.sum()).item()
    figures["sweeps_per_pass"] = activity.shape[1] * brain.sweeps
    return figures


def _ranks(brain: Brain) -> dict[str, float]:
    """The numerical ranks of the maps into and out of the brain, U and D, and of their product."""
    # U = QR, so U and U·D have the singular values of the small R and R·D.
    up = torch.linalg.qr(brain.up.weight, mode="r").R
    down = brain.down.weight
    matrices = {"rank_up": up, "rank_down": down, "rank_drive": up @ down}
    return {name: torch.linalg.matrix_rank(matrix, rtol=1e-4).item() for name, matrix in matrices.items()}


def _gradients(model: LanguageModel, brain: Brain, windows: Tensor) -> dict[str, float]:
    """How much of the signal gets back through the brain: norms of gradients, relative to the head's."""
    # The head gets a copy of its weights. If they are the embedding's too, the two gradients would be one.
    head_weight = model.head.logits.weight.detach().clone().requires_grad_()
    weights = [head_weight, model.embedding.tokens.weight, brain.up.weight]
    with torch.enable_grad():
        logits = functional_call(model, {"head.logits.weight": head_weight}, windows[:2, :-1], tie_weights=False)
        loss = target_nats(logits, windows[:2]).mean()
        head, embedding, up = torch.autograd.grad(loss, weights, materialize_grads=True)
    return {
        "gradient_embedding": (embedding.norm() / head.norm()).item(),
        "gradient_up": (up.norm() / head.norm()).item(),
    }


def mushroom_body(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """How the Kenyon cells fire, as means over the layers that have any."""
    bodies = modules_of(model, MushroomBody)
    if not bodies:
        return {}
    layers: list[Tensor] = []  # whether each cell fires, [batch, time, cells]

    def note_firing(body: MushroomBody, inputs: tuple[Tensor, ...]) -> None:
        layers.append(body.kenyon_cells(inputs[0]) > 0)

    with ExitStack() as hooks:
        for body in bodies:
            hooks.enter_context(body.register_forward_pre_hook(note_firing))
        model(windows[:, :LONGEST])
    return {
        "mushroom_body.firing_share": fmean(_share(fires) for fires in layers),
        "mushroom_body.silent_tokens_share": fmean(1 - _share(fires.any(-1)) for fires in layers),
        "mushroom_body.used_cells_share": fmean(_share(fires.flatten(0, 1).any(0)) for fires in layers),
    }


def _share(mask: Tensor) -> float:
    return mask.float().mean().item()
