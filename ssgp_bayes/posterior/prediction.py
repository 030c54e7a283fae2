"""Predictions, components and joint draws, marginalized over the hyperparameters."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import xarray as xr

from ssgp_bayes.data.arrays import check_count, to_host
from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.distributions.prediction import map_observation_sets
from ssgp_bayes.kalman.linear_terms import Marginal
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.linear_effects import extract_marginalized_posterior
from ssgp_bayes.posterior import chains, mixture, response
from ssgp_bayes.posterior.draw_prediction import DrawPrediction, PredictionInputs
from ssgp_bayes.posterior.intervals import Band, CiProb, Intervals
from ssgp_bayes.posterior.log_scale import exponentiate_band
from ssgp_bayes.posterior.query import PredictionQuery
from ssgp_bayes.posterior.series_posterior import DrawIndices, SeriesPosterior
from ssgp_bayes.solvers.batching import map_batch
from ssgp_bayes.solvers.cost import check_dense_memory
from ssgp_bayes.solvers.problem import Moments, PredictionMode, Problem, Solver
from ssgp_bayes.solvers.term_sampling import sample_term


def predict(query: PredictionQuery, ci_prob: CiProb, draws: int | None) -> xr.Dataset:
    """Summarize the posterior predictive distribution at the points of ``query``."""
    intervals = Intervals.from_ci_prob(ci_prob)
    draw_indices = query.posterior.select_draws(draws, query.point_count)
    levels = intervals.quantile_levels

    prediction = _build_draw_prediction(query)

    def iterate_chunks() -> Iterator[Moments]:
        forecast = query.resume_from_checkpoint()
        batches = forecast and _build_draw_prediction(forecast).iterate_batches(
            draw_indices, "predicting"
        )
        return batches or prediction.iterate_chunks(draw_indices, "predicting")

    compute_moments = prediction.predict_draw
    if query.is_simulated:
        band = response.summarize_observations(query, compute_moments, draw_indices, levels)
        if query.is_exponentiated:  # The exponential of a Student-t variable has no finite mean.
            infinite = np.where(np.isnan(band.mean), np.nan, np.inf)
            band = Band(infinite, infinite, np.exp(band.quantiles))
    elif query.is_response:
        band = response.summarize_response(query, compute_moments, draw_indices, levels)
        band = Band(*(statistic * query.response_factor for statistic in band))
    else:
        band = _summarize_draws(query, compute_moments, iterate_chunks, draw_indices, levels, 1)
    return label_band(query, band, intervals, [], draw_indices.size)


def _build_draw_prediction(query: PredictionQuery) -> DrawPrediction:
    def prepare(conditional: ConditionalProblem) -> PredictionInputs:
        targets, offset = query.build_targets(conditional)
        known_mean = query.compute_known_mean(conditional) + offset
        noise_variance = query.compute_noise_variance(conditional)
        return PredictionInputs(conditional.y, targets, known_mean, noise_variance)

    def add_noise(moments: Moments, noise_variance: Any) -> Moments:
        return Moments(moments.mean, moments.variance + noise_variance)

    mode = PredictionMode(query.derivative)
    return DrawPrediction(
        query.posterior, query.build_conditional, prepare, add_noise, mode, query.point_count
    )


def predict_components(
    query: PredictionQuery, ci_prob: CiProb, draws: int | None, center: bool
) -> xr.Dataset:
    """Summarize each kernel term, then the covariates' effect if there is one, then the mean."""
    intervals = Intervals.from_ci_prob(ci_prob)
    posterior, dataset = query.posterior, query.posterior.dataset
    draw_indices = posterior.select_draws(draws, query.point_count)
    names = list(posterior.kernel.get_summands())
    linear_names = ["covariates", "mean"] if dataset.covariates else ["mean"]
    names += [f"({name})" if name in names else name for name in linear_names]
    # The fit centers the covariates. With center=False, their effect is measured from zero, and
    # the mean is the intercept at zero.
    is_uncentered = not center and np.any(posterior.model.covariate_center)
    covariate_mean: Any = dataset.covariates and dataset.covariates.values[dataset.observed].mean(
        axis=0
    )

    outputs = dataset.outputs and query.build_conditional(posterior.get_draw(0), 0).outputs
    mode = PredictionMode(False, True, center, outputs.column_count if outputs else 0)

    def prepare(conditional: ConditionalProblem) -> PredictionInputs:
        effect = to_host(conditional.effect)
        target_effect = effect._replace(center=np.zeros(())) if effect and is_uncentered else effect
        targets, offset = query.build_targets(conditional._replace(effect=target_effect))
        offsets = effect and (offset, effect.compute_offset(covariate_mean) if center else 0.0)
        known_mean = query.compute_known_mean(conditional)
        return PredictionInputs(conditional.y, targets, known_mean, offsets)

    def add_offsets(moments: Moments, offsets: Any) -> Moments:
        if moments.variance.shape[-2] > len(names):  # The design has only the outputs' intercepts.
            moments = Moments(*(np.delete(x, -2, axis=-2) for x in moments))
        if offsets:
            offset, mean_offset = offsets
            moments.mean[..., -2, :] += offset - mean_offset
            moments.mean[..., -1, :] += mean_offset
        return Moments(*(x.reshape(*x.shape[:-2], -1) for x in moments))

    prediction = DrawPrediction(
        posterior, query.build_conditional, prepare, add_offsets, mode, query.point_count
    )

    def compute_moments(conditional: ConditionalProblem) -> Moments:
        mean, variance = prediction.predict_draw(conditional)
        if is_uncentered:
            last, known_mean = (
                slice(-query.point_count, None),
                query.compute_known_mean(conditional),
            )
            mean[..., last], variance[last] = _predict_intercept(query, conditional, known_mean)
        return Moments(mean, variance)

    def iterate_chunks() -> Iterator[Moments]:
        if is_uncentered:
            return query.map_draws(compute_moments, draw_indices)
        return prediction.iterate_chunks(draw_indices, "predicting")

    levels = intervals.quantile_levels
    band = _summarize_draws(
        query, compute_moments, iterate_chunks, draw_indices, levels, len(names)
    )
    band = Band(*(statistic.reshape(*statistic.shape[:-1], len(names), -1) for statistic in band))
    result = label_band(query, band, intervals, ["component"], draw_indices.size)
    result = result.assign_coords(component=names)
    return result if query.has_mean else result.isel(component=slice(-1))


