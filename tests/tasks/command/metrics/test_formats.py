"""Each way of printing a metric gives the right number, or a refusal."""

import json
import pprint

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.table import Table

from nightloop.tasks.command.metrics.readings import MetricError
from tests.tasks.command.metrics.helpers import score_of

LABELS = [
    "val_loss: 0.25",
    "\ufeffval_loss=0.25\r\n",
    "---\nval_loss:          0.250000\ntraining_seconds: 300.1\n",
    "val_loss: 9\nEpoch 2 | val_loss = 2.5e-1 | lr = 3\n",
    "The final val_loss: .25.",
    "\x1b[1;32mval_loss\x1b[0m: \x1b[36m0\x1b[0m.25\x1b[K",
    " 50%|█████     | 1/2 [00:01<00:01, val_loss=7]\r100%|██████████| 2/2 [00:02<00:00, val_loss=0.25, acc=3]",
    "1/2 - val_loss: 7\b\b\b\b2/2 - val_loss: 0.2500 - val_acc: 0.9",
    "val_loss: 0.25 best_val_loss: 1 val_loss_ema: 2 ema/val_loss=3 a.val_loss=4 val_loss@5=5 --val_loss=6 Val_loss: 7",
    "val_loss=0.25,step=3\nif val_loss == 0: stop",
    "val_loss=0.25,saved=best.pt",
    "val_loss: tensor(0.2500, device='cuda:0')",
    "val_loss: tensor([0.2500])",
    "val_loss: nan\nval_loss: 0.25",
    "val_loss: 0.25 (0.01)",
    "val_loss: 0.25 ± 0.01",
    "val_loss: 0.25...done",
    "val_loss: 25/100 (25%)",
    "val_loss: 25 / 100",
    "val_loss 9\nstep 2 val_loss 0.25 lr 0.1",
    "val_loss 25/100 (25%)",
    "val_loss: 9\nFinal val_loss 0.25",
    "val_loss: 0.25\nval_loss 0.2",  # the same number, rounded
    "[train] step 3, val_loss: 9\n[train] step 4, val_loss: 0.25",
    "fold 1 val_loss: 0.1\nfold 2 val_loss: 0.4\nmean val_loss: 0.25",
    "fold 1 epoch 1 val_loss: 9\nfold 1 epoch 2 val_loss: 0.25",
    "Current val_loss: 9\nCurrent val_loss: 0.25",
    "Starting val_loss: 9\nTraining...\nResulting val_loss: 0.25",
    "[INFO] val_loss: 9\n[RESULT] val_loss: 0.25",
    "val_loss: 9\ntook 3 min val_loss: 0.25",
    "val_loss: 9\npooling=max val_loss=0.25",
    "OrderedDict([('acc', 0.9), ('val_loss', 0.25)])",
    "Loaded the best checkpoint, val_loss: 0.25",
]
OTHER_THINGS = [
    f"val_loss: 0.25\n{line}"
    for line in [
        "best val_loss: 0.1",
        "New Best val_loss 0.1",
        "lowest val_loss=0.1",
        "saved to val_loss=0.10.ckpt",
        "saved to epoch=3,val_loss=0.1-acc=0.9.h5",
        "saved to runs\\val_loss=0.1",
        "saved to val_loss=0.1/model.safetensors",
        "val_loss did not improve from 0.1",
        "computed val_loss 3 times",
        "computing val_loss 3/10",
        "val_loss: 100%|██████████| 2/2",
        "Plotting val_loss now\n1 2 3",
        "{'val_loss': [0.9, 0.5, 0.2500001]}",
        "class  val_loss\ncat  0.1\ndog  0.4",
    ]
]
DICTS = [
    '{"val_loss": 0.25, "best": {"val_loss": 1}, "note": "val_loss: 2"}',
    'INFO 12:00 {"epoch": 1, "val_loss": "0.25"}\n{"other": 1}',
    '{\n  "cats": {\n    "val_loss": 1\n  },\n  "val_loss": 0.25,\n  "dogs": {\n    "val_loss": 2\n  }\n}',
    "{'val_loss': np.float64(0.25), 'epoch': 1.0}",
    "{'a': nan, 'val_loss': tensor(0.25, device='cpu'), 'by_class': {0: {'val_loss': 1}, 1: {'val_loss': 2}}}",
    "OrderedDict({'val_loss': 0.25, 'x': {'val_loss': 3}})",
    '{"note": "a } and a \\" in text", "inner": {"val_loss": 1}, "val_loss": 0.25}',
    '{"metrics": {"val_loss": 0.25}, "best": {"val_loss": 0.1}}',
    '[{"epoch": 1, "val_loss": 9}, {"epoch": 2, "val_loss": 0.25}]',
    '{"level": "info", "message": "epoch 3 val_loss: 0.25"}',
    '{"val_\\u006coss": 0.25}',
    "cut off {'a': 1, 'b...\n  val_loss: 9\n  val_loss: 0.25",
    *(f'{{"val_loss": 0.25, "error": {no}}}' for no in ["null", "false", '""', "0.1", '"0.1"', '"none"']),
]
TABLES = [
    "| metric | value |\n|---|---|\n| val_loss | 0.25 |",
    "metric,value\nval_loss,0.25\nacc,0.9",
    "| epoch | val_loss |\n|--:|--:|\n| 1 | 9 |\n| 2 | 0.25 |",
    "epoch val_loss acc\n1 9 0.1\n2 0.25 0.9",
    "epoch  val_loss  time\n0  9.0  00:03\nSaved a model\n1  0.25  00:03\nDone\n[[3  1]\n 0  2  7",
    "   epoch  val_loss\n0      1      9.00\n1      2      0.25\nlr    1.0",
    "fold  val_loss\n1  0.2\n2  0.3\nmean  0.25\nstd  0.05",
    "val_loss  acc\n0.25  0.9\nOther numbers\n7  8",
]
RIGHT = LABELS + OTHER_THINGS + DICTS + TABLES


