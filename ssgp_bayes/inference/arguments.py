"""Check the model and data arguments that ``fit`` and ``prior_predictive`` have in common."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ssgp_bayes.data.arrays import to_column
from ssgp_bayes.data.labels import Labels
from ssgp_bayes.data.units import convert_to_y_unit
from ssgp_bayes.distributions.coordinates import Coordinates
from ssgp_bayes.kernels.base import Kernel, list_input_columns, require_kernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.likelihoods.base import Likelihood, has_link
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.functions import TracedCallable
from ssgp_bayes.model.heteroscedastic import HeteroscedasticNoise
from ssgp_bayes.model.pooling import POOLINGS
from ssgp_bayes.model.raw_columns import RawColumns
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.spec import ModelSpec


def read_arguments(
    kernel: Kernel | Callable[[], Kernel],
    t: Any,
    y: Any,
    *,
    noise: Parameter,
    y_error: Any,
    mean: Any,
    priors: Mapping[str, Any] | None,
    covariates: Any,
    likelihood: Likelihood | None,
    series: Any,
    pooling: str | None,
    coordinates: Coordinates,
    amplitude: Parameter,
    transform: str | None,
) -> tuple[ModelSpec, RawColumns]:
    """Separate the arguments of ``fit`` into the model's specification and the data's columns."""
    _check_likelihood(likelihood, noise=noise, y_error=y_error)
    _check_grouping(series, pooling, output := coordinates.output, amplitude)
    noise_kernel = None
    if isinstance(noise, HeteroscedasticNoise):
        noise, noise_kernel = None, noise.named_kernel
    example = TracedCallable.from_function(kernel, {}).example if callable(kernel) else kernel
    lag = {} if coordinates.lag is None and "lag" in (priors or {}) else coordinates.lag
    names = tuple(list_input_columns(require_kernel(example), has_lag=lag is not None))
    noise, mean = convert_to_y_unit(y, noise=noise, mean=mean)
    columns = RawColumns.from_arguments(
        t, y, y_error, mean, covariates, likelihood, series, output, coordinates, names
    )
    likelihood = likelihood and likelihood.replace({})
    spec = ModelSpec(
        kernel,
        noise,
        amplitude,
        mean,
        dict(priors or {}),
        likelihood,
        pooling,
        transform,
        lag,
        noise_kernel,
    )
    return spec, columns


def resolve_joint_model(spec: ModelSpec, columns: RawColumns) -> tuple[BoundModel, list[Any]]:
    """Resolve one model of all the series with data. Return it, and the other series' labels."""
    empty_labels = []
    if (labels := columns.labels) is not None:
        observed = ~np.isnan(np.asarray(to_column(columns.y, "y", len(labels.codes))))
        has_data = np.bincount(labels.codes, observed) > 0
        if has_data.any() and not has_data.all():
            columns = columns.take(np.flatnonzero(has_data[labels.codes]))
            empty_labels = labels.names[~has_data].tolist()
            spec = spec if columns.outputs else spec.drop_series(empty_labels)
    dataset = columns.to_dataset()
    spec = spec.with_mean(columns.mean).with_validated_mean(dataset)
    return resolve_model(spec, dataset), empty_labels


def select_series_arguments(
    spec: ModelSpec, columns: RawColumns, labels: Labels, index: int, rows: np.ndarray
) -> tuple[ModelSpec, RawColumns]:
    """Return the arguments of the series at ``index`` of ``labels``, which has ``rows``."""
    series_columns = columns.take(rows)._replace(labels=None)
    spec = spec.select_series(index, labels, columns.outputs)
    return spec.with_mean(series_columns.mean), series_columns


def resolve_series_model(spec: ModelSpec, columns: RawColumns) -> BoundModel:
    """Resolve the model of one independent series, from ``select_series_arguments``."""
    dataset = columns.to_dataset()._replace(is_subseries=True)
    return resolve_model(spec.with_validated_mean(dataset), dataset)


def _check_grouping(series: Any, pooling: Any, output: Any, amplitude: Any) -> None:
    if series is None and pooling is not None:
        raise ValueError(
            f"pooling is {pooling!r}, but series is None. Give series=, with one label per row."
        )
    if series is not None and pooling not in POOLINGS:
        raise ValueError(
            f'pooling is {pooling!r}, but series needs one of "complete" (shared parameters), '
            '"partial" (a population of them) or "none" (separate fits).'
        )
    if amplitude is not None and output is None:
        raise ValueError(
            "amplitude was given, but output is None. amplitude scales each output. Give output=, "
            "with one label per row, or set the kernel's variance."
        )


def _check_likelihood(likelihood: Any, **noise_arguments: Any) -> None:
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood is {likelihood!r}. Give one such as sb.poisson_likelihood().")
    for name, value in noise_arguments.items():
        if value is not None and likelihood and has_link(likelihood):
            raise ValueError(
                f"{name} has no meaning under {likelihood.display_name}, which determines the "
                "variance itself. Omit it. For overdispersed counts, use "
                "negative_binomial_likelihood."
            )
