"""A whole training step as one CUDA graph. A small model's kernels take longer to launch than to run."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from nightloop.training.python_state import PythonState, python_state

EAGER_STEPS = 2
"""Libraries load and the optimisers allocate during the first. The last is watched for what a graph cannot repeat."""
Step = Callable[[Tensor, int, Tensor], Tensor]
"""From windows, how many of their tokens are learned, and the share of the peak rates, to the loss."""


class GraphedSteps:
    """Runs training steps on a GPU: a few in the ordinary way, and the rest by replaying a capture of the next.

    A model that reads a value back from the GPU, or keeps state in Python, goes on without a graph.
    When the windows change shape, as growing ones do a few times, the graph is dropped and another is made.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._shape: tuple[int, ...] = ()
        self._steps = 0
        """How many steps have had that shape."""
        self._last_step_begun = torch.cuda.Event()
        self._rate = torch.zeros((), device=device)
        self._state: PythonState | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.why_eager: str | None = None

    def run(self, step: Step, windows: Tensor, output: int, rate: float) -> Tensor:
        self._stay_one_step_ahead()
        self._begin_anew_unless((*windows.shape, output))
        self._steps += 1
        self._rate.fill_(rate)
        windows = windows.pin_memory().to(self._device, non_blocking=True)
        # On its own thread, a backward pass would not count as this trial's use of the CPU.
        with torch.autograd.set_multithreading_enabled(False):
            if self._steps <= EAGER_STEPS:
                return self._rehearse(step, windows, output)
            if self._steps == EAGER_STEPS + 1 and not self.why_eager:
                self._capture(step, windows, output)
            if not self.graph:
                return step(windows, output, self._rate)
        self._windows.copy_(windows)
        self.graph.replay()
        return self._loss.clone()

    def _begin_anew_unless(self, shape: tuple[int, ...]) -> None:
        """Each shape is rehearsed too: it may need new kernels, or give a weight its first gradient and so a state."""
        stays_eager = self._steps >= EAGER_STEPS and self.why_eager
        if shape == self._shape or stays_eager:
            return
        torch.cuda.synchronize(self._device)  # the last replay may still be using the graph's memory
        self.graph = None
        self._shape = shape
        self._steps = 0

    def _stay_one_step_ahead(self) -> None:
        """Any further, and a time budget would be overrun by all that is queued."""
        while not self._last_step_begun.query():
            pass  # a driver may sleep in `synchronize`, and that would look like being starved of CPU
        self._last_step_begun.record()

    def _rehearse(self, step: Step, windows: Tensor, output: int) -> Tensor:
        """An ordinary step, on the stream that the capture will use."""
        main = torch.cuda.current_stream()
        side = _side_stream(self._device)
        before = python_state(self._model)
        usual_mode = torch.cuda.get_sync_debug_mode()
        side.wait_stream(main)
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(side):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step(windows, output, self._rate)
            finally:
                torch.cuda.set_sync_debug_mode(usual_mode)
        main.wait_stream(side)
        self._state = python_state(self._model)  # it also keeps alive every tensor that the graph will read
        if any("called a synchronizing" in str(warning.message) for warning in caught or ()):
            self.why_eager = "it reads a value back from the GPU"
        elif self._state != before:
            self.why_eager = "it keeps state in Python"
        else:
            self.why_eager = None
        return loss

    def _capture(self, step: Step, windows: Tensor, output: int) -> None:
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        generator = torch.cuda.default_generators[self._device.index]
        spare_generator = generator.clone_state()
        self._windows = windows.clone()
        try:
            with torch.cuda.graph(graph, stream=_side_stream(self._device)):
                self._loss = step(self._windows, output, self._rate)
        except RuntimeError:  # if the operator cannot run at all, the eager step will say so
            # Torch leaks the graph's memory. Only a model file comes here, and its process ends with its trial.
            torch.cuda.set_stream(main)
            generator.graphsafe_set_state(spare_generator)  # the old one still takes itself to be in a capture
            self.why_eager = "one of its operators cannot be captured"
        else:
            self.graph = graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all trials, since the matrix library keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)
