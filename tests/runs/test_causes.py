"""Failures are grouped by what really ended the program, as read from real crashes where we can cause them."""

import subprocess
import sys

import pytest

from nightloop.runs.capped_log import CappedLog
from nightloop.runs.ledger.records import State, Trial
from nightloop.runs.secrets import Mask
from nightloop.runs.views.causes import KILLED, OUT_OF_MEMORY, cause_of, failures

CUDA = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 7.79 GiB "
    "of which 3.69 MiB is free. Including non-PyTorch memory, this process has 7.77 GiB memory in use. If reserved but "
    "unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    step()\n'
STEPS = "".join(f"step {step}: loss {1 / step:.3f}\n" for step in range(1, 6))
TORCHRUN = (
    "".join(f"[rank1]: {line}\n" for line in (TRACEBACK + CUDA).splitlines())
    + "".join(f"W0102 10:00:0{n}.000 71 api.py:897] Sending process 8{n} closing signal SIGTERM\n" for n in range(4))
    + TRACEBACK
    + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED\n"
    + "".join(f"[{n}]:\n  rank      : {n} (local_rank: {n})\n  exitcode  : 1 (pid: 8{n})\n" for n in range(4))
    + "====="
)


def stored(folder, output, ending="exit status 1", number=1):
    """A failed trial and its log, as the first release stored them: the reason names only the last line."""
    log = CappedLog(folder / f"{number}.log")
    log.add(output.encode())
    log.save()
    lines = log.last_lines()
    reason = "\n".join([": ".join([ending, *lines[-1:]]), *lines])
    trial = Trial(id=number, candidate="a", seed=0, proposer="random", state=State.FAILED, reason=reason, at_fault=True)
    return trial, folder / f"{number}.log"


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("bytearray(10**18)", OUT_OF_MEMORY),
        ("import numpy; numpy.ones(10**17)", OUT_OF_MEMORY),
        ("try: bytearray(10**18)\nexcept MemoryError: None.close()", OUT_OF_MEMORY),
        ("import atexit; atexit.register(lambda: 1 / 0); {}['lr']", "KeyError: 'lr'"),
        ("import atexit; atexit.register(print, 'bye'); assert 1 > 2", "AssertionError"),
        ("class Odd(Exception): pass\nraise Odd('at step 7\\nof 9')", "Odd: at step N"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', '[][1]'], check=True)", "IndexError: list"),
        ("open('/tmp/run-x7/ckpt.pt')", "FileNotFoundError: [Errno N] No such file or directory: 'PATH'"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_the_cause_of_a_real_crash(tmp_path, script, kind):
    done = subprocess.run([sys.executable, "-uc", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert cause_of(*stored(tmp_path, done.stdout)).kind.startswith(kind)


@pytest.mark.parametrize(
    ("output", "ending", "kind"),
    [
        (STEPS + TRACEBACK + CUDA + "\nwandb: Find logs at: wandb/run-1/logs", "exit status 1", OUT_OF_MEMORY),
        (TORCHRUN, "exit status 1", OUT_OF_MEMORY),
        (TRACEBACK + "RuntimeError: CUDA error: out of memory\nFor debugging, ...", "exit status 1", OUT_OF_MEMORY),
        (TRACEBACK + "RuntimeError: DefaultCPUAllocator: can't allocate memory", "exit status 1", OUT_OF_MEMORY),
        ("terminate called\n  what():  std::bad_alloc", "exit status 134 (SIGABRT)", OUT_OF_MEMORY),
        (TRACEBACK + CUDA, "there is no `loss: VALUE` in its output", OUT_OF_MEMORY),
        (STEPS, "exit status 137 (SIGKILL)", KILLED),
        (TRACEBACK + "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "exit status 1", KILLED),
        (TRACEBACK + "OSError: no network", "exit status 139 (SIGSEGV)", "killed by SIGSEGV"),
        (TRACEBACK + CUDA + "\n" + STEPS + "loss is nan", "exit status 2", "exit status 2: loss is N"),
        ("", "exit status 3", "exit status 3"),
        (TRACEBACK + "OSError: no network", "timed out: killed 5s (budget.grace) after its 1m", "timed out"),
        ("", "starved of CPU for 3.5 of 30.0 s (3 attempts)", "starved of CPU"),
    ],
)
def test_the_cause_in_a_stored_log(tmp_path, output, ending, kind):
    assert cause_of(*stored(tmp_path, output, ending)).kind == kind


def test_numbers_and_paths_split_no_group_but_messages_do(tmp_path):
    messages = [
        "RuntimeError: shape '[4, 16]' is invalid for input of size 100 in /tmp/a1/x.py at 0x7f3a",
        "RuntimeError: shape '[-1, 8, 128]' is invalid for input of size 1.5e+03 in C:\\b\\y.py at 0x11bc",
        "RuntimeError: expected a Float",
    ]
    trials = [stored(tmp_path, TRACEBACK + message, number=number)[0] for number, message in enumerate(messages)]
    for log_of in (lambda number: tmp_path / f"{number}.log", lambda number: tmp_path / "removed.log", None):
        shapes, types = failures(trials, log_of)
        assert (shapes.trials, types.trials) == (trials[:2], trials[2:])
        assert shapes.detail == f"exit status 1: {messages[1]}"


def test_a_secret_is_masked_before_its_digits_are_replaced(tmp_path):
    secret = "hunter2-and-7-more"
    trial, log = stored(tmp_path, f"{TRACEBACK}ValueError: {secret} was refused")
    for log_of in (lambda number: log, None):
        [failure] = failures([trial], log_of, Mask([secret]))
        assert failure.cause == "ValueError: [masked] was refused"
        assert failure.detail == f"exit status 1: {failure.cause}"
