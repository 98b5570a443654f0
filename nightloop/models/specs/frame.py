"""The fields around the mechanisms: the root, the loops and the head."""

from nightloop.models.fields import Choice, Condition, Fields, Flag, Integer, Integers, Number
from nightloop.models.specs.recall import RECALL

MAX_OPERATIONS = 8
MAX_LAYERS = 256
MAX_ITEMS = 64
MAX_PARAMETERS = 2 * 10**12
PLAIN_NORMS = ("rms_norm", "layer_norm", "none")

WIRING: Fields = {
    "neurons": Integer("the connectome's cells", default=2952, low=2, high=2**31 - 1),
    "edges": Integer("its connected pairs", default=110140, high=2**40),
    "port_cells": Integers("its [input, output] cells", default=[430, 400], low=0, high=2**31, count=(2, 2)),
    "mushroom_cells": Integers("its [PN, KC, MBON] cells", default=[206, 144, 48], low=0, high=2**31, count=(3, 3)),
}
"""The sizes of the connectome. A task fills them in from its graph, and the defaults are the larva's."""
EXTRAS = {"workspace": "pre_layer_norm", "brain": "none"}
"""The mechanisms that a layer_loop may have beside its body, each with its norm."""

ROOT: Fields = {
    "vocab_size": Integer("the number of token ids", default=1024, low=2, high=2**20),
    "d_model": Integer("the width of the stream", default=256, domain=(64, 96, 128, 192, 256)),
    "act": Choice("the activation", default="silu", domain=("silu", "gelu", "gelu_new", "tanh", "relu2")),
    "positions": Choice("how attention tells positions apart", default="rope", domain=("rope", "learned")),
    "max_len": Integer(
        "how many positions are learned",
        default=512,
        high=2**20,
        only_if=Condition("positions is learned", lambda v: v["positions"] == "learned"),
    ),
    "bigram_buckets": Integer(
        "the rows of BigramHash's table; 0 is none", default=0, low=0, high=2**26, domain=(0, 1024, 4096)
    ),
    "bigram_dim": Integer(
        "that table's width",
        default=64,
        domain=(32, 64, 128),
        only_if=Condition("bigram_buckets is above 0", lambda v: v["bigram_buckets"] > 0),
    ),
    "embed_norm": Choice("a norm on the embedding", default="none", domain=PLAIN_NORMS),
    "smear": Flag("SmearGate: blend each embedding with the one before"),
    "embed_std": Number(
        "the embedding's first spread; 0 is 0.1, less above a width of 128", default=0.0, low=0, high=100
    ),
    "dropout": Number(
        "the share of the embedding and of A and M outputs that training drops", default=0.0, low=0, high=0.9
    ),
    **RECALL,
    **WIRING,
}

NORM = Choice(
    "a sublayer's norm, and where it sits",
    default="pre_rms_norm",
    domain=("pre_rms_norm", "pre_layer_norm", "post_rms_norm", "post_layer_norm"),
)

LAYER_LOOP: Fields = {
    "iteration": Integer("the number of layers", high=MAX_LAYERS, domain=(1, 2, 3, 4, 6, 8)),
    "share_weights": Flag("all layers that one item serves share its parameters"),
}

WEIGHT_SHARES = {"A": "attn_weights", "M": "mlp_weights"}
"""For each slot, the key of `share` that stands for its weights."""
CACHE_SHARES = ("kv", "compressed_kv", "index_k", "topk")
"""The keys of `share` that stand for what one layer computes and others reuse."""

LM_HEAD: Fields = {
    "tie_embedding": Flag("project with the embedding's own table", default=True),
    "norm": Choice("the norm before the projection", default="rms_norm", domain=PLAIN_NORMS),
    "transform": Flag("a linear map and the activation before the norm"),
    "bias": Flag("a bias on the logits and on the transform"),
    "soft_cap": Number(
        "squash the logits to within this of 0, by tanh; 0 is no cap", default=0.0, low=0, high=1e4, domain=(0.0, 15.0)
    ),
}
