"""Value and gradient with derivative outputs, averages, lags and sites.

Run ``python -m benchmarks.coordinates``. Rows with no peer show how the cost grows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.timing import LIBRARY_NAME, Benchmark, Job, run_benchmarks

THETA = np.array([1.3, 4.0, 0.4, 1.0, -0.6, 0.3, 0.5, 0.2, -2.0])
"""An amplitude, a length scale, the noise, three loadings and three derivative loadings."""


def make_rows(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the times, values, outputs and integration times."""
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.uniform(0.5, 1.5, count))
    return t, rng.normal(size=count), np.arange(count) % 3, rng.uniform(0.1, 0.45, count)


def prepare_ssgp_bayes(feature: str, count: int) -> Callable[[], Any]:
    import ssgp_bayes as sb

    t, y, output, widths = make_rows(count)

    def compute(theta: Any, y: Any) -> Any:
        variance, length_scale, noise = theta[0] ** 2, theta[1], theta[2]
        kernel, times = sb.matern32_kernel(variance, length_scale), t
        options: dict[str, Any] = {"integration_time": widths}
        if feature == "derivatives":
            loadings = (dict(enumerate(theta[start : start + 3])) for start in (3, 6))
            kernel = sb.multi_output_kernel(sb.sho_kernel(variance, length_scale, 2.0), *loadings)
            options = {"output": output}
        elif feature == "lag":
            options = {"output": output, "lag": {1: 5 * theta[3]}}
        elif feature == "sites":
            kernel *= sb.matern32_kernel(1.0, 3 * theta[3], columns="x")
            times, options = np.repeat(t[::10], 10), {"inputs": {"x": np.arange(count) % 10}}
        return sb.GaussianProcess(kernel, times, noise, **options).log_prob(y)

    return partial(jax.jit(jax.value_and_grad(compute)), THETA, jax.numpy.asarray(y))


def prepare_spleaf(count: int) -> Callable[[], Any]:
    from spleaf import cov, term

    t, y, output, _ = make_rows(count)
    indices = [np.flatnonzero(output == index) for index in range(3)]
    # spleaf's Matérn kernels lose precision over this many length scales.
    inner = term.SHOKernel(*THETA[:2], 2.0)
    process = term.MultiSeriesKernel(inner, indices, THETA[3:6].copy(), THETA[6:].copy())
    covariance = cov.Cov(t, noise=term.Jitter(THETA[2]), process=process)
    names = ["process.sig", "process.P0", "noise.sig"]
    names += [f"process.{name}_{index}" for name in ("alpha", "beta") for index in range(3)]

    def compute() -> Any:
        covariance.set_param(THETA, names)
        return covariance.loglike(y), covariance.loglike_grad(names)[1]

    return compute


def prepare_smolgp(count: int) -> Callable[[], Any]:
    import smolgp

    jax.config.update("jax_enable_x64", True)
    t, y, _, widths = map(jax.numpy.asarray, make_rows(count))

    def compute(theta: Any, y: Any) -> Any:
        kernel = smolgp.kernels.IntegratedMatern32(scale=theta[1], sigma=theta[0])
        return smolgp.GaussianProcess(kernel, (t, widths), noise=theta[2] ** 2).log_probability(y)

    return partial(jax.jit(jax.value_and_grad(compute)), THETA, y)


def list_benchmarks() -> Iterator[Benchmark]:
    peers = {"derivatives": {"spleaf": prepare_spleaf}, "averages": {"smolgp": prepare_smolgp}}
    for feature in ("derivatives", "averages", "lag", "sites"):
        for count in (1_000, 10_000, 100_000):
            calls = {name: partial(x, count) for name, x in peers.get(feature, {}).items()}
            calls = {LIBRARY_NAME: partial(prepare_ssgp_bayes, feature, count)} | calls
            yield Benchmark(Job("value and gradient", feature, count, "irregular"), calls)


if __name__ == "__main__":
    print("| Feature | Rows | ms | Peak MB | Peer | Speedup |\n|---|--:|--:|--:|---|--:|")
    for job, _, seconds, peak_bytes, peer, peer_seconds in run_benchmarks(list_benchmarks()):
        assert seconds is not None
        speedup = f"{peer_seconds / seconds:.1f}" if peer_seconds else ""
        cells = job.model, f"{job.point_count:,}", f"{1e3 * seconds:.3g}", f"{peak_bytes / 1e6:.0f}"
        print(f"| {' | '.join([*cells, peer, speedup])} |", flush=True)
