"""The steady-state filter and the closed-form scaling derivative do not change any result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes.kalman import filtering
from ssgp_bayes.kalman.backends import STEADY_STATE_MIN_ROWS
from ssgp_bayes.solvers.time_steps import compute_time_steps

ROW_COUNT = STEADY_STATE_MIN_ROWS + 1234
RNG = np.random.default_rng(0)
INDICES = np.arange(ROW_COUNT)
NOISE = RNG.standard_normal(ROW_COUNT)
GRIDS = {
    "rounded": 0.1 * INDICES,
    "years": 1990 + INDICES / 365.25,
    "gaps and repeats": 0.1 * np.sort(np.append(INDICES[:-1] + 7 * (INDICES[:-1] > 9_000), 15_000)),
    "two cadences": np.cumsum(np.where(INDICES < 24 * 496, 0.25, 1.0)),
    "alternating": np.cumsum(np.where((INDICES % 2 == 0) & (INDICES < 24 * 496), 0.25, 1.0)),
    "irregular": np.cumsum(RNG.exponential(0.1, ROW_COUNT)),
}
KERNELS = {
    "matern32": sb.matern32_kernel,
    "with columns": lambda a, b: sb.matern12_kernel(a, b) + sb.cosine_kernel(0.5, 6.0),
    "oscillator": lambda a, b: sb.sho_kernel(a, b, 3.0),
}


def jit_value_and_gradient(kernel, solver):
    def log_prob(theta, t, y):
        return sb.GaussianProcess(kernel(*theta[:2]), t, theta[2], solver=solver).log_prob(y)

    return jax.jit(jax.value_and_grad(log_prob))


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "matern32" else pytest.mark.thorough) for x in KERNELS],
)
def test_long_series_match_dynamax(name):
    kalman, dynamax = (
        jit_value_and_gradient(KERNELS[name], solver) for solver in ("kalman", "dynamax")
    )
    missing = np.isin(INDICES, [0, 495, 496, 4_000, 4_001, ROW_COUNT - 1])
    # The second gain converges so slowly that a loose convergence test would stop too early.
    for theta in np.array([[1.3, 2.0, 0.3], [0.002, 300.0, 1.0]]):
        for grid, t in GRIDS.items():
            y = np.where(missing & (grid != "rounded"), np.nan, np.sin(t) + 0.3 * NOISE)
            (value, gradient), (expected, expected_gradient) = (
                kalman(theta, t, y),
                dynamax(theta, t, y),
            )
            assert_allclose(value, expected, rtol=1e-9, err_msg=grid)
            assert_allclose(gradient * theta, expected_gradient * theta, 1e-7, 1e-5, err_msg=grid)


@pytest.mark.parametrize(
    "kernel",
    [
        sb.matern32_kernel(1.3, 2.0) + sb.periodic_kernel(period=6.0, order=3),
        pytest.param(sb.rbf_kernel(order=10) + sb.matern12_kernel(), marks=pytest.mark.thorough),
    ],
    ids=["wide columns", "packed states"],
)
def test_steady_state_value_matches_the_full_filter(kernel):
    """A per-row ``y_error`` disables the steady-state filter."""
    t, y = GRIDS["gaps and repeats"], np.where(INDICES == 4_000, np.nan, NOISE)
    actual, expected = (
        sb.GaussianProcess(kernel, t, y_error=error, mean=np.sin(t)).log_prob(y)
        for error in (0.3, np.full(ROW_COUNT, 0.3))
    )
    assert_allclose(actual, expected, rtol=1e-11)


def test_steady_state_filter_runs_only_on_regular_grids(monkeypatch, request):
    steady_state_filter = filtering._filter_block_steady_state
    monkeypatch.setattr(
        filtering,
        "_filter_block_steady_state",
        lambda *arguments: jax.tree.map(lambda x: x * jnp.nan, steady_state_filter(*arguments)),
    )
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    evaluate = jit_value_and_gradient(sb.matern32_kernel, "kalman")
    for grid, t in GRIDS.items():
        value, _ = evaluate(np.array([1.3, 2.0, 0.3]), t, NOISE)
        assert np.isnan(value) == (grid != "irregular"), grid


def test_equalized_time_steps_differ_only_by_rounding():
    for t in (*GRIDS.values(), 2_455_000 + INDICES / 1440, 0.1 * INDICES + 1e-11 * NOISE):
        assert_allclose(compute_time_steps(t, equalize=True)[1:], np.diff(t), rtol=1e-9, atol=0)
        assert_allclose(
            compute_time_steps(t, equalize=True)[1:], np.diff(t), rtol=0, atol=8 * np.spacing(t[-1])
        )


def test_closed_form_scaling_derivative_is_accurate():
    """Compare with a dense formula at both extremes of the signal-to-noise ratio."""
    t, y = np.cumsum(RNG.exponential(0.5, 40)), NOISE[:40]
    correlation = np.exp(-abs(t - t[:, None]) / 2.0)
    evaluate = jit_value_and_gradient(sb.matern12_kernel, "kalman")
    for variance, noise in [(0.0, 0.7), (1e-14, 0.7), (1.0, 1e-7), (1.0, 0.0), (1e40, 1e19)]:
        inverse = np.linalg.inv(variance * correlation + noise**2 * np.eye(40))
        score = (np.outer(inverse @ y, inverse @ y) - inverse) / 2
        _, gradient = evaluate(np.array([variance, 2.0, noise]), t, y)
        assert_allclose(
            gradient[::2], [np.vdot(score, correlation), 2 * noise * np.trace(score)], 1e-9
        )