def _predict_intercept(
    query: PredictionQuery, conditional: ConditionalProblem, known_mean: Any
) -> Moments:
    """Return the moments, at each point, of the intercept where every covariate is zero.

    The mean also has the leading axes of ``conditional.y``.
    """
    posterior, problem, y = query.posterior, conditional.problem, conditional.y
    effect, outputs = jax.device_get((conditional.effect, conditional.outputs))
    is_dense = posterior.selection.is_dense
    marginals = jax.device_get(_marginalize_batch(posterior.solver, problem, y, is_dense))
    problem = problem._replace(rows=problem.rows._replace(mean=known_mean))
    output_codes = query.points.outputs if outputs else ...
    mean = np.empty((*y.shape[:-1], query.point_count))
    for index in np.ndindex(y.shape[:-1]):
        marginal = jax.tree.map(itemgetter(index), marginals)
        sites = extract_marginalized_posterior(problem, effect, marginal, outputs)
        intercept, loadings = sites["mean"]
        mean[index] = np.asarray(intercept)[output_codes]
    return Moments(mean, (loadings**2).sum(axis=-1)[output_codes])


@partial(jax.jit, static_argnums=3)
def _marginalize_batch(solver: Solver, problem: Problem, y: Any, is_dense: bool) -> Marginal:
    return map_observation_sets(solver.compute_marginal, problem, y, is_dense)


def _summarize_draws(
    query: PredictionQuery,
    compute_moments: Callable[[ConditionalProblem], Moments],
    iterate_batches: mixture.Batches,
    draw_indices: DrawIndices,
    levels: np.ndarray,
    component_count: int,
) -> Band:
    """Summarize the mixture over ``draw_indices``, corrected if the latent function is skewed."""
    entry_count = draw_indices.size * query.point_count * component_count
    iterate_batches = mixture.cache_batches(iterate_batches, entry_count)
    band = gaussian_band = mixture.summarize_mixture(iterate_batches, levels)
    if (chain_draws := chains.choose_chains(query, draw_indices)).size:
        chain_moments = chains.map_chains(
            query, lambda conditional, _: compute_moments(conditional), chain_draws
        )
        band = chains.correct_band(band, chain_moments, len(chain_draws), levels)
    if not query.is_exponentiated:
        return band
    # The correction of the mean is applied as a shift of every Gaussian.
    shift = band.mean - gaussian_band.mean
    return exponentiate_band(band, (x._replace(mean=x.mean + shift) for x in iterate_batches()))


