import json
import math
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from nightloop.api import load_model
from nightloop.config.recipe import Recipe
from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands import train as long_training
from nightloop.runs.mirror.client import load_mlflow, tracking_uri
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.long import checkpoint
from nightloop.training.long.run import cosine
from nightloop.training.trainer import rate_factor
from tests.fake_search import search
from tests.stored.release import unpack
from tests.support import ATTENTION, BIGRAM, MOE, background, graph_file, make_workspace, mt_lnn, nightloop, stack

pytestmark = pytest.mark.slow

QUICK = ["--threads", "1", "--validations", "2", "--precision", "fp32"]
SHUFFLED = {"chunk": 4, "rank": 4, "wiring": "shuffled", "input_ports": "random"}
SETTINGS = {
    "dropout": mt_lnn({"dropout": 0.1}) | {"dropout": 0.1},
    "experts": stack(ATTENTION, MOE | {"balance": "bias"}, loop={"share_weights": True}),
    "recall": stack(depth=1, recall=4, memory_rows=512),
    "fly": stack(ATTENTION, {"type": "mushroom_body", "wiring": "shuffled"}, loop={"brain": SHUFFLED}),
}


def weights(folder, name="last"):
    return load_file(folder / f"{name}.safetensors")


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.fixture
def here(tmp_path):
    shutil.copy(graph_file(400, 3000), tmp_path / "small.graph")
    return make_workspace(tmp_path, task={"wiring": "small.graph"})


def test_a_fitted_recipe_resumes_exactly_and_outlives_a_change_of_defaults(tmp_path, cli, no_mlflow, monkeypatch):
    make_workspace(tmp_path, task={"defaults": "auto"})
    command = ["train", "tiny.json", "--tokens", 3000, "--context", 150, "--dropout", 0.2, "--table-decay", 1]
    command += [*QUICK, "--json", "--out"]
    whole = json.loads(cli(tmp_path, *command, "whole"))
    corpus = prepare_task(Workspace(tmp_path), report=lambda text: None).corpus
    assert whole["passes"] == whole["best"]["tokens"] / corpus.count("train")
    plan = load_model(tmp_path / "whole").card.plan
    assert (plan["train.order"], plan["train.growth"] > 0) == ("shuffled", True)

    with monkeypatch.context() as patch:
        run = long_training.TrainingRun.run
        patch.setattr(long_training.TrainingRun, "run", lambda own, _, *rest: run(own, lambda: own.cursor.steps == 3))
        assert not json.loads(cli(tmp_path, *command, "broken"))["finished"]
    make_workspace(tmp_path, task={"defaults": "q"})
    cli(tmp_path, *command, "broken")
    assert same_weights(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_stopped_training_equals_an_unbroken_one_and_its_folder_is_complete(here, cli, no_mlflow, monkeypatch, kind):
    (here / "x.json").write_text(json.dumps(SETTINGS[kind]))
    command = ["train", "x.json", "--tokens", 1500, "--accumulate", 2, *QUICK, "--json", "--out"]
    assert json.loads(cli(here, *command, "whole"))["steps"] == 1500 // (2 * 2 * 31)

    run = long_training.TrainingRun.run
    monkeypatch.setattr(
        long_training.TrainingRun, "run", lambda own, _, *rest: run(own, lambda: own.cursor.steps % 5 == 0, *rest)
    )
    assert [json.loads(cli(here, *command, "broken"))["finished"] for _ in range(4)] == [False, False, True, True]
    for name in ("last", "best"):
        assert same_weights(weights(here / "whole", name), weights(here / "broken", name))

    best = json.loads(cli(here, *command, "whole"))["best"]
    score = json.loads(cli(here, "eval", "whole", "--tokens", 256, "--diagnostics", "--json"))
    assert score["bits_per_byte"] == pytest.approx(best["bits_per_byte"], rel=1e-5)
    assert ("brain.firing_share" in score["diagnostics"]) == ("wiring" in score) == (kind == "fly")
    expected = load_model(here / "whole").model(ids := torch.arange(20)[None])
    for source in ("runs", "broken"):
        shutil.rmtree(here / source)
    (here / "small.graph").unlink()
    assert torch.equal(load_model((here / "whole").rename(here / "moved")).model(ids), expected)
    assert {path.suffix for path in (here / "moved").glob("[!.]*")} <= {".json", ".safetensors", ".graph"}


def test_a_model_that_keeps_pieces_of_its_text_says_so(tmp_path, cli, no_mlflow):
    make_workspace(tmp_path)
    (tmp_path / "recall.json").write_text(json.dumps(SETTINGS["recall"]))
    for name in ("recall", "tiny"):
        printed = cli(tmp_path, "train", f"{name}.json", "--tokens", 200, *QUICK, "--out", name)
        assert ("pieces of the training text" in " ".join(printed.split())) == (name == "recall")


def test_a_released_trainings_command_still_finds_its_folder_its_own(tmp_path, cli, no_mlflow):
    workspace = unpack("lm", tmp_path)
    outcome = json.loads(cli(workspace, "train", "tiny.json", "--out", "model", "--tokens", 20000, "--json"))
    corpus = prepare_task(Workspace(workspace), report=lambda text: None).corpus
    assert outcome["passes"] == pytest.approx(20000 / corpus.count("train"), rel=0.01)


def test_ctrl_c_saves_a_kill_loses_little_and_mlflow_has_one_run(tmp_path):
    command = ["train", "tiny.json", "--out", "m", "--tokens", "60000", "--validations", "6", "--threads", "1"]
    make_workspace(tmp_path)
    for number, said in [(signal.SIGINT, "The same command carries on"), (signal.SIGKILL, "")]:
        with background(tmp_path, *command) as process:
            next(line for line in process.stdout if "bits/byte" in line)
            process.send_signal(number)
            assert said in process.communicate(timeout=120)[0]
    assert "Finished" in nightloop(tmp_path, *command).stdout
    client = load_mlflow()(tracking_uri(Workspace(tmp_path)))
    [run] = client.search_runs([client.get_experiment_by_name("test-training").experiment_id])
    assert (run.info.status, run.data.params["tokens"]) == ("FINISHED", "60000")
    steps = [point.step for point in client.get_metric_history(run.info.run_id, "loss")]
    assert len(set(steps)) == len(steps) > 500
    assert len(client.get_metric_history(run.info.run_id, "perplexity")) == 6
    assert len(client.list_artifacts(run.info.run_id, "previews")) == 6


def test_accumulation_equals_the_larger_batch_and_clipping_acts(here, cli, no_mlflow):
    common = ["train", "tiny.json", "--tokens", 800, "--optimizer", "adamw", "--lr", 0.001, *QUICK]
    runs = {"a": ["--batch", 4], "b": ["--batch", 1, "--accumulate", 4], "c": ["--batch", 4, "--clip", 1e-9]}
    for name, options in runs.items():
        cli(here, *common, *options, "--out", name)
    a, b, c = (weights(here / name, "best")["embedding.tokens.weight"] for name in runs)
    assert (a - b).abs().max() < 1e-4 < 1e-2 < (a - c).abs().max()


def test_the_schedule_is_torchs_cosine_after_a_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80, eta_min=0.1)
    for step in range(20, 101):
        assert cosine(step / 100, 0.2, 0.1) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    assert cosine(0.05, 0.2, 0.1) == pytest.approx(0.25)


