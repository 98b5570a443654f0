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
POST = (*(name.lower().replace("pre", "post") for name in PRE[:-2]), "target", "to")
WEIGHT = ("weight", "syn_count", "Connectivity", "count", "synapses")
MOST_ROWS, MOST_MATRIX_NEURONS = 200_000_000, 30_000


@dataclass(frozen=True)
class Columns:
    """Those that the user has named."""

    pre: str | None = None
    post: str | None = None
    weight: str | None = None

    def of(self, table: Table) -> list[str | None]:
        wanted = zip((self.pre, self.post, self.weight), (PRE, POST, WEIGHT), strict=True)
        return [table.column(named) if named else table.column(*usual) for named, usual in wanted]


@dataclass
class Rows:
    pre: Array
    post: Array
    counts: Array
    signs: Array | None = None
    """Of each row's presynaptic cell, or NaN."""
    neurons: Array | None = None
    """Where the source lists them all."""


def edge_table(tables: list[Table], columns: Columns) -> Table | None:
    """Among a release's several, the one that it is known by."""
    found = [table for table in tables if all(columns.of(table)[:2])]
    found = found or [table for table in tables if table.columns[:1] == [MATRIX]]
    found = [table for table in found if "traced-only" in table.name or "all-all" in table.name] or found
    if len(found) > 1:
        raise InputError(f"Both {found[0].name} and {found[1].name} hold edges. Name one, and add --neurons FILE.")
    return next(iter(found), None)


def read_rows(table: Table, columns: Columns, ids: Ids, among: Array | None) -> Rows:
    """With `among`, only the rows that join two of those neurons."""
    if table.columns[0] == MATRIX:
        return _matrix_rows(table, ids)
    parts: list[list[Array]] = []
    for part in _batches(table, columns, ids):
        parts.append(
            part if among is None else [own[np.isin(part[0], among) & np.isin(part[1], among)] for own in part]
        )
        if sum(len(part[0]) for part in parts) > MOST_ROWS:
            raise InputError(f"{table.name} has over {MOST_ROWS:,} rows. Sum those of each pair, or drop fragments.")
    if not parts:
        raise InputError(f"{table.name} has no rows.")
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def _batches(table: Table, columns: Columns, ids: Ids) -> Iterator[list[Array]]:
    pre, post, weight = columns.of(table)
    assert pre and post
    transmitter = table.column(*EDGE_TRANSMITTERS)
    others = [column for column in table.columns if column and column not in (pre, post, transmitter)]
    if not weight and (others or columns.weight) and (columns.weight or "").lower() != "none":
        mend = "Name it with --weight, or write `--weight none` if each row is one synapse."
        raise InputError(
            f"{table.name} has no column of synapse counts, only: {', '.join(table.columns)[:200]}. {mend}"
        )
    for batch in table.batches([name for name in (pre, post, weight, transmitter) if name]):
        if (empty := np.logical_and.reduce([is_blank(column) for column in batch.columns])).any():
            batch = batch.filter(pa.array(~empty))
        part = [ids.read(batch[name], f"{table.name}, column {name}") for name in (pre, post)]
        part += [read_counts(batch[weight], f"{table.name}, column {weight}") if weight else np.ones(len(batch), "f4")]
        yield part + ([signs_of(batch[transmitter])] if transmitter else [])


def _matrix_rows(table: Table, ids: Ids) -> Rows:
    """A row is a presynaptic cell."""
    if len(table.columns) > MOST_MATRIX_NEURONS:
        raise InputError(f"{table.name} has over {MOST_MATRIX_NEURONS:,} columns. Save it as a list of edges.")
    targets, parts = ids.read(pa.array(table.columns[1:]), f"{table.name}, first row"), []
    for batch in table.batches(table.columns):
        sources = ids.read(batch[MATRIX], f"{table.name}, first column")
        counts = read_counts(pa.concat_arrays(batch.columns[1:]), table.name).reshape(len(targets), len(sources))
        post, pre = np.nonzero(counts)
        parts.append((sources[pre], targets[post], counts[post, pre], sources))
    pre, post, counts, sources = map(np.concatenate, zip(*parts, strict=True))
    return Rows(pre, post, counts, neurons=np.union1d(sources, targets))


def wholebrain_rows(path: Path) -> Rows:
    """The file of flybrain-connectome-llm: indices, a sign for each neuron, and shares of input in place of counts."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays: list[Any] = [file[name] for name in ("pre", "post", "weight", "sign", "neuron_ids")]
        pre, post, weight, sign, ids = arrays
        if min(pre.min(), post.min()) < 0 or len({len(pre), len(post), len(weight)}) > 1 or ids.dtype.kind != "i":
            raise ValueError("its arrays do not fit together")
        counts = read_counts(pa.array(weight), f"{path}, weight")
        return Rows(ids[pre], ids[post], counts, np.sign(sign).astype(np.float16)[pre], np.unique(ids))
    except (KeyError, ValueError, IndexError, TypeError, EOFError) as error:
        raise InputError(f"{path} is not a wholebrain.npz: {str(error).strip(chr(39))[:200]}.") from None
