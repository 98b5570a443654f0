"""The frame of every model: ids in, logits out."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State, activation, linear


def table(rows: int, width: int, std: float = 0.05) -> nn.Embedding:
    embedding = nn.Embedding(rows, width)
    nn.init.normal_(embedding.weight, std=std)
    return embedding


class Embedding(nn.Module):
    def __init__(self, *, vocab_size: int, d_model: int, max_len: int, norm: nn.Module | None) -> None:
        super().__init__()
        self.tokens = table(vocab_size, d_model)
        self.positions = table(max_len, d_model, std=0.01) if max_len else None
        self.norm = norm or nn.Identity()

    def forward(self, context: Context) -> Tensor:
        x = self.tokens(context.ids)
        if self.positions is not None:
            end, max_len = context.start + x.shape[1], self.positions.num_embeddings
            if end > max_len:
                raise ValueError(f"{end} tokens do not fit {max_len} learned positions")
            x = x + self.positions(torch.arange(context.start, end, device=x.device))
        return self.norm(x)


class Head(nn.Module):
    def __init__(
        self,
        *,
        vocab_size: int,
        d_model: int,
        norm: nn.Module | None,
        transform_act: str | None,
        bias: bool,
        tied_to: Embedding | None,
    ) -> None:
        super().__init__()
        self.transform = nn.Sequential()
        if transform_act:
            self.transform.extend([linear(d_model, d_model, bias), activation(transform_act)])
        self.norm = norm or nn.Identity()
        self.logits = linear(d_model, vocab_size, bias)
        if tied_to:
            self.logits.weight = tied_to.tokens.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.norm(self.transform(x)))


class LanguageModel(nn.Module):
    def __init__(self, *, embedding: Embedding, loops: list[nn.Module], head: Head) -> None:
        super().__init__()
        self.embedding, self.loops, self.head = embedding, nn.ModuleList(loops), head

    def forward(self, ids: Tensor, last: int = 0) -> Tensor:
        """Logits [B, T, V] for ids [B, T], or those of the `last` positions alone."""
        x, _ = self._stream(ids, None)
        return self.head(x[:, -last:])

    def decode(self, ids: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Logits for the ids that follow `state`, and the state after them."""
        x, state = self._stream(ids, state)
        return self.head(x), state

    def _stream(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        start, *states = state or [0] + [None] * len(self.loops)
        context = Context(ids, start)
        x = self.embedding(context)
        for index, loop in enumerate(self.loops):
            x, states[index] = loop(x, states[index], context)
        return x, [start + ids.shape[1], *states]
