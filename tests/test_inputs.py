"""Tests of the conversion of units, masks, column names, categories, labels and durations."""

import datetime

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time, TimeDelta
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from scipy import stats

import ssgp_bayes as sb

RNG = np.random.default_rng(0)
ROW_COUNT, NOISE, LENGTH_SCALE = 24, 0.2, 3.0
T = np.arange(float(ROW_COUNT))
T_NEW = np.array([1.5, 24.0, 25.0])
Y = np.sin(T / 3) + NOISE * RNG.standard_normal(ROW_COUNT)
Y_ERROR = RNG.uniform(0.1, 0.3, ROW_COUNT)
KERNEL = sb.matern12_kernel(1.0, LENGTH_SCALE)
DAYS = pd.date_range("2020-01-01", periods=ROW_COUNT)
MONTHS = pd.date_range("2020-01-01", periods=ROW_COUNT, freq="MS")
MONTH_DAYS = (MONTHS - MONTHS[0]).days.to_numpy(float)


def compute_exponential(x, y, length_scale=LENGTH_SCALE):
    x, y = (np.reshape(each, (len(each), -1)) / length_scale for each in (x, y))
    return np.exp(-np.linalg.norm(x[:, None] - y, axis=-1))


def compute_log_density(signal, y=Y, sd=NOISE):
    return stats.multivariate_normal(cov=signal + np.eye(len(y)) * sd**2).logpdf(y)


def compute_prediction(t=T, y=Y, t_new=T_NEW, sd=NOISE, length_scale=LENGTH_SCALE):
    covariance = compute_exponential(t, t, length_scale) + np.eye(len(y)) * sd**2
    return compute_exponential(t_new, t, length_scale) @ np.linalg.solve(covariance, y)


def fit_fixed(t=T, y=Y, kernel=KERNEL, **options):
    defaults = {"noise": NOISE, "mean": 0.0, "method": "map", "progress": False}
    return sb.fit(kernel, t, y, **defaults | options)


def save_and_load(posterior, directory):
    posterior.save(directory / "posterior.nc")
    return sb.load(directory / "posterior.nc")


def get_factor(kernel, t, y, **options):
    trace = handlers.trace(sb.gp_factor).get_trace("y", kernel, t, y, **options)
    return trace["y"]["fn"].log_factor


# Masks and units.


@pytest.mark.parametrize("table_type", [QTable, Table])
def test_masked_astropy_entries_are_missing(table_type):
    mask = T % 5 == 0
    y = table_type({"y": MaskedColumn(np.where(mask, 99.0, Y), mask=mask, unit="Jy")})["y"]
    expected = compute_log_density(compute_exponential(T[~mask], T[~mask]), Y[~mask])
    assert_allclose(sb.GaussianProcess(KERNEL, T, NOISE).log_prob(y), expected)
    assert_allclose(fit_fixed(y=y).predict(T_NEW)["mean"], compute_prediction(T[~mask], Y[~mask]))
    with pytest.raises(ValueError, match="t is missing"):
        fit_fixed(t=y)
    with pytest.raises(ValueError, match="'x' is NaN at row 0"):
        fit_fixed(covariates={"x": y})
    with pytest.raises(ValueError, match="series is missing at row 0"):
        sb.GaussianProcess(KERNEL, T, NOISE, series=y)


