"""The state-space model of a kernel: a sum of independent processes."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import (
    MAX_BLOCK_COUNT,
    SDE,
    Process,
    TimeStep,
    Transition,
    multiply_processes,
)
from ssgp_bayes.statespace.stack import StackedProcess, group_by_structure


class StateSpaceArrays(NamedTuple):
    """The matrices of a state-space model for one time step, as dense arrays."""

    A: Float[Array, "state state"]
    Q: Float[Array, "state state"]
    P: Float[Array, "state state"]


class StateSpace(eqx.Module):
    """A linear Gaussian state-space model for one function of time.

    The type is closed under sums and products. A product of sums is expanded, so ``A``, ``Q`` and
    ``P`` are always block-diagonal, with one diagonal block for each process.
    """

    processes: tuple[Process, ...]

    def __add__(self, other: StateSpace) -> StateSpace:
        return StateSpace(self.processes + other.processes)

    def __mul__(self, other: StateSpace) -> StateSpace:
        return StateSpace(
            tuple(multiply_processes(a, b) for a in self.processes for b in other.processes)
        )

    @property
    def state_dimension(self) -> int:
        return sum(self.block_sizes)

    @property
    def depends_on_time(self) -> bool:
        return any(process.depends_on_time for process in self.processes)

    @property
    def block_sizes(self) -> tuple[int, ...]:
        return tuple(
            process.copy_count * process.state_dimension // process.block_count
            for process in self._stacked_processes
            for _ in range(process.block_count)
        )

    @property
    def block_process_indices(self) -> list[np.ndarray]:
        """For each block row, the index in ``processes`` of each of its states."""
        return [
            np.repeat(
                group,
                process.copy_count * process.state_dimension // process.block_count // len(group),
            )
            for group, process in zip(self._index_groups, self._stacked_processes, strict=True)
            for _ in range(process.block_count)
        ]

    def transition(self, step: TimeStep) -> Transition:
        A, Q = zip(*(process.transition(step) for process in self._stacked_processes), strict=True)
        return Transition(
            self._join_block_diagonal(A, symmetric=False),
            self._join_block_diagonal(Q, symmetric=True),
        )

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._join_block_diagonal(
            (process.state_covariance(step) for process in self._stacked_processes), symmetric=True
        )

    def observation_vector(self, step: TimeStep) -> Matrix:
        # The copies of a process are summed, so their observation vectors form one column.
        return Matrix(
            {
                (start + row, 0): (
                    block if process.copy_count == 1 else blocks.to_array(block).reshape(1, -1, 1)
                )
                for start, process in zip(
                    self._block_offsets, self._stacked_processes, strict=False
                )
                for (row, _), block in process.observation_vector(step).items()
            }
        )

    def to_positive_semidefinite_basis(self) -> StateSpace:
        return StateSpace(
            tuple(process.to_positive_semidefinite_basis() for process in self.processes)
        )

    def to_arrays(self, step: TimeStep) -> StateSpaceArrays:
        sizes = self.block_sizes
        A, Q, P = (
            matrix.to_array(sizes, sizes)
            for matrix in (*self.transition(step), self.state_covariance(step))
        )
        return StateSpaceArrays(A, Q, P)

    def to_sde(self) -> SDE:
        F, L, q, H, P_inf = zip(*(process.to_sde() for process in self.processes), strict=True)
        return SDE(
            block_diag(*F), block_diag(*L), block_diag(*q), jnp.hstack(H), block_diag(*P_inf)
        )

    @property
    def _index_groups(self) -> list[list[int]]:
        if sum(process.block_count for process in self.processes) <= MAX_BLOCK_COUNT:
            return [[index] for index in range(len(self.processes))]
        return group_by_structure(self.processes)

    @property
    def _stacked_processes(self) -> list[Process]:
        groups = [tuple(self.processes[i] for i in group) for group in self._index_groups]
        stacks = [StackedProcess(group) if group[1:] else group[0] for group in groups]
        if sum(process.block_count for process in stacks) <= MAX_BLOCK_COUNT:
            return stacks
        return [process.to_single_block() for process in stacks]

    @property
    def _block_offsets(self) -> list[int]:
        return list(
            accumulate((process.block_count for process in self._stacked_processes), initial=0)
        )

    def _join_block_diagonal(self, matrices: Iterable[Matrix], symmetric: bool) -> Matrix:
        return Matrix(
            {
                (start + row, start + column): block
                for start, matrix in zip(self._block_offsets, matrices, strict=False)
                for (row, column), block in matrix.stored.items()
            },
            symmetric,
        )


def compute_derivative_observation_vector(process: StateSpace | Process, step: TimeStep) -> Matrix:
    """Compute ``h`` such that ``hᵀ x`` is the derivative of a differentiable function.

    That is the rate of change of the function's expected value, given the current state.
    """

    def compute_forecast_vector(duration: Array) -> Matrix:
        next_step = TimeStep(step.time + duration, duration, step.elapsed + duration, step.inputs)
        # Multiplying by 1.0 converts static `Ones` blocks to arrays, so that their derivative is 0.
        return process.transition(next_step).A.T @ process.observation_vector(next_step) * 1.0

    return jax.jvp(compute_forecast_vector, (jnp.zeros(()),), (jnp.ones(()),))[1]


class ValueFirstStateSpace(StateSpace):
    """The same model in a basis whose first state is the function's value, if such a basis exists.

    Precise data determine a sum of terms but leave each term uncertain. In the original basis the
    sum's small variance is a difference of large numbers; in this basis it is stored directly.
    """

    def transition(self, step: TimeStep) -> Transition:
        A, Q = super().transition(step)
        if (change := self._build_basis_change(step)) is None:
            return Transition(A, Q)
        transform, inverse = change
        return Transition(
            transform @ A @ inverse, (transform @ Q).matmul(transform.T, symmetric=True)
        )

    def state_covariance(self, step: TimeStep) -> Matrix:
        P = super().state_covariance(step)
        if (change := self._build_basis_change(step)) is None:
            return P
        return (change[0] @ P).matmul(change[0].T, symmetric=True)

    def observation_vector(self, step: TimeStep) -> Matrix:
        return (
            super().observation_vector(step)
            if self._build_basis_change(step) is None
            else Matrix({(0, 0): Ones()})
        )

    def _build_basis_change(self, step: TimeStep) -> tuple[Matrix, Matrix] | None:
        """Return the change of basis and its inverse, or ``None`` if the basis is unchanged."""
        h = super().observation_vector(step).stored
        if len(h) == 1 or (0, 0) not in h or not all(isinstance(x, Ones) for x in h.values()):
            return None
        identity = Matrix.identity(self.block_sizes)
        other_summands = Matrix({(0, row): Ones() for row, _ in h if row})
        return identity + other_summands, identity - other_summands
