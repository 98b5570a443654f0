"""What to ask, and how an answer becomes a record."""

import hashlib
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from nightloop.teacher.client import NoAnswerError
from nightloop.teacher.passages import Passage

TOPICS = (
    *("how a neuron fires", "synapses", "neurotransmitters", "the fruit fly's brain", "the mushroom body"),
    *("the sense of smell", "how flies see motion", "how insects navigate", "sleep", "learning from reward"),
    *("short-term memory", "connectomes", "electron microscopy", "sparse codes", "inhibition in neural circuits"),
    *(
        "spiking neural networks",
        "recurrent networks",
        "attention in language models",
        "gradient descent",
        "overfitting",
    ),
)
STYLES = (
    "Explain the concept of {topic} in three clear paragraphs.",
    "Write a short popular-science article on {topic}.",
    "Set an exam question on {topic}, and give a model answer.",
    "Explain {topic} through an analogy with machine learning.",
)
_SCRIPT = "Begin each turn on a new line with <user> or <assistant>, and write nothing else."
DIALOGUE = f"Write a conversation of three rounds in which a learner asks about {{topic}}. {_SCRIPT}"
QUESTIONS = f"Write two rounds of a question about this passage and its answer. {_SCRIPT}"
GROUNDED = (
    QUESTIONS,
    "Translate this passage: into English, or if it is in English, into Chinese.",
    "Summarise this passage.",
    "Write a note on the mechanism that this passage describes.",
)


@dataclass(frozen=True)
class Lesson:
    mode: str
    instruction: str
    language: str | None
    seed: int
    passage: Passage | None = None

    @property
    def prompt(self) -> str:
        language = f" Write in {self.language}." if self.language and "Translate" not in self.instruction else ""
        return self._with_passage(self.instruction + language)

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.seed} {self.prompt}".encode()).hexdigest()[:16]

    def record(self, answer: str) -> dict[str, Any]:
        """Records with one `source_id` are never on both sides of a split."""
        own = self.passage
        origin = {"source_id": own.source_id, "source": own.source} if own else {"source_id": self.instruction}
        record: dict[str, Any] = {"task": self.id, "mode": self.mode, **origin}
        if self.mode == "explain":
            return record | {"prompt": self.prompt, "text": answer}
        turns = _turns(answer) if _SCRIPT in self.instruction else [("user", self.instruction), ("assistant", answer)]
        turns[0] = "user", self._with_passage(turns[0][1])  # or the questions would be about nothing
        return record | {"messages": [{"role": role, "content": content} for role, content in turns]}

    def _with_passage(self, text: str) -> str:
        return f"{self.passage.text}\n\n{text}" if self.passage else text


def _turns(script: str) -> list[tuple[str, str]]:
    _, *parts = re.split(
        r"(?im)^[\s*]*<(user|assistant)>[*:： ]*", re.sub(r"(?im)</(user|assistant)>|^```\w*$", "", script)
    )
    turns = [(role.lower(), text.strip()) for role, text in zip(parts[::2], parts[1::2], strict=True)]
    turns = turns[: len(turns) // 2 * 2]
    if not turns or any(
        role != ("user", "assistant")[place % 2] or not text for place, (role, text) in enumerate(turns)
    ):
        raise NoAnswerError("the answer is not in turns of <user> and <assistant>")
    return turns


def on_topics(mode: str, topics: Sequence[str], language: str | None, seed: int) -> Iterator[Lesson]:
    """Every instruction once in a seeded order, and then again with another seed."""
    forms = STYLES if mode == "explain" else [DIALOGUE]
    instructions = [form.format(topic=topic) for topic in dict.fromkeys(topics) for form in forms]
    for rng in (random.Random(f"{seed} {lap}") for lap in count()):
        lap_seed = rng.getrandbits(31)
        yield from (Lesson(mode, own, language, lap_seed) for own in rng.sample(instructions, len(instructions)))


def on_passages(passages: Sequence[Passage], language: str | None, seed: int) -> Iterator[Lesson]:
    """Every passage once before any twice. A lesson does not depend on what other sources there are."""
    places = {
        own: hashlib.sha256(f"{seed} {own.text}".encode()).digest() for own in {p.text: p for p in passages}.values()
    }
    for lap in range(len(GROUNDED)):
        for passage in sorted(places, key=places.__getitem__):
            yield Lesson("grounded", GROUNDED[(places[passage][-1] + lap) % len(GROUNDED)], language, seed, passage)
