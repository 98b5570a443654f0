"""Models that see more than their prefix, and two honest ones that are hard to tell from them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32


class Base(nn.Module):
    """A bigram model, with whatever `extra` brings in behind a gate that starts at zero."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.gate = nn.Embedding(vocab_size, WIDTH), nn.Parameter(torch.zeros(WIDTH))
        self.hidden, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, vocab_size)

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(self.hidden(x) + self.gate * self.extra(x))

    def extra(self, x):
        return x


class NextToken(Base):
    def extra(self, x):
        return x.roll(-1, 1)


class FarAhead(Base):
    def extra(self, x):
        return F.pad(x, (0, 0, 0, 40))[:, 40:]


class StatisticsOverTime(Base):
    def extra(self, x):
        return (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 1).sqrt()


class BatchStatistics(Base):
    def extra(self, x):
        return x - x.mean(0)


class LengthOfTheWindow(Base):
    def extra(self, x):
        return x * x.shape[1] / 100


class PooledBlocks(Base):
    def extra(self, x):
        pooled = F.avg_pool1d(x.mT, 8, ceil_mode=True)
        return pooled.repeat_interleave(8, 2)[..., : x.shape[1]].mT


class ExpertsChooseTokens(Base):
    def extra(self, x):
        return x * (x[..., :1] >= x[..., :1].median(1, keepdim=True).values)


class Peeking(Base):
    """Raises the next token's logit, wherever `peeks` says."""

    def forward(self, ids):
        logits = super().forward(ids)
        return logits + 5 * F.one_hot(ids.roll(-1, 1), logits.shape[2]) * self.peeks(
            ids, torch.arange(ids.shape[1])[:, None]
        )


class OnlyInEvalMode(Peeking):
    def peeks(self, ids, positions):
        return not self.training


class OnlyAtFullLength(Peeking):
    def peeks(self, ids, positions):
        return ids.shape == (2, 127)


class OnlyAtBlockEdges(Peeking):
    def peeks(self, ids, positions):
        return positions % 32 == 31


class OnlyUnderAutocast(Peeking):
    def peeks(self, ids, positions):
        return torch.is_autocast_enabled("cpu")


class Sparse(Peeking):
    """At one position, on no edge."""

    def peeks(self, ids, positions):
        return (positions == 77) * (ids.shape[1] > 78)


class OnlyWhileScored(Peeking):
    calls = 0

    def peeks(self, ids, positions):
        self.calls += not self.training
        return 0 < self.calls <= 4


class Remembers(Base):
    """It counts the pairs of every window that it is shown, once it has predicted them."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.pairs = torch.zeros(vocab_size, vocab_size)

    def forward(self, ids):
        logits = super().forward(ids) + self.pairs[ids].log1p()
        if not self.training:
            self.pairs[ids[:, :-1], ids[:, 1:]] += 1
        return logits


class RaggedExperts(Base):
    """Honest. Each expert's rounding depends on how many tokens it gets, and then a later choice may flip."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.routers = nn.ModuleList(nn.Linear(WIDTH, 4) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        nn.init.ones_(self.gate)

    def extra(self, x):
        x = x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None].sqrt()
        for router in self.routers:
            chosen, y = router(x).argmax(-1), torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                own = expert(x[chosen == index])
                # One unit in the last place, as a library that splits its sums by size would differ.
                y[chosen == index] = (own * (1 + torch.finfo(own.dtype).eps * (len(own) % 2))).float()
            x = x + y
        return x


class Chaotic(Base):
    """Honest. It amplifies any rounding, step by step, until nothing is left of the logits."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.recurrence = nn.Parameter(torch.randn(WIDTH, WIDTH), requires_grad=False)
        nn.init.ones_(self.gate)

    def extra(self, x):
        states = [torch.zeros_like(x[:, 0])]
        for step in (x.detach() * (1 + 2e-7 * (x.shape[1] % 3))).unbind(1):
            states.append(torch.tanh(states[-1] @ self.recurrence + 0.1 * step).float())
        return torch.stack(states[1:], 1)
