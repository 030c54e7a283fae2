"""The further columns of each row that kernels read by name, as one array of numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ssgp_bayes.data.arrays import is_traced, raise_if_any_row, to_column
from ssgp_bayes.data.covariates import read_named_columns
from ssgp_bayes.data.labels import Labels, read_labels
from ssgp_bayes.data.units import require_no_unit

OUTPUT_COLUMN = "output"
"""The column of the outputs' labels. If it is present, it is the first."""


class Inputs(NamedTuple):
    """A table of numbers, in which a column of labels holds their codes."""

    values: Float[np.ndarray, "n columns"]
    names: tuple[str, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    """The labels of each column by code, or ``None`` for a column of numbers."""
    further_rows: Float[np.ndarray, "m columns"] | None = None
    """The rows of a joint draw, whose sites and labels need states as the data's do."""

    @property
    def output_labels(self) -> tuple[str, ...]:
        return (self.names[0] == OUTPUT_COLUMN and self.levels[0]) or ()

    @property
    def table_names(self) -> tuple[str, ...]:
        """The columns that come from the argument ``inputs``."""
        return self.names[bool(self.output_labels) :]

    def take(self, rows: Any) -> Inputs:
        return self._replace(values=self.values[rows])

    def decode_column(self, name: str) -> np.ndarray:
        """Return the numbers or the labels of the column ``name``."""
        column, levels = self.values[:, index := self.names.index(name)], self.levels[index]
        return column if levels is None else np.array(levels)[column.astype(int)]


def read_inputs(
    table: Any,
    names: Sequence[str],
    outputs: Labels | None,
    row_count: int,
    fitted: Inputs | None = None,
) -> Inputs | None:
    """Read the columns ``names`` of ``table``, and take ``"output"`` from ``outputs``.

    A single value applies to every row. With ``fitted``, a known label keeps its code.
    """
    has_outputs = outputs is not None and OUTPUT_COLUMN in names
    table_names = [name for name in names if not (has_outputs and name == OUTPUT_COLUMN)]
    if table is not None and not table_names:
        raise ValueError("inputs was given, but no kernel reads it. Give a kernel columns=.")
    if not names:
        return None
    columns = {} if table is None else read_input_columns(table)
    if missing := [name for name in table_names if name not in columns]:
        remedy = "output=" if missing[0] == OUTPUT_COLUMN else "inputs=, a table with that column"
        found = f"; inputs has {', '.join(map(repr, columns))}" if columns else ""
        raise ValueError(f"The model reads the column {missing[0]!r}{found}. Give {remedy}.")
    entries: dict[str, tuple[np.ndarray, tuple[str, ...] | None]] = {}
    if outputs is not None and has_outputs:
        entries[OUTPUT_COLUMN] = outputs.codes.astype(float), tuple(map(str, outputs.names))
    for name in table_names:
        entries[name] = _read_column(columns[name], name, row_count, fitted)
    values, levels = zip(*entries.values(), strict=True)
    return Inputs(np.column_stack(values), tuple(entries), levels)


def read_input_columns(table: Any) -> dict[str, Any]:
    """Return the columns of the argument ``inputs`` by name."""
    return {str(name): column for name, column in read_named_columns(table).items()}


def _read_column(
    column: Any, name: str, row_count: int, fitted: Inputs | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    label = f"inputs[{name!r}]"
    if is_traced(column):
        raise TypeError(f"{label} is traced, but it determines the state's size. Pass a constant.")
    require_no_unit(column, label, "in one unit for the fit and its predictions")
    known = fitted.levels[fitted.names.index(name)] if fitted else None
    if known is None and np.asarray(column).dtype.kind in "biuf":
        values = np.broadcast_to(to_column(column, label, row_count, allow_scalar=True), row_count)
        raise_if_any_row(~np.isfinite(values), f"{label} is not finite", "Give every row a number.")
        return values, None
    labels = read_labels(column if np.ndim(column) else [column] * row_count, label, row_count)
    if known is None and labels.names.dtype.kind in "biuf":
        return np.asarray(labels.names, float)[labels.codes], None
    if fitted and known is None:
        raise ValueError(f"{label} holds labels, but in the fit it held numbers. Give numbers.")
    levels = {x: i for i, x in enumerate(dict.fromkeys([*(known or ()), *map(str, labels.names)]))}
    return np.array([levels[str(x)] for x in labels.names], float)[labels.codes], tuple(levels)
