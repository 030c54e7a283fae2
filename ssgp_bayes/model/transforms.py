"""The argument ``transform``: the checks on it, and the scales that ``"auto"`` compares."""

from ssgp_bayes.likelihoods.base import has_link
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.spec import ModelSpec


def check_transform(spec: ModelSpec, dataset: Dataset) -> None:
    """Raise ``ValueError`` if ``spec.transform`` is unknown, or if the model excludes it."""
    if spec.transform not in (None, "log", "auto"):
        raise ValueError(f'transform is {spec.transform!r}. Give None, "log" or "auto".')
    if spec.transform == "log" and (obstacle := _describe_model_obstacle(spec, dataset)):
        raise ValueError(f'transform is "log", but {obstacle}. Omit transform.')


def describe_log_obstacle(spec: ModelSpec, dataset: Dataset) -> str | None:
    """Return why the untransformed ``dataset`` cannot be fitted on the log scale, or ``None``."""
    if (dataset.y <= 0).any():
        return "y has a value that is 0 or negative"
    return _describe_model_obstacle(spec, dataset)


def _describe_model_obstacle(spec: ModelSpec, dataset: Dataset) -> str | None:
    if spec.likelihood and has_link(spec.likelihood):
        return f"{spec.likelihood.display_name} has its own link function"
    if (dataset.y_error > 0).any():
        return (
            "y_error is Gaussian on the scale of y (for small errors, you can fit log(y) with "
            "y_error / y)"
        )
    return None
