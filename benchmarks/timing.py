"""Time one job in each library, after checking that the outputs agree."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.isolation import Worker, WorkerError, get_peak_memory

LIBRARY_NAME = "ssgp_bayes"

_ROUND_COUNT, _BURST_SECONDS = 12, 0.04
# Timing of a library stops after this total duration, and that of a peer also stops if it is slower
# than the fastest peer by this factor.
_MAX_TIMED_SECONDS, _MAX_PEER_SLOWDOWN = 2.0, 4.0
_TIMEOUT_SECONDS = 120
_RELATIVE_TOLERANCE = 1e-5


class Job(NamedTuple):
    name: str
    model: str
    point_count: int
    times: str


class Benchmark(NamedTuple):
    job: Job
    calls: Mapping[str, Callable[[], Callable[[], Any]]]
    """Maps each library to a function that prepares its call. The first outputs must agree."""


class Result(NamedTuple):
    job: Job
    first_seconds: float
    """The duration of the first call, including compilation."""
    later_seconds: float | None
    peak_bytes: float
    peer: str = ""
    peer_seconds: float | None = None


def run_benchmarks(benchmarks: Iterable[Benchmark]) -> Iterator[Result]:
    """Run each benchmark. ssgp_bayes gets a new process, to measure compilation and memory."""
    peers: dict[str, Worker] = {}
    try:
        for benchmark in benchmarks:
            for name in benchmark.calls.keys() - {LIBRARY_NAME}:
                if name not in peers or not peers[name].is_alive():
                    peers[name] = Worker(_serve_requests, name)
            subject = Worker(_serve_requests, LIBRARY_NAME)
            try:
                yield _time_libraries(
                    benchmark, {name: peers.get(name, subject) for name in benchmark.calls}
                )
            finally:
                subject.close()
    finally:
        for worker in peers.values():
            worker.close()


def _serve_requests(library: str) -> Iterator[Any]:
    """Reply to a function with its call's output and duration, and to ``None`` with timings."""
    import_module(library)
    jax.numpy.zeros(1).block_until_ready()
    reply = None
    while True:
        if prepare := (yield reply):
            call, start = prepare(), time.perf_counter()
            reply = jax.device_get(call()), time.perf_counter() - start
            continue
        seconds: list[float] = []
        while sum(seconds) < _BURST_SECONDS:
            start = time.perf_counter()
            jax.block_until_ready(call())
            seconds.append(time.perf_counter() - start)
        reply = seconds, get_peak_memory()


def _time_libraries(benchmark: Benchmark, workers: dict[str, Worker]) -> Result:
    outputs, timings, memory = {}, {}, {}
    for name, worker in workers.items():
        try:
            worker.start(_TIMEOUT_SECONDS)
            outputs[name] = worker.advance(_TIMEOUT_SECONDS, benchmark.calls[name])
        except WorkerError:
            if name == LIBRARY_NAME:
                raise
            continue
        if not _are_close(outputs[name][0][0], outputs[LIBRARY_NAME][0][0]):
            raise RuntimeError(f"{name} disagrees on {benchmark.job}.")
        timings[name] = []
    # Interleave the libraries, so that changes in the machine's load affect them equally.
    for _ in range(_ROUND_COUNT):
        best = min(
            (min(x, default=np.inf) for name, x in timings.items() if name != LIBRARY_NAME),
            default=0,
        )
        for name, seconds in timings.items():
            is_too_slow = (
                name != LIBRARY_NAME and min(seconds, default=0) > _MAX_PEER_SLOWDOWN * best
            )
            if sum(seconds) < _MAX_TIMED_SECONDS and not is_too_slow:
                burst, memory[name] = workers[name].advance(_TIMEOUT_SECONDS)
                seconds += burst
    medians = {name: statistics.median(seconds) for name, seconds in timings.items()}
    result = Result(
        benchmark.job, outputs[LIBRARY_NAME][1], medians.pop(LIBRARY_NAME), memory[LIBRARY_NAME]
    )
    if not medians:
        return result
    peer = min(medians, key=medians.__getitem__)
    mark = "" if _are_close(outputs[peer][0][1:], outputs[LIBRARY_NAME][0][1:]) else " †"
    return result._replace(peer=peer + mark, peer_seconds=medians[peer])


def _are_close(actual: Any, expected: Any) -> bool:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    with np.errstate(over="ignore"):
        return all(
            np.linalg.norm(a - b) <= _RELATIVE_TOLERANCE * np.linalg.norm(b) for a, b in pairs
        )
