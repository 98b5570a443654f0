"""Recall and its memory, against their definitions written as plain loops."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from nightloop.models.compiler import build
from nightloop.models.export import export
from nightloop.models.fields import SettingError
from nightloop.models.modules import recall as module
from nightloop.models.modules.parts import Context
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.models.specs import recall as spec
from nightloop.training.model_file.loader import load_build_function
from tests.models.drawn import redrawn
from tests.support import stack

MEMORY = {"recall": 1, "recall_orders": [1], "memory_rows": 4096, "memory_slots": 32, "memory_orders": [2, 4]}


@pytest.fixture(params=["", "off"], ids=["kernels", "plain"])
def both_ways(request, monkeypatch):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", request.param)


def text(seed, length=60, tokens=1024):
    return torch.randint(tokens, (1, length), generator=torch.manual_seed(seed))


def learn(model, *texts):
    for ids in texts:
        model.train()(ids, auxiliary=[])
    return model.eval()


def remembered(model, ids, auxiliary=None):
    """For each position, and each of the memory's orders, the set of followers."""
    context = Context(ids=ids, start=0, auxiliary=auxiliary)
    memory, no_others = model.recall.memory, ids.new_empty(*ids.shape, 0)
    followers = memory(no_others, module.suffix_hashes(ids, model.recall.multipliers), context)
    followers = followers.unflatten(2, (-1, memory.entries.shape[1]))
    return [[set(slots) - {module.NO_FOLLOWER} for slots in position] for position in followers[0].tolist()]


def followers_by_group(ids, t, orders, count):
    """The latest follower of each order's suffix, and the older ones."""
    groups = []
    for order in orders:
        ends = [s for s in reversed(range(order - 1, t)) if ids[s + 1 - order : s + 1] == ids[t + 1 - order : t + 1]]
        followers = [ids[s + 1] for s in ends[:count]]
        groups += [followers[:1], followers[1:]]
    return groups


@settings(max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(2, 4), st.sampled_from([[1, 2], [1, 3, 8]]))
def test_recall_from_the_sequence(ids, count, orders):
    document = {"vocab_size": 5, "d_model": 8, "recall": count, "recall_orders": orders, "forward": [{"lm_head": {}}]}
    model = redrawn(parse(document), std=0.5)
    recall = model.recall
    for t, logits in enumerate(model(torch.tensor([ids]))[0]):
        groups = followers_by_group(ids, t, orders, count)
        everyone = [token for group in groups for token in group]
        agreement = [sum(everyone.count(token) - 1 for token in group) / max(1, len(group)) for group in groups]
        evidence = torch.tensor([math.log1p(number) for number in [*map(len, groups), *agreement]]).double()
        x = model.embedding.tokens.weight[ids[t]] + recall.evidence @ evidence
        trust = recall.trust @ (x / (x.square().mean() + 1e-5).sqrt()) + recall.usual_trust

        boosted = model.head(x)
        boosted[list(set(ids[: t + 1]))] += trust[-1]
        shares = torch.zeros(5).double()
        for number, group in enumerate(groups):
            for token in group:
                boosted[token] += trust[number]
                shares[token] += trust[len(groups) + number].exp()
        assert_close(logits, (boosted.softmax(0) + shares).log(), atol=1e-5, rtol=0)


def test_the_memory_gives_what_followed_in_training_and_nothing_else(both_ways):
    trained = text(0)
    model = learn(build(parse(stack(**MEMORY))), trained)
    asked = torch.cat([text(1, length=10), trained[:, 20:25]], dim=1)
    following = trained[0, 21:26].tolist()
    expected = [[set(), set()]] * 11
    expected += [[{token}, set()] for token in following[1:3]]  # two tokens match, and then four
    expected += [[{token}, {token}] for token in following[3:]]
    assert remembered(model, asked) == expected


def test_text_that_is_trained_on_again_does_not_find_its_own_answers(both_ways):
    trained = text(0)
    model = learn(build(parse(stack(**MEMORY))), trained).train()
    for start in (0, 13):  # a later window need not begin where the first did
        assert not any(map(any, remembered(model, trained[:, start:], auxiliary=[])))
    assert remembered(model.eval(), trained)[30] == [{trained[0, 31].item()}] * 2


def test_a_full_memory_does_not_depend_on_the_order_of_reading_or_on_repeats(both_ways):
    setting = parse(stack(**MEMORY | {"memory_rows": 5, "memory_slots": 3}))
    first, second = text(0), text(1)
    entries = learn(build(setting), first, second).recall.memory.entries
    assert entries.all()
    assert torch.equal(learn(build(setting), second, first, second).recall.memory.entries, entries)
    assert not torch.equal(learn(build(setting), first).recall.memory.entries, entries)


def test_only_training_writes_to_the_memory():
    model = build(parse(stack(**MEMORY)))
    model(text(0))
    model.decode(text(0))
    model.eval()(text(0), auxiliary=[])
    assert not model.recall.memory.entries.any()


def test_the_memory_travels_with_the_weights_into_an_export(tmp_path):
    setting = parse(stack(**MEMORY))
    ours = learn(redrawn(setting).float(), text(0))
    path = tmp_path / "model.py"
    path.write_text(export(setting), "utf-8")
    theirs = load_build_function(path)(1024).eval()
    theirs.load_state_dict(ours.state_dict())
    assert torch.equal(theirs(text(0)), ours(text(0)))
    theirs.recall.memory.entries.zero_()
    assert not torch.allclose(theirs(text(0)), ours(text(0)))


def test_the_spec_knows_the_module():
    setting = parse(stack(**MEMORY))
    assert size(setting, 1).memory_bytes == build(setting).recall.memory.entries.nbytes
    assert spec.HIGHEST_ORDER <= module.PLACE_TOKENS


def test_a_memory_needs_recall():
    with pytest.raises(SettingError, match="memory_rows: has no effect unless recall is above 0"):
        parse(stack(memory_rows=64))


def test_ids_may_be_int32(both_ways):
    setting = parse(stack(vocab_size=20, **MEMORY))
    ids = text(0, tokens=20)
    narrow, wide = (learn(redrawn(setting).float(), own)(own) for own in (ids.int(), ids))
    assert torch.equal(narrow, wide)
