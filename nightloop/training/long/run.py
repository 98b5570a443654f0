"""A long training. Its whole state is in `last.safetensors`, so one that was stopped goes on as if it had not been."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from nightloop.config.fields import Section
from nightloop.config.recipe import Recipe
from nightloop.errors import NightloopError
from nightloop.runs.ledger.records import Point
from nightloop.training.data.corpus import Corpus, WindowShape
from nightloop.training.device import Hardware
from nightloop.training.diagnostics.diagnose import diagnose
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.long import checkpoint
from nightloop.training.long.checkpoint import BEST, LAST, TRAINING, Trained
from nightloop.training.long.evaluation import evaluate, evaluation_windows
from nightloop.training.long.generation import Generation, Sampling, prompt_ids
from nightloop.training.optimizer import make_optimizers
from nightloop.training.tables import add_dropout
from nightloop.training.trainer import Cursor, train

SAVE_SECONDS = 300
POINTS = 1000
"""How many points the loss curve has."""
PREVIEW = Sampling(max_tokens=48, seed=0)
CPU_RANDOM_STATE = f"{TRAINING}random/cpu"
GPU_RANDOM_STATE = f"{TRAINING}random/cuda"
"""Dropout draws from these."""


class TrainOptions(Section):
    """What a long training's result depends on, beside the recipe."""

    tokens: int | None = None
    seconds: float | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    accumulate: Annotated[int, Field(ge=1, le=2**16)] = 1
    clip: Annotated[float, Field(gt=0)] = 1.0
    floor: Annotated[float, Field(ge=0, le=1)] = 0.1
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    decay_all: bool = False
    validations: Annotated[int, Field(ge=1, le=POINTS)] = 10
    validation_tokens: Annotated[int, Field(ge=1)] = 16384


def cosine(progress: float, warmup: float, floor: float) -> float:
    """The share of the peak rate: a line up to 1 over the warm-up, and then half a cosine down to `floor`."""
    if progress < warmup or warmup == 1:
        return progress / warmup
    angle = math.pi * (progress - warmup) / (1 - warmup)
    return floor + (1 - floor) * (1 + math.cos(angle)) / 2


@dataclass
class TrainRecord:
    """What a training has shown so far. It is stored in the checkpoint under these field names."""

    entries: list[dict[str, Any]] = field(default_factory=list)
    """Each has `tokens` and `time`, and then the figures of a point of the curve or of a validation."""
    best: float = math.inf
    """The lowest validation loss."""
    validations: int = 0
    finished: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainProgress:
    """What one step added to the record."""

    share: float
    """How much of the budget is used."""
    point: Point | None
    validation: dict[str, Any] | None


