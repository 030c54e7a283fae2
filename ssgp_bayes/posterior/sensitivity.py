"""Prior and likelihood sensitivity, by ArviZ's power-scaling diagnostic."""

import warnings
from typing import Any

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from ssgp_bayes.model.fitted import Draw
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.posterior.reweighting import compute_marginal
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.solvers.batching import map_batch


def compute_sensitivity(collection: SeriesCollection, idata: xr.DataTree) -> pd.DataFrame:
    """Return ArviZ's table. It is given the joint log-likelihood, not the leave-one-out terms."""
    first, *others = collection.members
    if not first.draws or np.prod(first.shape) == 1:
        raise ValueError(
            "sensitivity() reweights the posterior draws, but this fit has only one or has no free "
            'parameter. Fit with method="nuts" and at least one free parameter.'
        )
    totals = _compute_log_densities(first, is_first=True)
    # One trace of a user's NumPyro model already includes all of its series.
    for posterior in others if isinstance(first.model, ResolvedModel) else []:
        totals += _compute_log_densities(posterior, is_first=False)
    draws = idata["posterior"].to_dataset()
    groups = {"posterior": draws}
    for name, values in zip(("log_prior", "log_likelihood"), totals.T, strict=True):
        groups[name] = xr.Dataset({"all": (("chain", "draw"), values.reshape(first.shape))})
    with warnings.catch_warnings(), np.errstate(invalid="ignore", divide="ignore"):
        warnings.filterwarnings("ignore", "DataTree.ds is deprecated")  # ArviZ's own use of it.
        return arviz_stats.psense_summary(xr.DataTree.from_dict(groups))


def _compute_log_densities(posterior: SeriesPosterior, is_first: bool) -> np.ndarray:
    """Return each draw's log prior and log-likelihood. Shared sites count only if ``is_first``."""
    model = posterior.model
    build_conditional = (
        posterior.make_problem_builder(marginalize=False)
        if isinstance(model, ResolvedModel)
        else None
    )
    # The population distribution is part of the model, so only its hyperpriors are power-scaled.
    pooled_sites = model.pooling.sites if isinstance(model, ResolvedModel) and model.pooling else ()

    @jax.jit
    def sum_site_log_densities(draw: Draw) -> Any:
        totals = jnp.zeros(2)
        for name, site in posterior.trace_priors(draw).items():
            if (
                site["type"] == "sample"
                and name not in pooled_sites
                and (is_first or name in model.per_series_sites)
            ):
                scale = 1.0 if site["scale"] is None else site["scale"]
                log_density = jnp.sum(scale * site["fn"].log_prob(site["value"]))
                totals = totals.at[int(site["is_observed"])].add(log_density)
        return totals

    def evaluate_draw(index: int) -> np.ndarray:
        draw = posterior.get_draw(index)
        log_likelihood = (
            float(compute_marginal(posterior.solver, build_conditional(draw)).log_likelihood)
            if build_conditional
            else 0.0
        )
        return np.asarray(sum_site_log_densities(draw)) + np.array([0.0, log_likelihood])

    draw_count = int(np.prod(posterior.shape))
    strategy = posterior.get_batch_strategy("computing sensitivity")
    return map_batch(evaluate_draw, np.arange(draw_count), strategy)
