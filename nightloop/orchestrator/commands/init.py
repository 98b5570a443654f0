"""`nightloop init`: write a first loop.yaml, from a template or from a Weights & Biases sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightloop.config.wandb.importer import convert
from nightloop.errors import InputError
from nightloop.runs.templates import write_config, write_template

DEFAULT_TEMPLATE = "lm"


@dataclass(frozen=True, kw_only=True)
class NewConfig:
    """The loop.yaml that was written, and what the user has to know about it."""

    path: Path
    notes: Sequence[str] = ()
    blanks: Sequence[str] = ()
    """The keys that the user has to fill in before it runs."""


def write_first_config(folder: Path, template: str | None, sweep: Path | None) -> NewConfig:
    """Write loop.yaml in the folder, unless it has one. A relative `sweep` starts from the folder."""
    if sweep is None:
        return NewConfig(path=write_template(folder, template or DEFAULT_TEMPLATE))
    if template and template.lower() != "command":
        raise InputError("A sweep file makes a search of its own. Leave the template out.")
    conversion = convert((folder / sweep).resolve())
    path = write_config(folder, conversion.text.encode())
    return NewConfig(path=path, notes=conversion.notes, blanks=conversion.blanks)
