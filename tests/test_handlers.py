"""NumPyro's mask and scale handlers around a process."""

import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import ssgp_bayes as sb

T = np.arange(20.0)
Y = np.sin(T / 5 + np.arange(3)[:, None]) + 0.2 * np.random.default_rng(0).standard_normal((3, 20))
KERNEL = sb.matern32_kernel(1.0, 5.0)
COVARIANCE = oracles.compute_matern(T[:, None], T, 1.0, 5.0, 1.5)
NOISE_PRIOR = dist.LogNormal(-1.0, 0.5)
IS_KEPT_ROW, IS_KEPT_MEMBER = T % 3 > 0, np.array([True, False, True])


def compute_log_likelihood(y, noise, rows=slice(None)):
    covariance = (COVARIANCE + noise**2 * np.eye(len(T)))[rows][:, rows]
    return stats.multivariate_normal(cov=covariance).logpdf(y[rows])


def make_posterior(model, draw_count):
    """Return a posterior whose draws of the noise come from a known guide."""

    def guide():
        numpyro.sample("noise", dist.LogNormal(-1.4, 0.2))

    return sb.from_numpyro((guide, {}), model=model, draws=draw_count, progress=False)


def assert_prediction(actual, posterior, y, rows=slice(None)):
    expected = [
        COVARIANCE[:, rows]
        @ np.linalg.solve((COVARIANCE + noise**2 * np.eye(len(T)))[rows][:, rows], y[rows])
        for noise in posterior.groups["posterior"]["noise"].values[0]
    ]
    assert_allclose(actual["mean"], np.mean(expected, axis=0), atol=1e-9)


def test_masked_rows_are_missing():
    def model():
        noise = numpyro.sample("noise", NOISE_PRIOR)
        with handlers.mask(mask=IS_KEPT_ROW):
            sb.gp_factor("y", KERNEL, T, Y[0], noise=noise)

    expected = compute_log_likelihood(Y[0], 0.3, IS_KEPT_ROW) + NOISE_PRIOR.log_prob(0.3)
    assert_allclose(log_density(model, (), {}, {"noise": 0.3})[0], expected, rtol=1e-9)
    posterior = make_posterior(model, 4)
    assert posterior.plan.observed == IS_KEPT_ROW.sum()
    assert_prediction(posterior.predict(), posterior, Y[0], IS_KEPT_ROW)


@pytest.mark.parametrize("is_factor", [True, False])
def test_masked_members_are_excluded(is_factor, tmp_path):
    def model():
        noise = numpyro.sample("noise", NOISE_PRIOR)
        with numpyro.plate("members", 3), handlers.mask(mask=IS_KEPT_MEMBER):
            if is_factor:
                sb.gp_factor("y", KERNEL, T, Y, noise=noise)
            else:
                numpyro.sample("y", sb.GaussianProcess(KERNEL, T, noise), obs=Y)

    posterior = make_posterior(model, 4)
    posterior.save(tmp_path / "masked.nc")
    for current in (posterior, sb.load(tmp_path / "masked.nc", model=model)):
        actual = current.predict()
        assert actual["series"].values.tolist() == [0, 2]
        assert_prediction(actual.sel(series=2), posterior, Y[2])


def test_masked_steps_of_a_dynamax_model_are_missing():
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    one = np.eye(1)
    random_walk = make_lgssm_params(np.zeros(1), one, one, one, one, one)
    model = handlers.mask(lambda: sb.lgssm_factor("y", random_walk, Y[0]), mask=IS_KEPT_ROW)
    covariance = (1 + np.minimum(T[:, None], T) + np.eye(len(T)))[IS_KEPT_ROW][:, IS_KEPT_ROW]
    expected = stats.multivariate_normal(cov=covariance).logpdf(Y[0, IS_KEPT_ROW])
    assert_allclose(log_density(model, (), {}, {})[0], expected, rtol=1e-9)


def test_distribution_rejects_row_mask():
    with pytest.raises(ValueError, match=r"an entry for each row.*Set y to NaN"):
        sb.GaussianProcess(KERNEL, T, 0.3).mask(IS_KEPT_ROW)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_sensitivity_includes_scale_handler():
    def model():
        noise = numpyro.sample("noise", NOISE_PRIOR)
        with handlers.scale(scale=0.25):
            sb.gp_factor("y", KERNEL, T, Y[0], noise=noise)

    posterior = make_posterior(model, 200)
    draws = posterior.groups["posterior"].to_dataset()
    noise = draws["noise"]
    scaled = [0.25 * compute_log_likelihood(Y[0], value) for value in noise.values[0]]
    groups = {
        "posterior": draws,
        "log_prior": noise.copy(data=np.asarray(NOISE_PRIOR.log_prob(noise.values))).to_dataset(),
        "log_likelihood": noise.copy(data=[scaled]).to_dataset(),
    }
    expected = arviz_stats.psense_summary(xr.DataTree.from_dict(groups))
    assert_allclose(posterior.sensitivity()["likelihood"], expected["likelihood"], atol=1e-3)
