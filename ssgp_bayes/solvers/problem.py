"""The solver interface: its inputs, its results and its methods."""

from abc import abstractmethod
from functools import partial
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.kalman.linear_terms import Marginal
from ssgp_bayes.kernels.base import Kernel


class Rows(NamedTuple):
    """The fields of a problem that can differ between rows. A scalar applies to every row."""

    x: FloatArray
    mean: FloatArray
    y_error: FloatArray
    design: FloatArray | None = None
    """The ``(n, regressors)`` design matrix, scaled so that ``b`` has a standard normal prior."""
    loading: FloatArray | None = None
    """The factor of ``f``: any finite number, including a negative one or 0. ``None`` means 1."""
    derivative_order: FloatArray | None = None
    """1 if the row measures the derivative of ``c + f``, and 0 or ``None`` if it measures the
    value. ``mean`` and ``design`` are used as given, and are not differentiated."""
    inputs: FloatArray | None = None
    """The ``(n, columns)`` values of ``Times.inputs``."""
    intervals: FloatArray | None = None
    """``Times.intervals``. A filter takes them only through a ``CoordinateSolver``."""


class Problem(NamedTuple):
    """The model ``y = mean + c + design b + loading f(x) + e``, with numeric parameters.

    ``f`` is a Gaussian process with covariance ``kernel``, and ``e`` is noise of variance
    ``noise² + y_error²``. The constant ``c`` has prior standard deviation ``mean_scale``, and is
    absent if that is ``None``.
    """

    kernel: Kernel
    noise: FloatArray
    rows: Rows
    mean_scale: FloatArray | None = None
    lag: FloatArray | None = None
    """The delay of each output. Any solver takes it only through a ``CoordinateSolver``."""

    @property
    def has_shifted_rows(self) -> bool:
        """Whether any row observes ``f`` at other times than its own."""
        return self.lag is not None or self.rows.intervals is not None

    def replace_noise(self, y_error: FloatArray) -> Problem:
        """Return the problem whose total noise standard deviation is ``y_error``."""
        return self._replace(noise=jnp.zeros(()), rows=self.rows._replace(y_error=y_error))


class PredictionMode(NamedTuple):
    """The quantity to predict. The default is ``c + design b + loading f``, as one component."""

    derivative: bool = False
    split: bool = False
    """Return a component for each summand of the kernel, one for any design, and one for ``c``."""
    center: bool = False
    """Move each component's average over the observed rows into the last component. A summand is
    averaged before it is multiplied by the loading."""
    level_column_count: int = 0
    """The number of leading columns of the design that belong to the last component."""


class PredictionTargets(NamedTuple):
    """The rows at which to predict. The fields but ``order`` are as in ``Rows``."""

    x: FloatArray
    order: SortOrder
    """The order that sorts the problem's rows followed by these rows."""
    design: FloatArray | None = None
    loading: FloatArray | None = None
    inputs: FloatArray | None = None
    intervals: FloatArray | None = None

    @classmethod
    def from_rows(cls, rows: Rows, order: SortOrder) -> PredictionTargets:
        return cls(rows.x, order, rows.design, rows.loading, rows.inputs, rows.intervals)

    def to_rows(self, derivative: bool) -> Rows:
        """Return the targets as rows with a zero mean and no measurement error."""
        zero, derivative_order = jnp.zeros(()), jnp.ones(()) if derivative else None
        return Rows(
            self.x,
            zero,
            zero,
            self.design,
            self.loading,
            derivative_order,
            self.inputs,
            self.intervals,
        )


class Moments(NamedTuple):
    mean: FloatArray
    variance: FloatArray


class LeaveOneOutResiduals(NamedTuple):
    """The predictive density and residual of each row, conditional on all other rows."""

    log_density: Float[Array, " n"]
    error: Float[Array, " n"]
    """The residual, in predictive standard deviations."""

    @classmethod
    def from_precision(cls, alpha: Array, beta: Array, is_missing: Array) -> LeaveOneOutResiduals:
        """Convert the result of ``Solver.apply_precision``. A missing row gives NaN."""
        beta = jnp.where(is_missing, 1.0, beta)
        error = alpha * jax.lax.rsqrt(beta)
        log_density = 0.5 * (jnp.log(beta / (2 * jnp.pi)) - error**2)
        return cls(
            jnp.where(is_missing, jnp.nan, log_density), jnp.where(is_missing, jnp.nan, error)
        )


class Solver(eqx.Module):
    """An algorithm for exact inference in a ``Problem``.

    NaN in ``y`` marks a missing value; ``mean`` and ``y_error`` are ignored in that row. The
    methods that take ``targets`` accept the problem's rows in any order. A solver interprets the
    rows' coordinates only through ``ObservationModel``.
    """

    name: ClassVar[str]
    needs_sorted_rows: ClassVar[bool] = True
    marginalize_static_states: bool = eqx.field(default=True, static=True)
    """Whether static states are marginalized as regression columns, outside the covariance."""

    @abstractmethod
    def compute_marginal(self, problem: Problem, y: FloatArray) -> Marginal:
        """Compute the log-likelihood and the posterior of the regression coefficients.

        ``c / mean_scale`` is the first coefficient, and ``b`` holds the last ones.
        """

    @abstractmethod
    def log_likelihood(self, problem: Problem, y: FloatArray) -> Float[Array, ""]:
        """Compute the log-likelihood of ``compute_marginal``, with a faster gradient."""

    @abstractmethod
    def count_standard_normals(self, problem: Problem) -> int:
        """Count the independent standard normals that one prior draw consumes."""

    @abstractmethod
    def transform_normals(self, problem: Problem, normals: FloatArray) -> Float[Array, "n count"]:
        """Map ``normals`` of shape ``(count_standard_normals, count)`` to draws of ``y − mean``."""

    @partial(jax.jit, static_argnums=3)
    def sample_prior(
        self, problem: Problem, key: PRNGKeyArray, count: int
    ) -> Float[Array, "n count"]:
        """Draw ``count`` samples of ``y − mean`` from the prior."""
        normals = jax.random.normal(key, (self.count_standard_normals(problem), count))
        return self.transform_normals(problem, normals)

    @abstractmethod
    def predict(
        self, problem: Problem, y: FloatArray, targets: PredictionTargets, mode: PredictionMode
    ) -> Moments:
        """Compute the moments conditional on ``y``, each of shape ``(targets, components)``."""

    @abstractmethod
    def sample_conditional(
        self,
        problem: Problem,
        y: FloatArray,
        targets: PredictionTargets,
        derivative: bool,
        key: PRNGKeyArray,
    ) -> Float[Array, " targets"]:
        """Draw ``c + design b + loading f``, or its derivative, jointly and given ``y``."""

    @abstractmethod
    def apply_precision(self, problem: Problem, y: FloatArray) -> tuple[Array, Array]:
        """Compute ``C⁻¹ (y − mean)`` and ``diag C⁻¹``, where ``C`` is the covariance of ``y``."""

    @abstractmethod
    def whiten_residuals(self, problem: Problem, y: FloatArray) -> tuple[Array, Array]:
        """Compute the standardized one-step-ahead residuals and their standard deviations.

        ``problem.mean_scale`` and ``problem.rows.design`` must be ``None``.
        """

    @jax.jit
    def compute_leave_one_out(self, problem: Problem, y: FloatArray) -> LeaveOneOutResiduals:
        """Compute the leave-one-out results in closed form. They are NaN at missing rows."""
        return LeaveOneOutResiduals.from_precision(*self.apply_precision(problem, y), jnp.isnan(y))
