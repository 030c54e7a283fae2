"""The default forecasting kernel, whose terms ``fit`` chooses from the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ssgp_bayes.data.times import Times
from ssgp_bayes.kernels.base import (
    Composite,
    Covariance,
    Kernel,
    Points,
    ScaleStatus,
    Sum,
    TemporalKernel,
)
from ssgp_bayes.kernels.brownian import brownian_kernel
from ssgp_bayes.kernels.fields import setting
from ssgp_bayes.kernels.linear import linear_kernel
from ssgp_bayes.kernels.matern import matern12_kernel, matern32_kernel
from ssgp_bayes.kernels.parameters import PERIOD, is_prior, read_parameter

MAX_SEASON_COUNT = 6
_UNFITTED_MESSAGE = (
    "structural_kernel takes its terms and priors from the data, so it works only in sb.fit and "
    "sb.prior_predictive. Elsewhere, use the fitted posterior.kernel."
)


class Structural(TemporalKernel):
    """A placeholder, which ``expand_structural_kernel`` replaces with its terms."""

    periods: tuple[float, ...] | None = setting()

    def covariance(self, x: Points, y: Points) -> Covariance:
        raise ValueError(_UNFITTED_MESSAGE)

    def bind_to_time_axis(self, prefix: str, times: Times) -> Kernel:
        raise ValueError(_UNFITTED_MESSAGE)

    def with_numeric_parameters(self, prefix: str) -> Kernel:
        raise ValueError(_UNFITTED_MESSAGE)

    @property
    def scale_status(self) -> ScaleStatus:
        return "prior"


def structural_kernel(periods: Sequence[Any] | None = None) -> Kernel:
    """A trend, seasons and short-term variation, with priors that shrink what the data do not need.

    :func:`fit` replaces it with a sum of the components ``"trend"``, one for each season, and
    ``"short_term"``. ``posterior.kernel`` shows them, and ``posterior.plan`` gives the reason for
    each period. The trend is the sum of a line (``slope``), a random walk (``level``) and a
    Matérn-3/2 term (``curve``). Each season has up to six harmonics, which drift.

    Args:
        periods: The seasons' periods, as numbers or durations, or an empty list for none. If it
            is omitted, dates get each of a day, a week and a year that their frequency and span
            resolve, and numeric times get the significant peaks of the periodogram.

    Example:
        >>> passengers = sb.datasets.airline()
        >>> fitted = sb.fit(sb.structural_kernel(), passengers.index, passengers, transform="log")
        >>> fitted.components()["component"].values.tolist()
        ['trend', 'yearly', 'short_term', 'mean']
    """
    if periods is None:
        return Structural()
    is_list = isinstance(periods, list | tuple) or np.ndim(periods)
    entries = list(periods) if is_list else [periods]
    if any(entry is None or is_prior(entry) for entry in entries):
        raise TypeError(
            "periods holds None or a prior, but its entries are numbers or durations. To infer a "
            'period, give fit a prior by path, as in priors={"season.period": ...}.'
        )
    values = tuple(read_parameter(x, PERIOD, f"periods[{i}]") for i, x in enumerate(entries))
    if not len(set(values)) == len(values) <= MAX_SEASON_COUNT:
        raise ValueError(
            f"periods is {periods!r}. Give at most {MAX_SEASON_COUNT} distinct periods."
        )
    return Structural(periods=values)


def find_structural_kernel(kernel: Kernel) -> Structural | None:
    """Return the placeholder in ``kernel``, if there is one."""
    leaves = [leaf for _, leaf in kernel.iter_leaves() if isinstance(leaf, Structural)]
    if len(leaves) > 1:
        raise ValueError("kernel has structural_kernel twice. Give one, with all of the periods.")
    return leaves[0] if leaves else None


def expand_structural_kernel(kernel: Kernel, seasons: Sequence[Kernel]) -> Kernel:
    """Replace the placeholder in ``kernel`` with a trend, ``seasons`` and a short-term kernel.

    In a sum, the trend has the placeholder's position and the other terms come last, so that the
    paths of the user's own terms do not change.
    """
    level, curve = brownian_kernel(name="level"), matern32_kernel(name="curve")
    trend = Sum((linear_kernel(name="slope"), level, curve), name="trend")
    other_terms = *seasons, matern12_kernel(name="short_term")
    if isinstance(kernel, Structural):
        return Sum((trend, *other_terms))
    if not isinstance(kernel, Composite):
        return kernel
    if type(kernel) is Sum and any(isinstance(term, Structural) for term in kernel.terms):
        terms = [trend if isinstance(term, Structural) else term for term in kernel.terms]
        return kernel.replace(terms=(*terms, *other_terms))
    return kernel.replace(terms=tuple(expand_structural_kernel(x, seasons) for x in kernel.terms))
