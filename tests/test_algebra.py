"""Every exact kernel, alone and in random sums and products, on every solver."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose
from scipy import linalg
from test_likelihood import assert_matches_oracle

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound


def make_exact_problem(seed):
    rng = np.random.default_rng(100 + seed)
    return oracles.sample_tree(
        rng, oracles.EXACT_FAMILIES, 2 + seed % 4
    ), oracles.sample_irregular_data(rng)


@pytest.mark.parametrize("solver", ["kalman", "dense"])
@pytest.mark.parametrize("family", oracles.EXACT_FAMILIES[1:])
@pytest.mark.slow
def test_each_family_matches_numpy(family, solver):
    rng = np.random.default_rng(0)
    assert_matches_oracle(
        oracles.sample_leaf(rng, family), oracles.sample_irregular_data(rng), solver
    )


@pytest.mark.parametrize("seed", mark_seeds(range(16)))
def test_random_trees_match_numpy_on_the_kalman_solver(seed):
    assert_matches_oracle(*make_exact_problem(seed), "kalman", by_rows=seed % 2)


@pytest.mark.parametrize("seed", mark_seeds(range(6)))
@pytest.mark.slow
def test_random_trees_match_numpy_on_dynamax(seed):
    tree, data = make_exact_problem(seed)
    data, kernel = data.sorted(), oracles.to_kernel(tree)
    expected = oracles.compute_log_likelihood(tree, data)
    solver = sb.GaussianProcess(kernel, data.t, solver="dynamax", **data.options)
    assert_allclose(solver.log_prob(data.y), expected, rtol=1e-8)
    model, params = sb.to_dynamax(kernel, data.t, observed=~np.isnan(data.y), **data.options)
    smoothed = model.smoother(params, jnp.nan_to_num(data.y)[:, None])
    assert_allclose(smoothed.marginal_loglik, expected, rtol=1e-6)
    H = sb.to_dynamax(kernel, data.t, data.noise).params.emissions.weights
    actual = np.einsum("tij,tj->t", H, smoothed.smoothed_means)
    assert_allclose(actual, oracles.compute_smoothed_moments(tree, data)[0], atol=1e-5)


@pytest.mark.parametrize("quality", [1e-3, 0.3, 0.5, 0.5 + 1e-9, 3.0, 1e6])
@pytest.mark.parametrize(("time_step", "noise"), [(1.0, 0.1), (1e-4, 1e-7)])
def test_oscillator_matches_mpmath(quality, time_step, noise):
    rng = np.random.default_rng(1)
    t = np.cumsum(rng.exponential(time_step, 20))
    y, expected = oracles.sample_precise_data(
        oracles.make_precise_sho(1.5, 2, quality), t, noise, rng
    )
    actual = sb.GaussianProcess(sb.sho_kernel(1.5, 2.0, quality), t, noise).log_prob(y)
    assert abs(actual - expected) < 1e-6


@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_oscillator_is_smooth_through_critical_damping(solver):
    data = oracles.sample_irregular_data(np.random.default_rng(2))

    def log_prob(quality):
        kernel = sb.sho_kernel(1.3, 4.0, quality)
        return sb.GaussianProcess(kernel, data.t, solver=solver, **data.options).log_prob(data.y)

    # Interpolating nodes on both sides of quality 1/2 avoids the singular formula at 1/2.
    nodes = 0.5 + 0.04 * np.cos(np.pi * (np.arange(12) + 0.5) / 12)
    trees = [("sho", {"variance": 1.3, "period": 4.0, "quality": value}) for value in nodes]
    values = [oracles.compute_log_likelihood(tree, data) for tree in trees]
    curve = np.polynomial.Chebyshev.fit(nodes, values, 11)
    qualities = 0.5 + np.array([-1e-2, -1e-7, -1e-15, 0, 1e-15, 1e-7, 1e-2])
    value_and_grad = jax.jit(jax.value_and_grad(log_prob))
    actual = np.array([value_and_grad(value) for value in qualities])
    assert_allclose(actual.T, [curve(qualities), curve.deriv()(qualities)], rtol=1e-9)
    assert_allclose(jax.jit(jax.hessian(log_prob))(0.5), curve.deriv(2)(0.5), rtol=1e-7)


@pytest.mark.parametrize("quality", [1e-4, 0.5, 50.0])
def test_oscillator_decorrelates_over_an_extreme_time_step(quality):
    def log_prob(quality):
        process = sb.GaussianProcess(sb.sho_kernel(0.75, 1.0, quality), np.array([0, 1e200]), 0.5)
        return process.log_prob(np.zeros(2))

    assert_allclose(jax.value_and_grad(log_prob)(quality), [-np.log(2 * np.pi), 0], atol=1e-14)


@pytest.mark.parametrize("variance", [1e8, 1e12, 1e14])
def test_large_constant_and_linear_terms_with_small_noise_match_mpmath(variance):
    rng = np.random.default_rng(3)
    t, matern_covariance = (
        np.cumsum(rng.exponential(0.3, 30)),
        oracles.make_precise_matern(1, 1, 1.5),
    )
    y, expected = oracles.sample_precise_data(
        lambda a, b: matern_covariance(a, b) + variance * (1 + a * b / 100), t, 1e-4, rng
    )
    kernel = sb.matern32_kernel() + sb.constant_kernel(variance) + sb.linear_kernel(variance / 100)
    assert abs(sb.GaussianProcess(kernel, t, 1e-4).log_prob(y) - expected) < 1e-6


def test_constant_plus_brownian_needs_no_noise_at_the_origin():
    t, y = np.array([0.0, 1.0, 3.0]), np.array([0.5, 1.0, -1.0])
    actual = sb.GaussianProcess(sb.constant_kernel(2.0) + sb.brownian_kernel(0.5), t).log_prob(y)
    signal = 2 + 0.5 * np.minimum.outer(t, t)
    assert_allclose(
        actual, oracles.compute_log_density(signal, oracles.GaussianData(t, y, 0.0, 0.0, 0.0))
    )


def test_gradient_at_zero_variance_matches_finite_differences():
    data = oracles.sample_irregular_data(np.random.default_rng(4))
    matern, cosine = {"variance": 1.0, "length_scale": 2.0, "nu": 1.5}, {"period": 3.0}

    def log_prob(variance):
        kernel = sb.matern_kernel(**matern) + sb.cosine_kernel(variance, **cosine)
        return sb.GaussianProcess(kernel, data.t, **data.options).log_prob(data.y)

    def compute_expected(variance):
        terms = [("matern", matern), ("cosine", cosine | {"variance": variance})]
        return oracles.compute_log_likelihood(("+", terms), data)

    assert_allclose(
        jax.grad(log_prob)(0.0), oracles.estimate_derivative(compute_expected, 1e-5), rtol=1e-6
    )


def test_phases_are_accurate_at_julian_dates():
    data = oracles.sample_irregular_data(np.random.default_rng(5))
    data = data._replace(t=np.round(data.t * 2**20) / 2**20)
    tree = "cosine", {"variance": 1.0, "period": 1e-3 * np.pi}
    process = sb.GaussianProcess(oracles.to_kernel(tree), data.t + 2.46e6, **data.options)
    assert_allclose(
        process.log_prob(data.y), oracles.compute_log_likelihood(tree, data), rtol=1e-10
    )


@pytest.mark.parametrize("solver", ["kalman", "dense", "dynamax"])
def test_draws_have_the_kernel_covariance(solver):
    rng = np.random.default_rng(6)
    families = ["cosine", "linear", "integrated_brownian", "constant", "sho"]
    tree = "+", [oracles.sample_leaf(rng, family) for family in families]
    t = rng.uniform(-5, 12, 6)
    process = sb.GaussianProcess(oracles.to_kernel(tree), t, 0.3, mean=2.0, solver=solver)
    factor = np.linalg.cholesky(oracles.compute_covariance(tree, t) + 0.09 * np.eye(6))
    whitened = np.linalg.solve(factor, (process.sample(jax.random.key(0), (20_000,)) - 2).T)
    assert_allclose(whitened @ whitened.T / 20_000, np.eye(6), atol=0.04)


@pytest.mark.parametrize("families", [("sho", "cosine"), ("constant", "rbf"), ("periodic", "sho")])
@pytest.mark.parametrize("operation", "+*")
def test_sde_reproduces_the_stationary_covariance(operation, families):
    rng = np.random.default_rng(7)
    tree = operation, [oracles.sample_leaf(rng, family) for family in families]
    F, L, q, H, P = map(np.asarray, sb.to_sde(oracles.to_kernel(tree)))
    assert_allclose(F @ P + P @ F.T + L @ q @ L.T, 0, atol=1e-11)
    lags = np.array([0.0, 0.4, 2.5])
    actual = [(H @ linalg.expm(F * lag) @ P @ H.T).item() for lag in lags]
    assert_allclose(actual, oracles.compute_covariance(tree, lags)[0], atol=1e-8)


def test_to_sde_rejects_a_nonstationary_kernel():
    with pytest.raises(ValueError, match="not known to be stationary"):
        sb.to_sde(sb.linear_kernel() * sb.matern12_kernel())


@pytest.mark.slow
def test_long_sum_of_stacked_processes_matches_numpy():
    rng = np.random.default_rng(0)
    terms = [oracles.sample_leaf(rng, "sho") for _ in range(12)]
    terms.insert(3, oracles.sample_leaf(rng, "brownian"))
    assert_matches_oracle(("+", terms), oracles.sample_irregular_data(rng), "kalman")
