"""The user's working tree, and snapshots of the code in it."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from stat import S_IXUSR

from nightloop.errors import InputError
from nightloop.runs.code.names import expand_pattern
from nightloop.runs.code.normalised import normalised_digests
from nightloop.runs.code.store import Code, Entry, Files, Store, digest_of
from nightloop.runs.code.survey import Survey, take_survey

# The limits of one snapshot.
MOST_FILES = 20_000
MOST_BYTES = 2**29
STORING_THREADS = 16
"""New files are stored from many threads, since each waits for the disk, which can serve many at once."""
_ID_DIGITS = 12


@dataclass(frozen=True)
class Tree:
    """The folder that holds a project's code and data."""

    root: Path
    storage: Path
    """The folder where nightloop keeps its searches."""
    home: Path
    """The folder where a trial starts. Unless `task.home` names another, it is that of loop.yaml."""
    config: Path | None = None
    """The path of loop.yaml, which is no part of any candidate."""
    inputs: tuple[str, ...] = ()
    """The patterns of `task.inputs`. What they match is data, unless it is a program."""

    @property
    def origin(self) -> Path:
        """The project's path on the engine's machine."""
        return self.root

    def name_of(self, path: Path) -> str | None:
        """Return the name of a path that is full or starts at `home`, or None if it lies outside the tree."""
        path = self._full_path(path)
        if not path.is_relative_to(self.root):
            return None
        return path.relative_to(self.root).as_posix()

    def names_of(self, paths: Iterable[str]) -> frozenset[str]:
        """Return the names of those paths, as loop.yaml writes them, that lie in the tree."""
        names = (self.name_of(Path(path)) for path in paths)
        return frozenset(name for name in names if name)

    def matching(self, patterns: Iterable[str]) -> frozenset[str]:
        """Return the files and folders that some patterns match: by name in the tree, and by full path outside it."""
        names = set()
        for pattern in map(os.path.expanduser, patterns):
            for match in map(Path, expand_pattern(pattern, self.home)):
                names.add(self.name_of(match) or self._full_path(match).as_posix())
        return frozenset(names)

    def survey(self) -> Survey:
        """Sort the files that it holds now into code and data."""
        return take_survey(
            self.root,
            config=self.name_of(self.config) if self.config else None,
            storage=self.name_of(self.storage),
            inputs=self.matching(self.inputs),
        )

    def code(self) -> dict[str, Path]:
        """Return the paths of its code, by name. Raises InputError if there is too much for a snapshot."""
        sizes = self.survey().code
        if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
            raise InputError(
                f"{self.root} has more code than a snapshot takes: {MOST_FILES:,} files, {MOST_BYTES // 2**20} MiB. "
                "Have git ignore the data, list it in task.inputs, or name a smaller folder in task.root."
            )
        return {name: self.root / name for name in sizes}

    def snapshot(self, store: Store, attempt: int) -> Code:
        """Put its code, as it is now, in the store."""
        paths = dict(sorted(self.code().items()))
        files = _store_all(paths, store)
        return Code(id=_id_of(files, attempt, store), snapshot=store.put_table(files), attempt=attempt)

    def state(self) -> list[Path]:
        """Return what nightloop keeps in the storage folder, or that folder itself if nothing else is in it.

        Other programs write to a `runs/` too, and their files are data.
        """
        entries = list(self.storage.iterdir()) if self.storage.is_dir() else []
        ours = [path for path in entries if _is_state(path)]
        if len(ours) == len(entries):
            return [self.storage]
        return ours

    def _full_path(self, path: Path) -> Path:
        return Path(os.path.normpath(self.home / path))


@dataclass(frozen=True, kw_only=True)
class DataTree(Tree):
    """The tree on a cluster's node, which holds only the data that were sent there."""

    sent_from: Path

    @property
    def origin(self) -> Path:
        return self.sent_from

    def survey(self) -> Survey:
        return Survey(data=[path.name for path in self.root.iterdir()])


def edited_snapshot(store: Store, code: Code, contents: Mapping[str, bytes]) -> Code:
    """Store a snapshot with new contents for some of its files. It gets the id that such a working tree would."""
    files = dict(sorted(store.files(code).items()))
    for name, content in contents.items():
        files[name] = Entry(store.put(content), files[name].kind)
    return Code(id=_id_of(files, code.attempt, store), snapshot=store.put_table(files), attempt=code.attempt)


def read_entry(path: Path) -> tuple[bytes, Entry]:
    """Return the content of a file or link, and the entry that a snapshot would have for it."""
    if path.is_symlink():
        target = os.fsencode(path.readlink())
        return target, Entry(digest_of(target), "link")
    content = path.read_bytes()
    is_executable = path.stat().st_mode & S_IXUSR
    if is_executable:
        return content, Entry(digest_of(content), "program")
    return content, Entry(digest_of(content), "file")


def _store_all(paths: dict[str, Path], store: Store) -> dict[str, Entry]:
    """Put some files in the store, and return their entries in the same order."""
    first_with_digest: dict[str, Path] = {}

    def store_file(path: Path) -> Entry:
        content, entry = read_entry(path)
        # Of equal files only one is written, since on Windows two threads cannot write one file at once.
        is_first = first_with_digest.setdefault(entry.digest, path) is path
        if is_first:
            store.put(content)
        return entry

    with ThreadPoolExecutor(STORING_THREADS) as pool:
        entries = pool.map(store_file, paths.values())
        return dict(zip(paths, entries, strict=True))


def _id_of(files: Files, attempt: int, store: Store) -> str:
    """Return the id of a snapshot. Ledgers hold these ids, so the text that is hashed must never change."""
    python_files = {name: entry.digest for name, entry in files.items() if name.endswith(".py")}
    normalised = normalised_digests(python_files.values(), store)
    rows = [
        (name, normalised[entry.digest] if name in python_files else entry.digest, entry.kind)
        for name, entry in files.items()
    ]
    return digest_of(repr((rows, attempt)).encode())[:_ID_DIGITS]


def _is_state(path: Path) -> bool:
    """Return whether an entry of the storage folder is ours: a file that searches share, or a search's folder."""
    if path.name in (".code", ".cache", ".gitignore") or path.name.removeprefix(".").startswith("mlflow.db"):
        return True
    return any(os.path.lexists(path / sign) for sign in ("ledger.db", "engine.lock"))
