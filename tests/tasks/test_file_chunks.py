"""What a trial wrote on a cluster's node arrives whole, and only in that trial's own places."""

from types import SimpleNamespace

import pytest

from nightloop.errors import NightloopError
from nightloop.tasks import file_chunks
from nightloop.tasks.command import runner
from nightloop.tasks.file_chunks import FileChunk


def places_in(top):
    folder = top / "7"
    log = top / "7.log"
    return SimpleNamespace(folder=folder, log=log, output_paths=[folder, log, top / "7.json"])


def files_in(top):
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("most_bytes", "left_behind"), [(25, set()), (24, {"7/deep/large"})])
def test_the_smallest_files_come_back_and_the_rest_stay(tmp_path, monkeypatch, most_bytes, left_behind):
    monkeypatch.setattr(file_chunks, "CHUNK_BYTES", 4)
    monkeypatch.setattr(runner, "MOST_BYTES_SENT", most_bytes)
    node = tmp_path / "node"
    written = {"7.json": b"{}", "7/empty": b"", "7/exact": b"12345678", "7/deep/large": b"seventeen bytes!!"}
    for name, content in (written | {"7.log": b"loss: 1\n"}).items():
        (node / name).parent.mkdir(parents=True, exist_ok=True)
        (node / name).write_bytes(content)

    for chunk in runner.send_back(places_in(node)):
        chunk.write_to(places_in(tmp_path / "here").output_paths)

    arrived = files_in(tmp_path / "here")
    log = arrived.pop("7.log")
    assert arrived == {name: content for name, content in written.items() if name not in left_behind}
    assert set(files_in(node)) == left_behind
    assert log.startswith(b"loss: 1\n")
    assert (b"too large to send back" in log) == bool(left_behind)


@pytest.mark.parametrize("name", ["8.log", "7/../8/model", "../7/model"])
def test_a_chunk_of_another_trials_file_is_refused(tmp_path, name):
    with pytest.raises(NightloopError, match="no file of this trial"):
        FileChunk(name=name, offset=0, content=b"x").write_to([tmp_path / "trials" / "7"])
    assert files_in(tmp_path) == {}
