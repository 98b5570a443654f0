"""Advances all clients' generations together, since a step for several costs little more than a step for one."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nightloop.training.decoding.reader import freeze
from nightloop.training.decoding.writing import Interrupt, Pace
from nightloop.training.long.checkpoint import Trained
from nightloop.training.long.generation import Generation, advance

ROUND_SECONDS = 0.01
"""Text is handed over this often. An event for each token would cost more than the token."""
MOST_BATCHERS = 4
"""More would split the clients into batches too small to gain from."""


class Piece(NamedTuple):
    """Some more of a generation's text."""

    text: str
    is_last: bool
    fault: Exception | None


@dataclass
class Listener:
    """A client's queue, and the text that waits for the round's end."""

    queue: asyncio.Queue[Piece] = field(default_factory=asyncio.Queue)
    text: str = ""


class Batcher:
    """Works on one thread of its own, for as long as any client is listening. A new one joins at the next step."""

    def __init__(self, threads: Callable[[], int]) -> None:
        self._threads = threads
        self._listeners: dict[Generation, Listener] = {}
        self._is_working = False
        self._lock = threading.Lock()  # of those two
        self._newcomer = Interrupt()
        self._thread = ThreadPoolExecutor(1)

    def load(self) -> int:
        """How many generations it is working on."""
        return len(self._listeners)

    async def pieces(self, generation: Generation) -> AsyncGenerator[Piece]:
        """The generation's text, a piece for each round. Closing this ends the work on it."""
        listener = Listener()
        with self._lock:
            self._listeners[generation] = listener
            self._newcomer.value = True
            if not self._is_working:
                self._is_working = True
                self._thread.submit(self._work, asyncio.get_running_loop())
        try:
            while True:
                piece = await listener.queue.get()
                yield piece
                if piece.is_last:
                    return
        finally:
            self._drop(generation)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        round_end = time.monotonic() + ROUND_SECONDS
        while listeners := self._next_batch():
            pace = Pace(seconds=round_end - time.monotonic(), interrupt=self._newcomer, threads=self._threads())
            fault = _advance(listeners, pace)
            is_round_over = time.monotonic() >= round_end
            if is_round_over:
                round_end = time.monotonic() + ROUND_SECONDS
            if due := self._take_due_pieces(listeners, fault, is_round_over):
                loop.call_soon_threadsafe(_hand_over, due)

    def _take_due_pieces(
        self, listeners: dict[Generation, Listener], fault: Exception | None, is_round_over: bool
    ) -> dict[asyncio.Queue[Piece], Piece]:
        """Everyone's text at the end of a round, and before that only of those who have finished, who are dropped."""
        due = {}
        for generation, listener in listeners.items():
            is_last = generation.is_finished or fault is not None
            if is_last:
                self._drop(generation)
            if is_last or is_round_over:
                due[listener.queue] = Piece(text=listener.text, is_last=is_last, fault=fault or generation.fault)
                listener.text = ""
        return due

    def _next_batch(self) -> dict[Generation, Listener]:
        with self._lock:
            self._newcomer.value = False
            self._is_working = bool(self._listeners)
            return dict(self._listeners)

    def _drop(self, generation: Generation) -> None:
        with self._lock:
            self._listeners.pop(generation, None)


class Batchers:
    """A batcher for each core that the model's step leaves idle. A generation goes to the one that has least to do."""

    def __init__(self, trained: Trained, cores: int) -> None:
        program = freeze(trained.model, trained.card.context)  # now, so that no client waits for the recording
        self._most_threads = torch.get_num_threads()
        if program is None or not program.is_all_native:  # its step holds Python's lock
            count = 1
        elif program.gains_from_threads():
            count = max(1, cores // self._most_threads)
        else:
            count = cores
        self._cores = cores
        self._batchers = [Batcher(self._threads_for_each) for _ in range(min(count, MOST_BATCHERS))]

    async def pieces(self, generation: Generation) -> AsyncGenerator[Piece]:
        async with aclosing(min(self._batchers, key=Batcher.load).pieces(generation)) as pieces:
            async for piece in pieces:
                yield piece

    def _threads_for_each(self) -> int:
        busy = max(1, len([batcher for batcher in self._batchers if batcher.load()]))
        return min(self._most_threads, self._cores // busy)


def _advance(listeners: dict[Generation, Listener], pace: Pace) -> Exception | None:
    """Adds to each listener's text. Returns a fault in the step that they share, which alone ends them all."""
    try:
        texts = advance(list(listeners), pace)
    except Exception as error:
        return error
    for listener, text in zip(listeners.values(), texts, strict=True):
        listener.text += text
    return None


def _hand_over(pieces: dict[asyncio.Queue[Piece], Piece]) -> None:
    for queue, piece in pieces.items():
        queue.put_nowait(piece)
