"""The marginal log-likelihood of any ``FilterableModel``, and its JVP rule."""

from functools import partial
from itertools import accumulate
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from ssgp_bayes.kalman.backends import ScanConfig, guard_transformations
from ssgp_bayes.kalman.filtering import run_filter
from ssgp_bayes.kalman.gradients import differentiate_backward, differentiate_forward
from ssgp_bayes.kalman.lane_selection import run_in_lanes_if_faster
from ssgp_bayes.kalman.linear_terms import (
    Marginal,
    Shift,
    SufficientStatistics,
    marginalize_coefficients,
)
from ssgp_bayes.kalman.model import FilterableModel
from ssgp_bayes.kalman.scan import RowTree
from ssgp_bayes.kalman.steps import Scalar

# Measured: above these limits, the backward pass is faster than forward mode.
_MAX_TANGENTS = 5
_MAX_FORWARD_MODE_STATES = 3


def compute_marginal(model: FilterableModel, rows: RowTree, parallel: bool = False) -> Marginal:
    """Return the log-likelihood of ``y``, and the posterior of the regression coefficients."""

    def run(config: ScanConfig, model: FilterableModel, rows: RowTree) -> Marginal:
        def compute_statistics(shift: Shift) -> tuple[SufficientStatistics, None]:
            return run_filter(model, rows, shift=shift, config=config).statistics, None

        return marginalize_coefficients(compute_statistics, model.coefficient_count).marginal

    config = model.choose_scan_config(rows, parallel=parallel, forward_only=True)
    return guard_transformations(run, config)(model, rows)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_log_likelihood(model: FilterableModel, rows: RowTree, parallel: bool = False) -> Scalar:
    """Return ``compute_marginal(model, rows).log_likelihood``, with an analytic derivative."""
    return compute_marginal(model, rows, parallel).log_likelihood


@partial(compute_log_likelihood.defjvp, symbolic_zeros=True)
def _compute_log_likelihood_jvp(
    parallel: bool, primals: tuple[Any, RowTree], tangents: PyTree
) -> tuple[Scalar, Scalar]:
    # The rule is the inner product of the gradient and the tangent. Unlike a custom_vjp, it
    # supports forward mode, reverse mode and any nesting of the two.
    model, rows = primals
    scales, scale_tangents = model.get_column_scales(), tangents[0].get_column_scales()
    differentiable_mask = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents)
    if scales:
        # The gradient with respect to the column scales comes from the marginal, below.
        differentiable_mask = eqx.tree_at(
            lambda mask: list(mask[0].get_column_scales()),
            differentiable_mask,
            [False] * len(scales),
        )
    nonzero_tangents = eqx.filter(tangents, differentiable_mask)
    tangent_leaves = jax.tree.leaves(nonzero_tangents)
    if tangent_leaves:
        use_forward_mode = not parallel and _should_use_forward_mode(model, tangent_leaves)
        method = differentiate_forward if use_forward_mode else differentiate_backward
        config = model.choose_scan_config(rows, parallel=parallel, forward_only=use_forward_mode)
        differentiate = partial(run_in_lanes_if_faster, partial(method, differentiable_mask))
        marginal, gradient = guard_transformations(differentiate, config)(model, rows)
    else:
        marginal, gradient = compute_marginal(model, rows, parallel), None
    pairs = list(zip(jax.tree.leaves(gradient), tangent_leaves, strict=True))
    offsets = accumulate((scale.size for scale in scales), initial=0)
    for offset, scale, tangent in zip(offsets, scales, scale_tangents, strict=False):
        if not isinstance(tangent, SymbolicZero):
            log_scale_gradient = marginal.log_scale_gradient[offset : offset + scale.size]
            pairs.append((log_scale_gradient.reshape(scale.shape) / scale, tangent))
    derivative = sum(((leaf * tangent).sum() for leaf, tangent in pairs), jnp.zeros(()))
    return marginal.log_likelihood, derivative


def _should_use_forward_mode(model: FilterableModel, tangent_leaves: list[Any]) -> bool:
    return (
        model.supports_forward_mode
        and len(tangent_leaves) <= _MAX_TANGENTS
        and all(leaf.ndim == 0 for leaf in tangent_leaves)
        and sum(model.state_sizes) <= _MAX_FORWARD_MODE_STATES
        and max(model.column_sizes) == 1
    )
