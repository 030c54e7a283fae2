"""Saving and loading."""

import json
import os
import subprocess
import sys
from pathlib import Path

import arviz_stats
import h5netcdf
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from test_custom import Triangle

import ssgp_bayes as sb
from ssgp_bayes.posterior import encoding

pytestmark = pytest.mark.compile_bound

FORMAT_1 = Path(__file__).parent / "data" / "posterior_format_1.nc"
FORMAT_2 = FORMAT_1.with_name("posterior_format_2.nc")
DATES = pd.date_range("2021-03-20", periods=24, freq="17h", tz="Europe/Paris", name="when")[::-1]
Y = pd.Series(np.sin(np.arange(24.0)) + np.arange(24) / 10, DATES, name="level").mask(
    DATES.day == 25
)
FUTURE_DATES = pd.date_range("2021-04-05", periods=3, tz="Europe/Paris")
STORED_VARIABLES = ["mean", "sd", "lower", "upper"]


@pytest.fixture
def saved_path(tmp_path):
    (path := tmp_path / "posterior.nc").write_bytes(FORMAT_1.read_bytes())
    return path


def fit_dated(**options):
    kernel = sb.linear_kernel(name="trend") + sb.matern32_kernel(
        length_scale=dist.TruncatedNormal(3.0, 2.0, low=0.5)
    ) * sb.periodic_kernel(length_scale=2.0, period="4.5 days", name="tide")
    return sb.fit(kernel, DATES, Y, y_error=np.linspace(0.1, 0.2, 24), progress=False, **options)


def test_format_1_file_loads_completely():
    """The expected values were recorded before the posterior was saved. Do not regenerate them."""
    posterior = sb.load(FORMAT_1)
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    assert repr(posterior.kernel) == expected["kernel"]
    assert posterior.plan.priors == expected["priors"]
    assert_allclose(posterior.summary()["mean"], expected["means"])
    assert posterior.idata["sample_stats"]["diverging"].shape == (2, 50)
    assert posterior.predict().indexes["time"].equals(DATES)
    prediction = posterior.predict(FUTURE_DATES)[STORED_VARIABLES]
    assert_allclose(prediction.to_dataarray(), expected["prediction"], rtol=1e-6)
    assert posterior.prior_predictive(2)["prior"].data_vars.keys() == expected["priors"].keys()


def test_format_2_file_loads_completely():
    """The file has two partially pooled series, two outputs, a covariate and zoned dates."""
    posterior = sb.load(FORMAT_2)
    expected = json.loads(FORMAT_2.with_suffix(".json").read_text())
    assert repr(posterior.kernel) == expected["kernel"]
    assert {x: repr(posterior.select(x).kernel) for x in "ba"} == expected["kernels"]
    assert posterior.plan.priors == expected["priors"]
    assert posterior.summary()["mean"].to_dict() == pytest.approx(expected["means"])
    times = posterior.predict(series="a", output="r").indexes["time"]
    assert [time.isoformat() for time in times] == expected["times"]
    prediction = posterior.predict(FUTURE_DATES, covariates={"x": [0.0, 1.0, -1.0]})[
        STORED_VARIABLES
    ]
    assert_allclose(prediction.to_dataarray(), expected["prediction"], rtol=1e-6)
    prior = posterior.prior_predictive(2)["prior"]
    assert prior.data_vars.keys() == posterior.groups["posterior"].data_vars.keys()


def test_loo_rejects_too_few_draws():
    with pytest.raises(ValueError, match="at least 25, and there are 24"):
        sb.load(FORMAT_1).loo(draws=24)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_another_process_loads_the_same_predictions(tmp_path):
    posterior = fit_dated(method="laplace", draws=200, solver="kalman")
    arviz_stats.loo(posterior.idata)
    posterior.save(tmp_path / "a.nc")
    script = "import ssgp_bayes as sb; sb.load('a.nc').predict().to_dataframe().to_pickle('out')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    actual = pd.read_pickle(tmp_path / "out")
    pd.testing.assert_frame_equal(actual, posterior.predict().to_dataframe(), check_freq=False)
    assert str(actual.index.tz) == "Europe/Paris"
    loaded = sb.load(tmp_path / "a.nc")
    assert loaded.plan == posterior.plan
    xr.testing.assert_equal(loaded.idata, posterior.idata)
    with xr.open_datatree(tmp_path / "a.nc") as tree:
        assert_allclose(arviz_stats.loo(tree).elpd, posterior.loo().elpd)


