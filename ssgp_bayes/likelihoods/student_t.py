"""The Student-t likelihood: heavy-tailed noise, for data with outliers."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import Parameter, Role, make_log_normal_prior
from ssgp_bayes.likelihoods.base import Likelihood, ScaleMixture
from ssgp_bayes.likelihoods.quadrature import Gaussian, TiltedMoments, compute_mixture_moments

_UNIT_GRID = np.linspace(0.0, 1.0, 32)[:, None]
# The integral over the precision is truncated where the log density is this far below its maximum.
_CUTOFF_NATS = 13.0


class StudentT(ScaleMixture):
    df: Parameter = parameter(Role("a number of degrees of freedom"))

    def distribution(self, f: FloatArray, size: FloatArray) -> dist.Distribution:
        return dist.StudentT(self.df, f, size, validate_args=False)

    def default_priors(self, y: np.ndarray) -> dict[str, dist.Distribution]:
        return {"df": make_log_normal_prior((0.4, 40.0), floor=1.0)}

    def compute_gradient_and_curvature(
        self, y: FloatArray, size: FloatArray, f: FloatArray
    ) -> tuple[Array, Array]:
        """Return the gradient, and the reweighted least-squares curvature, which is positive."""
        weight = (self.df + 1) / (self.df * size**2 + jnp.square(y - f))
        return weight * (y - f), weight

    def constrain_precisions(self, unconstrained: FloatArray) -> tuple[Array, Array]:
        u = unconstrained * self._log_precision_scale
        gamma = dist.Gamma(self.df / 2, self.df / 2, validate_args=False)
        return jnp.exp(u), gamma.log_prob(jnp.exp(u)) + u + jnp.log(self._log_precision_scale)

    def unconstrain_precisions(self, precisions: FloatArray) -> Array:
        return jnp.log(precisions) / self._log_precision_scale

    @property
    def _log_precision_scale(self) -> Array:
        """The scale of the log precisions relative to the sampler coordinates.

        For large ``df`` it is proportional to their prior standard deviation, which avoids a funnel
        between them and ``df``.
        """
        return (1 + jnp.asarray(self.df) / 4) ** -0.5

    def compute_tilted_moments(
        self, y: FloatArray, size: FloatArray, prior: Gaussian, approximation: Gaussian
    ) -> TiltedMoments:
        """Return the tilted moments by quadrature over the log precision ``u``.

        As a function of ``f``, the tilted density can have two distant modes. Given ``u``, the
        noise is normal with variance ``size² e⁻ᵘ``, and ``eᵘ`` has a gamma distribution.
        """
        half_df, residual = self.df / 2, y - prior.mean
        half_width = _CUTOFF_NATS / half_df + jnp.sqrt(2 * _CUTOFF_NATS / half_df)
        u_mode = -jnp.log1p((residual / size) ** 2 / self.df)
        # A smaller noise variance cannot explain a gross outlier, so the grid excludes it.
        min_noise_variance = (
            residual**2 / (2 * (_CUTOFF_NATS + (half_df + 0.5) * (1 - u_mode))) - prior.variance
        )
        low = u_mode - half_width
        high = -jnp.log(jnp.maximum(min_noise_variance / size**2, 1 / (1 + half_width)))
        u = low + (high - low) * _UNIT_GRID
        precision = jnp.exp(u)
        noise_variance = size**2 / precision
        inverse_variance = 1 / (prior.variance + noise_variance)
        gain = prior.variance * inverse_variance
        log_weights = half_df * (u - precision) - 0.5 * residual**2 * inverse_variance
        moments = compute_mixture_moments(
            log_weights, jnp.sqrt(inverse_variance), gain * residual, gain * noise_variance
        )
        node_spacing = (high - low) / (len(_UNIT_GRID) - 1)
        log_constant = (
            half_df * jnp.log(half_df)
            - gammaln(half_df)
            + jnp.log(node_spacing / np.sqrt(2 * np.pi))
        )
        return moments._replace(log_normalizer=moments.log_normalizer + log_constant)


def student_t_likelihood(df: Parameter = None) -> Likelihood:
    """``y = f + noise · e``, where ``e`` is Student's t with ``df`` degrees of freedom.

    ``df`` is a positive number or a prior. The scale ``noise`` is the fit's, in the units of ``y``,
    with any ``y_error`` in quadrature. ``f`` includes the mean and any covariates.

    Example:
        >>> y = [1.1, 0.9, 9.0, 1.0, 1.1]
        >>> kernel, likelihood = sb.matern32_kernel(0.1, 5.0), sb.student_t_likelihood(df=3.0)
        >>> fitted = sb.fit(kernel, range(5), y, noise=0.2, likelihood=likelihood, method="map")
        >>> print(fitted.predict([2])["mean"].values.round())
        [1.]
    """
    return StudentT(df)
