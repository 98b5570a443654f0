"""Converting a Weights & Biases sweep file into a loop.yaml."""

import json
import re
import sys
import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nightloop.config.loop_yaml import load_config
from nightloop.config.wandb.command import PROGRAM, read_command
from nightloop.config.wandb.parameters import Parameters
from nightloop.config.wandb.sweep_file import SweepFile, sent_value
from nightloop.config.yaml_file import typed
from nightloop.errors import InputError

STRATEGIES = {"grid": "grid", "random": "random", "bayes": "auto"}
DIRECTIONS = {
    **dict.fromkeys(["minimize", "minimise", "min"], "minimize"),
    **dict.fromkeys(["maximize", "maximise", "max"], "maximize"),
}
LONGEST_NAME = 64
LINE_LENGTH = 100
"""A mapping that would make a longer line is written as a block."""


@dataclass(frozen=True)
class Conversion:
    """The text of a loop.yaml, with notes on what could not be carried over exactly."""

    text: str
    notes: list[str]
    blanks: list[str]
    """The keys that the user has to fill in. With any, the file is a draft."""


@dataclass(frozen=True)
class _Blank:
    """A value that the sweep does not state."""

    wanted: str
    example: Any


def convert(path: Path) -> Conversion:
    """Converts a sweep file, or says what is wrong with it. Nothing is written."""
    file = SweepFile(path)
    sections = _sections(file)
    blanks = {key: value for key, value in sections["task"].items() if isinstance(value, _Blank)}
    examples = {key: blank.example for key, blank in blanks.items()}
    _require_valid(path, sections | {"task": sections["task"] | examples})
    notes = [_one_line(note) for note in dict.fromkeys(file.notes)]
    comments = "".join(f"# {note}\n" for note in notes)
    return Conversion(text=comments + _document(sections), notes=notes, blanks=[f"task.{key}" for key in blanks])


def _sections(file: SweepFile) -> dict[str, Any]:
    sweep = file.content
    parameters = Parameters(file)
    command = read_command(file)
    metric = _metric(file)
    _note_seeds(file, parameters.seeds)
    method = file.word(sweep.get("method") or "bayes", ("method",), list(STRATEGIES))
    search: dict[str, object] = {"strategy": STRATEGIES[method]}
    if sweep.get("early_terminate"):
        search["prune"] = True
        file.notes.append("`early_terminate` became `search.prune`, which chooses its own checkpoints.")
    task = {
        "kind": "command",
        "run": _run(command.words),
        "metric": _metric_name(file, metric),
        "direction": _direction(file, metric),
        "wandb": parameters.layout or True,
        "env": command.variables or None,
    }
    return {
        "name": _search_name(sweep.get("name")),
        "goal": str(sweep["description"]).strip() if sweep.get("description") else None,
        "target": sent_value(metric.get("target")),
        "task": task,
        "budget": {"trials": sent_value(sweep["run_cap"])} if sweep.get("run_cap") else None,
        "space": parameters.space or None,
        "search": search,
    }


def _run(words: list[str]) -> list[str] | _Blank:
    if not any(PROGRAM in word for word in words):
        return words
    return _Blank("the command", example=[word.replace(PROGRAM, "train.py") for word in words])


def _metric(file: SweepFile) -> dict[str, Any]:
    """Returns the sweep's metric as a mapping, which may be empty."""
    written = file.content.get("metric") or file.content.get("metrics") or {}
    if isinstance(written, list):
        if len(written) > 1:
            file.notes.append("A search ranks by one metric, and the sweep has several. The first is taken.")
        written = written[0]
    return written if isinstance(written, dict) else {"name": written}


def _metric_name(file: SweepFile, metric: dict[str, Any]) -> str | _Blank:
    name = metric.get("name")
    if isinstance(name, list | dict):
        raise file.error(("metric", "name"), "not one name. Write the name that the script gives to wandb.log.")
    if name is None or name == "":
        return _Blank("the name that the script logs or prints", example="val_loss")
    return str(name)


def _direction(file: SweepFile, metric: dict[str, Any]) -> str:
    if not metric.get("goal"):
        file.notes.append("The sweep has no `goal`, so lower is better. If higher is, set task.direction to maximize.")
        return "minimize"
    return DIRECTIONS[file.word(metric["goal"], ("metric", "goal"), list(DIRECTIONS))]


def _note_seeds(file: SweepFile, seeds: list[str]) -> None:
    for name in seeds:
        file.notes.append(f"`{name}` is not searched: the script gets each trial's own seed there.")
    if not seeds:
        mend = 'If the script takes one, pass it by its name in task.wandb, as in `wandb: {seed: "{seed}"}`.'
        file.notes.append(f"The sweep has no seed, and verdicts need fresh ones. {mend}")


def _search_name(written: Any) -> str:
    name = unicodedata.normalize("NFC", str(written or ""))
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:LONGEST_NAME] or "sweep"


def _require_valid(sweep: Path, sections: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "loop.yaml")
        draft.write_text(_document(sections), "utf-8")
        try:
            load_config(draft)
        except InputError as error:
            _line, _, cause = str(error).removeprefix(str(draft)).partition(" ")
            raise InputError(f"{sweep} does not convert: {cause}") from None


def _document(sections: dict[str, Any]) -> str:
    lines = []
    for name, section in sections.items():
        if isinstance(section, dict):
            lines += ["", f"{name}:", *_block(section, indent="  ")]
        elif section is not None:
            lines.append(f"{name}: {_flow(section)}")
    return "\n".join(lines) + "\n"


def _block(mapping: dict[str, Any], indent: str) -> list[str]:
    lines = []
    for key, value in mapping.items():
        start = f"{indent}{_flow(key)}:"
        if isinstance(value, _Blank):
            lines.append(f"{start}  # FILL IN {value.wanted}, as in: {_flow(value.example)}")
        elif isinstance(value, dict) and len(start + _flow(value)) > LINE_LENGTH:
            lines += [start, *_block(value, indent + "  ")]
        elif value is not None:
            lines.append(f"{start} {_flow(value)}")
    return lines


def _flow(value: Any) -> str:
    """Returns one line of YAML, with quotes only where they are needed."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(inner)}" for key, inner in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    text = str(value)
    if re.fullmatch(r"-{0,2}[^\W\d][\w./=-]*", text) and typed(text) == yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def _one_line(note: str) -> str:
    return "".join(character if character.isprintable() else " " for character in note)
