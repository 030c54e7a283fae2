"""The weights of aliases, of wrapped phases and of symmetric modes match quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose
from scipy import special, stats

import ssgp_bayes as sb

pytestmark = pytest.mark.slow

WEIGHT_TOLERANCE = 0.05
MEAN_KERNEL = sb.matern12_kernel(0.1, 1.0)

each_sampler = pytest.mark.parametrize(
    "method", ["smc", pytest.param("nuts", marks=pytest.mark.thorough)]
)


def get_draws(posterior, name):
    return posterior.groups["posterior"][name].values


def simulate_nightly(jitter, noise, seed):
    rng = np.random.default_rng(seed)
    t = np.arange(120) + rng.uniform(-jitter, jitter, 120)
    return t, np.sin(2 * np.pi * t / 0.57) + noise * rng.standard_normal(120)


def compute_alias_weights(t, y, priors):
    """Return the frequency and posterior weight of each alias, by quadrature on a dense basis."""
    aliases = np.sort(np.abs(1 / 0.57 + np.arange(-12, 9)))
    frequencies = aliases[:, None] + np.linspace(-2e-3, 2e-3, 161)
    variances, noises = np.geomspace(1e-2, 1e2, 25), np.geomspace(0.04, 1.0, 100)
    phases = 2 * np.pi * frequencies[..., None] * t
    basis = np.stack([np.cos(phases), np.sin(phases), np.ones_like(phases)], axis=-2)
    residuals = y - priors["mean"].loc
    gram, projection = basis @ basis.mT, basis @ residuals
    log_masses = []
    for variance in variances:
        scales = np.array([variance**0.5, variance**0.5, priors["mean"].scale])
        values, axes = np.linalg.eigh(gram * np.outer(scales, scales))
        squares = np.vecmat(projection * scales, axes)[..., None, :] ** 2
        totals = values[..., None, :] + noises[:, None] ** 2
        quadratic = (residuals @ residuals - (squares / totals).sum(axis=-1)) / noises**2
        log_determinant = np.log(totals).sum(axis=-1) + 2 * (len(t) - 3) * np.log(noises)
        terms = -(quadratic + log_determinant) / 2
        terms += np.asarray(priors["noise"].log_prob(noises)) + np.log(noises)
        log_prior = float(priors["variance"].log_prob(variance)) + np.log(variance)
        log_masses.append(special.logsumexp(terms, axis=-1) + log_prior)
    log_prior = np.asarray(priors["period"].log_prob(1 / frequencies)) - 2 * np.log(frequencies)
    return aliases, special.softmax(special.logsumexp(log_masses + log_prior, axis=(0, 2)))


def compute_default_priors(t, y):
    """Return the defaults for irregular times, as the manual's table of priors defines them."""

    def build_log_normal(low, high):
        return dist.LogNormal(np.log(low * high) / 2, max(0.5, np.log(high / low) / 4))

    spread = np.ptp(np.quantile(y, [0.05, 0.95])) / 3.29
    roughness = min(spread, np.median(np.abs(np.diff(y))) / 0.954)
    return {
        "period": build_log_normal(2 * np.median(np.diff(t)), np.ptp(t)),
        "variance": build_log_normal((roughness / 5) ** 2, (5 * spread) ** 2),
        "noise": build_log_normal(roughness / 20, 2 * np.sqrt(roughness * spread)),
        "mean": dist.Normal(np.median(y), 2.5 * spread),
    }


@pytest.mark.parametrize("seed", mark_seeds(range(10)))
@pytest.mark.parametrize(
    "jitter",
    [
        0.017,
        pytest.param(0.083, marks=pytest.mark.thorough),
        pytest.param(0.008, marks=pytest.mark.thorough),
    ],
)
@each_sampler
def test_aliases_of_jittered_times_have_the_weights_of_quadrature(jitter, seed, method):
    t, y = simulate_nightly(jitter, 0.1, seed)
    posterior = sb.fit(sb.cosine_kernel(), t, y, method=method, seed=seed, progress=False)
    aliases, expected = compute_alias_weights(t, y, compute_default_priors(t, y))
    is_near = np.abs(1 / get_draws(posterior, "period").reshape(-1, 1) - aliases) < 0.01
    assert_allclose(is_near.mean(axis=0), expected, atol=WEIGHT_TOLERANCE)
    if jitter > 0.05:
        assert_allclose(np.median(get_draws(posterior, "period")), 0.57, rtol=1e-3)