def label_band(
    query: PredictionQuery,
    band: Band,
    intervals: Intervals,
    leading_dimensions: list[str],
    draw_count: int,
) -> xr.Dataset:
    """Convert ``band`` to a dataset. With several intervals, it has the dimension ``ci_prob``."""
    variables = {"mean": band.mean, "sd": band.sd} | intervals.split_quantiles(band.quantiles)
    probabilities = intervals.probabilities
    dimensions = ["ci_prob", *leading_dimensions]
    result = query.label_result(
        variables, dimensions, ci_prob=probabilities.tolist(), draws=draw_count
    )
    return result.assign_coords(ci_prob=probabilities) if probabilities.ndim else result


def select_sampled_draws(
    posterior: SeriesPosterior, draws: int, seed: int
) -> tuple[np.ndarray, Any]:
    """Return the index of the hyperparameters' draw, and the data of a key, for each joint draw."""
    check_count(draws, "draws", minimum=1)
    check_count(seed, "seed", minimum=0)
    # Each draw of the hyperparameters is used once before any is repeated.
    permutation = np.random.default_rng(seed).permutation(np.prod(posterior.shape))
    # All series use the same hyperparameter draws, and are conditionally independent given them.
    series_rng = np.random.default_rng([seed, 1 + posterior.series_index])
    seeds = series_rng.integers(2**32, size=(draws, 2), dtype=np.uint32)
    return np.resize(permutation, draws), seeds


def sample_predictions(
    query: PredictionQuery, draws: int, seed: int, center: bool = True
) -> xr.DataArray:
    """Draw jointly from the distribution whose marginals ``predict`` summarizes."""
    posterior, point_count = query.posterior, query.point_count
    draw_indices, seeds = select_sampled_draws(posterior, draws, seed)
    if posterior.selection.is_dense:
        row_count = point_count + (len(posterior.row_index.rows) if query.component else 0)
        check_dense_memory(posterior.kernel, row_count, 2, "the fit used it")
    is_skewed = posterior.skewness > chains.MAX_GAUSSIAN_SKEWNESS

    def sample_path(index: int) -> Any:
        conditional = query.build_conditional(posterior.get_draw(int(draw_indices[index])))
        key = wrap_key(seeds[index])
        if is_skewed:
            chain_key, key = jax.random.split(key)
            conditional = chains.run_chain(posterior, conditional, chain_key, 1)
            conditional = conditional._replace(y=np.asarray(conditional.y)[0, 0])
        targets, offset = query.build_targets(conditional)
        if query.component:
            term_index = list(posterior.kernel.get_summands()).index(query.component)
            path = sample_term(
                posterior.solver,
                conditional.problem,
                conditional.y,
                targets,
                term_index,
                center,
                key,
            )
            return np.asarray(path)[:point_count]
        path = posterior.solver.sample_conditional(
            conditional.problem, conditional.y, targets, query.derivative, key
        )
        f = np.asarray(path)[:point_count] + query.compute_known_mean(conditional) + offset
        noise_rng = np.random.default_rng(seeds[index])
        if query.is_simulated:
            point_mass = Gaussian(f, np.zeros(()))
            return response.simulate_observations(query, conditional, point_mass, noise_rng, 1)[0]
        noise_sd = np.sqrt(query.compute_noise_variance(conditional))
        f = f + noise_rng.standard_normal(point_count) * noise_sd
        if query.is_response and conditional.likelihood_data:
            return conditional.likelihood_data.likelihood.response(f) * query.response_factor
        return f

    paths = map_batch(sample_path, np.arange(draws), posterior.get_batch_strategy("sampling"))
    paths = np.exp(paths) if query.is_exponentiated else paths
    name = "y" if query.include_noise else "f"
    result = query.label_result({name: paths}, ["draw"])
    return result[name].assign_coords(draw=np.arange(draws)).assign_attrs(result.attrs)
