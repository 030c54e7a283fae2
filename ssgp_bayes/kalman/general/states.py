"""The filtered and smoothed states of a ``LinearGaussianSystem``."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman import scan
from ssgp_bayes.kalman.backends import ScanConfig, should_use_blas
from ssgp_bayes.kalman.backward_pass import run_backward_pass
from ssgp_bayes.kalman.filtering import compute_row_outputs, filter_and_marginalize
from ssgp_bayes.kalman.general.conversion import convert_system
from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.kalman.general.vector_model import (
    VectorSmootherTerms,
    VectorStepCache,
    VectorStepModel,
)
from ssgp_bayes.kalman.model import ColumnTransform
from ssgp_bayes.kalman.scan import RowBlocks
from ssgp_bayes.kalman.steps import FilterState, MeasurementUpdate, Scalar
from ssgp_bayes.statespace.matrix import Matrix


class StateMoments(NamedTuple):
    mean: Float[Array, "time states"]
    covariance: Float[Array, "time states states"]


class SmoothedStates(NamedTuple):
    log_likelihood: Scalar
    filtered: StateMoments
    smoothed: StateMoments
    cross_covariance: Float[Array, "time-1 states states"]
    """The smoothed covariance of each state with the next."""


@jax.jit
def filter_states(system: LinearGaussianSystem) -> tuple[Scalar, StateMoments]:
    """Return the log-likelihood, and each state's moments given the emissions up to its step."""
    model, rows = convert_system(system)
    update, filtered = compute_row_outputs(_filter_blocks, model, rows)
    return _sum_log_densities(update, rows.observed), _to_moments(model, filtered)


@jax.jit
def smooth_states(system: LinearGaussianSystem) -> SmoothedStates:
    """Return the moments given all emissions. No matrix is inverted, so any may be singular."""
    model, rows = convert_system(system)
    update, filtered, smoothed, cross = compute_row_outputs(_smooth_blocks, model, rows)
    sizes = model.state_sizes
    return SmoothedStates(
        _sum_log_densities(update, rows.observed),
        _to_moments(model, filtered),
        _to_moments(model, smoothed),
        jax.vmap(lambda matrix: matrix.to_array(sizes, sizes))(cross)[:-1],
    )


def compute_emission_moments(
    system: LinearGaussianSystem, states: StateMoments, include_noise: bool
) -> tuple[Float[Array, "time entries"], Float[Array, "time entries entries"]]:
    """Return the mean and the covariance of ``H x + c``, or of a new emission."""
    H, R = system.H, system.with_full_noise().R_full
    assert R is not None
    covariance = H @ states.covariance @ H.mT + (R if include_noise else 0.0)
    return jnp.matvec(H, states.mean) + system.c, covariance


def _filter_blocks(config: ScanConfig, model: VectorStepModel, blocks: RowBlocks) -> PyTree:
    def process_block(state: FilterState, block: RowBlocks) -> tuple[FilterState, None, PyTree]:
        steps = model.build_block_steps(block, ColumnTransform(jnp.zeros(0)))
        state, caches = scan.scan_rows(config, partial(model.advance_state, config), state, steps)
        return state, None, (caches.update._replace(K=Matrix({})), caches.filtered)

    return scan.scan_blocks(config, process_block, model.build_initial_state(), blocks)[2]


def _smooth_blocks(config: ScanConfig, model: VectorStepModel, blocks: RowBlocks) -> PyTree:
    multiply = partial(Matrix.matmul, use_blas=should_use_blas(sum(model.state_sizes)))

    def read_row(
        next_covariance: Matrix, _: Any, cache: VectorStepCache, terms: VectorSmootherTerms
    ) -> tuple[Matrix, PyTree]:
        (m, P), (r, N) = cache.filtered, terms.next_adjoint
        gain = multiply(P, terms.A.T)
        weighted = multiply(gain, N)
        smoothed = FilterState(m + gain @ r, P - multiply(weighted, gain.T, symmetric=True))
        cross_covariance = gain - multiply(weighted, next_covariance)
        update = cache.update._replace(K=Matrix({}))
        return cache.predicted.P, (update, cache.filtered, smoothed, cross_covariance)

    _, transform, checkpoints = filter_and_marginalize(config, model, blocks)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:]), checkpoints.P)
    return run_backward_pass(
        config, model, blocks, transform, checkpoints, read_row, accumulator=zeros
    ).outputs


def _sum_log_densities(update: MeasurementUpdate, observed: Array) -> Scalar:
    precision = jnp.where(observed, update.precision, 1.0)
    deviance = update.v.single_block**2 * precision - jnp.log(precision / (2 * math.pi))
    return -jnp.where(observed, deviance, 0.0).sum() / 2


def _to_moments(model: VectorStepModel, states: FilterState) -> StateMoments:
    def convert_row(state: FilterState) -> StateMoments:
        sizes = model.state_sizes
        covariance = state.P.to_array(sizes, sizes)
        return StateMoments(state.m.to_array(sizes, [1])[:, 0], (covariance + covariance.T) / 2)

    return jax.vmap(convert_row)(states)
