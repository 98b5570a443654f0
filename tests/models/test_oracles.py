"""Our models against independent implementations, with the weights copied over."""

import pytest
import torch
import transformers as hf

from benchmarks.twins import LLAMA_SIZE, MLA_SIZE, Q_SIZE
from benchmarks.twins import twin as twin_of
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load, read_document
from nightloop.models.parse import parse
from tests.models.drawn import redrawn
from tests.support import ATTENTION, MLP, MOE, stack

IDS = torch.randint(1024, (2, 150), generator=torch.Generator().manual_seed(0))
FP32_ANGLES = 1e-4  # transformers keeps RMSNorm and RoPE in fp32, whatever the model's type


def anchor(name):
    return redrawn(load(ANCHORS[name].path))


def layers(model):
    sublayers = model.loops[0].sublayers
    return zip(sublayers[::2], sublayers[1::2], strict=True)


def copy(*pairs):
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())


def assign(*pairs):
    with torch.no_grad():
        for theirs, ours in pairs:
            theirs.copy_(ours.reshape(theirs.shape))


def copy_feed_forward(theirs, ours):
    if not hasattr(ours, "router"):
        return copy(*((getattr(theirs, f"{name}_proj"), getattr(ours, name)) for name in ("gate", "up", "down")))
    assign((theirs.experts.gate_up_proj, torch.cat([ours.gate.weight, ours.up.weight], dim=1)))
    assign((theirs.experts.down_proj, ours.down.weight), (theirs.gate.weight, ours.router.weight))
    if ours.assigned is not None:
        assign((theirs.gate.tid2eid, ours.assigned))
    elif hasattr(theirs.gate, "e_score_correction_bias"):
        assign((theirs.gate.e_score_correction_bias, ours.choice_bias))
    else:
        ours.choice_bias.zero_()
    return ours.shared and copy_feed_forward(theirs.shared_experts, ours.shared)


def assert_same_logits(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours(IDS), theirs.eval()(IDS).logits, atol=tolerance, rtol=0)


def llama_twin(ours, twin):
    twin.double()
    copy((twin.model.embed_tokens, ours.embedding.tokens), (twin.model.norm, ours.head.norm))
    copy((twin.lm_head, ours.head.logits))
    for theirs, (a, m) in zip(twin.model.layers, layers(ours), strict=True):
        copy((theirs.input_layernorm, a.norm), (theirs.post_attention_layernorm, m.norm))
        copy(*((getattr(theirs.self_attn, f"{n[0]}_proj"), getattr(a.branch, n)) for n in ("q", "k", "v", "out")))
        copy_feed_forward(theirs.mlp, m.branch)
        if hasattr(theirs.self_attn, "q_norm"):
            copy((theirs.self_attn.q_norm, a.branch.q_norm), (theirs.self_attn.k_norm, a.branch.k_norm))
    return twin


@pytest.mark.parametrize(("name", "depth"), [("llama", 4), ("looped", 4), ("llama-shared", 6)])
def test_llama_and_its_shared_forms_unrolled(name, depth):
    ours = anchor(name)
    twin = twin_of("llama", num_hidden_layers=depth)
    assert_same_logits(ours, llama_twin(ours, twin), FP32_ANGLES)


def test_shared_layers_are_the_ones_named():
    attentions, mlps = zip(*layers(anchor("llama-shared")), strict=True)
    assert [attentions.index(layer) for layer in attentions] == [0, 1, 0, 3, 0, 5]
    assert [mlps.index(layer) for layer in mlps] == [0, 1, 2, 1, 4, 1]


def test_mistral():
    ours = anchor("mistral")
    twin = twin_of("mistral")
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
    twin = twin_of("gpt2").double()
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
            weight = torch.cat([part.weight for part in maps])
            bias = torch.cat([part.bias for part in maps])
            fused.load_state_dict({"weight": weight.T, "bias": bias})
    assert_same_logits(ours, twin)


