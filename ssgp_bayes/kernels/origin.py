"""The base class of nonstationary kernels that are defined relative to an origin."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.data.durations import Duration, read_duration
from ssgp_bayes.data.times import Times
from ssgp_bayes.data.units import is_time_quantity, require_no_unit
from ssgp_bayes.kernels.base import Kernel, Points
from ssgp_bayes.kernels.fields import parameter, setting
from ssgp_bayes.kernels.parameters import VARIANCE, Parameter


class KernelWithOrigin(Kernel):
    """A kernel of the time since ``origin``: a number, a date, or a number per dimension."""

    origin: Any = setting()
    origin_offset: Any = eqx.field(default=None, kw_only=True)
    """The coordinate of the origin. It is not static, so new data cause no recompilation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_time_quantity(self.origin) and not np.ndim(self.origin):
            self.origin = read_duration(self.origin, "origin")
        require_no_unit(self.origin, "origin", "in the unit of t")
        # A setting must be hashable, and the repr of a NumPy scalar would include its type.
        if np.asarray(self.origin).dtype.kind in "iuf" and not isinstance(self.origin, Duration):
            coordinates = np.asarray(self.origin, dtype=float)
            self.origin = tuple(coordinates.tolist()) if coordinates.ndim else float(coordinates)

    def with_default_origin(self, first_time: Any) -> Kernel:
        return self.replace(origin=first_time) if self.origin is None else self

    def bind_to_time_axis(self, prefix: str, times: Times) -> Kernel:
        leaf = super().bind_to_time_axis(prefix, times)
        origin = times.to_coordinate(self.origin, f"{prefix}origin")
        if origin.shape not in [(), times.values.shape[1:]]:
            raise ValueError(
                f"{prefix}origin has {len(origin)} entries, but the inputs have shape "
                f"{times.values.shape}. Give a single number, or one for each dimension."
            )
        return leaf.replace(origin=None, origin_offset=origin)

    @property
    def origin_time(self) -> Float[Array, ""]:
        return jnp.reshape(0.0 if self.origin_offset is None else self.origin_offset, ())

    @property
    def kink_time(self) -> Float[Array, ""]:
        """The time at which the covariance may not be smooth, where quadrature splits."""
        return self.origin_time

    def subtract_origin(self, x: Points) -> Points:
        return x - self.origin_offset


class AnchoredKernel(KernelWithOrigin):
    """A kernel whose process is 0 at ``origin``."""

    variance: Parameter = parameter(VARIANCE)
