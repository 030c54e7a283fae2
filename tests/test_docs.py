"""The manual builds, and each page's code runs with no warning and gives the expected result."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
from celerite2 import terms
from numpy.testing import assert_allclose
from scipy import stats

import ssgp_bayes as sb

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.stem: blocks
    for page in sorted(ROOT.glob("docs/*.md"))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
NILE = sb.datasets.nile()


def assert_covers(posterior, name, expected):
    """Assert that the 99% interval contains ``expected`` and is narrower than ``2 |expected|``."""
    low, high = posterior.groups["posterior"][name].quantile([0.005, 0.995]).values
    assert low < expected < high < low + 2 * abs(expected)


def compute_dense_posterior_mean(covariance, t, y, noise, t_new):
    weights = np.linalg.solve(covariance(t[:, None], t) + noise**2 * np.eye(len(t)), y)
    return covariance(np.asarray(t_new)[:, None], t) @ weights


def compute_matern32(s, t):
    return oracles.compute_matern(s, t, 1.0, 2.0, 1.5)


def check_checks(page):
    assert any("at a lag of 7" in finding for finding in page.trend_only.diagnose())
    assert page.weekly.diagnose() == []
    assert_covers(page.weekly, "noise", 0.3)


def check_choosing(page):
    held_out = sb.datasets.airline()["1959":].values
    is_covered = (page.forecast["lower"] < held_out) & (held_out < page.forecast["upper"])
    assert is_covered.mean() >= 0.9

    # The classical decomposition: yearly means, and monthly means of the detrended series.
    logarithms, months = np.log(page.passengers.values), np.arange(120)
    components = page.posterior.components(draws=100)["mean"]
    trend, season, short_term = components.values[:3].reshape(3, 10, 12)
    yearly_means = logarithms.reshape(10, 12).mean(axis=1) - logarithms.mean()
    assert_allclose(season.mean(axis=1), 0, atol=0.005)
    assert_allclose((trend + short_term).mean(axis=1), yearly_means, atol=0.005)
    assert_allclose(np.ptp(trend.mean(axis=1)), np.ptp(yearly_means), rtol=0.1)
    deviations = logarithms - np.polynomial.Polynomial.fit(months, logarithms, 1)(months)
    assert_allclose(season.mean(axis=0), deviations.reshape(10, 12).mean(axis=0), atol=0.02)


def check_comparing(page):
    table = sb.compare({"rough": page.rough, "smooth": page.smooth})
    assert list(table.index) == ["rough", "smooth"]
    iid_log_likelihood = stats.norm.logpdf(NILE, NILE.mean(), NILE.std()).sum()
    assert iid_log_likelihood + 10 < table["elpd"].min() < iid_log_likelihood + 30


def check_conversions(page):
    lags = np.linspace(0, 5, 11)
    parameters = {"a": 1.2, "b": 0.1, "c": 0.5, "d": 2.0}
    actual = sb.evaluate_kernel(page.complex_term(**parameters), [0.0], lags)[0]
    assert_allclose(actual, terms.ComplexTerm(**parameters).get_value(lags), atol=1e-9)


def check_covariates(page):
    step = NILE.loc[1899:].mean() - NILE.loc[:1898].mean()
    assert_covers(page.posterior, "coefficients", step)


def check_dynamax(page):
    observed, values = ~np.isnan(page.y), page.params.kernel
    variance, length_scale = float(values["variance"]), float(values["length_scale"])
    expected = compute_dense_posterior_mean(
        lambda s, t: oracles.compute_matern(s, t, variance, length_scale, 1.5),
        page.t[observed],
        page.y[observed],
        page.params.noise,
        page.t,
    )
    assert_allclose([page.f, page.mean[:, 0]], [expected] * 2, atol=1e-6)
    assert_covers(page.full_posterior, "length_scale", length_scale)


def check_fitting(page):
    # Durbin and Koopman's local level model has a noise variance of 15099.
    assert_covers(page.posterior, "noise", 15099**0.5)


def check_forecasting(page):
    assert_allclose(page.forecast["median"], page.latest, rtol=0.12)
    assert "reweighted for 1 further" in page.updated.plan.method
    average = page.effect.summary().loc["average"]
    assert 0 < average["mean"] < 50 < average["upper"] + 10


def check_related(page):
    assert_allclose(page.forecast["mean"], [10.0, 8.0], atol=0.3)
    draws = page.star.groups["posterior"]
    slope = draws["derivative_loading"].sel(output="velocity")
    assert_allclose((slope / draws["loading"].sel(output="activity")).median(), -2.0, rtol=0.1)
    assert_allclose(page.echo.groups["posterior"]["lag"].sel(output="line").mean(), 12.0, atol=1.0)
    assert_allclose(page.variances, [1.01, (1 + np.exp(-2)) / 2 + 0.01])


def check_spectra(page):
    assert_covers(page.star, "period", 4.0)
    peak = page.spectrum["median"].sel(component="total").idxmax("frequency")
    assert_allclose(peak, 0.25, rtol=0.05)
    assert 1898 <= page.changes.loc["location", "median"] < 1899


def check_kernels(page):
    lags = np.array([0.0, 1.0, 3.0])
    actual = [
        sb.evaluate_kernel(kernel_class(2.0, 2.0), [0.0], lags)[0]
        for kernel_class in (page.Triangle, page.Exponential)
    ]
    assert_allclose(actual, [[2.0, 1.0, 0.0], 2 * np.exp(-lags / 2)])


def check_likelihoods(page):
    rate, band = 0.004 * np.exp(np.sin(page.week / 8)), page.posterior.predict()
    assert np.mean((band["lower"] < rate) & (rate < band["upper"])) > 0.85
    assert (band["upper"] < 4 * band["lower"]).all()


def check_numpyro(page):
    covariance = compute_matern32(page.t[:, None], page.t) + 0.3**2 * np.eye(len(page.t))
    expected = stats.multivariate_normal(cov=covariance).logpdf(page.y)
    assert_allclose(page.process.log_prob(page.y), expected, rtol=1e-9)
    for posterior in (page.posterior, page.from_mcmc, page.from_arrays):
        assert_covers(posterior, "noise", 0.3)
    assert_covers(page.lagged, "lag", 0.7)


def check_parallel(page):
    expected = compute_dense_posterior_mean(compute_matern32, page.t, page.y, 0.3, [50.5, 101.0])
    assert_allclose(page.mean, expected, atol=1e-8)


def check_predictions(page):
    # The solar cycle lasts about 11 years.
    assert_allclose(sb.kernel_parameters(page.posterior.kernel)["cycle"]["period"], 11, rtol=0.1)
    assert page.paths.shape == (20, 21)


def check_priors(page):
    low, high = page.simulated.std("time").quantile([0.05, 0.95]).values
    assert low < NILE.std() < high
    assert page.posterior.plan.priors["noise"] == "HalfNormal(200)"


def check_saving(page):
    assert_allclose(page.posterior.groups["observed_data"]["y"], NILE)
    assert_covers(page.posterior, "noise", 15099**0.5)


def check_series(page):
    assert_covers(page.posterior, "noise.population", 0.3)
    amplitude = page.star.groups["posterior"]["amplitude"].median(["chain", "draw"])
    assert_allclose(amplitude.sel(output="r") / amplitude.sel(output="g"), 0.6, rtol=0.15)


def check_start(page):
    # The forecast should repeat the last year, shifted by the recent growth of 1.6 ppm a year.
    last_year, first_year = page.co2["2001":], page.forecast["mean"][:12]
    assert_allclose(first_year.mean(), last_year.mean() + 1.6, atol=0.7)
    assert_allclose(np.ptp(first_year.values), last_year.max() - last_year.min(), rtol=0.25)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("page", BLOCKS)
def test_page_code_gives_expected_results(page, tmp_path, monkeypatch):
    """The pytest configuration turns every warning into an error."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    try:
        exec("\n".join(BLOCKS[page]), namespace)
    finally:
        plt.close("all")
    globals()[f"check_{page}"](SimpleNamespace(**namespace))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert sorted([*listed, "index.md"]) == sorted(page.name for page in ROOT.glob("docs/*.md"))


@pytest.mark.thorough
def test_the_manual_builds_with_no_warning(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", ROOT / "docs", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