def test_bert():
    ours = anchor("bert-causal")
    twin = twin_of("bert-causal")
    embeddings = twin.double().bert.embeddings
    head = twin.cls.predictions
    torch.nn.init.zeros_(embeddings.token_type_embeddings.weight)
    copy((embeddings.position_embeddings, ours.embedding.positions), (embeddings.LayerNorm, ours.embedding.norm))
    copy((embeddings.word_embeddings, ours.embedding.tokens), (head.decoder, ours.head.logits))
    copy((head.transform.dense, ours.head.transform[0]), (head.transform.LayerNorm, ours.head.norm))
    for theirs, (a, m) in zip(twin.bert.encoder.layer, layers(ours), strict=True):
        inner = theirs.attention.self
        after = theirs.attention.output
        copy((inner.query, a.branch.q), (inner.key, a.branch.k), (inner.value, a.branch.v))
        copy((after.dense, a.branch.out), (after.LayerNorm, a.norm), (theirs.output.LayerNorm, m.norm))
        copy((theirs.intermediate.dense, m.branch.up), (theirs.output.dense, m.branch.down))
    assert_same_logits(ours, twin)


def test_rnn():
    ours = anchor("rnn")
    twin = torch.nn.RNN(128, 128, batch_first=True).double()
    cell = ours.loops[0].sublayers[0].branch
    weights = {"weight_ih_l0": cell.input.weight, "weight_hh_l0": cell.recurrent.weight}
    twin.load_state_dict(weights | {"bias_ih_l0": cell.input.bias, "bias_hh_l0": torch.zeros(128)})
    torch.testing.assert_close(ours(IDS), ours.head(twin(ours.embedding.tokens(IDS))[0]))


def small_anchor(name, **changes):
    """In fp32, which these twins insist on, and with weights small enough that eight layers do not amplify it."""
    document = read_document(ANCHORS[name].path)
    document["forward"][0]["layer_loop"]["body"][0].update(changes)
    return redrawn(parse(document), std=0.05).float()


def frame_twin(ours, twin):
    copy(
        (twin.model.embed_tokens, ours.embedding.tokens),
        (twin.model.norm, ours.head.norm),
        (twin.lm_head, ours.head.logits),
    )
    for theirs, (a, m) in zip(twin.model.layers, layers(ours), strict=True):
        copy((theirs.input_layernorm, a.norm), (theirs.post_attention_layernorm, m.norm))
        copy_feed_forward(theirs.mlp, m.branch)
        yield theirs, a.branch


def test_mixtral():
    ours = small_anchor("mixtral")
    assert_same_logits(ours, llama_twin(ours, twin_of("mixtral")).float(), FP32_ANGLES)


def test_the_balancing_loss():
    ours = redrawn(parse(stack(ATTENTION, MOE, depth=1)))
    auxiliary = []
    router_logits = []
    moe = ours.loops[0].sublayers[1].branch
    moe.choice_bias.zero_()
    moe.router.register_forward_hook(lambda module, inputs, output: router_logits.append(output))
    ours(IDS, auxiliary=auxiliary)
    expected = hf.models.mixtral.modeling_mixtral.load_balancing_loss_func(tuple(router_logits), 4, top_k=2)
    assert [loss.item() for loss in auxiliary] == pytest.approx([0.01 * expected.item()], rel=1e-5)


def test_mamba():
    ours = small_anchor("mamba")
    twin = twin_of("mamba")
    copy(
        (twin.backbone.embeddings, ours.embedding.tokens),
        (twin.backbone.norm_f, ours.head.norm),
        (twin.lm_head, ours.head.logits),
    )
    for theirs, sublayer in zip(twin.backbone.layers, ours.loops[0].sublayers, strict=True):
        mixer = theirs.mixer
        mamba = sublayer.branch
        torch.nn.init.normal_(mamba.conv.taps)  # or the scan would add too little to be seen
        copy((theirs.norm, sublayer.norm), (mixer.in_proj, mamba.up), (mixer.x_proj, mamba.select))
        copy((mixer.dt_proj, mamba.step), (mixer.out_proj, mamba.out))
        assign((mixer.conv1d.weight, mamba.conv.taps), (mixer.conv1d.bias, mamba.conv_bias))
        assign((mixer.A_log, mamba.log_rate.T), (mixer.D, mamba.skip))
    assert_same_logits(ours, twin, FP32_ANGLES)


