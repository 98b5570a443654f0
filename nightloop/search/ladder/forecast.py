"""What each candidate would score at the final budget, from its own trials and from those that climbed before it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from nightloop.models.setting import Setting
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.ladder.step_model import PERSISTENCE, StepModel, Steps
from nightloop.search.model.encoding import Array
from nightloop.search.model.gaussian_process import LEAST_VARIANCE, one_thread
from nightloop.search.proposal import Situation
from nightloop.search.proposers.features import LOG_UNIT, setting_features
from nightloop.search.proposers.layout import Layout
from nightloop.search.proposers.observations import LATEST_KEPT

BEST_SHORT = 96
BEST_HIGHER = 48
"""Forecasts are made for so many of the best at the shortest rung and at each other, and for the latest candidates."""
STEPS_LEARNT = 40
"""At each step the model learns from so many climbers at most: the latest of those."""
TYPICAL_GAP = 0.75
"""The unit of a gap is this quantile of those at the shortest rung."""
CENTRE = 8
"""Features are measured from the mean of so many of the best at the shortest rung."""
SLOWEST = 2.0
"""Slowness counts up to so many doublings, either way."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Forecast:
    """Where a candidate is expected to end at the final budget. It steers the search, and is never shown as a score."""

    candidate: Candidate
    rung: float
    """The highest at which it has a score."""
    gap: float
    """On the step model's scale. Lower is better."""
    row: int
    covariances: Array
    """Those of its error with the error of each row's forecast."""

    def doubt_against(self, other: "Forecast") -> float:
        """The standard deviation of the difference between the two. It is small for candidates that are alike."""
        variance = self.covariances[self.row] + other.covariances[other.row] - 2 * self.covariances[other.row]
        return math.sqrt(max(variance, LEAST_VARIANCE))


@dataclass(frozen=True, kw_only=True)
class Forecasts:
    """The forecasts of one turn."""

    by_id: Mapping[str, Forecast]
    """Best first."""
    level: float = 0.0
    unit: float = 1.0

    def __iter__(self) -> Iterator[Forecast]:
        return iter(self.by_id.values())

    def loss_at(self, gap: float) -> float:
        """A gap as a loss. Ahead of the best, the scale goes on as a straight line."""
        return self.level + self.unit * (math.expm1(gap) if gap > 0 else gap)


def forecasts_of(situation: Situation, rungs: Sequence[float]) -> Forecasts:
    """The forecasts of this turn, which are made when they are first asked for."""
    if "forecasts" not in situation.memo:
        candidates = _sample(situation, rungs)
        with one_thread():
            situation.memo["forecasts"] = (
                _forecasts(situation, rungs, candidates) if candidates else Forecasts(by_id={})
            )
    return situation.memo["forecasts"]


def last_champions(history: History) -> list[str]:
    """The id of the last champion at each budget that has ever been the final one."""
    return list({verdict.budget: verdict.challenger for verdict in history.verdicts if verdict.ruling.crowns}.values())


def _sample(situation: Situation, rungs: Sequence[float]) -> list[Candidate]:
    """A bounded sample of the candidates that have a score at some rung, oldest first."""
    history = situation.history
    views = [history.at(rung) for rung in rungs]
    kept = [candidate.id for candidate in views[0].ranked(top=BEST_SHORT)]
    for view in views[1:]:
        kept += [candidate.id for candidate in view.ranked(top=BEST_HIGHER)]
    kept += [*islice(reversed(history.candidates), LATEST_KEPT), *situation.start_ids, *last_champions(history)]
    scored = [key for key in set(kept) if any(view.loss(key) is not None for view in views)]
    return [history.candidates[key] for key in sorted(scored, key=lambda key: history.trials_of(key)[0].id)]


