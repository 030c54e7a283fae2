"""Read dynamax's ``ParamsLGSSM`` by field name, and validate every shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ssgp_bayes.data.arrays import (
    FloatArray,
    check_same_index,
    is_traced,
    raise_if_any_row,
    to_float_array,
)
from ssgp_bayes.kalman.general.system import LinearGaussianSystem

# The asymmetry and the negative variance that are accepted, as a fraction of a covariance's largest
# entry. This allows for a covariance that was computed in float32.
_RELATIVE_ROUNDING_TOLERANCE = 1e-5


def read_system(params: Any, emissions: Any, inputs: Any) -> LinearGaussianSystem:
    """Validate the arguments of ``lgssm_log_likelihood``, and convert them to arrays."""
    check_same_index(emissions=emissions, inputs=inputs)
    y = _read_table(emissions, "emissions")
    if isinstance(y, np.ndarray):
        raise_if_any_row(np.isinf(y), "emissions is infinite", "Use NaN to mark a missing value.")
    input_table = _read_inputs(inputs, len(y))
    reader = _ParameterReader(params, y)
    entry_count, state_count = y.shape[1], reader.count_states()
    R_diagonal, R_full = reader.read_emission_noise()
    return LinearGaussianSystem(
        initial_mean=reader.read_array("initial.mean", (state_count,)),
        initial_covariance=reader.read_covariance("initial.cov", state_count),
        A=reader.read_array("dynamics.weights", (state_count, state_count)),
        b=reader.read_offset("dynamics", state_count, input_table),
        Q=reader.read_covariance("dynamics.cov", state_count),
        H=reader.read_array("emissions.weights", (entry_count, state_count)),
        c=reader.read_offset("emissions", entry_count, input_table),
        R_diagonal=R_diagonal,
        R_full=R_full,
        emissions=jnp.asarray(y),
    )


def _read_table(value: Any, name: str) -> FloatArray:
    array = to_float_array(value, name)
    if array.ndim not in (1, 2) or not len(array) or (name == "emissions" and not array.size):
        raise ValueError(
            f"{name} has shape {array.shape}. Give a row for each time step and a column for each "
            "entry, and use jax.vmap for a batch of series."
        )
    return array[:, None] if array.ndim == 1 else array


def _read_inputs(inputs: Any, step_count: int) -> FloatArray:
    if inputs is None:
        return np.zeros((step_count, 0))
    input_table = _read_table(inputs, "inputs")
    if len(input_table) != step_count:
        raise ValueError(
            f"inputs has {len(input_table)} rows, but emissions has {step_count}. Give a row for "
            "each time step."
        )
    if isinstance(input_table, np.ndarray):
        raise_if_any_row(
            ~np.isfinite(input_table), "inputs is not finite", "Only emissions may be missing."
        )
    return input_table


class _ParameterReader:
    """Reads and validates the fields of ``params``, by paths such as ``"dynamics.cov"``."""

    def __init__(self, params: Any, emissions: FloatArray) -> None:
        self._params, self._emissions = params, emissions
        self._step_count, self._entry_count = len(emissions), int(emissions.shape[1])

    def count_states(self) -> int:
        mean = self._get_required("initial.mean")
        if mean.ndim != 1 or not mean.size:
            raise ValueError(
                f"params.initial.mean has shape {mean.shape}. Give a vector with an entry for "
                "each state, and use jax.vmap for a batch of models."
            )
        return len(mean)

    def read_array(self, path: str, shape: tuple[int, ...]) -> Array:
        return jnp.asarray(self._validate_array(path, self._get_required(path), shape))

    def read_covariance(self, path: str, size: int) -> Array:
        array = self._validate_array(path, self._get_required(path), (size, size))
        if isinstance(array, np.ndarray):
            used_entries = self._zero_unused_entries(path, array, 2)
            tolerance = _RELATIVE_ROUNDING_TOLERANCE * np.abs(used_entries).max()
            if np.abs(used_entries - used_entries.mT).max() > tolerance:
                raise ValueError(
                    f"params.{path} is not symmetric. Give the covariance matrix itself, or an "
                    f"array ({self._step_count}, {size}, {size}) of them, not a factor of it."
                )
            _raise_if_negative(path, np.diagonal(used_entries, axis1=-2, axis2=-1) + tolerance)
        return jnp.asarray(array)

    def read_emission_noise(self) -> tuple[Array | None, Array | None]:
        """Return ``(R_diagonal, R_full)``, one of which is ``None``, by dynamax's shape rule."""
        path, entry_count = "emissions.cov", self._entry_count
        array = self._get_required(path)
        if array.shape[-2:] == (entry_count, entry_count) or array.ndim > 2:
            full = self.read_covariance(path, entry_count)
            return (full[..., 0], None) if entry_count == 1 else (None, full)
        array = self._validate_array(
            path, array, (entry_count,), f", or ({entry_count}, {entry_count}) for correlated noise"
        )
        if isinstance(array, np.ndarray):
            _raise_if_negative(path, self._zero_unused_entries(path, array, 1))
        return jnp.asarray(array), None

    def read_offset(self, group: str, size: int, inputs: FloatArray) -> Array:
        """Return ``bias + input_weights @ inputs`` for ``group``."""
        total = jnp.zeros(size)
        if self._get_optional(f"{group}.bias") is not None:
            total = self.read_array(f"{group}.bias", (size,))
        path, input_count = f"{group}.input_weights", inputs.shape[1]
        if (weights := self._get_optional(path)) is None:
            return total
        if weights.ndim >= 2 and weights.shape[-1] != input_count:
            raise ValueError(
                f"params.{path} has {weights.shape[-1]} columns, but there are {input_count} "
                "inputs. Give inputs a column for each column of the weights."
            )
        weights = self._validate_array(path, weights, (size, input_count))
        if not input_count:
            return total
        if weights.ndim == 2:
            return total + inputs @ jnp.asarray(weights).T
        # Unused weights may be NaN, which must not reach the gradient with respect to the inputs.
        used_weights = jnp.where(self._compute_used_mask(path, weights, 2), weights, 0.0)
        return total + (used_weights * inputs[:, None, :]).sum(axis=-1)

    def _get_optional(self, path: str) -> FloatArray | None:
        group, field = path.split(".")
        try:
            value = getattr(getattr(self._params, group), field)
        except AttributeError:
            raise TypeError(
                f"params is a {type(self._params).__name__} with no {path}. Give dynamax's "
                "ParamsLGSSM, such as the first result of LinearGaussianSSM.initialize."
            ) from None
        if callable(value):
            value = jax.vmap(value)(jnp.arange(self._step_count))
        return None if value is None else to_float_array(value, f"params.{path}")

    def _get_required(self, path: str) -> FloatArray:
        if (array := self._get_optional(path)) is None:
            raise ValueError(
                f"params.{path} is None. Give it an array: only biases and input weights may be "
                "None."
            )
        return array

    def _validate_array(
        self, path: str, array: FloatArray, shape: tuple[int, ...], alternative: str = ""
    ) -> FloatArray:
        varying_shape = None if path.startswith("initial") else (self._step_count, *shape)
        if array.shape not in (shape, varying_shape):
            allowed = (
                f"{shape}, or {varying_shape} to vary over time" if varying_shape else f"{shape}"
            )
            hint = ""
            if path.startswith("dynamics") and array.shape == (self._step_count - 1, *shape):
                hint = " Entry t is the transition into step t, so add an entry 0, which is unused."
            raise ValueError(
                f"params.{path} has shape {array.shape}, but emissions has {self._step_count} "
                f"steps of {self._entry_count} entries and initial.mean has {self.count_states()} "
                f"states. Give it shape {allowed}{alternative}.{hint}"
            )
        if isinstance(array, np.ndarray):
            is_invalid = ~np.isfinite(self._zero_unused_entries(path, array, len(shape)))
            raise_if_any_row(
                is_invalid, f"params.{path} is not finite", "Only emissions may be missing."
            )
        return array

    def _zero_unused_entries(self, path: str, array: np.ndarray, rank: int) -> np.ndarray:
        """Return ``array`` with 0 at each entry that is not statically known to be used."""
        is_used = self._compute_used_mask(path, array, rank)
        return np.where(False if is_traced(is_used) else is_used, array, 0.0)

    def _compute_used_mask(
        self, path: str, array: FloatArray, rank: int
    ) -> Bool[np.ndarray | Array, "..."]:
        """Mark the entries of ``array`` that the filter uses. The others may have any value."""
        if array.ndim == rank:
            return np.array(True)
        if path.startswith("dynamics"):
            return (np.arange(self._step_count) > 0).reshape(-1, *(1,) * rank)
        observed = ~(jnp if is_traced(self._emissions) else np).isnan(self._emissions)
        if rank == 1:
            return observed
        return observed[:, :, None] & (observed[:, None, :] if path.endswith("cov") else True)


def _raise_if_negative(path: str, variances: np.ndarray) -> None:
    raise_if_any_row(
        variances < 0,
        f"params.{path} has a negative variance",
        "Every variance must be 0 or greater.",
    )
