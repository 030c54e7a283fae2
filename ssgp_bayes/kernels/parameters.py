"""Validation and formatting of parameters: numbers, arrays, tracers, durations and priors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import (
    Distribution,
    LogNormal,
    Normal,
    TransformedDistribution,
    constraints,
    transforms,
)
from numpyro.distributions.transforms import AffineTransform as Affine

from ssgp_bayes.data.arrays import is_traced, to_float_array
from ssgp_bayes.data.durations import Duration, is_duration, read_duration
from ssgp_bayes.data.units import require_no_unit

Parameter = Any
"""A fixed number, array or duration; a NumPyro distribution as a prior; or ``None`` if omitted."""


@dataclass(frozen=True)
class Role:
    """The meaning of a parameter, which determines its range, its unit and its default prior.

    A parameter is finite and positive, unless its role allows more. ``noun`` names it in errors.
    With ``may_be_vector`` it may have an entry for each dimension of the inputs, and with
    ``in_time_units`` it may be a duration.

    Example:
        >>> sb.custom.VARIANCE.range
        'finite and not negative'
        >>> sb.custom.Role("a skew", may_be_negative=True).range
        'finite'
    """

    noun: str
    may_be_zero: bool = False
    may_be_negative: bool = False
    may_be_vector: bool = False
    in_time_units: bool = False
    entry_count: int | None = None
    """The length of a vector, if that is not the number of dimensions of the times."""
    default_range: tuple[float, float] | None = None
    """The central 95% of a log-normal default prior, for a parameter with no unit."""

    @property
    def range(self) -> str:
        if self.may_be_negative:
            return "finite"
        return "finite and not negative" if self.may_be_zero else "finite and positive"

    def is_in_range(self, value: Any) -> Any:
        lower_bound = -np.inf if self.may_be_negative else 0.0
        is_above_bound = value >= lower_bound if self.may_be_zero else value > lower_bound
        return is_above_bound & (value < np.inf)


VARIANCE = Role("a variance", may_be_zero=True)
LENGTH = Role("a length scale", may_be_vector=True, in_time_units=True)
COLUMN_LENGTH = Role("a length scale", may_be_vector=True)
LAG = Role("a lag", may_be_negative=True, in_time_units=True)
LOCATION = Role("a location", may_be_negative=True)
WIDTH = Role("a width", in_time_units=True)
PERIOD = Role("a period", in_time_units=True)
SHAPE = Role("a shape parameter")
QUALITY = Role("a quality factor")
NOISE = Role("a standard deviation", may_be_zero=True)
MEAN = Role("a mean", may_be_negative=True)

BATCH_HINT = "For a batch, use sb.GaussianProcess, sb.gp_factor or jax.vmap."


class ComputedPeriod(float):
    """A period converted from a JAX array, such as a draw. It is exempt from the unit check."""


def is_prior(value: Parameter) -> bool:
    return isinstance(value, Distribution)


def get_parameter_shape(value: Parameter) -> tuple[int, ...]:
    return value.shape() if is_prior(value) else np.shape(value)


def read_parameter(
    value: Parameter, role: Role, path: str, *, allow_batch: bool = False
) -> Parameter:
    """Validate the concrete parts of ``value``, and return it in the form that kernels store.

    With ``allow_batch``, it may have any shape, which is validated once the inputs are known.
    """
    if value is None:
        return None
    if is_prior(value):
        check_shape(value, role, path, allow_batch)
        check_support(value, role, path)
        return value
    if is_duration(value) or isinstance(value, Duration):
        if not role.in_time_units:
            raise TypeError(f"{path} is {value!r}, but it has no unit of time. Give a number.")
        value = value if isinstance(value, Duration) else read_duration(value, path)
    require_no_unit(value, path, "in the units of t and y")
    array = to_float_array(value, path)
    check_shape(array, role, path, allow_batch)
    if not isinstance(array, np.ndarray):
        return array
    if not (is_in_range := role.is_in_range(array)).all():
        index = tuple(np.argwhere(~is_in_range)[0].tolist())
        raise ValueError(
            f"{path}{list(index) or ''} is {format_value(array[index])}, but {role.noun} is "
            f"{role.range}. Give a value in that range."
        )
    if array.ndim:
        array.flags.writeable = False
        return array
    if role == PERIOD and isinstance(value, jax.Array):
        return ComputedPeriod(array)
    return value if isinstance(value, Duration | ComputedPeriod) else float(array)


def to_numeric_value(value: Parameter, role: Role, path: str, default: float) -> Any:
    """Return ``value`` as an array, or ``default`` if it is ``None``.

    A traced value outside the range of ``role`` becomes NaN, which propagates to the result.
    """
    if is_prior(value):
        raise TypeError(
            f"{path} is a prior ({type(value).__name__}), but a number is needed here. "
            "To sample it, use sb.gp_factor inside a NumPyro model, or sb.fit."
        )
    if is_traced(value):
        return jnp.where(role.is_in_range(value), value, jnp.nan)
    return np.asarray(default if value is None else value, dtype=float)


def make_log_normal_prior(
    central_interval: tuple[float, float], floor: float = 0.0
) -> Distribution:
    """Return ``floor`` plus a log-normal with about 95% of its mass in ``central_interval``."""
    low, high = map(math.log, central_interval)
    prior = LogNormal((low + high) / 2, max(0.5, (high - low) / 4))
    shift = Affine(floor, 1.0, constraints.positive)
    return TransformedDistribution(prior, shift) if floor else prior


def format_value(value: Parameter) -> str:
    """Format a parameter to 7 digits. Saved files and file names depend on this text."""
    return _format_parameter(value, lambda number, width: f"{number:.7g}", math.inf)


def format_precisely(value: Parameter) -> str:
    """Format a parameter with the digits that it was given, or that its prior's width needs."""
    return _format_parameter(value, _format_number, math.inf)


