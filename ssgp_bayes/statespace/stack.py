"""Vectorize over processes of equal structure, so that a long sum compiles as fast as one term."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import Process, TimeStep, Transition


class StackedProcess(Process):
    """The sum of ``members``, which differ only in their parameter values.

    Each block holds the copies of the first member, then those of the second, and so on.
    """

    members: tuple[Process, ...]

    @property
    def state_dimension(self) -> int:
        return self.members[0].state_dimension

    @property
    def copy_count(self) -> int:
        return self.members[0].copy_count * len(self.members)

    @property
    def block_count(self) -> int:
        return self.members[0].block_count

    def transition(self, step: TimeStep) -> Transition:
        return self._stack_matrices(lambda member: member.transition(step))

    def state_covariance(self, step: TimeStep) -> Matrix:
        return self._stack_matrices(lambda member: member.state_covariance(step))

    def observation_vector(self, step: TimeStep) -> Matrix:
        return self._stack_matrices(lambda member: member.observation_vector(step))

    def _stack_matrices(self, compute_matrices: Callable[[Process], Any]) -> Any:
        def merge_copy_axis(block: Any) -> blocks.Block:
            if isinstance(block, Ones):
                return Ones(block.copy_count * len(self.members))
            return block.reshape(-1, *(block.shape[2:] or (1, 1)))

        batched = jax.vmap(compute_matrices)(jax.tree.map(lambda *x: jnp.stack(x), *self.members))
        return jax.tree.map(merge_copy_axis, batched, is_leaf=lambda x: isinstance(x, Ones))


def group_by_structure(processes: Sequence[Process]) -> list[list[int]]:
    """Group the indices of ``processes`` by pytree structure and leaf shapes."""
    groups = defaultdict(list)
    for index, process in enumerate(processes):
        leaves, structure = jax.tree.flatten(process)
        groups[structure, tuple(map(jnp.shape, leaves))].append(index)
    return list(groups.values())
