"""Fit a posterior's model again, with its stored options, to other values of ``y``."""

from typing import Any

from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.fitted import FittedModel
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.posterior.combination import combine_posteriors
from ssgp_bayes.posterior.fit_state import FitState, SeriesFitState, UnavailableModel
from ssgp_bayes.posterior.posterior import Posterior
from ssgp_bayes.posterior.series_collection import SeriesCollection, get_series_index


def check_refit(state: FitState) -> None:
    """Raise ``ValueError``, with the reason, if the model cannot be fitted again."""
    models = [member.model for member in state.members] or [state.model]
    for model, dataset in zip(models, state.split_dataset(state.dataset), strict=True):
        _check_model(model, dataset)
    assert not isinstance(state.model, UnavailableModel)
    if state.model.per_series_sites and not state.members and state.parent is None:
        raise ValueError(
            "The model cannot be fitted again, since this posterior is one series of a pooled fit, "
            "and its file does not hold the other series."
        )


def refit_model(state: FitState, dataset: Dataset, method: str | None = None) -> SeriesCollection:
    """Fit the model of ``state``, which has passed ``check_refit``, to ``dataset``.

    Args:
        state: The state of the original fit.
        dataset: The rows of the original fit, with other values of ``y``.
        method: The inference method, or ``None`` for that of the original fit.
    """
    return select_original_series(state, refit_posterior(state, dataset, method))


def refit_posterior(state: FitState, dataset: Dataset, method: str | None = None) -> Posterior:
    """Return the whole posterior of ``refit_model``, which for a pooled series has all of them."""
    if state.has_independent_series:
        results = [
            _fit_jointly(state, member, series, method)
            for member, series in zip(state.members, state.split_dataset(dataset), strict=True)
        ]
        return combine_posteriors(results, dataset, state.progress, state.series_spec)
    whole = state if state.parent is None else state.parent[0]
    return _fit_jointly(whole, whole, embed_in_whole_dataset(state, dataset), method)


def embed_in_whole_dataset(state: FitState, dataset: Dataset) -> Dataset:
    """Return ``dataset`` or, for one series of a pooled fit, that fit's rows with its ``y``."""
    if state.parent is None:
        return dataset
    parent, label = state.parent
    y, index = parent.dataset.y.copy(), get_series_index(parent.dataset, label, {})
    y[parent.dataset.get_rows_by_series()[index]] = dataset.y
    return parent.dataset._replace(y=y)


def select_original_series(state: FitState, posterior: Posterior) -> SeriesCollection:
    """Return the series of ``state``, from a result of ``refit_posterior``."""
    return (posterior if state.parent is None else posterior.select(state.parent[1])).collection


def _fit_jointly(
    state: FitState, fit: FitState | SeriesFitState, dataset: Dataset, method: str | None
) -> Posterior:
    """Return the ``Posterior`` of ``fit``, which is ``state`` or one of its independent series."""
    assert state.fit_model is not None
    assert fit.options is not None
    if fit.spec is not None:
        # Held-out rows that exclude the log scale exclude it for the refit too.
        is_positive = not (state.dataset.y <= 0).any() or fit.model.transform  # type: ignore[union-attr]
        bound_model = resolve_model(
            fit.spec if is_positive else fit.spec._replace(transform=None), dataset
        )
    else:
        members = state.members if fit is state else ()
        models: list[Any] = [member.model for member in members] or [fit.model]
        bound_model = BoundModel.from_series_models(models, dataset)
    return state.fit_model(bound_model, fit.options._replace(method=method or fit.options.method))


def _check_model(model: FittedModel | UnavailableModel, dataset: Dataset) -> None:
    """Raise unless ``model`` has all that a refit needs, and its code is as it was fitted."""
    if isinstance(model, UnavailableModel):
        raise ValueError(model.remedy)
    if not isinstance(model, ResolvedModel):
        raise ValueError(
            "The model cannot be fitted again, since this posterior is of your own NumPyro "
            "model (from_numpyro)."
        )
    if model.kernel_sites and model.kernel_function is None:
        raise ValueError(
            "A refit needs the kernel's function, which a file cannot hold. "
            "Use sb.load(path, kernel=...)."
        )
    missing = [k for k, x in model.priors.items() if x is None and k not in model.function_sites]
    if model.pooling and None in model.pooling.spreads:
        missing.append("a spread")
    if missing:
        raise ValueError(
            f"The model cannot be fitted again, since the prior of {missing[0]} is code, which "
            "the saved file does not hold."
        )
    model.check_code(dataset, with_priors=True)
