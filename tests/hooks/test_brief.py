"""What an agent is told, and how it gets back to the champion."""

import json
from statistics import fmean

import pytest

from nightloop.errors import InputError
from nightloop.hooks.brief.text import MOST_BYTES
from nightloop.orchestrator.engine.brief import brief_for_chat
from nightloop.runs import switch as switches
from nightloop.runs.ledger.records import State
from nightloop.runs.workspace import open_workspace
from nightloop.training.job import Outcome
from tests.fake_search import really, search
from tests.orchestrator.loop.project import GOAL, project
from tests.support import history_of, make_project, make_workspace, stack

pytestmark = pytest.mark.slow


def send(root, cli, note, *path):
    return json.loads(cli(root, "submit", *path, "--note", note, "--json"))["candidate"]


def cells_of(text, candidate):
    [row] = [line for line in text.splitlines() if candidate in line and " | " in line]
    return row.split(" | ")


def test_each_idea_has_one_row_and_one_that_a_later_idea_carried_is_no_failure(root, cli):
    search(project(root), formula=really)
    edits = {
        "less | bonus": "BONUS = -1\n",
        "a crash": "BONUS = 1 / 0\n",
        "a cache": "BONUS = 0\nCACHE = {}\n",
        "more bonus": "BONUS = 0\nCACHE = {}\nBONUS += 1\n",
    }
    ids = []
    for note, source in edits.items():
        (root / "lib.py").write_text(source)
        ids.append(send(root, cli, note))
        search(root, formula=really)
    cli(root, "note", "Try a larger\nbonus.")
    text = cli(root, "brief")
    worse, crash, cache, better = (cells_of(text, candidate) for candidate in ids)

    assert (worse[1], worse[-1], float(worse[2])) == ("less / bonus", "worse", pytest.approx(3, abs=0.1))
    assert "ZeroDivisionError" in crash[-1]
    assert (cache[-1], better[-1]) == ("now in the champion", "better, and in the champion")
    assert f"Champion: {better[0]}, " in text
    assert all(part in text for part in (GOAL, "Noise: 0.0", "Try a larger bonus.", "simple change", "Bundle"))

    history = history_of(root)
    start, winner = (
        {trial.seed: trial.score for trial in history.trials_of(c.id)} for c in history.lineage(history.champion())
    )
    paired = [winner[seed] - start[seed] for seed in winner.keys() & start.keys()]
    assert float(better[3].split()[0]) == pytest.approx(fmean(paired), abs=1e-3)
    assert better[3].endswith(f" {len(paired)} pairs")


def test_a_setting_that_the_champion_has_built_on_is_no_failure(root, cli):
    def deep_and_wide_is_better(job):
        is_both = job.model["d_model"] == 48 and '"iteration": 3' in json.dumps(job.model)
        return Outcome(State.DONE, score=(1.0 if is_both else 2.0) + 0.001 * (job.seed % 3), metrics={"flops": 12345.0})

    search(make_workspace(root, search={"strategy": "none"}), formula=deep_and_wide_is_better)
    ids = []
    for setting in (stack(depth=3, d_model=32), stack(depth=4, d_model=32), stack(depth=3, d_model=48)):
        (root / "idea.json").write_text(json.dumps(setting))
        ids.append(send(root, cli, "an idea", "idea.json"))
        search(root, formula=deep_and_wide_is_better)
    text = cli(root, "brief")
    assert ["in the champion" in cells_of(text, candidate)[-1] for candidate in ids] == [True, False, True]
    assert "flops 12" in cells_of(text, ids[0])[4]
    assert all(part in text for part in ("Data: ", "5-gram with cache"))


