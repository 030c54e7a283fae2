"""The columns of pandas, polars, pyarrow and astropy tables."""

from typing import Any


def get_column_names(table: Any) -> list[Any] | None:
    """Return the names of a table's columns, or ``None`` if ``table`` is not a table."""
    names = getattr(
        table, "column_names" if hasattr(type(table), "column_names") else "columns", None
    )
    return None if names is None else list(names)


def get_column_type(column: Any) -> Any:
    """Return the data type of a column, which pyarrow calls ``type``."""
    return getattr(column, "dtype", getattr(column, "type", None))
