"""Run each library in a process of its own, under limits on time and memory."""

import multiprocessing
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

MAX_MEMORY_BYTES = 4.5e9
_TIMEOUT_SECONDS = 7200


class WorkerError(Exception):
    """A worker crashed, or exceeded its timeout or memory limit."""


class Worker:
    """Runs a generator in another process, up to one ``yield`` per call of ``advance``."""

    def __init__(self, generator: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(child_pipe, generator, arguments)
        )
        self._process.start()
        self._has_started = False

    def start(self, timeout: float) -> None:
        """Run up to the first ``yield``, after which the generator can receive messages."""
        if not self._has_started:
            self.advance(timeout)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def advance(self, timeout: float, message: Any = None) -> Any:
        self._has_started = True
        self._pipe.send(message)
        deadline, process = time.monotonic() + timeout, psutil.Process(self._process.pid)
        while not self._pipe.poll(0.2):
            if not self._process.is_alive():
                raise WorkerError("crashed")
            if time.monotonic() > deadline or process.memory_info().rss > MAX_MEMORY_BYTES:
                self.close()
                timed_out = time.monotonic() > deadline
                raise WorkerError(
                    f"over {timeout:.0f} s" if timed_out else f"over {MAX_MEMORY_BYTES / 1e9} GB"
                )
        result = self._pipe.recv()
        if isinstance(result, WorkerError):
            self.close()
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def run_isolated(generator: Callable[..., Iterator[Any]], *arguments: Any) -> Any:
    """Run ``generator`` in a new process, and return the first value that it yields."""
    worker = Worker(generator, *arguments)
    try:
        return worker.advance(_TIMEOUT_SECONDS)
    finally:
        worker.close()


def get_peak_memory() -> float:
    """Return the peak resident memory of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _serve_requests(
    pipe: Connection, generator: Callable[..., Iterator[Any]], arguments: tuple
) -> None:
    results = generator(*arguments)
    while True:
        message = pipe.recv()
        try:
            pipe.send(results.send(message))
        except Exception as error:
            if "out of memory" in str(error).lower():
                pipe.send(WorkerError("out of memory"))
                continue
            traceback.print_exc()
            pipe.send(WorkerError("error"))
