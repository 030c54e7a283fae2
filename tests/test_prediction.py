"""Predictions, components, derivatives, joint draws and leave-one-out against dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.distributions.prediction import build_targets
from ssgp_bayes.solvers.problem import PredictionMode

pytestmark = pytest.mark.compile_bound

SOLVERS = ["kalman", "dense"]
DIFFERENTIABLE_FAMILIES = ("matern", "linear", "cosine", "sho", "integrated_brownian", "constant")


def make_random_sum(seed, families=oracles.EXACT_FAMILIES):
    rng = np.random.default_rng(300 + seed)
    terms = [oracles.sample_tree(rng, families, count) for count in (1, 2, 1 + seed % 2)]
    data = oracles.sample_irregular_data(rng, n=48 if seed else 300)._replace(mean=0.4)
    t_new = np.concatenate([rng.uniform(-4, 32, 12), data.t[:3], data.t[:1]])
    return ("+", terms), data, t_new


def make_differentiable(tree):
    kind, content = tree
    if kind in "+*":
        return kind, list(map(make_differentiable, content))
    return kind, content | ({"nu": content["nu"] + 1} if content.get("nu") == 0.5 else {})


def build_process(tree, data, solver):
    return sb.GaussianProcess(oracles.to_kernel(tree), data.t, solver=solver, **data.options)


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", mark_seeds(range(4)))
def test_prediction_and_leave_one_out_match_numpy(seed, solver):
    tree, data, t_new = make_random_sum(seed)
    gp = build_process(tree, data, solver)
    mean, covariance = oracles.compute_conditional(tree, data, t_new)
    assert_close(gp.predict(data.y, t_new), [mean + data.mean, np.diag(covariance)])
    assert_close(
        gp.loo(data.y),
        oracles.compute_leave_one_out(oracles.compute_covariance(tree, data.t), data),
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", mark_seeds(range(4)))
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.slow
def test_components_match_numpy(seed, solver, center):
    """Call the solver directly, to check a marginalized mean with fixed kernel parameters."""
    tree, data, t_new = make_random_sum(seed)
    gp = build_process(tree, data, solver)
    problem = gp._problem._replace(mean_scale=np.array(1.5))
    mode = PredictionMode(split=True, center=center)
    actual = gp._solver.predict(problem, data.y, build_targets(data.t, t_new), mode)
    terms = [*tree[1], ("constant", {"variance": 1.5**2})]
    assert_close(actual, oracles.compute_components(terms, data, t_new, center))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", mark_seeds(range(1, 5)))
def test_derivative_prediction_matches_numpy(seed, solver):
    tree, data, t_new = make_random_sum(seed, DIFFERENTIABLE_FAMILIES)
    tree = make_differentiable(tree)
    actual = build_process(tree, data, solver).predict(data.y, t_new, derivative=1)
    mean, covariance = oracles.compute_conditional(tree, data, t_new, derivative=True)
    assert_close(actual, [mean, np.diag(covariance)])


@pytest.mark.thorough
@pytest.mark.parametrize("family", oracles.TRUNCATED_FAMILIES)
@pytest.mark.slow
def test_truncated_kernel_prediction_matches_numpy(family):
    rng = np.random.default_rng(0)
    tree, data = (
        oracles.sample_leaf(rng, family),
        oracles.sample_irregular_data(rng)._replace(mean=0.0),
    )
    if "alpha" in tree[1]:  # With a small alpha, no order is accurate to six digits.
        tree[1]["alpha"] = 6.0
    t_new = rng.uniform(-4, 32, 12)
    for derivative in (0, 1):
        mean, covariance = oracles.compute_conditional(tree, data, t_new, derivative)
        actual = build_process(tree, data, "kalman").predict(data.y, t_new, derivative=derivative)
        assert_allclose(actual, [mean, np.diag(covariance)], atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("family", "derivative"), [("sho", False), ("sho", True), ("rbf", False)])
@pytest.mark.slow
def test_conditional_draws_have_the_expected_moments(family, derivative, solver):
    rng = np.random.default_rng(1)
    families = [family, "cosine", "integrated_brownian"]
    tree = "+", [oracles.sample_leaf(rng, each) for each in families]
    data = oracles.sample_irregular_data(rng, n=16)._replace(mean=0.0)
    t_new = np.concatenate([[30.0, -2.0, -2.0], data.t[:2], np.linspace(10, 10.5, 20)])
    gp, keys = build_process(tree, data, solver), jax.random.split(jax.random.key(0), 4000)
    targets = build_targets(data.t, t_new)
    draws = jax.lax.map(
        lambda key: gp._solver.sample_conditional(gp._problem, data.y, targets, derivative, key),
        keys,
    )
    mean, covariance = oracles.compute_conditional(tree, data, t_new, derivative)
    sd = np.sqrt(np.diag(covariance))
    errors = (draws - mean) / sd
    assert_allclose(errors.mean(axis=0), 0, atol=4 / 4000**0.5)
    assert_allclose(errors.T @ errors / 4000, covariance / np.outer(sd, sd), atol=6 / 4000**0.5)
    assert_allclose(draws[:, 1], draws[:, 2], atol=1e-6)
    second_difference = np.diff(np.eye(len(t_new))[5:], 2, axis=0)
    assert_allclose(
        (second_difference @ (draws - mean).T).var(),
        np.diag(second_difference @ covariance @ second_difference.T).mean(),
        rtol=0.1,
    )


def test_dynamax_solver_predicts_at_the_data_times_by_default():
    tree, data, _ = make_random_sum(1)
    data = data._replace(mean=0.1 * data.t)
    mean, variance = oracles.compute_smoothed_moments(tree, data)
    gp = build_process(tree, data, "dynamax")
    assert_close(gp.predict(data.y), [mean + data.mean, variance])
    with pytest.raises(ValueError, match="mean has one value for each row"):
        gp.predict(data.y, [1.0])


@pytest.mark.thorough
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_prediction_supports_jit_vmap_and_autodiff(solver):
    data = oracles.sample_irregular_data(np.random.default_rng(2), n=16)._replace(mean=0.0)
    t_new, observed = np.array([3.0, -1.0]), ~np.isnan(data.y)

    def compute_total(scale, t=data.t):
        gp = sb.GaussianProcess(sb.matern32_kernel(1.0, scale), t, solver=solver, **data.options)
        return sum(gp.predict(data.y, t_new)).sum() + gp.loo(data.y)[observed].sum()

    def compute_expected(scale):
        tree = "matern", {"variance": 1.0, "length_scale": scale, "nu": 1.5}
        mean, covariance = oracles.compute_conditional(tree, data, t_new)
        loo_log_density = oracles.compute_leave_one_out(
            oracles.compute_covariance(tree, data.t), data
        )
        return mean.sum() + np.trace(covariance) + np.nansum(loo_log_density)

    def compute_expected_gradient(scale):
        return oracles.estimate_derivative(lambda step: compute_expected(scale + step), 1e-2)

    assert_close(
        jax.jit(jax.vmap(compute_total, (0, None)))(jnp.array([1.0, 2.0]), data.t),
        [compute_expected(1), compute_expected(2)],
    )
    assert_close(jax.jit(jax.grad(compute_total))(2.0), compute_expected_gradient(2))
    curvature = oracles.estimate_derivative(lambda step: compute_expected_gradient(2 + step), 1e-2)
    assert_allclose(jax.jit(jax.hessian(compute_total))(2.0), curvature, rtol=1e-6)


def test_prediction_with_dates_and_a_mean_function_matches_numeric_times():
    days, y = np.array([3.0, 0.0, 1.0]), np.array([1.0, 2.0, 0.5])
    start, kernel = pd.Timestamp("2020-03-01", tz="Asia/Tokyo"), sb.matern32_kernel(1.0, 2.0)
    dates = start + pd.to_timedelta(days, unit="D")
    date_process = sb.GaussianProcess(kernel, dates, 0.1, mean=lambda t: 0.5 * (t - start).days)
    numeric_process = sb.GaussianProcess(kernel, days, 0.1, mean=lambda t: 0.5 * t)
    later_dates = (dates + pd.Timedelta(days=2)).tz_convert("UTC")
    assert_close(date_process.predict(y, later_dates), numeric_process.predict(y, days + 2))
    expected = oracles.estimate_derivative(lambda step: numeric_process.predict(y, 2.0 + step).mean)
    assert_close(numeric_process.predict(y, 2.0, derivative=1).mean, expected)
    with pytest.raises(ValueError, match="t_new holds numbers"):
        date_process.predict(y, days)
    with pytest.raises(ValueError, match="of the mean function, but it takes dates"):
        date_process.predict(y, derivative=1)


def test_multidimensional_prediction_matches_numpy():
    rng = np.random.default_rng(3)
    x, t_new, y = rng.normal(size=(9, 2)), rng.normal(size=(4, 2)), rng.normal(size=9)
    gp = sb.GaussianProcess(sb.rbf_kernel(1.0, [1.0, 2.0]), x, 0.3)
    cross, data_covariance = (
        np.exp(-0.5 * (((a[:, None] - x) / [1, 2]) ** 2).sum(-1)) for a in (t_new, x)
    )
    assert_close(
        gp.predict(y, t_new).mean, cross @ np.linalg.solve(data_covariance + 0.09 * np.eye(9), y)
    )
    with pytest.raises(ValueError, match="same number of dimensions"):
        gp.predict(y, t_new[0])


def test_noiseless_data_are_interpolated_and_single_point_loo_equals_the_prior():
    t, y = np.array([0.0, 1.0, 2.5]), np.array([1.0, -1.0, 0.5])
    assert_close(sb.GaussianProcess(sb.matern52_kernel(), t).predict(y, t), [y, np.zeros(3)])
    single_point_loo = sb.GaussianProcess(sb.matern52_kernel(3.0), [1.0], 1.0).loo([0.7])
    assert_close(single_point_loo, stats.norm.logpdf(0.7, scale=2))


def test_derivative_of_a_nondifferentiable_kernel_raises():
    gp = sb.GaussianProcess(sb.matern32_kernel() + sb.matern12_kernel(name="rough"), [0, 1], 0.1)
    with pytest.raises(ValueError, match=r"rough \(Matern-1/2\) is not differentiable"):
        gp.predict([0.0, 1.0], derivative=1)


@pytest.mark.slow
def test_components_of_stacked_processes_match_numpy():
    _, data, t_new = make_random_sum(0)
    rng = np.random.default_rng(0)
    terms = [oracles.sample_leaf(rng, x) for x in ["sho", "sho", "cosine", "sho", "sho", "sho"]]
    gp = build_process(("+", terms), data, "kalman")
    actual = gp._solver.predict(
        gp._problem, data.y, build_targets(data.t, t_new), PredictionMode(split=True)
    )
    assert_close(
        actual,
        oracles.compute_components([*terms, ("constant", {"variance": 0})], data, t_new, False),
    )
