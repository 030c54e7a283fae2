"""The ``FilterableModel`` whose rows are vector observations.

The entries of an observation are scalar updates with no transition between them. Correlated noise
augments the state for that time step, and each entry then observes its own noise term exactly. So
``R`` is never factorized: it may be singular, and a missing entry is only a mask.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman import steps
from ssgp_bayes.kalman.backends import (
    ScanConfig,
    choose_vector_scan_config,
    fuse_call,
    should_use_blas,
)
from ssgp_bayes.kalman.backward_pass import run_backward_pass
from ssgp_bayes.kalman.model import ColumnTransform, FilterableModel
from ssgp_bayes.kalman.scan import RowBlocks
from ssgp_bayes.kalman.steps import Adjoint, FilterState, FilterStep, MeasurementUpdate
from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.matrix import Matrix


class VectorStep(NamedTuple):
    """The observation at one time, followed by the transition out of that time.

    ``h``, ``y``, ``observed`` and ``R_diagonal`` have an axis of entries. A time-invariant field is
    stored in the model and is ``None`` in the rows; a time-varying field is the reverse.
    """

    h: Any = None
    y: Any = None
    observed: Any = None
    R_diagonal: Any = None
    R_full: Any = None
    A: Any = None
    b: Any = None
    Q: Any = None
    is_valid: Any = None
    """0 at a padding row and 1 elsewhere. ``build_block_steps`` sets it."""


class VectorStepCache(NamedTuple):
    """The forward quantities of one row that the backward pass reads."""

    predicted: FilterState
    filtered: FilterState
    update: MeasurementUpdate


class VectorSmootherTerms(NamedTuple):
    augmented_adjoint: Adjoint
    """The adjoint of the predicted state, augmented with the noise terms."""
    gradient: VectorStep
    """The gradient of the log-likelihood with respect to the step."""
    next_adjoint: Adjoint
    """The adjoint of the next row's predicted state."""
    A: Matrix
    """The transition to that state."""


