"""Grids with one panel for each of several series or outputs."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ssgp_bayes.plots.axes import LITERAL_TEXT_OPTIONS, create_panels


def create_panel_grid(
    panel_count: int, column_count: int, caption: str
) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(panel_count / column_count)
    size = 4.5 + 3.5 * column_count, 0.6 + 2.1 * row_count
    figure, axes = create_panels(
        None, panel_count, nrows=row_count, ncols=column_count, figsize=size
    )
    for unused in axes[panel_count:]:
        unused.remove()
    add_caption(figure, caption)
    return figure, axes[:panel_count]


def share_time_axis(axes: list[Axes], column_count: int) -> None:
    """Give ``axes`` one time axis, which only the lowest panel of each column labels."""
    for ax in axes[1:]:
        ax.sharex(axes[0])
    axes[0].autoscale_view()
    for ax in axes[:-column_count]:
        ax.tick_params(labelbottom=False)
        ax.xaxis.offsetText.set_visible(False)
        ax.set_xlabel("")


def add_caption(figure: Figure, caption: str) -> None:
    if caption:
        figure.supxlabel(caption, fontsize="small", color="0.35", **LITERAL_TEXT_OPTIONS)
