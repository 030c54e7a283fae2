"""The priors of a ``multi_output_kernel``'s loadings in ``fit``."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpyro.distributions as dist

from ssgp_bayes.data.labels import format_entry_site, normalize_label
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.multi_output import LOADING, ROLES, get_loading_leaves
from ssgp_bayes.kernels.parameters import Parameter, is_prior
from ssgp_bayes.model.statistics import DataStatistics

_SPREADS_PER_LOADING = 1.5


def expand_loading_priors(priors: Mapping[str, Any], kernel: Kernel) -> dict[str, Any]:
    """Replace a prior on all the outputs' loadings, or a dict of them, with one for each site."""
    expanded = dict(priors)
    for prefix, leaf in get_loading_leaves(kernel).items():
        for path in (prefix + field for field in ROLES if prefix + field in priors):
            prior = expanded.pop(path)
            entries = prior if isinstance(prior, Mapping) else dict.fromkeys(leaf.labels, prior)
            expanded = {
                format_entry_site(path, normalize_label(k)): x for k, x in entries.items()
            } | expanded
    return expanded


def make_loading_priors(kernel: Kernel, statistics: DataStatistics) -> dict[str, Parameter]:
    """Return a prior in its output's units for each omitted loading, and fix each overall sign."""
    priors: dict[str, Parameter] = {}
    time_scale = math.sqrt(statistics.overall.span * statistics.overall.spacing)
    for prefix, leaf in get_loading_leaves(kernel).items():
        values, ranks = {}, {}
        for index, (site, role) in enumerate(leaf.get_roles().items()):
            scales = statistics.outputs[output := index % len(leaf.labels)]
            scale = _SPREADS_PER_LOADING * scales.spread
            default = dist.Normal(0.0, scale * (1.0 if role == LOADING else time_scale))
            values[prefix + site] = default if leaf.values[site] is None else leaf.values[site]
            pair = [format_entry_site(x, leaf.labels[output]) for x in ROLES]
            is_only_loading = any(_is_zero(leaf.values.get(x, 0.0)) for x in pair)
            ranks[prefix + site] = is_only_loading, scales.spread / scales.first_difference_scale
        inferred = [site for site, value in values.items() if is_prior(value)]
        if inferred and all(map(_is_symmetric, values.values())):
            # A loading near 0 would leave the sign of the others undetermined, so this selects the
            # one that is most likely to be far from 0.
            site = max(inferred, key=ranks.__getitem__)
            values[site] = _fold_prior(values[site])
        priors |= {site: values[site] for site in inferred}
    return priors


def _is_symmetric(value: Parameter) -> bool:
    if isinstance(value, dist.Uniform):
        return bool(value.low == -value.high)
    if isinstance(value, dist.Normal | dist.Cauchy | dist.StudentT | dist.Laplace | dist.Logistic):
        return bool(np.all(value.loc == 0))
    return _is_zero(value)


def _is_zero(value: Parameter) -> bool:
    return not is_prior(value) and bool(np.all(value == 0))


def _fold_prior(prior: Any) -> dist.Distribution:
    """Return the prior of the absolute value, which leaves the evidence unchanged."""
    match prior:
        case dist.Uniform():
            return dist.Uniform(0.0, prior.high)
        case dist.Normal():
            return dist.HalfNormal(prior.scale)
        case dist.Cauchy():
            return dist.HalfCauchy(prior.scale)
    return dist.FoldedDistribution(prior)
