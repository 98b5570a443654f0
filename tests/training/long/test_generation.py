import io
import json
from dataclasses import replace
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.repetition import repeated_share
from nightloop.api import Generation, Sampling, load_model
from nightloop.cli.main import app
from nightloop.errors import InputError
from nightloop.kernels.native import usable_builds
from nightloop.models.parse import parse
from nightloop.training.decoding.program import Lane, Program
from nightloop.training.decoding.sampling import ranked_shares
from nightloop.training.decoding.writing import Interrupt, Pace
from nightloop.training.long.generation import advance
from tests.models.drawn import redrawn
from tests.support import stack
from tests.training.long.conftest import ANSWERS

GREEDY = Sampling(temperature=0, repetition_penalty=1)


@given(st.integers(0, 999), st.sampled_from([0.3, 1, 2]), st.integers(1, 60), st.sampled_from([0.1, 0.9, 1.0]))
def test_sampling_against_transformers(seed, temperature, top_k, top_p):
    torch.manual_seed(seed)
    logits, seen = 2 * torch.randn(1, 50, dtype=torch.float64), torch.randint(50, (1, 9))
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=1.3)
    tokens, shares = ranked_shares(logits[0], seen[0].tolist(), sampling)
    ours = torch.zeros_like(logits[0]).index_put_((tokens,), shares)
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(float(temperature)),
    ]
    for step in [*steps, transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p)]:
        logits = step(seen, logits)
    torch.testing.assert_close(ours, logits[0].softmax(0))


def test_greedy_decoding_through_the_cache_equals_reading_it_all_again(liquid):
    trained = load_model(liquid)
    trained = replace(trained, card=replace(trained.card, context=100))
    generation = Generation.of_text(trained, "The cat", GREEDY.model_copy(update={"max_tokens": 60}))
    ids, text = list(generation.ids), "".join(generation)
    while len(ids) < len(generation.ids):
        ids.append(int(trained.model(torch.tensor([ids]))[0, -1].argmax()))
    assert (ids, len(ids) > 30) == (generation.ids, True)
    assert "The cat" + text == trained.codec.tokenizer.decode(ids)


def test_even_a_random_model_speaks_whole_characters_and_outlasts_its_positions(talker):
    trained = load_model(talker)
    trained = replace(trained, model=redrawn(parse(stack(vocab_size=270, positions="learned", max_len=64))))
    texts = []
    for seed in range(12):
        generation = Generation.of_text(trained, "你好" * 99, Sampling(seed=seed, top_k=0, top_p=1, temperature=9))
        texts.append("".join(generation))
        spoken = b"".join(trained.codec.pieces[index] for index in generation.ids[generation.prompt_tokens :])
        assert spoken.startswith(texts[-1].encode())
        assert len(spoken) - len(texts[-1].encode()) <= 3
    assert max(map(len, texts)) > 64
    assert any(ord(sign) > 0x800 for sign in "".join(texts))


def test_interleaved_generations_are_independent_and_a_seed_repeats(liquid):
    def start(seed):
        return Generation.of_text(trained, "A sailor", Sampling(seed=seed, max_tokens=40))

    trained = load_model(liquid)
    together = zip(*zip(start(1), start(2), strict=False), strict=True)
    for seed, pieces in enumerate(together, 1):
        assert "".join(start(seed)).startswith("".join(pieces))
    assert "".join(start(1)) != "".join(start(2))


def test_generations_that_advance_together_give_the_texts_that_they_give_alone(liquid):
    def start(seed):
        return Generation.of_text(trained, "A sailor " * seed, Sampling(seed=seed, max_tokens=50 - 3 * seed))

    trained = load_model(liquid)
    texts = {start(seed): "" for seed in range(1, 5)}
    while unfinished := [generation for generation in texts if not generation.is_finished]:
        for generation, piece in zip(unfinished, advance(unfinished), strict=True):
            texts[generation] += piece
    assert list(texts.values()) == ["".join(start(seed)) for seed in range(1, 5)]


@pytest.mark.parametrize("recall", [0, 3])
def test_steps_in_c_give_the_texts_of_plain_steps_whoever_joins(talker, monkeypatch, recall):
    def start(seed):
        sampling = Sampling(seed=seed, max_tokens=150 - 11 * seed, temperature=3, stop=["e"] if seed == 9 else [])
        return Generation.of_text(trained, "A sailor " * seed, sampling)

    trained = load_model(talker)
    trained = replace(trained, model=redrawn(parse(stack(vocab_size=270, recall=recall))).float())
    waiting = [start(seed) for seed in range(1, 12)]
    texts = {}
    while waiting or not all(generation.is_finished for generation in texts):
        if waiting:
            texts[waiting.pop(0)] = ""
        unfinished = [generation for generation in texts if not generation.is_finished]
        pieces = advance(unfinished, Pace(seconds=60, interrupt=Interrupt(bool(waiting))))
        for generation, piece in zip(unfinished, pieces, strict=True):
            texts[generation] += piece
    assert max(len(generation.ids) for generation in texts) > 2 * trained.card.context

    monkeypatch.setenv("NIGHTLOOP_KERNELS", "off")
    for seed, (generation, text) in enumerate(texts.items(), 1):
        alone = start(seed)
        assert ("".join(alone), alone.ids, alone.finish_reason) == (text, generation.ids, generation.finish_reason)


