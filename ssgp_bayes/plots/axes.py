"""Panels, time axes and literal labels, which all the figures share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

LITERAL_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options under which matplotlib does not parse dollar signs in a name as mathematics."""

_MAX_SCATTER_POINTS, _MAX_FOREGROUND_POINTS = 20_000, 10_000
_MIN_OFFSET_TIME = 1e5
_BIN_COUNT = 1_000


def create_panels(
    existing_axes: Sequence[Axes] | None, count: int, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a new figure from ``options``, or else check that ``existing_axes`` has ``count``."""
    if existing_axes is None:
        figure, grid = plt.subplots(**options, squeeze=False, layout="constrained")
        return figure, list(grid.ravel())
    axes = list(np.ravel(np.array(existing_axes, dtype=object)))
    if len(axes) != count:
        raise ValueError(f"axes has length {len(axes)}, but this figure has {count} panel(s).")
    return axes[0].get_figure(root=True), axes


def set_title(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left", fontsize="medium", **LITERAL_TEXT_OPTIONS)


def get_time_values(result: xr.Dataset) -> np.ndarray:
    """Return the times for matplotlib: zoned dates in UTC, and durations in days."""
    index = result.indexes["time"]
    if index.dtype.kind == "m":
        return np.asarray(index / np.timedelta64(1, "D"))
    return np.asarray(index.tz_convert(None) if getattr(index, "tz", None) else index)


def format_panel(ax: Axes, result: xr.Dataset, label: str, has_x_label: bool = True) -> None:
    index = result.indexes["time"]
    zone = getattr(index, "tz", None)
    unit = f" ({zone})" if zone else " (days)" if index.dtype.kind == "m" else ""
    if index.dtype.kind == "M":
        locator = matplotlib.dates.AutoDateLocator(zone, minticks=4, maxticks=9)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, tz=zone))
    elif ax.get_xscale() == "linear":
        offset = _choose_offset(get_time_values(result))
        ax.ticklabel_format(axis="x", useOffset=offset or False, scilimits=(-5, 8))
        if offset:
            ax.xaxis.offsetText.set_visible(False)
            unit += f" − {offset:.15g}"
    if has_x_label:
        ax.set_xlabel(result.attrs["t_name"] + unit, **LITERAL_TEXT_OPTIONS)
    ax.set_ylabel(label, **LITERAL_TEXT_OPTIONS)
    ax.margins(x=0.01)
    if ax.get_yscale() == "linear":
        ax.ticklabel_format(axis="y", useOffset=False)
    ax.spines[["top", "right"]].set_visible(False)


def _choose_offset(t: np.ndarray) -> float:
    """Return a round number to subtract from large times, such as Julian dates, or else 0."""
    if t.min() < _MIN_OFFSET_TIME or np.ptp(t) > t.min() / 100:
        return 0.0
    step = 10 ** np.ceil(np.log10(max(np.ptp(t), 1.0)))
    return float(t.min() // step * step)


def draw_scatter(
    ax: Axes, t: np.ndarray, y: np.ndarray, label: str | None = None, y_error: Any = 0.0
) -> Line2D:
    """Draw the points. A long series is reduced to a random subset and each bin's extremes."""
    y_error = np.broadcast_to(y_error, y.shape)
    count = len(y)
    if count > _MAX_SCATTER_POINTS:
        bins = np.array_split(np.argsort(t, kind="stable"), _BIN_COUNT)
        extremes = [
            rows[find_extreme(y[rows])] for rows in bins for find_extreme in (np.argmin, np.argmax)
        ]
        plotted = np.union1d(
            extremes, np.random.default_rng(0).choice(count, _MAX_SCATTER_POINTS, False)
        )
        t, y, y_error = t[plotted], y[plotted], y_error[plotted]
        label = label and f"{label} ({len(plotted):,} of {count:,})"
    size = float(np.clip(75 / np.sqrt(max(len(y), 1)), 1.2, 5))
    style: dict[str, Any] = {"markersize": size, "markeredgewidth": 0, "rasterized": len(y) > 5_000}
    if y_error.any():
        bar_style = {"color": "0.5", "linewidth": size / 8, "rasterized": style["rasterized"]}
        ax.vlines(t, y - y_error, y + y_error, zorder=0.9, **bar_style)
    # The points are above the model's line, unless they are so many that they would hide it.
    zorder = 2.5 if count <= _MAX_FOREGROUND_POINTS else 1.5
    return ax.plot(t, y, ".", color="0.15", alpha=0.7, label=label, zorder=zorder, **style)[0]
