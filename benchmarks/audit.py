"""What the audits cost beside a trial's training, and whether any anchor sets them off.

python -m benchmarks.audit [--precision fp32] [ANCHOR ...]    # ten minutes on two cores
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import torch

from benchmarks.common import q_task, start_worker
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.orchestrator.machine import usable_cores
from nightloop.orchestrator.task import RESCORE_SECONDS, ReadyLm
from nightloop.training import trial
from nightloop.training.hardware import Hardware
from nightloop.training.job import Job, Progress, TrialBudget

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def audited(task: ReadyLm, seconds: float, precision: str | None, name: str) -> str:
    trial.HEARTBEAT_SECONDS = 0  # so that every step is reported
    hardware = Hardware.take(threads=1)
    hardware = replace(hardware, precision=PRECISIONS.get(precision, hardware.precision))
    job = Job(read_document(ANCHORS[name].path), {}, 0, task.corpus.folder, task.protocol, TrialBudget(seconds), 2**33)
    spent, steps, clock = Counter(), Counter(), time.monotonic()
    for event in trial.run_trial(replace(job, rescore_seconds=RESCORE_SECONDS), hardware):
        if isinstance(event, Progress):
            spent[event.phase] += time.monotonic() - clock
            steps[event.phase] += 1
        clock = time.monotonic()
    cells = [f"{spent['auditing'] / seconds:.1%}", steps["auditing"], f"{spent['rescoring']:.0f} s", steps["rescoring"]]
    return f"| {name} | {' | '.join(map(str, cells))} | {event.reason or event.state} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("anchors", nargs="*", default=list(ANCHORS))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--precision", choices=PRECISIONS)
    options = parser.parse_args()
    with q_task() as task, ProcessPoolExecutor(usable_cores(), get_context("spawn"), start_worker) as pool:
        print("| Anchor | Audit / training | Probes | Rescoring | Tokens rescored | Result |\n" + "|---" * 6 + "|")
        for line in pool.map(partial(audited, task, options.seconds, options.precision), options.anchors):
            print(line, flush=True)


if __name__ == "__main__":
    main()
