"""How a connectome's cells respond to one drive after another. This is the serial part of a brain."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.kernels.native import tuned
from nightloop.models.modules.neurons import THRESHOLD, Integrator, Lif, Rate
from nightloop.models.modules.parts import exact, without_autocast
from nightloop.models.modules.synapses import Synapses


class Circuit(NamedTuple):
    """A brain's cells and edges, with the present values of its gains."""

    cells: Lif | Integrator | Rate
    synapses: Synapses | None
    sweeps: int
    gain: Tensor | None
    """[neurons]: how strongly each cell acts on its targets."""
    strength: Tensor
    """The factor of the drive."""
    driven: Tensor
    """[neurons]: 1 for the cells that get the drive, and else 0."""
    normalise: bool
    """Whether the drive, and the view `current`, are normalised over the cells."""
    view: str
    analog: Tensor | None
    """The weight of the view's smooth part."""


class Excitation(NamedTuple):
    """What the cells carry from one sweep to the next. Each part is [B, neurons]."""

    activity: Tensor | None
    """Without edges, nothing reads it."""
    membrane: Tensor | None
    """Only cells that integrate have one."""


class Response(NamedTuple):
    """What T drives did to the cells."""

    view: Tensor
    """[B, T, neurons]: what is read out after each drive."""
    level: Tensor
    """[B, T, neurons]: each cell's current or, if it integrates, its membrane before any reset. It has no gradient."""
    last_drive: Tensor
    """[B, neurons], as it reached the cells."""
    firing: Tensor
    """The mean activity over all sweeps."""
    after: Excitation


def weighted(x: Tensor, weights: Tensor, normalise: bool) -> Tensor:
    """Multiply x [..., neurons] by weights [neurons], perhaps after normalising it over the cells."""
    if normalise:
        return F.layer_norm(x, x.shape[-1:], weights, eps=1e-6)
    return x * weights


@tuned("circuit")
def respond(drives: Tensor, circuit: Circuit, before: Excitation, at_rest: bool) -> Response:
    """Drive the cells with each of drives [B, T, neurons] in turn. `at_rest` says that no cell has fired yet."""
    drives = weighted(exact(drives), circuit.strength * circuit.driven, circuit.normalise)

    if circuit.synapses or isinstance(circuit.cells, Integrator):
        with without_autocast(drives):  # all that touches a cell's current is kept out of bf16
            activities, levels, firing, after = run_sweeps(drives, circuit, before, at_rest)
    else:  # nothing is carried, so all drives are taken at once
        levels = drives
        activities = circuit.cells(levels)
        firing = activities.mean()
        after = Excitation(activities[:, -1], None)

    view = activities
    if circuit.analog is not None:
        view = view + smooth_view(levels, circuit.analog, circuit)
    return Response(view=view, level=levels.detach(), last_drive=drives[:, -1], firing=firing, after=after)


def run_sweeps(
    drives: Tensor, circuit: Circuit, before: Excitation, at_rest: bool
) -> tuple[Tensor, Tensor, Tensor, Excitation]:
    """Return the activities and levels after each drive, the mean activity, and the last excitation."""
    cells = circuit.cells
    activity, membrane = before
    is_spiking = not isinstance(cells, Rate)
    activities = []
    levels = []
    mean_activities = []
    for drive in drives.unbind(1):
        for _ in range(circuit.sweeps):
            level = drive  # [B, neurons]
            if circuit.synapses:
                level = circuit.synapses(activity, circuit.gain, is_spiking and not at_rest) + drive
            if isinstance(cells, Integrator) and membrane is not None:
                level = membrane.lerp(level, cells.leak())
                activity = cells(level)
                membrane = level * (1 - activity)  # a spike resets it
            else:
                activity = cells(level)
            at_rest = False
            mean_activities.append(activity.mean())
        assert activity is not None
        activities.append(activity)
        levels.append(level)
    firing = torch.stack(mean_activities).mean()
    return torch.stack(activities, dim=1), torch.stack(levels, dim=1), firing, Excitation(activity, membrane)


def smooth_view(levels: Tensor, weight: Tensor, circuit: Circuit) -> Tensor:
    """Give a smooth view of the levels, which brings back the small differences that a threshold erases."""
    if circuit.view == "rate":
        return weight * (4 * (levels - THRESHOLD)).sigmoid()
    return weighted(levels, weight.expand(levels.shape[-1]), circuit.normalise)
