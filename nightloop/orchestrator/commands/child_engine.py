"""An engine in a process of its own, for a script or a notebook, whose signals and environment Ray would take over.

The child shows its progress on standard error, and answers with JSON on standard output. It stops as after Ctrl-C when
anything comes on its standard input, or that closes because its parent has died.
"""

import _thread
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from nightloop.errors import InputError, NightloopError
from nightloop.runs.switch import PROGRAM
from nightloop.system.processes import NEW_GROUP

LINES_KEPT = 20
_POLL_SECONDS = 0.1


def ask_a_child(root: Path, words: list[str], show: Callable[[str], None]) -> dict[str, Any]:
    """Run a command for the API, give each line of its progress to `show`, and return its answer or raise its error.

    After Ctrl-C the child ends in good order first. After a second one it is killed.
    """
    command = [sys.executable, *PROGRAM, "-C", str(root), *words]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8", "TTY_COMPATIBLE": "0"}  # a notebook forces colours
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    last_lines: deque[str] = deque(maxlen=LINES_KEPT)

    def relay() -> None:
        """Show the lines until there are no more. A notebook puts only this thread's output under the cell."""
        while True:
            with suppress(queue.Empty):  # on Windows, Ctrl-C cannot end a wait that has no timeout
                line = lines.get(timeout=_POLL_SECONDS)
                if line is None:
                    lines.put(None)  # for the next call, if Ctrl-C comes just now
                    return
                last_lines.append(line)
                show(line)

    with subprocess.Popen(command, env=environment, encoding="utf-8", errors="replace", **pipes, **NEW_GROUP) as child:
        assert child.stdin and child.stdout and child.stderr
        threading.Thread(target=_read_lines, args=(child.stderr, lines.put), daemon=True).start()
        try:
            _with_orderly_stop(relay, child.stdin)
        except BaseException:
            child.kill()
            raise
        printed = child.stdout.read()
    if child.returncode:
        raise NightloopError(f"nightloop ended with status {child.returncode}.\n{''.join(last_lines)}".strip())
    answer = json.loads(printed)
    if "error" in answer:
        raise (InputError if answer["is_input_error"] else NightloopError)(answer["error"])
    return answer


def _with_orderly_stop(wait_for_the_end: Callable[[], None], to_child: IO[str]) -> None:
    try:
        wait_for_the_end()
    except KeyboardInterrupt:
        with suppress(OSError):  # it has just ended
            os.write(to_child.fileno(), b"\n")
        wait_for_the_end()
        raise


def _read_lines(pipe: IO[str], put: Callable[[str | None], None]) -> None:
    with suppress(OSError, ValueError):
        for line in pipe:
            put(line)
    put(None)


def answer_the_parent(work: Callable[[], dict[str, Any]]) -> None:
    """Be the child: do the work, unless the parent calls it off, and print its answer or its error."""

    from_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a pipe that is being read stalls those who inherit it

    def interrupt_when_told() -> None:
        os.read(from_parent, 1)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_when_told, daemon=True).start()
    try:
        answer = work()
    except NightloopError as error:
        answer = {"error": str(error), "is_input_error": isinstance(error, InputError)}
    print(json.dumps(answer))
