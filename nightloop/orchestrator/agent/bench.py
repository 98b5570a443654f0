"""The champion as a model sees it in one round, and the way from the model's reply to a submission."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nightloop.agent.edits import apply_edits, whole_file
from nightloop.agent.files import ShownFile, editable_files
from nightloop.agent.prompt import Context, write_prompt
from nightloop.agent.reply import Idea, read_idea
from nightloop.config.chat_agent import ChatAgent
from nightloop.config.recipe import PREFIX
from nightloop.errors import InputError
from nightloop.llm.key import without_key
from nightloop.orchestrator.commands.submit import submit
from nightloop.orchestrator.engine.brief import brief_for_chat
from nightloop.runs.code.tree import edited_snapshot
from nightloop.runs.ledger.history import History
from nightloop.runs.secrets import MASK
from nightloop.runs.views.diff import mask_of
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.tasks.base import NamedDesign
from nightloop.tasks.registry import task_of

MODEL_FILE = "model.py"
SENDER = "agent"
_DEFINES_BUILD = re.compile(r"(?m)^(?:def build\b|build *=)")


class Submitted(NamedTuple):
    """An idea that is in the queue."""

    number: int
    hypothesis: str


class Bench:
    """One round's champion. Whatever a model changes in it goes to the code store, and never to the user's tree."""

    def __init__(self, workspace: Workspace, agent: ChatAgent, history: History, key: str) -> None:
        champion = history.champion()
        assert champion is not None
        self._workspace = workspace
        self._agent = agent
        self._history = history
        self._champion = champion
        self._key = key
        self._mask = mask_of(workspace)
        self._takes_settings = workspace.config.task.traits.edits_settings
        self._files = {name: ShownFile(content, self._masked_code) for name, content in self._open_files().items()}
        self._texts = {name: file.text for name, file in self._files.items()}

    @property
    def takes_code(self) -> bool:
        """Whether a reply may have more in it than JSON."""
        return bool(self._files) or self._agent.model_files

    def prompt(self, last_error: str, context: Context) -> str:
        brief = partial(brief_for_chat, self._workspace, self._history)
        config = self._workspace.config
        return self.masked(write_prompt(config, self._champion, self._texts, brief, last_error, context))

    def masked(self, text: str) -> str:
        """Return a text without the secrets that the search knows of, and fit to be stored."""
        return self._mask(without_key(text, self._key, MASK)).encode(errors="replace").decode()

    def submit(self, reply: str, name: str) -> Submitted:
        """Submit the idea in a reply, under that name. An InputError says why it cannot be, and costs no trial."""
        config = self._workspace.config
        parameters = {*config.space, *config.usual_params, *(name.removeprefix(PREFIX) for name in config.usual_params)}
        idea = read_idea(reply, parameters, self._takes_settings)
        design = self._model_of(idea) if self._takes_settings else self._project_of(idea)
        if design is None and not idea.params:
            raise InputError("The reply has no JSON block with a change in it.")
        # A value that is only repeated is not held to, so it follows a new champion's.
        params = {name: value for name, value in idea.params.items() if not self._is_the_champions(name, value)}
        entry = NamedDesign(name, design or Design.of(self._champion))
        receipt = submit(self._workspace, entry, idea.hypothesis, params, sender=SENDER)

        if receipt.candidate.id == self._champion.id:
            raise InputError("That is the champion itself. Change something.")
        if receipt.repeat:
            raise InputError(f"That is {receipt.as_json()['reason']}. Try something else.")
        if receipt.settled:
            _, reason = receipt.settled
            raise InputError(f"It was rejected: {reason}.")
        assert receipt.submission is not None
        return Submitted(receipt.submission, idea.hypothesis)

    def _open_files(self) -> dict[str, bytes]:
        """Return the champion's files that loop.yaml lets the model see and edit."""
        code = self._champion.code
        if code and self._takes_settings and self._agent.model_files:
            return {MODEL_FILE: self._workspace.store.model_source(code)}
        if code and not self._takes_settings and self._agent.editable:
            return editable_files(self._workspace, code, self._agent.editable)
        return {}

    def _masked_code(self, line: str) -> str:
        return self._mask.code(without_key(line, self._key, MASK))

    def _is_the_champions(self, name: str, value: Any) -> bool:
        params = self._champion.params
        return name in params and json.dumps(params[name]) == json.dumps(value)

    def _project_of(self, idea: Idea) -> Design | None:
        """Return the champion's code with the idea's edits, or None if it has none."""
        edits = idea.edits
        code_is_an_illustration = idea.params and not self._files
        if not (edits or code_is_an_illustration):
            edits = list(map(whole_file, idea.code))
        if not edits:
            return None
        code = self._champion.code
        if not (self._files and code):
            raise InputError("No file may be edited in this search. Send only parameters.")
        store = self._workspace.store
        others = [name for name in store.files(code) if "." in name and name not in self._files]
        changed = apply_edits(self._texts, edits, others)
        contents = {name: self._files[name].content_for(text) for name, text in changed.items()}
        return Design(edited_snapshot(store, code, contents), self._champion.params)

    def _model_of(self, idea: Idea) -> Design | None:
        """Return the idea's setting or model file, or None if it has neither."""
        sources = [block.text + "\n" for block in idea.code if _DEFINES_BUILD.search(block.text)]
        if idea.setting:
            is_whole = "forward" in map(str.lower, idea.setting) or self._champion.code
            setting = idea.setting if is_whole else self._champion.setting | idea.setting
            return self._read_design("setting.json", json.dumps(setting).encode())
        if not (sources or idea.edits):
            return None
        if not self._agent.model_files:
            raise InputError("Code is not allowed in this search. Send a setting in JSON.")
        if sources and not self._files:
            return self._read_design(MODEL_FILE, sources[-1].encode())
        if not self._files:
            raise InputError("The champion has no file to edit. Send a whole setting, or a whole model file.")
        text = sources[-1] if sources else (self._texts | apply_edits(self._texts, idea.edits))[MODEL_FILE]
        return self._read_design(MODEL_FILE, self._files[MODEL_FILE].content_for(text))

    def _read_design(self, name: str, content: bytes) -> Design:
        """Read a setting or a model file, just as `nightloop submit` would."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            path.write_bytes(content)
            try:
                return task_of(self._workspace).read_design(path)
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from None
