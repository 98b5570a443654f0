"""Tuning problems that other people made: tables and a surrogate of real trainings, and standard test functions.

docs/tuning.md says where the data is published. Lower is better in every problem.
"""

import csv
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

from nightloop.config.space_reader import read_command_space

DEVELOPMENT = (
    "nmt-sw-en",
    "lcbench-167168",
    "lcbench-189873-noisy",
    "branin-noisy",
    "hartmann3",
    "rosenbrock4-noisy",
    "styblinski5",
    "levy8",
)
"""The problems on which the proposer's and the verdicts' constants were chosen."""
HELD_OUT = ("nmt-so-en", "nas-bench-macro", "lcbench-189906", "hartmann6-noisy", "ackley10")
"""The problems that are reported. Nothing was chosen on them."""
NOISE_SHARE = 0.03
"""The standard deviation of a `-noisy` problem's trial, as a share of the way from the best to the median."""
MEDIAN_SAMPLE = 1001


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A space, with the true loss of each of its points."""

    written_space: dict
    """The space as loop.yaml would have it."""
    truth: Callable[[dict], float]
    """Infinite where training fails."""
    best: float
    noise: Callable[[dict], float] | None = None
    """The standard deviation of a trial at a point."""

    @cached_property
    def space(self):
        return read_command_space(self.written_space)

    @cached_property
    def median(self) -> float:
        rng = random.Random("median")
        losses = (self.truth(self.draw(rng)) for _ in range(MEDIAN_SAMPLE))
        return median(filter(math.isfinite, losses))

    def draw(self, rng: random.Random) -> dict:
        return {name: dimension.at(rng.random()) for name, dimension in self.space.items()}

    def start(self, seed: int) -> dict:
        """A random point at which training does not fail. Every method starts from it."""
        rng = random.Random(f"start{seed}")
        while not math.isfinite(self.truth(params := self.draw(rng))):
            pass
        return params

    def trial(self, params: dict, *seeds: int) -> float:
        """The loss of one trial, which depends only on the point and the seeds."""
        luck = random.Random(json.dumps([params, seeds], sort_keys=True)).gauss(0, 1)
        deviation = self.noise(params) if self.noise else 0
        return self.truth(params) + deviation * luck

    def regret(self, params: dict) -> float:
        """How far a point's true loss is above the best, in % of the way to the median."""
        return 100 * (self.truth(params) - self.best) / (self.median - self.best)


@cache
def problem_named(name: str, data: Path) -> Problem:
    """The problem of this name. `data` is the folder with the tables and the surrogate."""
    if name.endswith("-noisy"):
        exact = problem_named(name.removesuffix("-noisy"), data)
        return replace(exact, noise=lambda params: NOISE_SHARE * (exact.median - exact.best))
    if name.startswith("nmt-"):
        return _translation(data / f"{name}.csv")
    if name.startswith("lcbench-"):
        return _lcbench(data / "lcbench.onnx", name.removeprefix("lcbench-"))
    if name == "nas-bench-macro":
        return _architectures(data / f"{name}.csv")
    return _standard(*FUNCTIONS[name])


def _read_rows(path: Path) -> list[dict]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _translation(path: Path) -> Problem:
    """Zhang and Duh's grid of Transformers. A point that it lacks is a failed trial."""
    rows = [{name: json.loads(cell) for name, cell in row.items()} for row in _read_rows(path)]
    names = [name for name in rows[0] if name != "bleu"]
    losses = {tuple(row[name] for name in names): -row["bleu"] for row in rows}
    return Problem(
        written_space={name: sorted({row[name] for row in rows}) for name in names},
        truth=lambda params: losses.get(tuple(params[name] for name in names), math.inf),
        best=min(losses.values()),
    )


def _architectures(path: Path) -> Problem:
    """NAS-Bench-Macro. A network's truth and noise are the mean and the standard deviation of its three seeds."""
    errors = {row["blocks"]: [100 - float(row[f"seed{seed}"]) for seed in range(3)] for row in _read_rows(path)}
    names = [f"block{number}" for number in range(8)]
    kinds = ["identity", "small", "large"]

    def errors_at(params):
        return errors["".join(str(kinds.index(params[name])) for name in names)]

    return Problem(
        written_space=dict.fromkeys(names, kinds),
        truth=lambda params: fmean(errors_at(params)),
        best=min(map(fmean, errors.values())),
        noise=lambda params: stdev(errors_at(params)),
    )


