"""The binomial and Bernoulli likelihoods, with a logit link."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ssgp_bayes.data.arrays import FloatArray, raise_if_any_row
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.likelihoods.counts import check_counts


class Binomial(Likelihood):
    size_name = "trials"
    mean_scales_with_size = True

    def distribution(self, f: FloatArray, size: FloatArray) -> dist.Distribution:
        return dist.BinomialLogits(f, size, validate_args=False)

    def guess(self, y: FloatArray, size: FloatArray) -> FloatArray:
        return jnp.log((y + 0.5) / (size - y + 0.5))

    @staticmethod
    def response(f: FloatArray) -> FloatArray:
        return jax.nn.sigmoid(f)

    def estimate_intercept(self, y: np.ndarray, size: np.ndarray) -> float:
        return float(self.guess(y.sum(), size.sum()))

    def check_size(self, size: np.ndarray) -> None:
        check_counts(size, "trials")

    def check_observations(self, y: np.ndarray, size: np.ndarray) -> None:
        check_counts(y, "y")
        raise_if_any_row(y > size, "y is above trials", "Give y as the number of successes.")


class Bernoulli(Binomial):
    def distribution(self, f: FloatArray, size: FloatArray) -> dist.Distribution:
        return dist.BinomialLogits(f, 1, validate_args=False)

    def check_observations(self, y: np.ndarray, size: np.ndarray) -> None:
        remedy = "Give booleans, or use binomial_likelihood for successes out of several trials."
        raise_if_any_row(~np.isin(y, (0, 1)) & ~np.isnan(y), "y is neither 0 nor 1", remedy)


def bernoulli_likelihood() -> Likelihood:
    """``y`` is 1 or True with probability ``1 / (1 + exp(−f))``.

    Here ``f`` includes the mean and any covariates.

    Example:
        >>> rain = [True, True, False, True, True]
        >>> kernel, likelihood = sb.matern32_kernel(0.1, 5.0), sb.bernoulli_likelihood()
        >>> fitted = sb.fit(kernel, range(5), rain, likelihood=likelihood, method="map")
        >>> 0.5 < fitted.predict([5])["mean"].item() < 1
        True
    """
    return Bernoulli()


def binomial_likelihood(trials: ArrayLike) -> Likelihood:
    """``y`` of ``trials`` succeed, each with probability ``1 / (1 + exp(−f))``.

    ``trials`` is an integer, or one for each row. ``f`` includes the mean and any covariates.

    Example:
        >>> votes = [31, 28, 30, 32, 29]
        >>> kernel, likelihood = sb.matern32_kernel(0.1, 5.0), sb.binomial_likelihood(trials=100)
        >>> fitted = sb.fit(kernel, range(5), votes, likelihood=likelihood, method="map")
        >>> print(fitted.predict([5])["mean"].values.round(1))
        [0.3]
    """
    return Binomial(size=trials)
