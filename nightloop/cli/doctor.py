"""The command that shows what this machine offers a search."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from nightloop.cli.output import AsJson, print_facts, print_json, working
from nightloop.cli.rounds import agent_facts
from nightloop.runs import switch as switches
from nightloop.runs.views.agent import agent_status
from nightloop.runs.views.format import format_scores
from nightloop.runs.workspace import Workspace, find_root, open_workspace, service_running
from nightloop.units import format_duration

commands = typer.Typer()
HIDDEN_FILES_SHOWN = 10
GIGABYTE = 1e9


@commands.command()
def doctor(
    context: typer.Context,
    trial: Annotated[bool, typer.Option("--trial", help="Also run one whole trial of llama on the task.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check what this machine offers a search.

    That is the hardware, how much a trial's budget teaches on it, and how a command's trials are isolated.
    """
    from nightloop.orchestrator.commands.doctor import FEW_STEPS, check_up

    workspace = None
    if trial or find_root(context.obj):
        workspace = open_workspace(context.obj)
    with working("Timing llama on this machine"):
        report = check_up(workspace, trial)
    if workspace:
        report |= _loop_and_hook(workspace.root)
    agent = workspace and agent_status(workspace)
    if workspace and agent:
        report["agent"] = asdict(agent) | {"endpoint": _probe_endpoint(workspace)}
    if as_json:
        print_json(report)
        return
    facts = _machine_facts(report)
    if report["hidden"]:
        facts["Hidden"] = ", ".join(report["hidden"][:HIDDEN_FILES_SHOWN]) + " (left by earlier runs)"
    if workspace:
        facts["Loop"] = _loop_line(**report["loop"])
        facts["Hook"] = _hook_line(**report["hook"])
    if workspace and agent:
        facts |= agent_facts(agent, workspace.config.loop) | {"Endpoint": report["agent"]["endpoint"]}
    if report["trial"]["steps"] < FEW_STEPS:
        facts["Advice"] = (
            f"under {FEW_STEPS} steps, the fastest model wins whatever its design: raise the trial's budget"
        )
    print_facts(facts)


def _probe_endpoint(workspace: Workspace) -> str:
    from nightloop.orchestrator.commands.agent import probe_chat_agent

    with working("Asking the agent's model"):
        return probe_chat_agent(workspace)


def _loop_and_hook(root: Path) -> dict[str, Any]:
    from nightloop.hooks.install import installed

    switch = switches.read(root)
    return {
        "loop": {"enabled": switch.enabled, "service": service_running(root), "boot": switch.boot},
        "hook": {"installed": installed(root), "has_fired": bool(switch.hook_fired)},
    }


def _machine_facts(report: dict[str, Any]) -> dict[str, object]:
    hardware = report["hardware"]
    trial = report["trial"]
    memory = report["memory"] / GIGABYTE
    worker_memory = report["worker_memory"] / GIGABYTE
    return {
        "Software": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "Machine": f"{report['cores']} cores, {memory:.0f} GB, {report['gpus']} GPUs seen by torch",
        "Workers": f"{report['workers']} x {hardware['device']}, {worker_memory:.1f} GB each",
        "Precision": hardware["precision"],
        "Kernels": _kernels_line(hardware["kernels"]),
        "Speed": f"llama trains at {report['tokens_per_second']:,.0f} tokens/s on one worker",
        "One trial": f"{format_duration(trial['seconds'])}: {trial['tokens']:,} tokens, {trial['steps']} steps",
        "Ladder": report.get("ladder"),
        "Bits/byte": format_scores(report.get("scores", {})) or None,
        "Isolation": _isolation_line(**report["isolation"]),
    }


def _kernels_line(kernels: str) -> str:
    if kernels == "cuda":
        return "torch's own, in a CUDA graph"
    if kernels == "triton":
        return "torch's and our Triton ones, in a CUDA graph"
    if kernels != "off":
        return f"C, {kernels}"
    plain = "plain torch, with its CSR product for connectomes"
    if sys.platform == "win32":
        return f"{plain}. Windows has no faster ones"
    return f"{plain}. Installing with gcc or clang adds faster ones"


def _isolation_line(way: str, reason: str | None, refusal: str | None) -> str:
    if refusal:
        return f"copies, but a search would be refused: {refusal}"
    if reason:
        return f"copies: a command's trials get private copies of the project, because {reason}"
    return f"{way}: a command's trials get a copy-on-write view at the project's own path"


def _loop_line(enabled: bool, service: bool, boot: str | None) -> str:
    if not enabled:
        return "off"
    service_state = "running" if service else "NOT running"
    return f"on; service {service_state}; boot service: {boot or 'none'}"


def _hook_line(installed: list[str], has_fired: bool) -> str:
    if not installed:
        return "not installed"
    line = f"installed for {', '.join(installed)}"
    if has_fired:
        return line
    return f"{line}; it has never fired, so it may lack approval"
