"""Our models against independent implementations, with the weights copied over."""

import pytest
import torch
import transformers as hf

from nightloop.models.anchors import ANCHORS
from nightloop.models.parse import load, parse
from tests.models.drawn import redrawn
from tests.support import ATTENTION, MLP, stack

IDS = torch.randint(1024, (2, 150), generator=torch.Generator().manual_seed(0))
FP32_ANGLES = 1e-4  # transformers keeps RMSNorm and RoPE in fp32, whatever the model's type
Q_SIZE = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA_SIZE = Q_SIZE | {"intermediate_size": 384, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}


def anchor(name):
    return redrawn(load(ANCHORS[name].path))


def layers(model):
    sublayers = model.loops[0].sublayers
    return zip(sublayers[::2], sublayers[1::2], strict=True)


def copy(*pairs):
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())


def assert_same_logits(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours(IDS), theirs.eval()(IDS).logits, atol=tolerance, rtol=0)


def llama_twin(ours, twin):
    twin.double()
    copy((twin.model.embed_tokens, ours.embedding.tokens), (twin.model.norm, ours.head.norm))
    copy((twin.lm_head, ours.head.logits))
    for theirs, (a, m) in zip(twin.model.layers, layers(ours), strict=True):
        copy((theirs.input_layernorm, a.norm), (theirs.post_attention_layernorm, m.norm))
        copy(*((getattr(theirs.self_attn, f"{n[0]}_proj"), getattr(a.branch, n)) for n in ("q", "k", "v", "out")))
        copy(*((getattr(theirs.mlp, f"{n}_proj"), getattr(m.branch, n)) for n in ("gate", "up", "down")))
        if hasattr(theirs.self_attn, "q_norm"):
            copy((theirs.self_attn.q_norm, a.branch.q_norm), (theirs.self_attn.k_norm, a.branch.k_norm))
    return twin


@pytest.mark.parametrize(("name", "depth"), [("llama", 4), ("looped", 4), ("llama-shared", 6)])
def test_llama_and_its_shared_forms_unrolled(name, depth):
    ours = anchor(name)
    twin = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA_SIZE | {"num_hidden_layers": depth}))
    assert_same_logits(ours, llama_twin(ours, twin), FP32_ANGLES)


def test_shared_layers_are_the_ones_named():
    attentions, mlps = zip(*layers(anchor("llama-shared")), strict=True)
    assert [attentions.index(layer) for layer in attentions] == [0, 1, 0, 3, 0, 5]
    assert [mlps.index(layer) for layer in mlps] == [0, 1, 2, 1, 4, 1]


def test_mistral():
    ours = anchor("mistral")
    twin = hf.MistralForCausalLM(hf.MistralConfig(**LLAMA_SIZE, num_key_value_heads=2, sliding_window=128))
    assert_same_logits(ours, llama_twin(ours, twin), FP32_ANGLES)


def test_qk_norm_bias_head_width_and_an_untied_head():
    attention = ATTENTION | {"n_heads": 4, "n_kv_heads": 1, "head_dim": 16, "qk_norm": True, "bias": True}
    mlp = MLP | {"hidden_dim": 384, "gated": True}
    ours = redrawn(
        parse(stack(attention | {"rope_theta": 500}, mlp, depth=4, d_model=128, head={"tie_embedding": False}))
    )
    config = hf.Qwen3Config(
        **LLAMA_SIZE | {"tie_word_embeddings": False},
        num_key_value_heads=1,
        head_dim=16,
        attention_bias=True,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    )
    assert_same_logits(ours, llama_twin(ours, hf.Qwen3ForCausalLM(config)), FP32_ANGLES)


def test_gpt2():
    ours = anchor("gpt2")
    twin = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=1024, n_positions=512, n_embd=128, n_layer=4, n_head=4)).double()
    body = twin.transformer
    copy((body.wte, ours.embedding.tokens), (body.wpe, ours.embedding.positions), (body.ln_f, ours.head.norm))
    for theirs, (a, m) in zip(body.h, layers(ours), strict=True):
        copy((theirs.ln_1, a.norm), (theirs.ln_2, m.norm))
        for fused, maps in {
            theirs.attn.c_attn: [a.branch.q, a.branch.k, a.branch.v],
            theirs.attn.c_proj: [a.branch.out],
            theirs.mlp.c_fc: [m.branch.up],
            theirs.mlp.c_proj: [m.branch.down],
        }.items():
            weight, bias = torch.cat([one.weight for one in maps]), torch.cat([one.bias for one in maps])
            fused.load_state_dict({"weight": weight.T, "bias": bias})
    assert_same_logits(ours, twin)


def test_bert():
    ours = anchor("bert-causal")
    twin = hf.BertLMHeadModel(hf.BertConfig(**Q_SIZE, intermediate_size=512, layer_norm_eps=1e-5, is_decoder=True))
    embeddings, head = twin.double().bert.embeddings, twin.cls.predictions
    torch.nn.init.zeros_(embeddings.token_type_embeddings.weight)
    copy((embeddings.position_embeddings, ours.embedding.positions), (embeddings.LayerNorm, ours.embedding.norm))
    copy((embeddings.word_embeddings, ours.embedding.tokens), (head.decoder, ours.head.logits))
    copy((head.transform.dense, ours.head.transform[0]), (head.transform.LayerNorm, ours.head.norm))
    for theirs, (a, m) in zip(twin.bert.encoder.layer, layers(ours), strict=True):
        inner, after = theirs.attention.self, theirs.attention.output
        copy((inner.query, a.branch.q), (inner.key, a.branch.k), (inner.value, a.branch.v))
        copy((after.dense, a.branch.out), (after.LayerNorm, a.norm), (theirs.output.LayerNorm, m.norm))
        copy((theirs.intermediate.dense, m.branch.up), (theirs.output.dense, m.branch.down))
    assert_same_logits(ours, twin)


def test_rnn():
    ours, twin = anchor("rnn"), torch.nn.RNN(128, 128, batch_first=True).double()
    cell = ours.loops[0].sublayers[0].branch
    weights = {"weight_ih_l0": cell.input.weight, "weight_hh_l0": cell.recurrent.weight}
    twin.load_state_dict(weights | {"bias_ih_l0": cell.input.bias, "bias_hh_l0": torch.zeros(128)})
    torch.testing.assert_close(ours(IDS), ours.head(twin(ours.embedding.tokens(IDS))[0]))
