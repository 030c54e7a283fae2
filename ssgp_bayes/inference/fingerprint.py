"""The name of the file in which ``fit(folder=...)`` saves each series.

The name contains a digest of everything that the result depends on, so that a stale result is
never resumed. Finished fits are found by the digest, so a new key may enter it only for the models
that need that key.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import numpyro.distributions as dist

from ssgp_bayes.kernels.base import bind_kernel_to_time_axis, to_numeric_kernel
from ssgp_bayes.kernels.parameters import format_value, is_prior
from ssgp_bayes.kernels.paths import substitute_parameters
from ssgp_bayes.kernels.user_code import has_user_class, is_identified_by_text
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.model.snapshot import (
    evaluate_kernel_code,
    evaluate_likelihood_code,
    summarize_values,
)
from ssgp_bayes.posterior.description import encode_options
from ssgp_bayes.posterior.encoding import Json, NotSerializableError, encode_value
from ssgp_bayes.posterior.kernel_encoding import encode_kernel, encode_likelihood

_TEST_POINTS = 0.3, -1.0, 2.0
_MAX_LABEL_LENGTH, _DIGEST_LENGTH = 60, 16


def find_result_path(directory: Path, label: Any, model: BoundModel, options: FitOptions) -> Path:
    """Return the path of the result for the series ``label``, which may not exist yet.

    It is the path that version 0.1.0 used if only that file exists.
    """
    stem = quote(str(label), safe="")[:_MAX_LABEL_LENGTH]
    path = Path(directory, f"{stem}-{compute_fingerprint(model, options)}.nc")
    has_coordinates = any(x is not None for x in model.dataset.times.get_coordinates().values())
    if path.exists() or has_coordinates or (model.spec and model.spec.transform):
        return path
    format_2_path = Path(directory, f"{stem}-{_compute_format_2_fingerprint(model, options)}.nc")
    return format_2_path if format_2_path.exists() else path


def compute_fingerprint(model: BoundModel, options: FitOptions) -> str:
    """Return the digest of the data, the model and the options of one series' fit."""
    parameters = model.function_priors | model.get_site_values()
    description: dict[str, Any] = {
        "dataset": _describe_dataset(model.dataset),
        "options": encode_options(options),
        "kernel": encode_kernel(model.kernel, with_values=False),
        "likelihood": model.likelihood and encode_likelihood(model.likelihood, with_values=False),
        "parameters": {site: _describe_parameter(value) for site, value in parameters.items()},
        "mean": _hash_array(model.row_mean),
        "user_classes": _format_summaries(_evaluate_user_classes(model)),
    }
    if transform := model.spec and model.spec.transform:
        description["transform"] = transform
    times = model.dataset.times
    coordinates = {k: _hash_array(x) for k, x in times.get_coordinates().items() if x is not None}
    description |= coordinates
    if times.inputs:
        description["input_columns"] = [times.inputs.names, times.inputs.levels]
    if function := model.model.noise_function:
        description["noise_kernel"] = encode_kernel(function.kernel, with_values=False)
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def compute_digest(parts: list[Any]) -> str:
    """Return a digest of the bytes of each array in ``parts``, and the ``repr`` of the others."""
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray | jax.Array)
        digest.update(np.asarray(part).tobytes() if is_array else repr(part).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _describe_dataset(dataset: Dataset) -> Json:
    times, covariates = dataset.times, dataset.covariates
    return {
        "t": _hash_array(times.values),
        "y": _hash_array(dataset.y),
        "y_error": _hash_array(dataset.y_error),
        "size": _hash_array(dataset.size),
        "covariates": covariates and _hash_array(covariates.values),
        "covariate_names": covariates and covariates.names,
        "output_codes": dataset.outputs and _hash_array(dataset.outputs.codes),
        "output_labels": dataset.output_labels,
        "epoch": None if times.epoch is None else times.epoch.isoformat(),
        "time_zone": None if (zone := getattr(times.epoch, "tz", None)) is None else str(zone),
        "time_label": dataset.names.t,
        "time_unit": times.metadata.unit,
        "y_label": dataset.names.y,
        "y_unit": dataset.y_unit,
    }


def _describe_parameter(value: Any) -> Any:
    """Describe a number, an array or a prior. A user-defined prior is described by its values."""
    if not is_prior(value):
        return _hash_array(value) if np.ndim(value) else encode_value(value)
    try:
        return encode_value(value)
    except NotSerializableError:
        return {
            "arrays": [_hash_array(x) for x in jax.tree.leaves(value) if _is_numeric(x)],
            "log_density": _format_summaries({"log_density": _evaluate_prior(value)}),
        }


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray | jax.Array)


