"""The job of a command's trial."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from nightloop.config.kinds.command import CommandSection
from nightloop.config.recipe import Params
from nightloop.runs.code.protect import Seal
from nightloop.runs.code.store import Code, Files, Store
from nightloop.runs.code.tree import DataTree, Tree
from nightloop.runs.mirror.script_runs import record_beside
from nightloop.search.pruning import Pruning
from nightloop.tasks.base import NodeFiles, StoredFile
from nightloop.tasks.command.isolation.project_view import ProjectInfo
from nightloop.training.job import TrialBudget

SETUP_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class CommandJob:
    """What a worker needs to run the user's program once."""

    task: CommandSection
    code: Code
    params: Params
    seed: int
    budget: TrialBudget
    grace: float
    tree: Tree
    project_info: ProjectInfo | None
    """It is None on a cluster's node, which works it out for itself."""
    store: Store
    seals: str
    """The id, in the store, of the table of protected files."""
    log: Path
    folder: Path
    """Where the files that it wrote are left."""
    scratch: Path
    """Where its view of the project is, while it runs."""
    layers: Path
    """Where snapshots of code are written out."""
    file_usage: Path
    """The record of which files are the program's outputs."""
    environment: Mapping[str, str] = field(repr=False)
    memory: int | None = None
    may_retry: bool = False
    pruning: Pruning | None = None
    extra_seconds: float = SETUP_SECONDS
    """It is generous, as the worker keeps the deadline itself and reports the log. This is for a worker that hangs."""

    @property
    def params_file(self) -> Path:
        """Where its parameters are written, as JSON."""
        return self.log.with_suffix(".json")

    @property
    def may_be_quiet(self) -> bool:
        return True

    @property
    def output_paths(self) -> Sequence[Path]:
        return (self.folder, self.log, self.params_file, record_beside(self.log))

    def relocated(self, node: NodeFiles) -> Self:
        """Send its code and its protected files. No other data travel, as they may be secret or far too large."""
        code = self.store.files(self.code)
        digests = {self.code.snapshot, self.seals, *(entry.digest for entry in code.values())}
        node.send({digest: self.store.folder / digest for digest in digests})
        root = node.arrange(self._protected_data(code))
        tree = DataTree(
            root=root,
            storage=root / ".storage",
            home=root / self.tree.home.relative_to(self.tree.root),
            inputs=self.tree.inputs,
            sent_from=self.tree.root,
        )
        node_folder = node.folder()
        scratch = node_folder / "trials" / uuid.uuid4().hex
        return replace(
            self,
            task=self._task_under(root),
            tree=tree,
            store=Store(node_folder),
            log=scratch / self.log.name,
            folder=scratch / self.folder.name,
            scratch=scratch / "views",
            layers=scratch / "views" / "layers",
            file_usage=node_folder / "leftovers" / f"{node.visit}.json",
        )

    def _protected_data(self, code: Files) -> dict[str, StoredFile]:
        """Return the protected files that are not among the code, by their paths from the tree's root."""
        data = {}
        for name, row in self.store.table(self.seals).items():
            if Path(name).is_absolute():
                continue  # it is outside the tree, so each node must have its own
            path = Path(os.path.normpath(self.tree.home / name))
            place = path.relative_to(self.tree.root).as_posix()
            if place not in code:
                data[place] = StoredFile(path, Seal(*row).digest)
        return data

    def _task_under(self, root: Path) -> CommandSection:
        """Return the task, with each full path into the project changed to lead below `root`."""

        def moved(text: str) -> str:
            return text.replace(f"{self.tree.root}{os.sep}", f"{root}{os.sep}")

        run = [moved(word) for word in self.task.run]
        env = {name: moved(value) for name, value in self.task.env.items()}
        return self.task.model_copy(update={"run": run, "env": env})
