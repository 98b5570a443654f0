"""Lets transformers load and run the model that `build` makes, in model.py beside this file.

In shapes, B is the batch and T the tokens. nightloop copies this file into every export, and never imports it.
"""

import codecs
import copy
import math
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils.hub import cached_file

GRAPH = "model.graph"
IGNORED_LABEL = -100
COPY_WEIGHT = 3
"""In a model with recall, each token of a copy counts as so many repetition penalties."""
LONGEST_COPY = 255
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class NightloopConfig(PretrainedConfig):
    """What is needed around the model. Its architecture is in model.py."""

    model_type = "nightloop"

    def __init__(
        self,
        vocab_size: int = 0,
        max_position_embeddings: int = 0,
        has_graph: bool = False,
        partial_tokens: dict[str, str] | None = None,
        **others: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.max_position_embeddings = max_position_embeddings
        """The longest window that the model was trained on."""
        self.has_graph = has_graph
        self.partial_tokens = partial_tokens or {}
        """The bytes, in hexadecimal, of each token that holds part of a character."""
        super().__init__(**others)


class NightloopForCausalLM(PreTrainedModel, GenerationMixin):
    """A language model whose `network` maps ids [B, T] to logits [B, T, vocab_size]."""

    config_class = NightloopConfig
    base_model_prefix = "network"

    def __init__(self, config: NightloopConfig, graph: str | None = None) -> None:
        super().__init__(config)
        if config.has_graph and not graph:
            graph = cached_file(str(config.name_or_path), GRAPH)
        self.graph = graph and str(Path(graph).absolute())
        self.network = self._build()
        self.post_init()

    def _build(self) -> nn.Module:
        # On a real device, as constructors compute with the graph and with their tables.
        with patch.dict(os.environ, NIGHTLOOP_WIRING=self.graph or ""), torch.device("cpu"):
            from .model import build  # type: ignore[import-not-found]

            network = build(self.config.vocab_size)
        _list_shared_tensors_once(network)
        return network

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, as `build` has drawn the weights."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        path = pretrained_model_name_or_path
        dtypes = {options.pop(name, None) for name in ("dtype", "torch_dtype")}
        if dtypes - {None, "auto", "float32", torch.float32}:
            warnings.warn("This model keeps its weights in fp32. For bf16, run it under torch.autocast.", stacklevel=2)
        hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
        graph = cached_file(path, GRAPH, _raise_exceptions_for_missing_entries=False, **hub_options)
        with torch.random.fork_rng(devices=[]):
            result = super().from_pretrained(path, *arguments, graph=graph, dtype=torch.float32, **options)
            model = result[0] if isinstance(result, tuple) else result
            # transformers replaces every tensor, which undoes sharing and wipes the buffers that are not stored.
            network = model._build().to(model.device)
        network.load_state_dict(model.network.state_dict(), strict=False)
        model.network = network.eval()
        return result

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        if self.graph:
            target = Path(save_directory, GRAPH)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not (target.exists() and target.samefile(self.graph)):
                shutil.copyfile(self.graph, target)
        return super().save_pretrained(save_directory, *arguments, **options)

    def get_input_embeddings(self) -> nn.Module:
        tables = (module for module in self.network.modules() if isinstance(module, nn.Embedding))
        return next(table for table in tables if table.num_embeddings == self.config.vocab_size)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        reader: "Reader | None" = None,
    ) -> Any:
        """Give the logits, and with `labels` their loss. A token whose mask is 0 is as good as absent.

        Only `generate` keeps a cache. It passes a `reader`, and gets the logits of the next token alone.
        """
        present = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if position_ids is not None and (position_ids != present.cumsum(1) - 1)[present].any():
            raise ValueError("This model counts positions itself, from each row's first token. Leave out position_ids.")
        if reader:
            texts = [tuple(ids[mask].tolist()) for ids, mask in zip(input_ids, present, strict=True)]
            return CausalLMOutput(logits=reader.next_logits(texts)[:, None])

        logits = self.network(input_ids) if present.all() else self._logits_around_padding(input_ids, present)
        loss = None
        if labels is not None:
            targets = labels[:, 1:].where(present[:, :-1] & present[:, 1:], IGNORED_LABEL)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED_LABEL)
        output = CausalLMOutput(loss=loss, logits=logits)
        return output.to_tuple() if return_dict is False else output

    def _logits_around_padding(self, ids: Tensor, present: Tensor) -> Tensor:
        """Move each row's padding to its end, where a causal model cannot see it, and move the logits back."""
        order = (~present).int().argsort(dim=1, stable=True)
        logits = self.network(ids.gather(1, order))
        return logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1)

    def generate(self, inputs: Any = None, generation_config: Any = None, *arguments: Any, **options: Any) -> Any:
        settings = copy.deepcopy(generation_config or self.generation_config)
        options = settings.update(**options)
        penalty = settings.repetition_penalty or self.generation_config.repetition_penalty or 1.0
        # The reader sees to both of these.
        settings.update(repetition_penalty=1.0, use_cache=False)
        return super().generate(inputs, settings, *arguments, reader=Reader(self, penalty), **options)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, reader: "Reader | None" = None, **others: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "reader": reader}


