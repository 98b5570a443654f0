"""A long training. Its whole state is in `last.safetensors`, so one that was stopped goes on as if it had not been."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nightloop.config.fields import Section
from nightloop.errors import NightloopError
from nightloop.runs.ledger.records import Point
from nightloop.training.data.corpus import Corpus, WindowShape
from nightloop.training.device import Hardware
from nightloop.training.diagnostics.diagnose import diagnose
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.long import checkpoint
from nightloop.training.long.checkpoint import BEST, LAST, TRAINING, Trained
from nightloop.training.long.cycles import SHORTEST_SHARE, Cycle, CycleBudget, has_stalled
from nightloop.training.long.evaluation import evaluate, scored_windows
from nightloop.training.long.generation import Generation, Sampling, prompt_ids
from nightloop.training.optimizer import BETA2, make_optimizers
from nightloop.training.tables import add_dropout
from nightloop.training.trainer import Cursor, rate_factor, train

SAVE_SECONDS = 300
POINTS = 1000
"""How many points the loss curve has in a cycle."""
COSINE_BETA2 = 0.95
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
    floor: Annotated[float, Field(ge=0, le=1)] | None = None
    """If given, a cosine that ends at this share of the peak replaces the recipe's cooldown."""
    decay_all: bool = False
    validations: Annotated[int, Field(ge=1, le=POINTS)] = 10
    validation_tokens: Annotated[int, Field(ge=1)] = 16384

    @property
    def beta2(self) -> float:
        """AdamW's second momentum: a trial's, or the one that is usual with a cosine."""
        return BETA2 if self.floor is None else COSINE_BETA2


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
    """How many the present cycle has had."""
    finished: bool = False
    cycles: list[dict[str, float]] = field(default_factory=list)
    """The `tokens`, the `seconds` and the validation `loss` at the end of each cycle so far."""

    @property
    def has_stalled(self) -> bool:
        return has_stalled([cycle["loss"] for cycle in self.cycles])


@dataclass(frozen=True, kw_only=True)
class TrainProgress:
    """What one step added to the record."""

    share: float
    """How much of the budget is used."""
    point: Point | None
    validation: dict[str, Any] | None
    begins_cycle: bool
    """Whether the next step is the first of a new cycle."""


