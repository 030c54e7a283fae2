"""Two methods for the same exact gradient: the backward pass, and forward-mode differentiation.

Each takes ``differentiable_mask``, which is True at the leaves of ``(model, rows)`` to
differentiate with respect to. Each returns the marginal, and a gradient that is ``None`` at every
other leaf.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ssgp_bayes.kalman import filtering, scan, steps
from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.kalman.linear_terms import (
    Marginal,
    Shift,
    SufficientStatistics,
    marginalize_coefficients,
)
from ssgp_bayes.kalman.model import FilterableModel
from ssgp_bayes.kalman.scan import RowTree
from ssgp_bayes.kalman.steps import Scalar

type ValueAndGradient = tuple[Marginal, PyTree]


def differentiate_backward(
    differentiable_mask: PyTree[bool], config: ScanConfig, model: FilterableModel, rows: RowTree
) -> ValueAndGradient:
    """Use the backward pass, which costs about three filter passes for any number of leaves."""
    blocks = model.split_rows(rows, config)
    marginal, transform, checkpoints = filtering.filter_and_marginalize(config, model, blocks)
    initial_adjoint, model_gradient, row_gradients = model.differentiate_rows(
        config, blocks, transform, checkpoints, differentiable_mask
    )
    covariance_score = steps.compute_covariance_score(*initial_adjoint)
    variables, constants = eqx.partition(model, differentiable_mask[0])

    def linearize_in_initial_state(variables: FilterableModel) -> Scalar:
        m, P = eqx.combine(variables, constants).compute_initial_moments()
        return initial_adjoint.r.inner(m) + covariance_score.inner(P) / 2

    initial_state_gradient = jax.grad(linearize_in_initial_state)(variables)
    model_gradient = eqx.apply_updates(initial_state_gradient, model_gradient)
    return marginal, (model_gradient, scan.join_blocks(row_gradients, scan.count_rows(rows)))


def differentiate_forward(
    differentiable_mask: PyTree[bool], config: ScanConfig, model: FilterableModel, rows: RowTree
) -> ValueAndGradient:
    """Use one forward pass with no checkpoints, for a few scalar leaves of the model.

    A filter with few states is limited by the latency of its divisions, and the tangent
    arithmetic overlaps with that latency.
    """
    leaves, structure = jax.tree.flatten(model)
    leaf_indices = jax.tree.unflatten(structure, range(len(leaves)))
    variable_indices = jax.tree.leaves(eqx.filter(leaf_indices, differentiable_mask[0]))
    directions = {index: {index: jnp.ones(())} for index in variable_indices}
    # The derivative along a scaling of the whole covariance has a closed form. So the two variance
    # leaves need only one tangent, orthogonal to that scaling.
    variance_indices = [i for i in leaf_indices.get_variance_leaves(rows) if i in variable_indices]
    has_variance_pair = len(variance_indices) == 2
    if has_variance_pair:
        first, second = variance_indices
        radius = jnp.hypot(leaves[first], leaves[second])
        cos, sin = leaves[first] / radius, leaves[second] / radius
        directions[first] = {first: sin, second: -cos}
        del directions[second]

    def build_model_tree(leaves_by_index: dict[int, Array]) -> PyTree:
        return jax.tree.map(leaves_by_index.get, leaf_indices)

    def compute_statistics(shift: Shift) -> tuple[SufficientStatistics, list[SufficientStatistics]]:
        models = [model, *map(build_model_tree, directions.values())]
        results = filtering.run_filter_with_tangents(config, models, rows, shift)
        return results[0].statistics, [result.statistics for result in results]

    marginal, shift, (statistics, *tangents) = marginalize_coefficients(
        compute_statistics, model.coefficient_count
    )
    mixing = marginal.compute_mixing_matrix(shift)
    weights = (mixing[:, None, :] * mixing).sum(axis=-1)

    def compute_derivative(tangent: SufficientStatistics) -> Array:
        return -0.5 * (tangent.log_determinant + (weights * tangent.gram).sum())

    gradient = dict(zip(directions, map(compute_derivative, tangents), strict=True))
    if has_variance_pair:
        assert statistics.observation_count is not None
        scaling_tangent = SufficientStatistics(statistics.observation_count, -statistics.gram)
        radial, orthogonal = compute_derivative(scaling_tangent) / radius, gradient[first]
        gradient[first] = cos * radial + sin * orthogonal
        gradient[second] = sin * radial - cos * orthogonal
    return marginal, (build_model_tree(gradient), None)
