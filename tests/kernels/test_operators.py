"""Every build of every kernel, in fp32, against the plain operator in fp64: values and all gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.kernels import native
from nightloop.kernels.product import suits_product
from nightloop.kernels.router import SCORINGS
from nightloop.models.modules import recall
from nightloop.models.modules.attention import attend, attend_with
from nightloop.models.modules.coherence import among_the_best
from nightloop.models.modules.compressed import best_entries, index_scores, indexer_loss, pool_blocks
from nightloop.models.modules.elman import elman_scan
from nightloop.models.modules.kda import delta_inputs, delta_rule
from nightloop.models.modules.liquid import leaky_memories, mix_slots, slot_logits
from nightloop.models.modules.mamba import selective_scan
from nightloop.models.modules.mlp import mlp_hidden
from nightloop.models.modules.moe import grouped_linear, route, routed_experts
from nightloop.models.modules.parts import activation, blend, unit_rms
from nightloop.models.modules.recurrent import silu_conv
from nightloop.models.modules.residuals import attend_over_depth, mixing_weights, normed_linear, remix
from nightloop.models.modules.rope import rotate_halves, rotate_neighbours
from nightloop.training.muon import QUICK, THOROUGH, muon_step
from nightloop.training.scoring import cross_entropy
from tests.kernels.checks import ACTS, FEW, LENGTHS, WIDTHS, check, random, results, some

pytestmark = pytest.mark.usefixtures("every_build")


@settings(max_examples=80)
@given(FEW, FEW, FEW, st.integers(8, 140), st.sampled_from([0, 1, 31, 130]), WIDTHS, WIDTHS, st.data())
def test_attention(batch, groups, group, queries, cached, width, value_width, data):
    heads = groups * group
    keys = queries + cached
    window = data.draw(st.sampled_from([0, 1, 2, 31, 32, 33, 100, 500]))
    shapes = (batch, heads, queries, width), (batch, groups, keys, width), (batch, groups, keys, value_width)
    q, k, v, slopes, sinks = random(*shapes, (heads,), (heads,))
    check(attend, 3 * q, k, v, window)
    optional = data.draw(st.sampled_from([0, cached, keys]))
    chosen = torch.rand(batch, data.draw(st.sampled_from([1, heads])), queries, optional) < 0.2
    chosen |= torch.arange(optional) == cached + torch.arange(queries)[:, None]  # each query sees something
    slopes, sinks = (x if data.draw(st.booleans()) else None for x in (slopes / 10, sinks))
    check(attend_with, q, k, v, window, chosen, slopes, sinks, tolerance=2e-4 if slopes is not None else 2e-5)


def test_attention_to_huge_scores_and_none_at_all():
    q, k, v = random(*[(1, 2, 40, 8)] * 3)
    check(attend, 300 * q, k, v, tolerance=1e-3)
    check(attend_with, q, k, v, 0, torch.zeros(1, 1, 40, 40, dtype=torch.bool), None, torch.tensor([-5.0, 5]))


def test_later_tokens_change_not_one_bit():
    q, k, v = random(*[(2, 2, 100, 16)] * 3)
    other = [torch.cat([x[:, :, :45], 100 * x[:, :, 45:]], dim=2) for x in (q, k, v)]
    assert torch.equal(attend(q, k, v)[:, :, :45], attend(*other)[:, :, :45])


@some
@given(FEW, LENGTHS, st.integers(1, 90), st.sampled_from([1, 10, 1e6]))
def test_the_best_few_with_ties(batch, rows, width, fineness):
    scores = (random((batch, rows, width))[0] * fineness).round()
    scores = scores.masked_fill(scores < -fineness, -torch.inf)
    counts = torch.randint(1, width + 1, (rows,))
    assert torch.equal(among_the_best(scores, counts, width), among_the_best.__wrapped__(scores, counts, width))


@some
@given(FEW, LENGTHS, WIDTHS, st.booleans(), st.sampled_from([1e-2, 1, 1e4]))
def test_the_norm(batch, length, width, weighted, scale):
    x, weight = random((batch, length, width), (width,))
    check(unit_rms, scale * x, weight if weighted else None, tolerance=2e-4 if width == 1 else 2e-5)


@some
@given(st.lists(FEW, min_size=1, max_size=2), LENGTHS, st.integers(1, 20), st.integers(0, 5), st.integers(0, 50))
def test_the_rotations(leading, length, pairs, rest, start):
    [x] = random((*leading, length, 2 * pairs + rest))
    check(rotate_halves, x, start, 2 * pairs, 1e4)
    check(rotate_neighbours, x, -start, 2 * pairs, 50.0, -2)


@settings(max_examples=50)
@given(st.integers(1, 9000), ACTS, st.booleans(), st.sampled_from([0, 0.5]), st.sampled_from([1, 5, 200]))
def test_the_gate(count, act, gated, clamp, scale):
    up, gate = random((count,), (count,))
    check(mlp_hidden, scale * up, scale * gate if gated else None, act, clamp, tolerance=3e-6)


@some
@given(LENGTHS, st.integers(1, 300), st.sampled_from([1, 100]))
def test_the_loss(rows, width, scale):
    check(cross_entropy, scale * random((rows, width))[0], torch.randint(width, (rows,)), tolerance=3e-6)


def test_a_target_outside_the_vocabulary_is_an_error():
    with pytest.raises(IndexError):
        cross_entropy(torch.zeros(2, 5), torch.tensor([0, 5]))


def test_a_nan_is_never_swallowed():
    x = torch.ones(1, 1, 20, 16)
    broken = x.clone()
    broken[0, 0, 3, 3] = torch.nan
    outputs = [attend(x, broken, x), unit_rms(broken), cross_entropy(broken[0, 0], torch.zeros(20).long())]
    outputs += [mlp_hidden(x, broken, activation(name), 1.0) for name in ("silu", "gelu", "gelu_new", "tanh")]
    assert all(output.isnan().any() for output in outputs)


@some
@given(FEW, LENGTHS, st.integers(1, 5), WIDTHS, st.integers(1, 20))
def test_streams(batch, length, count, width, rounds):
    tokens = batch, length
    streams, weights, matrix, fresh = random(
        *[(*tokens, *shape) for shape in ((count, width), (count,), (count,) * 2, (width,))]
    )
    check(blend, streams, weights)
    check(remix, streams, matrix, weights, fresh)
    raw, scale, bias = random((*tokens, (2 + count) * count), (3,), ((2 + count) * count,))
    check(mixing_weights, 2 * raw, scale, bias, count, rounds, 1e-3, tolerance=1e-4)


@some
@given(FEW, LENGTHS, st.sampled_from([16, 48, 512]), WIDTHS, st.sampled_from([1e-2, 1, 1e4]))
def test_the_logits_of_streams(batch, length, width, outputs, scale):
    x, weight = random((batch, length, width), (outputs, width))
    check(normed_linear, scale * x, weight)


@some
@given(FEW, LENGTHS, WIDTHS, st.integers(1, 9), st.sampled_from([0, 1, 30]))
def test_attention_over_depth(batch, length, width, count, sharpness):
    def without_keys(operator):
        return lambda query, *sources: operator(query, sources, [])

    operator = without_keys(attend_over_depth)
    operator.__wrapped__ = without_keys(attend_over_depth.__wrapped__)
    query, *sources = random((width,), *[(batch, length, width)] * count)
    check(
        operator,
        sharpness * query / width**0.5,
        *(source * 0.1**age for age, source in enumerate(sources)),
        tolerance=2e-4,
    )


def test_attention_over_depth_reads_the_keys_that_it_is_given():
    query, *sources = random((16,), (2, 5, 16), (2, 5, 16))
    alike = [torch.ones(2, 5, 16)] * 2
    torch.testing.assert_close(attend_over_depth(query, sources, alike), sum(sources) / 2)


@some
@given(st.lists(st.integers(0, 150), min_size=1, max_size=5).filter(any), WIDTHS, WIDTHS)
def test_experts_and_those_that_get_no_token(counts, inputs, outputs):
    check(grouped_linear, *random((sum(counts), inputs), (len(counts), outputs, inputs)), counts)


@some
@given(LENGTHS, FEW, st.integers(0, 20), st.sampled_from(SCORINGS), st.booleans(), st.booleans())
def test_routing(tokens, count, unchosen, scoring, is_assigned, with_imbalance):
    experts = count + unchosen
    logits, bias = random((tokens, experts), (experts,))
    assigned = torch.rand(tokens, experts).topk(count).indices if is_assigned else None
    rule = (bias / 10, assigned, count, scoring, 1.5, with_imbalance)

    def weighing(operator):
        def weigh(logits):
            _, weights, imbalance = operator(logits, *rule)
            return (weights, imbalance[None].expand(2) * tokens) if with_imbalance else weights

        return weigh

    operator = weighing(route)
    operator.__wrapped__ = weighing(route.__wrapped__)
    check(operator, 3 * logits)
    assert torch.equal(route(3 * logits, *rule)[0], route.__wrapped__(3 * logits.double(), *rule)[0])


@pytest.mark.parametrize("scoring", SCORINGS)
def test_routing_extreme_logits_and_a_nan(scoring):
    logits = torch.tensor([[-200.0, 200, 0], [-30, -200, -35], [1, 2, torch.nan]], requires_grad=True)
    outcomes = []
    for operator in (route, route.__wrapped__):
        _, weights, _ = operator(logits, torch.tensor([0, 0, 1e-30]), None, 2, scoring, 1.0, False)
        assert weights[2].isnan().any()
        outcomes.append([weights[:2], torch.autograd.grad(weights[:2, 0].sum(), logits)[0][:2]])
    torch.testing.assert_close(*outcomes)


def mixture(tokens, experts, each, width, hidden, gated):
    """The tensors that `routed_experts` takes. The last experts are chosen most, and the first by no token."""
    inward = (experts + 1, hidden, width)
    x, weights, up, gate, down = random((tokens, width), (tokens, each), inward, inward, (experts + 1, width, hidden))
    chosen = 1 + (torch.rand(tokens, experts) * torch.arange(1, experts + 1)).topk(each).indices
    return x, chosen, weights, up / width**0.5, gate / width**0.5 if gated else None, down / hidden**0.5


@some
@given(st.integers(1, 300), FEW, st.integers(0, 3), WIDTHS, WIDTHS, st.booleans(), ACTS, st.sampled_from([0, 0.5]))
def test_routed_experts(tokens, each, unchosen, width, hidden, gated, act, clamp):
    arguments = (*mixture(tokens, each + unchosen, each, width, hidden, gated), act, clamp)
    check(routed_experts, *arguments)
    with torch.no_grad():
        scored = routed_experts(*arguments)
    assert torch.equal(scored, routed_experts(*arguments))


@pytest.mark.parametrize("shape", [(301, 3, 2, 32, 144, True), (131, 2, 1, 150, 20, False)])
def test_routed_experts_in_bf16(shape):
    arguments = (*mixture(*shape), activation("silu"), 0)
    rounded = results(torch.autocast("cpu")(routed_experts), arguments, torch.float32)
    plain = results(routed_experts.__wrapped__, arguments, torch.float64)
    for ours, expected in zip(rounded, plain, strict=True):
        assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("is_bf16", [False, True])
def test_an_experts_output_is_the_same_whoever_else_chose_it(is_bf16):
    x, chosen, *rest = mixture(300, 3, 2, 32, 48, gated=True)
    others = torch.cat([chosen[:200].flip(0) - 1, chosen[200:]])
    if not suits_product(32, 48, is_bf16):
        pytest.skip("with AMX, torch multiplies")
    with torch.autocast("cpu", enabled=is_bf16):
        one, other = (routed_experts(x, choices, *rest, activation("silu"), 0) for choices in (chosen, others))
    assert torch.equal(one[200:], other[200:])


def test_an_expert_that_does_not_exist_is_an_error():
    x, chosen, *rest = mixture(5, 2, 2, 16, 16, gated=True)
    with pytest.raises(RuntimeError, match="out of bounds"):
        routed_experts(x, chosen + 1, *rest, activation("silu"), 0)


@some
@given(FEW, LENGTHS, WIDTHS, st.integers(1, 5), st.booleans())
def test_the_convolution(batch, length, width, taps, biased):
    x, weights, bias = random((batch, length + taps - 1, width), (width, taps), (width,))
    check(silu_conv, x, weights, bias if biased else None)


@some
@given(FEW, LENGTHS, WIDTHS, st.integers(1, 17), st.sampled_from([0.1, 500]))
def test_the_selective_scan(batch, length, width, states, speed):
    wide = (batch, length, width)
    narrow = (batch, length, states)
    step, rate, *rest = random(wide, (states, width), wide, narrow, narrow, (batch, states, width))
    check(selective_scan, step.abs(), -speed * rate.abs(), *rest)


@some
@given(FEW, LENGTHS, WIDTHS, st.sampled_from([0.01, 40]))
def test_the_delta_rule(sequences, length, width, speed):
    q, k, v, decay, write, memory = random(
        *[(sequences, length, width)] * 4, (sequences, length, 1), (sequences, width, width)
    )
    check(delta_rule, q, k / k.norm(dim=2, keepdim=True), v, -speed * decay.abs(), write.sigmoid(), memory)


@some
@given(FEW, LENGTHS, FEW, WIDTHS, st.sampled_from([1e-4, 1, 30]))
def test_the_delta_rules_inputs(batch, length, heads, width, scale):
    qkv, steps, log_rate = random((batch, length, 3 * heads * width), (batch, length, heads * width), (heads,))
    check(delta_inputs, scale * qkv, scale * steps, log_rate, tolerance=5e-4 if width == 1 else 2e-5)


def test_a_slow_decay_keeps_its_digits():
    steps = torch.linspace(-40, 30, 1001).view(1, -1, 1)
    *_, log_decay = delta_inputs(torch.ones(1, 1001, 3), steps, torch.zeros(1))
    torch.testing.assert_close(log_decay.double(), -steps.double().exp().log1p(), rtol=1e-6, atol=0)


@some
@given(FEW, FEW, FEW, LENGTHS, WIDTHS, st.sampled_from([0.001, 1, 100]), st.sampled_from([1, 0.5, 0]))
def test_the_leaky_memories(slots, scales, batch, length, width, speed, damping):
    memories = slots * scales
    u, weight, z = random((slots, length * batch, width), (memories, width, width), (memories, 1, batch * width))
    bias, rate, blend = random((slots, scales, width), (slots, scales), (slots, scales))
    check(leaky_memories, u, weight / width**0.5, bias, speed * rate.abs(), damping, blend, z)


@some
@given(st.sampled_from([1, 2, 5, 13, 17]), st.integers(1, 300), st.sampled_from([1, 3, 10, 16, 33]))
def test_mixing_slots(slots, tokens, width):
    h, maps, coupling = random((slots, tokens, width), (6, width, width), (slots, slots))
    gains = torch.tensor(0.7), torch.tensor(-1.3)
    check(mix_slots, h, maps / width**0.5, coupling, *gains, tolerance=1e-4)


@some
@given(FEW, LENGTHS, WIDTHS, WIDTHS)
def test_the_slots_logits(slots, tokens, width, hidden):
    by_unit = (slots, hidden)
    check(slot_logits, *random((slots, tokens, width), (slots, hidden, width), by_unit, by_unit, (slots,)))


@some
@given(FEW, LENGTHS, st.sampled_from([2, 3, 32]), WIDTHS, st.booleans(), st.sampled_from([1, 30]))
def test_pooling_blocks(batch, length, rate, width, overlap, scale):
    projected = 2 * width if overlap else width
    tokens, place = random((2, batch, 2 * rate + length, projected), (rate, projected))
    if overlap:
        tokens[1, :, :rate] = -torch.inf  # as before a sequence's first block
    check(pool_blocks, scale * tokens, place, overlap)


@some
@given(FEW, FEW, st.integers(8, 70), st.integers(1, 40), WIDTHS)
def test_the_indexers_scores(batch, heads, length, count, width):
    check(index_scores, *random((batch, heads, length, width), (batch, count, width), (batch, length, heads)))


@some
@given(FEW, FEW, LENGTHS, st.integers(1, 70), WIDTHS, st.sampled_from([0.1, 1]), st.sampled_from([1, 30]))
def test_the_indexers_loss(batch, heads, length, count, width, share, scale):
    scores, q, entries = random((batch, length, count), (batch, heads, length, width), (batch, count, width))
    visible = (torch.rand(length, count) < share).tril(-1).expand(batch, -1, -1)

    def loss_of(operator):
        return lambda scores: length * operator(scores, (scale * q).to(scores), entries.to(scores), visible)

    loss = loss_of(indexer_loss)
    loss.__wrapped__ = loss_of(indexer_loss.__wrapped__)
    check(loss, scale * scores, tolerance=1e-4)
    check(loss, scale * scores.masked_fill(~visible, -torch.inf), tolerance=1e-4)


@some
@given(FEW, LENGTHS, st.integers(1, 40), st.integers(1, 50), st.sampled_from([1, 1e6]))
def test_the_best_entries_with_ties(batch, length, entries, count, fineness):
    scores = (random((batch, length, entries))[0] * fineness).round()
    visible = (torch.rand(length, entries) < 0.8).expand(batch, -1, -1)
    assert torch.equal(best_entries(scores, visible, count), best_entries.__wrapped__(scores, visible, count))


@some
@given(st.sampled_from([1, 2, 3, 7, 20]), LENGTHS, WIDTHS | st.sampled_from([128, 150]), ACTS)
def test_the_elman_cell(batch, length, width, act):
    drives, weight, h = random((batch, length, width), (width, width), (batch, width))
    check(elman_scan, drives, 0.3 * weight / width**0.5, act, h)


def same_lookup(operator, *arguments):
    """Each gets its own copy of the first argument, which `remember` writes to."""
    first, *others = arguments
    result = operator(first.clone(), *others)
    torch.testing.assert_close(result, operator.__wrapped__(first.clone(), *others))
    return result


@some
@given(FEW, LENGTHS, st.sampled_from([2, 5, 2**20]), st.sampled_from([1, 3, 20]), st.sampled_from([1, 7, 512]))
def test_recalls_lookups(batch, length, vocab_size, count, rows):
    ids = torch.randint(vocab_size, (batch, length), generator=torch.manual_seed(0))
    hashes = same_lookup(recall.suffix_hashes, ids, torch.randint(2**31 - 1, (8,)))
    followers = same_lookup(recall.latest_followers, hashes[..., ::3], ids, count).flatten(2)
    same_lookup(recall.follower_evidence, followers, torch.randint(4, followers.shape[2:]), 4)
    places = (hashes[..., 7] % 2**recall.PLACE_BITS).where(torch.rand(ids.shape) < 0.8, -1)
    empty = torch.zeros(rows, count, dtype=torch.long)
    entries = same_lookup(recall.remember, empty, hashes[..., :3], places, ids.flip(1))
    for skip_own in (False, True):
        same_lookup(recall.remembered_followers, entries, hashes[..., :3], places, skip_own)
        same_lookup(recall.with_remembered, followers, entries, hashes[..., :3], places, skip_own)


@some
@given(FEW, LENGTHS, WIDTHS, st.sampled_from([1, 5, 40]), FEW)
def test_favouring_followers(batch, length, width, count, n_groups):
    logits, trust = random((batch, length, width), (batch, length, 2 * n_groups + 1))
    followers = torch.randint(-width, width, (batch, length, count)).clamp(min=recall.NO_FOLLOWER)
    first_seen = torch.randint(-3, length + 1, (batch, width))
    check(recall.favour_followers, 3 * logits, trust / 2, followers, torch.randint(n_groups, (count,)), first_seen)


@some
@given(WIDTHS, WIDTHS, st.sampled_from([1, 3]))
def test_muon(rows, columns, threads):
    shapes = (rows, columns), (columns, rows), (2, rows, columns), (columns, rows)
    starts = [start.contiguous() for start in random(*shapes)]
    outcomes = []
    for step, dtype in ((muon_step, torch.float32), (muon_step.__wrapped__, torch.float64)):
        weights = [start.to(dtype, copy=True) for start in starts]
        momentum = torch.zeros(5, *sorted([rows, columns]), dtype=dtype)
        torch.set_num_threads(threads)
        for seed in range(3):
            torch.manual_seed(seed)
            for weight in weights[: 4 - seed % 2]:
                weight.grad = torch.randn(weight.shape).to(dtype) * (seed > 0)
            weights[3].grad = None if seed % 2 else weights[3].grad
            step(momentum, weights, THOROUGH if seed % 2 else QUICK, 0.7, 0.9, 0.5, dtype)
        torch.set_num_threads(1)
        outcomes.append([momentum, *weights])
    torch.testing.assert_close(*outcomes, check_dtype=False, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [(128, 176), (150, 70), (19, 35)])
@pytest.mark.parametrize(("rounds", "power"), [(QUICK, 0), (QUICK, 1), (THOROUGH, 0), (THOROUGH, 1)])
def test_muon_in_bf16_errs_about_as_little_as_torchs_bf16(shape, rounds, power):
    """The gradient's singular values fall with that power of their rank."""
    left, values, right = torch.linalg.svd(random(shape)[0], full_matrices=False)
    gradient = left * (values / torch.arange(1, len(values) + 1) ** power) @ right

    def stepped(step, dtype, precision):
        weight = torch.zeros(shape, dtype=dtype)
        weight.grad = gradient.to(dtype)
        step(torch.zeros(1, *sorted(shape), dtype=dtype), [weight], rounds, 0.7, 1.0, 1.0, precision)
        return weight

    exact = stepped(muon_step.__wrapped__, torch.float64, torch.float64)
    ours, torchs = (stepped(step, torch.float32, torch.bfloat16) for step in (muon_step, muon_step.__wrapped__))
    assert (ours - exact).norm() < 1.25 * (torchs - exact).norm()


def test_c_never_sees_a_tensor_of_the_wrong_size_or_kind():
    x = torch.ones(1, 2, 10, 8)
    for call in (
        lambda: unit_rms(x, torch.ones(7)),
        lambda: attend(x, x[..., :7], x),
        lambda: attend(x, x, x[:, :, :9]),
        lambda: mlp_hidden(x, x[..., :7], activation("silu")),
        lambda: blend(x, torch.ones(1, 2, 9)),
    ):
        with pytest.raises(RuntimeError, match="must match"):
            call()
    with pytest.raises(ValueError, match="a kernel cannot take"):
        native.run("rms_forward", x.double())
