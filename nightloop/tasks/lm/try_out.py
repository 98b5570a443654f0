"""A quick test of a submitted model file, so that its author hears of a plain mistake at once."""

import torch

from nightloop.config.recipe import Params, Recipe
from nightloop.errors import InputError
from nightloop.runs.code.store import Code
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import window_shape_of
from nightloop.training.device import Hardware
from nightloop.training.job import ModelFile
from nightloop.training.learner import ModelError
from nightloop.training.model_file.client import model_process
from nightloop.training.windows import step_shapes

WINDOWS = 2
SEED = 0


def try_out(workspace: Workspace, code: Code, params: Params, vocab_size: int, name: str | None) -> int:
    """Build the model, and have it learn and predict made-up tokens. Returns its size, or raises InputError."""
    section = workspace.config.lm
    budget = workspace.config.budget
    file = ModelFile(workspace.store.model_source(code), build_seconds=budget.build)
    windows = torch.randint(vocab_size, (WINDOWS, section.context + 1))
    shapes = step_shapes(window_shape_of(section), Recipe.from_params(params))
    hardware = Hardware.take(threads=1)
    try:
        with (
            model_process(file, params, SEED, vocab_size, hardware, workspace.graph) as model,
            model.deadline(budget.grace, "one step", "budget.grace"),
        ):
            for shape in dict.fromkeys([shapes[0], shapes[-1]]):
                model.step(windows[:, : shape.inputs + 1], shape.learned, rate=0.0)
            model.logits(windows[:, :-1], section.output)
    except ModelError as error:
        raise InputError(f"{name}: {str(error).removesuffix('.')}.") from None
    return model.parameters
