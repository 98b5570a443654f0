import random

import pytest

from nightloop.errors import InputError
from tests.tasks.command.helpers import contents
from tests.tasks.python.helpers import by_case, make_function, run


def counting_imports(tally):
    return f"print(__name__, file=open({str(tally)!r}, 'a'), flush=True)\n"


def test_each_failure_is_one_trials_alone_and_the_import_is_paid_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "HUSH-0123456789")
    results = {
        "number": "Decimal('1.5')",
        "raises": "int(os.environ['MY_SERVICE_TOKEN'])",
        "dies": "os.kill(os.getpid(), 9)",
        "quits": "sys.exit(0)",
        "nan": "float('nan')",
        "none": "None",
        "misnamed": "{'loss': 1}",
        "dict": "{'score': 2, 'size': 7, 'name': 'x', 'ok': True, 'lost': float('inf')}",
        "prints": "print('no newline', end='') or os.close(1) or 3",
    }
    source = counting_imports(tmp_path / "tally") + (
        "import os, sys\nfrom decimal import Decimal\n"
        f"def objective(params):\n    import late\n    return eval({results}[params['case']])\n"
    )
    late = {"late.py": counting_imports(tmp_path / "tally")}
    folder = make_function(tmp_path / "project", source, {"case": list(results)}, late)
    trials = by_case(run(folder))
    assert {case: (trial.reason or "").partition("\n")[0] or trial.score for case, trial in trials.items()} == {
        "number": 1.5,
        "raises": "ValueError: invalid literal for int() with base 10: '[masked]'",
        "dies": "exit status 137 (SIGKILL)",
        "quits": "SystemExit: 0",
        "nan": "it returned nan for score",
        "none": "it returned None. Return a number, or a dict of numbers",
        "misnamed": "it returned a number for loss, and none for score. Set `metric` to the one to rank by",
        "dict": 2,
        "prints": 3,
    }
    assert trials["dict"].metrics == {"size": 7}
    logs = {case: (folder / f"runs/test/trials/{trial.id}.log").read_text() for case, trial in trials.items()}
    assert logs["prints"] == "no newline\n"
    assert "train.py" in logs["raises"] and "interpreter_main" not in logs["raises"] and "HUSH" not in logs["raises"]
    assert (tmp_path / "tally").read_text().split() == ["train", "late", "late"]  # by a trial, and then for all


def test_a_hang_fails_one_trial_and_the_import_is_not_charged(tmp_path):
    source = "import time\ntime.sleep(0.3)\ndef objective(params):\n    time.sleep(params['case'])\n    return 1"
    budget = {"trial": "0.1s", "grace": "1.5s"}
    trials = by_case(run(make_function(tmp_path, source, {"case": [1000, 0]}, budget=budget)))
    assert trials[1000].at_fault and trials[1000].reason.startswith("timed out")
    assert trials[0].score == 1


def test_every_trial_starts_from_what_the_import_left(tmp_path, way):
    source = counting_imports(tmp_path / "tally") + (
        "import os, pathlib, logging\nlogging.basicConfig(filename='train.log')\nSEEN = []\n"
        "def objective(params):\n"
        "    logging.error('begun')\n"
        "    SEEN.append(1)\n"
        "    os.mkdir('new')\n"
        "    data = pathlib.Path('data.txt')\n"
        "    score = len(SEEN) + int(data.read_text()) + 100 * os.path.exists('last.ckpt')\n"
        "    pathlib.Path('last.ckpt').write_text(params['case'])\n"
        "    if params['case'] == 'removes':\n"
        "        data.unlink()\n"
        "    return score\n"
    )
    files = {"data.txt": "10", "last.ckpt": "an earlier run's"}
    folder = make_function(tmp_path / "project", source, {"case": ["a", "b", "c", "removes", "d"]}, files)
    before = contents(folder)
    trials = by_case(run(folder))
    assert [trial.score for trial in trials.values()] == [11] * 5
    assert contents(folder) == before
    assert (folder / f"runs/test/trials/{trials['b'].id}/last.ckpt").read_text() == "b"
    is_removal_last = list(trials)[-1] == "removes"
    assert len((tmp_path / "tally").read_text().split()) == (1 if is_removal_last else 2)


def test_a_file_that_the_import_has_opened_is_read_whole_by_every_trial(tmp_path):
    source = """
        DATA = open('data.txt', 'rb')
        HEADER = DATA.readline()
        def objective(params):
            DATA.seek(len(HEADER))
            return len(DATA.read())
    """
    folder = make_function(tmp_path, source, {"case": [1, 2, 3]}, {"data.txt": "header\n" + "x" * 10**6})
    assert [trial.score for trial in run(folder).trials.values()] == [10**6] * 3


def test_a_trial_that_changes_a_protected_file_is_a_foul(tmp_path):
    source = "def objective(params):\n    open('labels', params['case']).close()\n    return len(open('labels').read())"
    folder = make_function(tmp_path, source, {"case": ["w", "r"]}, {"labels": "true"}, task={"protect": "labels"})
    trials = by_case(run(folder))
    assert (trials["w"].foul, trials["r"].score) == (True, 4)


@pytest.mark.parametrize("first_line", ["", "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"])
def test_the_seed_and_the_parameters_arrive_with_or_without_a_fork(tmp_path, first_line):
    source = f"""import os, random, threading, time
{first_line}
IMPORTER = os.getpid()
def objective(params, given):
    assert params == {{'a.b': 1, 'model': {{'sizes': [2, 3]}}}}
    return {{'score': random.random(), 'seed': given, 'forked': int(os.getpid() != IMPORTER)}}"""
    space = {"a.b": [1], "model": {"sizes": [[2, 3]]}}
    [trial] = run(make_function(tmp_path, source, space, search={"seed": 7}), 1).trials.values()
    assert trial.score == random.Random(7).random()
    assert trial.metrics == {"seed": 7, "forked": 0 if first_line else 1}


def test_a_score_belongs_to_its_snapshot_until_an_edit_is_submitted(tmp_path, cli):
    folder = make_function(tmp_path, "def objective(params):\n    return params['case']", {"case": [5, 6, 7]})
    run(folder, 1)
    (folder / "train.py").write_text("def objective(params):\n    return params['case'] - 3")
    assert {case: trial.score for case, trial in by_case(run(folder)).items()} == {5: 5, 6: 6, 7: 7}
    cli(folder, "submit", "--set", "case=6")
    history = run(folder)
    assert history.scores(history.champion().id) == [3]

    config = folder / "loop.yaml"
    config.write_text(config.read_text().replace("train:objective", "train:other"))
    with pytest.raises(InputError, match="was train:objective, and is now train:other"):
        run(folder)


def test_a_function_that_cannot_be_loaded_says_why_and_can_be_mended(tmp_path):
    folder = make_function(tmp_path, "def objectiv(params):\n    return 1")
    [trial] = run(folder, 1).trials.values()
    assert trial.reason.startswith("train:objective cannot be loaded: AttributeError")
    (folder / "train.py").write_text("def objective(params):\n    return 1")
    assert run(folder).trials[2].score == 1
