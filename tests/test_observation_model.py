"""Signed and zero loadings on every solver, against dense NumPy."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.solvers.dense import DenseSolver
from ssgp_bayes.solvers.dynamax import DynamaxSolver
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.parallel import ParallelSolver
from ssgp_bayes.solvers.problem import PredictionMode, PredictionTargets, Problem, Rows

pytestmark = pytest.mark.compile_bound

SOLVERS = [KalmanSolver(), ParallelSolver(), DynamaxSolver(), DenseSolver()]
with_every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)
with_kalman_and_dense = pytest.mark.parametrize(
    "solver", [KalmanSolver(), DenseSolver()], ids=lambda solver: solver.name
)

# Two summands with dynamics, and one whose static states are marginalized as regression columns.
SUMMANDS = [
    ("matern", {"variance": 1.3, "length_scale": 2.0, "nu": 1.5}),
    ("matern", {"variance": 0.4, "length_scale": 0.7, "nu": 1.5}),
    ("cosine", {"variance": 0.5, "period": 3.0}),
]
TREE = ("+", SUMMANDS)
NOISE, MEAN, MEAN_SCALE = 0.2, 0.3, 1.5
ROW_COUNT = 20

RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 10, ROW_COUNT))
T[6] = T[5]
LOADING = RNG.uniform(0.3, 2.0, ROW_COUNT) * np.resize([0.0, -1.0, 1.0, 1.0, -1.0], ROW_COUNT)
DESIGN, Y_ERROR = RNG.normal(size=(ROW_COUNT, 1)), RNG.uniform(0.0, 0.3, ROW_COUNT)
Y = LOADING * np.sin(T) + RNG.normal(0.0, 0.3, ROW_COUNT)
Y[[3, 10]] = np.nan
OBSERVED = ~np.isnan(Y)
RESIDUAL = (Y - MEAN)[OBSERVED]

T_NEW = np.array([11.0, T[5], -1.0, 4.2, 4.2])
TARGETS = PredictionTargets(
    T_NEW,
    SortOrder(np.argsort(np.append(T, T_NEW), kind="stable")),
    design=RNG.normal(size=(len(T_NEW), 1)),
    loading=np.array([-1.5, 0.0, 0.7, 2.0, -0.4]),
)


def build_problem(loading=LOADING, noise=NOISE):
    rows = Rows(T, np.array(MEAN), Y_ERROR, DESIGN, loading)
    kernel = jax.tree.map(np.asarray, oracles.to_kernel(TREE))
    return Problem(kernel, noise, rows, np.array(MEAN_SCALE))


def compute_covariance(left, right):
    """Compute the noise-free covariance of two sets of rows."""
    signal = oracles.compute_covariance(TREE, left.x, right.x) * np.outer(
        left.loading, right.loading
    )
    return signal + MEAN_SCALE**2 + left.design @ right.design.T


def compute_data_covariance(loading=LOADING, noise=NOISE):
    rows = build_problem(loading).rows
    covariance = compute_covariance(rows, rows) + np.diag(noise**2 + Y_ERROR**2)
    return covariance[np.ix_(OBSERVED, OBSERVED)]


def compute_log_likelihood(loading=LOADING, noise=NOISE):
    return stats.multivariate_normal(cov=compute_data_covariance(loading, noise)).logpdf(RESIDUAL)


def compute_conditional(prior, cross):
    """Compute the conditional mean and covariance. ``cross`` has a column for each data row."""
    weights = np.linalg.solve(compute_data_covariance(), cross[:, OBSERVED].T)
    return weights.T @ RESIDUAL, prior - cross[:, OBSERVED] @ weights


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@with_every_solver
def test_log_likelihood_and_gradient_match_numpy(solver):
    value, (loading_gradient, noise_gradient) = jax.value_and_grad(
        lambda loading, noise: solver.log_likelihood(build_problem(loading, noise), Y), (0, 1)
    )(LOADING, NOISE)
    expected_loading_gradient = [
        oracles.estimate_derivative(
            lambda step, unit=unit: compute_log_likelihood(LOADING + step * unit)
        )
        for unit in np.eye(ROW_COUNT)
    ]
    assert_close(value, compute_log_likelihood())
    assert_close(loading_gradient, expected_loading_gradient)
    assert_close(
        noise_gradient,
        oracles.estimate_derivative(lambda step: compute_log_likelihood(noise=NOISE + step)),
    )


@with_every_solver
def test_prediction_matches_numpy(solver):
    problem = build_problem()
    mean, covariance = compute_conditional(
        compute_covariance(TARGETS, TARGETS), compute_covariance(TARGETS, problem.rows)
    )
    actual = solver.predict(problem, Y, TARGETS, PredictionMode())
    assert_close(np.squeeze(actual), [mean, np.diag(covariance)])


@with_every_solver
def test_leave_one_out_matches_numpy(solver):
    covariance, expected = compute_data_covariance(), np.full(ROW_COUNT, np.nan)
    for index, row in enumerate(np.flatnonzero(OBSERVED)):
        others = np.delete(np.arange(len(RESIDUAL)), index)
        marginal = stats.multivariate_normal(cov=covariance[np.ix_(others, others)])
        expected[row] = compute_log_likelihood() - marginal.logpdf(RESIDUAL[others])
    assert_close(solver.compute_leave_one_out(build_problem(), Y).log_density, expected)


@with_kalman_and_dense
def test_prior_draws_have_the_data_covariance(solver):
    problem = build_problem()
    factor = solver.transform_normals(problem, np.eye(solver.count_standard_normals(problem)))
    assert_close(factor[OBSERVED] @ factor[OBSERVED].T, compute_data_covariance())


@with_kalman_and_dense
@pytest.mark.thorough
def test_components_are_centered_before_the_loading_is_applied(solver):
    rows, target_count = build_problem().rows, len(T_NEW)
    x, design = np.append(T_NEW, T), np.vstack([TARGETS.design, DESIGN])
    # Each term, at the targets followed by the data rows, with its loadings there.
    priors = [oracles.compute_covariance(summand, x) for summand in SUMMANDS]
    priors += [design @ design.T, np.full((len(x), len(x)), MEAN_SCALE**2)]
    loadings = [np.append(TARGETS.loading, rows.loading)] * len(SUMMANDS) + [np.ones(len(x))] * 2
    at_targets = np.eye(target_count, len(x))
    average = np.tile(
        np.append(np.zeros(target_count), OBSERVED / OBSERVED.sum()), (target_count, 1)
    )

    def compute_moments(functionals):
        """Condition the sum of one linear functional of each term."""
        prior = cross = 0.0
        for index, functional in functionals.items():
            functional = loadings[index][:target_count, None] * functional
            prior += functional @ priors[index] @ functional.T
            cross += (functional @ priors[index] * loadings[index])[:, target_count:]
        mean, covariance = compute_conditional(prior, cross)
        return mean, np.diag(covariance)

    centered = range(len(priors) - 1)
    expected = [compute_moments({index: at_targets - average}) for index in centered]
    expected.append(compute_moments(dict.fromkeys(centered, average) | {len(centered): at_targets}))
    actual = solver.predict(build_problem(), Y, TARGETS, PredictionMode(split=True, center=True))
    assert_close(actual, np.transpose(expected, (1, 2, 0)))


@with_kalman_and_dense
@pytest.mark.thorough
def test_derivative_draws_have_the_conditional_moments(solver):
    problem, targets = build_problem(), TARGETS._replace(design=np.zeros((len(T_NEW), 1)))
    prior = oracles.compute_precise_derivatives(TREE, T_NEW, T_NEW, 1) * np.outer(
        *[targets.loading] * 2
    )
    cross = oracles.compute_precise_derivatives(TREE, T_NEW, T, 0) * np.outer(
        targets.loading, LOADING
    )
    mean, covariance = compute_conditional(prior, cross)
    actual = solver.predict(problem, Y, targets, PredictionMode(derivative=True))
    assert_close(np.squeeze(actual), [mean, np.diag(covariance)])

    keys = jax.random.split(jax.random.key(0), 4000)
    draws = jax.lax.map(lambda key: solver.sample_conditional(problem, Y, targets, True, key), keys)
    is_loaded = targets.loading != 0
    assert_close(draws[:, ~is_loaded], 0.0)
    draws, mean = draws[:, is_loaded], mean[is_loaded]
    covariance = covariance[np.ix_(is_loaded, is_loaded)]
    sd = np.sqrt(np.diag(covariance))
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.07)
    assert_allclose((np.cov(draws.T) - covariance) / np.outer(sd, sd), 0, atol=0.1)


@with_every_solver
@pytest.mark.thorough
def test_rows_that_measure_the_derivative_match_numpy(solver):
    is_derivative, loading = np.arange(ROW_COUNT) % 3 == 1, np.array(-0.8)
    problem = build_problem(loading)
    problem = problem._replace(rows=problem.rows._replace(derivative_order=1.0 * is_derivative))
    mixed = oracles.compute_precise_derivatives(TREE, T, T, 0)
    signal = np.where(
        is_derivative[:, None],
        np.where(is_derivative, oracles.compute_precise_derivatives(TREE, T, T, 1), mixed),
        np.where(is_derivative, mixed.T, oracles.compute_covariance(TREE, T)),
    )
    covariance = loading**2 * signal + MEAN_SCALE**2 * np.outer(~is_derivative, ~is_derivative)
    covariance += DESIGN @ DESIGN.T + np.diag(NOISE**2 + Y_ERROR**2)
    expected = stats.multivariate_normal(cov=covariance[np.ix_(OBSERVED, OBSERVED)])
    assert_close(solver.log_likelihood(problem, Y), expected.logpdf(RESIDUAL))
