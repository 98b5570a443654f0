"""The task of a search over language models."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nightloop.config.kinds.lm import LmSection
from nightloop.connectome.about import read_about, sizes_of
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS, setting_files
from nightloop.models.fields import Values
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.format import BASELINE_NAMES
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves
from nightloop.tasks.base import Fingerprint, NamedDesign, Opened, Opening, Report, Task, has_been_tried
from nightloop.tasks.fingerprint import incomparable
from nightloop.tasks.lm.designs import demands_of, read_design
from nightloop.tasks.lm.own_graph import on_graph
from nightloop.tasks.lm.ready import prepare_task
from nightloop.tasks.lm.runner import LmRunner
from nightloop.tasks.lm.sizes import breach_of, within_constraints
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import Corpus
from nightloop.training.data.sources import is_named
from nightloop.training.data.task_data import check_files
from nightloop.training.sizes import size_breach


class LmTask(Task[LmSection]):
    """Its candidates are settings and model files, and its score is their bits per byte on held-out text."""

    runner = LmRunner

    def settled(self, report: Report) -> Workspace:
        if not self.workspace.has_open_defaults:
            return self.workspace
        return self.workspace.fitted_to(prepare_task(self.workspace, report).corpus.count("train"))

    def start_designs(self) -> list[NamedDesign]:
        named = self._named_starts()
        fitted = [within_constraints(start, self.section.constraint_list, self._demands) for start in named]
        starts = [start for start in fitted if start]
        if not starts:
            setting = named[0].design.setting
            assert isinstance(setting, Setting)
            breach = breach_of(setting, self.section.constraint_list, self._demands)
            cause = f"no start candidate keeps them, even if it is made narrower. For {named[0].name}, {breach}"
            raise self.workspace.file.error(("task", "constraints"), f"{cause}. Name one that does in task.start.")
        return starts

    def remark_before_run(self) -> str | None:
        if not self.section.constraints:
            return None
        kept = {start.design.id for start in self.start_designs()}
        names = [start.name for start in self._named_starts() if start.design.id not in kept]
        if not names:
            return None
        return f"To keep task.constraints, these start candidates are made narrower or left out: {', '.join(names)}."

    def _named_starts(self) -> list[NamedDesign]:
        demands = demands_of(self.workspace)
        starts = []
        for index, entry in enumerate(self.section.start):
            try:
                starts += self._read_entry(entry, demands)
            except InputError as error:
                raise self.workspace.file.error(("task", "start", index), str(error)) from None
        return starts

    def moves(self, starts: Sequence[Design]) -> Moves:
        config = self.workspace.config
        return Moves(
            config.search.locks,
            starts,
            context=self.section.context,
            wiring=sizes_of(self.workspace.graph),
            larger_sizes=config.defaults.larger_sizes,
            constraints=config.objective.constraints,
            donors={name: load(anchor.path) for name, anchor in ANCHORS.items() if anchor.group == "strong"},
        )

    def read_design(self, path: Path) -> Design:
        return read_design(self.workspace, self._demands, path)

    def on_graph(self, design: Design, graph: Path) -> Design:
        return on_graph(self.workspace, design, graph)

    def fingerprint(self) -> Fingerprint:
        return {
            "task.vocab_size": self.section.vocab_size,
            "task.prefix": self.section.prefix,
            "task.output": self.section.output,
            "task.score_tokens": self.section.score_tokens,
        }

    def comparison_key(self, split: str, report: Report) -> str:
        ready = prepare_task(self.workspace, report)
        section = self.section
        budget = self.workspace.config.budget
        graph_id = read_about(ready.graph).id if ready.graph else None
        # The words are stored data. They do not follow when the classes that they came from are renamed.
        windows = f"Protocol(prefix={section.prefix}, output={section.output}, score_tokens={section.score_tokens})"
        trial_budget = f"TrialBudget(seconds={budget.trial!r}, tokens={budget.tokens!r})"
        if budget.is_ladder:
            trial_budget += f" to {budget.final_rung!r}"
        return f"({ready.corpus.id!r}, {windows}, {trial_budget}, {split!r}, {graph_id!r})"

    def check_inputs(self) -> None:
        check_files(self.workspace)

    def open(self, opening: Opening) -> Opened:
        workspace = self.workspace
        recorded = opening.recorded
        defaults = workspace.config.defaults
        self._require_the_stated_defaults()
        ready = prepare_task(workspace, opening.report, self._corpus_to_keep(opening), opening.split)
        if recorded and recorded["task.data"] != ready.corpus.id:
            raise incomparable(workspace, "task.data", "the text has changed")
        fingerprint = {"task.data": ready.corpus.id}
        metadata: dict[str, Any] = {
            "data": self._data_as_named(),
            "corpus": ready.corpus.folder.name,
            "defaults_device": defaults.device,
            "default_recipe": dict(defaults.recipe) if defaults.is_fitted else None,
            "training_tokens": ready.corpus.count("train"),
        }

        if ready.graph:
            about = read_about(ready.graph)
            if recorded.get("task.wiring", about.id) != about.id:  # a search without a graph may be given one
                raise incomparable(workspace, "task.wiring", "it is another graph")
            fingerprint["task.wiring"] = about.id
            metadata["wiring"] = about.label

        if not recorded or opening.metadata.baselines.keys() != BASELINE_NAMES.keys():
            opening.report("Counting the baselines")
            metadata["baselines"] = count_baselines(ready.corpus, ready.window_shape, opening.split)
        return Opened(task=ready, fingerprint=fingerprint, metadata=metadata)

    def read_submission(self, entry: str | None) -> NamedDesign:
        if not entry:
            raise InputError("Name a setting or a model file, as in `nightloop submit model.py`.")
        designs = self._read_entry(entry, self._demands)
        if len(designs) > 1:
            raise InputError(f"{entry} is a group of {len(designs)} anchors. Name one; `nightloop anchors` lists them.")
        return designs[0]

    def vet_submission(self, candidate: Candidate, history: History, entry: str | None) -> str | None:
        constraints = self.section.constraint_list
        if candidate.code is None:
            return breach_of(parse(candidate.setting), constraints, self._demands)
        if has_been_tried(history, candidate) and not constraints:
            return None
        from nightloop.tasks.lm.try_out import try_out  # loads torch

        parameters = try_out(self.workspace, candidate.code, candidate.params, self._demands["vocab_size"], entry)
        return size_breach(constraints, {"parameters": parameters})

    @cached_property
    def _demands(self) -> dict[str, Any]:
        return demands_of(self.workspace)

    def _require_the_stated_defaults(self) -> None:
        """A search keeps the defaults that it began with, so a file that asks for others cannot be obeyed."""
        in_force = "auto" if self.workspace.config.defaults.is_fitted else "q"
        if "defaults" in self.section.model_fields_set and self.section.defaults != in_force:
            message = f"this search began with {in_force}. Put that back, or start a new search with a new `name`."
            raise self.workspace.file.error(("task", "defaults"), message)

    def _read_entry(self, entry: str, demands: Values) -> list[NamedDesign]:
        """Read an anchor, a group of anchors or a file."""
        paths = setting_files(entry, self.workspace.root)
        return [NamedDesign(path.stem, read_design(self.workspace, demands, path)) for path in paths]

    def _data_as_named(self) -> list[Any]:
        """Return `task.data` and `task.tokenizer` in the form that the ledger records."""
        named: list[Any] = []
        for entry in self.section.data:
            if entry.weight == 1:
                named.append(entry.path)
            else:
                named.append(entry.model_dump())
        if self.section.tokenizer:
            named.append({"tokenizer": self.section.tokenizer})
        return named

    def _corpus_to_keep(self, opening: Opening) -> Corpus | None:
        """Return the token files that the search began with, if it runs only on named data sets.

        The built-in text is the standard library, which changes with Python, so it must not be tokenised again.
        """
        is_as_recorded = opening.recorded and opening.metadata.data == self._data_as_named()
        folder = self.workspace.corpora / opening.metadata.corpus
        if is_as_recorded and all(map(is_named, self.section.data)) and folder.exists():
            return Corpus(folder)
        return None
