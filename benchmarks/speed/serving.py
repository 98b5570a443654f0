"""The tokens a second that `nightloop serve` streams to one client, and to eight at once.

python -m benchmarks.speed.serving [ANCHOR ...]
"""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.speed.generation import full_samplings, prompt_of, theirs, untrained
from benchmarks.timing import interleaved, print_table, ratio
from benchmarks.twins import TWINS, twin
from nightloop.api import Sampling
from nightloop.training.long.checkpoint import BEST, Trained, create_folder, save, weights_of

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


def rows(name: str) -> Iterator[list[str]]:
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
            alone, together, *peer = interleaved(contestants, ROUNDS, clock=cpu_time)
            total = len(requests) * tokens
            yield [
                f"`{name}`",
                f"{prompt_tokens} + {tokens}",
                f"{total / median(alone):,.0f}",
                f"{len(requests) * ratio(peer[0], alone):.1f}×" if peer else "",
                f"{total / median(together):,.0f}",
                f"{ratio(alone, together):.1f}×",
            ]


def main(names: tuple[str, ...] = ("llama", "recall")) -> None:
    torch.set_num_threads(1)
    title = f"Serving, on the CPU time of the server and its clients. The target is 3× for {CLIENTS} clients."
    headers = ["Anchor", "Prompt + reply", "One: tokens/s", "Against its twin", f"{CLIENTS}: tokens/s", "Against one"]
    print_table(title, headers, (row for name in names for row in rows(name)))


if __name__ == "__main__":
    main(*[tuple(sys.argv[1:])] if sys.argv[1:] else [])
