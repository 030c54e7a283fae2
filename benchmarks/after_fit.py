"""The first calls after a default fit, in a new process: ``python -m benchmarks.after_fit``.

With ``--baseline``, another checkout of this package runs each workload too.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import workloads
from benchmarks.isolation import run_isolated
from benchmarks.tables import print_table

HEADER = ["Workload", "Call", "Seconds", "Baseline seconds", "Ratio", "Ratio of CPU time"]

CALLS: dict[str, Callable[[Any], Any]] = {
    "predict": lambda posterior: posterior.predict(),
    "diagnose": lambda posterior: posterior.diagnose(),
    "loo": lambda posterior: posterior.loo(),
    "plot": lambda posterior: posterior.plot(horizon="3650 days"),
}
# Each workload has the source of its data and its kernel, as in `workloads`, and its calls.
WORKLOADS: dict[str, tuple[str | int, Callable[[Any], Any], list[str]]] = {
    "CO2, the README's model": (*workloads.KERNELS["CO2, the README's model"], list(CALLS)),
    "Matérn-3/2, 100,000 points": (100_000, lambda sb: sb.matern32_kernel(), ["loo"]),
}

type Timings = dict[str, tuple[float, float]]


def time_calls(name: str, t: Any, y: Any, directory: str | None) -> Iterator[Timings]:
    """Yield the wall and CPU seconds of each call, by the package in ``directory``."""
    if directory:
        sys.path.insert(0, directory)
    import ssgp_bayes as sb

    _, build_kernel, calls = WORKLOADS[name]
    posterior, timings = sb.fit(build_kernel(sb), t, y, progress=False), {}
    for call in calls:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        CALLS[call](posterior)
        timings[call] = time.perf_counter() - wall_start, time.process_time() - cpu_start
    if len(calls) > 1:
        wall_times, cpu_times = zip(*timings.values(), strict=True)
        timings["all"] = sum(wall_times), sum(cpu_times)
    yield timings


def iter_rows(names: list[str], baseline: str | None) -> Iterator[list[str]]:
    for name in names:
        data = run_isolated(workloads.load_data, WORKLOADS[name][0])
        timings = run_isolated(time_calls, name, *data, None)
        baseline_timings = baseline and run_isolated(time_calls, name, *data, baseline)
        for call, (wall, cpu) in timings.items():
            comparison = ["", "", ""]
            if baseline_timings:
                baseline_wall, baseline_cpu = baseline_timings[call]
                ratios = baseline_wall / wall, baseline_cpu / cpu
                comparison = [f"{baseline_wall:.1f}", *(f"{ratio:.1f}×" for ratio in ratios)]
            yield [name, call, f"{wall:.1f}", *comparison]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.after_fit", description=__doc__)
    parser.add_argument("--baseline", help="the root directory of another checkout")
    parser.add_argument("--match", default="", help="text that a workload's name must contain")
    options = parser.parse_args()
    rows = iter_rows([name for name in WORKLOADS if options.match in name], options.baseline)
    print_table("First calls after a fit, with compilation:", HEADER, rows)


if __name__ == "__main__":
    main()
