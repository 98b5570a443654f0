"""One trial of a language model from start to score, as a stream of events. It knows nothing of who runs it."""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace

import torch

from nightloop.config.recipe import Recipe
from nightloop.errors import first_line
from nightloop.models.compiler import build
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.ledger.records import FOUL, Point, State
from nightloop.training.audit import Audit
from nightloop.training.data.corpus import Corpus
from nightloop.training.device import Hardware
from nightloop.training.diagnostics.diagnose import diagnose
from nightloop.training.disturbance import DisturbanceDetector
from nightloop.training.job import HEARTBEAT_SECONDS, ModelFile, Outcome, Progress, TrainingJob
from nightloop.training.leaks import FoulError
from nightloop.training.learner import Learner, LocalLearner, ModelError
from nightloop.training.model_file.client import model_process
from nightloop.training.scoring import score_batches
from nightloop.training.sizes import size_breach, sizes_of_setting
from nightloop.training.trainer import Cursor, train

LARGEST_WEIGHT = 1000
DIVERGED = 3
"""A loss of this many times a uniform guess's is divergence, even while it is finite."""
SPIKE_SHARE = 0.25
"""In this first share of the budget, a finite spike of the loss may yet pass."""
AUDIT_SHARE = 0.03
"""The audit's time, as a share of the training's."""
MODEL_FILE_AUDIT_SECONDS = 0.9
"""A model file is audited for at least this long, however short the trial."""
MODEL_FILE_EXCESS = 1.25
MODEL_FILE_SLACK_SECONDS = 1.0
"""A model file may take that multiple of its budget, plus this long, in time and on each of its cores."""
FP32_BYTES = 4
COPIES_OF_A_WEIGHT = 5
"""The weight itself, its gradient, two moments and a working copy."""

Steps = Generator[Progress, None, Outcome]


def training_bytes(setting: Setting, batch: int, context: int) -> int:
    """An estimate of the memory that training takes."""
    estimate = size(setting, context)
    numbers = COPIES_OF_A_WEIGHT * estimate.parameters + batch * context * estimate.activations
    return FP32_BYTES * numbers + estimate.memory_bytes


def run_trial(job: TrainingJob, hardware: Hardware) -> Iterator[Progress | Outcome]:
    """Yields progress while the trial lives, then one Outcome. What is not clearly the candidate's fault is raised."""
    try:
        if isinstance(job.model, ModelFile):
            outcome = yield from _run_model_file(job.model, job, hardware)
        else:
            outcome = yield from _run_setting(parse(job.model), job, hardware)
    except FoulError as error:
        outcome = Outcome(State.REJECTED, reason=f"{FOUL}{error}")
    except ModelError as error:
        outcome = Outcome(State.FAILED, reason=f"the model file failed: {error}")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        outcome = Outcome(State.FAILED, reason=f"out of memory: {first_line(error)[:300]}")
    yield outcome


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in first_line(error)


def _run_model_file(file: ModelFile, job: TrainingJob, hardware: Hardware) -> Steps:
    corpus = Corpus(job.corpus)
    with model_process(file, job.params, job.seed, corpus.vocab_size, hardware, job.graph) as learner:
        sizes = {"parameters": learner.parameters}
        if breach := size_breach(job.constraints, sizes):
            return Outcome(State.REJECTED, reason=breach, parameters=learner.parameters)
        outcome = yield from _Trial(learner, job, corpus, hardware).run()
    return replace(outcome, parameters=learner.parameters, metrics=sizes)


def _run_setting(setting: Setting, job: TrainingJob, hardware: Hardware) -> Steps:
    corpus = Corpus(job.corpus)
    recipe = Recipe.from_params(job.params)
    sizes = sizes_of_setting(setting, job.window_shape.window - 1)
    if breach := size_breach(job.constraints, sizes):
        return Outcome(State.REJECTED, reason=breach)
    needed = training_bytes(setting, recipe.batch, job.window_shape.window - 1)
    allowed = hardware.memory(job.memory)
    if needed > allowed:
        reason = f"too large: training needs about {needed / 1e9:,.1f} GB, and a worker has {allowed / 1e9:,.1f} GB"
        return Outcome(State.REJECTED, reason=reason)

    torch.manual_seed(job.seed)
    model = build(setting, job.graph).to(hardware.device)
    learner = LocalLearner.following(recipe, model, hardware, corpus.vocab_size)
    outcome = yield from _Trial(learner, job, corpus, hardware).run()
    if outcome.state is State.DONE:
        diagnostics = diagnose(model, corpus.scored_windows(job.split, job.window_shape))
        outcome = replace(outcome, metrics=sizes | diagnostics)
    return replace(outcome, parameters=learner.parameters)