def test_quantities_are_converted_to_the_units_of_t_and_y(tmp_path):
    kernel = sb.matern12_kernel(1.0, LENGTH_SCALE * 1440 * u.min)
    t, y, sd = 24 * T * u.hour, (Y + 2) * u.Jy, np.hypot(NOISE, Y_ERROR)
    options = {"noise": 1e3 * NOISE * u.mJy, "y_error": 1e3 * Y_ERROR * u.mJy, "mean": 2e3 * u.mJy}
    expected = compute_log_density(compute_exponential(T, T), sd=sd)
    assert_allclose(get_factor(kernel, t, y, **options), expected)
    posterior = fit_fixed(t, y, kernel, **options)
    assert posterior.plan.time_unit == "h"
    for each in (posterior, save_and_load(posterior, tmp_path)):
        for t_new in (T_NEW * u.day, list(T_NEW * u.day), 24 * T_NEW):
            assert_allclose(each.predict(t_new)["mean"], 2 + compute_prediction(sd=sd))
        latent = each.predict(T_NEW * u.day)["sd"] ** 2
        noisy = each.predict(T_NEW * u.day, include_noise=True, y_error=500 * u.mJy)["sd"] ** 2
        assert_allclose(noisy - latent, NOISE**2 + 0.5**2)
    for horizon in (2 * u.day, "2 days"):
        assert posterior.plot(horizon=horizon).axes[0].dataLim.xmax == 24 * (T[-1] + 2)


def test_process_keeps_the_unit_of_t_across_jit():
    process = sb.GaussianProcess(KERNEL, T * u.day, NOISE)
    for each in (process, jax.tree.map(lambda leaf: leaf, process)):
        assert_allclose(each.predict(Y, 24 * T_NEW * u.hour).mean, compute_prediction())


def test_origin_is_converted_to_the_unit_of_t():
    matrix = sb.evaluate_kernel(sb.linear_kernel(1.0, origin=48 * u.hour), T * u.day)
    assert_allclose(matrix, np.outer(T - 2, T - 2))


def test_astropy_times_are_dates(tmp_path):
    t, t_new = (Time(59000 + each, format="mjd", scale="tt") for each in (T, T_NEW))
    kernel = sb.matern12_kernel(1.0, 24 * LENGTH_SCALE * u.hour)
    posterior = save_and_load(fit_fixed(t, kernel=kernel), tmp_path)
    assert_allclose(posterior.predict(t_new)["mean"], compute_prediction())
    with pytest.raises(ValueError, match="scale 'tai', but t is on 'tt'"):
        posterior.predict(t_new.tai)
    assert_allclose(sb.evaluate_kernel(sb.linear_kernel(1.0, origin=t[0]), t), np.outer(T, T))
    assert_allclose(sb.evaluate_kernel(kernel, TimeDelta(T * u.day)), compute_exponential(T, T))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_fixed(y=Y * u.Jy, y_error=Y_ERROR * u.m), "y_error is in 'm'.*'Jy'"),
        (lambda: fit_fixed(y=Y * u.ABmag, y_error=Y_ERROR * u.Jy), r"'Jy'.*'mag\(AB\)'"),
        (lambda: fit_fixed(y_error=Y_ERROR * u.mJy), "y_error is in mJy, but y has no unit"),
        (lambda: fit_fixed(y=Y * u.Jy, mean=lambda t: t * u.mJy), "mean is in mJy"),
        (lambda: sb.evaluate_kernel(KERNEL, T, T * u.hour), "is in h, but t has no unit"),
        (lambda: sb.evaluate_kernel(sb.rbf_kernel(1, 2 * u.hour), T * u.nm), "days.*in nm"),
        (lambda: sb.rbf_kernel(variance=2 * u.Jy**2), "variance is in Jy2"),
        (lambda: sb.rbf_kernel(length_scale=[1, 2] * u.hour), "length_scale is in h"),
        (lambda: sb.to_dynamax(KERNEL, T, 1 * u.Jy, Y_ERROR * u.mJy), "'Jy' and y_error.*'mJy'"),
        (
            lambda: sb.GaussianProcess(KERNEL, T, y_error=Y_ERROR * u.mJy).log_prob(Y * u.Jy),
            "y is in 'Jy'.*'mJy'",
        ),
        (
            lambda: sb.fit(KERNEL, T, T, likelihood=sb.poisson_likelihood(exposure=2 * u.s)),
            "exposure is in s",
        ),
    ],
)
def test_unit_that_cannot_be_converted_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


