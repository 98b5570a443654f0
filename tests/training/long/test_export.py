import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.api import Generation, Sampling, load_model
from nightloop.errors import InputError
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.chat import MARKS, plain
from nightloop.training.data.tokenizer import existing_codec, train_codec
from nightloop.training.decoding.sampling import ranked_shares
from nightloop.training.export.model_card import Findings, model_card
from nightloop.training.export.tokenizer import mark_spellings, standalone_tokenizer
from tests.fake_search import search
from tests.stored.release import unpack
from tests.support import BIGRAM, graph_file, make_workspace
from tests.training.long.conftest import trained_in
from tests.training.long.test_train import QUICK, SETTINGS

pytestmark = pytest.mark.slow

PROMPTS = ["The cat", "你好, a prompt that is longer than the model's whole context, which is short indeed"]
MESSAGES = [("user", "animal?"), ("assistant", "A cat."), ("user", "你好")]


def save_what_we_give(folder, path, new_tokens=20):
    trained = load_model(folder, run_code=True)
    ids = torch.randint(trained.card.vocab_size, (2, trained.card.context), generator=torch.Generator().manual_seed(0))

    def greedy(begin, prompt):
        generation = begin(trained, prompt, Sampling(temperature=0, max_tokens=new_tokens))
        list(generation)
        return generation.ids

    ours = {
        "ids": ids,
        "logits": trained.model(ids).detach(),
        "parameters": sum(weight.numel() for weight in trained.model.parameters()),
        "end": trained.codec.marks["end"],
        "prompts": PROMPTS,
        "new_tokens": new_tokens,
        "greedy": [greedy(Generation.of_text, prompt) for prompt in PROMPTS],
    }
    loop = trained.codec.encode("xyxyx")
    text = [ours["end"], *loop]
    logits = trained.model(torch.tensor([text]))[0, -1].detach()
    written = loop if trained.card.setting and trained.card.setting.get("recall") else []
    tokens, shares = ranked_shares(logits, text, Sampling(temperature=1, top_k=0, top_p=1), written)
    ours |= {"loop": loop, "shares_after_loop": shares[tokens.argsort()].float()}
    if "user" in trained.codec.marks:
        ours["messages"] = [{"role": role, "content": text} for role, text in MESSAGES]
        ours["reply"] = greedy(Generation.of_reply, MESSAGES)
    torch.save(ours, path)


