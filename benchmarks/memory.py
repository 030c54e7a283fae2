"""Memory over many fits of varying length in one process: ``python -m benchmarks.memory``."""

import gc
import time
import warnings
from collections.abc import Iterator

import numpy as np
import psutil

import ssgp_bayes as sb
from benchmarks.tables import print_table

FIT_COUNT, _REPORT_INTERVAL = 200, 25
MIN_POINTS, MAX_POINTS = 30, 3000


def iter_rows() -> Iterator[list[str]]:
    rng, start = np.random.default_rng(0), time.perf_counter()
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    for count in range(1, FIT_COUNT + 1):
        t = rng.uniform(0, 50, int(MIN_POINTS * (MAX_POINTS / MIN_POINTS) ** rng.random()))
        y = np.sin(t) + 0.3 * rng.standard_normal(len(t))
        sb.fit(sb.matern32_kernel(), t, y, progress=False).summary()
        if count % _REPORT_INTERVAL == 0:
            gc.collect()
            resident = psutil.Process().memory_info().rss
            yield [str(count), f"{resident / 1e9:.2f} GB", f"{time.perf_counter() - start:.0f}"]


if __name__ == "__main__":
    title = f"Default fits of {MIN_POINTS} to {MAX_POINTS:,} points:"
    print_table(title, ["Fits", "Resident memory", "Seconds"], iter_rows())
