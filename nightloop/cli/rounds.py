"""The command that shows what the built-in agent asked its model, and what it was told."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from nightloop.cli.output import AsJson, clock_time, print_heading, print_json, print_table, printable, say
from nightloop.config.loop_yaml import Loop
from nightloop.runs.views.agent import AgentStatus
from nightloop.runs.workspace import open_workspace

if TYPE_CHECKING:
    from nightloop.orchestrator.commands.agent import Judged

commands = typer.Typer()


@commands.command()
def rounds(
    context: typer.Context,
    number: Annotated[int | None, typer.Argument(min=1, max=10**15, help="Print this round in full.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in agent's requests, or print one round's prompts and replies."""
    from nightloop.orchestrator.commands.agent import read_rounds

    found = read_rounds(open_workspace(context.obj), number)
    if as_json:
        print_json([asdict(one.exchange) | {"candidate": one.candidate, "verdict": one.verdict} for one in found])
    elif number:
        _print_in_full(found)
    elif found:
        headers = [">round", "at", ">tokens in", ">out", "outcome", "verdict", "hypothesis, or what was wrong"]
        print_table(headers, map(_row, found))
    else:
        say("The built-in agent has made no request. It needs `loop.agent: {url: ..., model: ...}`.")


def agent_facts(status: AgentStatus, loop: Loop) -> dict[str, str]:
    """Return the lines that `status`, `doctor` and `enable` have for the built-in agent."""
    used = f"{status.rounds} of {loop.max_rounds}; {status.submitted} of {status.replies} replies valid"
    used += f"; {status.tokens:,} of {loop.max_tokens:,} tokens"
    if status.dollars is not None:
        used += f"; ${status.dollars:.2f} of ${loop.max_spend:g}"
    elif status.replies:
        used += "; spend is not counted, as loop.agent has no prices"
    return {"Agent": f"{status.model}, {status.activity}", "Rounds": used}


def _row(judged: "Judged") -> list[object]:
    exchange = judged.exchange
    about = "~" if exchange.estimated else ""
    return [
        exchange.round,
        clock_time(exchange.began),
        f"{about}{exchange.prompt_tokens:,}",
        f"{about}{exchange.reply_tokens:,}",
        exchange.outcome,
        judged.verdict,
        printable(" ".join(exchange.detail.split())),
    ]


def _print_in_full(found: list["Judged"]) -> None:
    """Print a round as a conversation. A prompt that is sent again is not printed again."""
    last_prompt = None
    for judged in found:
        exchange = judged.exchange
        prompt = exchange.messages[0]["content"]
        if prompt != last_prompt:
            print_heading(f"--- Prompt to {exchange.model}, at {clock_time(exchange.began)}")
            say(printable(prompt))
        last_prompt = prompt
        if exchange.reply:
            print_heading(f"--- Reply, {exchange.reply_tokens:,} tokens in {exchange.seconds:.1f} s")
            say(printable(exchange.reply))
        outcome = exchange.outcome.capitalize()
        if judged.candidate:
            outcome += f" as {judged.candidate}; verdict: {judged.verdict or 'none yet'}"
        print_heading(f"--- {outcome}")
        say(printable(exchange.detail))
