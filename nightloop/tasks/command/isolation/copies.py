"""A project view made of private copies, for where there is no overlay. Only what `task.inputs` lists is shared."""

import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from nightloop.runs.code.git import git
from nightloop.runs.code.names import TOOL_FILES, folder_of, is_environment, is_within
from nightloop.runs.code.protect import stamp_of
from nightloop.runs.code.tree import Tree
from nightloop.system.files import clone
from nightloop.system.links import is_junction, make_link
from nightloop.tasks.command.inventory import end_outside
from nightloop.tasks.command.isolation.editable_installs import editable_folders, guessed_editable_folders
from nightloop.tasks.command.isolation.full_paths import PathRedirector, refuse_full_paths
from nightloop.tasks.command.isolation.layer import CACHED_LAYERS, Layer
from nightloop.tasks.command.isolation.mounting import copy_folder_mode
from nightloop.tasks.command.isolation.project_view import Launch, ProjectInfo, ProjectViewError
from nightloop.tasks.command.isolation.scripts import text_of
from nightloop.tasks.command.isolation.stamps import stamps_under
from nightloop.tasks.command.libraries import library_folders

WATCHED_FILES = 20_000
"""How many files of each shared input are checked for writes after a trial."""
LINKED_FILES = 1000
"""A shared folder with no more than this is linked file by file, so that what a trial adds to it stays private."""
_INSTALL_RECORDS = ("*.pth", "*.egg-link", "_*.py", "*.dist-info/direct_url.json")
"""The files in a library folder in which an editable install records where the project is."""
_log = logging.getLogger(__name__)

_Stamps = dict[Path, str | None]
"""The stamps of some files, by which a later write to one is noticed."""


