"""Mechanisms and paths that transformers lacks, against their definitions written as plain loops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from nightloop.models.compiler import build
from nightloop.models.modules.hashing import BigramHash
from nightloop.models.modules.kda import delta_rule
from nightloop.models.modules.mamba import SelectiveScan
from nightloop.models.modules.moe import hashed_experts
from nightloop.models.modules.parts import Context
from nightloop.models.parse import parse
from tests.models.drawn import redrawn
from tests.support import ATTENTION, MLP, MOE, stack

IDS = torch.randint(1024, (1, 12), generator=torch.Generator().manual_seed(0))
CONTEXT = Context(IDS, 0, None)
CSA = {"type": "csa", "n_heads": 2, "window": 3, "rate": 2, "top_k": 1}


def model_of(*body, std=0.3, **options):
    return redrawn(parse(stack(*body, **options)), std=std)


def output(sublayer, x):
    return sublayer.branch(sublayer.norm(x), None, CONTEXT)[0]


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def assert_same_values_and_gradients(fast, naive, inputs):
    results = []
    for function in (fast, naive):
        torch.manual_seed(1)
        outputs = function(*inputs)
        loss = sum((x * torch.randn(x.shape, dtype=x.dtype)).sum() for x in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    assert_close(*results)


@settings(max_examples=20)
@given(st.integers(1, 50), st.sampled_from([0.1, 40.0]))
def test_the_chunked_delta_rule(length, decay_scale):
    def naive(q, k, v, log_decay, write, memory):
        reads = []
        for t in range(length):
            memory = log_decay[:, t, :, None].exp() * memory
            update = write[:, t] * (v[:, t] - torch.einsum("nkv,nk->nv", memory, k[:, t]))
            memory = memory + k[:, t, :, None] * update[:, None]
            reads.append(torch.einsum("nkv,nk->nv", memory, q[:, t]))
        return torch.stack(reads, dim=1), memory

    torch.manual_seed(length)
    q, k, v, log_decay = torch.rand(4, 2, length, 3, dtype=torch.float64)
    inputs = [q, k / 2, v, -decay_scale * log_decay, torch.rand(2, length, 1).double(), torch.randn(2, 3, 3).double()]
    assert_same_values_and_gradients(delta_rule, naive, [x.clone().requires_grad_() for x in inputs])


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1.0, 500.0]))
def test_the_parallel_scan(chunks, size, rate_scale):
    def naive(step, rate, drive, write, read, h):
        reads = []
        for dt, u, b, c in zip(*(x.flatten(1, 2).unbind(1) for x in (step, drive, write, read)), strict=True):
            h = (dt[:, None] * rate).exp() * h + b[:, :, None] * u[:, None]
            reads.append(torch.einsum("bn,bne->be", c, h))
        return torch.stack(reads, dim=1).view_as(step), h

    torch.manual_seed(size)
    step, drive = torch.rand(2, 2, chunks, size, 3)
    write, read = torch.randn(2, 2, chunks, size, 4)
    inputs = [step, -rate_scale * torch.rand(4, 3), drive, write, read, torch.randn(2, 4, 3)]
    assert_same_values_and_gradients(SelectiveScan.apply, naive, [x.double().requires_grad_() for x in inputs])


def test_xsa_and_the_output_gate():
    model = model_of(ATTENTION | {"rope_dim": 0, "n_kv_heads": 1, "xsa": True, "output_gate": True}, MLP)
    attention = model.loops[0].sublayers[0].branch
    x = torch.randn(12, 16).double()
    q = attention.q(x).view(12, 2, 8)
    k = attention.k(x)
    v = attention.v(x)
    rows = []
    for t in range(12):
        heads = []
        for head in range(2):
            read = (k[: t + 1] @ q[t, head] / 8**0.5).softmax(0) @ v[: t + 1]
            direction = v[t] / v[t].norm()
            heads.append(
                2 * (attention.gate.weight[head] @ x[t, :12]).sigmoid() * (read - (read @ direction) * direction)
            )
        rows.append(attention.out(torch.cat(heads)))
    assert_close(attention(x[None], None, CONTEXT)[0][0], torch.stack(rows))


def test_bigram_hash_norm_and_smear_in_that_order():
    embedding = model_of(bigram_buckets=4096, bigram_dim=4, embed_norm="rms_norm", smear=True).embedding
    ids = IDS[0].tolist()
    bigram = embedding.bigram
    before = 0
    rows = []
    for t, token in enumerate(ids):
        row = ((36313 * token) ^ (27191 * ids[t - 1])) % 4095 if t else 4095
        x = embedding.norm(embedding.tokens.weight[token] + bigram.scale * bigram.out(bigram.table.weight[row]))
        share = embedding.smear.gate.sigmoid()
        rows.append((1 - share) * x + share * before)
        before = x
    assert_close(embedding(IDS, None, CONTEXT)[0][0], torch.stack(rows))


def test_five_after_seven_is_row_702():
    bigram = BigramHash(d_model=1, buckets=4096, width=1)
    bigram.load_state_dict({"table.weight": torch.arange(4096.0)[:, None], "scale": torch.tensor(1.0)})
    assert bigram(0, None, Context(torch.tensor([[7, 5]]), 0, None))[0].flatten().tolist() == [4095, 702]


def test_over_encoding_comes_before_the_sublayers_it_names():
    model = model_of(loop={"over-encoding": {"layers": [4], "buckets": 65536}})
    *early, injection, last = model.loops[0].sublayers
    encoder = injection.branch
    ids = IDS[0].tolist()
    x = model.embedding.tokens(IDS)
    for sublayer in early:
        x = x + output(sublayer, x)
    constants = encoder.multipliers.tolist()
    rows = []
    assert len({constant for row in constants for constant in row} - {0}) == 2 + 2 + 3 + 3
    for t in range(12):
        reads = []
        for number, order in enumerate([2, 2, 3, 3]):
            total = sum(constants[number][lag] * (ids[t - lag] + 1) for lag in range(order) if lag <= t)
            reads.append(encoder.tables.weight[number * 65536 + total % (2**31 - 1) % 65536])
        norm, down, _, up, _ = encoder.gate
        rows.append(
            x[0, t] + up(torch.nn.functional.silu(down(norm(x[0, t])))).sigmoid() * encoder.out(torch.cat(reads))
        )
    x = torch.stack(rows)[None]
    assert_close(model(IDS), model.head(x + output(last, x)))


@pytest.mark.parametrize("block_size", [1, 2, 4])
def test_attention_residuals(block_size):
    model = model_of(depth=3, loop={"residual": {"type": "attnres", "block_size": block_size}})
    loop = model.loops[0]
    embedded = model.embedding.tokens(IDS)
    outputs = []
    x = embedded
    for sublayer, query, gain in zip(loop.sublayers, loop.queries, loop.gains, strict=True):
        outputs.append(output(sublayer, x))
        blocks = [sum(outputs[first : first + block_size]) for first in range(0, len(outputs), block_size)]
        sources = torch.stack([embedded, *blocks])
        x = (((gain * rms(sources)) @ query).softmax(0)[..., None] * sources).sum(0)
    assert_close(model(IDS), model.head(x))


def test_the_mix_of_the_first_embedding_and_value_embeddings():
    model = model_of(ATTENTION | {"window": 1, "value_embedding": True}, MLP, loop={"residual": "embed_mix"})
    loop = model.loops[0]
    x = first = model.embedding.tokens(IDS)
    for layer, (a, m) in enumerate(zip(loop.sublayers[::2], loop.sublayers[1::2], strict=True)):
        x = loop.keep[layer] * x + loop.recover[layer] * first
        embedding = a.branch.value_embedding
        gates = 2 * embedding.gate(a.norm(x)[..., :12]).sigmoid().repeat_interleave(a.branch.head_dim, dim=-1)
        x = x + a.branch.out(a.branch.v(a.norm(x)) + gates * embedding.table(IDS))  # a token sees only its own value
        x = x + output(m, x)
    assert_close(model(IDS), model.head(x))


def test_dual_stream():
    model = model_of(loop={"residual": "dual_stream"})
    loop = model.loops[0]
    first = second = model.embedding.tokens(IDS)
    for index, sublayer in enumerate(loop.sublayers):
        y = output(sublayer, second if index % 2 else first)
        first, second = (loop.keep[index] * x + loop.write[index, n] * y for n, x in enumerate([first, second]))
    assert_close(model(IDS), model.head((first + second) / 2))


def test_depth_recurrence_is_the_unrolled_model_with_summed_gradients():
    setting = parse(stack(loop={"execution": [1, 2, 2], "repeat_untie": ["mlp.down"]}))
    looped = redrawn(setting)
    unrolled = model_of(depth=3)
    unrolled.load_state_dict(looped.state_dict())
    assert_close(looped(IDS), unrolled(IDS))
    for model in (looped, unrolled):
        model(IDS).square().sum().backward()
    *_, first, _, repeat = looped.loops[0].sublayers
    *_, first_copy, _, repeat_copy = unrolled.loops[0].sublayers
    assert_close(first.branch.up.weight.grad, first_copy.branch.up.weight.grad + repeat_copy.branch.up.weight.grad)
    assert_close(repeat.branch.down.weight.grad, repeat_copy.branch.down.weight.grad)
    assert_close(repeat.norm.weight.grad, repeat_copy.norm.weight.grad)


def test_an_untied_matrix_starts_as_a_copy():
    _, first, _, repeat = (
        build(parse(stack(depth=1, loop={"execution": [1, 1], "repeat_untie": ["mlp.up"]}))).loops[0].sublayers
    )
    assert first.branch.up.weight is not repeat.branch.up.weight
    assert torch.equal(first.branch.up.weight, repeat.branch.up.weight)


@pytest.mark.parametrize(
    ("item", "resource", "makers"),
    [
        (ATTENTION, "kv", ["k", "v"]),
        ({"type": "mla", "n_heads": 2}, "kv", ["kv_down", "kv"]),
        (CSA, "kv", ["kv_norm"]),
        (CSA, "compressed_kv", ["compressor"]),
        (CSA, "index_k", ["indexer.compressor"]),
        (CSA, "topk", ["indexer"]),
    ],
)
def test_a_consumer_computes_as_if_it_had_made_the_producers_cache(item, resource, makers):
    sharing = model_of(item, MLP, loop={"share": {resource: [[1, 2]]}})
    apart = model_of(item, MLP)
    assert apart.load_state_dict(sharing.state_dict(), strict=False).missing_keys
    own_cache = apart(IDS)
    made = {}
    producer, _, consumer, _ = (sublayer.branch for sublayer in apart.loops[0].sublayers)
    for name in makers:
        producer.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: made.update({name: out}))
        consumer.get_submodule(name).register_forward_hook(lambda *_, name=name: made[name])
    assert_close(sharing(IDS), apart(IDS))
    assert not torch.allclose(sharing(IDS), own_cache)


def test_the_indexers_loss_teaches_it_what_attention_wants_and_teaches_nothing_else():
    model = model_of(CSA, MLP, depth=1)
    ids = torch.randint(1024, (4, 64))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    for _ in range(60):
        auxiliary = []
        logits = model(ids, auxiliary=auxiliary)
        optimizer.zero_grad()
        sum(auxiliary).backward()
        optimizer.step()
        losses.append(auxiliary[0].item())
    assert 0 < losses[-1] < 0.6 * losses[0]
    assert all(("indexer" in name) == (weight.grad is not None) for name, weight in model.named_parameters())
    assert_close(model(ids, auxiliary=[]), model(ids))
    assert logits.isfinite().all()


def test_the_choice_bias_evens_the_load_and_moves_only_between_steps():
    model = model_of(ATTENTION, MOE | {"balance": "bias"}, depth=1, std=0.1)
    ids = torch.randint(1024, (4, 64))
    moe = model.loops[0].sublayers[1].branch
    spreads = []
    for _ in range(300):
        assert torch.equal(model(ids, auxiliary=[]), model(ids))
        spreads.append(moe.load.std().item())
        model.after_step()
    assert spreads[-1] < 0.1 * spreads[0]


def test_hashed_experts_are_distinct_even_and_fixed():
    table = hashed_experts(1024, experts=7, count=3)
    assert all(len(set(row)) == 3 for row in table.tolist())
    assert table.flatten().bincount().tolist() == pytest.approx([1024 * 3 / 7] * 7, abs=3)
    assert torch.equal(table, hashed_experts(1024, experts=7, count=3))


def test_a_hopeless_router_logit_leaves_gradients_finite():
    model = model_of(ATTENTION, MOE | {"router": "sqrt_softplus"}, depth=1, std=3).float()
    torch.nn.init.normal_(model.loops[0].sublayers[1].branch.router.weight, std=100)
    auxiliary = []
    logits = model(IDS, auxiliary=auxiliary)
    sum(auxiliary, logits.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_clamp():
    mlp = model_of(ATTENTION, MLP | {"gated": True, "clamp": 0.5}).loops[0].sublayers[1].branch
    x = torch.randn(9, 16).double()
    hidden = torch.nn.functional.silu(mlp.gate(x).minimum(torch.tensor(0.5))) * torch.nn.functional.hardtanh(
        mlp.up(x), -0.5, 0.5
    )
    assert_close(mlp(x, None, CONTEXT)[0], mlp.down(hidden))
