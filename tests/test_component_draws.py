"""Joint draws of one component, and components where the mean is unknown."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb

pytestmark = [pytest.mark.slow, pytest.mark.compile_bound]

RNG = np.random.default_rng(0)
T, T_NEW = RNG.uniform(0, 10, 21), np.array([11.0, 2.0, 2.4])
Y = np.sin(T) + 0.3 * RNG.standard_normal(21)
KERNEL = sb.matern32_kernel(1.0, 4.0, name="slow") + sb.matern12_kernel(0.4, 1.0, name="fast")


@pytest.mark.parametrize("center", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("solver", ["kalman", pytest.param("dense", marks=pytest.mark.thorough)])
def test_draws_on_a_grid_with_a_per_row_mean_match_dense_numpy(solver, center):
    posterior = sb.fit(KERNEL, T, Y, noise=0.3, mean=T / 10, solver=solver, progress=False)
    t = np.append(T, T_NEW)
    slow = oracles.compute_matern(t[:, None], t, 1.0, 4.0, 1.5)
    data = slow[:21, :21] + oracles.compute_matern(T[:, None], T, 0.4, 1.0, 0.5) + 0.09 * np.eye(21)
    readout = np.hstack([np.full((3, 21), -center / 21), np.eye(3)])
    weights = np.linalg.solve(data, slow[:21])
    mean, covariance = (Y - T / 10) @ weights, slow - slow[:, :21] @ weights
    mean, covariance = readout @ mean, readout @ covariance @ readout.T

    draws = posterior.sample(T_NEW, draws=3000, component="slow", center=center).values
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert_allclose(whitened.mean(axis=1), 0, atol=0.07)
    assert_allclose(np.cov(whitened), np.eye(3), atol=0.09)
    components = posterior.components(T_NEW, center=center)
    assert components["component"].values.tolist() == ["slow", "fast"]
    assert_allclose(components["mean"][0], mean, atol=1e-9)
    with pytest.raises(ValueError, match="mean has one value for each row"):
        posterior.predict(T_NEW)
    with pytest.raises(ValueError, match="the kernel's terms are 'slow', 'fast'"):
        posterior.sample(component="mean")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"noise": 0.3, "output": np.arange(21) % 2, "amplitude": {0: 1.0, 1: 2.5}},
        {"noise": 0.3, "covariates": {"x": np.cos(T)}},
        {"likelihood": sb.poisson_likelihood()},
    ],
    ids=["outputs", "covariates", "counts"],
)
def test_draws_have_the_moments_of_components(options):
    y = np.round(np.exp(4 + Y)) if "likelihood" in options else Y
    posterior = sb.fit(KERNEL, T, y, progress=False, **options)
    future = {"covariates": {"x": np.zeros(3)}} if "covariates" in options else {}
    expected = posterior.components(T_NEW, **future).sel(component="fast")
    z = (posterior.sample(T_NEW, draws=2000, component="fast") - expected["mean"]) / expected["sd"]
    assert_allclose([z.mean("draw"), z.std("draw") - 1], 0, atol=0.08)