def test_the_champion_brings_its_recipe_and_its_schedule_scaled_to_the_budget(here, cli, no_mlflow):
    history = search(here, 12).history
    champion = history.champion()
    own = Recipe.from_params(champion.params)
    [found] = {trial.tokens for trial in history.trials_of(champion.id)}
    printed = cli(here, "train", "champion", "--out", "m", "--tokens", 16 * found, "--momentum", 0.5, *QUICK)
    card = load_model(here / "m").card
    assert (card.name, card.plan["train.batch"], card.plan["train.momentum"]) == (champion.name, 4 * own.batch, 0.5)
    assert f"batch {own.batch} → {4 * own.batch}" in " ".join(printed.split())

    log = checkpoint.read(here / "m" / "last.safetensors", card).metadata["record"]["entries"]
    step = 4 * own.batch * 31
    for entry in filter(lambda entry: "rate" in entry, log):
        assert entry["rate"] == pytest.approx(rate_factor((entry["tokens"] - step / 2) / (16 * found), own))

    cli(here, "train", "champion", "--out", "timed", "--for", "0.3s", "--context", 100, "--lr", 0.001, *QUICK)
    card = load_model(here / "timed").card
    assert (card.context, card.plan["train.lr"]) == (100, 0.001)


def test_from_widens_a_connectome_and_adds_the_marks_of_a_chat(here, cli, no_mlflow):
    cli(here, "train", "fly-pure", "--rank", 8, "--out", "a", "--tokens", 3000, *QUICK)
    with (here / "text.jsonl").open("a") as file:
        print(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}), file=file)
    still = ["--lr", 1e-12, "--embedding-lr", 1e-12, "--tokens", 100, *QUICK]
    cli(here, "train", "--from", "a", "--rank", 12, "--out", "b", *still)
    old, new = (load_model(here / name) for name in "ab")
    assert new.codec.marks == {"end": 299, "user": 300, "assistant": 301}
    before, after = (own.model.loops[0].sublayers[0].branch.up.weight for own in (old, new))
    torch.testing.assert_close(after[:, :8], before)
    assert after[:, 8:].std().item() == pytest.approx(0.1 / 12**0.5, rel=0.1)
    ids = torch.arange(30)[None]
    assert (new.model(ids)[..., :300] - old.model(ids)).std() < 0.1 * old.model(ids).std()
    for options in (["--rank", 4], ["tiny.json"]):
        with pytest.raises(InputError, match="--from is another model"):
            cli(here, "train", "--from", "a", "--out", "c", *options, *still)


