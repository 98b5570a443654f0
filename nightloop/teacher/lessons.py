"""What to ask, and how an answer becomes a record."""

import hashlib
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

from nightloop.llm.errors import NoAnswerError
from nightloop.teacher.passages import Passage

TOPICS = (
    "how a neuron fires",
    "synapses",
    "neurotransmitters",
    "the fruit fly's brain",
    "the mushroom body",
    "the sense of smell",
    "how flies see motion",
    "how insects navigate",
    "sleep",
    "learning from reward",
    "short-term memory",
    "connectomes",
    "electron microscopy",
    "sparse codes",
    "inhibition in neural circuits",
    "spiking neural networks",
    "recurrent networks",
    "attention in language models",
    "gradient descent",
    "overfitting",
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
_TURN_START = re.compile(r"(?im)^[\s*]*<(user|assistant)>[*:： ]*")
_CLOSING_TAG_OR_FENCE = re.compile(r"(?im)</(user|assistant)>|^```\w*$")


@dataclass(frozen=True)
class Lesson:
    """One request to the teacher."""

    mode: str
    instruction: str
    language: str | None
    seed: int
    passage: Passage | None = None

    @property
    def prompt(self) -> str:
        instruction = self.instruction
        if self.language and "Translate" not in instruction:
            instruction += f" Write in {self.language}."
        return self._with_passage(instruction)

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.seed} {self.prompt}".encode()).hexdigest()[:16]

    def record(self, answer: str) -> dict[str, Any]:
        """The line of the corpus that an answer makes. Records with one `source_id` stay on one side of a split."""
        record: dict[str, Any] = {"task": self.id, "mode": self.mode, "source_id": self.instruction}
        if self.passage:
            record |= {"source_id": self.passage.source_id, "source": self.passage.source}
        if self.mode == "explain":
            return record | {"prompt": self.prompt, "text": answer}

        turns = [("user", self.instruction), ("assistant", answer)]
        if _SCRIPT in self.instruction:
            turns = _turns(answer)
        _, first_question = turns[0]
        turns[0] = ("user", self._with_passage(first_question))  # or the questions would be about nothing
        return record | {"messages": [{"role": role, "content": content} for role, content in turns]}

    def _with_passage(self, text: str) -> str:
        return f"{self.passage.text}\n\n{text}" if self.passage else text


def _turns(script: str) -> list[tuple[str, str]]:
    """The roles and texts of a written conversation. A last question without an answer is dropped."""
    _, *parts = _TURN_START.split(_CLOSING_TAG_OR_FENCE.sub("", script))
    turns = [(role.lower(), text.strip()) for role, text in zip(parts[::2], parts[1::2], strict=True)]
    if len(turns) % 2:
        turns.pop()
    with_due_roles = zip(turns, cycle(["user", "assistant"]))
    if not turns or not all(text and role == due for (role, text), due in with_due_roles):
        raise NoAnswerError("the answer is not in turns of <user> and <assistant>")
    return turns


def on_topics(mode: str, topics: Sequence[str], language: str | None, seed: int) -> Iterator[Lesson]:
    """Every instruction once in a seeded order, and then again with another seed."""
    forms = STYLES if mode == "explain" else [DIALOGUE]
    instructions = [form.format(topic=topic) for topic in dict.fromkeys(topics) for form in forms]
    for lap in count():
        rng = random.Random(f"{seed} {lap}")
        lap_seed = rng.getrandbits(31)
        for instruction in rng.sample(instructions, len(instructions)):
            yield Lesson(mode=mode, instruction=instruction, language=language, seed=lap_seed)


def on_passages(passages: Sequence[Passage], language: str | None, seed: int) -> Iterator[Lesson]:
    """Every passage once before any twice. A lesson does not depend on what other sources there are."""
    # The hash of its text gives each distinct passage its place in the order, and its first instruction.
    by_hash = {hashlib.sha256(f"{seed} {passage.text}".encode()).digest(): passage for passage in passages}
    for lap in range(len(GROUNDED)):
        for digest in sorted(by_hash):
            instruction = GROUNDED[(digest[-1] + lap) % len(GROUNDED)]
            yield Lesson(
                mode="grounded", instruction=instruction, language=language, seed=seed, passage=by_hash[digest]
            )