def _list_shared_tensors_once(network: nn.Module) -> None:
    """Make `state_dict` give a shared tensor under its first name alone, as the weights' file does."""
    tensors = network.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    aliases = tensors.keys() - set(first_names.values())

    def drop_aliases(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        for name in aliases:
            del state[prefix + name]

    network.register_state_dict_post_hook(drop_aliases)


@dataclass(frozen=True, kw_only=True)
class Place:
    """How far the model has read one text."""

    state: Any
    tokens_in_state: int
    written: int
    """How many of its tokens came after the prompt."""
    pending: bytes
    """The first bytes of a character that is not yet whole."""


class Reader:
    """The cache of one `generate`. It knows each row by its ids, so that beam search may reorder the rows."""

    def __init__(self, model: NightloopForCausalLM, repetition_penalty: float) -> None:
        self._network = model.network
        self._device = model.device
        self._context = model.config.max_position_embeddings
        self._partial = {int(token): bytes.fromhex(piece) for token, piece in model.config.partial_tokens.items()}
        self._penalty = repetition_penalty
        self._recalls = any(type(part).__name__ == "Recall" for part in model.network.modules())
        self._places: dict[tuple[int, ...], Place] = {}

    def next_logits(self, texts: list[tuple[int, ...]]) -> Tensor:
        """Give the logits [B, vocab_size] of the token after each text."""
        if not all(texts):
            raise ValueError("A prompt has no tokens. Begin it with the tokenizer's bos_token.")
        read = {text: self._read(text) for text in dict.fromkeys(texts)}
        self._places = {text: place for text, (_, place) in read.items()}
        return torch.stack([read[text][0] for text in texts])

    def _read(self, text: tuple[int, ...]) -> tuple[Tensor, Place]:
        earlier = self._places.get(text[:-1])
        if earlier is None:
            state, known, unread = None, 0, text[-self._context :]
        elif earlier.tokens_in_state < self._context:
            state, known, unread = earlier.state, earlier.tokens_in_state, text[-1:]
        else:  # the model has never seen a longer window, so it starts again from the latest half
            state, known, unread = None, 0, text[-max(1, self._context // 2) :]
        logits, state = self._decode(torch.tensor([unread], device=self._device), state)

        pending = b""
        if earlier and text[-1] in self._partial:
            pending = _unfinished(earlier.pending + self._partial[text[-1]]) or b""
        logits = self._keeping_utf8(logits[0, -1].float(), pending)
        written = earlier.written + 1 if earlier else 0
        place = Place(state=state, tokens_in_state=known + len(unread), written=written, pending=pending)
        return self._penalised(logits, text[-self._context :], written), place

    def _decode(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Use the network's own `decode`. Without one, the state is the ids so far, and they are all read again."""
        decode = getattr(self._network, "decode", None)
        if callable(decode) and not isinstance(decode, nn.Module):
            return decode(ids, state)
        whole = ids if state is None else torch.cat([state, ids], dim=1)
        return self._network(whole), whole

    def _keeping_utf8(self, logits: Tensor, pending: bytes) -> Tensor:
        """Rule out the tokens that would make invalid UTF-8. A small model would often choose one."""
        allowed = torch.full_like(logits, not pending, dtype=torch.bool)
        fits = [_unfinished(pending + piece) is not None for piece in self._partial.values()]
        allowed[list(self._partial)] = allowed.new_tensor(fits)
        if not allowed.any():  # no token completes the character
            return self._keeping_utf8(logits, b"")
        return logits.masked_fill(~allowed, -torch.inf)

    def _penalised(self, logits: Tensor, seen: tuple[int, ...], written: int) -> Tensor:
        """Apply the repetition penalty to the tokens of the last window. transformers would count the whole text."""
        repeated = list(set(seen))
        plain = logits[repeated]
        logits[repeated] = torch.where(plain > 0, plain / self._penalty, plain * self._penalty)
        if self._recalls and written:
            # Recall gives a token that it copies a logit near 0, which scaling leaves as it is.
            for token, length in _copy_lengths(seen[-written:]).items():
                logits[token] -= COPY_WEIGHT * math.log(self._penalty) * length
        return logits


def _copy_lengths(written: tuple[int, ...]) -> dict[int, int]:
    """For each token that would carry on a copy, the length of the text's longest ending that it has followed."""
    lengths: dict[int, int] = {}
    for place, token in enumerate(written):
        length = 0
        while length < min(place, LONGEST_COPY) and written[place - 1 - length] == written[-1 - length]:
            length += 1
        if length > lengths.get(token, 0):
            lengths[token] = length
    return lengths


def _unfinished(content: bytes) -> bytes | None:
    """The bytes after the last whole character, or None if no text begins so."""
    try:
        _, used = codecs.utf_8_decode(content)
    except UnicodeDecodeError:
        return None
    rest = content[used:]
    begins_surrogate = rest[:1] == b"\xed" and rest[1:] >= b"\xa0"
    return None if begins_surrogate else rest
