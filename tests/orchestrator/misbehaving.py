"""Run as a program: real Ray workers around an actor that does what its job's model says."""

import json
import os
import sys
import time
from types import SimpleNamespace

from nightloop.orchestrator.machine import Seat
from nightloop.orchestrator.private_ray import local_ray
from nightloop.runs.records import State
from nightloop.training.job import Outcome, Progress, TrialBudget


class Actor:
    def __init__(self, seat):
        pass

    def introduce(self):
        return os.getpid(), {}

    def run(self, job):
        hoard = []
        for _ in range(300):
            if job.model == "behave":
                yield Outcome(State.DONE, score=os.getpid(), reason=f"nice {os.nice(0)}")
                return
            if job.model == "hoard":
                hoard.append(b"x" * 10**7)
            if job.model == "raise":
                raise OSError("the disk is gone")
            yield Progress("training")
            time.sleep(0.05)


with local_ray(1, {}):
    from nightloop.orchestrator.workers import Worker, wait_for_any

    worker, outcomes = Worker(Seat(threads=1, memory=400 * 10**6, gpu=None), grace=5, actor_type=Actor), []
    for behaviour in sys.argv[1:]:
        while not (result := worker.poll()):
            if worker.idle:
                worker.launch(
                    0,
                    SimpleNamespace(
                        model=behaviour, budget=TrialBudget(seconds=1), memory=400 * 10**6, extra_seconds=0
                    ),
                )
            wait_for_any([worker], 0.1)
        outcomes.append(vars(result[1]))
    print(json.dumps(outcomes))
