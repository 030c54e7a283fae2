"""States, predictions, joint draws and residuals from the posterior of a dynamax model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Int

from ssgp_bayes.data.arrays import check_count, raise_if_any_row
from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.distributions import lgssm_sampling
from ssgp_bayes.distributions.targets import read_new_times
from ssgp_bayes.kalman.general.evaluation import compute_leave_one_out
from ssgp_bayes.kalman.general.states import compute_emission_moments, smooth_states
from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.posterior import loo, mixture, systems
from ssgp_bayes.posterior.intervals import CiProb, Intervals
from ssgp_bayes.posterior.prediction import select_sampled_draws
from ssgp_bayes.posterior.query import PredictionOptions
from ssgp_bayes.posterior.residuals import INNOVATION_DRAW_COUNT, compute_autocorrelation
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.solvers.problem import Moments

type Steps = Int[np.ndarray, " steps"]

_MAX_HORIZON = 1_000_000
_get_diagonals = partial(jnp.diagonal, axis1=-2, axis2=-1)


def predict_states(
    posterior: SeriesPosterior, horizon: int, ci_prob: CiProb, draws: int | None
) -> xr.Dataset:
    """Summarize the smoothed states at every step, and at ``horizon`` further steps."""
    if posterior.dataset.emissions is None:
        raise ValueError(
            "predict_states needs a model with an sb.lgssm_factor. For a Gaussian process, call "
            "components, or predict with derivative=1."
        )

    def compute_moments(system: LinearGaussianSystem) -> Moments:
        mean, covariance = smooth_states(system).smoothed
        return Moments(mean, _get_diagonals(covariance))

    steps = list_steps(posterior, horizon)
    return _summarize_draws(posterior, compute_moments, steps, "state", ci_prob, draws)


def predict_emissions(
    posterior: SeriesPosterior,
    t_new: Any,
    options: PredictionOptions,
    ci_prob: CiProb,
    draws: int | None,
) -> xr.Dataset:
    """Summarize the emissions at the steps ``t_new``."""
    include_noise = _read_options(options)

    def compute_moments(system: LinearGaussianSystem) -> Moments:
        states = smooth_states(system).smoothed
        mean, covariance = compute_emission_moments(system, states, include_noise)
        return Moments(mean, _get_diagonals(covariance))

    steps = _read_steps(posterior, t_new)
    result = _summarize_draws(posterior, compute_moments, steps, "emission", ci_prob, draws)
    return result.assign_attrs(include_noise=int(include_noise), scale="response", derivative=0)


def sample_emissions(
    posterior: SeriesPosterior, t_new: Any, options: PredictionOptions, draws: int, seed: int
) -> xr.DataArray:
    """Draw jointly from the distribution whose marginals ``predict_emissions`` summarizes."""
    include_noise, steps = _read_options(options), _read_steps(posterior, t_new)
    draw_indices, seeds = select_sampled_draws(posterior, draws, seed)

    def sample_path(system: LinearGaussianSystem, seed: Array) -> Array:
        system = _extend_system(system, steps)
        state_key, noise_key = jax.random.split(wrap_key(seed))
        states = lgssm_sampling.sample_posterior(system, state_key)
        noise = lgssm_sampling.sample_noise(system, noise_key) if include_noise else 0.0
        return (lgssm_sampling.observe_states(system, states) + noise)[steps]

    paths = systems.evaluate_at_draws(posterior, sample_path, draw_indices, seeds)
    coordinates = {"draw": np.arange(draws), **_label_axes(steps, "emission", paths.shape[-1])}
    return xr.DataArray(paths, coordinates, list(coordinates), "y" if include_noise else "f")


def compute_residuals(posterior: SeriesPosterior, lags: int, draws: int | None) -> xr.Dataset:
    """Return each emission's leave-one-out PIT and innovation, and their autocorrelation."""
    check_count(lags, "lags", minimum=1)
    steps, entry_count = np.flatnonzero(posterior.dataset.observed), posterior.dataset.y.shape[1]
    indices = posterior.select_draws(INNOVATION_DRAW_COUNT)
    innovations = systems.compute_mean_innovations(posterior, indices)[steps]
    indices = posterior.select_draws(draws)
    log_densities, errors = systems.evaluate_at_draws(
        posterior, lambda x: jax.tree.map(lambda x: x[steps], compute_leave_one_out(x)), indices
    )
    pit = [loo.compute_pit(log_densities, errors[..., i]) for i in range(entry_count)]
    lags = min(lags, len(steps) - 1)
    correlations = np.full((lags, entry_count), np.nan)
    for index, values in enumerate(innovations.T):
        if (observed := values[~np.isnan(values)]).size:
            correlations[: len(observed) - 1, index] = compute_autocorrelation(observed, lags)
    return xr.Dataset(
        {
            "loo_pit": (("time", "emission"), np.transpose(pit)),
            "innovation": (("time", "emission"), innovations),
            "autocorrelation": (("lag", "emission"), correlations),
        },
        _label_axes(steps, "emission", entry_count) | {"lag": np.arange(1, lags + 1)},
        {"t_name": posterior.dataset.names.t},
    )


