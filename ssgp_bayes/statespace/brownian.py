"""Brownian motion and its integral, both equal to 0 at ``origin``.

Before the origin, each is an independent process in reversed time. In forward time that is a bridge
which ends at 0, so a single filter pass covers both sides of the origin.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import Process, TimeStep, Transition

Scalar = Float[Array, ""]


class _SplitStep(NamedTuple):
    """A time step, split at the origin."""

    bridge_length: Scalar
    """The time from the start of the step to the origin, or 1 if it starts after the origin."""
    remaining: Scalar
    """The fraction of ``bridge_length`` that remains after the step; 1 after the origin."""
    completed: Scalar
    """``1 − remaining``, computed without the subtraction."""
    duration_after_origin: Scalar
    """The length of the part of the step that lies after the origin."""
    starts_before_origin: Array


class BrownianProcess(Process):
    variance: Scalar
    origin: Scalar

    @property
    def state_dimension(self) -> int:
        return 1

    def transition(self, step: TimeStep) -> Transition:
        bridge_length, remaining, completed, duration_after_origin, _ = self._split_at_origin(step)
        Q = self.variance * (bridge_length * remaining * completed + duration_after_origin)
        return Transition(Matrix({(0, 0): remaining}), Matrix({(0, 0): Q}, symmetric=True))

    def state_covariance(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): self.variance * jnp.abs(step.time - self.origin)}, symmetric=True)

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): Ones()})

    def _split_at_origin(self, step: TimeStep) -> _SplitStep:
        end = step.time - self.origin
        starts_before_origin = step.duration > end
        bridge_length = jnp.where(starts_before_origin, step.duration - end, 1.0)
        return _SplitStep(
            bridge_length,
            remaining=jnp.where(
                starts_before_origin, jnp.where(end < 0, -end / bridge_length, 0.0), 1.0
            ),
            completed=jnp.where(
                starts_before_origin, jnp.where(end < 0, step.duration / bridge_length, 1.0), 0.0
            ),
            duration_after_origin=jnp.where(
                starts_before_origin, jnp.where(end < 0, 0.0, end), step.duration
            ),
            starts_before_origin=starts_before_origin,
        )


class IntegratedBrownianProcess(BrownianProcess):
    """The state is the function and its derivative."""

    @property
    def state_dimension(self) -> int:
        return 2

    def transition(self, step: TimeStep) -> Transition:
        bridge_length, remaining, completed, duration_after_origin, starts_before_origin = (
            self._split_at_origin(step)
        )
        A = {
            (0, 0): remaining**2 * (1 + 2 * completed),
            (0, 1): jnp.where(
                starts_before_origin, bridge_length * remaining**2 * completed, step.duration
            ),
            (1, 0): -6 * remaining * completed / bridge_length,
            (1, 1): remaining * (1 - 3 * completed),
        }
        bridge_variance = bridge_length * remaining * completed
        bridge_covariance = {
            (0, 0): bridge_variance**3 / 3,
            (0, 1): bridge_variance**2 * (remaining - completed) / 2,
            (1, 1): bridge_variance * (1 - 3 * remaining * completed),
        }
        Q = Matrix(bridge_covariance, symmetric=True) * self.variance
        Q += self._compute_covariance_after(duration_after_origin)
        return Transition(Matrix(A), Q)

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._compute_covariance_after(step.time - self.origin)

    def _compute_covariance_after(self, time: Scalar) -> Matrix:
        distance = jnp.abs(time)
        unit_covariance = {(0, 0): distance**3 / 3, (0, 1): time * distance / 2, (1, 1): distance}
        return Matrix(unit_covariance, symmetric=True) * self.variance
