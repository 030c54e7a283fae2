"""Pairwise tests of the features of ``fit``, against a dense NumPy and SciPy oracle."""

import re
from itertools import combinations, product
from typing import NamedTuple

import latent_oracles
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from panel_oracles import simulate_table
from scipy import special, stats
from test_custom import Fading, Triangle

import ssgp_bayes as sb
from ssgp_bayes.posterior import chains

pytestmark = [
    pytest.mark.compile_bound,
    # One chain of 200 draws is too short for the convergence diagnostics. The tests validate the
    # draws against the oracle instead.
    pytest.mark.filterwarnings("ignore::ssgp_bayes.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto"),
]

FEATURES = {
    "kernel": ["exchangeable", "trend", "cycle", "truncated", "markov", "formula"],
    "likelihood": ["gaussian", *latent_oracles.LIKELIHOOD_NAMES],
    "solver": ["kalman", "parallel", "dynamax", "dense"],
    "method": ["nuts", "svi", "laplace", "map"],
    "pooling": [None, "complete", "partial", "none"],
    "outputs": [None, "outputs"],
    "covariates": [None, "covariates"],
    "dates": [None, "dates"],
    "saved": [None, "saved"],
}
# These solvers require a state-space form, and the "formula" kernel defines only a covariance.
UNSUPPORTED_PAIRS = [("formula", "kalman"), ("formula", "parallel"), ("formula", "dynamax")]
# Each row is a case and each column a key of FEATURES. "-" is None.
COVERING_SET = """
    exchangeable gaussian          parallel laplace none     -       -          dates -
    exchangeable poisson           kalman   laplace -        outputs -          -     -
    exchangeable negative_binomial dense    laplace none     outputs covariates dates -
    exchangeable bernoulli         dense    nuts    partial  -       -          -     saved
    exchangeable binomial          dynamax  map     complete outputs covariates dates saved
    exchangeable student_t         parallel svi     -        -       -          -     -
    trend        gaussian          dense    svi     complete -       -          dates -
    trend        poisson           dynamax  map     none     outputs covariates -     saved
    trend        negative_binomial kalman   map     partial  -       -          -     -
    trend        bernoulli         parallel nuts    partial  -       -          -     -
    trend        binomial          kalman   laplace complete outputs covariates dates saved
    trend        student_t         dynamax  map     -        outputs -          -     -
    cycle        gaussian          kalman   nuts    partial  outputs covariates dates saved
    cycle        poisson           dense    laplace none     -       -          dates saved
    cycle        negative_binomial dense    svi     -        -       -          -     -
    cycle        bernoulli         parallel map     -        -       -          dates saved
    cycle        binomial          dynamax  map     partial  outputs -          -     -
    cycle        student_t         dense    map     complete outputs covariates dates -
    truncated    gaussian          dynamax  map     complete outputs -          -     -
    truncated    poisson           dense    svi     partial  outputs covariates -     -
    truncated    negative_binomial parallel map     complete -       -          dates saved
    truncated    bernoulli         dynamax  laplace none     -       -          dates -
    truncated    binomial          parallel nuts    -        outputs covariates dates saved
    truncated    student_t         kalman   svi     -        outputs covariates dates -
    markov       gaussian          kalman   nuts    -        -       -          dates -
    markov       poisson           parallel nuts    -        outputs -          -     saved
    markov       negative_binomial dynamax  nuts    complete outputs -          dates saved
    markov       bernoulli         kalman   map     none     outputs covariates dates -
    markov       binomial          dynamax  svi     none     -       -          -     -
    markov       student_t         dense    laplace partial  -       covariates -     saved
    formula      gaussian          dense    laplace complete -       -          dates saved
    formula      poisson           dense    nuts    complete -       -          dates -
    formula      negative_binomial dense    svi     -        -       -          dates saved
    formula      bernoulli         dense    svi     complete outputs -          -     -
    formula      binomial          dense    map     partial  outputs -          -     saved
    formula      student_t         dense    nuts    none     -       covariates -     saved
"""

