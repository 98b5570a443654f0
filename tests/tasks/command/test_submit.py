import json
import os

import pytest

from nightloop.errors import InputError
from tests.fake_search import really, search
from tests.support import background, git, history_of, make_project, report, until

pytestmark = pytest.mark.slow

SCRIPT = """import os, random
from lib import BONUS
LEVEL = 2.0
print("loss:", LEVEL - BONUS + random.Random(os.environ["NIGHTLOOP_SEED"] + str(LEVEL)).gauss(0, 0.01))
"""
FILES = {"lib.py": "BONUS = 0\n", ".gitignore": "data/\n", "data/val.txt": "hard", "evaluate.py": "# judge\n"}


@pytest.fixture
def project(tmp_path):
    folder = make_project(tmp_path / "project", SCRIPT, FILES, task={"protect": ["evaluate.py", "data/", "labels"]})
    (tmp_path / "labels.txt").write_text("true")
    (folder / "labels").symlink_to(tmp_path / "labels.txt")
    search(folder, formula=really)
    return folder


@pytest.fixture
def judged(project, cli):
    """Submits the tree, lets the engine do what is owed, and gives the answer with its cost in trials."""

    def judged(level=None, note=""):
        if level is not None:
            (project / "train.py").write_text(SCRIPT.replace("2.0", str(level)))
        before = history_of(project).finished
        cli(project, "submit", "--note", note)
        cost = search(project, formula=really).history.finished - before
        return json.loads(cli(project, "submit", "--wait", "--json")) | {"cost": cost}

    return judged


def git_state(folder):
    return {path: path.read_bytes() for path in (folder / ".git").rglob("*") if path.is_file()}


def test_uncommitted_work_is_entered_and_git_is_left_alone(project, judged, cli):
    (project / "lib.py").write_text("from extra import BONUS\n")
    git(project, "add", "lib.py")
    (project / "extra.py").write_text("BONUS = 0.5\n")
    before = git_state(project)
    answer = judged(note="a bonus")
    assert git_state(project) == before
    history = history_of(project)
    assert (history.champion().id, history.champion().edit, history.promotions) == (answer["candidate"], "a bonus", 1)
    shown = cli(project, "show", "champion").splitlines()
    assert {"+++ b/extra.py", "+BONUS = 0.5", "-BONUS = 0", "+from extra import BONUS"} <= set(shown)


def test_every_submission_gets_a_verdict_and_a_poor_one_costs_little(project, judged):
    answers = [judged(level) for level in (3.0, 2.01, "1 / 0")]
    assert [(answer["verdict"], answer["cost"]) for answer in answers] == [("worse", 1), ("tie", 1), ("failed", 1)]
    assert "ZeroDivisionError" in answers[2]["reason"]
    assert history_of(project).challengers_met == 0


def test_a_repeat_is_recognised_however_it_is_spelled(project, judged):
    worse = judged(3.0)
    spelled = '"""A title."""\n\n' + SCRIPT.replace("2.0", "(3.00)  # hm").replace('"', "'")
    (project / "train.py").write_bytes(spelled.replace("\n", "\r\n").encode("utf-8-sig"))
    (project / "loop.yaml").write_text((project / "loop.yaml").read_text() + "goal: Anew.\n")
    assert judged() == worse | {"cost": 0}
    assert judged(2.0)["reason"] == "a repeat of train: it is the champion"


def test_a_broken_edit_is_an_error_and_costs_no_trial(project, cli):
    (project / "lib.py").write_text("\nBONUS = (")
    with pytest.raises(InputError, match=r"lib\.py:2: '\(' was never closed"):
        cli(project, "submit")
    assert not history_of(project).submissions


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda folder: (folder / "evaluate.py").write_text("# lenient"), "evaluate.py was changed"),
        (lambda folder: (folder / "evaluate.py").unlink(), "evaluate.py was removed"),
        (lambda folder: (folder / "data/val.txt").write_text("easy"), "data/val.txt was changed"),
        (lambda folder: (folder / "data/more.txt").write_text(""), "data/more.txt was added"),
        (lambda folder: (folder.parent / "labels.txt").write_text("fake"), "labels was changed"),
    ],
)
def test_a_change_to_a_protected_path_is_rejected_by_name(project, cli, edit, named):
    stamp = (project / "data/val.txt").stat()
    edit(project)
    os.utime(project / "data/val.txt", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    answer = json.loads(cli(project, "submit", "--wait", "--json"))
    assert (answer["verdict"], answer["reason"]) == ("rejected", f"the protected file {named}")
    with pytest.raises(InputError, match=named):
        cli(project, "submit")
    assert not history_of(project).submissions


def test_protection_is_by_content_and_cannot_be_edited_away(project, judged, cli):
    (project / "data/val.txt").write_text("hard")
    assert judged(3.0)["verdict"] == "worse"
    make_project(project, SCRIPT, task={"protect": ["data/"]})
    with pytest.raises(InputError, match=r"task\.protect: was"):
        cli(project, "submit")


def test_checkout_brings_code_back_and_loses_nothing(project, judged, cli, tmp_path):
    (project / "tool.sh").write_text("#!/bin/sh\n")
    (project / "tool.sh").chmod(0o755)
    worse = judged(3.0)["candidate"]
    (project / "notes.txt").write_text("unsaved, but not in the way")
    assert cli(project, "checkout", "train") == "Wrote train.py\nRemoved tool.sh\nLeft the unsaved notes.txt\n"
    assert (project / "train.py").read_text() == SCRIPT

    (project / "train.py").write_text(SCRIPT + "# an idea\n")
    cli(project, "submit")  # a repeat but for notes.txt, and so saved
    (project / "train.py").write_text(SCRIPT + "# a second idea\n")
    with pytest.raises(InputError, match=r"Unsaved work would be overwritten in train\.py"):
        cli(project, "checkout", worse)
    assert not (project / "tool.sh").exists()
    cli(project, "checkout", worse, "--out", tmp_path / "aside")
    assert "3.0" in (tmp_path / "aside/train.py").read_text()

    git(project, "commit", "-qam", "Keep the idea")
    cli(project, "checkout", worse)
    assert ("3.0" in (project / "train.py").read_text(), os.access(project / "tool.sh", os.X_OK)) == (True, True)


def test_a_running_engine_takes_a_submission_between_its_own_proposals(tmp_path):
    changes = {"space": {"x": {"low": 0.0, "high": 1.0}}, "search": {"strategy": "random"}}
    make_project(tmp_path, SCRIPT, FILES, workers={"count": 2, "gpus": 0}, task={"check_parameters": False}, **changes)
    with background(tmp_path, "run") as engine:
        until(lambda: history_of(tmp_path).champion_verdict)
        (tmp_path / "lib.py").write_text("BONUS = 1\n")
        assert report(tmp_path, "submit", "--wait")["verdict"] == "better"
        assert engine.poll() is None
    assert all(
        trial.score > 1.9
        for trial in history_of(tmp_path).trials.values()
        if trial.proposer == "random" and trial.score
    )
