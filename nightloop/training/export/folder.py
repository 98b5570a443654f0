"""The files of an export, apart from its model card."""

import ast
import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from nightloop.errors import InputError
from nightloop.models.export import export
from nightloop.models.parse import parse
from nightloop.training.export.tokenizer import standalone_tokenizer, tokenizer_config
from nightloop.training.long import checkpoint
from nightloop.training.long.checkpoint import Trained
from nightloop.training.long.generation import Sampling
from nightloop.training.model_file.loader import ModelFileModule

ADAPTER = Path(__file__).with_name("modeling_nightloop.py")
SOURCE = "model.py"
GRAPH = "model.graph"
"""The namesake of the source, which is where its `Wiring` looks by itself."""


def write_model(trained: Trained, folder: Path, out: Path) -> None:
    """Write the model that was loaded from `folder` into `out`."""
    card = trained.card
    (out / SOURCE).write_bytes(_source(trained, folder))
    shutil.copyfile(ADAPTER, out / ADAPTER.name)
    if card.graph:
        shutil.copyfile(folder / checkpoint.GRAPH, out / GRAPH)
    (out / "model.safetensors").write_bytes(save(_weights(trained.model), metadata={"format": "pt"}))
    standalone_tokenizer(trained.codec).save(str(out / "tokenizer.json"))

    documents = {
        "config.json": _config(trained),
        "generation_config.json": _generation_config(trained),
        "tokenizer_config.json": tokenizer_config(trained.codec, card.context),
    }
    for name, document in documents.items():
        (out / name).write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def _source(trained: Trained, folder: Path) -> bytes:
    if trained.card.setting:
        return export(parse(trained.card.setting)).encode()
    path = folder / checkpoint.CODE
    source = path.read_bytes()
    if line := _line_that_imports_nightloop(source):
        raise InputError(
            f"{path}:{line} imports nightloop, so the model cannot do without it. Put the definitions that it needs "
            "in that line's place; `nightloop setting export` writes them."
        )
    return source.removeprefix(b"\xef\xbb\xbf")  # transformers cannot parse a file with a byte order mark


def _line_that_imports_nightloop(source: bytes) -> int | None:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            if any(module.partition(".")[0] == "nightloop" for module in modules):
                return node.lineno
    return None


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """The tensors under the names that `build` gives them. A shared one has only its first name."""
    network = model.own if isinstance(model, ModelFileModule) else model
    tensors = network.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensors[name].detach().cpu().contiguous().clone() for name in first_names.values()}


def _token_ids(trained: Trained) -> dict[str, Any]:
    end = trained.codec.marks["end"]
    return {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}


def _config(trained: Trained) -> dict[str, Any]:
    card = trained.card
    _, partial_tokens = trained.codec.by_wholeness
    return {
        "model_type": "nightloop",
        "architectures": ["NightloopForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{ADAPTER.stem}.NightloopConfig",
            "AutoModelForCausalLM": f"{ADAPTER.stem}.NightloopForCausalLM",
        },
        "dtype": "float32",
        "vocab_size": card.vocab_size,
        "max_position_embeddings": card.context,
        "has_graph": bool(card.graph),
        **_token_ids(trained),
        "partial_tokens": {str(index): piece.hex() for index, piece in partial_tokens.items()},
    }


def _generation_config(trained: Trained) -> dict[str, Any]:
    """The defaults of `nightloop generate`."""
    codec = trained.codec
    marks = sorted(codec.marks.values(), key=lambda index: index != codec.marks["end"])
    no_text = [index for index, piece in enumerate(codec.pieces) if not piece and index not in marks]
    return {
        **_token_ids(trained),
        "eos_token_id": marks,
        "suppress_tokens": no_text or None,
        "do_sample": True,
        **Sampling().model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"}),
    }
