"""The tokens a second that `nightloop serve` streams to one client, and to eight at once. About a minute.

python -m benchmarks.speed.serving [MODEL ...]

The gain from eight clients has two factors: less CPU time for each token, and more cores at work. On a busy machine
only the first means anything.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers as hf

from benchmarks.speed.generation import CONTEXT, full_samplings, prompt_of, theirs, untrained
from benchmarks.timing import interleaved, print_table, ratio
from benchmarks.twins import TWINS, twin
from nightloop.api import Sampling
from nightloop.training.decoding.program import Lane
from nightloop.training.decoding.reader import program_for
from nightloop.training.long.checkpoint import BEST, Trained, create_folder, save, weights_of

LARGE_LAYER = [{"type": "attention", "n_heads": 6}, {"type": "mlp", "hidden_dim": 1024, "gated": True}]
SETTINGS = {
    "llama-11m": {"d_model": 384, "forward": [{"layer_loop": {"iteration": 6, "body": LARGE_LAYER}}, {"lm_head": {}}]}
}
"""The models that are no anchors. This one has eleven times the parameters of `llama`, as a long training might."""
MODELS = ("llama", "recall", "llama-11m")
CLIENTS = 8
LENGTHS = ((16, 32), (16, 256), (256, 256))
"""The tokens of a prompt and of its reply."""
ROUNDS = 5
TURN_SECONDS = 0.3
"""In each round, clients go on asking for this long. The system counts CPU time in hundredths of a second."""
LAST_CHUNK = b"\r\n0\r\n\r\n"


@contextmanager
def served(trained: Trained) -> Iterator[tuple[int, psutil.Process]]:
    """The port and the process of the real command."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        create_folder(folder, trained.card, trained.codec, graph=None, source=None)
        save(folder / BEST, trained.card, weights_of(trained.model), {})
        command = [Path(sys.executable).with_name("nightloop"), "serve", folder, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield int(server.stdout.readline().split(":")[-1]), psutil.Process(server.pid)
            finally:
                server.terminate()


def ask_until(deadline: float, port: int, prompt: str, sampling: Sampling) -> int:
    """Stream one reply after another over one connection, as OpenAI's client does, and count their tokens.

    A bare socket takes little of the cores that the clients share with the server.
    """
    options = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(options | sampling.model_dump())
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Length: {len(body)}\r\n\r\n"
    tokens = 0
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        while not tokens or time.perf_counter() < deadline:
            connection.sendall((head + body).encode())
            response = b""
            while not response.endswith(LAST_CHUNK):
                block = connection.recv(2**16)
                assert block, response
                response += block
            assert b'"completion_tokens": %d,' % sampling.max_tokens in response, response
            tokens += sampling.max_tokens
    return tokens


@dataclass
class Load:
    """Some clients that ask at once, and what their turns have cost."""

    server: psutil.Process
    clients: list[Callable[[float], int]]
    pool: ThreadPoolExecutor
    turns: list[dict[str, float]] = field(default_factory=list)
    """Each turn's seconds for a token, on each clock."""

    def take_turn(self) -> None:
        before = self._clocks()
        deadline = before["wall"] + TURN_SECONDS
        tokens = sum(self.pool.map(lambda client: client(deadline), self.clients))
        self.turns.append({clock: (now - before[clock]) / tokens for clock, now in self._clocks().items()})

    def seconds(self, clock: str) -> list[float]:
        return [turn[clock] for turn in self.turns[1:]]  # the first warms up

    def share(self, clock: str, whole: str) -> float:
        return sum(self.seconds(clock)) / sum(self.seconds(whole))

    def _clocks(self) -> dict[str, float]:
        event_loop = min(self.server.threads(), key=lambda thread: thread.id != self.server.pid)
        return {
            "wall": time.perf_counter(),
            "cpu": time.process_time() + sum(self.server.cpu_times()[:2]),
            "clients": time.process_time(),
            "http": event_loop.user_time + event_loop.system_time,
        }


def rows(name: str, trained: Trained) -> Iterator[list[str]]:
    with ExitStack() as stack:
        port, server = stack.enter_context(served(trained))
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        for prompt_tokens, tokens in LENGTHS:
            prompt = prompt_of(prompt_tokens)
            samplings = list(islice(full_samplings(trained, prompt, tokens), CLIENTS))
            clients = [partial(ask_until, port=port, prompt=prompt, sampling=sampling) for sampling in samplings]
            one = Load(server=server, clients=clients[:1], pool=pool)
            many = Load(server=server, clients=clients, pool=pool)
            contestants = [one.take_turn, many.take_turn]
            if name in TWINS:
                contestants.append(partial(theirs, twin(name).eval(), prompt, samplings[0]))
            _, _, *peer = interleaved(contestants, ROUNDS)
            yield [
                f"`{name}`",
                f"{prompt_tokens} + {tokens}",
                f"{1 / median(one.seconds('wall')):,.0f}",
                f"{ratio(peer[0], one.seconds('wall')) / tokens:.1f}×" if peer else "",
                f"{1 / median(many.seconds('wall')):,.0f}",
                f"{ratio(one.seconds('wall'), many.seconds('wall')):.1f}×",
                f"{ratio(one.seconds('cpu'), many.seconds('cpu')):.1f}×",
                f"{one.share('cpu', 'wall'):.1f} → {many.share('cpu', 'wall'):.1f}",
                f"{many.share('http', 'cpu'):.0%}",
                f"{many.share('clients', 'cpu'):.0%}",
            ]


def step_row(name: str, trained: Trained, position: int = 144, steps: int = 10) -> list[str]:
    """The model's step alone, which is all that batching can speed up. The position is the middle of a usual reply."""
    program = program_for(trained.model, CONTEXT)
    assert program, "the C kernels are not built"
    lanes = [Lane(program) for _ in range(CLIENTS)]
    for _ in range(position):  # caches that were never written would all be one page of zeros
        program.step(dict.fromkeys(lanes, 0))

    def run(count: int) -> None:
        for lane in lanes:
            lane.position = position
        for _ in range(steps):
            program.step(dict.fromkeys(lanes[:count], 0))

    counts = (1, CLIENTS // 2, CLIENTS)
    alone, *batches = interleaved([partial(run, count) for count in counts], rounds=15, clock=time.process_time)
    cells = [f"`{name}`", f"{1e6 * median(alone) / steps:,.0f} µs"]
    for count, together in zip(counts[1:], batches, strict=True):
        cells += [f"{1e6 * median(together) / steps / count:,.0f} µs", f"{count * ratio(alone, together):.1f}×"]
    return cells


def main(names: Sequence[str] = MODELS) -> None:
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    models = {name: untrained(name, SETTINGS.get(name)) for name in names}
    headers = ["Model", "Prompt + reply", "One: tokens/s", "Against its twin", f"{CLIENTS}: tokens/s", "Against one"]
    headers += ["On CPU time", "Cores at work", "HTTP's share", "Clients' share"]
    print_table(
        f"Serving. The target is 3× for {CLIENTS} clients. The shares are of all the CPU time, with {CLIENTS} clients.",
        headers,
        (row for name, trained in models.items() for row in rows(name, trained)),
    )
    print_table(
        "The step for one token, on one core",
        ["Model", "Alone", f"Among {CLIENTS // 2}", "Gain", f"Among {CLIENTS}", "Gain"],
        (step_row(name, trained) for name, trained in models.items()),
    )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
