"""The base class for a user-defined kernel with a state-space form."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from ssgp_bayes.kernels.base import Points, TemporalKernel
from ssgp_bayes.statespace.markov import MarkovProcess, Scalar, Square
from ssgp_bayes.statespace.model import StateSpace


class MarkovKernel(TemporalKernel):
    """A kernel whose process is ``readout(t) · x(t)``, for a Markov state ``x``.

    Implement ``covariance`` and the three abstract methods with ``jax.numpy``. They must describe
    the same process: compare ``solver="kalman"`` with ``"dense"`` to verify this.

    ``time`` and the time step ``gap`` are scalars, in the unit of the times. For ``d`` states, each
    matrix has shape ``(d, d)``, and ``readout`` returns the observation vector, of shape ``(d,)``.

    Example:
        >>> class Exponential(sb.custom.MarkovKernel):
        ...     memory: float = sb.custom.parameter(sb.custom.LENGTH)
        ...
        ...     def covariance(self, x, y):
        ...         return jnp.exp(-jnp.abs(x - y.T) / self.memory)
        ...
        ...     def transition(self, time, gap):
        ...         return jnp.exp(-gap / self.memory) * jnp.eye(1)
        ...
        ...     def state_covariance(self, time):
        ...         return jnp.eye(1)
        ...
        ...     def readout(self, time):
        ...         return jnp.ones(1)
        >>> sb.GaussianProcess(Exponential(2.0), [0.0, 1.0, 2.0], noise=0.5).solver
        'kalman'
    """

    @abstractmethod
    def transition(self, time: Scalar, gap: Scalar) -> Square:
        """Return the state transition matrix ``A`` from ``time − gap`` to ``time``."""

    @abstractmethod
    def state_covariance(self, time: Scalar) -> Square:
        """Return the prior covariance ``P`` of the state at ``time``."""

    @abstractmethod
    def readout(self, time: Scalar) -> Float[ArrayLike, " state"]:
        """Return the observation vector, which maps the state to the process value at ``time``."""

    def process_noise(self, time: Scalar, gap: Scalar) -> Square:
        """Return the process noise covariance, by default ``P(time) − A P(time − gap) Aᵀ``.

        The subtraction loses precision for very short time steps, so override it if a closed form
        exists.
        """
        A = jnp.asarray(self.transition(time, gap))
        current, previous = (
            jnp.asarray(self.state_covariance(each)) for each in (time, time - gap)
        )
        return current - A @ previous @ A.T

    def evaluate_state_space_formulas(self, x: Points) -> dict[str, Any]:
        times, time_steps = x[1:, 0], jnp.diff(x[:, 0])
        return {
            "transition": jax.vmap(self.transition)(times, time_steps),
            "process_noise": jax.vmap(self.process_noise)(times, time_steps),
            "state_covariance": jax.vmap(self.state_covariance)(times),
            "readout": jax.vmap(lambda time: jnp.asarray(self.readout(time)))(times),
        }

    def state_space(self) -> StateSpace:
        def evaluate_matrices(zero: Scalar) -> list[jax.Array]:
            matrices = self.readout(zero), self.transition(zero, zero), self.state_covariance(zero)
            return [jnp.asarray(matrix) for matrix in matrices]

        h, A, P = (matrix.shape for matrix in jax.eval_shape(evaluate_matrices, 0.0))
        if len(h) != 1 or not A == P == 2 * h:
            raise ValueError(
                f"{self.display_name}'s readout, transition and state_covariance have the shapes "
                f"{h}, {A} and {P}. For d states, return (d,), (d, d) and (d, d)."
            )
        return StateSpace((MarkovProcess(self, h[0]),))
