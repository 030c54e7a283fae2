"""The interface of one summand of a state-space model, and the product of two processes.

The state ``x`` evolves to ``A x`` plus process noise, where ``A`` is the transition matrix and the
noise has covariance ``Q``. The state's prior covariance is ``P``. The function's value is ``hᵀ x``,
where ``h`` is the observation vector.
"""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from ssgp_bayes.statespace.matrix import Matrix

# With more block rows than this, unrolled scalar code adds more compile time than it saves.
MAX_BLOCK_COUNT = 8


class TimeStep(NamedTuple):
    """The interval between two consecutive times. ``time`` is the end of the interval."""

    time: Float[Array, ""]
    duration: Float[Array, ""]
    """The length of the interval."""
    elapsed: Float[Array, ""]
    """The time since the first row. Phases use it, because ``time`` may be large (a Julian date)
    and would lose precision."""
    inputs: Float[Array, " columns"] | None = None
    """The further inputs of the row at ``time``, if the kernel reads any."""


class Transition(NamedTuple):
    """The transition matrix ``A`` and the process noise covariance ``Q`` of one time step."""

    A: Matrix
    Q: Matrix


class SDE(NamedTuple):
    """The equations ``dx = F x dt + L dβ`` and ``f = H x`` of a stationary process.

    ``β`` has spectral density ``q``. ``P_inf`` is the stationary covariance, which solves
    ``F P_inf + P_inf Fᵀ + L q Lᵀ = 0``.
    """

    F: Float[Array, "state state"]
    L: Float[Array, "state source"]
    q: Float[Array, "source source"]
    H: Float[Array, "1 state"]
    P_inf: Float[Array, "state state"]


class Process(eqx.Module):
    """The sum of ``copy_count`` independent Markov processes, of ``state_dimension`` states each.

    Its matrices have ``block_count`` block rows: either one for each state, or one for all states.
    ``h`` has one block column, and each of its blocks has one submatrix for each copy.
    """

    @property
    @abstractmethod
    def state_dimension(self) -> int: ...

    @property
    def copy_count(self) -> int:
        return 1

    @property
    def block_count(self) -> int:
        return self.state_dimension

    @property
    def depends_on_time(self) -> bool:
        """False if only the duration of a step matters, so that the filter need not read times."""
        return True

    @property
    def has_dynamics(self) -> bool:
        """False if the state is static, so that it can be marginalized as regression columns."""
        return True

    @property
    def is_stationary(self) -> bool:
        return False

    @property
    def variance_scale(self) -> Float[Array, ""] | None:
        """The field, if any, that multiplies ``P`` and ``Q`` and has no other effect."""
        return None

    @abstractmethod
    def transition(self, step: TimeStep) -> Transition:
        """Compute ``A`` and ``Q`` for the interval ``step``."""

    @abstractmethod
    def state_covariance(self, step: TimeStep) -> Matrix:
        """Compute the prior covariance ``P`` at the end of ``step``."""

    @abstractmethod
    def observation_vector(self, step: TimeStep) -> Matrix:
        """Compute ``h`` at the end of ``step``."""

    def to_sde(self) -> SDE:
        """Return the SDE in the conventional basis. Raise ``ValueError`` if it is nonstationary."""
        raise ValueError(
            "kernel has a term that is not known to be stationary, so it has no SDE with constant "
            "H and P_inf. Use sb.to_dynamax, which accepts any state-space kernel."
        )

    def to_single_block(self) -> Process:
        return self if self.block_count == 1 else SingleBlockProcess(self)

    def to_positive_semidefinite_basis(self) -> Process:
        """Return this process in a basis in which ``P`` and ``Q`` are positive semi-definite."""
        return self


class StationaryProcess(Process):
    """A process whose matrices depend only on the duration of a time step."""

    @property
    def depends_on_time(self) -> bool:
        return False

    @property
    def is_stationary(self) -> bool:
        return True


