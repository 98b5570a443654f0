"""Reading a search from its ledger, whether or not an engine is running it."""

from dataclasses import dataclass

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import State
from nightloop.runs.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class SearchState:
    """A search as it stood when it was read."""

    history: History
    metadata: Metadata
    running: bool
    leaderboard_length: int
    """How many rows its whole leaderboard has, even if `history` holds only the first of them."""
    imported: int = 0
    """How many trials were imported from elsewhere."""

    @property
    def trials_by_state(self) -> dict[str, int]:
        return {state.value: self.history.counts[state] for state in State}

    @property
    def why_stopped(self) -> str | None:
        """Why the last run ended. It is None while one goes on, and before the first."""
        if self.running or not self.history.counts.total():
            return None
        return self.metadata.stopped or "it was killed"


def read_search(workspace: Workspace, top: int | None = None) -> SearchState:
    """Read the search as it stands.

    With `top`, the history has only what the leaderboard's first rows need, which is far quicker.
    """
    running = workspace.engine_running()
    with open_ledger(workspace.ledger) as ledger:
        if top:
            history, leaderboard_length = ledger.excerpt(top)
        else:
            history = ledger.history()
            leaderboard_length = len(history.in_order())
        metadata = ledger.metadata()
        imported = ledger.imported_count()
    if not running:
        # A killed engine leaves trials marked as running. They are shown where the next engine will put them.
        history.requeue_running()
    return SearchState(
        history=history, metadata=metadata, running=running, leaderboard_length=leaderboard_length, imported=imported
    )


def context_of(metadata: Metadata) -> int:
    """How many tokens a window of a language model's search had as its inputs."""
    return metadata.fingerprint["task.prefix"] + metadata.fingerprint["task.output"] - 1
