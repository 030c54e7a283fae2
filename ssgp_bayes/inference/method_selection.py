"""Choose between SMC and NUTS for a model."""

from typing import Any

import numpy as np
from numpyro.distributions import Distribution, MaskedDistribution

from ssgp_bayes.data.devices import count_devices, get_platform
from ssgp_bayes.kernels.parameters import is_prior
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.linear_effects import COEFFICIENTS, is_marginalized_prior

# The efficiency of an importance sampler falls exponentially with the dimension.
_MAX_AUTO_DIMENSION, _MAX_SMC_DIMENSION = 12, 40
# With many rows the posterior is nearer to a Gaussian, and a gradient costs many values.
_MIN_LONG_ROW_COUNT, _MAX_LONG_AUTO_DIMENSION = 500, 18
_MAX_SHORT_SERIES_COUNT, _MAX_SHORT_SERIES_ROWS = 10, 300


def select_method(bound_model: BoundModel, method: str) -> tuple[str, tuple[str, ...]]:
    """Return the method that runs for the argument ``method``, and any reason for the plan."""
    dimension, likelihood = _count_sampled_parameters(bound_model), bound_model.likelihood
    obstacle = None
    if bound_model.model.pooling:
        obstacle = "partial pooling has parameters for each series"
    elif method == "auto" and likelihood is not None and not likelihood.log_concave:
        obstacle = "the likelihood is not log-concave"
    elif method == "auto" and _has_many_short_series(bound_model):
        obstacle = "SMC's batched filter has an overhead for each of the many short series"
    is_long = bound_model.dataset.observed.sum() >= _MIN_LONG_ROW_COUNT
    limit = _MAX_LONG_AUTO_DIMENSION if is_long else _MAX_AUTO_DIMENSION
    return select_sampler(method, dimension, obstacle, limit)


def select_sampler(
    method: str, dimension: int, obstacle: str | None = None, auto_limit: int = _MAX_AUTO_DIMENSION
) -> tuple[str, tuple[str, ...]]:
    """Apply the rules that hold for any model. ``obstacle`` is a further reason against SMC."""
    if method not in ("auto", "smc"):
        return method, ()
    if not dimension:
        return "nuts", ()  # The result is exact, with the shape that a sampler's has.
    if obstacle:
        reason = obstacle
    elif dimension > (limit := auto_limit if method == "auto" else _MAX_SMC_DIMENSION):
        reason = f"the model has {dimension} sampled parameters, and SMC's limit is {limit}"
    elif method == "smc":
        return "smc", ()
    elif get_platform() != "cpu" or count_devices() > 1:
        reason = "SMC's batched filter needs a single CPU device"
    else:
        return "smc", (f"SMC was used because the posterior's dimension is only {dimension}.",)
    return "nuts", (f"NUTS was used because {reason}.",)


def has_proper_priors(bound_model: BoundModel) -> bool:
    """Return whether every prior is normalized, so that the marginal likelihood is defined."""
    priors = [x for values in bound_model.series_values for x in values.values()]
    priors += bound_model.model.priors.values()
    if pooling := bound_model.model.pooling:
        priors += pooling.spreads
    return all(map(is_normalized, filter(is_prior, priors)))


def is_normalized(prior: Any) -> bool:
    """Return ``False`` for a prior that is masked or cannot be sampled, or that wraps one."""
    if isinstance(prior, MaskedDistribution) or type(prior).sample is Distribution.sample:
        return False
    return not hasattr(prior, "base_dist") or is_normalized(prior.base_dist)


def _has_many_short_series(bound_model: BoundModel) -> bool:
    series_count = len(bound_model.series_values)
    mean_row_count = bound_model.dataset.observed.sum() / series_count
    return series_count > _MAX_SHORT_SERIES_COUNT and mean_row_count < _MAX_SHORT_SERIES_ROWS


def _count_sampled_parameters(bound_model: BoundModel) -> int:
    """Return the number of scalars in the sites that the solver does not marginalize."""
    model, series_count = bound_model.model, len(bound_model.series_values)
    linear_sites = [*model.get_sites("mean"), COEFFICIENTS]
    priors_by_series = [model.priors | values for values in bound_model.series_values]
    count = 0
    for site in priors_by_series[0]:
        for priors in priors_by_series[: series_count if site in model.per_series_sites else 1]:
            prior: Any = priors.get(site)
            if is_prior(prior) and not (site in linear_sites and is_marginalized_prior(prior)):
                count += int(np.prod(prior.shape()))
    return count
