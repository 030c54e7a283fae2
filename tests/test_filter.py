"""The Kalman step and the filter driver, called directly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lgssm_oracles import DenseSystemOracle, sample_model
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes.distributions.lgssm_params import read_system
from ssgp_bayes.kalman.backends import STEADY_STATE_MIN_ROWS
from ssgp_bayes.kalman.filtering import run_filter
from ssgp_bayes.kalman.general.conversion import convert_system
from ssgp_bayes.kalman.steps import FilterState, FilterStep, forward_step
from ssgp_bayes.solvers.filter_model import build_filter_inputs
from ssgp_bayes.statespace.matrix import Matrix

PRIOR_COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 1.0]])
STATE_SIZES = (1, 2)


@jax.jit
def update_covariance(loading, noise_variance, observed):
    state = FilterState(
        Matrix({}).fill_blocks(STATE_SIZES, [1]),
        Matrix.from_symmetric_array(PRIOR_COVARIANCE, STATE_SIZES),
    )
    A, Q = Matrix.identity(STATE_SIZES), Matrix({}, symmetric=True)
    h, Y = Matrix({(0, 0): loading}), Matrix({(0, 0): jnp.ones(())})
    updated, _ = forward_step(state, FilterStep(A, Q, h, noise_variance, Y, observed))
    return updated.P.to_array(STATE_SIZES, STATE_SIZES)


@pytest.mark.parametrize("observed", [0.0, 1.0])
@pytest.mark.parametrize("loading", [-1.7, 0.0, 0.4])
def test_scalar_loading_matches_textbook_update_and_derivative(loading, observed):
    column = PRIOR_COVARIANCE[0]
    S = loading**2 * column[0] + 0.3
    outer_product = observed * np.outer(column, column)
    actual = update_covariance(loading, 0.3, observed)
    assert_allclose(actual, PRIOR_COVARIANCE - loading**2 / S * outer_product, rtol=1e-13)
    derivative = jax.jacfwd(update_covariance)(loading, 0.3, observed)
    assert_allclose(derivative, -2 * loading * 0.3 / S**2 * outer_product, rtol=1e-13)


def test_scalar_loading_does_not_cancel_at_small_noise():
    expected = PRIOR_COVARIANCE[0] * 1e-30 / (1.7**2 * PRIOR_COVARIANCE[0, 0])
    assert_allclose(update_covariance(-1.7, 1e-30, 1.0)[0], expected, rtol=1e-13)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-10, atol=1e-13), actual, expected)


def assert_halves_equal_whole(model, rows, split_index):
    """Compare two consecutive calls with one call on all the rows, and return the latter."""
    run = jax.jit(run_filter)
    state = model.build_initial_state()
    first = run(model, jax.tree.map(lambda leaf: leaf[:split_index], rows), state)
    second = run(model, jax.tree.map(lambda leaf: leaf[split_index:], rows), first.final_state)
    whole = run(model, rows)
    assert_trees_close(jax.tree.map(jnp.add, first.statistics, second.statistics), whole.statistics)
    assert_trees_close(second.final_state, whole.final_state)
    return whole


def build_process_inputs(kernel, t, y):
    return build_filter_inputs(sb.GaussianProcess(kernel, t, 0.3)._problem, jnp.asarray(y), True)


def test_process_halves_equal_whole():
    rng = np.random.default_rng(0)
    # No length is a multiple of the block length, so every call has padding rows.
    t, y = np.cumsum(rng.exponential(0.5, 42)), rng.normal(size=42)
    y[[3, 20]] = np.nan
    kernel = sb.matern32_kernel(1.3, 2.0) + sb.constant_kernel(0.5)
    whole = assert_halves_equal_whole(*build_process_inputs(kernel, t, y), split_index=21)
    assert whole.statistics.gram.shape == (2, 2)
    assert whole.statistics.observation_count == 40


def test_steady_state_halves_equal_whole():
    """The whole series uses the steady-state filter, and its halves are too short to."""
    row_count = STEADY_STATE_MIN_ROWS + 2
    t, y = 0.25 * np.arange(row_count), np.random.default_rng(0).normal(size=row_count)
    inputs = build_process_inputs(sb.matern12_kernel(1.3, 2.0), t, y)
    assert_halves_equal_whole(*inputs, split_index=row_count // 2)


def test_vector_observation_halves_equal_whole():
    arguments = sample_model(0, 2, 2, steps=22, missing=0.2)
    whole = assert_halves_equal_whole(*convert_system(read_system(*arguments)), split_index=11)
    log_likelihood = -0.5 * (whole.statistics.log_determinant + whole.statistics.gram[0, 0])
    assert_allclose(log_likelihood, DenseSystemOracle(*arguments).log_likelihood(), rtol=1e-11)