def _forecasts(situation: Situation, rungs: Sequence[float], candidates: list[Candidate]) -> Forecasts:
    losses = np.array([_losses_at(situation.history.at(rung), candidates) for rung in rungs])
    is_known = ~np.isnan(losses)
    best = np.nanmin(losses, axis=1, initial=np.inf)
    lowest = int(is_known.any(axis=1).argmax())
    unit = _typical_gap(losses[lowest])
    gaps = np.log1p((losses - best[:, None]) / unit)
    steps = _steps(situation, candidates, gaps, leaders=np.argsort(gaps[lowest])[: min(CENTRE, is_known[lowest].sum())])
    model = _fit(steps, gaps)

    mean = gaps[0].copy()
    covariance = np.zeros((len(candidates), len(candidates)))
    for step, gaps_above in zip(steps, gaps[1:], strict=True):
        predicted = model.predict(step._replace(gap=np.nan_to_num(mean)))
        is_measured = ~np.isnan(gaps_above)
        mean = np.where(is_measured, gaps_above, predicted.mean)
        covariance = np.outer(~is_measured, ~is_measured) * (predicted.covariance + PERSISTENCE**2 * covariance)

    highest = len(rungs) - 1 - is_known[::-1].argmax(axis=0)
    forecasts = [
        Forecast(
            candidate=candidate, rung=rungs[highest[row]], gap=float(mean[row]), row=row, covariances=covariance[row]
        )
        for row, candidate in enumerate(candidates)
    ]
    forecasts.sort(key=lambda forecast: forecast.gap)
    by_id = {forecast.candidate.id: forecast for forecast in forecasts}
    return Forecasts(by_id=by_id, level=float(best[np.isfinite(best)][-1]), unit=unit)


def _losses_at(view: History, candidates: list[Candidate]) -> Array:
    """NaN stands for no score."""
    return np.array([view.loss(candidate.id) for candidate in candidates], float)


def _typical_gap(losses: Array) -> float:
    gaps = losses[~np.isnan(losses)] - np.nanmin(losses)
    return float(np.quantile(gaps, TYPICAL_GAP) or gaps.max() or 1)


def _steps(situation: Situation, candidates: list[Candidate], gaps: Array, leaders: np.ndarray) -> list[Steps]:
    """For each rung but the final one, all the candidates as they would leave it."""
    designs = [situation.moves.design(candidate) for candidate in candidates]
    features = Layout(situation, observations=[], pending=designs).points(designs).features
    features = features - features[leaders].mean(axis=0)
    work = np.array([_log_work(situation, design) for design in designs])
    slowness = np.nan_to_num(np.clip(work - _mean_of_known(work[leaders]), -SLOWEST, SLOWEST))

    steps = []
    last_gain = np.zeros(len(candidates))
    for number, (gap, gap_above) in enumerate(pairwise(gaps)):
        step = np.full(len(candidates), number)
        steps.append(Steps(step=step, gap=gap, last_gain=last_gain, slowness=slowness, features=features))
        gain = PERSISTENCE * gap - gap_above
        last_gain = np.nan_to_num(gain - _mean_of_known(gain))
    return steps


def _mean_of_known(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _log_work(situation: Situation, design: Design) -> float:
    """The arithmetic in one training step, in doublings. That of code is not known, which NaN stands for."""
    if not isinstance(design.setting, Setting):
        return math.nan
    log_flops = setting_features(design.setting, situation.config.lm.context)["flops"] * LOG_UNIT
    return (log_flops + math.log(design.params["train.batch"])) / math.log(2)


def _fit(steps: list[Steps], gaps: Array) -> StepModel:
    """The model of the latest steps that were taken."""
    taken = []
    results = []
    for step, gaps_above in zip(steps, gaps[1:], strict=True):
        rows = np.flatnonzero(~np.isnan(step.gap + gaps_above))[-STEPS_LEARNT:]
        taken.append([column[rows] for column in step])
        results.append(gaps_above[rows])
    return StepModel(Steps(*map(np.concatenate, zip(*taken, strict=True))), np.concatenate(results))
