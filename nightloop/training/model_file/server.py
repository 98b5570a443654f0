"""The other side of `client.py`: imports model.py from the working folder, and does as it is asked."""

import json
import math
import os
import random
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from nightloop.config.recipe import Params, Recipe
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner, ModelError
from nightloop.training.model_file.loader import explain, load_build_function
from nightloop.training.warmup import warm_up

FILE = Path("model.py").resolve()
LONGEST_ERROR = 1000


class Server:
    """The methods that the client may call: these, and then those of the learner that `build` makes."""

    def set_up(self, threads: int, gpu: int | None, bf16: bool) -> None:
        precision = torch.bfloat16 if bf16 else torch.float32
        self._hardware = replace(Hardware.take(threads, gpu), precision=precision)
        warm_up(self._hardware)

    def pid(self) -> int:
        return os.getpid()

    def build(self, params: Params, seed: int, vocab_size: int) -> int:
        build = load_build_function(FILE)
        for seed_with in (random.seed, torch.manual_seed, np.random.seed):  # after the import, which may seed them too
            seed_with(seed % 2**32)
        model = build(vocab_size)
        if not isinstance(model, torch.nn.Module):
            raise ModelError(f"build must return a torch.nn.Module, and returned {type(model).__name__}")
        model.to(self._hardware.device)
        self._learner = LocalLearner.following(Recipe.from_params(params), model, self._hardware, vocab_size)
        return self._learner.parameters

    def __getattr__(self, method: str) -> Any:
        return getattr(self._learner, method)


def serve() -> None:
    # The pipes are moved out of the way of a model that prints, or asks for input.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    server = Server()
    while line := requests.readline():
        request = json.loads(line)
        inputs = []
        if "shape" in request:
            inputs.append(_read_ids(requests, request["shape"]))
        try:
            result = getattr(server, request["method"])(*inputs, **request["arguments"])
            reply = _encode(result)
        except (Exception, SystemExit) as error:
            reply = _line(explain(error, FILE)[:LONGEST_ERROR])
        replies.write(reply)
        replies.flush()


def _read_ids(requests: BinaryIO, shape: list[int]) -> torch.Tensor:
    content = requests.read(torch.int64.itemsize * math.prod(shape))
    return torch.frombuffer(bytearray(content), dtype=torch.int64).view(shape)


def _encode(result: torch.Tensor | float | None) -> bytes:
    if isinstance(result, torch.Tensor):
        return _line(0) + result.float().cpu().numpy().tobytes()
    return _line(float(result or 0))


def _line(value: float | str) -> bytes:
    return json.dumps(value).encode() + b"\n"


if __name__ == "__main__":
    serve()
