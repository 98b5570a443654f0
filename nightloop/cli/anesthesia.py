"""The options of `eval --anesthesia`, and how its result is printed."""

import re
from typing import Annotated, Any

import typer

from nightloop.cli.output import print_table, say
from nightloop.errors import InputError


def _option(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="Options that imply --anesthesia")


Kappas = Annotated[str | None, _option("K,K,...", "The doses, from 1 (none) to 10 (full). Default: 1,2,5,10.")]
Delta = Annotated[float | None, _option("SHARE", "The fall in Φ̂ that passes. Default: 0.7.")]
Parts = Annotated[int | None, _option("N", "The parts that the hidden state is cut into. Default: 4.")]
Neighbour = Annotated[int | None, _option("N", "Which nearest neighbour gives the entropy. Default: 3.")]
Samples = Annotated[int | None, _option("N", "The hidden states in a batch. Default: 512.")]
Batches = Annotated[int | None, _option("N", "The batches at each dose. Default: 10.")]


def read_kappas(text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        doses = [float(word) for word in re.findall(r"[^\s,;\[\]]+", text)]
    except ValueError:
        raise InputError(f"--kappas {text[:80]}: list numbers, as in 1,2,5,10.") from None
    return tuple(int(dose) if dose.is_integer() else dose for dose in doses)


def print_anesthesia(result: dict[str, Any]) -> None:
    say()
    print_table([">κ", ">level", ">Φ̂", ">less its shuffle"], map(_dose_cells, result["sweep"]))
    if result["passed"] is None:
        say("Inconclusive: without anesthesia, the corrected figure is not three standard errors above zero.")
        return
    direction = "fell" if result["collapse_pct"] > 0 else "rose"
    change = f"it {direction} by {abs(result['collapse_pct']):.0f}%"
    say(f"{result['verdict'].capitalize()}: {change}; a pass needs a fall of {result['delta_threshold']:.0%}.")


def _dose_cells(dose: dict[str, float]) -> list[object]:
    corrected = f"{dose['phi']:.2f} ± {dose['error']:.2f}"
    return [f"{dose['kappa']:g}", f"{dose['level']:.2f}", f"{dose['phi_raw']:.2f}", corrected]
