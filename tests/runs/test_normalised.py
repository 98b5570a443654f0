"""The cache of normalised digests changes no snapshot's id."""

import pytest

from nightloop.runs.code import normalised
from nightloop.runs.code.store import Store, normalised_source
from nightloop.runs.code.tree import Tree


@pytest.fixture
def tree(tmp_path):
    for name, text in {"a.py": "x = 1  # one", "b.py": "y = 2", "broken.py": "def", "a.txt": "x = 1  # one"}.items():
        (tmp_path / name).write_text(text)
    return Tree(tmp_path, tmp_path / "runs", home=tmp_path)


def stores(tree):
    folder = tree.storage / ".code"
    return Store(folder), Store(folder, normalised=tree.storage / ".cache" / "normalised.json")


def test_a_later_snapshot_parses_only_the_files_that_changed(tree, monkeypatch):
    plain, caching = stores(tree)
    first = tree.snapshot(caching, 0)
    assert first == tree.snapshot(plain, 0)

    (tree.root / "b.py").write_text("y = 3")
    expected = tree.snapshot(plain, 0)
    parsed = []
    monkeypatch.setattr(normalised, "normalised_source", lambda text: parsed.append(text) or normalised_source(text))
    assert tree.snapshot(caching, 0) == expected
    assert expected.id != first.id
    assert parsed == [b"y = 3"]


@pytest.mark.parametrize("content", ["", "[1]", "\0\0", '{"another Python": {}}'])
def test_a_cache_that_is_damaged_or_another_pythons_is_passed_over(tree, content):
    plain, caching = stores(tree)
    caching.normalised.parent.mkdir(parents=True)
    caching.normalised.write_text(content)
    assert tree.snapshot(caching, 0) == tree.snapshot(plain, 0)
