"""Whether the trial's seed reaches a script, and what follows if it does not."""

import json
from collections import Counter

import pytest

from nightloop.orchestrator.commands import submit as intake
from nightloop.runs.ledger.records import Ruling
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.code import working_tree
from nightloop.tasks.command.seeds import changed_seed, read_seeds
from tests.fake_search import in_process, search
from tests.support import make_project

PLAIN, PASSED = "python train.py", "python train.py --seed {seed}"
FROM_VARIABLE = 'random.seed(int(os.environ["NIGHTLOOP_SEED"]))'
JITTERY = """import random
LEVEL = 2.0
luck = random.Random(42).gauss(0, 0.1)
print("loss:", LEVEL + luck + random.SystemRandom().uniform(0, 0.001))
"""


def reading(folder, script, run=PLAIN, files=()):
    workspace = Workspace(make_project(folder, script, files, committed=False, task={"run": run}))
    workspace.create_storage()
    return read_seeds(workspace.config, workspace.store, working_tree(workspace))


@pytest.mark.parametrize(
    ("run", "script", "files", "reaches", "line"),
    [
        (PLAIN, "import torch\ntorch.manual_seed(42)", {}, False, "train.py:2: torch.manual_seed(42)"),
        (PLAIN, "\ufeffx = 1\r\ntorch.manual_seed(1337 + offset)\r\n", {}, False, "train.py:2:"),
        (PLAIN, "N = 7\nrng = np.random.default_rng(N)", {}, False, "train.py:1: N = 7"),
        (PLAIN, '"""Use NIGHTLOOP_SEED."""\n# random.seed(1) or NIGHTLOOP_SEED\n', {}, False, None),
        (PLAIN, "print(1)", {"other.py": FROM_VARIABLE, "README.md": "train NIGHTLOOP_SEED"}, False, None),
        (PLAIN, "import util", {"util.py": "random.seed(3)", "bench.py": "random.seed(4)"}, False, "util.py:1"),
        (PLAIN, 'load("conf/base.yaml")', {"conf/base.yaml": "lr: 1\nseed: 5\n"}, False, "conf/base.yaml:2"),
        (PLAIN, "from lib import util", {"lib/util.py": FROM_VARIABLE}, True, None),
        ("bash go.sh", "", {"go.sh": 'python train.py --seed "$NIGHTLOOP_SEED"'}, True, None),
        ("uv run fit", FROM_VARIABLE, {}, True, None),
        (PASSED, "torch.manual_seed(args.seed)\nsplit(random_state=0)", {}, True, "train.py:2"),
        (PASSED, "seed = 1337\nexec(overrides)\ntorch.manual_seed(seed)", {}, True, "train.py:1"),
        (PASSED, "seed = 1337\ntorch.manual_seed(seed)", {}, False, "train.py:1"),
        (PLAIN, "seed(4)\ncuda.manual_seed(4)", {}, False, "train.py:1: seed(4) (and on line 2)"),
        (PASSED, "Trainer(seed=args.seed)\ntorch.Generator().manual_seed(0)", {}, True, "train.py:2"),
        (PASSED, "args = parse()\ntorch.manual_seed(42)", {}, False, "train.py:2"),
        (PASSED, "SEED = 42\nrandom.seed(SEED)", {}, False, "train.py:1"),
    ],
)
def test_reading_code_for_its_seed(tmp_path, run, script, files, reaches, line):
    use = reading(tmp_path, script, run, files).use
    assert use.reaches is reaches
    assert use.fixed_at.startswith(line) if line else use.fixed_at is None


