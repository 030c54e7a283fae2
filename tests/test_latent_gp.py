"""``latent_gp`` is linear in its normals, so its Jacobian is a square root of the covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose
from numpyro import handlers

import ssgp_bayes as sb

T = oracles.sample_irregular_data(np.random.default_rng(0), n=24).t


def compute_jacobian(kernel, t=T, solver="auto"):
    def model():
        return sb.latent_gp("f", kernel, t, solver=solver)

    shape = jax.eval_shape(
        lambda: handlers.trace(handlers.seed(model, 0)).get_trace()["f.normals"]["value"]
    )
    return jax.jacfwd(lambda z: handlers.substitute(model, {"f.normals": z})())(
        jnp.zeros(shape.shape)
    )


def assert_is_matrix_square_root(jacobian, covariance, tolerance=1e-8):
    assert_allclose(jacobian @ jacobian.T, covariance, atol=tolerance * covariance.max())


@pytest.mark.parametrize("solver", ["kalman", "dense"])
@pytest.mark.parametrize("seed", mark_seeds(range(1, 7)))
def test_covariance_of_random_kernels_matches_oracle(seed, solver):
    tree = oracles.sample_tree(np.random.default_rng(seed), oracles.EXACT_FAMILIES, 2)
    jacobian = jax.jit(lambda: compute_jacobian(oracles.to_kernel(tree), solver=solver))()
    assert_is_matrix_square_root(jacobian, oracles.compute_covariance(tree, T))
    assert np.array_equal(jacobian[:3], jacobian[-3:])


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "kalman"])
def test_truncated_kernel_covariance_matches_formula(solver):
    jacobian = compute_jacobian(sb.rbf_kernel(2.0, 1.5), solver=solver)
    assert_is_matrix_square_root(jacobian, np.asarray(sb.kernel_rbf(T, None, 2.0, 1.5)), 1e-4)


@pytest.mark.slow
def test_gradient_handles_traced_repeated_times_without_process_noise():
    def make_tree(scale):
        cosine = "cosine", {"variance": 0.5, "period": 3.0}
        return "+", [("matern", {"variance": 1.0, "length_scale": scale, "nu": 2.5}), cosine]

    def sum_covariance(scale, t):
        return (compute_jacobian(oracles.to_kernel(make_tree(scale)), t).sum(axis=0) ** 2).sum()

    expected = oracles.estimate_derivative(
        lambda step: oracles.compute_covariance(make_tree(2.0 + step), T).sum()
    )
    assert_allclose(jax.jit(jax.grad(sum_covariance))(2.0, T), expected, rtol=1e-5)


def test_priors_become_sites_and_omitted_parameters_raise():
    kernel = sb.matern12_kernel(dist.HalfNormal(), 2.0, name="risk")
    with handlers.trace() as sites, handlers.seed(rng_seed=0):
        f = sb.latent_gp("f", kernel, T, mean=dist.Normal(100.0, 0.1))
    assert list(sites) == ["risk.variance", "mean", "f.normals", "f"]
    assert sites["f"]["value"] is f
    assert_allclose(f, 100, atol=10)
    with pytest.raises(ValueError, match="latent_gp has no value for variance, length_scale"):
        sb.latent_gp("f", sb.matern12_kernel(), T)
