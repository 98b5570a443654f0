"""The setting language."""

from pathlib import Path
from typing import Annotated

import typer

from nightloop.cli.output import AsJson, compact, print_facts, print_json, print_table
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS, setting_files
from nightloop.models.canonical import canonical, nodes
from nightloop.models.parse import load, parse
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.leaderboard import snapshot
from nightloop.runs.workspace import Workspace, find_root

Q_CONTEXT = 511

commands, setting_commands = typer.Typer(), typer.Typer(no_args_is_help=True)
commands.add_typer(setting_commands, name="setting", help="Work with settings, the JSON that describes a model.")
SettingName = Annotated[str, typer.Argument(metavar="SETTING", help="An anchor, a candidate's id, or a path.")]


def resolve(name: str, folder: Path) -> Setting:
    try:
        paths = setting_files(name, folder)
    except InputError as unknown:
        root = find_root(folder)
        history = snapshot(Workspace(root)).history if root else None
        if history and history.matching(name):
            return parse(history.find(name).setting)
        raise unknown from None
    if len(paths) > 1:
        raise InputError(f"{name} is a group of {len(paths)} anchors. Name one; `nightloop anchors` lists them.")
    return load(paths[0])


def summary(setting: Setting) -> dict[str, int | str]:
    parameters = size(setting, Q_CONTEXT).parameters
    return {"id": setting.id, "nodes": nodes(canonical(setting)), "parameters": parameters}


@commands.command()
def anchors(as_json: AsJson = False) -> None:
    """The built-in settings that a search can start from."""
    rows = [{"name": name, "group": anchor.group, **summary(load(anchor.path))} for name, anchor in ANCHORS.items()]
    if as_json:
        print_json(rows)
    else:
        cells = [[row["name"], row["group"], compact(int(row["parameters"])), row["nodes"]] for row in rows]
        print_table(["name", "group", ">size", ">N"], cells)


@setting_commands.command()
def check(context: typer.Context, name: SettingName, as_json: AsJson = False) -> None:
    """Validate a setting, and give its id, description length and size."""
    facts = summary(resolve(name, context.obj))
    if as_json:
        print_json(facts)
    else:
        print_facts({"Valid": name, "Id": facts["id"], "N": facts["nodes"], "Parameters": f"{facts['parameters']:,}"})
