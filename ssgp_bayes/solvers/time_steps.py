"""Time steps between sorted times, made exactly equal where they differ only by rounding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.kalman.backends import STEADY_STATE_MIN_ROWS

_SAMPLE_STEP_COUNT = 1024
# Time steps are not adjusted by more than this fraction. Large times such as Julian dates have
# coarser rounding errors, so their time steps are used as given.
_MAX_RELATIVE_ROUNDING = 1e-9


def compute_time_steps(t: Float[Array, " n"], equalize: bool) -> Float[Array, " n"]:
    """Compute the difference between each time and the previous one. The first step is 0.

    Even on a grid such as ``0.1 * arange(n)``, the differences vary in their last digits, and the
    Kalman gain would never converge. ``equalize`` removes that variation from a long series.
    """
    differences = t[1:] - t[:-1]
    if not equalize or len(t) <= STEADY_STATE_MIN_ROWS:
        return jnp.pad(differences, (1, 0))
    sample = jnp.diff(t[: _SAMPLE_STEP_COUNT + 1])
    rounding_error = 4 * jnp.finfo(float).eps * jnp.maximum(jnp.abs(t[0]), jnp.abs(t[-1]))
    tolerance = jnp.minimum(rounding_error, _MAX_RELATIVE_ROUNDING * sample.min())
    grid_step = jnp.mean(sample, where=sample <= sample.min() + tolerance)
    adjustment = jnp.where(abs(grid_step - differences) <= tolerance, grid_step - differences, 0.0)
    return jnp.pad(differences + jax.lax.stop_gradient(adjustment), (1, 0))