class TrainingRun:
    """Trains the model of one folder, from its last checkpoint if it has one."""

    def __init__(
        self,
        folder: Path,
        trained: Trained,
        corpus: Corpus,
        cycles: Sequence[Cycle],
        options: TrainOptions,
        hardware: Hardware,
        room: int,
    ) -> None:
        """`room` is the most windows that fit into memory at once. A larger batch takes several passes."""
        self.folder = folder
        self.trained = trained
        self.cycles = cycles
        self.record = TrainRecord()
        self.budget = TrialBudget(seconds=options.seconds, tokens=options.tokens)
        self.cursor = Cursor.at(options.seed)
        self._corpus = corpus
        self._options = options
        self._hardware = hardware
        self._room = room
        self._model: nn.Module = trained.model.to(hardware.device)
        self._dropout_hooks: list[RemovableHandle] = []
        if (folder / LAST).exists():
            self._restore()
        else:
            self._take_up_recipe()

    def run(self, stopping: Callable[[], bool], prompt: str = "", compiled: bool = False) -> Iterator[TrainProgress]:
        """Trains until it is finished or `stopping` says so, and yields after every step."""
        while not self.record.finished:
            learner = self._learner(compiled)
            budget = self._cycle_budget()
            saved_at = time.monotonic()
            for point in self._steps(learner, budget):
                stop = stopping()
                if point:
                    self._note_point(point)
                validation = self._validate(prompt) if self._take_validation_turn(budget) else None
                if validation and self.cursor.finished:
                    self._end_cycle(validation["validation_loss"])

                if validation or stop or time.monotonic() - saved_at > SAVE_SECONDS:
                    self._require_finite(learner.largest_weight())
                    self._save()
                    saved_at = time.monotonic()
                begins_cycle = self.cursor.finished and not self.record.finished
                yield TrainProgress(share=self.share, point=point, validation=validation, begins_cycle=begins_cycle)
                if stop:
                    return
            self.cursor.finished = False

    @property
    def passes(self) -> float:
        """How often it has gone through the training text."""
        return self.cursor.tokens / self._corpus.count("train")

    @property
    def share(self) -> float:
        """How much of the budget is used."""
        return self.budget.used(self.cursor.tokens, self.cursor.seconds)

    @property
    def cycle(self) -> Cycle:
        """The cycle that is under way, or the last one of a finished training."""
        ended = len(self.record.cycles)
        return self.cycles[max(0, ended - 1) if self.record.finished else ended]

    @property
    def _step_windows(self) -> int:
        return self.cycle.recipe.batch * self._options.accumulate

    def _take_up_recipe(self) -> None:
        """Gives the model the dropout of the present cycle, and fresh optimizers."""
        recipe = self.cycle.recipe
        vocab_size = self.trained.card.vocab_size
        for hook in self._dropout_hooks:
            hook.remove()
        self._dropout_hooks = add_dropout(self._model, recipe.dropout, vocab_size)
        self._optimizers = make_optimizers(
            self._model,
            recipe,
            self._hardware.precision,
            vocab_size,
            beta2=self._options.beta2,
            decay_all=self._options.decay_all,
        )

    def _learner(self, compiled: bool) -> LocalLearner:
        batch = self.cycle.recipe.batch
        pass_windows = max(size for size in range(1, min(batch, self._room) + 1) if batch % size == 0)
        learner = LocalLearner(
            self._model,
            self._optimizers,
            self._hardware,
            self.trained.card.vocab_size,
            passes=self._step_windows // pass_windows,
            clip=self._options.clip,
        )
        if compiled:
            learner.compile()
        return learner

    def _cycle_budget(self) -> CycleBudget:
        start = self.record.cycles[-1] if self.record.cycles else {"tokens": 0, "seconds": 0}
        return CycleBudget(
            tokens=self.cycle.end,
            seconds=self.budget.seconds,
            first_token=int(start["tokens"]),
            first_second=start["seconds"],
        )

    def _steps(self, learner: LocalLearner, budget: CycleBudget) -> Iterator[Point | None]:
        every_position = WindowShape(prefix=1, output=self.trained.card.context, score_tokens=0)
        return train(
            learner,
            self._corpus.tokens("train"),
            every_position,
            self.cycle.recipe.model_copy(update={"batch": self._step_windows}),
            budget,
            self.cursor,
            schedule=self._rate,
            points=POINTS,
        )

    def _rate(self, progress: float) -> float:
        if self._options.floor is None:
            return rate_factor(progress, self.cycle.recipe)
        return cosine(progress, self.cycle.recipe.warmup, self._options.floor)

    def _take_validation_turn(self, budget: CycleBudget) -> bool:
        """Whether a validation is due after this step. If so, it is counted."""
        share = budget.used(self.cursor.tokens, self.cursor.seconds)
        due = int(share * self._options.validations)
        is_due = self.cursor.finished or (share < 1 and due > self.record.validations)
        if is_due:
            self.record.validations = due
        return is_due

    def _end_cycle(self, loss: float) -> None:
        """Records the end of a cycle, and makes ready for the next if that is worth its while."""
        ended = self._cycle_budget()
        share_taken = self.share - self.budget.used(ended.first_token, ended.first_second)
        record = self.record
        record.cycles.append({"tokens": self.cursor.tokens, "seconds": self.cursor.seconds, "loss": loss})
        record.validations = 0

        is_last = len(record.cycles) == len(self.cycles)
        too_little_left = 1 - self.share <= SHORTEST_SHARE * share_taken
        record.finished = is_last or too_little_left or record.has_stalled
        if not record.finished:
            self._take_up_recipe()

    def _note_point(self, point: Point) -> None:
        self._require_finite(point.loss)
        self._note(loss=point.loss, rate=self.cursor.rate, tokens_per_second=self.cursor.tokens / point.seconds)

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
        stream = self._corpus.tokens("validation")
        windows = scored_windows(stream, card.context, self._options.validation_tokens, card.context)
        self._model.eval()
        with self._hardware.autocast():
            score = evaluate(trained, windows, chunk=card.context)
        self._require_finite(score.loss)
        diagnostics = diagnose(trained.model, [window.tokens for window in windows]) if card.setting else {}
        preview = prompt + "".join(Generation(trained, prompt_ids(trained, prompt), PREVIEW))
        self._model.train()

        figures = {"validation_loss": score.loss, "perplexity": score.perplexity, "bits_per_byte": score.bits_per_byte}
        if score.loss < self.record.best:
            self.record.best = score.loss
            metadata = {"tokens": self.cursor.tokens, **figures}
            checkpoint.save(self.folder / BEST, card, checkpoint.weights_of(self._model), metadata)
        return self._note(**diagnostics, **figures, preview=preview)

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
        self.record = TrainRecord(**saved.metadata["record"])
        self._take_up_recipe()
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
