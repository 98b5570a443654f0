"""The arms of a comparison, as the command line names them: `llama`, `my.json`, `champion`, or `fly-mb@larva`."""

from collections.abc import Sequence
from pathlib import Path

from nightloop.connectome.locate import find_graph
from nightloop.errors import InputError
from nightloop.models.setting import Setting
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.base import NamedDesign
from nightloop.tasks.designs import find_designs
from nightloop.tasks.names import path_or_name
from nightloop.tasks.registry import task_of


def find_arms(workspace: Workspace, names: Sequence[str], folder: Path) -> list[NamedDesign]:
    """The arms that these words stand for. Paths among them start at `folder`."""
    return [arm for written in names for arm in _arms_of(workspace, written, folder)]


def _arms_of(workspace: Workspace, written: str, folder: Path) -> list[NamedDesign]:
    """One word stands for several arms if it is a group of anchors."""
    if not _names_a_graph(workspace, written, folder):
        return find_designs(workspace, path_or_name(written, folder))

    name, _, graph_name = written.rpartition("@")
    if not name or not graph_name:
        raise InputError(f"{written} lacks a model or a graph. Write both, as in fly-mb@larva.")
    try:
        graph = find_graph(path_or_name(graph_name, folder), workspace.root)
    except InputError as error:
        raise InputError(f"{written}: {error}") from None

    wired_task = workspace.config.lm.model_copy(update={"wiring": str(graph)})
    arms = []
    for found in find_designs(workspace.changed(task=wired_task), path_or_name(name, folder)):
        if isinstance(found.design.setting, Setting) and not found.design.setting.wired:
            raise InputError(f"{found.name} runs on no connectome, so a graph changes nothing. Remove @{graph_name}.")
        design = task_of(workspace).on_graph(found.design, graph)
        arms.append(NamedDesign(f"{found.name}@{graph.stem}", design))
    return arms


def _names_a_graph(workspace: Workspace, written: str, folder: Path) -> bool:
    """A file or a candidate may have an @ in its own name."""
    if "@" not in written or not workspace.config.task.traits.trains_models:
        return False
    is_a_file = (folder / written).is_file() or (workspace.root / written).is_file()
    return not is_a_file and not read_search(workspace).history.matching(written)
