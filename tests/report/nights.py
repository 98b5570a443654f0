"""Searches in each state that the report has to put into words, written trial by trial into a real ledger."""

import random
from dataclasses import replace

from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate, Role, Ruling, SeedUse, State, Trial, Verdict
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.code import working_tree
from tests.fake_search import search
from tests.runs.test_causes import CUDA, TRACEBACK, stored
from tests.support import make_project


class Night:
    """A search of a script, whose trials and verdicts are dictated."""

    def __init__(self, folder, final=None, **changes):
        folder.mkdir(parents=True, exist_ok=True)
        task = {"run": ["python", "train.py", "{args}", "{seed}", *(["{budget}"] if final else [])]} | changes.pop(
            "task", {}
        )
        make_project(folder, "", committed=False, task=task, space={"lr": {"low": 0.0, "high": 1.0}}, **changes)
        search(folder, trials=0)
        self.folder = folder
        self.workspace = Workspace(folder)
        self.code = working_tree(self.workspace)
        self.final = final
        self.candidates = {}
        self.trials = []
        self.verdicts = []
        self.metadata = {"final_budget": final, "stopped": "it reached its limit"}

    def run(self, name, *scores, parent="start", lr=0.5, role="random", **fields):
        """One trial for each score. A score of None is a failure."""
        if name == "start":
            parent = None
            role = Role.START
        if name not in self.candidates:
            self.candidates[name] = Candidate(
                id=f"{len(self.candidates):02x}".ljust(12, "z"),
                name=name,
                setting_id=self.code.id,
                setting=vars(self.code),
                params={"lr": lr},
                parameters=0,
                proposer=role,
                parent=parent and self.candidates[parent].id,
                edit=f"lr {lr}" if parent else "",
            )
        candidate = self.candidates[name].id
        for score in scores:
            state = State.FAILED if score is None else State.DONE
            number = len(self.trials) + 1
            trial = Trial(number, candidate, number, role, state, score, at_fault=score is None, budget=self.final)
            self.trials.append(replace(trial, seconds=1, **fields))
        return self

    def rule(self, name, ruling, reason="it was ahead by 0.50 ± 0.12 over 3 fresh seeds"):
        crowned = [verdict.challenger for verdict in self.verdicts if verdict.ruling.crowns]
        verdict = Verdict(
            id=len(self.verdicts) + 1,
            challenger=self.candidates[name].id,
            champion=crowned[-1] if crowned else None,
            test=1,
            ruling=ruling,
            reason=reason,
            trials=len(self.trials),
            budget=self.final,
        )
        self.verdicts.append(verdict)
        return self

    def begin(self, *scores):
        """Crown the start after its first score."""
        return (
            self.run("start", scores[0])
            .rule("start", Ruling.FIRST, "the search begins with it")
            .run("start", *scores[1:])
        )

    def promote(self, name, *scores, **fields):
        """Let a challenger win on its first three scores. The others measure it."""
        return self.run(name, *scores[:3], **fields).rule(name, Ruling.BETTER).run(name, *scores[3:], **fields)

    def know(self, **metadata):
        self.metadata |= metadata
        return self

    def ignore_the_seed(self):
        return self.know(seed_uses={self.code.id: SeedUse(reaches=False)})

    def save(self):
        by_id = {candidate.id: candidate for candidate in self.candidates.values()}
        with open_ledger(self.workspace.ledger) as ledger:
            ledger._db.execute("PRAGMA synchronous = OFF")
            for trial in self.trials:
                ledger.add_trial(by_id[trial.candidate], trial, None, {})
            for verdict in self.verdicts:
                ledger.put_verdict(verdict)
            ledger.update_metadata(**self.metadata)
        return self.folder


def with_crashes(night):
    """Seven trials that ran out of memory under other last words, and two with a wrong shape."""
    night.workspace.trials.mkdir(exist_ok=True)
    errors = [f"{CUDA.replace('20.00', str(size))}\nwandb: run {size} failed" for size in range(7)]
    errors += [f"RuntimeError: shape '[{size}, 8]' is invalid for input of size {size}1" for size in (3, 50)]
    for index, error in enumerate(errors):
        crash, _ = stored(night.workspace.trials, TRACEBACK + error, number=len(night.trials) + 1)
        night.run(f"crash~{index}", None, lr=index / 10, reason=crash.reason)
    return night


def ladder(folder, climbers, candidates=30):
    """Rungs of 15 s, 1 m and 4 m. A candidate's place at the first is only a rough guide to that at the last."""
    rng = random.Random(0)
    night = Night(folder, final=240, budget={"trial": "15s", "final": "4m"})
    night.run("start", 3.0, budget=15).begin(2.4, 2.42, 2.39, 2.41)
    rates = {f"net~{index}": index / candidates for index in range(candidates)}
    for name, rate in rates.items():
        night.run(name, 2.5 + rate, lr=round(rate, 3), budget=15)
    for place, name in enumerate(list(rates)[: 2 * climbers]):
        night.run(name, 2.2 + rates[name] + rng.gauss(0, 0.05), role="climb", budget=60)
        if place < climbers:
            night.run(name, 2.0 + rates[name] + rng.gauss(0, 0.04), role="climb")
    if climbers > 2:
        night.promote("net~2", 1.91, 1.9, 1.92, 1.9, 1.93, 1.91)
    return night
