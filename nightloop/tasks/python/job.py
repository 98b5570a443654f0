"""The job of a function's trial."""

from dataclasses import dataclass, replace
from typing import Any, Self

from nightloop.tasks.base import NodeFiles
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.python.stored_function import StoredFunction


@dataclass(frozen=True, kw_only=True)
class PythonJob(CommandJob):
    """What a worker needs to call the user's function once."""

    call: str
    stored: StoredFunction | None
    """The function itself, if it is not to be imported."""
    arguments: dict[str, Any]
    """The parameters, nested as `space` is written."""
    import_seconds: float
    inputs: int
    """The version of the data and the libraries. What was loaded from another is loaded again."""

    def relocated(self, node: NodeFiles) -> Self:
        """On a node its layers have to outlast the trial, as its view does."""
        if self.stored:
            node.send({self.stored.pickle: self.store.folder / self.stored.pickle})
        return replace(super().relocated(node), layers=node.folder() / "views" / "layers")
