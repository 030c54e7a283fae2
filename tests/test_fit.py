"""Compare fit with quadrature, and check the posterior that it returns."""

import _thread
import logging
import signal
import threading

import arviz_base
import arviz_stats
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.inference.workers import WorkerPool

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(3)
T = np.sort(RNG.uniform(0, 10, 14))
Y = 2 + np.sin(T) + 0.2 * RNG.standard_normal(14)
PRIORS = {
    "variance": dist.LogNormal(0.0, 1.0),
    "length_scale": dist.LogNormal(0.5, 1.0),
    "noise": dist.HalfNormal(1.0),
    "mean": dist.Normal(0.0, 3.0),
}


def fit(kernel=None, t=T, y=Y, **options):
    kernel = sb.matern32_kernel() if kernel is None else kernel
    return sb.fit(kernel, t, y, **({"progress": False} | options))


def get_draws(posterior, name):
    return posterior.idata["posterior"][name].values


@pytest.fixture(scope="module")
def grid():
    """Each variable's values, and the posterior's weights, on a grid of the logarithms."""
    axes = np.linspace(-5, 5, 50), np.linspace(-4.5, 4.5, 50), np.linspace(-11, 1.2, 90)
    variance, length_scale, noise = (np.exp(x).ravel() for x in np.meshgrid(*axes, indexing="ij"))
    z = 3**0.5 * np.abs(T[:, None] - T) / length_scale[:, None, None]
    total = (
        variance[:, None, None] * (1 + z) * np.exp(-z) + 9 + noise[:, None, None] ** 2 * np.eye(14)
    )
    solved = np.linalg.solve(total, np.stack([Y, np.ones(14)], axis=1))
    log_weights = -(solved[..., 0] @ Y + np.linalg.slogdet(total)[1]) / 2 + np.log(noise)
    log_weights += stats.norm.logpdf(np.log(variance)) + stats.norm.logpdf(
        np.log(length_scale), 0.5
    )
    log_weights += stats.norm.logpdf(noise)
    weights = np.exp(log_weights - log_weights.max())
    values = {"variance": variance, "length_scale": length_scale, "noise": noise}
    values["mean"] = 9 * solved[..., 0].sum(axis=1)
    return values, weights / weights.sum(), {"mean": 9 - 81 * solved[..., 1].sum(axis=1)}


def compute_moments(grid, name):
    values, weights, conditional = grid
    mean = weights @ values[name]
    return mean, np.sqrt(weights @ ((values[name] - mean) ** 2 + conditional.get(name, 0)))


@pytest.fixture(scope="module", params=["smc", "nuts"])
def posterior(request):
    return fit(priors=PRIORS, draws=4000, method=request.param)


def test_sampler_matches_quadrature_on_a_skewed_posterior(posterior, grid):
    table = posterior.summary()
    assert stats.skew(get_draws(posterior, "variance").ravel()) > 2
    for name in PRIORS:
        mean, sd = compute_moments(grid, name)
        assert abs(table.loc[name, "mean"] - mean) < 3.5 * table.loc[name, "mcse_mean"], name
        assert abs(table.loc[name, "sd"] - sd) < 3.5 * table.loc[name, "mcse_sd"], name


def test_svi_matches_quadrature(grid):
    result = fit(priors=PRIORS, method="svi")
    for name in PRIORS:
        mean, sd = compute_moments(grid, name)
        assert abs(get_draws(result, name).mean() - mean) < 0.3 * sd, name
    assert "r_hat" not in result.summary()
    assert get_draws(result, "noise").shape == (1, 1000)


@pytest.mark.thorough
def test_map_and_laplace_are_centered_on_the_unconstrained_mode():
    def compute_log_posterior(z):
        variance, length_scale, noise = np.exp(z)
        signal = oracles.compute_matern(T[:, None], T, variance, length_scale, 1.5) + 9
        prior = stats.norm.logpdf([z[0], z[1] - 0.5, noise]).sum() + z[2]
        return (
            oracles.compute_log_density(signal, oracles.GaussianData(T, Y, noise, 0.0, 0.0)) + prior
        )

    def compute_derivative(z, direction):
        return oracles.estimate_derivative(lambda h: compute_log_posterior(z + h * direction))

    names, result = list(PRIORS)[:3], fit(priors=PRIORS, method="map")
    mode = np.log([get_draws(result, name).item() for name in names])
    assert_allclose([compute_derivative(mode, e) for e in np.eye(3)], 0, atol=1e-3)
    assert list(result.summary().index) == list(PRIORS)

    hessian = [
        [
            oracles.estimate_derivative(lambda h, a=a, b=b: compute_derivative(mode + h * a, b))
            for a in np.eye(3)
        ]
        for b in np.eye(3)
    ]
    result = fit(priors=PRIORS, method="laplace", draws=8000)
    z = np.log([get_draws(result, name).ravel() for name in names])
    whitened = np.linalg.cholesky(-np.array(hessian)).T @ (z - mode[:, None])
    assert_allclose(whitened @ whitened.T / 8000, np.eye(3), atol=0.06)


