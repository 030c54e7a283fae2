"""Round trips over many kinds of input, and files that version 0.1.0 wrote."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from arviz_base import rc_context
from dateutil import tz
from numpy.testing import assert_allclose
from test_custom import Triangle

import ssgp_bayes as sb

RELEASE = Path(__file__).parent / "data" / "release_0_1_0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
KERNEL = sb.matern12_kernel(1.0, 2.0)
T = np.arange(12.0)
Y = np.sin(T)
OPTIONS = {"method": "map", "progress": False}
PDT = datetime.timezone(datetime.timedelta(hours=-7), "PDT")

ROW_COUNT = 24
# The first date, the mean time step in days, and the resolutions that can hold the range.
DATE_RANGES = [
    ("2021-03-20", 0.7, ["s", "ms", "us", "ns"]),
    ("1700-01-01", 7000.0, ["s", "ms", "us", "ns"]),
    ("1066-10-14", 30.0, ["s", "ms", "us"]),
    ("2250-01-01", 900.0, ["s", "ms", "us"]),
]
ZONES = [None, "UTC", "Europe/Paris", tz.tzutc(), tz.gettz("Asia/Tokyo"), tz.tzoffset("", 900), PDT]
LABELS = [
    ["north", "søuth/1"],
    [7, -3],
    [0.5, 2.25],
    [True, False],
    [("a", 1), ("b", 2)],
    [datetime.date(2020, 1, 1), datetime.date(1600, 2, 29)],
    list(pd.to_datetime(["2020-01-01 00:00:00.000000001", "1700-01-01 00:00:00.000000000"])),
]


def make_times(rng, index):
    """Return unsorted times, two new times and the mean time step."""
    steps = rng.permutation(np.cumsum(rng.uniform(0.5, 1.5, ROW_COUNT + 2)))
    start, step, units = DATE_RANGES[rng.integers(len(DATE_RANGES))]
    unit, zone = str(rng.choice(units)), ZONES[index % len(ZONES)]
    ticks_per_day = np.timedelta64(1, "D") / np.timedelta64(1, unit)
    if index % 9 == 7:
        return steps[:-2] + 2.45e6, steps[-2:] + 2.45e6, 1.0
    if index % 9 == 8:
        times, step = pd.Index((steps * ticks_per_day).astype(f"timedelta64[{unit}]")), 1.0
    else:
        days = np.datetime64(start).astype(int) + steps * step
        ticks = (days * ticks_per_day).astype(int) + rng.integers(1000, size=len(days))
        times = pd.Index(ticks.astype(f"datetime64[{unit}]"))
        times = times if zone is None else times.tz_localize("UTC").tz_convert(zone)
    return times[:-2], times[-2:], step


def make_observations(rng, likelihood):
    """Return ``y``, with one missing value, and the arguments that describe its distribution."""
    counts = rng.poisson(3.0, ROW_COUNT).astype(float)
    counts[rng.integers(ROW_COUNT)] = np.nan
    sizes = rng.integers(15, 20, ROW_COUNT)
    return counts, {
        "gaussian": {"noise": 0.4, "y_error": sizes / 100},
        "poisson": {"likelihood": sb.poisson_likelihood(exposure=sizes)},
        "binomial": {"likelihood": sb.binomial_likelihood(sizes)},
        "student_t": {"likelihood": sb.student_t_likelihood(5.0), "noise": 0.4},
        "negative_binomial": {"likelihood": sb.negative_binomial_likelihood(4.0)},
    }[likelihood]


def make_grouping(rng, index, grouping):
    def make_labels(names, period):
        return [names[row // period % 2] for row in range(ROW_COUNT)]

    options = {}
    if grouping not in ("single", "output"):
        labels = make_labels(LABELS[index % len(LABELS)], 1)
        options |= {"series": labels, "pooling": grouping.split()[0]}
    if grouping.endswith("output"):
        options |= {"output": make_labels(LABELS[rng.integers(len(LABELS))], 2), "amplitude": 1.5}
    return options


def assert_round_trip(path, seed, grouping, likelihood):
    rng = np.random.default_rng(seed)
    t, new_times, step = make_times(rng, seed)
    y, options = make_observations(rng, likelihood)
    options |= make_grouping(rng, seed // 2, grouping)
    variance = dist.LogNormal() if grouping == "partial" else 1.0
    kernel = sb.matern12_kernel(variance, 3 * step) + sb.brownian_kernel(0.1 / step)
    posterior = sb.fit(kernel, t, y, mean=0.5, **options, **OPTIONS)
    posterior.save(path)
    loaded = sb.load(path)
    xr.testing.assert_equal(loaded.groups, posterior.groups)
    assert loaded.plan == posterior.plan
    for times in (new_times, None):
        expected, actual = (x.predict(times, scale="latent") for x in (posterior, loaded))
        assert np.isfinite(expected["mean"]).all()
        assert_allclose(actual.to_dataarray(), expected.to_dataarray(), rtol=1e-12)
        for name, index in expected.indexes.items():
            assert list(map(str, actual.indexes[name])) == list(map(str, index))


@pytest.mark.parametrize(
    "seed", [x if x < 9 else pytest.param(x, marks=pytest.mark.thorough) for x in range(36)]
)
def test_gaussian_fits_round_trip(tmp_path, seed):
    grouping = ["single", "none", "output", "complete", "none with output"][seed % 5]
    assert_round_trip(tmp_path / "saved.nc", seed, grouping, "gaussian")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("seed", "grouping", "likelihood"),
    [
        (40, "partial", "gaussian"),
        (41, "complete", "poisson"),
        (42, "none", "binomial"),
        (43, "single", "student_t"),
        (44, "output", "negative_binomial"),
    ],
)
def test_likelihoods_and_partial_pooling_round_trip(tmp_path, seed, grouping, likelihood):
    assert_round_trip(tmp_path / "saved.nc", seed, grouping, likelihood)


def test_units_and_categorical_levels_round_trip(tmp_path):
    from astropy import units

    covariates = {"shift": pd.Categorical([3, 1, 2] * 4)}
    options = {"noise": 0.3, "covariates": covariates, **OPTIONS}
    posterior = sb.fit(KERNEL, T * units.day, Y * units.Jy, **options)
    posterior.save(tmp_path / "saved.nc")
    expected = posterior.predict([1.0, 2.0] * units.day, covariates={"shift": [2, 3]})
    actual = sb.load(tmp_path / "saved.nc").predict(
        [24.0, 48.0] * units.hour, covariates={"shift": [2, 3]}
    )
    assert_allclose(actual.to_dataarray(), expected.to_dataarray(), rtol=1e-12)


def test_column_names_round_trip(tmp_path):
    x = pd.DataFrame({"lon": T, "lat": T % 5})
    posterior = sb.fit(KERNEL, x, Y, noise=0.3, mean=0.0, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    actual = sb.load(tmp_path / "saved.nc").predict(x[["lat", "lon"]])
    assert_allclose(actual["mean"], posterior.predict(x)["mean"], rtol=1e-12)


def test_custom_kernel_loads_with_an_origin_in_a_named_zone(tmp_path):
    t = pd.date_range("2021-03-24", periods=12, tz=PDT)
    kernel = Triangle(1.0, 3.0) + sb.brownian_kernel(0.1)
    posterior = sb.fit(kernel, t, Y, noise=0.3, mean=0.0, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    actual = sb.load(tmp_path / "saved.nc", kernel=kernel).predict()
    assert_allclose(actual["mean"], posterior.predict()["mean"], rtol=1e-12)


def assert_release_prediction(prediction, name):
    actual = prediction[["mean", "sd", "lower", "upper"]].to_dataarray()
    assert_allclose(actual, EXPECTED[name]["prediction"], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["sunspots", "year_1500", "tzutc", "tzfile", "tzoffset", "named_offset"]
)
def test_dated_files_from_the_release_open(name):
    posterior, expected = sb.load(RELEASE / f"{name}.nc"), EXPECTED[name]
    ends = posterior.predict().indexes["time"][[0, -1]]
    assert list(ends) == list(map(pd.Timestamp, expected["times"]))
    if name != "named_offset":  # The release stored the name "PDT", and not its offset.
        assert [time.isoformat() for time in ends] == expected["times"]
    assert_release_prediction(posterior.predict(expected["new_times"]), name)


def test_a_mean_function_from_the_release_has_no_offsets(tmp_path):
    def mean(t):
        return numpyro.sample("drift", dist.Normal()) * t

    posterior = sb.load(RELEASE / "output_mean_function.nc", mean=mean)
    assert_release_prediction(posterior.predict([3.5, 13.0]), "output_mean_function")
    posterior.save(tmp_path / "resaved.nc")
    resaved = sb.load(tmp_path / "resaved.nc", mean=mean)
    assert_release_prediction(resaved.predict([3.5, 13.0]), "output_mean_function")


def test_a_model_from_the_release_is_checked_against_its_saved_data():
    def model(t, y, y_error):
        sb.gp_factor("y", sb.matern12_kernel(1.0, dist.LogNormal()), t, y, y_error=y_error)

    path = RELEASE / "numpyro_model.nc"
    posterior = sb.load(path, model=model, model_args=(T, Y, 0.3))
    assert_release_prediction(posterior.predict([3.5, 13.0]), "numpyro_model")
    for arguments, name in [((T, 10 - Y, 0.3), "y"), ((T, Y, 0.4), "y_error")]:
        with pytest.raises(ValueError, match=f"values of the model's {name} differ"):
            sb.load(path, model=model, model_args=arguments)


def fit_catalog(directory):
    priors = {"noise": dist.LogNormal(0.0, 1.0), "mean": dist.Normal(0.0, 2.0)}
    priors |= {"coefficients": dist.Normal(0.0, 1.0)}
    options = {"series": ["a"] * 12, "pooling": "none", "covariates": {"x": T % 2}}
    return sb.fit(KERNEL, T, T % 3, priors=priors, folder=directory, **options, **OPTIONS)


def test_catalog_from_the_release_is_resumed(tmp_path):
    shutil.copytree(RELEASE / "catalogue", tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.iterdir()
    contents = path.read_bytes()
    fit_catalog(tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == contents


def test_catalog_file_of_a_newer_format_is_not_overwritten(tmp_path):
    (name,) = (path.name for path in (RELEASE / "catalogue").iterdir())
    xr.Dataset(attrs={"ssgp_bayes_format": 99}).to_netcdf(tmp_path / name, engine="h5netcdf")
    contents = (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match="has format 99"):
        fit_catalog(tmp_path)
    assert (tmp_path / name).read_bytes() == contents


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    options = {"series": ["a"] * 12, "pooling": "none", "noise": 0.3, "mean": 0.0}
    posterior = sb.fit(KERNEL, T, Y, folder="~/fits", **options, **OPTIONS)
    posterior.save("~/saved.nc")
    assert sb.load("~/saved.nc").plan == posterior.plan
    assert sorted(path.name for path in home.iterdir()) == ["fits", "saved.nc"]
    assert list(tmp_path.iterdir()) == [home]


def test_a_file_that_cannot_be_read_back_does_not_replace_the_old_one(tmp_path, monkeypatch):
    posterior = sb.fit(KERNEL, T, Y, noise=0.3, mean=0.0, **OPTIONS)
    posterior.save(path := tmp_path / "saved.nc")
    contents = path.read_bytes()
    monkeypatch.setattr(
        xr.DataTree, "to_netcdf", lambda _, target, **__: target.write_bytes(contents[:-100])
    )
    with pytest.raises(ValueError, match="cannot be read back"):
        posterior.save(path)
    assert path.read_bytes() == contents
    assert list(tmp_path.iterdir()) == [path]


def test_arviz_settings_do_not_change_the_groups():
    def fit():
        return sb.fit(KERNEL, T, Y, noise=0.3, chains=2, draws=5, progress=False).groups

    with rc_context({"data.index_origin": 1, "data.sample_dims": ["sample"]}):
        groups = fit()
    assert groups["posterior"]["draw"].values.tolist() == list(range(5))
    xr.testing.assert_equal(groups, fit())
