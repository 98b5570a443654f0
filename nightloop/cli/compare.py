"""The command that runs a controlled experiment."""

from typing import TYPE_CHECKING, Annotated

import typer

from nightloop.cli.options import seconds_in
from nightloop.cli.output import AsJson, complain, print_json, print_table, say
from nightloop.runs.views.format import format_margin, format_score, format_scores
from nightloop.runs.workspace import open_workspace
from nightloop.tasks.names import path_or_name
from nightloop.units import compact

if TYPE_CHECKING:
    from nightloop.orchestrator.commands.compare import Comparison
    from nightloop.search.verdicts.comparison import Entry

commands = typer.Typer()


@commands.command()
def compare(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="A B ...", help="Anchors, candidates, `champion` or paths.")],
    seeds: Annotated[int, typer.Option(min=2, max=1000, metavar="N", help="Trials of each.")] = 5,
    trial: Annotated[str | None, typer.Option(metavar="30s", help="At equal time, in place of the budget.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="At equal tokens, in place of it.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Score on the test split. Keep this for the end.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare some candidates on the same fresh seeds.

    It trains each, and gives its difference from the first with an interval.
    """
    from nightloop.cli.live import live_display
    from nightloop.orchestrator.commands import compare as comparing

    request = comparing.CompareRequest(
        names=[path_or_name(name, context.obj) for name in names],
        seeds=seeds,
        trial_seconds=seconds_in(trial, "--trial"),
        tokens=tokens,
        on_test_split=test,
    )
    workspace = open_workspace(context.obj)
    with live_display(aside=True) as display:
        comparison = comparing.compare(workspace, request, display)
    if as_json:
        print_json(comparison.as_json())
    else:
        _print_comparison(comparison)
    for warning in comparison.warnings:
        complain(warning, style="yellow")
    comparison.raise_if_incomplete()


def _print_comparison(comparison: "Comparison") -> None:
    entries = comparison.entries
    headers = ["name", f">{comparison.objective.metric}", ">seeds", ">tokens"]
    if len(entries) > 1:
        headers += [f">minus {entries[0].name}", "verdict"]
    print_table(headers, [_cells(entry)[: len(headers)] for entry in entries])
    for entry in entries:
        for failure in entry.failures:
            say(f"{entry.name} failed on {failure}", style="red")
    if comparison.baselines:
        say(f"Count baselines on the {comparison.split} split: {format_scores(comparison.baselines)}.")
    if comparison.objective.self_reported:
        say("Scores are self-reported.")
    if comparison.wiring:
        say(f"Wiring: {comparison.wiring}.")


def _cells(entry: "Entry") -> list[object]:
    return [
        entry.name,
        _with_margin(entry.score, entry.interval),
        entry.seeds,
        compact(entry.tokens) if entry.tokens else None,
        _with_margin(entry.difference, entry.difference_interval, sign="+"),
        entry.verdict,
    ]


def _with_margin(value: float | None, interval: tuple[float, float] | None, sign: str = "") -> str | None:
    if value is None:
        return None
    return format_score(value, sign) + format_margin(value, interval)
