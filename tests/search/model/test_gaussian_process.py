import numpy as np
import pytest
import scipy.stats
from scipy.optimize import approx_fprime

from nightloop.search.proposers.gaussian_process import GaussianProcess


def sample(count, seed):
    """The score depends on `a` and not on `b`."""
    rng = np.random.default_rng(seed)
    points = [dict(zip("ab", rng.random(2), strict=True)) for _ in range(count)]
    return points, np.array([np.sin(5 * point["a"]) for point in points]) + rng.normal(0, 0.02, count)


def test_the_gradient_agrees_with_finite_differences():
    process = GaussianProcess(*sample(20, 0), seeds=np.arange(20) % 3 + 1.0)
    logs = np.array([0.3, -1.0, -3.0, 0.2])
    numeric = approx_fprime(logs, lambda at: process.negative_log_posterior(at)[0], 1e-6)
    assert process.negative_log_posterior(logs)[1] == pytest.approx(numeric, rel=1e-3, abs=1e-3)


def test_it_agrees_with_the_textbook_formulas():
    points, losses = sample(12, 0)
    new = {"a": 0.9, "b": 2.0}
    seeds = np.arange(12) % 3 + 1.0
    relevance = np.array([2.0, 0.5])
    noise = 0.1
    signal = 1.5
    logs = dict(zip(["a", "b", "(noise)", "(signal)"], np.log([*relevance, noise, signal]), strict=True))
    process = GaussianProcess(points, losses, seeds=seeds, logs=logs)

    x = np.array([[point["a"], point["b"]] for point in [*points, new]])
    r = np.sqrt((x[:, None] - x) ** 2 @ relevance)
    covariance = signal * (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)
    inverse = np.linalg.inv(covariance[:-1, :-1] + np.diag(noise / seeds))
    *fitted, mean = covariance[:, :-1] @ inverse @ scipy.stats.zscore(losses)
    deviation = (signal - covariance[-1, :-1] @ inverse @ covariance[:-1, -1]) ** 0.5
    improvement = scipy.stats.norm(mean, deviation).expect(lambda loss: min(fitted) - loss, ub=min(fitted))

    assert np.ravel(process.predict([new])) == pytest.approx([mean, deviation], rel=1e-5)
    assert process.log_expected_improvement([new])[0] == pytest.approx(np.log(improvement), rel=1e-5)


def test_it_learns_which_feature_matters_and_predicts_new_points():
    points, scores = sample(40, 0)
    others, truths = sample(100, 1)
    process = GaussianProcess(points, scores, seeds=np.ones(40))
    logs = process.fit()
    assert logs["a"] > logs["b"] + 2
    assert np.abs(process.predict(others)[0] * scores.std() + scores.mean() - truths).mean() < 0.05


def test_a_design_in_flight_is_no_longer_promising():
    points, scores = sample(10, 0)
    new = {"a": 0.95, "c": 1.0}
    idle = GaussianProcess(points, scores, seeds=np.ones(10))
    busy = GaussianProcess(points, scores, seeds=np.ones(10), pending=[new])
    assert busy.log_expected_improvement([new])[0] < idle.log_expected_improvement([new])[0] - 1
