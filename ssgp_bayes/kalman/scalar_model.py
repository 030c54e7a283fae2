"""Models with one scalar update per transition, such as a Gaussian process."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ssgp_bayes.kalman import backends, scan, steps
from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.kalman.backward_pass import BackwardResult, run_backward_pass
from ssgp_bayes.kalman.model import ColumnTransform, FilterableModel
from ssgp_bayes.kalman.parallel_blocks import choose_parallel_scan_config
from ssgp_bayes.kalman.scan import RowBlocks, RowTree
from ssgp_bayes.kalman.steps import (
    Adjoint,
    FilterState,
    FilterStep,
    MeasurementUpdate,
    Scalar,
    SmootherTerms,
)
from ssgp_bayes.statespace.matrix import Matrix


class ScalarStepCache(NamedTuple):
    """The forward quantities of one row that the backward pass reads."""

    previous_state: FilterState
    update: MeasurementUpdate


class ScalarStepModel(FilterableModel):
    """A model with a prior mean of zero, in which each row is one ``FilterStep``.

    A subclass defines ``state_sizes``, ``column_sizes``, ``compute_initial_covariance``,
    ``build_step`` and ``build_padding_row``. The state after a row is the filtered state.
    """

    @abstractmethod
    def compute_initial_covariance(self) -> Matrix:
        """Return the covariance of the state before the first row's transition."""

    @abstractmethod
    def build_step(self, row: Any) -> FilterStep:
        """Return the transition into ``row`` and the observation of ``row``."""

    def may_have_constant_steps(self, rows: Any) -> bool:
        """Return False if the steps of ``rows`` would differ even on a regular grid.

        A model that can return True must define ``find_repeated_steps``.
        """
        return False

    def find_repeated_steps(self, rows: Any) -> Bool[Array, " n"]:
        """Mark each row that is observed and has the previous row's ``A``, ``Q``, ``h``, ``R``."""
        return jnp.zeros(scan.count_rows(rows), dtype=bool)

    @property
    def supports_forward_mode(self) -> bool:
        return True

    def choose_scan_config(
        self, rows: RowTree, *, parallel: bool, forward_only: bool, uses_blas: bool = False
    ) -> ScanConfig:
        if parallel:
            return choose_parallel_scan_config(self.state_sizes, self.column_sizes)
        return backends.choose_scan_config(
            scan.count_rows(rows),
            self.state_sizes,
            self.column_sizes,
            forward_only=forward_only,
            uses_blas=uses_blas,
            may_have_constant_steps=self.may_have_constant_steps(rows),
        )

    def compute_initial_moments(self) -> FilterState:
        return FilterState(Matrix({}), self.compute_initial_covariance())

    def build_transformed_step(
        self, row: Any, is_valid: Scalar, transform: ColumnTransform
    ) -> FilterStep:
        """Build the step of ``row`` with transformed columns, unobserved if ``is_valid`` is 0."""
        step = self.build_step(row)
        Y = step.Y
        if transform.shift.size:
            weights = jnp.concatenate([jnp.zeros(1), transform.shift])[:, None]
            Y = Y - Y @ Matrix.from_array(weights, self.column_sizes, [1])
        return step._replace(
            R=jnp.where(is_valid, step.R, 1.0),
            observed=step.observed * is_valid,
            Y=transform.mix_columns(Y, use_blas=True),
        )

    def build_block_steps(self, block: RowBlocks, transform: ColumnTransform) -> FilterStep:
        build_steps = jax.vmap(self.build_transformed_step, (0, 0, None))
        return build_steps(block.rows, block.valid_mask, transform)

    def advance_state(
        self, config: ScanConfig, state: FilterState, step: FilterStep
    ) -> tuple[FilterState, ScalarStepCache]:
        next_state, update = steps.forward_step(state, step)
        return next_state, ScalarStepCache(state, update)

    def propagate_backward(
        self, config: ScanConfig, adjoint: Adjoint, step: FilterStep, cache: ScalarStepCache
    ) -> tuple[Adjoint, SmootherTerms]:
        return steps.backward_step(adjoint, step, cache.update)

    def differentiate_rows(
        self,
        config: ScanConfig,
        blocks: RowBlocks,
        transform: ColumnTransform,
        checkpoints: FilterState,
        differentiable_mask: PyTree[bool],
    ) -> tuple[Adjoint, PyTree, PyTree]:
        def differentiate_step(
            step: FilterStep, state: FilterState, smoother_terms: SmootherTerms
        ) -> FilterStep:
            return jax.grad(steps.linearize_log_likelihood)(step, step, state, smoother_terms)

        def pull_back_gradient(row: PyTree, is_valid: Scalar, gradient: FilterStep) -> PyTree:
            variables, constants = eqx.partition((self, row), differentiable_mask)

            def build_step(variables: PyTree) -> FilterStep:
                model, row = eqx.combine(variables, constants)
                return model.build_transformed_step(row, is_valid, transform)

            return jax.vjp(build_step, variables)[1](gradient)[0]

        result = self.run_smoother(
            config, blocks, transform, checkpoints, differentiate_step, pull_back_gradient
        )
        return result.initial_adjoint, result.totals, result.outputs

    def run_smoother(
        self,
        config: ScanConfig,
        blocks: RowBlocks,
        transform: ColumnTransform,
        checkpoints: FilterState,
        reduce_row: Callable[[FilterStep, FilterState, SmootherTerms], PyTree],
        finish_row: Callable[[PyTree, Scalar, PyTree], tuple[PyTree, PyTree]],
    ) -> BackwardResult:
        """Call ``run_backward_pass`` with two per-row callbacks.

        ``reduce_row(step, previous_state, smoother_terms)`` does the work that needs whole
        matrices. ``finish_row(row, is_valid, reduced)`` then returns terms to sum, and outputs.
        """
        # With scalar blocks, ``reduce_row`` is vectorized over the rows. With array blocks it runs
        # inside the recurrence, because XLA's batched reductions over a short axis are several
        # times slower. Wide columns need BLAS products, which a fused recurrence cannot contain.
        reduce_in_recurrence = max(self.state_sizes) > 1 and max(self.column_sizes) == 1

        def read_row(
            _: None, step: FilterStep, cache: ScalarStepCache, terms: SmootherTerms
        ) -> tuple[None, PyTree]:
            if reduce_in_recurrence:
                return None, reduce_row(step, cache.previous_state, terms)
            return None, terms

        def finish_block(
            block: RowBlocks, block_steps: FilterStep, caches: ScalarStepCache, outputs: PyTree
        ) -> tuple[PyTree, PyTree]:
            if not reduce_in_recurrence:
                outputs = jax.vmap(reduce_row)(block_steps, caches.previous_state, outputs)
            return jax.vmap(finish_row)(block.rows, block.valid_mask, outputs)

        return run_backward_pass(
            config, self, blocks, transform, checkpoints, read_row, finish_block
        )
