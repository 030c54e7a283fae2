"""``GaussianProcess``, the NumPyro distribution of a process's observations at given times."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, constraints

from ssgp_bayes.data.arrays import (
    FloatArray,
    check_observations,
    check_same_index,
    to_column,
    to_float_array,
)
from ssgp_bayes.data.times import Times, read_times
from ssgp_bayes.data.units import get_unit
from ssgp_bayes.distributions import operations
from ssgp_bayes.distributions.coordinates import Coordinates
from ssgp_bayes.distributions.layouts import RaggedBatch, UniformBatch, build_layout
from ssgp_bayes.distributions.prediction import build_targets
from ssgp_bayes.distributions.process_inputs import (
    ProcessInputs,
    evaluate_member_means,
    read_process_inputs,
)
from ssgp_bayes.distributions.shapes import (
    BatchedTimes,
    Shape,
    broadcast_batch_shapes,
    flatten_batch,
    get_plate_shape,
    is_broadcastable,
    read_batched_times,
)
from ssgp_bayes.distributions.targets import (
    check_derivative,
    check_new_times,
    evaluate_mean,
)
from ssgp_bayes.distributions.validation import read_mean
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.solvers.batched import adapt_solver
from ssgp_bayes.solvers.batching import Sequential, map_batch
from ssgp_bayes.solvers.coordinates import adapt_to_coordinates
from ssgp_bayes.solvers.problem import Moments, Problem
from ssgp_bayes.solvers.selection import SolverSelection


class GaussianProcess(Distribution):
    """The distribution of ``y = mean + f(t) + e``, where ``f`` follows ``kernel``.

    That is ``Normal(mean, C)``, with ``C = K + diag(noise² + y_error²)`` and ``K`` the kernel's
    matrix. ``mean``, ``noise`` and ``y_error`` are in the units of ``y``.

    It works under ``jit``, ``grad``, ``vmap`` and ``hessian``. A traced parameter outside its
    range gives NaN. Arrays of parameters make a batch of independent processes, as in
    ``numpyro.plate``. An ambiguous shape raises ``ValueError``.

    Args:
        kernel: Its parameters are numbers, or arrays of the batch shape; an omitted one is 1. On
            multidimensional inputs, the last axis of ``length_scale`` is over the dimensions.
        t: Times, dates or ``(n, dimensions)`` inputs, or per-member inputs of shape
            ``(*batch, n, dimensions)``. They may be unsorted and may repeat, and results
            are in the same order.
        noise: The standard deviation of ``e``, or an array of the batch shape.
        y_error: Known standard deviations, which add to ``noise`` in quadrature.
        mean: A scalar, one value per row, or a function of the times. In a batch, it and
            ``y_error`` are ``(*batch, n)`` or ``(*batch, 1)``. They may be ``(*batch,)`` if the
            other arguments or an enclosing plate have that shape.
        solver: ``"auto"``, ``"kalman"``, ``"parallel"``, ``"dynamax"`` or ``"dense"``. With no
            ``order`` given, a truncated kernel gets one whose truncation error is negligible
            relative to the noise. ``"auto"`` selects the dense solver if that is cheaper, or if no
            order can be selected.
        series: A label for each row, which gives each series an independent function. The event
            is still all the rows. A kernel parameter, ``noise`` and ``mean`` may then have one
            entry for each series, in order of first appearance.
        inputs: A table whose columns kernels read by name, as in :func:`fit`.
        output: A label for each row, for :func:`multi_output_kernel` and ``lag``.
        lag: A dict of each output's delay.
        integration_time: The length of the interval that each row averages over.
        validate_args: As in any NumPyro distribution. Concrete arguments are always checked.

    Example:
        >>> kernel = sb.matern12_kernel(1.0, length_scale=np.array([2.0, 5.0]))
        >>> process = sb.GaussianProcess(kernel, [0, 1, 2], noise=0.5)
        >>> process.batch_shape, process.event_shape
        ((2,), (3,))
    """

    support = constraints.real_vector
    pytree_data_fields = ("_layout",)
    pytree_aux_fields = ("_solver", "_first_date", "_time_metadata", "_y_unit")
    # This is not a pytree field, so it is None after the process crosses a jit boundary.
    source: ProcessInputs | None = None

    def __init__(
        self,
        kernel: Kernel,
        t: Any,
        noise: Parameter = None,
        y_error: Any = None,
        mean: Any = 0.0,
        solver: str | SolverSelection = "auto",
        series: Any = None,
        *,
        inputs: Any = None,
        output: Any = None,
        lag: Any = None,
        integration_time: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        coordinates = Coordinates(inputs, output, lag, integration_time)
        self._initialize(
            read_process_inputs(kernel, t, noise, y_error, mean, solver, series, (), coordinates),
            validate_args,
        )

    @classmethod
    def from_source(cls, source: ProcessInputs) -> GaussianProcess:
        """Build a process from arguments that ``read_process_inputs`` has validated."""
        process = cls.__new__(cls)
        process._initialize(source)
        return process

    def _initialize(self, source: ProcessInputs, validate_args: bool | None = None) -> None:
        self.source, dates = source, source.times.dates
        self._solver = adapt_to_coordinates(
            adapt_solver(source.selection.solver), source.problem.has_shifted_rows
        )
        self._layout = layout = build_layout(source.members, source.selection)
        self._first_date = None if dates is None else dates.min()
        self._time_metadata, self._y_unit = source.times.metadata, source.y_unit
        batch_shape = layout.shape if isinstance(layout, UniformBatch) else ()
        super().__init__(batch_shape, (source.inputs.row_count,), validate_args=validate_args)

    @property
    def _problem(self) -> Problem:
        """The solver's input. In a batch, only the values that the members share are valid."""
        return self._layout.base

    @property
    def solver(self) -> str:
        """The name of the solver in use, which is never ``"auto"``.

        Example:
            >>> sb.GaussianProcess(sb.matern12_kernel(), np.eye(3), noise=0.5).solver
            'dense'
        """
        return self._solver.name

    @property
    def mean(self) -> Float[Array, "*batch n"]:
        """The prior mean of each observation, as ``(*batch, n)``.

        Example:
            >>> print(sb.GaussianProcess(sb.matern12_kernel(), [0, 1], mean=lambda t: 2 * t).mean)
            [0. 2.]
        """
        return self._layout.apply(operations.MeanOperation())

    @property
    def variance(self) -> Float[Array, "*batch n"]:
        """``diag(C)``, the prior variance of each observation with its noise, as ``(*batch, n)``.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> print(process.variance)
            [1.25 1.25 1.25]
        """
        return self._layout.apply(operations.VarianceOperation())

    def expand(self, batch_shape: Sequence[int]) -> Distribution:
        """Return a larger batch of independent members, which still supports ``predict``.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> process.expand([4]).shape()
            (4, 3)
        """
        shape = tuple(batch_shape)
        if isinstance(self._layout, RaggedBatch):
            check_series_outside_plate()
            return super().expand(shape)
        if not is_broadcastable(self.batch_shape, shape):
            raise ValueError(
                f"The batch has shape {self.batch_shape}, which cannot expand to {shape}. Give a "
                "shape that it broadcasts to."
            )
        process = copy.copy(self)
        process._layout, process._batch_shape = self._layout.expand(shape), shape
        process.source = self.source and self.source.expand(shape)
        return process

    def mask(self, mask: Any) -> Any:
        """Mask members of the batch. To exclude rows, set them to NaN in ``y``.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, [1.0, 2.0]), [0, 1, 2], 0.5)
            >>> print(process.mask(np.array([False, True])).log_prob(np.ones(3)).round(3))
            [ 0.    -3.478]
        """
        shape = np.shape(mask)
        batch_shape = broadcast_batch_shapes({"gp": self.batch_shape, "plate": get_plate_shape()})
        # NumPyro would repeat the whole density once for each row that is not masked.
        if shape[-1:] == self.event_shape and not is_broadcastable(shape, batch_shape):
            raise ValueError(
                f"The mask has shape {shape}, with an entry for each row, but a mask applies to "
                f"the batch, whose shape is {batch_shape}. Set y to NaN at the rows to exclude."
            )
        return super().mask(mask)

    def log_prob(self, value: Any, intermediates: Any = None) -> Float[Array, "*batch"]:
        """Return the log marginal likelihood, ``−(rᵀ C⁻¹ r + log det 2πC) / 2``, in nats.

        Here ``r = value − mean``. ``value`` has shape ``(n,)`` or ``(..., n)``, and NaN marks a
        missing value. The result's shape is the batch shape broadcast with those leading axes.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> print(process.log_prob([0.5, 1.0, 0.2]).round(3))
            -3.263
        """
        values = self._apply_operation(
            operations.LogDensityOperation(self._solver), self._read_observations(value)
        )
        return values.sum(axis=-1) if isinstance(self._layout, RaggedBatch) else values

    def sample(  # type: ignore[override]
        self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()
    ) -> Float[Array, "*shape n"]:
        """Draw ``y``, including the noise, with shape ``(*sample_shape, *batch, n)``.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> process.sample(jax.random.key(0), (5,)).shape
            (5, 3)
        """
        shape = self._layout.shape
        keys = jax.random.split(key, math.prod(shape)) if shape else key[None]
        draws = self._layout.apply(
            operations.SampleOperation(self._solver, math.prod(sample_shape)), member_input=keys
        )
        return jnp.moveaxis(draws, -1, 0).reshape(self.shape(tuple(sample_shape)))

    def predict(
        self,
        y: Any,
        t_new: Any = None,
        derivative: int = 0,
        *,
        inputs: Any = None,
        output: Any = None,
        integration_time: Any = None,
    ) -> Moments:
        """Return the ``mean`` and ``variance`` of ``mean + f`` given ``y``, without the noise.

        With ``k`` the covariance of a new time with the data, they are
        ``mean + kᵀ C⁻¹ (y − mean)`` and ``k(t_new, t_new) − kᵀ C⁻¹ k``, each ``(*batch, m)``.

        ``t_new`` may be unsorted, and defaults to ``t``. With ``derivative=1`` the result is for
        the first derivative, per unit of time or, for dates, per day. The batch axes come first,
        and ``t_new`` may have batch axes like ``t``. With ``series`` and ``t_new``, the first axis
        is over the series. ``inputs``, ``output`` and ``integration_time`` describe ``t_new``.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> mean, variance = process.predict([0.5, 1.0, 0.2], [3.0])
            >>> print(mean.round(3), variance.round(3))
            [0.167] [0.7]
        """
        y, layout, base = self._read_observations(y), self._layout, self._problem
        is_derivative, is_in_sample = (
            check_derivative(derivative, base.kernel, base.rows.x),
            t_new is None,
        )
        target_times = self._read_prediction_inputs(
            t_new, Coordinates(inputs, output, None, integration_time)
        )
        shape = layout.shape
        if isinstance(layout, UniformBatch):
            shape = broadcast_batch_shapes(
                {"the process": shape, "y": y.shape[:-1], "t_new": target_times.shape}
            )
            y = y if shape == y.shape[:-1] else jnp.broadcast_to(y, shape + y.shape[-1:])
        elif not is_broadcastable(target_times.shape, shape):
            raise ValueError(
                f"t_new has a batch of shape {target_times.shape}, but there are {shape[0]} "
                "series. Give shared times, or an array of shape (series, m, dimensions)."
            )
        mean_function = self.source.mean_function if self.source else None
        shared_inputs = None if is_in_sample or target_times.shape else target_times.values
        targets = None
        if (
            isinstance(layout, UniformBatch)
            and layout.shares_times
            and (is_in_sample or not target_times.shape)
        ):
            targets = build_targets(
                base.rows.x, base.rows.x if shared_inputs is None else shared_inputs
            )
        adds_mean = mean_function is None or (is_in_sample and not is_derivative)
        operation = operations.PredictOperation(
            self._solver,
            shared_inputs,
            targets,
            is_derivative,
            is_in_sample,
            adds_mean,
            None if is_in_sample else target_times.times.get_coordinates(),
        )
        member_inputs = (
            flatten_batch(target_times.values, target_times.shape, shape)
            if target_times.shape and not is_in_sample
            else None
        )
        moments = self._apply_operation(operation, y, member_inputs)
        if adds_mean:
            return moments
        shape = () if is_in_sample and isinstance(layout, RaggedBatch) else shape
        read_values = partial(_read_batch_mean, target_times.shape, shape)
        target_mean = evaluate_mean(
            target_times.times,
            base.rows.mean,
            mean_function,
            is_derivative,
            is_in_sample,
            read_values,
        )
        return moments._replace(mean=moments.mean + target_mean)

    def loo(self, y: Any) -> Float[Array, "*batch n"]:
        """Return each row's leave-one-out log density, ``log p(y_i | every other y)``, in nats.

        The result has shape ``(*batch, n)``, and is NaN where ``y`` is NaN.

        Example:
            >>> process = sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), [0, 1, 2], noise=0.5)
            >>> print(process.loo([0.5, 1.0, 0.2]).round(3))
            [-0.894 -1.146 -0.936]
        """
        return self._apply_operation(
            operations.LeaveOneOutOperation(self._solver), self._read_observations(y)
        )

    def _apply_operation(
        self, operation: operations.BatchOperation, y: FloatArray, member_input: PyTree = None
    ) -> PyTree:
        layout, y_batch_shape = self._layout, y.shape[:-1]
        if isinstance(layout, UniformBatch):
            shape = np.broadcast_shapes(layout.shape, y_batch_shape)
            return layout.expand(shape).apply(
                operation, flatten_batch(y, y_batch_shape, shape), member_input
            )
        if not y_batch_shape:
            return layout.apply(operation, y, member_input)
        results = map_batch(
            partial(layout.apply, operation, member_input=member_input),
            flatten_batch(y, y_batch_shape, y_batch_shape),
            Sequential(),
        )
        return jax.tree.map(lambda x: x.reshape(y_batch_shape + x.shape[1:]), results)

    def _read_prediction_inputs(self, t_new: Any, coordinates: Coordinates) -> BatchedTimes:
        data_times = (
            self.source.inputs if self.source else BatchedTimes(Times(self._problem.rows.x))
        )
        if t_new is None:
            if not coordinates.is_empty:
                raise ValueError(
                    "inputs, output and integration_time describe new rows. Give t_new."
                )
            return data_times
        if self.source is None and self._problem.rows.inputs is not None:
            raise ValueError(
                "New inputs need the data's labels, which do not cross a jit boundary. Build "
                "the process and predict in one function."
            )
        times = data_times.times if self._first_date is None else read_times([self._first_date])
        target_times = read_batched_times(
            t_new, "t_new", like=times._replace(metadata=self._time_metadata)
        )
        check_new_times(target_times.times, times)
        return target_times._replace(
            times=coordinates.attach_to_new_times(target_times.times, data_times.times.inputs)
        )

    def _read_observations(self, value: Any) -> FloatArray:
        source = self.source
        check_same_index(**(source.columns if source else {}), y=value)
        if None not in (unit := get_unit(value), self._y_unit) and unit != self._y_unit:
            raise ValueError(
                f"y is in {unit!r}, but noise, y_error or mean is in {self._y_unit!r}. Convert "
                "them to the unit of y, with .to(y.unit)."
            )
        y = read_observations(value, self.event_shape[0])
        shape = broadcast_batch_shapes({"the process": self.batch_shape, "y": y.shape[:-1]})
        if source and source.ambiguous_argument_name and y.ndim == 1:
            raise ValueError(
                f"{source.ambiguous_argument_name} has shape {(self.batch_shape[-1], 1)}, but t "
                f"and y have {len(y)} rows. Give one value for each row or, for a batch, "
                f"(*batch, {len(y)})."
            )
        if source and isinstance(y, np.ndarray):
            # A member's row is observed if it is not NaN in any y that broadcasts to that member.
            is_observed = np.broadcast_to(~np.isnan(y), shape + self.event_shape)
            aligned_batch_shape = (1,) * (len(shape) - len(self.batch_shape)) + self.batch_shape
            is_observed = is_observed.any(
                axis=tuple(np.flatnonzero(np.array(aligned_batch_shape) == 1))
            )
            source.members.check_observed(is_observed.reshape(-1, *self.event_shape))
        return y

    def _validate_sample(self, value: Any) -> Any:
        # NumPyro's support check would reject NaN, which marks a missing value here.
        return True


