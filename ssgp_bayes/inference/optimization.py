"""Minimize the potential from one starting point, and fit a Gaussian at the resulting mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, which keeps this package quick to import.
from jaxtyping import Float

Vector = Float[np.ndarray, " dimension"]
SquareMatrix = Float[np.ndarray, "dimension dimension"]
Potential = Callable[[Vector], tuple[float, Vector]]
"""The negative log density and its gradient. The value is infinite if either is not finite."""

# In units of the prior's scale. It gives a flat direction a finite variance.
_MIN_CURVATURE = 0.1
# Early stopping extrapolates the decrease over the last `_PROGRESS_WINDOW` iterations.
_PROGRESS_WINDOW, _EXTRAPOLATED_WINDOWS = 6, 10
_MAX_LBFGS_RUNS, _MAX_NEWTON_ITERATIONS = 5, 8


class Mode(NamedTuple):
    """A local minimum ``z`` of the potential, and a Gaussian approximation centered on it.

    The covariance has a dense block for the leading coordinates and a diagonal block for the rest,
    which may be too numerous for a matrix.
    """

    z: Vector
    potential: float
    covariance_cholesky: SquareMatrix
    """The Cholesky factor of the dense block, which is the inverse Hessian."""
    weight: float = 1.0
    """The fraction of the posterior mass that belongs to this mode."""
    diagonal_scales: Vector = np.zeros(0)
    """The standard deviations of the diagonal block."""

    @property
    def dense_dimension(self) -> int:
        return len(self.covariance_cholesky)

    @property
    def sd(self) -> Vector:
        return np.append(np.linalg.norm(self.covariance_cholesky, axis=1), self.diagonal_scales)

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of the mode's log mass, up to a constant."""
        return self._log_volume - self.potential

    def transform_normals(self, normals: np.ndarray) -> np.ndarray:
        """Map standard normal variates to draws from the Gaussian."""
        dense_block, diagonal_block = np.split(normals, [self.dense_dimension], axis=-1)
        offsets = [dense_block @ self.covariance_cholesky.T, diagonal_block * self.diagonal_scales]
        return self.z + np.concatenate(offsets, axis=-1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.transform_normals(rng.standard_normal((count, len(self.z))))

    def compute_distance(self, z: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance of ``z`` from the mode."""
        dense_block, diagonal_block = np.split(z - self.z, [self.dense_dimension], axis=-1)
        whitened = [
            np.linalg.solve(self.covariance_cholesky, dense_block.T).T,
            diagonal_block / self.diagonal_scales,
        ]
        return np.linalg.norm(np.concatenate(whitened, axis=-1), axis=-1)

    def compute_log_density(self, z: np.ndarray) -> np.ndarray:
        """Return the Gaussian's log density."""
        log_normalizer = 0.5 * len(self.z) * np.log(2 * np.pi) + self._log_volume
        return -0.5 * self.compute_distance(z) ** 2 - log_normalizer

    @property
    def _log_volume(self) -> float:
        dense_term = np.linalg.slogdet(self.covariance_cholesky)[1]
        return float(dense_term + np.log(self.diagonal_scales).sum())


def minimize_potential(
    potential: Potential,
    start: Vector,
    scale: Vector,
    abort_threshold: float = np.inf,
    max_evaluations: int = 2500,
) -> tuple[float, Vector]:
    """Run SciPy's L-BFGS from ``start``, and return the lowest potential and its location.

    ``scale`` is the unit of each coordinate. The run stops early if its recent rate of decrease
    would not soon take it below ``abort_threshold``. ``max_evaluations`` is approximate.
    """
    best_value, z = potential(start)[0], start
    history: list[float] = []

    def should_abort() -> bool:
        if len(history) <= _PROGRESS_WINDOW:
            return False
        decrease = history[-_PROGRESS_WINDOW] - history[-1]
        return history[-1] - abort_threshold > _EXTRAPOLATED_WINDOWS * decrease

    def evaluate_objective(x: Vector) -> tuple[float, Vector]:
        value, gradient = potential(z + scale * x)
        return (value - best_value if np.isfinite(value) else 1e3), gradient * scale

    def record_iteration(intermediate_result: Any) -> None:
        history.append(best_value + intermediate_result.fun)
        if should_abort():
            raise StopIteration

    # A step to a non-finite potential ends L-BFGS early, so restart it while the value decreases.
    remaining_evaluations = max_evaluations
    for _ in range(_MAX_LBFGS_RUNS):
        options = {"maxcor": 30, "ftol": 1e-10, "gtol": 1e-2}
        result = scipy.optimize.minimize(
            evaluate_objective,
            np.zeros_like(z),
            jac=True,
            method="L-BFGS-B",
            callback=record_iteration,
            options=options | {"maxfun": min(500, remaining_evaluations)},
        )
        if not result.fun < 0:
            break
        best_value, z = best_value + result.fun, z + scale * result.x
        remaining_evaluations -= result.nfev
        has_converged = result.fun > -1e-2 or np.abs(result.jac).max() < 0.1
        if remaining_evaluations <= 0 or has_converged or should_abort():
            break
    return best_value, z


def refine_mode(potential: Potential, z: Vector, prior_scale: Vector, step_scale: Vector) -> Mode:
    """Run Newton's method from ``z``, with the Hessian from finite differences of the gradient.

    Finite differences reuse the compiled gradient. Each iteration differences along the previous
    Hessian's eigenvectors, so very narrow and very wide directions both get a suitable step.
    ``step_scale`` sets the first steps. It is below ``prior_scale`` where modes are narrow.
    """
    covariance_factor = np.diag(step_scale) * 1e-3
    value, gradient = potential(z)
    for iteration in range(_MAX_NEWTON_ITERATIONS):
        steps = 0.02 * covariance_factor
        differences = np.stack(
            [potential(z + step)[1] - potential(z - step)[1] for step in steps.T]
        )
        hessian = prior_scale[:, None] * np.linalg.solve(2 * steps.T, differences) * prior_scale
        curvatures, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        curvatures = np.maximum(np.abs(curvatures), _MIN_CURVATURE)
        covariance_factor = prior_scale[:, None] * eigenvectors / np.sqrt(curvatures)
        whitened_gradient = covariance_factor.T @ gradient
        for step_length in 0.5 ** np.arange(8):
            trial = z - step_length * covariance_factor @ whitened_gradient
            if (result := potential(trial))[0] < value:
                z, (value, gradient) = trial, result
                break
        if iteration and whitened_gradient @ whitened_gradient < 1e-4:
            break
    # The Cholesky factor, unlike eigenvectors, has no arbitrary signs that rounding could flip.
    upper = np.linalg.qr(covariance_factor.T, mode="r")
    return Mode(z, value, upper.T * np.sign(np.diag(upper)))
