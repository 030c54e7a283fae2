"""The columns that go with new times, checked against the data of the fit."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ssgp_bayes.data.arrays import FloatArray, check_same_index, get_index, is_default_index
from ssgp_bayes.data.covariates import (
    format_covariate_label,
    read_covariates,
    select_covariate_columns,
)
from ssgp_bayes.data.times import Times, read_times
from ssgp_bayes.data.units import convert_unit
from ssgp_bayes.distributions.validation import read_y_error
from ssgp_bayes.model.dataset import Dataset


def read_future_covariates(
    dataset: Dataset, table: Any, t_new: Any, times: Times
) -> Float[np.ndarray, "n covariates"]:
    """Return the design matrix at ``times``, which is the user's ``t_new`` on the fit's axis."""
    fitted, row_count = dataset.covariates, len(times.values)
    assert fitted is not None
    columns = select_covariate_columns(
        table, tuple(encoding.name for encoding in fitted.encodings) or fitted.names
    )
    check_future_index(
        dataset, t_new, times, **{format_covariate_label(k): x for k, x in columns.items()}
    )
    new = read_covariates(columns, row_count, fitted.encodings)
    new.require_finite(np.ones(row_count, dtype=bool), "Every new time needs a value.")
    return new.values


def read_future_y_error(dataset: Dataset, y_error: Any, t_new: Any, times: Times) -> FloatArray:
    """Return the standard deviations at ``times``, in the unit of the fit's ``y``."""
    check_future_index(dataset, t_new, times, y_error=y_error)
    return read_y_error(convert_unit(y_error, "y_error", dataset.y_unit, "y"), len(times.values))


def check_future_index(dataset: Dataset, t_new: Any, times: Times, /, **columns: Any) -> None:
    """Raise if the columns' indexes disagree, or are times other than ``times``."""
    check_same_index(t=t_new, **columns)
    if get_index(t_new) is not None:
        return
    for name, column in columns.items():
        index = get_index(column)
        if index is None or len(index) != len(times.values):
            continue
        if _differs_from_times(index, times, dataset.is_indexed_by_time):
            raise ValueError(
                f"{name} and t_new have different indexes: the index of {name} holds other times, "
                "so it is unclear which rows belong together. Align them, or use "
                ".reset_index(drop=True) to match them by position."
            )
        return  # The other columns have the same index.


def _differs_from_times(index: Any, times: Times, is_indexed_by_time: bool) -> bool:
    """Return whether ``index`` holds times, and they are not ``times``."""
    if times.dates is None:
        is_time = is_indexed_by_time and index.dtype.kind in "iuf" and not is_default_index(index)
        return is_time and not np.allclose(index, times.values, rtol=1e-14, atol=0)
    if index.inferred_type not in ("datetime64", "date", "period", "timedelta64"):
        return False
    dates = read_times(index, "the index").dates
    assert dates is not None
    return dates.dtype.kind != times.dates.dtype.kind or not (dates == times.dates).all()
