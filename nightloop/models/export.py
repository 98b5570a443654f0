"""A setting as one Python file that needs only torch. Its operators are the very source that the compiler runs."""

import ast
import hashlib
import json
import re
import textwrap

from nightloop.models.canonical import canonical
from nightloop.models.library import definitions_for, imports_for
from nightloop.models.parse import parse
from nightloop.models.plan import Call, plan
from nightloop.models.setting import Setting

WIDTH = 120
_HEADER = '''"""A language model, exported by nightloop. `build(vocab_size)`, at the end, makes it; it needs only torch.

Comments in `build` name the places in SETTING that its lines come from. Until the code is edited,
`nightloop setting export THIS.py --out THIS.json` gives the setting back.
"""
'''
_CHECKSUM = re.compile(r"^# checksum: (\w+)$", re.MULTILINE)


def export(setting: Setting) -> str:
    document = canonical(setting)
    builder = _Builder()
    result = builder.expression(plan(parse(document)), indent=4, used=len("return "))  # so paths fit the document
    definitions = definitions_for(builder.targets)
    build = "\n".join(["def build(vocab_size: int) -> nn.Module:", *builder.statements, f"    return {result}"])
    preamble = f'{_HEADER}\n{imports_for(definitions)}\n\nSETTING = """\n{format_json(document)}\n"""'
    code = "\n\n\n".join([preamble, *(definition.source for definition in definitions), build])
    return f"{code}\n\n\n# checksum: {_checksum(code)}\n"


def embedded_setting(source: str) -> str:
    """The JSON that an exported file was made from. The file is never run."""
    setting, checksum = re.search(r'^SETTING = """(.*?)"""', source, re.MULTILINE | re.DOTALL), _CHECKSUM.search(source)
    if not setting or not checksum:
        raise ValueError("it was not written by `nightloop setting export`, so it holds no setting.")
    if checksum[1] != _checksum(source):
        raise ValueError("its code was edited after export, so it is no longer the SETTING at its top. Use that JSON.")
    return setting[1]


def setting_at_top(source: str) -> str:
    """The text of SETTING, however the file has been edited or formatted since."""
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name("SETTING")], ast.Constant(str(text))):
                return text
    raise ValueError("it holds no setting.")


def _checksum(source: str) -> str:
    """Blind to blank lines, comment lines and trailing space."""
    lines = [line.rstrip() for line in source.splitlines() if line.strip()[:1] not in ("", "#")]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def format_json(value: object, indent: int = 0, used: int = 0, width: int = WIDTH) -> str:
    """JSON that breaks lines only where it has to."""
    flat = json.dumps(value)
    if indent + used + len(flat) < width or not isinstance(value, dict | list):
        return flat
    if isinstance(value, list):
        return _block(
            "[", [format_json(entry, indent + 2, 0, width) for entry in value], "]", indent, step=2, comma=False
        )
    entries = [f'"{key}": {format_json(entry, indent + 2, len(key) + 4, width)}' for key, entry in value.items()]
    return _block("{", entries, "}", indent, step=2, comma=False)


def _block(opening: str, entries: list[str], closing: str, indent: int, step: int = 4, comma: bool = True) -> str:
    margin = " " * (indent + step)
    if all("\n" not in entry and len(entry) < 40 for entry in entries):  # short ones share lines
        unbreakable = ", ".join(entry.replace(" ", "\0") for entry in entries)
        body = "\n".join(textwrap.wrap(unbreakable, WIDTH - 1 - len(margin), break_on_hyphens=False))
        body = textwrap.indent(body, margin).replace("\0", " ")
    else:
        body = ",\n".join(margin + entry for entry in entries)
    return f"{opening}\n{body}{',' * comma}\n{' ' * indent}{closing}"


class _Builder:
    """Prints a plan. A named Call becomes a variable, and each distinct sublayer a small function."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.targets: set[str] = set()
        self._assigned: set[Call] = set()
        self._functions: dict[tuple[str, str], str] = {}

    def expression(self, value: object, indent: int, used: int = 0) -> str:
        if isinstance(value, list):
            return _fitted("[", [self.expression(entry, indent + 4) for entry in value], "]", indent, used)
        if not isinstance(value, Call):
            return json.dumps(value) if isinstance(value, str | dict) else repr(value)
        if not value.name:
            return self._use(value, indent, used)
        if value not in self._assigned:
            self._assigned.add(value)
            text = self._use(value, 4, len(value.name) + 3)
            comment = "" if text.endswith("()") and value.keywords else f"\n    # {value.path}\n"
            self.statements.append(f"{comment if self.statements else comment[1:]}    {value.name} = {text}")
        return value.name

    def _use(self, call: Call, indent: int, used: int) -> str:
        if not call.function:
            return self._call(call, indent, used)
        text = self._call(call, 8, len("return "))
        if (call.path, text) not in self._functions:
            name = self._functions[call.path, text] = f"{call.function}_{len(self._functions) + 1}"
            self.statements.append(f"\n    def {name}() -> Sublayer:  # {call.path}\n        return {text}\n")
        return f"{self._functions[call.path, text]}()"

    def _call(self, call: Call, indent: int, used: int) -> str:
        name = call.target.split(".")[1]
        self.targets.add(name)
        arguments = [
            f"{key}={key if key == 'vocab_size' else self.expression(value, indent + 4, len(key) + 1)}"
            for key, value in call.keywords.items()
        ]
        return _fitted(f"{name}(", arguments, ")", indent, used)


def _fitted(opening: str, entries: list[str], closing: str, indent: int, used: int) -> str:
    flat = f"{opening}{', '.join(entries)}{closing}"
    return flat if "\n" not in flat and indent + used + len(flat) < WIDTH else _block(opening, entries, closing, indent)
