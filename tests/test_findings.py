"""``fit`` retries after a sampling failure, and ``diagnose`` reports the remaining problems."""

import re

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest

import ssgp_bayes as sb
from ssgp_bayes.inference import likelihood_correction, nuts
from ssgp_bayes.model.raw_columns import RawColumns
from ssgp_bayes.model.statistics import DataStatistics
from ssgp_bayes.posterior import convergence
from ssgp_bayes.posterior.convergence import diagnose_multimodality

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
T = np.arange(300.0)
SIGNAL = np.linalg.cholesky(
    oracles.compute_matern(T[:, None], T, 1, 12, 1.5)
) @ RNG.standard_normal(300)
Y = SIGNAL + 0.3 * RNG.standard_normal(300)
WHITE_NOISE = RNG.standard_normal(300)


def fit(y=Y, kernel=None, **options):
    kernel = sb.matern32_kernel() if kernel is None else kernel
    return sb.fit(kernel, T, y, progress=False, **options)


@pytest.mark.parametrize("method", ["smc", "nuts", "laplace", "map"])
def test_correct_model_has_no_findings(method):
    assert fit(method=method).diagnose() == []


def test_uninformed_parameter_is_reported():
    unresolved_kernel = sb.matern32_kernel(length_scale=dist.LogNormal(-8.0, 1.0))
    findings = fit(WHITE_NOISE, unresolved_kernel).diagnose()
    assert any("do not inform length_scale" in finding for finding in findings)


def test_prior_data_conflict_is_reported():
    findings = fit(kernel=sb.matern32_kernel(length_scale=dist.LogNormal(0.0, 0.15))).diagnose()
    pattern = (
        r"conflict for length_scale: .* ([\d.]+) prior standard deviations above .*threshold 2\.5"
    )
    (offset,) = re.findall(pattern, " ".join(findings))
    assert float(offset) >= 2.5


def test_residual_autocorrelation_is_reported():
    (finding,) = fit(Y + 0.5 * (T % 7 == 0), method="map").diagnose()
    assert "The residuals are autocorrelated" in finding
    assert int(finding.split("lag of ")[1].split()[0]) % 7 == 0


def test_outlier_is_reported_by_input_row_and_does_not_change_default_priors():
    y = np.where(T == 40, Y + 4, Y)[::-1]
    (finding,) = sb.fit(sb.matern32_kernel(), T[::-1], y, method="map", progress=False).diagnose()
    assert "1 observation(s) are outliers" in finding
    assert "row 259 (t = 40.0)" in finding
    clean, contaminated = (
        DataStatistics(
            RawColumns.from_arguments(T, x, *[None] * 6).to_dataset(), None, False
        ).overall
        for x in (Y, Y + 1e9 * (T == 40))
    )
    np.testing.assert_allclose(contaminated, clean, rtol=0.02, atol=0.02)


def test_poor_laplace_approximation_is_reported_and_saved(tmp_path):
    # White noise, which the kernel or the noise may explain: the posterior is an L-shaped ridge.
    kernel = sb.matern32_kernel(dist.LogNormal(0.0, 5.0), dist.LogNormal(-8.0, 1.0))
    with pytest.warns(sb.ConvergenceWarning, match="Laplace's Gaussian fits the posterior poorly"):
        posterior = fit(WHITE_NOISE, kernel, noise=dist.LogNormal(0.0, 2.5), method="laplace")
    posterior.save(tmp_path / "poor.nc")
    assert "importance sampling" in sb.load(tmp_path / "poor.nc").diagnose()[0]


@pytest.mark.thorough
def test_low_ess_extends_sampling():
    posterior = fit(method="nuts", draws=200, noise=dist.LogNormal(-9.0, 3.0), y_error=0.3)
    assert posterior.groups["posterior"].sizes == {"chain": 4, "draw": 200}
    assert posterior.summary()["ess_tail"].min() >= 400
    assert "kept" in posterior.plan.method


def test_divergences_reduce_step_size_or_are_reported(monkeypatch):
    monkeypatch.setattr(nuts, "_ACCEPTANCE_TARGETS", (0.02, 0.9))
    assert "acceptance 0.9" in fit(method="nuts").plan.method
    monkeypatch.setattr(nuts, "_ACCEPTANCE_TARGETS", (0.02,))
    with pytest.warns(sb.ConvergenceWarning, match="diverged"):
        posterior = fit(method="nuts")
    assert "diverged" in posterior.diagnose()[0]


@pytest.mark.parametrize(("distance", "is_reported"), [(3.0, False), (5.0, True)])
def test_multimodality_requires_disjoint_intervals(distance, is_reported):
    rng = np.random.default_rng(0)
    labels = (rng.random((4, 1000)) < 0.25).astype(int)
    draws = {"scale": rng.standard_normal(labels.shape) + distance * labels}
    assert bool(diagnose_multimodality(draws, labels)) == is_reported


@pytest.mark.parametrize(("quality", "is_reported"), [(0.05, True), (5.0, False)])
def test_overdamped_oscillator_is_reported(quality, is_reported):
    t = np.linspace(0, 60, 60)
    kernel = sb.sho_kernel(
        1.0, dist.LogNormal(1.8, 0.01), dist.LogNormal(np.log(quality), 0.01), name="spots"
    )
    findings = sb.fit(
        kernel, t, np.sin(t), noise=0.3, mean=0, method="map", progress=False
    ).diagnose()
    assert any(x.startswith("spots (SHO) does not oscillate") for x in findings) == is_reported


