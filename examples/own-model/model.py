"""Gated causal convolutions. A model file needs only `build`, and a forward pass from ids to logits."""

import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, LAYERS, TAPS = 128, 2, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, TAPS, groups=WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        past = F.pad(self.norm(x).mT, (TAPS - 1, 0))  # pad on both sides, and the audit rejects the model
        value, gate = self.up(self.mix(past).mT).chunk(2, dim=-1)
        return x + self.down(value * F.silu(gate))


def build(vocab_size: int) -> nn.Module:
    embedding, head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size, bias=False)
    nn.init.normal_(embedding.weight, std=0.1)
    head.weight = embedding.weight
    return nn.Sequential(embedding, *(Block() for _ in range(LAYERS)), nn.RMSNorm(WIDTH), head)
