"""Many series, each fitted independently."""

import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from panel_oracles import TREE, DenseSeriesOracle, simulate_table

import ssgp_bayes as sb
from ssgp_bayes.inference import independent

pytestmark = pytest.mark.compile_bound

KERNEL = oracles.to_kernel(TREE)
ROWS = simulate_table({"a": 30, "../b": 20, "empty": 8, "timeless": 9, "c": 25})
ROWS.loc[ROWS.star == "empty", "y"] = np.nan
ROWS.loc[ROWS.index[ROWS.star == "timeless"][2], "t"] = np.nan
VALID_ROWS = ROWS[ROWS.star.isin(["a", "../b", "c"])]
T_NEW = np.array([16.0, 3.3])


def fit(rows, **options):
    options = {"y_error": rows.error, "method": "map", "progress": False} | options
    return sb.fit(KERNEL, rows.t, rows.y, series=rows.star, pooling="none", **options)


@pytest.mark.thorough
def test_failed_series_are_reported_and_the_rest_match_single_fits(tmp_path):
    with pytest.warns(sb.ConvergenceWarning, match="2 series could not be fitted"):
        posterior = fit(ROWS, noise={"c": 0.25}, mean={"c": dist.Normal(1.0, 2.0)})
    assert "all are NaN" in posterior.plan.failed["empty"]
    assert "t is missing (NaN) at row 2" in posterior.plan.failed["timeless"]
    assert "could not be fitted" in posterior.diagnose()[0]
    noise = posterior.groups["posterior"]["noise"]
    assert noise["series"].values.tolist() == ["a", "../b", "c"]
    assert noise.sel(series="c").isnull()
    assert "noise[../b]" in repr(posterior)

    rows = ROWS[ROWS.star == "a"]
    single_fit = sb.fit(KERNEL, rows.t, rows.y, y_error=rows.error, method="map", progress=False)
    np.testing.assert_allclose(
        noise.sel(series="a"), single_fit.groups["posterior"]["noise"], rtol=1e-3
    )
    assert posterior.select("a").plan.priors == single_fit.plan.priors
    oracle = DenseSeriesOracle(ROWS[ROWS.star == "c"], {"g": 0.25}, {"g": 1.0}, {"g": (1.0, 2.0)})
    actual = posterior.predict(T_NEW)
    np.testing.assert_allclose(
        actual["mean"].sel(series="c"), oracle.predict(T_NEW, "g")[0], atol=1e-8
    )

    posterior.save(tmp_path / "saved.nc")
    loaded = sb.load(tmp_path / "saved.nc")
    assert loaded.predict(T_NEW).equals(actual)
    assert loaded.plan == posterior.plan
    assert loaded.select("c").plan == posterior.select("c").plan


@pytest.mark.thorough
def test_resumed_run_refits_only_changed_series(tmp_path, monkeypatch):
    fitted, fit_jointly, directory = [], independent.fit_jointly, tmp_path / "results"

    def record_fit(bound_model, options):
        if len(fitted) == 2 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt
        fitted.append(len(bound_model.dataset.y))
        return fit_jointly(bound_model, options)

    interrupted = []
    options = {"method": "laplace", "draws": 50, "noise": dist.LogNormal(-1.0, 0.1)}
    uninterrupted = fit(VALID_ROWS, **options)
    monkeypatch.setattr(independent, "fit_jointly", record_fit)
    with pytest.raises(KeyboardInterrupt):
        fit(VALID_ROWS, folder=directory, **options)
    resumed = fit(VALID_ROWS, folder=directory, **options)
    assert fitted == [20, 25, 30]
    assert list(tmp_path.iterdir()) == [directory]
    assert (
        resumed.groups["posterior"]
        .to_dataset()
        .equals(uninterrupted.groups["posterior"].to_dataset())
    )
    assert resumed.predict(T_NEW).equals(uninterrupted.predict(T_NEW))
    noise = uninterrupted.groups["posterior"]["noise"].values[0]
    assert np.abs(np.corrcoef(noise.T) - np.eye(3)).max() < 0.6

    fitted.clear()
    next(directory.glob("a-*.nc")).write_bytes(b"cut short")
    fit(VALID_ROWS.assign(y=VALID_ROWS.y + (VALID_ROWS.star == "c")), folder=directory, **options)
    assert fitted == [25, 30]
    fit(VALID_ROWS, folder=directory, **options | {"noise": dist.LogNormal(-1.0, 0.1000001)})
    assert fitted == [25, 30, 20, 25, 30]


def test_an_error_that_every_series_has_is_raised():
    with pytest.raises(ValueError, match="not a known path"):
        fit(VALID_ROWS, priors={"lengthscale": dist.LogNormal()})
    with pytest.raises(ValueError, match="y_error has 3 values"):
        fit(VALID_ROWS, y_error=np.ones(3))
    with pytest.raises(ValueError, match="labels of both series and output"):
        fit(VALID_ROWS, output=VALID_ROWS.star, noise={"a": 0.1})
