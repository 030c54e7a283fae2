"""Tests of fits and predictions for counts, binary data and data with outliers."""

import jax
import jax.numpy as jnp
import latent_oracles
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import ssgp_bayes as sb
from ssgp_bayes.inference import likelihood_correction
from ssgp_bayes.inference.result import InferenceResult

slow, thorough = pytest.mark.slow, pytest.mark.thorough
COUNTS = latent_oracles.simulate_data("poisson", 14, np.random.default_rng(2))


def fit_fixed(data=COUNTS, **options):
    options = {
        "likelihood": data.likelihood(3.0),
        "mean": dist.Normal(0.0, 0.7),
        "method": "map",
    } | options
    return sb.fit(sb.matern32_kernel(1.0, 1.2), data.t, data.y, progress=False, **options)


def compute_exact_posterior(data=COUNTS):
    covariance = oracles.compute_matern(data.t[:, None], data.t, 1.0, 1.2, 1.5) + 0.7**2
    return latent_oracles.sample_by_importance(data, covariance, 3.0)


def run_reference_nuts(model, draw_count=8000):
    mcmc = MCMC(
        NUTS(model, target_accept_prob=0.9),
        num_warmup=500,
        num_samples=draw_count,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def assert_matches(posterior, reference):
    for path, draws in posterior.groups["posterior"].data_vars.items():
        samples = [x if path == "mean" else np.log(x) for x in (draws.values, reference[path])]
        error = np.hypot(*(array_stats.mcse(x, method="mean") for x in samples))
        assert abs(samples[0].mean() - samples[1].mean()) < 3.5 * error, path
        assert_allclose(samples[0].std(), samples[1].std(), rtol=0.08)


@pytest.fixture(scope="module")
def counts():
    return fit_fixed()


def compute_laplace_mean_log_length_scale(data, amplitude):
    """Return the Laplace posterior mean of the log length scale, by quadrature over the priors.

    The priors are those of ``test_default_inference_matches_exact_sampling``.
    """
    z, weights = np.polynomial.hermite_e.hermegauss(7)
    variances, log_length_scales = amplitude**2 * np.exp(z), 0.5 + 0.5 * z

    def compute_evidence(variance, log_length_scale):
        covariance = oracles.compute_matern(
            data.t[:, None], data.t, variance, np.exp(log_length_scale), 1.5
        )
        return np.exp(latent_oracles.compute_laplace_evidence(data, covariance + 1, None))

    masses = (
        weights @ np.vectorize(compute_evidence)(variances[:, None], log_length_scales) * weights
    )
    return np.average(log_length_scales, weights=masses)


@thorough
@pytest.mark.parametrize(
    ("name", "amplitude"),
    [("bernoulli", 6.0), *((name, 1.0) for name in latent_oracles.LIKELIHOOD_NAMES)],
)
def test_default_inference_matches_exact_sampling(name, amplitude):
    data = latent_oracles.simulate_data(name, 60, np.random.default_rng(0), amplitude)
    variance = dist.LogNormal(2 * np.log(amplitude), 1.0)
    kernel = sb.matern32_kernel(variance, dist.LogNormal(0.5, 0.5))
    shape, noise, mean = dist.LogNormal(1.3, 0.5), dist.LogNormal(-1.0, 0.4), dist.Normal()
    likelihood, options = data.likelihood(shape), {"noise": noise} if name == "student_t" else {}
    posterior = sb.fit(
        kernel, data.t, data.y, mean=mean, likelihood=likelihood, progress=False, **options
    )

    def model():
        f = sb.latent_gp("f", kernel, data.t, mean=mean)
        values = {path: numpyro.sample(path, shape) for path in likelihood.parameters}
        size = numpyro.sample("noise", noise) if options else data.size
        numpyro.sample("y", likelihood.replace(values).distribution(f, size), obs=data.y)

    # At a large amplitude, the function's sd varies by 10% between runs of 2,000 draws.
    reference = run_reference_nuts(model, 40_000 if amplitude > 1 else 8000)
    assert_matches(posterior, reference)
    f, prediction = reference["f"][0], posterior.predict(scale="latent")
    assert_allclose((prediction["mean"] - f.mean(0)) / f.std(0), 0, atol=0.1)
    assert_allclose(prediction["sd"], f.std(0), rtol=0.1)
    response = np.asarray(likelihood.response(f))
    errors = (posterior.predict()["mean"].values - response.mean(0)) / response.std(0)
    assert_allclose(errors, 0, atol=0.1)
    route = posterior.plan.route
    assert "by importance sampling" in repr(posterior.plan)
    if amplitude > 1:  # The uncorrected Laplace approximation is biased.
        log_length_scales = np.log(reference["length_scale"])
        bias = compute_laplace_mean_log_length_scale(data, amplitude) - log_length_scales.mean()
        assert abs(bias) > 5 * array_stats.mcse(log_length_scales, method="mean")
        assert route.reweighted_to or route.scheme == "expectation propagation"


@slow
@pytest.mark.filterwarnings("ignore:The posterior has several modes")  # The Gaussian fit warns.
@pytest.mark.thorough
def test_student_t_is_robust_to_gross_outliers():
    rng, t = np.random.default_rng(0), np.arange(240) / 4
    clean = np.array(
        sb.GaussianProcess(sb.matern32_kernel(1.0, 2.0), t, 0.1).sample(jax.random.key(0))
    )
    y = clean.copy()
    y[rng.choice(240, 12, replace=False)] += rng.choice([-1, 1], 12) * rng.uniform(10, 30, 12)

    def fit_length_scale(y, **options):
        posterior = sb.fit(sb.matern32_kernel(), t, y, method="map", progress=False, **options)
        return float(posterior.kernel.length_scale)

    expected = fit_length_scale(clean)
    assert_allclose(fit_length_scale(y, likelihood=sb.student_t_likelihood()), expected, rtol=0.1)
    assert abs(np.log(fit_length_scale(y) / expected)) > 0.4


@thorough
def test_very_heavy_tails_select_exact_sampling():
    rng, t = np.random.default_rng(0), np.arange(200.0)
    y = np.sin(t / 3) + np.cumsum(rng.normal(0, 0.5, 200)) + 0.1 * rng.standard_t(1.2, 200)
    kernel, noise = (
        sb.brownian_kernel(dist.LogNormal(-1.0, 1.0), origin=-9.0),
        dist.LogNormal(-2.0, 0.7),
    )
    posterior = sb.fit(
        kernel, t, y, noise=noise, mean=0.0, likelihood=sb.student_t_likelihood(1.2), progress=False
    )
    assert "exactly" in posterior.plan.route.scheme

    def model():
        precisions = numpyro.sample("precisions", dist.Gamma(0.6, 0.6).expand([200]))
        sb.gp_factor("y", kernel, t, y, y_error=numpyro.sample("noise", noise) / precisions**0.5)

    assert_matches(posterior, run_reference_nuts(model))


@pytest.mark.thorough
def test_student_t_predictions_and_scale_mixture_match_scipy():
    data = latent_oracles.simulate_data("student_t", 14, np.random.default_rng(0))
    cauchy = fit_fixed(data, likelihood=sb.student_t_likelihood(1.0), noise=0.3, y_error=0.4)
    noisy, f = cauchy.predict([1.0], include_noise=True, y_error=0), cauchy.predict([1.0])
    assert_allclose([noisy["mean"], noisy["sd"]], [f["mean"], [np.inf]])
    assert_allclose((noisy["upper"] - noisy["lower"]) / 2, 0.3 * stats.cauchy.ppf(0.975), rtol=0.25)
    unconstrained, likelihood = np.linspace(-30, 8, 2001), sb.student_t_likelihood(5.0)
    precisions, log_priors = likelihood.constrain_precisions(unconstrained)
    joint = np.exp(log_priors) * stats.norm.pdf(2.0, scale=precisions**-0.5)
    assert_allclose(np.trapezoid(joint, unconstrained), stats.t.pdf(2.0, 5))
    assert_allclose(likelihood.unconstrain_precisions(precisions), unconstrained, atol=1e-12)


@pytest.mark.thorough
@slow
def test_predictions_match_oracle_on_each_scale(counts):
    _, f, weights = compute_exact_posterior()
    for scale, values in [("latent", f), ("response", np.exp(f))]:
        prediction, mean = counts.predict(scale=scale, ci_prob=0.8), weights @ values
        sd = np.sqrt(weights @ (values - mean) ** 2)
        bounds = np.quantile(values, [0.1, 0.9], axis=0, weights=weights, method="inverted_cdf")
        assert_allclose((prediction["mean"] - mean) / sd, 0, atol=0.03)
        assert_allclose(prediction["sd"], sd, rtol=0.12)
        assert_allclose((prediction[["lower", "upper"]].to_dataarray() - bounds) / sd, 0, atol=0.12)
    component_sum = counts.components()["mean"].sum("component")
    assert_allclose(component_sum, counts.predict(scale="latent")["mean"], atol=1e-8)

    rate, noisy = (
        counts.predict([1.0, 9.0]),
        counts.predict([1.0, 9.0], include_noise=True, exposure=[5, 7]),
    )
    assert_allclose(noisy["mean"], rate["mean"] * [5, 7])
    assert_allclose(noisy["sd"] ** 2, noisy["mean"] + (rate["sd"] * [5, 7]) ** 2)
    draws = counts.sample([1.0, 9.0], 1500, include_noise=True, exposure=[5, 7])
    assert not (draws % 1).any()
    assert_allclose((draws.mean("draw") - noisy["mean"]) / noisy["sd"], 0, atol=0.1)
    assert_allclose((draws <= noisy["upper"]).mean("draw"), 0.975, atol=0.015)


@pytest.mark.thorough
@slow
def test_rate_is_accurate_in_run_of_zero_counts():
    y = np.array([0, 0, 0, 0, 0, 0, 0, 1, 9, 60, 200, 240.0])
    data = latent_oracles.NonGaussianData("poisson", np.arange(12.0), y, np.ones(12))
    covariance = oracles.compute_matern(data.t[:, None], data.t, 60.0, 6.0, 1.5)
    _, f, weights = latent_oracles.sample_by_importance(data, covariance, None)
    mean = weights @ np.exp(f)
    sd = np.sqrt(weights @ (np.exp(f) - mean) ** 2)
    kernel, likelihood = sb.matern32_kernel(60.0, 6.0), sb.poisson_likelihood()
    posterior = sb.fit(kernel, data.t, y, mean=0.0, likelihood=likelihood, progress=False)
    for times in (data.t, data.t + 1e-3):
        prediction = posterior.predict(times)
        assert_allclose((prediction["mean"] - mean) / sd, 0, atol=0.2)
        assert_allclose(np.log(prediction["sd"] / sd), 0, atol=np.log(2))
    assert posterior.predict(np.arange(0.5, 5))["sd"].max() < 0.5
    cross = oracles.compute_matern(-0.5, data.t, 60.0, 6.0, 1.5)
    gain = np.linalg.solve(covariance, cross)
    first, second = (
        weights @ np.exp(k * f @ gain + k**2 * (60 - cross @ gain) / 2) for k in (1, 2)
    )
    backcast = posterior.predict([-0.5])
    assert_allclose(
        [backcast["mean"][0], backcast["sd"][0]], [first, (second - first**2) ** 0.5], 0.15
    )


@pytest.mark.parametrize("rate", [3.0, 1e8, 1e20])
def test_simulated_counts_have_expected_mean_and_variance(rate):
    f = jnp.full(4000, np.log(rate))
    for likelihood, variance in (
        (sb.poisson_likelihood(), rate),
        (sb.negative_binomial_likelihood(rate), 2 * rate),
    ):
        draws = likelihood.sample_observations(jax.random.key(0), f, 1.0)
        assert_allclose([draws.mean(), draws.std()], [rate, variance**0.5], rtol=0.05)


@slow
def test_leave_one_out_and_forecast_scores_match_oracle(counts):
    evidence, *_ = compute_exact_posterior()

    def compute_evidence_without(rows):
        remaining = latent_oracles.NonGaussianData(
            "poisson", *(np.delete(x, rows) for x in COUNTS[1:])
        )
        return compute_exact_posterior(remaining)[0]

    assert_allclose(
        counts.loo().elpd_i[[0, 6]],
        [evidence - compute_evidence_without(i) for i in (0, 6)],
        atol=0.05,
    )
    scores = counts.backtest(0.9 * (COUNTS.t[-1] - COUNTS.t[-2]), folds=1, refit=False).scores.loc[
        "all"
    ]
    assert_allclose(scores["log_score"], evidence - compute_evidence_without(13), atol=0.03)
    # CRPS is the sum over the counts k of (F(k) − [y ≤ k])², for the forecast's CDF F.
    past = latent_oracles.NonGaussianData("poisson", *(x[:13] for x in COUNTS[1:]))
    covariance = oracles.compute_matern(COUNTS.t[:, None], COUNTS.t, 1.0, 1.2, 1.5) + 0.7**2
    _, f, weights = latent_oracles.sample_by_importance(past, covariance[:13, :13], None, 20_000)
    gain = np.linalg.lstsq(covariance[:13, :13], covariance[13, :13])[0]
    sd = np.sqrt(covariance[13, 13] - gain @ covariance[13, :13])
    rates = COUNTS.size[13] * np.exp(f @ gain + np.random.default_rng(0).normal(0, sd, len(f)))
    cdf = weights @ stats.poisson.cdf(k := np.arange(60), rates[:, None])
    assert_allclose(scores["crps"], np.sum((cdf - (COUNTS.y[13] <= k)) ** 2), rtol=0.1)
    assert_allclose(scores["rmse"], abs(COUNTS.y[13] - weights @ rates), atol=0.05)


@slow
@pytest.mark.thorough
def test_diagnostics_flag_only_misspecified_model():
    rng, t = np.random.default_rng(0), np.arange(600) / 10
    f = np.asarray(sb.GaussianProcess(sb.matern32_kernel(1.0, 1.2), t).sample(jax.random.key(1)))
    data = latent_oracles.NonGaussianData("poisson", t, rng.poisson(np.exp(f)) * 1.0, np.ones(600))
    well_specified = fit_fixed(data)
    residuals = well_specified.residuals()
    assert stats.kstest(residuals["loo_pit"], "uniform").pvalue > 0.01
    assert stats.kstest(residuals["innovation"], "norm").pvalue > 0.01
    assert well_specified.diagnose() == []
    with_outlier = fit_fixed(data._replace(y=np.where(np.arange(600) == 70, 60, data.y)))
    assert any("is row 70" in finding for finding in with_outlier.diagnose())


@pytest.mark.thorough
@slow
def test_binomial_fit_supports_dates_gaps_covariates_plots_and_storage(tmp_path):
    data = latent_oracles.simulate_data("binomial", 30, np.random.default_rng(0))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.t[::-1], "D")
    y, trials = pd.Series(data.y, name="wet"), pd.Series(data.size)
    options = {"covariates": {"x": data.y / data.size}, "draws": 10, "progress": False}
    y[4] = trials[4] = np.nan
    y[7] = trials[7] = 0
    posterior = sb.fit(
        sb.matern32_kernel(1.0, 1.2), dates, y, likelihood=sb.binomial_likelihood(trials), **options
    )
    assert posterior.summary().loc["coefficients[x]", "mean"] > 2
    assert_allclose(posterior.idata["log_likelihood"]["y"][..., 6], 0, atol=1e-9)
    for group in ("prior_predictive", "posterior_predictive"):
        draws = getattr(posterior, group)(20)[group]["y"].values
        assert ((draws >= 0) & (draws <= trials.dropna().values)).all()
    ax = posterior.plot().axes[0]
    assert ax.get_ylabel() == "wet per trial"
    assert np.nanmax(ax.lines[0].get_ydata()) == 1
    plt.close("all")
    posterior.save(tmp_path / "posterior.nc")
    loaded = sb.load(tmp_path / "posterior.nc")
    assert loaded.plan == posterior.plan
    assert_allclose(*(x.predict(include_noise=True).to_dataarray() for x in (loaded, posterior)))


