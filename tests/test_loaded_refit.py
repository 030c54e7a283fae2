"""A loaded posterior is fitted again from its stored priors."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ssgp_bayes as sb
from ssgp_bayes.posterior.refit import refit_model

DATA = Path(__file__).parent / "data"
RNG = np.random.default_rng(0)
T = np.arange(32.0)
Y = np.sin(T / 5) + RNG.normal(size=32) * np.where(T < 28, 0.2, 2.0)
SERIES, OUTPUT = np.tile(["a", "b"], 16), np.tile([1, 1, 2, 2], 8)
KERNEL = sb.matern12_kernel(1.0, 20.0)
OPTIONS = {"method": "map", "progress": False}


def sample_trend(t):
    return numpyro.sample("rate", dist.Normal()) * t


def sample_kernel():
    return sb.matern12_kernel(numpyro.sample("size", dist.LogNormal()) ** 2, 20.0)


def test_loaded_backtest_refits_without_the_held_out_points(tmp_path):
    posterior = sb.fit(KERNEL, T, Y, noise=dist.LogNormal(), mean=0.0, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    actual = sb.load(tmp_path / "saved.nc").backtest(4, folds=1).scores["log_score"]["all"]

    signal = np.exp(-np.abs(T[:, None] - T) / 20)

    def compute_potential(z):
        covariance = signal[:28, :28] + np.exp(2 * z) * np.eye(28)
        return z**2 / 2 - stats.multivariate_normal(cov=covariance).logpdf(Y[:28])

    z = optimize.minimize_scalar(compute_potential, bounds=(-6, 2)).x
    total = signal + np.exp(2 * z) * np.eye(32)
    gain = np.linalg.solve(total[:28, :28], total[:28, 28:]).T
    sd = np.sqrt(np.diag(total[28:, 28:] - gain @ total[:28, 28:]))
    assert actual == pytest.approx(stats.norm(gain @ Y[:28], sd).logpdf(Y[28:]).mean(), rel=0.01)


def test_loaded_posterior_refits_with_the_stored_options(tmp_path):
    options = {"method": "laplace", "draws": 30, "seed": 7, "solver": "kalman", "progress": False}
    posterior = sb.fit(KERNEL, T, Y, noise=dist.LogNormal(), mean=0.0, **options)
    posterior.save(tmp_path / "saved.nc")
    actual, expected = (
        x.backtest(4, folds=1, refit=True).scores
        for x in (sb.load(tmp_path / "saved.nc"), posterior)
    )
    assert_allclose(actual, expected, rtol=1e-9)


CASES = {
    "ordered terms and covariates": {
        "kernel": sb.matern12_kernel(0.5) + sb.matern12_kernel(0.5),
        "covariates": {"x": 100 + T % 3},
    },
    "complete": {
        "kernel": sb.matern12_kernel(length_scale=20.0),
        "series": SERIES,
        "pooling": "complete",
        "noise": {"a": 0.5},
        "mean": T / 50,
    },
    "partial with outputs": {
        "series": SERIES,
        "pooling": "partial",
        "output": OUTPUT,
        "amplitude": 2.0,
        "mean": np.cos,
    },
    "none": {"series": SERIES, "pooling": "none"},
    "functions": {
        "kernel": sample_kernel,
        "mean": sample_trend,
        "priors": {"rate": dist.Normal(0.2, 0.01)},
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_a_refit_to_the_same_data_finds_the_same_mode(tmp_path, name):
    options = {"kernel": KERNEL} | CASES[name]
    posterior = sb.fit(t=T, y=Y, **options, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    code = {key: options[key] for key in ("kernel", "mean") if callable(options.get(key))}
    record = sb.load(tmp_path / "saved.nc", **code).fit_state
    refitted = refit_model(record, record.dataset).members
    for actual, expected in zip(refitted, posterior.collection.members, strict=True):
        assert actual.model.ordering == expected.model.ordering
        assert actual.draws.keys() == expected.draws.keys() != set()
        for site, values in expected.draws.items():
            assert_allclose(actual.draws[site], values, rtol=0.02, atol=2e-3, err_msg=site)
    if "kernel" in code:
        with pytest.raises(ValueError, match=r"kernel=\.\.\..*refit=False"):
            sb.load(tmp_path / "saved.nc", mean=sample_trend).backtest(4)


@pytest.mark.thorough
def test_a_file_from_the_release_refits_with_its_priors():
    posterior = sb.load(DATA / "posterior_format_2.nc")
    refitted = refit_model(posterior.fit_state, posterior.fit_state.dataset, method="map").members
    for actual, expected in zip(refitted, posterior.collection.members, strict=True):
        assert actual.draws.keys() == expected.draws.keys()
        assert_allclose(actual.model.covariate_center, expected.model.covariate_center)
        for site, prior in expected.model.priors.items():
            assert_allclose(actual.model.priors[site].log_prob(1.7), prior.log_prob(1.7))


@pytest.mark.thorough
def test_one_pooled_series_refits_unless_it_was_saved_alone(tmp_path):
    options = {"series": SERIES, "pooling": "complete", "mean": 0.0, **OPTIONS}
    posterior = sb.fit(KERNEL, T, Y, noise=dist.LogNormal(), **options).select("a")
    is_held_out = (SERIES == "a") & (T > 26)
    expected = sb.fit(
        KERNEL, T, np.where(is_held_out, np.nan, Y), noise=dist.LogNormal(), **options
    )
    errors = expected.predict(T[is_held_out], series="a")["mean"] - Y[is_held_out]
    actual = posterior.backtest(4, folds=1).scores["rmse"]["all"]
    assert actual == pytest.approx(np.sqrt(np.mean(errors.values**2)))
    posterior.save(tmp_path / "saved.nc")
    with pytest.raises(ValueError, match=r"one series of a pooled fit.*refit=False"):
        sb.load(tmp_path / "saved.nc").backtest(4)
