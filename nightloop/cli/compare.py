"""The command that runs a controlled experiment."""

from typing import TYPE_CHECKING, Annotated

import typer

from nightloop.cli.options import seconds_in
from nightloop.cli.output import AsJson, complain, print_json, print_table, say
from nightloop.config.recipe import PREFIX, Params
from nightloop.rounding import format_estimate
from nightloop.runs.views.format import format_scores
from nightloop.runs.workspace import open_workspace
from nightloop.units import compact

if TYPE_CHECKING:
    from nightloop.runs.ledger.comparison import Entry
    from nightloop.runs.views.comparisons import Comparison

commands = typer.Typer()


@commands.command()
def compare(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="A B ...", help="Anchors, candidates, `champion` or paths. A@GRAPH has its own graph."),
    ],
    seeds: Annotated[int, typer.Option(min=2, max=1000, metavar="N", help="Trials of each.")] = 5,
    trial: Annotated[str | None, typer.Option(metavar="30s", help="At equal time, in place of the budget.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="At equal tokens, in place of it.")] = None,
    tune: Annotated[
        int | None, typer.Option(min=2, max=1000, metavar="N", help="First tune each over `space`, for N trials.")
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="Score on the test split. Keep this for the end.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare some candidates on the same fresh seeds.

    It trains each, and gives its size, its recipe, and its difference from the first with an interval.
    """
    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands import compare as comparing

    request = comparing.CompareRequest(
        names=names,
        folder=context.obj,
        seeds=seeds,
        trial_seconds=seconds_in(trial, "--trial"),
        tokens=tokens,
        tuning_trials=tune or 0,
        on_test_split=test,
    )
    workspace = open_workspace(context.obj)
    with live_display(aside=True) as display:
        compared = comparing.compare(workspace, request, display)
    if as_json:
        print_json(compared.comparison.as_json())
    else:
        _print_comparison(compared.comparison)
    for warning in compared.comparison.warnings:
        complain(warning, style="yellow")
    compared.raise_if_incomplete()


def _print_comparison(comparison: "Comparison") -> None:
    entries = comparison.entries
    _print_filled_columns([_arm_cells(comparison, entry) for entry in entries])
    say()
    _print_filled_columns([_difference_cells(entry, first=entries[0]) for entry in entries])
    say()
    for entry in entries[1:]:
        say(comparison.conclusion(entry), style="bold")
    for entry in entries:
        for failure in entry.failures:
            say(f"{entry.name} failed on {failure}", style="red")
    for line in _conditions(comparison):
        say(line)


def _arm_cells(comparison: "Comparison", entry: "Entry") -> dict[str, object]:
    params_header = "params" if comparison.objective.self_reported else "recipe"
    return {
        "name": entry.name,
        f">{comparison.objective.metric}": _estimate(entry.score, entry.interval),
        ">parameters": _count(entry.parameters),
        ">FLOPs": _count(entry.flops),
        params_header: _listed(comparison.own_params(entry)) or None,
    }


def _difference_cells(entry: "Entry", first: "Entry") -> dict[str, object]:
    return {
        "name": entry.name,
        ">seeds": entry.seeds,
        ">tokens": _count(entry.tokens),
        f">minus {first.name}": _estimate(entry.difference, entry.difference_interval, sign="+"),
        "verdict": entry.verdict,
    }


def _print_filled_columns(rows: list[dict[str, object]]) -> None:
    headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
    print_table(headers, [[row[header] for header in headers] for row in rows])


def _conditions(comparison: "Comparison") -> list[str]:
    """What a reader needs to know of how the scores came about."""
    lines = []
    if comparison.tuning:
        lines.append(comparison.tuning)
    if comparison.shared_params:
        subject = "Every arm" if len(comparison.entries) > 1 else "It"
        lines.append(f"{subject} has {_listed(comparison.shared_params)}.")
    if any(entry.flops for entry in comparison.entries) and not comparison.objective.self_reported:
        lines.append("FLOPs are those of one token's forward pass.")
    if comparison.baselines:
        lines.append(f"Count baselines on the {comparison.split} split: {format_scores(comparison.baselines)}.")
    if comparison.objective.self_reported:
        lines.append("Scores are self-reported.")
    if comparison.wiring:
        label = "Wiring of the task" if comparison.setup.graphs else "Wiring"
        lines.append(f"{label}: {comparison.wiring}.")
    for entry in comparison.entries:
        if entry.graph:
            lines.append(f"Wiring of {entry.name}: {comparison.setup.graphs[entry.graph]}.")
    return lines


def _listed(params: Params) -> str:
    return ", ".join(f"{name.removeprefix(PREFIX)} {value}" for name, value in params.items())


def _count(number: float | None) -> str | None:
    return compact(number) if number else None


def _estimate(value: float | None, interval: tuple[float, float] | None, sign: str = "") -> str | None:
    return None if value is None else format_estimate(value, interval, sign)