class GammaLikelihood(sb.custom.Likelihood):
    shape: float = sb.custom.parameter(sb.custom.SHAPE)

    def distribution(self, f, size):
        return dist.Gamma(self.shape, self.shape * jnp.exp(-f))

    def guess(self, y, size):
        return jnp.log(y)

    response = staticmethod(jnp.exp)


class GammaData(latent_oracles.NonGaussianData):
    def log_density(self, f, shape):
        return stats.gamma.logpdf(self.y, shape, scale=np.exp(f) / shape)


@pytest.mark.thorough
@slow
def test_custom_likelihood_fits_loads_and_validates(tmp_path):
    y = np.random.default_rng(0).gamma(50.0, np.exp(np.sin(COUNTS.t)) / 50)
    posterior = fit_fixed(COUNTS._replace(y=y), likelihood=GammaLikelihood(50.0))
    data = GammaData("gamma", COUNTS.t, y, COUNTS.size)
    covariance = oracles.compute_matern(data.t[:, None], data.t, 1.0, 1.2, 1.5) + 0.7**2
    _, f, weights = latent_oracles.sample_by_importance(data, covariance, 50.0)
    mean = weights @ np.exp(f)
    sd = np.sqrt(weights @ (np.exp(f) - mean) ** 2)
    expected = (result := posterior.predict())["mean"]
    assert_allclose((expected - mean) / sd, 0, atol=0.03)
    assert_allclose(result["sd"], sd, rtol=0.03)
    posterior.save(path := tmp_path / "posterior.nc")
    with pytest.raises(ValueError, match="path, likelihood="):
        sb.load(path).predict()
    assert_allclose(sb.load(path, likelihood=GammaLikelihood()).predict()["mean"], expected)
    with pytest.raises(ValueError, match="y is impossible under GammaLikelihood at row 0"):
        fit_fixed(COUNTS._replace(y=-y), likelihood=GammaLikelihood(50.0))
    with pytest.raises(ValueError, match="shape has no default prior"):
        fit_fixed(COUNTS._replace(y=y), likelihood=GammaLikelihood())


