"""Plot a prediction over a grid of two columns."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ssgp_bayes.plots.axes import LITERAL_TEXT_OPTIONS, create_panels, set_title


def plot_map(
    result: xr.Dataset,
    data: xr.DataArray,
    columns: Sequence[str],
    shape: tuple[int, ...],
    time_label: str,
    axes: Sequence[Axes] | None,
) -> Figure:
    """Plot the mean, with ``data`` on the same color scale, and the sd, with the data's sites."""
    figure, axes = create_panels(axes, 2, ncols=2, sharey=True, figsize=(9, 3.8))
    grid = [result[column].values.reshape(shape) for column in columns]
    x, y = (data[column] for column in columns)
    name = result.attrs["y_name"]
    for ax, statistic, colormap in zip(axes, ("mean", "sd"), ("viridis", "Greys"), strict=True):
        values = result[statistic].values.reshape(shape)
        colored = np.append(values, data) if statistic == "mean" else np.append(values, 0.0)
        norm = Normalize(np.nanmin(colored), np.nanmax(colored))
        mesh = ax.pcolormesh(*grid, values, shading="gouraud", cmap=colormap, norm=norm)
        if statistic == "mean":
            ax.scatter(x, y, s=22, c=data, cmap=colormap, norm=norm, edgecolors="white", lw=0.6)
            ax.set_ylabel(columns[1], **LITERAL_TEXT_OPTIONS)
        else:
            ax.scatter(x, y, s=6, c="C1")
        figure.colorbar(mesh, ax=ax).set_label(name, **LITERAL_TEXT_OPTIONS)
        ax.set_xlabel(columns[0], **LITERAL_TEXT_OPTIONS)
        set_title(ax, f"Posterior {statistic} at {time_label}")
    return figure
