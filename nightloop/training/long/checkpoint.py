"""A trained model's folder. It is complete by itself, and nothing in it is a pickle."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from nightloop.config.recipe import PREFIX, Params
from nightloop.connectome.graph import read_graph
from nightloop.errors import InputError
from nightloop.models.compiler import build
from nightloop.models.parse import parse
from nightloop.system.files import replacing
from nightloop.training.data import tokenizer
from nightloop.training.data.tokenizer import Codec, read_tokenizer
from nightloop.training.model_file.loader import ModelFileModule

FORMAT = 2
CARD = "model.json"
GRAPH = "wiring.graph"
CODE = "model.py"
BEST = "best.safetensors"
LAST = "last.safetensors"
TRAINING = "training/"
"""Begins the names of the tensors that only a resume needs."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """What `model.json` says of a trained model, under these field names."""

    id: str
    """The training's id. Its checkpoints carry it too."""
    name: str
    setting: dict[str, Any] | None
    """None for a model file."""
    context: int
    vocab_size: int
    marks: dict[str, int]
    tokenizer: str
    graph: str | None
    """These two are hashes."""
    corpus: str
    """The path of the token files, relative to the model's folder."""
    plan: dict[str, Any]
    """All that the result depends on. A resume has to repeat it. The recipe is that of the first cycle."""
    cycles: list[dict[str, Any]] = field(default_factory=list)
    """The `end` and the `recipe` of each planned cycle. Format 1 has none, and one schedule over its whole budget."""
    found: dict[str, Any] | None = None
    """For a candidate: its own `recipe`, and the `tokens` that its trials read."""
    lineage: list[dict[str, str]] = field(default_factory=list)
    """The `name` of each model that this one comes from, oldest first, and the `edit` that made it."""

    @property
    def params(self) -> Params:
        """The recipe that the training began with."""
        return {key: value for key, value in self.plan.items() if key.startswith(PREFIX)}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The contents of one safetensors file."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Trained:
    """A trained model with its tokenizer and its card."""

    model: Any
    """A torch module with `decode`, in evaluation mode."""
    codec: Codec
    card: Card

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device


def create_folder(folder: Path, card: Card, codec: Codec, graph: Path | None, source: bytes | None) -> None:
    """Writes all of a model's folder but its weights. The card comes last, and marks the rest as whole."""
    with replacing(folder / tokenizer.FILE) as draft:
        codec.tokenizer.save(str(draft))
    if graph:
        with replacing(folder / GRAPH) as draft:
            shutil.copyfile(graph, draft)
    if source:
        with replacing(folder / CODE) as draft:
            draft.write_bytes(source)
    with replacing(folder / CARD) as draft:
        draft.write_text(json.dumps({"format": FORMAT} | asdict(card), indent=2))


def read_card(folder: Path) -> Card:
    path = folder / CARD
    if not path.is_file():
        raise InputError(f"{folder} holds no trained model. Make one with `nightloop train champion --out DIR`.")
    try:
        written = json.loads(path.read_bytes())
        if written.pop("format") > FORMAT:
            raise InputError(f"{folder} was written by a newer nightloop. Upgrade to open it.")
        return Card(**written)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None


def read_codec(folder: Path, card: Card) -> Codec:
    path = folder / tokenizer.FILE
    codec = Codec(read_tokenizer(path), card.vocab_size, card.marks)
    largest_id = max(codec.tokenizer.get_vocab().values())
    if largest_id >= card.vocab_size or codec.id != card.tokenizer:
        raise InputError(f"{path} is not the tokenizer that this model was trained with. Put that one back.")
    return codec


def checked_graph(folder: Path, card: Card) -> Path | None:
    """The folder's graph file, if the model has one. It must be the graph that the model was trained on."""
    if not card.graph:
        return None
    path = folder / GRAPH
    if not path.is_file() or read_graph(path).about.id != card.graph:
        raise InputError(f"{path} is missing, or not the graph that this model was trained on. Put it back.")
    return path


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors by name. A shared parameter has only its first name."""
    all_names = dict(model.named_parameters(remove_duplicate=False)).keys()
    aliases = all_names - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in aliases}


def holds_text(model: nn.Module) -> bool:
    """Whether the weights hold pieces of the training text, as recall's memory does."""
    return any(name.endswith("memory.entries") for name in model.state_dict())


def save(path: Path, card: Card, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    with replacing(path) as draft:
        save_file(copies, draft, {"format": str(FORMAT), "training": card.id, "facts": json.dumps(metadata)})


def read(path: Path, card: Card, whole: bool = False) -> Checkpoint:
    """Reads the weights, and if `whole` also the tensors that only a resume needs."""
    if not path.is_file():
        raise InputError(f"There is no {path} yet. Run the same `nightloop train` again to carry on.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("training") != card.id:
                raise InputError(f"{path} comes from another training than {path.with_name(CARD)}. Put it back.")
            names = file.keys()
            wanted = [name for name in names if whole or not name.startswith(TRAINING)]
            # Copied, since Windows cannot replace a file while a tensor is mapped from it.
            tensors = {name: file.get_tensor(name).clone() for name in wanted}
    except SafetensorError as error:
        way_out = f"{BEST} may be whole: `train --from` goes on from it"
        if path.name == BEST:
            way_out = "--last reads the other"
        raise InputError(f"{path} is cut short or damaged ({error}). Restore it from a copy; {way_out}.") from None
    return Checkpoint(tensors=tensors, metadata=json.loads(header["facts"]))


def put_weights(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Loads the tensors of the checkpoint at `path` into a model, which they must fit exactly."""
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(TRAINING)}
    wanted = weights_of(model)
    for name in weights.keys() | wanted.keys():
        if name not in weights or name not in wanted or weights[name].shape != wanted[name].shape:
            raise InputError(f"{path} does not fit the model in {CARD}: see {name}. Undo any edit of that file.")
    model.load_state_dict(weights, strict=False)


def weights_file(folder: Path, last: bool = False) -> Path:
    """The best checkpoint, unless the last is asked for or there has been no validation yet."""
    if last or not (folder / BEST).exists():
        return folder / LAST
    return folder / BEST


def load_model(folder: Path | str, *, last: bool = False, run_code: bool = False, window: int = 0) -> Trained:
    """Loads a folder's best checkpoint on the CPU. `window` limits every attention that has none of its own."""
    folder = Path(folder)
    card = read_card(folder)
    codec = read_codec(folder, card)
    graph = checked_graph(folder, card)
    with torch.random.fork_rng([]):
        if card.setting:
            model: nn.Module = build(parse(card.setting), graph)
        elif run_code:
            model = ModelFileModule(folder / CODE, card.vocab_size, graph)
        else:
            raise InputError(f"This model is the code in {folder / CODE}. Read it, then add --run-code to run it.")
    path = weights_file(folder, last)
    put_weights(model, read(path, card).tensors, path)
    if window:
        _limit_attention(model, window)
    return Trained(model=model.eval(), codec=codec, card=card)


def _limit_attention(model: nn.Module, window: int) -> None:
    for module in model.modules():
        if getattr(module, "window", None) == 0:
            module.__dict__["window"] = window
