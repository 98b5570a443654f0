"""Tokens a second of `Generation`, which generate, chat and serve all use, beside transformers' `generate`.

python -m benchmarks.speed.generation [ANCHOR ...]
"""

import sys
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf

from benchmarks.bare_model import with_card
from benchmarks.timing import interleaved, print_table, ratio
from benchmarks.twins import TWINS, twin
from nightloop.api import Generation, Sampling
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.training.data.tokenizer import Codec, train_codec
from nightloop.training.decoding.reader import program_for
from nightloop.training.long.checkpoint import Trained

CONTEXT = 512
LENGTHS = {"Short": (16, 32), "Long": (256, 256)}
"""The tokens of a prompt and of its reply."""
MEASURED = (*TWINS, "recall", "recall-small", "nanochat", "rnn", "mt-lnn")
ROUNDS = 3


@cache
def manual() -> tuple[Codec, list[int]]:
    """A tokenizer of our manual, and the manual's ids."""
    text = "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    codec = train_codec([text], vocab_size=1024, chat=False)
    return codec, codec.encode(text[:10_000])


def untrained(name: str, setting: dict[str, Any] | None = None) -> Trained:
    """An anchor or another setting, with random weights, which are as fast as any."""
    torch.manual_seed(0)
    setting = setting or read_document(ANCHORS[name].path)
    model = build(parse(setting)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    codec, _ = manual()
    return with_card(name, model, codec, CONTEXT, setting)


def prompt_of(tokens: int) -> str:
    codec, ids = manual()
    return codec.tokenizer.decode(ids[: tokens - 1])  # and the mark that begins a document


def full_samplings(trained: Trained, prompt: str, tokens: int) -> Iterator[Sampling]:
    """The default sampling, with each seed whose text does not end early."""
    for seed in count():
        sampling = Sampling(max_tokens=tokens, seed=seed)
        generation = Generation.of_text(trained, prompt, sampling)
        "".join(generation)
        if generation.finish_reason == "length":
            yield sampling


def ours(trained: Trained, prompt: str, sampling: Sampling) -> str:
    return "".join(Generation.of_text(trained, prompt, sampling))


def theirs(model: hf.PreTrainedModel, prompt: str, sampling: Sampling) -> str:
    codec, _ = manual()
    ids = torch.tensor([[codec.marks["end"], *codec.encode(prompt)]])
    options = sampling.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"})
    [text] = model.generate(ids, do_sample=True, max_new_tokens=sampling.max_tokens, eos_token_id=None, **options)
    assert len(text) == ids.shape[1] + sampling.max_tokens
    return codec.tokenizer.decode(text.tolist())


def row(name: str) -> list[str]:
    trained = untrained(name)
    began = time.process_time()
    program_for(trained.model, CONTEXT)
    cells = [f"`{name}`", f"{time.process_time() - began:.2f} s"]
    peer = twin(name).eval() if name in TWINS else None
    for prompt_tokens, tokens in LENGTHS.values():
        prompt = prompt_of(prompt_tokens)
        sampling = next(full_samplings(trained, prompt, tokens))
        contestants = [partial(ours, trained, prompt, sampling)]
        if peer:
            contestants.append(partial(theirs, peer, prompt, sampling))
        own, *others = interleaved(contestants, ROUNDS, clock=time.process_time)
        cells += [f"{tokens / median(own):,.0f}", f"{ratio(others[0], own):.1f}×" if others else ""]
    return cells


def main(names: Sequence[str] = MEASURED) -> None:
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    headers = ["Anchor", "Recording"]
    for length in LENGTHS:
        headers += [f"{length}: tokens/s", "Against its twin"]
    print_table(
        "Generation, on one thread's CPU time. The target is 5× for llama, and 2× for all.", headers, map(row, names)
    )


if __name__ == "__main__":
    main(sys.argv[1:] or MEASURED)
