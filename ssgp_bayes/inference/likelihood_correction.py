"""Measure the error of a non-Gaussian likelihood's approximation, and correct the draws for it.

The sampler uses the Laplace approximation where that is close to expectation propagation (EP), and
EP elsewhere. Importance sampling then measures EP against the exact evidence, and the draws are
reweighted for each error that is significant. Importance sampling can fail for heavy tails, which
then use the exact scheme in ``augmentation``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array
from scipy import special

from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.inference.augmentation import sample_augmented_posterior
from ssgp_bayes.inference.log_density import LogDensity, Point, draw_key
from ssgp_bayes.inference.result import InferenceResult, Variables
from ssgp_bayes.inference.run import InferenceRun
from ssgp_bayes.inference.smc import resample_systematically
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.likelihoods.base import Likelihood, ScaleMixture
from ssgp_bayes.model.plan import MAX_ERROR_NATS, LikelihoodApproximationReport
from ssgp_bayes.model.single_series import EP_LAPLACE_DIFFERENCE_SITE
from ssgp_bayes.posterior.evidence import LogEstimate

# Limits on the sd of the Laplace error. At the first, reweighting loses a seventh of the ESS.
_MAX_ERROR_BEFORE_SAMPLING_NATS, _MAX_ERROR_AFTER_SAMPLING_NATS = 0.4, 0.8
_MEASURED_DRAW_COUNT, _MAX_ROUNDS = 48, 8
# The budget of the rounds that measure the error, each of which is charged as one gradient.
_MEASUREMENT_OPERATIONS = 2e6
_TARGET_NOISE_NATS, _MAX_NOISE_NATS = 0.3, 0.4
_MIN_EFFICIENCY = 0.3


@dataclass(frozen=True)
class LikelihoodApproximationController:
    """The current choice between the Laplace approximation and expectation propagation."""

    likelihood: Likelihood | None
    """``None`` for Gaussian noise, which needs no approximation."""
    can_reweight: bool
    has_exact_scheme: bool
    uses_expectation_propagation: bool
    laplace_error: float | None = None
    """The standard deviation of the Laplace error across draws, when it was last measured."""

    @classmethod
    def from_likelihood(
        cls, likelihood: Likelihood | None, method: str, is_single_series: bool
    ) -> LikelihoodApproximationController:
        return cls(
            likelihood,
            can_reweight=method != "map",
            has_exact_scheme=isinstance(likelihood, ScaleMixture) and is_single_series,
            uses_expectation_propagation=likelihood is not None and not likelihood.log_concave,
        )

    @property
    def needs_validation(self) -> bool:
        return self.likelihood is not None and not self.uses_expectation_propagation

    def validate_approximation(
        self, draws: list[Variables], is_after_sampling: bool
    ) -> LikelihoodApproximationController:
        """Return a controller with the Laplace error at ``draws``, using EP if it is too large."""
        if not self.needs_validation:
            return self
        error = float(_fill_nonfinite([draw[EP_LAPLACE_DIFFERENCE_SITE] for draw in draws]).std())
        if not self.can_reweight:
            max_error = MAX_ERROR_NATS
        elif is_after_sampling:
            max_error = _MAX_ERROR_AFTER_SAMPLING_NATS
        else:
            max_error = _MAX_ERROR_BEFORE_SAMPLING_NATS
        return replace(self, laplace_error=error, uses_expectation_propagation=error > max_error)

    def correct_draws(
        self,
        run: InferenceRun,
        result: InferenceResult,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> tuple[InferenceResult, Variables, LikelihoodApproximationReport | None]:
        """Return the draws and their variables, reweighted if necessary, and a report of that."""
        if self.likelihood is None:
            return result, run.collect_variables(result.z), None
        name, (*shape, dimension) = self.likelihood.display_name, result.z.shape
        if not dimension:
            return (
                result,
                run.collect_variables(result.z),
                LikelihoodApproximationReport(name, "expectation propagation"),
            )

        estimator = _LogRatioEstimator(run, dimension, workers, rng)
        measured_z = run.select_representative_draws(
            result if self.can_reweight else None, _MEASURED_DRAW_COUNT
        )
        error, resolution, noise, evidence_ratio = _measure_error(
            lambda: estimator.estimate_log_ratios(measured_z), run.gradient_operations
        )
        is_unimodal_sample = result.statistics is not None and result.modes is None
        if error is None and self.has_exact_scheme and is_unimodal_sample:
            exact = sample_augmented_posterior(run, result, workers, rng)
            if exact is not None:
                report = LikelihoodApproximationReport(
                    name, "the filter, exactly, given a sampled precision for each row"
                )
                return exact, run.collect_variables(exact.z), report

        variables, result = run.collect_variables(result.z), result.scale_evidence(evidence_ratio)
        log_weights, reweighted_to = np.zeros(shape), None
        laplace_error, failed_fraction, efficiency = self.laplace_error, 0.0, 1.0
        if self.can_reweight and not self.uses_expectation_propagation:
            differences = variables[EP_LAPLACE_DIFFERENCE_SITE]
            failed_fraction = 1 - np.isfinite(differences).mean()
            log_weights = _fill_nonfinite(differences.ravel()).reshape(shape)
            laplace_error = float(log_weights.std())
            result = result.scale_evidence(LogEstimate.from_log_weights(log_weights))
            if laplace_error > MAX_ERROR_NATS:
                reweighted_to = "expectation propagation"
        if self.can_reweight and error and error > max(MAX_ERROR_NATS, resolution):
            round_count = int(np.clip(np.ceil((noise / _TARGET_NOISE_NATS) ** 2), 1, _MAX_ROUNDS))
            z = result.z.reshape(-1, dimension)
            log_ratios = np.hstack([estimator.estimate_log_ratios(z) for _ in range(round_count)])
            log_weights += special.logsumexp(log_ratios, axis=1).reshape(shape)
            reweighted_to = "the exact posterior"
        if reweighted_to:
            result, variables, efficiency = _resample_draws(result, variables, log_weights, rng)
        if (failed_fraction := max(failed_fraction, estimator.max_failed_fraction)) > 0:
            result = result.with_warning(
                "The correction of the likelihood's approximation is not finite at "
                f"{failed_fraction:.2%} of the draws, even after a retry, so those draws have the "
                "median correction. Narrow the prior of the kernel's variance, or sample the "
                "function with sb.latent_gp."
            )
        scheme = "Laplace's approximation"
        if self.uses_expectation_propagation:
            scheme = "expectation propagation"
        report = LikelihoodApproximationReport(
            name, scheme, laplace_error, error, resolution, reweighted_to, efficiency
        )
        return result, variables, report


class _LogRatioEstimator:
    """Importance sampling estimates of the log ratio of the exact evidence to that of EP."""

    def __init__(
        self, run: InferenceRun, dimension: int, workers: WorkerPool, rng: np.random.Generator
    ) -> None:
        self._program = run.compile_async(_sample_log_ratios, np.zeros(dimension), draw_key(rng))
        self._workers, self._rng = workers, rng
        self.max_failed_fraction = 0.0

    def estimate_log_ratios(self, z: np.ndarray) -> np.ndarray:
        """Return two independent estimates at each row of ``z``. Retry non-finite ones once."""
        log_ratios = self._sample(z)
        if (is_failed := ~np.isfinite(log_ratios).all(axis=1)).any():
            log_ratios[is_failed] = self._sample(z[is_failed])
        failed_fraction = (~np.isfinite(log_ratios).all(axis=1)).mean()
        self.max_failed_fraction = max(self.max_failed_fraction, failed_fraction)
        return _fill_nonfinite(log_ratios)

    def _sample(self, z: np.ndarray) -> np.ndarray:
        keys = [draw_key(self._rng) for _ in z]
        log_ratios = self._workers.map_chunked(
            "importance sampling", lambda i: self._program(z[i], keys[i]), range(len(z))
        )
        return np.array(log_ratios)


class _ErrorMeasurement(NamedTuple):
    error: float | None
    """The standard deviation of EP's error. ``None`` if the estimates are too noisy."""
    resolution: float
    """The smallest error that can be distinguished from Monte Carlo noise."""
    noise: float
    """The Monte Carlo standard deviation of one round."""
    evidence_ratio: LogEstimate | None
    """The exact evidence over that of EP. ``None`` if the estimates are too noisy."""


