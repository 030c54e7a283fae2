"""``update`` and ``estimate_effect``, against single fits and dense formulas."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb

KERNEL = sb.matern32_kernel(dist.LogNormal(0.0, 1.0), dist.LogNormal(2.0, 0.7))
OPTIONS = {"noise": dist.LogNormal(-1.0, 1.0), "mean": dist.Normal(0.0, 3.0), "progress": False}
RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 250, 250))
X = RNG.standard_normal(250)
Y = np.sin(T / 6) + RNG.normal(0, 0.3, 250)


def assert_same_posterior(actual, expected):
    first, second = (x.summary().query("sd > 0") for x in (actual, expected))
    for statistic in ("mean", "sd"):
        errors = np.hypot(first[f"mcse_{statistic}"], second[f"mcse_{statistic}"])
        assert (np.abs(first[statistic] - second[statistic]) <= 4.5 * errors).all(), (first, second)
    assert actual.plan.observed == expected.plan.observed
    assert_allclose(actual.log_evidence, expected.log_evidence, atol=0.15)


@pytest.fixture(scope="module")
def posterior():
    return sb.fit(KERNEL, T[:200], Y[:200], **OPTIONS)


@pytest.mark.slow
def test_fifty_updates_with_a_level_shift_match_one_fit(posterior):
    y, before = Y + 6.0 * (np.arange(250) >= 225), posterior.summary()
    updated, is_reweighted = posterior, []
    for row in range(200, 250):
        updated = updated.update(T[row], y[row])
        is_reweighted.append("reweighted" in updated.plan.method)
    assert not is_reweighted[25]
    assert np.mean(is_reweighted) > 0.8
    assert_same_posterior(updated, sb.fit(KERNEL, T, y, **OPTIONS))
    assert posterior.summary().equals(before)
    assert posterior.plan.observed == 200


@pytest.mark.slow
def test_late_rows_after_loading_match_one_fit(posterior, tmp_path):
    posterior.save(tmp_path / "first.nc")
    updated = sb.load(tmp_path / "first.nc").update(T[215:205:-1], Y[215:205:-1])
    updated = updated.update(T[200:206], Y[200:206]).update(T[216:220], Y[216:220])
    assert "reweighted for 20 further" in updated.plan.method
    assert_same_posterior(updated, sb.fit(KERNEL, T[:220], Y[:220], **OPTIONS))
    # The loaded copy has no filter states, so it filters all of the rows.
    updated.save(tmp_path / "second.nc")
    assert updated.collection.members[0].checkpoint is not None
    forecasts = (x.predict(horizon=5) for x in (updated, sb.load(tmp_path / "second.nc")))
    assert_allclose(*(x.to_dataarray() for x in forecasts), rtol=1e-9)


def build_case(name):
    """Return the arguments of ``fit``, and those of them that ``update`` takes by row."""
    options, y, kernel = dict(OPTIONS), Y, KERNEL
    if name == "counts":
        exposure = 2 + np.cos(T)
        y = np.random.default_rng(1).poisson(exposure * np.exp(1 + np.sin(T / 6)))
        return kernel, y, options | {"noise": None}, {"exposure": exposure}
    if name == "covariates":
        options["priors"] = {"coefficients": dist.Normal(0.0, 1.0)}
        kernel = kernel + sb.cosine_kernel(1.0, 11.0)
        return kernel, y + X, options, {"covariates": pd.DataFrame({"x": X}), "y_error": 0.1 * X**2}
    if name == "outputs":
        options["amplitude"] = dist.LogNormal(0.0, 1.0)
        return kernel, y, options, {"output": np.resize(["a", "b"], 250)}
    if name == "row_mean":
        return kernel, np.exp(y), {**options, "transform": "log"}, {"mean": 0.01 * X}
    if name == "dense":
        return kernel, y, options | {"solver": "dense", "draws": 500}, {}
    if name == "function":
        options["mean"] = lambda t: numpyro.sample("slope", dist.Normal(0.0, 0.01)) * t
        return kernel, y, options, {}
    return kernel, y, options | {"pooling": name}, {"series": np.resize(["a", "b"], 250)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["counts", "covariates", "outputs", "row_mean", "dense", "function", "complete", "none"]
)
def test_reweighting_matches_one_fit(name):
    kernel, y, options, columns = build_case(name)

    def fit_rows(rows):
        arguments = options | {key: x[rows] for key, x in columns.items()}
        if name == "counts":
            arguments["likelihood"] = sb.poisson_likelihood(exposure=arguments.pop("exposure"))
        return sb.fit(kernel, T[rows], y[rows], **arguments)

    updated = fit_rows(slice(114))
    for rows in (slice(114, 117), slice(117, 120)):
        updated = updated.update(T[rows], y[rows], **{key: x[rows] for key, x in columns.items()})
    assert "reweighted" in updated.plan.method
    expected = fit_rows(slice(120))
    assert_same_posterior(updated, expected)
    arguments = {"covariates": {"x": [1.0]}} if name == "covariates" else {}
    t_new = None if name == "row_mean" else [T[120]]
    actual, expected = (x.predict(t_new, draws=400, **arguments) for x in (updated, expected))
    assert_allclose(actual["upper"], expected["upper"], rtol=0.03, atol=0.03)


@pytest.mark.thorough
@pytest.mark.compile_bound
@pytest.mark.parametrize("pooling", ["complete", "partial", "none"])
def test_new_series_after_loading(pooling, tmp_path):
    dates, series = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(T[:90], "D"),
        np.repeat(list("abc"), 30),
    )
    y, options = (
        Y[:90] + 50 * (series == "c"),
        {"pooling": pooling, "method": "map", "progress": False},
    )
    kernel = sb.matern32_kernel(dist.LogNormal(0.0, 1.0), 8.0)
    options["noise"] = 0.3
    sb.fit(kernel, dates[:60], y[:60], series=series[:60], **options).save(tmp_path / "panel.nc")
    updated = sb.load(tmp_path / "panel.nc").update(dates[60:], y[60:], series="c")
    expected = sb.fit(kernel, dates, y, series=series, **options)
    assert_allclose(
        updated.predict(series="c")["mean"], expected.predict(series="c")["mean"], atol=0.01
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t": T[199:201], "y": Y[199:201]}, "repeat an observation of the fit at row 0"),
        ({"t": pd.to_datetime(["2020-01-01"])}, "same form"),
        ({"y": [1.0, 2.0]}, "2 values"),
        ({"y": [np.inf]}, "infinite"),
        ({"covariates": [1.0]}, "Omit covariates"),
        ({"series": "a"}, "Omit series"),
        ({"exposure": 2.0}, "Omit exposure"),
    ],
)
@pytest.mark.slow
def test_invalid_rows_name_the_cause(posterior, arguments, message):
    with pytest.raises(ValueError, match=message):
        posterior.update(**{"t": [300.0], "y": [0.0]} | arguments)


def test_users_own_model_cannot_be_updated():
    def model():
        sb.gp_factor("y", KERNEL, T[:20], Y[:20], noise=0.3)

    draws = {"variance": np.ones((4, 200)), "length_scale": np.ones((4, 200))}
    with pytest.raises(ValueError, match="Fit again"):
        sb.from_draws(draws, model).update([300.0], [0.0])


def test_effect_matches_the_dense_distribution():
    options = {"noise": 0.3, "mean": 5.0, "progress": False}
    fitted = sb.fit(sb.matern32_kernel(1.0, 8.0), T[:50], 5 + Y[:50], **options)
    y = np.where(np.arange(20) == 3, np.nan, 7 + Y[50:70])
    effect = fitted.estimate_effect(T[50:70][::-1], y[::-1], draws=2000)
    t = np.delete(T[:70], 53)
    joint = oracles.compute_matern(t[:, None], t, 1.0, 8.0, 1.5) + 0.09 * np.eye(69)
    gain = np.linalg.solve(joint[:50, :50], joint[:50, 50:]).T
    mean, covariance = y[~np.isnan(y)] - 5 - gain @ Y[:50], joint[50:, 50:] - gain @ joint[:50, 50:]
    summary, sd = effect.summary(), np.sqrt(covariance.sum())
    assert_allclose(summary.loc["cumulative", ["mean", "sd"]], [mean.sum(), sd], atol=0.08 * sd)
    assert_allclose(summary.loc["cumulative", "upper"], mean.sum() + 1.96 * sd, atol=0.2 * sd)
    assert_allclose(19 * summary.loc["average"], summary.loc["cumulative"])
    assert_allclose(summary.loc["relative", "mean"], mean.sum() / (np.nansum(y) - mean.sum()), 0.1)
    assert_allclose(effect.pointwise["mean"], mean, atol=0.1)
    assert np.array_equal(effect.pointwise["time"], t[50:])
    assert len(effect.plot().axes) == 3


@pytest.mark.thorough
@pytest.mark.compile_bound
def test_effect_on_counts_in_one_series_of_a_zoned_panel():
    dates = pd.date_range("2020-01-01", periods=60, tz="Asia/Tokyo")
    rng, exposure = np.random.default_rng(0), np.linspace(5, 10, 60)
    y = rng.poisson(exposure * np.exp(0.3 * X[:60]) * np.where(np.arange(60) < 50, 10, 15))
    fitted = sb.fit(
        sb.matern12_kernel(1e-4, 5.0),
        dates[:50],
        y[:50],
        covariates={"x": X[:50]},
        likelihood=sb.poisson_likelihood(exposure=exposure[:50]),
        series=np.arange(50) % 2,
        pooling="none",
        progress=False,
    )
    columns = {"covariates": {"x": X[50:60]}, "exposure": exposure[50:], "series": 1}
    effect = fitted.estimate_effect(dates[50:], y[50:], draws=200, **columns)
    assert_allclose(effect.summary().loc["relative", "mean"], 0.5, atol=0.15)
    assert effect.pointwise.indexes["time"].equals(dates[50:])
