"""The workspace: the folder that holds a loop.yaml, and the places where its search keeps things."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from nightloop.config.defaults import BY_DEVICE, FOR_CPU, FOR_GPU, Defaults
from nightloop.config.loop_yaml import Workers, load_config
from nightloop.connectome.locate import find_graph
from nightloop.errors import InputError, NightloopError
from nightloop.runs import switch as switches
from nightloop.runs.code.git import repository_of
from nightloop.runs.code.store import Store
from nightloop.runs.code.tree import Tree
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.metadata import Metadata
from nightloop.system.devices import torch_has_a_gpu
from nightloop.system.files import make_ignored_folder

_log = logging.getLogger(__name__)

CONFIG_NAME = "loop.yaml"
_ONLY_FOR_THE_OWNER = 0o700


class Workspace:
    """A validated loop.yaml, and the paths of its search. Making one writes nothing.

    `config` is a file to read in place of the root's loop.yaml.
    """

    def __init__(self, root: Path, config: Path | None = None) -> None:
        self.root = root.resolve()
        self.stamp = switches.stamp_of_config(root)
        """Changes whenever loop.yaml is edited. It is taken before the file is read, so that no edit is missed."""
        self.config, self.file = load_config(config or self.root / CONFIG_NAME)

        self.storage = (self.root / Path(self.config.storage).expanduser()).resolve()
        if self.root.is_relative_to(self.storage) or self.storage.is_file():
            raise self.file.error(("storage",), "state needs a folder of its own. Name one, such as runs.")
        self.corpora = self.storage / ".cache" / "corpora"
        self.downloads = self.storage / ".cache" / "downloads"
        self.mlflow = self.storage / "mlflow.db"
        self.store = Store(self.storage / ".code", normalised=self.storage / ".cache" / "normalised.json")

        self.kept_corpus: str | None = None
        """The id of the token files to carry on with, as long as the text stays the same."""
        self._began_with: Metadata | None = None
        if self.config.task.traits.trains_models:
            self._settle_defaults_and_corpus()

    def _settle_defaults_and_corpus(self) -> None:
        """A search that has trials keeps those that it began with, wherever it is carried on."""
        metadata = _metadata_once_begun(self.ledger)
        if metadata:
            defaults = BY_DEVICE[metadata.defaults_device or FOR_CPU.device]
            if metadata.default_recipe:
                defaults = defaults.starting_from(metadata.default_recipe, metadata.training_tokens or math.inf)
            self.kept_corpus = metadata.fingerprint.get("task.data")
            self._began_with = metadata
        else:
            defaults = defaults_for(self.config.workers)
            if self.config.lm.defaults == "auto":
                defaults = defaults.fitted(self.config.budget, self.config.lm.context, training_tokens=math.inf)
        self.config = self.config.with_defaults(defaults)

    @property
    def has_open_defaults(self) -> bool:
        """Whether the defaults are still to be fitted to the text, which is taken for endless until it is counted.

        They are before a search's first trial, and for a `compare` or a `train` that has a budget of its own.
        """
        if not self.config.defaults.is_fitted:
            return False
        if self._began_with is None:
            return True
        recorded = self._began_with.fingerprint
        budget = self.config.budget
        return (recorded.get("budget.trial"), recorded.get("budget.tokens")) != (budget.trial, budget.tokens)

    def fitted_to(self, training_tokens: int) -> Self:
        """Return a copy whose defaults, if they are open, suit its budget and a training text of that length."""
        if not self.has_open_defaults:
            return self
        defaults = self.config.defaults.fitted(self.config.budget, self.config.lm.context, training_tokens)
        other = copy(self)
        other.config = self.config.with_defaults(defaults)
        return other

    @property
    def search(self) -> Path:
        """The search's own folder."""
        return self.storage / self.config.name

    @property
    def ledger(self) -> Path:
        return self.search / "ledger.db"

    @property
    def trials(self) -> Path:
        """The folder with the logs of a command's trials, and a folder for each with what it wrote."""
        return self.search / "trials"

    def log_of(self, trial: int) -> Path:
        """Return the file with what a command's trial printed."""
        return self.trials / f"{trial}.log"

    @property
    def views(self) -> Path:
        """The folder with running trials' views of the project. None of it is needed once the engine has stopped."""
        return self.search / ".views"  # the dot keeps pytest and the like from finding the code there

    @property
    def file_usage(self) -> Path:
        """The record of which of the project's files were left by an earlier run."""
        return self.search / "leftovers.json"

    @property
    def tree(self) -> Tree:
        """The user's project: `task.root`, or the git repository, or else the workspace."""
        task = self.config.task
        home = (self.root / task.project_home).resolve()
        named_root = (self.root / task.project_root).resolve() if task.project_root else None
        root = named_root or repository_of(home) or home
        if not home.is_relative_to(root):
            raise self.file.error(("task", "root"), "it must hold the workspace. Write . or a folder above it.")
        config = self.root / CONFIG_NAME
        return Tree(root=root, storage=self.storage, home=home, config=config, inputs=tuple(task.input_patterns))

    @property
    def graph(self) -> Path | None:
        """The connectome's file that `task.wiring` names."""
        wiring = self.config.lm.wiring
        if not wiring:
            return None
        try:
            return find_graph(wiring, self.root)
        except InputError as error:
            raise self.file.error(("task", "wiring"), str(error)) from None

    def changed(self, **sections: Any) -> Self:
        """Return a copy that acts as if loop.yaml had those values for its top-level keys."""
        other = copy(self)
        other.config = self.config.model_copy(update=sections)
        return other

    def create_storage(self) -> None:
        """Make the search's folders, if they are not there."""
        make_ignored_folder(self.storage)  # it may be the user's, so its mode stays
        for folder in (self.search, self.corpora.parent, self.store.folder):
            make_ignored_folder(folder)
            try:
                folder.chmod(_ONLY_FOR_THE_OWNER)
            except OSError as error:  # some file systems have no modes
                _log.debug("%s could not be made private: %s", folder, error)

    @contextmanager
    def engine_lock(self) -> Iterator[None]:
        """Hold the right to run this search. The system releases it however its holder ends, so it is never stale."""
        self.create_storage()
        lock = FileLock(self._engine_lock_file)
        try:
            lock.acquire(timeout=1)  # `engine_running` holds it for an instant
        except Timeout:
            raise NightloopError(
                f"Another engine is already running the search {self.config.name}. "
                "Follow it with `nightloop status`, or stop it first."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def engine_running(self) -> bool:
        return _is_held(self._engine_lock_file)

    @property
    def _engine_lock_file(self) -> Path:
        return self.search / "engine.lock"


def defaults_for(workers: Workers) -> Defaults:
    """Return the defaults for the device that those workers would train on."""
    if workers.gpus == 1:
        return FOR_GPU
    # A cluster's devices are not known before it is joined, so only this machine is searched for a GPU.
    if workers.gpus is None and workers.address == "local" and torch_has_a_gpu():
        return FOR_GPU
    return FOR_CPU


def _metadata_once_begun(path: Path) -> Metadata | None:
    """Return the metadata of the ledger at that path, if it has trials and can be read."""
    try:
        with open_ledger(path) as ledger:
            return ledger.metadata() if ledger.has_trials() else None
    except NightloopError as error:  # `restore` has to open the workspace of a damaged ledger
        _log.debug("The search's recorded defaults could not be read: %s", error)
        return None


def service_lock(root: Path) -> FileLock:
    """Return the lock that the loop's service holds while it runs."""
    return FileLock(switches.path_in(root, "service.lock"))


def service_running(root: Path) -> bool:
    return _is_held(Path(service_lock(root).lock_file))


def _is_held(lock: Path) -> bool:
    if not lock.exists():
        return False
    try:
        with FileLock(lock, timeout=0.05, poll_interval=0.01):
            return False
    except Timeout:
        return True


def enabled_copy(root: Path) -> Path:
    """Return the path of the copy of loop.yaml that `enable` makes."""
    return Path(switches.path_in(root, "enabled.yaml"))


def find_root(start: Path) -> Path | None:
    """Return the nearest folder, from `start` upward, that is a workspace."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if (folder / CONFIG_NAME).exists() or enabled_copy(folder).exists():
            return folder
    return None


def require_root(start: Path) -> Path:
    """Return what `find_root` does, or raise InputError if there is no workspace."""
    if root := find_root(start):
        return root
    raise InputError(f"There is no {CONFIG_NAME} in {start.resolve()} or above it. Write one with `nightloop init`.")


def open_workspace(start: Path) -> Workspace:
    """Open the nearest workspace, from `start` upward.

    While the loop is on, loop.yaml counts as it was at `enable`. Only a new goal and lower limits take effect.
    """
    root = require_root(start)
    if not switches.read(root).enabled:
        return Workspace(root)

    workspace = Workspace(root, enabled_copy(root))
    try:
        edited, _ = load_config(root / CONFIG_NAME)
    except InputError as error:
        _log.debug("The loop keeps to %s as it was enabled: %s", CONFIG_NAME, error)
        return workspace
    enabled = workspace.config
    budget_limits = {
        "trials": _lower(enabled.budget.trials, edited.budget.trials),
        "total": _lower(enabled.budget.total, edited.budget.total),
    }
    loop_limits = {
        "max_rounds": min(enabled.loop.max_rounds, edited.loop.max_rounds),
        "max_tokens": min(enabled.loop.max_tokens, edited.loop.max_tokens),
        "max_spend": min(enabled.loop.max_spend, edited.loop.max_spend),
    }
    return workspace.changed(
        goal=edited.goal,
        budget=enabled.budget.model_copy(update=budget_limits),
        loop=enabled.loop.model_copy(update=loop_limits),
    )


def _lower(*limits: float | None) -> float | None:
    """Return the lowest of the limits. None stands for no limit."""
    return min((limit for limit in limits if limit), default=None)
