"""The commands that get text from a trained model: generate, chat and serve."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nightloop.cli.options import validated
from nightloop.cli.output import AsJson, complain, print_json, printable, say

if TYPE_CHECKING:
    from nightloop.training.long.checkpoint import Trained
    from nightloop.training.long.generation import Sampling

MOST_WEIGHTS_FOR_ONE_THREAD = 2**19
"""Up to this size of matrix, threads gain little on an idle machine, and on a busy one they wait for each other."""
commands = typer.Typer()
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="What `train --out` wrote.")]
Last = Annotated[bool, typer.Option("--last", help="The last checkpoint, not the best.")]
RunCode = Annotated[bool, typer.Option("--run-code", help="Run the folder's model.py, if the model is code.")]
Temperature = Annotated[float | None, typer.Option(metavar="X", help="0 takes the likeliest. Default: 0.8.")]
TopK = Annotated[int | None, typer.Option(metavar="N", help="0 is all. Default: 40.")]
TopP = Annotated[float | None, typer.Option(metavar="X", help="Default: 0.92.")]
Penalty = Annotated[float | None, typer.Option(metavar="X", help="1 is none. Default: 1.08.")]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", help="Default: 256.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Default: another each time.")]


def _load(path: Path, last: bool, run_code: bool) -> "Trained":
    import torch

    from nightloop.training.long.checkpoint import load_model

    trained = load_model(path, last=last, run_code=run_code)
    if max(weight.numel() for weight in trained.model.parameters()) <= MOST_WEIGHTS_FOR_ONE_THREAD:
        torch.set_num_threads(1)
    return trained


def _sampling(context: typer.Context) -> "Sampling":
    """Collect the command's sampling options, from --temperature to --seed."""
    from nightloop.training.long.generation import Sampling

    return validated(Sampling, context.params)


@commands.command()
def generate(
    context: typer.Context,
    folder: Folder,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to go on from.")],
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
    last: Last = False,
    run_code: RunCode = False,
    as_json: AsJson = False,
) -> None:
    """Continue a text with a trained model."""
    from nightloop.training.long.generation import Generation

    sampling = _sampling(context)
    generation = Generation.of_text(_load(context.obj / folder, last, run_code), prompt, sampling)
    if as_json:
        text = "".join(generation)
        tokens = len(generation.ids) - generation.prompt_tokens
        print_json({"prompt": prompt, "text": text, "tokens": tokens, "finish_reason": generation.finish_reason})
        return
    print(prompt, end="")
    for piece in generation:
        print(printable(piece), end="", flush=True)
    print()


@commands.command()
def chat(
    context: typer.Context,
    folder: Folder,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="Becomes an opening turn of the user's.")] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
    last: Last = False,
    run_code: RunCode = False,
) -> None:
    """Talk to a trained model in the terminal.

    It sees as much of the latest turns as its context holds.
    """
    sampling = _sampling(context)
    trained = _load(context.obj / folder, last, run_code)
    if "user" not in trained.codec.marks:
        complain("This model was trained on no chat records, so it will only continue the text.", style="yellow")
    complain("/new starts again. Ctrl-C cuts a reply short, and Ctrl-D or /exit leaves.", style="dim")
    opening = [("user", system)] if system else []
    turns = list(opening)
    with suppress(EOFError, KeyboardInterrupt):
        for line in _typed_lines():
            if line == "/new":
                turns = list(opening)
                continue
            # A turn takes at least one token, so the model could not see any before these.
            turns = [*turns[-trained.card.context :], ("user", line)]
            turns.append(("assistant", _print_reply(trained, turns, sampling)))


def _typed_lines() -> Iterator[str]:
    """Yield the lines that are not empty, until the user asks to leave."""
    prompt = "> " if sys.stdin.isatty() else ""
    while (line := input(prompt).strip()) not in ("/exit", "/quit"):
        if line:
            yield line


def _print_reply(trained: "Trained", turns: list[tuple[str, str]], sampling: "Sampling") -> str:
    """Print the reply as it comes, and return as much of it as came before any Ctrl-C."""
    from nightloop.training.long.generation import Generation

    reply = ""
    generation = Generation.of_reply(trained, turns, sampling)
    with suppress(KeyboardInterrupt):
        for piece in generation:
            reply += piece
            print(printable(piece), end="", flush=True)
    print(flush=True)
    if generation.is_finished and generation.finish_reason == "length":
        complain(f"Cut short: the reply reached --max-tokens ({sampling.max_tokens}).", style="dim")
    return reply


@commands.command()
def serve(
    context: typer.Context,
    folder: Folder,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 is any free one.")] = 8000,
    last: Last = False,
    run_code: RunCode = False,
) -> None:
    """Serve a web chat and an OpenAI-compatible API.

    Only this machine can reach them.
    """
    from nightloop.orchestrator.workers.allocation import usable_cores
    from nightloop.serving import server

    with suppress(KeyboardInterrupt):
        server.serve(_load(context.obj / folder, last, run_code), port, usable_cores(), _print_address)


def _print_address(url: str) -> None:
    say(f"Chat at {url}\nThe API is at {url}/v1. Ctrl-C stops.")
