"""``transform=`` and ``horizon=``, against dense formulas and pandas' calendars."""

import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import ssgp_bayes as sb
from ssgp_bayes.data.frequency import list_future_times
from ssgp_bayes.data.times import read_times

KERNEL = sb.matern32_kernel(1.0, 5.0)
T = np.arange(30.0)
Y = np.exp(1.5 * np.sin(T / 4) + np.random.default_rng(0).normal(0, 0.3, 30))


def fit(y=Y, **options):
    options = {"mean": 0.0, "noise": 0.3, "transform": "log"} | options
    return sb.fit(KERNEL, T, y, progress=False, **options)


def compute_covariance(x, y):
    return oracles.compute_matern(x[:, None], y, 1.0, 5.0, 1.5)


def compute_predictive(t, rows):
    """Return the log-normal distribution of new observations at ``t``, given ``rows``."""
    cross = compute_covariance(t, T[rows])
    gain = cross @ np.linalg.inv(compute_covariance(T[rows], T[rows]) + 0.09 * np.eye(len(rows)))
    sd = np.sqrt(1.09 - (gain * cross).sum(axis=1))
    return stats.lognorm(sd, scale=np.exp(gain @ np.log(Y[rows])))


@pytest.fixture(scope="module")
def posterior():
    return fit()


def test_predictions_and_draws_are_in_the_units_of_y(posterior):
    expected = compute_predictive(np.array([30.0, 31, 32]), np.arange(30))
    actual = posterior.predict(horizon=3, include_noise=True)
    statistics = {"mean": expected.mean(), "sd": expected.std(), "median": expected.median()}
    for name, values in (statistics | {"upper": expected.ppf(0.975)}).items():
        assert_allclose(actual[name], values, rtol=1e-6)
    draws = posterior.sample(horizon=3, draws=400, include_noise=True).values
    assert stats.kstest(expected.cdf(draws)[:, 2], "uniform").pvalue > 0.001
    latent = posterior.predict(scale="latent")["mean"]
    assert_allclose(posterior.components()["mean"].sum("component"), latent, atol=1e-10)
    assert_allclose(np.exp(latent), posterior.predict()["median"], rtol=1e-6)
    assert np.array_equal(posterior.idata["observed_data"]["y"], Y)
    assert (posterior.prior_predictive(5)["prior_predictive"]["y"] > 0).all()


def test_scores_include_the_jacobian(posterior):
    rows = np.arange(30)
    expected = [compute_predictive(T[[i]], rows[rows != i]).logpdf(Y[i])[0] for i in rows]
    assert_allclose(posterior.loo().elpd_i, expected, rtol=1e-8)
    forecast, y = compute_predictive(T[29:], rows[:29]), Y[29]
    crps = integrate.quad(lambda x: forecast.cdf(x)[0] ** 2, 0, y)[0]
    crps += integrate.quad(lambda x: forecast.sf(x)[0] ** 2, y, np.inf)[0]
    scores = posterior.backtest(1, folds=1).scores.loc["all", ["log_score", "crps", "rmse"]]
    assert_allclose(scores, [forecast.logpdf(y)[0], crps, abs(forecast.mean()[0] - y)], rtol=1e-6)
    assert next(iter(sb.compare({"y": fit(transform=None), "log": posterior}).index)) == "log"


@pytest.mark.slow
def test_auto_selects_the_scale_of_higher_evidence():
    options = {"noise": dist.LogNormal(-1.0, 0.5), "transform": "auto"}
    selected = fit(**options)
    grid, covariance = np.linspace(-3, 1, 200), compute_covariance(T, T)
    log_joint = stats.norm.logpdf(grid, -1, 0.5) + [
        stats.multivariate_normal(cov=covariance + np.exp(2 * x) * np.eye(30)).logpdf(np.log(Y))
        for x in grid
    ]
    expected = special.logsumexp(log_joint) + np.log(grid[1] - grid[0]) - np.log(Y).sum()
    assert_allclose(selected.log_evidence, expected, atol=0.03)
    additive = fit(np.log(Y) - np.log(Y).min() + 0.01, **options)
    assert additive.plan.model_notes[0].startswith("y is fitted")
    assert "0 or negative" in fit(Y - Y.min(), **options).plan.model_notes[0]


@pytest.mark.thorough
def test_independent_series_select_their_own_scales_and_resume(tmp_path):
    t, y = np.tile(T, 2), np.append(Y, np.log(Y))
    options = {"series": np.repeat(["a", "b"], 30), "pooling": "none", "folder": tmp_path}
    first, resumed = (
        sb.fit(sb.matern32_kernel(), t, y, transform="auto", progress=False, **options)
        for _ in range(2)
    )
    assert [x.model.transform for x in resumed.collection.members] == ["log", None]
    assert_allclose(resumed.predict()["median"], first.predict()["median"])
    assert np.abs(first.predict()["median"].values.ravel() - y).mean() < 0.4
    assert np.isfinite(resumed.backtest(4, folds=2).scores.to_numpy()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.where(T == 7, 0.0, Y)}, "0 or negative at row 7"),
        ({"transform": "sqrt"}, "transform is 'sqrt'"),
        ({"y_error": 0.1}, "y_error / y"),
        ({"y": np.ceil(Y), "noise": None, "likelihood": sb.poisson_likelihood()}, "link function"),
    ],
)
def test_invalid_transforms_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


@pytest.mark.parametrize(
    ("frequency", "zone", "horizon", "count"),
    [
        ("MS", None, "24 months", 24),
        ("ME", None, "1 month", 1),
        ("ME", "Europe/Paris", "1 year", 12),
        ("QE", None, "2 years", 8),
        ("YS", None, pd.DateOffset(years=3), 3),
        ("W", None, "4 weeks", 4),
        ("B", None, "2 weeks", 10),
        ("D", "America/New_York", "100 days", 100),
        ("h", "America/New_York", "100 days", 2400),
        ("15min", None, "1 hour", 4),
    ],
)
def test_horizon_continues_the_calendar(frequency, zone, horizon, count):
    dates = pd.date_range("2020-01-01", periods=38 + count, freq=frequency, tz=zone)
    past = dates[:38].delete([5, 6, 20])[::-1]
    actual = list_future_times(read_times(past), horizon, np.arange(len(past)))
    assert list(actual) == list(dates[38:])


def test_invalid_horizons_name_the_cause(posterior):
    months = read_times(pd.date_range("2020-01-01", periods=9, freq="MS"))
    with pytest.raises(ValueError, match=r"horizon is 12 days.*12 months"):
        list_future_times(months, 12, np.arange(9))
    with pytest.raises(ValueError, match="only one"):
        posterior.predict([40.0], horizon=3)


def test_forecast_plot_marks_its_start_and_has_two_bands(posterior):
    (ax,) = posterior.plot(horizon=10).axes
    assert [x.get_text() for x in ax.get_legend().texts] == [
        "data",
        "posterior median",
        "50% interval",
        "95% interval",
    ]
    assert list(ax.lines[-1].get_xdata()) == [29, 29]
    assert np.array_equal(ax.lines[0].get_ydata(), Y)
    with_covariate = fit(covariates={"x": np.cos(T)}, method="map")
    (ax,) = with_covariate.plot(horizon=3, covariates={"x": [0.0, 1.0, 2.0]}).axes
    assert list(ax.lines[1].get_xdata()) == list(range(33))
