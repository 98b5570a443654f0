"""From a release's own files, or any edge list, to a Graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nightloop.connectome.cells import IDS, Cells, neuron_batches
from nightloop.connectome.edges import POST, PRE, Columns, Rows, edge_table, read_rows, wholebrain_rows
from nightloop.connectome.graph import MUSHROOM_BODY, NO_ROLE, Array, Graph, merged
from nightloop.connectome.tables import Table, reading, tables_in
from nightloop.connectome.values import Ids, is_blank
from nightloop.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to build a graph, beyond its source."""

    neurons: Sequence[Path] = ()
    """Further tables of neurons."""
    columns: Columns = field(default_factory=Columns)
    min_weight: float = 0
    """The fewest synapses, over all its rows, for which a pair is kept."""
    mushroom_caps: tuple[int, int, int] | None = None
    """The most PNs, KCs and MBONs that the mushroom body may have."""


def source_tables(path: Path, options: Options) -> list[Table]:
    paths = [path, *options.neurons]
    for source in paths:
        if not source.exists():
            raise InputError(f"There is no {source}. Check the path, or try `nightloop connectome get larva`.")
    known_columns = [*PRE, *POST, *IDS, *filter(None, (options.columns.pre, options.columns.post))]
    return [table for source in paths if not _is_wholebrain(source) for table in tables_in(source, known_columns)]


def build_graph(path: Path, options: Options, report: Callable[[str], None] = lambda text: None) -> Graph:
    """Build the graph of a file or folder. Tables of neurons alone give one without edges."""
    tables = source_tables(path, options)
    edges = None if _is_wholebrain(path) else edge_table(tables, options.columns)
    neuron_tables = [table for table in tables if table.column(*IDS) and not options.columns.list_edges_in(table)]
    ids = Ids()
    notes = []
    _require_neurons_in(options.neurons, neuron_tables, ids)

    report("Reading the edges")
    if edges:
        whole_neurons = None
        if _has_fragments(edges):
            whole_neurons = _with_a_superclass(neuron_tables, ids, edges)
        rows = read_rows(edges, options.columns, ids, among=whole_neurons)
    elif _is_wholebrain(path):
        with reading(path):
            rows = wholebrain_rows(path)
        notes.append("Its counts are shares of each target's input, as the source file keeps no more.")
    elif neuron_tables:
        rows = Rows(pre=np.zeros(0, np.int64), post=np.zeros(0, np.int64), counts=np.zeros(0, np.float32))
    else:
        raise no_edges(path, tables)
    if loops := np.count_nonzero(rows.pre == rows.post):
        rows = rows.only(rows.pre != rows.post)
        notes.append(f"{loops:,} rows that join a neuron to itself were dropped.")

    cells = Cells(_all_neurons(rows, edges, neuron_tables, ids))
    for table in neuron_tables:
        report(f"Reading {Path(table.name).name}")
        for batch_ids, batch in neuron_batches(table, ids):
            cells.learn(batch_ids, batch)

    report("Summing the pairs")
    rows.pre = _indices(cells.ids, rows.pre)
    rows.post = _indices(cells.ids, rows.post)
    graph = _graph_of(rows, cells, options.min_weight, name=path.resolve().name.partition(".")[0])
    if options.mushroom_caps:
        graph = _capped(graph, options.mushroom_caps)
    if graph.edges_between("KC", "APL") and not graph.edges_between("APL", "KC"):
        notes.append("It has no APL→KC edges, so KC→APL stands in for them.")
    return replace(graph, notes=tuple(notes))


def no_edges(path: Path, tables: list[Table]) -> InputError:
    headers = [", ".join(table.columns[:12]) for table in _tables_of(path, tables) if table.columns]
    found = "; ".join(headers[:3])[:300] or "no table"
    return InputError(
        f"{path} holds no edges, only: {found}. Name the two columns with --pre and --post. "
        "The first row of a matrix needs an empty cell, and then a number for each neuron."
    )


