"""The marginal likelihood of many parameter sets at once, with one in each SIMD lane."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman import likelihood, steps
from ssgp_bayes.kalman.filtering import compute_log_variances
from ssgp_bayes.kalman.linear_terms import (
    Marginal,
    Shift,
    SufficientStatistics,
    pack_gram_terms,
    solve_coefficients,
    unpack_gram,
)
from ssgp_bayes.kalman.model import ColumnTransform
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.scan import RowTree
from ssgp_bayes.simd.loop import compile_loop


class _Accumulators(NamedTuple):
    state: steps.FilterState
    log_determinant: steps.Scalar
    packed_gram: Float[Array, " entries"]
    """The upper triangle of the Gram matrix, in row-major order."""


@custom_vmap
def compute_marginal(model: ScalarStepModel, rows: RowTree) -> Marginal:
    """Return ``likelihood.compute_marginal``. Under ``vmap``, the members run in SIMD lanes.

    If the step is too large or has an unsupported operation, XLA runs them one after another.
    """
    return likelihood.compute_marginal(model, rows)


@compute_marginal.def_vmap
def _compute_batch_of_marginals(
    batch_size: int, is_batched: PyTree[bool], model: ScalarStepModel, rows: RowTree
) -> tuple[Marginal, Marginal]:
    model, rows = jax.tree.map(jnp.asarray, (model, rows))  # A literal has no shape attribute.

    model_axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched[0])
    initial, zeros = jax.vmap(_initialize_pass, (model_axes,), axis_size=batch_size)(model)
    run_loop = compile_loop(
        _filter_row, ((model, zeros), initial, rows), ((is_batched[0], True), is_batched[1])
    )
    # A caller pads its batch by repeating the last member, and those repeats are not evaluated.
    differences = [
        (leaf[1:] != leaf[:-1]).any(axis=tuple(range(1, leaf.ndim)))
        for leaf in jax.tree.leaves(eqx.filter([model, rows], is_batched))
    ]
    is_new = jnp.append(True, jnp.stack(differences).any(axis=0))
    factors = jnp.zeros((*zeros.shape, zeros.shape[1]))
    placeholders = Marginal(jnp.zeros(batch_size), zeros, factors, zeros)

    def evaluate_member(index: Array) -> Marginal:
        member = jax.tree.map(lambda flag, x: x[index] if flag else x, is_batched, [model, rows])
        return jax.lax.cond(
            is_new[index],
            lambda: likelihood.compute_marginal(*member),
            lambda: jax.tree.map(lambda x: x[index], placeholders),
        )

    # The passes are those of `marginalize_coefficients`, whose `cond` cannot skip single members.
    def run_pass(carry: tuple[Marginal, Array], _: None) -> tuple[PyTree, None]:
        assert run_loop is not None
        marginal, needs_pass = carry
        totals = run_loop((model, marginal.mean), initial, rows, needs_pass)
        result = jax.vmap(_solve_accumulators)(totals, marginal.mean)
        return jax.vmap(_select_tree)(needs_pass, result, carry), None

    if run_loop is None:
        marginals = jax.lax.map(evaluate_member, jnp.arange(batch_size))
    else:
        pass_count = 2 if zeros.size else 1
        (marginals, _), _ = jax.lax.scan(run_pass, (placeholders, is_new), length=pass_count)
    sources = jax.lax.cummax(jnp.where(is_new, jnp.arange(batch_size), 0))
    return jax.tree.map(lambda x: x[sources], marginals), jax.tree.map(lambda _: True, marginals)


def _initialize_pass(model: ScalarStepModel) -> tuple[_Accumulators, Shift]:
    """Return the accumulators before the first row, and the shift of the first pass."""
    column_count = model.coefficient_count + 1
    packed_gram = jnp.zeros(column_count * (column_count + 1) // 2)
    totals = _Accumulators(model.build_initial_state(), jnp.zeros(()), packed_gram)
    return totals, jnp.zeros(model.coefficient_count)


def _filter_row(
    parameters: tuple[ScalarStepModel, Shift], totals: _Accumulators, row: Any
) -> _Accumulators:
    model, shift = parameters
    step = model.build_transformed_step(row, jnp.ones(()), ColumnTransform(shift))
    state, update = steps.forward_step(totals.state, step)
    v = update.v.to_array([1], model.column_sizes)[0]
    return _Accumulators(
        state,
        totals.log_determinant + compute_log_variances(update.precision, step.observed),
        totals.packed_gram + pack_gram_terms(v, update.precision),
    )


def _solve_accumulators(totals: _Accumulators, shift: Shift) -> tuple[Marginal, Array]:
    gram = unpack_gram(totals.packed_gram, len(shift) + 1)
    return solve_coefficients(SufficientStatistics(totals.log_determinant, gram), shift)


def _select_tree(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true, if_false)
