"""The built-in starting points: GROUP/NAME.json beside this file."""

from dataclasses import dataclass
from pathlib import Path

from nightloop.errors import InputError, suggest


@dataclass(frozen=True)
class Anchor:
    name: str
    group: str
    path: Path


ANCHORS = {
    path.stem: Anchor(path.stem, path.parent.name, path)
    for path in sorted(Path(__file__).parent.glob("*/*.json"), key=lambda path: path.stem)
}


def setting_files(entry: str, folder: Path) -> list[Path]:
    """The files that `entry` names: an anchor, a group of anchors, `all`, or a path from `folder`."""
    name = entry.lower()
    if name in ANCHORS:
        return [ANCHORS[name].path]
    if group := [anchor.path for anchor in ANCHORS.values() if name in (anchor.group, "all")]:
        return group
    path = folder / Path(entry).expanduser()
    if path.is_file():
        return [path]
    if path.suffix:
        raise InputError(f"There is no file {path}. Check the path.")
    groups = sorted({anchor.group for anchor in ANCHORS.values()})
    raise InputError(f"{entry!r} is no anchor, group or setting file. {suggest(entry, [*ANCHORS, *groups])}")
