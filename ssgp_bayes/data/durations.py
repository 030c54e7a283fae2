"""Parsing of durations from strings, timedeltas and astropy quantities."""

import datetime
import re
from typing import Any

import numpy as np

from ssgp_bayes.data.units import is_time_quantity

DAY = np.timedelta64(1, "D")
# pandas has no years, months or "weeks", and its parser overflows beyond 292 years.
_DAYS_PER_UNIT = {"year": 365.25, "month": 365.25 / 12, "week": 7.0}
_COUNT_AND_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(year|month|week|day)s?\s*", re.IGNORECASE)
_MAX_PANDAS_DAYS = 100_000
# pandas joins the digits around a comma or a hyphen, and reads the ISO month in "P1M" as a minute.
_MISREAD_BY_PANDAS = re.compile(r"\d\s*[,-]\s*\d|^P[^T]*M")


class Duration(float):
    """A number of days that was given with a unit, and so is invalid for unitless times."""


def is_duration(value: Any) -> bool:
    """Return whether ``value`` is a string, a timedelta or a scalar quantity with a time unit."""
    return isinstance(value, str | datetime.timedelta | np.timedelta64) or (
        is_time_quantity(value) and not np.ndim(value)
    )


def split_duration(value: Any) -> tuple[float, str] | None:
    """Return the count and the unit of text such as ``"12 months"``, or ``None``."""
    match = _COUNT_AND_UNIT.fullmatch(value) if isinstance(value, str) else None
    return (float(match[1]), match[2].lower()) if match else None


def read_duration(value: Any, name: str) -> Duration:
    """Return a duration in days. A year is 365.25 days, and a month is a twelfth of that."""
    if is_time_quantity(value):
        return Duration(value.unit.to("d", float(value.value)))
    match split_duration(value):
        case (count, unit) if unit != "day" or count > _MAX_PANDAS_DAYS:
            return Duration(count * _DAYS_PER_UNIT.get(unit, 1.0))
    import pandas as pd

    try:
        if isinstance(value, str) and not any(map(str.isalpha, value)) and ":" not in value:
            raise ValueError("it has no unit")  # pandas would parse it as nanoseconds.
        if isinstance(value, str) and _MISREAD_BY_PANDAS.search(value):
            raise ValueError("it is ambiguous")
        return Duration(pd.Timedelta(value) / DAY)
    except ValueError as error:
        raise ValueError(
            f"{name} is {value!r}, which is not a duration ({error}). Give a number, or one "
            'count with a unit and no comma, such as "365.25 days", "12 months" or "1 year".'
        ) from None
