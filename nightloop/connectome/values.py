"""A table's cells as ids and as counts. An id never passes through a float."""

import hashlib
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightloop.connectome.graph import Array
from nightloop.errors import InputError

_ROUNDED = "has been rounded, as a spreadsheet or a float column does to long ids. Export the ids again, as text."


def as_text(column: Any) -> Any:
    return pc.utf8_trim(column.cast(pa.string()), ' \t"\u00a0').fill_null("")


def is_blank(column: Any) -> Array:
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    blank = pc.is_null(column, nan_is_null=True) if numeric else pc.equal(as_text(column), "")
    return blank.to_numpy(zero_copy_only=False)


class Ids:
    """Whole numbers or, throughout, names. A name's id is a hash of it."""

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}

    def read(self, column: Any, where: str) -> Array:
        if is_blank(column).any():
            raise InputError(f"{where} is empty in a row that is not. Fill it in, or remove the row.")
        if pa.types.is_floating(column.type):
            if (largest := pc.max(pc.abs(column)).as_py() or 0) >= 2 ** (53 if column.type.bit_width == 64 else 24):
                raise InputError(f"{where}: {largest:g} {_ROUNDED}")
        elif not pa.types.is_integer(column.type):
            column = as_text(column)
        with suppress(pa.ArrowInvalid):
            ids = column.cast(pa.int64()).to_numpy()
            if len(ids) > 3 and ids.min() > 10**17 and not (ids % 1000).any():
                raise InputError(f"{where}: {ids[0]} {_ROUNDED}")
            for example in ids[:1]:
                self._met("number", str(example), where)
            return ids
        coded = as_text(column).dictionary_encode()
        return np.array([self._one(text, where) for text in coded.dictionary.to_pylist()])[coded.indices.to_numpy()]

    def _one(self, text: str, where: str) -> int:
        if (whole := re.fullmatch(r"(-?\d{1,19})(\.0+)?", text)) and abs(int(whole[1])) < 2 ** (53 if whole[2] else 63):
            self._met("number", text, where)
            return int(whole[1])
        if re.fullmatch(r"[\d.,]+(e\+?\d+|\.0+)", text, re.IGNORECASE):
            raise InputError(f"{where}: {text} {_ROUNDED}")
        if re.fullmatch(r"[-+\d.,\s']+", text):
            raise InputError(f"{where}: {text[:40]!r} is not a plain 64-bit whole number. Write digits alone.")
        self._met("name", text, where)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)

    def _met(self, kind: str, example: str, where: str) -> None:
        self._examples.setdefault(kind, example[:40])
        if len(self._examples) > 1:
            mixed = "{name!r} is a name, and {number} a number".format(**self._examples)
            raise InputError(f"{where}: among the ids, {mixed}. Use one kind, or remove that row.")


def read_counts(column: Any, where: str) -> Array:
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = _numbers(as_text(column), where)
    counts = column.to_numpy(zero_copy_only=False)
    if len(bad := counts[~((counts >= 0) & (counts < 1e30))]):
        raise InputError(f"{where}: {bad[0]:g} is no count of synapses. Give signs in a column `sign` or `nt_type`.")
    return counts.astype(np.float32)


def _numbers(texts: Any, where: str) -> Any:
    mend = "Write plain numbers, with a point and no thousands separator."
    pointed = texts.filter(pc.match_substring(texts, "."))
    if 0 < len(pointed) < len(texts) and pc.all(pc.match_substring_regex(pointed, r"^[1-9]\d{0,2}\.\d{3}$")).as_py():
        raise InputError(f"{where}: among whole numbers, {pointed[0]} may be thousands. {mend}")
    try:
        return texts.cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise InputError(f"{where}: {str(error).partition(' as a')[0][:100]}. {mend}") from None
