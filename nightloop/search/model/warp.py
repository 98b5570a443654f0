"""The scale on which losses are modelled. A logarithm keeps disasters from hiding the differences near the top."""

import numpy as np

from nightloop.search.model.encoding import Array

STRAIGHT = 30.0
BENDS = (0.1, 0.3, 1.0, 3.0, STRAIGHT)
"""The offsets that a fit chooses among, in typical gaps from the best loss. The largest hardly bends at all."""
FIRST_BEND = 1.0


class Warp:
    """y = log(loss - best + offset), standardised over these losses."""

    def __init__(self, losses: Array, bend: float) -> None:
        self.bend = bend
        self._best = losses.min()
        typical_gap = (np.median(losses) - self._best) or np.ptp(losses) or 1
        self._offset = bend * typical_gap
        logs = np.log1p((losses - self._best) / self._offset)
        self._mean = logs.mean()
        self._deviation = logs.std() or 1

    def __call__(self, losses: Array) -> Array:
        """The losses on the model's scale. Below the best of them it goes on as a straight line."""
        gaps = (losses - self._best) / self._offset
        return (np.log1p(np.maximum(gaps, 0)) + np.minimum(gaps, 0) - self._mean) / self._deviation

    def loss_per_unit(self, losses: Array) -> Array:
        """The derivative of the loss by y, at these losses."""
        return (np.maximum(losses - self._best, 0) + self._offset) * self._deviation
