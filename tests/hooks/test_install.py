import json
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightloop.errors import InputError
from nightloop.hooks import jsonc
from nightloop.hooks.clients.registry import CLIENTS
from nightloop.hooks.install import hook_command, install, uninstall
from tests.orchestrator.loop.project import project

THEIRS = {"type": "command", "command": "echo // é /* */"}
COMMENTED = """\ufeff// My settings
{
\t"theme": "dark", // "hooks": 1,
\t"hooks": {
\t\t/* none yet, */ "BeforeTool": []
\t} // last
}
""".replace("\n", "\r\n")


def files(root):
    return {path: path.read_bytes() for path in root.glob(".*/**/*") if path.is_file() and ".git" not in path.parts} | {
        path: path.read_bytes() for path in root.glob(".mcp.json")
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


@pytest.mark.parametrize(
    ("name", "event", "handler", "server"),
    [
        ("claude", "Stop", {"type": "command", "timeout": 30}, {}),
        ("grok", "Stop", {"type": "command", "timeout": 30}, {}),
        ("codex", "Stop", {"type": "command", "timeout": 30}, {"default_tools_approval_mode": "approve"}),
        ("gemini", "AfterAgent", {"type": "command", "name": "nightloop", "timeout": 30000}, {"trust": True}),
        ("cursor", "stop", {"timeout": 30, "loop_limit": None}, {}),
    ],
)
def test_each_client_gets_the_shape_that_it_documents(root, cli, name, event, handler, server):
    cli(project(root), "hook", "install", name)
    client, handler = CLIENTS[name], handler | {"command": hook_command(CLIENTS[name], root)}
    settings = json.loads((root / client.hook_file).read_bytes())
    assert settings["hooks"] == {event: [handler if name == "cursor" else {"hooks": [handler]}]}
    assert settings.get("version") == (1 if name == "cursor" else None)
    text = (root / client.mcp_file).read_text("utf-8")
    servers = tomllib.loads(text)["mcp_servers"] if name in ("codex", "grok") else json.loads(text)["mcpServers"]
    assert (servers["nightloop"]["args"][-3:], servers["nightloop"] | server) == (
        ["-C", str(root), "mcp"],
        servers["nightloop"],
    )
    cli(root, "hook", "uninstall", name)
    assert [path.name for path in root.glob(".*")] == [".git"]


@pytest.mark.parametrize("name", CLIENTS)
def test_all_else_is_kept_to_the_byte(root, cli, name):
    client, servers = CLIENTS[name], {"mcpServers": {"other": {"command": "x"}}}
    toml = '# mine\nmodel = "a"\n\n[mcp_servers.other]\ncommand = "x"\n'
    write(project(root) / client.mcp_file, toml if client.mcp_file.endswith("toml") else json.dumps(servers, indent=4))
    own = {"version": 1, "hooks": {client.event: [{"hooks": [THEIRS]}], "Other": []}, **servers}
    write(root / client.hook_file, json.dumps(own))
    before = files(root)
    cli(root, "hook", "install", name)
    installed = files(root)
    assert json.loads(installed[root / client.hook_file])["hooks"][client.event][0] == {"hooks": [THEIRS]}
    assert ("installed already" in cli(root, "hook", "install", name), files(root)) == (True, installed)
    cli(root, "hook", "uninstall", name)
    assert {path: text.rstrip() for path, text in files(root).items()} == {p: t.rstrip() for p, t in before.items()}


def test_comments_line_ends_modes_and_links_survive(root, cli, tmp_path):
    write(real := tmp_path / "dotfiles/settings.json", COMMENTED)
    real.chmod(0o600)
    (project(root) / ".gemini").mkdir()
    (root / ".gemini/settings.json").symlink_to(real)
    cli(root, "hook", "install", "gemini")
    text = real.read_bytes().decode()
    assert set(jsonc.loads(text)["hooks"]) == {"BeforeTool", "AfterAgent"}
    assert (re.search(r"[^\r]\n", text), real.stat().st_mode & 0o777) == (None, 0o600)
    cli(root, "hook", "uninstall", "gemini")
    assert real.read_bytes().decode() == COMMENTED


def test_an_older_entry_of_ours_is_replaced_even_inside_the_users_group(root, cli):
    old = {"type": "command", "command": "/old/python -P -m nightloop.hooks.stop claude /old"}
    write(project(root) / ".claude/settings.json", json.dumps({"hooks": {"Stop": [{"hooks": [old, THEIRS]}]}}))
    cli(root, "hook", "install", "claude")
    theirs, ours = json.loads((root / ".claude/settings.json").read_bytes())["hooks"]["Stop"]
    assert (theirs, "/old" in json.dumps(ours)) == ({"hooks": [THEIRS]}, False)


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("claude", ".claude/settings.json", '{"a": 1,}'),
        ("claude", ".claude/settings.json", '{"hooks": {"Stop": "x"}}'),
        ("claude", ".claude/settings.json", '{"hooks": {}, "hooks": {}}'),
        ("claude", ".mcp.json", "[]"),
        ("gemini", ".gemini/settings.json", "[" * 10**5),
        ("codex", ".codex/config.toml", "model = "),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_parsed_is_refused_and_nothing_is_written(root, cli, name, file, text):
    write(project(root) / file, text)
    for command in (["hook", "install", name], ["enable", "--attach", name]):
        with pytest.raises(InputError, match=f"{re.escape(file)} cannot be read, so nothing was changed"):
            cli(root, *command)
    assert files(root) == {root / file: text.encode()}


VALUES = st.recursive(
    st.none() | st.integers() | st.text('/*",}\\\né', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab/", max_size=2), inner, max_size=3),
)


@given(
    st.dictionaries(st.text("ab/", max_size=2), VALUES, max_size=4),
    VALUES,
    st.sampled_from(["\n", " // }, \n", "/*,*/"]),
)
def test_an_edit_of_the_text_is_that_edit_of_the_value(document, value, line_end):
    text = json.dumps(document, indent=1).replace("\n", line_end)
    assert jsonc.loads(jsonc.added(text, [], "new", value)) == document | {"new": value}
    for key in document:
        assert jsonc.loads(jsonc.removed(text, [key])) == {one: document[one] for one in document if one != key}


def test_cursor_may_use_our_tools_and_only_a_headless_one_may_edit(root):
    path = root / ".cursor/cli.json"
    theirs = '{"permissions": {"allow": ["Write(**/*)"], "deny": ["Shell(rm)"]}}'
    write(path, theirs)
    for headless, ours in [(False, ["Mcp(nightloop:*)"]), (True, ["Mcp(nightloop:*)", "Write(**/*)"])]:
        install(CLIENTS["cursor"], root, headless)
        assert install(CLIENTS["cursor"], root) == []
        assert json.loads(path.read_bytes())["permissions"] == {"allow": ["Write(**/*)", *ours], "deny": ["Shell(rm)"]}
    uninstall(CLIENTS["cursor"], root)
    assert json.loads(path.read_bytes()) == json.loads(theirs)

    path.unlink()
    install(CLIENTS["cursor"], root)
    assert json.loads(path.read_bytes()) == {"permissions": {"allow": ["Mcp(nightloop:*)"], "deny": []}}
