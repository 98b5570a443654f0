import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical, nodes
from nightloop.models.fields import SettingError
from nightloop.models.files import load, read_document
from nightloop.models.parse import parse
from nightloop.models.selectors import select
from nightloop.models.size import size
from tests.models.drawn import documents
from tests.support import ATTENTION, MLP, MOE, stack

CSA = {"type": "csa", "n_heads": 2}
WIDE = MLP | {"hidden_dim": 64}


@pytest.mark.parametrize(
    ("written", "layers"),
    [
        (3, [3]),
        ("array(20,3)", [20, 23, 26]),
        ("array(4,2,3)", [4, 6, 8]),
        (["array(4,4,6)", 27], [4, 8, 12, 16, 20, 24, 27]),
        (" Array( 26 , 1 ) ", [26, 27]),
    ],
)
def test_selectors(written, layers):
    assert select(written, 27, "layers") == layers


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "the setting: [] is not an object"),
        ({}, "forward: missing"),
        (stack(dmodel=8), "dmodel: unknown key. Did you mean d_model?"),
        (stack(d_model=10**12), "d_model: 1000000000000 is not allowed. Write a whole number from 1 to 65536"),
        (stack(d_model=True), "d_model: True is not allowed"),
        (stack(max_len=64), "max_len: has no effect"),
        ({"act": "relu2", "forward": [{"time_loop": {"body": [{"type": "elman"}]}}, {"lm_head": {}}]}, "explodes"),
        (stack(depth=257), "layer_loop.iteration: 257 is not allowed"),
        (stack(ATTENTION | {"type": "atention"}, MLP), "body[0].type: 'atention' is unknown. Did you mean attention?"),
        (stack(ATTENTION | {"n_heads": 3}, MLP), "body[0].n_heads: 3 heads do not divide d_model 16"),
        (stack(ATTENTION | {"n_heads": 4, "n_kv_heads": 3}, MLP), "body[0].n_kv_heads: 3 does not divide"),
        (stack(ATTENTION | {"rope_dim": 10}, MLP), "body[0].rope_dim: RoPE cannot turn 10"),
        (stack(ATTENTION | {"rope_theta": float("nan")}, MLP), "body[0].rope_theta: nan is not allowed"),
        (stack(ATTENTION), "body: has no M item"),
        (stack(MLP, ATTENTION), "body[1]: an A item follows an M item"),
        (stack(ATTENTION | {"layers": [1]}, MLP), "body[0].layers: the first A item serves every layer"),
        (stack(ATTENTION, MLP, WIDE), "body[2].layers: missing"),
        (stack(ATTENTION, MLP, {"type": "mlp", "layers": [2]}), "body[2].hidden_dim: missing, and never inherited"),
        (stack(ATTENTION, MLP, WIDE | {"layers": [3]}), "body[2].layers: layer 3 is past the last layer, 2"),
        (stack(ATTENTION, MLP, WIDE | {"layers": "array(1,1,999999)"}), "layer 3 is past the last"),
        (stack(ATTENTION, MLP, WIDE | {"layers": [2, "array(1,1)"]}), "layer 2 is named twice"),
        (stack(ATTENTION, MLP, WIDE | {"layers": [0]}), "0 is not a selector"),
        (stack(ATTENTION, MLP, WIDE | {"layers": "array(1,1+1)"}), "is not a selector"),
        (stack(ATTENTION, MLP, WIDE | {"layers": 2}, MLP | {"layers": 2}), "body[3].layers: layer 2 is taken by"),
        (stack(loop={"share": {"attn_weights": [[2, 1]]}}), "layer 1 would run before its producer"),
        (stack(loop={"share": {"attn_weights": [1, 2]}}), "a group needs two layers or more"),
        (stack(depth=3, loop={"share": {"mlp_weights": [[1, 2], [2, 3]]}}), "layer 2 is in an earlier group"),
        (stack(loop={"share": {"mlp_weights": [[1, 2]]}, "share_weights": True}), "not allowed beside share_weights"),
        (
            stack(ATTENTION, MLP, WIDE | {"layers": 2}, loop={"share": {"mlp_weights": [[1, 2]]}}),
            "see their hidden_dim",
        ),
        (stack(d_model=65536, depth=256), "parameters are too many"),
        (stack(ATTENTION, MLP | {"clamp": 10}), "body[1].clamp: has no effect unless gated is true"),
        (stack(ATTENTION, MOE | {"top_k": [5, 0]}), "body[1].top_k: 5 active experts, 0 of them shared, cannot"),
        (stack(ATTENTION, MOE | {"top_k": [1, 1]}), "Keep shared < active <= n_experts"),
        (stack(ATTENTION, MOE | {"top_k": 2}), "List 2 numbers: [active in all, shared]"),
        (stack(CSA | {"window": 2}, MLP), "body[0].window: a window of 2 would leave tokens"),
        (stack(CSA | {"index_dim": 4}, MLP), "State a rope_dim of at most index_dim"),
        (stack({"type": "mamba"}, loop={"residual": "parallel"}), "residual: parallel needs an M item"),
        (stack(norm="post_rms_norm", loop={"residual": "mhc"}), "post_rms_norm has no meaning under the mhc"),
        (stack(loop={"residual": {"type": "mhc", "block_size": 2}}), "residual.block_size: unknown key"),
        (stack(loop={"residual": ["mhc", "attnres"]}), "residual: ['mhc', 'attnres'] is unknown"),
        (stack(loop={"execution": [1, 1]}), "execution: layer 2 never runs"),
        (stack(loop={"execution": [1, 2, 3]}), "execution[2]: 3 is not allowed"),
        (stack(loop={"execution": [2, 1], "share": {"kv": [[1, 2]]}}), "layer 2 would run before its producer"),
        (stack(loop={"repeat_untie": ["mlp.down"]}), "repeat_untie: has no effect, as no layer runs twice"),
        (stack(loop={"execution": [1, 2, 2], "repeat_untie": ["mlp.dwn"]}), "Did you mean mlp.down?"),
        (stack(loop={"share": {"topk": [[1, 2]]}}), "see their type. Name layers of one type, from: csa."),
        (stack(CSA, CSA | {"rate": 2, "layers": 2}, MLP, loop={"share": {"compressed_kv": [[1, 2]]}}), "their rate"),
        (stack(CSA, MLP, depth=3, loop={"share": {"topk": [[1, 2]], "index_k": [[2, 3]]}}), "makes no index keys"),
        (stack(loop={"over-encoding": {"layers": [5]}}), "sublayer 5 is past the last sublayer, 4"),
        (stack(loop={"over-encoding": {"layers": 1, "heads": 3}}), "heads: 3 does not divide d_model 16"),
        (stack(loop={"over-encoding": {"layers": 1}, "residual": "attnres"}), "the attnres residual has no one stream"),
        (stack(loop={"over-encoding": {"layers": 2}, "residual": "parallel"}), "Name sublayer 1 instead"),
        ({"forward": [{"lm_head": {}}, {"lm_head": {}}]}, "forward[0]: lm_head comes once, and last"),
        ({"forward": [{"time_loop": {"body": [ATTENTION]}}, {"lm_head": {}}]}, "is unknown. Use one of: elman, mlp"),
        ({"forward": [{"lm_head": {}}] * 9}, "Write a list of 1 to 8 entries"),
    ],
)
def test_a_bad_setting_gets_its_path_the_rule_and_a_mend(document, message):
    with pytest.raises(SettingError) as error:
        parse(document)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "spellings",
    [
        [
            stack(),
            stack(vocab_size=1024, norm="pre_rms_norm", head={"tie_embedding": True}),
            stack(ATTENTION | {"n_kv_heads": 2, "head_dim": 8.0, "rope_theta": 10000}, MLP),
            stack({"Type": "Attention", "N_HEADS": 2}, MLP),
            stack(ATTENTION, WIDE, MLP | {"layers": "array(1,1)"}),
            {"d_model": 16, "forward": [stack(depth=1)["forward"][0]] * 2 + [{"lm_head": {}}]},
        ],
        [stack(ATTENTION, MLP, WIDE | {"layers": 2}), stack(ATTENTION, WIDE, MLP | {"layers": [1]})],
        [stack(norm="post_layer_norm"), stack(loop={"norm": "post_layer_norm"})],
        [
            stack(loop={"share_weights": True}),
            stack(loop={"share": {"attn_weights": [[1, 2]], "mlp_weights": ["array(1,1)"]}}),
        ],
        [stack(loop={"residual": "mhc"}), stack(loop={"residual": {"type": "MHC", "streams": 4}})],
        [stack(), stack(loop={"residual": "standard", "execution": [2, 1]}, **{"$schema": "setting.schema.json"})],
        [
            stack(ATTENTION, MLP, WIDE | {"layers": 1}, loop={"execution": [2, 1, 2]}),
            stack(ATTENTION, MLP, WIDE | {"layers": 2}, loop={"execution": [1, 2, 1]}),
        ],
        [stack(CSA, MLP, loop={"share": {"topk": [[1, 2]]} | more}) for more in ({}, {"index_k": [[1, 2]]})],
        [stack(depth=1), stack(depth=1, loop={"share_weights": True})],
        [{"forward": [{"lm_head": {}}]}, {"act": "gelu", "forward": [{"lm_head": {}}]}],
    ],
)
def test_spellings_of_one_model_have_one_id_and_one_canonical_form(spellings):
    assert len({(parse(spelling).id, json.dumps(canonical(parse(spelling)))) for spelling in spellings}) == 1


