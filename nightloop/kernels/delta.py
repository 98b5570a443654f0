"""KDA's delta rule and its inputs, from delta.c and delta_inputs.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, in_whole_vectors, run

STRETCH = 8
"""The memory is kept once in this many tokens, and the backward pass recomputes the rest. As in delta.c."""


class Delta(torch.autograd.Function):
    """The delta rule. The inputs after the first memory are q, k, v, the decay and the write strength."""

    @staticmethod
    def forward(ctx: Any, needs_gradients: bool, memory: Tensor, *inputs: Tensor) -> Any:
        out = torch.empty_like(inputs[0])
        last_memory = memory.clone()
        kept_memories = None
        if needs_gradients:
            kept_memories = memory.new_empty(math.ceil(out.shape[1] / STRETCH), *memory.shape)
        run("delta_forward", out, last_memory, kept_memories, *inputs, *out.shape)
        ctx.save_for_backward(kept_memories, *inputs)
        return out, last_memory

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_last_memory: Tensor) -> Any:
        kept_memories, *inputs = ctx.saved_tensors
        d_inputs = [torch.empty_like(x) for x in inputs]
        d_memory = dense(d_last_memory).clone()
        run("delta_backward", *d_inputs, d_memory, dense(d_out), kept_memories, *inputs, *d_out.shape)
        return None, d_memory, *d_inputs


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    sequences, length, width = q.shape
    inputs = [in_whole_vectors(dense(x, *q.shape)) for x in (q, k, v, log_decay.exp())]
    memory = in_whole_vectors(dense(memory, sequences, width, width), axes=2)
    write = dense(write, sequences, length, 1)
    out, memory = Delta.apply(torch.is_grad_enabled(), memory, *inputs, write)
    return out[..., :width], memory[:, :width, :width]


class DeltaInputs(torch.autograd.Function):
    """Turns qkv [batch, length, 3 * inner] and steps [batch, length, inner] into q, k, v and the decay's logarithm."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, steps: Tensor, log_rate: Tensor) -> Any:
        batch, length, inner = steps.shape
        heads = len(log_rate)
        width = inner // heads
        ctx.shape = torch.tensor([batch, length, heads, width], device="cpu")  # the struct `shape` of delta_inputs.c
        q, k, v, log_decay = (steps.new_empty(batch * heads, length, width) for _ in range(4))
        rates = log_rate.exp()
        run("delta_inputs_forward", q, k, v, log_decay, qkv, steps, rates, ctx.shape)
        ctx.save_for_backward(qkv, steps, rates, log_decay)
        return q, k, v, log_decay

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        qkv, steps, rates, log_decay = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        d_steps = torch.empty_like(steps)
        run("delta_inputs_backward", d_qkv, d_steps, *map(dense, d_outputs), qkv, steps, rates, ctx.shape)
        by_sequence = (d_outputs[3] * log_decay).sum((1, 2)).view(-1, len(rates))
        return d_qkv, d_steps, by_sequence.sum(0)


def delta_inputs(qkv: Tensor, steps: Tensor, log_rate: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, length, inner = steps.shape
    if inner % len(log_rate):
        return NotImplemented
    return DeltaInputs.apply(dense(qkv, batch, length, 3 * inner), dense(steps), dense(log_rate))
