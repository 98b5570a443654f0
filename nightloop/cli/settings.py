"""The commands that check, show, compare and export settings."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from nightloop.cli.output import AsJson, print_facts, print_heading, print_json, print_table, say
from nightloop.errors import InputError
from nightloop.models import export as exporter
from nightloop.models.canonical import canonical
from nightloop.models.describe import layer_table, norm_counts
from nightloop.models.distance import Edit, coordinate_edits, semantic_edits
from nightloop.models.formatting import format_json
from nightloop.models.schema import json_schema
from nightloop.orchestrator.commands.settings import (
    anchor_distances,
    anchor_summaries,
    export_anchors,
    export_setting,
    find_setting,
    lock_groups,
)
from nightloop.units import compact

commands = typer.Typer()
setting_commands = typer.Typer(no_args_is_help=True)
commands.add_typer(setting_commands, name="setting", help="Work with settings, the JSON that describes a model.")
Name = Annotated[str, typer.Argument(metavar="SETTING", help="An anchor, a candidate, `champion`, or a path.")]
_NORM_PLACES = {
    "embedding": "on the embedding",
    "sublayers": "around sublayers",
    "mechanisms": "inside mechanisms",
    "residuals": "in the residual",
    "head": "in the head",
    "recall": "in recall",
}


@commands.command()
def anchors(as_json: AsJson = False) -> None:
    """List the built-in settings that a search can start from."""
    summaries = anchor_summaries()
    if as_json:
        print_json(summaries)
        return
    rows = [
        [anchor["name"], anchor["group"], compact(anchor["parameters"]), compact(anchor["flops"]), anchor["nodes"]]
        for anchor in summaries
    ]
    print_table(["name", "group", ">size", ">FLOPs/token", ">N"], rows)


@setting_commands.command()
def check(context: typer.Context, name: Name, as_json: AsJson = False) -> None:
    """Validate a setting, and give its id, description length and size."""
    summary = find_setting(name, context.obj).summary()
    if as_json:
        print_json(summary)
    else:
        _print_summary(name, summary)


@setting_commands.command()
def show(context: typer.Context, name: Name, as_json: AsJson = False) -> None:
    """Show every sublayer that runs, the model's size, and the lock groups."""
    found = find_setting(name, context.obj)
    groups = lock_groups(found.setting, context.obj)
    layers = layer_table(found.setting)
    norms = norm_counts(found.setting)
    spelling = canonical(found.setting)
    if as_json:
        print_json(found.summary() | {"setting": spelling, "layers": layers, "norms": norms, "lock_groups": groups})
        return
    _print_summary(name, found.summary())
    say(f"\n{format_json(spelling)}\n")
    print_table([">loop", ">layer", "type", "norm", ">own parameters", ">FLOPs", "fields"], map(_layer_cells, layers))
    say(_norms_sentence(norms))
    print_heading("Lock groups")
    print_table(["group", "in", "name", "where, in the JSON above"], _lock_rows(groups))


@setting_commands.command()
def distance(
    context: typer.Context,
    names: Annotated[list[str] | None, typer.Argument(metavar="A B", help="Two settings.")] = None,
    every: Annotated[bool, typer.Option("--all", help="The semantic distances between all anchors.")] = False,
    as_json: AsJson = False,
) -> None:
    """Count the fields that differ between two settings: as models, and as written."""
    if every and not names:
        _print_anchor_distances(as_json)
        return
    if every or not names or len(names) != 2:
        raise InputError("Name two settings, as in `setting distance llama mistral`, or give --all alone.")
    first = find_setting(names[0], context.obj)
    second = find_setting(names[1], context.obj)
    semantic = semantic_edits(first.setting, second.setting)
    coordinate = coordinate_edits(first.document, second.document)
    if as_json:
        print_json(
            {
                "distance": len(semantic),
                "edits": [asdict(edit) for edit in semantic],
                "coordinate_distance": len(coordinate),
                "coordinate_edits": [asdict(edit) for edit in coordinate],
            }
        )
        return
    _print_edits("Semantic", semantic)
    say()
    _print_edits("Coordinate", coordinate)


