"""Every solver against dense NumPy, and the default one against mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes.solvers.dense import DenseSolver
from ssgp_bayes.solvers.dynamax import DynamaxSolver
from ssgp_bayes.solvers.kalman import KalmanSolver

pytestmark = pytest.mark.compile_bound


def make_random_problem(seed, families=("matern",), n=48):
    rng = np.random.default_rng(seed)
    return oracles.sample_tree(rng, families, 1 + seed % 4), oracles.sample_irregular_data(rng, n)


def compute_value_and_gradient(tree, data, solver, by_rows=True):
    kernel = oracles.to_kernel(tree)
    parameters = sb.kernel_parameters(kernel, flatten=True)
    other_values = {"noise": data.noise, "y": data.y, "y_error": data.y_error}

    def log_prob(values):
        values = other_values | values
        updated_kernel = sb.update_kernel_parameters(
            kernel, {path: values[path] for path in parameters}
        )
        process = sb.GaussianProcess(
            updated_kernel, data.t, values["noise"], values["y_error"], data.mean, solver
        )
        return process.log_prob(values["y"])

    return jax.jit(jax.value_and_grad(log_prob))(
        parameters | (other_values if by_rows else {"noise": data.noise})
    )


def assert_matches_oracle(tree, data, solver, by_rows=True):
    value, gradient = compute_value_and_gradient(tree, data, solver, by_rows)
    assert_allclose(value, oracles.compute_log_likelihood(tree, data), rtol=1e-9)
    expected = oracles.compute_gradient(tree, data)
    for name, actual_gradient in gradient.items():
        assert_allclose(actual_gradient, expected[name], rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("solver", ["kalman", "dense"])
@pytest.mark.parametrize("seed", mark_seeds(range(12)))
def test_random_matern_trees_match_the_oracle(seed, solver):
    assert_matches_oracle(*make_random_problem(seed), solver)


@pytest.mark.parametrize("seed", mark_seeds(range(8)))
def test_dense_solver_matches_the_oracle_for_every_family(seed):
    assert_matches_oracle(*make_random_problem(seed, list(oracles.FORMULAS)), "dense")


@pytest.mark.parametrize("seed", mark_seeds(range(4)))
def test_dynamax_solver_matches_the_oracle(seed):
    tree, data = make_random_problem(seed)
    value, gradient = compute_value_and_gradient(tree, data, "dynamax", by_rows=False)
    assert_allclose(value, oracles.compute_log_likelihood(tree, data), rtol=1e-9)
    expected = oracles.compute_gradient(tree, data)
    assert_allclose(list(gradient.values()), [expected[name] for name in gradient], rtol=1e-6)


@pytest.mark.parametrize("by_rows", [False, True], ids=["tangents", "backward"])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_both_gradient_methods_match_the_oracle_over_several_blocks(nu, by_rows):
    # Widely separated segments are independent, so the result is a multiple of one segment's.
    data = oracles.sample_irregular_data(np.random.default_rng(5), 53)
    data = data._replace(t=np.round(data.t * 2**20) / 2**20)
    tiled = oracles.GaussianData(*(np.tile(x, 45) if np.ndim(x) else x for x in data))
    tiled = tiled._replace(t=tiled.t + 256.0 * np.repeat(np.arange(45), 53))
    tree = "matern", {"variance": 1.3, "length_scale": 2.0, "nu": nu}
    value, gradient = compute_value_and_gradient(tree, tiled, "kalman", by_rows)
    assert_allclose(value, 45 * oracles.compute_log_likelihood(tree, data), rtol=1e-9)
    expected = oracles.compute_gradient(tree, data)
    for name, actual_gradient in gradient.items():
        expected_gradient = (
            np.tile(expected[name], 45) if actual_gradient.ndim else 45 * expected[name]
        )
        assert_allclose(actual_gradient, expected_gradient, rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("nu", [4.5, 9.5, pytest.param(20.5, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_high_matern_orders_match_the_oracle(nu):
    tree = "matern", {"variance": 1.3, "length_scale": 2.0, "nu": nu}
    data = oracles.sample_irregular_data(np.random.default_rng(6))
    actual = sb.GaussianProcess(oracles.to_kernel(tree), data.t, **data.options).log_prob(data.y)
    assert_allclose(actual, oracles.compute_log_likelihood(tree, data), rtol=1e-9)


HARD_CASES = {
    # variance, length scale, noise, first time, mean time step
    "small units": (1e-10, 1.0, 3e-6, 0.0, 0.3),
    "unix seconds": (1.0, 3 * 86400.0, 0.1, 1.7e9, 86400.0),
    "short time steps": (1.0, 1.0, 1e-6, 0.0, 1e-3),
    "very short time steps": (1.0, 1.0, 1e-8, 0.0, 1e-4),
}


@pytest.mark.parametrize("seed", mark_seeds(range(3)))
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_match_mpmath(case, seed):
    variance, length_scale, noise, start, time_step = HARD_CASES[case]
    rng = np.random.default_rng(seed)
    t = start + np.cumsum(rng.exponential(time_step, 40))
    y, expected = oracles.sample_precise_data(
        oracles.make_precise_matern(variance, length_scale, 2.5), t, noise, rng
    )
    actual = sb.GaussianProcess(sb.matern52_kernel(variance, length_scale), t, noise).log_prob(y)
    assert abs(actual - expected) < 1e-6


def test_sum_kernel_is_accurate_at_short_time_steps():
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.exponential(1e-3, 40))
    first, second = (
        oracles.make_precise_matern(1, 1, 2.5),
        oracles.make_precise_matern(0.5, 0.25, 2.5),
    )
    y, expected = oracles.sample_precise_data(lambda a, b: first(a, b) + second(a, b), t, 1e-6, rng)
    kernel = sb.matern52_kernel(1, 1) + sb.matern52_kernel(0.5, 0.25)
    assert abs(sb.GaussianProcess(kernel, t, 1e-6).log_prob(y) - expected) < 1e-8


@pytest.mark.parametrize("solver", ["kalman", "dense", "dynamax"])
@pytest.mark.parametrize(("y_unit", "t_unit"), [(1e-8, 1e9), (1e9, 1e-7)])
def test_log_likelihood_is_invariant_to_units(solver, y_unit, t_unit):
    data = oracles.sample_irregular_data(np.random.default_rng(7))
    tree = "matern", {"variance": 1.3, "length_scale": 2.0, "nu": 2.5}
    kernel = sb.matern52_kernel(1.3 * y_unit**2, 2.0 * t_unit)
    options = {name: value * y_unit for name, value in data.options.items()}
    actual = sb.GaussianProcess(kernel, data.t * t_unit, solver=solver, **options).log_prob(
        data.y * y_unit
    )
    expected = oracles.compute_log_likelihood(tree, data) - np.isfinite(data.y).sum() * np.log(
        y_unit
    )
    assert abs(actual - expected) < 1e-9


@pytest.mark.parametrize("length_scale", [1e-200, 1e-7, 1e12])
@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_extreme_length_scales_match_their_limits(solver, length_scale):
    data = oracles.sample_irregular_data(np.random.default_rng(8))
    limit = np.equal.outer(data.t, data.t) | (length_scale > 1)
    process = sb.GaussianProcess(
        sb.matern52_kernel(1, length_scale), data.t, solver=solver, **data.options
    )
    assert_allclose(
        process.log_prob(data.y), oracles.compute_log_density(1.0 * limit, data), rtol=1e-9
    )


@pytest.mark.parametrize(
    "solver", [KalmanSolver(), DenseSolver(), DynamaxSolver()], ids=lambda x: x.name
)
@pytest.mark.parametrize("seed", mark_seeds([0, 1]))
@pytest.mark.slow
def test_marginalized_mean_equals_a_constant_kernel(solver, seed):
    tree, data = make_random_problem(seed)
    data = data.sorted()
    problem = sb.GaussianProcess(oracles.to_kernel(tree), data.t, **data.options)._problem

    def log_likelihood(noise, scale):
        return solver.log_likelihood(problem._replace(noise=noise, mean_scale=scale), data.y)

    def expected(noise=data.noise, scale=3.0):
        return oracles.compute_log_density(
            oracles.compute_covariance(tree, data.t) + scale**2, data._replace(noise=noise)
        )

    value, gradient = jax.value_and_grad(log_likelihood, (0, 1))(data.noise, 3.0)
    assert_allclose(value, expected(), rtol=1e-9)
    assert_allclose(
        gradient[0],
        oracles.estimate_derivative(lambda h: expected(noise=data.noise + h)),
        rtol=1e-7,
    )
    assert_allclose(
        gradient[1], oracles.estimate_derivative(lambda h: expected(scale=3 + h)), rtol=1e-7
    )

    result = solver.compute_marginal(problem._replace(mean_scale=jnp.array(3.0)), data.y)
    observed, total = oracles.compute_data_covariance(
        oracles.compute_covariance(tree, data.t), data
    )
    weights = np.linalg.solve(total, np.ones(observed.sum()))
    variance = 1 / (1 / 9 + weights.sum())
    assert_allclose(3 * result.mean, variance * weights @ (data.y - data.mean)[observed], rtol=1e-8)
    assert_allclose(3 * result.covariance_factor, variance**0.5, rtol=1e-8)


@pytest.mark.parametrize("solver", [KalmanSolver(), DenseSolver()], ids=lambda x: x.name)
def test_large_marginalized_mean_has_no_cancellation_error(solver):
    rng = np.random.default_rng(9)
    t, covariance = np.cumsum(rng.exponential(0.3, 40)), oracles.make_precise_matern(1, 1, 1.5)
    y, expected = oracles.sample_precise_data(lambda a, b: covariance(a, b) + 10**16, t, 0.1, rng)
    problem = sb.GaussianProcess(sb.matern32_kernel(), t, 0.1)._problem
    assert abs(solver.log_likelihood(problem._replace(mean_scale=1e8), y) - expected) < 1e-6
