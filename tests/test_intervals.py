"""Interval levels, medians, ``y_error``, expected counts and gaps in predictions and plots."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ssgp_bayes as sb

KERNEL = sb.matern32_kernel(1.0, 2.0)
T = np.r_[np.linspace(0, 10, 15), np.linspace(40, 50, 15)]
ERRORS = np.random.default_rng(0).uniform(0.2, 1.0, 30)
Y = np.sin(T) + ERRORS * np.random.default_rng(1).standard_normal(30)
LEVELS = [0.5, 0.95]


def fit(t=T, y=Y, kernel=KERNEL, **options):
    return sb.fit(kernel, t, y, progress=False, **{"mean": 0.0} | options)


def compute_conditional(t_new, t=T, y=Y, errors=ERRORS):
    """Return the mean and the variance of f at ``t_new``."""
    covariance, cross = (oracles.compute_matern(x[:, None], t, 1.0, 2.0, 1.5) for x in (t, t_new))
    gain = np.linalg.solve(covariance + np.diag(errors**2), cross.T).T
    return gain @ y, 1 - (gain * cross).sum(axis=1)


def get_line(ax, label):
    (line,) = (line for line in ax.lines if line.get_label().endswith(label))
    return line.get_data()


def teardown_function():
    plt.close("all")


@pytest.fixture(scope="module")
def posterior():
    return fit(y_error=ERRORS, noise=0)


def test_each_level_has_its_interval(posterior):
    mean, variance = compute_conditional(T)
    result = posterior.predict(ci_prob=LEVELS)
    components = posterior.components(ci_prob=LEVELS, center=False).sel(component="kernel")
    assert result["lower"].dims == ("ci_prob", "time")
    for actual in (result, components):
        assert_allclose(actual["median"], mean, atol=1e-8)
        for level in LEVELS:
            expected = stats.norm.interval(level, mean, np.sqrt(variance))
            ends = actual[["lower", "upper"]].sel(ci_prob=level).to_dataarray()
            assert_allclose(ends, expected, atol=1e-8)
    for figure in (posterior.plot(ci_prob=LEVELS), posterior.plot_components(ci_prob=LEVELS)):
        assert {"50% interval", "95% interval"} <= {
            x.get_label() for x in figure.axes[0].collections
        }


def test_each_level_has_its_coverage(posterior):
    mean, variance = compute_conditional(T[15:], T[:15], Y[:15], ERRORS[:15])
    z = (Y[15:] - mean) / np.sqrt(variance + ERRORS[15:] ** 2)
    scores = posterior.backtest(20.0, folds=1, ci_prob=LEVELS).scores.loc["all"]
    expected = [np.mean(np.abs(z) < special.ndtri((1 + x) / 2)) for x in LEVELS]
    assert_allclose(scores[["coverage_50", "coverage_95"]], expected)


def test_each_level_has_its_summary_columns():
    fitted = fit(y_error=ERRORS, noise=0, mean=dist.Normal(), draws=200)
    expected = np.quantile(fitted.groups["posterior"]["mean"], [0.25, 0.75, 0.025, 0.975])
    columns = ["eti50_lb", "eti50_ub", "eti95_lb", "eti95_ub"]
    assert_allclose(fitted.summary(LEVELS).loc["mean", columns], expected)


@pytest.mark.parametrize("ci_prob", [[], [0.5, 95], [0.5, 0.5], [[0.5]], "0.5", None])
def test_invalid_ci_prob_raises(posterior, ci_prob):
    with pytest.raises(ValueError, match="ci_prob is"):
        posterior.predict(ci_prob=ci_prob)


def test_new_observations_default_to_y_error_of_their_rows(posterior):
    mean, variance = compute_conditional(T)
    sd = np.sqrt(variance + ERRORS**2)
    assert_allclose(posterior.predict(include_noise=True)["sd"], sd)
    assert_allclose(posterior.predict(T[::-1], include_noise=True)["sd"], sd[::-1])
    assert_allclose(posterior.predict(include_noise=True, y_error=0)["sd"] ** 2, variance)
    assert_allclose(posterior.sample(draws=600, include_noise=True).std("draw"), sd, rtol=0.12)
    band = posterior.plot(include_noise=True).axes[0].collections[-1]
    top = max(path.vertices[:, 1].max() for path in band.get_paths())
    assert_allclose(top, stats.norm.ppf(0.975, mean, sd).max())


def test_new_times_require_y_error(posterior):
    for method in (posterior.predict, posterior.sample, posterior.plot):
        with pytest.raises(ValueError, match="Give y_error="):
            method([20.0, 21.0], include_noise=True)


@pytest.mark.thorough
@pytest.mark.parametrize("grouping", ["series", "output"])
def test_only_groups_fitted_with_y_error_require_it(grouping):
    labels = np.tile(["a", "b"], 15)
    errors = np.where(labels == "a", ERRORS, 0.0)
    options = {"pooling": "complete"} if grouping == "series" else {"amplitude": 1.0}
    fitted = fit(y_error=errors, noise=0.1, **{grouping: labels}, **options)
    for label in "ab":
        latent, noisy = (
            fitted.predict(include_noise=x, **{grouping: label}) for x in (False, True)
        )
        assert_allclose(noisy["sd"] ** 2 - latent["sd"] ** 2, 0.01 + errors[labels == label] ** 2)
    assert fitted.predict([20.0], include_noise=True, **{grouping: "b"})["sd"].item() > 0.1
    with pytest.raises(ValueError, match="Give y_error="):
        fitted.predict([20.0], include_noise=True, **{grouping: "a"})


def test_band_is_not_drawn_across_gap():
    t = np.where(np.arange(30) == 14, 25.0, T)
    fitted = fit(t, y_error=ERRORS, noise=0, mean=np.cos(t))
    for figure in (fitted.plot(), fitted.plot_components()):
        ax = figure.axes[0]
        (band,) = (x for x in ax.collections if x.get_label() == "95% interval")
        spans = [(x.vertices[:, 0].min(), x.vertices[:, 0].max()) for x in band.get_paths()]
        assert spans == [(0, t[13]), (25, 25), (40, 50)]
        assert np.isnan(get_line(ax, "mean")[1]).sum() == 2
        assert_array_equal(ax.collections[-1].get_segments()[0][:, 0], 25)


def test_logarithmic_grid_has_no_gap(posterior):
    ax = posterior.plot(np.geomspace(0.01, 50, 30)).axes[0]
    assert np.isfinite(get_line(ax, "mean")[1]).sum() == len(get_line(ax, "mean")[1]) == 30


@pytest.mark.thorough
def test_log_link_prediction_has_lognormal_median_and_expected_counts():
    counts = np.random.default_rng(0).poisson(300, 30)
    likelihood = sb.poisson_likelihood(100.0)
    fitted = fit(y=counts, kernel=sb.matern32_kernel(25.0, 2.0), likelihood=likelihood)
    # So far from the data, the rate has its log-normal prior.
    rate = stats.lognorm(5.0)
    expected = np.array([rate.mean(), rate.ppf(0.975), rate.median()])
    result = fitted.predict([200.0, 300.0], exposure=[1, 7])[["mean", "upper", "median"]]
    assert_allclose(result.to_dataarray(), np.outer(expected, [1, 7]), rtol=1e-4)
    assert_allclose(*(k * fitted.sample([5.0], 3, exposure=7 / k) for k in (1, 7)))
    ax = fitted.plot([200.0, 300.0]).axes[0]
    assert_allclose(get_line(ax, "median")[1], rate.median(), rtol=1e-4)
    assert ax.get_ylim()[1] < 1.1 * rate.ppf(0.975) < rate.mean()


def test_results_on_zoned_dates_are_written_to_netcdf(tmp_path):
    dates = pd.date_range("2021-03-20", periods=30, tz="Europe/Paris")
    fitted = fit(dates, y_error=ERRORS, noise=0)
    prediction = fitted.predict()
    results = [prediction, prediction["mean"], prediction.isel(time=slice(None, None, -1))]
    results += [fitted.components(), fitted.sample(draws=2), fitted.residuals()]
    for result in results:
        result.to_netcdf(tmp_path / "result.nc")
        loaded = xr.load_dataset(tmp_path / "result.nc")
        restored = loaded.indexes["time"].tz_localize("UTC").tz_convert(loaded["time"].time_zone)
        assert list(restored) == list(result.indexes["time"])
        assert restored.tz == result.indexes["time"].tz == dates.tz
    prediction.to_netcdf(tmp_path / "result.nc")
    assert_array_equal(xr.load_dataset(tmp_path / "result.nc")["sd"], prediction["sd"])
