"""The sequential and the parallel filter on JAX's default device.

Run it alone with ``python -m benchmarks.accelerator``.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import ssgp_bayes as sb
from benchmarks.models import make_data
from benchmarks.predictions import make_new_times
from benchmarks.tables import print_table

HEADER = [
    "Kernel",
    "Points",
    "Gradient, kalman",
    "Gradient, parallel",
    "Prediction, kalman",
    "Prediction, parallel",
    "Largest difference",
    "Memory, parallel",
]
SIZES = (30, 100, 1_000, 10_000, 100_000, 1_000_000)


def _build_seasonal_kernel(order: int, variance: Any, scale: Any) -> Any:
    return sb.matern12_kernel(variance, scale) * sb.periodic_kernel(1.0, 1.0, 3.0, order=order)


KERNELS = {
    "Matérn-3/2 (2 states)": sb.matern32_kernel,
    "Matérn-1/2 × 6 harmonics (13 states)": partial(_build_seasonal_kernel, 6),
    "Matérn-1/2 × 24 harmonics (49 states)": partial(_build_seasonal_kernel, 24),
}

_THETA = (1.3, 2.0, 0.3)
# On a GPU the sequential filter would take minutes on more points.
_MAX_SEQUENTIAL_POINTS = 100_000
_MIN_TIMED_SECONDS = 0.5


def iter_rows() -> Iterator[list[str]]:
    for name in KERNELS:
        for n in SIZES:
            yield measure_row(name, n)


def measure_row(name: str, n: int) -> list[str]:
    """Return the table row of the kernel ``name`` on ``n`` points, with times in milliseconds."""
    arguments = jax.device_put((np.array(_THETA), *make_data(n)))
    solvers = ("kalman", "parallel") if n <= _MAX_SEQUENTIAL_POINTS else ("parallel",)
    cells, differences, memory = [], [], 0
    for task in (_compute_gradient, _compute_prediction):
        programs = [
            jax.jit(partial(task, KERNELS[name], x)).lower(*arguments).compile() for x in solvers
        ]
        outputs, seconds = zip(*(_time_program(each, arguments) for each in programs), strict=True)
        cells += [""] * (2 - len(solvers)) + [f"{1e3 * each:,.2f}" for each in seconds]
        memory = max(memory, programs[-1].memory_analysis().temp_size_in_bytes)
        if len(outputs) == 2:
            differences += [abs(a - b).max() / abs(a).max() for a, b in zip(*outputs, strict=True)]
    difference = f"{np.max(differences):.0e}" if differences else ""
    return [name, f"{n:,}", *cells, difference, f"{memory / 1e6:,.1f} MB"]


def _build_process(kernel: Callable[..., Any], solver: str, theta: Any, t: Any) -> Any:
    return sb.GaussianProcess(kernel(*theta[:2]), t, theta[2], solver=solver)


def _compute_gradient(kernel: Callable[..., Any], solver: str, theta: Any, t: Any, y: Any) -> Any:
    return jax.value_and_grad(lambda x: _build_process(kernel, solver, x, t).log_prob(y))(theta)


def _compute_prediction(kernel: Callable[..., Any], solver: str, theta: Any, t: Any, y: Any) -> Any:
    return _build_process(kernel, solver, theta, t).predict(y, make_new_times(t))


def _time_program(program: Callable[..., Any], arguments: Any) -> tuple[Any, float]:
    output, seconds = jax.device_get(program(*arguments)), []
    while sum(seconds) < _MIN_TIMED_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        seconds.append(time.perf_counter() - start)
    return output, statistics.median(seconds)


if __name__ == "__main__":
    device = jax.devices()[0].device_kind
    print_table(f"JAX {jax.__version__} on {device}, in milliseconds:", HEADER, iter_rows())
