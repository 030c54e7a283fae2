"""Mean functions of the times, which may differ between outputs and may have NumPyro sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from ssgp_bayes.data.arrays import FloatArray, is_traced, to_column
from ssgp_bayes.distributions.targets import MeanFunction
from ssgp_bayes.distributions.validation import read_mean, read_mean_array
from ssgp_bayes.kernels.parameters import is_prior
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.functions import substitute_draw
from ssgp_bayes.model.outputs import OutputCodes
from ssgp_bayes.model.sites import expand_per_label


def is_mean_function(mean: Any) -> bool:
    """Return whether ``mean`` is a function of the times. A prior is callable too."""
    return callable(mean) and not is_prior(mean)


@dataclass(frozen=True)
class OutputMeans:
    """One function, or ``None``, for each output. Sites with one name are one parameter."""

    functions: tuple[Callable[[Any], Any] | None, ...]

    def __call__(self, times: Any, codes: OutputCodes) -> FloatArray:
        """Evaluate each row's function at its time. ``codes`` has each row's output."""
        # An averaged row has several times.
        parts, codes = [], np.repeat(codes, len(times) // len(codes))
        with _SharedSites():
            for code, function in enumerate(self.functions):
                rows = np.flatnonzero(codes == code)
                # A function with no row still runs, so that every call has the same sites.
                inputs = times[rows if len(rows) else np.zeros(1, int)]
                values = to_column(
                    read_mean_array(function, inputs), "mean", len(inputs), allow_scalar=True
                )
                parts.append((values + np.zeros(len(inputs)))[: len(rows)])
        xp = jnp if is_traced(parts) else np
        return xp.concatenate(parts)[np.argsort(np.argsort(codes, kind="stable"))]

    def wrap(self, wrapper: Callable[[Any], Any]) -> OutputMeans:
        """Apply ``wrapper`` to each function."""
        return OutputMeans(tuple(function and wrapper(function) for function in self.functions))


class _SharedSites(Messenger):
    """Give a repeated site the value of its first occurrence, and hide it from outer handlers."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._values:
            msg["stop"] = True
            if msg["type"] == "sample":
                msg["value"] = self._values[msg["name"]]

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self._values.setdefault(msg["name"], msg["value"])


def bind_outputs(function: Any, codes: Any) -> Any:
    """Return a function of the times alone, for rows whose outputs are ``codes``."""
    return partial(function, codes=codes) if isinstance(function, OutputMeans) else function


@dataclass(frozen=True, eq=False)
class BoundMeanFunction:
    """A mean function or an ``OutputMeans``, and the dataset at whose rows it is evaluated."""

    function: Callable[..., Any]
    dataset: Dataset

    def __call__(self) -> FloatArray:
        """Run the function under the active NumPyro handlers, and return each row's mean."""
        outputs = self.dataset.outputs
        return read_mean(bind_outputs(self.function, outputs and outputs.codes), self.dataset.times)

    def evaluate_at_draw(self, draw: Mapping[str, Any]) -> tuple[FloatArray, Any]:
        """Return each row's mean at ``draw``, and a function that keeps its sites at ``draw``."""
        is_per_output = isinstance(function := self.function, OutputMeans)
        function = function.wrap(MeanFunction) if is_per_output else MeanFunction(function)  # type: ignore[attr-defined]
        with handlers.block(), substitute_draw(draw):
            return BoundMeanFunction(function, self.dataset)(), function


def split_mean(mean: Any, dataset: Dataset) -> tuple[Any, Any]:
    """Split the argument ``mean`` into its function, or ``None``, and the remainder."""
    if is_mean_function(mean):
        return mean, None
    if not isinstance(mean, Mapping):
        return None, mean
    functions = {label: entry for label, entry in mean.items() if is_mean_function(entry)}
    if functions and dataset.labels and not dataset.outputs:
        raise ValueError(
            f"mean has a function for the series {next(iter(functions))!r}, but pooled series have "
            "one mean function, and each gets a copy of its sites. Give that one function as mean, "
            'or use pooling="none" for a different function in each series.'
        )
    if not functions or dataset.outputs is None:
        return None, mean
    remainder = {label: entry for label, entry in mean.items() if label not in functions}
    return OutputMeans(tuple(expand_per_label(functions, dataset.outputs))), remainder
