"""fit_numpyro and from_draws, with computed times, plates and latent functions."""

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from numpyro.infer.util import initialize_model
from scipy import special, stats

import ssgp_bayes as sb

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 20, 40))
Y = np.sin(T) + 0.3 * RNG.standard_normal(40)
T_NEW, PRIOR = np.array([21.0, 3.3]), dist.LogNormal(0.0, 1.0)
SCALES = RNG.lognormal(0.5, 0.2, (2, 300))


def compute_covariance(s, t, length_scale=1.5):
    return oracles.compute_matern(s[:, None], t, 1.0, length_scale, 1.5)


def compute_conditional(t, y, t_new, length_scale=1.5, noise=0.3):
    cross = compute_covariance(t, t_new, length_scale)
    covariance = compute_covariance(t, t, length_scale) + noise**2 * np.eye(len(t))
    weights = np.linalg.solve(covariance, cross)
    return y @ weights, 1 - (cross * weights).sum(axis=0)


def assert_is_mixture(result, conditionals, tolerance=1e-8):
    means, variances = np.swapaxes(conditionals, 0, 1)
    assert_allclose(result["mean"], means.mean(axis=0), atol=tolerance)
    assert_allclose(result["sd"] ** 2, variances.mean(axis=0) + means.var(axis=0), atol=tolerance)


def scale_model(t, y=None):
    kernel = sb.matern32_kernel(1.0, PRIOR)
    sb.gp_factor("y", kernel, t, y, noise=0.3)


@pytest.mark.parametrize("method", ["auto", pytest.param("nuts", marks=pytest.mark.thorough)])
def test_copy_of_a_fit_model_gives_the_same_posterior(method):
    kernel, options = sb.matern32_kernel(PRIOR, PRIOR), {"noise": PRIOR, "mean": dist.Normal()}
    actual = sb.fit_numpyro(
        lambda t, y: sb.gp_factor("y", kernel, t, y, **options),
        (T, Y),
        method=method,
        progress=False,
    )
    expected = sb.fit(kernel, T, Y, progress=False, **options)
    assert actual.plan.method.startswith("SMC" if method == "auto" else "NUTS")
    for name, values in expected.groups["posterior"].data_vars.items():
        transform = np.asarray if name == "mean" else np.log
        draws, values = transform(actual.groups["posterior"][name].values), transform(values.values)
        assert abs(draws.mean() - values.mean()) < 0.1 * values.std()
        assert_allclose(draws.std(), values.std(), rtol=0.1)
    assert_allclose(actual.log_evidence, expected.log_evidence, atol=0.06)
    assert sb.from_draws(actual.groups, scale_model, (T[:6], Y[:6])).log_evidence is None
    assert_allclose(actual.predict(T_NEW)["mean"], expected.predict(T_NEW)["mean"], atol=0.02)


def lag_model(first_t, second_t, y):
    lag = numpyro.sample("lag", dist.Uniform(-10.0, 10.0))
    t = jnp.concatenate([first_t, second_t - lag])
    sb.gp_factor("y", sb.matern32_kernel(1.0, 1.5), t, y, noise=0.3)


LAG_DATA = T[::2], T[1::2] + 2.0, np.append(Y[::2], Y[1::2])


def shift_times(lag):
    return np.append(LAG_DATA[0], LAG_DATA[1] - lag)


@pytest.mark.parametrize("method", ["auto", pytest.param("nuts", marks=pytest.mark.thorough)])
def test_modes_of_a_lag_are_weighted_as_by_quadrature(method):
    y = LAG_DATA[2]
    posterior = sb.fit_numpyro(lag_model, LAG_DATA, method=method, progress=False)
    lags, step = np.linspace(-10, 10, 2001, retstep=True)
    covariances = (compute_covariance(t, t) + 0.09 * np.eye(40) for t in map(shift_times, lags))
    log_joint = np.array([stats.multivariate_normal(cov=x).logpdf(y) for x in covariances])
    expected_cdf = special.softmax(log_joint).cumsum()
    assert 0.05 < np.interp([-1.0, 5.0], lags, expected_cdf) @ [-1, 1] < 0.95
    draws = np.sort(posterior.groups["posterior"]["lag"].values.ravel())
    assert_allclose(np.searchsorted(draws, lags) / len(draws), expected_cdf, atol=0.04)
    assert_allclose(posterior.log_evidence, special.logsumexp(log_joint, b=step / 20), atol=0.05)
    assert "modes" in posterior.plan.findings[0]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # The draws are arbitrary.
