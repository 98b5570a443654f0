"""The command that measures a trained model."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nightloop.cli.anesthesia import Batches, Delta, Kappas, Neighbour, Parts, Samples, print_anesthesia, read_kappas
from nightloop.cli.generate import Folder, Last, RunCode
from nightloop.cli.output import AsJson, complain, print_facts, print_json, say, working
from nightloop.errors import InputError

if TYPE_CHECKING:
    from nightloop.training.long.evaluation import Score

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    invocation: typer.Context,
    folder: Folder,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Default: its validation split.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Its test split. Keep this for the end.")] = False,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Score a sample of about this many.")] = 65536,
    context: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: as it was trained.")] = None,
    chunk: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens read at a time.")] = 256,
    window: Annotated[int, typer.Option(min=0, metavar="N", help="How far attention may see; 0 is all.")] = 0,
    diagnostics: Annotated[bool, typer.Option("--diagnostics", help="What its mechanisms have become.")] = False,
    heat_maps: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw the lateral coupling there.")] = None,
    anesthesia: Annotated[bool, typer.Option("--anesthesia", help="MT-LNN's sweep, with its verdict.")] = False,
    kappas: Kappas = None,
    delta: Delta = None,
    phi_parts: Parts = None,
    phi_neighbour: Neighbour = None,
    phi_samples: Samples = None,
    phi_batches: Batches = None,
    last: Last = False,
    run_code: RunCode = False,
    as_json: AsJson = False,
) -> None:
    """Measure a trained model's perplexity and bits per byte.

    It can also look inside the model's mechanisms.
    """
    if data and test:
        raise InputError("Give --data or --test, not both.")

    from nightloop.orchestrator.commands.evaluate import EvalOptions, evaluate_model, log_evaluation
    from nightloop.training.diagnostics.anesthesia import AnesthesiaTest
    from nightloop.training.long.checkpoint import load_model

    here: Path = invocation.obj
    of_the_test: dict[str, Any] = {
        "kappas": read_kappas(kappas),
        "delta": delta,
        "parts": phi_parts,
        "neighbour": phi_neighbour,
        "samples": phi_samples,
        "batches": phi_batches,
    }
    given = {name: value for name, value in of_the_test.items() if value is not None}
    options = EvalOptions(
        data=data or [],
        test=test,
        tokens=tokens,
        context=context,
        chunk=chunk,
        diagnostics=diagnostics,
        heat_maps=heat_maps and here / heat_maps,
        anesthesia=AnesthesiaTest(**given) if anesthesia or given else None,
    )
    with working("Loading the model") as progress:
        trained = load_model(here / folder, last=last, run_code=run_code, window=window)
        score, report = evaluate_model(trained, here / folder, here, options, progress)
    if as_json:
        print_json(asdict(score) | report)
    else:
        _print_results(trained.card.name, score, report)
    with working("Logging to MLflow"):  # which takes seconds to load, so the results come first
        unusual = {"last": last, f"window_{window}": window}
        remarks = [remark for remark, applies in unusual.items() if applies]
        mlflow_fault = log_evaluation(trained.card, here, options, remarks, score, report)
    if mlflow_fault:
        complain(f"These results are not in MLflow ({mlflow_fault}).")


def _print_results(name: str, score: "Score", report: dict[str, Any]) -> None:
    print_facts(
        {
            "Model": f"{name}, at a context of {report['context']:,}",
            "Wiring": report.get("wiring"),
            "Text": f"{report['text']}: {score.tokens:,} tokens, {score.bytes:,} bytes",
            "Perplexity": f"{score.perplexity:.2f}",
            "Bits/byte": f"{score.bits_per_byte:.4f}",
            "Heat maps": ", ".join(report.get("heat_maps", ())) or None,
        }
    )
    if "diagnostics" in report:
        _print_diagnostics(report["diagnostics"])
    if "anesthesia" in report:
        print_anesthesia(report["anesthesia"])


def _print_diagnostics(diagnostics: dict[str, float]) -> None:
    say()
    figures = {name: f"{value:.4g}" for name, value in diagnostics.items()}
    for name in diagnostics:
        if f"{name}.low" in figures:
            figures[name] += f" (95%: {figures.pop(f'{name}.low')} to {figures.pop(f'{name}.high')})"
    print_facts(figures or {"Diagnostics": "none of its mechanisms has any"})
