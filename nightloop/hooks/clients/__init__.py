"""A new client is one file, a place in this table, and its name in `runs.config.AGENTS`."""

from nightloop.hooks.clients.base import Client, Payload
from nightloop.hooks.clients.claude import Claude
from nightloop.hooks.clients.codex import Codex
from nightloop.hooks.clients.cursor import Cursor
from nightloop.hooks.clients.gemini import Gemini
from nightloop.hooks.clients.grok import Grok

__all__ = ["CLIENTS", "Client", "Payload", "sender"]

# Grok comes first, as some of its versions send Claude's fields beside their own.
CLIENTS: dict[str, Client] = {client.name: client for client in (Grok(), Cursor(), Gemini(), Codex(), Claude())}


def sender(payload: Payload, entry: str) -> Client:
    return next((client for client in CLIENTS.values() if client.sent(payload)), None) or CLIENTS[entry]
