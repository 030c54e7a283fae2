"""The log evidence of a fit, which the samplers record in ``sample_stats``."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

if TYPE_CHECKING:
    import xarray as xr

EVIDENCE_STATISTICS = "log_evidence", "log_evidence_error"


class LogEstimate(NamedTuple):
    """The logarithm of a Monte Carlo estimate, and the standard error of that logarithm."""

    value: float
    error: float

    @classmethod
    def from_log_weights(cls, log_weights: np.ndarray) -> LogEstimate:
        """Estimate the mean of independent weights."""
        count, weights = log_weights.size, special.softmax(log_weights).ravel()
        variance = (count * weights @ weights - 1) / max(count - 1, 1)
        log_mean = special.logsumexp(log_weights) - np.log(count)
        return cls(float(log_mean), float(np.sqrt(max(variance, 0.0))))

    def multiply(self, other: LogEstimate) -> LogEstimate:
        """Return the estimate of the product of two independent estimates."""
        return LogEstimate(self.value + other.value, float(np.hypot(self.error, other.error)))


def build_evidence_statistics(
    evidence: LogEstimate, shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Return ``evidence`` as two statistics, each of which has the same value at every draw."""
    return {name: np.full(shape, x) for name, x in zip(EVIDENCE_STATISTICS, evidence, strict=True)}


def get_log_evidence(groups: xr.DataTree) -> LogEstimate | None:
    """Return the log evidence and its standard error, or ``None`` if the fit has no estimate.

    Independently fitted series have an estimate each, and the result is for all of them together.
    """
    statistics = groups.get("sample_stats")
    if statistics is None or EVIDENCE_STATISTICS[0] not in statistics:
        return None
    values, errors = (np.asarray(statistics[x])[0, 0] for x in EVIDENCE_STATISTICS)
    if np.isnan(values).any():  # One of the series has no estimate.
        return None
    return LogEstimate(float(np.sum(values)), float(np.linalg.norm(errors)))
