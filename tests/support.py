"""Helpers shared by the tests: small corpora and workspaces, and the real command in a real process."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks.faults.namespaces import ISOLATED
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.mirror.client import load_mlflow, tracking_uri
from nightloop.runs.workspace import Workspace
from nightloop.training.data.documents import Source
from nightloop.training.data.prepare import prepare

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED_TEXT = REPOSITORY.parent / "shared" / "data" / "text"
NIGHTLOOP = [shutil.which("nightloop", path=Path(sys.executable).parent)]
ATTENTION, MLP = {"type": "attention", "n_heads": 2}, {"type": "mlp", "hidden_dim": 32}
MOE = {"type": "moe", "n_experts": 4, "top_k": [2, 0], "hidden_dim": 8}
BIGRAM = """from torch import nn
class Bigram(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = nn.Embedding(size, size)
    def forward(self, ids):
        return self.table(ids)
build = Bigram
"""


def stack(*body, depth=2, loop=None, head=None, **root):
    """A small setting with one layer_loop."""
    layer_loop = {"iteration": depth, "body": list(body or (ATTENTION, MLP)), **(loop or {})}
    return {"d_model": 16, **root, "forward": [{"layer_loop": layer_loop}, {"lm_head": head or {}}]}


def mt_lnn(attention=None, liquid=None, workspace=None, coherence=None):
    """A small one, with changes to each part's fields."""
    attention = {"type": "mt_attention", "n_heads": 2, **(attention or {})}
    liquid = {"type": "mt_lnn", "protofilaments": 3, "map_hidden_dim": 8, **(liquid or {})}
    document = stack(attention, liquid, norm="pre_layer_norm", head={"norm": "layer_norm"})
    document["forward"][1:1] = [{"workspace": {"ratio": 2, **(workspace or {})}}, {"coherence": coherence or {}}]
    return document


def shared_text(name):
    if not (SHARED_TEXT / name).exists():
        pytest.skip(f"the real text {name} is not beside this checkout")
    return SHARED_TEXT / name


def shared_wiring(name):
    if not (path := SHARED_TEXT.with_name("connectome") / name).exists():
        pytest.skip(f"the real wiring {name} is not beside this checkout")
    return path


_GRAPHS = tempfile.TemporaryDirectory()
SMALL_BRAIN = synthetic(400, 3000).about.sizes


@cache
def graph_file(*size):
    """A generated graph. Without (neurons, edges), of the size that settings assume."""
    write_graph(synthetic(*size), path := Path(_GRAPHS.name, f"{size}.graph"))
    return path


def graph_for(setting):
    small = any(setting.root[name] == value for name, value in SMALL_BRAIN.items())
    return (graph_file(400, 3000) if small else graph_file()) if setting.wired else None


def program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def prose(documents, seed=0, sentences=12):
    """Distinct documents of made-up but learnable English."""
    rng = random.Random(seed)
    parts = [
        ["The cat", "A sailor", "My neighbour", "Every child", "The old king", "Some moth"],
        ["painted", "forgot", "carried", "counted", "followed", "measured", "sold"],
        ["the lantern", "a river", "seven stones", "their garden", "an apple", "the last train"],
        ["at dawn.", "in silence.", "twice.", "for a penny.", "without looking."],
    ]
    return ["\n".join(" ".join(map(rng.choice, parts)) for _ in range(sentences)) for _ in range(documents)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def corpus_of(*paths, vocab_size=300, cache=None):
    cache = cache or paths[0].parent / "cache"
    return prepare([Source(path) for path in paths], vocab_size, "text", cache, report=lambda text: None)


def make_workspace(folder, **changes):
    """A search that takes a blink per trial. A change that is a mapping is merged into its section."""
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "text.jsonl", prose(120))
    (folder / "tiny.json").write_text(json.dumps(stack(depth=1, d_model=32)))
    task = {"kind": "lm", "data": "text.jsonl", "vocab_size": 300, "prefix": 16, "output": 16, "score_tokens": 256}
    config = {
        "name": "test",
        "task": task | {"defaults": "q", "start": ["tiny.json"]},
        "budget": {"tokens": 2000},
        "workers": {"count": 1, "gpus": 0},
    }
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "loop.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), "utf-8")
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True)


def make_project(folder, script, files=(), committed=True, **changes):
    """A search over `python train.py {args}`, which is to print `loss`."""
    task = {"kind": "command", "run": ["python", "train.py", "{args}"], "metric": "loss", "direction": "minimize"}
    config = {"name": "test", "workers": {"count": 1, "gpus": 0}} | changes | {"task": task | changes.get("task", {})}
    texts = {"train.py": textwrap.dedent(script), "loop.yaml": yaml.safe_dump(config, sort_keys=False), **dict(files)}
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    if committed and not (folder / ".git").exists():
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
            git(folder, *arguments)
    return folder


def nightloop(folder, *arguments, status=0):
    done = subprocess.run([*NIGHTLOOP, "-C", folder, *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def report(folder, *arguments):
    return json.loads(nightloop(folder, *arguments, "--json").stdout)


def history_of(folder):
    with open_ledger(folder / "runs" / "test" / "ledger.db") as ledger:
        return ledger.history()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def family(process):
    """Every live process in the session that `background` made, orphans included."""
    members = []
    for other in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                members.append(other)
    return members


@contextmanager
def background(folder, *arguments, prefix=(), env=None):
    with subprocess.Popen(
        [*prefix, *NIGHTLOOP, "-C", folder, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=env,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for member in family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def mlflow_runs(folder, uri=None):
    client = load_mlflow()(uri or tracking_uri(Workspace(folder)))
    runs = client.search_runs([client.get_experiment_by_name("test").experiment_id], "tags.kind = 'trial'")
    return client, sorted(runs, key=lambda run: int(run.data.tags["trial"]))


def namespaces():
    if not (program("unshare") and program("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine allows no namespaces")
    return ISOLATED
