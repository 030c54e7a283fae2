"""Simulation-based calibration of ``fit``: ``python -m benchmarks.calibration``.

Parameters are drawn from the priors, and data from the parameters by dense NumPy. If the posterior
is correct, each true value's rank among the draws is uniform.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import ssgp_bayes as sb
from benchmarks.tables import print_table

HEADER = ["Model", "Points", "Minimum p", "In the 99% band", "Warned", "Multimodal", "Seconds"]
_THINNED_DRAW_COUNT = 199
_MEAN_SD = 2.0


class Design(NamedTuple):
    kernel: Any
    covariance: Callable[..., np.ndarray]
    """A function of the absolute lags, followed by the kernel's parameters in order."""
    priors: dict[str, tuple[float, float]]
    """The median and log-scale sd of each log-normal prior. The noise is last."""
    point_count: int


def compute_matern12(lag: np.ndarray, variance: float, length_scale: float) -> np.ndarray:
    return variance * np.exp(-lag / length_scale)


def compute_matern32(lag: np.ndarray, variance: float, length_scale: float) -> np.ndarray:
    return variance * (1 + 3**0.5 * lag / length_scale) * np.exp(-(3**0.5) * lag / length_scale)


_SINGLE_TERM_PRIORS = {"variance": (1.0, 1.0), "length_scale": (2.0, 0.8), "noise": (0.3, 0.7)}
DESIGNS = {
    "Matérn-3/2, short": Design(sb.matern32_kernel(), compute_matern32, _SINGLE_TERM_PRIORS, 30),
    "Matérn-3/2": Design(sb.matern32_kernel(), compute_matern32, _SINGLE_TERM_PRIORS, 200),
    "Matérn-3/2 + Matérn-1/2": Design(
        sb.matern32_kernel(name="slow") + sb.matern12_kernel(name="quick"),
        lambda lag, *x: compute_matern32(lag, *x[:2]) + compute_matern12(lag, *x[2:]),
        {
            "slow.variance": (1.0, 1.0),
            "slow.length_scale": (5.0, 0.8),
            "quick.variance": (0.3, 1.0),
            "quick.length_scale": (1.0, 0.8),
            "noise": (0.2, 0.7),
        },
        100,
    ),
    "cosine × Matérn-1/2": Design(
        sb.cosine_kernel(name="cycle") * sb.matern12_kernel(name="envelope"),
        lambda lag, a, period, b: np.cos(2 * np.pi * lag / period) * compute_matern12(lag, a, b),
        {
            "cycle.variance": (1.0, 0.7),
            "cycle.period": (2.0, 0.8),
            "envelope.length_scale": (15.0, 0.7),
            "noise": (0.6, 0.5),
        },
        40,
    ),
}


def simulate_data(design: Design, seed: int) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    rng = np.random.default_rng([design.point_count, seed])
    t = rng.uniform(0, 30, design.point_count)
    truth = {path: rng.lognormal(np.log(x), sd) for path, (x, sd) in design.priors.items()}
    *parameters, noise = truth.values()
    truth["mean"] = rng.normal(0, _MEAN_SD)
    covariance = design.covariance(abs(t[:, None] - t), *parameters) + noise**2 * np.eye(len(t))
    return t, truth["mean"] + np.linalg.cholesky(covariance) @ rng.standard_normal(len(t)), truth


def compute_min_tail_probability(ranks: np.ndarray) -> np.ndarray:
    """Return the minimum binomial tail probability along the ECDF of the last axis."""
    edges, count = np.arange(1, _THINNED_DRAW_COUNT + 1), ranks.shape[-1]
    below = np.stack([(ranks < edge).sum(axis=-1) for edge in edges], axis=-1)
    distribution = stats.binom(count, edges / (_THINNED_DRAW_COUNT + 1))
    return np.minimum(distribution.cdf(below), distribution.sf(below - 1)).min(axis=-1)


def iter_rows(designs: dict[str, Design], simulations: int) -> Iterator[list[str]]:
    # The band is simultaneous along the ECDF, as in Säilynoja, Bürkner and Vehtari (2022).
    uniform = compute_min_tail_probability(
        np.random.default_rng(0).integers(_THINNED_DRAW_COUNT + 1, size=(10_000, simulations))
    )
    for name, design in designs.items():
        priors = {path: dist.LogNormal(np.log(x), sd) for path, (x, sd) in design.priors.items()}
        priors["mean"] = dist.Normal(0.0, _MEAN_SD)
        ranks, warning_count, multimodal_count, start = [], 0, 0, time.perf_counter()
        for seed in range(simulations):
            t, y, truth = simulate_data(design, seed)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", sb.ConvergenceWarning)
                result = sb.fit(design.kernel, t, y, priors=priors, seed=seed, progress=False)
            warning_count += any(each.category is sb.ConvergenceWarning for each in caught)
            multimodal_count += "mode" in result.groups["sample_stats"]
            draws = {path: result.groups["posterior"][path].values.ravel() for path in truth}
            indices = np.linspace(0, len(draws["mean"]) - 1, _THINNED_DRAW_COUNT).astype(int)
            ranks.append([np.sum(draws[path][indices] < truth[path]) for path in truth])
        p = (uniform[:, None] <= compute_min_tail_probability(np.array(ranks).T)).mean(axis=0)
        inside, seconds = f"{np.sum(p >= 0.01)} of {len(p)}", time.perf_counter() - start
        cells = (
            design.point_count,
            f"{p.min():.3f}",
            inside,
            warning_count,
            multimodal_count,
            round(seconds),
        )
        yield [name, *map(str, cells)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--only", default="", help="part of a model's name")
    options = parser.parse_args()
    designs = {name: design for name, design in DESIGNS.items() if options.only in name}
    print_table(
        f"{options.simulations} simulations each:", HEADER, iter_rows(designs, options.simulations)
    )


if __name__ == "__main__":
    main()
