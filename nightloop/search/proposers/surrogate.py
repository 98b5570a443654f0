"""The surrogate: a Gaussian process that has learnt from the search's history, and rates designs without a trial."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Trial
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.proposers.features import Features, recipe_features, setting_features
from nightloop.search.proposers.gaussian_process import Array, GaussianProcess

BEST_KEPT = 160
LATEST_KEPT = 96
INCOMPARABLE_KEPT = 48
"""It learns from so many of the best candidates, of the latest, and of the best under earlier conditions."""
REFIT_GROWTH = 1.1
REFIT_TRIALS = 96
"""The hyperparameters are fitted again once the search has grown by that factor, or by so many trials."""
WARP_OFFSET = 4.0
"""In typical gaps from the best loss. The larger it is, the less the logarithm bends the losses."""


@dataclass(frozen=True, kw_only=True)
class _Observation:
    """What one candidate's trials have shown under one set of conditions."""

    candidate: Candidate
    features: Features
    mean_loss: float
    """Infinite if any of them failed."""
    seeds: int


class Surrogate:
    """A model of the loss of any design. Building one may put new hyperparameters into `situation.state_updates`."""

    leaders: list[Candidate]
    """The candidates that it has learnt from, best first by its own estimate. Failures are left out if possible."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        observations, pending = _observe(situation)
        last_fit = situation.state.get("surrogate") or {"trials": 0, "logs": {}}
        self._warped, self._shift = _warped([observation.mean_loss for observation in observations])
        self._process = GaussianProcess(
            [observation.features for observation in observations],
            self._warped,
            seeds=np.array([observation.seeds for observation in observations], float),
            pending=pending,
            logs=last_fit["logs"],
        )

        trials = len(situation.history.trials)
        if trials >= min(REFIT_GROWTH * last_fit["trials"], last_fit["trials"] + REFIT_TRIALS):
            situation.state_updates["surrogate"] = {"trials": trials, "logs": self._process.fit()}

        best_first = [observations[index] for index in np.argsort(self._process.fitted, kind="stable")]
        working = [observation for observation in best_first if math.isfinite(observation.mean_loss)]
        self.leaders = [observation.candidate for observation in working or observations]
        scored = (seen.candidate for seen in working if situation.history.loss(seen.candidate.id) is not None)
        self.contenders = list({candidate.id: candidate for candidate in scored}.values())
        self.noise = math.exp(self._warped.min()) * self._warped.std() * self._process.noise

    def losses(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        """The posterior means of these candidates' true losses, and their covariance."""
        points = [_features(self._situation, self._situation.moves.design(candidate)) for candidate in candidates]
        means, covariance = self._process.joint(points)
        gaps = np.exp(means * self._warped.std() + self._warped.mean())
        slopes = gaps * self._warped.std()
        return gaps + self._shift, covariance * np.outer(slopes, slopes)

    def rate(self, designs: Sequence[Design]) -> list[float]:
        """Each design's log expected improvement, less λ times its description length, as in the exact walk."""
        points = [_features(self._situation, design) for design in designs]
        lengths = np.array([design.length for design in designs])
        node_cost = self._situation.config.search.node_cost
        return (self._process.log_expected_improvement(points) - node_cost * lengths).tolist()


def surrogate_of(situation: Situation) -> Surrogate:
    """The surrogate of this turn, which is built when it is first asked for."""
    if "surrogate" not in situation.memo:
        situation.memo["surrogate"] = Surrogate(situation)
    return situation.memo["surrogate"]


def _observe(situation: Situation) -> tuple[list[_Observation], list[Features]]:
    """The results to learn from, and the features of the candidates whose first result is on its way."""
    history = situation.history
    observations = []
    pending = []
    for candidate, trials in _trials_to_learn_from(history):
        features = _features(situation, situation.moves.design(candidate))
        losses = history.losses(trials) + [math.inf for trial in trials if trial.at_fault]
        if losses:
            features = features | _condition_features(history, trials[0])
            observations.append(
                _Observation(candidate=candidate, features=features, mean_loss=fmean(losses), seeds=len(losses))
            )
        elif not trials[-1].state.finished:
            pending.append(features)
    return observations, pending


def _trials_to_learn_from(history: History) -> Iterator[tuple[Candidate, list[Trial]]]:
    """Each kept candidate with its trials: once for the present conditions, and once for earlier ones."""
    kept = history.best_and_latest(BEST_KEPT, LATEST_KEPT) + history.ranked(comparable=False, top=INCOMPARABLE_KEPT)
    distinct = {candidate.id: candidate for candidate in kept}
    for candidate in distinct.values():
        for trials in (history.comparable_trials(candidate.id), history.incomparable_trials(candidate.id)):
            if trials:
                yield candidate, trials


def _features(situation: Situation, design: Design) -> Features:
    config = situation.config
    recipe = recipe_features(design.params, config.space)
    if isinstance(design.setting, Code):
        return {f"code={design.setting.id}": 1.0} | recipe
    return setting_features(design.setting, config.lm.context) | recipe


def _condition_features(history: History, trial: Trial) -> Features:
    """A feature that marks a trial under earlier conditions, so that the process can learn how far they carry over."""
    if history.is_comparable(trial):
        return {}
    if trial.inputs == history.inputs:
        return {"other hardware": 1.0}
    return {f"inputs={trial.inputs}": 1.0}


def _warped(mean_losses: Sequence[float]) -> tuple[Array, float]:
    """The losses on a logarithmic scale, which keeps disasters from hiding the differences near the top.

    A failure counts as the worst loss, and as at least a typical gap above the best.
    """
    losses = np.array(mean_losses)
    finite = losses[np.isfinite(losses)]
    if not finite.size:
        return np.zeros(len(losses)), 0.0
    best = finite.min()
    typical_gap = (np.median(finite) - best) or np.ptp(finite) or 1
    worst = max(finite.max(), best + typical_gap)
    shift = best - WARP_OFFSET * typical_gap
    return np.log(np.minimum(losses, worst) - shift), shift
