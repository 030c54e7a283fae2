"""Estimate the mass of a mode component, and the quality of its Gaussian approximation."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ssgp_bayes.inference.mode_components import ModeComponent
from ssgp_bayes.inference.optimization import Mode
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.posterior.convergence import compute_rhat_and_ess
from ssgp_bayes.posterior.evidence import LogEstimate

# A Gaussian is a poor fit if its relative ESS is lower, or reweighting shifts a mean by more.
_MIN_EFFICIENCY, _MAX_MEAN_SHIFT_SD = 0.3, 0.5
_BRIDGE_ITERATIONS = 30


class ImportanceSample(NamedTuple):
    """Draws from a Gaussian proposal, with the log ratios of a component's density to it."""

    proposal: Mode
    z: np.ndarray
    log_ratios: np.ndarray

    @classmethod
    def from_proposal(
        cls,
        component: ModeComponent,
        proposal: Mode,
        draw_count: int,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> ImportanceSample:
        z = proposal.sample(draw_count, rng)
        potentials = workers.map_chunked("weighting modes", component.evaluate_potential, z)
        log_ratios = -np.array(potentials) - proposal.compute_log_density(z)
        # ArviZ does not accept a weight of exactly 0.
        return cls(proposal, z, np.maximum(log_ratios, -1e300))

    @property
    def log_mass(self) -> float:
        return float(special.logsumexp(self.log_ratios) - np.log(len(self.z)))

    def describe_poor_fit(self) -> str | None:
        """Return the evidence that the proposal fits poorly, or ``None`` if it fits well."""
        weights, pareto_k = self._smooth_weights()
        efficiency = 1 / (weights @ weights) / len(weights)
        mean_shift = np.abs((weights @ self.z - self.proposal.z) / self.proposal.sd).max()
        standard_error = (weights @ weights) ** 0.5
        if efficiency >= _MIN_EFFICIENCY and mean_shift <= _MAX_MEAN_SHIFT_SD + standard_error:
            return None
        return (
            f"importance sampling has an effective sample size of {efficiency:.0%} of its draws "
            f"(Pareto k is {pareto_k:.1f}) and shifts a mean by {mean_shift:.1f} standard "
            "deviations"
        )

    def _smooth_weights(self) -> tuple[np.ndarray, float]:
        """Return the normalized Pareto-smoothed weights, and the Pareto shape parameter."""
        from arviz_stats.base import array_stats

        log_ratios = self.log_ratios - self.log_ratios.max()
        # No Pareto tail can be fitted if the weights are nearly equal, or if a few dominate.
        if np.median(log_ratios) > -0.5:
            return special.softmax(log_ratios), 0.0
        if np.quantile(log_ratios, 0.7) < -100:
            return special.softmax(log_ratios), np.inf
        log_weights, pareto_k = array_stats.psislw(-log_ratios)
        return np.exp(log_weights), float(pareto_k)


def estimate_log_mass_by_bridge(
    component: ModeComponent,
    z: np.ndarray,
    log_density: np.ndarray,
    proposal_draw_count: int,
    workers: WorkerPool,
    rng: np.random.Generator,
) -> LogEstimate:
    """Estimate the log mass of ``component`` by Meng and Wong's bridge sampling.

    The bridge joins the NUTS draws ``z`` and a Gaussian, and is robust to heavy tails in either.
    The Gaussian is fitted to the first half of each chain, and the estimate uses the second half.
    """
    half, dimension = z.shape[1] // 2, z.shape[2]
    fitting_draws = z[:, :half].reshape(-1, dimension)
    held_out_draws = z[:, half:].reshape(-1, dimension)
    proposal = mode = component.mode
    if len(fitting_draws) > 10 * mode.dense_dimension:
        dense_block, diagonal_block = np.split(fitting_draws, [mode.dense_dimension], axis=1)
        regularizer = 1e-3 * mode.covariance_cholesky @ mode.covariance_cholesky.T
        proposal = mode._replace(
            z=fitting_draws.mean(axis=0),
            covariance_cholesky=np.linalg.cholesky(np.cov(dense_block.T) + regularizer),
            diagonal_scales=diagonal_block.std(axis=0),
        )
    proposal_log_ratios = ImportanceSample.from_proposal(
        component, proposal, proposal_draw_count, workers, rng
    ).log_ratios
    chain_log_ratios = log_density[:, half:].ravel() - proposal.compute_log_density(held_out_draws)
    log_mass = float(np.median(chain_log_ratios))
    for _ in range(_BRIDGE_ITERATIONS):
        numerator = special.expit(proposal_log_ratios - log_mass).mean() + 1e-300
        log_mass += float(np.log(numerator / special.expit(log_mass - chain_log_ratios).mean()))
    proposal_terms = special.expit(proposal_log_ratios - log_mass)
    chain_terms = special.expit(log_mass - chain_log_ratios)
    _, chain_ess = compute_rhat_and_ess(chain_terms.reshape(len(z), -1))
    # Frühwirth-Schnatter's (2004) approximation adds the relative variances of the two means.
    variance = sum(
        terms.var() / (terms.mean() ** 2 + 1e-300) / count
        for terms, count in ((proposal_terms, proposal_draw_count), (chain_terms, chain_ess))
    )
    return LogEstimate(log_mass, float(np.sqrt(variance)))
