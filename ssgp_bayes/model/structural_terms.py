"""Choose the seasons and the priors of ``structural_kernel`` for a dataset."""

import math
from typing import NamedTuple

import numpy as np
from numpyro.distributions import Distribution, LogNormal

from ssgp_bayes.data.durations import Duration
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import format_value
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.kernels.seasonal import Seasonal
from ssgp_bayes.kernels.structural import expand_structural_kernel, find_structural_kernel
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.period_detection import SIGNIFICANCE_LEVEL, detect_periods
from ssgp_bayes.model.statistics import DataScales, DataStatistics, measure_difference_scale
from ssgp_bayes.model.working_response import remove_covariate_effects

_CALENDAR_SEASONS = {1.0: "daily", 7.0: "weekly", 365.25: "yearly"}
_MIN_CYCLE_COUNT, _MAX_HARMONIC_COUNT = 1.5, 6
# Months and quarters differ in length by less than this fraction.
_SPACING_TOLERANCE = 0.04


class StructuralTerms(NamedTuple):
    """A kernel whose placeholder is expanded, and the reason for each choice of a season."""

    kernel: Kernel
    notes: tuple[str, ...] = ()
    seasons: tuple[Seasonal, ...] | None = None
    """It is ``None`` if the kernel had no placeholder."""

    @classmethod
    def from_kernel(cls, kernel: Kernel, dataset: Dataset) -> StructuralTerms:
        if (placeholder := find_structural_kernel(kernel)) is None:
            return cls(kernel)
        placeholder.check_inputs("", dataset.times.dimension_count)
        scales = DataStatistics(dataset, None, is_link_scale=False).overall
        if placeholder.periods is not None:
            reasons = dict.fromkeys(placeholder.periods, "it was given")
            rejections = [] if reasons else ["No season, because periods is empty."]
        elif dataset.times.dates is not None:
            reasons, rejections = _select_calendar_periods(scales)
        else:
            reasons, rejections = _select_detected_periods(dataset, scales)
        seasons, notes = [], []
        for index, (period, reason) in enumerate(reasons.items(), start=1):
            name = "season" if len(reasons) == 1 else f"season{index}"
            if isinstance(period, Duration) or dataset.times.dates is not None:
                name = _CALENDAR_SEASONS.get(period, name)
            count = _count_harmonics(_to_time_unit(period, dataset), scales)
            if not count:
                raise ValueError(
                    f"periods has {format_value(period)}, which is less than two time steps of "
                    f"{scales.spacing:g}{' days' * (dataset.times.dates is not None)}. Give a "
                    'longer period. On dates, give its unit, as in "12 months".'
                )
            seasons.append(Seasonal(period=period, harmonic_count=count, name=name))
            notes.append(
                f"Season {name!r} has the period {format_value(period)} and {count} harmonic(s), "
                f"because {reason}."
            )
        return cls(expand_structural_kernel(kernel, seasons), (*notes, *rejections), tuple(seasons))

    def make_priors(self, kernel: Kernel, statistics: DataStatistics) -> dict[str, Distribution]:
        """Return the prior of each structural parameter that ``kernel`` omits.

        Each is log-normal around a multiple of a scale of the data. The multiples and the widths
        were tuned on half of the monthly and quarterly series of the M3 competition.
        """
        if self.seasons is None:
            return {}
        scales, dataset = statistics.overall, statistics.working_dataset
        # This is midway, on a log scale, between one time step and the whole span.
        window = math.sqrt(scales.span * scales.spacing)
        medians_and_widths = {
            "slope.variance": ((1.65 * scales.spread / scales.span) ** 2, 2.0),
            "level.variance": ((0.17 * scales.spread) ** 2 / window, 2.2),
            "curve.variance": ((0.33 * scales.spread) ** 2, 2.0),
            "curve.length_scale": (0.3 * scales.span, 1.0),
            "short_term.variance": ((0.17 * scales.first_difference_scale) ** 2, 2.6),
            "short_term.length_scale": (0.45 * window, 1.2),
        }
        t, y = _get_longest_series(dataset)
        for season in self.seasons:
            period = _to_time_unit(season.period, dataset)
            scale = measure_difference_scale(t, y, 0.9 * period / 12)
            scale = min(max(scale, scales.first_difference_scale), scales.spread)
            medians_and_widths |= {
                f"{season.name}.variance": ((0.37 * scale) ** 2, 2.4),
                f"{season.name}.length_scale": (40 * period, 1.4),
                f"{season.name}.smoothness": (1.2, 0.75),
            }
        entries = get_parameter_entries(kernel)
        return {
            path: LogNormal(math.log(median), width)
            for path, (median, width) in medians_and_widths.items()
            if entries[path].value is None
        }


def _select_calendar_periods(scales: DataScales) -> tuple[dict[float, str], list[str]]:
    """Return the reason for each period, and a note for each that only the span excludes."""
    reasons: dict[float, str] = {}
    rejections = []
    for days, name in _CALENDAR_SEASONS.items():
        if not _count_harmonics(days, scales):
            continue
        cycles = f"the dates span {scales.span / days:,.1f} cycles"
        if scales.span >= _MIN_CYCLE_COUNT * days:
            reasons[Duration(days)] = f"{cycles} of {days / scales.spacing:,.0f} time steps each"
        else:
            rejections.append(f"No {name} season, because {cycles} (minimum {_MIN_CYCLE_COUNT}).")
    if not (reasons or rejections):
        rejections.append("No season, because the time step exceeds half a year.")
    return reasons, rejections


def _select_detected_periods(
    dataset: Dataset, scales: DataScales
) -> tuple[dict[float, str], list[str]]:
    if dataset.size is not None:
        dataset = dataset._replace(y=dataset.y / np.where(dataset.size > 0, dataset.size, 1.0))
    level = f"the {SIGNIFICANCE_LEVEL:.0%} level"
    reasons = {
        period: f"its periodogram peak is {contrast:,.0f} times the continuum, which is "
        f"significant at {level}"
        for period, contrast in detect_periods(*_get_longest_series(dataset), scales.spacing)
    }
    rejection = (
        f"No season, because no periodogram peak is significant at {level}. If you know a period, "
        "give periods= or dates."
    )
    return reasons, [] if reasons else [rejection]


def _get_longest_series(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted times and values of one output of one series, less the covariates' fit."""
    rows = max(dataset.get_sorted_rows_by_series(), key=len)
    if dataset.outputs:
        rows = max(dataset.outputs.group_rows(rows), key=len)
    return np.asarray(dataset.times.values)[rows], remove_covariate_effects(dataset, dataset.y)[
        rows
    ]


def _to_time_unit(period: float, dataset: Dataset) -> float:
    if isinstance(period, Duration):
        return dataset.times.convert_duration(period, "periods")
    return period


def _count_harmonics(period: float, scales: DataScales) -> int:
    """Count the harmonics up to the Nyquist frequency, or up to the limit."""
    return min(_MAX_HARMONIC_COUNT, int((1 + _SPACING_TOLERANCE) * period / scales.spacing / 2))
