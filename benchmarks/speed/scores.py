"""How fast a score and the other metrics are read, beside how fast Python can print the same log.

python -m benchmarks.speed.scores
"""

import itertools
import os
import resource
import time

from nightloop.runs.capped_log import PIECE_BYTES
from nightloop.runs.secrets import Mask
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.others import OtherMetrics
from nightloop.tasks.command.metrics.streams import Printed

KILOBYTE = 10**3
MEGABYTE = 10**6
STEP = "iter 250: loss 2.4781, time 934.10ms, mfu 0.05%\n"
EVALUATION = "step 250: train loss 2.4293, val loss 2.4447\n"
BAR = "\rEpoch 2: 100%|██████████| 2/2 [00:00<00:00, 249.51it/s, train loss=1.900, val loss=1.450]"
LOGS = [
    ("the metric on one line in 100", [STEP] * 99 + [EVALUATION], 100 * KILOBYTE),
    ("the metric on one line in 100", [STEP] * 99 + [EVALUATION], 100 * MEGABYTE),
    ("a progress bar that shows the metric", [BAR], 10 * MEGABYTE),
    ("one line without an end", ["." * 1000], 100 * MEGABYTE),
]


def seconds_to_read(lines: list[str], size: int) -> float:
    block = "".join(lines).encode()
    piece = block * (PIECE_BYTES // len(block))
    began = time.process_time()
    printed = Printed("val loss", None, maximize=False)
    others = OtherMetrics("val loss", required=(), mask=Mask())
    for part in [*itertools.repeat(piece, round(size / len(piece))), b"\n" + EVALUATION.encode(), b""]:
        printed.output.feed(part)
        others.feed_output(part)
    assert others.read()["train loss"] == 2.4293
    assert printed.score(Messages("val loss", None, Mask()), sample="").value == 2.4447
    return time.process_time() - began


def seconds_to_print(lines: list[str], size: int) -> float:
    """Estimated from the first megabyte, flushed line by line as a trial's output is."""
    repeats = MEGABYTE // len("".join(lines).encode())
    with open(os.devnull, "w", encoding="utf-8") as nowhere:  # noqa: PTH123
        began = time.process_time()
        for line in lines * repeats:
            print(line, end="", file=nowhere, flush=True)
        return (time.process_time() - began) * size / MEGABYTE


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KILOBYTE


def main() -> None:
    at_start = peak_megabytes()
    for name, lines, size in LOGS:
        reading = seconds_to_read(lines, size)
        ratio = reading / seconds_to_print(lines, size)
        grown = peak_megabytes() - at_start
        print(f"{size / MEGABYTE:g} MB, {name}: {reading:.3g} s, {ratio:.1f} x printing; memory +{grown:.0f} MB")


if __name__ == "__main__":
    main()
