"""The mode search with batched values in place of gradients, so that it compiles no gradient."""

import numpy as np

from ssgp_bayes.inference.batched_bfgs import Points, Values, minimize_batch
from ssgp_bayes.inference.log_density import CompiledLogDensity
from ssgp_bayes.inference.mode_search import ModeSearch, draw_prior
from ssgp_bayes.inference.optimization import Mode, Vector

# In units of the step scale.
_DIFFERENCE_STEP = 1e-5
# The second run discards the curvature that the first learned far from the mode.
_ITERATION_LIMITS = 60, 40
# The Hessian's differences span this many standard deviations of its previous estimate.
_HESSIAN_STEP_SD, _HESSIAN_ITERATIONS = 0.3, 3
# In units of the prior's precision. It bounds the width of a flat direction.
_MIN_CURVATURE = 0.25


class BatchedModeSearch(ModeSearch):
    """A ``ModeSearch`` that advances all of its starts together, by finite differences.

    It needs ``evaluate_batch``. Its modes can start a sampler, but are too inaccurate for MAP.
    """

    def _compile_programs(self, log_density: CompiledLogDensity) -> None:
        self._draw_prior = log_density.compile_async(draw_prior, self._keys, optimize=False)

    def _minimize_from(self, starts: list[Vector], step_scale: Vector | None = None) -> None:
        if not starts:
            return
        origins = np.stack(starts)
        scales = np.stack([self._compute_step_scale(z, step_scale) for z in starts])
        count, dimension = origins.shape
        stencil = _DIFFERENCE_STEP * np.eye(1 + dimension, dimension, -1)

        def evaluate(x: Points, is_active: np.ndarray) -> tuple[Values, Points]:
            z = origins[:, None] + scales[:, None] * (x[:, None] + stencil)
            values = np.full((count, 1 + dimension), np.inf)
            values[is_active] = self._evaluate_stack(z[is_active])
            is_finite = np.isfinite(values).all(axis=1)
            values[~is_finite] = 0.0
            gradients = (values[:, 1:] - values[:, :1]) / _DIFFERENCE_STEP
            return np.where(is_finite, values[:, 0], np.inf), gradients

        self._workers.begin_stage("finding modes", None)
        x, identities = np.zeros_like(origins), np.tile(np.eye(dimension), (count, 1, 1))
        for limit in _ITERATION_LIMITS:
            with np.errstate(over="ignore", invalid="ignore"):
                x, values = minimize_batch(evaluate, x, identities, limit)
        self._minima += zip(values, origins + scales * x, strict=True)

    def _refine_mode(self, z: Vector) -> Mode:
        """Estimate the Hessian from second differences along the previous estimate's axes."""
        identity = np.eye(len(z))
        sums, differences = identity[:, None] + identity, identity[:, None] - identity
        stencil = _HESSIAN_STEP_SD / 2 * np.stack([sums, -sums, differences, -differences])
        factor = np.diag(self._compute_step_scale(z)) * 1e-2
        for _ in range(_HESSIAN_ITERATIONS):
            values = self._evaluate_stack(z + stencil @ factor.T)
            value = values[2, 0, 0]
            if not np.isfinite(values).all():
                factor = factor / 10
                continue
            whitened_hessian = (values[0] + values[1] - values[2] - values[3]) / _HESSIAN_STEP_SD**2
            to_whitened = np.linalg.solve(factor, np.diag(self.prior_scale))
            curvatures, axes = np.linalg.eigh(to_whitened.T @ whitened_hessian @ to_whitened)
            curvatures = np.maximum(np.abs(curvatures), _MIN_CURVATURE)
            factor = self.prior_scale[:, None] * axes / np.sqrt(curvatures)
        upper = np.linalg.qr(factor.T, mode="r")
        return Mode(z, float(value), upper.T * np.sign(np.diag(upper)))

    def _evaluate_stack(self, z: np.ndarray) -> np.ndarray:
        return self.evaluate_potentials(z.reshape(-1, z.shape[-1])).reshape(z.shape[:-1])