# These cases run in the README's test command. The others require `-m thorough`.
QUICK_CASES = [
    "exchangeable-student_t-parallel-svi",
    "markov-gaussian-kalman-nuts-dates",
    "formula-gaussian-dense-laplace-complete-dates-saved",
]
# These cases also run the exact sampler of the latent function. They cover each non-Gaussian
# likelihood and each solver. The other cases predict from the Gaussian approximation of expectation
# propagation, which compiles in half the time.
EXACT_SAMPLER_CASES = [
    "cycle-poisson-dense-laplace-none-dates-saved",
    "truncated-negative_binomial-parallel-map-complete-dates-saved",
    "markov-bernoulli-kalman-map-none-outputs-covariates-dates",
    "markov-binomial-dynamax-svi-none",
    "cycle-student_t-dense-map-complete-outputs-covariates-dates",
]
# The posterior of four pooling spreads, given two short series, is far from Gaussian. The fit must
# warn that the Laplace approximation is poor.
NON_GAUSSIAN_CASE = "markov-student_t-dense-laplace-partial-covariates-saved"
DRAW_COUNT = 200

ROWS = simulate_table({"a": 14, "b": 12}, ["g", "r"], seed=2)
NEW_ROWS = pd.DataFrame({"t": [16.0, 3.33, 8.0], "x": [0.5, -1.0, 0.0]})
# The prior is far below the variance of the data, so an incorrect likelihood shifts the posterior.
VARIANCE_PRIOR = dist.LogNormal(-2.0, 0.5)


def build_markov_kernel():
    return Fading(2 * numpyro.sample("power", VARIANCE_PRIOR), 4.0)


# Each value is a kernel and the name of a site whose prior is VARIANCE_PRIOR.
KERNELS = {
    "exchangeable": (
        sb.matern12_kernel(VARIANCE_PRIOR) + sb.matern12_kernel(VARIANCE_PRIOR),
        "kernel1.variance",
    ),
    "trend": (sb.brownian_kernel(VARIANCE_PRIOR) + sb.linear_kernel(0.01), "kernel1.variance"),
    "cycle": (
        sb.sho_kernel(VARIANCE_PRIOR, 7.0, 1.0) + sb.cosine_kernel(0.4, dist.LogNormal(1.1, 0.02)),
        "kernel1.variance",
    ),
    "truncated": (sb.rbf_kernel(VARIANCE_PRIOR, 2.0), "variance"),
    "markov": (build_markov_kernel, "power"),
    "formula": (Triangle(VARIANCE_PRIOR, 3.0), "variance"),
}


def compute_kernel_covariance(kernel_name, draw, s, t, origin):
    """Evaluate ``KERNELS[kernel_name]`` in closed form at times ``s`` and ``t``."""
    variance = draw[KERNELS[kernel_name][1]]
    match kernel_name:
        case "exchangeable":
            return sum(
                draw[f"{term}.variance"] * np.exp(-abs(s - t) / draw[f"{term}.length_scale"])
                for term in ("kernel1", "kernel2")
            )
        case "trend":
            return oracles.compute_brownian(s, t, variance, origin) + 0.01 * (s - origin) * (
                t - origin
            )
        case "cycle":
            cosine = 0.4 * np.cos(2 * np.pi * (s - t) / draw["kernel2.period"])
            return oracles.compute_sho(s, t, variance, 7.0, 1.0) + cosine
        case "truncated":
            return variance * np.exp(-((s - t) ** 2) / 8)
        case "markov":
            growth = (1 + s / 10) * (1 + t / 10)
            return 2 * variance * growth * np.exp(-abs(s - t) / 4) * np.cos(s - t)
    return variance * np.maximum(0, 1 - abs(s - t) / 3)


