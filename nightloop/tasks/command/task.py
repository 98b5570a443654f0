"""The task of a search over the user's own program."""

import logging
from pathlib import Path
from typing import Any

from nightloop.config.kinds.command import CommandSection
from nightloop.config.placeholders import without_absent
from nightloop.config.space import starting_params
from nightloop.errors import InputError
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate, State
from nightloop.runs.views.read import SearchState, read_search
from nightloop.search.design import Design
from nightloop.tasks.base import Fingerprint, NamedDesign, Opened, Opening, Report, Task, has_been_tried
from nightloop.tasks.command.code import first_code, require_edits_to_parse, script_name, working_tree
from nightloop.tasks.command.deadline import (
    is_raised,
    reader_of_budget,
    require_a_reader_on_a_ladder,
    timed_out_under_an_earlier_deadline,
)
from nightloop.tasks.command.project import check_isolation, inputs_stamp
from nightloop.tasks.command.protection import (
    breach_since,
    changes_since,
    require_protected_files,
    seal_protected_files,
)
from nightloop.tasks.command.ready import ReadyCommand
from nightloop.tasks.command.runner import CommandRunner
from nightloop.tasks.command.seeds import changed_seed, read_seeds
from nightloop.tasks.fingerprint import incomparable

_log = logging.getLogger(__name__)

_LATER_KEYS = ("pattern", "wandb")
"""Keys that scores depend on, and that older searches lack. They are recorded and hashed only where they are set."""


