"""A model that has no folder, in the form that training and generation take."""

from typing import Any

from torch import nn

from nightloop.training.data.tokenizer import Codec
from nightloop.training.long.checkpoint import Card, Trained


def with_card(
    name: str, model: nn.Module, codec: Codec, context: int, setting: dict[str, Any] | None = None
) -> Trained:
    """The model with a card that names no corpus, graph or plan."""
    card = Card(
        id=name,
        name=name,
        setting=setting,
        context=context,
        vocab_size=codec.vocab_size,
        marks=codec.marks,
        tokenizer=codec.id,
        graph=None,
        corpus="",
        plan={},
    )
    return Trained(model=model, codec=codec, card=card)