class VectorStepModel(FilterableModel):
    """A model whose rows are ``VectorStep`` tuples.

    As in dynamax, the state before a row is the prediction for that row's time. The state after a
    row is therefore the prediction for the next time.
    """

    prior: FilterState
    shared: VectorStep
    """The time-invariant fields, which are never copied per row."""
    state_block_sizes: tuple[int, ...] = eqx.field(static=True)
    noise_block_sizes: tuple[int, ...] = eqx.field(static=True)
    """The blocks of correlated noise that follow the state. Empty if ``R`` is diagonal."""

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.state_block_sizes

    @property
    def column_sizes(self) -> tuple[int, ...]:
        return (1,)

    @property
    def augmented_sizes(self) -> tuple[int, ...]:
        return self.state_sizes + self.noise_block_sizes

    @property
    def _use_blas(self) -> bool:
        return should_use_blas(sum(self.state_sizes))

    def choose_scan_config(
        self, rows: VectorStep, *, parallel: bool, forward_only: bool, uses_blas: bool = False
    ) -> ScanConfig:
        assert not parallel, "The parallel scan supports only one update per transition."
        return choose_vector_scan_config(
            sum(self.state_sizes), sum(self.noise_block_sizes), rows.y.shape[1]
        )

    def compute_initial_moments(self) -> FilterState:
        return self.prior

    def build_padding_row(self, last_row: VectorStep) -> VectorStep:
        # No row can override a shared transition, so ``advance_state`` skips padding rows instead.
        return last_row

    def build_block_steps(self, block: RowBlocks, transform: ColumnTransform) -> VectorStep:
        is_valid = block.valid_mask
        observed = block.rows.observed * is_valid[:, None]
        return block.rows._replace(observed=observed, is_valid=is_valid)

    def advance_state(
        self, config: ScanConfig, state: FilterState, step: VectorStep
    ) -> tuple[FilterState, VectorStepCache]:
        step, sizes = self._add_shared_fields(step), self.augmented_sizes
        P = state.P if step.R_full is None else state.P + step.R_full
        augmented = FilterState(state.m.fill_blocks(sizes, [1]), P.fill_blocks(sizes, sizes))
        augmented, updates = _scan_entries(
            config, steps.forward_step, augmented, self._build_entry_steps(step)
        )
        filtered = FilterState(*map(self._drop_noise_blocks, augmented))
        m, P = steps.propagate_state(filtered, step.A, step.Q, self._use_blas)
        next_state = jax.tree.map(
            lambda new, old: jnp.where(step.is_valid, new, old),
            FilterState(m + step.b, _symmetrize_blocks(P)),
            state,
        )
        return next_state, VectorStepCache(state, filtered, updates)

    def propagate_backward(
        self, config: ScanConfig, adjoint: Adjoint, step: VectorStep, cache: VectorStepCache
    ) -> tuple[Adjoint, VectorSmootherTerms]:
        def process_entry(
            carry: tuple[Adjoint, FilterState | None], inputs: tuple[FilterStep, MeasurementUpdate]
        ) -> PyTree:
            (adjoint, state), (entry_step, update) = carry, inputs
            adjoint, terms = steps.backward_step(adjoint, entry_step, update)
            if state is None:
                return (adjoint, None), None
            state = _undo_update(state, update)
            differentiate = jax.grad(steps.linearize_log_likelihood)
            return (adjoint, state), differentiate(entry_step, entry_step, state, terms)

        step, sizes = self._add_shared_fields(step), self.augmented_sizes
        r, N = steps.propagate_adjoint(adjoint, step.A, self._use_blas)
        augmented = Adjoint(
            r.fill_blocks(sizes, [1]), _symmetrize_blocks(N).fill_blocks(sizes, sizes)
        )
        carry = augmented, None if self.noise_block_sizes else cache.filtered
        inputs = self._build_entry_steps(step), cache.update
        (augmented, _), entry_gradients = _scan_entries(
            config, process_entry, carry, inputs, reverse=True
        )

        # This form of the gradient with respect to A shares N A with ``propagate_adjoint``.
        m, P = cache.filtered
        NA = adjoint.N.matmul(step.A, use_blas=self._use_blas)
        gradient = step._replace(
            A=adjoint.r @ (m + P @ r).T - NA.matmul(P, use_blas=self._use_blas),
            b=adjoint.r,
            Q=_compute_covariance_gradient(adjoint),
        )
        if entry_gradients is None:
            gradient = self._add_observation_gradients(gradient, augmented, cache.predicted)
        else:
            gradient = gradient._replace(
                h=entry_gradients.h, y=entry_gradients.Y.single_block, R_diagonal=entry_gradients.R
            )
        previous_adjoint = Adjoint(*map(self._drop_noise_blocks, augmented))
        return previous_adjoint, VectorSmootherTerms(augmented, gradient, adjoint, step.A)

    def differentiate_rows(
        self,
        config: ScanConfig,
        blocks: RowBlocks,
        transform: ColumnTransform,
        checkpoints: FilterState,
        differentiable_mask: PyTree[bool],
    ) -> tuple[Adjoint, PyTree, PyTree]:
        model_mask, row_mask = differentiable_mask

        # The shared gradient accumulates inside the recurrence, so it is never stored per row.
        def read_row(
            total: VectorStep, step: VectorStep, cache: VectorStepCache, terms: VectorSmootherTerms
        ) -> tuple[VectorStep, VectorStep]:
            total = jax.tree.map(jnp.add, total, _select_fields(terms.gradient, model_mask.shared))
            return total, _select_fields(terms.gradient, row_mask)

        zeros = jax.tree.map(jnp.zeros_like, _select_fields(self.shared, model_mask.shared))
        result = run_backward_pass(
            config, self, blocks, transform, checkpoints, read_row, accumulator=zeros
        )
        model_gradient = VectorStepModel(
            eqx.filter(self.prior, False),
            result.accumulator,
            self.state_block_sizes,
            self.noise_block_sizes,
        )
        return result.initial_adjoint, model_gradient, result.outputs

    def get_noise_rows(
        self, matrix: Matrix, column_sizes: tuple[int, ...]
    ) -> Float[Array, "entries columns"]:
        """Return the noise terms' rows of ``matrix``, in its leading ``column_sizes`` blocks."""
        offset = len(self.state_sizes)
        noise_rows = Matrix({(i - offset, j): x for (i, j), x in matrix.items() if i >= offset})
        return noise_rows.to_array(self.noise_block_sizes, column_sizes)

    def _add_shared_fields(self, step: VectorStep) -> VectorStep:
        return VectorStep._make(
            shared if value is None else value
            for shared, value in zip(self.shared, step, strict=True)
        )

    def _add_observation_gradients(
        self, gradient: VectorStep, augmented: Adjoint, predicted: FilterState
    ) -> VectorStep:
        """Compute the gradients with respect to ``h``, ``y`` and ``R_full``.

        The noise equals ``y − H x``, so its adjoint determines all three.
        """
        sizes, (m, P), (r, N) = self.state_sizes, predicted, augmented
        H_gradient = r @ (m + P @ r).T - N.matmul(P, use_blas=self._use_blas)
        covariance_gradient = _compute_covariance_gradient(augmented).stored
        noise_blocks = {(i, j): x for (i, j), x in covariance_gradient.items() if i >= len(sizes)}
        return gradient._replace(
            h=_split_row_vectors(self.get_noise_rows(H_gradient, sizes), sizes),
            y=-self.get_noise_rows(r, (1,))[:, 0],
            R_full=Matrix(noise_blocks, symmetric=True),
        )

    def _build_entry_steps(self, step: VectorStep) -> FilterStep:
        """Return one scalar step for each entry of ``step``, stacked along a leading axis."""
        h, offset = step.h, len(self.state_sizes)
        if self.noise_block_sizes:
            unit_vectors = _split_row_vectors(jnp.eye(len(step.y)), self.noise_block_sizes).stored
            h = Matrix({**h.stored, **{(offset + i, 0): x for (i, _), x in unit_vectors.items()}})
        R = jnp.where(step.observed, 0.0 if step.R_diagonal is None else step.R_diagonal, 1.0)
        A, Q = Matrix.identity(self.augmented_sizes), Matrix({}, symmetric=True)
        return FilterStep(A, Q, h, R, Matrix({(0, 0): step.y}), step.observed)

    def _drop_noise_blocks(self, matrix: Matrix) -> Matrix:
        count = len(self.state_sizes)
        state_blocks = {index: x for index, x in matrix.stored.items() if max(index) < count}
        return Matrix(state_blocks, matrix.symmetric)


