"""What each mechanism gains a plain model at two budgets, by `nightloop compare`. A Markdown table.

The budgets are tokens, so a busy machine changes nothing. 8 minutes on one core.
Run it again with the same folder to carry on, or to add seeds.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]
RECIPE = {"train.positions": "all", "train.order": "shuffled", "train.batch": 2}


def plain(*, attention: Json | None = None, loop: Json | None = None, head: Json | None = None, **root: Any) -> Json:
    """Two layers of width 128, with these additions."""
    body = [
        {"type": "attention", "n_heads": 2, "window": 128, "qk_norm": True, **(attention or {})},
        {"type": "mlp", "hidden_dim": 256},
    ]
    layer_loop = {"iteration": 2, "body": body, **(loop or {})}
    return {"d_model": 128, **root, "forward": [{"layer_loop": layer_loop}, {"lm_head": head or {}}]}


SETTINGS = {
    "plain": plain(),
    "relu2": plain(act="relu2"),
    "value_embedding": plain(attention={"value_embedding": True}),
    "embed_mix": plain(loop={"residual": "embed_mix"}),
    "soft_cap": plain(head={"soft_cap": 15}),
    "recall": plain(recall=8),
    "memory_rows": plain(recall=8, memory_rows=2**19),
}


def write_workspace(folder: Path, data: str, workers: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    task = {"kind": "lm", "data": data, "defaults": "q"}
    config = {"task": task, "space": RECIPE, "workers": {"count": workers, "gpus": 0}}
    (folder / "loop.yaml").write_text(json.dumps(config), "utf-8")
    for name, setting in SETTINGS.items():
        (folder / f"{name}.json").write_text(json.dumps(setting), "utf-8")


def compared(folder: Path, tokens: int, seeds: int) -> list[str]:
    """The plain model's score, and then each other setting's difference from it, with their intervals."""
    command = [sys.executable, "-m", "nightloop", "-C", str(folder), "compare", "--json"]
    command += [str(folder / f"{name}.json") for name in SETTINGS]
    command += ["--tokens", str(tokens), "--seeds", str(seeds)]
    first, *others = json.loads(subprocess.check_output(command))["entries"]
    cells = [f"{first['score']:.3f} ± {first['interval'][1] - first['score']:.3f}"]
    for entry in others:
        margin = entry["difference_interval"][1] - entry["difference"]
        cells.append(f"{entry['difference']:+.3f} ± {margin:.3f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the settings and their trials are kept")
    parser.add_argument("--data", default="builtin", help="as `task.data`")
    parser.add_argument("--tokens", type=int, nargs="+", default=[100_000, 500_000])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    folder = options.folder.resolve()
    write_workspace(folder, options.data, options.workers)

    columns = {"With": [f"`{name}`" for name in SETTINGS]}
    for tokens in options.tokens:
        columns[f"{tokens:,} tokens"] = compared(folder, tokens, options.seeds)
    alignments = ["---"] + ["--:"] * (len(columns) - 1)
    for row in [columns, alignments, *zip(*columns.values(), strict=True)]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
