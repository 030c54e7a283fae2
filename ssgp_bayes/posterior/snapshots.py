"""Record the values of the user's code, for every series of a posterior."""

from dataclasses import replace
from typing import Any

from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.posterior.posterior import Posterior


def attach_snapshots(posterior: Posterior) -> Posterior:
    """Return the result of one joint fit, with its user code's values at the first draw."""
    state = posterior.fit_state
    if not (isinstance(state.model, ResolvedModel) and state.model.has_user_code):
        return posterior
    series: list[Any] = posterior.collection.members
    models = [x.model.with_snapshot(x.dataset, x.get_draw(0)) for x in series]
    members = tuple(x._replace(model=y) for x, y in zip(state.members, models, strict=False))
    return replace(posterior, fit_state=state._replace(model=models[0], members=members))