class TrainingRun:
    """Trains the model of one folder, from its last checkpoint if it has one."""

    def __init__(
        self, folder: Path, trained: Trained, corpus: Corpus, recipe: Recipe, options: TrainOptions, hardware: Hardware
    ) -> None:
        self.folder = folder
        self.trained = trained
        self.record = TrainRecord()
        self.budget = TrialBudget(seconds=options.seconds, tokens=options.tokens)
        self.cursor = Cursor.at(options.seed)
        self._corpus = corpus
        self._recipe = recipe
        self._options = options
        self._hardware = hardware
        self._model: nn.Module = trained.model.to(hardware.device)
        add_dropout(self._model, recipe.dropout, trained.card.vocab_size)
        self._optimizers = make_optimizers(
            self._model,
            recipe,
            hardware.precision,
            trained.card.vocab_size,
            beta2=options.beta2,
            decay_all=options.decay_all,
        )
        if (folder / LAST).exists():
            self._restore()

    def run(self, stopping: Callable[[], bool], prompt: str = "", compiled: bool = False) -> Iterator[TrainProgress]:
        """Trains until the budget is spent or `stopping` says so, and yields after every step."""
        if self.record.finished:
            return
        learner = LocalLearner(
            self._model,
            self._optimizers,
            self._hardware,
            self.trained.card.vocab_size,
            passes=self._options.accumulate,
            clip=self._options.clip,
        )
        if compiled:
            learner.compile()

        saved_at = time.monotonic()
        for point in self._steps(learner):
            self.record.finished = self.cursor.finished
            stop = stopping()
            if point:
                self._require_finite(point.loss)
                self._note(loss=point.loss, rate=self.cursor.rate, tokens_per_second=self.cursor.tokens / point.seconds)

            share = self.budget.used(self.cursor.tokens, self.cursor.seconds)
            validations_due = int(share * self._options.validations)
            validation = None
            if self.cursor.finished or (share < 1 and validations_due > self.record.validations):
                self.record.validations = validations_due
                validation = self._validate(prompt)

            if validation or stop or time.monotonic() - saved_at > SAVE_SECONDS:
                self._require_finite(learner.largest_weight())
                self._save()
                saved_at = time.monotonic()
            yield TrainProgress(share=share, point=point, validation=validation)
            if stop:
                return

    @property
    def passes(self) -> float:
        """How often it has gone through the training text."""
        return self.cursor.tokens / self._corpus.count("train")

    @property
    def _step_windows(self) -> int:
        return self._recipe.batch * self._options.accumulate

    def _steps(self, learner: LocalLearner) -> Iterator[Point | None]:
        every_position = WindowShape(prefix=1, output=self.trained.card.context, score_tokens=0)
        return train(
            learner,
            self._corpus.tokens("train"),
            every_position,
            self._recipe.model_copy(update={"batch": self._step_windows}),
            self.budget,
            self.cursor,
            schedule=lambda progress: cosine(progress, self._recipe.warmup, self._options.floor),
            points=POINTS,
        )

    def _require_finite(self, figure: float) -> None:
        if not math.isfinite(figure):
            raise NightloopError(
                f"The training has diverged after {self.cursor.tokens:,} tokens. "
                "What was saved before is untouched. Try a lower --lr, in another folder."
            )

    def _note(self, **figures: Any) -> dict[str, Any]:
        entry = {"tokens": self.cursor.tokens, "time": time.time(), **figures}
        self.record.entries.append(entry)
        return entry

    def _validate(self, prompt: str) -> dict[str, Any]:
        """Scores the validation text, and keeps the weights if they are the best so far."""
        trained = self.trained
        card = trained.card
        windows = evaluation_windows(self._corpus.tokens("validation"), card.context, self._options.validation_tokens)
        self._model.eval()
        with self._hardware.autocast():
            score = evaluate(trained, windows, chunk=card.context)
        self._require_finite(score.loss)
        diagnostics = diagnose(trained.model, windows) if card.setting else {}
        preview = prompt + "".join(Generation(trained, prompt_ids(trained, prompt), PREVIEW))
        self._model.train()

        if score.loss < self.record.best:
            self.record.best = score.loss
            metadata = {"tokens": self.cursor.tokens, "validation_loss": score.loss}
            checkpoint.save(self.folder / BEST, card, checkpoint.weights_of(self._model), metadata)
        return self._note(
            **diagnostics,
            validation_loss=score.loss,
            perplexity=score.perplexity,
            bits_per_byte=score.bits_per_byte,
            preview=preview,
        )

    def _optimizer_states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each weight's state, with the prefix of its tensors' names in the checkpoint."""
        for number, optimizer in enumerate(self._optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for place, weight in enumerate(weights):
                yield f"{TRAINING}{number}/{place}/", optimizer.state.setdefault(weight, {})

    def _save(self) -> None:
        tensors = checkpoint.weights_of(self._model)
        tensors[CPU_RANDOM_STATE] = torch.get_rng_state()
        if self._hardware.device.type == "cuda":
            tensors[GPU_RANDOM_STATE] = torch.cuda.get_rng_state()
        for prefix, state in self._optimizer_states():
            tensors |= {prefix + name: tensor for name, tensor in state.items()}
        metadata = {
            "steps": self.cursor.steps,
            "tokens": self.cursor.tokens,
            "seconds": self.cursor.seconds,
            "rng": self.cursor.rng.bit_generator.state,
            "record": vars(self.record),
        }
        checkpoint.save(self.folder / LAST, self.trained.card, tensors, metadata)

    def _restore(self) -> None:
        path = self.folder / LAST
        saved = checkpoint.read(path, self.trained.card, whole=True)
        checkpoint.put_weights(self._model, saved.tensors, path)
        for prefix, state in self._optimizer_states():
            for key, tensor in saved.tensors.items():
                if key.startswith(prefix):
                    state[key.removeprefix(prefix)] = tensor.to(self._hardware.device, copy=True)
        torch.set_rng_state(saved.tensors[CPU_RANDOM_STATE])
        if self._hardware.device.type == "cuda" and GPU_RANDOM_STATE in saved.tensors:
            torch.cuda.set_rng_state(saved.tensors[GPU_RANDOM_STATE])

        rng = np.random.default_rng()
        rng.bit_generator.state = saved.metadata["rng"]
        steps = saved.metadata["steps"]
        # A checkpoint that does not count its tokens had whole windows in every step.
        tokens = saved.metadata.get("tokens", steps * self._step_windows * self.trained.card.context)
        self.cursor = Cursor(
            seed=self._options.seed, rng=rng, steps=steps, tokens=tokens, seconds=saved.metadata["seconds"]
        )
        self.record = TrainRecord(**saved.metadata["record"])
