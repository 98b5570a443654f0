"""The brief: all that a fresh agent needs to carry on. The goal comes first, as clients cut long prompts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nightloop.hooks.brief import advice, ideas, standing, tuning
from nightloop.hooks.brief.advice import Tools
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.workspace import Workspace
from nightloop.search.walk.locks import Groups
from nightloop.text import one_line, size_in_bytes

MOST_BYTES = 7500
LINE = 300
LONG_LINE = 1500


@dataclass(frozen=True, kw_only=True)
class Sources:
    """What a brief is written from."""

    workspace: Workspace
    history: History
    metadata: Metadata
    groups: Groups
    notes: Sequence[str]


@dataclass
class _Section:
    """A heading, and lines that are cut from the end if the brief is too long."""

    heading: str
    lines: list[str]
    weight: int = 1
    """Its share of the room, beside the other sections' weights."""

    def __str__(self) -> str:
        return "\n".join([self.heading, *self.lines])

    @property
    def surplus(self) -> float:
        """How much room it takes beyond its first line, for its weight."""
        return size_in_bytes("".join(self.lines[1:])) / self.weight


def brief(sources: Sources, tools: Tools, most_bytes: int = MOST_BYTES) -> str:
    """Writes the brief. Its goal and instructions are never cut; the sections lose lines until all fits."""
    config = sources.workspace.config
    sections = _sections(sources, tools)
    instructions = advice.instructions(config, tools)
    while True:
        sections = [section for section in sections if section.lines]
        text = "\n\n".join([f"Goal: {config.goal}", *map(str, sections), instructions])
        if size_in_bytes(text) <= most_bytes or not sections:
            return text
        max(reversed(sections), key=lambda section: section.surplus).lines.pop()


def _sections(sources: Sources, tools: Tools) -> list[_Section]:
    config = sources.workspace.config
    history = sources.history
    status = standing.status(config, history)
    short_trials = history.at(config.budget.short_rung)  # on a ladder, only these are many enough to learn from
    learnt = "What the tuner has learnt from short trials:" if config.budget.is_ladder else "What the tuner has learnt:"
    rejection = []
    if tools is not Tools.NONE:  # an agent without tools is given both in another way
        status += standing.champions_design(history)
        rejection = advice.last_rejection(sources.metadata, history, tools)
    return [
        _Section("Where it stands:", _bullets(status, LONG_LINE), weight=4),
        _Section("Your last submission was rejected:", _bullets(rejection, LONG_LINE), weight=4),
        _Section("The task:", _bullets(standing.task(config, sources.metadata), 2 * LINE), weight=2),
        _Section(ideas.heading(history), ideas.rows(history, sources.workspace.store), weight=4),
        _Section(learnt, _bullets(tuning.findings(config.space, short_trials)), weight=2),
        _Section("Trials that failed:", _bullets(standing.failures(history))),
        _Section("Lock groups, to be changed together:", _bullets(standing.locks(history, sources.groups))),
        _Section("Your notes, latest first:", _bullets(reversed(sources.notes), LONG_LINE), weight=2),
    ]


def _bullets(texts: Iterable[str], longest: int = LINE) -> list[str]:
    return [f"- {one_line(text, longest)}" for text in texts]
