"""The tokens a second that `nightloop serve` streams to one client, and to eight at once.

python -m benchmarks.speed.serving [--cpu-time] [ANCHOR ...]

On a busy machine only CPU time means anything. It shows what batching gains, and hides what further cores do.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.speed.generation import CONTEXT, full_samplings, prompt_of, theirs, untrained
from benchmarks.timing import interleaved, print_table, ratio
from benchmarks.twins import TWINS, twin
from nightloop.api import Sampling
from nightloop.training.decoding.program import Lane
from nightloop.training.decoding.reader import program_for
from nightloop.training.long.checkpoint import BEST, Trained, create_folder, save, weights_of

ANCHORS = ("llama", "recall")
CLIENTS = 8
LENGTHS = ((16, 32), (16, 256), (256, 256))
"""The tokens of a prompt and of its reply."""
ROUNDS = 5


@contextmanager
def served(trained: Trained) -> Iterator[tuple[str, psutil.Process]]:
    """The address and the process of the real command."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        create_folder(folder, trained.card, trained.codec, graph=None, source=None)
        save(folder / BEST, trained.card, weights_of(trained.model), {})
        command = [Path(sys.executable).with_name("nightloop"), "serve", folder, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield server.stdout.readline().split("//")[-1].strip(), psutil.Process(server.pid)
            finally:
                server.terminate()


def stream(address: str, prompt: str, sampling: Sampling) -> None:
    body = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}} | sampling.model_dump()
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        events = [json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    assert events[-1]["usage"]["completion_tokens"] == sampling.max_tokens


def rows(name: str, on_cpu_time: bool) -> Iterator[list[str]]:
    trained = untrained(name)
    with served(trained) as (address, server), ThreadPoolExecutor(CLIENTS) as clients:

        def cpu_time() -> float:
            return time.process_time() + sum(server.cpu_times()[:2])

        for prompt_tokens, tokens in LENGTHS:
            prompt = prompt_of(prompt_tokens)
            samplings = list(islice(full_samplings(trained, prompt, tokens), CLIENTS))
            requests = samplings * (256 // tokens)  # the system counts a process's time in hundredths of a second
            ask = partial(stream, address, prompt)
            contestants = [
                lambda ask=ask, requests=requests: list(map(ask, requests)),
                lambda ask=ask, requests=requests: list(clients.map(ask, requests)),
            ]
            if name in TWINS:
                contestants.append(partial(theirs, twin(name).eval(), prompt, samplings[0]))
            alone, together, *peer = interleaved(
                contestants, ROUNDS, clock=cpu_time if on_cpu_time else time.perf_counter
            )
            total = len(requests) * tokens
            yield [
                f"`{name}`",
                f"{prompt_tokens} + {tokens}",
                f"{total / median(alone):,.0f}",
                f"{len(requests) * ratio(peer[0], alone):.1f}×" if peer else "",
                f"{total / median(together):,.0f}",
                f"{ratio(alone, together):.1f}×",
            ]


def step_row(name: str, position: int = 144, steps: int = 20) -> list[str]:
    """The model's step alone, which is all that batching can speed up. The position is the middle of a usual reply."""
    program = program_for(untrained(name).model, CONTEXT)
    assert program, "the C kernels are not built"
    lanes = [Lane(program) for _ in range(CLIENTS)]

    def run(count: int) -> None:
        for lane in lanes:
            lane.position = position
        for _ in range(steps):
            program.step(dict.fromkeys(lanes[:count], 0))

    alone, together = interleaved([partial(run, 1), partial(run, CLIENTS)], rounds=20, clock=time.process_time)
    microseconds = [1e6 * median(alone) / steps, 1e6 * median(together) / steps / CLIENTS]
    return [f"`{name}`", *(f"{each:.0f} µs" for each in microseconds), f"{CLIENTS * ratio(alone, together):.1f}×"]


def main(names: Sequence[str] = ANCHORS, on_cpu_time: bool = False) -> None:
    torch.set_num_threads(1)
    clock = "the CPU time of the server and its clients" if on_cpu_time else "the wall clock"
    title = f"Serving, on {clock}. The target is 3× for {CLIENTS} clients."
    headers = ["Anchor", "Prompt + reply", "One: tokens/s", "Against its twin", f"{CLIENTS}: tokens/s", "Against one"]
    print_table(title, headers, (row for name in names for row in rows(name, on_cpu_time)))
    print_table(
        "The step for one token, on one core", ["Anchor", "Alone", f"Among {CLIENTS}", "Gain"], map(step_row, names)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("anchors", nargs="*", default=ANCHORS)
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    main(options.anchors, options.cpu_time)
