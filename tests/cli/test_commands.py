import json
import re
import subprocess
import sys
from statistics import fmean

import pytest
import scipy.stats

from nightloop.errors import InputError
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.workspace import Workspace
from tests.fake_search import search
from tests.support import REPOSITORY, history_of, make_workspace, nightloop, report, stack

pytestmark = pytest.mark.slow

GOAL = "[bold]Win[/bold] :smile: 目标"


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = make_workspace(tmp_path_factory.mktemp("searched"), goal=GOAL)
    search(folder, trials=20)
    return folder


def test_init_writes_a_file_that_works_and_never_overwrites_one(tmp_path, cli):
    cli(tmp_path / "new", "init")
    anchors = [one["name"] for one in json.loads(cli(tmp_path, "anchors", "--json")) if one["group"] == "strong"]
    assert [name for name, _ in search_plan(Workspace(tmp_path / "new")).starts] == anchors
    with pytest.raises(InputError, match="exists already"):
        cli(tmp_path / "new", "init")


def test_the_repositorys_own_search_is_valid():
    assert search_plan(Workspace(REPOSITORY)).starts


def test_reports_before_the_first_run_create_nothing(tmp_path, cli):
    make_workspace(tmp_path)
    status = json.loads(cli(tmp_path, "status", "--json"))
    assert (status["running"], status["champion"], set(status["trials"].values())) == (False, None, {0})
    assert cli(tmp_path, "leaderboard", "--json") == cli(tmp_path, "trials", "--json") == "[]\n"
    assert "not started" in cli(tmp_path, "status")
    assert not (tmp_path / "runs").exists()


def test_the_leaderboard_follows_from_the_trials(searched, cli):
    rows, trials = (json.loads(cli(searched, name, "--json")) for name in ("leaderboard", "trials"))
    assert [trial["id"] for trial in trials] == list(range(1, 21))
    assert {"candidate", "seed", "proposer", "params", "state", "score", "reason", "tokens", "seconds"} < set(trials[0])
    assert [row["score"] for row in rows[1:]] == sorted(row["score"] for row in rows[1:])
    assert [row["champion"] for row in rows] == [True] + [False] * (len(rows) - 1)
    crowned = history_of(searched).champion_verdict.trials
    assert max(row["seeds"] for row in rows) > 1
    for row in rows:
        own = [trial for trial in trials if trial["candidate"] == row["candidate"]]
        scores = [trial["score"] for trial in own if trial["id"] > crowned * (row["standing"] == "champion")]
        assert row["score"] == fmean(scores)
        expected = len(scores) > 1 and scipy.stats.ttest_1samp(scores, 0).confidence_interval()
        assert row["interval"] == (pytest.approx(list(expected)) if expected else None)
    assert json.loads(cli(searched, "status", "--json"))["champion"] == rows[0]


def test_text_reports_work_from_a_subfolder_and_keep_text_as_text(searched, cli):
    assert GOAL in cli(searched / "runs", "status")
    assert "Count baselines: unigram" in cli(searched, "leaderboard")
    numbers = re.findall(r"^ {1,4}(\d+)  ", cli(searched, "trials"), re.MULTILINE)  # a long edit takes more lines
    assert numbers == [str(number) for number in range(1, 21)]


def test_show_gives_lineage_and_diff(searched, cli):
    walked = next(one for one in history_of(searched).candidates.values() if one.proposer == "mcmc")
    shown = json.loads(cli(searched, "show", walked.id[:6].upper(), "--json"))
    assert [step["name"] for step in shown["lineage"]] == ["tiny", walked.name]
    field = walked.edit.split()[0].rpartition(".")[2]
    sign = "+" if f'"{field}"' in json.dumps(shown["setting"]) else "-"  # a default is not written
    assert any(line[0] == sign and f'"{field}"' in line for line in shown["diff"])
    assert walked.edit in cli(searched, "show", walked.name)
    assert "the champion" in cli(searched, "show", "champion")


def test_setting_check_takes_an_anchor_a_path_or_a_candidate(searched, cli):
    def check(name):
        return json.loads(cli(searched, "setting", "check", name, "--json"))

    assert check("llama").items() > {"id": "660d9ada1c6f", "nodes": 11, "parameters": 984_192}.items()
    first = next(iter(history_of(searched).candidates.values()))
    assert check(first.id)["id"] == first.setting_id
    assert check("tiny.json")["parameters"] == first.parameters + (1024 - 300) * 32


def test_state_keeps_itself_out_of_git(searched):
    subprocess.run(["git", "init", "-q", searched], check=True)
    untracked = subprocess.check_output(
        ["git", "-C", searched, "ls-files", "--others", "--exclude-standard"], text=True
    )
    assert untracked.split() == ["loop.yaml", "text.jsonl", "tiny.json"]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"budjet": 1}, ["run"], "budjet: unknown key. Did you mean budget?"),
        ({"task": {"start": ["lama"]}}, ["run"], "task.start[0]: 'lama' is no anchor, group or setting file. Did you"),
        ({"task": {"start": ["bad.json"]}}, ["run"], "bad.json: vocab_size: 9 differs from the task's 300"),
        ({"task": {"data": "nowhere/"}}, ["run"], "task.data: nothing matches"),
        ({"task": {"data": "tiny.json"}}, ["data", "prepare"], "has no field 'text'"),
        ({"storage": "."}, ["run"], "storage: state needs a folder of its own"),
        ({}, ["run", "--for", "soon"], "--for: 'soon' is not a duration"),
        ({}, ["show", "nobody"], "no candidate 'nobody'"),
        ({}, ["show", "champion"], "no champion yet"),
        ({}, ["ui"], "has no trials yet"),
    ],
)
def test_bad_input_is_one_message_and_status_2(tmp_path, changes, arguments, message):
    make_workspace(tmp_path, **changes)
    (tmp_path / "bad.json").write_text(json.dumps(stack(vocab_size=9)))
    done = nightloop(tmp_path, *arguments, status=2)
    assert message in done.stderr
    assert (done.stdout.strip(), done.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize("command", ["status", "leaderboard", "--help", "setting check llama", "setting show llama"])
def test_quick_commands_import_nothing_heavy(searched, command):
    assert_nothing_heavy_is_imported(searched, command)


def test_a_ladders_status_imports_nothing_heavy(tmp_path):
    (tmp_path / "loop.yaml").write_text("task: {kind: lm}\nbudget: {trial: 15s, final: 4m, total: 8h}")
    assert_nothing_heavy_is_imported(tmp_path, "status")


def assert_nothing_heavy_is_imported(folder, command):
    script = (
        "import sys; from nightloop.cli.main import app; app(sys.argv[1:], standalone_mode=False);"
        "sys.exit(', '.join({'torch', 'ray', 'mlflow', 'optuna', 'scipy'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, *command.split()], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor(tmp_path):
    found = report(make_workspace(tmp_path), "doctor", "--trial")
    assert (found["workers"], found["trial"]["tokens"]) == (1, 2000)
    assert found["scores"]["llama"] < found["scores"]["unigram"]