def read_observations(value: Any, row_count: int) -> FloatArray:
    """Validate ``value`` as ``y``, and return it with shape ``(..., row_count)``."""
    y = to_float_array(value, "y")
    if y.shape[-1:] != (row_count,):
        if y.ndim > 1 and y.shape != (row_count, 1):
            raise ValueError(
                f"y has shape {y.shape}, but t has {row_count} rows. Give one value for each row, "
                "on the last axis. For per-member times, give t as (*batch, n, 1)."
            )
        y = to_column(y, "y", row_count)
    check_observations(y)
    return y


def check_series_outside_plate() -> None:
    if get_plate_shape():
        raise ValueError(
            "With series, one site holds every series, so inside a plate each would be counted "
            "once per member. Sample the per-series parameters in the plate, and put this site "
            "after it."
        )


def _read_batch_mean(
    times_shape: Shape, batch_shape: Shape, function: Any, times: Times
) -> FloatArray:
    """Evaluate a mean function per member. ``times_shape`` is the batch shape of ``times``."""
    if times.intervals is not None:
        return read_mean(function, times)
    batched_times = BatchedTimes(times, times_shape)
    return evaluate_member_means(
        function, batched_times.labels, batched_times.row_count, batch_shape
    ).reshape(*batch_shape, -1)
