"""Angles: sites whose prior is on the circle, such as a von Mises distribution."""

import numpy as np
from jaxtyping import Float
from numpyro.distributions import Distribution, constraints

from ssgp_bayes.data.arrays import FloatArray

CIRCULAR_ATTRIBUTE = "circular"
"""The attribute that marks such a variable in the posterior group."""


def is_circular(prior: Distribution) -> bool:
    return getattr(prior.support, "base_constraint", prior.support) is constraints.circular


def wrap_angle(angle: FloatArray) -> FloatArray:
    """Return the equivalent angle in [−π, π)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def unwrap_angles(
    draws: Float[np.ndarray, "chain draw *shape"],
) -> Float[np.ndarray, "chain draw *shape"]:
    """Return the equivalent angles within π of their circular mean, so that no mode is split."""
    center = np.angle(np.exp(1j * draws).mean(axis=(0, 1)))
    return center + np.asarray(wrap_angle(draws - center))
