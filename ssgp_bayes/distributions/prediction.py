"""Predict from one problem. ``GaussianProcess`` and every ``Posterior`` method use this module."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssgp_bayes.data.arrays import FloatArray, is_traced, pad_with_last_row
from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.data.times import Times
from ssgp_bayes.solvers.batching import Sequential, Vectorized, map_batch, round_up_length
from ssgp_bayes.solvers.problem import Moments, PredictionMode, PredictionTargets, Problem, Solver

_TARGET_LENGTH_BITS = 4
_DENSE_CHUNK_SIZE = 64


def build_targets(
    data_inputs: FloatArray, target_inputs: Any, capacity: int | None = None
) -> PredictionTargets:
    """Return the targets at ``target_inputs``, with their sort order among ``data_inputs``.

    If ``capacity`` is given, the targets are padded to at least that length, which is rounded up
    so that similar lengths share compiled code.
    """
    if capacity is not None:
        padded_length = round_up_length(capacity, _TARGET_LENGTH_BITS)
        target_inputs = pad_with_last_row(target_inputs, padded_length)
    if data_inputs.ndim > 1:
        return PredictionTargets(target_inputs, SortOrder())
    xp = jnp if is_traced(data_inputs, target_inputs) else np
    order = SortOrder.from_times(xp.concatenate([data_inputs, target_inputs]))
    return PredictionTargets(target_inputs, order)


def attach_coordinates(targets: PredictionTargets, times: Times) -> PredictionTargets:
    """Return ``targets`` with the inputs and the intervals of ``times``, padded as they are."""
    indices = pad_with_last_row(np.arange(len(times.values)), len(targets.x))
    return targets._replace(**times.get_coordinates(indices))


def predict_moments(
    solver: Solver,
    problem: Problem,
    y: FloatArray,
    targets: PredictionTargets,
    mode: PredictionMode,
    target_mean: Any = 0.0,
    *,
    target_count: int | None = None,
    is_dense: bool = False,
    xp: ModuleType = jnp,
) -> Moments:
    """Return the conditional mean and variance at ``targets``, including the known mean.

    Args:
        solver: The solver that conditions on ``y``.
        problem: The process, at one parameter value.
        y: Observations of shape ``(*sets, rows)``. All sets must have the same missing rows.
        targets: The result of ``build_targets``.
        mode: The quantity to predict.
        target_mean: The known mean at the targets, or its derivative, as a scalar or with shape
            ``(target_count,)``. With ``mode.split`` it is added to the last part.
        target_count: Number of targets before padding. The default keeps them all.
        is_dense: Whether ``solver`` is dense, so that several sets can share a factorization.
        xp: Array namespace of the results. With ``numpy``, nothing is compiled or dispatched
            after the solver returns.

    Returns:
        A mean of shape ``(*sets, target_count)`` and a variance of shape ``(target_count,)``.
        With ``mode.split``, both have an axis over the parts before the last.
    """
    if y.ndim == 1:
        moments = solver.predict(problem, y, targets, mode)
    else:
        moments = _predict_observation_sets(solver, problem, y, targets, mode, is_dense)
    mean, variance = map(xp.asarray, moments)
    if not mode.split:
        return Moments(mean[..., :target_count, 0] + target_mean, variance[:target_count, 0])
    mean, variance = mean[..., :target_count, :].mT, variance[:target_count].mT
    mean = xp.concatenate([mean[..., :-1, :], mean[..., -1:, :] + target_mean], axis=-2)
    return Moments(mean, variance.copy())


@jax.jit(static_argnums=(4, 5))
def _predict_observation_sets(
    solver: Solver,
    problem: Problem,
    y: Array,
    targets: PredictionTargets,
    mode: PredictionMode,
    is_dense: bool,
) -> Moments:
    def predict_set(set_problem: Problem, set_y: Array) -> Moments:
        return solver.predict(set_problem, set_y, targets, mode)

    mean, variance = map_observation_sets(predict_set, problem, y, is_dense)
    return Moments(mean, variance[(0,) * (y.ndim - 1)])


def map_observation_sets[Result](
    solve: Callable[[Problem, Array], Result], problem: Problem, y: Array, is_dense: bool
) -> Result:
    """Apply ``solve`` to each set of observations on the leading axes of ``y``, under ``jit``."""
    observation_sets = y.reshape(-1, y.shape[-1])
    zeros_and_missing = observation_sets[0] * 0.0

    def solve_set(values: Array) -> Result:
        # Moving the values into the mean lets vectorized sets share one dense factorization.
        rows = problem.rows._replace(mean=problem.rows.mean - jnp.nan_to_num(values))
        return solve(problem._replace(rows=rows), zeros_and_missing)

    strategy = Vectorized(_DENSE_CHUNK_SIZE) if is_dense else Sequential()
    results = map_batch(solve_set, observation_sets, strategy)
    return jax.tree.map(lambda x: x.reshape(*y.shape[:-1], *x.shape[1:]), results)
