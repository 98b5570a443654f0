"""A program that loads the user's function once, and then calls it for one trial after another.

It runs in a project view, so it must import nothing of nightloop's. Pickled requests come on standard input. All that
is printed goes to standard output, and between that go the replies: each is a marker, and then a line of JSON.
"""

import importlib
import inspect
import io
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

IN_A_TRIAL = "NIGHTLOOP_IN_A_TRIAL"
"""The variable by which `optimize` knows that a worker has come to it, in importing the user's module."""
EXIT_SECONDS = 5
"""How long a trial's process may take to wind down once it has its result."""
_POLL_SECONDS = 0.1
_SIGNAL_STATUS = 128
"""As in a shell, a process that a signal ended has this status plus the signal's number."""
_OUR_FILES = (__file__, importlib.__file__, "<frozen importlib._bootstrap>", "<frozen importlib._bootstrap_external>")
_THREADS_THAT_SURVIVE_A_FORK = {"jemalloc_bg_thd"}
"""Importing pandas starts this one, which the allocator starts again in a fork."""

Reply = dict[str, Any]
Function = Callable[..., object]


class _Imports(NamedTuple):
    """The modules that a trial imported as it ran, and what it may have set up for them."""

    modules: list[str]
    path: list[str]
    environment: dict[str, str]


class _Unpickler(pickle.Unpickler):
    """Loads a stored function, with its paths into the project made to begin at `root`."""

    def __init__(self, pickled: bytes, root: str) -> None:
        super().__init__(io.BytesIO(pickled))
        self._root = root

    def persistent_load(self, stored: tuple[str, bool]) -> str | Path:
        rest, is_path = stored
        return Path(self._root + rest) if is_path else self._root + rest