class PairwiseCase(NamedTuple):
    """A test configuration, with one value for each key of ``FEATURES``."""

    kernel: str
    likelihood: str = "gaussian"
    solver: str = "auto"
    method: str = "laplace"
    pooling: str | None = None
    outputs: str | None = None
    covariates: str | None = None
    dates: str | None = None
    saved: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def rows(self):
        """The data to fit. Column ``size`` is the exposure or the number of trials."""
        rows = ROWS if self.pooling else ROWS[ROWS.star == "a"]
        y, size = rows.y, 1 + rows.error
        match self.likelihood:
            case "poisson" | "negative_binomial":
                y = np.round(np.exp(1 + y / 2))
            case "bernoulli" | "binomial":
                size = 1 if self.likelihood == "bernoulli" else 8
                y = np.round(size * special.expit(y - y.median() + 0.01))
        return rows.assign(y=y, size=size, band=rows.band if self.outputs else "g")

    def convert_times(self, t):
        """Convert ``t`` from days to timestamps if the case uses dates."""
        start = pd.Timestamp("2020-03-25", tz="Europe/Paris")
        return start + pd.to_timedelta(t, "D") if self.dates else t

    @property
    def prediction_arguments(self):
        """The keyword arguments that predict at ``NEW_ROWS``."""
        return {
            "t_new": self.convert_times(NEW_ROWS.t),
            "covariates": self.covariates and NEW_ROWS[["x"]],
        }

    @property
    def selection_arguments(self):
        """The keyword arguments that select one series and one output."""
        return {"series": self.pooling and "b", "output": self.outputs and "r"}

    def fit(self, **options):
        rows = self.rows
        if self.likelihood != "gaussian":
            data = latent_oracles.NonGaussianData(self.likelihood, rows.t, rows.y, rows["size"])
            options["likelihood"] = data.likelihood(None)
        if self.likelihood in ("gaussian", "student_t"):
            options["y_error"] = rows.error
        return sb.fit(
            KERNELS[self.kernel][0],
            self.convert_times(rows.t),
            rows.y,
            solver=self.solver,
            method=self.method,
            series=self.pooling and rows.star,
            pooling=self.pooling,
            output=self.outputs and rows.band,
            covariates=self.covariates and rows[["x"]],
            **{"chains": 1, "draws": DRAW_COUNT, "progress": False} | options,
        )

    def save_and_load(self, posterior, directory):
        posterior.save(directory / "saved.nc")
        loaded = sb.load(directory / "saved.nc", kernel=KERNELS[self.kernel][0])
        assert loaded.plan == posterior.plan
        return loaded


CASES = [
    PairwiseCase(*(None if word == "-" else word for word in line.split()))
    for line in COVERING_SET.strip().splitlines()
]
# These cases run SMC with each feature of the Gaussian models for which it is the default.
SMC_CASES = [
    PairwiseCase("exchangeable", "gaussian", "kalman", "smc", "complete", "outputs", "covariates"),
    PairwiseCase("trend", "gaussian", "kalman", "smc", "none", dates="dates", saved="saved"),
    PairwiseCase("cycle", "gaussian", "parallel", "smc", outputs="outputs"),
    PairwiseCase("truncated", "gaussian", "kalman", "smc", covariates="covariates"),
    PairwiseCase("markov", "gaussian", "kalman", "smc", saved="saved"),
    PairwiseCase("formula", "gaussian", "dense", "smc", "complete"),
]


