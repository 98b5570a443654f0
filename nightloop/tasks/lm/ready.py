"""A language model's task with its text prepared, which writes the jobs of its trials."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightloop.config.fitting import FEW_PASSES
from nightloop.config.kinds.lm import LmSection
from nightloop.config.recipe import PREFIX
from nightloop.connectome.graph import read_graph
from nightloop.errors import InputError
from nightloop.runs.ledger.comparison import without_graph
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, State, Trial
from nightloop.runs.views.passes import describe_passes, format_passes
from nightloop.runs.workspace import Workspace
from nightloop.tasks.base import ReadyTask, Report
from nightloop.tasks.lm.job import LmJob
from nightloop.tasks.lm.own_graph import own_graph
from nightloop.tasks.resources import WorkerResources
from nightloop.training.data.corpus import Corpus, WindowShape
from nightloop.training.data.task_data import open_corpus, remarks_on
from nightloop.training.data.tokenizer import Codec
from nightloop.training.job import ModelFile, TrialBudget

RESCORE_SECONDS = 15.0
"""The time for the longer audit that a candidate has to pass before it can be champion."""
_REGULARISERS = ("train.table_decay", "train.dropout")
_DECIDING_ROLES = (Role.VERDICT, Role.MEASURE)


@dataclass(frozen=True, kw_only=True)
class ReadyLm(ReadyTask):
    """The token files and the graph that trials read. Both are in the fingerprint, so neither changes in a search."""

    workspace: Workspace
    corpus: Corpus
    window_shape: WindowShape
    budget: TrialBudget
    split: str
    graph: Path | None

    def job(self, history: History, trial: Trial, resources: WorkerResources, may_retry: bool) -> LmJob:
        candidate = history.candidates[trial.candidate]
        model_file = None
        if candidate.code:
            source = self.workspace.store.model_source(candidate.code)
            model_file = ModelFile(source, build_seconds=self.workspace.config.budget.build)
        rescore_seconds = 0.0
        if _needs_longer_audit(history, trial):
            rescore_seconds = RESCORE_SECONDS
        return LmJob(
            model=model_file or candidate.setting,
            params=self.workspace.config.params_at(without_graph(candidate.params), trial.budget),
            seed=trial.seed,
            corpus=self.corpus.folder,
            window_shape=self.window_shape,
            budget=self.budget.at(trial.budget),
            memory=resources.memory,
            split=self.split,
            cpu_share=resources.cpu_share,
            may_retry=may_retry,
            rescore_seconds=rescore_seconds,
            graph=own_graph(self.workspace, candidate.params) or self.graph,
            constraints=history.objective.constraints,
        )

    def remarks(self) -> list[str]:
        return [*remarks_on(self.workspace, self.corpus), self._remark_on_passes()]

    def warning(self, finished: Sequence[Trial]) -> str | None:
        """Warn if a trial has read the training text often, and the search has no regulariser to try."""
        longest = max(finished, key=lambda trial: trial.tokens)
        passes = self.passes(longest.tokens)
        if passes <= FEW_PASSES or self._regularises(longest.budget):
            return None
        return (
            f"Trial {longest.id} made {describe_passes(passes)}, and may have learned it by heart. "
            "Bring more in task.data, shorten the trials, or add train.table_decay and train.dropout to `space`."
        )

    def passes(self, tokens: float) -> float:
        """Return how often a trial that reads so many tokens goes through the training text."""
        return tokens / self.corpus.count("train")

    def _regularises(self, rung: float | None) -> bool:
        config = self.workspace.config
        usual = config.params_at(config.usual_params, rung)
        return any(name in config.space or usual.get(name) for name in _REGULARISERS)

    def _remark_on_passes(self) -> str:
        config = self.workspace.config
        passes = describe_passes(self.passes(config.defaults.tokens_in(config.budget)))
        remark = f"A trial makes {passes}."
        if config.budget.is_timed:
            remark = f"A trial of a quick model makes about {passes}."
        if config.usual_params.get("train.table_decay"):
            remark += " So the recipe starts with regularisers, lest the text be learned by heart."
        if config.budget.is_ladder:
            remark += f" {self._remark_on_the_final_budget()}"
        return remark

    def _remark_on_the_final_budget(self) -> str:
        config = self.workspace.config
        final = config.budget.final_rung
        passes = self.passes(config.defaults.tokens_in(config.budget, final))
        remark = f"One at the final budget makes {format_passes(passes)}"
        scaled = config.params_at(config.usual_params, final)
        names = [name.removeprefix(PREFIX) for name in scaled if scaled[name] != config.usual_params.get(name)]
        return f"{remark}, and has these scaled to its length: {', '.join(names)}." if names else f"{remark}."


def _needs_longer_audit(history: History, trial: Trial) -> bool:
    """Return whether this trial is the one that audits its candidate at length.

    That is done once for each challenger and for the first champion. A model file that may win without a verdict,
    as a start candidate or in a comparison, gets it in every trial.
    """
    if history.champion_verdict is None or trial.proposer == Role.COMPARE:
        return history.candidates[trial.candidate].code is not None
    if trial.proposer not in _DECIDING_ROLES:
        return False
    earlier = history.trials_of(trial.candidate)
    return not any(other.state is State.DONE and other.proposer in _DECIDING_ROLES for other in earlier)


def window_shape_of(section: LmSection) -> WindowShape:
    """Return the shape of the task's windows."""
    return WindowShape(prefix=section.prefix, output=section.output, score_tokens=section.score_tokens)


def prepare_task(
    workspace: Workspace,
    report: Report,
    kept: Corpus | None = None,
    split: str = "validation",
    codec: Codec | None = None,
) -> ReadyLm:
    """Tokenise the text if need be, and check the graph.

    `kept` is a corpus to use as it is, and `codec` replaces the task's tokenizer.
    """
    window_shape = window_shape_of(workspace.config.lm)
    workspace.create_storage()
    corpus = kept or open_corpus(workspace, report, codec)
    try:
        corpus.require_room_for(window_shape)
    except InputError as error:
        raise workspace.file.error(("task", "data"), str(error)) from None

    graph = workspace.graph
    if graph:
        report("Checking the graph")
        read_graph(graph)

    budget = workspace.config.budget
    return ReadyLm(
        workspace=workspace,
        corpus=corpus,
        window_shape=window_shape,
        budget=TrialBudget(seconds=budget.trial, tokens=budget.tokens),
        split=split,
        graph=graph,
    )
