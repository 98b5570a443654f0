"""The README.md of an export: what the model is, how good it is, and where it comes from."""

import os
import re
from dataclasses import dataclass
from typing import Any

from nightloop.config.recipe import PREFIX
from nightloop.connectome.about import About
from nightloop.runs.secrets import mask_for
from nightloop.runs.views.format import BASELINE_NAMES
from nightloop.text import one_line
from nightloop.training.export.folder import GRAPH
from nightloop.training.export.scores import SplitScores, scored_shape
from nightloop.training.long.checkpoint import Trained, holds_text
from nightloop.units import compact

LONGEST_TEXT = 600
_FOLDERS = re.compile(r"(?<![\w/:.])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\]+(?: [^\s/\\:]+)*[/\\])+")
"""The part of an absolute path before its last name. A folder's name may have spaces."""
_MARKDOWN_SIGN = re.compile(r"[\\`*_\[\]<>|~&#!$]")
_FRONT_MATTER = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- nightloop
---"""
_USE = """\
## Use

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # where this file is
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
prompt = {prompt}
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=100)[0], skip_special_tokens=True))
```

`trust_remote_code` runs two files of this folder: `model.py`, which is the whole architecture, and
`modeling_nightloop.py`, which adapts it to transformers. The first works alone, and maps ids to logits:

```python
from model import build
from safetensors.torch import load_model

network = build({vocab_size}).eval()
load_model(network, "model.safetensors")
```"""
_TEXT_PROMPT = 'tokenizer("The", return_tensors="pt")'
_CHAT_PROMPT = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a model card says beyond what `model.json` does."""

    tokens: int
    """How many the exported weights were trained on."""
    validation: dict[str, Any] | None
    """What the training recorded of those weights, if it validated them."""
    cycles: list[dict[str, Any]]
    """Those that the weights went through."""
    scores: dict[str, SplitScores]
    """By split. It is empty if the text is not at hand."""
    training_tokens: int | None
    wiring: About | None


def model_card(trained: Trained, findings: Findings) -> str:
    sections = [
        _FRONT_MATTER,
        _introduction(trained),
        _use(trained),
        _scores(trained, findings),
        _training(trained, findings),
        _lineage(trained),
        _contents(trained, findings),
    ]
    return "\n\n".join(sections) + "\n"


def _as_text(text: str) -> str:
    """Make a user's words fit to publish: one line of plain text, with no secret and no local folder."""
    text = mask_for({}, os.environ, [])(text)
    return _MARKDOWN_SIGN.sub(r"\\\g<0>", one_line(_FOLDERS.sub("", text), LONGEST_TEXT))


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _introduction(trained: Trained) -> str:
    card = trained.card
    parameters = sum(weight.numel() for weight in trained.model.parameters())
    return (
        f"# {_as_text(card.name)}\n\n"
        f"A causal language model with {parameters:,} parameters, a vocabulary of {card.vocab_size:,} tokens and a "
        f"context of {card.context:,}. It was trained with nightloop, and runs without it. It imitates its training "
        "text, and has not been tuned or tested for truth or safety."
    )


def _use(trained: Trained) -> str:
    prompt = _CHAT_PROMPT if "user" in trained.codec.marks else _TEXT_PROMPT
    return _USE.format(prompt=prompt, vocab_size=trained.card.vocab_size)


def _scores(trained: Trained, findings: Findings) -> str:
    paragraphs = ["## Scores"]
    if findings.scores:
        shape = scored_shape(trained)
        splits = findings.scores.values()
        rows = [["**This model**", *(f"**{split.model:.3f}**" for split in splits)]]
        rows += [
            [label, *(f"{split.baselines[name]:.3f}" for split in splits)] for name, label in BASELINE_NAMES.items()
        ]
        paragraphs += [
            _table(["Bits per byte", *map(str.capitalize, findings.scores)], rows),
            f"Lower is better. Each column scores the same held-out tokens, up to {shape.score_tokens:,} of them, in "
            f"windows of {shape.output} after a prefix of {shape.prefix}. The baselines count n-grams in the training "
            "text. The validation split chose the model, so the test split gives the fairer figure.",
        ]
    else:
        paragraphs.append("The training text was not at hand for the export, so there are no baselines or test score.")
    if findings.validation:
        paragraphs.append(
            f"In training, on validation windows with no prefix, it scored {findings.validation['bits_per_byte']:.3f} "
            f"bits per byte, and its perplexity was {findings.validation['perplexity']:.2f}."
        )
    return "\n\n".join(paragraphs)


def _training(trained: Trained, findings: Findings) -> str:
    plan = trained.card.plan
    summary = f"These weights have read {findings.tokens:,} tokens, with the seed {plan['seed']}."
    if findings.training_tokens:
        summary += f" The training text has {findings.training_tokens:,}."
    if plan["floor"] is not None:
        summary += f" In place of a cooldown, the rates followed a cosine down to {plan['floor']} of their peak."

    recipes = [cycle["recipe"] for cycle in findings.cycles] or [trained.card.params]
    titles = [f"Cycle {number}" for number in range(1, len(recipes) + 1)] if len(recipes) > 1 else ["Value"]
    rows = [[f"`{name.removeprefix(PREFIX)}`", *(str(recipe[name]) for recipe in recipes)] for name in recipes[0]]
    return f"## Training\n\n{summary}\n\n{_table(['Parameter', *titles], rows)}"


def _lineage(trained: Trained) -> str:
    card = trained.card
    paragraphs = ["## Lineage"]
    if card.lineage:
        rows = [[_as_text(step["name"]), _as_text(step["edit"]) or "a starting point"] for step in card.lineage]
        paragraphs.append(_table(["Model, oldest first", "How it came about"], rows))
    else:
        paragraphs.append(f"It is {_as_text(card.name)}. No earlier model is recorded for it.")
    if card.found:
        tokens = compact(card.found["tokens"])
        paragraphs.append(f"A search tried it in trials of {tokens} tokens, and its recipe was scaled from there.")
    paragraphs.append(f"The training's id is `{card.id}`, and the hash of its text is `{card.plan['the text']}`.")
    return "\n\n".join(paragraphs)


def _contents(trained: Trained, findings: Findings) -> str:
    paragraphs = ["## Data and credit"]
    if holds_text(trained.model):
        paragraphs.append(
            "**The weights hold pieces of the training text.** They include a table of the tokens that followed short "
            "passages in it, from which text can be read back. Share them only with those who may read that text."
        )
    else:
        paragraphs.append(
            "This folder has no copy of the training text, though a model can repeat what it has learned."
        )
    paragraphs.append("The terms of the training text may apply to the model. No licence has been chosen for it here.")
    if wiring := findings.wiring:
        credit = _as_text(wiring.credit) or "The graph's file names no source, so its credit has to be added here."
        paragraphs.append(
            f"`{GRAPH}` is the connectome {_as_text(wiring.label)}. The weights hold its edges too, shuffled if the "
            f"model is a control. Both remain under their publisher's terms. {credit}"
        )
    return "\n\n".join(paragraphs)
