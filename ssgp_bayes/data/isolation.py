"""Isolate a public call from the process-wide state of NumPyro and ArviZ."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

HANDLER_LOCK = threading.RLock()
"""NumPyro has one handler stack for all threads, so a thread needs this lock to run a model."""

_ARVIZ_SETTINGS = {"data.index_origin": 0, "data.sample_dims": ("chain", "draw")}
_INTERNAL_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}",)


def isolate_global_state[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap ``function`` to run under ``HANDLER_LOCK``, with ArviZ's default sample dimensions."""

    @functools.wraps(function)
    def run_isolated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        from arviz_base import rc_context

        with HANDLER_LOCK, rc_context(_ARVIZ_SETTINGS):
            return function(*args, **kwargs)

    return run_isolated


def warn_caller(message: str, category: type[Warning]) -> None:
    """Emit a warning that is attributed to the first frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=_INTERNAL_PREFIXES, stacklevel=2)
