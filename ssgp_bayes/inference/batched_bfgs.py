"""BFGS on many independent problems, with one batched evaluation for each iteration.

SciPy's optimizers cannot be batched in this way, and optax's would need another compiled program.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

type Values = Float[np.ndarray, " problems"]
type Points = Float[np.ndarray, "problems dimension"]
type Matrices = Float[np.ndarray, "problems dimension dimension"]

_MAX_STEP = 1.0
_TOLERANCE_NATS = 0.01


def minimize_batch(
    evaluate: Callable[[Points, Bool[np.ndarray, " problems"]], tuple[Values, Points]],
    x: Points,
    inverse_hessian: Matrices,
    max_iterations: int,
) -> tuple[Points, Values]:
    """Return each problem's minimizer and its value.

    ``evaluate(x, is_active)`` returns the values and gradients, of which only the active ones are
    read. No step is longer than 1, so ``x`` must be scaled accordingly.
    """
    identity = np.eye(x.shape[1])
    value, gradient = evaluate(x, np.ones(len(x), bool))
    trust_radius = np.full(len(x), _MAX_STEP)
    for _ in range(max_iterations):
        step = -np.matvec(inverse_hessian, gradient)
        length = np.linalg.norm(step, axis=1)
        step *= (trust_radius / np.maximum(length, trust_radius))[:, None]
        if not (is_active := -np.vecdot(step, gradient) > _TOLERANCE_NATS).any():
            break
        trial_value, trial_gradient = evaluate(x + step, is_active)
        is_better = is_active & (trial_value < value)
        gradient_change = trial_gradient - gradient
        curvature = np.vecdot(step, gradient_change)
        # An infinite denominator leaves the inverse Hessian unchanged.
        scaled = step / np.where(is_better & (curvature > 0), curvature, np.inf)[:, None]
        left = identity - scaled[:, :, None] * gradient_change[:, None]
        inverse_hessian = left @ inverse_hessian @ left.mT + scaled[:, :, None] * step[:, None]
        trust_radius = np.where(is_better, np.minimum(2 * trust_radius, _MAX_STEP), trust_radius)
        trust_radius = np.where(
            is_active & ~is_better, np.minimum(trust_radius, length) / 4, trust_radius
        )
        x, value = x + step * is_better[:, None], np.where(is_better, trial_value, value)
        gradient = np.where(is_better[:, None], trial_gradient, gradient)
    return x, value
