"""Continuous-time autoregressive moving-average processes."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from ssgp_bayes.data.arrays import check_count
from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TemporalKernel
from ssgp_bayes.kernels.distance import compute_lag
from ssgp_bayes.kernels.fields import setting
from ssgp_bayes.kernels.keyed import KeyedKernel
from ssgp_bayes.kernels.parameters import LENGTH, PERIOD, QUALITY, VARIANCE, Parameter, Role
from ssgp_bayes.kernels.paths import check_paths
from ssgp_bayes.statespace.carma import CARMAProcess, Factor
from ssgp_bayes.statespace.model import StateSpace

MAX_ORDER = 10
_FACTOR_QUALITY = replace(QUALITY, default_range=(0.05, 20.0))


class CARMA(KeyedKernel, TemporalKernel):
    p: int = setting(1)
    q: int = setting(0)

    def get_roles(self) -> dict[str, Role]:  # type: ignore[override]
        roles = {"variance": VARIANCE}
        # A zero of the spectrum is no peak, so its period is not searched for in the periodogram.
        for prefix, order, period_role in (("", self.p, PERIOD), ("ma_", self.q, LENGTH)):
            for keys in _list_factor_keys(prefix, order):
                factor_roles = (period_role, _FACTOR_QUALITY) if len(keys) == 2 else (LENGTH,)
                roles |= zip(keys, factor_roles, strict=True)
        return roles

    def list_exchangeable_fields(self) -> list[list[str]]:
        return [
            [keys[0] for keys in _list_factor_keys(prefix, order) if self._is_free_quadratic(keys)]
            for prefix, order in (("", self.p), ("ma_", self.q))
        ]

    def covariance(self, x: Points, y: Points) -> Covariance:
        compute_row = jax.checkpoint(jax.vmap(self._build_process().compute_covariance))
        return jax.lax.map(compute_row, compute_lag(x, y))

    def state_space(self) -> StateSpace:
        return StateSpace((self._build_process(),))

    @property
    def differentiable(self) -> bool:
        return self.p - self.q > 1

    def _is_free_quadratic(self, keys: tuple[str, ...]) -> bool:
        return len(keys) == 2 and all(self.values[key] is None for key in keys)

    def _build_process(self) -> CARMAProcess:
        def read_factor(keys: tuple[str, ...]) -> Factor:
            time_scale, *quality = (jnp.reshape(self.values[key], ()) for key in keys)
            return (2 * jnp.pi / time_scale, 0.5 / quality[0]) if quality else (1 / time_scale,)

        ar, ma = _list_factor_keys("", self.p), _list_factor_keys("ma_", self.q)
        return CARMAProcess(self.variance, [*map(read_factor, ar)], [*map(read_factor, ma)])


def _list_factor_keys(prefix: str, order: int) -> list[tuple[str, ...]]:
    quadratic = [(f"{prefix}period{i}", f"{prefix}quality{i}") for i in range(1, order // 2 + 1)]
    return [*quadratic, *[(f"{prefix}length_scale",)] * (order % 2)]


def carma_kernel(*, p: int, q: int = 0, name: str | None = None, **parameters: Parameter) -> Kernel:
    """The CARMA(p, q) process, whose power spectrum is proportional to ``|b(iω) / a(iω)|²``.

    The polynomials ``a`` and ``b`` are given by their factors, so any positive values are
    stationary. ``a`` has ``p // 2`` factors ``s² + s ω / quality + ω²``, with ``ω = 2π / period``,
    whose roots are real if ``quality`` is at most 1/2. An odd ``p`` adds ``s + 1 / length_scale``.

    Args:
        p: The degree of ``a``, from 1 to 10.
        q: The degree of ``b``, which is below ``p``.
        name: The prefix of the parameters' paths.
        **parameters: ``variance``, which is that of the process; ``period1``, ``quality1``,
            ``period2`` and so on, and ``length_scale``; and those of ``b``, which start with
            ``ma_``. :func:`fit` orders omitted periods from the longest.

    Example:
        >>> list(sb.kernel_parameters(sb.carma_kernel(p=3, q=1, variance=2.0)))
        ['variance', 'period1', 'quality1', 'length_scale', 'ma_length_scale']
    """
    check_count(p, "p", minimum=1)
    check_count(q, "q", minimum=0)
    if not q < p <= MAX_ORDER:
        raise ValueError(f"p is {p} and q is {q}. Give q < p ≤ {MAX_ORDER}.")
    kernel = CARMA(parameters, p=int(p), q=int(q), name=name)
    check_paths(parameters, kernel.get_roles())
    return kernel
