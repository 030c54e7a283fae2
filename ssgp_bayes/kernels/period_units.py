"""Detection of a unitless period on dates that was probably not intended to be in days."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from jaxtyping import Float

from ssgp_bayes.data.times import Times
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import PERIOD
from ssgp_bayes.kernels.paths import get_parameter_entries

# The length of February minus one hour of daylight saving time, and an upper bound on the ratio of
# the longest month to that length.
_MIN_MONTH_DAYS = 28 - 1 / 24
_MAX_CALENDAR_STEP_RATIO = 1.12

_is_check_enabled = ContextVar("is_period_check_enabled", default=True)


@contextmanager
def skip_period_check() -> Iterator[None]:
    """Disable ``check_period_units`` in this context, for a model that is already fitted."""
    token = _is_check_enabled.set(False)
    try:
        yield
    finally:
        _is_check_enabled.reset(token)


def check_period_units(kernel: Kernel, times: Times) -> None:
    """Raise if a period with no unit is shorter than the sampling interval of regular dates."""
    if times.dates is None or not _is_check_enabled.get():
        return
    for path, (period, role) in get_parameter_entries(kernel).items():
        # Duration and ComputedPeriod are subclasses of float, and are exempt.
        if role != PERIOD or type(period) is not float:
            continue
        interval = _get_regular_interval(np.asarray(times.values), period)
        if interval is not None:
            raise ValueError(
                f"{path} is {period:g}, which on dates means {period:g} days, but the sampling "
                f'interval is {interval:g} days. Give the unit, as in "{period:g} months" or '
                f'"1 year". For a period below the sampling interval, give "{period:g} days".'
            )


def _get_regular_interval(days: Float[np.ndarray, " n"], period: float) -> float | None:
    """Return the median time step, if the times are regular and each step exceeds ``period``."""
    period *= 1 + 1e-6
    steps = np.abs(np.diff(days))
    if ((steps > 0) & (steps <= period)).any():  # The usual case needs no sort.
        return None
    steps = np.diff(np.unique(days))
    if len(steps) < 3 or (shortest := steps.min()) <= period:
        return None
    median = np.median(steps)
    is_grid = np.isclose(steps, median, rtol=1e-6, atol=0).mean() > 0.5
    is_calendar = (
        shortest >= _MIN_MONTH_DAYS - 1e-6 and median <= _MAX_CALENDAR_STEP_RATIO * shortest
    )
    return float(median) if is_grid or is_calendar else None
