"""One trial from start to score, as a stream of events. It knows nothing of who runs it."""

import math
import time
from collections.abc import Iterator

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
from nightloop.training.watch import Watch

HEARTBEAT_SECONDS = 0.5
LARGEST_WEIGHT = 1000
DIVERGED = 3
"""A loss of this many times a uniform guess's is divergence, even while it is finite."""


def training_bytes(setting: Setting, batch: int, context: int) -> int:
    """An estimate: weights, gradients, two moments and a working copy, and the activations, all as fp32."""
    estimate = size(setting, context)
    return 4 * (5 * estimate.parameters + batch * context * estimate.activations)


def run_trial(job: Job, hardware: Hardware) -> Iterator[Progress | Outcome]:
    """Progress while it lives, then one Outcome. What is not clearly the candidate's own fault is raised."""
    spoke = time.monotonic()
    try:
        for event in _events(job, hardware):
            if isinstance(event, Outcome) or event.point or time.monotonic() - spoke > HEARTBEAT_SECONDS:
                spoke = time.monotonic()
                yield event
    except (MemoryError, RuntimeError) as error:
        message = str(error).strip().partition("\n")[0][:300]
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in message:
            raise
        yield Outcome(State.FAILED, reason=f"out of memory: {message}")


def _events(job: Job, hardware: Hardware) -> Iterator[Progress | Outcome]:
    setting, recipe, corpus = parse(job.setting), Recipe.from_params(job.params), Corpus(job.corpus)
    needed = training_bytes(setting, recipe.batch, job.protocol.window - 1)
    if needed > (allowed := hardware.memory(job.memory)):
        reason = f"too large: training needs about {needed / 1e9:,.1f} GB, and a worker has {allowed / 1e9:,.1f} GB"
        yield Outcome(State.REJECTED, reason=reason)
        return

    torch.manual_seed(job.seed)
    model = build(setting).to(hardware.device)
    optimizers = make_optimizers(model, recipe, hardware.precision)
    worst_loss = DIVERGED * math.log(corpus.vocab_size)
    watch = Watch(job.budget.seconds, job.cpu_share, hardware.slowdown) if job.budget.seconds else None
    disturbance = None
    for point in train(model, optimizers, corpus.tokens("train"), job.protocol, recipe, job.budget, job.seed, hardware):
        yield Progress("training", point)
        if watch and (disturbance := disturbance or watch.disturbance()) and job.may_rerun:
            yield Outcome(State.FAILED, reason=disturbance, machine_fault=True)
            return
        settled = point and job.budget.used(point.tokens, point.seconds) > 0.25  # an early spike may yet pass
        if point and not point.loss < (worst_loss if settled else math.inf):
            yield Outcome(State.FAILED, reason=f"diverged: loss {point.loss:.3g} after {point.tokens:,} tokens")
            return

    # Activations that overflow can be normalised to zero, and then every loss is a calm, uniform guess.
    if not (largest := torch.nn.utils.get_total_norm(model.parameters(), math.inf).item()) < LARGEST_WEIGHT:
        yield Outcome(State.FAILED, reason=f"diverged: a weight has grown to {largest:.3g}")
        return

    score = math.nan
    for score in running_score(model.eval(), corpus, job.protocol, hardware, recipe.batch, job.split):  # noqa: B007
        yield Progress("scoring")
    targets = corpus.scored_windows(job.split, job.protocol)[:, job.protocol.prefix :]
    if score < corpus.bits_per_byte(worst_loss * targets.size, targets):
        yield Outcome(State.DONE, score=score, reason=disturbance)
    else:
        yield Outcome(State.FAILED, reason=f"diverged: {score:.3g} bits per byte on the {job.split} windows")
