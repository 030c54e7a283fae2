"""A sum of Matérn × cosine terms, each of which is one peak of the power spectrum."""

import jax.numpy as jnp

from ssgp_bayes.data.arrays import check_count
from ssgp_bayes.kernels.base import Covariance, Kernel, Points, Sum, TemporalKernel
from ssgp_bayes.kernels.cosine import Cosine
from ssgp_bayes.kernels.fields import parameter, setting
from ssgp_bayes.kernels.matern import Matern
from ssgp_bayes.kernels.parameters import LENGTH, PERIOD, VARIANCE, Parameter
from ssgp_bayes.statespace.model import StateSpace


class SpectralPeak(TemporalKernel):
    variance: Parameter = parameter(VARIANCE)
    period: Parameter = parameter(PERIOD)
    length_scale: Parameter = parameter(LENGTH)
    nu: float = setting(1.5)

    def __check_init__(self) -> None:
        Matern(nu=self.nu)  # It validates nu.

    def covariance(self, x: Points, y: Points) -> Covariance:
        envelope, cosine = self._build_factors()
        return envelope.covariance(x, y) * cosine.covariance(x, y)

    def state_space(self) -> StateSpace:
        envelope, cosine = self._build_factors()
        return envelope.state_space() * cosine.state_space()

    @property
    def differentiable(self) -> bool:
        return self.nu > 1

    def _build_factors(self) -> tuple[Matern, Cosine]:
        envelope = Matern(self.variance, self.length_scale, nu=self.nu)
        return envelope, Cosine(jnp.ones(()), self.period)


def spectral_mixture_kernel(
    component_count: int, *, nu: float = 1.5, name: str | None = None
) -> Kernel:
    """A sum of ``component_count`` products of a Matérn-``nu`` kernel and a cosine.

    Each has a ``variance``, a ``period`` and a ``length_scale``, at paths such as
    ``kernel1.period``. :func:`fit` starts the periods at the periodogram's peaks, and orders them
    from the longest. To fix them or give them priors, use :func:`update_kernel_parameters`.

    Example:
        >>> list(sb.kernel_parameters(sb.spectral_mixture_kernel(2))["kernel2"])
        ['variance', 'period', 'length_scale']
    """
    check_count(component_count, "component_count", minimum=1)
    return Sum(tuple(SpectralPeak(nu=nu) for _ in range(component_count)), name=name)
