"""On a GPU: training beside transformers, the sweep beside torch's CSR, and its defaults beside the CPU's.

python -m benchmarks.speed.gpu [twins | sweep | defaults]
"""

import argparse
import math
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import sweep
from benchmarks.speed.training import print_twins
from benchmarks.timing import interleaved, print_table
from nightloop.config.defaults import FOR_CPU, FOR_GPU
from nightloop.config.recipe import Params
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.device import Hardware
from nightloop.training.job import TrainingJob
from nightloop.training.trial import run_trial
from nightloop.training.warmup import warm_up

BATCHES = (2, 32)
STEPS = 5
SWEEPS = 100


def race_twins(hardware: Hardware) -> None:
    for batch in BATCHES:
        print_twins(hardware, batch, count=STEPS, most_seconds=2)


def replayed(work: sweep.Work) -> sweep.Work:
    """Many calls in one CUDA graph, as in training. Called one by one, both sides would time Python."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(SWEEPS):
            work()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def race_sweeps(hardware: Hardware) -> None:
    print(f"\nThe time of {SWEEPS} sweeps, or of {STEPS} training steps.\n\n{sweep.HEADER}")
    with tempfile.TemporaryDirectory() as folder:
        for name, size in {"larva-sized": (), "MaleCNS-sized": (sweep.NEURONS, sweep.EDGES)}.items():
            path = Path(folder, f"{name}.graph")
            write_graph(synthetic(*size), path)
            sweep.race(name, path, rounds=5, device="cuda", timed=replayed)
            with patch.dict(os.environ, NIGHTLOOP_KERNELS="off"):
                plain = sweep.training_step(path, hardware, STEPS)
            times = interleaved([sweep.training_step(path, hardware, STEPS), plain], rounds=5)
            sweep.print_row(name, "whole training steps", *times)


def race_defaults(hardware: Hardware) -> None:
    """The CPU's recipe has the largest batch of its space."""
    cpu_recipe = {**FOR_CPU.recipe, "train.batch": 8}
    entries = [
        (FOR_CPU.data, "llama", "CPU", cpu_recipe),
        (FOR_GPU.data, "llama", "CPU", cpu_recipe),
        (FOR_GPU.data, "llama", "GPU", FOR_GPU.recipe),
        (FOR_GPU.data, "llama-wide", "GPU", FOR_GPU.recipe),
    ]
    warm_up(hardware)
    with tempfile.TemporaryDirectory() as folder:
        rows = (
            [f"`{data}`", f"`{anchor}`", device, *trial_cells(Path(folder), data, anchor, recipe, hardware)]
            for data, anchor, device, recipe in entries
        )
        headers = ["Text", "Anchor", "Recipe", "Times learned", "Training text", "Validation text"]
        print_table("Bits per byte after one trial.", headers, rows)


def trial_cells(folder: Path, data: str, anchor: str, recipe: Params, hardware: Hardware) -> list[str]:
    (folder / "loop.yaml").write_text(f"task: {{kind: lm, data: {data}}}")
    task = prepare_task(Workspace(folder), report=lambda text: None)
    job = TrainingJob(
        read_document(ANCHORS[anchor].path), recipe, 0, task.corpus.folder, task.window_shape, task.budget, 2**33
    )
    *progress, outcome = run_trial(job, hardware)
    last = [event.point for event in progress if event.point][-1]
    bytes_per_token = task.corpus.count("train", "bytes") / task.corpus.count("train")
    on_training_text = last.loss / math.log(2) / bytes_per_token
    times_learned = task.passes(last.tokens) * task.window_shape.output / (task.window_shape.window - 1)
    return [f"{times_learned:.1f}", f"{on_training_text:.3f}", f"{outcome.score:.3f}"]


def main() -> None:
    parts = {"twins": race_twins, "sweep": race_sweeps, "defaults": race_defaults}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    hardware = Hardware.take(threads=1, gpu=0)
    print(hardware.describe())
    for name, part in parts.items():
        if chosen in (name, None):
            part(hardware)


if __name__ == "__main__":
    main()