def test_ids_are_stored_so_they_never_change():
    assert load(ANCHORS["llama"].path).id == "660d9ada1c6f"
    assert len({load(anchor.path).id for anchor in ANCHORS.values() if anchor.group == "q"}) == 21


@pytest.mark.parametrize("name", ANCHORS)
def test_anchors_are_written_as_briefly_as_they_can_be(name):
    assert nodes(read_document(ANCHORS[name].path)) == nodes(canonical(load(ANCHORS[name].path)))


def test_description_length_and_size_of_llama():
    llama = load(ANCHORS["llama"].path)
    assert nodes(canonical(llama)) == 11
    assert size(llama, 511).parameters == 1024 * 128 + 4 * (4 * 128**2 + 3 * 128 * 384 + 2 * 128) + 128


@settings(max_examples=200)
@given(documents())
def test_the_canonical_form_is_the_same_model_and_no_longer(document):
    setting = parse(document)
    shortest = json.loads(json.dumps(canonical(setting)))
    assert parse(shortest) == setting
    assert parse(shortest).id == setting.id
    assert canonical(parse(shortest)) == shortest
    if len(setting.loops) == len(document["forward"]) - 1:
        assert nodes(shortest) <= nodes(document)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(documents(), JUNK, st.randoms(use_true_random=True))
