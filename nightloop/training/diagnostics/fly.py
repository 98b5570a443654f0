"""Whether a connectome is alive, and whether the model uses it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

import torch
from torch import Tensor

from nightloop.models.modules.brain import Brain, Trace, participation_ratio
from nightloop.models.modules.model import LanguageModel
from nightloop.models.modules.mushroom import MushroomBody
from nightloop.models.modules.neurons import THRESHOLD, Lif
from nightloop.training.scoring import target_nats

LONGEST = 128
"""A brain's whole trace is kept, so a window is cut to this."""


def brain(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """Of the first, if there are several."""
    if (own := next((module for module in model.modules() if isinstance(module, Brain)), None)) is None:
        return {}
    windows, traces = windows[:, : LONGEST + 1], list[Trace]()
    with own.penalties.register_forward_pre_hook(lambda module, inputs: traces.extend(inputs[0])):
        nats = target_nats(model(windows[:, :-1], auxiliary=[]), windows)
    figures = {"loss": nats.mean().item(), **_interfaces(own), **_gradients(model, own, windows)}
    for power in range(nats.shape[1].bit_length()):
        figures[f"loss_from_position_{2**power}"] = nats[:, 2**power - 1 : 2 ** (power + 1) - 1].mean().item()
    if own.synapses:
        with _without_edges(own):
            figures["loss_without_edges"] = target_nats(model(windows[:, :-1]), windows).mean().item()
    figures |= _activity(own, traces) if traces else {}
    return {f"brain.{name}": value for name, value in figures.items()}


@contextmanager
def _without_edges(own: Brain) -> Iterator[None]:
    synapses, own.synapses = own.synapses, None
    try:
        yield
    finally:
        own.synapses = synapses


def _activity(own: Brain, traces: list[Trace]) -> dict[str, float]:
    drive, activity, current, latent = (torch.cat([trace[part] for trace in traces], dim=1) for part in range(4))
    figures = {
        "firing_share": (activity > (0 if isinstance(own.cells, Lif) else 0.5)).float().mean(),
        "silent_share": (activity <= 1e-3).float().mean(),
        "near_threshold_share": ((current - THRESHOLD).abs() < 0.5).float().mean(),
        "drive_participation": participation_ratio(drive[:, -1]),
        "latent_participation": participation_ratio(latent[:, -1]),
        "latent_std": latent.std(),
    }
    figures |= {
        f"penalty.{name}": getattr(own.penalties, name)(traces, own.up.weight) for name in own.penalties.weights
    }
    if edges := own.synapses:
        output = edges.sources.bincount(edges.weights.abs(), edges.neurons)
        figures["synapse_use"] = (activity.mean((0, 1)) * output).sum() / output.sum()
    sweeps = activity.shape[1] * own.sweeps * bool(own.synapses)
    return {name: value.item() for name, value in figures.items()} | {"sweeps_per_pass": sweeps}


def _interfaces(own: Brain) -> dict[str, float]:
    """Numerical ranks. U = QR, so U and U·D have the singular values of the small R and R·D."""
    small, down = torch.linalg.qr(own.up.weight, mode="r").R, own.down.weight
    matrices = {"rank_up": small, "rank_down": down, "rank_drive": small @ down}
    return {name: torch.linalg.matrix_rank(matrix, rtol=1e-4).item() for name, matrix in matrices.items()}


def _gradients(model: LanguageModel, own: Brain, windows: Tensor) -> dict[str, float]:
    """Relative to the head's: how much of the signal gets back through the brain."""
    weights = [model.head.logits.weight, model.embedding.tokens.weight, own.up.weight]
    with torch.enable_grad():
        loss = target_nats(model(windows[:2, :-1]), windows[:2]).mean()
        head, embedding, up = (one.norm() for one in torch.autograd.grad(loss, weights, materialize_grads=True))
    return {"gradient_embedding": (embedding / head).item(), "gradient_up": (up / head).item()}


def mushroom_body(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """Means over the layers."""
    cells: list[Tensor] = []
    with ExitStack() as hooks:
        bodies = [module for module in model.modules() if isinstance(module, MushroomBody)]
        for body in bodies:
            hooks.enter_context(
                body.register_forward_pre_hook(lambda own, xs: cells.append(own.kenyon_cells(xs[0]) > 0))
            )
        if not bodies:
            return {}
        model(windows[:, :LONGEST])
    return {
        "mushroom_body.firing_share": fmean(own.float().mean().item() for own in cells),
        "mushroom_body.silent_tokens_share": fmean(1 - own.any(-1).float().mean().item() for own in cells),
        "mushroom_body.used_cells_share": fmean(own.flatten(0, 1).any(0).float().mean().item() for own in cells),
    }
