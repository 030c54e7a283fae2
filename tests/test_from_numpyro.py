"""A posterior from a user's own model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import ssgp_bayes as sb

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 10, 40)
Y = np.sin(T) - 2 * np.exp(-4 * (T - 5) ** 2) + 0.2 * RNG.standard_normal(40)
T_NEW = np.array([5.0, 11.0, 4.8])


def compute_transit(t):
    return -numpyro.sample("depth", dist.HalfNormal(3.0)) * jnp.exp(-4 * (t - 5) ** 2)


def two_processes(t, y):
    with numpyro.handlers.scope(prefix="flux", divider="."):
        kernel = sb.matern32_kernel(1.0, dist.LogNormal(0.5, 0.5))
        sb.gp_factor("y", kernel, t, y, noise=0.2, mean=compute_transit)
    noise = numpyro.sample("jitter", dist.LogNormal())
    numpyro.sample("rv", sb.GaussianProcess(sb.matern12_kernel(), t[:5], noise), obs=y[:5])


@pytest.fixture(scope="module")
def mcmc():
    mcmc = MCMC(NUTS(two_processes), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), T, Y)
    return mcmc


def test_scoped_factor_with_a_mean_function_predicts_and_reloads(mcmc, tmp_path):
    posterior = sb.from_numpyro(mcmc, (T, Y), site="flux.y")
    samples = {name: np.asarray(x)[::200] for name, x in mcmc.get_samples().items()}
    expected = []
    for scale, depth in zip(samples["flux.length_scale"], samples["flux.depth"], strict=True):
        tree = "matern", {"variance": 1.0, "length_scale": scale, "nu": 1.5}
        data = oracles.GaussianData(T, Y, 0.2, 0.0, -depth * np.exp(-4 * (T - 5) ** 2))
        expected.append(
            oracles.compute_conditional(tree, data, T_NEW)[0]
            - depth * np.exp(-4 * (T_NEW - 5) ** 2)
        )
    assert_allclose(
        posterior.predict(T_NEW, draws=10)["mean"], np.mean(expected, axis=0), rtol=1e-8
    )
    assert_allclose(
        posterior.kernel.length_scale, np.median(mcmc.get_samples()["flux.length_scale"])
    )
    assert list(posterior.summary().index) == ["flux.length_scale", "flux.depth", "jitter"]
    assert posterior.idata["log_likelihood"]["y"].shape == (1, 2000, 40)
    assert posterior.prior_predictive(3)["prior_predictive"]["y"].shape == (1, 3, 40)
    assert posterior.sensitivity().loc["flux.depth", "likelihood"] > 0.05

    posterior.save(path := tmp_path / "own.nc")
    assert sb.load(path).summary().equals(posterior.summary())
    with pytest.raises(ValueError, match="model="):
        sb.load(path).predict(T_NEW)
    again = sb.load(path, model=two_processes, model_args=(T, Y))
    assert again.predict(T_NEW, draws=10).equals(posterior.predict(T_NEW, draws=10))


def test_site_argument_selects_the_process(mcmc):
    assert sb.from_numpyro(mcmc, (T, Y), site="rv").predict(draws=4).sizes["time"] == 5
    with pytest.raises(ValueError, match=r"'flux.y', 'rv'. Choose one with site="):
        sb.from_numpyro(mcmc, (T, Y))


@pytest.mark.thorough
@pytest.mark.parametrize(("order", "is_enough"), [(1, False), (10, True)])
def test_truncation_error_is_measured_after_svi(order, is_enough):
    def model(y=None):
        kernel = sb.periodic_kernel(1.0, dist.LogNormal(0.0, 0.2), 2 * np.pi, order=order)
        sb.gp_factor("y", kernel, T, y, noise=0.5, mean=numpyro.param("level", 0.0))

    guide = autoguide.AutoNormal(model, init_loc_fn=numpyro.infer.init_to_median)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    result = guide, svi.run(jax.random.key(0), 200, y=Y, progress_bar=False).params
    if is_enough:
        posterior = sb.from_numpyro(result, model_kwargs={"y": Y}, draws=200)
        assert posterior.plan.approximation.error < 1e-4
        level = posterior.components(center=False)["mean"].sel(component="mean")
        assert_allclose(level, result[1]["level"])
    else:
        with pytest.warns(sb.ConvergenceWarning, match="too low"):
            sb.from_numpyro(result, model_kwargs={"y": Y}, draws=200)
