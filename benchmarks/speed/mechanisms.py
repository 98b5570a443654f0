"""How quickly the strong starts train beside `llama`, and the share of a step that each mechanism takes.

The steps are real ones, on the built-in corpus, and the clock is one thread's CPU time. It takes about a minute.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import q_task
from benchmarks.speed.flops import useful_flops
from benchmarks.timing import interleaved, print_table, ratio
from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import read_document
from nightloop.models.modules.parts import Context
from nightloop.models.parse import parse
from nightloop.tasks.lm.ready import ReadyLm
from nightloop.training.data.corpus import windows_at
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.windows import StepShape, step_shapes

Json = dict[str, Any]
STARTS = ("recall", "recall-small", "nanochat")
TRIAL_SECONDS = 30
ROUNDS = 7
STEPS = 2
"""A model takes this many in a row, so that not every step begins with another model in the cache."""
REMEMBERED_TOKENS = 2**20
"""What a memory has read by the middle of a trial. The fuller it is, the more followers there are to mix."""
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm)


class Mechanism(NamedTuple):
    """Some fields of a setting, and the anchors that have them. Without the fields, the mechanism is off."""

    name: str
    place: str
    """The root, `layer_loop`, `attention` or `lm_head`."""
    fields: Json
    users: tuple[str, ...]


MECHANISMS = (
    Mechanism("`relu2`", "root", {"act": "relu2"}, ("recall", "nanochat")),
    Mechanism("`value_embedding`", "attention", {"value_embedding": True}, ("recall", "nanochat")),
    Mechanism("`embed_mix`", "layer_loop", {"residual": "embed_mix"}, ("nanochat",)),
    Mechanism("`soft_cap`", "lm_head", {"soft_cap": 15}, ("nanochat",)),
    Mechanism("`smear`", "root", {"smear": True}, ("recall", "recall-small")),
    Mechanism("Recall with its memory", "root", {"recall": 8, "memory_rows": 2**19}, ("recall", "recall-small")),
    Mechanism("BigramHash", "root", {"bigram_buckets": 4096, "bigram_dim": 128}, (*STARTS[:2], "pg-bigram-smear")),
    Mechanism("Over-encoding", "layer_loop", {"over-encoding": {"layers": [1, 5, 6]}}, ("over-encoding",)),
    Mechanism("The memory alone", "root", {"memory_rows": 2**19}, ("recall", "recall-small")),
)


def anchor(name: str) -> Json:
    return read_document(ANCHORS[name].path)


def places_in(document: Json, place: str) -> list[Json]:
    loop, head = document["forward"]
    attentions = [item for item in loop["layer_loop"]["body"] if item["type"] == "attention"]
    return {"root": [document], "layer_loop": [loop["layer_loop"]], "lm_head": [head["lm_head"]]}.get(place, attentions)


def with_and_without(name: str, mechanism: Mechanism) -> tuple[Json, Json]:
    """An anchor with and without a mechanism. One that lacks it gets it, in every layer that can take it."""
    having, lacking = anchor(name), anchor(name)
    if name not in mechanism.users:
        for place in places_in(having, mechanism.place):
            place.update(mechanism.fields)
    if "memory_rows" in having and "recall" not in having:
        having["recall"] = lacking["recall"] = 8
    for place in places_in(lacking, mechanism.place):
        for field in mechanism.fields:
            place.pop(field, None)
    return having, lacking


class Training:
    """A model in the middle of a trial."""

    _filled_entries: ClassVar[dict[int, torch.Tensor]] = {}
    """For each size of memory, so that it is filled only once."""

    def __init__(self, document: Json, recipe: Recipe, task: ReadyLm) -> None:
        self.setting = parse(document, vocab_size=task.corpus.vocab_size)
        self._text = task.corpus.tokens("train")
        self._rng = np.random.default_rng(0)
        torch.manual_seed(0)
        model = build(self.setting)
        self._learner = LocalLearner.following(recipe, model, Hardware.take(threads=1), task.corpus.vocab_size)
        if rows := self.setting.root["memory_rows"]:
            if rows not in self._filled_entries:
                self._fill_memory(model.recall)
                self._filled_entries[rows] = model.recall.memory.entries.clone()
            model.recall.memory.entries.copy_(self._filled_entries[rows])

    def _windows(self, count: int, length: int, rng: np.random.Generator) -> torch.Tensor:
        starts = rng.integers(len(self._text) - length, size=count)
        return torch.from_numpy(windows_at(self._text, starts, length))

    @torch.no_grad()
    def _fill_memory(self, recall: torch.nn.Module) -> None:
        for ids in self._windows(REMEMBERED_TOKENS // 512, 512, np.random.default_rng(1)).split(8):
            recall(torch.zeros(*ids.shape, self.setting.root["d_model"]), None, Context(ids=ids, start=0, auxiliary=[]))

    def steps(self, shape: StepShape) -> Callable[[], None]:
        def take_steps() -> None:
            for windows in self._windows(STEPS * shape.windows, shape.inputs + 1, self._rng).chunk(STEPS):
                self._learner.step(windows, shape.learned, rate=0.3)

        return take_steps

    def flops(self, shape: StepShape) -> float:
        """Of one step."""
        return shape.tokens * useful_flops(self.setting, shape.inputs, shape.learned)


class Products(TorchDispatchMode):
    """Notes the matrix products of the linear maps in some work, to run them again with nothing in between."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any]] = []
        with self:
            work()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in PRODUCTS:
            self._calls.append((func, args, kwargs or {}))
        return func(*args, **kwargs or {})

    @torch.no_grad()
    def __call__(self) -> None:
        for func, args, kwargs in self._calls:
            func(*args, **kwargs)


