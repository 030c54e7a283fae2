"""A process defined by the dense arrays that a user's ``MarkovKernel`` returns."""

from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import MAX_BLOCK_COUNT, SDE, Process, TimeStep, Transition

Scalar = Float[Array, ""]
Square = Float[ArrayLike, "state state"]

# The times at which to_sde tests for stationarity, in units of the fastest time scale.
_PROBE_TIMES = (-37.0, 0.3, 1.7, 11.0, 1009.0)
_PROBE_STEPS = (0.1, 0.3, 1.0, 3.0, 10.0)
_PROBE_TOLERANCE = 1e-7


class MarkovModel(Protocol):
    """The methods of ``custom.MarkovKernel``. ``gap`` is the duration of the time step."""

    def transition(self, time: Scalar, gap: Scalar) -> Square: ...

    def process_noise(self, time: Scalar, gap: Scalar) -> Square: ...

    def state_covariance(self, time: Scalar) -> Square: ...

    def readout(self, time: Scalar) -> Float[ArrayLike, " state"]: ...


class MarkovProcess(Process):
    model: MarkovModel
    state_count: int = eqx.field(static=True)

    @property
    def state_dimension(self) -> int:
        return self.state_count

    @property
    def block_count(self) -> int:
        return self.state_count if self.state_count <= MAX_BLOCK_COUNT else 1

    def transition(self, step: TimeStep) -> Transition:
        A = Matrix.from_array(
            self.model.transition(step.time, step.duration), self._block_sizes, self._block_sizes
        )
        return Transition(
            A, self._split_symmetric(self.model.process_noise(step.time, step.duration))
        )

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._split_symmetric(self.model.state_covariance(step.time))

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix.from_array(
            jnp.asarray(self.model.readout(step.time))[:, None], self._block_sizes, [1]
        )

    def to_sde(self) -> SDE:
        """Differentiate the transition at a step of 0, and verify the SDE at several times."""
        model, zero = self.model, jnp.zeros(())
        F = jax.jacfwd(lambda step: jnp.asarray(model.transition(zero, step)))(zero)
        P, h = jnp.asarray(model.state_covariance(zero)), jnp.asarray(model.readout(zero))
        if isinstance(F + P + h, jax.core.Tracer) or not self._is_generated_by(F, P, h):
            return super().to_sde()
        return SDE(F, jnp.eye(len(F)), -(F @ P + P @ F.T), h[None], P)

    def _is_generated_by(self, F: Array, P: Array, h: Array) -> bool:
        """Return whether the model has the constants ``P`` and ``h``, and ``A = expm(F step)``."""
        from scipy.linalg import expm

        if not jnp.isfinite(F).all():
            return False
        rate, sd = np.abs(np.linalg.eigvals(F)).max() or 1.0, np.sqrt(np.diag(P))
        sd = np.where(sd > 0, sd, 1.0)
        for time, step in jnp.array([_PROBE_TIMES, _PROBE_STEPS]).T / rate:
            A = expm(np.asarray(F * step))
            differences = (
                (self.model.transition(time, step) - A) * sd / sd[:, None],
                (self.model.state_covariance(time) - P) / np.outer(sd, sd),
                (self.model.process_noise(time, step) - P + A @ P @ A.T) / np.outer(sd, sd),
                (jnp.asarray(self.model.readout(time)) - h) * sd / (np.abs(h * sd).max() or 1.0),
            )
            if not all((np.abs(x) < _PROBE_TOLERANCE).all() for x in differences):
                return False
        return True

    @property
    def _block_sizes(self) -> list[int]:
        return [self.state_count // self.block_count] * self.block_count

    def _split_symmetric(self, array: Square) -> Matrix:
        return Matrix.from_symmetric_array(array, self._block_sizes)
