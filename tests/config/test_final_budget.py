"""`budget.final` in loop.yaml, and the recipe that a candidate has on each rung."""

import pytest
import yaml

from nightloop.config.loop_yaml import load_config
from nightloop.errors import InputError
from nightloop.runs.templates import write_template
from nightloop.runs.workspace import Workspace
from tests.support import make_workspace

LM = {"kind": "lm"}
COMMAND = {"kind": "command", "run": "train {budget}", "metric": "loss", "direction": "minimize"}
FUNCTION = {"kind": "python", "call": "train:objective", "direction": "minimize"}


def budget_of(folder, task, budget):
    (folder / "loop.yaml").write_text(yaml.safe_dump({"task": task, "budget": budget}))
    return load_config(folder / "loop.yaml")[0].budget


@pytest.mark.parametrize(
    ("task", "budget", "rungs"),
    [
        (LM, {"final": "8m"}, (30, 480)),
        (LM, {"tokens": 1000, "final_tokens": "16000"}, (1000, 16000)),
        (LM, {"trial": "1m", "final": 60}, (60, 60)),
        (COMMAND, {"trial": "1m", "final": "1h"}, (60, 3600)),
        (COMMAND, {}, (None, None)),
    ],
)
def test_the_short_and_the_final_rung(tmp_path, task, budget, rungs):
    read = budget_of(tmp_path, task, budget)
    assert (read.short_rung, read.final_rung) == rungs
    assert read.is_ladder == (len(set(rungs)) == 2)


@pytest.mark.parametrize(
    ("task", "budget", "message"),
    [
        (LM, {"final": "10s"}, "budget.final.*below the 30s of a short trial"),
        (LM, {"tokens": 2000, "final_tokens": 1000}, "budget.final_tokens.*below the 2,000 tokens"),
        (LM, {"tokens": 2000, "final": "8m"}, "budget.final.*Write `final_tokens`"),
        (LM, {"trial": "30s", "final_tokens": 9000}, "budget.final_tokens.*goes with `tokens`"),
        (LM, {"final": 0}, "budget.final.*not a duration"),
        (COMMAND, {"final": "8m"}, "budget.final.*short trials need a budget too"),
        (COMMAND, {"trial": "1m", "final_tokens": 9000}, "budget.final_tokens.*cannot be counted"),
        (FUNCTION, {"trial": "1m", "final": "8m"}, "budget.final.*not told its budget"),
    ],
)
def test_a_final_budget_that_cannot_work_is_refused(tmp_path, task, budget, message):
    with pytest.raises(InputError, match=message):
        budget_of(tmp_path, task, budget)


@pytest.mark.parametrize("template", ["lm", "q", "fly", "mt-lnn"])
def test_an_overnight_template_has_time_for_many_final_trials(tmp_path, template):
    budget = load_config(write_template(tmp_path, template))[0].budget
    assert budget.is_ladder
    assert budget.total / budget.final >= 50


def fitted(folder, defaults="auto", **changes):
    budget = {"tokens": 100_000, "final_tokens": 1_600_000}
    return Workspace(make_workspace(folder, task={"defaults": defaults}, budget=budget, **changes)).fitted_to(100_000)


def test_a_fitted_recipe_is_scaled_to_a_longer_rung(tmp_path):
    config = fitted(tmp_path).config
    own = config.usual_params
    final = config.params_at(own, 1_600_000)
    assert config.params_at(own, 100_000) == own
    assert (own["train.batch"], own["train.dropout"]) == (16, 0)
    assert (final["train.batch"], final["train.dropout"]) == (64, 0.4)


def test_the_users_own_space_and_the_q_protocol_are_not_scaled(tmp_path):
    config = fitted(tmp_path, space={"train.batch": 16, "train.lr": [0.012]}).config
    final = config.params_at(config.usual_params, 1_600_000)
    assert (final["train.batch"], final["train.lr"], final["train.dropout"]) == (16, 0.012, 0.4)
    config = fitted(tmp_path, defaults="q").config
    assert config.params_at(config.usual_params, 1_600_000) == config.usual_params
