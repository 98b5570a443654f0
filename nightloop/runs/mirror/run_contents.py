"""What the MLflow runs of a search hold: those of its candidates, of their trials, and of the trials' programs."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from nightloop.config.constraints import first_breach
from nightloop.models.flat import flatten
from nightloop.models.naming import wiring_label
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate, Point, State, Trial
from nightloop.runs.mirror.artifacts import read_artifacts
from nightloop.runs.mirror.client import milliseconds
from nightloop.runs.mirror.names import (
    FIRST_POINT_TAG,
    KIND_TAG,
    LONGEST_KEY,
    MEAN,
    MISSING_TAG,
    ORDER_TAG,
    SCORE,
    SCRIPT_RUN_TAG,
    STANDING_TAG,
    STARVED_SCORE,
    Kind,
    as_tags,
    as_text,
    at_rung,
    free_keys,
    key_at_rung,
    legal_key,
)
from nightloop.runs.mirror.runs import Contents, WantedRun
from nightloop.runs.mirror.script_runs import ScriptRun
from nightloop.runs.mirror.standings import Summary
from nightloop.runs.mirror.store import FAILED, FINISHED, KILLED, NAME_TAG, PARENT_TAG, RUNNING, Metric
from nightloop.runs.secrets import Mask, mask_for
from nightloop.runs.views.diff import mask_of
from nightloop.runs.views.read import context_of
from nightloop.runs.workspace import Workspace

_STATUS = {State.DONE: FINISHED, State.PRUNED: KILLED, State.RUNNING: RUNNING}
_SCRIPT_TAGS_KEPT = (NAME_TAG, "mlflow.note.content", "mlflow.source.name", "mlflow.source.type", "mlflow.user")
"""MLflow's other tags point to things in the program's own store."""


class _Design(NamedTuple):
    """What follows from a candidate's setting. All of it is empty for code."""

    architecture: Mapping[str, object]
    flops: int | None
    wiring: str | None


