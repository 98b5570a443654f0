"""Adds our hook or our MCP server to the text of a client's settings, or takes it out, and changes nothing else."""

from collections.abc import Iterator
from typing import Any

import tomlkit

from nightloop.hooks import jsonc
from nightloop.hooks.clients.base import Client

HOOK = "nightloop.hooks.stop"
SERVER = "nightloop"
ALLOWED = ["permissions", "allow"]
BYTE_ORDER_MARK = "\ufeff"
Server = dict[str, Any] | None
"""The entry that our MCP server should have, or None if it should have none."""


def with_hook(text: str, client: Client, entry: dict[str, object]) -> str:
    """The settings with `entry` as our only hook."""
    ours = list(_our_hooks(text, client))
    if len(ours) == 1 and entry in jsonc.loads(text)["hooks"][client.event]:
        return text
    text = without_hook(text, client)
    for key, value in client.hook_preamble().items():
        if key not in jsonc.loads(text):
            text = _put(text, [key], value)
    return _put(text, ["hooks", client.event], [entry])


def without_hook(text: str, client: Client) -> str:
    while place := next(_our_hooks(text, client), None):
        text = _drop(text, place)
    return text


def with_json_server(text: str, server: Server) -> str:
    present = _value_at(jsonc.loads(text), ["mcpServers"], dict).get(SERVER)
    wanted = _keeping_added_keys(present, server)
    if wanted == present:
        return text
    if present is not None:
        text = _drop(text, ["mcpServers", SERVER])
    if wanted:
        text = _put(text, ["mcpServers", SERVER], wanted)
    return text


def with_toml_server(text: str, server: Server) -> str:
    document = tomlkit.parse(text.removeprefix(BYTE_ORDER_MARK))
    present = _value_at(document.unwrap(), ["mcp_servers"], dict).get(SERVER)
    wanted = _keeping_added_keys(present, server)
    if wanted == present:
        return text
    servers = document.setdefault("mcp_servers", tomlkit.table(is_super_table=True))
    if wanted:
        servers[SERVER] = wanted
    else:
        del servers[SERVER]
        if not servers:
            del document["mcp_servers"]
    mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
    return mark + tomlkit.dumps(document)


def with_rules(text: str, client: Client, may_edit: bool) -> str:
    """The client's permissions with our rules at the end of `allow`. The rule for edits follows that for our tools."""
    rules = [client.tool_rule]
    if may_edit:
        rules.append(client.edit_rule)
    if len(_our_rules(text, client)) >= len(rules):
        return text
    text = without_rules(text, client)
    for rule in rules:
        text = _put(text, ALLOWED, [rule])
    if "deny" not in jsonc.loads(text)["permissions"]:  # Cursor refuses a file that lacks either list
        text = _put(text, ["permissions", "deny"], [])
    return text


def without_rules(text: str, client: Client) -> str:
    for index in reversed(_our_rules(text, client)):
        text = jsonc.removed(text, [*ALLOWED, index])
    return text


def _our_rules(text: str, client: Client) -> list[int]:
    """The places of our rules in `allow`. A rule for edits that stands anywhere else is the user's."""
    allowed = _value_at(jsonc.loads(text), ALLOWED, list)
    if client.tool_rule not in allowed:
        return []
    first = allowed.index(client.tool_rule)
    if allowed[first + 1 : first + 2] == [client.edit_rule]:
        return [first, first + 1]
    return [first]


def _keeping_added_keys(present: Any, server: Server) -> Server:
    """Our entry, with whatever keys the user has added to it."""
    if server and isinstance(present, dict):
        return present | server
    return server


def _our_hooks(text: str, client: Client) -> Iterator[list[str | int]]:
    """The places of our hooks. An entry may be a handler itself, or a group of handlers."""
    entries = _value_at(jsonc.loads(text), ["hooks", client.event], list)
    for index, entry in enumerate(entries):
        place: list[str | int] = ["hooks", client.event, index]
        handlers = _handlers_in(entry)
        ours = [number for number, handler in enumerate(handlers) if _is_ours(handler)]
        if _is_ours(entry) or (ours and len(ours) == len(handlers)):
            yield place
        else:
            yield from ([*place, "hooks", number] for number in ours)


def _handlers_in(entry: Any) -> list[Any]:
    if isinstance(entry, dict) and isinstance(entry.get("hooks"), list):
        return entry["hooks"]
    return []


def _is_ours(handler: Any) -> bool:
    return isinstance(handler, dict) and f" -m {HOOK} " in str(handler.get("command"))


def _value_at(document: Any, place: list[str], kind: type) -> Any:
    """The object or list at `place`, or an empty one if it is missing."""
    for depth, key in enumerate(place):
        _require_kind(document, dict, place[:depth])
        if key not in document:
            return kind()
        document = document[key]
    _require_kind(document, kind, place)
    return document


def _require_kind(value: Any, kind: type, place: list[str]) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{'.'.join(place) or 'it'} is not of the kind that the client expects")


def _put(text: str, place: list[str], value: Any) -> str:
    """Writes a value at `place`, with any objects that are missing on the way. A list joins the one that is there."""
    document = jsonc.loads(text)
    for depth, key in enumerate(place):
        if key not in document:
            for outer in reversed(place[depth + 1 :]):
                value = {outer: value}
            return jsonc.added(text, place[:depth], key, value)
        document = document[key]
    [item] = value
    return jsonc.added(text, place, None, item)


def _drop(text: str, place: list[str | int]) -> str:
    """Removes the value at `place`, and every object or list that held nothing else."""
    holders = [jsonc.loads(text)]
    for key in place[:-1]:
        holders.append(holders[-1][key])
    while len(place) > 1 and len(holders.pop()) == 1:
        place = place[:-1]
    return jsonc.removed(text, place)