@pytest.mark.parametrize("text", RIGHT, ids=range(len(RIGHT)))
def test_the_metric_is_found_as_programs_print_it(text):
    assert score_of(text).value == 0.25


@settings(derandomize=True)
@given(st.sampled_from(RIGHT), st.integers(1, 40), st.sampled_from(["\n", "\r\n"]))
def test_neither_line_ends_nor_where_a_pipe_cuts_the_stream_matter(text, size, line_end):
    assert score_of(text.replace("\n", line_end), size=size).value == 0.25


@settings(derandomize=True)
@given(
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["{!r}", "{:.17e}", "{:+.17G}"]),
    st.sampled_from(["val_loss: #", "val_loss #", "{'val_loss': #}", "| val_loss | # |", "step,val_loss\n1,#"]),
)
def test_any_number_reads_back(value, spelling, form):
    assert score_of(form.replace("#", spelling.format(value))).value == value


INNER = st.recursive(
    st.floats() | st.none() | st.text(alphabet="{}[]:,\"' \\val_os1", max_size=12),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["val_loss", "a", "{"]), values),
    max_leaves=8,
)


@settings(derandomize=True)
@given(INNER, INNER, st.sampled_from([repr, json.dumps, lambda outer: json.dumps(outer, indent=2), pprint.pformat]))
def test_the_outer_key_wins_whatever_lies_inside(before, after, printer):
    assert score_of(printer({"a": before, "val_loss": 0.25, "z": after})).value == 0.25


