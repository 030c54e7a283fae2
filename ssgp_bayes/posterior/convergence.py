"""Convergence diagnostics of the samplers, from ArviZ's statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import xarray as xr

MAX_R_HAT = 1.01
MIN_ESS = 400
TAIL_ESS_PROBABILITY = 0.05
"""Tail ESS is the smaller of the ESS of this quantile and of its complement."""
MIN_BFMI = 0.3
MAX_TRUNCATED_FRACTION = 0.01
"""The fraction of trajectories that may stop at the maximum tree depth."""
REACHED_MAX_DEPTH = "reached_max_treedepth"
_MIN_MODE_PERCENTAGE = 1


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior.

    Its message names the cause and a remedy. To raise it as an error, filter it.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", sb.ConvergenceWarning)
    """


def compute_rhat_and_ess(variable: Float[np.ndarray, "chain draw *shape"]) -> tuple[float, float]:
    """Return the maximum R-hat, and the minimum bulk or tail ESS, over the variable's entries."""
    from arviz_stats.base import array_stats

    draws = variable.reshape(*variable.shape[:2], -1).transpose(2, 0, 1)
    draws = draws[np.ptp(draws, axis=(1, 2)) > 0]  # A derived site may be constant.
    if variable.shape[1] < 4 or not len(draws):  # ArviZ requires four draws.
        return 1.0, float(variable.shape[0] * variable.shape[1])
    bulk = array_stats.ess(draws, method="bulk")
    tail = array_stats.ess(draws, method="tail", prob=TAIL_ESS_PROBABILITY)
    r_hat = array_stats.rhat(draws).max() if draws.shape[1] > 1 else 1.0
    return float(r_hat), float(np.minimum(bulk, tail).min())


def diagnose_trajectories(statistics: Mapping[Any, Any]) -> list[str]:
    """Check the tree depth and the energy of NUTS, where ``statistics`` has them."""
    from arviz_stats.base import array_stats

    findings = []
    fraction = np.mean(np.asarray(statistics.get(REACHED_MAX_DEPTH, False)))
    if fraction > MAX_TRUNCATED_FRACTION:
        findings.append(
            f"{fraction:.0%} of the draws reached the maximum tree depth (threshold "
            f"{MAX_TRUNCATED_FRACTION:.0%}), so NUTS mixes slowly. Narrow the widest priors, or "
            "remove a redundant term."
        )
    if "energy" in statistics and (energy := np.asarray(statistics["energy"])).shape[1] >= 100:
        bfmi = array_stats.bfmi(energy).min()
        if bfmi < MIN_BFMI:
            findings.append(
                f"BFMI is {bfmi:.2f} in one chain (threshold {MIN_BFMI}), so NUTS may have missed "
                "the posterior's tails. Use priors with lighter tails, or a non-centered "
                "parameterization of any hierarchy."
            )
    return findings


def diagnose_sampling(idata: xr.DataTree) -> list[str]:
    """Check the divergences, tree depth, BFMI, R-hat, and bulk and tail ESS of a sampler."""
    findings = []
    statistics = idata["sample_stats"].data_vars if "sample_stats" in idata.children else {}
    if "diverging" in statistics and (divergence_count := int(statistics["diverging"].sum())):
        findings.append(
            f"{divergence_count} NUTS transitions diverged (threshold 0), so the draws may be "
            "biased. Use more informative priors, or a simpler kernel."
        )
    findings += diagnose_trajectories(statistics)
    r_hat, ess = {}, {}
    for name, variable in idata["posterior"].data_vars.items():
        r_hat[name], ess[name] = compute_rhat_and_ess(variable.values)
    if r_hat and not r_hat[worst := max(r_hat, key=r_hat.__getitem__)] <= MAX_R_HAT:
        findings.append(
            f"R-hat is {r_hat[worst]:.3f} for {worst} (threshold {MAX_R_HAT}), so the chains have "
            "not mixed. Increase draws=. If the chains are in different modes, restrict the priors "
            "to the intended one."
        )
    if ess and not ess[worst := min(ess, key=ess.__getitem__)] >= MIN_ESS:
        findings.append(
            f"The effective sample size is only {ess[worst]:.0f} for {worst} (threshold "
            f"{MIN_ESS}), so the Monte Carlo error is large. Increase draws=."
        )
    return findings


def diagnose_multimodality(
    variables: dict[str, np.ndarray], labels: np.ndarray | None
) -> list[str]:
    """Report modes of weight 1% or more, if their 95% intervals are disjoint in some variable.

    ``labels`` is the mode of each draw. Closer modes merge into one peak with a shoulder, which a
    single interval summarizes.
    """
    if labels is None:
        return []
    modes = np.flatnonzero(np.bincount(labels.ravel()) >= labels.size * _MIN_MODE_PERCENTAGE / 100)
    if len(modes) < 2:
        return []
    quantiles = {
        name + (str(list(index)) if index else ""): np.array(
            [np.quantile(values[labels == mode][:, *index], [0.025, 0.5, 0.975]) for mode in modes]
        )
        for name, values in variables.items()
        for index in np.ndindex(values.shape[2:])
    }

    def compute_separation(name: str) -> float:
        low, _, high = quantiles[name].T
        return float((low.max() - high.min()) / (np.mean(high - low) or np.inf))

    if compute_separation(name := max(quantiles, key=compute_separation)) <= 0:
        return []
    weights = ", ".join(
        f"{np.mean(labels == mode):.0%} near {median:.5g}"
        for mode, median in zip(modes, quantiles[name][:, 1], strict=True)
    )
    return [
        f"The posterior has several modes, which the draws represent in proportion. In {name}: "
        f"{weights} (threshold: a weight of {_MIN_MODE_PERCENTAGE}% each, and disjoint 95% "
        "intervals). A mean or an interval of a multimodal posterior describes none of its modes, "
        "and .kernel is the highest-weight mode. If you know which mode is correct, restrict that "
        "prior to it."
    ]
