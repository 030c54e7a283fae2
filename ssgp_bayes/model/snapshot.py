"""Values of a user's code at fixed test points, which show whether it has changed since a fit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ssgp_bayes.data.arrays import take_rows
from ssgp_bayes.kernels.base import Kernel, bind_kernel_to_time_axis, to_numeric_kernel
from ssgp_bayes.kernels.parameters import is_prior
from ssgp_bayes.kernels.paths import substitute_parameters
from ssgp_bayes.kernels.user_code import (
    evaluate_kernel_formulas,
    evaluate_likelihood_formulas,
    is_user_defined,
)
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import Dataset

CodeValues = dict[str, Any]
"""Arrays by a description of the code that computed them. Saved files hold these keys."""
Summaries = dict[str, list[float]]

_TEST_ROW_COUNT = 16
# These tolerances allow for rounding on another machine. They are relative to the standard
# deviation and to the mean of the values.
_SD_TOLERANCE, _MEAN_TOLERANCE = 1e-6, 1e-9


class CodeChangedError(ValueError):
    """A user's code, or the data that it reads, differs from what was fitted."""


class Snapshot(NamedTuple):
    """Summaries of the code's values at one draw, or ``None`` if none were recorded."""

    draw: Mapping[str, Any]
    summaries: Summaries | None

    @classmethod
    def from_code(cls, draw: Mapping[str, Any], *evaluators: Callable[..., CodeValues]) -> Snapshot:
        """Record what each function of ``draw`` returns."""
        summaries = (_summarize_code(evaluate, draw) for evaluate in evaluators)
        return cls(draw, {name: x for group in summaries for name, x in group.items()})

    def check(self, evaluate: Callable[..., CodeValues]) -> None:
        """Raise ``CodeChangedError`` unless ``evaluate(draw)`` returns the recorded values."""
        if self.summaries is None:
            return
        for name, summary in _summarize_code(evaluate, self.draw).items():
            require_match(name, summary, self.summaries.get(name))


NO_SNAPSHOT = Snapshot({}, None)


def require_match(name: str, summary: list[float], expected: list[float] | None) -> None:
    """Raise ``CodeChangedError`` unless two results of ``summarize_values`` agree."""
    if expected is not None:
        tolerance = _MEAN_TOLERANCE * abs(expected[0]) + _SD_TOLERANCE * expected[1]
        if summary[3:] == expected[3:] and np.allclose(summary, expected, 0, tolerance):
            return
    raise CodeChangedError(
        f"The values of {name} differ from those that were fitted: the code has changed, or a "
        "variable or an argument that it reads. Restore it, or fit again. To keep a loop variable "
        "in a function, bind it as a default argument, as in `lambda t, step=step: ...`."
    )


def summarize_values(values: Any) -> list[float]:
    """Return the mean, the sd, a pseudo-random projection and the non-finite count of an array."""
    flat = np.ravel(np.asarray(values, dtype=float))
    finite = np.nan_to_num(flat if flat.size else np.zeros(1), nan=0.0, posinf=0.0, neginf=0.0)
    # Saved files depend on these weights, so they come from a formula and not from a generator.
    weights = np.sin(np.arange(1.0, finite.size + 1) ** 2)
    projection = weights @ (finite - finite.mean()) / np.sqrt(finite.size)
    statistics = finite.mean(), finite.std(), projection, (~np.isfinite(flat)).sum()
    return list(map(float, statistics))


def _summarize_code(evaluate: Callable[..., CodeValues], draw: Mapping[str, Any]) -> Summaries:
    # The caller may be inside a model, or under jit.
    with jax.core.eval_context(), handlers.block():
        return {name: summarize_values(values) for name, values in evaluate(draw).items()}


def _select_test_rows(dataset: Dataset) -> np.ndarray:
    """Return sorted observed rows: consecutive ones for short lags, and others across the data."""
    rows = dataset.get_sorted_rows()
    consecutive = np.minimum(np.arange(_TEST_ROW_COUNT), len(rows) - 1)
    spaced = np.arange(_TEST_ROW_COUNT) * (len(rows) - 1) // (_TEST_ROW_COUNT - 1)
    return rows[np.sort(np.concatenate([consecutive, spaced]))]


