"""The machine's faults count against nobody, and are retried a bounded number of times."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest

from nightloop.api import open_search
from nightloop.orchestrator.commands import submit as intake
from nightloop.orchestrator.engine.attempts import ATTEMPTS
from nightloop.runs.ledger.records import ENGINE_DIED, Ruling, State
from nightloop.runs.views.leaderboard import Standing, leaderboard
from nightloop.runs.workspace import Workspace
from nightloop.training.job import Outcome
from tests.fake_search import FormulaWorker, engine_of, landscape, search
from tests.support import history_of, make_workspace, stack

LOST = Outcome(State.FAILED, reason="the worker died", machine_fault=True)
STARVED = "starved of CPU for 3.0 of 4.0 s"
STRATEGIES = ["auto", "mcmc", "optuna", "random", "grid", "none"]


def is_wide(job):
    return job.model.get("d_model") == 48


def wide_is_better(job):
    return replace(landscape(job), score=landscape(job).score - 0.5 * is_wide(job))


def workspace(folder, start=("tiny.json",), strategy="none", **changes):
    make_workspace(folder, task={"start": list(start)}, search={"strategy": strategy}, **changes)
    (folder / "wide.json").write_text(json.dumps(stack(depth=1, d_model=48)))
    return folder


def send_wide(folder):
    return intake.submit(Workspace(folder), "wide.json", "wider")


def test_a_trial_has_three_attempts(tmp_path):
    outcomes = iter([LOST, LOST, Outcome(State.DONE, 2.0), LOST, LOST, LOST])
    first, second = search(make_workspace(tmp_path), 2, lambda job: next(outcomes)).history.trials.values()
    assert (first.state, first.machine_faults) == (State.DONE, 2)
    assert (second.state, second.reason, second.at_fault) == (State.FAILED, "the worker died (3 attempts)", False)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("start", [["wide.json"], ["wide.json", "tiny.json", "llama", "gpt2"]])
def test_a_broken_night_loses_no_start_candidate(tmp_path, strategy, start):
    workspace(tmp_path, start, strategy)
    for restart in range(1, 4):
        engine = search(tmp_path, formula=lambda job: LOST)
        assert (engine.broken, engine.history.finished) == (True, 3 * restart)
    history = search(tmp_path, 9 + 8, wide_is_better).history
    starts = [candidate for candidate in history.candidates.values() if candidate.proposer == "start"]
    assert [bool(history.scores(candidate.id)) for candidate in starts] == [True] * len(start)
    assert history.candidates[history.verdicts[0].challenger].name == "wide"


def test_a_start_that_has_been_taken_out_is_not_tried_again(tmp_path):
    assert search(workspace(tmp_path, ["wide.json"]), formula=lambda job: LOST).broken
    history = search(workspace(tmp_path), formula=wide_is_better).history
    assert [candidate.name for candidate in history.ranked()] == ["tiny"]


def test_a_broken_night_loses_no_submission_and_no_point_of_a_grid(tmp_path):
    search(workspace(tmp_path, strategy="grid", space={"train.batch": [1, 2, 3]}), 1)
    assert search(tmp_path, formula=lambda job: LOST).broken
    receipt = send_wide(tmp_path)
    for _ in range(4):
        assert search(tmp_path, formula=lambda job: LOST).broken
    history = search(tmp_path, formula=wide_is_better).history
    assert receipt.updated(history).settled[0] is Ruling.BETTER
    assert {candidate.params["train.batch"] for candidate in history.ranked()} == {1, 2, 3}


@pytest.mark.parametrize("strategy", ["none", "auto"])
def test_a_start_that_breaks_the_machine_is_given_up(tmp_path, strategy):
    workspace(tmp_path, ["tiny.json", "wide.json"], strategy)
    engine = search(tmp_path, 9, lambda job: LOST if is_wide(job) else landscape(job))
    history = engine.history
    assert (engine.broken, history.champion_verdict.challenger) == (False, history.find("tiny").id)
    assert len(history.trials_of(history.find("wide").id)) == 2


def test_a_submission_that_breaks_the_machine_gets_an_answer_and_may_be_sent_again(tmp_path, cli):
    search(workspace(tmp_path))
    receipt = send_wide(tmp_path)
    engine = search(tmp_path, formula=lambda job: LOST if is_wide(job) else landscape(job))
    ruling, reason = receipt.updated(engine.history).settled
    assert (ruling, engine.broken) == (Ruling.FAILED, False)
    assert "may be sent again: the worker died" in reason
    brief = cli(tmp_path, "brief")
    [row] = [line for line in brief.splitlines() if receipt.candidate.id in line]
    assert row.endswith("it may be sent again")

    again = send_wide(tmp_path)
    assert again.updated(search(tmp_path, formula=wide_is_better).history).settled[0] is Ruling.BETTER


class CrashError(Exception):
    """Stands for the death of the engine."""


@pytest.mark.parametrize("workers", [1, 3])
def test_a_trial_that_kills_the_engine_is_given_up_and_takes_no_other_with_it(tmp_path, workers):
    def deadly(job):
        if is_wide(job):
            raise CrashError
        return landscape(job)

    workspace(tmp_path, ["wide.json", "tiny.json", "llama"])
    for _ in range(ATTEMPTS):
        with pytest.raises(CrashError):
            search(tmp_path, formula=deadly, workers=workers)
    history = search(tmp_path, formula=deadly, workers=workers).history
    killer, *others = history.trials.values()
    assert (killer.reason, killer.at_fault) == (f"{ENGINE_DIED} (3 attempts)", False)
    assert [trial.state for trial in others] == [State.DONE] * 2
    assert history.champion_verdict


def test_a_clean_stop_costs_no_attempt(tmp_path):
    workspace(tmp_path)
    for crashed in (False, False, False, True):
        with engine_of(tmp_path) as engine:
            engine.turn([FormulaWorker(landscape, "abacus")])
            engine.close("it was interrupted", crashed=crashed)
    assert history_of(tmp_path).trials[1].machine_faults == 1


def test_a_starved_score_picks_no_champion_and_is_marked_wherever_it_shows(tmp_path, cli):
    def starved_when_wide(job):
        return Outcome(State.DONE, 0.5, reason=STARVED) if is_wide(job) else landscape(job)

    workspace(tmp_path, ["wide.json", "tiny.json"], target=1.0)
    assert search(tmp_path, 1, starved_when_wide).history.champion() is None
    status = json.loads(cli(tmp_path, "status", "--json"))
    assert (status["champion"], "no champion" in status["warnings"][0]) == (None, True)
    cli(tmp_path, "report", "--no-test")
    assert "No champion yet" in (tmp_path / "runs/test/report.html").read_text()

    history = search(tmp_path, formula=starved_when_wide).history
    champion, starved = leaderboard(history)
    assert (champion.name, starved.score, starved.standing) == ("tiny", 0.5, Standing.STARVED)
    for command in (["leaderboard"], ["show", "wide"]):
        assert Standing.STARVED in cli(tmp_path, *command)
    assert re.search(r"0\.50* starved", cli(tmp_path, "trials"))
    assert json.loads(cli(tmp_path, "trials", "--json"))[0]["starved"] is True
    rows = list(csv.DictReader(io.StringIO(cli(tmp_path, "leaderboard", "--csv"))))
    assert [(row["standing"] == Standing.STARVED, row["starved_seeds"]) for row in rows] == [(False, "0"), (True, "2")]
    assert open_search(tmp_path).trials()[0].starved
    cli(tmp_path, "report", "--no-test")
    assert Standing.STARVED in (tmp_path / "runs/test/report.html").read_text()


def test_a_starved_champion_does_not_lose_its_title(tmp_path, cli):
    """The challenger is worse by 0.1. It is lucky on its first seeds, and in the test the champion is starved."""

    def score(job):
        noise = landscape(job).score % 0.001
        if job.params["train.batch"] == 1:
            return Outcome(State.DONE, noise + (1.0 if job.seed < 3 else 2.1))
        return Outcome(State.DONE, 9 + noise, reason=STARVED) if 3 < job.seed < 12 else Outcome(State.DONE, 2 + noise)

    history = search(workspace(tmp_path, strategy="grid", space={"train.batch": [1, 2]}), formula=score).history
    assert (history.promotions, history.verdicts[-1].ruling) == (0, Ruling.TIE)
    assert "starved 8 of the pairs" in history.verdicts[-1].reason
    assert leaderboard(history)[0].score == pytest.approx(2, abs=0.001)
    assert "8 starved, left out" in cli(tmp_path, "brief")


@pytest.mark.parametrize("strategy", ["none", "grid", "auto"])
def test_on_a_busy_machine_a_finite_search_ends_and_the_next_run_carries_on(tmp_path, strategy):
    workspace(tmp_path, strategy=strategy, space={"train.batch": [1, 2] if strategy == "grid" else list(range(1, 99))})
    engine = search(tmp_path, 15, lambda job: replace(landscape(job), reason=STARVED))
    expected = "the limit of 15 trials" if strategy == "auto" else "the machine is too busy"
    assert (engine.stop_reason()[: len(expected)], engine.history.champion()) == (expected, None)
    history = search(tmp_path, engine.history.finished + 2).history
    assert history.champion_verdict.challenger == history.find("tiny").id


def test_on_a_machine_that_stays_busy_a_submission_is_told_so(tmp_path):
    search(workspace(tmp_path))
    receipt = send_wide(tmp_path)
    history = search(tmp_path, 12, lambda job: replace(wide_is_better(job), reason=STARVED)).history
    assert (history.promotions, STARVED in receipt.updated(history).settled[1]) == (0, True)
    assert not send_wide(tmp_path).repeat