class Oracle:
    """A dense reference model of one series at one posterior draw.

    It reads only ``draw``, the default priors and the covariate center from the fit.
    """

    def __init__(self, case, star, model, draw):
        self.case, self.model, self.draw = case, model, draw
        rows = case.rows[case.rows.star == star]
        self.origin = (rows if case.pooling == "none" else case.rows).t.min()
        self.rows = rows.dropna()
        self.data_covariance = self.compute_covariance(self.rows, self.rows)
        noise_sd = np.hypot(self.get_band_parameter("noise", self.rows), self.rows.error.to_numpy())
        y, prior_mean = self.rows.y.to_numpy(), self.compute_prior_mean(self.rows)
        if case.likelihood == "gaussian":
            self.residual, self.noise_variance = y - prior_mean, noise_sd**2
            return
        size = noise_sd if case.likelihood == "student_t" else self.rows["size"].to_numpy()
        data = latent_oracles.NonGaussianData(case.likelihood, None, y, size)
        shape = draw.get("df", draw.get("concentration"))
        self.log_density = lambda f: data.log_density(prior_mean + f, shape)
        self.residual, self.noise_variance = latent_oracles.fit_pseudo_observations(
            self.log_density, self.data_covariance
        )

    def get_band_parameter(self, path, rows):
        """Return the value of parameter ``path`` for the band of each row, or 1 if it is absent."""
        values = np.broadcast_to(self.draw.get(path, 1.0), 2)
        return values[(rows.band == "r").to_numpy(int)]

    def get_mean_priors(self, rows):
        return [
            self.model.priors[f"mean[{band}]" if self.case.outputs else "mean"]
            for band in rows.band
        ]

    def compute_covariate_effect(self, rows):
        """Return the mean of the covariate effect and its loading on a standard normal variable.

        Complete and partial pooling sample the coefficient, so the loading is zero.
        """
        if not self.case.covariates:
            return np.zeros((2, len(rows)))
        x = rows.x.to_numpy() - self.model.covariate_center
        if self.case.pooling in ("complete", "partial"):
            return x * self.draw["coefficients"], 0 * x
        return 0 * x, x * self.model.priors["coefficients"].scale

    def compute_prior_mean(self, rows):
        intercepts = np.array([prior.loc for prior in self.get_mean_priors(rows)])
        return intercepts + self.compute_covariate_effect(rows)[0]

    def compute_covariance(self, left_rows, right_rows, draw=None):
        # With dates, the kernel's input is the number of days since the first date.
        time_offset = self.origin if self.case.dates else 0.0
        s, t = (rows.t.to_numpy() - time_offset for rows in (left_rows, right_rows))
        signal = compute_kernel_covariance(
            self.case.kernel, draw or self.draw, s[:, None], t, self.origin - time_offset
        )
        amplitude_products = np.outer(
            self.get_band_parameter("amplitude", left_rows),
            self.get_band_parameter("amplitude", right_rows),
        )
        is_same_band = left_rows.band.to_numpy()[:, None] == right_rows.band.to_numpy()
        intercept_variances = np.array(
            [prior.scale**2 for prior in self.get_mean_priors(right_rows)]
        )
        intercept_covariance = is_same_band * intercept_variances
        effect_covariance = np.outer(
            self.compute_covariate_effect(left_rows)[1],
            self.compute_covariate_effect(right_rows)[1],
        )
        return amplitude_products * signal + intercept_covariance + effect_covariance

    def predict(self, band):
        """Return the mean and variance at ``NEW_ROWS``, given Gaussian pseudo-observations."""
        new_rows = NEW_ROWS.assign(band=band)
        cross_covariance = self.compute_covariance(new_rows, self.rows)
        total_covariance = self.data_covariance + np.diag(self.noise_variance)
        gain = np.linalg.solve(total_covariance, cross_covariance.T).T
        variance = np.diag(self.compute_covariance(new_rows, new_rows) - gain @ cross_covariance.T)
        return self.compute_prior_mean(new_rows) + gain @ self.residual, variance

    def predict_exactly(self, band, sample_count, rng):
        """Return the mean and variance at ``NEW_ROWS`` under the exact likelihood.

        The estimate uses ``sample_count`` importance samples of the latent function.
        """
        new_rows, row_count = NEW_ROWS.assign(band=band), len(self.rows)
        eigenvalues, eigenvectors = np.linalg.eigh(self.data_covariance)
        is_nonzero = eigenvalues > 1e-9
        eigenvectors, sd = eigenvectors[:, is_nonzero], np.sqrt(eigenvalues[is_nonzero])
        covariance_sqrt = eigenvectors * sd
        proposal_scale = np.linalg.inv(
            np.eye(len(sd)) + covariance_sqrt.T / self.noise_variance @ covariance_sqrt
        )
        proposal_mean = proposal_scale @ covariance_sqrt.T @ (self.residual / self.noise_variance)
        proposal = stats.multivariate_t(proposal_mean, proposal_scale, df=row_count / 2, seed=rng)
        z = proposal.rvs(sample_count)
        log_joint = self.log_density(z @ covariance_sqrt.T).sum(axis=1) - (z**2).sum(axis=1) / 2
        weights = special.softmax(log_joint - proposal.logpdf(z))
        loadings = self.compute_covariance(new_rows, self.rows) @ eigenvectors / sd
        mean = weights @ z @ loadings.T
        prior_variance = np.diag(self.compute_covariance(new_rows, new_rows))
        conditional_variance = prior_variance - (loadings**2).sum(axis=1)
        variance = conditional_variance + weights @ (z @ loadings.T - mean) ** 2
        return self.compute_prior_mean(new_rows) + mean, variance

    def compute_log_evidence(self, site, log_ratios):
        """Return the log evidence with the variance at ``site`` multiplied by each ratio."""
        base_covariance = self.compute_covariance(self.rows, self.rows, self.draw | {site: 0.0})
        scaled_term = np.exp(log_ratios)[:, None, None] * (self.data_covariance - base_covariance)
        total_covariance = base_covariance + scaled_term + np.diag(self.noise_variance)
        quadratic_form = np.linalg.solve(total_covariance, self.residual) @ self.residual
        return -(quadratic_form + np.linalg.slogdet(total_covariance)[1]) / 2