def test_junk_anywhere_is_accepted_or_named(document, junk, rng):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    document = json.loads(json.dumps(document))
    node, key = rng.choice(list(places(document)))
    node[key] = junk
    try:
        setting = parse(document)
    except SettingError as error:
        assert ": " in str(error)
    else:
        assert parse(canonical(setting)) == setting


def test_a_task_lends_its_vocabulary_and_length_to_a_setting_that_states_none():
    root = parse(stack(positions="learned"), vocab_size=300, context=1023).root
    assert (root["vocab_size"], root["max_len"]) == (300, 1023)
    with pytest.raises(SettingError, match="vocab_size: 1024 differs from the task's 300"):
        parse(stack(vocab_size=1024), vocab_size=300)
    with pytest.raises(SettingError, match="max_len: 64 positions cannot hold"):
        parse(stack(positions="learned", max_len=64), context=511)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(stack(), indent=2), encoding, newline="\r\n")
    assert load(tmp_path / "a.json") == parse(stack())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"d_model": 8,\n}', "a.json:3:1|a.json:2:13"),
        (b'{"d_model": 8, "d_model": 9}', "'d_model' appears twice"),
        (b"[" * 100_000, "nested far deeper"),
        (b" " * 2**21, "over 1,048,576 bytes"),
        (b'{"act": "\xe9"}', "not UTF-8"),
        (b"", "a.json:1:1"),
    ],
    ids=["comma", "duplicate", "nested", "huge", "latin-1", "empty"],
)
def test_a_broken_file(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.json")