@pytest.mark.parametrize(
    ("t", "has_floor"),
    [
        (2_457_000.5 + 0.1 * np.delete(np.arange(40), [3, 4, 20]), True),
        (pd.date_range("2001-01-31", periods=37, freq="ME"), True),
        (pd.date_range("2021-03-10", periods=37, freq="D", tz="Europe/Paris"), True),
        (np.arange(37) + 0.005 * np.sin(np.arange(37.0)), False),
    ],
    ids=["gaps", "months", "clock change", "jitter"],
)
def test_only_a_grid_excludes_periods_under_two_time_steps(t, has_floor):
    y = np.sin(np.arange(37.0))
    options = {"noise": 0.1, "mean": 0.0, "method": "laplace", "draws": 10, "progress": False}
    posterior = sb.fit(sb.cosine_kernel(1.0), t, y, **options)
    assert (" + LogNormal" in posterior.plan.priors["period"]) == has_floor


def compute_mean_weights(t, y, means, log_prior):
    """Return the posterior weight of each row of ``means``, under ``MEAN_KERNEL``."""
    covariance = 0.1 * np.exp(-np.abs(t[:, None] - t)) + np.eye(len(t))
    return special.softmax(stats.multivariate_normal(cov=covariance).logpdf(y - means) + log_prior)


def fit_phase(prior, seed, **options):
    """Return the posterior, a grid of phases, and its weights. Both priors are flat."""
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 60, 80)
    y = 8 * np.sin(t + np.pi) + rng.standard_normal(80)

    def compute_mean(t):
        return 8 * jnp.sin(t + numpyro.sample("phase", prior))

    options |= {"noise": 1.0, "mean": compute_mean, "seed": seed, "progress": False}
    phases = np.linspace(-np.pi, np.pi, 20_000, endpoint=False) + np.pi / 20_000
    weights = compute_mean_weights(t, y, 8 * np.sin(t + phases[:, None]), 0.0)
    return sb.fit(MEAN_KERNEL, t, y, **options), phases, weights


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(10))
@each_sampler
def test_a_phase_at_the_end_of_its_interval_has_draws_on_both_sides(seed, method):
    posterior, phases, weights = fit_phase(dist.Uniform(-np.pi, np.pi), seed, method=method)
    actual = get_draws(posterior, "phase")
    assert_allclose((actual < 0).mean(), weights[phases < 0].sum(), atol=WEIGHT_TOLERANCE)
    expected_sd = np.cov(phases % (2 * np.pi), aweights=weights, ddof=0) ** 0.5
    assert_allclose((actual % (2 * np.pi)).std(), expected_sd, rtol=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["smc", "nuts", "laplace"])
def test_a_circular_prior_has_one_mode_across_the_wrap(method):
    posterior, phases, weights = fit_phase(dist.VonMises(0.0, 1e-3), seed=6, method=method)
    actual, expected_fraction = get_draws(posterior, "phase"), weights[phases < 0].sum()
    assert 0.1 < expected_fraction < 0.9
    assert np.abs(actual).max() <= np.pi
    assert_allclose((actual < 0).mean(), expected_fraction, atol=WEIGHT_TOLERANCE)
    assert "modes" not in repr(posterior.plan)
    assert posterior.diagnose() == []
    expected_sd = np.cov(phases % (2 * np.pi), aweights=weights, ddof=0) ** 0.5
    row = posterior.summary().loc["phase"]
    assert_allclose(row["sd"], expected_sd, rtol=0.1)
    assert_allclose(row["mean"] % (2 * np.pi), weights @ (phases % (2 * np.pi)), atol=0.005)


@pytest.mark.parametrize("seed", mark_seeds(range(10)))
@each_sampler
def test_both_signs_of_a_squared_amplitude_are_found(seed, method):
    def compute_mean(t):
        return numpyro.sample("a", dist.Normal(0.0, 3.0)) ** 2 * jnp.sin(t)

    t, amplitudes = np.arange(30.0), np.linspace(-4, 4, 4000)
    y = 4 * np.sin(t)
    options = {"noise": 1.0, "mean": compute_mean, "method": method, "seed": seed}
    posterior = sb.fit(MEAN_KERNEL, t, y, progress=False, **options)
    log_prior = stats.norm.logpdf(amplitudes, 0, 3)
    weights = compute_mean_weights(t, y, amplitudes[:, None] ** 2 * np.sin(t), log_prior)
    actual = get_draws(posterior, "a")
    assert_allclose((actual < 0).mean(), weights[amplitudes < 0].sum(), atol=WEIGHT_TOLERANCE)
    assert_allclose(np.abs(actual).mean(), weights @ np.abs(amplitudes), atol=0.01)
    assert posterior.plan.method.startswith(f"{method.upper()}, 4 × 1,000 draws")
