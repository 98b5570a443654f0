"""The numbers beside the score: all that are plain, and none that is in doubt."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.runs.secrets import Mask
from nightloop.tasks.command.metrics.digest import MOST_CHARACTERS, MOST_LINES
from nightloop.tasks.command.metrics.others import OtherMetrics
from tests.tasks.command.metrics import test_libraries as logs


def metrics_of(text, score="score", required=(), errors="", secrets=(), size=2**16):
    others = OtherMetrics(score, required, Mask(secrets), parameters=["n-embd"])
    for feed, content in ((others.feed_errors, errors.encode()), (others.feed_output, text.encode())):
        for start in range(0, len(content), size):
            feed(content[start : start + size])
        feed(b"")
    return others.read()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("score: 1\nlatency_ms: 12.5\n", {"latency_ms": 12.5}),
        ("score=1 latency_ms=12 size=3", {"latency_ms": 12, "size": 3}),
        ("score 0.5 latency 12.5 size_mb 3", {"latency": 12.5, "size_mb": 3}),
        ('{"score": 1, "time": {"fit": 2, "predict": 0.5}, "ok": true}', {"time.fit": 2, "time.predict": 0.5}),
        ("Test accuracy: 0.8\r\nTrain accuracy: 0.9\r\n", {"Test accuracy": 0.8, "Train accuracy": 0.9}),
        ("2024-01-01 12:00:00 INFO f1: 0.7", {"f1": 0.7}),
        ("Latency (ms): 4", {"Latency (ms)": 4}),
        ("epoch,score,f1\n1,0.5,0.25\n2,0.4,0.5\n", {"f1": 0.5}),
        ("\ufeffmetric;value\nscore;1\nrecall;0.5\n", {"recall": 0.5}),
        ("Δt: 0.5\n延迟: 3", {"Δt": 0.5, "延迟": 3}),
        # A unit goes into the name, and only the latest counts.
        ("latency: 900ms\nlatency: 1.2s", {"latency_s": 1.2}),
        ("latency: 900 ms\nlatency: 1.2 s", {"latency_s": 1.2}),
        ("latency: 12 ms memory: 3 MB", {"latency_ms": 12, "memory_MB": 3}),
        ("latency_ms: 12 ms, size_mb=3MB", {"latency_ms": 12, "size_mb": 3}),
        ("w=0.3 h=0.5\nscore 1 gap 0.3 min 0.1", {"w": 0.3, "h": 0.5, "gap": 0.3, "min": 0.1}),
        ("parameters: 1.2 M", {"parameters_M": 1.2}),
        # An earlier value never stands in for the last.
        ("f1: 0.5\nf1: nan", {}),
        ("f1: 0.5\nf1: failed", {}),
        ("size: 1,500", {}),
        ("size: 1 100,5\nrows: 1\u202f100", {}),
        ("fold 1 f1: 0.5\nfold 2 f1: 0.7", {}),
        ("f1: 0.5 -> 0.7", {}),
        # These are no metrics.
        ("Loaded 500 rows on cuda:0\ntrain.py:12: UserWarning: slow\nEpoch 3/10\nepoch: 3", {}),
        ("{'resume': False, 'max_steps': 300, 'n_embd': 32}", {}),
        ("Namespace(lr=0.1, batch=4)\n  (0): Linear(in_features=784, out_features=10)", {}),
    ],
)
def test_what_is_read(text, expected):
    assert metrics_of(text) == metrics_of(text, size=1) == expected


@pytest.mark.parametrize(
    ("text", "score", "expected"),
    [
        (logs.NANOGPT, "val loss", {"train loss": 2.4293, "loss": 2.4781, "time_ms": 934.1, "mfu": 0.05}),
        (logs.KERAS, "val_loss", {"accuracy": 0.5312, "loss": 1.0397}),
        (logs.TIMM, "Acc@1", {"Loss": 1.777, "Acc@5": 100, "Time": 0.003, "LR": 5.859e-4, "Best metric": 74.1}),
        (logs.LIGHTNING_PLAIN, "score", {"val_loss": 1.2482519626617432}),
        (logs.LIGHTNING_TABLES, "score", {}),
        (logs.XGBOOST, "validation_0-auc", {"train-auc": 0.9985}),
        (logs.LIGHTGBM, "valid_1's auc", {"training's auc": 0.878691}),
        (logs.SCIKIT_LEARN, "score", {}),
    ],
)
def test_the_logs_of_libraries(text, score, expected):
    assert metrics_of(text, score) == expected


def test_a_number_from_before_a_long_training_is_kept():
    epochs = "".join(f"epoch {number}: f1 {number / 8000:.6f}\n" for number in range(4001))
    assert metrics_of(f"parameters: 1234\n{epochs}", errors="peak_mb=7\n") == {
        "f1": 0.5,
        "parameters": 1234,
        "peak_mb": 7,
    }


@pytest.mark.parametrize(
    "flood",
    ["".join(f"{chr(0x4E00 + number)}\n" for number in range(MOST_LINES)), "x" * MOST_CHARACTERS + " size: 9\n"],
    ids=["many shapes", "a huge line"],
)
def test_a_flood_loses_only_what_has_no_constraint_and_leaves_nothing_stale(flood):
    assert metrics_of(f"size: 3\nlatency: 5\n{flood}f1: 0.5", required=["latency"]) == {"f1": 0.5, "latency": 5}


@pytest.mark.parametrize(
    ("text", "bounded", "value"),
    [
        ("latency: 900 ms", "latency_ms", 900),
        ("latency: 1.2 s", "latency_ms", 1200),
        ("latency: 1.2s", "latency_ms", 1200),
        ("latency_ms: 2 s", "latency_ms", 2000),
        ("memory: 2 GiB", "memory_MiB", 2048),
        ("parameters: 900 k", "parameters_M", 0.9),
        ("memory: 2 s", "memory_MB", None),
        ("latency: 1.2 s", "latency", None),
        ("latency: 900ms", "latency", None),
        ("parameters: 1.2 M", "parameters", None),
    ],
)
def test_a_constraint_gets_its_metric_in_its_own_unit_or_not_at_all(text, bounded, value):
    assert metrics_of(text, required=[bounded]).get(bounded) == pytest.approx(value)


def test_no_secret_becomes_a_name_or_a_value():
    secrets = ["sk_live_abcdefghijkl", "123456789012"]
    assert metrics_of("sk_live_abcdefghijkl: 200\npin: 123456789012\nf1: 1", secrets=secrets) == {"f1": 1}


def test_a_dict_of_many_keys_is_not_read_key_by_key():
    metrics = metrics_of(json.dumps({f"key{number}": number for number in range(20_000)}))
    assert all(name == f"key{value:.0f}" for name, value in metrics.items())
    assert 0 < len(metrics) < 20


NAMES = st.sampled_from(["loss", "val_loss", "train/loss", "f1", "best_f1", "latency_ms", "Acc@1"])
STYLES = st.sampled_from(
    [
        json.dumps,
        repr,
        lambda values: " - ".join(f"{name}: {value}" for name, value in values.items()),
        lambda values: " ".join(f"{name}={value}" for name, value in values.items()),
    ]
)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(NAMES, st.floats(-1e9, 1e9), min_size=1), min_size=1, max_size=20), STYLES)
def test_each_name_gets_its_last_value(reports, style):
    last_values = {name: value for report in reports for name, value in report.items()}
    assert metrics_of("\n".join(map(style, reports))) == last_values
