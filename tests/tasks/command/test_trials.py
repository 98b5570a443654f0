"""Real programs, under the real engine."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from nightloop.errors import InputError
from nightloop.runs.capped_log import CappedLog, Stream, WholeLines, drain_both
from nightloop.runs.ledger.records import State
from nightloop.runs.secrets import Mask
from nightloop.system.processes import is_alive
from tests.fake_search import really, search
from tests.support import background, history_of, make_project, mlflow_runs, nightloop, report, until
from tests.tasks.command.helpers import first_job, first_trial, in_another_process

pytestmark = pytest.mark.slow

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


def survivors(pids):
    alive = []
    for pid in map(int, pids.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return alive


def test_parameters_and_seed_arrive_by_placeholder_file_and_environment(tmp_path, way):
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
    assert seen["NIGHTLOOP_TRIAL_DIR"] == cwd
    assert (cwd == str(tmp_path)) == (way == "overlay")


@pytest.mark.parametrize(
    ("script", "task", "reason"),
    [
        ("print('loss: 1'); 1 / 0", {}, "exit status 1: ZeroDivisionError: division by zero\nloss: 1\nTraceback"),
        ("import os; print('loss: 1'); os.kill(os.getpid(), 9)", {}, "exit status 137 (SIGKILL)"),
        ("print('loss: 1\\nloss: nan')", {}, "the last loss on standard output is 'nan', which is no finite number"),
        ("print('\\x1b[31mval_loss: 1')", {}, "there is no `loss: VALUE` on standard output or standard error, but"),
        ("input()", {}, "exit status 1: EOFError"),
        ("", {"run": ["no-such-program"]}, "exit status 127: cannot run no-such-program"),
        ("print('loss: 1')", {"result": "old.json"}, "it wrote no old.json"),
    ],
)
def test_a_failure_has_a_reason_and_a_log_tail_and_no_score(tmp_path, script, task, reason):
    trial = first_trial(make_project(tmp_path, script, {"old.json": '{"loss": 0}'}, task=task))
    assert (trial.state, trial.score, trial.at_fault, trial.reason[: len(reason)]) == (State.FAILED, None, True, reason)


def test_two_streams_are_logged_in_whole_lines_and_output_before_the_error_that_followed_it(tmp_path):
    log = CappedLog(tmp_path / "log")
    pipes = [os.pipe(), os.pipe()]
    streams = [Stream(os.fdopen(end, "rb", 0), WholeLines(log, Mask()).feed, len) for end, _ in pipes]
    (_, output), (_, errors) = pipes
    os.write(output, b"first\nloss: 1")  # unbuffered, Python writes a line's end apart from it
    os.write(errors, b"a warning\nTrace")
    readers = drain_both(*streams)
    until(lambda: "warning" in log.text())
    for end, piece in [(output, b"\n"), (errors, b"back")]:
        os.write(end, piece)
        os.close(end)
    for reader in readers:
        reader.join()
    assert log.text() == "first\na warning\nloss: 1\nTraceback\n"


def test_a_result_file_that_is_appended_to_starts_empty(tmp_path, way):
    script = "print('loss: 2', file=open('scores.txt', 'a')); assert len(open('scores.txt').readlines()) == 1"
    make_project(tmp_path, script, {"scores.txt": "loss: 0\n"}, task={"result": "scores.txt"})
    assert first_trial(tmp_path).score == 2


@pytest.mark.parametrize(
    "content",
    [b"0.5\n", b'\xef\xbb\xbf{\r\n"loss": 0.5, "best": {"loss": 0}}', b'{"loss": 1}\n{"loss": 0.5}', b"loss=.5"],
)
def test_a_result_file_outranks_what_is_printed(tmp_path, content):
    script = f"print('loss: 9'); open('out.json', 'wb').write({content!r})"
    assert first_trial(make_project(tmp_path, script, task={"result": "out.json"})).score == 0.5


def test_a_run_that_changes_a_protected_file_is_rejected(tmp_path, way):
    script = "open('data/val.txt', 'w').write('easy'); print('loss: 0')"
    make_project(tmp_path, script, {".gitignore": "data", "data/val.txt": "hard"}, task={"protect": "data/"})
    trial = first_trial(tmp_path)
    assert (trial.state, trial.score) == (State.REJECTED, None)
    assert trial.reason == "foul play: the protected file data/val.txt was changed while it ran"


def test_protected_data_that_the_user_changes_during_a_trial_is_no_foul(tmp_path, way):
    script = (
        "import os, time\nopen(os.environ['BEGUN'], 'w')\nwhile os.path.exists(os.environ['BEGUN']): time.sleep(0.01)"
    )
    task = {"protect": "data/", "env": {"BEGUN": str(tmp_path / "begun")}}
    files = {".gitignore": "data", "data/val.txt": "hard"}
    folder = make_project(tmp_path / "project", f"{script}\nprint('loss: 1')", files, task=task)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(really, first_job(folder))
        until((tmp_path / "begun").exists)
        (folder / "data/val.txt").write_text("easy")
        (tmp_path / "begun").unlink()
    outcome = running.result()
    assert (outcome.score, outcome.machine_fault) == ((None, True) if way == "overlay" else (1, False))


def test_a_protected_file_may_lie_outside_the_tree(tmp_path, way):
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
        ("print('loss: 1')", {}, "champion, unconfirmed across seeds", 2),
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


@pytest.mark.parametrize(
    ("script", "run", "deadline", "refusal"),
    [
        (SEEDED, "python train.py", "2m", None),
        (SEEDED, "python train.py", None, None),
        (SEEDED, "python train.py", "30s", r"was 60\.0, and is now 30\.0"),
        (SEEDED, "python train.py {budget}", "2m", r"task\.run reads it"),
        (f"{SEEDED}; os.environ['NIGHTLOOP_BUDGET_S']", "python train.py", "2m", r"train\.py reads it"),
    ],
)
def test_a_deadline_may_be_raised_unless_the_script_reads_it(tmp_path, script, run, deadline, refusal):
    first_trial(make_project(tmp_path, script, task={"run": run}, budget={"trial": "1m"}))
    make_project(tmp_path, SEEDED, task={"run": run}, budget={"trial": deadline})  # the search keeps its own code
    if refusal:
        with pytest.raises(InputError, match=rf"budget\.trial: {refusal}"):
            search(tmp_path, 2, really)
    else:
        history = search(tmp_path, 2, really).history
        assert history.scores(history.champion().id) == [1, 1.01]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGSTOP")
def test_a_pause_of_every_process_is_no_time_out(tmp_path):
    script = "import time; print('begun')\nfor _ in range(20): time.sleep(0.05)\nprint('loss: 1')"
    make_project(tmp_path, script, budget={"trial": "1s", "grace": "2s"})
    log = tmp_path / "runs/test/trials/1.log"
    with in_another_process(tmp_path) as worker:
        until(lambda: log.exists() and "begun" in log.read_text())
        everyone = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]
        for process in everyone:
            process.send_signal(signal.SIGSTOP)
        time.sleep(3.5)
        for process in everyone:
            process.send_signal(signal.SIGCONT)
        outcome = json.load(worker.stdout)
    assert (outcome["machine_fault"], outcome["reason"][:14]) == (True, "starved of CPU")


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
    env = {"PIDS": str(tmp_path / "pids"), "SLEEP": sleep}
    budget = {"trial": "1s", "grace": "1s" if sleep else "1m"}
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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_nor_a_worker_that_exits_by_itself_before_the_reaper_has_acted(tmp_path):
    pids = tmp_path / "pids"
    folder = make_project(tmp_path / "project", STUBBORN, task={"env": {"PIDS": str(pids), "SLEEP": 600}})
    with background(folder, "run") as run:
        until(lambda: pids.exists() and survivors(pids))
        engine = psutil.Process(run.pid)
        everyone = list(filter(is_alive, engine.children(recursive=True)))
        [reaper] = [process for process in everyone if "reap" in process.cmdline()]
        try:
            reaper.kill()
            engine.kill()
            until(lambda: not survivors(pids), seconds=60)
        finally:
            for process in everyone:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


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
