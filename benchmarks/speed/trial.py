"""What a trial costs beside its 30 s of training, for every anchor, on one thread and a clock of CPU time.

That cost hardly depends on how long the model has trained. So each trial takes only a few steps, and its audit gets
the time that 30 s of training would give it.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from benchmarks.common import q_task
from benchmarks.timing import print_table
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.training import audit, trial
from nightloop.training.device import Hardware
from nightloop.training.job import Outcome, TrainingJob, TrialBudget
from nightloop.training.trainer import train
from nightloop.training.warmup import warm_up

SECONDS = 30
BRIEF_TOKENS = 4096
PHASES = {"set-up": "Set-up", "scoring": "Scoring", "auditing": "Audit", "diagnostics": "Diagnostics"}
clock = time.process_time


@contextmanager
def observed(spent: Counter[str]) -> Iterator[None]:
    """Makes a trial report every piece of its work, audit as after `SECONDS`, and count its steps in `spent`."""

    def timed_training(*arguments: object) -> Iterator[object]:
        began = clock()
        yield from train(*arguments, clock=clock)
        spent["training"] += clock() - began

    with (
        patch.object(trial, "HEARTBEAT_SECONDS", -1),
        patch.object(trial, "train", timed_training),
        patch.object(trial._Trial, "_audit_seconds", return_value=trial.AUDIT_SHARE * SECONDS),
        patch.object(audit, "time", SimpleNamespace(monotonic=clock)),
    ):
        yield


def seconds_by_phase(job: TrainingJob, hardware: Hardware) -> Counter[str]:
    spent: Counter[str] = Counter()
    with observed(spent):
        last_event = clock()
        for event in trial.run_trial(job, hardware):
            phase = "diagnostics" if isinstance(event, Outcome) else event.phase
            now = clock()
            spent["set-up" if phase == "training" else phase] += now - last_event
            last_event = now
    if event.score is None:
        raise SystemExit(event.reason)
    spent["set-up"] -= spent["training"]
    return spent


def row(name: str, job: TrainingJob, hardware: Hardware) -> list[str]:
    spent = seconds_by_phase(replace(job, model=read_document(ANCHORS[name].path)), hardware)
    parts = [spent[phase] for phase in PHASES]
    return [f"`{name}`", *(f"{seconds / SECONDS:.1%}" for seconds in (*parts, sum(parts)))]


def main(names: Sequence[str] = (), fp32: bool = False, whole: bool = False) -> None:
    hardware = Hardware.take(threads=1)
    if fp32:
        hardware = replace(hardware, precision=torch.float32)
    warm_up(hardware)
    with q_task() as task, tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "larva-sized.graph")
        write_graph(synthetic(), graph)
        job = TrainingJob(
            model={},
            params={},
            seed=0,
            corpus=task.corpus.folder,
            window_shape=task.window_shape,
            budget=TrialBudget(seconds=SECONDS) if whole else TrialBudget(tokens=BRIEF_TOKENS),
            memory=2**33,
            graph=graph,
        )
        title = f"Beside {SECONDS} s of training, on {hardware.describe()}."
        rows = (row(name, job, hardware) for name in names or ANCHORS)
        print_table(title, ["Anchor", *PHASES.values(), "In all"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Anchors. Default: all.")
    parser.add_argument("--fp32", action="store_true", help="Also on a processor that has bf16.")
    parser.add_argument("--whole", action="store_true", help=f"Really train for {SECONDS} s.")
    main(**vars(parser.parse_args()))
