"""A sum of squared-exponential processes, each with a rational spectrum of ``order`` poles."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import SDE, Process, StationaryProcess, TimeStep, Transition
from ssgp_bayes.statespace.rational import (
    compute_modal_coefficients,
    compute_orthonormal_coefficients,
)
from ssgp_bayes.statespace.special import (
    EXP_UNDERFLOW_ARGUMENT,
    compute_poisson_tails,
    cos_2pi,
    multiply_by_decay,
    sin_2pi,
)

TermValues = Float[Array, " terms"]


class _SquaredExponentialMixture(StationaryProcess):
    variances: TermValues
    rates: TermValues
    """The inverse length scales."""
    order: int = eqx.field(static=True)

    def to_sde(self) -> SDE:
        """Return the SDE in the orthonormal basis."""
        F, L, h = compute_orthonormal_coefficients(self.order)
        return SDE(
            F=block_diag(*(F * rate for rate in self.rates)),
            L=block_diag(*[L[:, None]] * len(self.rates)),
            q=jnp.diag(self.variances * self.rates),
            H=jnp.tile(h, len(self.rates))[None],
            P_inf=jnp.diag(jnp.repeat(self.variances, self.order)),
        )

    def compute_exact_density(self, frequency: np.ndarray) -> np.ndarray:
        """Return the two-sided spectral density of the mixture that this process approximates."""
        rates, variances = np.asarray(self.rates), np.asarray(self.variances)
        peaks = np.exp(-0.5 * (2 * math.pi * frequency[..., None] / rates) ** 2)
        return peaks @ (math.sqrt(2 * math.pi) * variances / rates)

    def _scale_time_step(self, step: TimeStep) -> Float[Array, "terms 1"]:
        u = self.rates[:, None] * step.duration
        max_u = EXP_UNDERFLOW_ARGUMENT / compute_modal_coefficients(self.order).rates.real.min()
        return jnp.where(u > max_u, max_u, u)


class SquaredExponentialModalForm(_SquaredExponentialMixture):
    """A sum of damped rotations, in which ``A``, ``Q`` and ``P`` are block-diagonal.

    Only the sum is a valid process: a single mode may have a negative variance. The Kalman filter
    remains correct, because it inverts only the innovation variance.
    """

    @property
    def state_dimension(self) -> int:
        return 2

    @property
    def copy_count(self) -> int:
        return len(self.rates) * math.ceil(self.order / 2)

    def transition(self, step: TimeStep) -> Transition:
        rates, u = compute_modal_coefficients(self.order).rates, self._scale_time_step(step)
        decay, cycles = jnp.exp(-u * rates.real), u * (rates.imag / (2 * math.pi))
        cos, sin = decay * cos_2pi(cycles), decay * sin_2pi(cycles)
        A = {(0, 0): cos, (0, 1): sin, (1, 0): -sin, (1, 1): cos}
        (decayed_fraction,) = compute_poisson_tails(
            1, 2 * u * rates.real, multiply_by_decay(decay, decay)
        )
        return Transition(
            Matrix({index: blocks.from_diagonal(entry) for index, entry in A.items()}),
            self._multiply_by_amplitudes(decayed_fraction + 2 * sin * sin, 2 * sin * cos),
        )

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._multiply_by_amplitudes(jnp.ones(()), jnp.zeros(()))

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): Ones(self.copy_count)})

    def to_positive_semidefinite_basis(self) -> Process:
        return SquaredExponentialOrthonormalForm(self.variances, self.rates, self.order)

    def _multiply_by_amplitudes(self, real: Array, imaginary: Array) -> Matrix:
        """Multiply by the complex amplitudes, and return ``a + bi`` as ``[[a, b], [b, −a]]``."""
        amplitudes = compute_modal_coefficients(self.order).amplitudes
        variances = self.variances[:, None]
        a = blocks.from_diagonal(variances * (amplitudes.real * real - amplitudes.imag * imaginary))
        b = blocks.from_diagonal(variances * (amplitudes.real * imaginary + amplitudes.imag * real))
        return Matrix({(0, 0): a, (0, 1): b, (1, 1): -a}, symmetric=True)


class SquaredExponentialOrthonormalForm(_SquaredExponentialMixture):
    """The same process with a positive definite ``P``, which can be factorized. ``A`` is dense."""

    @property
    def state_dimension(self) -> int:
        return self.order

    @property
    def copy_count(self) -> int:
        return len(self.rates)

    @property
    def block_count(self) -> int:
        return 1

    def transition(self, step: TimeStep) -> Transition:
        eigenvalues, eigenvectors = np.linalg.eig(compute_orthonormal_coefficients(self.order).F)
        eigenvalue_increments = jnp.expm1(self._scale_time_step(step) * eigenvalues)[:, None, :]
        increment = ((eigenvectors * eigenvalue_increments) @ np.linalg.inv(eigenvectors)).real
        Q = -self.variances[:, None, None] * (increment + increment.mT + increment @ increment.mT)
        A = np.eye(self.order) + increment
        return Transition(Matrix({(0, 0): A}), Matrix({(0, 0): Q}, symmetric=True))

    def state_covariance(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): self.variances[:, None, None] * np.eye(self.order)}, symmetric=True)

    def observation_vector(self, step: TimeStep) -> Matrix:
        h = compute_orthonormal_coefficients(self.order).h
        return Matrix({(0, 0): jnp.tile(h[:, None], (self.copy_count, 1, 1))})
