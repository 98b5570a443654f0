"""The liquid layer's leaky memories and the MLPs of its gate, from liquid.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, in_whole_vectors, run


class Remember(torch.autograd.Function):
    """Runs the memories over u [slots, rows, width]. Their state is [slots, batch, scales, pitch].

    The weights are [slots, width, scales, pitch], and the traits [slots, 4, scales, pitch].
    """

    @staticmethod
    def forward(ctx: Any, first: Tensor, u: Tensor, weights: Tensor, traits: Tensor) -> Any:
        slots, rows, width = u.shape
        _, batch, scales, pitch = first.shape
        ctx.shape = torch.tensor([slots, rows, batch, width, pitch, scales * pitch], device="cpu")  # `memory_shape`
        blended = torch.empty_like(u)
        last = first.clone()
        run("memories_forward", blended, last, u, weights, traits, ctx.shape)
        ctx.save_for_backward(first, u, weights, traits)
        return blended, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_blended: Tensor, d_last: Tensor) -> Any:
        first, u, weights, traits = ctx.saved_tensors
        d_u = torch.empty_like(u)
        d_first = dense(d_last).clone()
        d_weights = torch.empty_like(weights)
        d_traits = torch.zeros_like(traits)
        inputs = dense(d_blended), in_whole_vectors(weights.flatten(2).mT), first, u, weights, traits
        run("memories_backward", d_u, d_first, d_weights, d_traits, *inputs, ctx.shape)
        return d_first, d_u, d_weights, d_traits


def leaky_memories(
    u: Tensor, weight: Tensor, bias: Tensor, rate: Tensor, damping: float, blend: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    slots, _, width = u.shape
    scales = blend.shape[1]
    keep = damping * (-rate).exp()
    take = -(-rate).expm1()
    by_scale = (bias, keep[..., None], take[..., None], blend[..., None])
    traits = torch.stack([trait.expand(slots, scales, width) for trait in by_scale], dim=1)
    weights = weight.reshape(slots, scales, width, width).permute(0, 3, 1, 2)
    first = z.reshape(slots, scales, -1, width).transpose(1, 2)
    blended, last = Remember.apply(
        in_whole_vectors(first), dense(u), in_whole_vectors(weights), in_whole_vectors(traits)
    )
    return blended, last[..., :width].transpose(1, 2).reshape(z.shape)


class SlotLogits(torch.autograd.Function):
    """Each slot's MLP on x [slots, rows, width]. Its weights [slots, width + 2, hidden] end in the bias and `out`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        logits = x.new_empty(*x.shape[:2], 1)
        run("slot_logits_forward", logits, x, weights, *x.shape, weights.shape[2])
        ctx.save_for_backward(x, weights)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> Any:
        x, weights = ctx.saved_tensors
        d_x = torch.empty_like(x)
        d_weights = torch.zeros_like(weights)
        turned = in_whole_vectors(weights[:, :-2].mT)
        run("slot_logits_backward", d_x, d_weights, dense(d_logits), turned, x, weights, *x.shape, *turned.shape[1:])
        return d_x, d_weights


def slot_logits(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, out_bias: Tensor) -> Tensor:
    slots, _, width = x.shape
    weights = torch.cat([weight.mT, bias[:, None], out[:, None]], dim=1)
    weights = in_whole_vectors(weights.expand(slots, width + 2, -1))
    return SlotLogits.apply(dense(x), weights) + out_bias[:, None, None]
