"""MT-LNN's liquid layer. It splits each token's vector into slots, which the setting calls protofilaments."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.microtubule import Rates
from nightloop.models.modules.neurons import softplus_inverse
from nightloop.models.modules.parts import Context, StackedLinear, State, exact, small_linear, without_autocast

LIQUID_CHUNK = 32


def leaky_scan(drive: Tensor, rate: Tensor, damping: float, z: Tensor) -> Tensor:
    """Run `z = damping λ z + (1 − λ) drive[t]`, with λ = exp(−rate), and return every z.

    The drive is [n, T, c], the rate [n], and the first z [n, 1, c]. A chunk is one product with the powers of λ.
    None of them is ever divided by, because λ goes down to e⁻¹⁰⁰.
    """
    size = min(LIQUID_CHUNK, drive.shape[1])
    steps = torch.arange(size + 1, device=drive.device, dtype=drive.dtype)
    powers = (-rate[:, None] * steps).exp() * damping**steps  # [n, size + 1], of damping λ
    lags = (steps[:size, None] - steps[:size]).long()
    decays = powers[:, lags.clamp(min=0)] * (lags >= 0)  # [n, size, size], from each token to each later one
    intake = -(-rate).expm1()[:, None, None]  # 1 − λ
    weights = decays * intake
    states = []
    for chunk in drive.split(size, dim=1):
        length = chunk.shape[1]
        carried = powers[:, 1 : length + 1, None] * z
        states.append(torch.baddbmm(carried, weights[:, :length, :length], chunk))
        z = states[-1][:, -1:]
    return torch.cat(states, dim=1)


@tuned("liquid")
def leaky_memories(
    u: Tensor, weight: Tensor, bias: Tensor, rate: Tensor, damping: float, blend: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    """Run each slot's leaky memories over u [slots, T * B, width]. Return their blend, and the last z.

    Each memory is driven by the sigmoid of its own linear map of u. The maps' weight is [slots * scales, width, width],
    and their bias [slots, scales, width]. `rate` and `blend` are [slots, scales], and z [slots * scales, 1, B * width].
    """
    slots, scales = blend.shape
    inputs = u.repeat_interleave(scales, dim=0)
    drive = exact(torch.baddbmm(bias.flatten(0, 1)[:, None], inputs, weight.mT)).sigmoid()
    drive = drive.view(slots * scales, -1, z.shape[2])  # [slots * scales, T, B * width]
    with without_autocast(u):
        z = leaky_scan(drive, rate.flatten(), damping, z)
        blended = blend[:, None] @ z.view(slots, scales, -1)
        return blended.view_as(u), z[:, -1:]


@tuned("lateral")
def mix_slots(h: Tensor, maps: list[Tensor], coupling: Tensor, ring_gain: Tensor, attention_gain: Tensor) -> Tensor:
    """Mix h [slots, tokens, width]. The maps are the weights of left, right, q, k, v and out, each [width, width]."""
    left, right, q_map, k_map, v_map, out = maps
    ring = (F.linear(h, left).roll(1, 0) + F.linear(h, right).roll(-1, 0)).tanh()
    q = F.linear(h, q_map).transpose(0, 1).contiguous()  # [tokens, slots, width]
    k = F.linear(h, k_map).transpose(0, 1).contiguous()
    v = F.linear(h, v_map).transpose(0, 1).contiguous()
    weights = (q @ k.mT * h.shape[-1] ** -0.5).softmax(-1)
    attended = F.linear(weights @ v, out).transpose(0, 1)
    coupled = (coupling.T @ h.flatten(1)).view_as(h)
    return coupled + ring_gain * ring + attention_gain * attended


@tuned("liquid")
def slot_logits(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, out_bias: Tensor) -> Tensor:
    """Run each slot's own MLP on x [slots, tokens, c], for one logit [slots, tokens, 1].

    Its weight is [slots, hidden, c], `bias` and `out` are [slots, hidden], and `out_bias` is [slots].
    """
    hidden = torch.baddbmm(bias[:, None], x, weight.mT).relu()
    return torch.baddbmm(out_bias[:, None, None], hidden, out[..., None])


class Lateral(nn.Module):
    """Mixes the slots of one token: by a matrix, with both neighbours in a ring, and by one head of attention."""

    rates: ClassVar[Rates] = {"coupling": (0.33, 0.1)}

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.coupling = nn.Parameter(torch.eye(slots) + 0.005 * torch.randn(slots, slots))  # [source, destination]
        self.left = small_linear(width, width)
        self.right = small_linear(width, width)
        self.q = small_linear(width, width)
        self.k = small_linear(width, width)
        self.v = small_linear(width, width)
        self.out = small_linear(width, width)
        self.eta = nn.Parameter(torch.tensor(0.1))
        self.rmc_gate = nn.Parameter(torch.tensor(-3.0))

    def forward(self, h: Tensor) -> Tensor:
        """Mix h [slots, tokens, width]."""
        maps = [layer.weight for layer in (self.left, self.right, self.q, self.k, self.v, self.out)]
        return mix_slots(h, maps, self.coupling, self.eta, self.rmc_gate.sigmoid())


def spread_taus(tau_min: float, tau_max: float, scales: int) -> list[float]:
    """Return time constants that are evenly spread in ratio. A single one is 1."""
    if scales == 1:
        return [1]
    return [tau_min * (tau_max / tau_min) ** (scale / (scales - 1)) for scale in range(scales)]


class Liquid(nn.Module):
    """The liquid layer: slots that remember their input at several time scales, and are then mixed and gated.

    The state is the leaky memory z of every slot and time scale.
    """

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
        slots = protofilaments
        width = math.ceil(d_model / slots)
        self.gtp_period = gtp_period
        self.dt = dt
        self.tau_min = tau_min
        self.tau_max = tau_max
        self.anesthesia = 0.0
        """From 0 to 1. The anesthesia test raises it, to damp the memory and the output."""
        self.up = small_linear(d_model, slots * width, bias=True)
        self.down = small_linear(slots * width, d_model, bias=True, std=0.01)

        self.drive = StackedLinear(slots * time_scales, width, width, gain=0.02 * width**0.5)
        self.drive_bias = nn.Parameter(torch.zeros(slots, time_scales, width))
        taus = taus or spread_taus(tau_min, tau_max, time_scales)
        raw_taus = [softplus_inverse(max(tau - tau_min, 1e-6)) for tau in taus]
        self.log_tau = nn.Parameter(torch.tensor(raw_taus).repeat(slots, 1))
        self.blend = nn.Parameter(torch.zeros(slots, time_scales))

        self.gtp_gamma = nn.Parameter(torch.tensor(gamma))
        self.lateral = Lateral(slots, width)

        self.map_in = StackedLinear(slots, 2 * width, map_hidden_dim, gain=0.02 * (2 * width) ** 0.5)
        self.map_in_bias = nn.Parameter(torch.zeros(slots, map_hidden_dim))
        self.map_out = nn.Parameter(0.02 * torch.randn(slots, map_hidden_dim))
        self.map_out_bias = nn.Parameter(torch.full((slots,), 2.0))

    def taus(self) -> Tensor:
        """Return the time constants, [slots, time_scales]."""
        return (F.softplus(self.log_tau) + self.tau_min).clamp(self.tau_min, self.tau_max)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        batch, length, _ = x.shape
        slots = len(self.blend)
        u = self.up(x).unflatten(2, (slots, -1))  # [B, T, slots, width]
        u = u.permute(2, 1, 0, 3).flatten(1, 2)  # [slots, T * B, width]
        h, state = self._remember(u, batch, state)

        # The GTP gate: the slots mix fully at the start of each period, and less with every token after it.
        ages = (context.start + torch.arange(length, device=x.device)) % self.gtp_period
        mixing = (-self.gtp_gamma.clamp(min=1e-4) * ages).exp().repeat_interleave(batch)[:, None]  # [T * B, 1]
        h = h.lerp(exact(self.lateral(h)), mixing)

        # The MAP gate: each slot has a small MLP that scales its output.
        both = torch.cat([h, u], dim=-1)
        gate = slot_logits(both, self.map_in.weight, self.map_in_bias, self.map_out, self.map_out_bias).sigmoid()
        gated = (gate * h).unflatten(1, (length, batch)).permute(2, 1, 0, 3)  # [B, T, slots, width]
        y = self.down(gated.flatten(2))
        if self.anesthesia:
            y = (1 - self.anesthesia) * y
        return y, state

    def _remember(self, u: Tensor, batch: int, z: State) -> tuple[Tensor, State]:
        """Run each slot's leaky memories over u [slots, T * B, width], and blend its time scales."""
        rate = self.dt / self.taus()
        if z is None:
            z = exact(u.new_zeros(rate.numel(), 1, batch * u.shape[2]))
        damping = 1 - self.anesthesia
        return leaky_memories(u, self.drive.weight, self.drive_bias, rate, damping, self.blend.softmax(1), z)
