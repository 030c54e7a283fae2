"""Strongly non-Gaussian conditionals of the latent function match a dense Gibbs sampler."""

import latent_oracles
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ssgp_bayes as sb

pytestmark = pytest.mark.thorough

T = np.arange(24.0)
COUNTS = np.random.default_rng(0).poisson(60 * np.exp(-(((T - 3) / 3) ** 2) / 2)) * 1.0
BINARY = (T >= 12) * 1.0
T_NEW = np.r_[T, 10.5, 17.5, 26.0]
RNG = np.random.default_rng(1)


def compute_covariance(first, second):
    return oracles.compute_matern(first[:, None], second, 60.0, 10.0, 1.5)


def fit(y, likelihood, t=T, **options):
    kernel, options = sb.matern32_kernel(60.0, 10.0), {"mean": 0.0} | options
    return sb.fit(kernel, t, y, likelihood=likelihood, progress=False, **options)


def sample_reference(log_density, covariance, start):
    return latent_oracles.sample_by_gibbs(log_density, covariance, start, 200, 1000)


def sample_linear(f, covariance, cross, prior_variance):
    """Draw Gaussian variables given the draws ``f``, from their prior covariance with ``f``."""
    gain = np.linalg.solve(covariance, cross.T)
    variance = np.maximum(prior_variance - (gain * cross.T).sum(axis=0), 0.0)
    return f @ gain + np.sqrt(variance) * RNG.standard_normal((len(f), len(variance)))


def assert_matches(result, draws):
    sd = draws.std(axis=0)
    expected = [draws.mean(axis=0), *np.quantile(draws, [0.025, 0.5, 0.975], axis=0)]
    actual = result[["mean", "lower", "median", "upper"]].to_dataarray().values
    assert_allclose((actual - expected) / sd, 0, atol=0.1)
    assert_allclose(result["sd"], sd, rtol=0.05)


@pytest.fixture(scope="module")
def counts():
    return fit(COUNTS, sb.poisson_likelihood())


@pytest.fixture(scope="module")
def log_rates():
    covariance = compute_covariance(T, T)
    f = sample_reference(lambda f: COUNTS * f - np.exp(f), covariance, np.log(COUNTS + 0.5))
    return sample_linear(f, covariance, compute_covariance(T_NEW, T), 60.0)


def test_prediction_matches_gibbs_in_run_of_zero_counts(counts, log_rates):
    assert_matches(counts.predict(T_NEW, scale="latent"), log_rates)
    rates = np.exp(log_rates[:, :-1])
    result = counts.predict(T_NEW[:-1])
    assert_allclose((result["mean"] - rates.mean(axis=0)) / rates.std(axis=0), 0, atol=0.05)
    # Deep in the run, the variance of the rate comes from one draw in a thousand.
    assert_allclose(result["sd"], rates.std(axis=0), rtol=0.3)


def test_joint_draws_and_replicates_match_gibbs_in_run_of_zero_counts(counts, log_rates):
    samples = counts.sample(T_NEW, 1000, scale="latent").values
    for statistic in (lambda f: f[:, 18], lambda f: f[:, 14:24].max(axis=1)):
        assert stats.ks_2samp(statistic(samples), statistic(log_rates)).pvalue > 0.001
    replicates = counts.posterior_predictive(1000)["posterior_predictive"]["y"].values[0]
    totals = np.exp(log_rates[:, 14:24]).sum(axis=1)
    sd = np.sqrt(totals.mean() + totals.var())
    assert abs(replicates[:, 14:].sum(axis=1).mean() - totals.mean()) < 4 * sd / np.sqrt(1000)


@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_prediction_matches_gibbs_for_separated_binary_data(solver):
    covariance = compute_covariance(T, T)
    f = sample_reference(lambda f: BINARY * f - np.logaddexp(0, f), covariance, 2 * BINARY - 1)
    posterior = fit(BINARY, sb.bernoulli_likelihood(), solver=solver)
    assert_matches(posterior.predict(scale="latent"), f)


def test_components_match_gibbs_with_outputs_and_covariates():
    x, is_second = np.cos(T), T % 2
    amplitudes, outputs = 1 - is_second / 2, np.where(is_second, "b", "a")
    signal = compute_covariance(T, T) * amplitudes
    covariance = amplitudes[:, None] * signal + np.outer(x, x) / 4
    f = sample_reference(lambda f: COUNTS * f - np.exp(f), covariance, np.log(COUNTS + 0.5))
    posterior = fit(
        COUNTS,
        sb.poisson_likelihood(),
        output=outputs,
        amplitude={"a": 1.0, "b": 0.5},
        covariates={"x": x},
        priors={"coefficients": dist.Normal(0.0, 0.5)},
    )
    result = posterior.components(output="b", center=False, draws=1)
    kernel_draws = sample_linear(f, covariance, signal[1::2] / 2, 15.0)
    assert_matches(result.sel(component="kernel"), kernel_draws)
    effect_draws = sample_linear(f, covariance, np.outer(x[1::2], x) / 4, x[1::2] ** 2 / 4)
    assert_matches(result.sel(component="covariates"), effect_draws)
    prediction = posterior.predict(output="b", scale="latent", draws=1)
    assert_allclose(result["mean"].sum("component"), prediction["mean"], atol=1e-6)


@pytest.mark.parametrize(("noise", "df", "y"), [(0.3, 3.0, 3.5), (0.03, 3.0, 5.5)])
def test_prediction_matches_bimodal_posterior_at_isolated_outlier(noise, df, y):
    """The rows are far apart, so each has the one-dimensional posterior of quadrature."""
    values = np.array([0.0, y, 1.0, -y])
    grid = np.linspace(-9, 9, 36_001)[:, None]
    weights = special.softmax(stats.t.logpdf(values, df, grid, noise) - grid**2 / 2, axis=0)
    draws = np.transpose([RNG.choice(grid[:, 0], 400_000, p=column) for column in weights.T])
    options = {"noise": noise, "mean": 0.0, "likelihood": sb.student_t_likelihood(df)}
    posterior = sb.fit(sb.matern32_kernel(1.0, 1.0), 50 * T[:4], values, progress=False, **options)
    assert_matches(posterior.predict(), draws)
