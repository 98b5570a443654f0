"""Real programs, under the real engine."""

import json
import sys
from contextlib import suppress

import psutil
import pytest

from nightloop.errors import InputError
from nightloop.runs.records import State
from nightloop.training.command import folder as folder_module
from tests.fake_search import really, search
from tests.support import background, history_of, make_project, mlflow_runs, nightloop, report, until

SEEDED = "import os; print('loss:', 1 + int(os.environ['NIGHTLOOP_SEED']) / 100)"
STUBBORN = """
    import os, signal, subprocess, sys, time
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork() == 0:  # a daemon: in a session of its own, orphaned, and with nothing of our environment
        os.setsid()
        daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], env={})
        with open(os.environ["PIDS"], "a") as file:
            print(daemon.pid, os.getppid(), file=file)
        os._exit(0)
    os.wait()
    print("loss: 0.1")
    time.sleep(float(os.environ["SLEEP"]))
"""


def first_trial(folder):
    return search(folder, 1, really).history.trials[1]


def survivors(pids):
    alive = []
    for pid in map(int, pids.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return alive


def test_parameters_and_seed_arrive_by_placeholder_file_and_environment(tmp_path):
    script = """
        import json, os, sys
        seen = {name: value for name, value in os.environ.items() if name.startswith(("NIGHTLOOP", "Mine"))}
        json.dump([sys.argv[2:], json.load(open(sys.argv[1])), seen, os.getcwd()], open("seen.json", "w"))
        print("loss: 2\\nloss: 1")
    """
    task = {"run": "python train.py {params_file} {seed} {args}", "env": {"Mine": 4}}
    space = {"model": {"name": "$(touch hacked); 'a b'"}}
    make_project(tmp_path, script, task=task, space=space, budget={"trial": "1m"}, search={"seed": 7})
    assert first_trial(tmp_path).score == 1
    home = tmp_path / "runs/test/trials/1"
    assert [path.name for path in home.iterdir()] == ["seen.json"]
    arguments, from_file, seen, cwd = json.loads((home / "seen.json").read_text())
    assert arguments == ["7", "--model.name=$(touch hacked); 'a b'"]
    assert from_file == json.loads(seen["NIGHTLOOP_PARAMS"]) == space
    assert (seen["NIGHTLOOP_SEED"], seen["NIGHTLOOP_BUDGET_S"], seen["Mine"]) == ("7", "60", "4")
    assert seen["NIGHTLOOP_TRIAL_DIR"] == cwd == str(home)


@pytest.mark.parametrize(
    ("script", "task", "reason"),
    [
        ("print('loss: 1'); 1 / 0", {}, "exit status 1: ZeroDivisionError: division by zero\nloss: 1\nTraceback"),
        ("import os; print('loss: 1'); os.kill(os.getpid(), 9)", {}, "exit status 137 (SIGKILL)"),
        ("print('loss: 1\\nloss: nan')", {}, "the last loss on standard output is 'nan', which is no finite number"),
        ("print('\\x1b[31mval_loss: 1')", {}, "there is no `loss: VALUE` on standard output\nval_loss: 1"),
        ("import sys; print('loss: 1', file=sys.stderr)", {}, "loss is on standard error only"),
        ("input()", {}, "exit status 1: EOFError"),
        ("", {"run": ["no-such-program"]}, "exit status 127: cannot run no-such-program"),
        ("print('loss: 1')", {"result": "old.json"}, "it wrote no old.json"),
    ],
)
def test_a_failure_has_a_reason_and_a_log_tail_and_no_score(tmp_path, script, task, reason):
    trial = first_trial(make_project(tmp_path, script, {"old.json": '{"loss": 0}'}, task=task))
    assert (trial.state, trial.score, trial.at_fault, trial.reason[: len(reason)]) == (State.FAILED, None, True, reason)


@pytest.mark.parametrize(
    "content",
    [b"0.5\n", b'\xef\xbb\xbf{\r\n"loss": 0.5, "best": {"loss": 0}}', b'{"loss": 1}\n{"loss": 0.5}', b"loss=.5"],
)
def test_a_result_file_outranks_what_is_printed(tmp_path, content):
    script = f"print('loss: 9'); open('out.json', 'wb').write({content!r})"
    assert first_trial(make_project(tmp_path, script, task={"result": "out.json"})).score == 0.5


@pytest.mark.parametrize("committed", [True, False], ids=["git", "plain"])
def test_trials_keep_to_their_snapshot_reach_the_data_and_overwrite_nothing(tmp_path, committed):
    script = """
        from pathlib import Path
        from lib.part import VALUE
        seen = Path("out/last.txt").read_text()
        Path("out/last.txt").write_text("overwritten")
        print("loss:", VALUE + len(seen) + Path("data/big.bin").stat().st_size + len(Path("linked/a").read_text()))
    """
    files = {".gitignore": "data/\nout/\n", "lib/part.py": "VALUE = 0.5", "out/last.txt": "mine"}
    folder = make_project(tmp_path / "my projeçt", script, files | {"data/big.bin": "x" * 5_000_000}, committed)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a").write_text("x" * 10)
    (folder / "linked").symlink_to("../elsewhere")
    first_trial(folder)
    (folder / "lib/part.py").write_text("raise SystemExit(1)")
    (folder / "train.py").unlink()
    assert [trial.score for trial in search(folder, 3, really).history.trials.values()] == [5_000_014.5] * 3
    assert (folder / "out/last.txt").read_text() == "mine"


def test_a_workspace_below_the_repositorys_root_gets_all_of_it_and_no_live_code(tmp_path):
    files = {"src/lib.py": "VALUE = 3", "exp/run.py": "import lib; print('loss:', lib.VALUE)"}
    task = {"run": [sys.executable, str(tmp_path / "exp/run.py")], "env": {"PYTHONPATH": str(tmp_path / "src")}}
    (make_project(tmp_path, "", files, task=task) / "loop.yaml").rename(tmp_path / "exp/loop.yaml")
    first_trial(tmp_path / "exp")
    for name in files:
        (tmp_path / name).write_text("raise SystemExit(1)")
    assert search(tmp_path / "exp", 2, really).history.trials[2].score == 3


def test_data_too_large_to_copy_is_linked_and_writing_to_it_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "COPIED_BYTES", 1000)
    script = "open('big.pt', 'w'); open('big', 'a').write('x'); print('loss: 1')"
    trial = first_trial(make_project(tmp_path, script, {".gitignore": "big*", "big": "x" * 2000, "big.pt": "x" * 3000}))
    assert (tmp_path / "big.pt").stat().st_size == 3000
    assert (trial.score, f"{tmp_path / 'big'} was written to" in trial.reason) == (None, True)


