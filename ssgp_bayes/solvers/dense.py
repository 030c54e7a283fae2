"""The solver that factorizes the full covariance matrix."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag, cho_solve, solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.kalman.linear_terms import Marginal, marginalize_precision
from ssgp_bayes.solvers import cholesky as linalg
from ssgp_bayes.solvers.observation_model import ObservationModel, broadcast_coordinate
from ssgp_bayes.solvers.problem import (
    Moments,
    PredictionMode,
    PredictionTargets,
    Problem,
    Rows,
    Solver,
)

_TARGET_BATCH_SIZE = 1000


class DenseSolver(Solver):
    """Exact inference in cubic time, for any kernel and inputs of any dimension."""

    name = "dense"
    needs_sorted_rows = False

    @jax.jit
    def compute_marginal(self, problem: Problem, y: Float[Array, " n"]) -> Marginal:
        system = linalg.assemble_system(problem, y, self.marginalize_static_states)
        marginal = linalg.compute_marginal(linalg.cholesky(system.covariance), system.columns)
        log_likelihood = marginal.log_likelihood + system.missing_row_correction
        return marginal._replace(log_likelihood=log_likelihood)

    @jax.jit
    def log_likelihood(self, problem: Problem, y: Float[Array, " n"]) -> Float[Array, ""]:
        system = linalg.assemble_system(problem, y, self.marginalize_static_states)
        log_likelihood = linalg.compute_log_likelihood(
            system.covariance, system.unscaled_columns, system.column_scales
        )
        return log_likelihood + system.missing_row_correction

    def count_standard_normals(self, problem: Problem) -> int:
        return jax.eval_shape(self._compute_covariance_factor, problem).shape[1]

    @jax.jit
    def transform_normals(self, problem: Problem, normals: FloatArray) -> Float[Array, "n count"]:
        return self._compute_covariance_factor(problem) @ normals

    @partial(jax.jit, static_argnums=4)
    def predict(
        self, problem: Problem, y: FloatArray, targets: PredictionTargets, mode: PredictionMode
    ) -> Moments:
        system = _FactorizedSystem.from_problem(problem, y, self.marginalize_static_states)
        model, weights = system.observation_model, system.observed / system.observed.sum()
        has_loading = np.array([term.has_loading for term in system.terms])

        def stack_bases(bases: list[Array]) -> Float[Array, "terms coefficients"]:
            """Give each term one row. The design's level columns go to the constant's row."""
            stacked = block_diag(*bases)
            start = stacked.shape[1] - bases[-1].shape[1]
            levels = slice(start, start + mode.level_column_count)
            return stacked.at[:, levels].set(jnp.roll(stacked[:, levels], 1, axis=0))

        if mode.center:
            data_covariances = system.observe_covariances(problem.rows, problem.rows)
            average_cross = jnp.stack([covariance @ weights for covariance in data_covariances])
            data_bases = system.observe_bases(problem.rows, apply_loading=False)
            average_basis = stack_bases([weights[None] @ basis for basis in data_bases])

        def predict_target(target: PredictionTargets) -> Moments:
            row = jax.tree.map(lambda leaf: leaf[None], target).to_rows(mode.derivative)
            # These arrays have one row for each term, and do not yet include the loadings.
            prior = jnp.stack(system.observe_covariances(row, row))[:, 0, 0]
            cross = jnp.vstack(system.observe_covariances(row, problem.rows))
            basis = stack_bases(system.observe_bases(row, apply_loading=False))

            def apply_loading(values: Array) -> Array:
                if row.loading is None:
                    return values
                return jnp.where(has_loading, model.multiply_by_loading(values, row).T, values.T).T

            def scale_variance(variance: Array) -> Array:
                return apply_loading(apply_loading(variance))

            if mode.center:
                average_variance = average_cross @ weights
                prior += average_variance
                prior -= 2 * cross @ weights
                cross, basis = cross - average_cross, basis - average_basis
            prior, cross, basis = scale_variance(prior), apply_loading(cross), apply_loading(basis)
            if mode.center:
                prior = prior.at[0].set(scale_variance(average_variance).sum())
                cross = cross.at[0].set(apply_loading(average_cross).sum(axis=0))
                basis = basis.at[0].add(apply_loading(average_basis).sum(axis=0))
            prior, cross, basis = (
                jnp.roll(array, -1, axis=0) if mode.split else array.sum(axis=0, keepdims=True)
                for array in (prior, cross, basis)
            )
            mean, coefficient_factor = system.compute_conditional_mean(cross, basis)
            explained_variance = (system.whiten_cross_covariance(cross) ** 2).sum(axis=0)
            variance = prior - explained_variance + (coefficient_factor**2).sum(axis=1)
            return Moments(mean, jnp.maximum(variance, 0.0))

        loading = broadcast_coordinate(targets.loading, len(targets.x))
        targets = targets._replace(order=SortOrder(), loading=loading)
        return jax.lax.map(predict_target, targets, batch_size=_TARGET_BATCH_SIZE)

    @partial(jax.jit, static_argnums=4)
    def sample_conditional(
        self,
        problem: Problem,
        y: FloatArray,
        targets: PredictionTargets,
        derivative: bool,
        key: PRNGKeyArray,
    ) -> Float[Array, " targets"]:
        system = _FactorizedSystem.from_problem(problem, y, self.marginalize_static_states)
        model, rows = system.observation_model, targets.to_rows(derivative)
        prior = sum(system.observe_covariances(rows, rows))
        first_cross, *other_crosses = system.observe_covariances(rows, problem.rows)
        cross = sum(other_crosses, first_cross)
        mean, coefficient_factor = system.compute_conditional_mean(
            model.multiply_by_loading(cross, rows), jnp.hstack(system.observe_bases(rows))
        )
        # Factorize before applying the loadings: a zero loading would make the matrix singular.
        whitened = system.whiten_cross_covariance(cross)
        function_factor = linalg.compute_matrix_square_root(prior - whitened.T @ whitened)
        factor = jnp.hstack([model.multiply_by_loading(function_factor, rows), coefficient_factor])
        return mean + factor @ jax.random.normal(key, factor.shape[1:])

    def apply_precision(self, problem: Problem, y: FloatArray) -> tuple[Array, Array]:
        system = _FactorizedSystem.from_problem(problem, y, self.marginalize_static_states)
        precision_diagonal = jnp.diag(linalg.invert_covariance(system.factor))
        return marginalize_precision(system.alpha, precision_diagonal)

    @jax.jit
    def whiten_residuals(self, problem: Problem, y: FloatArray) -> tuple[Array, Array]:
        system = linalg.assemble_system(problem, y, marginalize_static_states=False)
        factor = linalg.cholesky(system.covariance)
        return solve_triangular(factor, system.columns[:, 0], lower=True), jnp.diag(factor)

    def _compute_covariance_factor(self, problem: Problem) -> Float[Array, "n normals"]:
        y = jnp.zeros(len(problem.rows.x))
        system = linalg.assemble_system(problem, y, self.marginalize_static_states)
        square_root = linalg.compute_matrix_square_root(system.covariance)
        return jnp.hstack([square_root, system.columns[:, 1:]])


class _FactorizedSystem(NamedTuple):
    """The factorized data covariance, from which conditional distributions are computed.

    The columns of ``alpha`` are transformed by ``Marginal.compute_mixing_matrix``. Arguments named
    ``cross`` are covariances with the data rows, without the loadings of those data rows.
    """

    terms: list[linalg.DenseTerm]
    observation_model: ObservationModel
    rows: Rows
    observed: Float[Array, " n"]
    factor: linalg.Square
    alpha: linalg.Columns
    mixing: Float[Array, "coefficients columns"]
    """The weight of each basis function in each transformed column."""

    @classmethod
    def from_problem(
        cls, problem: Problem, y: FloatArray, marginalize_static_states: bool
    ) -> _FactorizedSystem:
        system = linalg.assemble_system(problem, y, marginalize_static_states)
        factor = linalg.cholesky(system.covariance)
        mixing = linalg.compute_marginal(factor, system.columns).compute_mixing_matrix()
        return cls(
            terms=system.terms,
            observation_model=ObservationModel.from_problem(problem),
            rows=problem.rows,
            observed=1.0 - jnp.isnan(y),
            factor=factor,
            alpha=cho_solve((factor, True), system.columns @ mixing),
            mixing=(system.column_scales[:, None] * mixing)[1:],
        )

    def observe_covariances(self, left: Rows, right: Rows) -> list[Array]:
        """Compute each term's prior covariance of ``left`` with ``right``, without loadings."""
        return [term.observe_covariance(self.observation_model, left, right) for term in self.terms]

    def observe_bases(self, rows: Rows, apply_loading: bool = True) -> list[Array]:
        """Compute each term's regression columns at ``rows``."""
        return [
            term.observe_basis(self.observation_model, rows, apply_loading) for term in self.terms
        ]

    def compute_conditional_mean(
        self, cross: Float[Array, "m n"], basis: Float[Array, "m coefficients"]
    ) -> tuple[Float[Array, " m"], Float[Array, "m coefficients"]]:
        """Compute the mean, and a square root of the covariance that the coefficients add."""
        columns = self._weight_data_rows(cross) @ self.alpha - basis @ self.mixing
        return columns[:, 0], columns[:, 1:]

    def whiten_cross_covariance(self, cross: Float[Array, "m n"]) -> Float[Array, "n m"]:
        """Compute ``W`` such that conditioning subtracts ``Wᵀ W`` from the prior covariance."""
        return solve_triangular(self.factor, self._weight_data_rows(cross).T, lower=True)

    def _weight_data_rows(self, cross: Float[Array, "m n"]) -> Float[Array, "m n"]:
        return cross * self.observation_model.multiply_by_loading(self.observed, self.rows)
