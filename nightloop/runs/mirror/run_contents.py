"""What the MLflow run of a trial holds: its tags, metrics and parameters."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from nightloop.config.constraints import first_breach
from nightloop.config.kinds.table import recorded_kind, traits_of
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate, Point, Trial
from nightloop.runs.mirror.client import milliseconds
from nightloop.runs.secrets import mask_for
from nightloop.runs.workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities import Metric, Param

SCORE = "score"
STARVED_SCORE = "starved_score"
"""Kept apart from `score`, so that sorting by that never puts a starved trial first."""
LONGEST_KEY = 240
"""A little under the 250 characters that MLflow takes."""


class RunContents:
    """Describes the trials of one search in MLflow's terms."""

    def __init__(self, workspace: Workspace, metadata: Metadata) -> None:
        self._metadata = metadata
        self._traits = traits_of(recorded_kind(metadata.kind, metadata.objective))
        self._mask = mask_for(workspace.config.task.variables, os.environ, [])

    def columns(self) -> list[str]:
        """The columns that a table of these runs shows, in MLflow's spelling. The first is the one to sort by."""
        costs = ("tokens_per_second", "parameters") if self._traits.counts_tokens else ("seconds",)
        constrained = map(_legal_key, self._metadata.objective.required_metrics)
        metrics = [f"metrics.`{name}`" for name in dict.fromkeys([SCORE, STARVED_SCORE, *constrained, *costs])]
        return [*metrics, "params.`seed`", "tags.`proposer`", "tags.`edit`", "tags.`reason`"]

    def tags(self, candidate: Candidate, trial: Trial) -> dict[str, str]:
        tags: dict[str, Any] = {
            "search": self._metadata.search_id,
            "trial": trial.id,
            "candidate": candidate.id,
            "setting": candidate.setting_id,
            "parent": candidate.parent,
            "edit": candidate.edit,
            "proposer": trial.proposer,
            "state": trial.state,
            "reason": trial.reason,
            "inputs": trial.inputs,
            "wiring": self._metadata.wiring,
            "mlflow.source.name": "nightloop",
        }
        objective = self._metadata.objective
        if trial.sound:
            tags["breach"] = first_breach(objective.constraints, trial.measures(objective))
        if trial.starved:
            tags["starved"] = "true"
        if objective.self_reported:
            tags["score.source"] = "self-reported"
        tags |= {f"hardware.{key}": value for key, value in trial.hardware.items()}
        return {key: str(value) for key, value in tags.items() if value not in (None, "")}

    def metrics(self, candidate: Candidate, trial: Trial, curve: Sequence[Point]) -> list["Metric"]:
        """A trial's curve and its results.

        The timestamps come from the ledger, because MLflow ignores a repeated metric only if it is identical.
        """
        from mlflow.entities import Metric

        started, ended = time_span(trial)
        curve_name = self._curve_name()
        points = [
            Metric(curve_name, point.loss, timestamp=started + milliseconds(point.seconds), step=point.tokens)
            for point in curve
        ]
        results = self._results(candidate, trial)
        return points + [Metric(key, value, timestamp=ended, step=0) for key, value in results.items()]

    def params(self, candidate: Candidate, trial: Trial) -> list["Param"]:
        """The candidate's parameters, the seed, and what the search holds fixed."""
        from mlflow.entities import Param

        fixed = {key: value for key, value in self._metadata.fingerprint.items() if value is not None}
        if "task.run" in fixed:
            fixed["task.run"] = self._masked_command(fixed["task.run"])
        values = {**candidate.params, "seed": trial.seed, **fixed}
        by_key = {_legal_key(name): str(value) for name, value in values.items()}  # two names may give one key
        return [Param(key, value) for key, value in by_key.items()]

    def _curve_name(self) -> str:
        """A model's curve is its training loss, and a command's is its own metric."""
        if self._traits.counts_tokens:
            return "loss"
        metric = self._metadata.objective.metric
        if metric in (SCORE, STARVED_SCORE, "seconds"):  # these keys are taken by its results
            return f"{metric}_curve"
        return _legal_key(metric)

    def _results(self, candidate: Candidate, trial: Trial) -> dict[str, float]:
        score_key = STARVED_SCORE if trial.starved else SCORE
        results: dict[str, float | None] = {score_key: trial.score, "seconds": trial.seconds}
        if self._traits.counts_tokens:
            results["tokens"] = trial.tokens
            results["tokens_per_second"] = trial.tokens_per_second
            results["parameters"] = candidate.parameters
        results |= {f"baseline.{name}": score for name, score in self._metadata.baselines.items()}
        taken = {SCORE, STARVED_SCORE, "seconds", self._curve_name()}
        for name, value in trial.metrics.items():
            key = _legal_key(name)
            while key in taken:  # MLflow would take two names with one key for a curve
                key += "_"
            taken.add(key)
            results[key] = value
        return {key: value for key, value in results.items() if value is not None}

    def _masked_command(self, words: list[str]) -> list[str]:
        """The command without the key in `--api-key=KEY` or `--api-key KEY`."""
        masked = []
        for before, word in pairwise(["", *words]):
            follows_an_option = re.fullmatch(r"--[\w.-]+", before) and not word.startswith("--")
            prefix = f"{before}=" if follows_an_option else ""  # the mask knows a secret by the name before it
            masked.append(self._mask.code(prefix + word).removeprefix(prefix))
        return masked


def time_span(trial: Trial) -> tuple[int, int]:
    """When a finished trial started and ended, in milliseconds."""
    assert trial.ended is not None
    return milliseconds(trial.started or trial.ended), milliseconds(trial.ended)


def _legal_key(name: str) -> str:
    """The name as a key that MLflow accepts. It allows few signs, and reads a key as a path."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    parts = [part.strip(".") for part in plain.split("/")]
    key = "/".join(part for part in parts if part)
    return key[:LONGEST_KEY] or "_"
