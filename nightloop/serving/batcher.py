"""Advances all clients' generations together, since a step for several costs little more than a step for one."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import torch

from nightloop.training.decoding.reader import program_for
from nightloop.training.long.checkpoint import Trained
from nightloop.training.long.generation import Generation, advance

ROUND_SECONDS = 0.01
"""Text is handed over this often, and new clients join then. An event for each token would cost more than the token."""
MOST_BATCHERS = 4
"""About a quarter of a step holds Python's lock, so more would only wait for each other."""
Pieces = asyncio.Queue[str | Exception | None]
"""None ends a whole text, and an exception one that failed."""


class Batcher:
    """Works in rounds, on one thread of its own, for as long as any client is listening."""

    def __init__(self) -> None:
        self._listeners: dict[Generation, Pieces] = {}
        self._thread = ThreadPoolExecutor(1)
        self._rounds: asyncio.Task[None] | None = None

    def load(self) -> int:
        """How many generations it is working on."""
        return len(self._listeners)

    async def pieces(self, generation: Generation) -> AsyncGenerator[str]:
        """The generation's text, a piece for each round. Closing this ends the work on it."""
        queue = self._listeners[generation] = Pieces()
        if self._rounds is None or self._rounds.done():
            self._rounds = asyncio.create_task(self._run_rounds())
        try:
            while (piece := await queue.get()) is not None:
                if isinstance(piece, Exception):
                    raise piece
                yield piece
        finally:
            self._listeners.pop(generation, None)

    async def _run_rounds(self) -> None:
        while listeners := dict(self._listeners):
            pieces = await asyncio.wrap_future(self._thread.submit(_round, list(listeners)))
            for (generation, queue), piece in zip(listeners.items(), pieces, strict=True):
                queue.put_nowait(piece)
                if generation.is_finished or isinstance(piece, Exception):
                    queue.put_nowait(generation.fault)
                    self._listeners.pop(generation, None)


class Batchers:
    """A batcher for each core that the model leaves idle. A generation goes to the one that has least to do."""

    def __init__(self, trained: Trained, cores: int) -> None:
        program = program_for(trained.model, trained.card.context)  # now, so that no client waits for the recording
        runs_outside_python = program is not None and program.is_all_native
        count = min(cores // torch.get_num_threads(), MOST_BATCHERS) if runs_outside_python else 1
        self._batchers = [Batcher() for _ in range(max(1, count))]

    async def pieces(self, generation: Generation) -> AsyncGenerator[str]:
        async with aclosing(min(self._batchers, key=Batcher.load).pieces(generation)) as pieces:
            async for piece in pieces:
                yield piece


def _round(generations: list[Generation]) -> Sequence[str | Exception]:
    """Advance until the time is up or one has finished. Only a fault in the step that they share ends them all."""
    deadline = time.monotonic() + ROUND_SECONDS
    steps = []
    try:
        while True:
            steps.append(advance(generations))
            if time.monotonic() > deadline or any(generation.is_finished for generation in generations):
                return ["".join(pieces) for pieces in zip(*steps, strict=True)]
    except Exception as error:
        return [error] * len(generations)
