"""Value and gradient on many ragged series, against tinygp's ``vmap`` and celerite2's loop.

A model returns the value and the gradient at ``(variance, length_scale, noise)``, each of which is
one number, or one for each series.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import CASES
from benchmarks.timing import LIBRARY_NAME, Benchmark, Job

_MIN_POINTS, _MAX_POINTS = 20, 2_000
_CASE = CASES["Matérn-3/2"]
# celerite2 compiles once for each length, so the lengths are drawn from this many.
_DISTINCT_LENGTHS = 40
_SPACINGS = {"uniform": np.linspace, "log-uniform": np.geomspace}

Panel = list[tuple[np.ndarray, np.ndarray]]
Model = Callable[[Any], Any]


def make_panel(spacing: str, count: int) -> Panel:
    rng = np.random.default_rng(0)
    choices = np.round(_SPACINGS[spacing](_MIN_POINTS, _MAX_POINTS, _DISTINCT_LENGTHS)).astype(int)
    times = [np.cumsum(rng.exponential(0.1, n)) for n in rng.choice(choices, count)]
    return [(t, np.sin(t) + 0.3 * rng.standard_normal(len(t))) for t in times]


def build_ssgp_bayes_model(panel: Panel) -> Model:
    import ssgp_bayes as sb

    t, y = map(np.concatenate, zip(*panel, strict=True))
    labels = np.arange(len(panel)).repeat([len(times) for times, _ in panel])

    def log_prob(theta: Any) -> Any:
        kernel = sb.matern32_kernel(theta[0], theta[1])
        return sb.GaussianProcess(kernel, t, theta[2], series=labels).log_prob(y)

    return jax.jit(jax.value_and_grad(log_prob))


def build_tinygp_model(panel: Panel) -> Model:
    """Pad each series with zeros of negligible precision, as tinygp has no missing values."""
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    padding_variance, longest = 1e16, max(len(t) for t, _ in panel)
    t = np.stack([np.pad(t, (0, longest - len(t)), "edge") for t, _ in panel])
    y = np.stack([np.pad(y, (0, longest - len(y))) for _, y in panel])
    is_valid = np.stack([np.arange(longest) < len(t) for t, _ in panel])

    def evaluate_series(theta: Any, t: Any, y: Any, is_valid: Any) -> Any:
        kernel = quasisep.Matern32(scale=theta[1], sigma=jnp.sqrt(theta[0]))
        diag = jnp.where(is_valid, theta[2] ** 2, padding_variance)
        value = GaussianProcess(kernel, t, diag=diag, assume_sorted=True).log_probability(y)
        return value + 0.5 * jnp.log(2 * jnp.pi * padding_variance) * jnp.sum(~is_valid)

    def log_prob(theta: Any) -> Any:
        return jax.vmap(evaluate_series, (1 if theta.ndim > 1 else None, 0, 0, 0))(
            theta, t, y, is_valid
        ).sum()

    return jax.jit(jax.value_and_grad(log_prob))


def build_celerite2_model(panel: Panel) -> Model:
    """Compile one loop per series length, with no padding. A Python loop would be slower."""
    lengths = np.array([len(t) for t, _ in panel])
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    data = [jnp.asarray(np.stack([panel[i] for i in indices], axis=1)) for indices in groups]

    def value_and_gradient(theta: Any) -> Any:
        thetas = np.broadcast_to(np.asarray(theta).T, (len(panel), len(theta)))
        parts = [
            _map_celerite_gradient(thetas[indices], x)
            for indices, x in zip(groups, data, strict=True)
        ]
        values, gradients = map(np.concatenate, zip(*parts, strict=True))
        by_series = gradients[np.argsort(np.concatenate(groups))].T
        return values.sum(), by_series if theta.ndim > 1 else by_series.sum(axis=1)

    return value_and_gradient


@jax.jit
def _map_celerite_gradient(thetas: Any, data: Any) -> Any:
    evaluate = jax.value_and_grad(_CASE.models["celerite2"])
    return jax.lax.map(lambda arguments: evaluate(*arguments), (thetas, *data))


def iter_benchmarks() -> Iterator[Benchmark]:
    for spacing, count, shared in [
        ("uniform", 100, True),
        ("uniform", 1_000, True),
        ("log-uniform", 1_000, False),
    ]:
        points = sum(len(t) for t, _ in make_panel(spacing, count))
        model = f"Matérn-3/2, {count:,} series, {'shared' if shared else 'per-series'} parameters"
        job = Job("panel gradient", model, points, "irregular")
        builders = {
            LIBRARY_NAME: build_ssgp_bayes_model,
            "celerite2": build_celerite2_model,
            "tinygp": build_tinygp_model,
        }
        yield Benchmark(
            job,
            {
                name: partial(_prepare_gradient, build, spacing, count, shared)
                for name, build in builders.items()
            },
        )


def _prepare_gradient(
    build: Callable[[Panel], Model], spacing: str, count: int, shared: bool
) -> Callable[[], Any]:
    theta = np.array(_CASE.theta)
    per_series = theta[:, None] * np.random.default_rng(1).uniform(0.7, 1.4, (len(theta), count))
    return partial(build(make_panel(spacing, count)), jnp.asarray(theta if shared else per_series))
