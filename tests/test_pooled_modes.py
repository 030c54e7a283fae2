"""Partial pooling finds and weights the modes of each series."""

import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ssgp_bayes as sb

pytestmark = pytest.mark.slow


def maximize_noise_likelihood(t, y):
    """Return the maximum-likelihood noise of a Matérn-3/2 model with a flat prior on its mean."""

    def compute_potential(logarithms):
        variance, length_scale, noise = np.exp(logarithms)
        covariance = (
            oracles.compute_matern(t[:, None], t, variance, length_scale, 1.5) + 100 * y.var()
        )
        return -stats.multivariate_normal(cov=covariance + noise**2 * np.eye(len(t))).logpdf(y)

    start = np.log([y.var(), 10.0, y.std() / 3])
    return np.exp(optimize.minimize(compute_potential, start, method="Nelder-Mead").x[2])


@pytest.mark.thorough
@pytest.mark.parametrize("ratio", [10, 30, 100, 1000, 0.01])
def test_a_series_on_another_scale_gets_its_own_noise(ratio):
    rng, t = np.random.default_rng(0), np.arange(64.0)
    y = np.sin(t / 5 + np.arange(6)[:, None]) + 0.2 * rng.standard_normal((6, 64))
    y[-1] *= ratio
    options = {"series": np.arange(6).repeat(64), "pooling": "partial", "progress": False}
    posterior = sb.fit(sb.matern32_kernel(), np.tile(t, 6), y.ravel(), **options)
    actual = posterior.groups["posterior"]["noise"].median(["chain", "draw"])
    # The posterior standard deviation of each noise is about 10%.
    assert_allclose(actual, [maximize_noise_likelihood(t, values) for values in y], rtol=0.1)


def compute_pooled_alias_weights(t, y, population_prior, spread_prior):
    """Return each series' probability of a period over 2, by quadrature over the population."""
    log_periods = np.concatenate(
        [-np.log(np.linspace(-0.02, 0.02, 401) + frequency) for frequency in (1 / 3.1, 1 - 1 / 3.1)]
    )
    widths = np.exp(log_periods)
    phases = 2 * np.pi * t[:, None] / widths[:, None]
    basis = np.stack([np.cos(phases), np.sin(phases)], axis=2) / 0.3
    values, axes = np.linalg.eigh(basis @ basis.mT)
    squares = np.vecmat(np.matvec(basis, y[:, None] / 0.3), axes) ** 2
    log_likelihoods = (squares / (values + 1) - np.log1p(values)).sum(axis=2) / 2
    masses = special.softmax(log_likelihoods, axis=1) * widths
    centers, spreads = np.linspace(-0.2, 1.8, 2001), np.geomspace(2e-4, 6, 70)
    totals = np.zeros(len(t))
    evidence = 0.0
    for spread in spreads:
        kernel = stats.norm.pdf(log_periods, centers[:, None], spread)
        all_masses, long_masses = kernel @ masses.T, kernel @ (masses * (widths > 2)).T
        weights = population_prior.pdf(centers) * spread_prior.pdf(spread) * spread
        weights *= all_masses.prod(axis=1)
        totals += weights @ (long_masses / (all_masses + 1e-300))
        evidence += weights.sum()
    return totals / evidence


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("spread_prior", "reference"),
    [
        (dist.LogNormal(np.log(0.4), 0.1), stats.lognorm(0.1, 0, 0.4)),
        (dist.HalfNormal(1.5), stats.halfnorm(0, 1.5)),
    ],
    ids=["the series disagree", "the series agree"],
)
def test_the_aliases_of_each_series_have_the_weights_of_quadrature(spread_prior, reference):
    rng = np.random.default_rng(0)
    nights = np.sort([rng.choice(60, 30, replace=False) for _ in range(4)])
    t = nights + 0.002 * rng.standard_normal(nights.shape)
    y = np.sin(2 * np.pi * t / 3.1 + rng.uniform(0, 6, (4, 1))) + rng.normal(0, 0.3, t.shape)
    posterior = sb.fit(
        sb.cosine_kernel(1.0, dist.LogNormal(0.7, 0.2)),
        t.ravel(),
        y.ravel(),
        noise=0.3,
        mean=0.0,
        priors={"period.spread": spread_prior},
        series=np.arange(4).repeat(30),
        pooling="partial",
        progress=False,
    )
    expected = compute_pooled_alias_weights(t, y, stats.norm(0.7, 0.2), reference)
    assert ((expected > 0.1) & (expected < 0.9)).any()
    actual = (posterior.groups["posterior"]["period"] > 2).mean(["chain", "draw"])
    assert_allclose(actual, expected, atol=0.05)
    assert any("several modes" in finding for finding in posterior.plan.findings)