def list_steps(posterior: SeriesPosterior, horizon: int) -> Steps:
    """Return the indices of the data's steps, followed by ``horizon`` more."""
    check_count(horizon, "horizon", minimum=0)
    return np.arange(len(posterior.dataset.y) + min(horizon, _MAX_HORIZON + 1))


def _read_steps(posterior: SeriesPosterior, t_new: Any) -> Steps:
    if t_new is None:
        return list_steps(posterior, 0)
    values = np.asarray(read_new_times(t_new, posterior.dataset.times).values)
    raise_if_any_row(
        (values < 0) | (values % 1 != 0),
        "t_new is not the index of a step",
        "The times of a dynamax model are 0, 1, 2 and so on.",
    )
    return np.minimum(values, len(posterior.dataset.y) + _MAX_HORIZON).astype(int)


def _read_options(options: PredictionOptions) -> bool:
    """Return ``include_noise``, which is the only option that applies to a dynamax model."""
    for name, value in ({"component": options.component} | options._asdict()).items():
        is_allowed = name in ("include_noise", "is_joint")
        if not is_allowed and value is not PredictionOptions._field_defaults[name]:
            raise ValueError(f"{name} does not apply to the posterior of a dynamax model. Omit it.")
    return options.include_noise


def _extend_system(system: LinearGaussianSystem, steps: Steps) -> LinearGaussianSystem:
    """Append missing emissions up to the last of ``steps``."""
    if (horizon := int(steps.max()) + 1 - len(system.emissions)) <= 0:
        return system
    if horizon > _MAX_HORIZON:
        raise ValueError(f"A forecast is limited to {_MAX_HORIZON:,} steps. Shorten it.")
    if not system.is_time_invariant:
        raise ValueError(
            "The model has inputs or time-varying parameters, which are unknown after its last "
            "step. Append rows of NaN to the emissions, and the future values to those arrays. "
            "Then call sb.from_draws(posterior.groups, model, model_args) with the longer arrays."
        )
    emissions = jnp.pad(system.emissions, ((0, horizon), (0, 0)), constant_values=np.nan)
    return system._replace(emissions=emissions)


def _summarize_draws(
    posterior: SeriesPosterior,
    compute_moments: Callable[[LinearGaussianSystem], Moments],
    steps: Steps,
    dimension: str,
    ci_prob: CiProb,
    draws: int | None,
) -> xr.Dataset:
    """Summarize the mixture of the draws' moments, which are over the steps and ``dimension``."""
    intervals, indices = Intervals.from_ci_prob(ci_prob), posterior.select_draws(draws, len(steps))

    def select_moments(system: LinearGaussianSystem) -> Moments:
        mean, variance = compute_moments(_extend_system(system, steps))
        return Moments(mean[steps].ravel(), jnp.maximum(variance[steps], 0.0).ravel())

    iterate_chunks = systems.make_chunk_iterator(posterior, select_moments, indices)
    assert posterior.selection.size is not None
    width = max(posterior.selection.size.dynamic_state_count, posterior.dataset.y.shape[1])
    chunks = mixture.cache_batches(iterate_chunks, indices.size * len(steps) * width)
    band = mixture.summarize_mixture(chunks, intervals.quantile_levels)
    statistics = {"mean": band.mean, "sd": band.sd} | intervals.split_quantiles(band.quantiles)
    coordinates = _label_axes(steps, dimension, len(band.mean) // len(steps))
    if (probabilities := intervals.probabilities).ndim:
        coordinates["ci_prob"] = probabilities
    dimensions, names = ("ci_prob", "time", dimension), posterior.dataset.names
    return xr.Dataset(
        {
            name: (dimensions[-1 - x.ndim :], x.reshape(*x.shape[:-1], len(steps), -1))
            for name, x in statistics.items()
        },
        coordinates,
        dict(ci_prob=probabilities.tolist(), draws=indices.size, t_name=names.t, y_name=names.y),  # noqa: C408
    )


def _label_axes(steps: Steps, dimension: str, size: int) -> dict[str, np.ndarray]:
    return {"time": steps, dimension: np.arange(size)}