def evaluate_kernel_code(kernel: Kernel, dataset: Dataset) -> CodeValues:
    """Evaluate the user-defined leaves of a kernel whose parameters are numbers."""
    values: CodeValues = {}
    for prefix, leaf in kernel.iter_leaves():
        if is_user_defined(leaf):
            x = dataset.times.values[rows := _select_test_rows(dataset)].reshape(len(rows), -1)
            formulas = evaluate_kernel_formulas(jax.tree.map(jnp.asarray, leaf), jnp.asarray(x))
            values |= {f"{prefix}{leaf.display_name}.{method}": x for method, x in formulas.items()}
    return values


def evaluate_parameters(kernel: Kernel) -> CodeValues:
    """Return each parameter that is a number, by a name that includes its leaf's class."""
    values: CodeValues = {}
    for prefix, leaf in kernel.iter_leaves():
        numbers = {field: getattr(leaf, field) for field in leaf.get_roles()}
        numbers = {field: x for field, x in numbers.items() if x is not None and not is_prior(x)}
        values[f"term {prefix}{leaf.display_name}"] = 0.0
        values |= {f"parameter {prefix}{field}": x for field, x in numbers.items()}
    return values


def require_draw(draw: Mapping[str, Any]) -> Any:
    """Return a handler that sets sites from ``draw``, and raises if a latent site is not in it."""

    def get_value(site: dict[str, Any]) -> Any:
        if site["type"] == "sample" and not site["is_observed"] and site["name"] not in draw:
            raise CodeChangedError(
                f"The code samples the site {site['name']!r}, which the posterior does not have. "
                "Use the function that was fitted."
            )
        return None if site["type"] == "deterministic" else draw.get(site["name"])

    return handlers.substitute(substitute_fn=get_value)


def evaluate_likelihood_code(likelihood: Likelihood | None, dataset: Dataset) -> CodeValues:
    """Evaluate a likelihood whose parameters are numbers, if it is user-defined."""
    if likelihood is None or not is_user_defined(likelihood):
        return {}
    rows = _select_test_rows(dataset)
    size = np.ones(len(rows)) * (1.0 if dataset.size is None else take_rows(dataset.size, rows))
    formulas = evaluate_likelihood_formulas(
        jax.tree.map(jnp.asarray, likelihood), jnp.asarray(dataset.y[rows]), jnp.asarray(size)
    )
    return {f"{likelihood.display_name}.{method}": x for method, x in formulas.items()}


def evaluate_site_densities(trace: Mapping[str, Any]) -> CodeValues:
    """Evaluate the log density of each sample site of a NumPyro trace."""
    return {
        f"the density of the site {name!r}": site["fn"].log_prob(site["value"])
        for name, site in trace.items()
        if site["type"] == "sample"
    }


def evaluate_process_code(
    kernel: Kernel,
    likelihood: Likelihood | None,
    mean_function: Callable[[], Any] | None,
    dataset: Dataset,
    draw: Mapping[str, Any],
) -> CodeValues:
    """Evaluate the user's kernel classes, likelihood class and mean function at ``draw``."""
    kernel = bind_kernel_to_time_axis(substitute_parameters(kernel, draw), dataset.times)
    values = evaluate_kernel_code(to_numeric_kernel(kernel), dataset)
    values |= evaluate_likelihood_code(likelihood and likelihood.replace(draw), dataset)
    if mean_function is not None:
        with require_draw(draw):
            values["the mean function"] = np.broadcast_to(mean_function(), dataset.y.shape)
    return values


def evaluate_kernel_function(
    function: Callable[[], Kernel] | None, draw: Mapping[str, Any]
) -> CodeValues:
    """Return the parameters of the kernel that ``function`` returns at ``draw``."""
    if function is None:
        return {}
    with require_draw(draw):
        kernel = function()
    return {f"the kernel function's {k}": x for k, x in evaluate_parameters(kernel).items()}


def evaluate_function_priors(
    functions: Iterable[Callable[[], Any] | None], draw: Mapping[str, Any]
) -> CodeValues:
    """Evaluate the log density of each sample site of ``functions`` at ``draw``."""
    with handlers.trace() as trace, require_draw(draw):
        for function in functions:
            if function is not None:
                function()
    return evaluate_site_densities(trace)
