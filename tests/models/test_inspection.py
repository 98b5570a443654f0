import json
from itertools import product
from unittest.mock import patch

import jsonschema
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.utils.flop_counter import FlopCounterMode

from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical
from nightloop.models.compiler import build
from nightloop.models.describe import norm_counts
from nightloop.models.distance import Edit, coordinate_edits, semantic_edits
from nightloop.models.files import load, read_document
from nightloop.models.modules import attention as attention_module
from nightloop.models.parse import parse
from nightloop.models.schema import json_schema
from nightloop.models.size import size
from nightloop.models.specs import attention as attention_spec
from tests.models.drawn import documents, redrawn
from tests.support import ATTENTION, MLP, graph_for, stack

WIDE = MLP | {"hidden_dim": 64}
VALIDATOR = jsonschema.Draft202012Validator(json_schema())


def distance(a, b):
    return len(semantic_edits(a, b))


def test_spelling_shows_only_in_the_coordinate_distance():
    plain = stack()
    spelled_out = stack(ATTENTION | {"head_dim": 8}, MLP, norm="pre_rms_norm")
    assert distance(parse(plain), parse(spelled_out)) == 0
    fields = {edit.field for edit in coordinate_edits(plain, spelled_out)}
    assert fields == {"norm", "forward[0].layer_loop.body[0].head_dim"}


def test_edits_name_the_layer_and_field():
    edits = semantic_edits(parse(stack()), parse(stack(ATTENTION, MLP, WIDE | {"layers": 2}, act="gelu")))
    assert edits == [Edit("root", "act", "silu", "gelu"), Edit("layer 2", "M.hidden_dim", 32, 64)]


def test_a_layer_put_in_the_middle_does_not_shift_the_rest():
    short = parse(stack(ATTENTION, MLP, WIDE | {"layers": [2]}))
    long = parse(stack(ATTENTION, MLP | {"gated": True}, MLP | {"layers": 1}, WIDE | {"layers": 3}, depth=3))
    assert {edit.place for edit in semantic_edits(short, long)} == {"add layer 2"}


def assert_metric(matrix, same):
    for a, b, c in product(range(len(matrix)), repeat=3):
        assert matrix[a][b] == matrix[b][a]
        assert (matrix[a][b] == 0) == same(a, b)
        assert matrix[a][c] <= matrix[a][b] + matrix[b][c]


@settings(max_examples=40)
@given(documents(), documents(), documents())
def test_the_semantic_distance_is_a_metric(a, b, c):
    all_three = [parse(a), parse(b), parse(c), parse(canonical(parse(a)))]
    assert_metric([[distance(x, y) for y in all_three] for x in all_three], lambda i, j: all_three[i] == all_three[j])


def test_structure_alone_sets_settings_apart():
    loops = [
        {},
        {"share": {"kv": [[1, 2]]}},
        {"share": {"kv": [[1, 3]]}},
        {"share": {"attn_weights": [[1, 2]]}},
        {"share": {"mlp_weights": [[1, 2]]}},
        {"iteration": 2, "execution": [1, 1, 2]},
        {"iteration": 2, "execution": [1, 2, 1]},
        {"iteration": 2, "execution": [1, 2, 1], "repeat_untie": ["mlp.up"]},
        {"over-encoding": {"layers": 1}},
        {"over-encoding": {"layers": 2}},
        {"residual": "mhc"},
    ]
    halves = [stack(depth=depth, loop={"residual": "mhc"})["forward"][0] for depth in (1, 2)]
    distinct = [parse(stack(depth=3, loop=loop)) for loop in loops]
    distinct += [parse({"d_model": 16, "forward": [*order, {"lm_head": {}}]}) for order in (halves, halves[::-1])]
    assert len({setting.id for setting in distinct}) == len(distinct)
    assert_metric([[distance(a, b) for b in distinct] for a in distinct], int.__eq__)


def test_the_distance_command(tmp_path, cli):
    assert_metric(json.loads(cli(tmp_path, "setting", "distance", "--all", "--json"))["distances"], int.__eq__)
    report = json.loads(cli(tmp_path, "setting", "distance", "llama", "mistral", "--json"))
    assert (report["distance"], report["coordinate_distance"]) == (8, 2)
    assert "layer 4: A.n_kv_heads 4 -> 2, A.window 0 -> 128" in cli(tmp_path, "setting", "distance", "llama", "mistral")


