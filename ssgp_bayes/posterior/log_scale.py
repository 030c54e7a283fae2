"""Convert Gaussian predictions of ``log y`` to the units of ``y``."""

from collections.abc import Iterable

import numpy as np
from scipy import special

from ssgp_bayes.posterior import mixture
from ssgp_bayes.posterior.intervals import Band
from ssgp_bayes.solvers.problem import Moments


def exponentiate_band(band: Band, batches: Iterable[Moments]) -> Band:
    """Return the band of ``exp(x)``, given the band and components of the mixture ``x``."""
    with np.errstate(over="ignore", invalid="ignore"):
        _, mean, sd = mixture.compute_moments(map(_compute_log_normal_moments, batches))
        # Far beyond the data, the moments can overflow.
        mean, sd = (np.where(np.isnan(x) & ~np.isnan(band.mean), np.inf, x) for x in (mean, sd))
        return Band(mean, sd, np.exp(band.quantiles))


def compute_log_normal_distance(first: Moments, second: Moments) -> np.ndarray:
    """Return ``E|exp(a) − exp(b)|``, for independent Gaussians ``a`` and ``b``."""
    log_first, log_second = (x.mean + x.variance / 2 for x in (first, second))
    sd = np.sqrt(first.variance + second.variance)
    z = (log_first - log_second) / sd
    first_term = np.exp(log_first) * special.erf((z + sd / 2) / np.sqrt(2))
    return first_term - np.exp(log_second) * special.erf((z - sd / 2) / np.sqrt(2))


def _compute_log_normal_moments(moments: Moments) -> Moments:
    mean = np.exp(moments.mean + moments.variance / 2)
    return Moments(mean, mean**2 * np.expm1(moments.variance))