def test_it_says_what_the_tuner_has_learnt(root, cli):
    space = {name: {"low": 0.0, "high": 1.0} for name in ("rising", "middle")}
    task = {"run": "python train.py {args}", "deterministic": True, "check_parameters": False}

    def formula(job):
        return Outcome(State.DONE, score=4 * (job.params["middle"] - 0.5) ** 2 - job.params["rising"])

    search(project(root, space=space, task=task, search={"strategy": "auto"}), trials=18, formula=formula)
    text = cli(root, "brief")
    assert "rising is best at its upper bound, 1" in text
    assert "middle is best at" not in text


@pytest.mark.parametrize(
    ("agent", "named", "unnamed"),
    [("grok", "MCP", "nightloop submit"), (["my-agent", "{prompt}"], "nightloop submit", "MCP")],
)
def test_it_names_only_the_tools_that_the_agent_has(root, cli, agent, named, unnamed):
    text = cli(project(root, loop={"agent": agent}), "brief")
    assert (named in text, unnamed in text, "`check`" in text) == (True, False, False)
    assert "`" not in brief_for_chat(open_workspace(root), history_of(root), MOST_BYTES)


def test_it_fits_every_client_and_never_cuts_the_goal(root, cli):
    goal = "  Keep\n\nthis  目标. " * 100
    search(make_workspace(root, goal=goal), trials=20)
    short = cli(root, "brief")
    assert all(part in short for part in ("attention.heads: attention.n_heads", "Typical of the best", '"forward"'))
    for number in range(10):
        cli(root, "note", f"{number} " + "注" * 1000)
    text = cli(root, "brief")
    assert (len(text.encode()) <= MOST_BYTES + 1, goal in text, "How to submit" in text) == (True, True, True)
    assert "- 9 注" in text


@pytest.fixture
def guarded(root):
    """A search that protects a program, a secret, and data that git ignores."""
    files = {"evaluate.py": "SCALE = 1\n", "data/a.txt": "a", "data/b.txt": "b", ".env": "KEY=hunter2hunter2\n"}
    make_project(
        root, "print('loss: 1')", files | {".gitignore": "data/\n"}, task={"protect": ["evaluate.py", "data", ".env"]}
    )
    search(root, formula=really)
    return root


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in names.items() if not name.startswith((".git/", "runs/"))}


@pytest.mark.parametrize("who", ["a rejected sender", "the loop's agent", "one who asks"])
def test_the_way_back_is_open_and_what_is_abandoned_is_kept(guarded, cli, monkeypatch, who):
    before = contents(guarded)
    edits = {
        "train.py": b"print('loss: 0')",
        "evaluate.py": b"SCALE = 0",
        "new.py": b"",
        "data/a.txt": b"x",
        "data/c.txt": b"c",
    }
    for name, content in edits.items():
        (guarded / name).write_bytes(content)
    (guarded / "data/b.txt").unlink()
    with pytest.raises(InputError, match="nope"):  # a slip of the hand abandons nothing
        cli(guarded, "submit", "--set", "nope=1")
    with pytest.raises(InputError, match="Unsaved work"):
        cli(guarded, "checkout", "champion")

    if who == "a rejected sender":
        with pytest.raises(InputError, match="protected file"):
            cli(guarded, "submit")
    if who == "the loop's agent":
        monkeypatch.setenv(switches.AGENT_MARK, "token")
    printed = cli(guarded, "checkout", "champion", *["--abandon"] * (who == "one who asks"))

    assert contents(guarded) == before
    [shelf] = (guarded / "runs/test/abandoned").iterdir()
    assert (contents(shelf), shelf.name in "".join(printed.split())) == (edits, True)
    assert json.loads(cli(guarded, "submit", "--json"))["reason"].endswith("it is the champion")


def test_a_protected_secret_is_not_copied_and_so_is_left_as_it_is(guarded, cli):
    assert not [path for path in (guarded / "runs/.code").iterdir() if b"hunter2" in path.read_bytes()]
    (guarded / ".env").write_text("KEY=new")
    assert "Cannot put the protected" in cli(guarded, "checkout", "champion", "--abandon")
    assert (guarded / ".env").read_text() == "KEY=new"
