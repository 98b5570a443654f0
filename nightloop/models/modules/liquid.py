"""MT-LNN's liquid layer. Inside it, the slots come first: [slots, tokens, width]."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.microtubule import Rates, small_linear
from nightloop.models.modules.neurons import softplus_inverse
from nightloop.models.modules.parts import Context, StackedLinear, State, exact, without_autocast

LIQUID_CHUNK = 32


@tuned("recurrences")
def leaky_scan(drive: Tensor, rate: Tensor, damping: float, z: Tensor) -> Tensor:
    """`z = damping λ z + (1 − λ) drive[t]` with λ = exp(−rate), for drive [n, T, c], rate [n] and z [n, 1, c].

    A chunk is one product with the powers of λ. None is ever divided by, for λ goes down to e⁻¹⁰⁰.
    """
    size = min(LIQUID_CHUNK, drive.shape[1])
    steps = torch.arange(size + 1, device=drive.device, dtype=drive.dtype)
    powers = (-rate[:, None] * steps).exp() * damping**steps
    lags = (steps[:size, None] - steps[:size]).long()
    within = (powers[:, lags.clamp(min=0)] * (lags >= 0)) * -(-rate).expm1()[:, None, None]
    states = []
    for chunk in drive.split(size, dim=1):
        length = chunk.shape[1]
        states.append(torch.baddbmm(powers[:, 1 : length + 1, None] * z, within[:, :length, :length], chunk))
        z = states[-1][:, -1:]
    return torch.cat(states, dim=1)


class Lateral(nn.Module):
    """Mixes the slots of one token: by a matrix, with both neighbours in a ring, and by one head of attention."""

    rates: ClassVar[Rates] = {"coupling": (0.33, 0.1)}

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.coupling = nn.Parameter(torch.eye(slots) + 0.005 * torch.randn(slots, slots))  # [source, destination]
        self.left, self.right, self.q, self.k, self.v, self.out = (small_linear(width, width) for _ in range(6))
        self.eta, self.rmc_gate = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.tensor(-3.0))

    def forward(self, h: Tensor) -> Tensor:
        ring = (self.left(h).roll(1, 0) + self.right(h).roll(-1, 0)).tanh()
        q, k, v = (part(h).transpose(0, 1).contiguous() for part in (self.q, self.k, self.v))
        attended = self.out((q @ k.mT * h.shape[-1] ** -0.5).softmax(-1) @ v).transpose(0, 1)
        return (self.coupling.T @ h.flatten(1)).view_as(h) + self.eta * ring + self.rmc_gate.sigmoid() * attended


class Liquid(nn.Module):
    """The state is z, of every slot and time scale, from before the blend."""

    rates: ClassVar[Rates] = {"log_tau": (0.33, 0), "gtp_gamma": (0.33, 0)}

    def __init__(
        self,
        *,
        d_model: int,
        protofilaments: int,
        time_scales: int,
        map_hidden_dim: int,
        gtp_period: int,
        gamma: float,
        dt: float,
        tau_min: float,
        tau_max: float,
        taus: list[float],
    ) -> None:
        super().__init__()
        slots, scales, width = protofilaments, time_scales, math.ceil(d_model / protofilaments)
        self.period, self.dt, self.tau_range, self.anesthesia = gtp_period, dt, (tau_min, tau_max), 0.0
        self.up, self.down = (
            small_linear(d_model, slots * width, True),
            small_linear(slots * width, d_model, True, 0.01),
        )
        self.drive = StackedLinear(slots * scales, width, width, gain=0.02 * width**0.5)
        self.drive_bias = nn.Parameter(torch.zeros(slots, scales, width))
        spread = (
            tau_min * (tau_max / tau_min) ** (scale / (scales - 1)) if scales > 1 else 1 for scale in range(scales)
        )
        first = [softplus_inverse(max(tau - tau_min, 1e-6)) for tau in taus or spread]
        self.log_tau = nn.Parameter(torch.tensor(first).repeat(slots, 1))
        self.blend, self.gtp_gamma = nn.Parameter(torch.zeros(slots, scales)), nn.Parameter(torch.tensor(gamma))
        self.lateral = Lateral(slots, width)
        self.map_in = StackedLinear(slots, 2 * width, map_hidden_dim, gain=0.02 * (2 * width) ** 0.5)
        self.map_in_bias = nn.Parameter(torch.zeros(slots, map_hidden_dim))
        self.map_out = nn.Parameter(0.02 * torch.randn(slots, map_hidden_dim))
        self.map_out_bias = nn.Parameter(torch.full((slots,), 2.0))

    def taus(self) -> Tensor:
        return (F.softplus(self.log_tau) + self.tau_range[0]).clamp(*self.tau_range)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        (batch, length, _), slots = x.shape, len(self.blend)
        u = self.up(x).unflatten(2, (slots, -1)).permute(2, 1, 0, 3).flatten(1, 2)  # tokens are in order of time
        h, state = self._remember(u, length, state)
        ages = torch.arange(context.start, context.start + length, device=x.device) % self.period
        cap = (-self.gtp_gamma.clamp(min=1e-4) * ages).exp().repeat_interleave(batch)[:, None]
        h = h.lerp(exact(self.lateral(h)), cap)
        hidden = torch.baddbmm(self.map_in_bias[:, None], torch.cat([h, u], dim=-1), self.map_in.weight.mT).relu()
        gate = torch.baddbmm(self.map_out_bias[:, None, None], hidden, self.map_out[..., None]).sigmoid()
        y = self.down((gate * h).unflatten(1, (length, batch)).permute(2, 1, 0, 3).flatten(2))
        return (1 - self.anesthesia) * y if self.anesthesia else y, state

    def _remember(self, u: Tensor, length: int, z: State) -> tuple[Tensor, State]:
        slots, scales = self.blend.shape
        biases, inputs = self.drive_bias.flatten(0, 1)[:, None], u.repeat_interleave(scales, dim=0)
        drive = exact(torch.baddbmm(biases, inputs, self.drive.weight.mT)).sigmoid().view(slots * scales, length, -1)
        with without_autocast(u):
            z = torch.zeros_like(drive[:, :1]) if z is None else z
            z = leaky_scan(drive, self.dt / self.taus().flatten(), 1 - self.anesthesia, z)
            return (self.blend.softmax(1)[:, None] @ z.view(slots, scales, -1)).view_as(u), z[:, -1:]
