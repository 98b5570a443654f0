"""The mixing of recall's followers into the logits, from favour.c.

Training wants only the cross-entropy of the mixed logits, and one pass gives that and its gradients without writing
them. But a model must not see its targets. So it returns logits that are deferred, and the learner takes it from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_map_only

from nightloop.kernels.loss import Losses, are_targets_of
from nightloop.kernels.native import dense, is_bf16, run

_IS_DEFERRING = ContextVar("is_deferring", default=False)


class Lookups(NamedTuple):
    """What is mixed into the logits, as C wants it."""

    followers: Tensor
    groups: Tensor
    first_seen: Tensor

    def arguments(self, logits: Tensor, trust: Tensor) -> tuple[Tensor | int, ...]:
        """Give the last arguments of each function in favour.c."""
        batch, length, width = logits.shape
        return (*self, batch * length, length, width, self.followers.shape[2], trust.shape[2] // 2)


class Favour(torch.autograd.Function):
    """Logits with followers mixed in."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, trust: Tensor, lookups: Lookups) -> Tensor:
        mixed = torch.empty_like(logits)
        unmixed = logits.new_empty(lookups.followers.shape)
        ctx.arguments = lookups.arguments(logits, trust)
        run("favour_forward", mixed, unmixed, logits, trust, *ctx.arguments)
        ctx.save_for_backward(mixed, unmixed, trust)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> Any:
        mixed, unmixed, trust = ctx.saved_tensors
        d_logits = torch.empty_like(mixed)
        d_trust = torch.empty_like(trust)
        run("favour_backward", d_logits, d_trust, dense(d_mixed), mixed, unmixed, trust, *ctx.arguments)
        return d_logits, d_trust, None


def _mix(logits: Tensor, trust: Tensor, lookups: Lookups) -> Tensor:
    if lookups.followers.max() >= logits.shape[2]:
        raise IndexError("a follower is out of bounds for the vocabulary, as in a memory from a damaged file")
    return Favour.apply(dense(logits), trust, lookups)


class DeferredLogits(Tensor):
    """Mixed logits that are computed when an operator first reads them, as one in an edited export may."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _parts: tuple[Tensor, Tensor, Lookups]
    _values_read: Tensor | None

    @staticmethod
    def __new__(cls, logits: Tensor, trust: Tensor, lookups: Lookups) -> "DeferredLogits":
        self = Tensor._make_wrapper_subclass(cls, logits.shape, dtype=torch.float32, device=logits.device)
        self._parts = (logits, trust, lookups)
        self._values_read = None
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _read(self) -> Tensor:
        if self._values_read is None:
            with torch.no_grad():
                self._values_read = _mix(*self._parts)
        return self._values_read

    def cross_entropy(self, targets: Tensor) -> Tensor | None:
        """Give the losses [B * T] of targets [B, T], or None if they have to come from the logits themselves."""
        logits, trust, lookups = self._parts
        is_untouched = self._values_read is None and not self._backward_hooks
        if not (is_untouched and are_targets_of(logits, targets)):
            return None
        nats = trust.new_empty(targets.numel())
        gradients = [torch.empty_like(logits), torch.empty_like(trust)]
        is_damaged = lookups.followers.new_zeros(())
        inputs = (logits, targets.long().contiguous(), is_bf16(logits), trust)
        run("favoured_cross_entropy", nats, *gradients, is_damaged, *inputs, *lookups.arguments(logits, trust))
        if is_damaged:
            return None
        return Losses.apply(nats, gradients, logits, trust)


class Defer(torch.autograd.Function):
    """Gives deferred logits their place in the graph, for when something does read them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, trust: Tensor, lookups: Lookups) -> Tensor:
        ctx.lookups = lookups
        ctx.save_for_backward(logits, trust)
        return DeferredLogits(logits, trust, lookups)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> Any:
        logits, trust = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            mixed = _mix(logits, trust, ctx.lookups)
        return *torch.autograd.grad(mixed, (logits, trust), d_mixed), None


@contextmanager
def deferring() -> Iterator[None]:
    """Within this, `favour_followers` gives `DeferredLogits` wherever gradients are enabled."""
    token = _IS_DEFERRING.set(True)
    try:
        yield
    finally:
        _IS_DEFERRING.reset(token)


def favour_followers(logits: Tensor, trust: Tensor, followers: Tensor, groups: Tensor, first_seen: Tensor) -> Tensor:
    lookups = Lookups(followers=followers.contiguous(), groups=groups, first_seen=first_seen.int())
    # A reentrant checkpoint runs without gradients, and then gives the logits a place in the graph but not their parts.
    if _IS_DEFERRING.get() and torch.is_grad_enabled():
        return Defer.apply(logits.contiguous(), dense(trust), lookups)
    return _mix(logits, dense(trust), lookups)
