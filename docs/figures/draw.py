"""Draw the manual's figures: ``python docs/figures/draw.py [gallery] [start] [checks]``.

Each figure of a fit is made by running the code on its page, so that the two stay consistent.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import ssgp_bayes as sb

FIGURE_DIRECTORY = Path(__file__).resolve().parent
PERIOD = 2.5
GALLERY = {
    "smoothness": {
        "Matérn-1/2": sb.matern12_kernel(),
        "Matérn-3/2": sb.matern32_kernel(),
        "Matérn-5/2": sb.matern52_kernel(),
        "RBF": sb.rbf_kernel(),
        "rational quadratic,\nalpha 0.5": sb.rational_quadratic_kernel(alpha=0.5),
    },
    "cycles": {
        "cosine": sb.cosine_kernel(period=PERIOD),
        "periodic": sb.periodic_kernel(period=PERIOD),
        "oscillator, quality 1": sb.sho_kernel(period=PERIOD, quality=1.0),
        "oscillator, quality 10": sb.sho_kernel(period=PERIOD, quality=10.0),
    },
    "trends": {
        "constant": sb.constant_kernel(),
        "linear": sb.linear_kernel(),
        "Brownian": sb.brownian_kernel(),
        "integrated Brownian": sb.integrated_brownian_kernel(),
    },
    "combinations": {
        "linear + periodic": sb.linear_kernel() + sb.periodic_kernel(period=PERIOD),
        "periodic × Matérn-3/2\nof length scale 8": (
            sb.periodic_kernel(period=PERIOD) * sb.matern32_kernel(length_scale=8.0)
        ),
        "linear × periodic": sb.linear_kernel() * sb.periodic_kernel(period=PERIOD),
    },
}


def save_figure(figure, name):
    path = FIGURE_DIRECTORY / f"{name}.png"
    figure.savefig(path, dpi=130)
    plt.close(figure)
    # Quantizing to a palette reduces the file size to about a third.
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path)


def run_page(name):
    """Execute the Python blocks of a page, and return their global variables."""
    page = (FIGURE_DIRECTORY.parent / f"{name}.md").read_text(encoding="utf-8")
    namespace = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    return namespace


def draw_kernel_gallery():
    t = np.linspace(0, 10, 401)
    normals = np.random.default_rng(3).standard_normal((len(t), 3))
    for name, kernels in GALLERY.items():
        figure, axes = plt.subplots(
            2,
            len(kernels),
            figsize=(8.5, 3.2),
            sharex=True,
            sharey="row" if name == "smoothness" else False,
            height_ratios=(1, 1.8),
            layout="constrained",
        )
        for (title, kernel), (top_ax, bottom_ax) in zip(kernels.items(), axes.T, strict=True):
            # The symmetric square root exists for a singular matrix, and maps the same normals to
            # similar draws for similar kernels.
            values, vectors = np.linalg.eigh(sb.evaluate_kernel(kernel, t))
            square_root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
            top_ax.axhline(0, color="0.8", linewidth=0.8)
            top_ax.plot(t, sb.evaluate_kernel(kernel, t, [2.0]), color="black", linewidth=1.2)
            top_ax.set_title(title, fontsize="medium")
            bottom_ax.plot(t, square_root @ normals, linewidth=1)
            bottom_ax.set_xlabel("t")
        axes[0, 0].set_ylabel("covariance")
        axes[1, 0].set_ylabel("f(t)")
        figure.align_ylabels()
        for ax in axes.flat:
            ax.spines[["top", "right"]].set_visible(False)
        save_figure(figure, name)


def draw_components():
    save_figure(run_page("start")["figure"], "components")


def draw_diagnostics():
    namespace = run_page("checks")
    save_figure(namespace["figure"], "traces")
    figure, axes = plt.subplots(
        2, 3, figsize=(9, 4.8), width_ratios=(3, 3, 2), sharey="col", layout="constrained"
    )
    titles = {"trend_only": "Trend alone", "weekly": "Trend and weekly cycle"}
    for (name, title), row in zip(titles.items(), axes, strict=True):
        namespace[name].plot_residuals(axes=row)
        row[0].set_title(title, loc="left")
    save_figure(figure, "residuals")


if __name__ == "__main__":
    commands = {
        "gallery": draw_kernel_gallery,
        "start": draw_components,
        "checks": draw_diagnostics,
    }
    for name in sys.argv[1:] or commands:
        commands[name]()