def build_oracles(case, posterior, star):
    """Return one ``Oracle`` of series ``star`` for each posterior draw."""
    series_posterior = posterior.select(star) if case.pooling else posterior
    variables = series_posterior.groups["posterior"].data_vars
    arrays = {name: variable.values[0] for name, variable in variables.items()}
    draws = zip(*arrays.values(), strict=True)
    model = series_posterior.fit_state.model
    return [Oracle(case, star, model, dict(zip(arrays, draw, strict=True))) for draw in draws]


def compute_conditional_scores(case, group_oracles):
    """Compare a sampled log variance with its full conditional posterior, by quadrature.

    ``group_oracles`` holds one oracle for each series that shares the variance. Return the normal
    score of the log variance, which is standard normal for exact draws, and its distance from the
    conditional mode in standard deviations.
    """
    site, draw = KERNELS[case.kernel][1], group_oracles[0].draw
    prior_mean, prior_sd = VARIANCE_PRIOR.loc, VARIANCE_PRIOR.scale
    if case.pooling == "partial":
        prior_mean, prior_sd = np.log(draw[f"{site}.population"]), draw[f"{site}.spread"]
    offsets = min(prior_sd, 1.0) * np.linspace(-8, 8, 321)
    log_density = sum(oracle.compute_log_evidence(site, offsets) for oracle in group_oracles)
    log_density += stats.norm.logpdf(np.log(draw[site]) + offsets, prior_mean, prior_sd)
    weights, (log_left, log_center, log_right) = special.softmax(log_density), log_density[159:162]
    score = special.ndtri(weights[:160].sum() + weights[160] / 2)
    curvature = 2 * log_center - log_left - log_right
    return score, (log_right - log_left) / 2 / np.sqrt(curvature) if curvature > 0 else np.inf


def compute_prediction_errors(actual, predictions):
    """Return the error of the mean in standard deviations, and the relative error of ``sd``.

    The reference is the equal-weight mixture of ``predictions``, which are (mean, variance) pairs.
    """
    means, variances = np.moveaxis(predictions, 1, 0)
    sd = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    return np.array([(actual["mean"] - means.mean(axis=0)) / sd, actual["sd"] / sd - 1])


def select_labels(result, **labels):
    return result.sel({name: label for name, label in labels.items() if name in result.dims})


def check_components_sum_to_prediction(case, posterior):
    expected = posterior.predict(**case.prediction_arguments, scale="latent", draws=4)["mean"]
    for center in (True, False):
        components = posterior.components(**case.prediction_arguments, center=center, draws=4)
        actual = components["mean"].sum("component")
        assert_allclose(actual, expected, atol=1e-7, equal_nan=False)


def check_samples_and_prediction_intervals(case, posterior):
    samples = posterior.sample(**case.prediction_arguments, draws=3)
    expected_dims = []
    if case.pooling:
        expected_dims.append("series")
    if case.outputs:
        expected_dims.append("output")
    assert samples.dims[1:-1] == tuple(expected_dims)
    assert np.isfinite(samples).all()
    prediction = posterior.predict(**case.selection_arguments, include_noise=True, draws=4)
    assert prediction.sizes["time"] > 0
    assert (prediction["lower"] <= prediction["median"]).all()
    assert (prediction["median"] <= prediction["upper"]).all()
    assert (prediction["sd"] > 0).any()


def check_loo_and_backtest(case, posterior):
    assert np.isfinite(posterior.loo().elpd_i).sum() == case.rows.y.count()
    times = case.rows.dropna().groupby("star").t
    expected_count = sum((t > t.max() - 3.0).sum() for _, t in times)
    assert posterior.backtest(3.0, folds=1, refit=False).scores["points"].iloc[-1] == expected_count


