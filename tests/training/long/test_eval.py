import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from nightloop.api import anesthetize, load_model, phi_hat
from nightloop.errors import InputError
from nightloop.models.parse import parse
from nightloop.training.diagnostics.anesthesia import entropy, judge
from nightloop.training.long.evaluation import evaluation_windows, scored_windows
from tests.models.drawn import redrawn
from tests.models.test_contract import same
from tests.runs.mirroring import client_of
from tests.support import mt_lnn

pytestmark = pytest.mark.slow


def evaluated(cli, folder, *arguments):
    return json.loads(cli(folder.parent, "eval", folder.name, *arguments, "--json"))


@given(st.integers(2, 200), st.integers(1, 50), st.integers(1, 300))
def test_no_token_is_scored_twice_and_without_a_limit_each_is_scored(length, context, most):
    scored = [token for window in evaluation_windows(np.arange(length), context, most) for token in window[1:]]
    assert len(set(scored)) == len(scored) > 0
    assert most < length or scored == list(range(1, length))


@given(st.integers(2, 300), st.integers(1, 30), st.integers(1, 300), st.integers(1, 150))
def test_every_context_scores_the_same_targets_with_as_much_text_before_them_as_it_promises(
    length, block, most, context
):
    stream = np.arange(length)
    windows = scored_windows(stream, block, most, context)
    targets = [token for window in windows for token in window.tokens[1:][window.scored]]
    assert targets == [token for window in evaluation_windows(stream, block, most) for token in window[1:]]
    for tokens, scored in windows:
        assert len(scored) <= context
        assert tokens[0] == 0 or scored.argmax() >= min(context - block, context // 2)


def test_eval_counts_the_same_tokens_and_bytes_at_every_context(cli, liquid):
    scores = [evaluated(cli, liquid, "--tokens", 100, "--context", context) for context in (5, 31, 200)]
    assert len({(score["tokens"], score["bytes"]) for score in scores}) == 1
    assert len({score["loss"] for score in scores}) == 3


def test_the_results_go_to_the_trainings_run_in_mlflow(cli, liquid):
    usual = evaluated(cli, liquid, "--test", "--tokens", 100, "--diagnostics")
    longer = evaluated(cli, liquid, "--test", "--tokens", 100, "--context", 77)
    client = client_of(liquid.parent)
    [run] = client.search_runs([client.get_experiment_by_name("test-training").experiment_id])
    assert run.data.metrics["eval.test.bits_per_byte"] == usual["bits_per_byte"]
    assert run.data.metrics["eval.test.context_77.perplexity"] == longer["perplexity"]
    name, value = usual["diagnostics"].popitem()
    assert run.data.metrics[f"eval.test.{name}"] == value
    assert run.info.status == "FINISHED"


def test_a_long_context_in_chunks_equals_one_pass(cli, liquid):
    trained, text = load_model(liquid), (liquid.parent / "other.txt").read_text()
    ids = torch.tensor([299, *trained.codec.tokenizer.encode(text).ids, 299])
    nats = F.cross_entropy(trained.model(ids[None, :-1])[0], ids[1:], reduction="sum").item()
    assert len(ids) > 10 * trained.card.context
    long = ["--data", "other.txt", "--context", 4096]
    for chunk in (7, 256):
        score = evaluated(cli, liquid, *long, "--chunk", chunk)
        assert (score["tokens"], score["bytes"]) == (len(ids) - 1, len(text))
        assert score["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
        assert score["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text), rel=1e-4)
    one, other = (evaluated(cli, liquid, *long, "--window", 8, "--chunk", chunk)["loss"] for chunk in (5, 300))
    assert one == pytest.approx(other, rel=1e-5)
    assert one != pytest.approx(score["loss"], rel=1e-5)


def test_diagnostics_heat_maps_and_the_sweep(cli, liquid, talker, tmp_path):
    report = evaluated(cli, liquid, "--diagnostics", "--anesthesia", "--heat-maps", tmp_path)
    couplings = [load_model(liquid).model.loops[0].sublayers[n].branch.lateral.coupling.detach() for n in (1, 3)]
    expected = np.mean([own.fill_diagonal_(0).norm() for own in couplings])
    assert report["diagnostics"]["liquid.lateral_off_diagonal"] == pytest.approx(expected)
    assert 0 < report["diagnostics"]["coherence.collapse_gate_last"] < 1
    assert [imread(path).shape[2] for path in report["heat_maps"]] == [4, 4]
    rows = report["anesthesia"]["sweep"]
    assert [row["level"] for row in rows] == pytest.approx([0, 1 / 9, 4 / 9, 1])
    assert report["anesthesia"]["phi_clean"] == rows[0]["phi"] != rows[-1]["phi"]
    assert "none of its mechanisms" in cli(talker, "eval", ".", "--diagnostics")
    with pytest.raises(InputError, match="anesthesia would do nothing"):
        cli(talker, "eval", ".", "--anesthesia")


def test_anesthesia_from_nothing_to_everything():
    model, ids = redrawn(parse(mt_lnn())), torch.randint(1024, (2, 50))
    clean = model(ids)
    with anesthetize(model, 0) as controller:
        same(model(ids), clean)
        controller.set(0.5)
        head, state = model.decode(ids[:, :37])
        same(torch.cat([head, model.decode(ids[:, 37:], state)[0]], dim=1), model(ids))
        assert not torch.allclose(model(ids), clean)
        controller.set(1)
        numb = model(ids)
    with pytest.raises(KeyError), anesthetize(model, 1):
        raise KeyError
    assert torch.equal(model(ids), clean)
    del model.loops[2], model.loops[0].sublayers[1::2]
    same(model(ids), numb)


@pytest.mark.parametrize(("width", "parts", "rho"), [(2, 2, 0), (2, 2, 0.9), (4, 4, 0), (4, 4, 0.5)])
def test_phi_against_gaussians(width, parts, rho):
    torch.manual_seed(0)
    true = -width / (2 * parts) * ((parts - 1) * math.log(1 - rho) + math.log(1 + (parts - 1) * rho))
    draws = [phi_hat(gaussians(2048, width, parts, rho), parts) for _ in range(4)]
    assert np.mean(draws, axis=0) == pytest.approx([true, true], abs=0.12)


def gaussians(count, width, parts, rho):
    return rho**0.5 * torch.randn(count, width // parts).repeat(1, parts) + (1 - rho) ** 0.5 * torch.randn(count, width)


@pytest.mark.parametrize(("rho", "raw", "corrected"), [(0, -27.3, 0), (0.5, -23.1, 4.3), (0.9, -6.7, 20.5)])
def test_at_a_models_width_phi_is_mostly_bias(rho, raw, corrected):
    torch.manual_seed(0)
    assert phi_hat(gaussians(512, 128, 4, rho)) == pytest.approx((raw, corrected), abs=1.2)


def test_entropy_and_what_it_refuses():
    torch.manual_seed(0)
    assert entropy(torch.randn(2048, 1)) == pytest.approx(math.log(2 * math.pi * math.e) / 2, abs=0.06)
    for samples in (torch.randn(4, 4), torch.randn(9, 6)):
        with pytest.raises(InputError):
            phi_hat(samples)


def test_a_rise_from_below_zero_is_no_pass():
    cases = [(10, 1, 2), (10, 1, 5), (2, 1, 0), (-30, 1, -5)]
    assert [judge(*case)["verdict"] for case in cases] == ["passed", "failed", "inconclusive", "inconclusive"]


def test_the_anesthesia_tests_options(cli, liquid):
    small = ["--phi-samples", 12, "--phi-batches", 2]
    result = evaluated(cli, liquid, "--tokens", 64, "--kappas", "5.5, 4", "--delta", 0.25, *small)["anesthesia"]
    assert (result["options"]["samples"], result["options"]["batches"]) == (12, 2)
    assert [row["level"] for row in result["sweep"]] == pytest.approx([0, 1 / 3, 1 / 2])
    assert (result["delta_threshold"], result["phi_full"]) == (0.25, result["sweep"][-1]["phi"])
    for option in (["--phi-parts", 2], ["--phi-neighbour", 1]):
        other = evaluated(cli, liquid, "--tokens", 64, "--kappas", 4, *small, *option)["anesthesia"]
        assert other["phi_clean"] != result["phi_clean"], option
    assert [judge(clean=10, error=1, full=5, delta=delta)["verdict"] for delta in (0.4, 0.6)] == ["passed", "failed"]


@pytest.mark.parametrize(
    "option",
    ["--kappas=1", "--kappas=0,5", "--kappas=nan", "--kappas=two", "--delta=70", "--phi-samples=4", "--phi-batches=1"],
)
def test_an_anesthesia_option_out_of_range_is_refused_before_the_model_is_loaded(cli, tmp_path, option):
    with pytest.raises(InputError, match=option.partition("=")[0]):
        cli(tmp_path, "eval", "nowhere", option)


@pytest.mark.parametrize("neighbour", [1, 8])
def test_any_neighbour_gives_a_gaussians_entropy(neighbour):
    samples = torch.randn(2048, 1, generator=torch.Generator().manual_seed(0))
    assert entropy(samples, neighbour) == pytest.approx(math.log(2 * math.pi * math.e) / 2, abs=0.08)
