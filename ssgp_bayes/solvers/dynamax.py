"""Convert a ``Problem`` to dynamax's parameters, and run dynamax's filter as a solver.

Importing dynamax initializes JAX's backend and loads TensorFlow Probability, so the import is
deferred until first use.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kalman.linear_terms import Marginal, SufficientStatistics, marginalize_coefficients
from ssgp_bayes.solvers.filter_model import build_state_space
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.observation_model import ObservationModel
from ssgp_bayes.solvers.problem import Problem, Rows
from ssgp_bayes.statespace.process import TimeStep

DIAGONAL_BOOST = 1e-9
"""The jitter that dynamax adds to the diagonal before every solve, regardless of the units."""

# The solver rescales the data to this standard deviation, at which the jitter is below rounding.
_WORKING_SCALE = 1e12


@jax.jit
def to_dynamax_parameters(
    problem: Problem,
    observed: Float[Array, " n"],
    state_scale: Float[Array, ""] | float = 1.0,
    scaled_steps: Any = True,
) -> Any:
    """Build a ``ParamsLGSSM`` whose states have prior standard deviations up to ``state_scale``.

    That bound holds at the steps where the mask ``scaled_steps`` is true.

    Entry ``i`` of the dynamics is the transition into step ``i``. An unobserved step has ``H = 0``
    and ``R = 1/2π``, so that ``y = 0`` there changes neither the state nor the likelihood.
    """
    from dynamax.linear_gaussian_ssm import inference as lgssm

    rows, model = problem.rows, ObservationModel.from_problem(problem)
    state_space = build_state_space(problem).to_positive_semidefinite_basis()

    def compute_emission_weights(step: TimeStep, row: Rows) -> Float[Array, " state"]:
        h = model.compute_observation_vector(state_space, step, row)
        return h.to_array(state_space.block_sizes, [1])[:, 0]

    t = jnp.asarray(rows.x)
    steps = TimeStep(t, jnp.diff(t, prepend=t[:1]), t - t[0], rows.inputs)  # type: ignore[arg-type]
    A, Q, P = jax.vmap(state_space.to_arrays)(steps)
    row_axes = jax.tree.map(lambda field: 0 if jnp.ndim(field) else None, rows)
    h = jax.vmap(compute_emission_weights, (0, row_axes))(steps, rows)
    max_variances = jnp.diagonal(P, axis1=1, axis2=2).T.max(axis=1, initial=0, where=scaled_steps)
    units = jnp.sqrt(jnp.where(max_variances == 0, 1.0, max_variances)) / state_scale
    y = jnp.where(observed, 0.0, jnp.nan)
    _, residual, noise_variance = model.mask_missing_rows(y, rows.mean, rows)
    dimension = len(units)
    return lgssm.ParamsLGSSM(
        initial=lgssm.ParamsLGSSMInitial(
            mean=jnp.zeros(dimension), cov=P[0] / jnp.outer(units, units)
        ),
        dynamics=lgssm.ParamsLGSSMDynamics(
            weights=A * units / units[:, None],
            bias=jnp.zeros(dimension),
            input_weights=jnp.zeros((dimension, 0)),
            cov=Q / jnp.outer(units, units),
        ),
        emissions=lgssm.ParamsLGSSMEmissions(
            weights=(h * units * observed[:, None])[:, None, :],
            bias=-residual[:, None],
            input_weights=jnp.zeros((1, 0)),
            cov=jnp.where(observed, noise_variance, 0.5 / math.pi)[:, None, None],
        ),
    )


def compute_innovation_variances(
    parameters: Any, filtered_covariances: Float[Array, "n d d"]
) -> Float[Array, " n"]:
    """Reconstruct the innovation variances, which dynamax does not return."""
    A, h = parameters.dynamics.weights[1:], parameters.emissions.weights[:, 0]
    predicted = A @ filtered_covariances[:-1] @ A.mT + parameters.dynamics.cov[1:]
    predicted = jnp.concatenate([parameters.initial.cov[None], predicted])
    return jnp.einsum("ti,tij,tj->t", h, predicted, h) + parameters.emissions.cov[:, 0, 0]


def run_dynamax_filter(parameters: Any, y: Float[Array, " n"]) -> Any:
    from dynamax.linear_gaussian_ssm import lgssm_filter

    return lgssm_filter(parameters, y[:, None])


def rescale_emissions(
    parameters: Any, observed: Float[Array, " n"]
) -> tuple[Any, Float[Array, ""]]:
    """Return the model of ``factor · (y − mean)``, and ``factor``.

    ``factor`` is large enough that ``DIAGONAL_BOOST`` has no effect on the result.
    """
    H, R = parameters.emissions.weights, parameters.emissions.cov
    data_scale = jnp.sqrt((H**2).sum() + (R[:, 0, 0] * observed).sum()) / math.sqrt(len(H))
    factor = _WORKING_SCALE / jax.lax.stop_gradient(jnp.where(data_scale == 0, 1.0, data_scale))
    emissions = parameters.emissions._replace(
        weights=H * factor,
        bias=jnp.zeros(1),
        cov=jnp.where(observed[:, None, None], R * factor**2, R),
    )
    return parameters._replace(emissions=emissions), factor


class DynamaxSolver(KalmanSolver):
    """Computes the likelihood with dynamax, and everything else with this package's filter.

    dynamax's sampler returns NaN where the process noise is singular, and its smoother does not
    return the quantities that leave-one-out needs.
    """

    name = "dynamax"

    @jax.jit
    def compute_marginal(self, problem: Problem, y: Float[Array, " n"]) -> Marginal:
        rows, model = problem.rows, ObservationModel.from_problem(problem)
        observed, residual, _ = model.mask_missing_rows(y, rows.mean, rows)
        parameters, factor = rescale_emissions(to_dynamax_parameters(problem, observed), observed)
        columns: list[FloatArray] = [residual]
        if problem.mean_scale is not None:
            constant = model.observe_function(jnp.ones_like, rows, apply_loading=False)
            columns.append(problem.mean_scale * constant * observed)
        if rows.design is not None:
            columns.append(rows.design.T * observed)
        Y = factor * jnp.vstack(columns)

        def compute_statistics(shift: Array) -> tuple[SufficientStatistics, None]:
            shifted = Y.at[0].add(-shift @ Y[1:])
            filtered = jax.vmap(run_dynamax_filter, (None, 0))(parameters, shifted)
            A, h = parameters.dynamics.weights[1:], parameters.emissions.weights[1:, 0]
            predicted = jnp.einsum("ti,tij,ktj->kt", h, A, filtered.filtered_means[:, :-1])
            innovations = shifted.at[:, 1:].add(-predicted)
            variances = compute_innovation_variances(parameters, filtered.filtered_covariances[0])
            gram = (innovations / variances) @ innovations.T
            # The log-determinant is derived from dynamax's log-likelihood, so that the result
            # equals that log-likelihood when there is only one column.
            log_likelihood = filtered.marginal_loglik[0] + observed.sum() * jnp.log(factor)
            return SufficientStatistics(-2 * log_likelihood - gram[0, 0], gram), None

        return marginalize_coefficients(compute_statistics, len(Y) - 1).marginal

    @jax.jit
    def log_likelihood(self, problem: Problem, y: Float[Array, " n"]) -> Float[Array, ""]:
        return self.compute_marginal(problem, y).log_likelihood
