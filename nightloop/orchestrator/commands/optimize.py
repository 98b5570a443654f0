"""Setting up the search of `nightloop.api.optimize`: its loop.yaml, and its function in the code store."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from nightloop.config.loop_yaml import load_config
from nightloop.errors import InputError, NightloopError
from nightloop.runs.code.store import digest_of
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import CONFIG_NAME, Workspace
from nightloop.system.files import replacing
from nightloop.tasks.command.code import first_code
from nightloop.tasks.command.file_usage import FileUsage
from nightloop.tasks.fingerprint import require_same_task
from nightloop.tasks.python.interpreter_main import IN_A_TRIAL
from nightloop.tasks.python.stored_function import StoredFunction, innermost, pickle_function
from nightloop.tasks.registry import task_of

HEADER = "# Written by nightloop.api.optimize, anew at every call. To add a key, give it to that as `config`.\n"
CHANGES_NAMED = 4


def set_up(function: Callable[..., object], settings: Mapping[str, Any], folder: Path, project: Path) -> Workspace:
    """Write the search over a function into a folder, or check that it is the one that is there.

    `settings` is the content of its loop.yaml, but for what names the function. That runs in the folder `project`.
    """
    if IN_A_TRIAL in os.environ:
        raise InputError("A worker has come to `optimize` in your module. Put it under `if __name__ == '__main__':`.")
    if not callable(function):
        raise InputError(f"The first argument is a {type(function).__name__}. Give the function itself.")
    _require_no_other_search(folder)
    document = _plain(settings, where="")
    document["task"] |= {"kind": "python", "call": _name_of(function), "home": _path_to(project, start=folder)}

    draft = _checked(document, folder)
    if project == folder:
        folder.mkdir(parents=True, exist_ok=True)
    if draft.engine_running():
        raise NightloopError(f"The search in {folder} is running. Follow it with `open_search`, or stop it first.")
    record, pickled = pickle_function(function, draft.tree)
    kept = _function_to_keep(draft, record)
    document["task"]["pickled"] = kept or digest_of(record.to_bytes())
    if draft.config.budget.trials:
        document["budget"]["trials"] = draft.config.budget.trials + _trials_before_it_worked(draft)
    workspace = _checked(document, folder, against_the_ledger=True)

    workspace.create_storage()
    if not kept:
        workspace.store.put(pickled)
        workspace.store.put(record.to_bytes())
    with replacing(folder / CONFIG_NAME) as file:
        file.write_text(HEADER + _as_yaml(document), "utf-8")
    return workspace


def default_project(folder: Path) -> Path:
    """Return where a function runs: in the working folder, unless that holds all kinds of things."""
    working = Path.cwd()
    holds_everything = (Path.home(), Path(tempfile.gettempdir()), Path(working.anchor))
    return folder if working in map(Path.resolve, holds_everything) else working


def _require_no_other_search(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder, in which the search is kept.")
    path = folder / CONFIG_NAME
    if path.exists() and not getattr(load_config(path)[0].task, "pickled", None):
        raise InputError(f"{path} describes a search of your own, and is left as it is. Give another `folder`.")


def _function_to_keep(workspace: Workspace, record: StoredFunction) -> str | None:
    """Return the digest of the stored function, if it has scores. Raises InputError unless it is this one."""
    search = read_search(workspace, top=1)
    digest = search.metadata.fingerprint.get("task.pickled")
    if not (digest and task_of(workspace).is_committed(search.history)):
        return None
    earlier = StoredFunction.read(workspace.store, digest)
    changes = record.changes_since(earlier, workspace.tree, FileUsage.read(workspace.file_usage))
    if changes:
        raise InputError(
            f"The function is not the one that has scores in {workspace.root}: it differs in "
            f"{', '.join(changes[:CHANGES_NAMED])}. Give another `folder`, and this one as `history` to learn from it. "
            "`nightloop run` in this one carries on with the earlier function."
        )
    return digest


def _trials_before_it_worked(workspace: Workspace) -> int:
    """Return how many trials went to calls in which nothing scored. They must not use up those that are asked for."""
    history = read_search(workspace).history
    first = first_code(history)
    return first.attempt if first else history.finished


def _checked(document: dict[str, Any], folder: Path, against_the_ledger: bool = False) -> Workspace:
    """Return the workspace that the folder would be with this loop.yaml, which is not yet written there."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, CONFIG_NAME)
        draft.write_text(_as_yaml(document), "utf-8")
        try:
            workspace = Workspace(folder, config=draft)
            if against_the_ledger:
                search = read_search(workspace, top=1)
                require_same_task(workspace, search.history, search.metadata)
        except InputError as error:  # the caller wrote no file, so its lines would mean nothing
            message = re.sub(rf"^{re.escape(str(draft))}:\d+: (task\.)?", "", str(error))
            raise InputError(message.replace("with a new `name`", "in another `folder`")) from None
    return workspace


def _name_of(function: Callable[..., object]) -> str:
    inner = innermost(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    return f"__main__:{name if name.isidentifier() else 'function'}"


def _path_to(project: Path, start: Path) -> str:
    """Return a relative path if there is one, so that the two folders can be moved together."""
    if not (project.is_dir() or project == start):
        raise InputError(f"project: there is no folder {project}.")
    if project.anchor != start.anchor:
        return project.as_posix()
    return Path(os.path.relpath(project, start)).as_posix()


def _plain(value: Any, where: str) -> Any:
    """Return a value as the lists, dicts, numbers and texts that loop.yaml can hold."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain_entry(entry, f"{where}.{key}".lstrip(".")) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(member, where) for member in value]
    if value is None or type(value) in (str, bool, int, float):
        return value
    raise InputError(f"{where}: a {type(value).__name__} cannot be stored. Give its name, and look that up as you run.")


def _plain_entry(value: Any, where: str) -> Any:
    """Do what `_plain` does, for a value that may be a parameter's whole entry in `space`."""
    is_a_pair_of_numbers = isinstance(value, tuple) and [isinstance(end, int | float) for end in value] == [True, True]
    if is_a_pair_of_numbers and where.startswith("space."):
        low, high = value
        raise InputError(
            f"{where}: write {{'low': {low}, 'high': {high}}} for a range, or [{low}, {high}] for two values."
        )
    if type(value).__module__ == "optuna.distributions":
        fields = {"values" if name == "choices" else name: field for name, field in vars(value).items()}
        value = {name: field for name, field in fields.items() if field is not None}
    return _plain(value, where)


class _Dumper(yaml.SafeDumper):
    """Quotes every text that is a value, so that `space` cannot take "1" or "null" for anything else."""

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style)
        for key, _ in node.value:
            key.style = None
        return node

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _as_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)
