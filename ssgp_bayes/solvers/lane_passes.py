"""The smoother's forward and backward loop bodies, for one parameter set in each SIMD lane.

Both apply the steps of ``kalman/steps.py`` to the columns ``[y − X shift, X]``. The forward pass
also sums their Gram matrix, and the backward pass mixes its results with the posterior of the
coefficients. To center the components, there is one more column for each but the last, which is
tilted as in ``smoothing.smooth_components``.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.kalman import smoothing, steps
from ssgp_bayes.kalman.filtering import compute_log_variances
from ssgp_bayes.kalman.linear_terms import Shift, marginalize_precision, pack_gram_terms
from ssgp_bayes.kalman.model import ColumnTransform
from ssgp_bayes.kalman.smoothing import ComponentMask
from ssgp_bayes.kalman.steps import Adjoint, FilterState, FilterStep, MeasurementUpdate, Scalar
from ssgp_bayes.solvers.filter_model import FilterModel, FilterRow
from ssgp_bayes.solvers.problem import LeaveOneOutResiduals, Moments
from ssgp_bayes.statespace.matrix import Matrix

type ComponentColumns = Float[Array, "components columns"]


class ForwardCarry(NamedTuple):
    packed_gram: Float[Array, " entries"]
    """The upper triangle of the Gram matrix, in row-major order."""
    state: FilterState
    log_determinant: Scalar | None
    """It is ``None`` if a backward pass follows, which does not need it."""


class RowCache(NamedTuple):
    """The forward quantities of one row that the backward pass reads."""

    update: MeasurementUpdate
    means: list[Float[Array, " columns"]]
    """Each component's predicted mean in each column, less its part of that column."""
    covariances: list[Matrix]
    """Each component's covariance with the predicted state."""


class BackwardCarry(NamedTuple):
    averages: ComponentColumns
    """The terms so far of the average, over the observed rows, of each centered component."""
    adjoint: Adjoint


class BackwardParameters(NamedTuple):
    coefficient_offset: Shift
    """The shift, less the posterior mean of the coefficients."""
    covariance_factor: Float[Array, "coefficients coefficients"]
    """The upper triangular factor of their posterior covariance."""
    averages: ComponentColumns


class LanePasses(eqx.Module):
    """A model, and the components to smooth."""

    model: FilterModel
    observed_weight: Scalar
    """The reciprocal of the number of observed rows."""
    coefficient_count: int = eqx.field(static=True)
    """That of ``model``, which cannot compute it once its leaves have a batch axis."""
    components: tuple[ComponentMask, ...] = eqx.field(static=True)
    centered_count: int = eqx.field(static=True)
    """The number of leading components to center: none, or all but the last."""
    summand_count: int = eqx.field(static=True)
    """The number of leading components that the rows' loading multiplies."""

    @property
    def column_sizes(self) -> tuple[int, ...]:
        return self.model.column_sizes + (1,) * self.centered_count

    @property
    def average_shape(self) -> tuple[int, int]:
        return self.centered_count, 1 + self.coefficient_count + self.centered_count

    def build_forward_carry(self) -> ForwardCarry:
        m, P = self.model.build_initial_state()
        count = self.coefficient_count + 1
        state = FilterState(m.fill_blocks(self.model.state_sizes, self.column_sizes), P)
        return ForwardCarry(
            jnp.zeros(count * (count + 1) // 2), state, None if self.components else jnp.zeros(())
        )

    def filter_row(
        self, shift: Shift, carry: ForwardCarry, row: FilterRow
    ) -> tuple[ForwardCarry, RowCache]:
        step, column_count = self._build_step(row, shift), self.coefficient_count + 1
        state, update = steps.forward_step(carry.state, step)
        v = self._to_vector(update.v)[:column_count]
        gram = carry.packed_gram + pack_gram_terms(v, update.precision)
        m, P = steps.predict_state(carry.state, step)
        regressors = self._to_vector(step.get_readout()[1])[1:column_count]
        means, covariances = [], []
        for component in self.components:
            h = component.mask_observation_vector(step)
            selected = regressors * np.array(component.columns, float)
            offset = [(selected @ shift)[None], -selected, jnp.zeros(self.centered_count)]
            means.append(self._to_vector(h.T @ m) + jnp.concatenate(offset))
            covariances.append(P @ h)
        if (log_determinant := carry.log_determinant) is not None:
            log_determinant += compute_log_variances(update.precision, step.observed)
        return ForwardCarry(gram, state, log_determinant), RowCache(update, means, covariances)

    def smooth_row(
        self, parameters: BackwardParameters, carry: BackwardCarry, row: FilterRow, cache: RowCache
    ) -> tuple[BackwardCarry, tuple[Moments, LeaveOneOutResiduals | None]]:
        """Return the components' moments and, if there is only one, the leave-one-out residual."""
        step = self._build_step(row, jnp.zeros(self.coefficient_count))
        adjoint, terms = steps.backward_step(carry.adjoint, step, cache.update)
        corrections = [
            smoothing.correct_moments(component.mask_observation_vector(step), Ph, terms)
            for component, Ph in zip(self.components, cache.covariances, strict=True)
        ]
        columns = jnp.stack(cache.means) + jnp.stack([self._to_vector(x) for x, _ in corrections])
        variance = jnp.stack([variance for _, variance in corrections])
        count, averages = self.coefficient_count + 1, carry.averages
        means = columns[:, :count]
        if self.centered_count:
            averages += columns[:-1] * (step.observed * self.observed_weight)
            loadings = None
            if self.model.defers_loading:
                is_summand = np.arange(self.centered_count) < self.summand_count
                loadings = jnp.where(is_summand, row.loading, 1.0)  # type: ignore[arg-type]
            means, variance = smoothing.center_row(
                parameters.averages[:, :count],
                parameters.averages[:, count:],
                means,
                variance,
                columns[:-1, count:],
                loadings,
            )
        residuals = None
        if len(self.components) == 1:
            alpha = _mix_columns(self._to_vector(terms.alpha), parameters)
            residuals = LeaveOneOutResiduals.from_precision(
                *marginalize_precision(alpha, terms.beta), step.observed == 0
            )
        moments = smoothing.marginalize_moments(_mix_columns(means, parameters), variance)
        return BackwardCarry(averages, adjoint), (Moments(*moments), residuals)

    def _build_step(self, row: FilterRow, shift: Shift) -> FilterStep:
        step = self.model.build_transformed_step(row, jnp.ones(()), ColumnTransform(shift))
        tilt = smoothing.stack_observation_vectors(
            step, self.components[: self.centered_count], len(self.model.column_sizes)
        )
        return step._replace(
            Y=step.Y.fill_blocks([1], self.column_sizes),
            information_shift=tilt * (step.observed * self.observed_weight),
        )

    def _to_vector(self, row: Matrix) -> Float[Array, " columns"]:
        return row.to_array([1], self.column_sizes)[0]


def _mix_columns(
    values: Float[Array, "... columns"], parameters: BackwardParameters
) -> Float[Array, "... columns"]:
    """Multiply by ``Marginal.compute_mixing_matrix``, omitting its structural zeros."""
    offset, factor, _ = parameters
    mixed = [values[..., 0] + values[..., 1:] @ offset]
    mixed += [values[..., 1 : j + 2] @ factor[: j + 1, j] for j in range(len(offset))]
    return jnp.stack(mixed, axis=-1)
