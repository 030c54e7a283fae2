"""Compute the state before each block, and the adjoint after each block, in logarithmic depth.

This is the scan of Corenflos, Zhao and Särkkä, "Temporal Gaussian Process Regression in
Logarithmic Time", with a block of rows as its element. Given its boundary state and adjoint, a
block is independent of the others, so the usual passes run on all blocks in parallel.

Each block is filtered from a *reference state*, and the scan computes the deviation of the true
state from it. The result is exact for any reference, and the paper uses zero. A closer reference
matters only where a precise row observes a state whose reference covariance is zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ssgp_bayes.kalman import steps
from ssgp_bayes.kalman.parallel_blocks import map_blocks
from ssgp_bayes.kalman.steps import Adjoint, FilterState, FilterStep, Scalar
from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.matrix import Matrix

SquareMatrices = Float[Array, "*blocks state state"]
ColumnMatrices = Float[Array, "*blocks state columns"]
type _DenseStates = tuple[ColumnMatrices, SquareMatrices]
type _BackwardElement = tuple[SquareMatrices, ColumnMatrices, SquareMatrices]

# The minimum innovation variance in each refinement round, as a fraction of the prior variance. A
# round that applies its floor only supplies the next reference, so none loses more than six digits.
_VARIANCE_FLOORS = np.array([1e-6, 1e-12, 1e-18, 0.0])


class ParallelScanShape(NamedTuple):
    """The static sizes of a parallel scan."""

    state_sizes: tuple[int, ...]
    column_sizes: tuple[int, ...]
    parallel_block_count: int


class ScanElement(NamedTuple):
    """The effect of consecutive rows on a state that deviates by ``x`` from its reference.

    The rows' log-likelihood increases by ``rᵀx − xᵀ J x / 2``. The state after them deviates by
    ``F x + b`` from the next reference, and its covariance exceeds that of the reference by ``C``,
    which may be indefinite.
    """

    F: SquareMatrices
    b: ColumnMatrices
    C: SquareMatrices
    r: ColumnMatrices
    J: SquareMatrices


def compute_block_start_states(
    shape: ParallelScanShape,
    build_steps: jax.tree_util.Partial,
    initial_state: FilterState,
    inputs: PyTree,
) -> FilterState:
    """Return the state before each block. ``build_steps`` takes one block of ``inputs``."""
    m, P = _compute_start_states(shape, build_steps, initial_state, inputs)
    return jax.vmap(lambda m, P: FilterState(*_to_matrices(shape, m, P)))(m, P)


def compute_block_end_adjoints(
    shape: ParallelScanShape,
    build_steps: Callable[[PyTree], FilterStep],
    start_states: FilterState,
    inputs: PyTree,
) -> Adjoint:
    """Return the adjoint after each block, given the exact state before each block."""

    def summarize_block(state: FilterState, block: PyTree) -> ScanElement:
        return _build_element(shape, state, build_steps(block), jnp.zeros(()))[0]

    elements = map_blocks(summarize_block, shape.parallel_block_count, start_states, inputs)
    reversed_elements = jax.tree.map(jnp.flipud, (elements.F, elements.r, elements.J))
    _, r, N = _compute_prefix_scan(_combine_backward_elements, reversed_elements)
    r, N = (jnp.flipud(_shift_by_one_block(array)) for array in (r, N))
    return jax.vmap(lambda r, N: Adjoint(*_to_matrices(shape, r, N)))(r, N)


def compute_repeated_sensitivity(
    state_sizes: tuple[int, ...], block_steps: FilterStep, doubling_count: int
) -> SquareMatrices:
    """Return ``F``, the derivative of the final mean with respect to a known initial state, after
    ``2 ** doubling_count`` repetitions of ``block_steps``."""
    shape, size = ParallelScanShape(state_sizes, (1,), 1), sum(state_sizes)
    reference = FilterState(*_to_matrices(shape, jnp.zeros((size, 1)), jnp.zeros((size, size))))
    element, _ = _build_element(shape, reference, block_steps._replace(Y=Matrix({})), jnp.zeros(()))
    return jax.lax.fori_loop(0, doubling_count, lambda _, x: _combine_elements(x, x), element).F


def _refine_start_states(
    shape: ParallelScanShape,
    build_steps: jax.tree_util.Partial,
    initial_state: FilterState,
    inputs: PyTree,
) -> _DenseStates:
    """Repeat the scan until no innovation variance is below the floor.

    One round suffices unless the data are very precise or the covariances are indefinite.
    """

    def run_round(carry: PyTree) -> PyTree:
        round_index, references, _ = carry
        floor = jnp.asarray(_VARIANCE_FLOORS)[round_index]
        return round_index + 1, *_run_refinement_round(
            shape, references, floor, build_steps, initial_state, inputs
        )

    def should_continue(carry: PyTree) -> Bool[Array, ""]:
        round_index, _, is_below_floor = carry
        return is_below_floor & (round_index < len(_VARIANCE_FLOORS))

    block_count = len(jax.tree.leaves(inputs)[0])
    zeros = jax.tree.map(
        lambda array: jnp.zeros((block_count, *array.shape)), _to_arrays(shape, initial_state)
    )
    return jax.lax.while_loop(should_continue, run_round, (0, zeros, jnp.array(True)))[1]


_compute_start_states = jax.custom_jvp(_refine_start_states, nondiff_argnums=(0,))


@_compute_start_states.defjvp
def _compute_start_states_jvp(
    shape: ParallelScanShape, primals: PyTree, tangents: PyTree
) -> tuple[PyTree, PyTree]:
    # The result does not depend on the references, so one round from the final references has the
    # correct derivatives.
    references = _refine_start_states(shape, *jax.lax.stop_gradient(primals))

    def run_round(*arguments: PyTree) -> _DenseStates:
        return _run_refinement_round(shape, references, jnp.zeros(()), *arguments)[0]

    return jax.jvp(run_round, primals, tangents)


def _run_refinement_round(
    shape: ParallelScanShape,
    references: _DenseStates,
    floor: Scalar,
    build_steps: Callable[[PyTree], FilterStep],
    initial_state: FilterState,
    inputs: PyTree,
) -> tuple[_DenseStates, Bool[Array, ""]]:
    """Return the state before each block, and whether any innovation variance was below
    ``floor`` times the prior variance."""
    m, P = (
        reference.at[0].set(initial)
        for reference, initial in zip(references, _to_arrays(shape, initial_state), strict=True)
    )

    def compute_prior_variance(step: FilterStep) -> Scalar:
        return step.h.inner((initial_state.P + step.Q) @ step.h)

    def summarize_block(m: Array, P: Array, block: PyTree) -> tuple[ScanElement, Array]:
        block_steps = build_steps(block)
        variance = jax.vmap(compute_prior_variance)(block_steps).max()
        min_variance = floor * jax.lax.stop_gradient(jnp.where(variance > 0, variance, 1.0))
        reference = FilterState(*_to_matrices(shape, m, P))
        return _build_element(shape, reference, block_steps, min_variance)

    elements, is_below_floor = map_blocks(summarize_block, shape.parallel_block_count, m, P, inputs)
    # The last block's end state is unused, so the reference that wraps around to it is arbitrary.
    elements = elements._replace(
        b=elements.b - jnp.roll(m, -1, 0), C=elements.C - jnp.roll(P, -1, 0)
    )
    deviations = _compute_prefix_scan(_combine_elements, elements)
    states = m + _shift_by_one_block(deviations.b), P + _shift_by_one_block(deviations.C)
    return states, is_below_floor.any()


def _build_element(
    shape: ParallelScanShape, reference: FilterState, block_steps: FilterStep, min_variance: Scalar
) -> tuple[ScanElement, Bool[Array, ""]]:
    """Return a block's element, with zero as the next reference, and whether any ``S`` was below
    ``min_variance``.

    ``F`` is computed as extra columns of the mean, which start as the identity and have zero data.
    """
    state_count, column_count = sum(shape.state_sizes), sum(shape.column_sizes)
    augmented_sizes = (*shape.column_sizes, state_count)

    def process_row(carry: tuple[FilterState, Array], step: FilterStep) -> tuple[PyTree, Array]:
        state, gram = carry
        m, P = steps.predict_state(state, step)
        S = step.h.inner(P @ step.h) + step.R
        R = step.R + jnp.where(jnp.abs(S) < min_variance, 2 * min_variance, 0.0)
        state, update = steps.forward_step(state, step._replace(R=R))
        v = update.v.to_array([1], augmented_sizes)[0]
        gram += v[column_count:, None] * (v * update.precision)
        if step.information_shift.stored:
            tilt = (m.T @ step.information_shift).to_array(augmented_sizes, augmented_sizes)
            gram -= tilt[column_count:]
        return (state, gram), (min_variance > S) & (step.observed > 0)

    reference_mean = reference.m.to_array(shape.state_sizes, shape.column_sizes)
    mean = jnp.hstack([reference_mean, jnp.eye(state_count)])
    state = reference._replace(m=Matrix.from_array(mean, shape.state_sizes, augmented_sizes))
    (state, gram), is_below_floor = jax.lax.scan(
        process_row, (state, jnp.zeros_like(mean)), block_steps
    )
    m, C = _to_arrays(shape._replace(column_sizes=augmented_sizes), state)
    element = ScanElement(
        F=m[:, column_count:],
        b=m[:, :column_count],
        C=C,
        r=-gram[:, :column_count],
        J=gram[:, column_count:],
    )
    return element, is_below_floor.any()


def _combine_elements(first: ScanElement, second: ScanElement) -> ScanElement:
    """Compose two elements. Only ``I + C J`` is inverted, so ``C`` and ``J`` may be singular."""
    size = len(first.F)
    right_side = jnp.hstack([first.F, first.C, first.b + _multiply_matrices(first.C, second.r)])
    solution = jnp.linalg.solve(jnp.eye(size) + _multiply_matrices(first.C, second.J), right_side)
    F, FC, b = jnp.split(_multiply_matrices(second.F, solution), [size, 2 * size], axis=1)
    pullback = solution[:, :size].T
    return ScanElement(
        F,
        second.b + b,
        _symmetrize_array(second.C + _multiply_matrices(FC, second.F.T)),
        first.r + _multiply_matrices(pullback, second.r - _multiply_matrices(second.J, first.b)),
        _symmetrize_array(
            first.J + _multiply_matrices(pullback, _multiply_matrices(second.J, first.F))
        ),
    )


def _combine_backward_elements(
    later: _BackwardElement, earlier: _BackwardElement
) -> _BackwardElement:
    """Compose ``F``, ``r`` and ``J`` for exact references, where ``b`` and ``C`` are zero."""
    (next_F, next_r, next_J), (F, r, J) = later, earlier
    return (
        _multiply_matrices(next_F, F),
        r + _multiply_matrices(F.T, next_r),
        _symmetrize_array(J + _multiply_matrices(F.T, _multiply_matrices(next_J, F))),
    )


def _compute_prefix_scan[Element](
    combine: Callable[[Element, Element], Element], elements: Element
) -> Element:
    """Combine each element with all earlier elements, by recursive doubling.

    ``lax.associative_scan`` would call ``combine`` fewer times, but it has twice the depth and
    compiles ``combine`` again for every level.
    """
    count = len(jax.tree.leaves(elements)[0])

    def combine_at_offset(elements: Element, offset: Array) -> tuple[Element, None]:
        indices = jnp.arange(count) - offset
        # An index below 0 selects a zero element, which keeps the linear solve nonsingular.
        in_range = (indices >= 0)[:, None, None]
        earlier = jax.tree.map(lambda x: jnp.where(in_range, x[indices.clip(0)], 0.0), elements)
        combined = jax.vmap(combine)(earlier, elements)
        return jax.tree.map(lambda x, old: jnp.where(in_range, x, old), combined, elements), None

    offsets = 2 ** jnp.arange((count - 1).bit_length())
    return jax.lax.scan(combine_at_offset, elements, offsets)[0]


def _shift_by_one_block(array: Float[Array, "blocks ..."]) -> Float[Array, "blocks ..."]:
    return jnp.concatenate([jnp.zeros_like(array[:1]), array[:-1]])


def _multiply_matrices(
    left: Float[Array, "i j"], right: Float[Array, "j k"]
) -> Float[Array, "i k"]:
    return blocks.to_array(blocks.multiply(left[None], right[None]))[0]


def _symmetrize_array(matrix: SquareMatrices) -> SquareMatrices:
    return (matrix + matrix.T) / 2


def _to_arrays(shape: ParallelScanShape, state: FilterState) -> _DenseStates:
    sizes = shape.state_sizes
    return state.m.to_array(sizes, shape.column_sizes), state.P.to_array(sizes, sizes)


def _to_matrices(
    shape: ParallelScanShape, columns: ColumnMatrices, square: SquareMatrices
) -> tuple[Matrix, Matrix]:
    return (
        Matrix.from_array(columns, shape.state_sizes, shape.column_sizes),
        Matrix.from_symmetric_array(square, shape.state_sizes),
    )
