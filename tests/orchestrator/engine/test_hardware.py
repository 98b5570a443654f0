"""Which kind of hardware trains under a time budget, while some workers are still starting."""

import time
from types import SimpleNamespace

import pytest

from nightloop.orchestrator.engine.hardware import STARTUP_SECONDS, comparable_workers
from nightloop.orchestrator.engine.status import status_of
from nightloop.runs.ledger.history import hardware_key
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.recorder import Recorder
from nightloop.training.device import Hardware
from tests.fake_search import FormulaWorker, landscape, search
from tests.support import make_workspace


def worker(kind):
    """A worker on that kind of hardware, or one that is `starting`, or `stuck` at its start."""
    if kind == "starting":
        return SimpleNamespace(hardware_key="", created=time.monotonic() + 10**6)  # however slow this test is
    if kind == "stuck":
        return SimpleNamespace(hardware_key="", created=time.monotonic() - STARTUP_SECONDS - 1)
    return SimpleNamespace(hardware_key=kind)


@pytest.mark.parametrize(
    ("before", "workers", "after"),
    [
        (None, "old new new", "new"),
        (None, "old starting", "old"),
        (None, "old starting starting", None),
        ("old", "old new new", "old"),
        ("old", "new new starting", "old"),
        ("old", "new new stuck", "new"),
    ],
)
def test_the_choice_waits_for_workers_that_could_change_it(tmp_path, before, workers, after):
    with open_ledger(tmp_path / "ledger.db", create=True) as ledger:
        ledger.update_metadata(hardware_key=before)
        usable = comparable_workers([worker(kind) for kind in workers.split()], Recorder(ledger))
        assert ledger.metadata().hardware_key == after
    assert [chosen.hardware_key for chosen in usable] == [kind for kind in workers.split() if kind == after]


@pytest.mark.parametrize(("devices", "unused"), [(["abacus", "new"], {"new"}), (["new", "new"], set())])
def test_hardware_is_called_unused_only_beside_the_searchs_own(tmp_path, devices, unused):
    engine = search(make_workspace(tmp_path, budget={"tokens": None, "trial": "30s"}), trials=1)
    workers = [FormulaWorker(landscape, device) for device in devices]
    assert status_of(engine, workers).unused_hardware == unused


def test_trials_from_before_the_kernels_had_an_edition_are_on_other_hardware(monkeypatch):
    monkeypatch.setattr("nightloop.training.device.build_in_use", lambda: "avx2")
    today = Hardware.take(threads=1).describe()
    released = {name: today[name] for name in ("device", "precision", "threads", "kernels", "torch")}
    assert hardware_key(released) == f"{today['device']}, {today['precision']}"
    assert hardware_key(today) != hardware_key(released)
