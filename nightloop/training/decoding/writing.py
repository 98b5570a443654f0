"""Reads and draws the tokens of several texts together. Where all of a step is in C, so is the loop over steps."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from nightloop.training.decoding.reader import Reader, read_together
from nightloop.training.decoding.sampling import Sampler


class Interrupt(ctypes.c_int):
    """A flag that C watches. Another thread sets its `value`, to end `write_together` after the step under way."""


@dataclass(frozen=True, kw_only=True)
class Pace:
    """How long C may go on taking steps by itself, and on how many threads. No text depends on it."""

    seconds: float = 0
    interrupt: Interrupt = field(default_factory=Interrupt)
    threads: int = field(default_factory=torch.get_num_threads)


def write_together(texts: Mapping[Reader, Sampler], pace: Pace) -> None:
    """Take a step in each text, and more steps if C can take them by itself.

    A step reads the unread token, and draws the next. The steps stop when a text ends or its context is full.
    """
    programs = {reader.program for reader in texts}
    program = programs.pop() if len(programs) == 1 else None
    tokens = {reader.lane: reader.unread for reader in texts if reader.lane and reader.unread is not None}
    if program and program.is_all_native and len(tokens) == len(texts):
        samplers = [sampler.address for sampler in texts.values()]
        most_steps = min(reader.room() for reader in texts)
        steps = program.write(tokens, samplers, most_steps, pace.seconds, pace.interrupt, pace.threads)
        for reader in texts:
            reader.count_as_read(steps)
    else:
        read_together(list(texts))
        for sampler in texts.values():
            sampler.draw()
