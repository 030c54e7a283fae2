"""The Poisson and negative binomial likelihoods for counts, with a log link."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray, raise_if_any_row
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import Parameter, Role, make_log_normal_prior
from ssgp_bayes.likelihoods.base import Likelihood

# JAX's Poisson sampler uses float32, and its variance is wrong at rates well above this value.
_MAX_EXACT_SAMPLING_RATE = 1e5


def check_counts(values: np.ndarray, name: str) -> None:
    """Raise ``ValueError`` unless each entry of ``values`` is a non-negative integer or NaN."""
    remedy = "Counts must be non-negative integers. Set y to NaN to mark a missing row."
    raise_if_any_row((values < 0) | np.isinf(values), f"{name} is negative or infinite", remedy)
    raise_if_any_row(values % 1 > 0, f"{name} is fractional", remedy)


class Poisson(Likelihood):
    mean_scales_with_size = True

    def distribution(self, f: FloatArray, size: FloatArray) -> dist.Distribution:
        return dist.Poisson(size * jnp.exp(f), validate_args=False)

    def guess(self, y: FloatArray, size: FloatArray) -> FloatArray:
        return jnp.log((y + 0.5) / size)

    @staticmethod
    def response(f: FloatArray) -> FloatArray:
        return jnp.exp(f)

    def sample_observations(self, key: PRNGKeyArray, f: FloatArray, size: FloatArray) -> Array:
        rate, (poisson_key, normal_key) = size * jnp.exp(f), jax.random.split(key)
        normal_draws = jnp.round(rate + jnp.sqrt(rate) * jax.random.normal(normal_key, rate.shape))
        poisson_draws = jax.random.poisson(poisson_key, jnp.minimum(rate, _MAX_EXACT_SAMPLING_RATE))
        return jnp.where(rate < _MAX_EXACT_SAMPLING_RATE, poisson_draws, normal_draws)

    def estimate_intercept(self, y: np.ndarray, size: np.ndarray) -> float:
        return float(self.guess(y.sum(), size.sum()))

    def check_observations(self, y: np.ndarray, size: np.ndarray) -> None:
        check_counts(y, "y")


class NegativeBinomial(Poisson):
    concentration: Parameter = parameter(Role("a concentration"))

    def distribution(self, f: FloatArray, size: FloatArray) -> dist.Distribution:
        logits = f + jnp.log(size / self.concentration)
        return dist.NegativeBinomialLogits(self.concentration, logits, validate_args=False)

    def sample_observations(self, key: PRNGKeyArray, f: FloatArray, size: FloatArray) -> Array:
        rate_key, count_key = jax.random.split(key)
        factor = jax.random.gamma(rate_key, self.concentration, f.shape) / self.concentration
        return super().sample_observations(count_key, f, size * factor)

    def default_priors(self, y: np.ndarray) -> dict[str, dist.Distribution]:
        # If concentration is much larger than the mean count, the distribution is nearly Poisson.
        return {"concentration": make_log_normal_prior((0.3, max(100.0, 10 * y.mean())))}


def poisson_likelihood(exposure: ArrayLike | None = None) -> Likelihood:
    """``y ~ Poisson(exposure · exp(f))``. ``exposure`` is a number, or one for each row.

    Here ``f`` includes the mean and any covariates. ``exp(f)`` is the rate for a unit of exposure.

    Example:
        >>> cases, people = [21, 18, 44, 38, 41], [1000, 1000, 2000, 2000, 2000]
        >>> kernel, likelihood = sb.matern32_kernel(0.1, 5.0), sb.poisson_likelihood(people)
        >>> fitted = sb.fit(kernel, range(5), cases, likelihood=likelihood, method="map")
        >>> print(fitted.predict([5])["mean"].values.round(2))
        [0.02]
    """
    return Poisson(size=exposure)


def negative_binomial_likelihood(
    concentration: Parameter = None, exposure: ArrayLike | None = None
) -> Likelihood:
    """Overdispersed counts: mean ``μ = exposure · exp(f)``, variance ``μ + μ² / concentration``.

    ``concentration`` is a positive number or a prior, and has no unit. ``exposure`` and ``f`` are
    as in :func:`poisson_likelihood`.

    Example:
        >>> cases = [3, 19, 0, 8, 31]
        >>> kernel, likelihood = sb.matern32_kernel(0.1, 5.0), sb.negative_binomial_likelihood()
        >>> fitted = sb.fit(kernel, range(5), cases, likelihood=likelihood, method="map")
        >>> sorted(fitted.summary().index)
        ['concentration', 'mean']
    """
    return NegativeBinomial(concentration, size=exposure)
