"""The device that runs a computation, which ``jax.default_device`` sets for each thread."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


def get_default_device() -> Any:
    """Return this thread's ``jax.default_device``: a device, a platform's name or ``None``."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def get_platform() -> str:
    """Return the platform that runs this thread's computations, such as ``"cpu"`` or ``"gpu"``."""
    device = get_default_device()
    return getattr(device, "platform", device) or jax.default_backend()


def count_devices() -> int:
    """Return the number of devices of ``get_platform``, in all processes."""
    return jax.device_count(get_platform())


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads inherit the calling thread's default device."""
    device = get_default_device()
    # The context is never exited, since its state ends with the thread.
    return ThreadPoolExecutor(
        thread_count, "ssgp_bayes", lambda: jax.default_device(device).__enter__()
    )
