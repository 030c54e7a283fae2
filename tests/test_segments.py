"""The gradient with segments of the rows in SIMD lanes, against dense NumPy and XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from test_likelihood import assert_matches_oracle

import ssgp_bayes as sb
from ssgp_bayes.kalman import lane_selection, likelihood, segments
from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.simd.xla_scan import scan_lanes

RNG = np.random.default_rng(0)
ROW_COUNT = lane_selection.MIN_LANE_ROWS + 123
TIMES = np.cumsum(RNG.exponential(0.1, ROW_COUNT))
VALUES = np.sin(TIMES) + 0.3 * RNG.standard_normal(ROW_COUNT)
THETA = np.array([1.3, 2.0, 0.3])
MATERN = "matern", {"variance": 1.3, "length_scale": 0.1, "nu": 1.5}
PERIODIC = "periodic", {"variance": 1.0, "length_scale": 9.0, "period": 3.0, "order": 4}
TREES = {
    "short memory": MATERN,
    "long memory": ("sho", {"variance": 1.3, "period": 6.0, "quality": 300.0}),
    "wide columns": ("+", [MATERN, PERIODIC]),
    "array blocks": ("*", [("matern", MATERN[1] | {"nu": 0.5}), PERIODIC]),
}


@pytest.fixture
def _clear_caches():
    """Discard the traces from before and after a test that patches a traced function."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("reverse", [False, True])
def test_lane_scan_matches_a_loop(reverse):
    carry, rows = RNG.random((2, 4)), RNG.random((7, 3, 4))

    def advance(rate, carry, row):
        return rate * carry[::-1] + row[np.array([2, 0])], {"old": carry, "total": row.sum(0)}

    run = jax.jit(lambda rate: scan_lanes(partial(advance, rate), carry, rows, reverse))
    final_carry, outputs = run(0.7)
    expected = carry
    for index in range(7)[:: -1 if reverse else 1]:
        assert_allclose(outputs["old"][index], expected, rtol=1e-14)
        expected = advance(0.7, expected, rows[index])[0]
    assert_allclose(final_carry, expected, rtol=1e-14)
    assert_allclose(outputs["total"], rows.sum(1), rtol=1e-14)
    assert "ssgp_bayes_loop" in run.lower(0.7).as_text()
    assert "ssgp_bayes_loop" not in run.trace(0.7).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.usefixtures("_clear_caches")
@pytest.mark.parametrize(
    ("name", "by_rows"),
    [
        ("short memory", True),
        ("long memory", False),
        pytest.param("long memory", True, marks=pytest.mark.thorough),
        pytest.param("wide columns", True, marks=pytest.mark.thorough),
        ("array blocks", False),
    ],
)
def test_gradient_matches_dense_numpy(monkeypatch, name, by_rows):
    """A gradient with respect to rows, or with many states, uses the backward pass."""
    monkeypatch.setattr(
        likelihood,
        "run_in_lanes_if_faster",
        lambda function, _, *arguments: function(ScanConfig(16, use_lanes=True), *arguments),
    )
    data = oracles.sample_irregular_data(np.random.default_rng(1), 200)
    assert_matches_oracle(TREES[name], data, "kalman", by_rows)


def compute_log_prob(theta, t, kernel=sb.matern12_kernel):
    return sb.GaussianProcess(kernel(theta[0], theta[1]), t, theta[2]).log_prob(VALUES)


@pytest.mark.usefixtures("_clear_caches")
def test_lanes_run_only_on_irregular_times_with_short_memory(monkeypatch):
    scan_forward = segments.scan_forward
    monkeypatch.setattr(
        segments,
        "scan_forward",
        lambda *arguments: jax.tree.map(lambda x: x * jnp.nan, scan_forward(*arguments)),
    )
    evaluate = jax.jit(jax.grad(compute_log_prob))
    assert np.isnan(evaluate(THETA, TIMES)).all()
    assert np.isfinite(evaluate(THETA, 0.1 * np.arange(ROW_COUNT))).all()
    assert np.isfinite(evaluate(np.array([1e-3, 1e5, 0.3]), TIMES)).all()


@pytest.mark.usefixtures("_clear_caches")
def test_transformed_gradients_match_xla(monkeypatch):
    thetas = np.array([THETA, [0.2, 40.0, 0.5], [np.nan, 2.0, 0.3]])
    differentiate = jax.value_and_grad(partial(compute_log_prob, t=TIMES))
    values, gradients = jax.jit(jax.vmap(differentiate))(thetas)
    hessian = jax.jit(jax.jacfwd(differentiate))(THETA)[1]

    monkeypatch.setattr(lane_selection, "MIN_LANE_ROWS", ROW_COUNT + 1)
    jax.clear_caches()
    differentiate = jax.jit(differentiate)
    for theta, value, gradient in zip(thetas, values, gradients, strict=True):
        expected_value, expected_gradient = differentiate(theta)
        assert_allclose(value, expected_value, rtol=1e-12)
        assert_allclose(gradient, expected_gradient, rtol=1e-10)
    expected = oracles.estimate_derivative(lambda h: differentiate(THETA + h * np.eye(3)[1])[1])
    assert_allclose(hessian[1], expected, rtol=1e-7)


class LogisticDecay(sb.custom.MarkovKernel):
    """An exponential kernel with an operation that the SIMD backend does not support."""

    variance: float = sb.custom.parameter(sb.custom.VARIANCE)
    memory: float = sb.custom.parameter(sb.custom.LENGTH)

    def covariance(self, x, y):
        return self.variance * jnp.exp(-jnp.abs(x - y.T) / self.memory)

    def transition(self, time, time_step):
        return (1 / jax.lax.logistic(time_step / self.memory) - 1) * jnp.eye(1)

    def state_covariance(self, time):
        return self.variance * jnp.eye(1)

    def readout(self, time):
        return jnp.ones(1)


@pytest.mark.thorough
def test_unsupported_operation_falls_back_to_xla():
    actual, expected = (
        jax.jit(jax.grad(partial(compute_log_prob, t=TIMES, kernel=kernel)))
        for kernel in (lambda a, b: LogisticDecay(variance=a, memory=b), sb.matern12_kernel)
    )
    assert "ssgp_bayes_loop" not in actual.lower(THETA).as_text()
    assert_allclose(actual(THETA), expected(THETA), rtol=1e-9)
