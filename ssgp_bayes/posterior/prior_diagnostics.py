"""Detect prior-data conflicts, and parameters whose posterior equals their prior."""

from typing import Any

import jax
import numpy as np
from numpyro.distributions import biject_to, constraints
from scipy import special

from ssgp_bayes.data.keys import make_key
from ssgp_bayes.distributions.latent import NORMALS_SUFFIX
from ssgp_bayes.model.fitted import Draw
from ssgp_bayes.posterior.circular import is_circular
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.solvers.batching import Sequential, map_batch

_POSTERIOR_DRAW_COUNT, _MIN_POSTERIOR_DRAW_COUNT, _PRIOR_DRAW_COUNT = 1000, 100, 4000
# The data do not inform a parameter if the ratio of its posterior width to its prior width is above
# the first, and the medians differ by less than the second, in prior standard deviations.
_UNINFORMED_WIDTH_RATIO, _UNINFORMED_OFFSET = 0.9, 0.3
# A prior-data conflict requires that the medians differ by more than the first, in prior standard
# deviations, and that doubling the log prior would shift the posterior mean by more than the
# second, in posterior standard deviations.
_CONFLICT_OFFSET, _CONFLICT_SENSITIVITY = 2.5, 1.0
# A prior is informative if its standard deviation is below this fraction of the parameter's scale.
_INFORMATIVE_FRACTION = 0.25
_ONE_SIGMA_LEVELS = special.ndtr([-1, 0, 1])


def diagnose_priors(posterior: SeriesPosterior) -> list[str]:
    """Compare each prior with its posterior.

    The comparison is in unconstrained coordinates, where most priors are nearly normal.
    """
    draw_indices = posterior.select_draws(_POSTERIOR_DRAW_COUNT).ravel()
    if len(draw_indices) < _MIN_POSTERIOR_DRAW_COUNT:
        return []

    unbounded_sites = set()

    def unconstrain_sites(draw: Draw, key: Any = None) -> dict[str, tuple[Any, Any]]:
        """Return each site's unconstrained value, and its log prior density in that space."""
        results = {}
        for name, site in posterior.trace_priors(draw, key).items():
            if (
                site["type"] == "sample"
                and name in posterior.draws
                and name not in posterior.model.per_series_sites
                and not name.endswith(NORMALS_SUFFIX)
                and not is_circular(site["fn"])
            ):
                support = site["fn"].support
                if getattr(support, "base_constraint", support) is constraints.real:
                    unbounded_sites.add(name)
                transform = biject_to(support)
                z = transform.inv(value := site["value"])
                log_jacobian = transform.log_abs_det_jacobian(z, value).sum()
                results[name] = z.ravel(), site["fn"].log_prob(value).sum() + log_jacobian
        return results

    def sample_priors() -> dict[str, tuple[Any, Any]]:
        keys = jax.random.split(make_key(0), _PRIOR_DRAW_COUNT)
        return map_batch(lambda key: unconstrain_sites({}, key), keys, Sequential())

    indices = np.unravel_index(draw_indices, posterior.shape)
    draws: Draw = {name: values[indices] for name, values in posterior.draws.items()}
    try:
        prior_sites = jax.device_get(jax.jit(sample_priors)())
    except NotImplementedError:  # An improper prior cannot be sampled.
        return []
    sites = jax.jit(lambda batch: map_batch(unconstrain_sites, batch, Sequential()))(draws)
    findings, data_sd = [], float(np.nanstd(posterior.dataset.y))
    for name in (name for name in posterior.draws if name in sites):
        z, log_prior = map(np.asarray, sites[name])
        offset, width_ratio = _compare_quantiles(prior_sites[name][0], z)
        # The derivative of the posterior mean by the exponent of the prior, in posterior sd.
        covariance = (log_prior - log_prior.mean()) @ (z - z.mean(0)) / len(z)
        sensitivity = np.abs(covariance) / z.std(0)
        is_conflict = (np.abs(offset) > _CONFLICT_OFFSET) & (sensitivity > _CONFLICT_SENSITIVITY)
        is_uninformed = (width_ratio > _UNINFORMED_WIDTH_RATIO) & (abs(offset) < _UNINFORMED_OFFSET)
        min_scale = data_sd if name in unbounded_sites else 0.0
        if is_conflict.any():
            findings.append(
                _describe_conflict(name, offset[is_conflict][0], sensitivity[is_conflict][0])
            )
        # The mean is exempt: a term with a long length scale absorbs it, which is harmless.
        elif (
            name.partition("[")[0] != "mean"
            and is_uninformed.all()
            and not _is_informative(draws[name], min_scale)
        ):
            findings.append(_describe_uninformed(name, width_ratio.min(), np.abs(offset).max()))
    return findings


def _compare_quantiles(prior: np.ndarray, posterior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift of the median in prior sd, and the ratio of the 68% intervals' widths."""
    prior_low, prior_median, prior_high = np.quantile(prior, _ONE_SIGMA_LEVELS, axis=0)
    low, median, high = np.quantile(posterior, _ONE_SIGMA_LEVELS, axis=0)
    prior_sd = np.where(median > prior_median, prior_high - prior_median, prior_median - prior_low)
    return (median - prior_median) / prior_sd, (high - low) / (prior_high - prior_low)


def _describe_conflict(name: str, offset: float, sensitivity: float) -> str:
    return (
        f"Prior-data conflict for {name}: the posterior median is {abs(offset):.1f} prior standard "
        f"deviations {'above' if offset > 0 else 'below'} the prior median (threshold "
        f"{_CONFLICT_OFFSET}), and doubling the log prior would shift the posterior mean by "
        f"{sensitivity:.1f} posterior standard deviations (threshold {_CONFLICT_SENSITIVITY:g}). "
        "Check the prior's units, and widen or shift it. To replace a default prior, pass "
        "priors={path: distribution}."
    )


def _describe_uninformed(name: str, width_ratio: float, offset: float) -> str:
    return (
        f"The data do not inform {name}: its posterior is {width_ratio:.0%} as wide as its prior "
        f"(threshold {_UNINFORMED_WIDTH_RATIO:.0%}), and their medians differ by {offset:.2f} "
        f"prior standard deviations (threshold {_UNINFORMED_OFFSET}). It is not identified, so do "
        "not report it as an estimate. Fix its value, or remove its term if that is redundant."
    )


def _is_informative(values: np.ndarray, min_scale: float) -> bool:
    """Return whether the draws are narrow, as they are under a prior from an earlier measurement.

    Their scale is the absolute value of their median, but at least ``min_scale``.
    """
    low, median, high = np.quantile(values, _ONE_SIGMA_LEVELS, axis=0)
    return bool(np.all(high - low < 2 * _INFORMATIVE_FRACTION * np.maximum(abs(median), min_scale)))
