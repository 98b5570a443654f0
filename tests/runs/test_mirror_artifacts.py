from nightloop.runs.mirror import artifacts
from nightloop.runs.mirror.artifacts import read_artifacts
from nightloop.runs.secrets import Mask


def test_no_secret_is_copied_and_other_bytes_stay_as_they_are(tmp_path):
    (tmp_path / "config.json").write_bytes(b'{"api_key": "k3y-one-12345678", "note": "hunter2"}')
    (tmp_path / "identity").write_bytes(b"-----BEGIN OPENSSH PRIVATE KEY-----")
    (tmp_path / "plot.png").write_bytes(b"\x89PNG\r\n")
    assert read_artifacts(tmp_path, Mask(["hunter2"])) == {
        "config.json": b'{"api_key": "[masked]", "note": "[masked]"}',
        "plot.png": b"\x89PNG\r\n",
    }


def test_a_runs_files_are_bounded_in_size_and_in_number(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "MOST_BYTES", 10)
    monkeypatch.setattr(artifacts, "MOST_FILES", 3)
    for name, size in {"a": 6, "b": 6, "c": 1, "d": 1, "e": 1}.items():
        (tmp_path / name).write_bytes(b"x" * size)
    assert list(read_artifacts(tmp_path, Mask())) == ["a", "c", "d"]
