"""Categorical row labels, such as the series or the output that each row belongs to."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ssgp_bayes.data.arrays import is_traced, raise_if_any_row

if TYPE_CHECKING:
    import pandas as pd

# The pandas inferred types that round-trip through an ArviZ coordinate and a netCDF file.
_SUPPORTED_LABEL_TYPES = ("string", "integer", "floating", "boolean", "datetime64")
_MAX_DISPLAYED_LABELS = 8


class Labels(NamedTuple):
    """A factorized column of labels."""

    codes: Int[np.ndarray, " n"]
    """The index in ``names`` of each row's label."""
    names: pd.Index
    """The unique labels in order of first appearance. ``names.name`` is the argument's name."""

    def group_rows(self, rows: Int[np.ndarray, " rows"] | None = None) -> list[np.ndarray]:
        """Split ``rows`` (by default, all rows) into one array per label, preserving order."""
        rows = np.arange(len(self.codes)) if rows is None else rows
        counts = np.bincount(self.codes[rows], minlength=len(self.names))
        return np.split(rows[np.argsort(self.codes[rows], kind="stable")], counts.cumsum()[:-1])

    def take(self, rows: Int[np.ndarray, " rows"]) -> Labels:
        """Return the labels of ``rows``. ``names`` keeps the labels that have no row left."""
        return self._replace(codes=self.codes[rows])

    def get_code(self, label: Any) -> int:
        """Return the index of ``label`` in ``names``, or raise ``ValueError`` if it is absent."""
        key = normalize_label(label)
        (code,) = self.names.get_indexer([key] if np.ndim(key) == 0 else [None])
        if code < 0:
            raise ValueError(
                f"{label!r} is not one of the labels of {self.names.name}, which are "
                f"{format_labels(self.names.tolist())}. Give one of those."
            )
        return int(code)


def normalize_label(label: Any) -> Any:
    """Return a label that netCDF can store: a tuple as a string, and a date as a timestamp."""
    if isinstance(label, tuple):
        return str(tuple(map(_normalize_tuple_entry, label)))
    if type(label) is datetime.date:
        import pandas as pd

        return pd.Timestamp(label)
    return label


def _normalize_tuple_entry(entry: Any) -> Any:
    if isinstance(entry, datetime.date | np.datetime64):
        import pandas as pd

        return str(pd.Timestamp(entry))
    return entry.item() if isinstance(entry, np.generic) else entry


def format_entry_site(path: str, label: Any) -> str:
    """Return the site name of the entry of ``path`` for ``label``."""
    return f"{path}[{label}]"


def format_labels(labels: list[Any]) -> str:
    """Return a comma-separated list of ``labels``, truncated to ``_MAX_DISPLAYED_LABELS``."""
    omitted_count = len(labels) - _MAX_DISPLAYED_LABELS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, labels[:_MAX_DISPLAYED_LABELS])) + suffix


def summarize_series_messages(
    messages: Mapping[Any, str], series_count: int, condition: str
) -> str:
    """Combine per-series ``messages`` into one that lists the series and quotes the first.

    ``condition`` completes the sentence "k of ``series_count`` series ...".
    """
    label, message = next(iter(messages.items()))
    label_list = format_labels(list(messages))
    return (
        f"{len(messages):,} of {series_count:,} series {condition}: {label_list}. "
        f"For {label!r}: {message}"
    )


def read_labels(labels: Any, name: str, row_count: int) -> Labels:
    """Validate and factorize ``labels``, which has one entry for each of ``row_count`` rows."""
    import pandas as pd

    if is_traced(labels):
        raise TypeError(
            f"{name} is traced, but its labels determine array shapes. Pass it as a constant."
        )
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], tuple):
        entries = labels if len(labels[0]) > 1 else [each[0] for each in labels]
        labels = pd.Index(entries, dtype=object, tupleize_cols=False)
    if np.shape(labels) not in [(row_count,), (row_count, 1)]:
        raise ValueError(
            f"{name} has shape {np.shape(labels)}, but t has {row_count} rows. "
            "Give one label for each row."
        )
    # The object dtype stops NumPy from casting a list of numbers and strings to strings.
    values = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None).ravel()
    codes, unique_labels = pd.factorize(values)
    is_incomplete = np.array(
        [isinstance(x, tuple) and any(map(pd.isna, x)) for x in unique_labels] + [True]
    )
    # A null has the code -1, which selects the last entry of is_incomplete.
    is_missing = is_incomplete[codes] | np.ravel(np.ma.getmask(labels))
    raise_if_any_row(is_missing, f"{name} is missing", "Give every row a label, or drop such rows.")
    normalized_codes, names = pd.Index(list(map(normalize_label, unique_labels))).factorize()
    codes, names = normalized_codes[codes], names.rename(name)
    if names.inferred_type not in _SUPPORTED_LABEL_TYPES or getattr(names, "tz", None):
        raise TypeError(
            f"{name} has labels such as {format_labels(names.tolist())}, but they must be all "
            "text, all numbers, all tuples or all dates with no time zone. Convert them with "
            ".astype(str)."
        )
    return Labels(codes, names)


def count_longest_series_rows(labels: Labels | None, row_count: int) -> int:
    """Return the most rows that share a label, or ``row_count`` if ``labels`` is ``None``."""
    return int(np.bincount(labels.codes).max(initial=0)) if labels else row_count
