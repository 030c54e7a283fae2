"""Simulate data from the prior predictive or the posterior predictive distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ssgp_bayes.data.arrays import check_count
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.fitted import Draw
from ssgp_bayes.model.sites import split_site
from ssgp_bayes.posterior import prediction
from ssgp_bayes.posterior.groups import label_draws, stack_series
from ssgp_bayes.posterior.prediction_points import PredictionPoints
from ssgp_bayes.posterior.query import PredictionOptions, PredictionQuery
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.solvers.batching import Sequential, map_batch
from ssgp_bayes.solvers.problem import Solver


def sample_posterior_predictive(
    collection: SeriesCollection, idata: xr.DataTree, draws: int, seed: int
) -> xr.DataTree:
    """Simulate new observations at the observed rows. ``idata`` supplies ``observed_data``."""

    def simulate_series(posterior: SeriesPosterior) -> np.ndarray:
        points = PredictionPoints.from_dataset(posterior.dataset)
        query = PredictionQuery(posterior, points, PredictionOptions(include_noise=True))
        simulated = prediction.sample_predictions(query, draws, seed)
        return simulated.values[:, posterior.dataset.observed]

    y = collection.concatenate_rows(map(simulate_series, collection.iterate_series("drawing")))
    return _build_predictive_tree("posterior_predictive", y, idata)


def sample_prior_predictive(
    collection: SeriesCollection, idata: xr.DataTree, draws: int, seed: int
) -> xr.DataTree:
    """Simulate parameters and data from the priors. ``idata`` supplies ``observed_data``.

    It reads only the names of each series' posterior draws, so those arrays may be empty.
    """
    check_count(draws, "draws", minimum=1)
    check_count(seed, "seed", minimum=0)
    shared: dict[str, np.ndarray] = {}
    priors, simulated = [], []
    for posterior in collection.iterate_series("simulating"):
        model, key = posterior.model, jax.random.fold_in(make_key(seed), posterior.series_index)
        sites, y = _simulate_prior(posterior, shared, jax.random.split(key, (2, draws)))
        if not collection.are_independent:
            shared = {name: x for name, x in sites.items() if name not in model.per_series_sites}
        sites = {name: x[None] for name, x in sites.items()}
        priors.append(label_draws(sites, posterior.dataset, model.fixed))
        simulated.append(np.exp(y) if posterior.dataset.transform else y)
    y = collection.concatenate_rows(simulated)
    result, prior = _build_predictive_tree("prior_predictive", y, idata), priors[0]
    if collection.names is not None:
        if not collection.are_independent:
            model, labels = collection.members[0].model, collection.dataset.output_labels
            per_series = {split_site(site, labels)[0] for site in model.per_series_sites}
            priors = [x.drop_vars(set(x) - per_series) for x in priors]
        prior = prior.assign(stack_series(priors, collection.names).data_vars)
    result["prior"] = prior
    return result


def _simulate_prior(posterior: SeriesPosterior, shared: Draw, keys: Any) -> tuple[Any, np.ndarray]:
    """Return prior draws of the sites and of the data, given the draws of the ``shared`` sites."""
    build_problem = posterior.make_problem_builder(marginalize=False)
    site_keys, data_keys = keys[0], list(keys[1])

    def sample_sites(draw_and_key: tuple[Draw, Any]) -> Draw:
        trace = posterior.trace_priors(*draw_and_key)
        return {name: trace[name]["value"] for name in posterior.draws}

    sampled = jax.device_get(map_batch(sample_sites, (shared, site_keys), Sequential()))
    sites = {name: sampled[name] for name in posterior.draws}

    def simulate_draw(index: int) -> Any:
        conditional = build_problem({name: x[index] for name, x in sites.items()}, 0)
        y = _simulate_data(posterior.solver, conditional, data_keys[index])
        return np.asarray(y)[posterior.row_index.inverse_order]

    strategy = posterior.get_batch_strategy("simulating")
    return sites, map_batch(simulate_draw, np.arange(len(data_keys)), strategy)


@jax.jit
def _simulate_data(solver: Solver, conditional: ConditionalProblem, key: Any) -> Any:
    function_key, likelihood_key = jax.random.split(key)
    problem, data = conditional.problem, conditional.likelihood_data
    if data is not None:
        problem = problem.replace_noise(jnp.zeros(()))
    values = solver.sample_prior(problem, function_key, 1)[:, 0] + problem.rows.mean
    if data is None:
        return values
    return data.simulate_observations(Gaussian(values, jnp.zeros(())), likelihood_key, 1)[0]


def _build_predictive_tree(group: str, y: np.ndarray, idata: xr.DataTree) -> xr.DataTree:
    observed = idata["observed_data"].to_dataset()
    coordinates = {"chain": [0], "draw": np.arange(len(y)), **observed.coords}
    simulated = xr.Dataset({"y": (("chain", "draw", *observed["y"].dims), y[None])}, coordinates)
    return xr.DataTree.from_dict({group: simulated, "observed_data": observed})
