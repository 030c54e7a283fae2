"""The NUTS preconditioner and the mode search."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from scipy import stats

from ssgp_bayes.inference.log_density import CompiledLogDensity
from ssgp_bayes.inference.mode_search import ModeSearch
from ssgp_bayes.inference.optimization import Mode
from ssgp_bayes.inference.preconditioner import Preconditioner, fit_preconditioner
from ssgp_bayes.inference.workers import WorkerPool


def test_warp_inverts_the_transform_that_defines_the_density():
    preconditioner = Preconditioner(np.array([0.3, -1.0, 60.0]), np.array([2.0, -0.5, 1.0]), None)
    to_z, z = preconditioner.build_transform(), np.array([0.8, -2.0, 0.4])
    x, x_gradient, log_jacobians = preconditioner.to_sampler_coordinates(z, gradient=2 * z)
    assert_allclose(to_z(x), z, rtol=1e-12)
    assert_allclose(to_z.log_abs_det_jacobian(x, z), log_jacobians, atol=1e-12)
    potential = jax.grad(lambda x: jnp.sum(to_z(x) ** 2 - to_z.log_abs_det_jacobian(x, to_z(x))))
    assert_allclose(x_gradient, potential(x), rtol=1e-10)
    assert_allclose(preconditioner.pull_back_gradient(z, x_gradient), 2 * z, rtol=1e-10)


def test_preconditioner_recovers_a_gaussian_covariance_and_is_not_refitted():
    cholesky = np.array([[2.0, 0.0], [-3.0, 0.1]])
    z = np.random.default_rng(0).standard_normal((200, 2)) @ cholesky.T
    gradient = z @ np.linalg.inv(cholesky @ cholesky.T)
    fitted = fit_preconditioner(
        Preconditioner(np.full(2, 600.0), np.full(2, 0.1), np.eye(2)), z, gradient
    )
    z_factor = fitted.inverse_mass_factor / fitted.warp_rate[:, None]
    assert_allclose(z_factor @ z_factor.T, cholesky @ cholesky.T, rtol=1e-8)
    assert fit_preconditioner(fitted, z, gradient) is None


def test_diagonal_block_is_rescaled_without_a_matrix():
    sd = np.array([2.0, 0.3, 5.0])
    mode = Mode(np.ones(3), 0.0, np.array([[2.0]]), diagonal_scales=sd[1:])
    z = mode.sample(200, np.random.default_rng(0))
    expected = stats.norm.logpdf(z, 1, sd).sum(axis=1)
    assert_allclose(mode.compute_log_density(z), expected, rtol=1e-12)
    fitted = fit_preconditioner(
        Preconditioner.from_mode(mode._replace(diagonal_scales=np.ones(2))), z, (z - 1) / sd**2
    )
    assert fitted.inverse_mass_factor.shape == (1, 1)
    assert_allclose(1 / fitted.warp_rate[1:], sd[1:], rtol=1e-8)
    assert fit_preconditioner(fitted, z, (z - 1) / sd**2) is None


def test_warp_reduces_the_gradient_on_the_steep_side():
    z = np.log(np.abs(np.random.default_rng(1).standard_normal((2000, 1))))
    gradient = np.exp(2 * z) - 1  # The gradient of the potential of a log half-normal.
    linear = Preconditioner(np.array([60.0]), np.ones(1), np.ones((1, 1)))
    fitted = fit_preconditioner(linear, z, gradient)
    x, x_gradient, _ = fitted.to_sampler_coordinates(z, gradient)
    assert np.abs(x_gradient * x.std()).max() < np.abs(gradient * z.std()).max() / 2


def test_mode_search_weights_modes_of_very_different_widths():
    locations, widths = jnp.array([-3e4, 2e4]), jnp.array([3e3, 1.0e3])

    def model():
        x = numpyro.sample("x", dist.Normal(0, 5e4))
        mixture = dist.MixtureSameFamily(
            dist.Categorical(jnp.array([0.25, 0.75])), dist.Normal(locations, widths)
        )
        numpyro.factor("f", mixture.log_prob(x) - dist.Normal(0, 5e4).log_prob(x))
        numpyro.sample("narrow", dist.Normal(1.0, 1e-7))

    with WorkerPool(2, progress=False) as workers:
        search = ModeSearch(
            CompiledLogDensity(model), None, None, 1e5, workers, np.random.default_rng(0)
        )
        search.run()
    modes = search.modes
    assert_allclose([mode.weight for mode in modes], [0.75, 0.25], atol=1e-3)
    assert_allclose(sorted(modes[0].z), [1.0, 2e4], rtol=1e-4)
    assert_allclose(sorted(np.diag(modes[0].covariance_cholesky)), [1e-7, 1e3], rtol=1e-3)
