"""The time to a posterior: 4 chains of 1,000 draws, with compilation and warm-up included."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from benchmarks.isolation import run_isolated
from benchmarks.models import CASES

HEADER = ["Data", "Library", "Seconds", "Minimum bulk ESS", "ESS per second", "Ratio"]
PRIORS = {
    "variance": dist.LogNormal(0.0, 1.5),
    "length_scale": dist.LogNormal(0.0, 1.5),
    "noise": dist.LogNormal(-1.0, 1.5),
}


def simulate_data(n: int) -> Iterator[Any]:
    import ssgp_bayes as sb

    t = np.cumsum(np.random.default_rng(0).exponential(0.1, n))
    process = sb.GaussianProcess(sb.matern32_kernel(1.3, 2.0), t, noise=0.3)
    yield t, np.asarray(process.sample(jax.random.key(0)))


def fit_ssgp_bayes(
    t: np.ndarray, y: np.ndarray, priors: Any = PRIORS, kernel: Any = None, **options: Any
) -> Iterator[Any]:
    import ssgp_bayes as sb

    start = time.perf_counter()
    posterior = sb.fit(
        kernel or sb.matern32_kernel(), t, y, mean=0.0, priors=priors, progress=False, **options
    )
    seconds = time.perf_counter() - start
    yield seconds, seconds, {name: posterior.groups["posterior"][name].values for name in priors}


def fit_celerite2(t: np.ndarray, y: np.ndarray) -> Iterator[Any]:
    import celerite2.jax  # noqa: F401

    def model() -> None:
        theta = [numpyro.sample(name, prior) for name, prior in PRIORS.items()]
        numpyro.factor("y", CASES["Matérn-3/2"].models["celerite2"](theta, t, y))

    yield from run_nuts(model, PRIORS)


def run_nuts(model: Any, names: Any) -> Iterator[Any]:
    # Without its progress bar, NumPyro would compile again for each chain.
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    start = time.perf_counter()
    mcmc = MCMC(
        NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, chain_method="sequential"
    )
    mcmc.run(jax.random.key(0))
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - start
    # The chains ran sequentially, so the peer is credited half its time.
    yield seconds, seconds / 2, {name: draws[name] for name in names}


def iter_rows() -> Iterator[list[str]]:
    for n in (1_000, 10_000):
        yield from compare_fits(
            f"{n:,} points",
            run_isolated(simulate_data, n),
            fit_ssgp_bayes,
            "celerite2, NumPyro",
            fit_celerite2,
        )


def compare_fits(
    problem: str, data: Any, fit: Any, peer_name: str, fit_peer: Any
) -> list[list[str]]:
    from arviz_stats.base import array_stats

    results = {
        "ssgp_bayes `fit`": run_isolated(fit, *data),
        peer_name: run_isolated(fit_peer, *data),
    }
    (*_, first), (*_, second) = results.values()
    for name in first:
        # Below an ESS of 225, three Monte Carlo standard errors of the peer exceed 0.2 sd.
        tolerance = max(0.2, 3 / np.sqrt(array_stats.ess(second[name], method="mean")))
        if abs(first[name].mean() - second[name].mean()) > tolerance * first[name].std():
            raise RuntimeError(f"The two posteriors of {name} disagree.")
    table, rates = [], []
    for name, (seconds, credited, draws) in results.items():
        ess = min(float(array_stats.ess(each, method="bulk")) for each in draws.values())
        rates.append(ess / credited)
        table.append([problem, name, f"{seconds:.1f}", f"{ess:,.0f}", f"{rates[-1]:.0f}"])
    return [[*cells, f"{rate / rates[-1]:.1f}×"] for cells, rate in zip(table, rates, strict=True)]
