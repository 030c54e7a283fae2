"""The Matérn process of half-integer order, in closed form."""

import math
from functools import cache

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.statespace.blocks import Ones
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.process import SDE, StationaryProcess, TimeStep, Transition
from ssgp_bayes.statespace.special import (
    EXP_UNDERFLOW_ARGUMENT,
    compute_poisson_tails,
    compute_poisson_weights,
    multiply_by_decay,
)

Scalar = Float[Array, ""]


class MaternProcess(StationaryProcess):
    """White noise passed through ``p + 1`` equal low-pass filters: Matérn of ``nu = p + 1/2``.

    State ``i`` is the output of all but the last ``i`` filters. In this basis, with
    ``u = rate · duration``, ``a = p − i`` and ``b = p − j``::

        A_ij = exp(−u) u^(j−i) / (j−i)!          for j ≥ i
        P_ij ∝ binomial(a + b, a) / 2^(a+b)
        Q_ij = P_ij · γ(a + b + 1, 2u) / (a + b)!

    where ``γ`` is the lower incomplete gamma function. Every entry is a sum of positive terms,
    so there is no cancellation at short time steps, and ``A`` is triangular.
    """

    variance: Scalar
    rate: Scalar
    p: int = eqx.field(static=True)

    @property
    def state_dimension(self) -> int:
        return self.p + 1

    @property
    def variance_scale(self) -> Scalar:
        return self.variance

    def transition(self, step: TimeStep) -> Transition:
        u = self.rate * step.duration
        u = jnp.where(u > EXP_UNDERFLOW_ARGUMENT, EXP_UNDERFLOW_ARGUMENT, u)
        decay = jnp.exp(-u)
        weights = compute_poisson_weights(decay, u, self.state_dimension)
        tails = compute_poisson_tails(2 * self.p + 1, 2 * u, multiply_by_decay(decay, decay))
        unit_covariance = _compute_unit_covariance(self.p)
        A = Matrix({(i, j): weights[j - i] for i, j in unit_covariance})
        scaled_tails = [self.variance * tail for tail in tails]
        Q = {
            (i, j): entry * scaled_tails[2 * self.p - i - j]
            for (i, j), entry in unit_covariance.items()
        }
        return Transition(A, Matrix(Q, symmetric=True))

    def state_covariance(self, step: TimeStep) -> Matrix:
        unit_covariance = _compute_unit_covariance(self.p)
        return Matrix(
            {index: entry * self.variance for index, entry in unit_covariance.items()},
            symmetric=True,
        )

    def observation_vector(self, step: TimeStep) -> Matrix:
        return Matrix({(0, 0): Ones()})

    def to_sde(self) -> SDE:
        """Return the SDE whose state is the function and its first ``p`` derivatives."""
        p, order = self.p, np.arange(self.state_dimension)
        powers = jnp.stack([self.rate**k for k in range(2 * p + 2)])
        binomials = np.array([math.comb(p + 1, k) for k in order], dtype=float)
        moments = np.cumprod([1.0, *((2 * k - 1) / (2 * p + 1 - 2 * k) for k in order[1:])])
        total, difference = order[:, None] + order, order[:, None] - order
        signs = np.where(total % 2, 0.0, (-1.0) ** (difference // 2))
        density = 2 * 4**p / math.comb(2 * p, p) * self.variance * powers[2 * p + 1]
        return SDE(
            F=jnp.eye(p + 1, k=1).at[p].set(-binomials * powers[p + 1 - order]),
            L=jnp.eye(p + 1)[:, p:],
            q=density.reshape(1, 1),
            H=jnp.eye(p + 1)[:1],
            P_inf=self.variance * signs * moments[total // 2] * powers[total],
        )


@cache
def _compute_unit_covariance(p: int) -> dict[tuple[int, int], float]:
    """Compute the upper triangle of ``P`` at unit variance."""
    return {
        (i, j): math.comb(2 * p - i - j, p - i) * 2 ** (i + j) / math.comb(2 * p, p)
        for i in range(p + 1)
        for j in range(i, p + 1)
    }
