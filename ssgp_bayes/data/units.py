"""Physical units of astropy objects, read by duck typing so that astropy is not imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def get_unit(value: Any) -> str | None:
    """Return the unit of an astropy quantity or column, or ``None`` for any other value."""
    unit: Any = getattr(value, "unit", None)
    return str(unit) if hasattr(unit, "physical_type") else None


def is_time_quantity(value: Any) -> bool:
    """Return whether ``value`` is an astropy quantity whose unit is a unit of time."""
    return get_unit(value) is not None and value.unit.is_equivalent("d")


def strip_unit(value: Any) -> np.ndarray:
    """Return the numbers of a quantity as float64, with NaN for each masked entry."""
    return np.where(np.ma.getmask(value), np.nan, np.asarray(value, dtype=float))


def convert_unit(value: Any, name: str, unit: str | None, reference: str) -> Any:
    """Return a quantity as plain numbers in ``unit``, which is the unit of ``reference``.

    The values of a dict are converted one by one. A value with no unit is returned unchanged.
    """
    if isinstance(value, Mapping):
        return {key: convert_unit(each, name, unit, reference) for key, each in value.items()}
    if (value_unit := get_unit(value)) is None:
        return value
    if value_unit == (unit or ""):
        return strip_unit(value)
    if unit is None:
        raise ValueError(
            f"{name} is in {value_unit}, but {reference} has no unit. Give {reference} a unit too, "
            f"or give {name} as plain numbers in the unit of {reference}."
        )
    # Conversion of a logarithmic unit is nonlinear, so it is invalid for a standard deviation.
    factors = value.unit.to(unit, [1.0, 2.0]) if value.unit.is_equivalent(unit) else [np.nan] * 2
    if not np.isclose(factors[1], 2 * factors[0], atol=0):
        raise ValueError(
            f"{name} is in {value_unit!r}, which is not a multiple of {unit!r}, the unit of "
            f"{reference}. Give {name} in that unit."
        )
    return strip_unit(value) * factors[0]


def convert_to_y_unit(y: Any, **arguments: Any) -> list[Any]:
    """Return the values of ``arguments``, with each quantity as numbers in the unit of ``y``."""
    return [convert_unit(value, name, get_unit(y), "y") for name, value in arguments.items()]


def strip_common_unit(**arguments: Any) -> tuple[str | None, list[Any]]:
    """Return the common unit of the quantities in ``arguments``, and the unitless values.

    Raise ``ValueError`` for different units: without ``y``, the unit of the kernel's variance would
    be ambiguous.
    """
    units = {name: unit for name, x in arguments.items() if (unit := get_unit(x)) is not None}
    if len(set(units.values())) > 1:
        description = " and ".join(f"{name} is in {unit!r}" for name, unit in units.items())
        raise ValueError(f"{description}. Convert them to the unit of y, with .to(y.unit).")
    values = [strip_unit(x) if name in units else x for name, x in arguments.items()]
    return next(iter(units.values()), None), values


def require_no_unit(value: Any, name: str, expected: str) -> None:
    """Raise ``TypeError`` if ``value`` has a unit. Use it where no target unit is known."""
    if unit := get_unit(value):
        raise TypeError(
            f"{name} is in {unit}, but it cannot be converted here. Give plain numbers "
            f"{expected}, for example with .to_value(unit)."
        )
