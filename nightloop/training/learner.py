"""A model as the trainer, the scorer and the audits use it: here, or in a process of its own."""

import inspect
import math
import time
import typing
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nightloop.config.recipe import Recipe
from nightloop.kernels.favour import DeferredLogits, deferring
from nightloop.training.cuda_graph import GraphedSteps
from nightloop.training.device import Hardware
from nightloop.training.optimizer import Optimizer, clip_gradients, make_optimizers
from nightloop.training.scoring import target_nats
from nightloop.training.tables import add_dropout

GRADIENT_NORM = 1.0


class ModelError(Exception):
    """An error that is the fault of the user's model file."""


class Learner(typing.Protocol):
    """A model with its optimizers."""

    parameters: int

    def step(self, windows: Tensor, output: int, rate: float) -> None:
        """Learn the last `output` tokens of each window, at that share of the peak rates. A GPU may lag a step."""

    def mean_loss(self) -> float:
        """The mean loss of the steps since the last call. It waits for them."""

    def logits(self, ids: Tensor, last: int, exact: bool = False) -> Tensor:
        """The logits [B, last, V] of the last positions, in evaluation mode. `exact` is fp32 on any hardware."""

    def perturb(self, seed: int, sizes: Sequence[float]) -> None:
        """Make the weights the trained ones, times 1 + Gaussian noise of each size in turn."""

    def largest_weight(self) -> float:
        """The largest absolute value among the weights."""

    def cpu_seconds(self) -> float:
        """A clock that runs while the model has a core."""


class LocalLearner:
    """A learner in this process. A step's windows are split over `passes`, whose gradients are accumulated.

    A model may take `last` and `auxiliary` in `forward`, and have an `after_step`, as ours and their exports do.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        hardware: Hardware,
        vocab_size: int,
        passes: int = 1,
        clip: float = GRADIENT_NORM,
    ) -> None:
        self._model = model
        self._call_model = model
        """The model itself, or its compiled form."""
        self._optimizers = optimizers
        self._hardware = hardware
        self._vocab_size = vocab_size
        self._passes = passes
        self._clip = clip
        self._weights = list(model.parameters())
        self._trained_weights: list[Tensor] = []
        """A copy, taken before the first perturbation."""
        self._peak_rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        self._forward_options = inspect.signature(model.forward).parameters.keys() & {"last", "auxiliary"}
        self.parameters = sum(weight.numel() for weight in self._weights)
        self._losses: list[Tensor] = []
        self.graphed = GraphedSteps(model, hardware.device) if hardware.device.type == "cuda" else None
        model.train()

    @classmethod
    def following(cls, recipe: Recipe, model: nn.Module, hardware: Hardware, vocab_size: int) -> typing.Self:
        """A learner with the recipe's optimizers and dropout, for a model that is on the device already."""
        add_dropout(model, recipe.dropout, vocab_size)
        return cls(model, make_optimizers(model, recipe, hardware.precision, vocab_size), hardware, vocab_size)

    def step(self, windows: Tensor, output: int, rate: float) -> None:
        if self.graphed:
            loss = self.graphed.run(self._learn, windows, output, rate)
        else:
            loss = self._learn(windows, output, rate)
        self._losses.append(loss)

    def mean_loss(self) -> float:
        mean = torch.stack(self._losses).mean().item()
        self._losses.clear()
        return mean

    def _learn(self, windows: Tensor, output: int, rate: float | Tensor) -> Tensor:
        """One whole step. In a CUDA graph the rate is a tensor, so that it can change from one replay to the next."""
        for group, peak in self._peak_rates:
            group["lr"] = peak * rate
        loss = self._differentiate(windows, output)
        for optimizer in self._optimizers:
            optimizer.step()
        if after_step := getattr(self._model, "after_step", None):
            after_step()
        return loss

    def _differentiate(self, windows: Tensor, output: int) -> Tensor:
        """Sets the weights' gradients, clipped, and returns the loss."""
        for weight in self._weights:
            weight.grad = None
        with deferring():  # also in the backward pass, where a model with checkpoints must repeat what it did
            losses = [self._accumulate(rows, output) for rows in windows.chunk(self._passes)]
        if self._weights:
            clip_gradients(self._weights[0], self._weights, self._clip)
        return torch.stack(losses).mean()

    def _accumulate(self, windows: Tensor, output: int) -> Tensor:
        """Adds one pass's share to the weights' gradients, and returns its loss."""
        auxiliary: list[Tensor] = []
        with self._hardware.autocast():
            logits = self._forward(windows[:, :-1], output, auxiliary)
        loss = self._nats(logits, windows).mean()
        if loss.requires_grad:
            (sum(auxiliary, loss) / self._passes).backward()
        return loss.detach()

    def _nats(self, logits: Tensor, windows: Tensor) -> Tensor:
        """The loss of each target, in fp32."""
        if isinstance(logits, DeferredLogits):
            nats = logits.cross_entropy(windows[:, -logits.shape[1] :])
            if nats is not None:
                return nats
        if logits.is_cpu and logits.dtype == torch.bfloat16 and self._hardware.is_bf16:
            with self._hardware.autocast():  # under which the kernel widens one row at a time
                return target_nats(logits, windows)
        return target_nats(logits.float(), windows)

    def compile(self) -> None:
        self._call_model = typing.cast(nn.Module, torch.compile(self._model))
        self.graphed = None

    @torch.no_grad()
    def logits(self, ids: Tensor, last: int, exact: bool = False) -> Tensor:
        if self._model.training:
            self._model.eval()
        with self._hardware.autocast(enabled=not exact):
            return self._forward(ids, last, None)

    @torch.no_grad()
    def perturb(self, seed: int, sizes: Sequence[float]) -> None:
        self._trained_weights = self._trained_weights or [weight.clone() for weight in self._weights]
        generator = torch.Generator().manual_seed(seed)
        for weight, trained in zip(self._weights, self._trained_weights, strict=True):
            weight.copy_(trained)
        for size in sizes:
            for weight in filter(torch.is_floating_point, self._weights):
                noise = torch.randn(weight.shape, generator=generator).to(weight.device)
                weight.mul_(1 + size * noise)

    def largest_weight(self) -> float:
        return nn.utils.get_total_norm([weight for weight in self._weights if weight.numel()], math.inf).item()

    def cpu_seconds(self) -> float:
        return time.thread_time()

    def _forward(self, ids: Tensor, last: int, auxiliary: list[Tensor] | None) -> Tensor:
        offered = {"last": last, "auxiliary": auxiliary}
        options = {name: offered[name] for name in self._forward_options}
        # A copy, or the targets would lie in the storage behind the view.
        ids = ids.to(self._hardware.device, copy=True, memory_format=torch.contiguous_format)
        logits = self._call_model(ids, **options)
        self._require_logits(logits, ids, last)
        if logits.shape[1] == last:
            return logits  # a slice's gradient costs a copy, even if it leaves nothing out
        return logits[:, -last:]

    def _require_logits(self, result: object, ids: Tensor, last: int) -> None:
        shapes = [[*ids.shape, self._vocab_size]]
        if "last" in self._forward_options:
            shapes.append([len(ids), last, self._vocab_size])

        if not isinstance(result, Tensor):
            returned = type(result).__name__
        elif result.is_floating_point() and list(result.shape) in shapes:
            return
        else:
            returned = f"{result.dtype} {list(result.shape)}"
        raise ModelError(f"forward must return logits {shapes[0]} for ids {list(ids.shape)}, and returned {returned}")
