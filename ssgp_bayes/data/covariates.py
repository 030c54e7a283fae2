"""Conversion of a table of covariates to a design matrix with one row per time."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ssgp_bayes.data.arrays import raise_if_any_row, to_column, to_float_array
from ssgp_bayes.data.tables import get_column_names, get_column_type
from ssgp_bayes.data.units import convert_unit, get_unit

MAX_COVARIATES = 1000
# A Julian date varies by this fraction in 21 ms, and a Unix time in 0.2 ms.
_MAX_RELATIVE_ROUNDING = 1e-13

CovariateName = str | int


class ColumnEncoding(NamedTuple):
    """The mapping from one input column to columns of the design matrix."""

    name: CovariateName
    unit: str | None = None
    levels: tuple[Any, ...] | None = None
    """The levels of a categorical column. The first is the reference, and has no indicator."""


class Covariates(NamedTuple):
    """A design matrix, with the names and encodings of its columns."""

    values: Float[np.ndarray, "n covariates"]
    names: tuple[CovariateName, ...]
    """The column names. The columns of an unlabeled array are named by their index."""
    encodings: tuple[ColumnEncoding, ...] = ()
    """One entry per input column, or empty if no column has a unit or categorical levels."""

    def require_finite(self, is_required: Bool[np.ndarray, "*n"], remedy: str) -> None:
        """Raise ``ValueError`` for any infinite entry, or a NaN in a row where ``is_required``."""
        for name, column in zip(self.names, self.values.T, strict=True):
            label = format_covariate_label(name)
            raise_if_any_row(np.isinf(column), f"{label} is infinite", "Give finite values.")
            raise_if_any_row(np.isnan(column) & is_required, f"{label} is NaN", remedy)


def format_covariate_label(name: CovariateName) -> str:
    """Return the text that identifies the covariate ``name`` in error messages."""
    return f"covariate {name!r}"


def read_named_columns(table: Any) -> dict[CovariateName, Any]:
    """Return the columns of a mapping, table, structured array or plain array, keyed by name."""
    if (keys := list(table) if isinstance(table, Mapping) else get_column_names(table)) is not None:
        pairs = [(name, table[name]) for name in keys]
    elif fields := getattr(getattr(table, "dtype", None), "names", None):
        pairs = [(name, table[name]) for name in fields]
    elif np.ndim(table) == 1:
        pairs = [(getattr(table, "name", None) or 0, table)]
    elif np.ndim(table) == 2:
        array = to_float_array(table, "covariates") if get_unit(table) is None else table
        pairs = list(enumerate(array.T))
    else:
        raise ValueError(f"covariates has shape {np.shape(table)}. Give a table or (n, p) array.")
    has_integer_names = all(isinstance(name, Integral) for name, _ in pairs)
    names: list[CovariateName] = [
        int(name) if has_integer_names else str(name) for name, _ in pairs
    ]
    return _require_unique_names([(name, x) for name, (_, x) in zip(names, pairs, strict=True)])


def _require_unique_names(pairs: list[tuple[CovariateName, Any]]) -> dict[CovariateName, Any]:
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise ValueError(f"covariates has several columns named {repeated[0]!r}. Rename them.")
    return dict(pairs)


def infer_encodings(columns: Mapping[CovariateName, Any]) -> tuple[ColumnEncoding, ...]:
    """Return the unit and levels of each column, or an empty tuple if no column has either."""
    encodings = tuple(
        ColumnEncoding(name, get_unit(column), _read_levels(column))
        for name, column in columns.items()
    )
    return encodings if any(each[1:] != (None, None) for each in encodings) else ()


def encode_columns(
    columns: Mapping[CovariateName, Any], encodings: tuple[ColumnEncoding, ...]
) -> dict[CovariateName, Any]:
    """Convert quantities to their fitted units, and categorical columns to indicator columns."""
    pairs: list[tuple[CovariateName, Any]] = []
    for name, unit, levels in encodings or map(ColumnEncoding, columns):
        if levels is None:
            pairs.append(
                (
                    name,
                    convert_unit(
                        columns[name], format_covariate_label(name), unit, "the fit's column"
                    ),
                )
            )
        else:
            pairs += _make_indicators(columns[name], name, levels)
    return _require_unique_names(pairs)


def _read_levels(column: Any) -> tuple[Any, ...] | None:
    """Return the levels that occur in a pandas, polars or pyarrow categorical column."""
    if not str(get_column_type(column)).lower().startswith(("categor", "enum", "dictionary")):
        return None
    return tuple(_factorize_levels(column)[1])


def _factorize_levels(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's code, which is -1 for a null, and the JSON-serializable levels."""
    import pandas as pd

    is_pandas = isinstance(get_column_type(column), pd.CategoricalDtype)
    values = pd.Categorical(column if is_pandas else np.ravel(np.asarray(column)))
    values = values.remove_unused_categories()
    levels = [x if isinstance(x, Real) else str(x) for x in values.categories.tolist()]
    return values.codes.reshape(np.shape(column)), levels


