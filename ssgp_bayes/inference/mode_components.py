"""Split a posterior into one component per mode, so that each can be sampled and weighted.

Each mode has an unnormalized Student-t density. Its component is the posterior density times the
ratio of that Student-t density to the sum of all of them. These ratios are a smooth partition of
unity, so the components sum exactly to the posterior, whether or not the modes overlap.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.inference.mode_search import ModeSearch
from ssgp_bayes.inference.optimization import Mode, Vector

MAX_COMPONENTS = 12
_DEGREES_OF_FREEDOM = 8


class PartitionOfUnity(NamedTuple):
    """The Student-t densities of all modes, and the index of the selected one.

    The arrays are padded to ``MAX_COMPONENTS``, so that any number of modes share one program.
    """

    centers: Any
    inverse_choleskys: Any
    log_peak_densities: Any
    component_index: Any


class ModeComponent(NamedTuple):
    """The part of the posterior density that belongs to ``mode``."""

    mode: Mode
    search: ModeSearch
    """It evaluates the potential of the whole posterior."""
    partition: PartitionOfUnity | None = None
    """``None`` if this is the only component."""

    def evaluate_potential_and_gradient(self, z: Vector) -> tuple[float, Vector]:
        value, gradient = self.search.potential(z)
        if self.partition is None:
            return value, gradient
        penalty, penalty_gradient = _compute_penalty_and_gradient(self.partition, z)
        return value + float(penalty), gradient + np.asarray(penalty_gradient)

    def evaluate_potential(self, z: Vector) -> float:
        value = self.search.evaluate_potential(z)
        if self.partition is None:
            return value
        return value + float(_compute_penalty_and_gradient(self.partition, z)[0])

    def with_weight(self, weight: float) -> ModeComponent:
        return self._replace(mode=self.mode._replace(weight=float(weight)))


def split_into_components(modes: list[Mode], search: ModeSearch) -> list[ModeComponent]:
    if len(modes) == 1:
        return [ModeComponent(modes[0]._replace(weight=1.0), search)]
    padding_count = MAX_COMPONENTS - len(modes)
    padded_modes = modes + modes[:1] * padding_count
    densities = (
        np.stack([mode.z[: mode.dense_dimension] for mode in padded_modes]),
        np.linalg.inv([mode.covariance_cholesky for mode in padded_modes]),
        np.append([-mode.potential for mode in modes], np.full(padding_count, -np.inf)),
    )
    return [
        ModeComponent(mode, search, PartitionOfUnity(*densities, np.asarray(index)))
        for index, mode in enumerate(modes)
    ]


def compute_partition_penalty(
    partition: PartitionOfUnity | None, z: Float[Array, " dimension"]
) -> Float[Array, ""] | float:
    """Return the potential of the selected component minus that of the whole posterior."""
    if partition is None:
        return 0.0
    z = z[: partition.centers.shape[1]]  # The modes differ only in the dense block.
    whitened = (partition.inverse_choleskys * (z - partition.centers)[:, None, :]).sum(axis=2)
    squared_distances = (whitened**2).sum(axis=1)
    exponent = (_DEGREES_OF_FREEDOM + len(z)) / 2
    log_decays = exponent * jnp.log1p(squared_distances / _DEGREES_OF_FREEDOM)
    return -jax.nn.log_softmax(partition.log_peak_densities - log_decays)[partition.component_index]


_compute_penalty_and_gradient = jax.jit(jax.value_and_grad(compute_partition_penalty, argnums=1))
