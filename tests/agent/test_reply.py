"""The shapes in which models send an idea, and their edits."""

import difflib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightloop.agent.edits import apply_edits
from nightloop.agent.files import ShownFile
from nightloop.agent.markdown import fenced, split_blocks
from nightloop.agent.reply import read_idea
from nightloop.errors import InputError
from nightloop.runs.secrets import Mask
from tests.support import stack

SETTING = stack(d_model=48)
S = json.dumps(SETTING)
WRAPPED = json.dumps({"hypothesis": "Wider.", "setting": SETTING, "params": {"train.lr": 0.01}}, indent=1)
LR = {"train.lr": 0.01}


@pytest.mark.parametrize(
    ("reply", "params"),
    [
        (f"```json\n{WRAPPED}\n```", LR),
        (f"Sure!\r\n\r\n```JSON\r\n{WRAPPED}\r\n```\r\nGood luck {{:", LR),
        (f"Here it is: ```json\n{WRAPPED}```", LR),
        (f"```\n{WRAPPED}", LR),
        (f"~~~json\n[{WRAPPED}]\n~~~", LR),
        (f"```json\n{WRAPPED[1:-1]}\n```", LR),
        (f"My idea is {WRAPPED} and that's all.", LR),
        (f"Wider.\n```json\n{S}\n```", {}),
        (f"Wider. ```json {S} ```", {}),
        (f"Let me see.\n\n**Hypothesis:** Wider.\n\nSo:\n```json\n{S}\n```", {}),
        (f"## Hypothesis\nWider.\n```json\n{json.dumps(stack())}\n```\n```json\n{S}\n```", {}),
        (f'Wider.\n```json\n{{"forward": ...}}\n```\n```json\n{S}\n```\n```json\n{json.dumps(LR)}\n```', LR),
        (f'```json\n{{"Hypothesis": "Wider.", "parameters": {{"train": {{"lr": 0.01}}}}, {S[1:]}\n```', LR),
        (f'```jsonc\n{{// a comment\n"idea": "Wider.", /* more */ "model": {S}, "params": null,}}\n```', {}),
        (f"```python\n{json.loads(WRAPPED)!r}\n```", LR),
    ],
)
def test_every_shape_gives_the_same_idea(reply, params):
    idea = read_idea(reply, ["train.lr"], takes_settings=True)
    assert (idea.hypothesis, idea.setting, idea.params) == ("Wider.", SETTING, params)


def test_a_bare_setting_keeps_the_keys_that_the_recipe_has_too():
    setting = SETTING | {"positions": "learned", "dropout": 0.1}
    reply = json.dumps(setting | {"params": {"positions": "all"}})
    idea = read_idea(reply, ["positions", "dropout"], takes_settings=True)
    assert (idea.setting, idea.params) == (setting, {"positions": "all"})


def test_a_parameter_may_have_the_name_of_a_wrapper():
    idea = read_idea('{"model": "tree", "name": "a, }", "note": "See http://x # y"}', ["model", "name"], False)
    assert (idea.params, idea.hypothesis) == ({"model": "tree", "name": "a, }"}, "See http://x # y")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (f'```json\n{S}\n```\n```json\n{{"d_model" 3}}\n```', "malformed"),
        ('```json\n[{"a": 1}, {"a": 2}]\n```', "one object"),
        ('{"params": [1]}', "must be a JSON object"),
        ('{"a": ' + "[" * 100_000, "too deep"),
        ("<<<<<<< SEARCH\na\n=======\nb", "three marker lines"),
        ("x" * 600_000, "smaller change"),
    ],
    ids=range(6),
)
def test_a_broken_reply_is_told_why(reply, cause):
    with pytest.raises(InputError, match=cause):
        read_idea(reply, [], takes_settings=True)


PIECES = ["```", "json", "diff", "\n", "{", "}", '"edits"', '"params"', ":", "[", "]", '"', "1", ",", "@@\n", "+++ "]