class CommandTask(Task[CommandSection]):
    """Its candidates are snapshots of the project's code with parameters, and its score is what the program reports."""

    runner = CommandRunner

    def start_designs(self) -> list[NamedDesign]:
        self.workspace.create_storage()
        code = first_code(read_search(self.workspace).history) or working_tree(self.workspace)
        return [self._design_of(code)]

    def fingerprint(self) -> Fingerprint:
        values = self._values_of("run", "metric", "direction", "result", "protect", "root", *_LATER_KEYS)
        return {f"task.{key}": value for key, value in values.items()}

    def is_committed(self, history: History) -> bool:
        """A command that has never scored is still being mended, so it is held to nothing."""
        return history.counts[State.DONE] > 0

    def without_harmless_changes(self, present: Fingerprint, metadata: Metadata) -> Fingerprint:
        recorded = metadata.fingerprint
        # Removing one of the later keys is a change too.
        present = {f"task.{key}": None for key in _LATER_KEYS} | present
        # A new parameter may get its words in the command, as the earlier candidates leave those out.
        if without_absent(self.section.run, set(metadata.parameter_names)) == recorded["task.run"]:
            present["task.run"] = recorded["task.run"]
        # A later deadline changes no score, unless the program fits its work to it.
        if is_raised(recorded["budget.trial"], present["budget.trial"]):
            reader = reader_of_budget(self.workspace, self.section)
            if reader:
                raise incomparable(self.workspace, "budget.trial", f"{reader} reads it")
            present["budget.trial"] = recorded["budget.trial"]
        return present

    def comparison_key(self, split: str, report: Report) -> str:
        keys = ("kind", "run", "metric", "direction", "result", "protect", "deterministic", "root", *_LATER_KEYS)
        parts: list[object] = [self._values_of(*keys), self.workspace.config.budget.final_rung]
        if self.section.env:  # only a few digits of the hash are kept, so it gives away no secret
            parts.append(sorted(self.section.env.items()))
        return repr(tuple(parts))  # of built-in types only, so it does not depend on any class of ours

    def check_inputs(self) -> None:
        require_protected_files(self.workspace, self.section)
        self._require_input_files()
        require_a_reader_on_a_ladder(self.workspace, self.section)
        if self._runs_locally:
            check_isolation(self.workspace, self.section)

    def remark_before_run(self) -> str | None:
        history = read_search(self.workspace).history
        if not first_code(history):
            return None
        try:
            code = working_tree(self.workspace)
        except InputError as error:  # the search has its own copy, whatever has become of the tree
            _log.debug("The working tree could not be compared with the search's code: %s", error)
            return None
        if any(candidate.setting_id == code.id for candidate in history.entered()):
            return None
        return "This search keeps the code that it began with. To enter your edits since: `nightloop submit`."

    def open(self, opening: Opening) -> Opened:
        metadata = opening.metadata
        if opening.recorded and metadata.seals:
            self._require_input_files()
            require_a_reader_on_a_ladder(self.workspace, self.section)
            seals = metadata.seals
        else:
            self.check_inputs()
            opening.report("Sealing the protected files")
            seals = seal_protected_files(self.workspace, self.section)

        bounded_from = metadata.bounded_from or opening.trial_count + 1
        parameter_names = sorted({*metadata.parameter_names, *self.workspace.config.space})
        opening.report("Looking at the project's data and libraries")
        return Opened(
            task=self._ready(seals, bounded_from),
            metadata={"seals": seals, "parameter_names": parameter_names, "bounded_from": bounded_from},
        )

    def read_submission(self, entry: str | None) -> NamedDesign:
        if entry:
            raise InputError("This search runs a command, so it takes the whole working tree. Leave the path out.")
        return self._design_of(working_tree(self.workspace))

    def why_submitting_is_barred(self, search: SearchState) -> str | None:
        seals = search.metadata.seals
        if seals is None or not (search.running or self.is_committed(search.history)):
            return None  # the next run seals the protected files as they are
        return breach_since(self.workspace, self.section, seals)

    def changed_protected_files(self, metadata: Metadata) -> dict[Path, str | None]:
        if metadata.seals is None:
            return {}
        return changes_since(self.workspace, self.section, metadata.seals)

    def may_fare_better(self, search: SearchState, candidate: Candidate) -> bool:
        """It may if the deadline has been raised since it timed out, or if the inputs have changed since the run."""
        last_trial = search.history.trials_of(candidate.id)[-1]
        has_one_deadline = search.history.final_budget is None
        if has_one_deadline and timed_out_under_an_earlier_deadline(last_trial, self.workspace.config.budget):
            return True
        stamps = search.metadata.input_stamps
        return bool(stamps) and stamps[search.history.inputs] != inputs_stamp(self.workspace, self.section)

    def vet_submission(self, candidate: Candidate, history: History, entry: str | None) -> str | None:
        champion = history.champion()
        original = champion.code if champion else first_code(history)
        if original is None or candidate.code is None:
            return None
        config = self.workspace.config
        store = self.workspace.store
        if not has_been_tried(history, candidate):
            require_edits_to_parse(store, original, candidate.code)
        seed = changed_seed(read_seeds(config, store, original), read_seeds(config, store, candidate.code))
        if seed is None:
            return None
        return f"it sets a seed of its own, whose luck would pass for a gain on every rerun ({seed.place})"

    def _ready(self, seals: str, bounded_from: int) -> ReadyCommand:
        return ReadyCommand(self.workspace, self.section, seals, bounded_from)

    @property
    def _runs_locally(self) -> bool:
        return self.workspace.config.workers.address == "local"

    def _design_of(self, code: Code) -> NamedDesign:
        params = starting_params(self.workspace.config.space, usual={})
        return NamedDesign(script_name(self.section), Design(code, params))

    def _values_of(self, *keys: str) -> dict[str, Any]:
        """Return the section's values for those keys, in that order, without the later keys that are unset."""
        values = {key: getattr(self.section, key) for key in keys}
        return {key: value for key, value in values.items() if value is not None or key not in _LATER_KEYS}

    def _require_input_files(self) -> None:
        """Raise InputError for a pattern in `task.inputs` that matches everything, or nothing."""
        for index, pattern in enumerate(self.section.inputs):
            key = ("task", "inputs", index)
            names = self.workspace.tree.matching([pattern])
            if "." in names:
                raise self.workspace.file.error(key, "that is the whole project. Name its large files.")
            if not names and self._runs_locally:
                raise self.workspace.file.error(key, f"no file matches {pattern}. Check the path.")
