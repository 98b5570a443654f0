"""`nightloop setting` and `anchors`: find a setting by any of its names, and export it. They need no loop.yaml."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightloop.connectome.about import SUFFIX, read_about
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.describe import summary
from nightloop.models.distance import semantic_edits
from nightloop.models.files import load, read_document, save
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.format import short_id
from nightloop.runs.workspace import Workspace, find_root
from nightloop.tasks.names import resolve


@dataclass(frozen=True, kw_only=True)
class FoundSetting:
    """A setting's JSON as it is written, and what that means."""

    document: Any
    setting: Setting

    def summary(self) -> dict[str, Any]:
        return summary(self.document, self.setting)


@dataclass(frozen=True, kw_only=True)
class GraphBeside:
    """The file that an exported model reads its wiring from."""

    path: Path
    label: str | None
    """None if the file is not there."""


def find_setting(name: str, folder: Path) -> FoundSetting:
    """Find an anchor or a file by its name, or else a candidate of the folder's search."""
    found = resolve(name, folder, lambda: _workspace_around(folder))
    if isinstance(found, Candidate):
        return _setting_of(found)
    if len(found) > 1:
        raise InputError(f"{name} is a group of {len(found)} anchors. Name one; `nightloop anchors` lists them.")
    return FoundSetting(document=read_document(found[0]), setting=load(found[0]))


def _workspace_around(folder: Path) -> Workspace | None:
    root = find_root(folder)
    return Workspace(root) if root else None


def _setting_of(candidate: Candidate) -> FoundSetting:
    if candidate.code:
        command = f"nightloop checkout {short_id(candidate.id)}"
        raise InputError(f"{candidate.name} is code, and has no setting. Get it with `{command}`.")
    return FoundSetting(document=candidate.setting, setting=parse(candidate.setting))


def anchor_summaries() -> list[dict[str, Any]]:
    return [
        {"name": name, "group": anchor.group} | find_setting(name, Path()).summary() for name, anchor in ANCHORS.items()
    ]


def anchor_distances() -> dict[str, list[int]]:
    """Give each anchor's semantic distances to all the anchors, in their order."""
    settings = {name: load(anchor.path) for name, anchor in ANCHORS.items()}
    distances = {}
    for name, setting in settings.items():
        distances[name] = [len(semantic_edits(setting, other)) for other in settings.values()]
    return distances


def lock_groups(setting: Setting, folder: Path) -> dict[str, dict[str, Any]]:
    """List the setting's fields in each lock group: those of the folder's search, or else the built-in ones."""
    # These load the whole search, which the other commands on settings do without.
    from nightloop.search.walk.locks import BUILTIN, bound_paths
    from nightloop.tasks.registry import read_moves

    workspace = _workspace_around(folder)
    if workspace is None:
        return bound_paths(setting, BUILTIN)
    return bound_paths(setting, read_moves(workspace, []).groups)


def export_anchors(folder: Path, force: bool) -> int:
    """Write each anchor into the folder as a Python file, and return their number."""
    for anchor in ANCHORS.values():
        save(load(anchor.path), folder / f"{anchor.name}.py", force)
    return len(ANCHORS)


def export_setting(setting: Setting, file: Path, force: bool, folder: Path) -> GraphBeside | None:
    """Write a setting as Python or JSON. Python that runs on a connectome gets the search's graph put beside it."""
    save(setting, file, force)
    if not setting.wired or file.suffix.lower() != ".py":
        return None
    beside = file.with_suffix(SUFFIX)
    graph = _graph_of_search(folder)
    if not beside.exists():
        if graph is None:
            return GraphBeside(path=beside, label=None)
        shutil.copyfile(graph, beside)
    return GraphBeside(path=beside, label=read_about(beside).label)


def _graph_of_search(folder: Path) -> Path | None:
    workspace = _workspace_around(folder)
    if workspace and workspace.config.task.traits.edits_settings:
        return workspace.graph
    return None
