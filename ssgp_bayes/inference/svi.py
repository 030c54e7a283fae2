"""Stochastic variational inference with a full-rank Gaussian guide, run until it converges.

The objective is NumPyro's ``Trace_ELBO``, and the optimizer is optax's Adam. The guide is not an
autoguide: ``AutoMultivariateNormal`` has no diagonal block, and parameterizes its Cholesky factor
differently, so the learning rate and the stopping rule here would not apply to it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from numpyro.infer import Trace_ELBO

from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.inference.log_density import CompiledLogDensity, LogDensity, draw_key
from ssgp_bayes.inference.mode_components import (
    ModeComponent,
    PartitionOfUnity,
    compute_partition_penalty,
)
from ssgp_bayes.inference.optimization import Mode
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.solvers.batching import Sequential, map_batch

_PARTICLE_COUNT = 4
_WINDOW_STEPS = 200
_MAX_WINDOWS = 25
_INITIAL_LEARNING_RATE = 0.05
# The largest change in the guide's averaged parameters between two windows at convergence.
_TOLERANCE_SD = 0.1

_ADAM = optax.scale_by_adam(b2=0.99)


class SVIOptimizer:
    """An optimizer of the ELBO. The constructor starts the compilation that ``run`` needs.

    The guide is defined in coordinates in which the mode's Gaussian is a standard normal, so it
    starts at the Laplace approximation and one learning rate suits every model.
    """

    def __init__(self, log_density: CompiledLogDensity, workers: WorkerPool) -> None:
        origin, identity = np.zeros(log_density.dimension), np.eye(log_density.dense_dimension)
        log_scales = np.zeros(log_density.diagonal_dimension)
        self._zero_parameters = _GuideParameters(origin, np.zeros_like(identity), log_scales)
        self._initial_state = self._zero_parameters, _ADAM.init(self._zero_parameters)
        gaussian, keys = (origin, identity, log_scales), np.zeros((_PARTICLE_COUNT, 2), np.uint32)
        self._compile_for_partition = partial(
            log_density.compile_async, _take_step, gaussian, self._initial_state, keys, 0.0
        )
        self._compile_for_partition(None)
        self._workers = workers

    def run(self, component: ModeComponent, rng: np.random.Generator) -> tuple[Mode, int, bool]:
        """Return the fitted Gaussian, the number of steps, and whether it converged."""
        mode, take_step = component.mode, self._compile_for_partition(component.partition)
        gaussian = mode.z, mode.covariance_cholesky, mode.diagonal_scales
        self._workers.begin_stage("optimizing", _WINDOW_STEPS * _MAX_WINDOWS)
        state = self._initial_state
        averages: list[_GuideParameters] = []
        has_converged = False
        for window_count in range(1, _MAX_WINDOWS + 1):
            learning_rate = _INITIAL_LEARNING_RATE / window_count
            total = self._zero_parameters
            for _ in range(_WINDOW_STEPS):
                keys = np.stack([draw_key(rng) for _ in range(_PARTICLE_COUNT)])
                state = take_step(gaussian, state, keys, learning_rate, component.partition)
                total = jax.tree.map(np.add, total, state[0])
                self._workers.report_progress(1)
            averages.append(jax.tree.map(lambda x: x / _WINDOW_STEPS, total))
            if window_count > 2 and _compute_parameter_change(*averages[-2:]) < _TOLERANCE_SD:
                has_converged = True
                break
        final = jax.tree.map(lambda previous, last: (previous + last) / 2, *averages[-2:])
        fitted = mode._replace(
            z=mode.transform_normals(final.mean),
            covariance_cholesky=mode.covariance_cholesky @ final.build_cholesky(np),
            diagonal_scales=mode.diagonal_scales * np.exp(final.log_diagonal_scales),
        )
        return fitted, len(averages) * _WINDOW_STEPS, has_converged


class _GuideParameters(NamedTuple):
    mean: Any
    log_cholesky: Any
    """The Cholesky factor of the dense block, with the logarithm of its diagonal."""
    log_diagonal_scales: Any

    def build_cholesky(self, xp: Any) -> Any:
        return xp.tril(self.log_cholesky, -1) + xp.diag(xp.exp(xp.diag(self.log_cholesky)))

    @property
    def sd(self) -> np.ndarray:
        dense_sd = np.linalg.norm(self.build_cholesky(np), axis=1)
        return np.append(dense_sd, np.exp(self.log_diagonal_scales))


def _compute_parameter_change(previous: _GuideParameters, current: _GuideParameters) -> float:
    """Return the change in the guide's means and standard deviations, relative to the latter."""
    changes = np.abs([current.mean - previous.mean, current.sd - previous.sd]) / current.sd
    dense_block, diagonal_block = np.split(changes, [len(current.log_cholesky)], axis=1)
    # The diagonal block is large, so noise would always keep its maximum above the tolerance.
    return float(max(dense_block.max(), diagonal_block.sum() / max(diagonal_block.size, 1)))


def _take_step(
    density: LogDensity,
    gaussian: tuple[Array, Array, Array],
    state: tuple[_GuideParameters, Any],
    keys: Array,
    learning_rate: Array,
    partition: PartitionOfUnity | None,
) -> tuple[_GuideParameters, Any]:
    (center, cholesky, diagonal_scales), (parameters, adam_state) = gaussian, state

    def model() -> None:
        dense_block, diagonal_block = (
            numpyro.sample(name, dist.ImproperUniform(dist.constraints.real_vector, (), (size,)))
            for name, size in [("dense", len(cholesky)), ("diagonal", len(diagonal_scales))]
        )
        z = center + jnp.append(cholesky @ dense_block, diagonal_scales * diagonal_block)
        log_density = -density.compute_potential(z) - compute_partition_penalty(partition, z)
        numpyro.factor("posterior", log_density)

    def guide() -> None:
        current: Any = numpyro.param("guide", parameters)
        dense_mean, diagonal_mean = jnp.split(current.mean, [len(cholesky)])
        options: dict[str, Any] = {"validate_args": False}
        options_with_factor = options | {"scale_tril": current.build_cholesky(jnp)}
        numpyro.sample("dense", dist.MultivariateNormal(dense_mean, **options_with_factor))
        scales = jnp.exp(current.log_diagonal_scales)
        numpyro.sample("diagonal", dist.Normal(diagonal_mean, scales, **options).to_event(1))

    def compute_particle_gradient(key: Array) -> _GuideParameters:
        def compute_loss(parameters: _GuideParameters) -> Array:
            return Trace_ELBO().loss(wrap_key(key), {"guide": parameters}, model, guide)

        gradient = jax.grad(compute_loss)(parameters)
        # One non-finite or extreme gradient must not dominate the mean over the particles.
        is_finite = jnp.isfinite(ravel_pytree(gradient)[0]).all()
        return jax.tree.map(lambda x: jnp.where(is_finite, jnp.clip(x, -1e3, 1e3), 0.0), gradient)

    gradients = map_batch(compute_particle_gradient, keys, Sequential())
    gradient = jax.tree.map(lambda x: x.mean(axis=0), gradients)
    direction, adam_state = _ADAM.update(gradient, adam_state)
    return jax.tree.map(lambda x, step: x - learning_rate * step, parameters, direction), adam_state
