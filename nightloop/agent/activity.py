"""What the agent's process tells the engine's: one line of JSON for each change."""

from enum import StrEnum
from typing import NamedTuple


class Phase(StrEnum):
    """What the agent is doing, as far as the engine has to know."""

    WAITING = "waiting"
    """For a champion or a verdict."""
    ASKING = "asking"
    ANSWERED = "answered"
    """It checks a reply."""
    FAILING = "failing"
    """It waits to try again an endpoint that is down or busy."""
    UNREACHABLE = "unreachable"
    """The same, for one that has not taken a connection since the agent started. The address may be wrong."""
    STOPPED = "stopped"
    """By a fault, which may be mended."""
    FINISHED = "finished"
    """At a limit."""

    @property
    def is_final(self) -> bool:
        return self in (Phase.STOPPED, Phase.FINISHED)

    @property
    def is_an_outage(self) -> bool:
        return self in (Phase.FAILING, Phase.UNREACHABLE)


class Activity(NamedTuple):
    """A phase, and the words for it."""

    phase: Phase
    text: str
    is_news: bool = False
    """Whether a run should print it. `status` shows the latest in any case."""
