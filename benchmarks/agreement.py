"""The default fit against a long NUTS run, on varied models: ``python -m benchmarks.agreement``."""

import argparse
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ssgp_bayes as sb
from benchmarks import workloads
from benchmarks.tables import print_table

HEADER = ["Model", "Method", "Seconds", "Worst mean, in sd", "Ratio of sds", "Reference ESS"]
_REFERENCE_DRAW_COUNT = 4000


def iter_problems() -> Iterator[tuple[str, Any, Any, Any, dict[str, Any]]]:
    """Yield the name, kernel, times, values and further arguments of each fit."""
    for name, (source, build_kernel) in workloads.KERNELS.items():
        if isinstance(source, str):
            yield name, build_kernel(sb), *next(workloads.load_data(source)), {}
    rng = np.random.default_rng(1)
    t, index = np.sort(rng.uniform(0, 60, 120)), np.arange(120)
    noise, slow, cycle = rng.standard_normal(120), np.sin(t / 6), np.sin(2 * np.pi * t / 3.7)
    y, rough, smooth = slow + 0.3 * noise, sb.matern12_kernel(), sb.matern52_kernel()

    def compute_pulse(t: Any) -> Any:
        center = numpyro.sample("center", dist.Uniform(0.0, 60.0))
        return numpyro.sample("depth", dist.HalfNormal(3.0)) * jnp.exp(-((t - center) ** 2))

    yield "White noise, Matérn-5/2", smooth, t, noise, {}
    yield "White noise, sum of two", smooth + rough, t, noise, {}
    yield "Five points", smooth, t[::24], y[::24], {}
    yield "Nearly no noise", smooth, t, slow + 1e-4 * noise, {}
    yield "Three equal terms", rough + rough + rough, t, y, {}
    yield "Two scales, one term", sb.matern32_kernel(), t, y + 0.35 * cycle, {}
    yield "Random walk and trend", sb.brownian_kernel() + sb.linear_kernel(), t, noise.cumsum(), {}
    yield "Smooth trend", sb.integrated_brownian_kernel() + rough, t, y + t / 20, {}
    yield "RBF", sb.rbf_kernel(), t, y, {}
    yield "Rational quadratic", sb.rational_quadratic_kernel(), t[::2], y[::2], {}
    yield "Cosine with a free period", sb.cosine_kernel() + rough, t, y + cycle, {}
    yield "Faint cosine", sb.cosine_kernel(), t, noise + 0.55 * cycle, {}
    nights = np.arange(50) + rng.uniform(-0.01, 0.01, 50)
    flux = np.sin(2 * np.pi * nights / 3.1) + 0.3 * noise[:50]
    yield "Aliases", sb.cosine_kernel(period=dist.LogUniform(0.5, 20.0)), nights, flux, {}
    yield "Two oscillators", sb.sho_kernel() + sb.sho_kernel(), t, y + cycle, {}
    yield "Covariates", smooth, t, y + index % 3, {"covariates": {"x": index % 3, "u": cycle}}
    yield "Three outputs", smooth, t, slow * (1 + index % 3) + 0.3 * noise, {"output": index % 3}
    yield "Complete pooling", smooth + rough, t, y, {"series": index % 4, "pooling": "complete"}
    yield "Mean function", smooth, t, y + 2 * np.exp(-((t - 41) ** 2)), {"mean": compute_pulse}
    heavy_tails = {"variance": dist.HalfCauchy(1.0), "length_scale": dist.HalfCauchy(5.0)}
    yield "Cauchy priors", smooth, t[:25], y[:25], {"priors": heavy_tails}
    t = np.cumsum(rng.exponential(0.1, 20_000))
    y = np.sin(t / 3) * np.cos(t / 7.3) + 0.3 * rng.standard_normal(len(t))
    yield "20,000 points, one term unneeded", smooth + rough, t, y, {}


def get_varying_draws(posterior: sb.Posterior) -> np.ndarray:
    """Return a column for each scalar of the posterior that is not constant."""
    variables = posterior.groups["posterior"].data_vars.values()
    draws = np.hstack([x.values.reshape(x.shape[0] * x.shape[1], -1) for x in variables])
    return draws[:, np.ptp(draws, axis=0) > 0]


def iter_rows(match: str) -> Iterator[list[str]]:
    for name, kernel, t, y, options in iter_problems():
        if match not in name:
            continue
        start = time.perf_counter()
        result = sb.fit(kernel, t, y, progress=False, **options)
        seconds = time.perf_counter() - start
        reference = sb.fit(
            kernel, t, y, progress=False, method="nuts", draws=_REFERENCE_DRAW_COUNT, **options
        )
        actual, expected = map(get_varying_draws, (result, reference))
        is_positive = (actual > 0).all(axis=0) & (expected > 0).all(axis=0)
        for draws in (actual, expected):
            draws[:, is_positive] = np.log(draws[:, is_positive])
        shifts = abs(actual.mean(axis=0) - expected.mean(axis=0)) / expected.std(axis=0)
        ratios = actual.std(axis=0) / expected.std(axis=0)
        yield [
            name,
            result.plan.method.partition(",")[0] + (", warned" if result.plan.warning else ""),
            f"{seconds:.1f}",
            f"{shifts.max():.2f}",
            f"{ratios.min():.2f} to {ratios.max():.2f}",
            f"{reference.summary()['ess_bulk'].min():,.0f}"
            + (", warned" if reference.plan.warning else ""),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--match", default="", help="text that a model's name must contain")
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    print_table("The default fit against NUTS:", HEADER, iter_rows(parser.parse_args().match))
