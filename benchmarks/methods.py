"""Benchmarks of ``fit`` and of the methods of ``Posterior``. No peer has equivalent calls."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import posterior
from benchmarks.isolation import Worker, get_peak_memory, run_isolated
from benchmarks.timing import Job, Result

# The methods of ``Posterior`` are timed on the results of the first inference method.
FITS = {
    "laplace": (130, 11_000, 100_000, 1_000_000),
    "map": (130, 11_000, 100_000, 1_000_000),
    "svi": (130, 11_000),
    "smc": (130, 11_000, 100_000),
    "nuts": (130, 11_000, 100_000),
}
MILLION = {"smc": (1_000_000,), "nuts": (1_000_000,)}

_NEW_TIME_COUNT, _DRAW_COUNT = 1_000, 40
# Leave-one-out stores a density for each draw and point, in several passes beyond this.
_MAX_LOO_POINTS = 100_000
# A call that takes longer than this is not repeated.
_MAX_REPEAT_SECONDS = 12.0
_TIMEOUT_SECONDS = 1800


def run_benchmarks(fits: dict[str, tuple[int, ...]]) -> Iterator[Result]:
    for method, sizes in fits.items():
        for n in sizes:
            worker = Worker(_time_methods, method, *run_isolated(posterior.simulate_data, n))
            try:
                while result := worker.advance(_TIMEOUT_SECONDS):
                    yield result
            finally:
                worker.close()


def _time_methods(method: str, t: np.ndarray, y: np.ndarray) -> Iterator[Result | None]:
    """Yield the timing of ``fit`` and of each method, with the process's peak memory so far."""
    import ssgp_bayes as sb

    def time_call(name: str, call: Callable[[], Any]) -> Result:
        seconds: list[float] = []
        while len(seconds) < 2 and sum(seconds) < _MAX_REPEAT_SECONDS:
            start = time.perf_counter()
            outputs[:] = [call()]
            seconds.append(time.perf_counter() - start)
        job = Job(name, "Matérn-3/2", len(t), "irregular")
        return Result(job, seconds[0], seconds[1] if seconds[1:] else None, get_peak_memory())

    outputs: list[Any] = []
    result = time_call(
        f"`fit`, {method}",
        lambda: sb.fit(sb.matern32_kernel(), t, y, method=method, progress=False),
    )
    (fitted,) = outputs
    if method in ("smc", "nuts") and fitted.plan.warning:
        raise RuntimeError(fitted.plan.warning)
    yield result
    if method == next(iter(FITS)):
        t_new = np.linspace(t[0], t[-1], _NEW_TIME_COUNT)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "posterior.nc")
            calls = {
                "`predict`": fitted.predict,
                "`components`": lambda: fitted.components(t_new, draws=_DRAW_COUNT),
                "`sample`": lambda: fitted.sample(t_new, draws=_DRAW_COUNT),
                "`plot`": lambda: fitted.plot().savefig(io.BytesIO()),
                "`save`, `load`": lambda: (fitted.save(path), sb.load(path)),
            }
            if len(t) <= _MAX_LOO_POINTS:
                calls["`loo`"] = fitted.loo
            for name, call in calls.items():
                yield time_call(name, call)
    yield None
