"""A thread pool with a progress bar, which stops its tasks on Ctrl-C."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from types import TracebackType
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from ssgp_bayes.data.devices import create_thread_pool

_CHUNK_COUNT = 16


class WorkerPool:
    """Threads for compiled programs, which release the GIL.

    A task must call ``report_progress`` regularly, since that is where it is cancelled.
    """

    def __init__(self, thread_count: int, progress: bool) -> None:
        self._pool = create_thread_pool(thread_count)
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._progress_bar = tqdm(desc="compiling", disable=not progress, leave=False, unit="")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stopped.set()
        # One step on a long series may take many seconds, and Ctrl-C should not wait for it.
        self._pool.shutdown(wait=error_type is None, cancel_futures=True)
        self._progress_bar.close()

    def begin_stage(self, stage: str, total: int | None) -> None:
        """Reset the progress bar to the label ``stage``, with ``total`` units of work if known."""
        self._progress_bar.set_description(stage, refresh=False)
        self._progress_bar.total = total
        self._progress_bar.reset()

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        return list(self._pool.map(task, items))

    def map_chunked[Result](
        self, stage: str, function: Callable[[Any], Result], items: Any
    ) -> list[Result]:
        """Map a fast ``function`` over many ``items`` as one stage, with a task for each chunk."""

        def map_chunk(chunk: Any) -> list[Result]:
            results = []
            for item in chunk:
                results.append(function(item))
                self.report_progress(1)
            return results

        self.begin_stage(stage, len(items))
        chunks = self.map(map_chunk, np.array_split(items, _CHUNK_COUNT))
        return [result for chunk in chunks for result in chunk]

    def report_progress(self, completed_count: int = 0) -> None:
        """Advance the progress bar. Raise ``CancelledError`` if the pool has been shut down."""
        if self._stopped.is_set():
            raise CancelledError
        if completed_count:
            with self._lock:
                self._progress_bar.update(completed_count)
