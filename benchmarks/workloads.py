"""Default fits of real models, each in a new process: ``python -m benchmarks.workloads``.

With ``--baseline``, another checkout of this package runs each workload too.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import counts, posterior
from benchmarks.isolation import run_isolated
from benchmarks.tables import print_table

HEADER = ["Workload", "Method", "Seconds", "Minimum bulk ESS", "Baseline seconds", "Ratio"]

CATALOG_SIZE, _CATALOG_ROW_COUNT = 100, 100

# Each function takes the package, which a worker imports only once its path is set.
KERNELS: dict[str, tuple[str | int, Callable[[Any], Any]]] = {
    "Nile, Matérn-3/2": ("nile", lambda sb: sb.matern32_kernel()),
    "Nile, Matérn-5/2 + 1/2": ("nile", lambda sb: sb.matern52_kernel() + sb.matern12_kernel()),
    "Sunspots, oscillator + Matérn-1/2": (
        "sunspots",
        lambda sb: sb.sho_kernel() + sb.matern12_kernel(),
    ),
    "Log airline passengers": (
        "airline",
        lambda sb: (
            sb.matern52_kernel()
            + sb.periodic_kernel(period="365.25 days") * sb.matern32_kernel()
            + sb.matern12_kernel()
        ),
    ),
    "CO2, the README's model": (
        "co2",
        lambda sb: (
            sb.matern52_kernel() + sb.periodic_kernel(period="365.25 days") + sb.matern12_kernel()
        ),
    ),
    "Matérn-3/2, 10,000 points": (10_000, lambda sb: sb.matern32_kernel()),
    "Matérn-3/2, 1,000,000 points": (1_000_000, lambda sb: sb.matern32_kernel()),
    "Matérn-3/2, 2,000 Poisson counts": ("counts", lambda sb: sb.matern32_kernel()),
    f"Matérn-3/2, {CATALOG_SIZE} unpooled series": ("catalog", lambda sb: sb.matern32_kernel()),
}


def load_data(source: str | int) -> Iterator[Any]:
    """Yield the times and values of the dataset ``source``, or of that many simulated points."""
    import ssgp_bayes as sb

    if isinstance(source, int):
        yield from posterior.simulate_data(source)
    elif source == "counts":
        yield from counts.simulate_data()
    elif source == "catalog":
        yield from posterior.simulate_data(CATALOG_SIZE * _CATALOG_ROW_COUNT)
    else:
        series = getattr(sb.datasets, source)()
        yield series.index, np.log(series) if source == "airline" else series


def time_fit(name: str, t: Any, y: Any, method: str | None, directory: str | None) -> Iterator[Any]:
    """Yield the method, seconds and ESS of a fit, by the package in ``directory``."""
    if directory:
        sys.path.insert(0, directory)
    import ssgp_bayes as sb

    source, build_kernel = KERNELS[name]
    options: dict[str, Any] = {"method": method} if method else {}
    if source == "counts":
        options["likelihood"] = sb.poisson_likelihood()
    elif source == "catalog":
        options |= {"series": np.arange(len(y)) // _CATALOG_ROW_COUNT, "pooling": "none"}
    start = time.perf_counter()
    result = sb.fit(build_kernel(sb), t, y, progress=False, **options)
    seconds = time.perf_counter() - start
    label = result.plan.method.partition(",")[0] + (", warned" if result.plan.warning else "")
    yield label, seconds, result.summary()["ess_bulk"].min()


def iter_rows(names: list[str], method: str | None, baseline: str | None) -> Iterator[list[str]]:
    for name in names:
        data = run_isolated(load_data, KERNELS[name][0])
        label, seconds, ess = run_isolated(time_fit, name, *data, method, None)
        comparison = ["", ""]
        if baseline:
            _, baseline_seconds, _ = run_isolated(time_fit, name, *data, method, baseline)
            comparison = [f"{baseline_seconds:.1f}", f"{baseline_seconds / seconds:.1f}×"]
        yield [name, label, f"{seconds:.1f}", f"{ess:,.0f}", *comparison]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("--baseline", help="the root directory of another checkout")
    parser.add_argument("--match", default="", help="text that a workload's name must contain")
    parser.add_argument("--method", help="the method of every fit, in place of the default")
    options = parser.parse_args()
    names = [name for name in KERNELS if options.match in name]
    rows = iter_rows(names, options.method, options.baseline)
    print_table("Fits, with compilation:", HEADER, rows)


if __name__ == "__main__":
    main()
