"""The messages of a round, cut to fit the model's context."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from nightloop.agent.language import language_guide
from nightloop.agent.markdown import fenced
from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import Value
from nightloop.config.space import Choices, Range
from nightloop.errors import NightloopError
from nightloop.llm.client import Message
from nightloop.models.formatting import format_json
from nightloop.models.specs import MECHANISMS
from nightloop.runs.ledger.records import Candidate
from nightloop.text import size_in_bytes

BYTES_PER_TOKEN = 2.5
"""Fewer than a prompt usually has, so that an estimate errs towards more tokens."""
PROMPT_SHARE = 0.75
"""Of the context. The rest is for the reply."""
REPAIR_BYTES = 800
"""The room that a first prompt leaves for the start of a reply and an error."""
LONGEST_ERROR = 400
LEAST_BRIEF = 800
USUAL_BRIEF = 4000
MOST_BRIEF = 7500
CHOICES_LISTED = 30

_ROLE = (
    "You are a researcher in an automatic search. Each round you propose one change to the champion, which is the "
    "best candidate so far. The change is then run, and replaces the champion only if it measures better."
)
_EDIT_FORMAT = """To edit a file, add blocks like this after the JSON. Copy the SEARCH lines exactly from the file:
{name}
<<<<<<< SEARCH
the old lines
=======
the new lines
>>>>>>> REPLACE"""
_MODEL_FILE_FORMAT = (
    "In place of a setting you may add a fenced python block: a whole file that defines `build(vocab_size)`, which "
    "returns a torch.nn.Module. That maps ids [B, T] to logits [B, T, vocab_size], and may not look at later tokens."
)


class TooLargeError(NightloopError):
    """Not even the shortest prompt fits in the model's context."""


@dataclass(frozen=True)
class Context:
    """The tokens that a prompt and its reply have between them."""

    tokens: float = math.inf
    is_known: bool = False
    """If it is only a guess, a prompt that cannot be cut to it is sent anyway."""

    @property
    def prompt_bytes(self) -> float:
        return self.tokens * PROMPT_SHARE * BYTES_PER_TOKEN


def estimate_tokens(texts: Iterable[str]) -> int:
    return math.ceil(sum(map(size_in_bytes, texts)) / BYTES_PER_TOKEN)


def write_prompt(
    config: Config,
    champion: Candidate,
    files: Mapping[str, str],
    brief: Callable[[int], str],
    last_error: str,
    context: Context,
) -> str:
    """Write a round's first message. `brief` gives the brief in at most so many bytes.

    What changes least comes first, for servers that keep what they have computed. The instructions come last.
    """
    subject = [*_champion(champion, files), _parameters(config, champion)]
    closing = [_reply_format(config, files)]
    if last_error:
        closing.insert(0, f"Your last round ended without a valid reply: {last_error[:LONGEST_ERROR]}")
    needed = size_in_bytes("\n\n".join([_ROLE, *subject, *closing])) + REPAIR_BYTES
    spare = context.prompt_bytes - needed
    if context.is_known and spare < LEAST_BRIEF:
        tokens = math.ceil((needed + LEAST_BRIEF) / BYTES_PER_TOKEN / PROMPT_SHARE)
        raise TooLargeError(f"its prompt needs a context of about {tokens:,} tokens, and has {context.tokens:,.0f}")
    if not context.is_known:
        spare = max(spare, USUAL_BRIEF)

    guide = ""
    if config.task.traits.edits_settings:
        standing = brief(int(min(MOST_BRIEF, max(LEAST_BRIEF, spare / 2))))
        in_use = [name for name in MECHANISMS if f'"{name}"' in json.dumps(champion.setting)]
        guide = language_guide(spare - size_in_bytes(standing), in_use, has_wiring=bool(config.lm.wiring))
    else:
        standing = brief(int(min(MOST_BRIEF, spare)))
    return "\n\n".join(filter(None, [_ROLE, guide, *subject, standing, *closing]))


def repair_messages(config: Config, prompt: str, reply: str, error: str, context: Context) -> list[Message]:
    """Return the conversation that asks for a reply again. It quotes only the latest, and only as much as fits."""
    complaint = f"That was not submitted. {error[:LONGEST_ERROR]}\nReply again, in this form:\n{_json_form(config)}"
    room = max(context.prompt_bytes - size_in_bytes(prompt), REPAIR_BYTES) - size_in_bytes(complaint)
    if size_in_bytes(reply) > room:
        reply = reply.encode()[: max(0, int(room))].decode(errors="ignore") + "..."
    return [
        Message(role="user", content=prompt),
        Message(role="assistant", content=reply or "(nothing)"),  # some APIs refuse an empty message
        Message(role="user", content=complaint),
    ]


def _champion(champion: Candidate, files: Mapping[str, str]) -> list[str]:
    if champion.code is None:
        return [f"The champion's setting:\n{fenced(format_json(champion.setting), 'json')}"]
    return [f"The champion's {name}:\n{fenced(text)}" for name, text in files.items()]


def _parameters(config: Config, champion: Candidate) -> str:
    lines = []
    for name, dimension in config.space.items():
        now = json.dumps(champion.params[name]) if name in champion.params else "unused"
        lines.append(f"- {name}: now {now}; {_allowed(dimension)}")
    others = {name: value for name, value in champion.params.items() if name not in config.space}
    settable = [f"{name}={json.dumps(value)}" for name, value in others.items() if name in config.usual_params]
    if settable:
        lines.append(f"- Also: {', '.join(settable)}")
    return "\n".join(["The champion's parameters:", *lines]) if lines else ""


def _allowed(dimension: Range | Choices) -> str:
    if isinstance(dimension, Choices):
        text = f"one of {_listed(dimension.domain)}"
    else:
        kind = "a whole number" if dimension.whole else "a number"
        text = f"{kind} from {dimension.low:g} to {dimension.high:g}"
        if dimension.step:
            text += f" in steps of {dimension.step:g}"
    for parent, values in dimension.when.items():
        text += f"; only if {parent} is one of {_listed(values)}"
    return text


def _listed(values: Iterable[Value]) -> str:
    return ", ".join(map(json.dumps, list(values)[:CHOICES_LISTED]))


def _reply_format(config: Config, files: Mapping[str, str]) -> str:
    takes_settings = config.task.traits.edits_settings
    parts = [
        "Propose one change that has not been tried. Leave out whatever you do not change.",
        f"Reply with one JSON block of this form:\n{_json_form(config)}",
    ]
    if takes_settings:
        parts.insert(1, '"setting" has the top-level keys that you change. If you change "forward", write all of it.')
    if files:
        parts.append(_EDIT_FORMAT.format(name=next(iter(files))))
    agent = config.loop.chat_agent
    if takes_settings and agent and agent.model_files:
        parts.append(_MODEL_FILE_FORMAT)
    return "\n".join(parts)


def _json_form(config: Config) -> str:
    keys = ['"hypothesis": "<what you change and why that should help, in one sentence>"']
    if config.space or config.usual_params:
        keys.append('"params": {"<name>": <new value>}')
    if config.task.traits.edits_settings:
        keys.append('"setting": {"<key>": <new value>}')
    return fenced("{" + ", ".join(keys) + "}", "json")
