"""Residual diagnostics: autocorrelation, heteroscedasticity and outliers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from ssgp_bayes.data.labels import format_labels, summarize_series_messages
from ssgp_bayes.kernels.parameters import PERIOD
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.latent.pseudo_observations import LikelihoodData, SmoothedMarginals
from ssgp_bayes.likelihoods.base import has_link
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.posterior import systems
from ssgp_bayes.posterior.draw_batches import iterate_loo_residuals
from ssgp_bayes.posterior.prior_diagnostics import diagnose_priors
from ssgp_bayes.posterior.residuals import compute_autocorrelation, compute_innovations
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.solvers.batching import concatenate_chunks

_OUTLIER_DRAW_COUNT = 16
# The false positive rate of each diagnostic, over all the series together.
_SIGNIFICANCE_LEVEL = 1e-3
_MAX_LAG, _MIN_AUTOCORRELATION, _MIN_TEST_ROWS = 40, 0.15, 20
# The heteroscedasticity test compares the scales of blocks of consecutive rows.
_MAX_BLOCK_COUNT, _MIN_BLOCK_ROWS, _MIN_SCALE_RATIO = 8, 15, 2.0


def diagnose_model(collection: SeriesCollection, with_priors: bool) -> list[str]:
    """Run every diagnostic on every series. Several series share one finding per diagnostic."""
    diagnostics = {
        "have a kernel term whose parameters are misleading": diagnose_kernel_terms,
        "have autocorrelated or heteroscedastic residuals": diagnose_innovations,
        "have outliers": diagnose_outliers,
    }
    findings = []
    if collection.dataset.emissions is not None:
        diagnostics = {"": diagnose_state_space_model}
    elif collection.dataset.is_latent:
        diagnostics = {name: x for name, x in diagnostics.items() if x is diagnose_kernel_terms}
    if with_priors and collection.are_independent:
        predicate = "have a prior-data conflict or an unidentified parameter"
        diagnostics = {predicate: diagnose_priors} | diagnostics
    elif with_priors:
        findings += diagnose_priors(collection.members[0])
    for predicate, diagnose in diagnostics.items():
        by_series = [diagnose(posterior) for posterior in collection.iterate_series("diagnosing")]
        if collection.names is None:
            findings += by_series[0]
            continue
        labeled = zip(collection.names.tolist(), by_series, strict=True)
        if messages := {label: " ".join(texts) for label, texts in labeled if texts}:
            findings.append(summarize_series_messages(messages, len(by_series), predicate))
    return findings


def diagnose_kernel_terms(posterior: SeriesPosterior) -> list[str]:
    """Collect each kernel term's findings on its own inferred parameters."""
    return [
        f"{leaf.format_label(prefix)} {finding}"
        for prefix, leaf in posterior.kernel.iter_leaves()
        for finding in leaf.diagnose_parameters(
            [name for name in leaf.get_roles() if prefix + name in posterior.draws]
        )
    ]


def diagnose_innovations(posterior: SeriesPosterior) -> list[str]:
    """Test the innovations for autocorrelation and for heteroscedasticity."""
    if posterior.row_index.observed_count < _MIN_TEST_ROWS:
        return []
    innovations = compute_innovations(posterior)
    autocorrelation = _describe_autocorrelation(innovations, posterior.series_count)
    scale_change = _describe_heteroscedasticity(innovations, posterior.series_count)
    log_remedy = _recommend_logarithm(posterior) if autocorrelation or scale_change else None
    findings = []
    if autocorrelation:
        remedy = "Add a kernel term for it, such as a periodic or a less smooth kernel"
        if any(role == PERIOD for _, role in get_parameter_entries(posterior.kernel).values()):
            remedy = (
                "If that lag is the period of a term, make the term quasi-periodic by multiplying "
                "it by a Matérn kernel. Otherwise add a term for that time scale"
            )
        remedy += "; plot_residuals() shows the autocorrelation function."
        findings.append(
            f"The residuals are autocorrelated: {autocorrelation}. {log_remedy or remedy}"
        )
    if scale_change:
        remedy = "Fit with noise=sb.HeteroscedasticNoise(), or give each row's sd as y_error."
        if has_link(posterior.model.likelihood):
            remedy = "Check the exposure or trials, or use a likelihood with overdispersion."
        findings.append(
            f"The residuals are heteroscedastic: {scale_change}. Prediction intervals are too wide "
            f"at some times and too narrow at others. {log_remedy or remedy}"
        )
    return findings


