"""Plot a power spectrum, with the periodogram and the lines."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ssgp_bayes.plots.axes import LITERAL_TEXT_OPTIONS, create_panels
from ssgp_bayes.plots.bands import place_legend

_MAX_DECADES = 8


def plot_power_spectrum(
    result: xr.Dataset, periodogram: np.ndarray | None, ax: Axes | None
) -> Figure:
    """Plot the total and, if there are several, each component that has a density."""
    figure, (ax,) = create_panels(None if ax is None else [ax], 1, figsize=(8, 4.4))
    frequency, handles = result["frequency"].values, {}
    if periodogram is not None:
        (handles["periodogram"],) = ax.plot(frequency, periodogram, color="0.7", linewidth=0.6)
    total, *names = result["component"].values[
        (result["median"] > 0).any("frequency")
    ].tolist() or [None]
    for index, name in enumerate([total, *names] if len(names) > 1 else names):
        band, color = result.sel(component=name), "0.1" if name == total else f"C{index}"
        (handles[name],) = ax.plot(frequency, band["median"], color=color, linewidth=1.2)
        for ends in zip(*(np.atleast_2d(band[x]) for x in ("lower", "upper")), strict=True):
            ax.fill_between(frequency, *ends, color=color, alpha=0.2, linewidth=0)
    for line in result["line_frequency"].values:
        if frequency.min() <= line <= frequency.max():
            handles["spectral line"] = ax.axvline(line, color="C3", linewidth=0.8, linestyle=":")
    ax.set(xscale="log", yscale="log")
    ax.margins(x=0)
    bottom, top = ax.get_ylim()
    ax.set_ylim(max(bottom, top / 10**_MAX_DECADES), top)
    unit = result.attrs["time_unit"].replace("days", "day")
    ax.set_xlabel(f"frequency (cycles per {unit or 'unit of time'})", **LITERAL_TEXT_OPTIONS)
    ax.set_ylabel(f"power spectral density of {result.attrs['y_name']}", **LITERAL_TEXT_OPTIONS)
    ax.spines[["top", "right"]].set_visible(False)
    for text in place_legend(ax, list(handles.values()), list(handles)).get_texts():
        text.set(**LITERAL_TEXT_OPTIONS)
    return figure