def test_posterior_has_groups_median_kernel_summary_and_plan(posterior):
    assert set(posterior.idata.children) == {
        "posterior",
        "sample_stats",
        "observed_data",
        "log_likelihood",
    }
    assert_array_equal(posterior.idata["observed_data"]["y"], Y)
    medians = {path: np.median(get_draws(posterior, path)) for path in ("variance", "length_scale")}
    assert sb.kernel_parameters(posterior.kernel) == medians
    table = posterior.summary(ci_prob=0.5)
    assert_allclose(
        table.loc["noise", "eti50_ub"], np.quantile(get_draws(posterior, "noise"), 0.75)
    )
    method = posterior.fit_state.options.method
    for text in ["kalman", "state size 2", "HalfNormal(1)", "marginalized", method.upper()]:
        assert text in str(posterior.plan)
    assert "length_scale" in repr(posterior)


def test_arviz_works_on_idata(posterior, tmp_path):
    idata = posterior.idata
    assert arviz_stats.rhat(idata)["noise"] < 1.01
    assert list(arviz_stats.summary(idata).index) == list(PRIORS)
    assert arviz_base.extract(idata).sizes["sample"] == 16000
    expected = {"smc": {"log_evidence", "lp"}, "nuts": {"energy", "diverging", "tree_depth", "lp"}}
    assert expected[posterior.fit_state.options.method] <= set(idata["sample_stats"].data_vars)
    idata.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "draws.nc", engine="h5netcdf") as loaded:
        assert_array_equal(loaded["posterior"]["noise"], get_draws(posterior, "noise"))


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["smc", "nuts", "laplace", "map"])
def test_plot_diagnostics_keeps_names_as_text(method):
    name = r"$\nonsense$ <b>"
    result = fit(sb.matern32_kernel(name=name), method=method)
    figure = result.plot_diagnostics()
    figure.canvas.draw()
    labels = {
        text
        for axes in figure.axes
        for text in (axes.get_xlabel(), axes.get_ylabel(), axes.get_title("left"))
    }
    plt.close(figure)
    assert f"{name}.variance" in labels
    assert "<b>" not in result.summary()._repr_html_()


def test_fit_is_invariant_to_dates_row_order_missing_rows_and_units():
    seconds = np.round(T * 86400)
    reference = fit(t=seconds / 86400, method="laplace")
    order = np.random.default_rng(0).permutation(15)
    dates = pd.Timestamp("2020-03-01", tz="Europe/Paris") + pd.to_timedelta([*seconds, 5], "s")
    y = pd.Series(np.append(1 + 1e-5 * Y, np.nan), dates).iloc[order]
    shuffled = fit(t=y.index, y=y, method="laplace")
    assert_allclose(
        get_draws(shuffled, "length_scale"), get_draws(reference, "length_scale"), rtol=1e-3
    )
    assert_allclose(
        get_draws(shuffled, "variance") * 1e10, get_draws(reference, "variance"), rtol=1e-3
    )
    assert_allclose(
        (get_draws(shuffled, "mean") - 1) * 1e5, get_draws(reference, "mean"), atol=1e-2
    )
    assert_array_equal(shuffled.idata["observed_data"]["y"], y.dropna())
    assert "1 missing" in str(shuffled.plan)
    assert "1.0000" in str(shuffled.summary()), "a narrow interval needs its digits"