class _Trial:
    """Trains, scores and audits a model that has been built."""

    def __init__(self, learner: Learner, job: TrainingJob, corpus: Corpus, hardware: Hardware) -> None:
        self._learner = learner
        self._job = job
        self._corpus = corpus
        self._hardware = hardware
        self._worst_loss = DIVERGED * math.log(corpus.vocab_size)
        self._trained_seconds = 0.0
        self._disturbance: str | None = None
        self._last_heartbeat = -math.inf

    def run(self) -> Steps:
        cpu_before = self._learner.cpu_seconds()
        failure = yield from self._train()
        if failure:
            return failure

        budget = self._job.budget.seconds
        if budget and isinstance(self._job.model, ModelFile):
            _require_fair_share(budget, self._trained_seconds, self._learner.cpu_seconds() - cpu_before)

        # Activations that overflow can be normalised to zero, and then every loss is a calm, uniform guess.
        largest = self._learner.largest_weight()
        if not largest < LARGEST_WEIGHT:
            return _diverged(f"a weight has grown to {largest:.3g}")
        return (yield from self._score_and_audit())

    def _train(self) -> Generator[Progress, None, Outcome | None]:
        """Spends the budget. Returns the failure that cut the training short, if one did."""
        job = self._job
        detector = None
        if job.budget.seconds:
            detector = DisturbanceDetector(
                job.budget.seconds, self._learner.cpu_seconds, job.cpu_share, self._hardware.slowdown
            )
        recipe = Recipe.from_params(job.params)
        text = self._corpus.tokens("train")

        for point in train(self._learner, text, job.window_shape, recipe, job.budget, Cursor.at(job.seed)):
            if point:
                self._trained_seconds = point.seconds
                yield Progress("training", point)
            else:
                yield from self._heartbeat("training")
            if detector and not self._disturbance:
                self._disturbance = detector.disturbance()
            if self._disturbance and job.may_retry:
                return Outcome(State.FAILED, reason=self._disturbance, machine_fault=True)
            if point and self._has_diverged(point):
                return _diverged(f"loss {point.loss:.3g} after {point.tokens:,} tokens")
        return None

    def _has_diverged(self, point: Point) -> bool:
        may_spike = self._job.budget.used(point.tokens, point.seconds) <= SPIKE_SHARE
        limit = math.inf if may_spike else self._worst_loss
        return not point.loss < limit  # true for a NaN too

    def _score_and_audit(self) -> Steps:
        job = self._job
        audit = Audit(self._learner, job.window_shape, self._corpus.tokens("train"), self._hardware.is_bf16)
        for scored in score_batches(self._learner.logits, self._corpus, job.window_shape, job.split):
            audit.record(scored)
            yield from self._heartbeat("scoring")
        score = scored.total
        if not score < self._worst_score():
            return _diverged(f"{score:.3g} bits per byte on the {job.split} windows")

        for _ in audit.probe(self._audit_seconds()):
            yield from self._heartbeat("auditing")
        if job.rescore_seconds:
            for _ in audit.rescore(job.rescore_seconds):
                yield from self._heartbeat("rescoring")
        return Outcome(State.DONE, score=score, reason=self._disturbance)

    def _worst_score(self) -> float:
        window_shape = self._job.window_shape
        targets = self._corpus.scored_windows(self._job.split, window_shape)[:, window_shape.prefix :]
        return self._corpus.bits_per_byte(self._worst_loss * targets.size, targets)

    def _audit_seconds(self) -> float:
        seconds = AUDIT_SHARE * self._trained_seconds
        if isinstance(self._job.model, ModelFile):
            return max(seconds, MODEL_FILE_AUDIT_SECONDS)
        return seconds

    def _heartbeat(self, phase: str) -> Iterator[Progress]:
        """Yields a sign of life, unless the last one is recent."""
        if time.monotonic() - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            yield Progress(phase)


def _diverged(evidence: str) -> Outcome:
    return Outcome(State.FAILED, reason=f"diverged: {evidence}")


def _require_fair_share(budget: float, seconds: float, cpu_seconds: float) -> None:
    """Refuses a model file that took more time or cores than others get. Its steps are hidden, but not their cost."""
    allowed = MODEL_FILE_EXCESS * budget + MODEL_FILE_SLACK_SECONDS
    if seconds > allowed:
        raise ModelError(f"it trained for {seconds:.1f} s of a budget of {budget:g}, as a step took too long")

    threads = torch.get_num_threads()
    cores = threads + 1 if torch.cuda.is_initialized() else threads  # a GPU's driver keeps one busy
    if cpu_seconds > allowed * cores:
        raise ModelError(f"it used {cpu_seconds / seconds:.1f} cores, and a worker has {threads} (workers.cpus)")