def _scan_entries(
    config: ScanConfig, process_entry: Any, carry: PyTree, entries: PyTree, reverse: bool = False
) -> PyTree:
    def run_loop(carry: PyTree, entries: PyTree) -> PyTree:
        return jax.lax.scan(process_entry, carry, entries, reverse=reverse)

    return fuse_call(run_loop, config, "entries")(carry, entries)


def _split_row_vectors(array: Float[Array, "entries states"], sizes: tuple[int, ...]) -> Matrix:
    """Convert each row of ``array`` to a block column vector, stacked along a leading axis."""
    return jax.vmap(lambda row: Matrix.from_array(row[:, None], sizes, [1]))(array)


def _select_fields(step: VectorStep, mask: VectorStep) -> VectorStep:
    """Keep the leaves of ``step`` where ``mask`` is True. A field of ``mask`` may be ``None``."""
    return VectorStep._make(
        None if field_mask is None else eqx.filter(value, field_mask)
        for value, field_mask in zip(step, mask, strict=True)
    )


def _compute_covariance_gradient(adjoint: Adjoint) -> Matrix:
    """Return the gradient with respect to each stored block of the state's covariance.

    A block above the diagonal also represents its transpose, so it has twice the weight.
    """
    score = steps.compute_covariance_score(*adjoint).stored
    return Matrix(
        {(i, j): blocks.get_values(x) * (0.5 if i == j else 1.0) for (i, j), x in score.items()},
        symmetric=True,
    )


def _undo_update(state: FilterState, update: MeasurementUpdate) -> FilterState:
    """Recover the state before ``update``.

    This only adds to ``P``, so it is stable, and it is faster than storing ``P`` for each entry.
    """
    precision, v, K = update
    Ph = K * (1 / jnp.where(precision, precision, 1.0))
    return FilterState(state.m - K @ v, state.P + K.matmul(Ph.T, symmetric=True))


def _symmetrize_blocks(matrix: Matrix) -> Matrix:
    """Remove the antisymmetric rounding error, which no update damps and an unstable A grows."""
    return Matrix(
        {
            (i, j): (x + x.mT) / 2 if i == j and (x := blocks.get_values(block)).ndim else block
            for (i, j), block in matrix.stored.items()
        },
        symmetric=True,
    )
