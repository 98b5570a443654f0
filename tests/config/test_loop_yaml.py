import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.config.loop_yaml import Config, load_config
from nightloop.config.space import DEFAULT_SPACE, Choices, Range, starting_params
from nightloop.errors import InputError
from nightloop.units import format_duration, parse_duration

LM = "task: {kind: lm}\n"
FULL = """\
name: q-anchors
goal: Lower the validation bits per byte.
storage: runs
target: 2.0
task:
  kind: lm
  data: builtin
  vocab_size: 1024
  start: [q]
budget:
  trial: 30s
  trials: 200
  total: 8h
space:
  train.lr: {low: 1e-4, high: 3e-2, log: true}
  train.batch: [1, 2, 4]
search:
  strategy: auto
  locks: {entry_weight: 0.05, weak_weight: 0.1, inner_steps: 4}
workers: {count: auto, cpus: 1, gpus: auto, address: local}
loop:
  every: 1h
  agent: null
  max_rounds: 100
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "loop.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "loop.yaml")[0]

    return read


def test_only_the_kind_is_needed(read):
    config = read(LM)
    assert (config.task.context, config.budget.trial, config.space) == (511, 30, DEFAULT_SPACE)


def test_a_full_file(read):
    config = read(FULL)
    assert config.space == {"train.lr": Range(1e-4, 3e-2, log=True), "train.batch": Choices((1, 2, 4))}
    assert (config.budget.total, config.workers.count, config.target) == (8 * 3600, None, 2.0)


@pytest.mark.parametrize(
    "saved",
    [
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.encode("utf-16"),
        f"# My search\n---\n\n{FULL}\n\n",
        FULL.replace("task:", "Task:").replace("kind: lm", "KIND: LM").replace("auto", "Auto").replace("true", "True"),
        FULL.replace("30s", "30").replace("8h", "7 hours 60 MIN").replace("1024", "1_024").replace("200", "2e2"),
        FULL.replace("[q]", "q").replace("2.0", '"2"').replace("space:\n", "space:\n train:\n").replace("train.", ""),
    ],
    ids=["windows", "utf-16", "title", "case", "numbers", "shapes"],
)
def test_files_as_people_save_them(read, saved):
    assert read(saved) == read(FULL)


def test_yaml_1_1_surprises_are_gone(read):
    config = read(f"{LM}name: no\ngoal: 2026-13-01\nspace: {{train.lr: [1e-3, 1.0e3], train.batch: 010}}")
    assert (config.name, config.goal) == ("no", "2026-13-01")
    assert config.space == {"train.lr": Choices((0.001, 1000.0)), "train.batch": Choices((10,))}
    assert read(f"{LM}name: 3.10").name == "3.10"
    assert [entry.path for entry in read("task: {kind: lm, data: [007, 1e3]}").task.data] == ["007", "1e3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: the file is empty"),
        ("task:lm", ":1: 'task:lm' is not a mapping"),
        ("name: a", ":1: task: missing. Add this key."),
        ("task:\n  kind: lm\n  vocab: 5", ":3: task.vocab: unknown key. Did you mean vocab_size?"),
        ("task:\n  kind: lm\n  vocab_size: 5", ":3: task.vocab_size: '5' is not allowed. It should be greater than or"),
        ("task:\n  kind: lm\n  prefix: 1.5", ":3: task.prefix: 1.5 is not allowed. It should be a valid integer"),
        ("task:\n  kind: lm\n  prefix: true", ":3: task.prefix: true is not a number"),
        ("task:\n  kind: gan", ":2: task.kind: 'gan' is not allowed. Write lm, command or python."),
        ("task:\n  kind: lm\n  data: []", ":3: task.data: [] is not allowed"),
        ("task:\n  kind: lm\n  data:\n  - a\n  - {b: c}", ":5: task.data[1].b: unknown key. Use one of: path, weight"),
        ("task:\n\tkind: lm", ":2: while scanning for the next token, found character '\\t'"),
        ("task:\n  kind: lm\n  data: *.txt", 'Put quotes around a value that starts with *, as in "*.txt".'),
        ('task:\n  kind: lm\n  data: "C:\\Users"', "use single quotes around Windows paths"),
        (f"{LM}---\n{LM}", "Remove the second --- line."),
        (f"{LM}name: a\nName: b", ":3: name: already set on line 2. Remove one of the two."),
        (f"{LM}name: ../elsewhere", ":2: name: '../elsewhere' cannot name a folder"),
        (f"{LM}name: ..", ":2: name: '..' cannot name a folder"),
        (f"name:\xa0a\n{LM}", "The file has no-break spaces"),
        (f"{LM}target: .nan", ":2: target: '.nan' is not allowed"),
        (f"{LM}target: 1e999", ":2: target: inf is not allowed. It should be a finite number."),
        (f"{LM}target: 1,5", ":2: target: '1,5' is not allowed. It should be a valid number."),
        (f"{LM}budget:\n  trial: 1:30", ":3: budget.trial: '1:30' is not a duration above zero. Write it as 90s"),
        (f"{LM}budget:\n  trial: 0", ":3: budget.trial: '0' is not a duration"),
        (f"{LM}budget:\n  trial: 5s\n  tokens: 9", ":4: budget.tokens: a trial has a time budget or a token budget"),
        (f"{LM}workers:\n  memory: 4", ":3: workers.memory: '4' is not an amount of memory"),
        (f"{LM}tracking_uri: localhost:5000", ":2: tracking_uri: not an MLflow server or database"),
        (f"{LM}space:\n  lr: [1]", ":3: space.lr: unknown parameter. Did you mean train.lr?"),
        (f"{LM}space:\n  train.lr: {{low: 2, high: 1}}", ":3: space.train.lr: low, 2, is above high, 1. Swap them."),
        (
            f"{LM}space:\n  train.lr:\n    min: 1",
            ":4: space.train.lr.min: unknown key. Use one of: low, high, log, step",
        ),
        (f"{LM}space:\n  train.warmup: {{low: 0, high: 1, log: true}}", "a log range cannot reach 0"),
        (f"{LM}space:\n  train.batch: [1, 0]", ":3: space.train.batch: 0 is not allowed"),
        (f"{LM}space:\n  train.batch:", ":3: space.train.batch: a value is missing"),
        (f"{LM}goal: caf\xe9".encode("latin-1"), "not UTF-8 text"),
        pytest.param(f"{LM}goal: {'[' * 50_000}", "nested more than 32 deep", id="deep"),
        pytest.param(f"{LM}goal: {'x' * 300_000}", "over 262,144 bytes", id="huge"),
        pytest.param(f"{LM}goal: &a [*a]", "nested too deep", id="cycle"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "too large once aliases are expanded",
            id="laughs",
        ),
    ],
)
def test_a_bad_file_gets_file_line_key_and_mend(read, content, message):
    with pytest.raises(InputError) as error:
        read(content)
    assert re.match(r".*loop\.yaml:\d+: ", str(error.value))
    assert message in str(error.value)


@settings(max_examples=300)
@given(st.integers(0, len(FULL)), st.integers(0, 6), st.text(":-[]{},'\"\n #&*!|?0.e\0é", max_size=4))
def test_any_typo_loads_or_is_explained(tmp_path_factory, place, dropped, typed):
    path = tmp_path_factory.getbasetemp() / "typo.yaml"
    path.write_text(FULL[:place] + typed + FULL[place + dropped :], "utf-8")
    try:
        assert load_config(path)[0].task.kind == "lm"
    except InputError as error:
        assert re.match(r".*typo\.yaml:\d+: ", str(error))


def test_a_name_may_be_in_any_script():
    names = ["cafe\u0301", "खोज", "搜索 2"]
    assert [Config(name=name, task={"kind": "lm"}).name for name in names] == ["caf\xe9", *names[1:]]


def test_start_candidates_keep_to_the_space():
    params = starting_params({"train.lr": Range(0.5, 0.9), "train.batch": Choices((64, 16))})
    assert (params["train.lr"], params["train.batch"], params["train.optimizer"]) == (0.5, 16, "muon")


@given(st.integers(1, 3599) | st.integers(60, 10**5).map(lambda minutes: 60 * minutes))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
