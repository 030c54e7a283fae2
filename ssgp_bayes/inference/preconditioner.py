"""The coordinates in which NUTS runs: a softplus warp of each axis, and a dense mass matrix.

If the data bound a scale parameter only from above, as with a small noise, the density of its
logarithm has a long tail on one side and falls steeply on the other. No mass matrix suits both, so
NUTS mixes slowly or diverges. The warp ``z = warp_location + log(softplus(x)) / warp_rate`` is
linear along the long tail, and makes the steep side of the potential approximately quadratic. It
also straightens a ridge on which two variances have a constant sum.

The warps and the matrix minimize the Fisher divergence between the warm-up draws and a Gaussian.
That uses the gradient at each draw too, so it needs far fewer draws than a sample covariance.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpyro.distributions import transforms

from ssgp_bayes.inference.optimization import Mode, SquareMatrix

Points = Float[np.ndarray, "*draws dimension"]

# With `warp_location` this far from the draws, the warp is linear to within rounding error.
_LINEAR_WARP_OFFSET_SD = 60.0
# Pairs of rate and location, in the axis' standard deviations. A negative rate suits a potential
# that is steep on the left.
_CANDIDATE_WARPS = [(1.0, _LINEAR_WARP_OFFSET_SD)] + [
    (sign * rate, sign * location)
    for sign in (1, -1)
    for rate in (0.3, 0.6, 1.0, 1.6)
    for location in (-2.0, -1.0, 0.0, 1.0)
]
_MAX_WARPED_AXES = 12
# A new preconditioner must reduce the Fisher divergence by the sum of these two.
_MIN_RELATIVE_IMPROVEMENT, _MIN_IMPROVEMENT_PER_DIMENSION = 0.1, 0.02


class Preconditioner(NamedTuple):
    """A map between the sampler's coordinates ``x`` and the unconstrained parameters ``z``."""

    warp_location: Any
    warp_rate: Any
    inverse_mass_factor: Any
    """A matrix ``L`` such that ``L Lᵀ`` is the inverse mass matrix of the dense block of ``x``.
    The diagonal block has unit mass."""

    @classmethod
    def from_mode(cls, mode: Mode) -> Preconditioner:
        """Return the linear preconditioner that whitens the Gaussian of ``mode``."""
        sd = mode.sd
        factor = mode.covariance_cholesky / sd[: mode.dense_dimension, None]
        return cls(mode.z + _LINEAR_WARP_OFFSET_SD * sd, 1 / sd, factor)

    def build_transform(self) -> transforms.Transform:
        """Return the transform from ``x`` to ``z``."""
        return transforms.ComposeTransform(
            [
                transforms.SoftplusTransform(),
                transforms.ExpTransform().inv,
                transforms.AffineTransform(self.warp_location, 1 / self.warp_rate),
            ]
        )

    def to_sampler_coordinates(self, z: Points, gradient: Points) -> tuple[Points, Points, Points]:
        """Return ``x``, the gradient of the potential of ``x``, and ``log |dz/dx|``."""
        softplus = np.exp(np.clip(self.warp_rate * (z - self.warp_location), -700, 700))
        sigmoid = -np.expm1(-softplus)
        ratio = sigmoid / softplus
        x_gradient = gradient * ratio / self.warp_rate - (1 - sigmoid) + ratio
        return softplus + np.log(sigmoid), x_gradient, np.log(ratio / np.abs(self.warp_rate))

    def pull_back_gradient(self, z: Points, x_gradient: Points) -> Points:
        """Convert the gradient of the potential of ``x`` to that of the potential of ``z``."""
        _, offset, log_jacobians = self.to_sampler_coordinates(z, np.zeros_like(z))
        return (x_gradient - offset) * np.sign(self.warp_rate) * np.exp(-log_jacobians)


