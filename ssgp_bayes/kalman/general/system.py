"""A general linear Gaussian state-space model and its observations, as dense arrays."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class LinearGaussianSystem(NamedTuple):
    """The model ``x[t] = A x[t-1] + b + N(0, Q)`` and ``y[t] = H x[t] + c + N(0, R)``.

    A time-varying array has a leading time axis. Entry ``t`` of ``A``, ``b`` and ``Q`` is the
    transition into step ``t``, so entry 0 is unused. Exactly one of ``R_diagonal`` and ``R_full``
    is ``None``.
    """

    initial_mean: Float[Array, " states"]
    initial_covariance: Float[Array, "states states"]
    A: Float[Array, "*time states states"]
    b: Float[Array, "*time states"]
    Q: Float[Array, "*time states states"]
    H: Float[Array, "*time entries states"]
    c: Float[Array, "*time entries"]
    R_diagonal: Float[Array, "*time entries"] | None
    R_full: Float[Array, "*time entries entries"] | None
    emissions: Float[Array, "time entries"]
    """NaN marks a missing entry."""

    @property
    def is_time_invariant(self) -> bool:
        matrices, vectors = (self.A, self.Q, self.H, self.R_full), (self.b, self.c, self.R_diagonal)
        return all(x is None or x.ndim == 2 for x in matrices) and all(
            x is None or x.ndim == 1 for x in vectors
        )

    def with_full_noise(self) -> LinearGaussianSystem:
        """Return the same system with ``R`` stored as a full matrix."""
        if self.R_diagonal is None:
            return self
        identity = jnp.eye(self.emissions.shape[1])
        return self._replace(R_diagonal=None, R_full=self.R_diagonal[..., None] * identity)