class SingleBlockProcess(Process):
    """A view of ``process`` that stores all of its states in one block."""

    process: Process

    @property
    def state_dimension(self) -> int:
        return self.process.state_dimension

    @property
    def copy_count(self) -> int:
        return self.process.copy_count

    @property
    def block_count(self) -> int:
        return 1

    @property
    def depends_on_time(self) -> bool:
        return self.process.depends_on_time

    @property
    def is_stationary(self) -> bool:
        return self.process.is_stationary

    def transition(self, step: TimeStep) -> Transition:
        return Transition(*map(self._pack_square_matrix, self.process.transition(step)))

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._pack_square_matrix(self.process.state_covariance(step))

    def observation_vector(self, step: TimeStep) -> Matrix:
        return self.process.observation_vector(step).pack_blocks(
            (self.state_dimension, 1), self.copy_count
        )

    def to_sde(self) -> SDE:
        return self.process.to_sde()

    def to_positive_semidefinite_basis(self) -> Process:
        return self.process.to_positive_semidefinite_basis().to_single_block()

    def _pack_square_matrix(self, matrix: Matrix) -> Matrix:
        return matrix.pack_blocks((self.state_dimension, self.state_dimension), self.copy_count)


class ProductProcess(Process):
    """The process whose covariance function is the product of ``left``'s and ``right``'s."""

    left: Process
    right: Process

    @property
    def state_dimension(self) -> int:
        return self.left.state_dimension * self.right.state_dimension

    @property
    def copy_count(self) -> int:
        return self.left.copy_count * self.right.copy_count

    @property
    def block_count(self) -> int:
        return self.left.block_count * self.right.block_count

    @property
    def depends_on_time(self) -> bool:
        return self.left.depends_on_time or self.right.depends_on_time

    @property
    def has_dynamics(self) -> bool:
        return self.left.has_dynamics or self.right.has_dynamics

    @property
    def is_stationary(self) -> bool:
        return self.left.is_stationary and self.right.is_stationary

    def transition(self, step: TimeStep) -> Transition:
        (A1, Q1), (A2, Q2) = self.left.transition(step), self.right.transition(step)
        # Both terms of Q are positive. P1 − Q1 suffers cancellation only over a long time step,
        # where the first term is at least as large as the second term can be.
        propagated_P1 = self.left.state_covariance(step) - Q1
        Q = self._kron(Q1, self.right.state_covariance(step)) + self._kron(propagated_P1, Q2)
        return Transition(self._kron(A1, A2), Q)

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._kron(self.left.state_covariance(step), self.right.state_covariance(step))

    def observation_vector(self, step: TimeStep) -> Matrix:
        return self.left.observation_vector(step).kron(
            self.right.observation_vector(step), (self.right.block_count, 1)
        )

    def to_sde(self) -> SDE:
        left, right = self.left.to_sde(), self.right.to_sde()
        left_identity, right_identity = jnp.eye(len(left.F)), jnp.eye(len(right.F))
        return SDE(
            F=jnp.kron(left.F, right_identity) + jnp.kron(left_identity, right.F),
            L=jnp.hstack([jnp.kron(left.L, right_identity), jnp.kron(left_identity, right.L)]),
            q=block_diag(jnp.kron(left.q, right.P_inf), jnp.kron(left.P_inf, right.q)),
            H=jnp.kron(left.H, right.H),
            P_inf=jnp.kron(left.P_inf, right.P_inf),
        )

    def to_single_block(self) -> Process:
        return ProductProcess(self.left.to_single_block(), self.right.to_single_block())

    def to_positive_semidefinite_basis(self) -> Process:
        return multiply_processes(
            self.left.to_positive_semidefinite_basis(), self.right.to_positive_semidefinite_basis()
        )

    def _kron(self, left: Matrix, right: Matrix) -> Matrix:
        return left.kron(right, (self.right.block_count, self.right.block_count))


def multiply_processes(left: Process, right: Process) -> Process:
    product = ProductProcess(left, right)
    # The two layouts order their states differently, so both factors must use the same layout.
    return (
        product
        if product.block_count == product.state_dimension <= MAX_BLOCK_COUNT
        else product.to_single_block()
    )


def list_factors(process: Process) -> list[Process]:
    """Return the processes whose product is ``process``."""
    if isinstance(process, SingleBlockProcess):
        return list_factors(process.process)
    if isinstance(process, ProductProcess):
        return list_factors(process.left) + list_factors(process.right)
    return [process]
