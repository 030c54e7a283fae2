"""Several outputs of one function: output ``j`` is ``mean[j] + amplitude[j] f(t)`` plus noise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ssgp_bayes.data.arrays import FloatArray, is_traced
from ssgp_bayes.kernels.parameters import Role, is_prior
from ssgp_bayes.solvers.problem import Rows

OutputCodes = Int[np.ndarray, " n"]

AMPLITUDE = Role("an amplitude")
MAX_OUTPUT_COUNT = 200


class OutputParameters(NamedTuple):
    """The parameters of the outputs, as arrays with one number for each.

    Attributes:
        noise: The noise standard deviation.
        amplitude: The loading on the latent function.
        level: The constant mean, or its prior mean if it is marginalized.
        level_scale: The prior standard deviation of the constant mean, or ``None`` if no output's
            is marginalized. These constants are the leading columns of the design.
    """

    noise: FloatArray
    amplitude: FloatArray
    level: FloatArray
    level_scale: FloatArray | None

    @classmethod
    def from_entries(
        cls, noise: Sequence[Any], amplitude: Sequence[Any], means: Sequence[Any]
    ) -> OutputParameters:
        """Stack one number for each output. A mean may instead be a normal prior."""
        xp = jnp if is_traced(noise, amplitude, means) else np
        level = [mean.loc if is_prior(mean) else mean for mean in means]
        scale = [mean.scale if is_prior(mean) else 0.0 for mean in means]
        arrays = [xp.asarray(values, dtype=float) for values in (noise, amplitude, level, scale)]
        return cls._make([*arrays[:3], arrays[3] if any(map(is_prior, means)) else None])

    @property
    def column_count(self) -> int:
        """The number of design columns that belong to the outputs' constant means."""
        return 0 if self.level_scale is None else len(self.level_scale)

    def build_design(self, codes: OutputCodes, design: FloatArray | None) -> FloatArray | None:
        """Return ``design`` preceded by the columns of the marginalized constant means."""
        if self.level_scale is None:
            return design
        xp = jnp if is_traced(self, codes, design) else np
        columns = (codes[:, None] == np.arange(self.column_count)) * self.level_scale
        return columns if design is None else xp.hstack([columns, design])

    def add_offsets_and_noise(self, rows: Rows, codes: OutputCodes, noise_factors: Any) -> Rows:
        """Add each row's output's constant mean to its mean, and its noise to its error."""
        xp = jnp if is_traced(self, codes, rows, noise_factors) else np
        noise, level = xp.asarray(self.noise)[codes], xp.asarray(self.level)[codes]
        return rows._replace(
            mean=rows.mean + level, y_error=xp.hypot(noise * noise_factors, rows.y_error)
        )
