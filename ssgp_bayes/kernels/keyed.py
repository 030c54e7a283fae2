"""The base class of kernels whose set of parameters depends on their settings."""

import dataclasses
from typing import Any

import equinox as eqx

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import Parameter, read_parameter


class KeyedKernel(Kernel):
    """A kernel whose parameters are the entries of ``values``. ``get_roles`` lists their keys."""

    values: dict[str, Parameter] = eqx.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check_name()
        self.values = {
            key: read_parameter(self.values.get(key), role, key, allow_batch=True)
            for key, role in self.get_roles().items()
        }

    def __getattr__(self, key: str) -> Parameter:
        if key != "values" and key in self.values:
            return self.values[key]
        raise AttributeError(key)

    def replace(self, **changes: Any) -> Kernel:
        values = self.values | {key: changes.pop(key) for key in self.values if key in changes}
        changes.setdefault("values", values)
        return dataclasses.replace(self, **changes)