# Durations and periods.


@pytest.mark.parametrize(
    ("period", "days"),
    [
        ("1 year", 365.25),
        ("12 months", 365.25),
        ("52 weeks", 364),
        ("0.5 Years", 182.625),
        ("200000 days", 200_000),
        (36 * u.hour, 1.5),
    ],
)
def test_period_may_be_in_years_months_or_weeks(period, days):
    matrix = sb.evaluate_kernel(sb.cosine_kernel(1.0, period), MONTHS)
    expected = np.cos(2 * np.pi * (MONTH_DAYS[:, None] - MONTH_DAYS) / days)
    assert_allclose(matrix, expected, atol=1e-10)


@pytest.mark.parametrize("text", ["365,25 days", "1,5 h", "1-2 days", "P1M"])
def test_duration_that_pandas_misreads_raises(text):
    with pytest.raises(ValueError, match=f"period is '{text}', which is not a duration"):
        sb.cosine_kernel(period=text)


@pytest.mark.parametrize(
    "call",
    [
        lambda kernel, t: fit_fixed(t, kernel=kernel),
        lambda kernel, t: sb.GaussianProcess(kernel, t, NOISE),
        lambda kernel, t: sb.gp_factor("y", kernel, t, Y, NOISE),
        lambda kernel, t: handlers.seed(sb.latent_gp, 0)("f", kernel, t),
        lambda kernel, t: sb.to_dynamax(kernel, t, NOISE),
    ],
)
@pytest.mark.parametrize("frequency", ["MS", "QE", "2W"])
def test_unitless_period_below_the_sampling_interval_raises(call, frequency):
    t = pd.date_range("2020", periods=ROW_COUNT, freq=frequency, tz="Europe/Paris")
    with pytest.raises(ValueError, match=r'season.period is 12.*12 days.*"12 months"'):
        call(KERNEL + sb.cosine_kernel(1.0, 12, name="season"), t)


@pytest.mark.parametrize(
    ("period", "days"),
    [
        ("12 days", MONTH_DAYS),
        (jnp.asarray(12.0), MONTH_DAYS),
        (12, 30 * T + RNG.integers(0, 9, 24)),
    ],
    ids=["explicit unit", "sampled", "irregular dates"],
)
def test_short_period_is_otherwise_accepted(period, days):
    t = MONTHS[0] + pd.to_timedelta(days, "D")
    process = sb.GaussianProcess(sb.cosine_kernel(1.0, period), t, NOISE, solver="dense")
    expected = compute_log_density(np.cos(2 * np.pi * (days[:, None] - days) / 12))
    assert_allclose(process.log_prob(Y), expected)


def test_horizon_in_months_follows_the_calendar():
    posterior = fit_fixed(MONTHS)
    expected = posterior.backtest(pd.DateOffset(months=2), folds=3).scores
    assert_array_equal(posterior.backtest("2 months", folds=3).scores, expected)
    assert len(expected) > 0


@pytest.mark.thorough
def test_plan_has_units_and_enough_digits():
    location = 2457582.9361234567
    kernel = sb.sho_kernel(1.0, 7.0000001, 2.0) + sb.matern12_kernel(
        1.0, dist.LogNormal(), name="a"
    )
    plan = fit_fixed(
        DAYS, Y + location, kernel, mean=dist.Normal(location, 0.0011), method="map"
    ).plan
    assert plan.fixed["kernel1.period"] == "7.0000001 days"
    assert plan.priors["a.length_scale"] == "LogNormal(0, 1)  (in days)"
    printed = float(plan.priors["mean"].removeprefix("Normal(").split(",")[0])
    assert abs(printed - location) < 0.01 * 0.0011


def test_plan_shows_prior_with_given_digits():
    plan = fit_fixed(y=Y + 2457582.936, mean=dist.Normal(2457582.936, 0.0011)).plan
    assert plan.priors["mean"].startswith("Normal(2457582.936, 0.0011)")


