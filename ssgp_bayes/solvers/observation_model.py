"""The observation model: how a row's coordinates determine what that row measures.

Row ``i`` measures ``loading_i · (d/dx)^derivative_order_i f(x_i)`` with independent Gaussian noise
of variance ``noise² + y_error_i²``. The state-space solvers apply that linear functional to a
process, which gives the row's observation vector. The dense solver applies it to covariance and
basis functions. No solver divides by a loading, so a loading may be negative or zero.

A row with an integration time measures an average of that functional. The dense solver computes it
by quadrature, and a filter through ``CoordinateSolver``. Kernels read a row's ``inputs``
themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.evaluate import compute_covariance_matrix
from ssgp_bayes.solvers.dense_averages import average_covariance, map_rows
from ssgp_bayes.solvers.problem import Problem, Rows
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.model import StateSpace, compute_derivative_observation_vector
from ssgp_bayes.statespace.process import Process, TimeStep


class RowCoordinates(Protocol):
    """The coordinates, other than the input ``x``, of one row or of many. See ``Rows``.

    ``None`` means a ``y_error`` of 0, a ``loading`` of 1 or a ``derivative_order`` of 0. It is
    known at trace time, so an absent coordinate adds no operation to the compiled code.
    """

    @property
    def y_error(self) -> FloatArray | None: ...

    @property
    def loading(self) -> FloatArray | None: ...

    @property
    def derivative_order(self) -> FloatArray | None: ...


class MaskedRows(NamedTuple):
    """Rows that are free of NaN: a missing row has residual 0 and noise variance 1."""

    observed: Float[Array, "*n"]
    residual: Float[Array, "*n"]
    variance: Float[Array, "*n"]


class ObservationModel(eqx.Module):
    """Maps a row's coordinates to its observation vector and noise variance, for every solver.

    In each method, ``apply_loading=False`` omits the loading. That serves the constant ``c``, which
    has none, and averages of ``f`` itself.
    """

    noise_variance: Float[Array, ""]
    """The part of the noise variance that all rows share."""

    @classmethod
    def from_problem(cls, problem: Problem) -> ObservationModel:
        return cls(jnp.square(problem.noise))

    def is_uniform(self, rows: RowCoordinates) -> bool:
        """Return True if no coordinate makes one row's ``h`` or ``R`` differ from another's."""
        return rows.y_error is None and rows.loading is None and rows.derivative_order is None

    def mask_missing_rows(
        self, y: FloatArray, mean: FloatArray, rows: RowCoordinates
    ) -> MaskedRows:
        """Compute the residual ``y − mean`` and the noise variance of each row."""
        # Replace NaN before the arithmetic. Masking the result would leave NaN in the gradient.
        observed = ~jnp.isnan(y)
        y_error = 0.0 if rows.y_error is None else rows.y_error
        variance = self.noise_variance + jnp.where(observed, y_error, 0.0) ** 2
        return MaskedRows(
            observed.astype(float),
            jnp.where(observed, y - mean, 0.0),
            jnp.where(observed, variance, 1.0),
        )

    def compute_observation_vector(
        self,
        process: StateSpace | Process,
        step: TimeStep,
        row: RowCoordinates,
        apply_loading: bool = True,
    ) -> Matrix:
        """Compute ``h`` such that the single ``row`` measures ``hᵀ x`` of the state ``x``."""
        h = process.observation_vector(step)
        if (order := row.derivative_order) is not None:
            h = h * (1 - order) + compute_derivative_observation_vector(process, step) * order
        return h * row.loading if apply_loading and row.loading is not None else h

    def observe_function(
        self,
        function: Callable[[FloatArray], Array],
        rows: Rows,
        apply_loading: bool = True,
        axis: int = 0,
    ) -> Array:
        """Compute what ``rows`` measure of ``function``, whose result has the rows on ``axis``."""
        if rows.derivative_order is None:
            values = function(rows.x)
        else:
            values, derivatives = jax.jvp(function, (rows.x,), (jnp.ones_like(rows.x),))
            is_derivative = _align_with_axis(rows.derivative_order, values.ndim, axis) == 1
            values = jnp.where(is_derivative, derivatives, values)
        return self.multiply_by_loading(values, rows, axis) if apply_loading else values

    def observe_covariance(
        self,
        kernel: Kernel,
        left: Rows,
        right: Rows,
        apply_loading: bool = True,
    ) -> Float[Array, "left right"]:
        """Compute the noise-free covariance of the ``left`` rows with the ``right`` rows."""

        if left.intervals is not None or right.intervals is not None:
            observe_instants = partial(self.observe_covariance, kernel, apply_loading=apply_loading)
            return average_covariance(observe_instants, kernel, left, right)

        def observe_right(x: FloatArray) -> Array:
            covariance = partial(
                compute_covariance_matrix, kernel, x, x_inputs=left.inputs, y_inputs=right.inputs
            )
            return self.observe_function(covariance, right, apply_loading, axis=1)

        return self.observe_function(observe_right, left, apply_loading)

    def observe_variance(self, kernel: Kernel, rows: Rows) -> Float[Array, " n"]:
        """Compute the diagonal of ``observe_covariance``, without forming the matrix."""
        return map_rows(lambda row: self.observe_covariance(kernel, row, row)[0, 0], rows)

    def multiply_by_loading(self, values: Array, rows: RowCoordinates, axis: int = 0) -> Array:
        """Multiply ``values``, which have the rows on ``axis``, by each row's loading."""
        if rows.loading is None:
            return values
        return values * _align_with_axis(rows.loading, values.ndim, axis)


def broadcast_coordinate(coordinate: FloatArray | None, row_count: int) -> Array | None:
    """Broadcast a scalar ``coordinate`` to ``row_count`` rows. ``None`` is returned unchanged."""
    return None if coordinate is None else jnp.broadcast_to(coordinate, (row_count,))


def _align_with_axis(coordinate: FloatArray, ndim: int, axis: int) -> Array:
    """Reshape a scalar or per-row ``coordinate`` to broadcast along ``axis`` of ``ndim`` axes."""
    return jnp.reshape(coordinate, [-1 if index == axis else 1 for index in range(ndim)])