def test_show_lists_what_runs_and_the_lock_groups(tmp_path, cli):
    shown = json.loads(cli(tmp_path, "setting", "show", "pg-depth-recurrence", "--json"))
    assert [row["layer"] for row in shown["layers"][::2]] == [1, 2, 3, 3, 4]
    assert [row["parameters"] for row in shown["layers"][6:8]] == [128, 128 + 512 * 128]
    assert shown["parameters"] == sum(row["parameters"] for row in shown["layers"]) + 1024 * 128 + 128
    assert "forward[0].layer_loop.body[0].n_heads" in shown["lock_groups"]["attention.heads"]["members"]
    assert "topk from layer 5" in cli(tmp_path, "setting", "show", "deepseek-v4-reuse")


@pytest.mark.parametrize("name", ANCHORS)
def test_flops_against_torchs_count_of_matrix_products(name, monkeypatch):
    setting = load(ANCHORS[name].path)
    model = build(setting, graph_for(setting))
    monkeypatch.setenv("NIGHTLOOP_KERNELS", "off")  # torch cannot count inside them
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.randint(1024, (1, 511)))
    # Ours counts useful work: it has the scans, which are no products, and lacks the masked scores.
    assert size(setting, 511).flops == pytest.approx(counter.get_total_flops() / 511, rel=0.25)


@given(documents())
def test_the_schema_accepts_legal_settings(document):
    VALIDATOR.validate(document)
    VALIDATOR.validate(canonical(parse(document)))


def test_the_schema_accepts_the_anchors_and_catches_slips():
    VALIDATOR.check_schema(json_schema())
    assert all(VALIDATOR.is_valid(read_document(anchor.path)) for anchor in ANCHORS.values())
    slips = [
        stack(dmodel=1),
        stack(act="relu"),
        stack({"type": "attention"}, MLP),
        stack(ATTENTION | {"gated": True}, MLP),
    ]
    assert not any(
        map(VALIDATOR.is_valid, [*slips, stack(depth=0), stack(loop={"residual": {"type": "mhc", "streams": 1}})])
    )


@pytest.mark.parametrize("name", ["QUERY_BLOCK", "MOST_KEYS_IN_BLOCKS", "GATE_CHANNELS"])
def test_the_spec_of_attention_has_the_constants_of_its_module(name):
    assert getattr(attention_spec, name) == getattr(attention_module, name)


def norms_that_run(setting):
    """Counts torch's norms while decoding. Some run only as a block ends, and a brain's only as a chunk begins."""
    model = redrawn(setting)
    ids = torch.zeros(1, 94, dtype=torch.long)  # every block and chunk ends two tokens later
    counts = []
    with torch.no_grad():
        _, state = model.decode(ids)
        for _ in range(3):
            with (
                patch.object(F, "layer_norm", wraps=F.layer_norm) as layer_norm,
                patch.object(F, "rms_norm", wraps=F.rms_norm) as rms_norm,
            ):
                _, state = model.decode(ids[:, :1], state)
            counts.append(layer_norm.call_count + rms_norm.call_count)
    usual, at_an_end, at_a_beginning = counts
    return at_an_end + at_a_beginning - usual


@pytest.mark.parametrize("name", ANCHORS)
def test_every_norm_of_an_anchor_is_counted(name):
    setting = load(ANCHORS[name].path)
    assert sum(norm_counts(setting).values()) == norms_that_run(setting)


@settings(max_examples=30)
@given(documents())
def test_every_norm_of_a_random_setting_is_counted(document):
    setting = parse(document)
    assert sum(norm_counts(setting).values()) == norms_that_run(setting)


def test_show_tells_the_pure_models_apart(tmp_path, cli):
    assert "Normalisation layers: 3 inside mechanisms." in cli(tmp_path, "setting", "show", "fly-pure")
    assert "It has no normalisation layer." in cli(tmp_path, "setting", "show", "fly-spiking")
