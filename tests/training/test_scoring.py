import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from nightloop.training.data import baselines
from nightloop.training.data.corpus import WindowShape
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.scoring import score_batches
from tests.support import corpus_of, write_jsonl

CPU = Hardware(torch.device("cpu"), torch.float32)


def score(model, corpus, window_shape):
    return list(score_batches(model, corpus, window_shape))[-1].total


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_uniform_model_scores_its_code_length_when_characters_span_tokens(tmp_path, precision):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("灯塔守夜人🙂é ab"), 400)) for _ in range(60)]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", texts), vocab_size=264)
    tokenizer, tokens = Tokenizer.from_file(str(corpus.folder / "tokenizer.json")), corpus.tokens("validation")
    assert "\ufffd" in [tokenizer.decode([token]) for token in tokens[-50:].tolist()]

    # One window whose prefix is the first document, so that the scored text is known exactly.
    first = list(tokens).index(263) + 1
    raw_bytes = corpus.count("validation", "bytes") - len(tokenizer.decode(tokens[: first - 1].tolist()).encode())
    window_shape = WindowShape(first, len(tokens) - first, score_tokens=1)

    def uniform(ids, last):
        return torch.full((len(ids), last, 264), 7.0, dtype=precision)

    actual = score(uniform, corpus, window_shape)
    assert actual == pytest.approx(math.log2(264) * window_shape.output / raw_bytes, rel=1e-12)


def test_the_q_protocol_reads_511_tokens_and_supervises_the_last_256():
    class Counting(torch.nn.Module):
        def forward(self, ids):
            assert (ids.tolist(), ids.untyped_storage().nbytes()) == ([list(range(511))], 511 * 8)
            return 100.0 * torch.nn.functional.one_hot(torch.where(ids >= 255, ids + 1, 0), 512)

    learner = LocalLearner(Counting(), [], CPU, 512)
    learner.step(torch.arange(512)[None], 256, 1.0)
    assert learner.mean_loss() == 0


@pytest.mark.parametrize("score_tokens", [1, 100, 10**9])
def test_no_token_is_scored_twice(corpus, monkeypatch, score_tokens):
    monkeypatch.setattr(corpus, "tokens", lambda split: np.arange(1000))
    targets = corpus.scored_windows("validation", WindowShape(30, 10, score_tokens))[:, 30:]
    assert len(np.unique(targets)) == targets.size == {1: 10, 100: 100, 10**9: 970}[score_tokens]


def test_count_baselines_against_plain_counting_scored_as_a_model(corpus, monkeypatch):
    monkeypatch.setattr(baselines, "CHUNK_TOKENS", 1000)
    train, size, window_shape = corpus.tokens("train").tolist(), corpus.vocab_size, WindowShape(8, 8, 512)
    singles, pairs = Counter(train), Counter(pairwise(train))
    unigram = torch.tensor([singles[token] + 1.0 for token in range(size)]) / (len(train) + size)
    bigram = torch.tensor([[float(pairs[a, b]) for b in range(size)] for a in range(size)]) + 32 * unigram
    found = baselines.count_baselines(corpus, window_shape)
    assert {name: found[name] for name in ("unigram", "bigram")} == pytest.approx(
        {
            "unigram": score(lambda ids, last: unigram.log().expand(len(ids), last, size), corpus, window_shape),
            "bigram": score(lambda ids, last: bigram.log()[ids[:, -last:]], corpus, window_shape),
        }
    )
