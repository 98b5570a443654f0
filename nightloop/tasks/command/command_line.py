"""The words and the environment that a trial's program is started with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nightloop.config import hydra
from nightloop.config.placeholders import escaped, filled
from nightloop.config.space import is_number
from nightloop.config.wandb.layout import run_config
from nightloop.config.wandb.macros import VARIABLE_MACRO, macro_words
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.sources import sources_in_use
from nightloop.tasks.command.wandb.agent import agent_environment


class CommandLine(NamedTuple):
    """A program's words, with every placeholder filled, and its environment."""

    words: list[str]
    environment: dict[str, str]


def command_line(
    job: CommandJob, view: ProjectView, provided: Mapping[str, str], environment: dict[str, str], scratch: Path
) -> CommandLine:
    """Fills in `task.run`. With `task.wandb`, it adds all that `wandb agent` would, with files in `scratch`."""
    params = {name: _redirected(value, view) for name, value in job.params.items()}
    words = [view.redirect(word) for word in job.task.run]
    for_hydra = _needs_hydras_spelling(job)
    if job.task.wandb is None:
        return CommandLine(filled(words, params, provided, for_hydra=for_hydra), environment)

    config = run_config(job.task.wandb, params, job.seed)
    environment = agent_environment(environment, config, job.task.metric, scratch, view.home)
    json_file = scratch / "config.json"
    json_file.write_text(json.dumps(config))
    macros = macro_words(config, str(json_file), for_hydra)
    words = [_with_variables(word, environment) for word in words]
    return CommandLine(filled(words, params, provided, macros, for_hydra), environment)


def _redirected(value: Any, view: ProjectView) -> Any:
    """Returns a parameter's value with each full path into the project made to lead into the view."""
    if isinstance(value, list):
        return [_redirected(inner, view) for inner in value]
    if isinstance(value, dict):
        return {name: _redirected(inner, view) for name, inner in value.items()}
    return view.redirect(value) if isinstance(value, str) else value


def _needs_hydras_spelling(job: CommandJob) -> bool:
    """Says whether Hydra reads the arguments. The code is not looked at if every value is spelled alike anyway."""
    has_groups = any(isinstance(entry, dict) for entry in (job.task.wandb or {}).values())
    if not has_groups and all(is_number(value) or isinstance(value, str | bool) for value in job.params.values()):
        return False
    if any(map(hydra.shows_in_word, job.task.run)):
        return True
    sources = sources_in_use(job.task.run, job.store, job.code)
    return any(hydra.USED_IN_CODE.search(text) for text in sources.values())


def _with_variables(word: str, environment: Mapping[str, str]) -> str:
    """Fills in each `${envvar:NAME}`. For a variable that is not set, `wandb agent` leaves the name."""
    return VARIABLE_MACRO.sub(lambda macro: escaped(environment.get(macro["name"], macro["name"])), word)
