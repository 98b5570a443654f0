import time
from contextlib import closing
from unittest.mock import Mock

import pytest

from nightloop.orchestrator.engine.upkeep import Upkeep
from nightloop.orchestrator.workers.protocol import Attempt
from nightloop.runs.ledger.errors import backup_of
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Point
from nightloop.runs.mirror import process as mirror_process
from nightloop.runs.mirror.process import BackgroundMirror
from nightloop.runs.mirror.running import read_running
from nightloop.runs.workspace import Workspace
from tests.fake_search import search
from tests.support import make_workspace, until

pytestmark = pytest.mark.slow


def test_a_backup_that_fails_is_told_once_and_so_is_its_return(tmp_path):
    search(make_workspace(tmp_path), trials=1)
    workspace = Workspace(tmp_path)
    backup = backup_of(workspace.ledger)
    told = []
    with open_ledger(workspace.ledger) as ledger:
        upkeep = Upkeep(workspace, ledger, BackgroundMirror(workspace), told.append)
        backup.mkdir()
        upkeep.back_up()
        upkeep.back_up()
        assert told == [ledger.metadata().backup_warning]
        assert told[0].startswith("The ledger cannot be backed up (Is a directory)")
        backup.rmdir()
        upkeep.back_up()
        assert told[1:] == ["The ledger is backed up again."]
        assert ledger.metadata().backup_warning is None
    assert backup.is_file()


def test_a_mirror_that_dies_is_told_and_so_is_its_return(tmp_path, monkeypatch):
    search(make_workspace(tmp_path), trials=1)
    workspace = Workspace(tmp_path)
    monkeypatch.setattr(mirror_process, "RETRY_SECONDS", 0)
    told = []
    with open_ledger(workspace.ledger) as ledger, closing(BackgroundMirror(workspace)) as mirror:
        upkeep = Upkeep(workspace, ledger, mirror, told.append)
        upkeep.tend()
        mirror._process.kill()
        until(lambda: upkeep.tend() or told)
        assert "its mirror ended with status -9" in ledger.metadata().mlflow_warning
        until(lambda: upkeep.tend() or told[1:])
        assert told[1:] == ["MLflow has caught up."]
        assert ledger.metadata().mlflow_warning is None


def test_only_a_trial_that_has_run_for_long_is_handed_to_the_mirror(tmp_path):
    search(make_workspace(tmp_path), trials=1)
    workspace = Workspace(tmp_path)
    curve = [Point(50, 0.5, 5.0)]
    attempts = [
        Attempt(trial=2, curve=curve, began=time.monotonic() - 60),
        Attempt(trial=3, whole_curve=curve * 2, began=time.monotonic() - 60),
        Attempt(trial=4, curve=curve, began=time.monotonic() + 600),
        None,
    ]
    with open_ledger(workspace.ledger) as ledger, closing(BackgroundMirror(workspace)) as mirror:
        mirror.keep_running = lambda: None
        Upkeep(workspace, ledger, mirror, print).tend([Mock(attempt=attempt) for attempt in attempts])
        assert read_running(workspace) == {2: curve, 3: curve * 2}
    assert read_running(workspace) == {}


def test_a_fault_whose_words_keep_changing_is_told_once(tmp_path):
    search(make_workspace(tmp_path), trials=1)
    workspace = Workspace(tmp_path)
    mirror = Mock(heard=True)
    told = []
    with open_ledger(workspace.ledger) as ledger:
        upkeep = Upkeep(workspace, ledger, mirror, told.append)
        for number in range(3):
            mirror.fault = f"request {number} failed"
            upkeep.tend()
        assert len(told) == 1
        assert "request 2 failed" in ledger.metadata().mlflow_warning