def _is_wholebrain(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _is_male_cns(edges: Table | None) -> bool:
    return bool(edges and edges.column("body_pre"))


def _has_fragments(edges: Table) -> bool:
    return _is_male_cns(edges) and "minconf" in edges.name and "traced-only" not in edges.name


def _tables_of(path: Path, tables: list[Table]) -> list[Table]:
    return [table for table in tables if Path(table.name).is_relative_to(path)]


def _require_neurons_in(paths: Sequence[Path], neuron_tables: list[Table], ids: Ids) -> None:
    for path in paths:
        batches = (batch for table in _tables_of(path, neuron_tables) for batch in neuron_batches(table, ids))
        if not any(len(batch_ids) for batch_ids, _ in batches):
            raise InputError(f"{path} lists no neurons. It needs rows, and a column of ids such as `id` or `root_id`.")


def _with_a_superclass(neuron_tables: list[Table], ids: Ids, edges: Table) -> Array:
    """Return the ids of MaleCNS's whole neurons, as against its fragments."""
    annotations = [table for table in neuron_tables if table.column("superclass")]
    if not annotations:
        raise InputError(
            f"{edges.name} is mostly fragments, which only the annotations tell from neurons. "
            "Add --neurons body-annotations-....feather, or use the traced-only file."
        )
    found = []
    for table in annotations:
        for batch_ids, batch in neuron_batches(table, ids):
            found.append(batch_ids[~is_blank(batch[table.column("superclass")])])
    return np.concatenate(found)


def _all_neurons(rows: Rows, edges: Table | None, neuron_tables: list[Table], ids: Ids) -> Array:
    """Return the sorted ids of the neurons that have an edge, or that a table lists."""
    if rows.neurons is not None:
        return rows.neurons
    found = [np.unique(rows.pre), np.unique(rows.post)]
    for table in neuron_tables:
        # MaleCNS's tables also list fragments and glia, and the larva's pairs some cells that it did not reconstruct.
        if not (_is_male_cns(edges) or table.column("left_id")):
            found += [batch_ids for batch_ids, _ in neuron_batches(table, ids)]
    return np.unique(np.concatenate(found))


def _indices(sorted_ids: Array, wanted: Array) -> Array:
    """Return where each wanted id is, working in parts to save memory."""
    return np.concatenate([sorted_ids.searchsorted(part).astype(np.int32) for part in np.array_split(wanted, 16)])


def _graph_of(rows: Rows, cells: Cells, min_weight: float, name: str) -> Graph:
    """Sum the rows, which hold indices of `cells`, into a graph."""
    sign, source_of_signs = cells.signs(by_edges=_commonest_signs(rows, len(cells.ids)))
    pre, post, counts = merged(rows.pre, rows.post, rows.counts, len(cells.ids))
    is_kept = (counts > 0) & (counts >= min_weight)
    return Graph(
        pre=pre[is_kept],
        post=post[is_kept],
        counts=counts[is_kept],
        ids=cells.ids,
        sign=sign,
        role=cells.role,
        inputs=cells.inputs,
        outputs=cells.outputs,
        name=name,
        signs=source_of_signs,
    )


def _commonest_signs(rows: Rows, neurons: int) -> Array | None:
    """Return the sign of most of each neuron's synapses, or NaN where none has one."""
    if rows.signs is None:
        return None
    signs = np.array([1, 0, -1])
    votes = np.zeros((len(signs), neurons))
    for place, sign in enumerate(signs):
        has_sign = rows.signs == sign
        votes[place] = np.bincount(rows.pre[has_sign], rows.counts[has_sign], neurons)
    return np.where(votes.any(0), signs[votes.argmax(0)], np.nan)


def _capped(graph: Graph, caps: tuple[int, int, int]) -> Graph:
    """Let only the cells of highest degree keep their role in the mushroom body."""
    neurons = len(graph.ids)
    degrees = np.bincount(graph.pre, minlength=neurons) + np.bincount(graph.post, minlength=neurons)
    role = graph.role.copy()
    for name, cap in zip(MUSHROOM_BODY, caps, strict=True):
        members = np.flatnonzero(graph.having(name))
        by_degree = members[np.argsort(-degrees[members], kind="stable")]
        role[by_degree[cap:]] = NO_ROLE
    return replace(graph, role=role)