def _make_indicators(
    column: Any, name: CovariateName, levels: tuple[Any, ...]
) -> list[tuple[CovariateName, Any]]:
    """Return a named 0/1 column for each of ``levels`` but the first. Null rows are NaN."""
    codes, column_levels = _factorize_levels(column)
    level_indices = {level: index for index, level in enumerate(levels)}
    if unknown_levels := [level for level in column_levels if level not in level_indices]:
        raise ValueError(
            f"{format_covariate_label(name)} has the level {unknown_levels[0]!r}, but the fit "
            f"has only {list(levels)}. Give one of those."
        )
    if len(levels) > MAX_COVARIATES:
        raise ValueError(
            f"{format_covariate_label(name)} has {len(levels):,} levels, and the limit is "
            f"{MAX_COVARIATES:,}. Merge levels, or give the column as numbers."
        )
    row_codes = np.array([*(level_indices[level] for level in column_levels), np.nan])[codes]
    return [
        (f"{name}={level}", np.where(np.isnan(row_codes), np.nan, row_codes == index))
        for index, level in enumerate(levels[1:], start=1)
    ]


def find_varying_columns(
    values: Float[np.ndarray, "n p"], tolerance: float = _MAX_RELATIVE_ROUNDING
) -> Bool[np.ndarray, " p"]:
    """Return whether each column's range exceeds ``tolerance`` times its magnitude."""
    return np.ptp(values, axis=0) > tolerance * np.abs(values).max(axis=0)


def _read_column(column: Any, name: CovariateName, row_count: int) -> Float[np.ndarray, " n"]:
    values = np.broadcast_to(
        to_column(column, format_covariate_label(name), row_count, allow_scalar=True), row_count
    )
    is_finite = np.isfinite(values)
    # After conversion to float64, float32 rounding error would count as variation.
    if np.asarray(column).dtype == np.float32 and is_finite.any():
        tolerance = 2 * float(np.finfo(np.float32).eps)
        if not find_varying_columns(values[is_finite], tolerance):
            return np.where(is_finite, values[is_finite][0], values)
    return values


def read_covariates(
    columns: Mapping[CovariateName, Any], row_count: int, encodings: tuple[ColumnEncoding, ...] = ()
) -> Covariates:
    """Return the design matrix of ``columns``, after applying ``encodings``."""
    columns = encode_columns(columns, encodings)
    if not 0 < len(columns) <= MAX_COVARIATES:
        raise ValueError(
            f"covariates has {len(columns):,} columns. Give from 1 to {MAX_COVARIATES:,}, with a "
            "row for each time."
        )
    values = [_read_column(column, name, row_count) for name, column in columns.items()]
    return Covariates(np.column_stack(values), tuple(columns), encodings)


def select_covariate_columns(
    table: Any, names: tuple[CovariateName, ...]
) -> dict[CovariateName, Any]:
    """Return the columns ``names`` of a table of prediction covariates, ignoring any others."""
    columns = read_named_columns(table)
    was_fitted_with_array = names == tuple(range(len(names)))
    if was_fitted_with_array and len(columns) != len(names):
        raise ValueError(
            f"covariates has {len(columns)} column(s), but the fit's array had {len(names)}. "
            f"Give an array of shape (new times, {len(names)})."
        )
    is_unlabeled = was_fitted_with_array or (len(names) == 1 and list(columns) == [0])
    if is_unlabeled and set(columns) != set(names):
        return dict(zip(names, columns.values(), strict=True))
    if missing := [name for name in names if name not in columns]:
        raise ValueError(
            f"covariates lacks {', '.join(map(repr, missing))}; it has "
            f"{', '.join(map(repr, columns))}. Columns are matched to the fit's by name."
        )
    return {name: columns[name] for name in names}