def test_a_run_that_changes_a_protected_file_is_rejected(tmp_path):
    script = "open('data/val.txt', 'w').write('easy'); print('loss: 0')"
    make_project(tmp_path, script, {".gitignore": "data", "data/val.txt": "hard"}, task={"protect": "data/"})
    trial = first_trial(tmp_path)
    assert (trial.state, trial.score) == (State.REJECTED, None)
    assert trial.reason == "foul play: the protected file data/val.txt was changed while it ran"


def test_a_protected_file_may_lie_outside_the_tree(tmp_path):
    (tmp_path / "labels").write_text("true")
    assert first_trial(make_project(tmp_path / "project", SEEDED, task={"protect": "../labels"})).score == 1


def test_protected_data_that_changes_under_a_search_stops_it_and_blames_no_candidate(tmp_path):
    make_project(tmp_path, SEEDED, {".gitignore": "data", "data/val.txt": "hard"}, task={"protect": "data/*.txt"})
    first_trial(tmp_path)
    (tmp_path / "data/val.txt").write_text("easy")
    engine = search(tmp_path, formula=really)
    assert (engine.broken, engine.history.counts[State.DONE], engine.history.trials[2].at_fault) == (True, 1, False)
    assert "data/val.txt was changed since the search began" in engine.history.trials[2].reason
    with pytest.raises(InputError, match=r"task\.protect\[0\]: no file matches evalute\.py"):
        search(make_project(tmp_path / "typo", "", task={"protect": "evalute.py"}))


def test_a_search_that_never_scored_gives_up_and_takes_the_mended_script(tmp_path):
    changes = {"space": {"x": {"low": 0.0, "high": 1.0}}, "search": {"strategy": "random"}}
    engine = search(make_project(tmp_path, "import missing", **changes), formula=really)
    assert (engine.stop_reason(), engine.history.finished) == ("no trial gets a score", 11)
    history = search(make_project(tmp_path, "print('cost: 1')", task={"metric": "cost"}, **changes), 12, really).history
    assert history.scores(history.champion().id) == [1]
    with pytest.raises(InputError, match=r"task\.metric: was cost, and is now loss"):
        search(make_project(tmp_path, "", **changes))