class _Server:
    """The function, and what is known from its trials so far. Each public method answers the request of its name."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send = send
        self._late_imports: _Imports | None = None

    def load(self, call: str, pickled: bytes | None, root: str, import_path: list[str], may_fork: bool) -> Reply:
        sys.path[:0] = [str(Path(folder).resolve()) for folder in [*import_path, "."]]
        sys.argv = [call]
        self._load = lambda: _Unpickler(pickled, root).load() if pickled else _imported(call)
        self._may_fork = may_fork and sys.platform == "linux"
        try:
            self._function: Function = self._load()
        except BaseException as error:
            return _failure(error, f"{call} cannot be loaded: ")
        if not callable(self._function):
            return {"error": f"{call} is no function"}
        self._folder = Path.cwd()  # the module may have moved to its own
        return {}

    def call(self, params: dict[str, Any], seed: int) -> Reply:
        """Run one trial. A first reply says that its time begins."""
        self._catch_up_on_imports()
        self._may_fork = self._may_fork and _is_safe_to_fork()
        self._send({})
        if self._may_fork:
            return self._call_in_a_fork(params, seed)
        os.chdir(self._folder)
        return _call(self._load(), params, seed)  # what a stored function has captured is then as the user left it

    def remove(self, paths: list[str]) -> Reply:
        """Remove what a trial wrote. An overlay may be changed only from inside."""
        for path in map(Path, paths):
            with suppress(OSError):  # the caller looks at what is left
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        return {}

    def _call_in_a_fork(self, params: dict[str, Any], seed: int) -> Reply:
        """Run the trial in a copy of this process, which takes with it a crash, and all that it changed in memory."""
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        trial = context.Process(target=self._be_the_fork, args=(params, seed, sender))
        with warnings.catch_warnings(action="ignore"):  # of threads, which we have looked at
            trial.start()
        sender.close()

        reply = None
        with receiver, suppress(EOFError):
            while trial.is_alive() and not receiver.poll(_POLL_SECONDS):
                pass  # its own children may hold the pipe open after it has died
            if receiver.poll():
                reply, self._late_imports = receiver.recv()
        trial.join(EXIT_SECONDS)
        assert trial.pid
        with suppress(OSError):  # it has left nothing running
            os.killpg(trial.pid, signal.SIGTERM)
        trial.kill()
        trial.join()
        assert trial.exitcode is not None
        was_signalled = trial.exitcode < 0
        return reply or {"status": _SIGNAL_STATUS - trial.exitcode if was_signalled else trial.exitcode}

    def _be_the_fork(self, params: dict[str, Any], seed: int, sender: Connection) -> None:
        os.setpgid(0, 0)
        known = set(sys.modules)
        reply = _call(self._function, params, seed)
        modules = [name for name in list(sys.modules) if name not in known]
        sender.send((reply, _Imports(modules, sys.path, dict(os.environ)) if modules else None))

    def _catch_up_on_imports(self) -> None:
        """Import what the last trial did, or an import inside the function would be paid again by every fork."""
        imports = self._late_imports
        if imports is None:
            return
        self._late_imports = None
        sys.path[:] = imports.path
        ours = dict(os.environ)
        os.environ.update(imports.environment)
        for name in imports.modules:
            with suppress(BaseException), warnings.catch_warnings(action="ignore"):  # each trial can try for itself
                importlib.import_module(name)
        for name, value in imports.environment.items():
            if name in ours:
                os.environ[name] = ours[name]
            elif os.environ.get(name) == value:
                del os.environ[name]


def _imported(call: str) -> Function:
    module, _, name = call.partition(":")
    return attrgetter(name)(importlib.import_module(module))


def _is_safe_to_fork() -> bool:
    """Return whether no library has threads running, for which it would wait in vain in a fork."""
    if _has_other_threads():
        pid = os.fork()  # OpenBLAS ends its threads at a fork, and starts them again when it needs them
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    return not _has_other_threads()


def _has_other_threads() -> bool:
    try:
        threads = [path for path in Path("/proc/self/task").iterdir() if path.name != str(os.getpid())]
        names = {(thread / "comm").read_text().strip() for thread in threads}
    except OSError:  # one has just ended, or there is no way to tell
        return True
    return bool(names - _THREADS_THAT_SURVIVE_A_FORK)


def _call(function: Function, params: dict[str, Any], seed: int) -> Reply:
    try:
        _seed_global_generators(seed)
        return _as_reply(_call_as_it_asks(function, params, seed))
    except BaseException as error:
        return _failure(error)
    finally:
        _flush()


def _seed_global_generators(seed: int) -> None:
    """Without this, every fork would draw the very same numbers."""
    os.environ["NIGHTLOOP_SEED"] = str(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _call_as_it_asks(function: Function, params: dict[str, Any], seed: int) -> object:
    """Pass the seed if the function has a parameter of that name, or needs a second argument."""
    signature = inspect.signature(function)
    named = signature.parameters.get("seed")
    if named and named.kind is not named.POSITIONAL_ONLY:
        return function(params, seed=seed)
    try:
        signature.bind(params)
    except TypeError:
        return function(params, seed)
    return function(params)


def _as_reply(result: object) -> Reply:
    if isinstance(result, Mapping):
        numbers = {str(name): _as_number(value) for name, value in result.items()}
        return {"numbers": {name: number for name, number in numbers.items() if number is not None}}
    number = _as_number(result)
    if number is None:
        what = "None" if result is None else f"a {type(result).__name__}"
        return {"error": f"it returned {what}. Return a number, or a dict of numbers"}
    return {"number": number}


def _as_number(value: Any) -> float | None:
    """Return the number that a value is, such as NumPy's or a tensor of one element."""
    try:
        plain = value.item() if hasattr(value, "item") else value
        return None if isinstance(plain, str | bytes | bool) else float(plain)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _failure(error: BaseException, context: str = "") -> Reply:
    """Print the traceback, less our own frames, and return the reply that names the error."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _OUR_FILES:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return {"error": f"{context}{type(error).__name__}: {error}".removesuffix(": ")}


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # the function may have closed or replaced it
            stream.flush()


def main(marker: str) -> None:
    """Answer requests until there are no more. The function can reach neither of our two streams by accident."""
    os.environ[IN_A_TRIAL] = "1"
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(reply: Reply) -> None:
        _flush()
        replies.write(f"{marker}{json.dumps(reply)}\n".encode())
        replies.flush()

    server = _Server(send)
    with suppress(EOFError):
        while True:
            method, arguments = pickle.load(requests)
            send(getattr(server, method)(**arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