@pytest.mark.parametrize(
    ("run", "before", "after", "refused"),
    [
        (PLAIN, "torch.manual_seed(42)", "torch.manual_seed(137)", True),
        (PLAIN, "torch.manual_seed(42)", "torch.manual_seed(42)\ntorch.manual_seed(7)\nlr = 2", True),
        (PLAIN, "torch.manual_seed(42)", "torch.manual_seed(42 + 1)", True),
        (PLAIN, "S = 9\nrandom.seed(S)", "S = 9\nrandom.seed(S + 1)", True),
        (PLAIN, "S = 1\nrandom.seed(S)", "S = 2\nrandom.seed(S)", True),
        (PLAIN, 'add_argument("--seed", type=int, default=1)', 'add_argument("--seed", type=int, default=2)', True),
        (PLAIN, "train()", "set_seed(3)\ntrain()", True),
        (PLAIN, FROM_VARIABLE, "random.seed(5)", True),
        (
            PASSED,
            "seed_everything(args.seed)\nrandom.seed(args.seed)",
            "seed_everything(9)\nrandom.seed(args.seed)",
            True,
        ),
        (PLAIN, "torch.manual_seed(42)\nn_seeds = 1", "lr = 2\ntorch.manual_seed(42)\nn_seeds = 3", False),
        (PLAIN, "random.seed(42)", FROM_VARIABLE, False),
        (PLAIN, FROM_VARIABLE, FROM_VARIABLE + "\nprojection = Generator().manual_seed(0)", False),
        (PASSED, "seed = 1\nrandom.seed(args.seed)", "seed = 2\nrandom.seed(args.seed)", True),
    ],
)
def test_an_edit_may_not_bring_a_seed_of_its_own(tmp_path, run, before, after, refused):
    seed = changed_seed(reading(tmp_path / "a", before, run), reading(tmp_path / "b", after, run))
    assert (seed is not None) is refused


def test_the_line_that_is_shown_gives_no_key_away(tmp_path):
    shown = reading(tmp_path, 'Client(api_key="h8Kq2xWv7Lp0Zr5TnB3y", seed=42)').use.fixed_at
    assert ("seed=42" in shown, "h8Kq" in shown) == (True, False)


def test_with_a_fixed_seed_and_jitter_luck_cannot_win_and_nothing_claims_fresh_seeds(tmp_path, cli):
    search(make_project(tmp_path, JITTERY, committed=False), 1, in_process)
    assert "in train.py:3: luck = random.Random(42)" in cli(tmp_path, "status")  # after one trial

    (tmp_path / "train.py").write_text(JITTERY.replace("42", "5"))
    answer = json.loads(cli(tmp_path, "submit", "--wait", "--json"))
    assert (answer["verdict"], "train.py:3" in answer["reason"]) == ("rejected", True)

    (tmp_path / "train.py").write_text(JITTERY.replace("2.0", "1.0"))
    cli(tmp_path, "submit")
    assert search(tmp_path, formula=in_process).history.promotions == 1
    cli(tmp_path, "report")
    commands = [["status"], ["status", "--json"], ["leaderboard"], ["verdicts"], ["show", "champion"], ["brief"]]
    outputs = [cli(tmp_path, *command) for command in commands] + [(tmp_path / "runs/test/report.html").read_text()]
    assert not [output for output in outputs if "fresh" in output]
    assert "unconfirmed across seeds" in outputs[0]


@pytest.mark.parametrize("run", ["python train.py {args}", "python train.py {args} {seed}"])
def test_identical_scores_get_no_reruns(tmp_path, cli, run):
    space = {"x": {"low": 0.0, "high": 1.0}}
    make_project(
        tmp_path, "print(abs(x - 0.9))", committed=False, task={"run": run}, space=space, search={"strategy": "random"}
    )
    history = search(tmp_path, 40, in_process).history
    assert history.promotions > 0
    assert history.champion() is history.leader()
    trials = Counter(trial.candidate for trial in history.trials.values())
    assert [count - 1 for count in trials.values() if count > 1] == [1, 1]  # to find that out
    assert "NIGHTLOOP_SEED" in cli(tmp_path, "leaderboard")

    (tmp_path / "train.py").write_text("print(abs(x - 0.9) + 1)")
    receipt = intake.submit(Workspace(tmp_path), None, "")
    assert receipt.updated(search(tmp_path, 41, in_process).history).settled[0] is Ruling.WORSE


def test_a_champion_at_chance_does_not_make_luck_proof(tmp_path):
    script = """import os, random
print(1.0 if x == 0 else random.Random(os.environ["NIGHTLOOP_SEED"] + str(x)).gauss(1.0, 0.1))"""
    make_project(tmp_path, script, committed=False, space={"x": list(range(20))}, search={"strategy": "grid"})
    history = search(tmp_path, 90, in_process).history
    assert history.repeats(history.champion().id)
    assert history.promotions == 0 < history.challengers_met
