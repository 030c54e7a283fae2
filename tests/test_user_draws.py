"""from_numpyro, for a dynamax model and for several series."""

import arviz as az
import jax
import jax.numpy as jnp
import lgssm_oracles
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import autoguide
from panel_oracles import DenseSeriesOracle, simulate_table

import ssgp_bayes as sb

pytestmark = [pytest.mark.slow, pytest.mark.compile_bound]

PRIOR = dist.LogNormal(0.0, 0.3)
T_NEW = np.array([16.0, 3.3])


def build_posterior(model, *arguments, draws):
    """Return arbitrary draws, since each is checked against an oracle."""
    guide = autoguide.AutoNormal(model)
    with numpyro.handlers.seed(rng_seed=0), numpyro.handlers.trace() as sites:
        guide(*arguments)
    params = {name: site["value"] for name, site in sites.items() if site["type"] == "param"}
    return sb.from_numpyro((guide, params), arguments, draws=draws, progress=False)


def build_sensor_params(memory):
    params = lgssm_oracles.sample_model(0, 1, 2, diagonal=True)[0]
    params = lgssm_oracles.replace_parameters(
        params,
        "dynamics",
        weights=memory * jnp.eye(1),
        cov=np.eye(1),
        bias=np.zeros(1),
        input_weights=np.zeros((1, 0)),
    )
    return lgssm_oracles.replace_parameters(
        params,
        "emissions",
        weights=np.ones((2, 1)),
        cov=np.ones(2),
        bias=np.zeros(2),
        input_weights=np.zeros((2, 0)),
    )


def sensor_model(y):
    sb.lgssm_factor("y", build_sensor_params(numpyro.sample("memory", dist.Uniform(-1, 1))), y)


def simulate_readings():
    rng, x = np.random.default_rng(0), np.zeros(150)
    for t in range(1, len(x)):
        x[t] = 0.7 * x[t - 1] + rng.normal()
    return np.where(rng.random((150, 2)) < 0.2, np.nan, x[:, None] + rng.normal(size=(150, 2)))


@pytest.mark.thorough
def test_a_dynamax_model_gets_its_summary_findings_scores_and_file(tmp_path):
    y = simulate_readings()
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(sensor_model), num_warmup=200, num_samples=2000, progress_bar=False
    )
    mcmc.run(jax.random.key(0), y)
    posterior = sb.from_numpyro(mcmc, (y,), progress=False)
    assert posterior.summary().loc["memory", "mean"] == pytest.approx(0.7, abs=0.15)
    assert posterior.diagnose() == []

    steps = np.flatnonzero(~np.isnan(y).all(axis=1))
    stored = posterior.idata["log_likelihood"]["y"]
    assert_allclose(stored["time"], steps)
    params = jax.tree.map(np.asarray, build_sensor_params(float(mcmc.get_samples()["memory"][7])))
    expected = lgssm_oracles.DenseSystemOracle(params, y, np.zeros((len(y), 0))).leave_one_out()[0]
    assert_allclose(stored[0, 7], expected[steps], atol=1e-9)
    score = posterior.loo()
    assert score.elpd == pytest.approx(az.loo(posterior.idata).elpd)
    assert_allclose(posterior.idata["observed_data"]["y"], y[steps])

    posterior.save(tmp_path / "saved.nc")
    assert sb.load(tmp_path / "saved.nc").summary().equals(posterior.summary())
    loaded = sb.load(tmp_path / "saved.nc", model=sensor_model, model_args=(y,))
    assert loaded.loo().elpd == score.elpd
    for question in (posterior.components, posterior.posterior_predictive):
        with pytest.raises(ValueError, match="of a dynamax model"):
            question()


def test_dynamax_model_misspecification_is_reported():
    y = simulate_readings()
    y[:, 1] += 2.5 * (-1) ** np.arange(len(y))
    y[40, 0] = 30.0
    structure, outliers = build_posterior(sensor_model, y, draws=16).diagnose()
    assert "are autocorrelated" in structure
    assert "emission 0 of step 40" in outliers


def expected_means(rows, lengths, star):
    trees = [("matern", {"variance": 1.3, "length_scale": x, "nu": 1.5}) for x in lengths]
    series_rows = rows[rows.star == star]
    return [
        DenseSeriesOracle(series_rows, {"g": 0.3}, {"g": 1.0}, {"g": (0.5, 0.0)}, x).predict(
            T_NEW, "g"
        )[0]
        for x in trees
    ]


def test_labeled_series_have_per_series_parameters(tmp_path):
    rows = simulate_table({"b": 25, "a": 9})

    def model():
        kernel = sb.matern32_kernel(1.3, numpyro.sample("length", PRIOR.expand([2]).to_event()))
        sb.gp_factor("y", kernel, rows.t, rows.y, 0.3, rows.error, 0.5, series=rows.star)

    posterior = build_posterior(model, draws=3)
    actual, lengths = (
        posterior.predict(T_NEW)["mean"],
        posterior.groups["posterior"]["length"].values[0],
    )
    for i, star in enumerate("ba"):
        expected = np.mean(expected_means(rows, lengths[:, i], star), axis=0)
        assert_allclose(actual.sel(series=star), expected, atol=1e-8)
    assert posterior.select("a").kernel.length_scale == np.median(lengths[:, 1])
    posterior.save(tmp_path / "saved.nc")
    assert sb.load(tmp_path / "saved.nc", model=model).predict(T_NEW)["mean"].equals(actual)


def test_a_plate_becomes_numbered_series():
    one = simulate_table({0: 20})
    rows = pd.concat([one, one.assign(star=1, y=-one.y, error=2 * one.error)])
    y, errors = (rows[name].to_numpy().reshape(2, -1) for name in ("y", "error"))

    def model():
        with numpyro.plate("stars", 2):
            sb.gp_factor("y", sb.matern32_kernel(1.3, PRIOR), one.t.to_numpy(), y, 0.3, errors, 0.5)

    posterior = build_posterior(model, draws=3)
    lengths = posterior.groups["posterior"]["length_scale"].values[0]
    expected = np.mean(expected_means(rows, lengths[:, 1], 1), axis=0)
    assert_allclose(posterior.predict(T_NEW, series=1)["mean"], expected, atol=1e-8)
    assert_allclose(posterior.groups["observed_data"]["y"], rows.y.dropna())
