"""Separate batch axes from row and input-dimension axes, and reject ambiguous shapes."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.primitives import _PYRO_STACK

from ssgp_bayes.data.arrays import FloatArray, is_traced
from ssgp_bayes.data.times import Times, read_times, stack_astropy_scalars
from ssgp_bayes.kernels.parameters import Role

Shape = tuple[int, ...]


class PerMember(NamedTuple):
    """Values sampled per batch member, so all of their axes are batch axes."""

    values: Any


class BatchedTimes(NamedTuple):
    """Times shared by all members or, with a nonempty ``shape``, concatenated per-member times."""

    times: Times
    shape: Shape = ()

    @property
    def row_count(self) -> int:
        return len(self.times.values) // math.prod(self.shape)

    @property
    def values(self) -> FloatArray:
        return self.times.values.reshape(*self.shape, self.row_count, *self.times.values.shape[1:])

    @property
    def labels(self) -> Any:
        """The times in the form that a user's mean function receives."""
        if not self.shape or self.times.dates is None:
            return self.values if self.shape else self.times.labels
        return np.asarray(self.times.dates).reshape(*self.shape, self.row_count)


def read_batched_times(t: Any, name: str = "t", like: Times | None = None) -> BatchedTimes:
    t = stack_astropy_scalars(t)
    shape = jnp.asarray(t).shape if is_traced(t) else np.shape(t)
    if len(shape) < 3 or 0 in shape:
        return BatchedTimes(read_times(t, name, like))
    array = jnp.asarray(t) if is_traced(t) else np.asanyarray(t)
    return BatchedTimes(read_times(array.reshape(-1, shape[-1]), name, like), shape[:-2])


def get_plate_shape() -> Shape:
    """Return the batch shape of the enclosing plates. NumPyro has no public API for it."""
    sizes = {x.dim: x.subsample_size for x in _PYRO_STACK if isinstance(x, numpyro.plate)}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def is_broadcastable(shape: Shape, batch_shape: Shape) -> bool:
    """Return whether ``shape`` broadcasts to ``batch_shape``."""
    pairs = zip(reversed(shape), reversed(batch_shape), strict=False)
    return len(shape) <= len(batch_shape) and all(
        size in (1, batch_size) for size, batch_size in pairs
    )


def mask_values(values: FloatArray, mask: Any, name: str) -> FloatArray:
    """Return ``values``, with NaN wherever the array of a ``handlers.mask`` is False."""
    if not is_broadcastable(np.shape(mask), values.shape):
        raise ValueError(
            f"The enclosing mask has shape {np.shape(mask)}, but {name} has shape {values.shape}. "
            f"Give a mask that broadcasts to {name}, or set {name} to NaN where it is missing."
        )
    return (jnp if is_traced(values, mask) else np).where(mask, values, np.nan)


