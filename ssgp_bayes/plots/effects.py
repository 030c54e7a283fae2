"""Plot the effect of an intervention."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ssgp_bayes.plots.axes import create_panels, draw_scatter, format_panel, get_time_values
from ssgp_bayes.plots.bands import draw_band, place_legend


def plot_effect(
    observed: np.ndarray,
    counterfactual: xr.Dataset,
    pointwise: xr.Dataset,
    cumulative: xr.Dataset,
    axes: Sequence[Axes] | None,
) -> Figure:
    """Plot each of the three bands in a panel, the first with the observations."""
    figure, panels = create_panels(axes, 3, nrows=3, sharex=True, figsize=(8, 6.5))
    draw_scatter(panels[0], get_time_values(counterfactual), observed, "observed")
    labels = counterfactual.attrs["y_name"], "effect", "cumulative effect"
    for ax, band, label in zip(
        panels, (counterfactual, pointwise, cumulative), labels, strict=True
    ):
        draw_band(ax, band, "mean", "counterfactual")
        format_panel(ax, band, label, has_x_label=ax is panels[-1])
    for ax in panels[1:]:
        ax.axhline(0, color="0.3", linewidth=0.8, linestyle="--")
    place_legend(panels[0])
    figure.align_ylabels()
    return figure
