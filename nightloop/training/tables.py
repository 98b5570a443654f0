"""A model's tables, which are its embeddings and its head. It is mostly there that a small text is learned by heart.

They are found by their types, so a recipe needs no help from a model's own code to regularise them.
"""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nightloop.kernels.native import tuned

TIED_SHARE = 0.2
"""How much of the tables' decay an embedding gets if it is the head too, as that shrinks the logits twice over."""


def table_decay_shares(model: nn.Module, vocab_size: int) -> dict[int, float]:
    """For the id of each table's weight, its share of the recipe's `table_decay`."""
    shares = {id(embedding.weight): 1.0 for embedding in _embeddings(model)}
    if head := _head(model, vocab_size):
        is_tied = id(head.weight) in shares
        shares[id(head.weight)] = TIED_SHARE if is_tied else 1.0
    return shares


@tuned("dropout")
def drop(x: Tensor, share: float) -> Tensor:
    return F.dropout(x, share)


def add_dropout(model: nn.Module, share: float, vocab_size: int) -> list[RemovableHandle]:
    """Makes training drop that share of what the embeddings give, and of what the head is given. Returns the hooks."""
    if not share:
        return []

    def drop_output(embedding: nn.Module, ids: object, vectors: Tensor) -> Tensor:
        return drop(vectors, share) if embedding.training else vectors

    def drop_input(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(drop(vectors, share) for vectors in inputs) if head.training else inputs

    hooks = [embedding.register_forward_hook(drop_output) for embedding in _embeddings(model)]
    if head := _head(model, vocab_size):
        hooks.append(head.register_forward_pre_hook(drop_input))
    return hooks


def _embeddings(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def _head(model: nn.Module, vocab_size: int) -> nn.Linear | None:
    """The last linear map to the vocabulary."""
    maps = [module for module in model.modules() if isinstance(module, nn.Linear) and module.out_features == vocab_size]
    return maps[-1] if maps else None
