"""The methods of ``Posterior`` match mixtures of the dense oracle over the draws."""

import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import ssgp_bayes as sb
from ssgp_bayes.posterior import loo, mixture
from ssgp_bayes.solvers.problem import Moments

# One of these few points is influential enough for ArviZ's Pareto k warning.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Estimated shape parameter")]

DATA = oracles.sample_irregular_data(np.random.default_rng(0), n=30)._replace(mean=1.0)
OBSERVED = ~np.isnan(DATA.y)
T_NEW = np.array([40.0, 3.0, -2.0, 3.0, DATA.t[3]])
PRIORS = {
    "wiggle.variance": dist.LogNormal(0.0, 1.0),
    "wiggle.length_scale": dist.LogNormal(0.5, 0.7),
    "noise": dist.LogNormal(-1.2, 0.5),
    "mean": dist.Normal(1.0, 2.0),
}
KERNEL = sb.matern32_kernel(name="wiggle") + sb.linear_kernel(1e-3, origin=0.0)


def fit(y=DATA.y, kernel=KERNEL, **options):
    options = {"y_error": DATA.y_error, "priors": PRIORS, "progress": False} | options
    return sb.fit(kernel, DATA.t, y, **options)


@pytest.fixture(scope="module")
def posterior():
    return fit(draws=500)


