"""Validate the ``noise``, ``y_error`` and ``mean`` arguments, and convert them to arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ssgp_bayes.data.arrays import (
    FloatArray,
    is_traced,
    raise_if_any_row,
    to_column,
    to_float_array,
)
from ssgp_bayes.data.times import Times
from ssgp_bayes.data.units import require_no_unit
from ssgp_bayes.kernels.base import Kernel, bind_kernel_to_time_axis, to_numeric_kernel
from ssgp_bayes.kernels.parameters import (
    MEAN,
    NOISE,
    Parameter,
    is_prior,
    read_parameter,
    to_numeric_value,
)
from ssgp_bayes.solvers.problem import Problem, Rows
from ssgp_bayes.statespace.averages import get_quadrature_rule

_MEAN_NODE_COUNT = 12


def read_problem(
    kernel: Kernel, times: Times, noise: Parameter, y_error: Any, mean: Any
) -> Problem:
    """Build the ``Problem`` of a single process from the user's arguments."""
    return Problem(
        kernel=to_numeric_kernel(bind_kernel_to_time_axis(kernel, times)),
        noise=to_numeric_value(read_noise(noise), NOISE, "noise", default=0.0),
        rows=Rows(
            times.values,
            read_mean(mean, times),
            read_y_error(y_error, len(times.values)),
            **times.get_coordinates(),
        ),
    )


def read_noise(noise: Parameter) -> Parameter:
    if not is_prior(noise) and np.ndim(noise):
        raise ValueError(
            f"noise has shape {np.shape(noise)}, but must be a scalar standard deviation. "
            "Pass per-row standard deviations as y_error."
        )
    return read_parameter(noise, NOISE, "noise")


def read_y_error(y_error: Any, row_count: int) -> FloatArray:
    return check_y_error_range(
        to_column(read_y_error_array(y_error), "y_error", row_count, allow_scalar=True)
    )


def read_y_error_array(y_error: Any) -> FloatArray:
    """Convert ``y_error`` to a float array of any shape. ``None`` becomes 0."""
    if is_prior(y_error):
        raise TypeError(
            "y_error is a prior, but must be known standard deviations. Pass the prior as noise."
        )
    require_no_unit(y_error, "y_error", "in the unit of y")
    return to_float_array(0.0 if y_error is None else y_error, "y_error")


def check_y_error_range(y_error: FloatArray) -> FloatArray:
    """Raise if ``y_error`` is negative or infinite. If it is traced, such entries become NaN."""
    if not isinstance(y_error, np.ndarray):
        return jnp.where(NOISE.is_in_range(y_error), y_error, jnp.nan)
    is_invalid = ~NOISE.is_in_range(y_error) & ~np.isnan(y_error)
    raise_if_any_row(
        _move_row_axis_first(is_invalid),
        "y_error is negative or infinite",
        "Give standard deviations.",
    )
    return y_error


def read_mean(mean: Any, times: Times) -> FloatArray:
    """Return ``mean`` as a scalar or by row. A function is averaged over each row's interval."""
    if times.intervals is not None and callable(mean) and not is_prior(mean):
        nodes, weights = get_quadrature_rule(_MEAN_NODE_COUNT)
        t = (times.values[:, None] + times.widths[:, None] * (nodes - 0.5)).ravel()
        values = to_column(
            read_mean_array(mean, times.to_labels(t)), "mean", len(t), allow_scalar=True
        )
        return values.reshape(-1, len(nodes)) @ weights if values.ndim else values
    return to_column(
        read_mean_array(mean, times.labels), "mean", len(times.values), allow_scalar=True
    )


def read_mean_array(mean: Any, labels: Any) -> FloatArray:
    """Convert ``mean`` to a float array of any shape, calling it on ``labels`` if callable."""
    if mean is None or is_prior(mean):
        return to_numeric_value(mean, MEAN, "mean", default=0.0)
    raw_values = mean(labels) if callable(mean) else mean
    require_no_unit(raw_values, "mean", "in the unit of y")
    values = to_float_array(raw_values, "mean")
    if isinstance(values, np.ndarray):
        raise_if_any_row(
            _move_row_axis_first(np.isinf(values)), "mean is infinite", "Give finite values."
        )
    return values


def _move_row_axis_first(flags: np.ndarray) -> np.ndarray:
    return flags if flags.shape[-1:] == (1,) else flags.T


def check_observed_rows(rows: Rows, noise: Parameter, observed: np.ndarray) -> None:
    """Check the observed rows for NaN arguments and noiseless repeated times, unless traced."""
    x, mean, y_error = rows.x, rows.mean, rows.y_error
    for name, values in [("mean", mean), ("y_error", y_error)]:
        if isinstance(values, np.ndarray):
            remedy = "Give a number there, or set y to NaN."
            raise_if_any_row(
                np.isnan(values) & observed, f"{name} is NaN where y is observed,", remedy
            )
    if is_prior(noise) or is_traced(x, noise, y_error) or noise != 0:
        return
    noiseless_indices = np.flatnonzero(observed & (y_error == 0))
    is_repeated = np.zeros(len(observed), dtype=bool)
    is_repeated[noiseless_indices] = True
    keys = np.column_stack([x for x in (x, rows.inputs, rows.intervals) if x is not None])
    _, first_indices = np.unique(keys[noiseless_indices], axis=0, return_index=True)
    is_repeated[noiseless_indices[first_indices]] = False
    raise_if_any_row(
        is_repeated,
        "noise is 0, so a time can be observed only once, but t repeats",
        "Give a positive noise or y_error, or drop the repeats.",
    )