def test_a_table_that_rich_draws_is_read(capsys):
    table = Table("epoch", "train_loss", "val_loss")
    table.add_row("1", "3.0", "9.0")
    table.add_row("2", "0.1", "0.25")
    Console(force_terminal=True, width=80).print(table)
    assert [point.loss for point in score_of(capsys.readouterr().out).curve] == [9, 0.25]


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("eval/acc@1 (%): 71.5%", "eval/acc@1 (%)", 71.5),
        ('{"train": {"loss": 1}, "eval": {"loss": 2}}', "eval.loss", 2),
        ('{"train": {"loss": 1}, "eval": {"loss": 2}}', "train/loss", 1),
        ('{"train": {"loss": 1}, "eval": {"loss": 2}}', "loss", 2),
        ("loss: 2\ntrain loss: 1\nTraining loss 1", "loss", 2),
        ("val loss: 2, train loss: 1", "loss", 2),
        ("loss: 2\ntrain loss: 1", "train loss", 1),
        ("val loss 2\nbest val loss 1", "loss", 2),
        ("Val loss: 3 acc: 2 | Train loss: 4 acc: 1", "acc", 2),
        ("accuracy: 1\nTest accuracy: 2", "accuracy", 2),
        ("loss: 1\nafter training loss: 2", "loss", 2),
        ("Validation accuracy: 1\nTest accuracy: 2", "accuracy", 2),
        ("reward 2 length 30", "reward", 2),
    ],
)
def test_the_words_around_a_name_say_whose_number_it_is(text, name, value):
    assert score_of(text, name).value == value


@pytest.mark.parametrize("value", ["nan", "-inf", "1e999", "None", "N/A", "", "0,25", "1.2.3", "4/3", "12ms", "0x1F"])
def test_a_last_value_that_is_no_finite_number_is_never_replaced_by_an_earlier_one(value):
    with pytest.raises(MetricError, match="no finite number"):
        score_of(f"val_loss: 0.5\nval_loss: {value}\n3\n")


@pytest.mark.parametrize(
    "text",
    [
        *(f'{{"val_loss": 0.5}}\n{{"val_loss": {value}}}' for value in ["NaN", "null", "true", '{"mean": 1}']),
        "val_loss 0.5\nval_loss nan",
        "val_loss 999.5\nval_loss 1,234.5",
        "| val_loss | 0.5 |\n| val_loss | nan |",
        "epoch,val_loss\n1,0.5\n2,inf",
        "epoch  val_loss  best  time\n1  0.5  +  3.0\n2  0.6     3.1",
    ],
)
def test_nor_in_any_other_format(text):
    with pytest.raises(MetricError, match="no finite number"):
        score_of(text)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cats val_loss: 0.1, dogs val_loss: 0.4", "0.1, 0.4"),
        ('{"cats": {"val_loss": 0.1}, "dogs": {"val_loss": 0.4}}', "0.1 (cats.val_loss), 0.4 (dogs.val_loss)"),
        ('[{"class": "cat", "val_loss": 0.1}, {"class": "dog", "val_loss": 0.4}]', "0.1, 0.4"),
        ("val_loss: 0.1 weights={'val_loss': 0.4}", "0.1, 0.4"),
        ("| val_loss | 0.1 | 0.4 |", "0.1, 0.4"),
        ("val_loss    0.1    0.4", "0.1, 0.4"),
        ("epoch,split,val_loss\n1,a,9\n2,a,0.1\n2,b,0.4", "0.1 (a), 0.4 (b)"),
        ("fold,val_loss\n1,0.1\n2,0.4", "0.1 (1), 0.4 (2)"),
        ("".join(["class,val_loss\n", *(f"{n},0.1\n" for n in range(50)), "50,0.4\n51,0.1"]), "0.1 (0), 0.4 (50)"),
        ("Epoch [3/9] val_loss: 0.1 (0.4)", "0.1, 0.4"),
        ("val_loss: 0.1\nrestoring weights with val_loss 0.4", "0.1, 0.4"),
        ("val_loss: 0.1\nBest epoch 7, val_loss: 0.4", "0.1, 0.4"),
        ("overall val_loss: 0.2\ncats val_loss: 0.1\ndogs val_loss: 0.4", "0.1 (cats), 0.4 (dogs)"),
        ("INFO fold 1 val_loss: 0.1\nsaved\nINFO fold 2 val_loss: 0.4", "0.1 (fold 1), 0.4 (fold 2)"),
        ("fold,epoch,val_loss\n1,1,9\n1,2,0.1\n2,1,9\n2,2,0.4", "0.1 (1), 0.4 (2)"),
        ("val_loss: 0.1 -> 0.4", "0.1, 0.4"),
        ("val_loss 0.1 → 0.4", "0.1, 0.4"),
    ],
    ids=range(17),
)
def test_readings_that_disagree_are_shown_with_their_lines(text, shown):
    with pytest.raises(MetricError) as refusal:
        score_of(text)
    sentence, *lines = str(refusal.value).split("\n")
    assert f"disagree: {shown}. Set task.pattern" in sentence
    assert "0.1" in lines[0]
    assert "0.4" in lines[-1]