def check_residuals_and_diagnostics(case, posterior):
    assert np.isfinite(posterior.residuals()["innovation"]).sum() == case.rows.y.count()
    # There are too few rows for the residual tests, and the only covariate is not constant.
    findings = posterior.diagnose()
    assert findings[: len(posterior.plan.findings)] == list(posterior.plan.findings)
    assert not re.search("autocorrelated|heteroscedastic|covariate", " ".join(findings))
    assert ("effective sample size is only" in " ".join(findings)) == (
        case.method in ("smc", "nuts")
    )


def check_predictive_draws_and_sensitivity(case, posterior):
    for group in ("prior_predictive", "posterior_predictive"):
        assert getattr(posterior, group)(draws=3)[group]["y"].shape == (1, 3, case.rows.y.count())
    if case.method != "map" and not posterior.fit_state.model.missing_code:
        assert len(posterior.sensitivity()) == len(posterior.summary()) > 0


def check_plots(case, posterior):
    for plot in (posterior.plot, posterior.plot_components, posterior.plot_diagnostics):
        assert plot().axes[0].has_data()
    plt.close("all")


POSTERIOR_CHECKS = [
    check_components_sum_to_prediction,
    check_samples_and_prediction_intervals,
    check_loo_and_backtest,
    check_residuals_and_diagnostics,
    check_predictive_draws_and_sensitivity,
    check_plots,
]


def test_cases_cover_every_supported_feature_pair():
    for (i, first_values), (j, second_values) in combinations(enumerate(FEATURES.values()), 2):
        covered_pairs = {(case[i], case[j]) for case in CASES}
        missing_pairs = set(product(first_values, second_values)) - covered_pairs
        assert missing_pairs <= set(UNSUPPORTED_PAIRS)
    assert {*QUICK_CASES, *EXACT_SAMPLER_CASES, NON_GAUSSIAN_CASE} <= set(map(str, CASES))


@pytest.mark.parametrize(("kernel", "solver"), UNSUPPORTED_PAIRS)
def test_unsupported_kernel_and_solver_pair_raises_value_error(kernel, solver):
    with pytest.raises(ValueError, match=r'Triangle has no state-space form\. Use .* "dense"'):
        PairwiseCase(kernel, solver=solver).fit()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if str(case) in QUICK_CASES else pytest.mark.thorough)
        for case in CASES + SMC_CASES
    ],
    ids=str,
)
def test_fit_matches_oracle(case, tmp_path, monkeypatch):
    posterior = case.fit()
    assert posterior.plan.solver == case.solver
    posterior = case.save_and_load(posterior, tmp_path) if case.saved else posterior
    oracles_by_star = {
        star: build_oracles(case, posterior, star) for star in case.rows.star.unique()
    }
    draw_counts = [len(star_oracles) for star_oracles in oracles_by_star.values()]
    expected_draw_count = 1 if case.method == "map" else DRAW_COUNT
    series_count = 2 if case.pooling else 1
    assert draw_counts == [expected_draw_count] * series_count
    options = case.prediction_arguments | {"scale": "latent", "draws": DRAW_COUNT}

    # Expectation propagation stops before its fixed point, and a kernel may have truncation error.
    is_exact = case.likelihood == "gaussian" and not posterior.plan.approximation
    monkeypatch.setattr(chains, "MAX_GAUSSIAN_SKEWNESS", np.inf)
    gaussian_prediction = posterior.predict(**options)
    for star, band in product(oracles_by_star, case.rows.band.unique()):
        actual = select_labels(gaussian_prediction, series=star, output=band)
        errors = compute_prediction_errors(
            actual, [oracle.predict(band) for oracle in oracles_by_star[star]]
        )
        assert_allclose(errors, 0, atol=1e-7 if is_exact else 0.02)

    if str(case) in EXACT_SAMPLER_CASES:
        monkeypatch.undo()
        star, band = [*oracles_by_star][-1], case.rows.band.unique()[-1]
        rng = np.random.default_rng(0)
        actual = posterior.predict(**options, **case.selection_arguments)
        sample_count = 400_000 // len(oracles_by_star[star])
        expected = [
            oracle.predict_exactly(band, sample_count, rng) for oracle in oracles_by_star[star]
        ]
        assert (np.abs(compute_prediction_errors(actual, expected)).T < [0.1, 0.05]).all()

    if case.pooling == "complete":
        groups = [oracles_by_star.values()]
    else:
        groups = [[star_oracles] for star_oracles in oracles_by_star.values()]
    normal_scores, distances = np.transpose(
        [
            compute_conditional_scores(case, group_oracles)
            for group in groups
            for group_oracles in zip(*group, strict=True)
        ]
    )
    if case.method == "map":
        assert_allclose(distances, 0, atol=0.02 if is_exact and case.pooling != "partial" else 0.2)
    elif str(case) == NON_GAUSSIAN_CASE:
        assert (np.abs(normal_scores) > 4).mean() > 0.05
        assert "Laplace's Gaussian fits the posterior poorly" in posterior.plan.warning
    else:
        # The bounds are three standard errors at an effective sample size of 150.
        assert abs(normal_scores.mean()) < 0.25
        assert 0.82 < normal_scores.std() < 1.18

    # Rotate through POSTERIOR_CHECKS so that each check runs with every kernel and likelihood.
    kernel_index = FEATURES["kernel"].index(case.kernel)
    likelihood_index = FEATURES["likelihood"].index(case.likelihood)
    check_index = (kernel_index + likelihood_index) % len(POSTERIOR_CHECKS)
    POSTERIOR_CHECKS[check_index](case, posterior)


