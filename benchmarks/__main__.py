"""Print the measured tables of the docs. Run it with nothing else on the machine."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib.metadata import version

from benchmarks import counts, methods, posterior, timing, truncation
from benchmarks.process import iter_benchmarks
from benchmarks.tables import TIMING_HEADER, format_timing_rows, print_table

_LIBRARIES = ("jax", "numpyro", "celerite2", "tinygp", "smolgp", "dynamax", "gpjax")
_PARTS = ("process", "methods", "million", "posterior", "counts", "operations", "truncation")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument(
        "--match", default="", help="text that a benchmark's job or model must contain"
    )
    options = parser.parse_args()
    parts = set(options.only)

    def iter_timings() -> Iterator[timing.Result]:
        if "process" in parts:
            yield from timing.run_benchmarks(
                x for x in iter_benchmarks() if options.match in str(x.job)
            )
        if "methods" in parts:
            yield from methods.run_benchmarks(methods.FITS)
        if "million" in parts:
            yield from methods.run_benchmarks(methods.MILLION)

    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    print(f"Python {platform.python_version()}, {libraries}; {os.cpu_count()} cores")
    if parts & {"process", "methods", "million"}:
        print_table("Every feature:", TIMING_HEADER, format_timing_rows(iter_timings()))
        print("\n† The peer's value agrees with ssgp_bayes, but its gradient does not.")
    if parts & {"posterior", "counts"}:
        rows = [*posterior.iter_rows()] if "posterior" in parts else []
        rows += counts.measure_rows() if "counts" in parts else []
        print_table("The time to a posterior of Matérn-3/2:", posterior.HEADER, rows)
    if "operations" in parts:
        from benchmarks import operation_counts  # The peers' processes must not import ssgp_bayes.

        peak_flops = operation_counts.measure_peak_flops()
        title = f"One point of a gradient, where one core peaks at {peak_flops / 1e9:.0f} GFLOP/s:"
        print_table(title, operation_counts.HEADER, operation_counts.iter_rows(peak_flops))
    if "truncation" in parts:
        title = (
            f"Truncated kernels on {truncation.POINT_COUNT} points with noise {truncation.NOISE}:"
        )
        print_table(title, truncation.HEADER, truncation.iter_rows())


if __name__ == "__main__":
    main()
