"""Poisson counts: the time to a posterior, and a gradient of each approximation."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks import posterior
from benchmarks.isolation import run_isolated
from benchmarks.models import make_data
from benchmarks.timing import LIBRARY_NAME, Benchmark, Job

POINT_COUNT = 2_000
PRIORS = {"variance": dist.LogNormal(0.0, 1.5), "length_scale": dist.LogNormal(0.0, 1.5)}


def simulate_data() -> Iterator[Any]:
    import ssgp_bayes as sb

    rng = np.random.default_rng(0)
    t = np.cumsum(rng.exponential(0.1, POINT_COUNT))
    f = sb.GaussianProcess(sb.matern32_kernel(1.3, 2.0), t).sample(jax.random.key(0))
    yield t, rng.poisson(np.exp(f))


def fit_ssgp_bayes(t: np.ndarray, y: np.ndarray) -> Iterator[Any]:
    import ssgp_bayes as sb

    yield from posterior.fit_ssgp_bayes(t, y, PRIORS, likelihood=sb.poisson_likelihood())


def fit_tinygp(t: np.ndarray, y: np.ndarray) -> Iterator[Any]:
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    def model() -> None:
        variance, scale = (numpyro.sample(name, prior) for name, prior in PRIORS.items())
        process = GaussianProcess(
            quasisep.Matern32(scale, jnp.sqrt(variance)), t, diag=1e-8, assume_sorted=True
        )
        normals = numpyro.sample("normals", dist.Normal().expand([len(t)]))
        numpyro.sample("y", dist.Poisson(jnp.exp(process.solver.dot_triangular(normals))), obs=y)

    yield from posterior.run_nuts(model, PRIORS)


def measure_rows() -> list[list[str]]:
    return posterior.compare_fits(
        f"{POINT_COUNT:,} counts",
        run_isolated(simulate_data),
        fit_ssgp_bayes,
        "tinygp, NumPyro",
        fit_tinygp,
    )


def iter_benchmarks(sizes: Iterable[int]) -> Iterator[Benchmark]:
    for approximation, n in itertools.product(("laplace", "expectation_propagation"), sizes):
        job = Job(
            f"gradient, {approximation.replace('_', ' ')}", "Matérn-3/2, Poisson", n, "irregular"
        )
        yield Benchmark(job, {LIBRARY_NAME: partial(_prepare_gradient, approximation, n)})


def _prepare_gradient(approximation: str, n: int) -> Callable[[], Any]:
    import ssgp_bayes as sb
    from ssgp_bayes.latent.pseudo_observations import LikelihoodData
    from ssgp_bayes.solvers.kalman import KalmanSolver
    from ssgp_bayes.solvers.problem import Problem, Rows

    compute_log_evidence = import_module(f"ssgp_bayes.latent.{approximation}").compute_log_evidence

    def evaluate(theta: Any, t: Any, y: Any) -> Any:
        zero = jnp.zeros(())
        problem = Problem(sb.matern32_kernel(*theta), zero, Rows(t, zero, zero))
        return compute_log_evidence(
            KalmanSolver(),
            problem,
            LikelihoodData.from_problem(sb.poisson_likelihood(), problem, y, None),
        )

    t, signal = make_data(n)
    y = np.random.default_rng(0).poisson(np.exp(signal)).astype(float)
    return partial(
        jax.jit(jax.value_and_grad(evaluate)), *jax.device_put((np.array([1.3, 2.0]), t, y))
    )
