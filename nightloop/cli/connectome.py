"""The commands for wiring diagrams."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nightloop.cli.output import AsJson, print_facts, print_json, print_table, say, working
from nightloop.connectome.about import FOLDER, SUFFIX, read_about
from nightloop.connectome.locate import find_graph
from nightloop.connectome.releases import RELEASES
from nightloop.errors import InputError, suggest
from nightloop.runs.workspace import find_root
from nightloop.system.files import make_ignored_folder

if TYPE_CHECKING:
    from nightloop.connectome.build import Options
    from nightloop.connectome.graph import Graph
    from nightloop.training.diagnostics.spread import Reach

COLUMNS_SHOWN = 12
COLUMNS_IN_JSON = 30

commands = typer.Typer()
connectome_commands = typer.Typer(no_args_is_help=True)
commands.add_typer(connectome_commands, name="connectome", help="Work with the wiring that the fly models run on.")
Out = Annotated[Path | None, typer.Option(metavar="FILE", help=f"Default: {FOLDER}/NAME{SUFFIX} in the workspace.")]
Neurons = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A table of types or transmitters.")]
Column = Annotated[str | None, typer.Option(metavar="COLUMN", help="Its name, if it is not a usual one.")]


@connectome_commands.command()
def get(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help=f"{', '.join(RELEASES)}.")],
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="A folder that serves the same files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download a published connectome, check it, and build its graph. Run again, it resumes."""
    from nightloop.connectome import releases
    from nightloop.connectome.graph import read_graph

    if name.lower() not in RELEASES:
        raise InputError(f"There is no release {name!r}. {suggest(name, RELEASES)}")
    with working() as report:
        path = releases.get(name.lower(), make_ignored_folder(_root(context) / FOLDER), mirror, report)
    _show(context, read_graph(path), as_json, path=path)


@connectome_commands.command()
def build(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="A release's folder or zip, a wholebrain.npz, or an edge list.")],
    out: Out = None,
    neurons: Neurons = None,
    pre: Column = None,
    post: Column = None,
    weight: Column = None,
    min_weight: Annotated[float, typer.Option(min=0, metavar="N", help="Drop pairs with fewer synapses.")] = 0,
    caps: Annotated[
        tuple[int, int, int] | None, typer.Option(metavar="PN KC MBON", min=1, help="Cap the mushroom body.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make one graph file, with signs, the mushroom body and the ports."""
    from nightloop.connectome.build import build_graph, no_edges, source_tables

    options = replace(_options(context, neurons, pre, post, weight), min_weight=min_weight, mushroom_caps=caps)
    with working() as report:
        graph = build_graph(context.obj / source, options, report)
    if len(graph.pre) == 0:
        if min_weight:
            raise InputError(f"No pair in {source} has {min_weight:g} synapses. Lower --min-weight.")
        raise no_edges(context.obj / source, source_tables(context.obj / source, options))
    _save(context, graph, out, as_json)


@connectome_commands.command()
def inspect(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="PATH", help="A graph or its name, or whatever build reads.")],
    neurons: Neurons = None,
    pre: Column = None,
    post: Column = None,
    weight: Column = None,
    as_json: AsJson = False,
) -> None:
    """Columns and counts."""
    from nightloop.connectome.build import build_graph, source_tables

    path = context.obj / source
    if path.suffix.lower() == SUFFIX or not path.exists():
        _show(context, _stored(context, source), as_json)
        return
    options = _options(context, neurons, pre, post, weight)
    with working() as report:
        graph = build_graph(path, options, report)
    tables = {Path(table.name).name: table.columns[:COLUMNS_IN_JSON] for table in source_tables(path, options)}
    _show(context, graph, as_json, tables=tables)


@connectome_commands.command()
def shuffle(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="GRAPH", help="A graph file, or its name.")],
    out: Out = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N")] = 0,
    as_json: AsJson = False,
) -> None:
    """Make the control: the same degrees and signs, and other partners."""
    from nightloop.connectome.shuffle import shuffled

    with working("Swapping edges"):
        graph = shuffled(_stored(context, source), seed)
    _save(context, graph, out, as_json)


