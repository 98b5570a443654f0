"""Edge lists and dense matrices, as rows of (pre id, post id, count)."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nightloop.connectome.cells import EDGE_TRANSMITTERS, signs_of
from nightloop.connectome.graph import Array
from nightloop.connectome.tables import MATRIX, Table
from nightloop.connectome.values import Ids, is_blank, read_counts
from nightloop.errors import InputError

PRE = ("pre", "body_pre", "bodyId_pre", "pre_root_id", "pre_pt_root_id", "Presynaptic_ID", "pre_id", "source", "from")
POST = (
    "post",
    "body_post",
    "bodyid_post",
    "post_root_id",
    "post_pt_root_id",
    "postsynaptic_id",
    "post_id",
    "target",
    "to",
)
WEIGHT = ("weight", "syn_count", "Connectivity", "count", "synapses")
MOST_ROWS = 200_000_000
MOST_MATRIX_NEURONS = 30_000


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The names of an edge list's three columns, as far as they are known."""

    pre: str | None = None
    post: str | None = None
    weight: str | None = None

    def found_in(self, table: Table) -> "Columns":
        """Return the table's own spelling of each: of the name that the user gave, or else of a usual one."""

        def find(named: str | None, usual: tuple[str, ...]) -> str | None:
            return table.column(named) if named else table.column(*usual)

        return Columns(pre=find(self.pre, PRE), post=find(self.post, POST), weight=find(self.weight, WEIGHT))

    def list_edges_in(self, table: Table) -> bool:
        found = self.found_in(table)
        return bool(found.pre and found.post)


@dataclass(kw_only=True)
class Rows:
    """Connections as a file lists them. A pair of neurons may have several rows."""

    pre: Array
    post: Array
    counts: Array
    signs: Array | None = None
    """The sign of each row's presynaptic cell, or NaN."""
    neurons: Array | None = None
    """All the neurons' ids, where the file lists them."""

    def only(self, is_wanted: Array) -> "Rows":
        signs = None if self.signs is None else self.signs[is_wanted]
        return Rows(
            pre=self.pre[is_wanted],
            post=self.post[is_wanted],
            counts=self.counts[is_wanted],
            signs=signs,
            neurons=self.neurons,
        )


def edge_table(tables: list[Table], columns: Columns) -> Table | None:
    """Return the table of edges. Among a release's several, it is the one that the release is known by."""
    found = [table for table in tables if columns.list_edges_in(table)]
    if not found:
        found = [table for table in tables if table.is_matrix]
    best_known = [table for table in found if "traced-only" in table.name or "all-all" in table.name]
    found = best_known or found
    if len(found) > 1:
        raise InputError(f"Both {found[0].name} and {found[1].name} hold edges. Name one, and add --neurons FILE.")
    return next(iter(found), None)


def read_rows(table: Table, columns: Columns, ids: Ids, among: Array | None) -> Rows:
    """Read a table's rows: with `among`, only those that join two of these neurons."""
    if table.is_matrix:
        return _matrix_rows(table, ids)
    batches = []
    row_count = 0
    for batch in _list_batches(table, columns, ids):
        if among is not None:
            batch = batch.only(np.isin(batch.pre, among) & np.isin(batch.post, among))
        batches.append(batch)
        row_count += len(batch.pre)
        if row_count > MOST_ROWS:
            raise InputError(f"{table.name} has over {MOST_ROWS:,} rows. Sum those of each pair, or drop fragments.")
    if not batches:
        raise InputError(f"{table.name} has no rows.")
    return _joined(batches)


