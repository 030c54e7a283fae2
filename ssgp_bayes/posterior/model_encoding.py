"""Conversion of one series' model to JSON, and its restoration with the user's code."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ssgp_bayes.data.labels import format_entry_site
from ssgp_bayes.distributions.process_inputs import ProcessInputs
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.multi_output import expand_loadings
from ssgp_bayes.kernels.parameters import is_prior
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.kernels.structural import expand_structural_kernel
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.fitted import Draw, FittedModel
from ssgp_bayes.model.functions import TracedCallable, find_derived_paths
from ssgp_bayes.model.heteroscedastic import NoiseFunction
from ssgp_bayes.model.output_means import BoundMeanFunction, split_mean
from ssgp_bayes.model.pooling import Pooling
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.model.snapshot import Snapshot, require_draw
from ssgp_bayes.model.user_model import UserModel
from ssgp_bayes.posterior.encoding import (
    Json,
    decode_value,
    decode_values,
    encode_prior,
    encode_value,
    encode_values,
)
from ssgp_bayes.posterior.fit_state import SeriesFitState, UnavailableModel
from ssgp_bayes.posterior.kernel_encoding import (
    decode_kernel,
    decode_likelihood,
    decode_seasons,
    encode_kernel,
    encode_likelihood,
    restore_kernel_parameters,
)


class UserCode(NamedTuple):
    """The arguments of ``load`` with the same names."""

    kernel: Any = None
    mean: Any = None
    likelihood: Likelihood | None = None
    model: Callable[[], Any] | None = None
    """The user's NumPyro model, with its arguments bound."""


def encode_model(model: FittedModel) -> Json:
    """Convert a model to JSON, except for its kernel and a mean with one value per row."""
    if isinstance(model, UserModel):
        return _encode_numpyro_model(model)
    assert isinstance(model, ResolvedModel)
    return _encode_regression_model(model)


def get_per_row_mean(model: FittedModel | UnavailableModel) -> Any:
    """Return the model's mean if it has one value per row. A file holds it as a variable."""
    mean = getattr(model, "mean", None)
    return None if callable(mean) else mean


def has_per_row_mean(data: Json) -> bool:
    """Return whether a result of ``encode_model`` needs the file's variable ``mean``."""
    return data.get("mean_type") == "per_row"


def restore_model(
    fit: SeriesFitState, code: UserCode, first_draw: Draw, dataset: Dataset, full_dataset: Dataset
) -> SeriesFitState:
    """Replace the ``UnavailableModel`` of a decoded fit, if ``code`` has all that it needs.

    Args:
        fit: A result of ``decode_fit``.
        code: The user's code for this series.
        first_draw: The draw at which the snapshot of the code was recorded.
        dataset: The rows of this series.
        full_dataset: The rows of every series.

    Raises:
        ValueError: If ``code`` differs from the code that was fitted.
    """
    assert isinstance(fit.model, UnavailableModel)
    data = fit.model.saved["model"]
    snapshot = Snapshot(first_draw, data["snapshot"])
    if data["type"] == "numpyro":
        return _restore_numpyro_model(fit, code, snapshot, dataset)
    if fit.kernel is None and code.kernel is not None:
        # Pooled series share one default origin.
        first_time = (full_dataset if data["per_series_sites"] else dataset).get_first_time()
        kernel = _evaluate_kernel_argument(code.kernel, first_time, fit.model.saved["kernel"])
        kernel = expand_loadings(kernel, dataset.output_labels)
        fit = fit._replace(kernel=restore_kernel_parameters(kernel, fit.model.saved["kernel"]))
    return _restore_regression_model(fit, code, snapshot, dataset)


def _encode_regression_model(model: ResolvedModel) -> Json:
    mean_type = "constant" if get_per_row_mean(model) is None else "per_row"
    return {
        "type": "regression",
        "likelihood": model.likelihood and encode_likelihood(model.likelihood),
        "mean_type": "function" if callable(model.mean) else mean_type,
        "priors": {site: prior and encode_prior(prior) for site, prior in model.priors.items()},
        "fixed": dict(model.fixed),
        "kernel_sites": model.kernel_sites,
        "mean_sites": model.mean_sites,
        "per_series_sites": model.per_series_sites,
        "ordering": model.ordering,
        "covariate_center": encode_value(model.covariate_center),
        "pooling": model.pooling and _encode_pooling(model.pooling),
        "transform": model.transform,
        "noise_function": (function := model.noise_function)
        and {"kernel": encode_kernel(function.kernel), "knots": encode_value(function.knots)},
        "snapshot": model.snapshot.summaries,
    }


def _restore_regression_model(
    fit: SeriesFitState, code: UserCode, snapshot: Snapshot, dataset: Dataset
) -> SeriesFitState:
    assert isinstance(fit.model, UnavailableModel)
    data = fit.model.saved["model"]
    if fit.kernel is None:
        return _mark_unavailable(fit, "the user-defined kernel class", "kernel=...")
    mean = fit.model.mean
    if data["mean_type"] == "function" and (mean := split_mean(code.mean, dataset)[0]) is None:
        return _mark_unavailable(fit, "the mean function", "mean=...")
    likelihood = data["likelihood"] and decode_likelihood(data["likelihood"], code.likelihood)
    if data["likelihood"] and likelihood is None:
        return _mark_unavailable(fit, "the user-defined likelihood class", "likelihood=...")
    has_kernel_function = callable(code.kernel) and data["kernel_sites"]
    # Version 0.1.0 gave the outputs no offsets beside a mean that varies by row.
    mean_sites = [format_entry_site("mean", label) for label in dataset.output_labels]
    offsets = {site: 0.0 for site in mean_sites if site not in data["priors"]}
    model = ResolvedModel(
        kernel=fit.kernel,
        mean=mean,
        priors=decode_values(data["priors"]),
        fixed=offsets | data["fixed"],
        output_labels=dataset.output_labels,
        mean_sites=tuple(data["mean_sites"]),
        kernel_sites=tuple(data["kernel_sites"]),
        ordering=decode_value(data["ordering"]),
        covariate_center=decode_value(data["covariate_center"]),
        likelihood=likelihood,
        per_series_sites=tuple(data["per_series_sites"]),
        pooling=data["pooling"] and _decode_pooling(data["pooling"]),
        kernel_function=code.kernel if has_kernel_function else None,
        transform=data["transform"],
        noise_function=data["noise_function"] and _decode_noise_function(data["noise_function"]),
        snapshot=snapshot,
    )
    model.check_code(dataset)
    return fit._replace(model=_trace_functions(model, dataset))


