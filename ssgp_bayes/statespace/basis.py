"""Processes with static states: known functions of time with Gaussian coefficients."""

import math
from abc import abstractmethod

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.blocks import Block, Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import SDE, Process, TimeStep, Transition
from ssgp_bayes.statespace.special import sin_2pi

Scalar = Float[Array, ""]


class BasisProcess(Process):
    """A sum of basis functions whose coefficients have the prior variances ``variances``."""

    variances: Float[Array, "*copies"]

    @abstractmethod
    def evaluate_basis(self, step: TimeStep) -> Block: ...

    @property
    def state_dimension(self) -> int:
        return 1

    @property
    def copy_count(self) -> int:
        return self.variances.size

    @property
    def has_dynamics(self) -> bool:
        return False

    def transition(self, step: TimeStep) -> Transition:
        return Transition(Matrix({(0, 0): Ones(self.copy_count)}), Matrix({}, symmetric=True))

    def state_covariance(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): blocks.from_diagonal(self.variances)}, symmetric=True)

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): self.evaluate_basis(step)})


class ConstantProcess(BasisProcess):
    def evaluate_basis(self, step: TimeStep) -> Block:
        return Ones()

    @property
    def depends_on_time(self) -> bool:
        return False

    @property
    def is_stationary(self) -> bool:
        return True

    def to_sde(self) -> SDE:
        zero, one = jnp.zeros((1, 1)), jnp.ones((1, 1))
        return SDE(F=zero, L=one, q=zero, H=one, P_inf=self.variances * one)


class LinearProcess(BasisProcess):
    origin: Scalar

    def evaluate_basis(self, step: TimeStep) -> Block:
        return step.time - self.origin


class SigmoidProcess(BasisProcess):
    origin: Scalar
    rate: Scalar

    def evaluate_basis(self, step: TimeStep) -> Block:
        # Clipping keeps the exponential and its derivative finite.
        return 1 / (1 + jnp.exp(jnp.clip((self.origin - step.time) * self.rate, -100.0, 100.0)))


class HarmonicProcess(BasisProcess):
    """A cosine and a sine at each multiple of ``frequency``, except that multiple 0 has no sine."""

    frequency: Scalar
    multiples: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, weights: Float[Array, " harmonics"], frequency: Scalar, first: int) -> None:
        """``weights[k]`` is the variance of the harmonic at multiple ``first + k``."""
        multiples = np.repeat(np.arange(first, first + len(weights)), 2)[first == 0 :]
        self.variances = weights[multiples - first]
        self.frequency, self.multiples = frequency, tuple(multiples.tolist())

    def evaluate_basis(self, step: TimeStep) -> Block:
        cycles = step.elapsed * self.frequency
        phases = (cycles - jnp.round(cycles)) * np.array(self.multiples, dtype=float)
        return blocks.from_diagonal(sin_2pi(phases + 0.25 * self._cosine_mask))

    @property
    def is_stationary(self) -> bool:
        return True

    def to_sde(self) -> SDE:
        """Return an SDE in which each pair of states rotates and ``H`` is constant."""
        rotation_rates = np.diag((self.multiples * self._cosine_mask)[:-1], k=-1)
        return SDE(
            F=2 * math.pi * self.frequency * (rotation_rates - rotation_rates.T),
            L=jnp.eye(self.copy_count),
            q=jnp.zeros((self.copy_count, self.copy_count)),
            H=jnp.asarray(self._cosine_mask, dtype=float)[None],
            P_inf=jnp.diag(self.variances),
        )

    @property
    def _cosine_mask(self) -> np.ndarray:
        return np.diff(self.multiples, prepend=-1) > 0
