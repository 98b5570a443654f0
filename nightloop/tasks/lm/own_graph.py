"""An arm of a comparison that runs on a graph of its own. Its parameters name the graph, and so does its id."""

from pathlib import Path

from nightloop.config.recipe import Params
from nightloop.connectome.about import read_about
from nightloop.connectome.graph import read_graph
from nightloop.models.canonical import canonical
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.models.specs.frame import WIRING
from nightloop.runs.ledger.comparison import GRAPH, GRAPH_ID
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design


def on_graph(workspace: Workspace, design: Design, graph: Path) -> Design:
    """The design with that graph in place of the task's. It is the same design if the two graphs are equal."""
    read_graph(graph)  # a damaged file is refused before any trial
    about = read_about(graph)
    if workspace.graph and read_about(workspace.graph).id == about.id:
        return design

    setting = design.setting
    if isinstance(setting, Setting):
        without_sizes = {name: value for name, value in canonical(setting).items() if name not in WIRING}
        setting = parse(without_sizes, context=workspace.config.lm.context, wiring=about.sizes)
    path = graph.resolve()
    if path.is_relative_to(workspace.root):  # so that the workspace can be moved
        path = path.relative_to(workspace.root)
    return Design(setting, {**design.params, GRAPH: path.as_posix(), GRAPH_ID: about.id})


def own_graph(workspace: Workspace, params: Params) -> Path | None:
    """The graph that a candidate's parameters name, if they do."""
    return workspace.root / params[GRAPH] if GRAPH in params else None