# Times.


@pytest.mark.parametrize("container", [list, pd.Categorical])
def test_decimal_text_is_not_read_as_months(container):
    with pytest.raises(ValueError, match=r"'1950.1' may be a number.*to_numeric"):
        sb.evaluate_kernel(KERNEL, container(["1950.1", "1950.2", "1950.4"]))


def test_nanosecond_dates_may_span_centuries():
    t = pd.date_range("1700", periods=ROW_COUNT, freq="20YS", unit="ns")
    t_new = pd.DatetimeIndex(["1600-01-01", "2165-01-01", "2300-01-01"])
    days, new_days = (x.to_julian_date().to_numpy() for x in (t, t_new))
    posterior = fit_fixed(t, kernel=sb.matern12_kernel(1.0, 2e4))
    expected = compute_prediction(days, t_new=new_days, length_scale=2e4)
    assert_allclose(posterior.predict(t_new)["mean"], expected)
    limits = posterior.plot(horizon="200000 days").axes[0].dataLim
    assert_allclose(limits.width, np.ptp(days) + 200_000)


@pytest.mark.parametrize(
    "container", [pa.array, lambda x: pa.table({"t": x}), lambda x: pl.DataFrame({"t": x})]
)
def test_arrow_dates_keep_their_time_zone(container):
    t = DAYS.tz_localize("Asia/Tokyo")
    process = sb.GaussianProcess(KERNEL, container(pd.Series(t)), NOISE)
    t_new = t[0] + pd.to_timedelta(T_NEW, "D")
    assert_allclose(process.predict(Y, t_new).mean, compute_prediction())
    with pytest.raises(ValueError, match="no time zone"):
        process.predict(Y, t_new.tz_localize(None))


def test_arrow_durations_are_saved(tmp_path):
    t = pd.Series(DAYS - DAYS[0]).astype(pd.ArrowDtype(pa.duration("s")))
    posterior = save_and_load(fit_fixed(t), tmp_path)
    assert_allclose(posterior.predict(pd.to_timedelta(T_NEW, "D"))["mean"], compute_prediction())


def test_columns_of_t_are_matched_by_name(tmp_path):
    x, x_new = RNG.uniform(0, 5, (ROW_COUNT, 2)), RNG.uniform(0, 5, (3, 2))
    length_scale = np.array([1.0, 6.0])
    kernel = sb.matern12_kernel(1.0, length_scale)
    t = pd.DataFrame(x, columns=["lon", "lat"])
    swapped = {"lat": x_new[:, 1], "lon": x_new[:, 0]}
    expected = compute_prediction(x, t_new=x_new, length_scale=length_scale)
    posterior, process = fit_fixed(t, kernel=kernel), sb.GaussianProcess(kernel, t, NOISE)
    loaded = save_and_load(posterior, tmp_path)
    for t_new in (
        pd.DataFrame(swapped).assign(z="a"),
        pl.DataFrame(swapped),
        pa.table(swapped),
        x_new,
    ):
        assert_allclose(posterior.predict(t_new)["mean"], expected)
        assert_allclose(loaded.predict(t_new)["mean"], expected)
        assert_allclose(process.predict(Y, t_new).mean, expected)
        matrix = sb.evaluate_kernel(kernel, t, t_new)
        assert_allclose(matrix, compute_exponential(x, x_new, length_scale))
    with pytest.raises(ValueError, match=r"lacks the columns \['lon'\]"):
        loaded.predict(pd.DataFrame(x_new, columns=["x", "lat"]))


# Indexes.


@pytest.mark.parametrize("first_year", [0, 1950])
def test_range_index_in_another_order_raises(first_year):
    y = pd.Series(Y, pd.RangeIndex(first_year, first_year + ROW_COUNT))
    for reordered in (y.sort_values(), y[::-1]):
        with pytest.raises(ValueError, match="y and t have different indexes"):
            fit_fixed(y.index, reordered)
        with pytest.raises(ValueError, match="y and t have different indexes"):
            sb.GaussianProcess(KERNEL, y.index, NOISE).log_prob(reordered)