def _format_number(number: float, width: float) -> str:
    if float(text := f"{number:.12g}") == number:
        return text
    ratio = abs(number) / width
    digits = math.ceil(math.log10(ratio)) + 3 if 0 < ratio < math.inf else 0
    return f"{number:.{min(max(digits, 7), 17)}g}"


def _get_width(prior: Distribution) -> float:
    """Return the minimum of a prior's scale and range, or infinity if it has neither."""
    fields = vars(prior)
    widths = [fields.get("scale", math.inf)]
    if {"low", "high"} <= fields.keys():
        widths.append(np.subtract(fields["high"], fields["low"]))
    if "scale_tril" in fields:
        widths.append(np.abs(fields["scale_tril"]).max(axis=-1))
    if "base_dist" in fields:
        widths.append(_get_width(fields["base_dist"]))
    return min(float(np.asarray(width).min()) for width in widths) or math.inf


def _format_parameter(
    value: Parameter, format_number: Callable[[float, float], str], width: float
) -> str:
    def format_part(part: Parameter) -> str:
        return _format_parameter(part, format_number, width)

    if is_prior(value) and not is_traced(value):
        width = _get_width(value)
    if is_prior(value) and isinstance(shift := getattr(value, "transforms", [0])[-1], Affine):
        types = [type(each) for each in (value.base_dist, *value.transforms)]
        if types == [Normal, transforms.ExpTransform, Affine] and np.all(shift.scale == 1):
            log_normal_text = format_part(value.base_dist).replace("Normal", "LogNormal")
            return f"{format_part(shift.loc)} + {log_normal_text}"
    if is_prior(value):
        arguments = [getattr(value, name) for name in value.arg_constraints if name in vars(value)]
        if hasattr(value, "base_dist") and (not arguments or "Truncated" in type(value).__name__):
            arguments = [value.base_dist, *arguments]
        return f"{type(value).__name__}({', '.join(map(format_part, arguments))})"
    if is_traced(value):
        return "<traced>"
    if np.ndim(value):
        return f"[{', '.join(map(format_part, np.asarray(value)))}]"
    return format_number(float(value), width) + (" days" if isinstance(value, Duration) else "")


def check_shape(value: Parameter, role: Role, path: str, allow_batch: bool = False) -> None:
    """Raise ``ValueError`` if ``value`` is empty, or is batched and ``allow_batch`` is false."""
    shape, subject = (
        get_parameter_shape(value),
        f"{path} has a prior of" if is_prior(value) else f"{path} has",
    )
    if 0 in shape:
        raise ValueError(f"{subject} shape {shape}, which is empty. Give at least one number.")
    if len(shape) > role.may_be_vector and not allow_batch:
        expected = "a single number" + (", or one for each dimension" if role.may_be_vector else "")
        raise ValueError(
            f"{subject} shape {shape}, but here {role.noun} is {expected}. {BATCH_HINT}"
        )


def check_support(prior: Distribution, role: Role, path: str) -> None:
    """Raise ``ValueError`` if ``prior`` is discrete, or allows a sign that ``role`` does not."""
    subject = f"{path} has the prior {type(prior).__name__}"
    support: Any = prior.support
    if support.is_discrete:
        raise ValueError(f"{subject}, which is discrete. Use a continuous prior.")
    lower_bound = getattr(getattr(support, "base_constraint", support), "lower_bound", -np.inf)
    if not (role.may_be_negative or is_traced(lower_bound) or np.all(np.asarray(lower_bound) >= 0)):
        raise ValueError(
            f"{subject}, which allows negative values, but {role.noun} is positive. "
            "Use a prior on the positive numbers, such as LogNormal."
        )
