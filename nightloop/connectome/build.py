"""From a release's own files, or any edge list, to a Graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nightloop.connectome.cells import IDS, Cells, neuron_batches
from nightloop.connectome.edges import POST, PRE, Columns, Rows, edge_table, read_rows, wholebrain_rows
from nightloop.connectome.graph import Array, Graph, merged
from nightloop.connectome.tables import Table, reading, tables_in
from nightloop.connectome.values import Ids, is_blank
from nightloop.errors import InputError


@dataclass(frozen=True)
class Options:
    neurons: Sequence[Path] = ()
    columns: Columns = field(default_factory=Columns)
    min_weight: float = 0
    """For a pair's sum."""
    mushroom_caps: tuple[int, int, int] | None = None


def source_tables(path: Path, options: Options) -> list[Table]:
    for one in (path, *options.neurons):
        if not one.exists():
            raise InputError(f"There is no {one}. Check the path, or try `nightloop connectome get larva`.")
    known = [*PRE, *POST, *IDS, *filter(None, (options.columns.pre, options.columns.post))]
    paths = [one for one in (path, *options.neurons) if one.suffix.lower() != ".npz"]
    return [table for one in paths for table in tables_in(one, known)]


def build_graph(path: Path, options: Options, report: Callable[[str], None] = lambda text: None) -> Graph:
    """It may have no edges."""
    tables, ids, notes = source_tables(path, options), Ids(), list[str]()
    edges = None if path.suffix.lower() == ".npz" else edge_table(tables, options.columns)
    about_cells = [table for table in tables if table.column(*IDS) and not all(options.columns.of(table)[:2])]
    _check_that_they_tell(options.neurons, about_cells, ids)
    male_cns = bool(edges and edges.column("body_pre"))
    report("Reading the edges")
    if edges:
        untraced = male_cns and "minconf" in edges.name and "traced-only" not in edges.name
        rows = read_rows(edges, options.columns, ids, _with_a_superclass(about_cells, ids, edges) if untraced else None)
    elif path.suffix.lower() == ".npz":
        with reading(path):
            rows = wholebrain_rows(path)
        notes.append("Its counts are shares of each target's input, as the source file keeps no more.")
    elif about_cells:
        rows = Rows(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
    else:
        raise no_edges(path, tables)

    joined = rows.pre != rows.post
    # MaleCNS's tables also list fragments and glia, and the larva's pairs some cells that it did not reconstruct.
    censuses = [table for table in about_cells if not (male_cns or table.column("left_id"))]
    listed = [own for table in censuses for own, _ in neuron_batches(table, ids)]
    everyone = [np.unique(ends[joined]) for ends in (rows.pre, rows.post)] + listed
    cells = Cells(np.unique(np.concatenate(everyone)) if rows.neurons is None else rows.neurons)
    for table in about_cells:
        report(f"Reading {Path(table.name).name}")
        for own, batch in neuron_batches(table, ids):
            cells.learn(own, batch)
    report("Summing the pairs")
    pre, post = (_places(cells.ids, ends[joined]) for ends in (rows.pre, rows.post))
    counts = rows.counts[joined]
    sign, signs = cells.signs(
        None if rows.signs is None else _commonest(pre, rows.signs[joined], counts, len(cells.ids))
    )
    notes += [f"{loops:,} rows that join a neuron to itself were dropped."] if (loops := int((~joined).sum())) else []
    del rows
    pre, post, counts = merged(pre, post, counts, len(cells.ids))
    kept = (counts > 0) & (counts >= options.min_weight)
    name = path.resolve().name.partition(".")[0]
    graph = Graph(
        pre[kept], post[kept], counts[kept], cells.ids, sign, cells.role, cells.inputs, cells.outputs, name, signs
    )
    graph = _capped(graph, options.mushroom_caps) if options.mushroom_caps else graph
    if graph.edges_between("KC", "APL") and not graph.edges_between("APL", "KC"):
        notes.append("It has no APL→KC edges, so KC→APL stands in for them.")
    return replace(graph, notes=tuple(notes))


def _check_that_they_tell(paths: Sequence[Path], about_cells: list[Table], ids: Ids) -> None:
    for path in paths:
        own = [table for table in about_cells if Path(table.name).is_relative_to(path)]
        if not any(len(found) for table in own for found, _ in neuron_batches(table, ids)):
            raise InputError(f"{path} lists no neurons. It needs rows, and a column of ids such as `id` or `root_id`.")


def no_edges(path: Path, tables: list[Table]) -> InputError:
    own = [table for table in tables if table.columns and Path(table.name).is_relative_to(path)]
    found = "; ".join(", ".join(table.columns[:12]) for table in own[:3])[:300] or "no table"
    return InputError(f"{path} holds no edges, only: {found}. Name the two columns with --pre and --post.")


def _places(ids: Array, wanted: Array) -> Array:
    return np.concatenate([ids.searchsorted(part).astype(np.int32) for part in np.array_split(wanted, 16)])


def _with_a_superclass(tables: list[Table], ids: Ids, edges: Table) -> Array:
    named = [(table, column) for table in tables if (column := table.column("superclass"))]
    if not named:
        mend = "Add --neurons body-annotations-....feather, or use the traced-only file."
        raise InputError(f"{edges.name} is mostly fragments, which only the annotations tell from neurons. {mend}")
    return np.concatenate(
        [own[~is_blank(rows[name])] for table, name in named for own, rows in neuron_batches(table, ids)]
    )


def _commonest(pre: Array, signs: Array, counts: Array, neurons: int) -> Array:
    """Each neuron's sign, by most of its synapses."""
    votes = np.stack([np.bincount(pre[signs == sign], counts[signs == sign], neurons) for sign in (1, 0, -1)])
    return np.where(votes.any(0), 1 - votes.argmax(0), np.nan)


def _capped(graph: Graph, caps: tuple[int, int, int]) -> Graph:
    """The cells of highest degree keep their role in the mushroom body."""
    degrees = sum(np.bincount(ends, minlength=len(graph.ids)) for ends in (graph.pre, graph.post))
    role = graph.role.copy()
    for name, cap in zip(("PN", "KC", "MBON"), caps, strict=True):
        own = np.flatnonzero(graph.having(name))
        role[own[np.argsort(-np.asarray(degrees)[own], kind="stable")[cap:]]] = 0
    return replace(graph, role=role)
