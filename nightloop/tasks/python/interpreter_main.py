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
import threading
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
"""How long the threads and processes that a trial has started may take to wind down, once it has its result."""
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


class _Fork:
    """A copy of this process for one trial. It takes with it a crash, and all that the trial has changed in memory."""

    def __init__(self, function: Function) -> None:
        self._read_offsets = _read_offsets()
        context = multiprocessing.get_context("fork")
        self._pipe, its_end = context.Pipe()
        self._process = context.Process(target=self._serve, args=(function, its_end))
        with warnings.catch_warnings(action="ignore"):  # of threads, which we have looked at
            self._process.start()
        its_end.close()

    def call(self, params: dict[str, Any], seed: int) -> tuple[Reply, _Imports | None]:
        process = self._process
        reply, imports, has_helpers = None, None, True
        with self._pipe, suppress(EOFError, OSError):
            self._pipe.send((params, seed))
            while process.is_alive() and not self._pipe.poll(_POLL_SECONDS):
                pass  # its own children may hold the pipe open after it has died
            if self._pipe.poll():
                reply, imports, has_helpers = self._pipe.recv()
        if has_helpers:
            process.join(EXIT_SECONDS)
        assert process.pid
        with suppress(OSError):  # it has left nothing running
            os.killpg(process.pid, signal.SIGTERM)
        process.kill()
        for descriptor, offset in self._read_offsets.items():
            with suppress(OSError):  # the garbage collector has closed it
                os.lseek(descriptor, offset, os.SEEK_SET)
        return reply or {"status": self._exit_status()}, imports

    def _exit_status(self) -> int:
        self._process.join()
        code = self._process.exitcode or 0
        return _SIGNAL_STATUS - code if code < 0 else code

    def _serve(self, function: Function, pipe: Connection) -> None:
        """Be the fork. Beside its reply it says what it has imported, and whether it has work to wind down."""
        os.setpgid(0, 0)
        self._pipe.close()
        known = set(sys.modules)
        with suppress(EOFError):
            reply = _call(function, *pipe.recv())
            modules = [name for name in list(sys.modules) if name not in known]
            imports = _Imports(modules, sys.path, dict(os.environ)) if modules else None
            has_helpers = threading.active_count() > 1 or bool(multiprocessing.active_children())
            pipe.send((reply, imports, has_helpers))


class _Server:
    """The function, and what is known from its trials so far. A request names one of its methods."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send = send
        self._may_fork = False
        self._spare: _Fork | None = None
        self._late_imports: _Imports | None = None

    def load(self, call: str, pickled: bytes | None, root: str, import_path: list[str], may_fork: bool) -> Reply:
        sys.path[:0] = [str(Path(folder).resolve()) for folder in [*import_path, "."]]
        sys.argv = [call]
        self._load = lambda: _Unpickler(pickled, root).load() if pickled else _imported(call)
        try:
            self._function: Function = self._load()
        except BaseException as error:
            return _failure(error, f"{call} cannot be loaded: ")
        if not callable(self._function):
            return {"error": f"{call} is no function"}
        self._may_fork = may_fork and sys.platform == "linux"
        self._folder = Path.cwd()  # the module may have moved to its own
        return {}

    def call(self, params: dict[str, Any], seed: int) -> Reply:
        """Run one trial. A first reply says that its time begins."""
        self._catch_up_on_imports()
        self.fork_ahead()
        self._send({})
        if fork := self._spare:
            self._spare = None
            reply, self._late_imports = fork.call(params, seed)
            return reply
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

    def fork_ahead(self) -> None:
        """Make the next trial's fork while the engine is busy with the last one's result."""
        if self._may_fork and self._spare is None and self._late_imports is None:
            self._may_fork = _is_safe_to_fork()
            self._spare = _Fork(self._function) if self._may_fork else None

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


def _read_offsets() -> dict[int, int]:
    """Return our place in each file that is open only for reading. A fork shares that place, and moves it."""
    import fcntl  # Windows has none

    offsets = {}
    for path in Path("/proc/self/fd").iterdir():
        descriptor = int(path.name)
        with suppress(OSError):  # a pipe has no offset
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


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
            server.fork_ahead()


if __name__ == "__main__":
    main(*sys.argv[1:])