@pytest.mark.skipif(not usable_builds(), reason="the C kernels are not built")
def test_steps_in_c_go_on_unless_they_are_interrupted(talker):
    generation = Generation.of_reply(load_model(talker), [("user", "colour?")], GREEDY)
    [first] = advance([generation], Pace(seconds=60, interrupt=Interrupt(True)))
    assert len(generation.ids) == generation.prompt_tokens + 1
    [rest] = advance([generation], Pace(seconds=60))
    assert first + rest == ANSWERS["colour?"]


@pytest.mark.skipif(not usable_builds(), reason="the C kernels are not built")
@pytest.mark.parametrize(("owner", "method"), [(Lane, "load"), (Program, "write")])
def test_a_generation_goes_on_after_ctrl_c(talker, owner, method):
    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt  # Python handles a signal when C or torch returns

    original = getattr(owner, method)
    trained = replace(load_model(talker), model=redrawn(parse(stack(vocab_size=270))).float())
    broken_off, whole = (Generation.of_text(trained, "A sailor", Sampling(seed=0, max_tokens=40)) for _ in range(2))
    with patch.object(owner, method, interrupted), pytest.raises(KeyboardInterrupt):
        advance([broken_off])
    assert ("".join(broken_off), broken_off.ids) == ("".join(whole), whole.ids)


def test_a_model_in_another_default_type_gives_the_same_text(talker):
    trained = load_model(talker)
    trained.model.double()
    torch.set_default_dtype(torch.float64)
    try:
        assert "".join(Generation.of_reply(trained, [("user", "colour?")], GREEDY)) == ANSWERS["colour?"]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_generation_that_fails_leaves_the_others_whole(liquid):
    trained = load_model(liquid)
    model = redrawn(parse(stack(vocab_size=trained.card.vocab_size))).float()
    table = model.embedding.tokens
    table.weight = torch.nn.Parameter(table.weight.detach().clone())  # apart from the head's
    table.weight.data[1] = float("nan")
    trained = replace(trained, model=model)
    sampling = Sampling(seed=0, max_tokens=5)
    generations = [Generation(trained, [0, token], sampling) for token in (1, 70)]
    while unfinished := [generation for generation in generations if not generation.is_finished]:
        advance(unfinished)

    broken, whole = generations
    alone = Generation(trained, [0, 70], sampling)
    "".join(alone)
    assert "not finite" in str(broken.fault)
    assert (whole.fault, whole.ids) == (None, alone.ids)


def test_a_model_that_trusts_its_recall_leaves_a_loop_at_the_default_sampling(liquid, monkeypatch):
    def repeated(seed):
        generation = Generation.of_text(trained, "a cat and a dog and a cat", Sampling(seed=seed))
        "".join(generation)
        return repeated_share(generation.ids, order=64)

    trained = load_model(liquid)
    model = redrawn(parse(stack(vocab_size=trained.card.vocab_size, recall=8))).float()
    model.recall.usual_trust.data[model.recall.n_groups : -1] = 1  # the followers' shares
    trained = replace(trained, model=model, card=replace(trained.card, context=300))
    assert fmean(map(repeated, range(5))) == 0
    monkeypatch.setattr("nightloop.training.decoding.sampling.COPY_WEIGHT", 0)
    assert fmean(map(repeated, range(5))) > 0.2


def test_a_stop_text_is_held_back_across_tokens(talker):
    generation = Generation.of_reply(
        load_model(talker), [("user", "colour?")], GREEDY.model_copy(update={"stop": ["x one"]})
    )
    assert ("".join(generation), generation.finish_reason) == ("<img src=", "stop")


def test_a_chat_outlasts_its_context(cli, talker, monkeypatch):
    questions = [*ANSWERS] * 8
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*questions[:20], "", "/new", *questions[20:]])))
    assert cli(talker, "chat", ".", "--temperature", 0).splitlines() == [ANSWERS[own] for own in questions]


def test_a_chat_marks_a_reply_that_was_cut_short(talker, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("animal?\n/new\ncolour?\n"))
    app(["chat", str(talker), "--temperature", "0", "--max-tokens", "12"], standalone_mode=False)
    assert capsys.readouterr().err.count("Cut short") == 1


def test_the_command_and_what_it_refuses(cli, liquid):
    command = ["generate", ".", "--prompt", "The cat", "--seed", 3, "--max-tokens", 9]
    report = json.loads(cli(liquid, *command, "--json"))
    assert (cli(liquid, *command), report["tokens"]) == (f"The cat{report['text']}\n", 9)
    for options, message in [(["--prompt", " "], "prompt is empty"), (["--prompt", "a", "--top-p", 2], "--top-p: 2")]:
        with pytest.raises(InputError, match=message):
            cli(liquid, "generate", ".", *options)