def _describe_autocorrelation(residuals: np.ndarray, test_count: int) -> str | None:
    """Describe the largest autocorrelation, if it is large and the Ljung–Box test rejects.

    ``test_count`` is the Bonferroni factor.
    """
    if (row_count := len(residuals)) < _MIN_TEST_ROWS:
        return None
    # Normal scores of the ranks, so that outliers neither mask nor create an autocorrelation.
    scores = special.ndtri(stats.rankdata(residuals) / (row_count + 1))
    correlations = compute_autocorrelation(scores, min(_MAX_LAG, row_count // 5))
    lags = np.arange(1, len(correlations) + 1)
    statistic = row_count * (row_count + 2) * np.sum(correlations**2 / (row_count - lags))
    p_value, level = stats.chi2.sf(statistic, len(lags)), _SIGNIFICANCE_LEVEL / test_count
    largest = np.argmax(np.abs(correlations))
    if not p_value < level or abs(correlations[largest]) < _MIN_AUTOCORRELATION:
        return None
    return (
        f"the autocorrelation is {correlations[largest]:.2f} at a lag of {lags[largest]} "
        f"observation(s) (threshold ±{_MIN_AUTOCORRELATION}; Ljung–Box "
        f"{_format_p_value(p_value, level)})"
    )


def _describe_heteroscedasticity(residuals: np.ndarray, test_count: int) -> str | None:
    """Describe the ratio of the largest to the smallest scale of consecutive blocks of residuals.

    Return ``None`` unless it is large, and the Kruskal–Wallis test of the magnitudes rejects.
    """
    block_count = min(_MAX_BLOCK_COUNT, len(residuals) // _MIN_BLOCK_ROWS)
    if block_count < 2 or not np.ptp(np.abs(residuals)):
        return None
    blocks = np.array_split(np.abs(residuals), block_count)
    scales = np.maximum([np.median(block) for block in blocks], 1e-3)
    p_value, level = stats.kruskal(*blocks).pvalue, _SIGNIFICANCE_LEVEL / test_count
    ratio = scales.max() / scales.min()
    if not (p_value < level and ratio > _MIN_SCALE_RATIO):
        return None
    return (
        f"their median absolute value varies by a factor of {ratio:.1f}, over {block_count} blocks "
        f"of consecutive observations (threshold {_MIN_SCALE_RATIO:g}; Kruskal–Wallis "
        f"{_format_p_value(p_value, level)})"
    )


def _format_p_value(p_value: float, level: float) -> str:
    value = "p < 1e-16" if p_value < 1e-16 else f"p = {p_value:.2g}"
    return f"{value}, significance level {level:.2g}"


def _recommend_logarithm(posterior: SeriesPosterior) -> str | None:
    """Return the advice to fit ``log(y)``, if ``y`` is positive and its variance grows with it."""
    dataset, likelihood = posterior.dataset, posterior.model.likelihood
    y = dataset.y[posterior.row_index.observed]
    if dataset.outputs or dataset.transform or has_link(likelihood) or y.min() <= 0:
        return None
    differences = np.diff(y)[np.argsort(y[1:] + y[:-1], kind="stable")]
    low, *_, high = np.array_split(np.abs(differences), 3)
    p_value = stats.mannwhitneyu(high, low, alternative="greater").pvalue
    if not p_value < _SIGNIFICANCE_LEVEL or np.median(high) < _MIN_SCALE_RATIO * np.median(low):
        return None
    return (
        'The variance of y grows with its level, so take logs: fit with transform="log". The '
        "median "
        f"absolute first difference is {np.median(high):.3g} in the top third of y and "
        f"{np.median(low):.3g} "
        f"in the bottom third (threshold: a ratio of {_MIN_SCALE_RATIO:g})."
    )


def diagnose_state_space_model(posterior: SeriesPosterior) -> list[str]:
    """Test each emission of a dynamax model for autocorrelated innovations and for outliers."""
    draw_indices, findings = posterior.select_draws(_OUTLIER_DRAW_COUNT), []
    columns = systems.compute_mean_innovations(posterior, draw_indices).T
    descriptions = [_describe_autocorrelation(x[~np.isnan(x)], len(columns)) for x in columns]
    if indices := [index for index, description in enumerate(descriptions) if description]:
        findings.append(
            f"The residuals of emission(s) {format_labels(indices)} are autocorrelated. In "
            f"emission {indices[0]}, {descriptions[indices[0]]}. Add a state for it, or infer more "
            "parameters of the dynamics."
        )
    magnitudes = np.abs(systems.compute_mean_loo_errors(posterior, draw_indices))
    if description := _describe_outliers(magnitudes[~np.isnan(magnitudes)], 1):
        step, emission = np.unravel_index(np.nanargmax(magnitudes), magnitudes.shape)
        findings.append(
            f"{description} emission {emission} of step {step}. Check them, and set those that are "
            "measurement errors to NaN."
        )
    return findings


def diagnose_outliers(posterior: SeriesPosterior) -> list[str]:
    """Test the standardized leave-one-out residuals, averaged over a few draws, for outliers."""
    dataset, likelihood = posterior.dataset, posterior.model.likelihood
    if likelihood and not likelihood.log_concave:
        return []  # A heavy-tailed likelihood models outliers.
    row_count = posterior.row_index.observed_count

    def compute_deviance(conditional: ConditionalProblem) -> Any:
        assert conditional.ep_state is not None
        smoothed = conditional.ep_state.smoothed
        return _compute_root_deviance(conditional.likelihood_data, smoothed)[:row_count]

    draw_indices, label = posterior.select_draws(_OUTLIER_DRAW_COUNT), "diagnosing"
    if likelihood:
        build_conditional = posterior.make_problem_builder()
        batches = posterior.map_draws(compute_deviance, build_conditional, draw_indices, label)
    else:
        chunks = iterate_loo_residuals(posterior, draw_indices, np.arange(row_count), label)
        batches = (chunk.error for chunk in chunks)
    magnitudes = np.abs(concatenate_chunks(batches, draw_indices.size).mean(0))
    if not (description := _describe_outliers(magnitudes, posterior.series_count)):
        return []
    row = posterior.row_index.rows[np.argmax(magnitudes)]
    location = f"row {row} of this series" if dataset.is_subseries else f"row {row}"
    alternative = "student_t_likelihood()"
    if likelihood:
        alternative = "negative_binomial_likelihood() for overdispersed counts"
    return [
        f"{description} {location} (t = {dataset.times.labels[row]}). Outliers inflate the noise "
        "and shorten the length scales: check them, and set y to NaN where they are measurement "
        f"errors. If they are valid, try {alternative}."
    ]


def _describe_outliers(magnitudes: np.ndarray, test_count: int) -> str | None:
    """Return the start of a finding on outliers, to be completed by the largest one's location."""
    threshold = -special.ndtri(_SIGNIFICANCE_LEVEL / 2 / len(magnitudes) / test_count)
    if not (outlier_count := int(np.sum(magnitudes > threshold))):
        return None
    return (
        f"{outlier_count} observation(s) are outliers: the standardized leave-one-out residual "
        f"exceeds the Bonferroni threshold of {threshold:.1f} in absolute value. The largest, "
        f"{magnitudes.max():.1f}, is"
    )


@jax.jit
def _compute_root_deviance(data: LikelihoodData, smoothed: SmoothedMarginals) -> Any:
    """Return the square root of the likelihood-ratio statistic for leaving each row's ``f`` free.

    It generalizes the absolute standardized residual to non-Gaussian likelihoods.
    """
    (f, _), cavity = smoothed
    deviance = 2 * (data.log_density(data.guess_latent_values()) - data.log_density(f))
    return jnp.sqrt(jnp.maximum(deviance, 0.0) + (f - cavity.mean) ** 2 / cavity.variance)