def copy_mla(theirs, ours):
    copy((theirs.kv_a_proj_with_mqa, ours.kv_down), (theirs.kv_a_layernorm, ours.kv_norm))
    copy((theirs.kv_b_proj, ours.kv), (theirs.o_proj, ours.out))
    if theirs.q_lora_rank:
        copy((theirs.q_a_proj, ours.q_down), (theirs.q_a_layernorm, ours.q_norm), (theirs.q_b_proj, ours.q))
    else:
        copy((theirs.q_proj, ours.q))
    for norm in filter(None, (theirs.kv_a_layernorm, getattr(theirs, "q_a_layernorm", None))):
        norm.variance_epsilon = 1e-5  # transformers fixes these at 1e-6


def test_deepseek_v3s_rotated_latent_attention():
    mla = {"type": "mla", "n_heads": 4, "q_rank": 24, "value_dim": 20}
    ours = redrawn(parse(stack(mla, MLP | {"hidden_dim": 384, "gated": True}, depth=4, d_model=128)), std=0.05).float()
    config = hf.DeepseekV3Config(**LLAMA_SIZE, **MLA_SIZE, q_lora_rank=24, v_head_dim=20, first_k_dense_replace=4)
    twin = hf.DeepseekV3ForCausalLM(config)
    for theirs, attention in frame_twin(ours, twin):
        copy_mla(theirs.self_attn, attention)
    assert_same_logits(ours, twin, FP32_ANGLES)


def test_kimi_linear():
    ours = small_anchor("kimi-linear")
    twin = twin_of("kimi-linear")
    for layer, kda in frame_twin(ours, twin):
        theirs = layer.self_attn
        if not hasattr(theirs, "forget_gate"):
            copy_mla(theirs, kda)
            continue
        forget = theirs.forget_gate
        copy((theirs.q_proj, kda.q), (theirs.k_proj, kda.k), (theirs.v_proj, kda.v), (theirs.o_proj, kda.out))
        copy((forget.f_a_proj, kda.forget_down), (forget.f_b_proj, kda.forget), (theirs.b_proj, kda.write))
        copy((theirs.g_a_proj, kda.gate_down), (theirs.g_b_proj, kda.gate), (theirs.o_norm, kda.norm))
        assign((theirs.conv1d.weight, kda.conv.taps), (forget.dt_bias, kda.step_bias), (forget.A_log, kda.log_rate))
    assert_same_logits(ours, twin, FP32_ANGLES)


def copy_compressor(theirs, ours):
    copy((theirs.kv_proj, ours.value), (theirs.gate_proj, ours.score), (theirs.kv_norm, ours.norm))
    assign((theirs.position_bias, ours.place))


