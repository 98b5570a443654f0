"""Converting sweep files. What a converted one gives its script is tested in tests/tasks/command/test_wandb.py."""

import json
import math
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.config.loop_yaml import load_config
from nightloop.config.space import Choices, Range, starting_params
from nightloop.config.wandb.importer import convert
from nightloop.config.wandb.layout import run_config
from nightloop.errors import InputError

HEAD = "program: train.py\nmetric: {name: loss, goal: minimize}\n"
SWEEP = """
program: src/train.py
name: My sweep (v2)
method: bayes
run_cap: 40
metric: {name: val/acc, goal: maximize, target: 0.9}
early_terminate: {type: hyperband, min_iter: 3}
parameters:
  LR: {distribution: log_uniform_values, min: 1e-5, max: 0.1}
  decay: {distribution: log_uniform, min: -4, max: 0}
  layers: {min: 1, max: 4}
  dropout: {distribution: uniform, min: "0", max: 1}
  batch: {distribution: q_log_uniform_values, q: 8, min: 32, max: 256}
  shift: {distribution: normal, mu: 1, sigma: 0.5}
  seed: {values: [1, 2]}
  version: {value: "1e3"}
  act: {values: [relu, gelu, tanh], probabilities: [0.5, 0, 0.5]}
  optimizer:
    parameters:
      name:
        values: [adam, "s: g, d"]
"""
TRIAL_SEED = 77


def converted(folder, text):
    (folder / "sweep.yaml").write_text(text, "utf-8")
    conversion = convert(folder / "sweep.yaml")
    (folder / "loop.yaml").write_text(conversion.text, "utf-8")
    return load_config(folder / "loop.yaml")[0], "\n".join(conversion.notes)


def first_config(config):
    return run_config(config.task.wandb, starting_params(config.space, {}), TRIAL_SEED)


@pytest.mark.parametrize(
    "saved", [SWEEP.encode(), SWEEP.replace("\n", "\r\n").encode("utf-8-sig")], ids=["unix", "bom"]
)
def test_a_sweep_is_converted(tmp_path, cli, saved):
    (tmp_path / "sweep.yaml").write_bytes(saved)
    notes = cli(tmp_path, "init", "--from", "sweep.yaml")
    config = load_config(tmp_path / "loop.yaml")[0]
    assert config.task.run == ["python", "src/train.py", "${args}"]
    assert config.task.wandb == {"seed": "{seed}", "optimizer": {"name": "{optimizer.name}"}}
    assert (config.name, config.target, config.budget.trials) == ("My-sweep-v2", 0.9, 40)
    assert (config.task.metric, config.task.direction, config.search.strategy) == ("val/acc", "maximize", "auto")
    assert config.space == {
        "LR": Range(1e-5, 0.1, log=True),
        "decay": Range(pytest.approx(math.exp(-4)), 1, log=True),
        "layers": Range(1, 4),
        "dropout": Range(0, 1),
        "batch": Range(32, 256, log=True, step=8),
        "shift": Range(0, 2),
        "version": Choices(("1e3",)),
        "act": Choices(("relu", "tanh")),
        "optimizer.name": Choices(("adam", "s: g, d")),
    }
    whole = [name for name, dimension in config.space.items() if getattr(dimension, "whole", False)]
    assert whole == ["layers", "batch"]
    assert config.search.prune
    assert all(word in notes for word in ("early_terminate", "shift was drawn from a normal", "`seed` is not searched"))


def test_values_merges_and_repeats_are_read_as_pyyaml_reads_them(tmp_path):
    text = """
    shared: &shared
      a: {value: [yes, No, ON, off, y, "yes", ~, null, None, 010, 008, 0x1F, 1_000, 1:30, 1.10, !!str 5, !!float 2]}
      b: {value: 1}
    parameters:
      b: {value: 2}
      <<: *shared
      c: {value: 3}
      c: {value: {Key: [true, ""]}}
    """.replace("\n    ", "\n")
    config, notes = converted(tmp_path, HEAD + text)
    expected = {name: entry["value"] for name, entry in sorted(yaml.safe_load(text)["parameters"].items())}
    assert json.dumps(first_config(config)) == json.dumps(expected)
    assert "parameters.c is set twice" in notes


def test_an_exponent_without_a_point_is_a_number(tmp_path):
    config, _ = converted(tmp_path, HEAD + "parameters: {lr: {values: [1e-3, 5E2, .inf]}}")
    assert config.space["lr"].domain == (0.001, 500.0, "inf")


NAMES = st.text("ab+@~./_- é{", min_size=1, max_size=5)
TEXTS = st.text(st.sampled_from("ano0 :#'\"\\{}[],é\n\x85😀"), max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2))
PARAMETERS = st.recursive(
    st.fixed_dictionaries({"value": VALUES}),
    lambda inner: st.fixed_dictionaries({"parameters": st.dictionaries(NAMES, inner, min_size=1, max_size=3)}),
    max_leaves=4,
)


def constants_of(parameters):
    return {
        name: entry["value"] if "value" in entry else constants_of(entry["parameters"])
        for name, entry in parameters.items()
    }


