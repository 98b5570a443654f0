"""Our own layout of long tables, against Rich's."""

import random

import pytest

from nightloop.cli import output

HEADERS = [">trial", "name", ">score", "edit or reason"]
WORDS = ["a", "lr 0.01 -> 0.02;", "模型", "[bold]", "x" * 130, "two\nlines", "d_model"]


@pytest.mark.parametrize("width", [80, 120, 400])
def test_a_table_with_notes_is_laid_out_as_rich_does(width, capsys, monkeypatch):
    monkeypatch.setattr(output.console, "_width", width)
    rng = random.Random(width)
    rows = [
        [10**number, rng.choice(WORDS[:4]), rng.choice([None, 1.5]), " ".join(rng.choices(WORDS, k=number))]
        for number in range(9)
    ]
    output.print_table(HEADERS, rows)
    expected = capsys.readouterr().out
    output.print_table_with_notes(HEADERS, rows)
    assert capsys.readouterr().out == expected


def test_without_room_each_note_stands_under_its_row(capsys, monkeypatch):
    monkeypatch.setattr(output.console, "_width", 30)
    output.print_table_with_notes(HEADERS, [[1, "llama", 1.5, "a note that is too long for one line"], [2, "b", 2, ""]])
    assert capsys.readouterr().out.splitlines() == [
        "trial  name   score",
        "    1  llama    1.5",
        "    a note that is too long",
        "    for one line",
        "    2  b          2",
    ]
