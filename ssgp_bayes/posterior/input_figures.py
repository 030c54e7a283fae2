"""Figures over the columns of ``inputs``: a map at one time, and a coefficient over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ssgp_bayes.data.inputs import Inputs, read_input_columns
from ssgp_bayes.kernels.base import list_input_columns
from ssgp_bayes.kernels.columns import ColumnLinear, SpatialKernel
from ssgp_bayes.plots import bands, maps
from ssgp_bayes.posterior.intervals import Band, CiProb, Intervals
from ssgp_bayes.posterior.prediction import label_band, predict, sample_predictions
from ssgp_bayes.posterior.prediction_points import PredictionPoints, find_output_rows
from ssgp_bayes.posterior.query import PredictionOptions, PredictionQuery
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior

_MAP_SIDE_POINTS, _MAP_MARGIN, _MAP_DRAW_COUNT = 32, 0.05, 16
_COEFFICIENT_POINT_COUNT, _COEFFICIENT_DRAW_COUNT = 300, 1000


def plot_map(
    collection: SeriesCollection,
    time: Any,
    columns: Sequence[str] | None,
    options: PredictionOptions,
    axes: Sequence[Axes] | None,
) -> Figure:
    """See ``Posterior.plot_map``."""
    posterior, fitted = _select_one_panel(collection, options)
    spatial = [x.columns for _, x in posterior.kernel.iter_leaves() if isinstance(x, SpatialKernel)]
    columns = next((x for x in spatial if len(x) == 2), ()) if columns is None else columns
    numeric = [x for x, levels in zip(fitted.names, fitted.levels, strict=True) if levels is None]
    if len(set(columns) & set(numeric)) != 2 or len(columns) != 2:
        raise ValueError(f"A map needs columns=, two of the fit's columns of numbers: {numeric}.")
    sites = [fitted.decode_column(name) for name in columns]
    steps = np.linspace(-_MAP_MARGIN, 1 + _MAP_MARGIN, _MAP_SIDE_POINTS)
    grid = np.meshgrid(*(x.min() + (np.ptp(x) or 1.0) * steps for x in sites))
    inputs = _read_fixed_inputs(options) | dict(zip(columns, map(np.ravel, grid), strict=True))
    if options.covariates is not None:
        covariates = read_input_columns(options.covariates)
        repeated = {name: np.repeat(x, grid[0].size) for name, x in covariates.items()}
        options = options._replace(covariates=repeated)
    query = _build_query(posterior, [time] * grid[0].size, options._replace(inputs=inputs))
    dataset, result = posterior.dataset, predict(query, 0.95, _MAP_DRAW_COUNT)
    rows = find_output_rows(dataset, options.output)
    rows = rows[dataset.observed[rows] & (dataset.times.values[rows] == query.times.values[0])]
    y = dataset.with_transform(None).y[rows]
    # The data have other units than a rate for each unit of exposure, or a probability.
    y = y if dataset.size is None else y / np.where(dataset.size > 0, dataset.size, np.nan)[rows]
    data = xr.DataArray(
        y, {x: ("row", site[rows]) for x, site in zip(columns, sites, strict=True)}, "row"
    )
    return maps.plot_map(result, data, columns, grid[0].shape, str(time), axes)


def plot_coefficient(
    collection: SeriesCollection,
    column: str,
    t_new: Any,
    options: PredictionOptions,
    ci_prob: CiProb,
    ax: Axes | None,
) -> Figure:
    """Summarize joint draws of the function where ``column`` is 1, less those where it is 0."""
    posterior, fitted = _select_one_panel(collection, options)
    terms = [x for x in posterior.kernel.get_summands().values() if column in list_input_columns(x)]
    leaves = [leaf for term in terms for _, leaf in term.iter_leaves()]
    if not terms or any(
        column in x.input_columns and not isinstance(x, ColumnLinear) for x in leaves
    ):
        raise ValueError(
            f"column is {column!r}, but a coefficient needs a column that only linear kernels read."
        )
    # A column that no such term reads, or that the same linear kernel reads, cancels.
    needed = {x for leaf in leaves if column not in leaf.input_columns for x in leaf.input_columns}
    inputs = {x: fitted.decode_column(x)[0] for x in fitted.table_names if x not in needed}
    inputs |= _read_fixed_inputs(options)
    times = posterior.dataset.times
    if t_new is None:
        span = times.values.min(), times.values.max()
        t_new = times.to_labels(np.linspace(*span, _COEFFICIENT_POINT_COUNT))
    options = options._replace(scale="latent", needs_mean=False, needs_covariates=False)
    query = _build_query(posterior, t_new, options._replace(inputs=inputs | {column: 1.0}))
    count, labels = query.point_count, query.points.axis.labels
    options = options._replace(
        inputs=inputs | {column: np.repeat([1.0, 0.0], count)}, is_joint=True
    )
    paired = _build_query(posterior, labels[np.tile(np.arange(count), 2)], options)
    draws = np.subtract(
        *np.hsplit(sample_predictions(paired, _COEFFICIENT_DRAW_COUNT, 0).values, 2)
    )
    intervals = Intervals.from_ci_prob(ci_prob)
    band = Band.from_draws(draws, intervals.quantile_levels)
    result = label_band(query, band, intervals, [], len(draws))
    result.attrs["y_name"] += f" per unit of {column}"
    return bands.plot_fit(result, None, ax, "", "mean", None)


def _select_one_panel(
    collection: SeriesCollection, options: PredictionOptions
) -> tuple[SeriesPosterior, Inputs]:
    posterior = collection.members[0]
    fitted = posterior.dataset.times.inputs
    if not (fitted and fitted.table_names):
        raise ValueError("This figure is over the columns of inputs=, but the fit had none.")
    if collection.names is not None:
        raise ValueError("This figure is of one series. Select it with series=.")
    if posterior.dataset.outputs and options.output is None:
        raise ValueError("This figure is of one output. Select it with output=.")
    return posterior, fitted


def _read_fixed_inputs(options: PredictionOptions) -> dict[str, Any]:
    return {} if options.inputs is None else read_input_columns(options.inputs)


def _build_query(
    posterior: SeriesPosterior, t_new: Any, options: PredictionOptions
) -> PredictionQuery:
    points = PredictionPoints.from_arguments(posterior.dataset, t_new, options.coordinates)
    return PredictionQuery(posterior, points, options, t_new)
