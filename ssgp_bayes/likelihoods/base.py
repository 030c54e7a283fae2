"""The base classes of likelihoods."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution

from ssgp_bayes.data.arrays import FloatArray, raise_if_any_row
from ssgp_bayes.kernels.fields import get_declared_roles
from ssgp_bayes.kernels.parameters import Parameter, read_parameter
from ssgp_bayes.likelihoods import quadrature
from ssgp_bayes.likelihoods.quadrature import Gaussian, TiltedMoments


class Likelihood(eqx.Module):
    """The distribution ``p(y | f, size)``, independent across rows. ``f`` is on the link scale.

    When ``distribution`` is called, every parameter is a number.

    Example:
        >>> class Waiting(sb.custom.Likelihood):
        ...     def distribution(self, f, size):
        ...         return dist.Exponential(jnp.exp(-f))
        ...
        ...     def guess(self, y, size):
        ...         return jnp.log(y)
        ...
        ...     response = staticmethod(jnp.exp)
        >>> print(Waiting().distribution(np.log(4.0), 1.0).mean.round(3))
        4.0
    """

    size: Any = eqx.field(default=None, kw_only=True)
    """A known scalar or per-row value, such as an exposure. The default is 1."""

    size_name: ClassVar[str] = "exposure"
    """The keyword that passes ``size`` to predictions: ``"exposure"`` or ``"trials"``."""
    has_noise: ClassVar[bool] = False
    """Whether ``size`` is instead the fit's ``noise`` and ``y_error``, added in quadrature."""
    mean_scales_with_size: ClassVar[bool] = False
    """Whether an observation's mean is ``size`` times ``response(f)``."""
    log_concave: ClassVar[bool] = True
    """Whether the density is log-concave in ``f``. The Laplace approximation requires this."""

    def __post_init__(self) -> None:
        for field, role in get_declared_roles(type(self)).items():
            setattr(self, field, read_parameter(getattr(self, field), role, field))

    @abstractmethod
    def distribution(self, f: FloatArray, size: FloatArray) -> Distribution:
        """Return the NumPyro distribution of each row's ``y``, with the shape of ``f``."""

    @abstractmethod
    def guess(self, y: FloatArray, size: FloatArray) -> FloatArray:
        """Return a finite estimate of ``f`` from each ``y`` alone, without using any parameter."""

    @staticmethod
    def response(f: FloatArray) -> FloatArray:
        """Apply the inverse link function, which must be increasing."""
        return f

    def estimate_intercept(self, y: np.ndarray, size: np.ndarray) -> float:
        """Return an estimate of ``f`` under the assumption that it is constant."""
        return float(np.median(self.guess(y, size)))

    def default_priors(self, y: np.ndarray) -> dict[str, Distribution]:
        """Return default priors by parameter name, to override those of the parameters' roles."""
        return {}

    def check_size(self, size: np.ndarray) -> None:
        """Raise ``ValueError`` if an entry of ``size`` is invalid. NaN marks a missing row."""
        is_invalid = (size <= 0) | np.isinf(size)
        remedy = "Give a positive, finite value, or set y to NaN in that row."
        raise_if_any_row(is_invalid, f"{self.size_name} is zero, negative or infinite", remedy)

    def check_observations(self, y: np.ndarray, size: np.ndarray) -> None:
        """Raise ``ValueError`` if an entry of ``y`` is outside the support. NaN is allowed."""
        example = self.replace(dict.fromkeys(self.parameters, 1.0))
        support = example.distribution(np.zeros(len(y)), np.nan_to_num(size, nan=1.0)).support
        assert support is not None
        is_invalid = ~np.asarray(support(y)) & ~np.isnan(y)
        raise_if_any_row(
            is_invalid,
            f"y is impossible under {self.display_name}",
            "Correct it, or set it to NaN.",
        )

    def sample_observations(self, key: PRNGKeyArray, f: FloatArray, size: FloatArray) -> Array:
        """Draw one observation for each entry of ``f``."""
        return jnp.asarray(self.distribution(f, size).sample(key))

    def compute_moments(self, f: FloatArray, size: FloatArray) -> tuple[Array, Array]:
        """Return the mean and variance of an observation given ``f``.

        Where the mean is undefined, return ``response(f)`` and an infinite variance.
        """
        distribution = self.distribution(f, size)
        has_mean = ~jnp.isinf(distribution.mean)
        mean = jnp.where(has_mean, distribution.mean, self.response(f))
        return mean, jnp.where(has_mean, distribution.variance, jnp.inf)

    def compute_gradient_and_curvature(
        self, y: FloatArray, size: FloatArray, f: FloatArray
    ) -> tuple[Array, Array]:
        """Return the first and the negated second derivative of the log density in ``f``."""
        compute_gradient = jax.grad(lambda f: self.distribution(f, size).log_prob(y).sum())
        gradient, second_derivative = jax.jvp(compute_gradient, (f,), (jnp.ones_like(f),))
        return gradient, -second_derivative

    def compute_tilted_moments(
        self, y: FloatArray, size: FloatArray, prior: Gaussian, approximation: Gaussian
    ) -> TiltedMoments:
        """Return the moments of the tilted distribution: ``prior`` times the likelihood.

        ``approximation`` is a Gaussian close to that product, and positions the quadrature nodes.
        """
        return quadrature.integrate_tilted_density(
            lambda f: self.distribution(f, size).log_prob(y), prior, approximation
        )

    @property
    def display_name(self) -> str:
        return type(self).__name__

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {field: getattr(self, field) for field in get_declared_roles(type(self))}

    def replace(self, values: Mapping[str, Any]) -> Likelihood:
        """Return a copy with the parameters in ``values`` and no ``size``. Ignore other keys."""
        changes = {field: values[field] for field in self.parameters if field in values}
        return dataclasses.replace(self, size=None, **changes)


class ScaleMixture(Likelihood):
    """Gaussian noise of variance ``size² / precision``, with a random precision for each row."""

    has_noise = True
    log_concave = False

    def guess(self, y: FloatArray, size: FloatArray) -> FloatArray:
        return y

    @abstractmethod
    def constrain_precisions(self, unconstrained: FloatArray) -> tuple[Array, Array]:
        """Return the precisions at ``unconstrained``, and each coordinate's log prior density."""

    @abstractmethod
    def unconstrain_precisions(self, precisions: FloatArray) -> Array:
        """Return the sampler coordinates of ``precisions``, inverting ``constrain_precisions``."""


def has_link(likelihood: Likelihood | None) -> bool:
    """Return whether the latent function enters through a link, and not with additive noise."""
    return likelihood is not None and not likelihood.has_noise
