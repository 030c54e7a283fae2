"""to_dynamax, checked with dynamax's functions, and to_sde, checked against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_smoother
from marks import mark_seeds
from numpy.testing import assert_allclose
from scipy.linalg import expm

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound


def assert_dynamax_matches(tree, data):
    kernel, is_observed = oracles.to_kernel(tree), np.isfinite(data.y)
    model, params = sb.to_dynamax(kernel, data.t, observed=is_observed, **data.options)
    emissions = jnp.where(is_observed, data.y, 0.0)[:, None]
    assert_allclose(
        [
            model.marginal_log_prob(params, emissions),
            lgssm_filter(params, emissions).marginal_loglik,
        ],
        oracles.compute_log_likelihood(tree, data),
        rtol=1e-6,
    )
    unmasked = data.options | {"y_error": np.nan_to_num(data.y_error)}
    H = sb.to_dynamax(kernel, data.t, **unmasked).params.emissions.weights
    assert H.shape == (len(data.t), 1, model.state_dim)
    result = lgssm_smoother(params, emissions)
    mean, variance = oracles.compute_smoothed_moments(tree, data)
    assert_allclose(np.einsum("tij,tj->t", H, result.smoothed_means), mean, atol=1e-6)
    assert_allclose(
        np.einsum("tij,tjk,tik->t", H, result.smoothed_covariances, H), variance, atol=1e-6
    )


@pytest.mark.parametrize("seed", mark_seeds(range(6)))
def test_dynamax_export_of_random_kernels_matches_oracle(seed):
    rng = np.random.default_rng(seed)
    tree = oracles.sample_tree(rng, ["matern"], 1 + seed % 3)
    assert_dynamax_matches(tree, oracles.sample_irregular_data(rng).sorted())


def test_states_are_of_order_one_in_any_units():
    t = 1.7e9 + 86400 * np.arange(5.0)
    _, params = sb.to_dynamax(sb.matern52_kernel(1e12, 3e5), t, noise=1e5)
    assert_allclose(np.diag(params.initial.cov), 1)


def test_dynamax_smoother_is_accurate_for_precise_data():
    rng = np.random.default_rng(0)
    t, tree = (
        np.sort(rng.uniform(0, 3, 60)),
        ("matern", {"variance": 1e8, "length_scale": 2, "nu": 2.5}),
    )
    y = np.linalg.cholesky(oracles.compute_covariance(tree, t) + np.eye(60)) @ rng.standard_normal(
        60
    )
    _, params = sb.to_dynamax(oracles.to_kernel(tree), t, noise=1.0)
    states = lgssm_smoother(params, jnp.asarray(y)[:, None]).smoothed_means
    mean, _ = oracles.compute_smoothed_moments(tree, oracles.GaussianData(t, y, 1.0, 0.0, 0.0))
    assert_allclose(np.einsum("tij,tj->t", params.emissions.weights, states), mean, atol=1e-4)


def test_small_variances_raise_until_rescaled():
    t = np.arange(10.0)
    with pytest.raises(ValueError, match=r"1e-9.*multiply y.* by 1e5, .*variance by 1e10"):
        sb.to_dynamax(sb.matern32_kernel(1e-10, 2.0), t, noise=3e-6)
    assert sb.to_dynamax(sb.matern32_kernel(1.0, 2.0), t, noise=0.3).model.state_dim == 2


def test_to_dynamax_supports_traced_arguments():
    t, y = np.arange(10.0), jnp.sin(jnp.arange(10.0))

    def compute_dynamax_log_prob(variance, t=t):
        model, params = sb.to_dynamax(
            sb.matern32_kernel(variance, 2.0), t, noise=0.3 * variance**0.5
        )
        return model.marginal_log_prob(params, y[:, None])

    def compute_direct_log_prob(variance):
        return sb.GaussianProcess(
            sb.matern32_kernel(variance, 2.0), t, 0.3 * variance**0.5
        ).log_prob(y)

    assert_allclose(
        jax.grad(compute_dynamax_log_prob)(1.5), jax.grad(compute_direct_log_prob)(1.5), rtol=1e-6
    )
    assert np.isnan(jax.jit(compute_dynamax_log_prob)(1e-10, t))
    assert np.isnan(jax.jit(compute_dynamax_log_prob)(1.0, t[::-1]))


def test_matern_sde_matches_closed_form():
    rate = 5**0.5 / 2
    sde = sb.to_sde(sb.matern52_kernel(3.0, 2.0))
    assert_allclose(sde.F, [[0, 1, 0], [0, 0, 1], [-(rate**3), -3 * rate**2, -3 * rate]])
    assert_allclose(sde.L, [[0], [0], [1]])
    assert_allclose(sde.H, [[1, 0, 0]])
    assert_allclose(sde.q, [[3 * 16 / 3 * rate**5]])
    assert_allclose(sb.to_sde(sb.matern12_kernel(1.0, 4.0)).F, [[-0.25]])


def assert_sde_matches(tree, tolerance=1e-10):
    F, L, q, H, P = map(np.asarray, sb.to_sde(oracles.to_kernel(tree)))
    assert_allclose(F @ P + P @ F.T + L @ q @ L.T, 0, atol=1e-9)
    lags = np.array([0.0, 0.3, 1.0, 4.0])
    actual = [(H @ expm(F * lag) @ P @ H.T).item() for lag in lags]
    assert_allclose(
        actual, oracles.compute_covariance(tree, lags, np.zeros(1))[:, 0], atol=tolerance
    )


@pytest.mark.parametrize("seed", mark_seeds(range(4)))
def test_an_sde_is_stationary_and_has_the_kernels_covariance(seed):
    assert_sde_matches(oracles.sample_tree(np.random.default_rng(seed), ["matern"], 1 + seed % 3))
