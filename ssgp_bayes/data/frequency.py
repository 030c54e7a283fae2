"""The sampling frequency of a series, and the future times at that frequency."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ssgp_bayes.data.times import Times, read_horizon

if TYPE_CHECKING:
    import pandas as pd

_MAX_HORIZON_STEPS = 10_000_000
# A time is within the horizon up to this fraction of a step, which absorbs rounding errors and,
# for dates, the lengths of months and daylight saving time.
_NUMERIC_TOLERANCE, _DATE_TOLERANCE = 0.02, 0.125
_MIN_BUSINESS_DAY_COUNT = 10


def count_months(dates: pd.DatetimeIndex) -> np.ndarray | None:
    """Return each date's month number if all are at the same point in a month, or else ``None``."""
    local = dates.tz_localize(None)
    is_same_day = local.day.nunique() == 1 or local.is_month_end.all()
    if is_same_day and (local - local.normalize()).nunique() == 1:
        return np.asarray(12 * local.year + local.month)
    return None


def list_future_times(times: Times, horizon: Any, series_rows: np.ndarray) -> Any:
    """Return the labels of the times after the last of ``times``, up to ``horizon`` later.

    Their frequency is that of ``series_rows``, the rows of one series: its median time step, in
    calendar months, business days or local days if its dates are.
    """
    length = read_horizon(horizon, times)
    distinct, indices = np.unique(np.asarray(times.values)[series_rows], return_index=True)
    if len(distinct) < 2:
        raise ValueError("horizon needs the data's frequency, but t has one time. Give t_new.")
    step, last = float(np.median(np.diff(distinct))), float(times.values.max())
    tolerance = _NUMERIC_TOLERANCE if times.epoch is None else _DATE_TOLERANCE
    unit = "" if times.dates is None else " days"
    if not 1 - tolerance <= length / step <= _MAX_HORIZON_STEPS:
        raise ValueError(
            f"horizon is {length:g}{unit}, and the median time step is {step:g}{unit}. Give a "
            f"length of time from 1 to {_MAX_HORIZON_STEPS:,} time steps"
            + (', such as "12 months".' if unit else ".")
        )
    if times.epoch is None:
        return times.to_labels(last + step * np.arange(1, int(length / step + tolerance) + 1))
    import pandas as pd

    start = times.labels.max().as_unit("us")
    end = start + pd.Timedelta(round((length + tolerance * step) * 86_400e6), "us")
    frequency = _infer_frequency(times.labels[series_rows[indices]].as_unit("us"))
    if isinstance(frequency, pd.Timedelta):
        return pd.date_range(start, end, freq=frequency)[1:]
    # A calendar step keeps the local time of day, also across a change of daylight saving time.
    local = pd.date_range(start.tz_localize(None), end.tz_localize(None), freq=frequency)
    local = local[local > start.tz_localize(None)]
    return local.tz_localize(start.tz, np.ones(len(local), bool), nonexistent="shift_forward")


def _infer_frequency(dates: pd.DatetimeIndex) -> Any:
    """Return a calendar offset or a ``Timedelta``, for distinct and ascending ``dates``."""
    import pandas as pd

    def get_median_step(values: Any) -> Any:
        return np.quantile(np.diff(values), 0.5, method="lower")

    local = dates.tz_localize(None)
    if (months := count_months(dates)) is not None:
        count = int(get_median_step(months))
        return (
            pd.offsets.MonthEnd(count) if local.is_month_end.all() else pd.DateOffset(months=count)
        )
    if (local - local.normalize()).nunique() > 1:
        return pd.Timedelta(get_median_step(dates.asi8), "us")
    days = pd.Timedelta(get_median_step(local.asi8), "us").days
    if days == 1 and len(local) >= _MIN_BUSINESS_DAY_COUNT and local.day_of_week.max() < 5:
        return pd.offsets.BDay()
    return pd.offsets.Day(days)
