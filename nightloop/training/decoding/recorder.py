"""Runs a model's step for one token, and records it.

A step can be replayed if it never reads a variable's value in Python, and leaves a state of the shape that it was
given. Only `extend_caches` may grow one. The position is passed as a tensor, so that it is a variable too. A module
that breaks either rule runs in Python, between two stretches of the tape.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from nightloop.kernels.native import RECORDER
from nightloop.models.modules.loops import Sublayer
from nightloop.models.modules.model import LanguageModel
from nightloop.models.modules.parts import Context, State
from nightloop.training.decoding.aten import EMITTERS, REWRITES
from nightloop.training.decoding.operators import Cache, Operators
from nightloop.training.decoding.program import Lane, Program, StateEntry
from nightloop.training.decoding.tape import Tape, Unrecordable

READ_ONLY_A_SHAPE = {
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}
UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
READ_MEMORY = {"tolist", "numpy", "__array__", "data_ptr"}
"""The methods that reach a tensor's values without passing the dispatcher."""
FALLING_BACK = ("forward", "read_past")
"""The methods that may be left to Python. Each takes tensors, a state and the context, and gives a tensor and a state.

A mechanism that cannot be recorded whole puts what stands in the way into a `read_past`, and the rest is recorded.
"""
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class InPython:
    """A module's method that runs in Python. It also stands for that method's state, which each lane keeps."""

    module: nn.Module
    method: str

    def __call__(self, lane: Lane, ids: Tensor, *inputs: Tensor | None) -> list[Tensor]:
        context = Context(ids=ids.clone(), start=lane.position, auxiliary=None, caches=lane.lent)
        copies = [None if x is None else x.clone() for x in inputs]  # a state may keep its inputs
        y, lane.states[self] = getattr(self.module, self.method)(*copies, lane.states[self], context)
        return [y]


