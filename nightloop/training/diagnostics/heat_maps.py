"""Pictures of the liquid layers' lateral coupling."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import nn

from nightloop.errors import InputError
from nightloop.models.modules.liquid import Lateral


def draw_couplings(model: nn.Module, folder: Path) -> list[Path]:
    """One for each layer, on one scale. The identity is taken away, as it would hide all the rest."""
    matrices = [own.coupling.detach().cpu().numpy() for own in model.modules() if isinstance(own, Lateral)]
    if not matrices:
        raise InputError("This model has no mt_lnn layer, so it has no lateral coupling to draw.")
    changes = [matrix - np.eye(len(matrix)) for matrix in matrices]
    limit, paths = max(np.abs(change).max() for change in changes), []
    folder.mkdir(parents=True, exist_ok=True)
    for layer, change in enumerate(changes, 1):
        figure = Figure((5.2, 4.3), layout="constrained")
        axes, slots = figure.subplots(), range(0, len(change), -(-len(change) // 16))
        figure.colorbar(axes.imshow(change, cmap="RdBu_r", vmin=-limit, vmax=limit), label="coupling − identity")
        axes.set(
            title=f"Liquid layer {layer}", xlabel="destination slot", ylabel="source slot", xticks=slots, yticks=slots
        )
        figure.savefig(path := folder / f"lateral-{layer:02}.png", dpi=120)
        paths.append(path)
    return paths
