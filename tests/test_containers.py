"""Tests that results do not depend on container, row order or unit, and that ambiguity raises."""

import copy
import datetime

import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ssgp_bayes as sb

RNG = np.random.default_rng(0)
DAYS = np.sort(RNG.choice(90, 40, replace=False))
INTEGER_Y = np.round(50 + 20 * np.sin(DAYS / 5) + 4 * RNG.standard_normal(40)).astype(int)
MISSING = np.isin(np.arange(40), [0, 7, 8])
T, Y = DAYS.astype(float), np.where(MISSING, np.nan, INTEGER_Y)
SHUFFLE = RNG.permutation(40)
# The time range includes a daylight saving transition.
DATES = pd.Timestamp("2021-02-01") + pd.to_timedelta(DAYS, "D")
ZONED = DATES.tz_localize("UTC").tz_convert("Europe/Paris")
SERIES = pd.Series(Y, DATES)

# Each entry is (t, y), optionally followed by one day in the unit of t, and the scale and offset of
# y relative to Y.
EQUIVALENT_INPUTS = {
    "lists": (T.tolist(), [None if np.isnan(x) else x for x in Y]),
    "tuples": (tuple(DAYS), tuple(Y)),
    "integers": (DAYS[~MISSING], INTEGER_Y[~MISSING]),
    "unsigned, reversed": (DAYS.astype(np.uint8)[::-1], Y[::-1]),
    "float32": (T.astype(np.float32), Y.astype(np.float32)),
    "big-endian": (T.astype(">f8"), Y.astype(">f4")),
    "masked": (np.ma.array(T), np.ma.array(np.where(MISSING, -999, INTEGER_Y), mask=MISSING)),
    "columns": (T[:, None], Y[:, None]),
    "jax": (jnp.asarray(T), jnp.asarray(Y)),
    "shuffled": (T[SHUFFLE], Y[SHUFFLE]),
    "nullable": (pd.Series(DAYS, dtype="Int64"), pd.Series(Y).astype("Int64")),
    "pandas objects": (pd.Series(T, dtype=object), pd.Series(Y).astype("Float64").astype(object)),
    "data frames": (pd.DataFrame({"t": DATES}), pd.DataFrame({"y": Y}).astype("Float64")),
    "an unsorted index": (SERIES.iloc[SHUFFLE].index, SERIES.iloc[SHUFFLE]),
    "xarray": (SERIES.to_xarray()["index"], SERIES.to_xarray()),
    "polars": (pl.Series(DAYS), pl.Series(Y, nan_to_null=True).cast(pl.Int32)),
    "polars dates": (pl.Series(DATES.date.tolist()), pl.Series(Y)),
    "polars, zoned": (pl.Series(DATES.values).dt.replace_time_zone("UTC"), pl.DataFrame({"y": Y})),
    **{f"datetime64[{x}]": (DATES.values.astype(f"M8[{x}]"), Y) for x in ("D", "m", "s", "ns")},
    "big-endian dates": (DATES.values.astype(">M8[s]"), Y),
    "zoned": (ZONED, Y),
    "a zoned series": (pd.Series(ZONED), pd.Series(Y)),
    "datetimes": (ZONED.to_pydatetime().tolist(), Y),
    "timestamps": (list(DATES), Y),
    "dates": (DATES.date.tolist(), Y),
    "periods": (DATES.to_period("D"), Y),
    "a series of periods": (pd.Series(DATES.to_period("D")), Y),
    "durations": (DATES - DATES[3], Y),
    "timedeltas": ([datetime.timedelta(int(x)) for x in DAYS], Y),
    "timedelta64": (DAYS.astype("m8[D]"), Y),
    "ISO dates": (DATES.strftime("%Y-%m-%d").tolist(), Y),
    "ISO with changing offsets": (np.array([x.isoformat() for x in ZONED]), Y),
    "Julian dates": (DATES.to_julian_date(), Y),
    "Unix seconds": (1_612_137_600 + 86_400 * DAYS, Y, 86_400, 1, 0),
    "nanoseconds since 1970": (DATES.as_unit("ns").asi8, Y, 86_400e9, 1, 0),
    "megayears": (T / 365.25e6, Y, 1 / 365.25e6, 1, 0),
    "flux of 1 ± 1e-5": (T, 1 + 1e-6 * Y, 1, 1e-6, 1),
    "counts of 1e9": (T, 1e9 + 1e3 * Y, 1, 1e3, 1e9),
    "ergs": (T, 1e-20 * Y, 1, 1e-20, 0),
}


def compute_results(t, y, day=1, y_scale=1, y_offset=0):
    """Return the log-likelihood and the MAP estimates, converted to days and the unit of Y."""
    kernel = sb.matern32_kernel(300.0 * y_scale**2, 6.0 * day)
    process = sb.GaussianProcess(kernel, t, 4.0 * y_scale, mean=y_offset + 50.0 * y_scale)
    fitted = sb.fit(sb.matern32_kernel(), t, y, method="map", progress=False).summary()["mean"]
    return process.log_prob(y) + 37 * np.log(y_scale), (fitted - [0, 0, 0, y_offset]) / [
        y_scale**2,
        day,
        y_scale,
        y_scale,
    ]