def cpu_seconds(contestants: Sequence[Callable[[], None]]) -> list[list[float]]:
    """Each one's seconds for a step, in each round."""
    rounds = interleaved(contestants, ROUNDS, clock=time.thread_time)
    return [[seconds / STEPS for seconds in own] for own in rounds]


def start_rows(label: str, recipe: Recipe, task: ReadyLm) -> Iterator[list[str]]:
    """Each window's rate counts for the share of a trial's time that it has."""
    *short, whole = shapes = step_shapes(task.window_shape, recipe)
    time_shares = [*(recipe.growth / len(short) for _ in short), 1 - recipe.growth]
    trainings = {name: Training(anchor(name), recipe, task) for name in ("llama", *STARTS)}
    contestants = []
    for training in trainings.values():
        contestants += [*map(training.steps, shapes), Products(training.steps(whole))]
    timings = iter(cpu_seconds(contestants))

    rates = {}
    for name, training in trainings.items():
        seconds = np.array([next(timings) for _ in shapes])  # [shapes, rounds]
        products = next(timings)
        rates[name] = np.dot(time_shares, [[training.flops(shape)] for shape in shapes] / seconds)
        tokens = np.dot(time_shares, [[shape.tokens] for shape in shapes] / seconds)
        speeds = f"{median(tokens):,.0f}", f"{median(rates[name]) / 1e9:.0f}"
        share = ratio(rates[name], rates["llama"])
        step = f"{1e3 * median(seconds[-1]):.1f}", f"{ratio(products, seconds[-1]):.0%}"
        yield [f"`{name}`", label, *speeds, f"{share:.2f}", *step]


def shares_on(name: str, recipes: Sequence[Recipe], task: ReadyLm) -> Iterator[list[str]]:
    """For each of its mechanisms, the share of the anchor's step that goes when the mechanism does."""
    mechanisms = [mechanism for mechanism in MECHANISMS if name == "llama" or name in mechanism.users]
    pairs = [with_and_without(name, mechanism) for mechanism in mechanisms]
    documents = list({str(document): document for pair in pairs for document in pair}.values())
    columns = []
    for recipe in recipes:
        whole = step_shapes(task.window_shape, recipe)[-1]
        seconds = cpu_seconds([Training(document, recipe, task).steps(whole) for document in documents])
        kept = [ratio(seconds[documents.index(lacking)], seconds[documents.index(having)]) for having, lacking in pairs]
        columns.append([f"{1 - share:.0%}" for share in kept])
    for mechanism, *cells in zip(mechanisms, *columns, strict=True):
        yield [f"`{name}`", mechanism.name, *cells]


def main() -> None:
    with q_task() as task:
        context = task.window_shape.window - 1
        defaults = FOR_CPU.fitted(Budget(trial=TRIAL_SECONDS), context, task.corpus.count("train"))
        recipes = {"Q": Recipe(), "Default": Recipe.from_params(defaults.recipe)}
        print_table(
            f"The starts, under the Q protocol and with the default recipe for {TRIAL_SECONDS} s, whose windows grow."
            " The last two columns are for whole windows.",
            ["Anchor", "Recipe", "Tokens/s", "Useful GFLOP/s", "Of `llama`'s", "A step, ms", "In linear maps"],
            (row for label, recipe in recipes.items() for row in start_rows(label, recipe, task)),
        )
        users = dict.fromkeys(["llama", *STARTS, *(name for mechanism in MECHANISMS for name in mechanism.users)])
        print_table(
            "The share of a step on whole windows that a mechanism takes. To `llama` each is added alone.",
            ["On", "Mechanism", *recipes],
            (row for name in users for row in shares_on(name, list(recipes.values()), task)),
        )


if __name__ == "__main__":
    main()
