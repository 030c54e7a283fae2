"""The damped harmonic oscillator, driven by white noise."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import SDE, StationaryProcess, TimeStep, Transition
from ssgp_bayes.statespace.special import solve_damped_oscillator

Scalar = Float[Array, ""]


class OscillatorProcess(StationaryProcess):
    """The process for which ``f'' + 2ζω f' + ω² f`` is white noise.

    The state is ``(f, f'/ω)``, so ``P`` is ``variance`` times the identity.
    """

    variance: Scalar
    omega: Scalar
    zeta: Scalar

    @property
    def state_dimension(self) -> int:
        return 2

    @property
    def variance_scale(self) -> Scalar:
        return self.variance

    def transition(self, step: TimeStep) -> Transition:
        cos, sin, displacement_variance = solve_damped_oscillator(
            self.omega * step.duration, self.zeta
        )
        damping = self.zeta * sin
        A = {(0, 0): cos + damping, (0, 1): sin, (1, 0): -sin, (1, 1): cos - damping}
        Q = {
            (0, 0): displacement_variance,
            (0, 1): 2 * damping * sin,
            (1, 1): displacement_variance + 4 * damping * cos,
        }
        return Transition(Matrix(A), Matrix(Q, symmetric=True) * self.variance)

    def state_covariance(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): self.variance, (1, 1): self.variance}, symmetric=True)

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): Ones()})

    def to_sde(self) -> SDE:
        """Return the SDE whose state is the function and its derivative."""
        omega, zeta = self.omega, self.zeta
        return SDE(
            F=jnp.array([[0.0, 1.0], [-(omega**2), -2 * zeta * omega]]),
            L=jnp.array([[0.0], [1.0]]),
            q=(4 * zeta * omega**3 * self.variance).reshape(1, 1),
            H=jnp.array([[1.0, 0.0]]),
            P_inf=self.variance * jnp.diag(jnp.array([1.0, omega**2])),
        )
