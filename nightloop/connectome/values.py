"""A table's columns as neurons' ids and as synapse counts. An id never passes through a float."""

import hashlib
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightloop.connectome.graph import Array
from nightloop.errors import InputError

LARGEST_COUNT = 1e30
EXACT_IN_FLOAT32 = 2**24
EXACT_IN_FLOAT64 = 2**53
_ROUNDED = "has been rounded, as a spreadsheet or a float column does to long ids. Export the ids again, as text."
_MEND_MISSING_COUNT = "Write the count, or 0 if there are none."


def as_text(column: Any) -> Any:
    return pc.utf8_trim(column.cast(pa.string()), ' \t"\u00a0').fill_null("")


def is_blank(column: Any) -> Array:
    if _is_numeric(column):
        return pc.is_null(column, nan_is_null=True).to_numpy(zero_copy_only=False)
    return pc.equal(as_text(column), "").to_numpy(zero_copy_only=False)


class Ids:
    """A reader of one graph's ids, which are all whole numbers or all names. A name's id is a hash of it."""

    def __init__(self) -> None:
        self._example_number: str | None = None
        self._example_name: str | None = None
        self._spellings: dict[str, str] = {}

    def read(self, column: Any, where: str) -> Array:
        if is_blank(column).any():
            raise InputError(f"{where} is empty in a row that is not. Fill it in, or remove the row.")
        if pa.types.is_floating(column.type):
            _require_exact(column, where)
        elif not pa.types.is_integer(column.type):
            column = as_text(column)
        try:
            ids = column.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            return self._read_texts(as_text(column), where)
        if _look_rounded(ids):
            raise InputError(f"{where}: {ids[0]} {_ROUNDED}")
        if len(ids):
            self._note_number(str(ids[0]), where)
        return ids

    def _read_texts(self, texts: Any, where: str) -> Array:
        coded = texts.dictionary_encode()
        distinct_ids = np.array([self._id_of(text, where) for text in coded.dictionary.to_pylist()])
        return distinct_ids[coded.indices.to_numpy()]

    def _id_of(self, text: str, where: str) -> int:
        if number := re.fullmatch(r"(-?\d{1,19})(\.0+)?", text):
            digits, decimals = number.groups()
            limit = EXACT_IN_FLOAT64 if decimals else 2**63
            if abs(int(digits)) < limit:
                self._note_number(text, where)
                return int(digits)
        if re.fullmatch(r"[\d.,]+(e\+?\d+|\.0+)", text, re.IGNORECASE):
            raise InputError(f"{where}: {text} {_ROUNDED}")
        if re.fullmatch(r"[-+\d.,\s']+", text):
            raise InputError(f"{where}: {text[:40]!r} is not a plain 64-bit whole number. Write digits alone.")
        if re.search(r"[\x00-\x1f]", text):  # it would look like another neuron's name, and not be the same
            raise InputError(f"{where}: the name {text[:40]!r} has a control character. Remove that.")
        self._note_name(text, where)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)

    def _note_number(self, number: str, where: str) -> None:
        self._example_number = self._example_number or number[:40]
        self._require_one_kind(where)

    def _note_name(self, name: str, where: str) -> None:
        self._example_name = self._example_name or name[:40]
        self._require_one_kind(where)
        earlier = self._spellings.setdefault(_without_form(_without_form(name).casefold()), name)
        if earlier == name:
            return
        if _without_form(earlier) == _without_form(name):
            difference = f"{earlier[:40]!a} and {name[:40]!a} differ only in their Unicode form"
        else:
            difference = f"{earlier[:40]!r} and {name[:40]!r} differ only in letter case"
        raise InputError(f"{where}: {difference}. Spell them alike if they are one neuron, or else rename one.")

    def _require_one_kind(self, where: str) -> None:
        if self._example_name and self._example_number:
            raise InputError(
                f"{where}: among the ids, {self._example_name!r} is a name, and {self._example_number} a number. "
                "Use one kind, or remove that row."
            )


def read_counts(column: Any, where: str) -> Array:
    if not _is_numeric(column):
        column = _as_numbers(as_text(column), where)
    counts = column.to_numpy(zero_copy_only=False)
    impossible = counts[~((counts >= 0) & (counts < LARGEST_COUNT))]
    if len(impossible):
        mend = "Give signs in a column `sign` or `nt_type`." if impossible[0] < 0 else _MEND_MISSING_COUNT
        raise InputError(f"{where}: {impossible[0]:g} is no count of synapses. {mend}")
    return counts.astype(np.float32)


def _is_numeric(column: Any) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _without_form(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def _require_exact(floats: Any, where: str) -> None:
    largest = pc.max(pc.abs(floats)).as_py() or 0
    limit = EXACT_IN_FLOAT64 if floats.type.bit_width == 64 else EXACT_IN_FLOAT32
    if largest >= limit:
        raise InputError(f"{where}: {largest:g} {_ROUNDED}")


def _look_rounded(ids: Array) -> bool:
    """Tell whether these are 18-digit ids of which a spreadsheet has kept its usual 15 digits."""
    return len(ids) > 3 and ids.min() > 10**17 and not (ids % 1000).any()


def _as_numbers(texts: Any, where: str) -> Any:
    mend = "Write plain numbers, with a point and no thousands separator."
    with_point = texts.filter(pc.match_substring(texts, "."))
    all_like_thousands = pc.all(pc.match_substring_regex(with_point, r"^[1-9]\d{0,2}\.\d{3}$")).as_py()
    if 0 < len(with_point) < len(texts) and all_like_thousands:
        raise InputError(f"{where}: among whole numbers, {with_point[0]} may be thousands. {mend}")
    try:
        return texts.cast(pa.float64())
    except pa.ArrowInvalid as error:
        if is_blank(texts).any():
            raise InputError(f"{where}: a count is empty. {_MEND_MISSING_COUNT}") from None
        cause, _, _ = str(error).partition(" as a")
        raise InputError(f"{where}: {cause[:100]}. {mend}") from None