class CopyView:
    """A copy of the project in a scratch folder. See `ProjectView` for what the public methods do."""

    def __init__(self, tree: Tree, layer: Layer, project_info: ProjectInfo, scratch: Path) -> None:
        self._tree = tree
        self._layer = layer
        self._project_info = project_info
        self._scratch = scratch
        self._state = set(tree.state())
        self._outside_inputs = sorted(Path(name) for name in project_info.inputs if Path(name).is_absolute())

        # The copy lies so deep that a relative path to an input, such as ../data, stays within the scratch folder.
        on_same_drive = [path for path in self._outside_inputs if path.anchor == tree.root.anchor]
        self._common_folder = Path(os.path.commonpath([tree.root.parent, *on_same_drive]))
        """The user's folder that the scratch folder stands for."""
        self._root = scratch / tree.root.relative_to(self._common_folder)
        self.home = self._root / tree.home.relative_to(tree.root)

        self._copies = {tree.root: self._root}
        """Where the tree is copied to, and each thing outside it that a link leads to."""
        self._redirector = PathRedirector(self._copies)
        self._hidden: Collection[str] = ()
        self._placed: _Stamps = {}
        """The files that we put in the copy, as they were before the command ran."""
        self._shared: dict[Path, _Stamps] = {}
        """For each shared input, the user's files in it, as they were before the command ran."""
        self._copied_environments: list[Path] = []
        self._pending_links: dict[Path, Path] = {}
        """The links that are still to be made, with their ends."""

    def open(self, hidden: Collection[str]) -> None:
        self._hidden = hidden
        links = tuple(self._project_info.links.items())
        _refuse_full_paths_in(self._layer, self._tree.origin, links, self._project_info.inputs)
        survey = self._tree.survey()
        self.home.mkdir(parents=True)

        self._add_code()
        for name in survey.data:
            if not is_within(name, self._layer.files):
                self._add_data(name, self._tree.root / name)
        for link, end in self._pending_links.items():  # only now, since Windows cannot link to what is not there
            self._place_link(end, link)
        for source in self._outside_inputs:
            self._share_outside_input(source)
        for name in survey.repositories:
            _make_private_repository((self._tree.root / name).parent, (self._root / name).parent)

        self._redirector = PathRedirector(self._copies)  # links have added to them
        for environment in self._copied_environments:
            self._relocate_environment(environment)
        for name in survey.secrets:  # a .env may name folders as well
            self._redirect_file(self._root / name)

    def redirect(self, text: str) -> str:
        return self._redirector.redirect(text)

    def launch(self, words: list[str], environment: dict[str, str]) -> Launch:
        # The scratch folder may lie in the user's repository, which git must not find from the copy.
        environment = environment | {"GIT_CEILING_DIRECTORIES": str(self._root.parent)}
        folders = self._import_folders(words)
        if folders:
            entries = [environment.get("PYTHONPATH"), *map(str, folders)]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))

        shares_environment = any(is_environment(str(path)) for path in self._shared)
        if shares_environment:
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        if shares_environment or "UV_PROJECT_ENVIRONMENT" in environment:
            environment["UV_NO_SYNC"] = "1"  # or uv would point that environment at this copy
        return Launch(command=words, environment=environment, folder=self.home)

    def close(self) -> None:
        for shared, before in self._shared.items():
            now = _stamps_of_input(shared)
            changed = [path for path, _ in before.items() ^ now.items()]
            if changed:
                raise ProjectViewError(
                    f"{min(changed)} changed while it ran. Trials share task.inputs, and may only read it"
                )

    def locate(self, path: Path) -> Path | None:
        return path if path.exists() else None

    def shields(self, path: Path) -> bool:
        copy = self._redirector.copy_of(path) or self._redirector.copy_of(path.resolve())
        return copy is not None and copy.resolve().is_relative_to(self._root)

    def stamps(self) -> dict[Path, str]:
        return stamps_under(self._root)

    def written(self) -> dict[str, Path]:
        written = {}
        for path in _files_under(self._root, skip_environments=True):
            if path not in self._placed or self._placed[path] != _stamp_unless_link(path):
                written[path.relative_to(self._root).as_posix()] = path
        return written

    def _import_folders(self, words: list[str]) -> list[Path]:
        """Return the folders of the copy that have to be on `PYTHONPATH`, to override editable installs."""
        libraries = self._project_info.libraries
        # On Windows, a copied environment's launchers, such as torchrun.exe, still start the original's Python.
        if sys.platform != "win32":
            libraries = [library for library in libraries if not self.shields(library)]
        origin = self._tree.origin
        folders = [self._root / folder.relative_to(origin) for folder in editable_folders(libraries, origin)]
        return folders + guessed_editable_folders(words, self._root, self.home)

    def _add_code(self) -> None:
        """Copy the candidate's snapshot, less what is hidden."""
        layer = self._layer
        for folder in {folder_of(name) for name in layer.files}:
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        for name in layer.files:
            if name not in layer.links and not is_within(name, self._hidden):
                self._copy_file(layer.folder / name, self._root / name)
        for name in self._hidden:  # a hidden folder was made above, and is empty
            shutil.rmtree(self._root / name, ignore_errors=True)
        for name, text in layer.links.items():
            self._add_link(name, (self._tree.root / name).parent / text)

    def _add_data(self, name: str, source: Path) -> None:
        """Make the user's file, link or folder at `source` appear in the copy under a name."""
        target = self._root / name
        if is_within(name, self._hidden) or source in self._state or target in self._placed:
            return
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_within(name, self._project_info.inputs) and not target.exists():
                self._share_input(source, target)
            elif source.is_symlink() and not target.exists():
                self._add_link(name, source.parent / source.readlink())
            elif source.is_dir() and is_environment(str(source)):
                shutil.copytree(source, target, symlinks=True, copy_function=_clone_by_name, dirs_exist_ok=True)
                self._copied_environments.append(target)
            elif source.is_dir():
                target.mkdir(exist_ok=True)
                for inner in source.iterdir():
                    if inner.name not in TOOL_FILES:
                        self._add_data(f"{name}/{inner.name}", inner)
                copy_folder_mode(source, target)
            elif source.is_file() and not target.exists():
                self._copy_file(source, target)
        except (FileNotFoundError, PermissionError) as error:  # the user is at work in there, or it is closed to us
            _log.debug("%s is left out of a trial's copy: %s", source, error)

    def _add_link(self, name: str, end: Path) -> None:
        """Add a link. One that stays in the project leads to the trial's copy. Any other becomes a copy of its end."""
        target = self._root / name
        if is_within(name, self._hidden):
            return
        target.parent.mkdir(parents=True, exist_ok=True)

        copy_of = self._redirector.copy_of
        copied_end = copy_of(Path(os.path.normpath(end))) or copy_of(Path(os.path.realpath(end)))
        if copied_end:
            self._pending_links[target] = copied_end
            return
        outside = end_outside(end, self._tree.root)
        if outside is None:  # it leads to one of the system's files, such as /dev/null
            self._pending_links[target] = end
        elif outside.exists():
            if not is_within(name, self._project_info.inputs):
                self._copies[outside] = target
            self._add_data(name, outside)

    def _copy_file(self, source: Path, target: Path) -> None:
        clone(source, target)
        self._placed[target] = _stamp_unless_link(target)

    def _share_input(self, source: Path, target: Path) -> None:
        """Link to an input in the tree, file by file if it is a small folder, and note the state of its files."""
        stamps = _stamps_of_input(source)
        self._shared[source] = stamps
        is_small_folder = source.is_dir() and len(stamps) <= LINKED_FILES and not is_environment(str(source))
        if is_small_folder and sys.platform != "win32":  # Windows cannot link to a file on another drive
            for folder, _, _ in os.walk(source):
                (target / Path(folder).relative_to(source)).mkdir()
            for path in stamps:
                self._place_link(path, target / path.relative_to(source))
        else:
            self._place_link(source, target)

    def _share_outside_input(self, source: Path) -> None:
        """Note the state of an input outside the tree, and make a relative path from the copy lead to it."""
        self._shared[source] = _stamps_of_input(source)
        if source.is_relative_to(self._common_folder) and not self._tree.root.is_relative_to(source):
            link = self._scratch / source.relative_to(self._common_folder)
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                make_link(source, link)

    def _place_link(self, end: Path, link: Path) -> None:
        make_link(end, link)
        # Where Windows can make no junction, a folder becomes a tree of hard links.
        is_tree_of_links = link.is_dir() and not link.is_symlink() and not is_junction(link)
        placed = _files_under(link) if is_tree_of_links else [link]
        for path in placed:
            self._placed[path] = _stamp_unless_link(path)

    def _relocate_environment(self, environment: Path) -> None:
        """Redirect a copied environment's scripts and editable installs, which spell out where things are."""
        files = [*environment.glob("bin/*"), *environment.glob("Scripts/*")]
        for library in library_folders((), [environment]):
            if library.is_relative_to(self._root):
                for pattern in _INSTALL_RECORDS:
                    files += library.glob(pattern)
        for file in files:
            self._redirect_file(file)

    def _redirect_file(self, file: Path) -> None:
        """Make the full paths in a text file lead into the copy, unless the file is shared with the user."""
        text = text_of(file)
        if not text:
            return
        is_private = file.resolve().is_relative_to(self._root) and file.stat().st_nlink == 1
        if not is_private:
            return
        redirected = self.redirect(text)
        if redirected != text:
            mode = file.stat().st_mode
            file.chmod(0o600)
            file.write_bytes(redirected.encode())
            file.chmod(mode)
            self._placed[file] = _stamp_unless_link(file)