def test_heteroscedasticity_is_reported():
    noise = np.where((T > 100) & (T < 200), 1.0, 0.1)
    (finding,) = [x for x in fit(SIGNAL + noise * WHITE_NOISE).diagnose() if "heteroscedastic" in x]
    assert float(finding.split("factor of ")[1].split(",")[0]) == pytest.approx(10, rel=0.5)
    assert "take logs" not in finding


@pytest.mark.thorough
def test_dummies_are_collinear_only_with_an_intercept():
    instruments = {"first": T < 100, "second": T >= 100}
    options = {"covariates": instruments, "noise": 0.3, "method": "map"}
    kernel = sb.matern32_kernel(1.0, 12.0)
    assert fit(Y, kernel, mean=lambda t: 0.0 * t, **options).diagnose() == []
    (finding,) = fit(Y, kernel, **options).diagnose()
    assert finding.startswith("Collinear covariates: 'first', 'second'")


@pytest.mark.thorough
def test_informative_prior_is_not_reported():
    def compute_mean(t):
        epoch = numpyro.sample("epoch", dist.Normal(2457582.936, 0.0011))
        trend = numpyro.sample("trend", dist.Normal(0.0, 1e-6))
        unused = numpyro.sample("unused", dist.Normal(0.0, 10.0))
        return 0.01 * jnp.sin(t + 2457582.936 - epoch) + trend * t + 0 * unused

    kernel = sb.matern32_kernel(1.0, dist.LogNormal(np.log(12), 0.01))
    (finding,) = fit(Y, kernel, noise=0.3, mean=compute_mean, method="laplace").diagnose()
    assert "do not inform unused" in finding


def test_summary_and_warning_report_same_tail_ess():
    with pytest.warns(sb.ConvergenceWarning, match="effective sample size") as caught:
        posterior = fit(chains=2, draws=150)
    checked = float(re.search(r"size is only (\d+)", str(caught[0].message))[1])
    draws = posterior.groups["posterior"].to_dataset()
    expected = arviz_stats.ess(draws, method="tail", prob=(0.05, 0.95)).to_pandas()
    for ci_prob in (0.5, 0.95):
        table = posterior.summary(ci_prob)
        np.testing.assert_allclose(table["ess_tail"], expected[table.index])
        assert round(table[["ess_bulk", "ess_tail"]].min(axis=None)) == checked


@pytest.mark.thorough
def test_maximum_tree_depth_retries_then_warns():
    def compute_mean(t):
        # The data confine (a, b) to a thin ring, which no trajectory of 1,023 steps can traverse.
        a, b = (numpyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        return (a**2 + b**2) * jnp.ones_like(t)

    options = {"noise": 1e-4, "mean": compute_mean, "chains": 1, "progress": False}
    kernel = sb.matern12_kernel(1e-10, 1.0)
    with pytest.warns(sb.ConvergenceWarning, match="reached the maximum tree depth"):
        posterior = sb.fit(kernel, [0.0, 1.0], [1.0, 1.0], method="nuts", draws=50, **options)
    assert posterior.groups["sample_stats"]["tree_depth"].max() == 10


def test_low_bfmi_retries_then_warns(monkeypatch):
    def count_warm_up_steps(posterior):
        return int(re.search(r"(\d+) warm-up steps", posterior.plan.method)[1])

    baseline = fit(method="nuts")
    energy = baseline.groups["sample_stats"]["energy"].values
    assert min(np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1)) > 0.3
    monkeypatch.setattr(convergence, "MIN_BFMI", 5.0)
    with pytest.warns(sb.ConvergenceWarning, match="BFMI is"):
        assert count_warm_up_steps(fit(method="nuts")) > count_warm_up_steps(baseline)


@pytest.mark.thorough
def test_nonfinite_correction_retries_then_warns(monkeypatch):
    def fail_at_random(probability):
        def compute_log_ratios(density, z, key):
            is_failure = jax.random.uniform(jax.random.wrap_key_data(key)) < probability
            return jnp.where(is_failure, jnp.nan, jnp.zeros(2))

        monkeypatch.setattr(likelihood_correction, "_sample_log_ratios", compute_log_ratios)

    counts = np.random.default_rng(0).poisson(20 * np.exp(SIGNAL / 2))
    kernel = sb.matern32_kernel(length_scale=12.0)
    fail_at_random(0.05)
    assert not fit(counts, kernel, likelihood=sb.poisson_likelihood(), method="map").plan.warning
    fail_at_random(0.7)
    with pytest.warns(sb.ConvergenceWarning, match="is not finite at .* even after a retry"):
        fit(counts, kernel, likelihood=sb.poisson_likelihood(), method="map")


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The posterior has several modes")
def test_multiplicative_seasonality_recommends_log_transform():
    passengers = sb.datasets.airline()
    kernel = sb.matern52_kernel() + sb.periodic_kernel(period="365.25 days") + sb.matern12_kernel()
    findings = sb.fit(kernel, passengers.index, passengers, method="map", progress=False).diagnose()
    assert any("variance of y grows with its level, so take logs" in x for x in findings)
    assert not any("such as a periodic" in x for x in findings)
