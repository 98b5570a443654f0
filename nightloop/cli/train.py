"""The command that trains one model for long."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nightloop.cli.options import seconds_in, validated
from nightloop.cli.output import AsJson, complain, print_json, printable, say, working
from nightloop.config.recipe import PREFIX, Params, Recipe, Value
from nightloop.errors import InputError
from nightloop.runs.workspace import open_workspace
from nightloop.tasks.names import path_or_name
from nightloop.units import compact, format_duration

if TYPE_CHECKING:
    from nightloop.training.long.run import TrainingRun, TrainProgress

commands = typer.Typer()
DEFAULT_SECONDS = 3600.0
PREVIEW_LENGTH = 40
Changes = dict[str, tuple[Value, Value]]
"""The old and the new value of each parameter that differs."""


def _recipe_option(text: str) -> Any:
    return typer.Option(
        metavar="X", help=text, rich_help_panel="The recipe. Default: the candidate's or the task's, scaled"
    )


@commands.command()
def train(
    invocation: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model's folder.")],
    name: Annotated[
        str | None, typer.Argument(metavar="X", help="An anchor, a file, a candidate or `champion`.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The budget in tokens.")] = None,
    duration: Annotated[str | None, typer.Option("--for", metavar="2h", help="Or in time. Default: 1h.")] = None,
    context: Annotated[int | None, typer.Option(min=1, max=2**19, metavar="N", help="Default: the task's.")] = None,
    source: Annotated[Path | None, typer.Option("--from", metavar="DIR", help="Start from its weights.")] = None,
    rank: Annotated[int | None, typer.Option(min=1, metavar="N", help="Another rank for a connectome.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="gpt2, a hub's model, or a file.")] = None,
    batch: Annotated[int | None, _recipe_option("Windows in one pass.")] = None,
    optimizer: Annotated[str | None, _recipe_option("muon or adamw.")] = None,
    lr: Annotated[float | None, _recipe_option("The hidden matrices' peak rate.")] = None,
    embedding_lr: Annotated[float | None, _recipe_option("That of all else.")] = None,
    momentum: Annotated[float | None, _recipe_option("Muon's, and AdamW's first.")] = None,
    weight_decay: Annotated[float | None, _recipe_option("On the hidden matrices.")] = None,
    decay: Annotated[str | None, _recipe_option("Its kind: plain or cautious.")] = None,
    table_decay: Annotated[float | None, _recipe_option("The weight decay of the tables.")] = None,
    dropout: Annotated[float | None, _recipe_option("After the tables, and before the head.")] = None,
    order: Annotated[str | None, _recipe_option("Of the windows: random or shuffled.")] = None,
    growth: Annotated[float | None, _recipe_option("The share of the budget in which windows grow.")] = None,
    warmup: Annotated[float | None, _recipe_option("A share of the budget.")] = None,
    cooldown: Annotated[float | None, _recipe_option("The share over which the rates fall to 0.")] = None,
    decay_all: Annotated[bool, typer.Option("--decay-all", help="Decay tables and vectors too.")] = False,
    accumulate: Annotated[int, typer.Option(metavar="N", help="Passes in one step.")] = 1,
    clip: Annotated[float, typer.Option(metavar="X", help="The gradient's largest norm.")] = 1.0,
    floor: Annotated[
        float | None, typer.Option(metavar="X", help="Follow a cosine down to this share of the peak rates.")
    ] = None,
    precision: Annotated[Literal["auto", "bf16", "fp32"], typer.Option(help="Of matrix products.")] = "auto",
    compiled: Annotated[bool, typer.Option("--compile", help="Use torch.compile.")] = False,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: every core that is free.")] = None,
    validations: Annotated[int, typer.Option(metavar="N", help="How often to validate and save in a cycle.")] = 10,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="How the previews begin.")] = "",
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train one model for long, and keep its weights.

    Ctrl-C saves it, and the same command carries on.
    """
    here: Path = invocation.obj
    model_folder = (here / out).resolve()
    if tokens and duration:
        raise InputError("Give --tokens or --for, not both.")
    if floor is not None and cooldown is not None:
        raise InputError("--floor replaces the cooldown by a cosine. Give --floor or --cooldown, not both.")
    if source and tokenizer:
        raise InputError("--from brings its own tokenizer, and its weights fit no other. Leave --tokenizer out.")
    if source and (here / source).resolve() == model_folder:
        raise InputError("--from and --out are one folder. Name a new one with --out.")
    workspace = open_workspace(here)
    seconds = None
    if not tokens:
        seconds = seconds_in(duration, "--for") or DEFAULT_SECONDS
    recipe = _stated_recipe(invocation.params)

    from nightloop.orchestrator.commands.train import run_training
    from nightloop.orchestrator.commands.train_plan import TrainRequest
    from nightloop.system.awake import staying_awake
    from nightloop.training.long.run import TrainOptions

    if tokenizer:
        task = workspace.config.lm.model_copy(update={"tokenizer": _tokenizer_named(here, tokenizer)})
        workspace = workspace.changed(task=task)
    derived = {"seconds": seconds, "validation_tokens": workspace.config.lm.score_tokens}
    request = TrainRequest(
        name=name and path_or_name(name, here),
        out=model_folder,
        recipe=recipe,
        options=validated(TrainOptions, invocation.params | derived),
        source=source and here / source,
        context=context,
        rank=rank,
        precision=precision,
        threads=threads,
        compiled=compiled,
        prompt=prompt,
    )
    # With --json, standard output is kept for the one value at the end.
    print_line = partial(complain, style=None) if as_json else say
    with working() as spinner, staying_awake(complain):
        training, mlflow_fault = run_training(workspace, request, spinner, _Display(spinner, print_line))
    if mlflow_fault:
        complain(f"MLflow is behind ({mlflow_fault}). Nothing is lost: the same command catches it up.")
    _print_outcome(training, out, as_json)


