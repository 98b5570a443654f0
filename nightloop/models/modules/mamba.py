from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.mlp import mlp_hidden
from nightloop.models.modules.parts import Context, State, exact, linear, without_autocast
from nightloop.models.modules.recurrent import CausalConv, step_bias

SCAN_CHUNK = 16


def scan_in_place(a: Tensor, h: Tensor, carry: Tensor, backward: bool) -> Tensor:
    """Turn the inputs h [B, chunks, size, ...] into the states of a linear recurrence. Returns what it carries out.

    Forward: `h[t] += a[t] h[t-1]`. Backward, its transpose: `h[t] += a[t+1] h[t+1]`. All chunks are scanned at
    once: first from zero, to learn what each hands on, and again once that has been carried between them.
    """

    def sweep(carried: Tensor, keep: bool) -> Tensor:
        for t in reversed(range(a.shape[2])) if backward else range(a.shape[2]):
            out = h[:, :, t] if keep else carried
            if backward:
                torch.mul(torch.add(h[:, :, t], carried, out=out), a[:, :, t], out=carried)
            else:
                carried = torch.addcmul(h[:, :, t], a[:, :, t], carried, out=out)
        return carried

    handed_on, decay = sweep(torch.zeros_like(h[:, :, 0]), keep=False), a.prod(2)
    incoming = torch.empty_like(handed_on)
    for chunk in reversed(range(a.shape[1])) if backward else range(a.shape[1]):
        incoming[:, chunk] = carry
        carry = torch.addcmul(handed_on[:, chunk], decay[:, chunk], carry)
    sweep(incoming, keep=True)
    return carry


class SelectiveScan(torch.autograd.Function):
    """`h = exp(step * rate) h + write * drive`, and `y = read · h`, by a parallel scan in both directions.

    step and drive are [B, chunks, size, E]; write and read end in N instead; rate is [N, E] and h [B, N, E].
    Left to autograd, each of a dozen intermediate results would be as large as all the states together.
    """

    @staticmethod
    def forward(ctx: Any, step: Tensor, rate: Tensor, drive: Tensor, write: Tensor, read: Tensor, h: Tensor) -> Any:
        decay, states = (step[..., None, :] * rate).exp_(), write[..., None] * drive[..., None, :]
        last = scan_in_place(decay, states, h, backward=False)
        ctx.save_for_backward(step, rate, drive, write, read, h, decay, states)
        return (read[..., None, :] @ states).squeeze(-2), last

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_last: Tensor) -> Any:
        step, rate, drive, write, read, h, decay, states = ctx.saved_tensors
        d_states = read[..., None] * d_y[..., None, :]
        d_h = scan_in_place(decay, d_states, d_last, backward=True)
        d_read = (d_y[..., None, :] @ states.mT).squeeze(-2)
        d_write = (drive[..., None, :] @ d_states.mT).squeeze(-2)
        d_drive = (write[..., None, :] @ d_states).squeeze(-2)
        d_exponent = d_states.mul_(decay).flatten(1, 2)  # still to be multiplied by the state before each token
        d_exponent[:, 0] *= h
        d_exponent[:, 1:] *= states.flatten(1, 2)[:, :-1]
        d_step = (d_exponent * rate).sum(2).view_as(step)
        d_rate = d_exponent.mul_(step.flatten(1, 2)[:, :, None]).sum((0, 1))
        return d_step, d_rate, d_drive, d_write, d_read, d_h


@tuned("selective")
def selective_scan(
    step: Tensor, rate: Tensor, drive: Tensor, write: Tensor, read: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    """SelectiveScan, for inputs [B, T, ...]. They are padded with steps of 0, which leave h as it is."""
    length, size = step.shape[1], min(SCAN_CHUNK, step.shape[1])
    step, drive, write, read = (
        F.pad(part, (0, 0, 0, -length % size)).unflatten(1, (-1, size)) for part in (step, drive, write, read)
    )
    y, h = SelectiveScan.apply(step, rate, drive, write, read, h)
    return y.flatten(1, 2)[:, :length], h


class Mamba(nn.Module):
    """A selective state-space block. The state is the convolution's past and h [B, state_dim, inner]."""

    def __init__(self, *, d_model: int, expand: int, state_dim: int, conv: int, step_rank: int) -> None:
        super().__init__()
        inner, self.selection_parts = expand * d_model, [step_rank, state_dim, state_dim]
        self.up = linear(d_model, 2 * inner)
        self.conv, self.conv_bias = CausalConv(inner, conv), nn.Parameter(torch.zeros(inner))
        self.select = linear(inner, step_rank + 2 * state_dim)
        self.step = linear(step_rank, inner)
        self.step.bias = nn.Parameter(step_bias(inner))
        self.log_rate = nn.Parameter(torch.arange(1.0, state_dim + 1).log()[:, None].repeat(1, inner))
        self.skip = nn.Parameter(torch.ones(inner))
        self.act, self.out = nn.SiLU(), linear(inner, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        past, h = state or (None, self.skip.new_zeros(len(x), *self.log_rate.shape))
        u, gate = self.up(x).chunk(2, dim=-1)
        u, past = self.conv(u, past, self.conv_bias)
        step, write, read = exact(self.select(u)).split(self.selection_parts, dim=-1)
        with without_autocast(x):
            step = F.softplus(self.step(step))
            y, h = selective_scan(step, -self.log_rate.exp(), step * u, write, read, h)
        return self.out(mlp_hidden(y.addcmul(self.skip, u), gate, self.act)), (past, h)