@pytest.mark.slow
@pytest.mark.thorough
def test_partially_pooled_fit_passes_every_posterior_check(tmp_path):
    case = PairwiseCase("trend", pooling="partial", outputs="yes", covariates="yes", dates="yes")
    posterior = case.fit(draws=30)
    assert np.isfinite(posterior.summary()["mean"]).all()
    for check in POSTERIOR_CHECKS:
        check(case, posterior)
    loaded = case.save_and_load(posterior, tmp_path)
    expected = posterior.predict(**case.prediction_arguments)
    actual = loaded.predict(**case.prediction_arguments)
    assert_allclose(actual["mean"], expected["mean"], atol=1e-9)


def test_independent_fit_uses_per_series_time_origin(tmp_path):
    case, kernel = PairwiseCase("markov", pooling="none", dates="yes"), Fading(1.5, 4.0)
    rows = ROWS.assign(t=case.convert_times(ROWS.t + 5 * (ROWS.star == "b")))
    series_rows, t_new = rows[rows.star == "b"], case.convert_times(NEW_ROWS.t + 5)
    options = {"noise": 0.3, "mean": 0.0, "solver": "dense", "method": "map", "progress": False}
    single_fit = sb.fit(kernel, series_rows.t, series_rows.y, **options)
    independent_fit = sb.fit(kernel, rows.t, rows.y, series=rows.star, pooling="none", **options)
    independent_fit.save(tmp_path / "saved.nc")
    loaded = sb.load(tmp_path / "saved.nc", kernel=kernel)
    for posterior, label in [
        (independent_fit, "b"),
        (independent_fit.select("b"), None),
        (loaded, "b"),
    ]:
        actual = posterior.predict(t_new, series=label)
        assert_allclose(actual["mean"], single_fit.predict(t_new)["mean"])
    scores = independent_fit.backtest(3.0, folds=1, refit=True).scores.loc["b"]
    assert_allclose(scores, single_fit.backtest(3.0, folds=1).scores[:1])


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("pooling", ["complete", "none"])
def test_backtest_refits_each_series(pooling):
    options = {"series": ROWS.star, "pooling": pooling, "method": "map", "progress": False}
    posterior = sb.fit(sb.matern12_kernel(), ROWS.t, ROWS.y, **options)
    without_refit, with_refit = (
        posterior.backtest(3.0, folds=1, refit=refit) for refit in (False, True)
    )
    assert not with_refit.hyperparameters_saw_held_out
    assert without_refit.scores.index.equals(with_refit.scores.index)
    assert (without_refit.scores["log_score"] != with_refit.scores["log_score"]).all()
