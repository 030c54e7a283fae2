"""The smoother over SIMD lanes matches dense linear algebra in NumPy, for every member."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.solvers import lane_smoother
from ssgp_bayes.solvers.batching import map_with_shared_leaves
from ssgp_bayes.solvers.problem import PredictionMode, Problem, Rows

RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 10, 20))
Y = np.where(np.arange(20) % 7 == 3, np.nan, np.sin(T) + 0.1 * RNG.normal(size=20))
OBSERVED = ~np.isnan(Y)
# The batch is padded, and its members do not fill the last vector of lanes.
LENGTH_SCALES, MEMBER_COUNT = np.linspace(0.5, 3.0, 12), 11
NOISE, MEAN_SCALE = 0.2, 1e3


def build_batch(x, has_loading=False):
    def build_problem(length_scale):
        loading = 1 + length_scale * np.cos(x) if has_loading else None
        rows = Rows(x, np.zeros(()), np.zeros(()), loading=loading)
        kernel = sb.matern12_kernel(1.5, length_scale)
        return Problem(kernel, np.array(NOISE), rows, np.array(MEAN_SCALE))

    return map_with_shared_leaves(build_problem, LENGTH_SCALES)


def compute_covariance(x, length_scale):
    return 1.5 * np.exp(-np.abs(x[:, None] - x) / length_scale)


def condition(x, y, length_scale, loading, readout):
    """Return the posterior moments of ``readout @ [f(x), c]``, by the information form."""
    precision = np.diag(np.append(np.zeros(len(x)), MEAN_SCALE**-2))
    precision[:-1, :-1] = np.linalg.inv(compute_covariance(x, length_scale))
    rows = np.flatnonzero(~np.isnan(y))
    H = np.column_stack([np.diag(loading), np.ones(len(x))])[rows]
    covariance = np.linalg.inv(precision + H.T @ H / NOISE**2)
    mean = covariance @ H.T @ y[rows] / NOISE**2
    return readout @ mean, np.vecdot(readout @ covariance, readout)


def test_shared_leaves_are_not_repeated():
    batch = np.arange(3.0), np.array([[1.0, 2.0]])
    product, shared = map_with_shared_leaves(lambda x: (x[0] * x[1], jnp.exp(x[1])), batch)
    assert_array_equal(product, [[0, 0], [1, 2], [2, 4]])
    assert_allclose(shared, np.exp([[1.0, 2.0]]))


# An offset of 1e4 causes cancellation, so the forward pass runs twice.
@pytest.mark.parametrize("offset", [0.0, 1e4])
@pytest.mark.parametrize("t_new", [[12.0, 10.5], [12.0, T[5], T[3], -1.0, 4.0, 4.0]])
def test_predictions_match_dense_oracle(t_new, offset):
    x, y = np.append(T, t_new), Y + offset
    result = lane_smoother.predict_batch(
        build_batch(x), y[None], MEMBER_COUNT, True, PredictionMode()
    )
    distinct, inverse = np.unique(x, return_inverse=True)
    distinct_y = np.full(len(distinct), np.nan)
    distinct_y[inverse[: len(T)]] = y
    readout = np.column_stack([np.eye(len(distinct))[inverse[len(T) :]], np.ones(len(t_new))])
    for length_scale, mean, variance in zip(LENGTH_SCALES[:MEMBER_COUNT], *result, strict=True):
        expected = condition(distinct, distinct_y, length_scale, np.ones(len(distinct)), readout)
        assert_allclose(mean[0], expected[0], rtol=0, atol=1e-8)
        assert_allclose(variance[0], expected[1], rtol=1e-9)


def test_centered_components_with_per_member_loadings_match_dense_oracle():
    x, mode = np.append(T, [11.0, 4.0, -1.0]), PredictionMode(split=True, center=True)
    result = lane_smoother.predict_batch(build_batch(x, True), Y[None], MEMBER_COUNT, True, mode)
    average = np.append(OBSERVED / OBSERVED.sum(), np.zeros(4))
    *f, constant = np.eye(len(x) + 1)[len(T) :]
    for length_scale, *moments in zip(LENGTH_SCALES[:MEMBER_COUNT], *result, strict=True):
        loading = 1 + length_scale * np.cos(x)
        factor = loading[len(T) :, None]
        readout = np.stack([factor * (f - average), constant + factor * average])
        assert_allclose(moments, condition(x, Y, length_scale, loading, readout), rtol=1e-8)


def test_leave_one_out_residuals_match_refitting():
    rows = np.array([19, 2, 8])
    result = lane_smoother.compute_batch_leave_one_out(
        build_batch(T), Y[None], MEMBER_COUNT, True, rows
    )
    for member, (index, row) in zip((0, 5, 10), enumerate(rows), strict=True):
        y, readout = np.where(np.arange(20) == row, np.nan, Y), np.eye(21)[[row, 20]].sum(axis=0)
        mean, variance = condition(T, y, LENGTH_SCALES[member], np.ones(20), readout)
        sd = np.sqrt(variance + NOISE**2)
        assert_allclose(result.error[member, index], (Y[row] - mean) / sd, rtol=1e-8)
        assert_allclose(result.log_density[member, index], stats.norm.logpdf(Y[row], mean, sd))


def test_whitened_residuals_match_cholesky_factor():
    problems = build_batch(T)._replace(mean_scale=None)
    result = lane_smoother.whiten_batch(problems, Y[None], MEMBER_COUNT)
    for length_scale, residuals in zip(LENGTH_SCALES[:MEMBER_COUNT], result, strict=True):
        covariance = compute_covariance(T[OBSERVED], length_scale)
        factor = np.linalg.cholesky(covariance + NOISE**2 * np.eye(len(covariance)))
        assert_allclose(residuals[OBSERVED], np.linalg.solve(factor, Y[OBSERVED]), rtol=1e-9)


def test_members_may_share_every_parameter():
    problems = build_batch(T)._replace(mean_scale=None)
    expected = lane_smoother.whiten_batch(problems, Y[None], 1)
    shared = jax.tree.map(lambda leaf: leaf[:1], problems)
    assert_allclose(lane_smoother.whiten_batch(shared, Y[None], 3), np.tile(expected, (3, 1)))


def test_posterior_evaluates_single_draws_if_the_lanes_would_store_too_much(monkeypatch):
    options = {"noise": NOISE, "mean": 0.0, "method": "laplace", "draws": 10, "progress": False}
    posterior = sb.fit(sb.matern12_kernel(1.5), T, Y, **options)
    calls, run = [], lane_smoother.LaneScan.run
    monkeypatch.setattr(lane_smoother.LaneScan, "run", lambda *x: calls.append(x) or run(*x))
    batched = posterior.predict(include_noise=True).to_dataarray()
    assert calls
    calls.clear()
    monkeypatch.setattr(lane_smoother, "_MAX_VECTOR_BYTES", 0)
    assert_allclose(posterior.predict(include_noise=True).to_dataarray(), batched, rtol=1e-9)
    assert not calls