@pytest.mark.slow
def test_load_requires_and_checks_user_code(tmp_path):
    def mean(t):
        return numpyro.sample("slope", dist.Normal()) * t

    kernel, t = Triangle(width=3.0) + sb.brownian_kernel(0.1), np.arange(24.0) + 5
    posterior = sb.fit(kernel, t, Y, noise=0.3, mean=mean, method="map", progress=False)
    posterior.save(path := tmp_path / "own.nc")
    sb.load(path).save(path)
    assert sb.load(path).summary().equals(posterior.summary())
    for code, remedy in [({}, "kernel="), ({"kernel": kernel}, "mean=")]:
        with pytest.raises(ValueError, match=remedy):
            sb.load(path, **code).predict()
    with pytest.raises(ValueError, match="Pass the one that was fitted"):
        sb.load(path, kernel=sb.matern12_kernel())
    assert sb.load(path, kernel=kernel, mean=mean).predict([40.0]).equals(posterior.predict([40.0]))


@pytest.mark.parametrize(
    "prior",
    [
        dist.Gamma(2.0, 3.0),
        dist.HalfCauchy(2.0),
        dist.LogUniform(0.1, 5.0),
        dist.LogNormal(np.zeros(2), 1.0),
        dist.TruncatedNormal(1.0, 2.0, low=0.0, high=4.0),
        dist.TransformedDistribution(dist.HalfNormal(2.0), dist.transforms.PowerTransform(2.0)),
    ],
)
def test_priors_round_trip_through_json(prior):
    decoded = encoding.decode_value(json.loads(json.dumps(encoding.encode_prior(prior))))
    assert_allclose(decoded.log_prob(1.7), prior.log_prob(1.7))


def test_failed_write_leaves_the_existing_file_unchanged(saved_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    posterior = sb.load(saved_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        posterior.save(saved_path)
    assert saved_path.read_bytes() == FORMAT_1.read_bytes()
    assert list(saved_path.parent.iterdir()) == [saved_path]


@pytest.mark.parametrize("length", [0, 100, -100])
def test_load_rejects_a_truncated_file(saved_path, length):
    saved_path.write_bytes(saved_path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        sb.load(saved_path)


def test_load_rejects_corrupted_newer_and_unrelated_files(saved_path):
    with h5netcdf.File(saved_path, "a") as file:
        attrs = file["ssgp_bayes"].attrs
        attrs["description"] = attrs["description"].replace('"Linear"', '"print"')
    with pytest.raises(ValueError, match="is damaged"):
        sb.load(saved_path)
    with h5netcdf.File(saved_path, "a") as file:
        file.attrs["ssgp_bayes_format"] = 99
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        sb.load(saved_path)
    xr.Dataset({"x": 1.0}).to_netcdf(saved_path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not one that Posterior\.save wrote"):
        sb.load(saved_path)
    with pytest.raises(FileNotFoundError):
        sb.load(saved_path.with_name("absent.nc"))


def test_selected_series_keeps_the_epoch_of_the_pooled_fit(tmp_path):
    """A nonstationary kernel depends on the epoch, which is the first date of all the series."""
    t, y = pd.date_range("2020-01-01", periods=24, tz="Europe/Paris"), np.sin(np.arange(24.0))
    kernel, labels = sb.matern12_kernel(1.0, 2.0), np.repeat(["early", "late"], 12)
    options = {"noise": 0.3, "mean": 0.0, "pooling": "complete", "progress": False}
    sb.fit(kernel, t, y, series=labels, **options).select("late").save(tmp_path / "late.nc")
    times = sb.load(tmp_path / "late.nc").fit_state.dataset.times
    assert times.values.tolist() == list(range(12, 24))
