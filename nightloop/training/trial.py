"""One trial from start to score, as a stream of events. It knows nothing of who runs it."""

import math
import time
from collections.abc import Generator, Iterator

import torch

from nightloop.models.compiler import build
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.recipe import Recipe
from nightloop.runs.records import State
from nightloop.training.data.corpus import Corpus
from nightloop.training.hardware import Hardware
from nightloop.training.job import Job, Outcome, Progress
from nightloop.training.optimizer import make_optimizers
from nightloop.training.scoring import running_score
from nightloop.training.trainer import train

HEARTBEAT_SECONDS = 0.5
DIVERGED = 3
"""A loss of this many times a uniform guess's is divergence, even while it is finite."""


def training_bytes(setting: Setting, batch: int, context: int) -> int:
    """An estimate: weights, gradients, two moments and a working copy, and the activations, all as fp32."""
    estimate = size(setting, context)
    return 4 * (5 * estimate.parameters + batch * context * estimate.activations)


def run_trial(job: Job, hardware: Hardware) -> Iterator[Progress | Outcome]:
    """Progress at least every few steps, then one Outcome. Only the machine's own faults are raised."""
    setting, recipe, corpus = parse(job.setting), Recipe.from_params(job.params), Corpus(job.corpus)
    needed, allowed = (training_bytes(setting, recipe.batch, job.protocol.window - 1), hardware.memory(job.memory))
    if needed > allowed:
        reason = f"too large: training needs about {needed / 1e9:,.1f} GB, and a worker has {allowed / 1e9:,.1f} GB"
        yield Outcome(State.REJECTED, reason=reason)
        return
    try:
        outcome = yield from _train_and_score(setting, recipe, corpus, job, hardware)
    except (MemoryError, RuntimeError, ValueError, ArithmeticError) as error:
        message = str(error).strip().partition("\n")[0][:300]
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in message
        outcome = Outcome(State.FAILED, reason=f"{'out of memory' if exhausted else type(error).__name__}: {message}")
    yield outcome


def _train_and_score(
    setting: Setting, recipe: Recipe, corpus: Corpus, job: Job, hardware: Hardware
) -> Generator[Progress, None, Outcome]:
    torch.manual_seed(job.seed)
    model = build(setting).to(hardware.device)
    optimizers = make_optimizers(model, recipe, hardware.precision)
    worst_loss = DIVERGED * math.log(corpus.vocab_size)
    spoke = time.monotonic()

    stream = corpus.tokens("train")
    for point in train(model, optimizers, stream, job.protocol, recipe, job.budget, job.seed, hardware):
        if point or time.monotonic() - spoke > HEARTBEAT_SECONDS:
            spoke = time.monotonic()
            yield Progress("training", point)
        settled = point and job.budget.used(point.tokens, point.seconds) > 0.25  # an early spike may yet pass
        if point and not point.loss < (worst_loss if settled else math.inf):
            return Outcome(State.FAILED, reason=f"diverged: loss {point.loss:.3g} after {point.tokens:,} tokens")

    model.eval()
    for score in running_score(model, corpus, job.protocol, hardware, recipe.batch):  # noqa: B007
        if time.monotonic() - spoke > HEARTBEAT_SECONDS:
            spoke = time.monotonic()
            yield Progress("scoring")
    targets = corpus.scored_windows("validation", job.protocol)[:, job.protocol.prefix :]
    if not score < corpus.bits_per_byte(worst_loss * targets.size, targets):
        return Outcome(State.FAILED, reason=f"diverged: {score:.3g} bits per byte on the validation windows")
    return Outcome(State.DONE, score=score)
