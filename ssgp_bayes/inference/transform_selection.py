"""Choose between ``y`` and ``log y`` by their evidence, for ``transform="auto"``."""

from dataclasses import replace

from ssgp_bayes.inference.restarts import estimate_log_evidence
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.transforms import describe_log_obstacle


def select_transform(bound_model: BoundModel, options: FitOptions) -> BoundModel:
    """Return the model on the scale to fit. Under ``"auto"``, ``bound_model`` is untransformed."""
    spec, dataset = bound_model.spec, bound_model.dataset
    if spec is None or spec.transform != "auto":
        return bound_model
    if obstacle := describe_log_obstacle(spec, dataset):
        return _add_note(bound_model, f"y is not transformed, because {obstacle}.")
    models = {"y": bound_model, "log y": resolve_model(spec, dataset, transform="log")}
    evidence = {name: estimate_log_evidence(model, options) for name, model in models.items()}
    worse, better = sorted(evidence, key=evidence.__getitem__)
    note = (
        f"{better} is fitted, because its log evidence exceeds that of {worse} by about "
        f"{evidence[better] - evidence[worse]:,.1f} nats, with the Jacobian included."
    )
    return _add_note(models[better], note)


def _add_note(bound_model: BoundModel, note: str) -> BoundModel:
    return replace(bound_model, notes=(note, *bound_model.notes))