LCBENCH_TASKS = {"167168": (10, 10.574), "189873": (28, 0.761), "189906": (30, 4.751)}
"""Each task's code in the surrogate, and its lowest known error."""
LCBENCH_SPACE = {
    "batch": {"low": 16, "high": 512, "log": True},
    "rate": {"low": 1e-4, "high": 0.1, "log": True},
    "momentum": {"low": 0.1, "high": 0.99},
    "decay": {"low": 1e-5, "high": 0.1},
    "layers": {"low": 1, "high": 5},
    "units": {"low": 64, "high": 1024, "log": True},
    "dropout": {"low": 0.0, "high": 1.0},
}
LCBENCH_EPOCHS = 52


@cache
def lcbench_surrogate(path: Path) -> Callable[[int, float, list[dict]], np.ndarray]:
    """YAHPO Gym's surrogate of LCBench: from a task's code, a number of epochs and points, to validation errors."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    task_input, numbers_input = (entry.name for entry in session.get_inputs())

    def errors(code, epochs, points):
        numbers = np.array([[epochs, *(params[name] for name in LCBENCH_SPACE)] for params in points], np.float32)
        inputs = {task_input: np.full((len(points), 1), code, np.int32), numbers_input: numbers}
        return 100 - session.run(None, inputs)[0][:, 1].astype(float)

    return errors


def _lcbench(path: Path, task: str) -> Problem:
    """The validation error after the last epoch."""
    code, lowest_error = LCBENCH_TASKS[task]

    def error(params):
        return float(lcbench_surrogate(path)(code, LCBENCH_EPOCHS, [params])[0])

    return Problem(written_space=LCBENCH_SPACE, truth=error, best=lowest_error)


def _standard(function, bounds: list[tuple[float, float]], best: float) -> Problem:
    space = {f"x{number}": {"low": float(low), "high": float(high)} for number, (low, high) in enumerate(bounds)}
    return Problem(
        written_space=space,
        truth=lambda params: float(function(np.array([params[name] for name in space]))),
        best=best,
    )


def branin(x):
    valley = x[1] - 5.1 / (4 * math.pi**2) * x[0] ** 2 + 5 / math.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x[0]) + 10


def _hartmann(x, widths, centres):
    distances = (np.array(widths) * (x - np.array(centres) / 1e4) ** 2).sum(1)
    return -np.array([1.0, 1.2, 3.0, 3.2]) @ np.exp(-distances)


def hartmann3(x):
    widths = [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]]
    centres = [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
    return _hartmann(x, widths, centres)


def hartmann6(x):
    widths = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    return _hartmann(x, widths, centres)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def styblinski_tang(x):
    return (x**4 - 16 * x**2 + 5 * x).sum() / 2


def levy(x):
    w = 1 + (x - 1) / 4
    middle = ((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(math.pi * w[:-1] + 1) ** 2)).sum()
    return math.sin(math.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + math.sin(2 * math.pi * w[-1]) ** 2)


def ackley(x):
    return 20 + math.e - 20 * math.exp(-0.2 * math.sqrt((x**2).mean())) - math.exp(np.cos(2 * math.pi * x).mean())


# The bounds of Levy and Ackley are lopsided, so that the middle of the space is not the optimum.
FUNCTIONS = {
    "branin": (branin, [(-5, 10), (0, 15)], 0.397887),
    "hartmann3": (hartmann3, [(0, 1)] * 3, -3.86278),
    "hartmann6": (hartmann6, [(0, 1)] * 6, -3.32237),
    "rosenbrock4": (rosenbrock, [(-2.048, 2.048)] * 4, 0.0),
    "styblinski5": (styblinski_tang, [(-5, 5)] * 5, -39.16617 * 5),
    "levy8": (levy, [(-10, 5)] * 8, 0.0),
    "ackley10": (ackley, [(-5, 10)] * 10, 0.0),
}
"""Each function with its bounds and its least value."""