def test_second_fit_compiles_nothing_and_a_seed_is_reproducible(caplog):
    first = fit(seed=1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        other = fit(t=3 * T[:-1] + 5, y=10 * Y[:-1], seed=2)
        again = fit(seed=1)
    assert not [record.message for record in caplog.records if "Compiling" in record.message]
    assert_array_equal(get_draws(first, "noise"), get_draws(again, "noise"))
    assert np.median(get_draws(other, "noise")) > 5 * np.median(get_draws(first, "noise"))


@pytest.mark.thorough
@pytest.mark.parametrize("solver", ["dense", "dynamax"])
def test_every_solver_finds_the_same_mode(solver):
    options = {"method": "map", "y_error": np.linspace(0.05, 0.2, 14)}
    result = fit(solver=solver, **options)
    assert result.plan.solver == solver
    assert_allclose(result.summary()["mean"], fit(**options).summary()["mean"], rtol=1e-4)


def test_numbers_are_fixed_and_omitted_parameters_are_inferred():
    kernel = sb.matern32_kernel(length_scale=2.0) * sb.matern12_kernel(length_scale=5.0)
    result = fit(
        kernel,
        noise=0.2,
        mean=2.0,
        priors={"kernel1.length_scale": PRIORS["variance"]},
        method="map",
    )
    assert list(result.summary().index) == ["kernel1.variance", "kernel1.length_scale"]
    assert list(result.plan.fixed) == ["kernel2.variance", "kernel2.length_scale", "noise", "mean"]
    assert "held" in result.plan.fixed["kernel2.variance"]


def test_marginalized_mean_has_its_exact_posterior():
    result = fit(sb.matern32_kernel(1.0, 2.0), noise=0.2, mean=PRIORS["mean"])
    weights = np.linalg.solve(
        oracles.compute_matern(T[:, None], T, 1, 2, 1.5) + 0.04 * np.eye(14), np.ones(14)
    )
    variance = 1 / (1 / 9 + weights.sum())
    standardized = (get_draws(result, "mean").ravel() - variance * weights @ Y) / variance**0.5
    assert stats.kstest(standardized, "norm").pvalue > 0.01
    assert fit(sb.matern32_kernel(1.0, 2.0), noise=0.2, mean=0.0).summary().empty


def test_function_sites_and_derived_parameters_are_in_the_posterior():
    def kernel():
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 1.0))
        return sb.matern32_kernel(0.5, scale) + sb.matern12_kernel(jnp.square(0.1), 3 * scale)

    def mean(t):
        return 2 + numpyro.sample("slope", dist.Normal(0.0, 1.0)) * t

    result = fit(
        kernel,
        T[::-1],
        (Y + 7 * T)[::-1],
        mean=mean,
        priors={"slope": dist.Normal(0.0, 50.0)},
        method="laplace",
    )
    assert list(result.summary().index) == [
        "scale",
        "kernel1.length_scale",
        "kernel2.length_scale",
        "noise",
        "slope",
    ]
    assert_allclose(get_draws(result, "kernel2.length_scale"), 3 * get_draws(result, "scale"))
    assert abs(get_draws(result, "slope").mean() - 7) < 0.1
    assert sb.kernel_parameters(result.kernel)["kernel1"]["length_scale"] == np.median(
        get_draws(result, "scale")
    )


def test_a_function_that_changed_is_not_served_from_the_cache():
    level = [0.0]

    def mean(t):
        return level[0] + numpyro.sample("offset", dist.Normal(0.0, 100.0))

    first = fit(mean=mean, method="map")
    level[0] = 10.0
    assert get_draws(first, "offset") - get_draws(
        fit(mean=mean, method="map"), "offset"
    ) == pytest.approx(10, abs=0.01)


def test_ard_finds_the_relevant_dimension():
    x = np.random.default_rng(4).uniform(0, 6, (60, 2))
    y = np.sin(x[:, 0]) + 0.05 * np.random.default_rng(5).standard_normal(60)
    kernel = sb.rbf_kernel(length_scale=dist.LogNormal(np.ones(2), 2.0))
    result = fit(kernel, x, y, method="laplace")
    short, long = sb.kernel_parameters(result.kernel)["length_scale"]
    assert long > 10 * short
    assert get_draws(result, "length_scale").shape == (1, 1000, 2)


def test_low_draw_count_emits_a_warning():
    with pytest.warns(sb.ConvergenceWarning, match="effective sample size"):
        result = fit(chains=1, draws=30)
    assert "effective sample size" in str(result.plan)


@pytest.mark.thorough
def test_modes_of_a_mean_function_have_equal_weights():
    def mean(t):
        return numpyro.sample("root", dist.Normal(0.0, 5.0)) ** 2

    options = {"kernel": sb.matern32_kernel(0.3, 2.0), "y": Y + 20, "noise": 0.2, "mean": mean}
    result = fit(**options)
    assert_allclose((get_draws(result, "root") > 0).mean(axis=1), 0.5, atol=0.02)
    assert "several modes" in result.diagnose()[0]


@pytest.mark.parametrize("method", ["smc", "nuts"])
def test_progress_shows_and_ctrl_c_stops_every_thread(method, monkeypatch, capsys):
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    begin = WorkerPool.begin_stage

    def interrupt_sampling(self, stage, total):
        begin(self, stage, total)
        if stage == "sampling":
            threading.Timer(0.2, _thread.interrupt_main).start()

    with monkeypatch.context() as patch:
        patch.setattr(WorkerPool, "begin_stage", interrupt_sampling)
        with pytest.raises(KeyboardInterrupt):
            fit(method=method, draws=10**6, progress=True)
    assert "sampling" in capsys.readouterr().err
    for thread in [item for item in threading.enumerate() if item.name.startswith("ssgp_bayes_")]:
        thread.join(60)
        assert not thread.is_alive()
    assert get_draws(fit(), "noise").shape == (4, 1000)
