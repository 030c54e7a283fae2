"""``structural_kernel``: its terms, its choice of seasons, and its forecasts."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import ssgp_bayes as sb
from ssgp_bayes.kernels.seasonal import Seasonal
from ssgp_bayes.model.period_detection import detect_periods
from ssgp_bayes.model.raw_columns import RawColumns
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.spec import ModelSpec

AIRLINE = sb.datasets.airline()


def resolve(kernel, t, y=None):
    y = np.random.default_rng(0).standard_normal(len(t)) if y is None else y
    dataset = RawColumns.from_arguments(t, y, *[None] * 6).to_dataset()
    return resolve_model(ModelSpec(kernel, None, None, None, {}, None, None), dataset)


def get_periods(model):
    return {x.name: x.period for _, x in model.kernel.iter_leaves() if isinstance(x, Seasonal)}


@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_seasonal_term_matches_its_formula(solver):
    rng = np.random.default_rng(0)
    t, y = np.sort(rng.uniform(0, 30, 40)), rng.standard_normal(40)
    lag, multiples = t[:, None] - t, np.arange(1, 5)
    weights = multiples**-1.5 / (multiples**-1.5).sum()
    harmonics = np.cos(2 * np.pi * lag[..., None] * multiples / 7) @ weights
    covariance = 2 * np.exp(-np.abs(lag) / 20) * harmonics + 0.09 * np.eye(40)
    kernel = Seasonal(2.0, 20.0, 1.5, 7.0, harmonic_count=4)
    actual = sb.GaussianProcess(kernel, t, noise=0.3, solver=solver).log_prob(y)
    assert_allclose(actual, stats.multivariate_normal(cov=covariance).logpdf(y), rtol=1e-10)


@pytest.mark.parametrize(
    ("frequency", "count", "expected"),
    [
        ("h", 100, ["daily"]),
        ("h", 24 * 30, ["daily", "weekly"]),
        ("h", 24 * 600, ["daily", "weekly", "yearly"]),
        ("D", 800, ["weekly", "yearly"]),
        ("B", 100, ["weekly"]),
        ("W", 200, ["yearly"]),
        ("ME", 30, ["yearly"]),
        ("MS", 14, []),
        ("QS", 12, ["yearly"]),
        ("YS", 30, []),
    ],
)
def test_dates_select_the_calendar_seasons(frequency, count, expected):
    dates = pd.date_range("2001-01-01", periods=count, freq=frequency)
    kept = np.random.default_rng(1).permutation(count)[: count - count // 8]
    model = resolve(sb.structural_kernel(), dates[kept])
    assert list(get_periods(model)) == expected
    assert all("because" in note for note in model.notes)
    assert len(model.notes) >= max(len(expected), 1)


def test_numeric_times_select_significant_periods():
    months = np.arange(144.0)
    assert get_periods(resolve(sb.structural_kernel(), months, AIRLINE.values)) == {"season": 12}
    in_years = get_periods(resolve(sb.structural_kernel(), 1949 + months / 12, AIRLINE.values))
    assert in_years == {"season": pytest.approx(1.0)}
    rng, t = np.random.default_rng(0), np.arange(24.0 * 70)
    y = 3 * np.sin(2 * np.pi * t / 24) + 2.0 * (t % 168 >= 120) + rng.normal(0, 0.3, len(t))
    assert list(get_periods(resolve(sb.structural_kernel(), t, y)).values()) == [24, 168]
    t = np.sort(rng.uniform(0, 500, 600))
    y = np.sin(2 * np.pi * t / 17.3) + rng.normal(0, 0.5, 600)
    assert get_periods(resolve(sb.structural_kernel(), t, y)) == {
        "season": pytest.approx(17.3, 0.02)
    }


@pytest.mark.parametrize("autocorrelation", [0.0, 0.8, 1.0])
def test_aperiodic_series_rarely_have_a_detected_period(autocorrelation):
    noise = np.random.default_rng(0).standard_normal((300, 200))
    series = signal.lfilter([1], [1, -autocorrelation], noise)
    assert np.mean([bool(detect_periods(np.arange(200.0), y, 1.0)) for y in series]) < 0.03


def test_sum_keeps_the_paths_of_the_users_terms():
    kernel = sb.structural_kernel(["1 year"]) + sb.cosine_kernel(period="1000 days")
    model = resolve(kernel, AIRLINE.index)
    assert list(model.kernel.get_summands()) == ["trend", "kernel2", "yearly", "short_term"]
    product = resolve(sb.structural_kernel([]) * sb.matern12_kernel(), AIRLINE.index)
    assert sb.kernel_parameters(product.kernel, flatten=True)["kernel2.variance"] == 1


def test_priors_follow_the_units_of_the_data():
    t = np.arange(144.0)
    first = resolve(sb.structural_kernel([12]), t, AIRLINE.values).model.priors
    second = resolve(sb.structural_kernel([120]), 10 * t + 5, 3 * AIRLINE.values).model.priors
    factors = {"slope.variance": 0.09, "level.variance": 0.9, "season.variance": 9}
    for path, factor in (factors | {"curve.length_scale": 10, "season.smoothness": 1}).items():
        assert_allclose(second[path].loc - first[path].loc, np.log(factor), atol=1e-12)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: resolve(sb.structural_kernel([12]), AIRLINE.index), ValueError, "12 months"),
        (lambda: sb.structural_kernel([7, 7]), ValueError, "distinct"),
        (lambda: sb.structural_kernel([-1]), ValueError, r"periods\[0\]"),
        (lambda: sb.structural_kernel([dist.LogNormal()]), TypeError, "prior by path"),
        (lambda: sb.GaussianProcess(sb.structural_kernel(), [0.0, 1.0]), ValueError, "sb.fit"),
        (lambda: resolve(sb.structural_kernel(), np.eye(3)), ValueError, "dimensions"),
    ],
)
def test_invalid_uses_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.slow
def test_default_forecast_of_the_airline_passengers(tmp_path):
    past, future = AIRLINE[:-24], AIRLINE[-24:]
    posterior = sb.fit(sb.structural_kernel(), past.index, past, transform="auto", progress=False)
    forecast = posterior.predict(horizon="24 months", include_noise=True)
    assert forecast.indexes["time"].equals(future.index)
    assert np.sqrt(np.mean((forecast["mean"].values - future.values) ** 2)) < 35
    assert (
        (forecast["lower"] < future.values) & (future.values < forecast["upper"])
    ).mean() >= 0.85
    assert "log y is fitted" in repr(posterior.plan)
    assert "Season 'yearly' has the period 365.25 days" in repr(posterior.plan)
    posterior.save(tmp_path / "airline.nc")
    loaded = sb.load(tmp_path / "airline.nc")
    assert loaded.plan == posterior.plan
    assert_allclose(loaded.predict(future.index, include_noise=True)["upper"], forecast["upper"])


@pytest.mark.thorough
@pytest.mark.compile_bound
@pytest.mark.parametrize("case", ["counts", "panel", "function", "short"])
def test_composes_with_the_other_arguments(case):
    rng, t = np.random.default_rng(0), np.arange(48.0)
    x, season = rng.standard_normal(48), np.cos(np.pi * t / 2)
    kernel, y, options = sb.structural_kernel([4]), 1 + season + 0.5 * x, {"covariates": {"x": x}}
    y = y + rng.normal(0, 0.1, 48)
    if case == "counts":
        y, options["likelihood"] = rng.poisson(np.exp(2 + y)), sb.poisson_likelihood()
    elif case == "panel":
        options |= {"series": t >= 24, "pooling": "complete"}
    elif case == "function":

        def kernel():
            variance = numpyro.sample("scale", dist.LogNormal(-5.0, 1.0))
            return sb.structural_kernel([4]) + sb.matern32_kernel(variance, 3.0)

    else:
        short = sb.fit(sb.structural_kernel(), t[:4], y[:4], progress=False)
        assert np.isfinite(short.predict(horizon=2)["sd"]).all()
        return
    posterior = sb.fit(kernel, t, y, method="map", progress=False, **options)
    assert_allclose(posterior.groups["posterior"]["coefficients"].mean(), 0.5, atol=0.1)
    fitted = posterior.components(series=False if case == "panel" else None)["mean"]
    assert_allclose(fitted.sel(component="season")[:24], season[:24], atol=0.25)