def _measure_error(
    estimate_log_ratios: Callable[[], np.ndarray], gradient_operations: float
) -> _ErrorMeasurement:
    """Add rounds of importance sampling until they resolve EP's error or exhaust the budget.

    The two estimates at a draw have only the error in common, so its variance is their covariance.
    Very noisy estimates also have a bias in common, so they give no measurement.
    """
    rounds = []
    for _ in range(int(np.clip(_MEASUREMENT_OPERATIONS / gradient_operations, 1, _MAX_ROUNDS))):
        rounds.append(estimate_log_ratios())
        first, second = special.logsumexp(rounds, axis=0).T
        noise_variance = np.var(first - second) / 2
        error = np.sqrt(max(np.cov(first, second, ddof=0)[0, 1], 0.0))
        resolution = np.sqrt(3 * noise_variance / np.sqrt(len(first)))
        is_reliable = noise_variance < _MAX_NOISE_NATS**2
        if resolution <= MAX_ERROR_NATS or (is_reliable and resolution <= error / 2):
            break
    noise = float(np.sqrt(noise_variance * len(rounds) / 2))
    if not is_reliable:
        return _ErrorMeasurement(None, float(resolution), noise, None)
    ratio = LogEstimate.from_log_weights(np.logaddexp(first, second) - np.log(2 * len(rounds)))
    return _ErrorMeasurement(float(error), float(resolution), noise, ratio)


