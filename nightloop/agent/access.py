"""The agent's key: where it is found, and keeping it from trials."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from nightloop.errors import InputError
from nightloop.llm.key import read_key
from nightloop.runs.secrets import variables_in_file
from nightloop.runs.workspace import Workspace


def agent_key(workspace: Workspace) -> str:
    """Return the key that `key_env` names, or nothing if it names none.

    A service that starts after a reboot has no variables of the user's, so a `.env` beside loop.yaml is read too.
    """
    agent = workspace.config.loop.chat_agent
    if agent is None or agent.key_env is None:
        return ""
    environment = variables_in_file(workspace.root / ".env") | dict(os.environ)
    try:
        return read_key(environment, agent.key_env, agent.url, required=True)
    except InputError as error:
        raise workspace.file.error(("loop", "agent", "key_env"), str(error)) from None


@contextmanager
def withholding_key(workspace: Workspace) -> Iterator[None]:
    """Take the key's variable out of the environment, which workers and trials inherit."""
    agent = workspace.config.loop.chat_agent
    withheld = {}
    if agent and agent.key_env and agent.key_env in os.environ:
        withheld[agent.key_env] = os.environ.pop(agent.key_env)
    try:
        yield
    finally:
        os.environ.update(withheld)
