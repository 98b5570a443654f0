import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from nightloop.cli.main import app
from nightloop.runs.mirror.client import NO_OUTSIDE_CONTACT
from tests.support import corpus_of, prose, write_jsonl

os.environ.update(NO_OUTSIDE_CONTACT, HF_HUB_OFFLINE="1")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the files with slow tests first, so that no process is left waiting for another's long file at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(autouse=True)
def subnormals():
    """`Hardware.take` turns them off for the whole process, and Hypothesis then refuses to draw floats."""
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return corpus_of(write_jsonl(tmp_path_factory.mktemp("corpus") / "text.jsonl", prose(300)))


@pytest.fixture
def cli(capsys):
    """A command that starts no worker, run in this process. Returns what it printed."""

    def run(folder, *arguments):
        app(["-C", str(folder), *map(str, arguments)], standalone_mode=False)
        return capsys.readouterr().out

    return run