@pytest.mark.parametrize("form", EQUIVALENT_INPUTS)
def test_result_is_independent_of_container_order_and_unit(form):
    inputs = copy.deepcopy(EQUIVALENT_INPUTS[form])
    value, fitted = compute_results(*inputs)
    signal = oracles.compute_matern(T[:, None], T, 300, 6, 1.5)
    assert_allclose(
        value, oracles.compute_log_density(signal, oracles.GaussianData(T, Y, 4, 0, 50)), rtol=1e-9
    )
    assert_allclose(fitted, compute_results(T, Y)[1], rtol=1e-4)
    for after, before in zip(inputs[:2], EQUIVALENT_INPUTS[form][:2], strict=True):
        assert repr(after) == repr(before), "the caller's arrays are never changed"


def fit(t, y=Y, kernel=None, **options):
    kernel = sb.matern32_kernel() if kernel is None else kernel
    return sb.fit(kernel, t, y, method="map", progress=False, **options)


def log_prob(t, y):
    return sb.GaussianProcess(sb.matern32_kernel(), t, 1.0).log_prob(y)


POLARS_ZONED = EQUIVALENT_INPUTS["polars, zoned"][0]
AMBIGUOUS_INPUTS = {
    "day or month": (lambda: fit(DATES.strftime("%d/%m/%Y")), "unambiguous dates.*format="),
    "float32 Julian dates": (lambda: fit(np.float32(2459246.5 + T / 3)), "float32.*too coarse"),
    "float32, all one": (lambda: fit(np.float32(1.6e9 + T / 10)), "float32.*too coarse"),
    "float32 in JAX": (lambda: fit(jnp.float32(1.6e9 + 600 * T)), "float32.*too coarse"),
    "integers beyond float64": (lambda: fit(1_612 * 10**15 + 100 * DAYS), "int64.*too coarse"),
    "naive for zoned": (lambda: fit(ZONED).predict(DATES), "no time zone.*with a time zone"),
    "naive for polars": (lambda: fit(POLARS_ZONED).predict(DATES), "no time zone"),
    "zoned for naive": (lambda: fit(DATES).predict(ZONED), "with a time zone.*no time zone"),
    "zoned among naive": (lambda: fit([ZONED[0].isoformat(), *map(str, DATES[1:])]), "unambiguous"),
    "numbers for dates": (lambda: fit(DATES).predict(T), "holds numbers.*dates"),
    "two series": (lambda: fit(pd.Series(T), pd.Series(Y)[SHUFFLE]), "different indexes"),
    "in log_prob": (lambda: log_prob(pd.Series(T), pd.Series(Y)[SHUFFLE]), "different indexes"),
    "a sorted index": (lambda: fit(DATES, SERIES.iloc[SHUFFLE]), "different indexes"),
    "two data arrays": (
        lambda: fit(xr.DataArray(T, {"row": T}), xr.DataArray(Y, {"row": T[::-1]})),
        "different indexes",
    ),
    "a duration with numbers": (
        lambda: fit(T, kernel=sb.matern32_kernel(length_scale="3 days")),
        "duration.*plain numbers",
    ),
    "a horizon with numbers": (lambda: fit(T).backtest("3 days"), "duration.*plain numbers"),
    "a masked time": (lambda: fit(np.ma.array(T, mask=MISSING)), "t is missing.*row 0"),
    "a masked date": (lambda: fit(np.ma.array(DATES.values, mask=MISSING)), "t is missing.*row 0"),
}


@pytest.mark.parametrize("form", AMBIGUOUS_INPUTS)
def test_ambiguous_input_raises(form):
    call, message = AMBIGUOUS_INPUTS[form]
    with pytest.raises(ValueError, match=message):
        call()


def test_float32_resolution_is_compared_with_local_time_steps():
    t = np.geomspace(1e-6, 1e6, 40, dtype=np.float32)
    assert log_prob(t, Y) == log_prob(t.astype(float), Y)


def test_posterior_copies_input_data():
    t, y = DATES.values.copy(), Y.copy()
    posterior = fit(t, y)
    t[:], y[:] = t[0], 0.0
    assert_array_equal(posterior.fit_state.dataset.times.labels, DATES)
    assert_array_equal(posterior.fit_state.dataset.y, Y)


@pytest.mark.slow
@pytest.mark.thorough
def test_sampled_posterior_is_equivariant_to_units():
    kernel = sb.linear_kernel() + sb.matern32_kernel()
    baseline, scaled = (
        sb.fit(kernel, t, y, progress=False).summary()
        for t, y in [(T, Y), (DATES.as_unit("ns").asi8, 1e-20 * Y)]
    )
    units = np.array([1e-40 / 86_400e9**2, 1e-40, 86_400e9, 1e-20, 1e-20])
    assert (abs(scaled["mean"] / units - baseline["mean"]) < 5 * baseline["mcse_mean"]).all()
    assert_allclose(
        scaled["mcse_mean"] / scaled["sd"], baseline["mcse_mean"] / baseline["sd"], rtol=0.35
    )