def iterate_oracle_draws(posterior, count):
    """Yield the oracle's terms and data at each draw that thinning to ``count`` keeps."""
    samples = posterior.groups["posterior"].to_dataset()
    samples = samples.isel(
        draw=slice(None, None, samples.sizes["draw"] * samples.sizes["chain"] // count)
    )
    for variance, scale, noise in zip(
        *(samples[x].values.ravel() for x in list(PRIORS)[:3]), strict=True
    ):
        wiggle = "matern", {"variance": variance, "length_scale": scale, "nu": 1.5}
        other_terms = [
            ("linear", {"variance": 1e-3, "origin": 0.0}),
            ("constant", {"variance": 4.0}),
        ]
        yield [wiggle, *other_terms], DATA._replace(noise=noise)


def assert_is_mixture(result, means, variances, tail=0.025):
    means, sds = np.array(means), np.sqrt(variances)
    assert_allclose(result["mean"], means.mean(axis=0), rtol=1e-7, atol=1e-9)
    assert_allclose(result["sd"] ** 2, (sds**2).mean(axis=0) + means.var(axis=0), rtol=1e-7)
    for name, level in [("lower", tail), ("upper", 1 - tail), ("median", 0.5)]:
        assert_allclose(
            stats.norm.cdf(result[name].values, means, sds).mean(axis=0), level, atol=1e-6
        )


@pytest.mark.parametrize("derivative", [0, 1])
def test_prediction_matches_mixture_over_draws(posterior, derivative):
    pairs = [
        oracles.compute_conditional(("+", x), data, T_NEW, derivative)
        for x, data in iterate_oracle_draws(posterior, 8)
    ]
    result = posterior.predict(T_NEW, derivative=derivative, draws=8, ci_prob=0.8)
    means = [mean + (not derivative) for mean, _ in pairs]
    assert_is_mixture(result, means, [np.diag(matrix) for _, matrix in pairs], tail=0.1)
    assert_array_equal(result["time"], T_NEW)
    assert result.attrs["draws"] == 8


def test_prediction_defaults_to_data_times_and_adds_noise_variance(posterior):
    latent = posterior.predict()
    assert_array_equal(latent["time"], DATA.t)
    assert latent.attrs["draws"] == 2000
    noisy = posterior.predict(include_noise=True, y_error=0.5)
    noise = (posterior.groups["posterior"]["noise"] ** 2).mean()
    assert_allclose(noisy["sd"] ** 2, latent["sd"] ** 2 + noise + 0.25, rtol=1e-9)


@pytest.mark.parametrize("center", [True, False])
def test_components_match_oracle_and_sum_to_prediction(posterior, center):
    result = posterior.components(T_NEW, center=center, draws=20)
    assert list(result["component"].values) == ["wiggle", "kernel2", "mean"]
    pairs = [
        oracles.compute_components(*draw, T_NEW, center)
        for draw in iterate_oracle_draws(posterior, 20)
    ]
    means, variances = np.moveaxis(pairs, 1, 0)
    assert_is_mixture(result.transpose("time", ...), means + np.array([0, 0, 1]), variances)
    assert_allclose(result["mean"].sum("component"), posterior.predict(T_NEW, draws=20)["mean"])


def test_joint_draws_match_predicted_moments(posterior):
    samples = posterior.sample(T_NEW, draws=2000, seed=1)
    assert samples.dims == ("draw", "time")
    expected = posterior.predict(T_NEW)
    errors = (samples - expected["mean"].values) / expected["sd"].values
    assert_allclose(errors.mean("draw"), 0, atol=0.1)
    assert_allclose(errors.std("draw"), 1, atol=0.1)
    assert_allclose(samples[:, 1], samples[:, 3], atol=1e-6)
    assert_array_equal(posterior.sample(T_NEW, 3, seed=2), posterior.sample(T_NEW, 3, seed=2))


@pytest.mark.parametrize("stored", [10**6, 0])
def test_mixture_quantiles_are_accurate_for_ill_conditioned_mixtures(monkeypatch, stored):
    monkeypatch.setattr(mixture, "MAX_STORED_ENTRIES", stored)
    rng = np.random.default_rng(0)
    means = np.stack([50.0 * (np.arange(200) < 9), 1e9 + rng.normal(size=200), np.zeros(200)], 1)
    variances = np.stack([np.full(200, 1e-4), np.ones(200), rng.lognormal(0, 5, 200)], 1)
    batches = mixture.cache_batches(
        lambda: map(Moments, np.split(means, 4), np.split(variances, 4), strict=True), means.size
    )
    band = mixture.summarize_mixture(batches, np.array([0.025, 0.975, 0.5]))
    quantiles = dict(zip(("lower", "upper", "median"), map(pd.Series, band.quantiles), strict=True))
    assert_is_mixture(band._asdict() | quantiles, means, variances)


def test_loo_of_a_long_series_matches_arviz_without_smoothing_even_weights():
    rng = np.random.default_rng(0)
    t = np.arange(1500.0)
    y = np.sin(t / 100) + 0.3 * rng.standard_t(8, len(t))
    kernel = sb.matern32_kernel(1.0, 200.0)
    posterior = sb.fit(kernel, t, y, method="laplace", draws=200, progress=False)
    actual, expected = posterior.loo(), arviz_stats.loo(posterior.idata, pointwise=True)
    is_smoothed = actual.pareto_k.values != 0
    assert 0.02 < is_smoothed.mean() < 0.7
    assert_allclose(actual.pareto_k[is_smoothed], expected.pareto_k[is_smoothed])
    assert_allclose(actual.elpd_i, expected.elpd_i, atol=1e-3)
    assert_allclose([actual.elpd, actual.p], [expected.elpd, expected.p], atol=0.02)


def test_loo_matches_oracle_and_arviz_for_any_chunk_size(posterior, monkeypatch):
    thinned = posterior.loo(draws=400)
    terms, data = next(iterate_oracle_draws(posterior, 4))
    expected = oracles.compute_leave_one_out(
        oracles.compute_covariance(("+", terms), data.t), data
    )[OBSERVED]
    assert_allclose(posterior.idata["log_likelihood"]["y"][0, 0], expected, rtol=1e-7)
    actual, reference = posterior.loo(), arviz_stats.loo(posterior.idata, pointwise=True)
    assert_allclose([actual.elpd, actual.se, actual.p], [reference.elpd, reference.se, reference.p])
    monkeypatch.setattr(loo, "MAX_STORED_ENTRIES", 400 * 11)
    monkeypatch.setattr(loo, "_CHUNK_ENTRIES", 400 * 5)
    chunked = posterior.loo(draws=400)
    assert chunked.n_samples == 400
    assert_allclose([chunked.elpd, chunked.se, chunked.p], [thinned.elpd, thinned.se, thinned.p])
    monkeypatch.setattr(loo, "MAX_LOG_LIKELIHOOD_ENTRIES", 100)
    assert "log_likelihood" not in fit(method="laplace").idata.children


@pytest.mark.thorough
def test_psis_loo_matches_refitting(posterior):
    elpd_i, pit = posterior.loo().elpd_i.values, posterior.residuals()["loo_pit"].values
    for index, row in list(enumerate(np.flatnonzero(OBSERVED)))[::3]:
        refit = fit(np.where(np.arange(30) == row, np.nan, DATA.y), draws=500)
        means, sds = [], []
        for terms, data in iterate_oracle_draws(refit, 400):
            data = data._replace(y=refit.fit_state.dataset.y)
            mean, variance = oracles.compute_conditional(("+", terms), data, DATA.t[[row]])
            means.append(1 + mean.item())
            sds.append(np.sqrt(variance.item() + data.noise**2 + DATA.y_error[row] ** 2))
        components = stats.norm(means, sds)
        assert abs(np.log(components.pdf(DATA.y[row]).mean()) - elpd_i[index]) < 0.1
        assert abs(components.cdf(DATA.y[row]).mean() - pit[index]) < 0.02


def test_compare_ranks_models_and_rejects_different_data(posterior):
    order = np.random.default_rng(1).permutation(30)
    options = {"noise": 3.0, "mean": 0.0, "progress": False}
    vague = sb.fit(sb.matern32_kernel(1.0, 1.0), DATA.t[order], DATA.y[order], **options)
    assert list(sb.compare({"vague": vague, "fitted": posterior}).index) == ["fitted", "vague"]
    exact = sb.GaussianProcess(vague.kernel, DATA.t, 3.0).loo(DATA.y)
    assert_allclose(vague.loo().elpd, np.nansum(exact))
    other = sb.fit(sb.matern32_kernel(1.0, 1.0), DATA.t, DATA.y + 1, **options)
    with pytest.raises(ValueError, match="different data"):
        sb.compare({"one": posterior, "other": other})


@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_innovations_and_backtest_match_oracle_at_single_draw(solver):
    posterior = fit(method="map", solver=solver)
    terms, data = next(iterate_oracle_draws(posterior, 1))
    order = np.argsort(DATA.t[OBSERVED], kind="stable")
    data_covariance = oracles.compute_data_covariance(
        oracles.compute_covariance(("+", terms), data.t), data
    )[1]
    whitened = np.linalg.solve(
        np.linalg.cholesky(data_covariance[order][:, order]), (DATA.y[OBSERVED] - 1)[order]
    )
    residuals = posterior.residuals(lags=3)
    assert_allclose(residuals["innovation"][order], whitened, atol=1e-9)
    whitened -= whitened.mean()
    assert_allclose(
        residuals["autocorrelation"].sel(lag=2),
        whitened[2:] @ whitened[:-2] / (whitened @ whitened),
    )

    result = posterior.backtest(horizon=20.0, ci_prob=0.5, refit=False)
    is_held_out = OBSERVED & (DATA.t[OBSERVED].max() - 20 < DATA.t)
    past = data._replace(y=np.where(is_held_out, np.nan, DATA.y))
    mean, covariance = oracles.compute_conditional(("+", terms), past, DATA.t[is_held_out])
    sd = np.sqrt(np.diag(covariance) + data.noise**2 + DATA.y_error[is_held_out] ** 2)
    z = (DATA.y[is_held_out] - 1 - mean) / sd
    squares = [
        integrate.quad(lambda x: special.ndtr(x) ** 2, -np.inf, bound)[0]
        + integrate.quad(lambda x: special.ndtr(-x) ** 2, bound, np.inf)[0]
        for bound in z
    ]
    expected = [
        is_held_out.sum(),
        np.mean(stats.norm.logpdf(z) - np.log(sd)),
        np.mean(sd * squares),
    ]
    expected += [np.sqrt(np.mean((z * sd) ** 2)), np.mean(np.abs(z) < special.ndtri(0.75))]
    assert_allclose(result.scores.loc["all"], expected, rtol=1e-6)


def test_backtest_reports_hyperparameter_leakage(posterior):
    without_refit, with_refit = (
        posterior.backtest(2.0, folds=2, refit=refit) for refit in (False, True)
    )
    assert "including the held-out points" in repr(without_refit)
    assert "were not fitted to the held-out" in repr(with_refit)
    assert_array_equal(without_refit.scores["points"], with_refit.scores["points"])
    assert (without_refit.scores["crps"] != with_refit.scores["crps"]).all()
    with pytest.raises(ValueError, match="nothing to forecast from"):
        posterior.backtest(100.0)


@pytest.mark.thorough
def test_prior_and_posterior_predictive_draws_have_expected_moments(posterior):
    prior = posterior.prior_predictive(2000)
    assert_allclose(np.log(prior["prior"]["noise"]).mean(), -1.2, atol=0.05)
    simulated = prior["prior_predictive"]["y"][0]
    variance = np.exp(0.5) + 4 + 1e-3 * DATA.t**2 + np.exp(-2.4 + 0.5) + DATA.y_error**2
    assert_allclose(simulated.mean("draw"), 1, atol=0.25)
    assert_allclose(simulated.var("draw"), variance[OBSERVED], rtol=0.15)
    replicated = posterior.posterior_predictive(2000)["posterior_predictive"]["y"][0]
    expected = posterior.predict(
        DATA.t[OBSERVED], include_noise=True, y_error=DATA.y_error[OBSERVED]
    )
    assert_allclose(replicated.std("draw"), expected["sd"], rtol=0.1)


def test_sensitivity_detects_prior_data_conflict(posterior):
    conflicting = fit(priors=PRIORS | {"noise": dist.LogNormal(1.0, 0.3)}, draws=500).sensitivity()
    assert "conflict" in conflicting.loc["noise", "diagnosis"]
    assert posterior.sensitivity().loc["noise", "prior"] < conflicting.loc["noise", "prior"] / 2


@pytest.mark.thorough
def test_prediction_evaluates_mean_and_kernel_functions():
    def build_kernel():
        return sb.matern32_kernel(1.0, 2 * numpyro.sample("half", dist.LogNormal()))

    def compute_mean(t):
        return numpyro.sample("slope", dist.Normal()) * t

    posterior = fit(kernel=build_kernel, mean=compute_mean, noise=0.3, priors={}, method="map")
    half, slope = (posterior.groups["posterior"][name].item() for name in ("half", "slope"))
    tree = "matern", {"variance": 1.0, "length_scale": 2 * half, "nu": 1.5}
    data = DATA._replace(noise=0.3, mean=slope * DATA.t)
    assert_allclose(
        posterior.predict(T_NEW)["mean"],
        slope * T_NEW + oracles.compute_conditional(tree, data, T_NEW)[0],
    )
    assert_allclose(posterior.predict([500.0], derivative=1)["mean"], slope)
    assert_allclose(
        posterior.components(T_NEW, center=False)["mean"].sel(component="mean"), slope * T_NEW
    )
    prior = posterior.prior_predictive(300)["prior"]
    assert_allclose(prior["length_scale"], 2 * prior["half"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t_new": ["2020-01-01"]}, "t_new holds dates"),
        ({"t_new": [np.nan]}, "t_new is missing"),
        ({"ci_prob": 95}, "ci_prob is 95"),
        ({"draws": 0}, "draws is 0"),
        ({"derivative": 2}, "derivative is 2"),
        ({"y_error": 0.1}, "Add include_noise=True"),
        ({"include_noise": True, "derivative": 1}, "white noise is not differentiable"),
    ],
)
def test_predict_rejects_invalid_arguments(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        posterior.predict(**options)


def test_backtest_accepts_calendar_month_horizon():
    months = pd.date_range("2000-01-01", periods=122, freq="MS")
    kernel, y = sb.matern12_kernel(1.0, 200.0), np.sin(np.arange(122) / 2)
    monthly = sb.fit(kernel, months, y, noise=0.3, mean=0.0, progress=False)
    scores = monthly.backtest(pd.DateOffset(months=12)).scores
    assert scores["points"].tolist() == [12, 12, 12, 12, 12, 60]
    assert scores.index[-2] == pd.Timestamp("2009-02-01")
    with pytest.raises(ValueError, match="12 days, but the median time step is 31 days"):
        monthly.backtest(12)