def wholebrain_rows(path: Path) -> Rows:
    """Read the file of flybrain-connectome-llm: indices, a sign for each neuron, and shares of input as counts."""
    try:
        with np.load(path, allow_pickle=False) as file:
            pre = file["pre"]
            post = file["post"]
            weight = file["weight"]
            sign = file["sign"]
            ids = file["neuron_ids"]
        has_negative_index = min(pre.min(), post.min()) < 0
        if has_negative_index or not len(pre) == len(post) == len(weight) or ids.dtype.kind != "i":
            raise ValueError("its arrays do not fit together")
        counts = read_counts(pa.array(weight), f"{path}, weight")
        signs = np.sign(sign).astype(np.float16)
        return Rows(pre=ids[pre], post=ids[post], counts=counts, signs=signs[pre], neurons=np.unique(ids))
    except (KeyError, ValueError, IndexError, TypeError, EOFError) as error:
        cause = str(error).strip("'")
        raise InputError(f"{path} is not a wholebrain.npz: {cause[:200]}.") from None


def _list_batches(table: Table, columns: Columns, ids: Ids) -> Iterator[Rows]:
    found = columns.found_in(table)
    transmitter = table.column(*EDGE_TRANSMITTERS)
    if not found.weight:
        _require_no_counts(table, columns.weight, known=(found.pre, found.post, transmitter))
    for batch in _filled_batches(table, [name for name in (found.pre, found.post, found.weight, transmitter) if name]):
        rows = Rows(
            pre=ids.read(batch[found.pre], f"{table.name}, column {found.pre}"),
            post=ids.read(batch[found.post], f"{table.name}, column {found.post}"),
            counts=np.ones(len(batch), np.float32),
        )
        if found.weight:
            rows.counts = read_counts(batch[found.weight], f"{table.name}, column {found.weight}")
        if transmitter:
            rows.signs = signs_of(batch[transmitter])
        yield rows


def _filled_batches(table: Table, columns: list[str]) -> Iterator[Any]:
    """Read these columns, without the rows in which all of them are empty."""
    for batch in table.batches(columns):
        is_empty = np.ones(len(batch), bool)
        for column in batch.columns:
            is_empty &= is_blank(column)
            if not is_empty.any():
                break
        yield batch.filter(pa.array(~is_empty)) if is_empty.any() else batch


def _require_no_counts(table: Table, named_weight: str | None, known: tuple[str | None, ...]) -> None:
    """Each row may count as one synapse only if the user says so, or if no other column could hold the counts."""
    if named_weight and named_weight.lower() == "none":
        return
    if named_weight or any(column and column not in known for column in table.columns):
        raise InputError(
            f"{table.name} has no column of synapse counts, only: {', '.join(table.columns)[:200]}. "
            "Name it with --weight, or write `--weight none` if each row is one synapse."
        )


def _matrix_rows(table: Table, ids: Ids) -> Rows:
    """Read a dense matrix, each of whose rows is a presynaptic cell."""
    if len(table.columns) > MOST_MATRIX_NEURONS:
        raise InputError(f"{table.name} has over {MOST_MATRIX_NEURONS:,} columns. Save it as a list of edges.")
    names = list(filter(None, table.columns[1:]))
    targets = ids.read(pa.array(names), f"{table.name}, first row")
    neurons = [targets]
    batches = []
    for batch in _filled_batches(table, table.columns):
        if not table.columns[-1] and not is_blank(batch.columns[-1]).all():
            raise InputError(f"{table.name}: the last column has counts, but no id in the first row. Fill it in.")
        sources = ids.read(batch[MATRIX], f"{table.name}, first column")
        cells = pa.concat_arrays(batch.columns[1 : 1 + len(targets)])
        counts = read_counts(cells, table.name).reshape(len(targets), len(sources))
        post, pre = np.nonzero(counts)
        batches.append(Rows(pre=sources[pre], post=targets[post], counts=counts[post, pre]))
        neurons.append(sources)
    if not batches:
        raise InputError(f"{table.name} has no rows.")
    rows = _joined(batches)
    rows.neurons = np.unique(np.concatenate(neurons))
    return rows


def _joined(batches: list[Rows]) -> Rows:
    signs = [batch.signs for batch in batches if batch.signs is not None]
    return Rows(
        pre=np.concatenate([batch.pre for batch in batches]),
        post=np.concatenate([batch.post for batch in batches]),
        counts=np.concatenate([batch.counts for batch in batches]),
        signs=np.concatenate(signs) if signs else None,
    )
