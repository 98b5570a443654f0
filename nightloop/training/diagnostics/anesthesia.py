"""MT-LNN's anesthesia test. Φ̂ estimates the total correlation of the hidden state; it measures no consciousness."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any, Self

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform
from scipy.special import digamma
from torch import Tensor, nn

from nightloop.errors import InputError
from nightloop.models.fields import MAX_WIDTH
from nightloop.models.modules.coherence import Coherence
from nightloop.models.modules.liquid import Liquid
from nightloop.models.modules.loops import Sublayer
from nightloop.training.data.corpus import Tokens, windows_at
from nightloop.training.long.checkpoint import Trained

NO_DOSE = 1
FULL_DOSE = 10
MOST_DOSES = 100
NEIGHBOUR = 3
PARTS = 4
MOST_SAMPLES = 2048
MOST_BATCHES = 1000


@dataclass(frozen=True, kw_only=True)
class AnesthesiaTest:
    """How the test is run. The defaults are the specification's."""

    kappas: tuple[float, ...] = (1, 2, 5, 10)
    """The doses. No anesthesia is always among them, and the largest is judged."""
    delta: float = 0.7
    """The test is passed if the largest dose takes this share of Φ̂ away."""
    parts: int = PARTS
    neighbour: int = NEIGHBOUR
    """The entropy is estimated from the distance to this nearest neighbour."""
    samples: int = 512
    batches: int = 10

    def __post_init__(self) -> None:
        if not all(NO_DOSE <= kappa <= FULL_DOSE for kappa in self.kappas) or not 1 < len(self.doses) <= MOST_DOSES:
            raise InputError(
                f"--kappas takes up to {MOST_DOSES} doses from {NO_DOSE} to {FULL_DOSE}, "
                f"and one of them must be above {NO_DOSE}."
            )
        if not 0 < self.delta <= 1:
            raise InputError(f"--delta is a share above 0 and up to 1, such as 0.7, and not {self.delta:g}.")
        _require_within("--phi-parts", self.parts, 2, MAX_WIDTH)
        _require_within("--phi-neighbour", self.neighbour, 1, MOST_SAMPLES - 2)
        _require_within("--phi-samples", self.samples, self.neighbour + 2, MOST_SAMPLES)
        _require_within("--phi-batches", self.batches, 2, MOST_BATCHES)  # a standard error needs two

    @property
    def doses(self) -> list[float]:
        return sorted({NO_DOSE, *self.kappas})


