"""The command that makes a trained model independent of nightloop."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from nightloop.cli.generate import Folder, Last, RunCode
from nightloop.cli.output import AsJson, print_json, say, working

commands = typer.Typer()


@commands.command()
def export(
    invocation: typer.Context,
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    last: Last = False,
    run_code: RunCode = False,
    as_json: AsJson = False,
) -> None:
    """Write a trained model as a folder that transformers loads.

    It has the source, the weights, the tokenizer and a model card, and needs no nightloop.
    `nightloop setting export` writes an architecture alone.
    """
    from nightloop.orchestrator.commands.export import export_model
    from nightloop.training.long.checkpoint import holds_text

    here: Path = invocation.obj
    with working("Loading the model") as progress:
        target = (here / out).resolve()
        trained, findings = export_model(here / folder, target, here, last=last, run_code=run_code, tell=progress)
    if as_json:
        scores = {split: asdict(own) for split, own in findings.scores.items()}
        print_json({"folder": str(out), "scores": scores, "holds_text": holds_text(trained.model)})
        return

    say(f"Wrote {out}. Its README.md is the model card, and shows how to load it.")
    if not findings.scores:
        say("The training text is not here, so the card has no baselines. An export in the model's workspace has them.")
    if findings.wiring and not (findings.wiring.credit or findings.wiring.synthetic):
        say("The connectome's file names no source. Add its publisher's credit to the card before you share it.")
    if holds_text(trained.model):
        say("Its weights hold pieces of the training text, so share it only with those who may read that text.")
