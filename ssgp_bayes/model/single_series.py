"""The NumPyro model of one series: its priors, and the log-likelihood from a solver."""

import equinox as eqx
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kernels.parameters import PERIOD
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.latent import expectation_propagation as ep
from ssgp_bayes.latent import importance, laplace
from ssgp_bayes.likelihoods.base import ScaleMixture
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.dataset import PaddedRows
from ssgp_bayes.model.linear_effects import (
    LowRankGaussian,
    extract_marginalized_posterior,
    is_marginalized_prior,
)
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.solvers.problem import Solver

EP_LAPLACE_DIFFERENCE_SITE = "/ep_laplace_difference"
"""The site of expectation propagation's log evidence minus Laplace's. No user's site has a "/"."""


class SingleSeriesModel(eqx.Module):
    """A pytree of the data and the priors' numbers, so that new values compile nothing.

    The solver integrates out the latent function, approximately under a non-Gaussian likelihood.
    It also integrates out the constant means and the coefficients that have normal priors, which
    are drawn afterwards from ``compute_marginalized_posterior``.

    Attributes:
        model: The result of ``ResolvedModel.specialize``.
        rows: The observed rows. It is ``None`` in the template of a ``MultiSeriesModel``.
        solver: The solver of the Gaussian problem.
        uses_expectation_propagation: Whether that replaces Laplace's approximation.
        auxiliary_log_precisions: Each row's unconstrained precision under a scale mixture. If it
            is set, the density is exact, and is the joint density with these precisions.
    """

    model: ResolvedModel
    rows: PaddedRows | None
    solver: Solver
    uses_expectation_propagation: bool = eqx.field(static=True)
    auxiliary_log_precisions: FloatArray | None = None

    def __call__(self) -> None:
        numpyro.factor("y", self.compute_log_likelihood())

    def compute_log_likelihood(self) -> Float[Array, ""]:
        """Sample the parameters, and return the log marginal likelihood at their values."""
        conditional = self._sample_problem()
        problem, y, data = (
            conditional.problem,
            jnp.asarray(conditional.y),
            conditional.likelihood_data,
        )
        if data is None:
            return self.solver.log_likelihood(problem, y)
        if self.auxiliary_log_precisions is None:
            approximation = ep if self.uses_expectation_propagation else laplace
            return approximation.compute_log_evidence(self.solver, problem, data)
        assert isinstance(data.likelihood, ScaleMixture)
        precisions, log_priors = data.likelihood.constrain_precisions(self.auxiliary_log_precisions)
        problem = problem.replace_noise(data.size / jnp.sqrt(precisions))
        return self.solver.log_likelihood(problem, y) + log_priors.sum()

    def compute_marginalized_posterior(self) -> dict[str, LowRankGaussian]:
        """Sample the parameters, and return the posterior of the marginalized sites given them.

        Under Laplace's approximation, it also records ``EP_LAPLACE_DIFFERENCE_SITE``.
        """
        conditional = self._sample_problem()
        problem, data = conditional.problem, conditional.likelihood_data
        if data is None:
            if problem.mean_scale is None and problem.rows.design is None:
                return {}
            marginal = self.solver.compute_marginal(problem, jnp.asarray(conditional.y))
        else:
            state = ep.run_expectation_propagation(self.solver, problem, data)
            marginal = self.solver.compute_marginal(
                *state.pseudo_observations.to_gaussian_problem(problem, data.observed_mask)
            )
            if not self.uses_expectation_propagation:
                log_evidence = marginal.log_likelihood + ep.compute_evidence_correction(data, state)
                difference = log_evidence - laplace.compute_log_evidence(self.solver, problem, data)
                numpyro.deterministic(EP_LAPLACE_DIFFERENCE_SITE, difference)
        problem = problem._replace(rows=problem.rows._replace(mean=conditional.mean))
        posterior = extract_marginalized_posterior(
            problem, conditional.effect, marginal, conditional.outputs
        )
        if conditional.outputs and "mean" in posterior:
            means, loadings = posterior.pop("mean")
            for index, site in enumerate(self.model.get_sites("mean")):
                if is_marginalized_prior(self.model.priors.get(site)):
                    posterior[site] = means[index], loadings[index]
        return posterior

    def estimate_log_evidence_ratios(self, key: PRNGKeyArray) -> Float[Array, " 2"]:
        """Return two independent estimates of the exact log evidence minus that of EP."""
        conditional = self._sample_problem()
        problem, data = conditional.problem, conditional.likelihood_data
        assert data is not None
        state = ep.run_expectation_propagation(self.solver, problem, data)
        return importance.estimate_log_evidence_ratios(self.solver, problem, data, state, key)

    def estimate_auxiliary_log_precisions(self) -> Array:
        """Return a starting value of ``auxiliary_log_precisions``."""
        data = self._sample_problem().likelihood_data
        assert data is not None
        assert isinstance(data.likelihood, ScaleMixture)
        curvature = data.compute_curvature(laplace.choose_initial_point(data))
        return data.likelihood.unconstrain_precisions(curvature * data.size**2)

    def sample_periods(self) -> FloatArray:
        """Sample the kernel's parameters, and return all of its periods."""
        kernel, _ = self.model.build_kernel_and_likelihood(self.model.sample_kernel_parameters())
        entries = get_parameter_entries(kernel).values()
        return jnp.stack([value for value, role in entries if role == PERIOD])

    def _sample_problem(self) -> ConditionalProblem:
        assert self.rows is not None
        return self.model.build_problem(self.model.sample_parameters(), self.rows)
