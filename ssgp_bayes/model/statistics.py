"""The scales of the data, overall and for each series and output. Default priors use them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ssgp_bayes.data.arrays import FloatArray, take_rows
from ssgp_bayes.data.frequency import count_months
from ssgp_bayes.data.times import Times
from ssgp_bayes.kernels.parameters import Parameter, is_prior
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.working_response import compute_working_response, remove_covariate_effects

# The spread on a log or logit scale of odds or rates that usually stay within a factor of 20.
_LINK_SCALE_SPREAD = 1.5
_MIN_ROW_COUNT = 3
# It is relative to a time step, and allows only for rounding, since any real jitter distinguishes a
# period from its aliases.
_GRID_TOLERANCE = 1e-4


class DataScales(NamedTuple):
    """Robust measures of one group of rows.

    Attributes:
        span: The range of the times.
        spacing: The median time step between distinct times.
        is_regular: Whether the times lie on a uniform or calendar grid, perhaps with gaps.
        center: The median of ``y``.
        spread: The standard deviation that the central 90% of ``y`` imply.
        first_difference_scale: The noise standard deviation that would explain the median
            difference between consecutive values. It is an upper bound on the true one.
        row_count: The number of observed rows.
    """

    span: float
    spacing: float
    is_regular: bool
    center: float
    spread: float
    first_difference_scale: float
    row_count: int


class DataStatistics:
    """The scales of a dataset. One without labels has one series and one output.

    Attributes:
        overall: The scales of the latent function, in the units of the first output.
        outputs: The scales of each output.
        gains: The ratio of each output's spread to the first output's.
        cells: For each series and output, the scales for the prior of its constant mean.
        working_dataset: The data minus any known mean, with every output in the first one's units.
    """

    def __init__(
        self, dataset: Dataset, known_mean: Float[np.ndarray, "*n"] | None, is_link_scale: bool
    ) -> None:
        self._has_known_mean, self._is_link_scale = known_mean is not None, is_link_scale
        dataset = dataset._replace(y=dataset.y - (0 if known_mean is None else known_mean))
        self.working_dataset = dataset
        groups, outputs = dataset.get_sorted_rows_by_series(), dataset.outputs
        cell_rows = [outputs.group_rows(rows) if outputs else [rows] for rows in groups]
        measured = self._measure_cells(cell_rows)
        fallback = _compute_median_scales([x for series in measured for x in series if x])
        self.outputs = [
            _compute_median_scales([x for x in output if x] or [fallback])
            for output in zip(*measured, strict=True)
        ]
        self.gains = np.array([scales.spread for scales in self.outputs]) / self.outputs[0].spread
        self.cells = [
            list(map(_select_mean_scales, series, self.outputs, strict=True)) for series in measured
        ]
        self.overall = self.outputs[0]
        if outputs:
            y, gains = dataset.y.copy(), self.gains[outputs.codes]
            for series_rows, series_scales in zip(cell_rows, self.cells, strict=True):
                for rows, scales in zip(series_rows, series_scales, strict=True):
                    y[rows] -= scales.center if known_mean is None else 0.0
            self.working_dataset = dataset._replace(y=y / gains, y_error=dataset.y_error / gains)
            joint = _compute_median_scales([x for x in self._measure_cells([groups])[0] if x])
            # A difference between rows of two outputs is not noise.
            ratio = min(x.first_difference_scale / x.spread for x in self.outputs)
            self.overall = joint._replace(first_difference_scale=ratio * joint.spread)

    def _measure_cells(self, cell_rows: list[list[np.ndarray]]) -> list[list[DataScales | None]]:
        """Return the scales of each group of rows, or ``None`` for an empty one."""
        dataset, residuals = self.working_dataset, None
        if dataset.covariates and not self._is_link_scale:
            y = dataset.y.copy()
            for rows in (rows for series in cell_rows for rows in series if len(rows)):
                y[rows] -= y[rows].mean()
            residuals = dataset._replace(y=remove_covariate_effects(dataset, y))

        def measure_cell(rows: np.ndarray) -> DataScales:
            scales = _measure_scales(dataset, rows, self._has_known_mean)
            if self._is_link_scale:  # Binary data and sparse counts vary little on that scale.
                median_error = float(np.median(take_rows(dataset.y_error, rows)))
                min_spread = min(_LINK_SCALE_SPREAD, median_error)
                return scales._replace(spread=max(scales.spread, min_spread))
            if residuals is not None:  # Covariates may explain most of the first differences.
                scale = _measure_scales(residuals, rows, False).first_difference_scale
                max_scale = scales.first_difference_scale
                scale = float(np.clip(scale, 1e-8 * max_scale, max_scale))
                return scales._replace(first_difference_scale=scale)
            return scales

        return [[measure_cell(x) if len(x) else None for x in series] for series in cell_rows]


def compute_statistics(
    dataset: Dataset,
    likelihood: Likelihood | None,
    constant_means: Sequence[Parameter],
    row_mean: FloatArray | None,
    is_row_mean_inferred: bool,
) -> DataStatistics:
    """Measure ``dataset`` on the scale of the link, minus the part of its mean that is known.

    Args:
        dataset: The data.
        likelihood: The likelihood with its priors, or ``None`` if it is Gaussian.
        constant_means: A number, a prior or ``None`` for each output or series, or a single one.
            It is empty if ``row_mean`` is the whole mean.
        row_mean: The values of a mean that varies by row, or ``None``.
        is_row_mean_inferred: Whether ``row_mean`` depends on sample sites.
    """
    is_link_scale = False
    if likelihood is not None and not likelihood.has_noise:
        dataset, is_link_scale = compute_working_response(dataset, likelihood), True
    if is_row_mean_inferred:
        return DataStatistics(dataset, None, is_link_scale)
    known_mean = np.asarray(0.0 if row_mean is None else row_mean)
    if any(mean is None or is_prior(mean) for mean in constant_means):
        return DataStatistics(dataset._replace(y=dataset.y - known_mean), None, is_link_scale)
    if constant_means:
        known_mean = dataset.expand_to_rows(constant_means) + known_mean
    return DataStatistics(dataset, known_mean, is_link_scale)


def _measure_scales(
    dataset: Dataset, rows: Int[np.ndarray, " rows"], has_known_mean: bool
) -> DataScales:
    """Return the scales of ``rows``, which must be observed and in time order."""
    x, y = np.asarray(dataset.times.values)[rows], dataset.y[rows]
    span = float(np.linalg.norm(np.ptp(x, axis=0))) or 1.0
    low, center, high = map(float, np.quantile(y, [0.05, 0.5, 0.95]))
    spread = (high - low) / 3.29 or (float(np.std(y)) if np.ptp(y) else 0.0)
    if has_known_mean:  # The kernel must then account for the level of the data.
        spread = math.hypot(spread, center)
    spread = spread or float(np.median(take_rows(dataset.y_error, rows))) or abs(float(y[0])) or 1.0
    is_regular = False
    if x.ndim > 1:
        spacing, difference_scale = span / len(x) ** (1 / x.shape[1]) / 2, spread / 3
    else:
        spacing = _compute_positive_median(np.diff(x)) or span
        is_regular = _is_grid(x) or _is_calendar_grid(dataset.times.take(rows))
        difference_scale = min(spread, measure_difference_scale(x, y)) or spread
    return DataScales(span, spacing, is_regular, center, spread, difference_scale, len(rows))


def measure_difference_scale(
    t: Float[np.ndarray, " n"], y: Float[np.ndarray, " n"], lag: float = 0.0
) -> float:
    """Return the noise sd that would explain the median change of ``y`` over at least ``lag``."""
    later = np.maximum(np.searchsorted(t, t + lag), np.arange(1, len(t) + 1))
    changes = y[later[later < len(t)]] - y[later < len(t)]
    # The median of |a − b| for two standard normals is 0.954.
    return _compute_positive_median(np.abs(changes)) / 0.954


def _is_grid(times: Float[np.ndarray, " n"]) -> bool:
    """Return whether every time step is a whole multiple of the median one."""
    steps = np.diff(np.unique(times))
    multiples = steps / (_compute_positive_median(steps) or 1.0)
    return bool(steps.size) and np.allclose(multiples, multiples.round(), _GRID_TOLERANCE, 0)


def _is_calendar_grid(times: Times) -> bool:
    """Return whether dates lie on a grid of months, or on one of local time."""
    if times.epoch is None:
        return False
    if (months := count_months(times.labels)) is not None:
        return _is_grid(months.astype(float))
    local = times.labels.tz_localize(None)
    return _is_grid((local.asi8 - local.asi8[0]).astype(float))


def _compute_median_scales(groups: Sequence[DataScales]) -> DataScales:
    """Return the median weighted by row count, ignoring very short groups unless all are short."""
    usable = [scales for scales in groups if scales.row_count >= _MIN_ROW_COUNT] or groups
    table = np.array(usable, dtype=float)
    median = np.quantile(table, 0.5, axis=0, weights=table[:, -1], method="inverted_cdf")
    return DataScales(*median.tolist())._replace(
        span=max(x.span for x in usable), is_regular=all(x.is_regular for x in usable)
    )


def _select_mean_scales(cell: DataScales | None, output: DataScales) -> DataScales:
    """Return the scales of one series' output, with at least the spread of that whole output."""
    if cell is None:
        return output
    spread = cell.spread if cell.row_count >= _MIN_ROW_COUNT else 0.0
    return cell._replace(spread=max(output.spread, spread))


def _compute_positive_median(values: Float[np.ndarray, " n"]) -> float:
    positive = values[values > 0]
    return float(np.median(positive)) if positive.size else 0.0