def test_resampling_follows_the_weights_and_keeps_divergences():
    z = special.ndtri(np.random.default_rng(0).permutation(4000) / 4000 + 1 / 8000).reshape(2, -1)
    draws = InferenceResult(z[..., None], "", {"diverging": z < -3})
    result, variables, efficiency = likelihood_correction._resample_draws(
        draws, {"x": z}, z / 2, np.random.default_rng(0)
    )
    assert_allclose([variables["x"].mean(), efficiency], [0.5, np.exp(-0.25)], atol=0.02)
    assert np.array_equal(result.z[..., 0], variables["x"])
    assert result.statistics["diverging"].sum() == (z < -3).sum()


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, -2, 3], {"likelihood": sb.poisson_likelihood()}, "y is negative or infinite at row 1"),
        ([1, 2, 0.5], {"likelihood": sb.negative_binomial_likelihood()}, "fractional at row 2"),
        ([1, 4, 5], {"likelihood": sb.binomial_likelihood(3)}, "above trials at row 1 and 1 more"),
        (
            [1, 0, 1],
            {"likelihood": sb.binomial_likelihood([2, 2.5, 2])},
            "trials is fractional at row 1",
        ),
        ([1, 0, 1], {"likelihood": sb.binomial_likelihood([2, 2])}, "trials has 2 values"),
        ([1, 0, 2], {"likelihood": sb.bernoulli_likelihood()}, "neither 0 nor 1 at row 2"),
        (
            [1, 2, 3],
            {"likelihood": sb.poisson_likelihood([1, 0, 1])},
            "exposure is zero.* at row 1",
        ),
        (
            [1, 2, 3],
            {"likelihood": sb.poisson_likelihood([1, 1, np.nan])},
            "exposure is NaN at row 2",
        ),
        ([1, 2, 3], {"likelihood": sb.poisson_likelihood(), "noise": 0.1}, "noise has no meaning"),
        (
            [1, 2, 3],
            {"likelihood": sb.poisson_likelihood(), "y_error": 1},
            "y_error has no meaning",
        ),
        (
            [1, 2, 3],
            {"likelihood": sb.student_t_likelihood(), "noise": 0},
            "needs a positive scale",
        ),
        ([1, 2, 3], {"likelihood": "poisson"}, "such as sb.poisson_likelihood"),
    ],
)
def test_invalid_fit_argument_raises(y, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.fit(sb.matern12_kernel(), [0, 1, 2], y, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include_noise": True}, "The fit had exposure"),
        ({"exposure": 2.0, "scale": "latent"}, "exposure gives expected counts"),
        ({"include_noise": True, "trials": 2}, "has no trials"),
        ({"include_noise": True, "exposure": -1}, "exposure is zero, negative"),
        ({"include_noise": True, "exposure": 1, "scale": "latent"}, "not on the latent scale"),
        ({"scale": "log"}, "scale is 'log'"),
        ({"covariates": [1.0]}, "The fit has no covariates"),
    ],
)
def test_invalid_prediction_argument_raises(counts, options, message):
    with pytest.raises(ValueError, match=message):
        counts.predict([1.0], **options)


def test_two_dimensional_inputs_match_one_dimensional_fit():
    x = np.column_stack([COUNTS.t, np.zeros(14)])
    actual, expected = (
        sb.fit(
            sb.rbf_kernel(1.0, 1.2),
            t,
            COUNTS.y,
            likelihood=sb.poisson_likelihood(),
            solver="dense",
            method="map",
            progress=False,
        ).summary()["mean"]
        for t in (x, COUNTS.t)
    )
    assert_allclose(actual, expected)
