"""Convert a ``LinearGaussianSystem`` to the model and rows that the filter drivers accept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.kalman.general.vector_model import VectorStep, VectorStepModel
from ssgp_bayes.kalman.steps import FilterState
from ssgp_bayes.statespace.matrix import Matrix

# Measured: above these limits, scalar blocks compile slowly and run no faster than array blocks.
_MAX_SCALAR_STATES = 3
_MAX_SCALAR_NOISES = 3


def convert_system(system: LinearGaussianSystem) -> tuple[VectorStepModel, VectorStep]:
    """Return the model, with the time-invariant arrays, and the rows, with the time-varying ones.

    Row ``t`` holds the transition into step ``t + 1``. A time-varying ``A``, ``b`` or ``Q`` does
    not define the last row's transition, which is set to zero; the final state is then not a
    prediction.
    """
    state_sizes, noise_sizes = _choose_block_sizes(system)

    def split_vector(vector: Array) -> Matrix:
        return Matrix.from_array(vector[:, None], state_sizes, [1])

    def split_matrix(matrix: Array) -> Matrix:
        return Matrix.from_array(matrix, state_sizes, state_sizes)

    split_covariance = partial(_split_covariance, state_sizes, 0)
    observed = ~jnp.isnan(system.emissions)
    shared: dict[str, Any] = {}
    rows: dict[str, Any] = {
        "y": jnp.where(observed, system.emissions - system.c, 0.0),
        "observed": observed.astype(float),
    }

    def add_field(
        name: str, array: Array, rank: int, split: Callable, used_mask: Array | None = None
    ) -> None:
        # Unused entries may be NaN, so they are removed before any arithmetic.
        if array.ndim == rank:
            shared[name] = split(array)
        elif used_mask is None:
            rows[name] = jax.vmap(split)(jnp.concatenate([array[1:], jnp.zeros_like(array[:1])]))
        else:
            rows[name] = jax.vmap(split)(jnp.where(used_mask, array, 0.0))

    add_field("A", system.A, 2, split_matrix)
    add_field("b", system.b, 1, split_vector)
    add_field("Q", system.Q, 2, split_covariance)
    add_field("h", system.H, 2, jax.vmap(split_vector), observed[:, :, None])
    if system.R_diagonal is not None:
        add_field("R_diagonal", system.R_diagonal, 1, jnp.asarray, observed)
    if system.R_full is not None:
        both_observed = observed[:, :, None] & observed[:, None, :]
        split_noise = partial(_split_covariance, noise_sizes, len(state_sizes))
        add_field("R_full", system.R_full, 2, split_noise, both_observed)
    prior = FilterState(
        split_vector(system.initial_mean), split_covariance(system.initial_covariance)
    )
    model = VectorStepModel(prior, VectorStep(**shared), state_sizes, noise_sizes)
    return model, VectorStep(**rows)


def _choose_block_sizes(system: LinearGaussianSystem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the block sizes of the state, and of the correlated noise that augments it."""
    state_count = len(system.initial_mean)
    noise_count = 0 if system.R_full is None else system.emissions.shape[1]
    if state_count <= _MAX_SCALAR_STATES and noise_count <= _MAX_SCALAR_NOISES:
        return (1,) * state_count, (1,) * noise_count
    return (state_count,), (noise_count,) if noise_count else ()


def _split_covariance(sizes: tuple[int, ...], first_index: int, matrix: Array) -> Matrix:
    # Averaging with the transpose makes the gradient symmetric too.
    return Matrix.from_symmetric_array((matrix + matrix.T) / 2, sizes, first_index)
