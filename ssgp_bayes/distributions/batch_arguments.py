"""Convert the arguments of a batched or multi-series process to a ``ProblemBatch``."""

from typing import Any

import numpy as np

from ssgp_bayes.data.arrays import FloatArray, to_column
from ssgp_bayes.data.labels import Labels, normalize_label
from ssgp_bayes.distributions.problem_batch import MemberValues, ProblemBatch
from ssgp_bayes.distributions.shapes import (
    BatchedArray,
    BatchedTimes,
    PerMember,
    Shape,
    broadcast_batch_shapes,
    check_dimension_axis,
    check_noise_axis,
    flatten_batch,
    get_plate_shape,
    is_broadcastable,
    split_column,
    split_parameter,
)
from ssgp_bayes.distributions.validation import (
    check_y_error_range,
    read_mean_array,
    read_y_error,
    read_y_error_array,
)
from ssgp_bayes.kernels.base import Kernel, bind_kernel_to_time_axis, to_numeric_kernel
from ssgp_bayes.kernels.parameters import NOISE, Parameter, read_parameter, to_numeric_value
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.solvers.problem import Problem, Rows


def read_uniform_batch(
    kernel: Kernel,
    batched_times: BatchedTimes,
    noise: Parameter,
    y_error: Any,
    mean: Any,
    y_batch_shape: Shape,
) -> tuple[ProblemBatch, str | None]:
    """Build a batch whose members all have the same number of rows.

    ``y_batch_shape`` is the batch shape of ``y``, or ``()`` if that is unknown.

    Returns:
        The batch, and the name of any argument whose shape ``(k, 1)`` alone defines a batch. Such
        an argument could also be a column with the wrong number of rows.
    """
    row_count, parameters = batched_times.row_count, _split_parameters(kernel, batched_times)
    batched_noise = _split_noise(noise)
    if row_count > 1 and not isinstance(noise, PerMember):
        check_noise_axis(batched_noise.shape, row_count)
    shapes = {path: array.shape for path, array in parameters.items()}
    shapes |= {"noise": batched_noise.shape, "t": batched_times.shape, "y": y_batch_shape}
    column_values = {
        "y_error": read_y_error_array(y_error),
        "mean": read_mean_array(_unwrap_per_member(mean), batched_times.labels),
    }
    columns = {"x": BatchedArray(batched_times.values, batched_times.shape)}
    if isinstance(mean, PerMember):
        columns["mean"] = BatchedArray(values := column_values.pop("mean"), values.shape)
        shapes["mean"] = values.shape
    plate_shapes, ambiguous_argument_name = {"the enclosing plate": get_plate_shape()}, None
    # The argument with more axes is read first, as it may define the batch shape for the other.
    for name, values in sorted(column_values.items(), key=lambda item: -item[1].ndim):
        batch_shape = broadcast_batch_shapes(shapes | plate_shapes)
        allow_batch_only = name != "mean" or not callable(mean)
        columns[name] = column = split_column(
            values, name, row_count, batch_shape, allow_batch_only
        )
        shapes[name] = column.shape
        if is_broadcastable(column.shape, batch_shape):
            ambiguous_argument_name = None if column.shape else ambiguous_argument_name
        elif values.shape == (*column.shape, 1) and values.ndim == 2 and row_count > 1:
            ambiguous_argument_name = name
    columns["y_error"] = BatchedArray(
        check_y_error_range(columns["y_error"].values), shapes["y_error"]
    )
    batch_shape = broadcast_batch_shapes(shapes | plate_shapes)
    _check_dimension_axes(kernel, batched_times, batch_shape)
    if (
        not batched_times.shape
        and batched_times.values.shape == (row_count, row_count) == batch_shape[-1:] * 2
    ):
        raise ValueError(
            f"t has shape {batched_times.values.shape}, which is ambiguous for a batch of "
            f"{row_count}. Give {(row_count, row_count, 1)} for per-member times, or "
            f"{(1, row_count, row_count)} for shared inputs."
        )
    members = _build_problem_batch(
        kernel, batched_times, parameters, batched_noise, columns, broadcast_batch_shapes(shapes)
    )
    return members, ambiguous_argument_name