def test_a_model_file_trains_and_is_run_only_when_asked(here, cli, no_mlflow):
    (here / "own.py").write_text(BIGRAM)
    cli(here, "train", "own.py", "--out", "m", "--tokens", 20000, "--embedding-lr", 0.2, *QUICK)
    with pytest.raises(InputError, match="--run-code"):
        cli(here, "eval", "m")
    assert json.loads(cli(here, "eval", "m", "--run-code", "--chunk", 7, "--json"))["loss"] < math.log(300) / 2
    assert cli(here, "generate", "m", "--run-code", "--prompt", "The cat", "--seed", 0).startswith("The cat")


def test_compile_gives_the_same_training(here, cli, no_mlflow, monkeypatch):
    """Through Dynamo and AOT autograd. Inductor's C++ would take a minute."""
    compiled, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or compile_(model, backend="aot_eager"))
    for name, options in {"a": [], "b": ["--compile"]}.items():
        cli(here, "train", "tiny.json", "--tokens", 300, "--out", name, *QUICK, *options)
    assert len(compiled) == 1
    torch.testing.assert_close(weights(here / "a", "best"), weights(here / "b", "best"), atol=1e-3, rtol=0)


def test_nothing_is_overwritten(here, cli, no_mlflow):
    command = ["train", "tiny.json", "--out", "m", *QUICK]
    cli(here, *command, "--tokens", 300)
    before = weights(here / "m")
    for arguments, message in [
        ([*command, "--tokens", 400], "tokens was 300, not 400"),
        (["train", "rnn", *command[2:], "--tokens", 300], "the model was"),
        (["train", "tiny.json", "--out", "."], "holds other files"),
        (["train", "--from", "m", "--out", "m"], "one folder"),
        (["train", "tiny.json", "--out", "n", "--lr", -1], "--lr: "),
        (["train", "llama", "--out", "n", "--batch", 60000, "--context", 500], "Lower --batch"),
    ]:
        with pytest.raises(InputError, match=message):
            cli(here, *arguments)
    assert same_weights(weights(here / "m"), before)
    with pytest.raises(NightloopError, match="diverged"):
        cli(here, "train", "tiny.json", "--out", "n", "--tokens", 3000, "--lr", 1e30, "--embedding-lr", 1e30, *QUICK)


def test_a_damaged_folder_is_named(talker, liquid, tmp_path):
    def damaged(name, content):
        folder = shutil.copytree(talker, tmp_path / str(len(list(tmp_path.iterdir()))))
        (folder / name).write_bytes(content)
        return folder

    best, card = (talker / "best.safetensors").read_bytes(), (talker / "model.json").read_bytes()
    for folder, message in [
        (damaged("best.safetensors", best[:-100]), "cut short"),
        (damaged("best.safetensors", b""), "cut short"),
        (damaged("best.safetensors", (liquid / "best.safetensors").read_bytes()), "another training"),
        (damaged("tokenizer.json", (liquid / "tokenizer.json").read_bytes()), "not the tokenizer"),
        (damaged("tokenizer.json", b"{"), "not a whole tokenizer"),
        (damaged("model.json", card[:50]), "is damaged"),
        (damaged("model.json", card.replace(b'"format": 2', b'"format": 3')), "newer nightloop"),
        (damaged("model.json", card.replace(b'"d_model": 32', b'"d_model": 64')), "does not fit"),
        (tmp_path, "holds no trained model"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(folder)
    assert load_model(tmp_path / "0", last=True).card.name == "tiny"