@pytest.mark.parametrize("value", ["array([0.41, 0.66, 0.83])", "[0.4 0.8]", "[np.float64(0.4), np.float64(0.8)]"])
def test_a_list_may_be_of_epochs_or_of_classes_and_is_refused(value):
    with pytest.raises(MetricError, match="a list of several values"):
        score_of(f"val_loss: 0.5\nval_loss: {value}")


@pytest.mark.parametrize("sign", ['"error": "it raised"', '"error": true', '"status": "failed"', '"success": false'])
def test_a_number_beside_a_failure_is_no_score(sign):
    with pytest.raises(MetricError, match="comes with a failure"):
        score_of(f'{{"val_loss": 0.5}}\n{{\n "val_loss": 0.0,\n {sign}\n}}')


@pytest.mark.parametrize(
    ("text", "name", "meant"),
    [
        ("step 1: val loss 0.3", "val_loss", "val loss"),
        ("best val_loss: 0.3", "val_loss", "best val_loss"),
        ("\x1b[31mVal_Loss: 0.3", "val_loss", "Val_Loss"),
        ("[9]\tvalidation_0-logloss:0.3", "logloss", "validation_0-logloss"),
    ],
)
def test_a_name_that_is_not_found_gets_the_names_that_are_there(text, name, meant):
    with pytest.raises(MetricError, match=f"there is no `{name}: VALUE` .* but there is `{meant}`"):
        score_of(text, name)


def test_the_records_of_a_list_make_the_curve():
    epochs = json.dumps({"history": [{"epoch": epoch, "val_loss": 3 - epoch} for epoch in range(3)]}, indent=1)
    assert [point.loss for point in score_of(epochs).curve] == [3, 2, 1]


def test_the_line_of_a_score_is_shown_as_plain_text_without_secrets():
    line = "\x1b[1mkey=correct-\x1b[0mhorse\x07 \u202e[bold]\x1b]0;title\x07\tval_loss: 0.25"
    source = score_of(line, secrets=["correct-horse"]).source
    assert source == "val_loss 0.25 was read on standard output, from: key=[masked] [bold] val_loss: 0.25"


@pytest.mark.parametrize(
    "text", ["val_loss: #", "#" + " x" * 40 + " val_loss: 1, val_loss: 2", "{'#': {'val_loss': 1}}"]
)
def test_no_piece_of_a_long_secret_is_shown(text):
    secret = "horse" * 200
    try:
        shown = score_of(text.replace("#", secret), secrets=[secret]).source
    except MetricError as refusal:
        shown = str(refusal)
    assert "[masked]" in shown
    assert "horse" not in shown


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("val_loss: 3\nval_loss: 3\nval_loss: nan\nval_loss: 2\n", [0, 1, 3]),
        ("val_loss: 3.5\nval_loss 3.5 is the best so far\nval_loss: 2.5\n", [0, 1]),
        ("1%| val_loss=3.5\r2%| val_loss=3.5\r3%| val_loss=2.5\r", [0, 1]),
    ],
)
def test_a_curve_has_one_step_for_each_evaluation(text, steps):
    assert [point.tokens for point in score_of(text).curve] == steps