def read_ragged_batch(
    kernel: Kernel,
    batched_times: BatchedTimes,
    noise: Parameter,
    y_error: Any,
    mean: Any,
    labels: Labels,
) -> ProblemBatch:
    """Build a batch with one member per series, from a long table whose rows have ``labels``."""
    row_count, shape = batched_times.row_count, (len(labels.names),)
    parameters, batched_noise = _split_parameters(kernel, batched_times), _split_noise(noise)
    _check_dimension_axes(kernel, batched_times, shape)
    mean_values = read_mean_array(_unwrap_per_member(mean), batched_times.labels)
    # With as many series as rows, a per-series and a per-row mean are equivalent.
    if isinstance(mean, PerMember) or (mean_values.shape == shape and not callable(mean)):
        batched_mean = BatchedArray(mean_values, mean_values.shape)
    elif mean_values.shape in [(), (row_count,), (row_count, 1)]:
        batched_mean = BatchedArray(
            to_column(mean_values, "mean", row_count, allow_scalar=True), ()
        )
    else:
        raise ValueError(
            f"mean has shape {mean_values.shape}, but there are {shape[0]} series in {row_count} "
            "rows. Give a single number, one for each series, or one for each row."
        )
    for name, array in [*parameters.items(), ("noise", batched_noise), ("mean", batched_mean)]:
        if not is_broadcastable(array.shape, shape):
            hint = " Pass per-row standard deviations as y_error." if name == "noise" else ""
            raise ValueError(
                f"{name} has shape {array.values.shape}, but there are {shape[0]} series. Give a "
                f"single number, or one for each series in order of first appearance.{hint}"
            )
    for name, values, array in [("noise", noise, batched_noise), ("mean", mean, batched_mean)]:
        if array.shape:
            _check_label_order(values, name, labels)
    y_error_values = read_y_error(y_error, row_count)
    columns = {
        "x": BatchedArray(batched_times.values, ()),
        "mean": batched_mean,
        "y_error": BatchedArray(y_error_values, ()),
    }
    members = _build_problem_batch(kernel, batched_times, parameters, batched_noise, columns, shape)
    return members._replace(labels=labels, groups=labels.group_rows())


def _unwrap_per_member(value: Any) -> Any:
    return value.values if isinstance(value, PerMember) else value


def _split_noise(noise: Parameter) -> BatchedArray:
    validated_noise = read_parameter(_unwrap_per_member(noise), NOISE, "noise", allow_batch=True)
    values = to_numeric_value(validated_noise, NOISE, "noise", default=0.0)
    return BatchedArray(values, values.shape)


def _split_parameters(kernel: Kernel, batched_times: BatchedTimes) -> dict[str, BatchedArray]:
    """Return the kernel parameters that have batch axes, by path."""
    arrays = {
        path: split_parameter(
            to_numeric_value(value, role, path, default=1.0),
            role,
            path,
            role.entry_count or batched_times.times.dimension_count,
        )
        for path, (value, role) in get_parameter_entries(kernel).items()
        if np.ndim(value)
    }
    return {path: array for path, array in arrays.items() if array.shape}


def _check_dimension_axes(kernel: Kernel, batched_times: BatchedTimes, batch_shape: Shape) -> None:
    for path, (value, role) in get_parameter_entries(kernel).items():
        if role.may_be_vector and (role.entry_count or batched_times.times.dimension_count) > 1:
            check_dimension_axis(np.shape(value), path, batch_shape)


def _check_label_order(values: Any, name: str, labels: Labels) -> None:
    """Raise if ``values`` is indexed by ``labels`` in another order, as after a pandas groupby."""
    index: Any = getattr(values, "index", None)
    keys = list(map(normalize_label, index)) if hasattr(index, "equals") else []
    if keys != list(labels.names) and set(keys) == set(labels.names):
        raise ValueError(
            f"{name} is indexed by the series' labels, but not in their order of first appearance. "
            "Reindex it, or group with sort=False."
        )


def _build_problem_batch(
    kernel: Kernel,
    batched_times: BatchedTimes,
    parameters: dict[str, BatchedArray],
    noise: BatchedArray,
    columns: dict[str, BatchedArray],
    shape: Shape,
) -> ProblemBatch:
    def flatten(array: BatchedArray) -> FloatArray:
        return flatten_batch(*array, shape)

    varying = MemberValues(
        {path: flatten(array) for path, array in parameters.items()},
        flatten(noise) if noise.shape else None,
        {field: flatten(array) for field, array in columns.items() if array.shape},
    )
    rows = Rows(
        columns["x"].values,
        columns["mean"].values,
        columns["y_error"].values,
        **batched_times.times.get_coordinates(),
    )
    first_problem = varying.take(0).substitute_into(Problem(kernel, noise.values, rows))
    base = first_problem._replace(
        kernel=to_numeric_kernel(
            bind_kernel_to_time_axis(first_problem.kernel, batched_times.times)
        )
    )
    return ProblemBatch(base, varying, shape)
