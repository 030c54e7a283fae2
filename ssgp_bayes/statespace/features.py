"""Processes whose observation vectors depend on a row's further inputs."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.basis import BasisProcess
from ssgp_bayes.statespace.blocks import Block
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.model import compute_derivative_observation_vector
from ssgp_bayes.statespace.process import Process, TimeStep, Transition


class FeatureProcess(BasisProcess):
    """Static coefficients of the features ``compute_features(inputs)`` of a row.

    Its product with a temporal process has one independent copy of that process for each feature.
    """

    compute_features: Any
    """A callable pytree."""

    @property
    def is_stationary(self) -> bool:
        return True

    def evaluate_basis(self, step: TimeStep) -> Block:
        return blocks.from_diagonal(self.compute_features(step.inputs))


class DerivativeLoadedProcess(Process):
    """``loading[j] f + derivative_loading[j] f′``, where ``j`` is a row's first input."""

    process: Process
    loading: Float[Array, " outputs"]
    derivative_loading: Float[Array, " outputs"]

    @property
    def state_dimension(self) -> int:
        return self.process.state_dimension

    @property
    def copy_count(self) -> int:
        return self.process.copy_count

    @property
    def block_count(self) -> int:
        return self.process.block_count

    @property
    def has_dynamics(self) -> bool:
        return self.process.has_dynamics

    def transition(self, step: TimeStep) -> Transition:
        return self.process.transition(step)

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self.process.state_covariance(step)

    def observation_vector(self, step: TimeStep) -> Matrix:
        assert step.inputs is not None
        value = self.process.observation_vector(step) * select_entry(self.loading, step.inputs[0])
        derivative = compute_derivative_observation_vector(self.process, step)
        return value + derivative * select_entry(self.derivative_loading, step.inputs[0])


def select_entry(values: Float[Array, " entries"], code: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Return ``values[code]``, by operations that SIMD lanes support."""
    return sum(jnp.where(code == index, value, 0.0) for index, value in enumerate(values))  # type: ignore[return-value]