@pytest.mark.parametrize(
    "index", [pd.date_range("2020", periods=28), pd.RangeIndex(1950, 1978)], ids=["dates", "years"]
)
def test_future_columns_at_other_times_raise(index, tmp_path):
    table = pd.DataFrame({"x": RNG.uniform(size=28)}, index)
    posterior = save_and_load(fit_fixed(index[:24], covariates=table[:24]), tmp_path)
    for t_new in (index[24:27], index[24:27].to_numpy()):
        expected = posterior.predict(t_new, covariates={"x": table["x"].to_numpy()[24:27]})
        for aligned in (table[24:27], table[24:27].reset_index()):
            assert posterior.predict(t_new, covariates=aligned).equals(expected)
        with pytest.raises(ValueError, match="'x' and t_new have different indexes"):
            posterior.predict(t_new, covariates=table[25:])
        with pytest.raises(ValueError, match="y_error and t_new have different indexes"):
            posterior.predict(
                t_new, covariates={"x": 1}, include_noise=True, y_error=table["x"][25:]
            )


# Covariates.

SITES = np.tile([10, 20, 50], 8)
SITE_Y = Y + np.tile([0.0, 3.0, -1.0], 8)
UNIT_PRIOR = {"coefficients": dist.Normal(0.0, 1.0)}


def compute_regression(design, new_design, y):
    covariance = compute_exponential(T, T) + design @ design.T + NOISE**2 * np.eye(ROW_COUNT)
    return (compute_exponential(T_NEW, T) + new_design @ design.T) @ np.linalg.solve(covariance, y)


@pytest.mark.parametrize(
    ("column", "levels", "future"),
    [
        (pd.Categorical(SITES), [20, 50], [50.0, 10.0, 50.0]),
        (pd.Categorical(SITES, [99, 50, 20, 10]), [20, 10], pd.Categorical([50, 10, 50])),
        (pl.Series(SITES.astype(str), dtype=pl.Categorical), [20, 50], ["50", "10", "50"]),
        (pa.array(SITES).dictionary_encode(), [20, 50], [50, 10, 50]),
    ],
    ids=["pandas", "unused category", "polars", "pyarrow"],
)
def test_categorical_covariate_has_a_coefficient_for_each_level(column, levels, future, tmp_path):
    posterior = fit_fixed(y=SITE_Y, covariates={"site": column}, priors=UNIT_PRIOR)
    posterior = save_and_load(posterior, tmp_path)
    names = posterior.idata["posterior"]["covariate"].values.tolist()
    assert names == [f"site={level}" for level in levels]
    design, new_design = (1.0 * np.equal.outer(x, levels) for x in (SITES, [50, 10, 50]))
    expected = compute_regression(design, new_design, SITE_Y)
    assert_allclose(posterior.predict(T_NEW, covariates={"site": future})["mean"], expected)
    with pytest.raises(ValueError, match="'site' has the level 30"):
        posterior.predict(T_NEW, covariates={"site": 30})
    with pytest.raises(ValueError, match="is NaN at row 0"):
        posterior.predict(T_NEW, covariates={"site": [None] * 3})


def test_future_covariate_is_converted_to_the_fitted_unit():
    x, x_new = RNG.standard_normal((ROW_COUNT, 2)), RNG.standard_normal((3, 2))
    posterior = fit_fixed(covariates=QTable(list(x.T * u.km), names=["a", "b"]), priors=UNIT_PRIOR)
    result = posterior.predict(T_NEW, covariates={"a": 1e3 * x_new[:, 0] * u.m, "b": x_new[:, 1]})
    assert_allclose(result["mean"], compute_regression(x, x_new, Y))


