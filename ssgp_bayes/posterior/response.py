"""Propagate the latent function's distribution to the response, or to new observations."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.latent import pseudo_observations
from ssgp_bayes.latent.pseudo_observations import LikelihoodData, resolve_likelihood_size
from ssgp_bayes.likelihoods import quadrature
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.posterior import chains, mixture
from ssgp_bayes.posterior.intervals import Band
from ssgp_bayes.posterior.query import PredictionQuery
from ssgp_bayes.posterior.series_posterior import DrawIndices
from ssgp_bayes.solvers.batching import Sequential, concatenate_chunks, map_batch
from ssgp_bayes.solvers.problem import Moments

LatentMomentsFunction = Callable[[ConditionalProblem], Moments]

_SIMULATION_COUNT = 4000


def summarize_response(
    query: PredictionQuery,
    predict_latent: LatentMomentsFunction,
    draw_indices: DrawIndices,
    levels: np.ndarray,
) -> Band:
    """Summarize the inverse link of the latent function.

    The mean and sd come from quadrature, and the quantiles are the transformed latent quantiles.
    """
    likelihood, chain_draws = (
        query.posterior.model.likelihood,
        chains.choose_chains(query, draw_indices),
    )
    assert likelihood is not None

    def summarize_draw(conditional: ConditionalProblem) -> tuple[Moments, Any]:
        f = predict_latent(conditional)
        return f, None if chain_draws.size else _compute_moments(conditional, f, None)

    def summarize_chain(conditional: ConditionalProblem, _: int) -> tuple[Moments, Gaussian]:
        f = predict_latent(conditional)
        return f, _compute_moments(conditional, f._replace(mean=f.mean[0]), None)

    iterate_batches = mixture.cache_batches(
        lambda: query.map_draws(summarize_draw, draw_indices),
        2 * draw_indices.size * query.point_count,
    )
    band = mixture.summarize_mixture(lambda: (latent for latent, _ in iterate_batches()), levels)
    responses: Any = (response for _, response in iterate_batches())
    if chain_draws.size:
        responses = []
        latents = _unzip(chains.map_chains(query, summarize_chain, chain_draws), responses)
        band = chains.correct_band(band, latents, len(chain_draws), levels)
    _, mean, sd = mixture.compute_moments(responses)
    return Band(mean, sd, np.asarray(likelihood.response(band.quantiles)))


def summarize_observations(
    query: PredictionQuery,
    predict_latent: LatentMomentsFunction,
    draw_indices: DrawIndices,
    levels: np.ndarray,
) -> Band:
    """Summarize new observations: the mean and sd by quadrature, the quantiles by simulation."""
    posterior, chain_draws = query.posterior, chains.choose_chains(query, draw_indices)
    draw_count = chain_draws.size * chains.CHAIN_LENGTH or draw_indices.size
    simulation_count = min(_SIMULATION_COUNT, mixture.MAX_STORED_ENTRIES // query.point_count)
    simulations_per_draw = max(1, simulation_count // draw_count)
    assert posterior.model.likelihood is not None
    # With additive noise, the control variate of the latent mean applies to the observations' too.
    has_control_variate = chain_draws.size and posterior.model.likelihood.has_noise

    def simulate(conditional: ConditionalProblem, f: Moments, seed: int) -> tuple[Array, Gaussian]:
        rng, scales = np.random.default_rng(seed), _get_observation_scales(query, conditional)
        y = simulate_observations(query, conditional, Gaussian(*f), rng, simulations_per_draw)
        return y, _compute_moments(conditional, f, scales)

    def simulate_draw(index: int) -> tuple[Array, Gaussian]:
        conditional = query.build_conditional(posterior.get_draw(index))
        return simulate(conditional, predict_latent(conditional), index)

    gaussian_means = np.zeros((chain_draws.size, query.point_count))

    def simulate_chain(conditional: ConditionalProblem, index: int) -> tuple[Array, Gaussian]:
        y = conditional.y if has_control_variate else conditional.y[:1]
        f = predict_latent(conditional._replace(y=y))
        gaussian_means[index] = f.mean[-1].mean(axis=0)
        return simulate(conditional, f._replace(mean=f.mean[0]), index)

    if chain_draws.size:
        batches = chains.map_chains(query, simulate_chain, chain_draws)
    else:
        batches = posterior.map_items(simulate_draw, list(draw_indices.ravel()), "predicting")
    moments: list[Moments] = []
    simulations = concatenate_chunks(
        _unzip(batches, moments), chain_draws.size or draw_indices.size
    )
    _, mean, sd = mixture.compute_moments(moments)
    if has_control_variate:
        _, expected, _ = mixture.compute_moments(query.map_draws(predict_latent, draw_indices))
        mean = mean + expected - gaussian_means.mean(axis=0)
    return Band(mean, sd, mixture.compute_empirical_quantiles(simulations, levels))


def _unzip(pairs: Iterable[tuple[Any, Any]], second_items: list[Any]) -> Iterator[Any]:
    """Yield the first item of each pair, and append the second to ``second_items``."""
    for first, second in pairs:
        second_items.append(second)
        yield first


def _compute_moments(conditional: ConditionalProblem, f: Moments, scales: Any) -> Gaussian:
    """Return the mean and variance of the response or, given ``scales``, of new observations.

    They are those of an equal-weight mixture if ``f.mean`` has a leading axis of draws.
    """
    assert conditional.likelihood_data is not None
    return _integrate_likelihood(conditional.likelihood_data.likelihood, f, scales)


@jax.jit
def _integrate_likelihood(likelihood: Likelihood, f: Moments, scales: Any) -> Gaussian:
    def compute_conditional_moments(f: FloatArray) -> tuple[Any, Any]:
        if scales is None:
            return likelihood.response(f), 0.0
        return likelihood.compute_moments(f, resolve_likelihood_size(likelihood, *scales))

    def integrate_draw(mean: Array) -> Gaussian:
        return quadrature.propagate_moments(compute_conditional_moments, Gaussian(mean, f.variance))

    means, variances = map_batch(integrate_draw, jnp.atleast_2d(f.mean), Sequential())
    return Gaussian(means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0))


def simulate_observations(
    query: PredictionQuery,
    conditional: ConditionalProblem,
    f: Gaussian,
    rng: np.random.Generator,
    count: int,
) -> Array:
    """Draw ``count`` new observations at each point, given the latent marginals ``f``."""
    assert conditional.likelihood_data is not None
    likelihood, scales = (
        conditional.likelihood_data.likelihood,
        _get_observation_scales(query, conditional),
    )
    return _simulate_observations(likelihood, scales, f, rng.integers(2**62), count)


def _get_observation_scales(
    query: PredictionQuery, conditional: ConditionalProblem
) -> tuple[Any, ...]:
    return query.get_noise(conditional), query.y_error, query.size


@partial(jax.jit, static_argnums=4)
def _simulate_observations(
    likelihood: Likelihood, scales: Any, f: Gaussian, seed: int, count: int
) -> Array:
    size = resolve_likelihood_size(likelihood, *scales)
    return pseudo_observations.simulate_observations(likelihood, size, f, make_key(seed), count)


@partial(jax.jit, static_argnums=4)
def compute_randomized_pit(
    data: LikelihoodData, f: Gaussian, tie_fraction: FloatArray, seed: int, count: int
) -> Array:
    """Estimate each observation's probability integral transform from ``count`` simulations.

    It is the fraction of simulations below the observation, plus ``tie_fraction`` times the
    fraction equal to it. A uniform ``tie_fraction`` makes it uniform for discrete data too.
    """
    simulations = data.simulate_observations(f, make_key(seed), count)
    return (simulations < data.y).mean(axis=0) + tie_fraction * (simulations == data.y).mean(axis=0)
