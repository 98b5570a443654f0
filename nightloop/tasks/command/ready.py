"""A command that is ready for its trials: their jobs, the stamp of their inputs, and the disk that they take."""

import os
import uuid
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import islice

from nightloop.config.kinds.command import CommandSection, grace_at
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate, Point, SeedUse, State, Trial
from nightloop.runs.workspace import Workspace
from nightloop.search.pruning import PEERS, can_guide_pruning, pruning_for
from nightloop.system.devices import visible_only
from nightloop.system.files import move, remove_folder
from nightloop.tasks.base import Doubt, ReadyTask
from nightloop.tasks.command.isolation.layer import written_layers
from nightloop.tasks.command.job import SETUP_SECONDS, CommandJob
from nightloop.tasks.command.mlflow_runs import with_run_context
from nightloop.tasks.command.outputs import Outputs
from nightloop.tasks.command.project import Project
from nightloop.tasks.command.reach.check import ReachCheck
from nightloop.tasks.command.seeds import read_seeds
from nightloop.tasks.resources import WorkerResources
from nightloop.training.job import TrialBudget

RECENT_TRIALS = 4
"""The code of so many of the latest trials stays written out, as it is likely to run again."""


class ReadyCommand(ReadyTask):
    """Writes the jobs of a command's trials, watches the project's data, and bounds the disk that trials take.

    `bounded_from` is the first trial whose outputs may be cut down. An earlier release promised to keep all of them.
    """

    def __init__(self, workspace: Workspace, section: CommandSection, seals: str, bounded_from: int) -> None:
        self.budget = TrialBudget(seconds=workspace.config.budget.trial)
        self._workspace = workspace
        self._section = section
        self._reach = ReachCheck(section, workspace.config.space, workspace.store)
        self._seals = seals
        self._user_environment = dict(os.environ)
        """The user's variables, from before Ray changes them. They stay on this machine."""
        self._layers = workspace.views / "layers"
        self._outputs = Outputs(workspace.trials)
        self._unbounded: set[int] = set()
        """The trials that still have all that they wrote, or have not finished."""
        self._trials_seen = bounded_from - 1
        self._curves = lru_cache(2 * PEERS)(self._read_curve)
        remove_folder(workspace.views)  # a power cut may have left a layer half written
        self._project = Project(workspace, section)
        if workspace.config.workers.address == "local":
            self._project.info()  # so that a project that cannot be isolated is refused before the first trial

    def job(self, history: History, trial: Trial, resources: WorkerResources, may_retry: bool) -> CommandJob:
        workspace = self._workspace
        candidate = history.candidates[trial.candidate]
        assert candidate.code
        budget = self.budget.at(trial.budget)
        grace = grace_at(workspace.config.budget, budget.seconds)
        pruning = (
            pruning_for(history.at(trial.budget), trial, self._curve_of) if workspace.config.search.prune else None
        )
        return CommandJob(
            task=self._section,
            code=candidate.code,
            params=candidate.params,
            seed=trial.seed,
            budget=budget,
            grace=grace,
            extra_seconds=SETUP_SECONDS + max(0.0, grace - workspace.config.budget.grace),  # a worker knows only that
            tree=self._project.tree,
            project_info=None if resources.remote else self._project.info(),
            store=workspace.store,
            seals=self._seals,
            log=workspace.log_of(trial.id),
            folder=self._outputs.folder_of(trial.id),
            scratch=workspace.views / f"{trial.id}-{uuid.uuid4().hex[:8]}",
            layers=self._layers,
            file_usage=workspace.file_usage,
            environment=with_run_context(self._environment_for(resources), self._search_id, trial.id),
            memory=workspace.config.workers.memory,
            may_retry=may_retry,
            pruning=pruning,
        )

    def warning(self, finished: Sequence[Trial]) -> str | None:
        """Warn if trials are to be pruned, and show no curve to go by."""
        if not self._workspace.config.search.prune:
            return None
        for trial in finished:
            if trial.sound and not can_guide_pruning(trial, self._curve_of(trial)):
                return (
                    f"search.prune has nothing to go by: trial {trial.id} showed no curve of {self._section.metric} "
                    "while it ran. Print it after every epoch."
                )
        return None

    def inputs(self, fresh: bool = False) -> str:
        """Return a stamp of the data that trials can read, and of the installed libraries."""
        if fresh:
            self._project.inputs.look_now()
        return self._project.inputs.stamp

    def seed_use(self, candidate: Candidate) -> SeedUse:
        assert candidate.code
        return read_seeds(self._workspace.config, self._workspace.store, candidate.code).use

    def doubt(self, history: History) -> Doubt | None:
        return self._reach.doubt(history.at(self._workspace.config.budget.short_rung))

    def tidy(self, history: History) -> None:
        self._bound_outputs(history)
        self._remove_abandoned_views(history)
        self._remove_unused_layers(history)

    def close(self) -> None:
        remove_folder(self._workspace.views)

    @cached_property
    def _search_id(self) -> str:
        with open_ledger(self._workspace.ledger) as ledger:
            return ledger.metadata().search_id

    def _curve_of(self, trial: Trial) -> list[Point]:
        return self._curves(trial.id)

    def _read_curve(self, trial: int) -> list[Point]:
        with open_ledger(self._workspace.ledger) as ledger:
            return ledger.finished_trial(trial)[2]

    def _environment_for(self, resources: WorkerResources) -> dict[str, str]:
        environment: dict[str, str] = {}
        if not resources.remote:
            environment |= self._user_environment | resources.visible_gpu
        environment |= resources.thread_limits
        if self._workspace.config.workers.gpus == 0:
            environment |= visible_only(None)
        return environment

    def _bound_outputs(self, history: History) -> None:
        """Cut down the outputs of the trials that are neither among the best nor the latest."""
        new_count = max(0, len(history.trials) - self._trials_seen)
        self._unbounded.update(islice(reversed(history.trials), new_count))
        self._trials_seen += new_count
        unfinished = {number for number in self._unbounded if not history.trials[number].state.finished}
        kept_whole = self._outputs.bound(history, self._unbounded - unfinished)
        self._unbounded = unfinished | kept_whole

    def _remove_abandoned_views(self, history: History) -> None:
        """Remove the scratch folders that killed workers have left. Each is named TRIAL-RANDOM."""
        for scratch in self._workspace.views.glob("[0-9]*-*"):
            number = int(scratch.name.partition("-")[0])
            if history.trials[number].state is not State.RUNNING:
                remove_folder(scratch)

    def _remove_unused_layers(self, history: History) -> None:
        layers = written_layers(self._layers)
        if len(layers) <= 1:
            return
        in_use = _snapshots_in_use(history)
        for layer in layers:
            if layer.name not in in_use:
                discarded = layer.with_name("discarded")
                move(layer, discarded)  # in one step, so that no trial ever uses a part of it
                remove_folder(discarded)


def _snapshots_in_use(history: History) -> set[str]:
    """Return the snapshots of the champion, of the unfinished trials and of the latest ones."""
    unfinished = [trial for trial in history.trials.values() if not trial.state.finished]
    latest = list(islice(reversed(history.trials.values()), RECENT_TRIALS))
    candidates = [history.candidates[trial.candidate] for trial in unfinished + latest]
    if champion := history.champion():
        candidates.append(champion)
    return {candidate.code.snapshot for candidate in candidates if candidate.code}
