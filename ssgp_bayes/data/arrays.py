"""Conversion of user input to float64 arrays, and validation of shapes and values."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ssgp_bayes.data.resources import get_available_memory

FloatArray = Float[np.ndarray, "..."] | Float[Array, "..."]
"""A NumPy array if the values are concrete and can be validated, or a JAX array if traced."""

MAX_DENSE_POINTS = 40_000
"""Slightly above this size, the entry count of a square matrix overflows LAPACK's integers."""


def is_traced(*values: Any) -> bool:
    """Return whether any pytree leaf of ``values`` is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def to_host[Tree](tree: Tree) -> Tree:
    """Convert the leaves of ``tree`` to NumPy arrays, except for tracers."""
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), tree)


def require_float64() -> None:
    """Raise ``RuntimeError`` if JAX's float64 mode is disabled."""
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "JAX's float64 has been turned off, and float32 is too imprecise for times and "
            'likelihoods. Turn it back on with jax.config.update("jax_enable_x64", True).'
        )


def to_float_array(value: Any, name: str) -> FloatArray:
    """Return a float64 copy of ``value``, in which masked and null entries are NaN."""
    require_float64()
    if is_traced(value):
        return jnp.asarray(value, dtype=float)
    try:
        array, mask = np.asarray(value), np.ma.getmask(value)
        if array.dtype.kind in "cmM":  # NumPy would drop the imaginary part or the time unit.
            raise TypeError(f"its dtype is {array.dtype}")
        if array.dtype == object and hasattr(value, "isna"):  # pandas' NA cannot be cast to float.
            array = np.where(value.isna(), np.nan, array)
        floats = array.astype(float)
        # astropy's masked quantities have a mask, but are not NumPy masked arrays.
        return floats if mask is np.ma.nomask else np.where(mask, np.nan, floats)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}.") from None


def to_column(value: Any, name: str, row_count: int, *, allow_scalar: bool = False) -> FloatArray:
    """Return ``value`` with shape ``(row_count,)``, or as a scalar if ``allow_scalar`` is true."""
    array = to_float_array(value, name)
    if allow_scalar and array.ndim == 0:
        return array
    if array.shape not in [(row_count,), (row_count, 1)]:
        description = f"{len(array)} values" if array.ndim == 1 else f"shape {array.shape}"
        expected = "a single number, or one" if allow_scalar else "one value"
        raise ValueError(
            f"{name} has {description}, but t has {row_count} rows. Give {expected} for each row."
        )
    return array.reshape(row_count)


def take_rows[Values: FloatArray](values: Values, rows: Any) -> Values:
    """Return ``values[rows]``. A scalar applies to every row, and is returned unchanged."""
    return values[rows] if values.ndim else values  # type: ignore[return-value]


def pad_with_last_row(values: np.ndarray, length: int) -> np.ndarray:
    """Return ``values`` padded to ``length`` rows by repeating its last row."""
    return values[np.minimum(np.arange(length), len(values) - 1)]


def check_count(value: Any, name: str, minimum: int) -> None:
    """Raise ``ValueError`` unless ``value`` is an integer of at least ``minimum``."""
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Give an integer of at least {minimum}.")


def check_matrix_memory(matrix_count: int, row_count: int, column_count: int, subject: str) -> None:
    """Raise ``MemoryError`` if the matrices exceed the size limit or the available memory.

    Call it before allocating ``matrix_count`` float64 matrices of shape
    ``(row_count, column_count)``. ``subject`` names the computation in the message.
    """
    required_bytes = 8 * matrix_count * row_count * column_count
    available_bytes = get_available_memory()
    if row_count * column_count > MAX_DENSE_POINTS**2 or required_bytes > max(
        available_bytes, 2**28
    ):
        raise MemoryError(
            f"{subject} needs about {required_bytes / 1e9:,.1f} GB for "
            f"{max(row_count, column_count):,} points. The limit is {MAX_DENSE_POINTS:,} points, "
            f"and {available_bytes / 1e9:,.1f} GB is free. Use fewer points, or a temporal kernel "
            'with solver="auto", whose memory is linear in the number of points.'
        )


def raise_if_any_row(is_invalid: Bool[np.ndarray, "..."], description: str, remedy: str) -> None:
    """Raise ``ValueError`` if ``is_invalid`` has a true entry, and report the first such row."""
    if is_invalid.any():
        rows = np.nonzero(np.atleast_1d(is_invalid))[0]
        suffix = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        location = f" at row {rows[0]}{suffix}" if is_invalid.ndim else ""
        raise ValueError(f"{description}{location}. {remedy}")


def check_observations(y: FloatArray) -> None:
    """Raise ``ValueError`` if a concrete ``y`` has an infinite entry or no observed entry.

    The last axis of ``y`` indexes rows, and any leading axes are batch axes.
    """
    if isinstance(y, np.ndarray):
        raise_if_any_row(np.isinf(y).T, "y is infinite", "Use NaN to mark a missing value.")
        if np.isnan(y).all():
            raise ValueError("y has no observed value: all are NaN. Give at least one number.")


def check_same_index(**columns: Any) -> None:
    """Raise ``ValueError`` if two ``columns`` have unequal pandas or xarray indexes.

    Rows are matched by position, which would otherwise silently ignore the indexes.
    """
    indexed = [
        (name, x) for name, column in columns.items() if (x := get_index(column)) is not None
    ]
    if indexed and _is_reordered(columns.get("t"), indexed[0][1]):
        indexed.insert(0, ("t", columns["t"]))
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"{name} and {indexed[0][0]} have different indexes, so the row "
                "alignment is ambiguous. Align them, or pass .to_numpy() to match them by position."
            )


def get_index(column: Any) -> Any:
    """Return the index of a pandas or xarray object, or ``None`` for any other value."""
    if hasattr(column, "indexes"):
        return column.indexes.get(next(iter(column.dims), None))
    index = getattr(column, "index", None)
    return index if hasattr(index, "equals") else None


def is_default_index(index: Any) -> bool:
    """Return whether a pandas index is the row numbers that pandas assigns by default."""
    return getattr(index, "step", None) == 1 and index.start == 0


def _is_reordered(t: Any, index: Any) -> bool:
    """Return whether ``t`` is a pandas index with the labels of ``index`` in another order."""
    if not hasattr(t, "get_indexer") or is_default_index(index) or t.equals(index):
        return False
    return bool(index.isin(t).all() and t.isin(index).all())
