"""The replayed step against the plain forward pass."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from nightloop.kernels.native import usable_builds
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.training.decoding.program import MOST_SPARE_LANES
from nightloop.training.decoding.reader import Reader, read_together
from nightloop.training.decoding.recorder import InPython
from nightloop.training.decoding.tape import Callback
from nightloop.training.diagnostics.anesthesia import anesthetize
from tests.models.drawn import documents, redrawn
from tests.support import ATTENTION, MOE, SMALL_BRAIN, stack

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not usable_builds(), reason="the C kernels are not built")]
VOCAB_SIZE = 37
IN_PYTHON = {
    *(f"{kind}Attention.read_past" for kind in ("Sliding", "CompressedSparse", "HeavilyCompressed")),
    *(f"{kind}.forward" for kind in ("LatentAttention", "Coherence", "Brain", "Interleaved")),
}
"""Every other module of an anchor has to be recorded, or decoding would become slow unnoticed."""


def model_of(document):
    return redrawn(parse(document | {"vocab_size": VOCAB_SIZE})).float()


def modules_in_python(program):
    functions = [step.function for step in program.steps if isinstance(step, Callback)]
    return Counter(f"{type(own.module).__name__}.{own.method}" for own in functions if isinstance(own, InPython))


def replaying_up_to(tokens):
    """A longer prompt is read by `decode`."""
    limits = {"MOST_REPLAYED_AT_START": tokens, "MOST_REPLAYED_WITH_SCAN": tokens}
    return patch.multiple("nightloop.training.decoding.reader", **limits)


def require_the_plain_logits(model, length, prompts=(1, 11)):
    """Sequences join at different positions, and so are always at different ones."""
    ids = torch.randint(4, (len(prompts), length), generator=torch.Generator().manual_seed(0)) * 9  # with repeats
    with torch.no_grad():
        expected = model(ids)
    readers = [Reader(model, length, VOCAB_SIZE) for _ in prompts]
    readers[0].start(ids[0].flip(0).tolist())  # of which nothing may remain
    for reader, own_ids, prompt in zip(readers, ids.tolist(), prompts, strict=True):
        reader.start(own_ids[:prompt])
    read_together(readers)
    while rows := [row for row, reader in enumerate(readers) if reader.length < length]:
        for row in rows:
            readers[row].append(int(ids[row, readers[row].length]))
        read_together(readers)
        for row in rows:
            torch.testing.assert_close(
                readers[row].logits, expected[row, readers[row].length - 1], atol=3e-4, rtol=1e-4
            )
    return readers[0].program


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor(name):
    document = read_document(ANCHORS[name].path) | SMALL_BRAIN
    if "memory_rows" in document:
        document["memory_rows"] = 64
    model = model_of(document)
    if model.recall:
        model.train()(torch.randint(4, (4, 64)) * 9, auxiliary=[])  # which fills its memory
    with replaying_up_to(40):
        program = require_the_plain_logits(model.eval(), length=46, prompts=(39, 42))
    assert set(modules_in_python(program)) <= IN_PYTHON


@settings(max_examples=10)
@given(documents())
def test_drawn_settings(document):
    with replaying_up_to(5):
        assert require_the_plain_logits(model_of(document), length=18, prompts=(1, 4, 11))


@pytest.mark.parametrize("build", [*usable_builds(), "off"])
def test_every_build_and_none(monkeypatch, build):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", build)
    model = model_of(stack(ATTENTION | {"window": 19}, MOE, recall=3))
    with replaying_up_to(40):
        program = require_the_plain_logits(model, length=50, prompts=range(35, 46))
    assert (program is None) == (build == "off")


@pytest.mark.parametrize("build", usable_builds())
def test_logits_are_the_same_bits_in_any_batch_and_after_a_prompt(monkeypatch, build):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", build)
    model = model_of(stack(recall=3, smear=True, bigram_buckets=16))
    ids = torch.randint(VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()
    readers = [Reader(model, len(ids), VOCAB_SIZE) for _ in range(12)]
    for reader, prompt in zip(readers, range(2, len(ids), 6), strict=True):
        reader.start(ids[:prompt])
    waiting = readers
    while waiting:  # in a batch that shrinks to one
        read_together(waiting)
        waiting = [reader for reader in waiting if reader.length < len(ids)]
        for reader in waiting:
            reader.append(ids[reader.length])
    assert all(reader.logits.equal(readers[0].logits) for reader in readers)


def test_nothing_remains_of_a_lane_that_is_used_again():
    model = model_of(stack(recall=3, smear=True))
    program = require_the_plain_logits(model, length=20)
    assert len(program.spare_lanes) == 2
    for lane in program.spare_lanes:
        for entry in program.state:
            lane.view(entry.place).fill_(7)
    require_the_plain_logits(model, length=20)
    assert len(program.spare_lanes) == 2


def test_a_sequence_that_diverged_leaves_nothing_in_its_lane():
    model = model_of(stack(ATTENTION | {"window": 19}, MOE, recall=3, smear=True))
    table = model.embedding.tokens
    table.weight = nn.Parameter(table.weight.detach().clone())  # apart from the head's
    table.weight.data[1] = torch.nan
    reader = Reader(model, 40, VOCAB_SIZE)
    reader.start([1] * 40)
    read_together([reader])
    assert reader.logits.isnan().all()
    lane = reader.lane
    del reader
    assert list(require_the_plain_logits(model, length=40, prompts=[3]).spare_lanes) == [lane]


def test_only_a_few_lanes_outlast_their_sequences():
    model = model_of(stack())
    readers = [Reader(model, 4, VOCAB_SIZE) for _ in range(2 * MOST_SPARE_LANES)]
    program = readers[0].program
    readers.clear()
    assert len(program.spare_lanes) == MOST_SPARE_LANES


def test_a_large_matrix_is_shared_among_threads():
    model = model_of(stack(ATTENTION, {"type": "mlp", "hidden_dim": 2**15 + 1}, depth=1))
    torch.set_num_threads(2)
    try:
        assert require_the_plain_logits(model, length=13).gains_from_threads()
    finally:
        torch.set_num_threads(1)


def test_a_large_table_is_no_work_for_threads():
    model = model_of(stack(bigram_buckets=2**16, bigram_dim=16))
    assert not require_the_plain_logits(model, length=13).gains_from_threads()


class Branch(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x, state, context):
        positions = range(context.start, context.start + x.shape[1]) if self.work == "position" else None
        return (x + torch.tensor(positions)[:, None] if positions else self.work(x)), None


def by_value(x):
    return x * torch.tensor([[[max(token)] for token in row] for row in x.tolist()])


def by_mask(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


def into_a_constant(x):
    y = torch.ones(x.shape)
    earlier = x * y
    y[..., ::2] += x[..., 1::2]
    return y + earlier


@pytest.mark.parametrize(
    ("work", "is_recorded"),
    [
        ("position", False),
        (by_value, False),
        (by_mask, False),
        (lambda x: torch.from_numpy(x.numpy() ** 3), False),
        (into_a_constant, True),
        (lambda x: x.sort().values.erf(), True),  # which C lacks
    ],
)
def test_a_new_mechanism_needs_no_decoder(work, is_recorded):
    model = model_of(stack())
    model.loops[0].sublayers[1].branch = Branch(work)
    program = require_the_plain_logits(model, length=16)
    assert modules_in_python(program) == ({} if is_recorded else {"Branch.forward": 1})


def test_a_recording_is_kept_until_the_weights_change():
    model = model_of(stack())
    first = require_the_plain_logits(model, length=16)
    assert require_the_plain_logits(model.double().float(), length=16) is first  # the same weights, elsewhere
    model.loops[0].sublayers[0].branch.out.weight.data[0, 0] += 1
    assert require_the_plain_logits(model, length=16) is not first


def test_a_recording_follows_the_anesthesia():
    model = model_of(stack(ATTENTION, {"type": "mt_lnn", "protofilaments": 3, "map_hidden_dim": 8}, depth=1))
    clean = require_the_plain_logits(model, length=13)
    with anesthetize(model, 1):
        assert require_the_plain_logits(model, length=13) is not clean
    assert require_the_plain_logits(model, length=13)


def test_a_hook_is_called_for_every_token():
    model = model_of(stack())
    assert require_the_plain_logits(model, length=13)
    with model.head.logits.register_forward_hook(lambda module, inputs, logits: -logits):
        assert require_the_plain_logits(model, length=13) is None


def test_nothing_is_read_or_written_out_of_range():
    reader = Reader(model_of(stack()), 4, VOCAB_SIZE)
    with pytest.raises(IndexError):
        reader.start([1, VOCAB_SIZE, 2, 3])
    reader.start([1, 2, 3, VOCAB_SIZE])
    with pytest.raises(IndexError):
        read_together([reader])
    with pytest.raises(ValueError, match="5 tokens do not fit"):
        reader.append(1)
