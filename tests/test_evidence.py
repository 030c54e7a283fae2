"""The approximations that integrate out the function, and their implicit gradients."""

import jax
import jax.numpy as jnp
import latent_oracles
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import ssgp_bayes as sb
from ssgp_bayes.latent import expectation_propagation, importance, laplace
from ssgp_bayes.latent.pseudo_observations import LikelihoodData
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.solvers.dense import DenseSolver
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.problem import Problem, Rows

pytestmark = pytest.mark.compile_bound

THETA = np.array([1.5, 1.2, 3.0, 0.3])


def build_problem(data, theta):
    """``theta`` is the variance, the length scale, the likelihood's parameter and the noise."""
    rows = Rows(data.t, jnp.zeros(()), jnp.zeros(()))
    problem = Problem(sb.matern32_kernel(*theta[:2]), theta[3], rows, jnp.array(0.7))
    likelihood = data.likelihood(theta[2]).replace({})
    return problem, LikelihoodData.from_problem(
        likelihood, problem, jnp.asarray(data.y), data.size * 1.0
    )


def compute_covariance(data, theta):
    return oracles.compute_matern(data.t[:, None], data.t, *theta[:2], 1.5) + 0.7**2


def compute_finite_differences(function, step):
    return [(function(THETA + x) - function(THETA - x)) / 2 / step for x in step * np.eye(4)]


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("negative_binomial", KalmanSolver()),
        ("binomial", DenseSolver()),
        pytest.param("poisson", DenseSolver(), marks=pytest.mark.thorough),
        pytest.param("bernoulli", KalmanSolver(), marks=pytest.mark.thorough),
    ],
)
def test_laplace_evidence_and_gradient_match_the_oracle(name, solver):
    data = latent_oracles.simulate_data(name, 25, np.random.default_rng(0))
    value_and_gradient = jax.jit(
        jax.value_and_grad(lambda x: laplace.compute_log_evidence(solver, *build_problem(data, x)))
    )
    value, gradient = value_and_gradient(THETA)

    def compute_expected(theta):
        return latent_oracles.compute_laplace_evidence(
            data, compute_covariance(data, theta), theta[2]
        )

    assert_allclose(value, compute_expected(THETA), atol=1e-5)
    assert_allclose(gradient, compute_finite_differences(compute_expected, 2e-3), atol=2e-4)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", ["bernoulli", "student_t", "poisson", "negative_binomial"])
def test_expectation_propagation_and_importance_sampling_match_the_exact_evidence(name):
    data, solver = latent_oracles.simulate_data(name, 12, np.random.default_rng(1)), KalmanSolver()
    value_and_gradient = jax.jit(
        jax.value_and_grad(
            lambda x: expectation_propagation.compute_log_evidence(solver, *build_problem(data, x))
        )
    )
    value, gradient = value_and_gradient(THETA)
    evidence, f, weights = latent_oracles.sample_by_importance(
        data, compute_covariance(data, THETA), THETA[2]
    )
    assert_allclose(value, evidence, atol=0.03)
    assert_allclose(
        gradient,
        compute_finite_differences(lambda x: value_and_gradient(x)[0], 2e-3),
        rtol=0.01,
        atol=0.01,
    )

    problem, observed = build_problem(data, THETA)
    ep_state = expectation_propagation.run_expectation_propagation(solver, problem, observed)
    (mean, variance), sd = ep_state.smoothed.marginal, np.sqrt(weights @ (f - weights @ f) ** 2)
    assert_allclose((mean - weights @ f) / sd, 0, atol=0.04)
    assert_allclose(np.sqrt(variance), sd, rtol=0.08)
    estimate_log_ratios = jax.jit(
        lambda key: importance.estimate_log_evidence_ratios(
            solver, problem, observed, ep_state, key
        )
    )
    actual = np.exp([estimate_log_ratios(jax.random.key(i)) for i in range(400)])
    assert_allclose(value + np.log(actual.mean()), evidence, atol=0.012)


@pytest.mark.parametrize("name", latent_oracles.LIKELIHOOD_NAMES)
def test_predictive_density_of_one_row_matches_quadrature(name):
    y = {"student_t": [0.0, 1.0, 40.0, -1e4], "bernoulli": [0, 1, 0, 1]}.get(name, [0, 1, 30, 900])
    size = np.full(4, {"student_t": 0.3, "binomial": 1000, "bernoulli": 1}.get(name, 1.0))
    data = latent_oracles.NonGaussianData(name, np.arange(4.0), np.array(y, float), size)
    prior = Gaussian(np.array([1.0, -2.0, 0.5, 1.0]), np.array([9.0, 0.01, 0.5, 4.0]))
    f = prior.mean + np.sqrt(prior.variance) * np.linspace(-14, 14, 40_001)[:, None]
    joint = np.exp(data.log_density(f, THETA[2])) * stats.norm.pdf(
        f, prior.mean, prior.variance**0.5
    )
    actual = jax.jit(expectation_propagation.compute_log_predictive)(
        build_problem(data, THETA)[1], prior
    )
    assert_allclose(actual, np.log(integrate.trapezoid(joint, f, axis=0)), atol=2e-3)