def broadcast_batch_shapes(shapes: dict[str, Shape]) -> Shape:
    """Broadcast ``shapes`` together. Their keys are the argument names for the error message."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        description = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The batch shapes do not agree: {description}. Give each argument one entry per "
            "member, or a scalar."
        ) from None


def flatten_batch(values: FloatArray, shape: Shape, batch_shape: Shape) -> FloatArray:
    """Broadcast the leading axes of ``values`` from ``shape`` to ``batch_shape``; flatten them."""
    member_shape, xp = values.shape[len(shape) :], np if isinstance(values, np.ndarray) else jnp
    return xp.broadcast_to(values, batch_shape + member_shape).reshape(
        math.prod(batch_shape), *member_shape
    )


class BatchedArray(NamedTuple):
    """An array whose leading axes are identified as batch axes."""

    values: FloatArray
    shape: Shape
    """Shape of the batch axes. The remaining axes belong to one member."""


def split_parameter(
    values: FloatArray, role: Role, path: str, dimension_count: int
) -> BatchedArray:
    """Identify the batch axes of a kernel parameter, whose last axis may be over dimensions."""
    if not role.may_be_vector or not values.ndim:
        return BatchedArray(values, values.shape)
    if values.shape == (dimension_count,):
        return BatchedArray(values, ())
    if dimension_count == 1:
        return BatchedArray(values, values.shape)
    if values.shape[-1] == dimension_count:
        return BatchedArray(values, values.shape[:-1])
    if values.shape[-1] == 1 and values.ndim > 1:
        return BatchedArray(values[..., 0], values.shape[:-1])
    raise ValueError(
        f"{path} has {values.shape[-1]} entries on its last axis, but the inputs have "
        f"{dimension_count} dimensions. Give a single number or one for each dimension and, for a "
        f"batch, (*batch, 1) or (*batch, {dimension_count})."
    )


def check_dimension_axis(shape: Shape, path: str, batch_shape: Shape) -> None:
    """Raise if a parameter's last axis could be over either input dimensions or batch members."""
    if shape and shape[-1] > 1 and shape == batch_shape[-len(shape) :]:
        raise ValueError(
            f"{path} has shape {shape}, which is ambiguous: the inputs have {shape[-1]} dimensions "
            f"and the batch has shape {batch_shape}. Give {(*batch_shape, 1)} for one value per "
            f"member, or {(*batch_shape, shape[-1])} for one per dimension."
        )


def check_noise_axis(shape: Shape, row_count: int) -> None:
    """Raise if ``shape``, the shape of ``noise``, could be over either rows or batch members."""
    if shape[-1:] == (row_count,) or shape == (row_count, 1):
        raise ValueError(
            f"noise has shape {shape}, which is ambiguous: t has {row_count} rows, but noise is "
            "one standard deviation per process. Pass per-row values as y_error. For a batch of "
            f"{row_count} members, give y_error the shape (*batch, {row_count})."
        )


def split_column(
    values: FloatArray, name: str, row_count: int, batch_shape: Shape, allow_batch_only: bool = True
) -> BatchedArray:
    """Identify the batch axes of ``mean`` or ``y_error``, and raise if they are ambiguous.

    ``batch_shape`` is the batch shape that the other arguments define. With ``allow_batch_only``,
    ``values`` may have batch axes and no row axis.
    """
    shape = values.shape
    if not shape:
        return BatchedArray(values, ())
    candidates = [BatchedArray(values, shape[:-1])] if shape[-1] == row_count else []
    if shape == (row_count, 1):
        candidates.append(BatchedArray(values[:, 0], ()))
    if shape[-1] == 1 and len(shape) > 1:
        candidates.append(BatchedArray(values[..., 0], shape[:-1]))
    if allow_batch_only and is_broadcastable(shape, batch_shape):
        candidates.append(BatchedArray(values, shape))
    compatible = [
        candidate for candidate in candidates if is_broadcastable(candidate.shape, batch_shape)
    ]
    # Candidates are equivalent if they differ only in leading axes of length 1, or by a single row.
    distinct_shapes = {
        _strip_leading_ones(
            (*candidate.shape, row_count if candidate.values.ndim > len(candidate.shape) else 1)
        )
        for candidate in compatible
    }
    if len(distinct_shapes) > 1:
        raise ValueError(
            f"{name} has shape {shape}, which is ambiguous: t has {row_count} rows and the batch "
            f"has shape {batch_shape}. Broadcast it to {(*batch_shape, row_count)}, with the rows "
            "last."
        )
    if candidates:
        return (
            min(compatible, key=lambda candidate: len(candidate.shape))
            if compatible
            else candidates[0]
        )
    description = f"{shape[0]} values" if len(shape) == 1 else f"shape {shape}"
    raise ValueError(
        f"{name} has {description}, but t has {row_count} rows. Give a single number, or one for "
        f"each row. For a batch, give (*batch, {row_count}) or (*batch, 1)."
    )


def _strip_leading_ones(shape: Shape) -> Shape:
    return _strip_leading_ones(shape[1:]) if shape[:1] == (1,) else shape
