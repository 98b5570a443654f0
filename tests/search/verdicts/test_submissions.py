"""A submission meets the champion on equal terms: at its parameters, and on its seeds."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.hooks.rounds import count_submissions
from nightloop.orchestrator.commands import submit as intake
from nightloop.runs.ledger.records import Ruling, State
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.submissions import waiting
from nightloop.training.job import Outcome
from tests.fake_search import in_process, landscape, search
from tests.support import history_of, make_project, make_workspace

pytestmark = pytest.mark.slow

SCRIPT = """import os, random
seed = os.environ["NIGHTLOOP_SEED"]
LEVEL = 2.0
print("loss:", LEVEL + x + random.Random(f"{seed} {LEVEL} {x}").gauss(0, 0.01))
"""


def project(folder, choices=(1.0,), script=SCRIPT, **changes):
    return make_project(
        folder, script, committed=False, space={"x": list(choices)}, search={"strategy": "grid"}, **changes
    )


def send(folder, level, script=SCRIPT):
    (folder / "train.py").write_text(script.replace("2.0", str(level)))
    return intake.submit(Workspace(folder), None, f"level {level}")


def verdict_of(folder, receipt):
    return receipt.updated(history_of(folder)).as_json()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_whenever_it_is_sent_it_is_judged_at_the_champions_parameters(tmp_path, deterministic, workers):
    """The edit gains 0.3 and the title's move gains 1, so at the old parameters it would look worse."""
    moves = 0
    for turns in range(2, 4) if deterministic else range(2, 14, 2):
        folder = project(tmp_path / str(turns), (1.0, 0.0), task={"deterministic": deterministic})
        search(folder, formula=in_process, workers=workers, turns=turns)
        receipt = send(folder, 1.7)
        history = search(folder, formula=in_process, workers=workers).history
        answer = verdict_of(folder, receipt)
        [won] = [verdict for verdict in history.verdicts if verdict.challenger == answer["candidate"]]
        assert answer["verdict"] == "better"
        assert history.candidates[won.challenger].params == history.candidates[won.champion].params
        moves += answer["candidate"] != receipt.candidate.id
    assert moves or deterministic


def test_the_id_that_was_told_still_finds_it(tmp_path, cli):
    project(tmp_path, (1.0, 0.0))
    while not history_of(tmp_path).open_verdict:
        search(tmp_path, formula=in_process, turns=2)
    told = send(tmp_path, 1.7).candidate
    search(tmp_path, formula=in_process)
    shown = json.loads(cli(tmp_path, "show", told.id, "--json"))
    assert (told.params, shown["params"], shown["champion"]) == ({"x": 1.0}, {"x": 0.0}, True)


def test_a_repeat_is_the_same_code_and_parameters_against_the_same_champion(tmp_path):
    search(project(tmp_path), formula=in_process)
    send(tmp_path, 3.0)
    search(tmp_path, formula=in_process)
    assert (send(tmp_path, 3.0).repeat, waiting(history_of(tmp_path))) == (True, [])

    for change in ("its code", "its parameters"):
        if change == "its code":
            send(tmp_path, 1.5)
        else:
            make_project(tmp_path, SCRIPT, committed=False, space={"x": [1.0, 0.0]}, search={"strategy": "optuna"})
        promotions = history_of(tmp_path).promotions
        assert search(tmp_path, formula=in_process).history.promotions == promotions + 1
        again = send(tmp_path, 3.0)
        assert (again.repeat, again.settled) == (False, None)
        assert count_submissions(str(Workspace(tmp_path).ledger))[1] == 1
        history = search(tmp_path, formula=in_process).history
        assert verdict_of(tmp_path, again)["verdict"] == "worse"
        assert history.verdicts[-1].champion == history.champion().id
        assert count_submissions(str(Workspace(tmp_path).ledger))[1] == 0


def test_a_known_setting_gets_the_champions_recipe(tmp_path):
    def wide_is_better(job):
        outcome = landscape(job, best_rate=1e-4)
        return replace(
            outcome, score=outcome.score - 0.3 * (job.model["d_model"] == 48 and job.params["train.lr"] < 1e-3)
        )

    starts = {"start": ["tiny.json", "wide.json"]}
    make_workspace(tmp_path, task=starts, space={"train.lr": [0.01]}, search={"strategy": "none"})
    (tmp_path / "wide.json").write_text((tmp_path / "tiny.json").read_text().replace('"d_model": 32', '"d_model": 48'))
    search(tmp_path, formula=lambda job: Outcome(State.DONE, 4 + job.model["d_model"] / 100))
    make_workspace(tmp_path, space={"train.lr": [0.01, 1e-4]}, search={"strategy": "grid"})
    assert search(tmp_path, formula=wide_is_better).history.champion().params["train.lr"] == 1e-4

    receipt = intake.submit(Workspace(tmp_path), "wide.json", "")
    champion = search(tmp_path, formula=wide_is_better).history.champion()
    assert (receipt.repeat, verdict_of(tmp_path, receipt)["verdict"]) == (False, "better")
    assert (champion.setting["d_model"], champion.params["train.lr"]) == (48, 1e-4)


def test_it_keeps_parameters_that_the_space_has_left(tmp_path):
    search(project(tmp_path, (0.0,)), formula=in_process)
    project(tmp_path, (1.0, 2.0))
    assert send(tmp_path, 1.7).candidate.params == {"x": 0.0}


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([-0.05, 0.05]))
def test_the_screen_is_paired_by_seed(tmp_path_factory, draw, gain):
    """A seed moves both sides by twenty times the gain."""
    script = SCRIPT.replace("0.01))", f"0.002) + random.Random(seed + '{draw}').gauss(0, 1))")
    folder = project(tmp_path_factory.mktemp("paired"), script=script)
    search(folder, formula=in_process)
    receipt = send(folder, 2 - gain, script)
    history = search(folder, formula=in_process).history
    assert (verdict_of(folder, receipt)["verdict"] == "better") == (gain > 0)
    if gain < 0:
        seeds = history.losses_by_seed(receipt.candidate.id).keys()
        assert len(seeds) == 1
        assert seeds <= history.losses_by_seed(history.champion().id).keys()


def test_a_time_out_is_no_repeat_once_the_deadline_is_raised(tmp_path):
    def slow_edit(job):
        late = Outcome(State.FAILED, reason="timed out: killed", seconds=job.budget.seconds + job.grace + 0.3)
        return late if in_process(job).score < 2.9 and job.budget.seconds < 20 else in_process(job)

    search(project(tmp_path, budget={"trial": "10s"}), formula=slow_edit)
    send(tmp_path, 1.0)
    search(tmp_path, formula=slow_edit)
    assert send(tmp_path, 1.0).settled[0] is Ruling.FAILED
    project(tmp_path, budget={"trial": "30s"})
    receipt = send(tmp_path, 1.0)
    search(tmp_path, formula=slow_edit)
    assert verdict_of(tmp_path, receipt)["verdict"] == "better"


def test_submissions_in_a_row_each_meet_the_champion_of_their_turn(tmp_path):
    search(project(tmp_path), formula=in_process)
    levels = random.Random(0).sample([1.0, 1.2, 1.4, 1.6, 2.5, 3.0], 6)
    receipts = [send(tmp_path, level) for level in levels]
    search(tmp_path, formula=in_process, workers=3)
    records = [level < min([2.0, *levels[:index]]) for index, level in enumerate(levels)]
    assert [verdict_of(tmp_path, receipt)["verdict"] == "better" for receipt in receipts] == records