def test_predictions_use_the_times_of_each_draw(tmp_path):
    lags, y = RNG.normal(2.0, 0.5, (2, 300)), LAG_DATA[2]
    sb.from_draws({"lag": lags}, lag_model, LAG_DATA, progress=False).save(tmp_path / "lag.nc")
    posterior = sb.load(tmp_path / "lag.nc", model=lag_model, model_args=LAG_DATA)
    times = list(map(shift_times, lags.ravel()))
    assert_is_mixture(posterior.predict(T_NEW), [compute_conditional(t, y, T_NEW) for t in times])
    assert_is_mixture(posterior.predict(), [compute_conditional(t, y, t) for t in times])
    t, others = times[5], np.arange(40) != 30
    mean, variance = compute_conditional(t[others], y[others], t[~others])
    expected = stats.norm.logpdf(y[30], mean, np.sqrt(variance + 0.09))
    assert_allclose(posterior.idata["log_likelihood"]["y"][0, 5, 30], expected[0])
    assert np.isfinite(posterior.residuals()["innovation"]).all()
    assert_allclose(
        posterior.prior_predictive(draws=300)["prior_predictive"]["y"].std(), 1.04, 0.05
    )
    unlagged = sb.from_draws({"length_scale": SCALES}, scale_model, (shift_times(0), y))
    assert sb.compare({"none": unlagged, "lag": posterior}).index[0] == "lag"
    with pytest.raises(ValueError, match="computes t from its parameters"):
        posterior.backtest(3.0, refit=False)


@pytest.mark.thorough
def test_plate_members_match_quadrature():
    def plate_model(ys):
        with numpyro.plate("stations", 2):
            scale_model(T, ys)

    ys, scales = np.stack([Y, Y[::-1] / 3]), np.exp(np.linspace(-4, 5, 300))
    posterior = sb.fit_numpyro(plate_model, (ys,), progress=False)
    densities = [
        stats.multivariate_normal(cov=compute_covariance(T, T, x) + 0.09 * np.eye(40)).logpdf(ys)
        for x in scales
    ]
    weights = special.softmax(np.transpose(densities) - np.log(scales) ** 2 / 2, axis=1)
    draws = np.log(posterior.groups["posterior"]["length_scale"].values.reshape(-1, 2))
    assert (abs(draws.mean(axis=0) - weights @ np.log(scales)) < 0.1 * draws.std(axis=0)).all()
    assert dict(posterior.predict(T_NEW).sizes) == {"series": 2, "time": 2}


@pytest.mark.thorough
def test_free_period_is_found_from_the_periodogram():
    t = np.sort(np.random.default_rng(1).uniform(0, 2000, 60))
    y = np.sin(2 * np.pi * t / 3.3) + 0.3 * np.random.default_rng(2).standard_normal(60)
    kernel = sb.cosine_kernel(PRIOR, dist.LogUniform(1.0, 100.0))
    posterior = sb.fit_numpyro(lambda: sb.gp_factor("y", kernel, t, y, noise=0.3), progress=False)
    assert_allclose(posterior.groups["posterior"]["period"], 3.3, atol=1e-3)


def test_latent_function_is_predicted_from_its_draws(tmp_path):
    t = np.array([0.0, 2.0, 1.0, 2.0, 4.0])

    def count_model(counts):
        f = sb.latent_gp("f", sb.matern32_kernel(1.0, PRIOR), t)
        numpyro.sample("counts", dist.Poisson(jnp.exp(f)), obs=counts)

    draws = {"length_scale": SCALES, "f.normals": RNG.normal(size=(2, 300, 4))}
    arguments = {"model": count_model, "model_args": (np.arange(5),)}
    sb.from_draws(draws, **arguments, progress=False).save(tmp_path / "latent.nc")
    posterior = sb.load(tmp_path / "latent.nc", **arguments)
    assert set(posterior.idata.children) == {"posterior"}
    f = posterior.groups["posterior"]["f"].values.reshape(-1, 5)[:, [0, 1, 2, 4]]
    conditionals = [
        compute_conditional(t[[0, 1, 2, 4]], values, T_NEW, scale, noise=0)
        for values, scale in zip(f, SCALES.ravel(), strict=True)
    ]
    assert_is_mixture(posterior.predict(T_NEW), conditionals, tolerance=1e-7)
    assert not [finding for finding in posterior.diagnose() if "normals" in finding]
    assert len(posterior.plot().axes[0].lines) == 1
    plt.close("all")
    for call in (posterior.loo, posterior.residuals, lambda: posterior.predict(include_noise=True)):
        with pytest.raises(ValueError, match="which a latent_gp does not have"):
            call()