@given(st.lists(st.sampled_from([*PIECES, "<<<<<<< SEARCH\n", "=======\n", ">>>>>>> REPLACE\n"])).map("".join))
def test_any_text_is_read_or_refused(reply):
    try:
        changed = apply_edits({"a.py": "1\n"}, read_idea(reply, ["a"], takes_settings=False).edits)
    except InputError:
        return
    assert changed.keys() <= {"a.py"}


@given(st.lists(st.sampled_from(["```", "````", "~~~", "x", "}", "\n"])).map("".join))
def test_nothing_in_a_file_closes_its_fence(text):
    assert [block.text for block in split_blocks(fenced(text))[1]] == [text.rstrip()]


FILES = {"src/train.py": "rate = 10\nrate = 1  \nsteps = 5\n", "model.py": "width = 2\nsteps = 5\n"}
REPLACEMENT = "<<<<<<< SEARCH\nrate = 1\n=======\nrate = 2\n>>>>>>> REPLACE"


def edited(reply, files=FILES):
    return apply_edits(files, read_idea(reply, [], takes_settings=False).edits, others=["score.py"])


@pytest.mark.parametrize(
    "reply",
    [
        f"src/train.py\n{REPLACEMENT}",
        f"In `src/train.py`:\n```python\n{REPLACEMENT}\n```",
        f"```\ntrain.py\n{REPLACEMENT}\n```",
        REPLACEMENT,
        '{"edits": [{"path": "./src/train.py", "old": "rate = 1", "new": "rate = 2"}]}',
        '{"files": {"src/train.py": "rate = 10\\nrate = 2\\nsteps = 5\\n"}}',
        "```diff\n--- a/src/train.py\n+++ b/src/train.py\n@@ -90,2 +90,2 @@\n rate = 10\n-rate = 1\n+rate = 2\n```",
    ],
)
def test_every_form_of_edit_gives_the_same_file(reply):
    assert edited(reply) == {"src/train.py": "rate = 10\nrate = 2\nsteps = 5\n"}


@given(st.lists(st.sampled_from(["keep", "drop", "change", "add"]), min_size=1, max_size=30))
def test_a_diff_gives_the_file_that_it_was_made_from(fates):
    old = ["top", *(f"line {number}" for number in range(len(fates)))]
    new = ["top"]
    for line, fate in zip(old[1:], fates, strict=True):
        new += {"keep": [line], "drop": [], "change": [line + " changed"], "add": [line, "more"]}[fate]
    diff = "\n".join(difflib.unified_diff(old, new, "a/f.py", "b/f.py", lineterm=""))
    files = {"f.py": "\n".join(old) + "\n"}
    assert (files | edited(fenced(diff, "diff"), files))["f.py"] == "\n".join(new) + "\n"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (f"score.py\n{REPLACEMENT}", "score.py may not be edited"),
        (f"../outside.py\n{REPLACEMENT}", "outside.py may not be edited"),
        (f"model.py\n{REPLACEMENT}", "is not in model.py"),
        (REPLACEMENT.replace("rate = 1", "steps = 5"), "Write the file's name"),
        (REPLACEMENT.replace("rate = 1", "rate"), "2 times"),
    ],
)
def test_an_edit_in_doubt_is_refused(reply, cause):
    with pytest.raises(InputError, match=cause):
        edited(reply)


def test_a_files_secrets_mark_and_line_ends_are_hidden_and_come_back():
    content = b'\xef\xbb\xbfapi_key = "first-secret"\r\nrate = 1\r\napi_key = "second-secret"\r\n'
    file = ShownFile(content, Mask().code)
    assert file.text == 'api_key = "[masked]"\nrate = 1\napi_key = "[masked]"\n'
    assert file.content_for(file.text.replace("1", "2")) == content.replace(b"1", b"2")
    with pytest.raises(InputError, match="hides a secret"):
        file.content_for(file.text.replace("api_key", "key"))