def fit_preconditioner(
    current: Preconditioner, z: Points, gradient: Points
) -> Preconditioner | None:
    """Fit a preconditioner to the draws. Return ``None`` unless it clearly beats ``current``."""
    factor = current.inverse_mass_factor
    dense, diagonal = slice(len(factor)), slice(len(factor), None)
    if len(np.unique(z[:, 0])) < 4 * len(factor):
        return None
    x, x_gradient, _ = current.to_sampler_coordinates(z, gradient)
    x -= x.mean(axis=0)
    mismatch = np.linalg.solve(factor, x[:, dense].T).T - x_gradient[:, dense] @ factor
    current_divergence = (
        mismatch.var(axis=0).sum() + (x - x_gradient)[:, diagonal].var(axis=0).sum()
    )

    dense_block, divergence = _fit_dense_block(z[:, dense], gradient[:, dense])
    # Each coordinate of the diagonal block is only rescaled.
    z, gradient = z[:, diagonal], gradient[:, diagonal]
    sd = np.sqrt(z.std(axis=0) / gradient.std(axis=0))
    divergence += (z / sd - gradient * sd).var(axis=0).sum()
    min_improvement = _MIN_IMPROVEMENT_PER_DIMENSION * len(factor)
    if divergence > (1 - _MIN_RELATIVE_IMPROVEMENT) * current_divergence - min_improvement:
        return None
    return Preconditioner(
        np.append(dense_block.warp_location, z.mean(axis=0) + _LINEAR_WARP_OFFSET_SD * sd),
        np.append(dense_block.warp_rate, 1 / sd),
        dense_block.inverse_mass_factor,
    )


def _fit_dense_block(z: Points, gradient: Points) -> tuple[Preconditioner, float]:
    """Select each axis' warp greedily, and return the result with its Fisher divergence."""
    center, sd = z.mean(axis=0), z.std(axis=0)
    best = Preconditioner(center + _LINEAR_WARP_OFFSET_SD * sd, 1 / sd, None)
    x, x_gradient, _ = best.to_sampler_coordinates(z, gradient)
    divergence = _fit_gaussian(x, x_gradient)[1]
    axes = list(np.argsort(-z.var(axis=0) * gradient.var(axis=0))[:_MAX_WARPED_AXES])
    # Two passes, since a ridge becomes straight only when both of its axes are warped.
    for axis in axes + axes:
        threshold = divergence - max(_MIN_IMPROVEMENT_PER_DIMENSION, 0.02 * divergence)
        for rate, location in _CANDIDATE_WARPS:
            trial = Preconditioner(center[axis] + location * sd[axis], rate / sd[axis], None)
            trial_x, trial_gradient = x.copy(), x_gradient.copy()
            trial_x[:, axis], trial_gradient[:, axis], _ = trial.to_sampler_coordinates(
                z[:, axis], gradient[:, axis]
            )
            if (trial_divergence := _fit_gaussian(trial_x, trial_gradient)[1]) < threshold:
                best.warp_location[axis] = trial.warp_location
                best.warp_rate[axis] = trial.warp_rate
                x, x_gradient = trial_x, trial_gradient
                divergence = threshold = trial_divergence
    return best._replace(inverse_mass_factor=_fit_gaussian(x, x_gradient)[0]), divergence


def _fit_gaussian(x: Points, gradient: Points) -> tuple[SquareMatrix, float]:
    """Solve ``Σ cov(gradient) Σ = cov(x)``. Return a factor of ``Σ`` and the Fisher divergence."""
    x, gradient = x - x.mean(axis=0), gradient - gradient.mean(axis=0)
    cholesky = np.linalg.cholesky(x.T @ x / len(x))
    whitened = gradient @ cholesky
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened / len(x))
    eigenvalues = np.maximum(eigenvalues, 1e-2)  # They are at least 1, except for sampling error.
    divergence = 2 * (np.sqrt(eigenvalues).sum() - np.vdot(x, gradient) / len(x))
    return cholesky @ (eigenvectors * eigenvalues**-0.25) @ eigenvectors.T, float(divergence)
