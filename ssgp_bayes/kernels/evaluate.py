"""Evaluation of a kernel's covariance matrix at given inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import check_matrix_memory
from ssgp_bayes.data.inputs import read_inputs
from ssgp_bayes.data.labels import read_labels
from ssgp_bayes.data.times import read_times
from ssgp_bayes.kernels.base import (
    Covariance,
    Kernel,
    Locations,
    bind_kernel_to_time_axis,
    list_input_columns,
    require_kernel,
    to_numeric_kernel,
)


def evaluate_kernel(
    kernel: Kernel, x: Any, y: Any = None, *, inputs: Any = None, output: Any = None
) -> Covariance:
    """Return the ``(n, m)`` covariance matrix ``k(x_i, y_j)``. ``y`` defaults to ``x``.

    ``x`` is ``(n,)``, ``(n, dimensions)`` or dates, and ``y`` is the same with ``m`` rows. Dates
    are measured in days. An omitted parameter is 1. ``inputs`` and ``output`` are those of
    :func:`fit`, for the rows of ``x``, and then ``y`` must be omitted.

    Example:
        >>> kernel = sb.matern12_kernel(length_scale="7 days")
        >>> dates = np.array(["2020-01-01", "2020-01-08"], dtype="datetime64[D]")
        >>> print(sb.evaluate_kernel(kernel, dates).round(3))
        [[1.    0.368]
         [0.368 1.   ]]
    """
    rows = read_times(x, "x")
    if names := list_input_columns(require_kernel(kernel)):
        if y is not None:
            raise ValueError("kernel reads inputs, which describe only the rows of x. Omit y.")
        outputs = None if output is None else read_labels(output, "output", len(rows.values))
        rows = rows._replace(inputs=read_inputs(inputs, names, outputs, len(rows.values)))
    columns = rows if y is None else read_times(y, "y", like=rows)
    if rows.values.shape[1:] != columns.values.shape[1:]:
        raise ValueError(
            f"x has shape {rows.values.shape} and y has shape {columns.values.shape}. "
            "Give both the same number of dimensions."
        )
    check_matrix_memory(3, len(rows.values), len(columns.values), "The kernel's matrix")
    return compute_covariance_matrix(
        to_numeric_kernel(bind_kernel_to_time_axis(kernel, rows)),
        rows.values,
        columns.values,
        *[rows.inputs and rows.inputs.values] * 2,
    )


def compute_covariance_matrix(
    kernel: Kernel,
    x: Float[Any, "n ..."],
    y: Float[Any, "m ..."],
    x_inputs: Any = None,
    y_inputs: Any = None,
) -> Covariance:
    """Return ``k(x_i, y_j)``, for a kernel with numeric parameters and validated inputs."""
    return jax.tree.map(jnp.asarray, kernel).evaluate(
        Locations(to_points(x), x_inputs), Locations(to_points(y), y_inputs)
    )


def compute_prior_variance(
    kernel: Kernel, x: Float[Any, "n ..."], inputs: Any = None
) -> Float[Array, " n"]:
    """Return ``k(x_i, x_i)`` for each row, without forming the covariance matrix."""

    def evaluate_row(x: Array, inputs: Array | None) -> Array:
        return compute_covariance_matrix(kernel, x, x, inputs, inputs)[0, 0]

    return jax.vmap(evaluate_row)(*jax.tree.map(lambda rows: rows[:, None], (x, inputs)))


def to_points(x: Float[Any, "n ..."]) -> Float[Array, "n dimensions"]:
    return jnp.asarray(x).reshape(len(x), -1)
