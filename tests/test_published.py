"""Tests that reproduce published models and results."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import PowerTransform
from scipy.optimize import minimize

import ssgp_bayes as sb

REPOSITORY_ROOT = Path(__file__).parent.parent


def test_rasmussen_williams_co2_kernel_matches_reference_log_likelihood():
    t, _, _, y = np.loadtxt(
        REPOSITORY_ROOT / "tests" / "data" / "co2_monthly.csv", delimiter=",", skiprows=1
    ).T
    kernel = (
        sb.rbf_kernel(66**2, 67.0)
        + sb.rbf_kernel(2.4**2, 90.0) * sb.periodic_kernel(1.0, 1.3, 1.0)
        + sb.rational_quadratic_kernel(0.66**2, 1.2, 0.78)
        + sb.rbf_kernel(0.18**2, 0.134)
    )
    actual = sb.GaussianProcess(kernel, t, 0.19).log_prob(y - y.mean())
    assert abs(actual + 117.022637) < 1e-6


def test_nile_local_level_variances_match_durbin_koopman():
    nile = sb.datasets.nile()

    @jax.jit
    @jax.value_and_grad
    def compute_loss(log_variances):
        noise_variance, rate = jnp.exp(log_variances)
        kernel = sb.constant_kernel(1e14) + sb.brownian_kernel(rate, origin=1871)
        return -sb.GaussianProcess(kernel, nile.index, noise_variance**0.5).log_prob(nile)

    result = minimize(compute_loss, np.log([1e4, 1e3]), jac=True, tol=1e-8)
    np.testing.assert_allclose(np.exp(result.x), [15099, 1469.1], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_posteriordb_gp_regr_posterior_matches_quadrature():
    """The model and priors are posteriordb's, whose noise prior is on the noise variance."""
    x = np.linspace(-10, 10, 11)
    y = 3 + np.sin(x / 3) + np.random.default_rng(0).standard_normal(11)
    kernel = sb.rbf_kernel(
        dist.TransformedDistribution(dist.HalfNormal(2.0), PowerTransform(2.0)), dist.Gamma(25, 4)
    )
    noise = dist.TransformedDistribution(dist.HalfNormal(1.0), PowerTransform(0.5))
    posterior = sb.fit(kernel, x, y, noise=noise, mean=0, progress=False).idata["posterior"]

    axes = np.linspace(2, 14, 40), np.linspace(0.05, 9, 60), np.linspace(0.02, 5, 80)
    grid = rho, alpha, sigma = [coordinate.reshape(-1, 1, 1) for coordinate in np.meshgrid(*axes)]
    covariance = alpha**2 * np.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma * np.eye(11)
    log_weights = (24 * np.log(rho) - 4 * rho - alpha**2 / 8 - sigma**2 / 2).ravel()
    log_weights -= (np.linalg.solve(covariance, y) @ y + np.linalg.slogdet(covariance)[1]) / 2
    parameter_draws = (
        posterior["length_scale"],
        posterior["variance"] ** 0.5,
        posterior["noise"] ** 2,
    )
    for grid_values, draws in zip(grid, parameter_draws, strict=True):
        expected = np.average(grid_values.ravel(), weights=np.exp(log_weights))
        assert abs(draws.mean() - expected) < 0.1 * draws.std()
