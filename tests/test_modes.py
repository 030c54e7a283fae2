"""Multimodal posteriors, unknown periods, and exchangeable terms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.inference.mode_run import ModeBasedRun
from ssgp_bayes.inference.periodogram import Periodogram
from ssgp_bayes.model.ordering import find_exchangeable_terms

RNG = np.random.default_rng(1)
# Nightly observations at nearly the same hour, so that a period of 3.1 days and its alias both fit.
NIGHTS = np.sort(RNG.choice(60, 30, replace=False)) + 0.012 * RNG.standard_normal(30)
FLUX = np.sin(2 * np.pi * NIGHTS / 3.1) + 0.3 * RNG.standard_normal(30)
PERIOD, VARIANCE = dist.LogUniform(1.05, 20.0), dist.LogNormal(0.0, 1.0)


def get_draws(posterior, name):
    return posterior.groups["posterior"][name].values


def fit_aliases(**options):
    kernel = sb.cosine_kernel(VARIANCE, PERIOD)
    return sb.fit(kernel, NIGHTS, FLUX, noise=0.3, mean=0.0, progress=False, **options)


@pytest.fixture(scope="module")
def quadrature():
    """A grid of periods, and their posterior weights."""
    periods, variances = np.geomspace(1.05, 20, 30_000), np.exp(np.linspace(-4, 4, 41))
    phases = 2 * np.pi * NIGHTS / periods[:, None]
    basis = np.stack([np.cos(phases), np.sin(phases)], axis=1) / 0.3
    values, vectors = np.linalg.eigh(basis @ basis.transpose(0, 2, 1))
    scores = np.einsum("pij,pi->pj", vectors, basis @ FLUX / 0.3) ** 2
    v = variances[:, None, None]
    log_weights = (scores / (values + 1 / v) - np.log1p(v * values)).sum(axis=2) / 2
    weights = stats.norm.pdf(np.log(variances)) @ np.exp(log_weights - log_weights.max())
    return periods, weights / weights.sum()


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("method", ["smc", "nuts", "laplace", "svi"])
def test_mode_weights_match_quadrature(method, quadrature):
    periods, weights = quadrature
    posterior = fit_aliases(method=method)
    actual, expected = get_draws(posterior, "period"), weights[periods > 2].sum()
    assert 0.1 < expected < 0.9
    assert_allclose((actual > 2).mean(axis=1), expected, atol=0.05)
    for compare in (np.less, np.greater):
        is_selected = compare(periods, 2)
        mean = np.average(periods[is_selected], weights=weights[is_selected])
        sd = np.average((periods[is_selected] - mean) ** 2, weights=weights[is_selected]) ** 0.5
        assert_allclose(actual[compare(actual, 2)].mean(), mean, atol=0.25 * sd)
    assert (sb.kernel_parameters(posterior.kernel)["period"] > 2) == (expected > 0.5)
    (finding,) = posterior.plan.findings
    assert all(text in finding for text in ["several modes", "near 3.", "near 1.4"])


@pytest.mark.slow
def test_mode_with_underestimated_weight_is_sampled_again(monkeypatch):
    build_components = ModeBasedRun._build_components

    def underestimate_weights(self):
        components, omitted_mass = build_components(self)
        return [component.with_weight(0.05) for component in components], omitted_mass

    monkeypatch.setattr(ModeBasedRun, "_build_components", underestimate_weights)
    assert len(np.unique(get_draws(fit_aliases(method="nuts"), "period"))) > 3000


@pytest.mark.slow
def test_map_warns_of_several_modes():
    with pytest.warns(sb.ConvergenceWarning, match="several modes.*only the highest-weight"):
        fit_aliases(method="map")


@pytest.mark.thorough
@pytest.mark.slow
def test_derived_period_is_found_from_a_wide_prior():
    rng = np.random.default_rng(2)
    t = rng.uniform(0, 900, 120)
    y = np.sin(2 * np.pi * t / 0.567) + 0.5 * np.sin(4 * np.pi * t / 0.567 + 1)

    def build_kernel():
        frequency = numpyro.sample("frequency", dist.Uniform(0.05, 5.0))
        first = sb.cosine_kernel(period=1 / frequency, name="first")
        return first + sb.cosine_kernel(period=0.5 / frequency)

    posterior = sb.fit(
        build_kernel, t, y + 0.2 * rng.standard_normal(120), method="map", progress=False
    )
    assert_allclose(get_draws(posterior, "first.period"), 0.567, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_two_omitted_periods_are_found_and_ordered(tmp_path):
    t = np.arange(300.0)
    y = np.sin(t / 3) + 2 * np.sin(t / 2) + 0.3 * np.random.default_rng(3).standard_normal(300)
    posterior = sb.fit(sb.cosine_kernel() + sb.cosine_kernel(), t, y, draws=400, progress=False)
    assert_allclose(get_draws(posterior, "kernel1.period"), 6 * np.pi, rtol=0.01)
    assert_allclose(get_draws(posterior, "kernel2.period"), 4 * np.pi, rtol=0.01)
    assert "below kernel1.period" in str(posterior.plan)
    posterior.save(tmp_path / "two_periods.nc")
    prior = sb.load(tmp_path / "two_periods.nc").prior_predictive(200)["prior"]
    assert (
        (prior["kernel1.period"] > prior["kernel2.period"]) & (prior["kernel2.period"] > 2)
    ).all()


def test_only_exchangeable_terms_are_ordered():
    matern, periodic = sb.matern32_kernel, sb.periodic_kernel
    assert find_exchangeable_terms(matern(name="a") + periodic() + matern(name="b"), []) == [
        ["a.length_scale", "b.length_scale"]
    ]
    assert find_exchangeable_terms(
        matern() * periodic(name="a") + matern() * periodic(name="b"), []
    ) == [["a.period", "b.period"]]
    for kernel in [
        matern() + sb.matern12_kernel(),
        matern() + periodic() * matern(),
        matern(1.0) + matern(100.0),
        periodic(period=7) * matern() + periodic(period=365) * matern(),
    ]:
        assert not find_exchangeable_terms(kernel, [])


def test_periodogram_finds_peak_and_aliases_despite_trend_and_red_noise():
    rng = np.random.default_rng(4)
    t = np.arange(4000.0)
    y = t + np.cumsum(rng.standard_normal(4000)) + np.sin(2 * np.pi * t / 4.3)
    assert np.isclose(Periodogram([(t, y)], 2.0, 4000.0, 2.0).peaks[:2], 4.3, rtol=1e-3).any()
    candidates = Periodogram([(NIGHTS, FLUX)], 0.5, 20.0, 0.5).compute_harmonics_and_aliases(3.1)
    for expected in (6.2, 1.55, 1 / (1 - 1 / 3.1), 1 / (1 + 1 / 3.1)):
        assert np.isclose(candidates, expected, rtol=0.01).any()