def _hash_array(values: Any) -> str | None:
    if values is None:
        return None
    return hashlib.sha256(np.asarray(values, dtype="<f8").tobytes()).hexdigest()


def _compute_format_2_fingerprint(model: BoundModel, options: FitOptions) -> str:
    """Return the digest that version 0.1.0 computed from the ``repr`` of its Python objects."""
    dataset, likelihood = model.dataset, model.likelihood
    values = model.function_priors | model.get_site_values()
    method = "nuts" if options.method == "auto" else options.method  # It was the default.
    options_text = (
        f"Settings(options=Options(method={method!r}, chains={options.chains!r}, "
        f"draws={options.draws!r}), solver={options.solver!r}, seed={options.seed!r}, "
        "progress=False)"
    )
    labels_text = f"Names(t={dataset.names.t!r}, y={dataset.names.y!r})"
    texts = [2, _VerbatimText(options_text), model.kernel, likelihood and likelihood.display_name]
    texts += [dataset.times.epoch, _VerbatimText(labels_text), dataset.output_labels]
    texts += [{site: format_value(x) for site, x in values.items() if not np.ndim(x)}]
    texts += filter(None, [dataset.times.metadata.unit, dataset.y_unit])
    densities = {
        site: _evaluate_prior(prior)
        for site, prior in model.model.priors.items()
        if not is_identified_by_text(prior)
    }
    texts += _format_summaries(densities | _evaluate_user_classes(model))
    covariates = dataset.covariates and (dataset.covariates.values, dataset.covariates.names)
    arrays: list[Any] = [dataset.times.values, dataset.y, dataset.y_error, dataset.size, covariates]
    arrays += [dataset.outputs and dataset.outputs.codes, values, model.row_mean]
    return compute_digest([*texts, *jax.tree.leaves(arrays)])


class _VerbatimText(str):
    """A string that ``compute_digest`` hashes without quotation marks."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _evaluate_prior(prior: dist.Distribution) -> list[Any]:
    """Return the log density of ``prior`` at each of ``_TEST_POINTS``."""
    return [prior.log_prob(_constrain_point(prior, z)) for z in _TEST_POINTS]


def _evaluate_user_classes(model: BoundModel) -> dict[str, Any]:
    """Evaluate the user-defined kernel and likelihood classes at one set of parameter values."""
    dataset, likelihood = model.dataset, model.likelihood
    if not has_user_class(model.kernel, likelihood):
        return {}
    draw = {site: _constrain_point(x, _TEST_POINTS[0]) for site, x in model.model.priors.items()}
    kernel = bind_kernel_to_time_axis(substitute_parameters(model.kernel, draw), dataset.times)
    values = evaluate_kernel_code(to_numeric_kernel(kernel), dataset)
    return values | evaluate_likelihood_code(likelihood and likelihood.replace(draw), dataset)


def _format_summaries(arrays: Mapping[str, Any]) -> list[str]:
    """Format the summary statistics of each array to 9 digits, which hides rounding errors."""
    return [f"{name} {x:.9g}" for name, array in arrays.items() for x in summarize_values(array)]


def _constrain_point(prior: dist.Distribution, z: float) -> Any:
    """Return the point in the support of ``prior`` whose unconstrained coordinates are ``z``."""
    transform = dist.biject_to(prior.support)
    return transform(np.full(transform.inverse_shape(prior.shape()), z))