def use_outside(exports, scratch):
    offline = {"HF_HOME": str(scratch / "hub"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, Path(__file__).with_name("outside.py"), *exports]
    return subprocess.run(command, env=os.environ | offline, cwd=scratch, capture_output=True, text=True, check=False)


def test_transformers_gives_our_logits_and_our_text_without_nightloop(tmp_path, cli, talker, liquid):
    models = {"talker": talker, "liquid": liquid}
    sources = {f"{kind}.json": json.dumps(SETTINGS[kind]) for kind in ("experts", "recall", "fly")} | {"own.py": BIGRAM}
    shutil.copy(graph_file(400, 3000), tmp_path / "small.graph")
    make_workspace(tmp_path, task={"wiring": "small.graph"})
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
        models[Path(name).stem] = trained_in(tmp_path, name, "--tokens", "600").rename(tmp_path / f"{name}.trained")

    for name, folder in models.items():
        printed = cli(tmp_path, "export", folder, "--out", name, "--run-code")
        card = (tmp_path / name / "README.md").read_text("utf-8")
        assert ("pieces of the training text" in card) == ("weights hold pieces" in printed) == (name == "recall")
        assert ("SYNTHETIC" in card) == (name in ("fly", "own"))  # a model file may use the task's graph
        assert not any(bytes(tmp_path.parent) in file.read_bytes() for file in (tmp_path / name).iterdir())
        save_what_we_give(folder, tmp_path / f"{name}.pt")
    result = use_outside([tmp_path / name for name in models], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_card_has_the_scores_the_baselines_and_the_lineage(tmp_path, cli, no_mlflow, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    history = search(make_workspace(tmp_path), 4).history
    candidate = next(own for own in reversed(history.ranked()) if own.parent)
    cli(tmp_path, "train", candidate.id, "--out", "model", "--tokens", 600, *QUICK)
    scores = json.loads(cli(tmp_path, "export", "model", "--out", "out", "--json"))["scores"]
    card = (tmp_path / "out" / "README.md").read_text("utf-8").replace("\\", "")
    task = prepare_task(Workspace(tmp_path), report=lambda text: None)
    assert scores["test"]["baselines"] == count_baselines(task.corpus, task.window_shape, "test")
    assert f"| **{scores['validation']['model']:.3f}** | **{scores['test']['model']:.3f}** |" in card
    assert f"| {candidate.name} | {candidate.edit} |" in card
    assert f"| {history.lineage(candidate)[0].name} |" in card


def test_a_users_words_stay_text_and_give_nothing_away(liquid, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")
    edit = "from /home/ann/my work/net.py and C:\\Users\\ann lee\\x.py | <img src=x>\n# hunter2hunter2 at 1/2"
    trained = load_model(liquid)
    trained = replace(trained, card=replace(trained.card, lineage=[{"name": "a", "edit": edit}]))
    card = model_card(
        trained, Findings(tokens=1, validation=None, cycles=[], scores={}, training_tokens=None, wiring=None)
    )
    assert "| a | from net.py and x.py \\| \\<img src=x\\> \\# " in card
    assert "at 1/2 |" in card
    assert "hunter2" not in card


def test_a_copied_folder_of_the_release_exports_with_what_it_recorded(tmp_path, cli):
    shutil.copytree(unpack("lm", tmp_path) / "model", tmp_path / "away" / "copy")
    assert "no baselines" in cli(tmp_path / "away", "export", "copy", "--out", "out")
    assert "bits per byte, and its perplexity was" in (tmp_path / "away" / "out" / "README.md").read_text("utf-8")
    with pytest.raises(InputError, match=r"needs a text to score.*--data FILE"):
        cli(tmp_path / "away", "eval", "copy")


def test_nothing_is_overwritten_and_a_refusal_leaves_nothing(tmp_path, cli, liquid):
    (tmp_path / "empty").mkdir()
    cli(tmp_path, "export", liquid, "--out", "empty")
    (tmp_path / "empty" / "README.md").write_text("mine")
    for taken in ("empty", "empty/README.md", liquid):
        with pytest.raises(InputError, match="overwrites nothing"):
            cli(tmp_path, "export", liquid, "--out", taken)
    assert (tmp_path / "empty" / "README.md").read_text() == "mine"

    make_workspace(tmp_path)
    (tmp_path / "own.py").write_text(f"from nightloop.models import modules\n{BIGRAM}")
    trained_in(tmp_path, "own.py", "--tokens", "100")
    for options, message in [([], "--run-code"), (["--run-code"], "model.py:1 imports nightloop")]:
        with pytest.raises(InputError, match=message):
            cli(tmp_path, "export", "model", "--out", "out", *options)
    assert not list(tmp_path.glob("*out*"))


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    """Ours, with spare ids, and a borrowed one that has a `<|user|>` of its own."""
    borrowed = train_codec(["the cat and the hat"], 262, chat=False).tokenizer
    borrowed.add_special_tokens(["<|endoftext|>", "<|user|>"])
    borrowed.add_tokens(["a word"])
    borrowed.save(str(path := tmp_path_factory.mktemp("borrowed") / "tokenizer.json"))
    both = [train_codec(["the cat"], 300, chat=True), existing_codec(path).with_marks(*MARKS)]
    return [(codec, standalone_tokenizer(codec)) for codec in both]


@settings(max_examples=30)
@given(st.text().map(plain), st.sampled_from(list(MARKS)))
def test_the_tokenizer_gives_our_ids(codecs, text, mark):
    for codec, tokenizer in codecs:
        spelled = f"{text} the{mark_spellings(codec)[mark]}a word"
        assert tokenizer.encode(spelled).ids == codec.encode(MARKS["end"], f"{text} the", MARKS[mark], "a word")
        assert tokenizer.get_vocab_size() == codec.vocab_size
