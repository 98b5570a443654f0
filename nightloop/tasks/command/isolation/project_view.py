"""A project view is what one trial sees of the project: its candidate's code over the data, with private writes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol


@dataclass(frozen=True, kw_only=True)
class ProjectInfo:
    """What is known of a project before a trial starts. Names are from the tree's root, or else full paths."""

    why_copies: str | None = None
    """Why trials cannot have an overlay, or None if they can."""
    links: Mapping[str, Path] = field(default_factory=dict)
    """The names that lead out of the tree, with where each ends."""
    inputs: frozenset[str] = frozenset()
    """The names that `task.inputs` matches."""
    libraries: Sequence[Path] = ()
    """The folders where the command's packages are installed."""
    possible_leftovers: frozenset[str] = frozenset()
    """The shapes of the data that an earlier run may have left."""
    secrets: Sequence[str] = ()
    """The names of the secret files."""


class Launch(NamedTuple):
    """How to start a process so that it runs in a project view."""

    command: list[str]
    environment: dict[str, str]
    folder: Path


class ProjectViewError(Exception):
    """A trial cannot be given its project view, or its score cannot be trusted, through no fault of its candidate."""


class UnsafeCopyError(Exception):
    """Private copies cannot keep this project's trials away from the user's own files."""


class ProjectView(Protocol):
    """The project as one run of a command sees it. It is opened, launched in and closed, once each."""

    home: Path
    """Where the command starts, as the command sees it."""

    def open(self, hidden: Collection[str]) -> None:
        """Set it up, without the files and folders of those names."""

    def redirect(self, text: str) -> str:
        """Return the text, with each full path into the project changed to lead into the view."""

    def launch(self, words: list[str], environment: dict[str, str]) -> Launch:
        """Return how to start a command inside it."""

    def close(self) -> None:
        """Check it after the command has ended. Raises ProjectViewError if the isolation did not hold."""

    def locate(self, path: Path) -> Path | None:
        """Return where we can read the file that the command sees at a path, or None if it sees none."""

    def shields(self, path: Path) -> bool:
        """Return whether the user's own file at a path is out of the command's reach."""

    def stamps(self) -> dict[Path, str]:
        """Return a text for each path, as the command sees it, that it has or may have changed.

        Two calls give the same if nothing in the view has been written, made or removed in between.
        """

    def written(self) -> dict[str, Path]:
        """Return where the files lie that the command made or changed, by name, less environments and tool files."""
