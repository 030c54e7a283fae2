"""Benchmarks of general models and of a kernel's training, against dynamax."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.models import make_data
from benchmarks.timing import LIBRARY_NAME, Benchmark, Job


class SystemSize(NamedTuple):
    state_count: int
    emission_count: int
    step_count: int

    @property
    def label(self) -> str:
        return f"{self.state_count} states, {self.emission_count} observed"


CASES = [
    SystemSize(2, 1, 1_000),
    SystemSize(2, 1, 100_000),
    SystemSize(2, 1, 1_000_000),
    SystemSize(6, 3, 10_000),
    SystemSize(14, 2, 3_000),
    SystemSize(20, 5, 2_000),
    SystemSize(50, 10, 2_000),
]
SMOOTHER_CASES = [SystemSize(2, 1, 10_000), SystemSize(4, 2, 10_000), SystemSize(6, 3, 10_000)]
LIBRARIES = [LIBRARY_NAME, "dynamax"]
_TRAINING_ROW_COUNT = 10_000


def iter_benchmarks() -> Iterator[Benchmark]:
    for case in CASES:
        job = Job("`lgssm` gradient", case.label, case.step_count, "regular")
        libraries = LIBRARIES if case.step_count < 1_000_000 else [LIBRARY_NAME]
        yield Benchmark(job, {name: partial(_prepare_gradient, case, name) for name in libraries})
    for case in SMOOTHER_CASES:
        job = Job("`lgssm_smoother`", case.label, case.step_count, "regular")
        yield Benchmark(job, {name: partial(_prepare_smoother, case, name) for name in LIBRARIES})
    for nu in (0.5, 2.5):
        job = Job("`fit_sgd` gradient", f"Matérn-{2 * nu:.0f}/2", _TRAINING_ROW_COUNT, "irregular")
        yield Benchmark(job, {name: partial(_prepare_training, nu, name) for name in LIBRARIES})


def make_problem(case: SystemSize) -> tuple[Any, np.ndarray]:
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    rng, d, m = np.random.default_rng(0), case.state_count, case.emission_count

    def sample_covariance(size: int) -> np.ndarray:
        factor = rng.normal(size=(size, size))
        return factor @ factor.T / size + np.eye(size) / 2

    params = make_lgssm_params(
        initial_mean=rng.normal(size=d),
        initial_cov=sample_covariance(d),
        dynamics_weights=0.95 * np.linalg.qr(rng.normal(size=(d, d))).Q,
        dynamics_cov=sample_covariance(d),
        emissions_weights=rng.normal(size=(m, d)),
        emissions_cov=sample_covariance(m),
    )
    return params, rng.normal(size=(case.step_count, m))


def _prepare_gradient(case: SystemSize, library: str) -> Callable[[], Any]:
    from dynamax.linear_gaussian_ssm import lgssm_filter

    import ssgp_bayes as sb

    def evaluate_dynamax(params: Any, emissions: Any) -> Any:
        return lgssm_filter(params, emissions).marginal_loglik

    def symmetrize(path: Any, gradient: Any) -> Any:
        """Return the symmetric part of a covariance's gradient, since only that is defined."""
        return (
            (gradient + gradient.T) / 2 if jax.tree_util.keystr(path).endswith("cov") else gradient
        )

    def compute_value_and_gradient(*arguments: Any) -> Any:
        model = sb.lgssm_log_likelihood if library == LIBRARY_NAME else evaluate_dynamax
        return jax.tree.map_with_path(symmetrize, jax.value_and_grad(model)(*arguments))

    return partial(jax.jit(compute_value_and_gradient), *jax.device_put(make_problem(case)))


def _prepare_smoother(case: SystemSize, library: str) -> Callable[[], Any]:
    from dynamax.linear_gaussian_ssm import lgssm_smoother

    import ssgp_bayes as sb

    smoother = sb.lgssm_smoother if library == LIBRARY_NAME else lgssm_smoother
    return partial(jax.jit(smoother), *jax.device_put(make_problem(case)))


def _prepare_training(nu: float, library: str) -> Callable[[], Any]:
    """Return the value and gradient of the loss of ``fit_sgd``, which maps over its batch."""
    from dynamax.linear_gaussian_ssm import lgssm_filter

    import ssgp_bayes as sb

    t, y = make_data(_TRAINING_ROW_COUNT)
    model = sb.GaussianProcessSSM(sb.matern_kernel(1.3, 2.0, nu=nu), t)

    def evaluate_dynamax(params: Any, emissions: Any) -> Any:
        return lgssm_filter(model.to_lgssm_params(params), emissions).marginal_loglik

    def compute_loss(params: Any, batch: Any) -> Any:
        evaluate = model.marginal_log_prob if library == LIBRARY_NAME else evaluate_dynamax
        return -jax.vmap(partial(evaluate, params))(batch).sum() / batch.size

    arguments = jax.device_put((model.initialize(noise=0.3)[0], y[None, :, None]))
    return partial(jax.jit(jax.value_and_grad(compute_loss)), *arguments)
