"""A recipe's dropout. It acts on what is read from a model's tables, so it needs no help from the model's own code."""

import torch.nn.functional as F
from torch import Tensor, nn


def add_dropout(model: nn.Module, share: float) -> None:
    """Makes every `nn.Embedding` drop that share of its output while the model trains."""
    if not share:
        return

    def drop(table: nn.Module, ids: object, vectors: Tensor) -> Tensor:
        return F.dropout(vectors, share, table.training)

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(drop)