@lru_cache(maxsize=CACHED_LAYERS)
def _refuse_full_paths_in(
    layer: Layer, root: Path, links: tuple[tuple[str, Path], ...], inputs: frozenset[str]
) -> None:
    """Refuse a snapshot that spells out a path into the project. One that has passed is not read again."""
    files = {name: layer.folder / name for name in layer.files}
    refuse_full_paths(files, root, dict(links), inputs)


def _clone_by_name(source: str, target: str) -> None:
    clone(Path(source), Path(target))


def _make_private_repository(live: Path, copy: Path) -> None:
    """Give a copied folder a git repository of its own, which only reads the objects of the user's."""
    if not copy.is_dir():
        return
    if git(copy, "clone", "--quiet", "--shared", "--bare", str(live), ".git") is None:
        _log.debug("git could not clone %s, so a trial's copy of it has no repository.", live)
        return
    git(copy, "--git-dir=.git", "config", "core.bare", "false")
    git(copy, "--git-dir=.git", "config", "--remove-section", "remote.origin")
    git(copy, "--git-dir=.git", "read-tree", "HEAD")


def _stamp_unless_link(path: Path) -> str | None:
    return None if path.is_symlink() else _stamp(path)


def _stamp(path: Path) -> str | None:
    """Return a text that changes when the file at a path, or at the end of a link, is written to."""
    if sys.platform != "win32":
        return stamp_of(path)
    try:
        status = path.stat()
    except OSError:
        return None
    # Each trial's hard link moves a file's change time, so that is left out.
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _stamps_of_input(shared: Path) -> _Stamps:
    if not shared.is_dir():
        return {shared: _stamp(shared)}
    return {path: _stamp(path) for path in islice(_files_under(shared), WATCHED_FILES)}


def _files_under(folder: Path, skip_environments: bool = False) -> Iterator[Path]:
    """Yield the files and links in a folder and below it, in order. No link or junction is followed."""
    try:
        for path in sorted(folder.iterdir()):
            if path.name in TOOL_FILES:
                continue
            if path.is_symlink() or path.is_file():
                yield path
                continue
            is_skipped = is_junction(path) or (skip_environments and is_environment(str(path)))
            if not is_skipped:
                yield from _files_under(path, skip_environments)
    except OSError as error:
        _log.debug("%s could not be listed: %s", folder, error)
