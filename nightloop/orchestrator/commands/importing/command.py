"""Importing the trials of a file or a search. What is imported is only ever read."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import Params
from nightloop.errors import InputError, suggest
from nightloop.orchestrator.commands.importing.columns import possible_headers
from nightloop.orchestrator.commands.importing.conversion import Choice, Conversion, param_columns
from nightloop.orchestrator.commands.importing.other_search import ledger_in, read_ledger
from nightloop.orchestrator.commands.importing.source import Source
from nightloop.orchestrator.commands.importing.table import read_table
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.workspace import CONFIG_NAME, Workspace

SQLITE_URL = "sqlite:///"
NAMES_LISTED = 10
_SQLITE_HEADER = b"SQLite format 3\0"
_JOURNAL_HEADER = b'{"op_code"'


@dataclass(frozen=True, kw_only=True)
class Imported:
    """What an import did. Its fields are the keys of `import --json`."""

    source: str
    score: str
    """The source's name for what was taken as the score."""
    imported: int
    """How many trials are new to the search."""
    known: int
    """How many it had imported before."""
    failed: int
    """How many of those two had failed."""
    left_out: dict[str, int]
    """How many others the source has, by the reason."""
    assumed: Params
    """The parameters that the source lacks, each with the value that its trials are taken to have had."""
    ignored: list[str]
    """The parameters that varied in the source, and that the space lacks."""

    @property
    def summary(self) -> str:
        """The same, in a few sentences."""
        trials = "1 trial" if self.imported == 1 else f"{self.imported:,} trials"
        lines = [f"Imported {trials} from {self.source}, with {self.score} as the score."]
        if self.known:
            lines.append(f"The search had {self.known:,} of them already.")
        if self.failed and self.imported:
            lines.append(f"Counted as failed: {self.failed:,}.")
        if self.left_out:
            lines.append(f"Left out: {_counted(self.left_out)}.")
        if self.assumed:
            values = ", ".join(f"{name} {value}" for name, value in self.assumed.items())
            lines.append(f"Not in the source, and so taken to be as at the start: {values}.")
        if self.ignored:
            lines.append(f"Not in `space`, and so ignored: {', '.join(self.ignored[:NAMES_LISTED])}.")
        return "\n".join(lines)


def import_trials(workspace: Workspace, path: str, start: Path, choice: Choice) -> Imported:
    """Add the trials at a path, which is relative to `start`, to those that guide the search's proposers."""
    config = workspace.config
    if not config.space:
        raise InputError(f"This search has no parameters for other trials to guide. Add a `space` to {CONFIG_NAME}.")
    for name in choice.renamed:
        if name not in config.space:
            raise InputError(f"There is no parameter {name[:80]} in `space`. {suggest(name, config.space)}")
    source = _read(_file_at(path, start, workspace), config, choice)
    if not (source.records or source.left_out):
        raise InputError(f"{source.name} has no trials.")
    conversion = Conversion(source, config, choice)
    if not conversion.trials:
        raise InputError(f"No trial of {source.name} can be imported: {_counted(conversion.left_out)}.")

    workspace.create_storage()
    with open_ledger(workspace.ledger, create=True) as ledger:
        added = ledger.add_imported(conversion.trials)
    return Imported(
        source=source.name,
        score=conversion.score_column.removeprefix("metrics."),
        imported=added,
        known=len(conversion.trials) - added,
        failed=len([trial for trial in conversion.trials if trial.score is None]),
        left_out=dict(conversion.left_out),
        assumed=conversion.assumed,
        ignored=conversion.ignored,
    )


def _file_at(given: str, start: Path, workspace: Workspace) -> Path:
    """Return the file that holds the trials. Of a search, that is its ledger."""
    if "://" in given and not given.startswith(SQLITE_URL):
        raise InputError("Only a file can be imported. Export the trials from that server as CSV.")
    path = start / Path(given.removeprefix(SQLITE_URL)).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.name == CONFIG_NAME:
        path = path.parent
    if path.is_dir():
        path = ledger_in(path)
    if path.resolve() == workspace.ledger.resolve():
        raise InputError("That is this very search, whose trials guide it already.")
    return path.resolve()


def _read(path: Path, config: Config, choice: Choice) -> Source:
    with path.open("rb") as file:
        header = file.read(len(_SQLITE_HEADER))
    is_journal = header.startswith(_JOURNAL_HEADER)
    if header != _SQLITE_HEADER and not is_journal:
        _refuse_a_study(choice, path)
        params = [*config.space, *choice.renamed.values()]
        return read_table(path, possible_headers(params, [choice.metric or config.objective.metric]))

    with tempfile.TemporaryDirectory() as folder:
        copy = _copied(path, Path(folder))
        tables = set() if is_journal else _tables_of(copy)
        if "facts" in tables:
            _refuse_a_study(choice, path)
            return read_ledger(copy, name=f"the search {path.parent.name}")
        if not (is_journal or "studies" in tables):
            raise InputError(f"{path} is a database of neither Optuna nor nightloop. Export its trials as CSV.")
        from nightloop.orchestrator.commands.importing.optuna_study import read_study  # Optuna is slow to load

        return read_study(copy, is_journal, choice.study, fits=lambda study: bool(param_columns(study, config, choice)))


def _refuse_a_study(choice: Choice, path: Path) -> None:
    if choice.study is not None:
        raise InputError(f"{path} is not Optuna's storage, so it has no studies. Leave --study out.")


def _copied(path: Path, folder: Path) -> Path:
    """Copy a file, with what SQLite keeps beside it. Even reading a database may write there."""
    for suffix in ("", "-wal", "-journal"):
        part = path.with_name(path.name + suffix)
        if part.exists():
            shutil.copyfile(part, folder / part.name)
    return folder / path.name


def _tables_of(database: Path) -> set[str]:
    try:
        with closing(sqlite3.connect(database)) as connection:
            return {name for [name] in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot read {database.name}: {error}.") from None


def _counted(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
