"""The frame of every model, which takes ids and gives logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.parts import Context, State, activation, exact, linear, table


@tuned("pointwise")
def learned_positions(vectors: Tensor, start: int, length: int) -> Tensor:
    """Give the vectors [length, d] of the positions from `start` on, out of those of all positions."""
    if start + length > len(vectors):
        raise ValueError(f"{start + length} tokens do not fit {len(vectors)} learned positions")
    return F.embedding(torch.arange(start, start + length, device=vectors.device), vectors)


@tuned("loss")
def cap_softly(logits: Tensor, cap: float) -> Tensor:
    """Squash logits into (-cap, cap), and leave those near 0 as they are."""
    return cap * (exact(logits) / cap).tanh()


class Embedding(nn.Module):
    """Turns ids [B, T] into vectors [B, T, d]. With a `max_len`, it adds learned positions."""

    def __init__(
        self,
        *,
        vocab_size: int,
        d_model: int,
        max_len: int,
        bigram: nn.Module | None,
        norm: nn.Module | None,
        smear: nn.Module | None,
        std: float = 0,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        # A fresh tied head gives the input token a logit of std * d_model, so a wide model starts smaller.
        std = std or min(0.1, 12.8 / d_model)
        self.tokens = table(vocab_size, d_model, std)
        self.positions = table(max_len, d_model, std / 5) if max_len else None
        self.bigram = bigram
        self.norm = norm or nn.Identity()
        self.smear = smear

    def forward(self, ids: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        bigram_state, smear_state = state or (None, None)
        x = self.tokens(ids)
        if self.positions:
            x = x + learned_positions(self.positions.weight, context.start, x.shape[1])
        if self.bigram:
            x, bigram_state = self.bigram(x, bigram_state, context)
        x = self.norm(x)
        if self.smear:
            x, smear_state = self.smear(x, smear_state, context)
        return self.dropout(x), (bigram_state, smear_state)


class Head(nn.Module):
    """Turns vectors [B, T, d] into logits [B, T, vocab_size]."""

    def __init__(
        self,
        *,
        vocab_size: int,
        d_model: int,
        norm: nn.Module | None,
        transform_act: str | None,
        bias: bool,
        tied_to: Embedding | None,
        soft_cap: float = 0,
    ) -> None:
        super().__init__()
        self.soft_cap = soft_cap
        self.transform = nn.Sequential()
        if transform_act:
            self.transform.extend([linear(d_model, d_model, bias), activation(transform_act)])
        self.norm = norm or nn.Identity()
        self.logits = linear(d_model, vocab_size, bias)
        if tied_to:
            self.logits.weight = tied_to.tokens.weight

    def forward(self, x: Tensor) -> Tensor:
        logits = self.logits(self.norm(self.transform(x)))
        if self.soft_cap:
            return cap_softly(logits, self.soft_cap)
        return logits


class LanguageModel(nn.Module):
    """An embedding, one loop of sublayers after another, and a head. Recall has a part on each side of the loops."""

    def __init__(self, *, embedding: Embedding, loops: list[nn.Module], head: Head, recall: Any = None) -> None:
        super().__init__()
        self.embedding = embedding
        self.loops = nn.ModuleList(loops)
        self.head = head
        self.recall = recall

    def forward(self, ids: Tensor, last: int = 0, auxiliary: list[Tensor] | None = None) -> Tensor:
        """Return logits [B, T, vocab_size] for ids [B, T], or those of the `last` positions alone.

        To train, pass a list as `auxiliary` and add what lands in it to the loss; call `after_step` after each step.
        """
        if last >= ids.shape[1]:
            last = 0  # a slice's gradient costs a copy, even if it leaves nothing out
        logits, _ = self._run(ids, state=None, auxiliary=auxiliary, last=last)
        return logits

    def decode(self, ids: Tensor, state: State = None, last: int = 0) -> tuple[Tensor, State]:
        """Return the logits for the ids that follow `state`, or for the `last` of them, and the state after them."""
        return self._run(ids, state=state, auxiliary=None, last=last)

    def after_step(self) -> None:
        """Let modules update what is not learned by gradients, such as the balance among experts."""
        for module in self.loops.modules():
            update = getattr(module, "after_step", None)
            if callable(update):
                update()

    def _run(self, ids: Tensor, state: State, auxiliary: list[Tensor] | None, last: int) -> tuple[Tensor, State]:
        """Return the logits, and the state: the number of tokens so far, followed by the state of each stage."""
        stages = [self.embedding, *self.loops]
        if self.recall:
            stages.insert(1, self.recall)
        start, *states = state or [0] + [None] * len(stages)
        context = Context(ids=ids, start=start, auxiliary=auxiliary)
        x = ids
        for index, stage in enumerate(stages):
            if stage is stages[-1]:
                context.wanted = last
            x, states[index] = stage(x, states[index], context)
            x = exact(x)  # the residual stream is kept out of bf16
        if 0 < last < x.shape[1]:
            x = x[:, -last:]
        logits = self.head(x)
        if self.recall:
            logits = self.recall.mix(logits, x, context.recalled)
        return logits, [start + ids.shape[1], *states]
