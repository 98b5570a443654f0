"""Each search must make the decisions that are recorded in histories/: which trial, which verdict, which rank.

A refactoring changes none of these files. After a change that is meant to alter decisions, such as a new field for the
walk to edit, or after an upgrade of Optuna, record them again and read the difference:

    RECORD_GOLDEN=1 pytest tests/golden

No message is recorded, so any may be reworded.
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nightloop.search.verdicts.evidence import evidence, needed
from tests.golden.nights import NIGHTS, comparison
from tests.support import history_of

HISTORIES = Path(__file__).with_name("histories")


@pytest.fixture(autouse=True)
def stable_sorting(monkeypatch):
    """Optuna's kernel widths depend on how numpy orders equal values, which by default differs between processors."""
    monkeypatch.setattr(np, "argsort", partial(np.argsort, kind="stable"))


def number(value):
    return "-" if value is None else f"{value:.5f}"


def bounds(interval):
    return "-" if interval is None else f"{number(interval[0])}..{number(interval[1])}"


def flags(record, *names):
    return [name for name in names if getattr(record, name)]


def line(*words):
    return " ".join(map(str, words))


def trial_lines(history):
    yield "# trial, proposer, candidate, seed, state, score, attempts lost; and for a new candidate, what it is"
    seen = set()
    for trial in history.trials.values():
        words = [trial.id, trial.proposer, trial.candidate, trial.seed, trial.state, number(trial.score)]
        words += [trial.machine_faults, *flags(trial, "at_fault", "starved")]
        if history.rungs:
            words += ["at", f"{trial.budget:g}"]
        if trial.candidate not in seen:
            seen.add(trial.candidate)
            candidate = history.candidates[trial.candidate]
            words += ["|", candidate.name, "from", candidate.parent or "-"]
            words += [f"{name}={value}" for name, value in sorted(candidate.params.items())]
        yield line(*words)


def paired_gains(history, verdict):
    """By how much the challenger beat the champion, on each of the verdict's seeds where both have a sound score."""
    losses = {}
    for trial in history.trials.values():
        if trial.sound:
            losses[trial.candidate, trial.seed] = history.objective.loss(trial.score)
    gains = []
    for seed in verdict.seeds:
        if (verdict.champion, seed) in losses and (verdict.challenger, seed) in losses:
            gains.append(losses[verdict.champion, seed] - losses[verdict.challenger, seed])
    return gains


def verdict_lines(history):
    yield "# verdict, ruling, challenger, champion, number of the test, trials at its close; and its pairs"
    for verdict in history.verdicts:
        words = [verdict.id, verdict.ruling, verdict.challenger, verdict.champion or "-", verdict.test, verdict.trials]
        words += flags(verdict, "void")
        if verdict.seeds:
            words += ["| seeds", *verdict.seeds]
            words += [f"plain evidence {evidence(paired_gains(history, verdict)):.4g} of {needed(verdict.test):.0f}"]
        yield line(*words)


def submission_lines(history):
    if history.submissions:
        yield "# submission, candidate as sent, candidate as judged"
    for submission in history.submissions:
        yield line(submission.id, submission.sent_as, submission.candidate.id)


def leaderboard_lines(rows):
    yield "# leaderboard: candidate, score, interval, seeds, failed seeds, starved seeds, standing"
    for row in rows:
        counts = (row["seeds"], row["failed_seeds"], row["starved_seeds"])
        yield line(row["candidate"], number(row["score"]), bounds(row["interval"]), *counts, row["standing"] or "-")


def comparison_lines(entries):
    yield "# entry, score, interval, seeds, difference from the first, its interval, verdict"
    for entry in entries:
        score = (number(entry.score), bounds(entry.interval), entry.seeds)
        difference = (number(entry.difference), bounds(entry.difference_interval))
        yield line(entry.name, *score, *difference, entry.verdict or "-")


def assert_as_recorded(name, lines):
    path = HISTORIES / f"{name}.txt"
    if os.environ.get("RECORD_GOLDEN"):
        path.write_text("\n".join(lines) + "\n", "utf-8")
    assert lines == path.read_text("utf-8").splitlines()


@pytest.mark.parametrize("name", NIGHTS)
def test_a_search_decides_as_recorded(name, tmp_path, cli):
    NIGHTS[name](tmp_path)
    history = history_of(tmp_path)
    rows = json.loads(cli(tmp_path, "leaderboard", "--top", 100, "--json"))
    lines = [*trial_lines(history), *verdict_lines(history), *submission_lines(history), *leaderboard_lines(rows)]
    assert_as_recorded(name, lines)


def test_a_comparison_decides_as_recorded(tmp_path):
    history, entries = comparison(tmp_path)
    assert_as_recorded("comparison", [*trial_lines(history), *comparison_lines(entries)])
