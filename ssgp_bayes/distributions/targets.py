"""Validate prediction inputs, and evaluate the prior mean or its derivative at them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ssgp_bayes.data.arrays import FloatArray, is_traced
from ssgp_bayes.data.isolation import HANDLER_LOCK
from ssgp_bayes.data.times import Times, read_times
from ssgp_bayes.distributions.validation import read_mean
from ssgp_bayes.kernels.base import Kernel


class MeanFunction:
    """A user's mean function, whose NumPyro sites keep their values from the first call."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._values: list[Any] | None = None
        self._first_call: tuple[Any, Any] = None, None

    def __call__(self, labels: Any) -> Any:
        if self._values is None:
            with HANDLER_LOCK, handlers.trace() as sites:
                result = self._function(labels)
            self._values = [site["value"] for site in sites.values() if _is_value_site(site)]
            self._first_call = labels, result
            return result
        self._check_unchanged()
        return self._replay(labels)

    def _check_unchanged(self) -> None:
        labels, expected = self._first_call
        if is_traced(expected) or is_traced(current := self._replay(labels)):
            return
        if not np.allclose(current, expected, rtol=1e-9, atol=0, equal_nan=True):
            raise ValueError(
                "The values of the mean function differ from those that it gave when the process "
                "was built: a variable that it reads has changed. Bind that variable as a default "
                "argument, as in `lambda t, step=step: ...`."
            )

    def _replay(self, labels: Any) -> Any:
        # Sites are matched by position, because a scope around the first call changes their names.
        values = iter(self._values or [])
        substitute_values = handlers.substitute(
            substitute_fn=lambda x: next(values) if _is_value_site(x) else None
        )
        with HANDLER_LOCK, handlers.block(), substitute_values:
            return self._function(labels)


def _is_value_site(site: dict[str, Any]) -> bool:
    return site["type"] in ("sample", "param")


def read_new_times(t_new: Any, times: Times) -> Times:
    return check_new_times(read_times(t_new, "t_new", like=times), times)


def check_new_times(new_times: Times, times: Times) -> Times:
    if new_times.values.shape[1:] != times.values.shape[1:]:
        raise ValueError(
            f"t_new has shape {new_times.values.shape}, but t has shape {times.values.shape}. "
            "Give both the same number of dimensions."
        )
    return new_times


def check_derivative(derivative: int, kernel: Kernel, x: FloatArray) -> bool:
    """Validate the ``derivative`` argument for ``kernel`` and inputs ``x``, and return a bool."""
    if derivative not in (0, 1):
        raise ValueError(
            f"derivative is {derivative!r}. Give 0 for the function, or 1 for its first derivative."
        )
    if derivative and x.ndim > 1:
        raise ValueError(
            f"derivative=1 needs one-dimensional inputs, but t has {x.shape[1]} dimensions."
        )
    for prefix, leaf in kernel.iter_leaves() if derivative else []:
        if not leaf.differentiable:
            raise ValueError(
                f"derivative=1 needs a smooth function, but {leaf.format_label(prefix)} is not "
                "differentiable. Replace it with a kernel such as Matérn-3/2. If it is a smooth "
                "custom kernel, set `differentiable = True` in its class."
            )
    return bool(derivative)


def evaluate_mean(
    target_times: Times,
    values: FloatArray,
    function: MeanFunction | None,
    derivative: bool,
    is_in_sample: bool,
    read_values: Callable[[Any, Times], FloatArray] = read_mean,
) -> FloatArray:
    """Return the prior mean at ``target_times``, or its time derivative if ``derivative``.

    Args:
        target_times: The times to evaluate at.
        values: The mean at the data, as a scalar or per row. It is used if ``function`` is None.
        function: The user's mean function, if any.
        derivative: Whether to return the derivative.
        is_in_sample: Whether ``target_times`` are the data's times.
        read_values: Calls ``function`` at given times, and validates the result.
    """
    if derivative and target_times.intervals is not None:
        raise ValueError("derivative=1 applies to instants. Give t_new, and omit integration_time.")
    if function is None:
        if values.ndim and (derivative or not is_in_sample):
            raise ValueError(
                "mean has one value for each row, so it is undefined at other times and has no "
                "derivative. Give mean as a function of the times, or predict with no t_new."
            )
        return np.zeros(()) if derivative else values
    if not derivative:
        return read_values(function, target_times)
    try:
        if target_times.dates is not None:
            raise TypeError("it takes dates")
        t = jnp.asarray(target_times.values)
        return jax.jvp(lambda t: read_values(function, Times(t)), (t,), (jnp.ones_like(t),))[1]
    except TypeError as error:
        raise ValueError(
            "derivative=1 needs the derivative of the mean function, but "
            f"{str(error).splitlines()[0]}. Use numeric times, and write the function with "
            "jax.numpy."
        ) from None