def test_deepseek_v4():
    ours = small_anchor("deepseek-v4", index_heads=32)  # with few heads scores tie, and the twin breaks ties at random
    twin = twin_of("deepseek-v4", index_n_heads=32)
    loop = ours.loops[0]
    for mixer in [*loop.mixers, loop.exit]:
        torch.nn.init.normal_(mixer.scale)
    for layer, a in frame_twin(ours, twin):
        theirs = layer.self_attn
        copy((theirs.q_a_proj, a.q_down), (theirs.q_a_norm, a.q_norm), (theirs.q_b_proj, a.q))
        copy((theirs.kv_proj, a.kv), (theirs.kv_norm, a.kv_norm), (theirs.o_b_proj, a.out))
        assign((theirs.sinks, a.sinks), (theirs.o_a_proj.weight, a.groups.weight))
        if theirs.compressor:
            copy_compressor(theirs.compressor, a.compressor)
        indexer = theirs.compressor and theirs.compressor.indexer
        if indexer:
            copy_compressor(indexer, a.indexer.compressor)
            copy((indexer.q_b_proj, a.indexer.q), (indexer.scorer.weights_proj, a.indexer.mix))
    connections = [connection for layer in twin.model.layers for connection in (layer.attn_hc, layer.ffn_hc)]
    for theirs, mixer in zip(connections, loop.mixers, strict=True):
        assign((theirs.fn, mixer.map.weight), (theirs.base, mixer.bias), (theirs.scale, mixer.scale))
    head = twin.model.hc_head
    assign((head.hc_fn, loop.exit.map.weight), (head.hc_base, loop.exit.bias), (head.hc_scale, loop.exit.scale))
    assert_same_logits(ours, twin, FP32_ANGLES)


def test_gpt_neoxs_parallel_residual_and_partial_rope():
    body = {"type": "attention", "n_heads": 4, "rope_dim": 8, "bias": True}, MLP | {"bias": True}
    document = stack(*body, depth=4, loop={"residual": "parallel"}, head={"norm": "layer_norm"})
    ours = redrawn(parse(document | {"d_model": 128, "act": "gelu", "norm": "pre_layer_norm"}))
    twin = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**Q_SIZE, intermediate_size=32)).double()
    copy((twin.gpt_neox.embed_in, ours.embedding.tokens), (twin.gpt_neox.final_layer_norm, ours.head.norm))
    copy((twin.get_output_embeddings(), ours.head.logits))
    for theirs, (a, m) in zip(twin.gpt_neox.layers, layers(ours), strict=True):
        copy((theirs.input_layernorm, a.norm), (theirs.post_attention_layernorm, m.norm))
        copy(
            (theirs.attention.dense, a.branch.out),
            (theirs.mlp.dense_h_to_4h, m.branch.up),
            (theirs.mlp.dense_4h_to_h, m.branch.down),
        )
        for name in ("weight", "bias"):
            by_head = [getattr(part, name).unflatten(0, (4, 32)) for part in (a.branch.q, a.branch.k, a.branch.v)]
            assign((getattr(theirs.attention.query_key_value, name), torch.stack(by_head, dim=1)))
    assert_same_logits(ours, twin, FP32_ANGLES)


def test_nanochats_squared_relu_and_soft_cap():
    body = {"type": "attention", "n_heads": 4, "qk_norm": True}, MLP
    document = stack(*body, depth=4, head={"tie_embedding": False, "soft_cap": 15})
    ours = redrawn(parse(document | {"d_model": 128, "act": "relu2", "embed_norm": "rms_norm"}), std=0.2)
    for name, weight in ours.named_parameters():
        if name.endswith("norm.weight"):  # its norms have no weights
            assign((weight, torch.ones_like(weight)))
    twin = hf.NanoChatForCausalLM(hf.NanoChatConfig(**Q_SIZE, intermediate_size=32, rms_norm_eps=1e-5)).double()
    copy((twin.model.embed_tokens, ours.embedding.tokens), (twin.lm_head, ours.head.logits))
    for theirs, (a, m) in zip(twin.model.layers, layers(ours), strict=True):
        attention = theirs.self_attn
        copy((attention.v_proj, a.branch.v), (attention.o_proj, a.branch.out))
        copy((theirs.mlp.fc1, m.branch.up), (theirs.mlp.fc2, m.branch.down))
        for projection, own in [(attention.q_proj, a.branch.q), (attention.k_proj, a.branch.k)]:
            # Its RoPE turns the other way, which is ours with the halves of each head swapped.
            assign((projection.weight, own.weight.unflatten(0, (4, 2, 16)).flip(1)))
    assert_same_logits(ours, twin, 10 * FP32_ANGLES)