class RunContents:
    """Describes a search in MLflow's terms."""

    def __init__(self, workspace: Workspace, ledger: Ledger) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._mask = mask_for(workspace.config.task.variables, os.environ, [])

    def follow(self, metadata: Metadata, history: History) -> None:
        """Describe this state of the search from now on. This comes before any other call."""
        self._metadata = metadata
        self._history = history
        self._fixed = {key: value for key, value in metadata.fingerprint.items() if value is not None}
        if "task.run" in self._fixed:
            self._fixed["task.run"] = self._masked_command(self._fixed["task.run"])

    # A candidate's run

    def of_candidate(self, summary: Summary, order: str, had_figures: Mapping[str, float]) -> WantedRun:
        candidate = summary.candidate
        parent_name = self._history.candidates[candidate.parent].name if candidate.parent else None
        own = {KIND_TAG: Kind.CANDIDATE, ORDER_TAG: order, "proposer": candidate.proposer, "parent_name": parent_name}
        sizes = self._sizes(candidate, known_flops=had_figures.get("flops"))
        figures = dict.fromkeys(summary.ours_among(had_figures)) | sizes | summary.figures
        ends = [milliseconds(trial.ended) for trial in summary.trials if trial.ended]
        return WantedRun(
            started=min(map(start_of, summary.trials)),
            ended=None if summary.status == RUNNING else max(ends),
            status=summary.status,
            tags=as_tags(self._tags_of(candidate) | own) | summary.tags,
            figures=figures,
            contents=lambda: Contents(params=self._params(candidate, candidate.params), files=_files_of(candidate)),
        )

    # A trial's run

    def of_trial(self, summary: Summary, trial: Trial, parent_run: str, curve_so_far: Sequence[Point]) -> WantedRun:
        """`curve_so_far` is empty for a finished trial, whose curve is in the ledger."""
        candidate = summary.candidate
        tags = self._tags_of(candidate) | self._tags_of_trial(trial)
        tags |= {PARENT_TAG: parent_run, STANDING_TAG: summary.standing}
        tags[FIRST_POINT_TAG] = first_point(curve_so_far)
        scores: dict[str, float | None] = dict.fromkeys(self._score_keys(trial))
        scores[self._score_key(trial)] = trial.score
        return WantedRun(
            started=start_of(trial),
            ended=milliseconds(trial.ended) if trial.ended else None,
            status=_STATUS.get(trial.state, FAILED),
            tags=as_tags(tags),
            first_tags={NAME_TAG: as_text(candidate.name)},
            figures=scores,
            contents=partial(self._contents_of_trial, candidate, trial),
        )

    def curve(self, trial: Trial, points: Sequence[Point]) -> list[Metric]:
        """The timestamps come from the ledger, because MLflow ignores a repeated metric only if it is identical."""
        name = self._curve_name()
        started = start_of(trial)
        return [Metric(name, point.loss, started + milliseconds(point.seconds), step=point.tokens) for point in points]

    def _tags_of_trial(self, trial: Trial) -> dict[str, object]:
        tags: dict[str, object] = {
            KIND_TAG: Kind.TRIAL,
            "trial": trial.id,
            "proposer": trial.proposer,
            "state": trial.state,
            "reason": trial.reason,
            "inputs": trial.inputs if trial.state.finished else self._history.inputs,
        }
        objective = self._metadata.objective
        if trial.sound:
            tags["breach"] = first_breach(objective.constraints, trial.measures(objective))
        if trial.starved:
            tags["starved"] = "true"
        if trial.budget:
            tags["budget"] = self._history.describe_budget(trial.budget)
        return tags | {legal_key(f"hardware.{key}"): value for key, value in trial.hardware.items()}

    def _contents_of_trial(self, candidate: Candidate, trial: Trial) -> Contents:
        recipe = self._workspace.config.params_at(candidate.params, trial.budget)
        params = self._params(candidate, {**recipe, "seed": trial.seed})
        files = _files_of(candidate)
        if trial.ended is None:
            return Contents(params=params, files=files)
        with suppress(OSError):  # only a command has a log
            files["output.log"] = self._workspace.log_of(trial.id).read_text("utf-8", "replace").encode()
        _, _, points = self._ledger.finished_trial(trial.id)
        ended = milliseconds(trial.ended)
        results = [Metric(key, value, ended, step=0) for key, value in self._results(candidate, trial).items()]
        return Contents(metrics=self.curve(trial, points) + results, params=params, files=files)

    def _results(self, candidate: Candidate, trial: Trial) -> dict[str, float]:
        results: dict[str, float | None] = {self._score_key(trial): trial.score, "seconds": trial.seconds}
        if self._history.traits.counts_tokens:
            results["tokens"] = trial.tokens
            results["tokens_per_second"] = trial.tokens_per_second
            results["parameters"] = candidate.parameters
        results |= self._sizes(candidate)
        results |= {f"baseline.{name}": score for name, score in self._metadata.baselines.items()}
        # MLflow would take two names with one key for a curve.
        keys = free_keys(trial.metrics, taken={*self._score_keys(trial), "seconds", self._curve_name()})
        results |= {keys[name]: value for name, value in trial.metrics.items()}
        return {key: value for key, value in results.items() if value is not None}

    def _score_key(self, trial: Trial) -> str:
        return STARVED_SCORE if trial.starved else key_at_rung(SCORE, self._history, trial.budget)

    def _score_keys(self, trial: Trial) -> list[str]:
        """Every key that its score may ever have had. Its rung may have been the final one, or not."""
        if trial.budget:
            return [SCORE, STARVED_SCORE, at_rung(SCORE, self._history, trial.budget)]
        return [SCORE, STARVED_SCORE]

    def _curve_name(self) -> str:
        """A model's curve is its training loss, and a command's is its own metric."""
        if self._history.traits.counts_tokens:
            return "loss"
        metric = self._metadata.objective.metric
        if metric in (SCORE, STARVED_SCORE, "seconds"):  # these keys are taken by its results
            return f"{metric}_curve"
        return legal_key(metric)

    # A run that a trial's program made

    def of_script(self, summary: Summary, trial: Trial, run: ScriptRun, parent_run: str) -> WantedRun:
        assert trial.ended is not None
        ours = {
            "search": self._metadata.search_id,
            "candidate": summary.candidate.id,
            KIND_TAG: Kind.SCRIPT,
            STANDING_TAG: summary.standing,
            SCRIPT_RUN_TAG: run.id,
            PARENT_TAG: parent_run,
        }
        taken = {*ours, "trial", MISSING_TAG}
        keys = free_keys([key for key in run.tags if not key.startswith("mlflow.")], taken=taken)
        keys |= {key: key for key in _SCRIPT_TAGS_KEPT if key in run.tags}
        theirs = {key: as_text(run.tags[name]) for name, key in keys.items()}
        theirs[NAME_TAG] = theirs.get(NAME_TAG, "")[:LONGEST_KEY] or run.id
        return WantedRun(
            started=run.started,
            ended=run.ended or milliseconds(trial.ended),
            status=run.status if run.status in (FINISHED, FAILED) else KILLED,
            tags=as_tags(ours),
            first_tags=theirs,
            contents=partial(self._contents_of_script, trial, run),
        )

    def _contents_of_script(self, trial: Trial, run: ScriptRun) -> Contents:
        names = dict.fromkeys(metric.key for metric in run.metrics)
        keys = free_keys(names, taken={*self._score_keys(trial), MEAN})  # or it would be ranked among the trials
        return Contents(
            metrics=[metric._replace(key=keys[metric.key]) for metric in run.metrics],
            params={legal_key(name): as_text(value) for name, value in run.params.items()},
            files=self._files_of_script(trial, run),
        )

    def _files_of_script(self, trial: Trial, run: ScriptRun) -> dict[str, bytes]:
        if run.artifacts is None:
            return {}
        return read_artifacts(self._workspace.trials / str(trial.id) / run.artifacts, self._projects_mask)

    @cached_property
    def _projects_mask(self) -> Mask:
        """This also knows what the project's secret files hold, which takes a look at the whole project."""
        return mask_of(self._workspace)

    # What a candidate's run and its trials' runs share

    def _tags_of(self, candidate: Candidate) -> dict[str, object]:
        return {
            "search": self._metadata.search_id,
            "candidate": candidate.id,
            "setting": candidate.setting_id,
            "parent": candidate.parent,
            "edit": candidate.edit,
            "wiring": self._wiring(candidate),
            "score.source": "self-reported" if self._metadata.objective.self_reported else None,
            "mlflow.source.name": "nightloop",
        }

    def _params(self, candidate: Candidate, own: Mapping[str, Any]) -> dict[str, str]:
        """Its architecture, its own parameters, and what the search holds fixed."""
        values = {**self._design(candidate).architecture, **own, **self._fixed}
        return {legal_key(name): as_text(value) for name, value in values.items()}

    def _sizes(self, candidate: Candidate, known_flops: float | None = None) -> dict[str, float | None]:
        """Older ledgers have no FLOPs, and a failed trial never has. To count them, the setting has to be parsed."""
        if candidate.code:
            return {}
        return {"parameters": candidate.parameters, "flops": known_flops or self._design(candidate).flops}

    def _wiring(self, candidate: Candidate) -> str | None:
        return self._design(candidate).wiring if self._metadata.wiring else None

    def _design(self, candidate: Candidate) -> _Design:
        if candidate.code:
            return _Design(architecture={}, flops=None, wiring=self._metadata.wiring)
        return _design_of(json.dumps(candidate.setting), context_of(self._metadata), self._metadata.wiring)

    def _masked_command(self, words: list[str]) -> list[str]:
        """The command without the key in `--api-key=KEY` or `--api-key KEY`."""
        masked = []
        for before, word in pairwise(["", *words]):
            follows_an_option = re.fullmatch(r"--[\w.-]+", before) and not word.startswith("--")
            prefix = f"{before}=" if follows_an_option else ""  # the mask knows a secret by the name before it
            masked.append(self._mask.code(prefix + word).removeprefix(prefix))
        return masked


@lru_cache(256)
def _design_of(written: str, context: int, graph_label: str | None) -> _Design:
    setting = parse(json.loads(written))
    return _Design(
        architecture=flatten(setting),
        flops=size(setting, context).flops,
        wiring=wiring_label(setting, graph_label) if graph_label else None,
    )


def _files_of(candidate: Candidate) -> dict[str, bytes]:
    return {"setting.json": json.dumps(candidate.setting, indent=2).encode()}


def start_of(trial: Trial) -> int:
    """When a trial that is running or has finished began, in milliseconds."""
    began = trial.started or trial.ended
    assert began is not None
    return milliseconds(began)


def first_point(curve: Sequence[Point]) -> str | None:
    """What a curve is known by. Thinning keeps its first point, and a program that starts again has another."""
    return json.dumps(curve[0]) if curve else None
