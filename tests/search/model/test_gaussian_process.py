import numpy as np
import pytest
import scipy.stats
from scipy.optimize import approx_fprime
from sklearn.gaussian_process.kernels import Matern

from nightloop.config.space import Range
from nightloop.search.model.encoding import Encoding
from nightloop.search.model.gaussian_process import GaussianProcess, log_expected_improvement
from nightloop.search.model.kernel import Kernel
from nightloop.search.model.warp import BENDS, Warp

KERNEL = Kernel(Encoding({"a": Range(0.0, 1.0), "b": Range(0.0, 1.0)}), ["other"])


def sample(count, seed):
    """The loss depends on `a` alone."""
    rng = np.random.default_rng(seed)
    x = rng.random((count, 3)) - 0.5
    return KERNEL.points(x), np.sin(5 * x[:, 0]) + rng.normal(0, 0.02, count)


def fitted(points, losses):
    process = GaussianProcess(KERNEL, points, losses, seeds=np.ones(len(losses)), fit={})
    return process, [process.refit() for _ in range(3)][-1]


def test_the_gradient_agrees_with_finite_differences():
    process = GaussianProcess(KERNEL, *sample(20, 0), seeds=np.arange(20) % 3 + 1.0, fit={})
    logs = np.random.default_rng(0).normal(-1, 1, len(KERNEL.names))
    numeric = approx_fprime(logs, lambda at: process.negative_log_posterior(at)[0], 1e-6)
    assert process.negative_log_posterior(logs)[1] == pytest.approx(numeric, rel=1e-3, abs=1e-3)


def test_without_its_additive_part_the_kernel_is_scikit_learns_matern_plus_a_constant():
    points, _ = sample(6, 0)
    relevances = {"a": 2.0, "b": 0.5, "other": 1.0}
    values = dict.fromkeys(KERNEL.names, 1e-300) | relevances | {"(signal)": 1.5}
    oracle = Matern(length_scale=np.array([*relevances.values()]) ** -0.5, nu=2.5)
    covariance = KERNEL.covariance(np.log([*values.values()]), points, points)
    assert covariance == pytest.approx(1.5 * oracle(points.features) + 1)


def test_it_agrees_with_the_textbook_formulas():
    points, losses = sample(12, 0)
    new, _ = sample(3, 1)
    seeds = np.arange(12) % 3 + 1.0
    process = GaussianProcess(KERNEL, points, losses, seeds=seeds, fit={})

    both = points.join(new)
    prior = KERNEL.covariance(KERNEL.prior_means, both, both)
    gain = prior[:, :12] @ np.linalg.inv(prior[:12, :12] + np.diag(process.noise / seeds))
    means = gain @ process.y
    covariance = (prior - gain @ prior[:12])[12:, 12:]

    assert process.fitted == pytest.approx(means[:12], abs=1e-5)
    assert process.joint(new)[1] == pytest.approx(covariance, abs=1e-5)
    assert np.array(process.predict(new)) == pytest.approx(np.array([means[12:], covariance.diagonal()]), abs=1e-5)


def test_the_expected_improvement_is_the_integral_and_keeps_its_order_where_that_underflows():
    means = np.array([-3.0, 0.2, 2.0])
    integrals = [scipy.stats.norm(mean, 0.7).expect(lambda loss: -loss, ub=0) for mean in means]
    assert log_expected_improvement(0, means, np.full(3, 0.7)) == pytest.approx(np.log(integrals), rel=1e-5)

    rising = np.concatenate([-np.geomspace(1e4, 1, 50), np.geomspace(2, 5e3, 50)])
    assert np.all(np.diff(log_expected_improvement(0, rising, np.ones(100))) < 0)


def test_it_learns_which_feature_matters_and_predicts_new_points():
    process, fit = fitted(*sample(40, 0))
    others, truths = sample(100, 1)
    assert fit["a"] > fit["b"] + 2
    errors = (process.predict(others)[0] - process.warp(truths)) * process.warp.loss_per_unit(truths)
    assert np.abs(errors).mean() < 0.05


def test_it_bends_the_scale_only_for_losses_that_need_it():
    points, losses = sample(40, 0)
    assert fitted(points, losses)[1]["(bend)"] == max(BENDS)
    assert fitted(points, np.exp(3 * losses))[1]["(bend)"] < 1


def test_the_warp_knows_its_slope_on_either_side_of_the_best():
    warp = Warp(np.array([1.0, 2.0, 50.0]), bend=0.3)
    losses = np.array([-4.0, 1.0, 1.5, 900.0])
    assert warp.loss_per_unit(losses) == pytest.approx(1e-6 / (warp(losses + 1e-6) - warp(losses)), rel=1e-4)
