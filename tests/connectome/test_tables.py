"""Text tables are read block by block, and by Python alone."""

import csv
import io
import threading
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.connectome import tables
from nightloop.errors import InputError


def rows_of(opener):
    table = tables._text_table("table", opener, {"pre", "post"})
    return [list(row.values()) for batch in table.batches(["pre", "post"]) for row in batch.to_pylist()]


def test_no_thread_of_arrows_runs_python():
    """One that does so while the interpreter shuts down aborts the process."""
    threads = set()

    class Watched(io.BytesIO):
        def read(self, *size):
            threads.add(threading.get_ident())
            return super().read(*size)

    def skip(row):
        threads.add(threading.get_ident())
        return "skip"

    with patch.object(tables, "_skip_if_empty", skip):
        assert rows_of(lambda: Watched(b"pre,post\n1,2\n# a note\n3,4")) == [["1", "2"], ["3", "4"]]
    assert threads == {threading.get_ident()}


CELLS = st.text('ab,"\né', min_size=1, max_size=4)


@settings(max_examples=60)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), max_size=12), st.sampled_from(["\n", "\r\n"]))
def test_blocks_cut_no_row_in_two(rows, line_end):
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows([["pre", "post"], *rows])
    text.write('5",6')  # a quotation mark within a cell opens nothing
    with patch.object(tables, "LONGEST_LINE", 25):
        assert rows_of(lambda: io.BytesIO(text.getvalue().encode())) == [*rows, ['5"', "6"]]


def test_a_quotation_mark_that_is_never_closed_is_named():
    with patch.object(tables, "LONGEST_LINE", 25), pytest.raises(InputError, match="never closed"):
        rows_of(lambda: io.BytesIO(b'pre,post\n1,"2\n' + b"3,4\n" * 30))