@setting_commands.command()
def export(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="SETTING", help="As for check; with --all, a folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A .py or .json file. Default: print.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Write every anchor into the folder.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite even a file that was edited.")] = False,
) -> None:
    """Write a setting as one Python file that needs only torch.

    It also gets the JSON back from such a file.
    """
    if every and out:
        raise InputError("--all takes a folder and no --out: `setting export --all DIR`.")
    if every:
        count = export_anchors(context.obj / name, force)
        say(f"Wrote {count} files in {name}.")
        return
    setting = find_setting(name, context.obj).setting
    if out is None:
        print(exporter.export(setting), end="")
        return
    graph = export_setting(setting, context.obj / out, force, folder=context.obj)
    say(f"Wrote {out}.")
    if graph:
        found = graph.label or "put a graph file there, or set NIGHTLOOP_WIRING"
        say(f"It reads its wiring from {graph.path.name}: {found}.")


@setting_commands.command()
def schema() -> None:
    """Print a JSON Schema of settings, for an editor to complete and check them."""
    print_json(json_schema())


def _print_summary(name: str, summary: dict[str, Any]) -> None:
    parameters = f"{summary['parameters']:,}"
    if summary["memory_bytes"]:
        parameters += f", and {compact(summary['memory_bytes'])}B of recall's memory"
    print_facts(
        {
            "Setting": f"{name}, id {summary['id']}",
            "Parameters": parameters,
            "FLOPs": f"{summary['flops']:,} per token, forward, in a Q window",
            "N": f"{summary['nodes']} as written, {summary['canonical_nodes']} at its shortest",
        }
    )


def _layer_cells(layer: dict[str, Any]) -> list[object]:
    fields = " ".join(_field_text(name, value) for name, value in layer["fields"].items() if value)
    inner_norms = [f"inside: {', '.join(layer['inner_norms'])}"] if layer["inner_norms"] else []
    return [
        layer["loop"],
        layer["layer"],
        layer["type"],
        _norm_text(layer),
        f"{layer['parameters']:,}",
        compact(layer["flops"]),
        "; ".join([fields, *inner_norms, *layer["shares"]]),
    ]


def _norm_text(layer: dict[str, Any]) -> str:
    """Give a sublayer's own norm, and how many more its mechanism has."""
    inside = len(layer["inner_norms"])
    if not inside:
        return layer["norm"]
    if layer["norm"] == "none":
        return f"{inside} inside"
    return f"{layer['norm']} + {inside} inside"


def _norms_sentence(norms: dict[str, int]) -> str:
    if not norms:
        return "It has no normalisation layer."
    places = ", ".join(f"{count} {_NORM_PLACES[place]}" for place, count in norms.items())
    return f"Normalisation layers: {places}."


def _lock_rows(groups: dict[str, dict[str, Any]]) -> Iterator[list[str]]:
    """Give a row for each name in each group. The names are spelled as loop.yaml takes them."""
    for group, bound in groups.items():
        for role, key in (("members", "members"), ("weak_lock", "weak")):
            for name, paths in bound["names"][key].items():
                yield [group, role, name.removeprefix("root."), ", ".join(paths)]


def _field_text(name: str, value: object) -> str:
    if value is True:
        return name
    return f"{name}={_value_text(value)}"


def _value_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"))


def _print_edits(kind: str, edits: list[Edit]) -> None:
    """Print the edits in each place on one line, but those of the root on a line each."""
    say(f"{kind} distance: {len(edits)}", style="bold")
    for place, edits_there in groupby(edits, key=lambda edit: edit.place):
        changes = [_edit_text(edit) for edit in edits_there]
        if place:
            say(f"  {place}: {', '.join(changes)}")
        else:
            say("\n".join(f"  {change}" for change in changes))


def _edit_text(edit: Edit) -> str:
    if edit.before is None:
        return f"+{edit.field}={_value_text(edit.after)}"
    if edit.after is None:
        return f"-{edit.field}={_value_text(edit.before)}"
    return f"{edit.field} {_value_text(edit.before)} -> {_value_text(edit.after)}"


def _print_anchor_distances(as_json: bool) -> None:
    """Print the matrix. Its rows are numbered, and its columns are headed by those numbers."""
    distances = anchor_distances()
    if as_json:
        print_json({"names": list(distances), "distances": list(distances.values())})
        return
    say(_matrix_line("", "", list(range(1, len(distances) + 1))))
    for number, (name, row) in enumerate(distances.items(), 1):
        say(_matrix_line(str(number), name, row))


def _matrix_line(number: str, name: str, cells: list[int]) -> str:
    return f"{number:>2} {name:<20}" + "".join(f"{cell:>4}" for cell in cells)
