"""On a GPU, a small model's kernels take longer to launch than to run. A CUDA graph of them all is one launch."""

import random
import sys
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

EAGER_STEPS = 3
"""Libraries load and allocate during the first, and the last is watched for what a graph could not repeat."""
Work = Callable[[Tensor, int], Tensor]


class Replay:
    """Runs the forward and backward passes, which must leave their gradients in fresh tensors and return the loss.

    A model that reads a value back from the GPU, or keeps state in Python, goes on without a graph.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._stream = model, device, torch.cuda.Stream(device)
        self._steps, self._repeatable, self._begun = 0, False, torch.cuda.Event()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Work, windows: Tensor, output: int) -> Tensor:
        # The host stays one step ahead at most, or a time budget would be overrun by all that is queued.
        self._begun.synchronize()
        self._begun.record()
        windows, self._steps = windows.pin_memory().to(self._device, non_blocking=True), self._steps + 1
        if self._steps <= EAGER_STEPS:
            return self._rehearse(work, windows, output)
        if self._repeatable and self.graph is None:
            self._capture(work, windows, output)
        if self.graph is None or (windows.shape, output) != (self._windows.shape, self._output):
            self.graph, self._repeatable = None, False  # this step's gradients are not the ones that it writes to
            return work(windows, output)
        self._windows.copy_(windows)
        self.graph.replay()
        return self._loss.clone()

    def _rehearse(self, work: Work, windows: Tensor, output: int) -> Tensor:
        main, before, mode = torch.cuda.current_stream(), python_state(self._model), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main)
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = work(windows, output)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(self._stream)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        self._repeatable = not waited and python_state(self._model) == before
        return loss

    def _capture(self, work: Work, windows: Tensor, output: int) -> None:
        graph, main, self._windows, self._output = (
            torch.cuda.CUDAGraph(),
            torch.cuda.current_stream(),
            windows.clone(),
            output,
        )
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                self._loss = work(self._windows, output)
            self.graph = graph
        except RuntimeError:  # some operator cannot be captured; if it cannot run either, the eager step will say so
            torch.cuda.set_stream(main)


def python_state(model: nn.Module) -> object:
    """What a step may change outside the GPU: the numbers that its modules and their files hold, and random draws."""
    modules = list(model.modules())
    classes = dict.fromkeys(map(type, modules))
    holders = [*modules, *classes, *filter(None, (sys.modules.get(kind.__module__) for kind in classes))]
    held = [
        (name, repr(value) if isinstance(value, int | float) else len(value) if isinstance(value, list) else id(value))
        for holder in holders
        for name, value in [*vars(holder).items(), *getattr(holder, "_buffers", {}).items()]
        if isinstance(value, int | float | list | Tensor)
    ]
    return held, random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
