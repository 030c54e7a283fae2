"""Evaluate a general linear Gaussian state-space model at the draws of a posterior."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, PyTree

from ssgp_bayes.kalman.general.evaluation import compute_innovations, compute_leave_one_out
from ssgp_bayes.model.user_model import UserModel
from ssgp_bayes.posterior.series_posterior import DrawIndices, SeriesPosterior
from ssgp_bayes.solvers.batching import concatenate_chunks


def make_chunk_iterator(
    posterior: SeriesPosterior,
    function: Callable[..., PyTree],
    draw_indices: DrawIndices,
    *arguments: np.ndarray,
) -> Callable[[], Iterator[PyTree[np.ndarray]]]:
    """Return a function that yields ``function(system, *arguments)`` for chunks of the draws.

    Each of ``arguments`` has one entry for each draw.
    """
    model, indices = posterior.model, draw_indices.ravel()
    assert isinstance(model, UserModel)
    model.check_code(posterior.dataset)
    program = jax.jit(lambda draw, *rest: function(model.find_process(draw).source, *rest))

    def evaluate_draw(index: int) -> PyTree:
        return program(posterior.get_draw(indices[index]), *(x[index] for x in arguments))

    return partial(posterior.map_items, evaluate_draw, np.arange(len(indices)), "filtering")


def evaluate_at_draws(
    posterior: SeriesPosterior,
    function: Callable[..., PyTree],
    draw_indices: DrawIndices,
    *arguments: np.ndarray,
) -> PyTree[np.ndarray]:
    """Stack all the chunks of ``make_chunk_iterator``."""
    chunks = make_chunk_iterator(posterior, function, draw_indices, *arguments)()
    return concatenate_chunks(chunks, draw_indices.size)


def compute_loo_log_density(
    posterior: SeriesPosterior, draw_indices: DrawIndices, rows: slice
) -> Float[np.ndarray, "draws steps"]:
    """Return the leave-one-out log density of the observed time steps that ``rows`` selects."""
    steps = np.flatnonzero(posterior.dataset.observed)[rows]
    return evaluate_at_draws(
        posterior, lambda system: compute_leave_one_out(system).log_density[steps], draw_indices
    )


def compute_mean_innovations(
    posterior: SeriesPosterior, draw_indices: DrawIndices
) -> Float[np.ndarray, "steps entries"]:
    """Return the standardized innovations, averaged over the draws."""
    return evaluate_at_draws(posterior, compute_innovations, draw_indices).mean(axis=0)


def compute_mean_loo_errors(
    posterior: SeriesPosterior, draw_indices: DrawIndices
) -> Float[np.ndarray, "steps entries"]:
    """Return the standardized leave-one-out errors, averaged over the draws."""
    return evaluate_at_draws(
        posterior, lambda system: compute_leave_one_out(system).error, draw_indices
    ).mean(axis=0)