def _trace_functions(model: ResolvedModel, dataset: Dataset) -> ResolvedModel:
    """Set the fields that follow from the user's functions and the saved priors."""
    derived_paths, overridden_sites = [], []
    if model.kernel_function is not None:
        overridden_sites += _find_overridden_sites(model.kernel_function, model.priors)
        derived_paths = [
            path
            for path in find_derived_paths(model.kernel_function)
            if path in model.kernel_sites or path not in model.priors
        ]
    if callable(model.mean) and model.mean_sites:
        mean_function = BoundMeanFunction(model.mean, dataset)
        overridden_sites += _find_overridden_sites(mean_function, model.priors)
    return replace(
        model, derived_paths=tuple(derived_paths), overridden_sites=tuple(overridden_sites)
    )


def _find_overridden_sites(function: Callable[[], Any], saved: Mapping[str, Any]) -> list[str]:
    """Return the sites and kernel paths whose saved priors differ from those in ``function``.

    A prior may depend on earlier sites, so the function runs again after each override.
    """
    overrides: dict[str, Any] = {}
    for _ in saved:
        traced = TracedCallable.from_function(function, overrides)
        priors = dict(traced.priors)
        if isinstance(traced.example, Kernel):
            entries = get_parameter_entries(traced.example)
            priors |= {path: x.value for path, x in entries.items() if is_prior(x.value)}
        changed = [
            site
            for site, prior in priors.items()
            if site not in overrides
            and saved.get(site) is not None
            and encode_prior(prior) != encode_prior(saved[site])
        ]
        if not changed:
            break
        overrides[changed[0]] = saved[changed[0]]
    return list(overrides)


def _decode_noise_function(data: Json) -> NoiseFunction:
    kernel = decode_kernel(data["kernel"])
    assert kernel is not None
    return NoiseFunction(kernel, decode_value(data["knots"]))


def _encode_pooling(pooling: Pooling) -> Json:
    return {
        "sites": pooling.sites,
        "log_scale_sites": pooling.log_scale_sites,
        "output_labels": pooling.outputs,
        "spread_priors": [prior and encode_prior(prior) for prior in pooling.spreads],
    }


def _decode_pooling(data: Json) -> Pooling:
    return Pooling(
        sites=tuple(data["sites"]),
        log_scale_sites=tuple(data["log_scale_sites"]),
        outputs=tuple(data["output_labels"]),
        spreads=decode_value(data["spread_priors"]),
    )


def _encode_numpyro_model(model: UserModel) -> Json:
    return {
        "type": "numpyro",
        "site": model.site,
        "params": encode_values(model.params),
        "series_index": model.member,
        "snapshot": model.snapshot.summaries,
    }


def _restore_numpyro_model(
    fit: SeriesFitState, code: UserCode, snapshot: Snapshot, dataset: Dataset
) -> SeriesFitState:
    if code.model is None:
        return _mark_unavailable(fit, "your NumPyro model", "model=..., model_args=...")
    assert isinstance(fit.model, UnavailableModel)
    saved_kernel, data = fit.model.saved["kernel"], fit.model.saved["model"]
    params = decode_values(data["params"])
    model = UserModel(code.model, data["site"], params, data["series_index"], snapshot=snapshot)
    source = model.find_process(snapshot.draw, require_draw).source
    if isinstance(source, ProcessInputs):
        # The snapshot has the values of variable times.
        t, saved_t = source.times.values, dataset.times.values
        is_same = t.shape == saved_t.shape and (dataset.has_variable_times or (t == saved_t).all())
        if saved_kernel is None or not is_same:
            raise ValueError(
                "The model's t is not the saved one. Pass the model_args and model_kwargs of "
                "the fit."
            )
        fit = fit._replace(kernel=restore_kernel_parameters(source.kernel, saved_kernel))
    elif dataset.emissions is None or source.emissions.shape != dataset.emissions.shape:
        raise ValueError(
            "The model's emissions are not the saved ones. Pass the model_args and model_kwargs "
            "of the fit."
        )
    model.check_code(dataset)
    return fit._replace(model=model)


def _evaluate_kernel_argument(kernel: Any, first_time: Any, saved: Json) -> Kernel:
    """Return ``kernel`` or its result, with the ``saved`` seasons and the default origins."""
    example = TracedCallable.from_function(kernel, {}).example if callable(kernel) else kernel
    example = expand_structural_kernel(example, decode_seasons(saved))
    return example.map_leaves(lambda _, leaf: leaf.with_default_origin(first_time))


def _mark_unavailable(fit: SeriesFitState, missing_code: str, arguments: str) -> SeriesFitState:
    """Set the error message of the methods that need ``missing_code``."""
    assert isinstance(fit.model, UnavailableModel)
    remedy = f"This needs {missing_code}, which a file cannot hold. Use sb.load(path, {arguments})."
    return fit._replace(model=fit.model._replace(remedy=remedy))