def _stated_recipe(options: Mapping[str, object]) -> Params:
    """Return the recipe's parameters that the user gave. The rest come from the candidate or the task."""
    stated = {name: value for name, value in options.items() if value is not None}
    whole = validated(Recipe, stated).params
    return {key: value for key, value in whole.items() if key.removeprefix(PREFIX) in stated}


def _tokenizer_named(here: Path, text: str) -> str:
    """Make the text a full path if there is such a file or folder. Otherwise it names a tokenizer on the hub."""
    path = here / text
    if path.exists():
        return str(path.resolve())
    return text


@dataclass(frozen=True)
class _Display:
    """Shows a training in the terminal."""

    spinner: Callable[[str], None]
    print_line: Callable[[str], None]

    def begins(self, training: "TrainingRun") -> None:
        card = training.trained.card
        if card.found:
            changes = _in_words(_changes_from_the_search(training))
            self.print_line(f"{card.name} was found in trials of {compact(card.found['tokens'])} tokens. {changes}")

    def stepped(self, training: "TrainingRun", progress: "TrainProgress") -> None:
        point = progress.point
        if point:
            speed = compact(point.tokens / point.seconds)
            self.spinner(f"{progress.share:.0%}: loss {point.loss:.3f}, {speed} tokens/s. Ctrl-C saves.")
        if progress.validation:
            self.print_line(_validation_line(training, progress.share, progress.validation))
        if progress.begins_cycle:
            ended = len(training.record.cycles)
            changes = _in_words(_changes(training.cycles[ended - 1].recipe, training.cycle.recipe))
            self.print_line(f"Cycle {ended + 1} begins, after {training.passes:,.0f} passes. {changes}")


def _changes_from_the_search(training: "TrainingRun") -> Changes:
    found = training.trained.card.found
    if not found:
        return {}
    return _changes(Recipe.from_params(found["recipe"]), training.cycles[0].recipe)


def _changes(old: Recipe, new: Recipe) -> Changes:
    was = old.params
    return {name: (was[name], value) for name, value in new.params.items() if value != was[name]}


def _in_words(changes: Changes) -> str:
    if not changes:
        return "The recipe is unchanged."
    listed = ", ".join(f"{name.removeprefix(PREFIX)} {old} → {new}" for name, (old, new) in changes.items())
    return f"The recipe changes: {listed}."


def _validation_line(training: "TrainingRun", share: float, validation: Mapping[str, Any]) -> str:
    """Describe one validation. A star marks the best so far."""
    star = "*" if validation["validation_loss"] == training.record.best else " "
    preview = printable(" ".join(validation["preview"].split()))
    columns = [
        f"{share:>4.0%}",
        f"{compact(validation['tokens']):>5} tokens",
        f"{training.passes:>4.1f} passes",
        f"{format_duration(int(training.cursor.seconds)):>6}",
        f"perplexity {validation['perplexity']:>6.2f}",
        f"{validation['bits_per_byte']:.4f} bits/byte{star}",
        preview[:PREVIEW_LENGTH],
    ]
    return "  ".join(columns)


def _print_outcome(training: "TrainingRun", out: Path, as_json: bool) -> None:
    from nightloop.training.long.checkpoint import holds_text

    record = training.record
    steps = training.cursor.steps
    best = next((entry for entry in record.entries if entry.get("validation_loss") == record.best), None)
    if as_json:
        print_json(
            {
                "finished": record.finished,
                "steps": steps,
                "passes": training.passes,
                "cycles": record.cycles,
                "changes": _changes_from_the_search(training),
                "best": best,
                "folder": str(out),
            }
        )
        return

    if record.has_stalled:
        say(f"More passes no longer help, so it ends after {training.share:.0%} of its budget. More text would help.")
    if record.finished and best:
        say(f"Finished: {best['bits_per_byte']:.4f} bits per byte at best. Next: `nightloop eval {out}`.")
    else:
        say(f"Saved in {out} after {steps:,} steps. The same command carries on.")
    if holds_text(training.trained.model):
        say("Its memory holds pieces of the training text, so share it only with those who may read that text.")
