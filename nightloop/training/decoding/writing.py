"""Reads and draws the tokens of several texts together. Where all of a step is in C, so is the loop over steps."""

import ctypes
from collections.abc import Mapping

from nightloop.kernels.writing import Text
from nightloop.training.decoding.reader import Reader, read_together
from nightloop.training.decoding.sampling import Sampler


class Interrupt(ctypes.c_int):
    """A flag that C watches. Another thread sets its `value`, to end `write_together` after the step under way."""


def write_together(texts: Mapping[Reader, Sampler], seconds: float, interrupt: Interrupt | None = None) -> None:
    """Take a step in each text, and if C can take them by itself, more steps for up to so many seconds.

    A step reads a token, and draws one if no other is unread. The steps stop when a text ends or its context is full.
    """
    programs = {reader.program for reader in texts}
    program = programs.pop() if len(programs) == 1 else None
    if not (program and program.is_all_native and all(reader.unread for reader in texts)):
        read_together(list(texts))
        for reader, sampler in texts.items():
            if not reader.unread:
                sampler.draw()
        return

    laid_out = (Text * len(texts))(*map(_for_c, texts.keys(), texts.values()))
    most_steps = min(reader.room() for reader in texts)
    flag = Interrupt() if interrupt is None else interrupt
    steps = program.write(laid_out, most_steps, seconds, flag)
    for reader in texts:
        reader.count_as_read(steps)


def _for_c(reader: Reader, sampler: Sampler) -> Text:
    assert reader.lane
    unread = len(reader.unread)
    return Text(
        lane=reader.lane.address, sampler=sampler.address, next_id=sampler.address_of_last(unread), unread=unread
    )