@connectome_commands.command()
def spread(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="GRAPH", help="A graph file, or its name.")],
    hops: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Follow it over this many edges.")] = 8,
    seeds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Each draws a drive and a shuffle.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Test how far a sensory drive spreads, untrained, on the real wiring and on shuffled wiring."""
    from nightloop.training.diagnostics.spread import spread_test

    about = _stored(context, source).about  # reading it whole checks it
    with working() as report:
        rows = spread_test(graph_named(context, source), hops, seeds, report)
    if as_json:
        print_json({"wiring": about.label, "seeds": seeds, "spread": [asdict(row) for row in rows]})
        return
    inputs, _ = about.sizes["port_cells"]
    others = about.sizes["neurons"] - inputs
    say(f"Wiring: {about.label}.")
    say(f"With {inputs:,} sensory cells driven, so many of the other {others:,} have fired:\n")
    print_table(
        [">hops", ">real", ">shuffled", ">difference", ">outputs: real", ">shuffled", ">difference"],
        [[row.hops, *_reach_cells(row.cells), *_reach_cells(row.outputs)] for row in rows],
    )
    if seeds > 1:
        say(f"These are means over {seeds} seeds, with 95% intervals.")


def _reach_cells(reach: "Reach") -> list[str]:
    difference = f"{round(reach.real - reach.shuffled):+,}"
    if reach.interval:
        low, high = reach.interval
        difference += f" ± {(high - low) / 2:,.0f}"
    return [f"{reach.real:,.0f}", f"{reach.shuffled:,.0f}", difference]


def _root(context: typer.Context) -> Path:
    return find_root(context.obj) or context.obj


def graph_named(context: typer.Context, name: str) -> Path:
    """Find the graph that a command's argument means: a file in the user's folder, or a name."""
    path = context.obj / name
    try:
        return find_graph(str(path.resolve()) if path.exists() else name, _root(context))
    except InputError as error:
        raise InputError(str(error).replace("there is", "There is", 1)) from None


def _stored(context: typer.Context, name: str) -> "Graph":
    from nightloop.connectome.graph import read_graph

    return read_graph(graph_named(context, name))


def _options(
    context: typer.Context,
    neurons: list[Path] | None,
    pre: str | None,
    post: str | None,
    weight: str | None,
) -> "Options":
    from nightloop.connectome.build import Options
    from nightloop.connectome.edges import Columns

    neuron_paths = [context.obj / path for path in neurons or ()]
    return Options(neurons=neuron_paths, columns=Columns(pre=pre, post=post, weight=weight))


def _save(context: typer.Context, graph: "Graph", out: Path | None, as_json: bool) -> None:
    from nightloop.connectome.graph import write_graph

    if out:
        if out.suffix.lower() != SUFFIX:
            raise InputError(f"--out {out}: the name must end in {SUFFIX}.")
        path = context.obj / out
    else:
        path = make_ignored_folder(_root(context) / FOLDER) / f"{graph.name}{SUFFIX}"
        if path.exists() and read_about(path).id != graph.about.id:
            raise InputError(f"{path} holds another graph, which a search may be using. Name a file with --out.")
    write_graph(graph, path)
    _show(context, graph, as_json, path=path)


def _show(
    context: typer.Context,
    graph: "Graph",
    as_json: bool,
    tables: dict[str, list[str]] | None = None,
    path: Path | None = None,
) -> None:
    """Print a graph's counts, with the columns of the tables that it came from, or the file that it went to."""
    from nightloop.connectome.graph import census

    about = graph.about
    counts = census(graph)
    tables = tables or {}
    if as_json:
        print_json(asdict(about) | about.sizes | counts | {"tables": tables, "file": path and str(path)})
        return
    for name, columns in tables.items():
        more = ", ..." if len(columns) > COLUMNS_SHOWN else ""
        say(f"{name}: {', '.join(columns[:COLUMNS_SHOWN])}{more}")
    inputs, outputs = about.sizes["port_cells"]
    mushroom_body = f"{_listed(counts['roles'])}; {_listed(counts['pathway'])}"
    print_facts(
        {
            "Graph": about.label if about.synthetic else about.name,
            "Size": f"{len(graph.ids):,} neurons, {len(graph.pre):,} edges, {counts['synapses']:,.0f} synapses",
            "In-degree": f"at most {counts['largest_in_degree']:,}; {counts['without_input']:,} neurons have no input",
            "Signs": f"{_listed(counts['sign'])}; {about.signs}",
            "Ports": f"{inputs:,} input, {outputs:,} output",
            "Mushroom body": mushroom_body if graph.role.any() else "none",
            "Notes": " ".join(about.notes) or None,
            "Credit": about.credit or None,
            "Written to": path and f"{path}. Use it with `task.wiring: {_wiring_entry(context, path)}`.",
        }
    )


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _wiring_entry(context: typer.Context, path: Path) -> str:
    """Return the shortest way to name a graph file in loop.yaml."""
    if path.parent == _root(context) / FOLDER:
        return path.stem
    return str(path.resolve())
