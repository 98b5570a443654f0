"""The manual against the code."""

import json
import re
import runpy
from pathlib import Path

import pytest
from pydantic import BaseModel

from nightloop.config.kinds.command import CommandSection
from nightloop.config.kinds.lm import LmSection
from nightloop.config.kinds.python import PythonSection
from nightloop.config.loop_yaml import Config, load_config
from nightloop.config.recipe import Recipe
from nightloop.models.fields import REQUIRED
from nightloop.models.parse import parse
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import LM_HEAD, ROOT
from nightloop.models.specs.residuals import RESIDUALS

REPOSITORY = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]}
FIELDS = {"root": ROOT, "lm_head": LM_HEAD} | {name: spec.fields for name, spec in (MECHANISMS | RESIDUALS).items()}


def page(name):
    return PAGES[REPOSITORY / "docs" / name]


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def field_row(name, field):
    default = "required" if field.default is REQUIRED else "derived" if callable(field.default) else None
    options = ", ".join(f"`{option}`" for option in field.schema().get("enum", ()))
    meaning = field.doc + f": {options}" * bool(options)
    return f"| `{name}` | {default or f'`{json.dumps(field.default)}`'} | {meaning} |"


@pytest.mark.parametrize("owner", FIELDS)
def test_every_field_of_the_language_is_documented(owner):
    assert [row for item in FIELDS[owner].items() if (row := field_row(*item)) not in page("language.md")] == []


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        yield from keys(field.annotation, f"{prefix}{name}.") if section else [prefix + name]


def test_every_key_and_default_recipe_value_is_documented():
    every_key = {
        *keys(Config),
        *keys(LmSection, "task."),
        *keys(CommandSection, "task."),
        *keys(PythonSection, "task."),
    } - {"task"}
    assert [key for key in every_key if f"`{key}`" not in page("configuration.md")] == []
    assert [
        name for name, value in Recipe().params.items() if f"| `{name}` | {value} |" not in page("training.md")
    ] == []


def test_examples_are_valid(tmp_path):
    assert [parse(json.loads(block)) for block in blocks("json")]
    assert blocks("yaml")
    for block in blocks("yaml"):
        (tmp_path / "loop.yaml").write_text(block, "utf-8")
        load_config(tmp_path / "loop.yaml")


def test_the_command_reference_is_the_real_help():
    assert runpy.run_path(str(REPOSITORY / "docs/commands.py"))["page"]() == page("commands.md")


def test_the_source_files_that_the_manual_names_exist():
    packages = "|".join(path.name for path in (REPOSITORY / "nightloop").iterdir() if path.is_dir())
    pattern = rf"`((?:nightloop|tests|benchmarks|{packages})/[\w/]*(?:\.py|/))`"
    texts = [text for path, text in PAGES.items() if path.name != "CHANGELOG.md"]
    names = {name for text in texts for name in re.findall(pattern, text)}
    assert "search/verdicts/reruns.py" in names
    places = [REPOSITORY, REPOSITORY / "nightloop"]
    is_stored_data = re.compile(r"runs/(NAME/.*)?").fullmatch
    missing = [name for name in names if not is_stored_data(name) and not any((at / name).exists() for at in places)]
    assert missing == []


def test_links_lead_somewhere():
    links = [(path, link) for path, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []
    for path, text in PAGES.items():
        for link, heading in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[(path.parent / link).resolve() if link else path], re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], path