def _resample_draws(
    result: InferenceResult, variables: Variables, log_weights: np.ndarray, rng: np.random.Generator
) -> tuple[InferenceResult, Variables, float]:
    """Return the resampled draws and variables, and the relative ESS of the weights.

    Systematic resampling keeps the order of each chain, which R-hat and ESS depend on.
    """
    weights = special.softmax(log_weights, axis=1)
    chain_count, draw_count = weights.shape
    indices = resample_systematically(log_weights, draw_count, rng)

    def resample(values: np.ndarray) -> np.ndarray:
        return values[np.arange(chain_count)[:, None], indices]

    # The divergence flags are not resampled, so that every divergence is still reported.
    statistics = result.statistics and {
        name: values if name == "diverging" else resample(values)
        for name, values in result.statistics.items()
    }
    result = result._replace(
        z=resample(result.z),
        statistics=statistics,
        modes=None if result.modes is None else resample(result.modes),
    )
    efficiency = float(np.mean(1 / (weights**2).sum(axis=1)) / draw_count)
    if efficiency < _MIN_EFFICIENCY:
        result = result.with_warning(
            "Reweighting for the likelihood's approximation reduces the effective sample size to "
            f"{efficiency:.0%} of the draws. Increase draws, or sample the function itself with "
            "sb.latent_gp."
        )
    return result, {name: resample(values) for name, values in variables.items()}, efficiency


def _fill_nonfinite(corrections: Any) -> np.ndarray:
    """Replace each correction that is not finite with the median one."""
    values = np.ma.masked_invalid(corrections)
    return values.filled(float(np.ma.median(values)) if values.count() else 0.0)


def _sample_log_ratios(density: LogDensity, z: Point, key: Array) -> Array:
    return density.replay(lambda: density.model.estimate_log_evidence_ratios(wrap_key(key)), z)[1]
