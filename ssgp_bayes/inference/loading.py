"""Load a saved posterior."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ssgp_bayes.data.isolation import isolate_global_state
from ssgp_bayes.inference.joint import fit_model
from ssgp_bayes.inference.reading import read_data
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.snapshot import require_match, summarize_values
from ssgp_bayes.model.user_model import UserModel
from ssgp_bayes.posterior.model_encoding import UserCode
from ssgp_bayes.posterior.posterior import Posterior
from ssgp_bayes.posterior.storage import read_posterior


@isolate_global_state
def load(
    path: str | os.PathLike[str],
    *,
    kernel: Kernel | Callable[[], Kernel] | None = None,
    mean: Callable[[Any], Any] | Mapping[Any, Any] | None = None,
    likelihood: Likelihood | None = None,
    model: Callable[..., Any] | None = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: Mapping[str, Any] | None = None,
) -> Posterior:
    """Read a file that ``Posterior.save`` wrote. Loading runs no code from the file.

    The draws always load. Your own code is not in the file, so to predict again, pass the
    ``kernel`` or ``likelihood`` if its class is your own, the ``mean`` if it was a function or a
    dict with functions, or the ``model`` and its arguments if the posterior is of your own
    NumPyro model. To refit, as ``backtest`` does, also pass a ``kernel`` function.
    The refit uses the stored priors and options.

    Raises:
        ValueError: If the file is damaged, or if the code or the model's data give other values
            than they did in the fit.

    Example:
        >>> posterior.save("nile.nc")
        >>> sb.load("nile.nc").summary().equals(posterior.summary())
        True
    """
    model_with_arguments = model and partial(model, *model_args, **(model_kwargs or {}))
    posterior = Posterior(
        *read_posterior(path, UserCode(kernel, mean, likelihood, model_with_arguments))
    )
    state = posterior.fit_state
    if isinstance(state.model, UserModel) and state.model.snapshot.summaries is None:
        _check_model_data(posterior, state.model)
    return replace(posterior, fit_state=state._replace(fit_model=fit_model))


def _check_model_data(posterior: Posterior, model: UserModel) -> None:
    """Compare the model's data with the saved rows, for a file that has no snapshot."""
    saved = posterior.fit_state.dataset
    model = replace(model, member=None) if saved.labels else model
    variables = {str(k): x.values for k, x in posterior.groups["posterior"].data_vars.items()}
    process_site = model.find_process({name: x[0, 0] for name, x in variables.items()})
    current = read_data(model, process_site, variables)
    for name in ("y", "y_error"):
        summaries = (summarize_values(getattr(x, name)) for x in (current, saved))
        require_match(f"the model's {name if saved.emissions is None else 'emissions'}", *summaries)