def record(model: LanguageModel, context: int) -> Program | None:
    """Record the model's step, for sequences of up to `context` tokens. Give None if only `decode` can run it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            return Recorder(model, context).record()
        except Exception:  # whatever the cause, the plain step works or says what is wrong
            _log.debug("The model's step cannot be recorded.", exc_info=True)
            return None


class Recorder(TorchDispatchMode):
    """Sees every operator of one step, and adds to the tape those that depend on a variable."""

    def __init__(self, model: LanguageModel, context: int) -> None:
        super().__init__()
        self._model = model
        self._stages = [model.embedding, *model.loops]
        self._tape = Tape(model)
        self._operators = Operators(self._tape, context)
        self._is_paused = False
        self._lent_in_python: dict[Any, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler

    def record(self) -> Program:
        tape = self._tape
        ids = torch.zeros(1, 1, dtype=torch.int64)
        _, (start, *first_state) = self._model.decode(ids.clone())
        before = tree_map_only(
            Tensor, lambda tensor: tape.variable(tensor.contiguous().clone(), lasting=True), first_state
        )
        position = tape.variable(torch.tensor(start), lasting=True)
        tape.variable(ids, lasting=True)
        model = self._watched_model()
        with self, NoPeeking(self), _recording_with(self._tuned_operator):
            logits, (_, *after) = model.decode(ids, [position, *before])
            logits = tape.variable(logits.flatten().clone(), lasting=True)
            entries = self._carry_over(before, after)
        return Program(tape.steps, tape.place(position), tape.place(ids), tape.place(logits), entries)

    def is_recorded(self, value: Any) -> bool:
        return not self._is_paused and self._tape.is_variable(value)

    def _carry_over(self, before: State, after: State) -> list[StateEntry]:
        """End the step by copying the new state over the old. List where each part of a state is kept."""
        entries = []
        copies = []
        for path, old, new in _paired(before, after, path=()):
            if isinstance(new, InPython):
                entries.append(StateEntry(path=path, module=new))
            elif isinstance(new, Cache):
                entries.append(StateEntry(path=path, place=self._tape.place(new.entries), is_cache=True))
            elif new.numel():
                entries.append(StateEntry(path=path, place=self._tape.place(old)))
                copies.append((old, new.clone()))  # it may be a view of a part that is overwritten first
        for old, new in copies:
            self._tape.overwrite(old, new)
        return entries

    def _watched_model(self) -> LanguageModel:
        """Copy the model's tree of modules, but not its weights, so that its parts can fall back on Python."""
        twins: dict[Any, Any] = {module: copy.copy(module) for module in self._model.modules()}
        for module, twin in twins.items():
            twin._modules = {name: twins.get(child) for name, child in module._modules.items()}
        branches = [module.branch for module in twins if isinstance(module, Sublayer)]
        for module in {*self._stages, *branches}:
            for method in filter(partial(hasattr, module), FALLING_BACK):
                recorded = getattr(twins[module], method)
                setattr(twins[module], method, partial(self._run_method, recorded, module, method))
        return twins[self._model]

    def _run_method(
        self, recorded: Callable[..., Any], module: nn.Module, method: str, *arguments: Any
    ) -> tuple[Tensor, State]:
        """Record a module's method, or else take back what it left on the tape, and have Python run it."""
        *inputs, state, context = arguments
        if module in self._stages:  # layers lend only within their loop
            context.caches.clear()
            self._lent_in_python.clear()
        steps = len(self._tape.steps)
        lent = set(context.caches)
        try:
            y, after = recorded(*arguments)
            _require_same_shape(state, after)
        except Exception as error:  # such as a module's own, when it meets a Cache
            _log.debug("%s.%s runs in Python: %r", type(module).__name__, method, error)
            del self._tape.steps[steps:]
            for key in context.caches.keys() - lent:
                del context.caches[key]
            return self._leave_to_python(InPython(module, method), inputs, state, context)
        return y, after

    def _leave_to_python(
        self, step: InPython, inputs: list[Tensor | None], state: State, context: Context
    ) -> tuple[Tensor, State]:
        if context.offset is not None:
            raise Unrecordable("a brain's offset would not reach a module in Python")
        with self._paused():
            plain = Context(ids=context.ids, start=int(context.start), auxiliary=None, caches=self._lent_in_python)
            y, _ = getattr(step.module, step.method)(*inputs, state, plain)
            y = y.clone()
        self._tape.call_back(step, [y], [context.ids, *inputs])
        return y, step

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            with _recording_with(None):
                yield
        finally:
            self._is_paused = False

    def _tuned_operator(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        translation = self._operators.named(plain.__name__)
        return (translation or plain)(*arguments, **options)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # made of other operators
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        tensors = _tensors_in([*args, *kwargs.values()])
        if func._schema.is_mutable and any(map(self._tape.is_weight, _tensors_in([kwargs.get("out", args[0])]))):
            raise Unrecordable(f"{name} changes a weight or a buffer")
        if name in READ_ONLY_A_SHAPE or name == "_unsafe_view" or not any(map(self._tape.is_variable, tensors)):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(name, args, kwargs)
        if name in REWRITES:
            with self:
                result = REWRITES[name](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if UNREPEATABLE.intersection(func.tags):
            raise Unrecordable(f"{name} depends on a variable's values")
        result = func(*args, **kwargs)
        if name not in EMITTERS or EMITTERS[name](self._tape, result, *args, **kwargs) is NotImplemented:
            self._call_back(func, args, kwargs, result)
        return result

    def _in_place(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Record an operator that writes to an argument as one that does not, and a copy."""
        options = dict(kwargs)
        target = options.pop("out", args[0])
        if name == "copy_":
            result = args[1]
        else:
            stem = name.removesuffix("_")
            with self:
                result = getattr(torch.ops.aten, stem)(*args, **options)
        self._tape.overwrite(target, result)
        return target.copy_(result)

    def _call_back(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Have torch run an operator that C lacks."""
        outputs = tree_leaves(result)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Unrecordable(f"{func} gives Python a variable's value")
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def run(lane: Lane, *tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            own_args, own_kwargs = tree_unflatten([next(remaining) if x is Tensor else x for x in others], structure)
            return _tensors_in([func(*own_args, **own_kwargs)])

        self._tape.call_back(run, outputs, inputs)


class NoPeeking(TorchFunctionMode):
    """Refuses to hand a variable's memory to Python or to a kernel, which the recorder would not see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in READ_MEMORY and self._recorder.is_recorded(args[0]):
            raise Unrecordable(f"{func.__name__} reads a variable")
        return func(*args, **kwargs or {})


@contextmanager
def _recording_with(recorder: Callable[..., Any] | None) -> Iterator[None]:
    token = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(token)


def _tensors_in(values: list[Any]) -> list[Tensor]:
    """List the tensors among an operator's arguments or results, some of which are lists."""
    groups = [value if isinstance(value, list | tuple) else [value] for value in values]
    return [value for group in groups for value in group if isinstance(value, Tensor)]


def _require_same_shape(before: State, after: State) -> None:
    list(_paired(before, after, path=()))


def _paired(before: State, after: State, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    """Yield each part of a state, with its path, as it was before a step and after it. Their shapes have to agree."""
    match before, after:
        case _, InPython():
            yield path, before, after
        case Tensor(), Cache() if after.before is before:
            yield path, before, after
        case Tensor(), Tensor() if before.shape == after.shape and before.dtype == after.dtype:
            yield path, before, after
        case [*old_parts], [*new_parts] if len(old_parts) == len(new_parts):
            for index, (old, new) in enumerate(zip(old_parts, new_parts, strict=True)):
                yield from _paired(old, new, (*path, index))
        case None, None:
            pass
        case _:
            raise Unrecordable("a state changes its shape, or holds more than tensors")