def _require_within(option: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{option} is from {low:,} to {high:,}, and not {value:,}.")


class Anesthesia:
    """Damps the liquid layers' states and outputs, and the coherence layer's effect. No weight changes."""

    def __init__(self) -> None:
        self.level = 0.0
        self._liquids: list[tuple[Liquid, float]] = []
        self._hooks: list[Any] = []

    def attach_to(self, model: nn.Module) -> Self:
        for module in model.modules():
            if isinstance(module, Liquid):
                self._liquids.append((module, module.anesthesia))
            elif isinstance(module, Sublayer) and isinstance(module.branch, Coherence):
                self._hooks.append(module.register_forward_hook(self._soften))
        if not (self._liquids or self._hooks):
            raise InputError("This model has no mt_lnn layer and no coherence, so anesthesia would do nothing to it.")
        return self.set(self.level)

    def set(self, level: float) -> Self:
        if not 0 <= level <= 1:
            raise InputError(f"A level of anesthesia is from 0 to 1, not {level}.")
        self.level = level
        for liquid, _ in self._liquids:
            liquid.anesthesia = level
        return self

    def detach(self) -> None:
        for liquid, before in self._liquids:
            liquid.anesthesia = before
        for hook in self._hooks:
            hook.remove()
        self._liquids = []
        self._hooks = []

    def _soften(self, layer: nn.Module, inputs: Any, outputs: Any) -> Any:
        """Moves a coherence layer's output back towards its input."""
        hidden, state = outputs
        return hidden.lerp(inputs[0].to(hidden.dtype), self.level), state


@contextmanager
def anesthetize(model: nn.Module, level: float) -> Iterator[Anesthesia]:
    """Puts a model under anesthesia. Level 0 changes nothing, and 1 takes its liquid and coherence layers away."""
    controller = Anesthesia().set(level).attach_to(model)
    try:
        yield controller
    finally:
        controller.detach()


def entropy(samples: Tensor, neighbour: int = NEIGHBOUR) -> float:
    """Kozachenko and Leonenko's estimate of the entropy of samples [N, n], in nats, by the maximum norm."""
    count, width = samples.shape
    if not neighbour + 1 < count <= MOST_SAMPLES:
        raise InputError(f"Φ̂ takes from {neighbour + 2} to {MOST_SAMPLES} samples, not {count}.")
    distances = squareform(pdist(samples.detach().double().cpu().numpy(), "chebyshev"))
    reach = np.partition(distances, neighbour)[:, neighbour]  # the nearest of all is the sample itself
    return float(digamma(count) - digamma(neighbour) + width * np.log(2 * reach.clip(1e-12)).mean())


def phi_hat(samples: Tensor, parts: int = PARTS, seed: int = 0, neighbour: int = NEIGHBOUR) -> tuple[float, float]:
    """Φ̂, which at a model's width is mostly bias; and Φ̂ less its value with the parts shuffled apart."""
    if samples.shape[1] % parts:
        raise InputError(f"{parts} parts do not divide a width of {samples.shape[1]}.")
    pieces = samples.chunk(parts, dim=1)
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.cat([piece[torch.randperm(len(piece), generator=generator)] for piece in pieces], dim=1)
    whole = entropy(samples, neighbour)
    of_the_parts = sum(entropy(piece, neighbour) for piece in pieces)
    return of_the_parts - whole, entropy(shuffled, neighbour) - whole


def anesthesia_test(trained: Trained, stream: Tokens, test: AnesthesiaTest) -> dict[str, Any]:
    """Φ̂ at each dose, on the same batches of the text, and the verdict."""
    length = min(trained.card.context, test.samples, len(stream))
    shape = (test.batches, math.ceil(test.samples / length))
    all_starts = np.random.default_rng(0).integers(len(stream) - length + 1, size=shape)
    batches = [torch.from_numpy(windows_at(stream, starts, length)).to(trained.device) for starts in all_starts]

    rows = [_at_dose(trained.model, kappa, batches, test) for kappa in test.doses]
    verdict = judge(clean=rows[0]["phi"], error=rows[0]["error"], full=rows[-1]["phi"], delta=test.delta)
    return {"options": asdict(test), "sweep": rows} | verdict


def _at_dose(model: nn.Module, kappa: float, batches: list[Tensor], test: AnesthesiaTest) -> dict[str, float]:
    level = (kappa - NO_DOSE) / (FULL_DOSE - NO_DOSE)
    figures = []
    with anesthetize(model, level):
        for seed, ids in enumerate(batches):
            samples = _hidden_states(model, ids)[: test.samples]
            figures.append(phi_hat(samples, test.parts, seed, test.neighbour))
    raw, corrected = zip(*figures, strict=True)
    return {
        "kappa": kappa,
        "level": level,
        "phi_raw": fmean(raw),
        "phi": fmean(corrected),
        "error": stdev(corrected) / len(batches) ** 0.5,
    }


def judge(clean: float, error: float, full: float, delta: float = AnesthesiaTest.delta) -> dict[str, Any]:
    """The verdict, from Φ̂ without anesthesia, its standard error, and Φ̂ under the largest dose."""
    figures = {"phi_clean": clean, "phi_full": full, "delta_threshold": delta}
    if not clean > 3 * error:  # a ratio to a figure that may be zero or below says nothing
        return figures | {"ratio": None, "passed": None, "collapse_pct": None, "verdict": "inconclusive"}
    ratio = full / clean
    passed = ratio <= 1 - delta
    return figures | {
        "ratio": ratio,
        "passed": passed,
        "collapse_pct": 100 * (1 - ratio),
        "verdict": "passed" if passed else "failed",
    }


@torch.no_grad()
def _hidden_states(model: Any, ids: Tensor) -> Tensor:
    states: list[Tensor] = []
    with model.head.logits.register_forward_pre_hook(lambda module, inputs: states.append(inputs[0])):
        model(ids)
    return states[0].flatten(0, 1).float().cpu()
