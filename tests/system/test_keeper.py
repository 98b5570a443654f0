"""The keeper, also behind a redirector: a Windows venv's python.exe runs the real interpreter as its child."""

import os
import subprocess
import sys

import psutil
import pytest

from nightloop.system import processes
from nightloop.system.processes import is_alive, keeping
from nightloop.training.device import Hardware
from nightloop.training.job import ModelFile
from nightloop.training.model_file.client import model_process
from tests.support import BIGRAM, until

REDIRECTOR = [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
SLEEPER = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def redirected(monkeypatch):
    monkeypatch.setattr(processes, "_PROGRAM", [*REDIRECTOR, *processes._PROGRAM])


def test_a_command_runs_to_its_end_and_gives_its_status():
    program = "import sys, time; time.sleep(0.5); print('done', end=''); sys.exit(3)"
    with keeping([sys.executable, "-c", program], os.environ, stdout=subprocess.PIPE) as keeper:
        assert (keeper.stdout.read(), keeper.wait()) == (b"done", 3)


def test_a_program_that_is_missing_is_named():
    with keeping(["no-such-program"], os.environ, stderr=subprocess.PIPE) as keeper:
        assert keeper.stderr.read().startswith(b"cannot run no-such-program: No such file")
        assert keeper.wait() == 127


def test_a_command_ends_when_its_starter_is_killed():
    starter = f"""
import os, sys, time
from nightloop.system import processes
processes._PROGRAM = {processes._PROGRAM!r}
print(os.getpid(), flush=True)
with processes.keeping([sys.executable, "-c", {SLEEPER!r}], os.environ, stdout=sys.stdout):
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", starter], stdout=subprocess.PIPE) as process:
        starter, command = (psutil.Process(int(process.stdout.readline())) for _ in range(2))
        starter.kill()
        until(lambda: not is_alive(command), seconds=30)


def test_a_model_files_own_process_is_the_one_that_is_timed():
    with model_process(ModelFile(BIGRAM.encode(), 60), {}, 0, 300, Hardware.take(threads=1)) as guest:
        timed = guest._process
        assert (timed.cmdline()[-1], timed.children()) == ("nightloop.training.model_file.server", [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_daemon_that_starts_just_after_the_first_look_is_ended_too(monkeypatch):
    program = f"import subprocess, sys; subprocess.call([sys.executable, '-c', {SLEEPER!r}], env={{}})"
    with keeping([sys.executable, "-c", program], os.environ, stdout=subprocess.PIPE) as keeper:
        daemon = psutil.Process(int(keeper.stdout.readline()))
        find_marked = processes._find_marked

        def miss_it_once(*arguments):
            monkeypatch.setattr(processes, "_find_marked", find_marked)
            return [process for process in find_marked(*arguments) if process != daemon]

        monkeypatch.setattr(processes, "_find_marked", miss_it_once)
    assert not is_alive(daemon)
