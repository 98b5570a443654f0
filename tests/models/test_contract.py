"""What every model must do, whatever it is made of."""

import pytest
import torch
from hypothesis import given, settings

from nightloop.models.anchors import ANCHORS
from nightloop.models.parse import load, parse
from nightloop.models.size import size
from tests.models.drawn import documents, redrawn


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-7)


def check_contract(setting, length, cuts):
    model, vocab_size = redrawn(setting), setting.root["vocab_size"]
    ids = torch.randint(vocab_size, (2, length))
    logits = model(ids)
    assert logits.shape == (2, length, vocab_size)
    assert sum(parameter.numel() for parameter in model.parameters()) == size(setting, length).parameters

    (logits * torch.randn_like(logits)).sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []

    with torch.no_grad():
        same(model(ids[1:]), logits[1:])  # no dependence on batch neighbours
        same(model(ids, last=3), logits[:, -3:])
        for cut in cuts:
            other_future = torch.cat([ids[:1, :cut], (ids[:1, cut:] + 1) % vocab_size], dim=1)
            changed = model(other_future)
            same(changed[:, :cut], logits[:1, :cut])
            assert not torch.allclose(changed[:, cut], logits[:1, cut])
            same(model(ids[:1, :cut]), logits[:1, :cut])

        pieces, state = [], None
        for piece in ids.tensor_split(sorted({*cuts, *range(1, 10)}), dim=1):  # single tokens, then ragged chunks
            model.decode(piece.flip(0), state)  # a state can be used twice
            piece_logits, state = model.decode(piece, state)
            pieces.append(piece_logits)
        same(torch.cat(pieces, dim=1), logits)


@pytest.mark.parametrize("name", ANCHORS)
def test_anchor(name):
    check_contract(load(ANCHORS[name].path), length=140, cuts=[1, 31, 32, 33, 128, 129])


@settings(max_examples=60)
@given(documents())
def test_random_setting(document):
    check_contract(parse(document), length=21, cuts=[1, 3, 4, 8, 9, 17])


def test_learned_positions_refuse_a_longer_input():
    with pytest.raises(ValueError, match="513 tokens do not fit 512"):
        redrawn(load(ANCHORS["gpt2"].path))(torch.zeros(1, 513, dtype=torch.long))