@pytest.mark.parametrize(
    "column",
    [
        np.tile([0.3, 0.1 + 0.2], 12),
        1e20 * np.tile([0.3, 0.1 + 0.2], 12),
        np.tile([np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))], 12),
    ],
)
def test_covariate_that_is_constant_up_to_rounding_is_constant(column):
    constant = float(column[0])
    result, expected = (
        fit_fixed(covariates={"x": x}, mean=None).predict(T_NEW, covariates={"x": 2 * constant})
        for x in (column, constant)
    )
    assert_allclose(result.to_dataarray(), expected.to_dataarray(), rtol=1e-6)


def test_covariate_with_a_large_offset_is_not_constant():
    x = 1e-2 * RNG.standard_normal(ROW_COUNT)
    result, expected = (
        fit_fixed(y=Y + 100 * x, covariates={"x": offset + x}, mean=None).predict(
            T_NEW, covariates={"x": offset + 0.02}
        )["mean"]
        for offset in (1.7e9, 0.0)
    )
    assert_allclose(result, expected, atol=1e-3)


# Labels.

TUPLES = [("north", np.int64(1)), ("south", np.int64(2))] * 12
DATES = [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)] * 12


@pytest.mark.parametrize(
    ("labels", "key"),
    [
        (TUPLES, ("south", 2)),
        (pd.MultiIndex.from_tuples(TUPLES), ("south", 2)),
        (pd.MultiIndex.from_arrays([["a"] * 24, pd.to_datetime(DATES)]), ("a", DATES[1])),
        (DATES, DATES[1]),
    ],
    ids=["tuples", "MultiIndex", "MultiIndex with dates", "dates"],
)
def test_labels_may_be_tuples_or_dates(labels, key, tmp_path):
    expected = sum(
        compute_log_density(compute_exponential(T[i::2], T[i::2]), Y[i::2]) for i in (0, 1)
    )
    assert_allclose(sb.GaussianProcess(KERNEL, T, NOISE, series=labels).log_prob(Y), expected)
    options = {"series": labels, "pooling": "none", "mean": {labels[0]: 0.0, key: 1.0}}
    posterior = save_and_load(fit_fixed(pa.array(T), **options), tmp_path)
    expected = 1 + compute_prediction(T[1::2], Y[1::2] - 1)
    assert_allclose(posterior.predict(T_NEW, series=key)["mean"], expected)
    assert_allclose(posterior.select(key).predict(T_NEW)["mean"], expected)


def test_process_accepts_validate_args():
    process = sb.GaussianProcess(KERNEL, T, NOISE, validate_args=True)
    expected = compute_log_density(compute_exponential(T[1:], T[1:]), Y[1:])
    assert_allclose(process.log_prob(np.where(T == 0, np.nan, Y)), expected)


@pytest.mark.thorough
def test_inferred_parameters_do_not_depend_on_how_units_are_given():
    def get_summary(t, period):
        kernel = sb.sho_kernel(period=period, quality=2.0)
        return fit_fixed(t, kernel=kernel, noise=None).summary()["mean"]

    assert_allclose(get_summary(24 * T * u.hour, "19 days"), get_summary(T, 19.0), rtol=1e-4)


@pytest.mark.thorough
def test_independent_series_share_the_levels_of_a_categorical_covariate():
    sites, series = pd.Categorical(np.where(T < 12, SITES, 20)), np.where(T < 12, "a", "b")
    options = {"series": series, "pooling": "none", "priors": UNIT_PRIOR}
    posterior = fit_fixed(y=SITE_Y, covariates={"site": sites}, **options)
    covariance = compute_exponential(T[12:], T[12:]) + 1 + NOISE**2 * np.eye(12)
    expected = compute_exponential(T_NEW, T[12:]) @ np.linalg.solve(covariance, SITE_Y[12:])
    result = posterior.select("b").predict(T_NEW, covariates={"site": 10})
    assert_allclose(result["mean"], expected)