@pytest.mark.parametrize(
    ("script", "task", "standing", "seeds"),
    [
        (SEEDED, {}, "champion", 3),
        ("print('loss: 1')", {}, "champion, unconfirmed across seeds", 3),
        ("print('loss: 1')", {"deterministic": True}, "champion", 1),
    ],
)
def test_a_script_that_ignores_its_seed_has_an_unconfirmed_champion(tmp_path, cli, script, task, standing, seeds):
    search(make_project(tmp_path, script, task=task), formula=really)
    [row] = json.loads(cli(tmp_path, "leaderboard", "--json"))
    assert (row["standing"], row["seeds"], row["self_reported"]) == (standing, seeds, True)
    assert "self-reported" in cli(tmp_path, "status")


def test_a_long_deadline_does_not_keep_a_quick_command_from_a_short_search(tmp_path):
    engine = search(make_project(tmp_path, SEEDED, budget={"trial": "2h"}), formula=really, seconds=3600)
    assert engine.history.finished == 4


def test_a_deterministic_objective_needs_no_reruns(tmp_path):
    task = {"run": "python train.py {x}", "deterministic": True, "direction": "maximize"}
    changes = {"space": {"x": [2, 1, 3, 5, 9]}, "search": {"strategy": "grid"}, "target": 4}
    engine = search(make_project(tmp_path, "import sys; print('loss:', sys.argv[1])", task=task, **changes), 9, really)
    assert (engine.history.finished, engine.history.promotions, engine.history.champion().params) == (4, 2, {"x": 5})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize(
    ("sleep", "reason"), [(600, "timed out: killed 1s (budget.grace) after its 1s\nloss: 0.1"), (0, None)]
)
def test_nothing_that_a_trial_starts_outlives_it(tmp_path, sleep, reason):
    env, budget = {"PIDS": str(tmp_path / "pids"), "SLEEP": sleep}, {"trial": "1s", "grace": "1s" if sleep else "1m"}
    assert first_trial(make_project(tmp_path / "project", STUBBORN, task={"env": env}, budget=budget)).reason == reason
    assert survivors(tmp_path / "pids") == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_nor_its_worker_nor_the_engine(tmp_path):
    pids = tmp_path / "pids"
    folder = make_project(tmp_path / "project", STUBBORN, task={"env": {"PIDS": str(pids), "SLEEP": 600}})
    with background(folder, "run") as engine:
        _, script = until(lambda: pids.exists() and survivors(pids))
        psutil.Process(script).parent().parent().kill()
        until(lambda: len(pids.read_text().split()) == 4 and len(survivors(pids)) == 2)
        assert script not in survivors(pids)
        engine.kill()
        until(lambda: not survivors(pids), seconds=15)
    assert history_of(folder).trials[1].machine_faults == 1


def test_a_project_in_the_style_of_autoresearch_works_unchanged(tmp_path):
    script = """
        from prepare import evaluate_bpb
        DEPTH = 8
        for step in range(3):
            print(f"\\rstep {step:05d} ({step / 3:.1%}) | loss: 3.1 | val_bpb: {3 - step}   ", end="", flush=True)
        print(f"\\n---\\nval_bpb:          {evaluate_bpb(DEPTH):.6f}\\ntraining_seconds: 300.1\\ndepth: {DEPTH}")
    """
    files = {"prepare.py": "def evaluate_bpb(depth):\n    return 0.9979 * 8 / depth\n"}
    task = {"run": "python train.py", "metric": "val_bpb", "protect": "prepare.py"}
    make_project(tmp_path, script, files, task=task, workers={"count": 2, "gpus": 0})
    assert "champion, unconfirmed across seeds" in nightloop(tmp_path, "run").stdout
    client, [run, *_] = mlflow_runs(tmp_path)
    assert [point.value for point in client.get_metric_history(run.info.run_id, "val_bpb")] == [3, 2, 1, 0.9979]
    assert (run.data.metrics["score"], run.data.tags["score.source"]) == (0.9979, "self-reported")

    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text().replace("DEPTH = 8", "DEPTH = 10"))
    answer = report(tmp_path, "submit", "--wait", "--note", "deeper")
    assert (answer["verdict"], answer["candidate"]) == ("better", report(tmp_path, "status")["champion"]["candidate"])