def test_blackjax_draws_predict_save_and_load(tmp_path):
    info = initialize_model(jax.random.key(0), scale_model, model_args=(T, Y))
    sampler = blackjax.nuts(lambda z: -info.potential_fn(z), 0.2, jnp.ones(1))
    _, (states, _) = blackjax.util.run_inference_algorithm(
        jax.random.key(1), sampler, 4000, initial_position={"length_scale": jnp.array(0.5)}
    )
    draws = jax.tree.map(lambda x: x[None], jax.vmap(info.postprocess_fn)(states.position))
    posterior = sb.from_draws(draws, scale_model, (T, Y), progress=False)
    posterior.save(tmp_path / "blackjax.nc")
    loaded = sb.load(tmp_path / "blackjax.nc", model=scale_model, model_args=(T, Y))
    scales = np.asarray(draws["length_scale"])[0, ::10]
    conditionals = [compute_conditional(T, Y, T_NEW, x) for x in scales]
    for result in (posterior, loaded):
        assert_is_mixture(result.predict(T_NEW, draws=400), conditionals)
    with pytest.raises(ValueError, match=r"'length_scale' are outside the support.*postprocess_fn"):
        sb.from_draws({"length_scale": np.log(SCALES) - 0.5}, scale_model, (T, Y))


def test_external_draws_are_validated_and_diagnosed():
    with pytest.raises(ValueError, match="draws has no 'length_scale'"):
        sb.from_draws({"scale": SCALES}, scale_model, (T, Y))
    with pytest.raises(ValueError, match=r"has shape \(300,\). Give it shape \(chain, draw\)"):
        sb.from_draws({"length_scale": SCALES[0]}, scale_model, (T, Y))
    with pytest.warns(sb.ConvergenceWarning, match="R-hat"):
        sb.from_draws({"length_scale": SCALES * [[1], [2]]}, scale_model, (T, Y))


@pytest.mark.parametrize(
    ("add_site", "message"),
    [
        (lambda: numpyro.param("a", 1.0), "'a' is a param site"),
        (lambda: numpyro.sample("a", dist.Bernoulli(0.5)), "'a' is discrete"),
        (lambda: numpyro.plate("a", 9, subsample_size=3), "'a' is a subsampled plate"),
        (lambda: numpyro.sample("a", dist.Normal().expand([5000])), "5,001 sampled parameters"),
    ],
)
def test_unsupported_site_raises(add_site, message):
    with pytest.raises(ValueError, match=message):
        sb.fit_numpyro(lambda: (add_site(), scale_model(T, Y)))


def test_gp_factor_simulates_without_y():
    y = Predictive(scale_model, {"length_scale": jnp.full(4000, 1.5)})(jax.random.key(0), T)["y"]
    factor = np.linalg.cholesky(compute_covariance(T, T) + 0.09 * np.eye(40))
    assert_allclose(np.cov(np.linalg.solve(factor, y.T)), np.eye(40), atol=0.08)


def test_initial_values_lead_the_search_to_a_narrow_mode():
    def compute_pulse(t):
        return 5 * jnp.exp(-(((t - numpyro.sample("center", dist.Normal(0.0, 1e4))) / 0.5) ** 2))

    y, kernel = Y + 5 * np.exp(-(((T - 11) / 0.5) ** 2)), sb.matern32_kernel(1.0, 1.5)
    options = {"noise": 0.3, "mean": compute_pulse, "method": "map", "progress": False}
    posterior = sb.fit(kernel, T, y, initial_values={"center": 10.7}, **options)
    assert_allclose(posterior.groups["posterior"]["center"], 11, atol=0.15)
    with pytest.raises(ValueError, match="'centre' is not a known path"):
        sb.fit(kernel, T, y, initial_values={"centre": 10.7}, **options)
