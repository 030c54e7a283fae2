"""Simulate parameters and data from a model's priors, without fitting it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ssgp_bayes.data.isolation import isolate_global_state
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.data.resources import count_cores
from ssgp_bayes.distributions.coordinates import Coordinates
from ssgp_bayes.inference.arguments import (
    read_arguments,
    resolve_joint_model,
    resolve_series_model,
    select_series_arguments,
)
from ssgp_bayes.inference.truncation_control import TruncationController
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.posterior.groups import build_data_groups
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior

if TYPE_CHECKING:
    import xarray as xr


@isolate_global_state
def prior_predictive(
    kernel: Kernel | Callable[[], Kernel],
    t: Any,
    y: Any,
    *,
    noise: Parameter = None,
    y_error: Any = None,
    mean: Any = None,
    priors: Mapping[str, Any] | None = None,
    draws: int = 100,
    seed: int = 0,
    progress: bool = True,
    solver: str = "auto",
    covariates: Any = None,
    likelihood: Likelihood | None = None,
    series: Any = None,
    pooling: str | None = None,
    output: Any = None,
    amplitude: Parameter = None,
    transform: str | None = None,
    inputs: Any = None,
    lag: Mapping[Any, Parameter] | None = None,
    integration_time: Any = None,
) -> xr.DataTree:
    """Simulate data from the priors of the model that :func:`fit` would fit, without fitting it.

    The arguments are those of :func:`fit`, except that ``draws`` is the number of simulations.
    ``y`` scales the default priors, and the data are simulated at the rows where it is observed.

    Returns:
        The ArviZ groups ``prior``, ``prior_predictive`` and ``observed_data``, as from
        ``Posterior.prior_predictive``.

    Example:
        >>> nile = sb.datasets.nile()
        >>> simulated = sb.prior_predictive(sb.matern32_kernel(), nile.index, nile, draws=20)
        >>> dict(simulated["prior_predictive"].sizes)
        {'chain': 1, 'draw': 20, 'time': 100}
    """
    import xarray as xr

    from ssgp_bayes.posterior.predictive_checks import sample_prior_predictive

    if transform == "auto":
        raise ValueError('transform="auto" is chosen by a fit. Give None or "log".')
    spec, columns = read_arguments(
        kernel,
        t,
        y,
        noise=noise,
        y_error=y_error,
        mean=mean,
        priors=priors,
        covariates=covariates,
        likelihood=likelihood,
        series=series,
        pooling=pooling,
        coordinates=Coordinates(inputs, output, lag, integration_time),
        amplitude=amplitude,
        transform=transform,
    )
    if pooling == "none":
        labels = columns.labels
        assert labels is not None
        columns = columns.take(np.arange(len(labels.codes)))  # Convert lists to arrays only once.
        dataset = columns.to_dataset()
        bound_models = [
            resolve_series_model(*select_series_arguments(spec, columns, labels, index, rows))
            for index, rows in enumerate(labels.group_rows())
        ]
    else:
        bound_models = [resolve_joint_model(spec, columns)[0]]
        dataset = bound_models[0].dataset.with_transform(None)
    members = [member for x in bound_models for member in _build_series_priors(x, solver)]
    members = [
        replace(member, progress=progress, series_index=index, series_count=len(members))
        for index, member in enumerate(members)
    ]
    collection = SeriesCollection(members, dataset, are_independent=pooling == "none")
    groups = xr.DataTree.from_dict(build_data_groups(dataset))
    return sample_prior_predictive(collection, groups, draws, seed)


def _build_series_priors(bound_model: BoundModel, solver: str) -> list[SeriesPosterior]:
    """Return a posterior with no draws for each series, on the solver that a fit starts with."""
    selection = TruncationController.from_model(bound_model, solver, count_cores(), 0).selection
    dataset, members = bound_model.dataset, []
    for index, rows in enumerate(dataset.get_rows_by_series()):
        model = bound_model.get_series_model(index, rows)
        series = dataset.select_series(rows) if dataset.labels else dataset
        member = SeriesPosterior(series, bound_model.kernel, selection, model, {}, (1, 0))
        sites = _find_prior_sites(member)
        draws = {name: np.empty((1, 0)) for name in bound_model.variable_names if name in sites}
        members.append(replace(member, draws=draws))
    return members


def _find_prior_sites(member: SeriesPosterior) -> set[str]:
    """Return the names of the latent and the deterministic sites of the priors."""
    names: set[str] = set()

    def trace_priors(key: jax.Array) -> None:
        for name, site in member.trace_priors({}, key).items():
            is_latent = site["type"] == "sample" and not site["is_observed"]
            if is_latent or site["type"] == "deterministic":
                names.add(name)

    jax.eval_shape(trace_priors, make_key(0))
    return names
