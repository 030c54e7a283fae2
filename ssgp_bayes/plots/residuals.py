"""Plot residuals against their sampling distribution under a correct model."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from ssgp_bayes.plots.axes import create_panels, draw_scatter, format_panel, get_time_values

_BIN_COUNT = 20


def plot_residuals(residuals: xr.Dataset, axes: Sequence[Axes] | None) -> Figure:
    """Plot the three panels. Each gray band is a pointwise 95% range under a correct model."""
    options = {"ncols": 3, "width_ratios": (2, 1, 1), "figsize": (11, 3)}
    figure, (innovation_ax, autocorrelation_ax, pit_ax) = create_panels(axes, 3, **options)
    if "time" not in residuals.dims:
        residuals = residuals.rename(row="time").assign_attrs(t_name="row")
    # The emissions of a dynamax model are pooled.
    innovations = residuals["innovation"].values.reshape(residuals.sizes["time"], -1)
    is_observed = ~np.isnan(innovations)
    row_count, t = is_observed.sum(), get_time_values(residuals).repeat(is_observed.sum(axis=1))
    correlations = residuals["autocorrelation"]
    if "emission" in residuals.dims:
        correlations = correlations.weighted(residuals["innovation"].count("time")).mean("emission")
    draw_scatter(innovation_ax, t, innovations[is_observed])
    format_panel(innovation_ax, residuals, "standardized innovation")
    autocorrelation_ax.vlines(residuals["lag"], 0, correlations)
    autocorrelation_ax.set(xlabel="lag, in observations", ylabel="autocorrelation")
    pit_values = residuals["loo_pit"].values.ravel()[is_observed.ravel()]
    pit_ax.hist(pit_values, _BIN_COUNT, range=(0, 1), density=True, histtype="step", lw=1.5)
    pit_ax.set(xlabel="leave-one-out PIT", ylabel="density", xlim=(0, 1))
    normal = np.array(stats.norm.interval(0.95))
    bin_counts = np.array(stats.binom.interval(0.95, row_count, 1 / _BIN_COUNT))
    ranges = normal, normal / np.sqrt(row_count), bin_counts * _BIN_COUNT / row_count
    for ax, (low, high) in zip((innovation_ax, autocorrelation_ax, pit_ax), ranges, strict=True):
        ax.axhspan(low, high, color="0.88", zorder=0)
        ax.spines[["top", "right"]].set_visible(False)
    return figure