@settings(max_examples=60)
@given(parameters=st.dictionaries(NAMES, PARAMETERS, min_size=1, max_size=3))
def test_any_names_and_values_come_back_as_the_config(tmp_path, parameters):
    config, _ = converted(tmp_path, HEAD + yaml.safe_dump({"parameters": parameters}))
    assert json.dumps(first_config(config), sort_keys=True) == json.dumps(constants_of(parameters), sort_keys=True)


@pytest.mark.parametrize(
    ("name", "entry", "is_the_trials"),
    [
        ("seed", "{value: 42}", True),
        ("trainer.seed", "{values: [1, 2]}", True),
        ("+general/seed", "{min: 0, max: 1000}", True),
        ("random_seed", "{value: 1}", True),
        ("randomSeed", "{values: [1, 2]}", True),
        ("SEED", "{values: [1, 2]}", True),
        ("model-seed", "{values: [1, 2]}", True),
        ("seed_everything", "{value: 1}", True),
        ("random_state", "{values: [1, 2]}", True),
        ("split_seed", "{values: [1, 2]}", True),
        ("split_seed", "{value: 1}", False),
        ("data.seed", "{value: 1}", False),
        ("num_seeds", "{values: [1, 2]}", False),
        ("seed_steps", "{values: [1, 2]}", False),
        ("use_seed", "{values: [1, 0]}", False),
        ("seed", "{values: [a, b]}", False),
    ],
)
def test_a_seed_is_known_under_other_names(tmp_path, name, entry, is_the_trials):
    config, _ = converted(tmp_path, HEAD + f"parameters:\n  {name}: {entry}")
    assert (first_config(config)[name] == TRIAL_SEED) == is_the_trials
    assert bool(config.space) != is_the_trials


@pytest.mark.parametrize(
    ("command", "run", "variables"),
    [
        ("${env} A=1 B=x=y python ${program} C=2", ["python", "train.py", "C=2"], {"A": "1", "B": "x=y"}),
        ("/usr/bin/env A= ${interpreter} ${program}", ["python", "train.py"], {"A": ""}),
        ("${env} A=1 B=${envvar:HOME}/b t", ["env", "B=${envvar:HOME}/b", "t"], {"A": "1"}),
        ("${env} -u A t", ["env", "-u", "A", "t"], {}),
        ("${env} ${args_no_hyphens} t", ["env", "${args_no_hyphens}", "t"], {}),
    ],
)
def test_variables_in_front_of_the_command_are_set(tmp_path, command, run, variables):
    text = HEAD + f"parameters: {{lr: {{value: 1}}}}\ncommand: {json.dumps(command.split())}"
    task = converted(tmp_path, text)[0].task
    assert (task.run, task.env) == (run, variables)


def test_bounds_that_were_hardly_meant_as_logarithms_are_pointed_out(tmp_path):
    config, notes = converted(tmp_path, HEAD + "parameters: {lr: {distribution: log_uniform, min: 1e-4, max: 0.1}}")
    assert config.space["lr"].high == pytest.approx(math.exp(0.1))
    assert "If 0.0001 to 0.1 was meant" in notes


@pytest.mark.parametrize(("dropped", "key"), [("program: train.py\n", "run"), ("name: loss, ", "metric")])
def test_a_sweep_that_lacks_a_line_becomes_a_draft(tmp_path, cli, dropped, key):
    (tmp_path / "sweep.yaml").write_text(HEAD.replace(dropped, "") + "parameters: {lr: {values: [1, 2]}}")
    assert f"Fill in task.{key} there" in " ".join(cli(tmp_path, "init", "--from", "sweep.yaml").split())
    draft = (tmp_path / "loop.yaml").read_text()
    [line] = [number for number, text in enumerate(draft.splitlines(), 1) if "FILL IN" in text]
    with pytest.raises(InputError, match=f"loop.yaml:{line}: task.{key}: missing"):
        load_config(tmp_path / "loop.yaml")
    (tmp_path / "loop.yaml").write_text(re.sub("# FILL IN .*, as in: ", "", draft))
    assert load_config(tmp_path / "loop.yaml")[0].task.run == ["python", "train.py", "${args}"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("goal: maximize", "goal: high", ":6: metric.goal: 'high' is not known"),
        ("log_uniform_values", "loguniform", ":9: parameters.LR.distribution: 'loguniform' is not known"),
        ("min: 1, max: 4", "min: 1", ":11: parameters.layers.max: a number is needed"),
        ("min: 1, max: 4", "min: !!int a", ":11: parameters.layers.min: 'a' cannot be read as int"),
        ("min: 1, max: 4", "low: 1", ":11: parameters.layers: it has no values"),
        ("min: 1, max: 4", "values: 1 2", ":11: parameters.layers.values: not a list"),
        ("min: 1, max: 4", "min: 9, max: 4", "does not convert: space.layers: low, 9, is above high"),
        ("run_cap: 40", "command: python t.py", ":5: command: not a list of words"),
        ("run_cap: 40", "command: ['${env}', A=1]", ":5: command: it runs nothing"),
    ],
)
def test_a_bad_sweep_writes_nothing(tmp_path, cli, old, new, message):
    (tmp_path / "sweep.yaml").write_text(SWEEP.replace(old, new, 1))
    with pytest.raises(InputError, match=re.escape(message)):
        cli(tmp_path, "init", "--from", "sweep.yaml")
    assert not (tmp_path / "loop.yaml").exists()
