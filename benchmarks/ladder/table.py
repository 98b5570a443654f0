"""Train every point of a small grid at three budgets of CPU time, for `benchmarks.ladder` to replay.

python -m benchmarks.ladder.table    # adds the rows that table.csv lacks; 22 minutes on one core
"""

import csv
import random
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.cpu_trial import cpu_trial
from benchmarks.ladder.grid import GRID, SECONDS, TABLE
from nightloop.config.defaults import FOR_CPU
from nightloop.runs.templates import write_template
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.data.corpus import WindowShape

WINDOWS = WindowShape(prefix=256, output=256, score_tokens=8192)
REPEATED = [(family, 64, 1, 0.012, 1) for family in GRID["family"]]
REPEATED_SEEDS = (1, 2)
"""These points also run on these seeds, which shows each budget's noise."""
COLUMNS = [*GRID, "seconds", "seed", "tokens", "score"]


def setting_of(family: str, width: int, depth: int) -> dict[str, Any]:
    """An Elman network, a Transformer with BigramHash, or that Transformer with recall and a memory."""
    if family == "rnn":
        cells = [{"type": "elman"}] * depth
        return {"d_model": width, "act": "tanh", "forward": [{"time_loop": {"body": cells}}, {"lm_head": {}}]}
    attention = {"type": "attention", "n_heads": width // 64, "head_dim": 32, "window": 32, "qk_norm": True}
    layers = {"iteration": depth, "body": [attention, {"type": "mlp", "hidden_dim": 3 * width}]}
    setting = {"d_model": width, "bigram_buckets": 4096, "smear": True}
    if family == "recall":
        setting |= {"recall": 8, "memory_rows": 131072}
    return setting | {"forward": [{"layer_loop": layers}, {"lm_head": {}}]}


def missing_trials() -> list[tuple]:
    """The point, seconds and seed of each trial that the table lacks."""
    runs = [(point, 0) for point in product(*GRID.values())] + list(product(REPEATED, REPEATED_SEEDS))
    trials = [(*point, seconds, seed) for point, seed in runs for seconds in SECONDS]
    random.Random(0).shuffle(trials)  # so that a slow minute is noise, and no trend
    with TABLE.open() as file:
        done = {tuple(row[:-2]) for row in csv.reader(file)}
    return [trial for trial in trials if tuple(map(str, trial)) not in done]


def main() -> None:
    if not TABLE.exists():
        TABLE.write_text(",".join(COLUMNS) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        task = prepare_task(Workspace(write_template(Path(folder), "q").parent), report=lambda text: None)
        for trial in missing_trials():
            family, width, depth, rate, batch, seconds, seed = trial
            recipe = FOR_CPU.tuned.model_copy(update={"lr": rate, "batch": batch})
            measured = cpu_trial(setting_of(family, width, depth), recipe, task.corpus.folder, seconds, seed, WINDOWS)
            with TABLE.open("a") as file:
                print(*trial, measured.tokens, f"{measured.score:.4f}", sep=",", file=file)


if __name__ == "__main__":
    main()
