"""Leave-one-out for a MAP fit, whose parameters have been fitted to every left-out row.

Importance sampling removes a row from the posterior of the parameters, and that needs more than
one draw. So the model is refitted by Laplace's approximation at the mode.
"""

import warnings
from collections.abc import Callable

import xarray as xr

from ssgp_bayes.model.linear_effects import COEFFICIENTS, is_marginalized_prior
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.posterior.fit_state import FitState
from ssgp_bayes.posterior.loo import MAX_LOG_LIKELIHOOD_ENTRIES, compute_loo
from ssgp_bayes.posterior.refit import check_refit, refit_model
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import MIN_DRAWS, SeriesPosterior


def is_point_estimate(collection: SeriesCollection) -> bool:
    """Return True if some parameters are not marginalized, and all of their draws are equal."""
    is_constant = [
        (values == values[:1, :1]).all()
        for posterior in collection.members
        for site, values in posterior.draws.items()
        if not _is_marginalized_site(posterior, site)
    ]
    return bool(is_constant) and all(is_constant)


def refit_by_laplace(state: FitState) -> SeriesCollection:
    """Refit the model by Laplace's approximation, or raise ``ValueError`` if it cannot refit."""
    try:
        check_refit(state)
    except ValueError as error:
        raise ValueError(
            "This posterior is a point estimate, whose parameters were fitted to each left-out "
            f"observation, so leave-one-out needs a refit by Laplace's approximation. {error} "
            'Fit the model with method="laplace" or method="nuts".'
        ) from None
    return refit_model(state, state.dataset, method="laplace")


def compute_log_likelihood(
    refit: Callable[[], SeriesCollection], idata: xr.DataTree
) -> xr.Dataset | None:
    """Return the pointwise leave-one-out score of ``refit()``, as the group of a single draw.

    Return None if that is too expensive, impossible or unreliable. ``Posterior.loo`` then raises
    the error or emits the warning.
    """
    if MIN_DRAWS * idata["observed_data"]["y"].size > MAX_LOG_LIKELIHOOD_ENTRIES:
        return None
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            score = compute_loo(refit(), idata, None)
    except ValueError, UserWarning:
        return None
    return score.elpd_i.expand_dims(chain=[0], draw=[0]).to_dataset(name="y")


def _is_marginalized_site(posterior: SeriesPosterior, site: str) -> bool:
    return (
        isinstance(posterior.model, ResolvedModel)
        and site in (*posterior.model.get_sites("mean"), COEFFICIENTS)
        and is_marginalized_prior(posterior.model.priors.get(site))
    )
