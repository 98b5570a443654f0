"""The finite slice of the space that table.csv covers."""

from pathlib import Path

TABLE = Path(__file__).with_name("table.csv")
LOOP_YAML = """
task: {kind: lm, defaults: q, vocab_size: 512, prefix: 16, output: 48, score_tokens: 4096}
budget: {trial: 0.6s}
"""
DOMAINS = {
    "d_model": [32, 64],
    "layer_loop.iteration": [1, 2],
    "smear": [False, True],
    "bigram_buckets": [0, 1024],
    "lm_head.tie_embedding": [True, False],
    "A.type": ["attention", "mamba"],
    "attention.n_heads": [1, 4],
    "attention.n_kv_heads": [None, 1],
}
RECIPES = {"train.lr": [0.003, 0.01, 0.04], "train.batch": [2, 8, 32]}


def setting_at(point: dict) -> dict:
    """The setting that has a point's values for DOMAINS."""
    mixer = {"type": "mamba", "expand": 1, "state_dim": 4}
    if point["A.type"] == "attention":
        heads = point["attention.n_heads"]
        mixer = {"type": "attention", "n_heads": heads, "n_kv_heads": point["attention.n_kv_heads"] or heads}
    loop = {"iteration": point["layer_loop.iteration"], "body": [mixer, {"type": "mlp", "hidden_dim": 128}]}
    head = {"tie_embedding": point["lm_head.tie_embedding"]}
    root = {name: point[name] for name in ("d_model", "smear", "bigram_buckets")}
    return root | {"forward": [{"layer_loop": loop}, {"lm_head": head}]}
