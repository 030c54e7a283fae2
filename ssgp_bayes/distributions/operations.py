"""Operations on one member of a batch. Each is a pytree, so that it can be a jit argument."""

from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.sorting import SortOrder, apply_in_sorted_order
from ssgp_bayes.data.times import Times
from ssgp_bayes.distributions.prediction import build_targets, predict_moments
from ssgp_bayes.distributions.targets import evaluate_mean
from ssgp_bayes.solvers.coordinates import adapt_to_coordinates, apply_lag
from ssgp_bayes.solvers.dense import DenseSolver
from ssgp_bayes.solvers.observation_model import ObservationModel
from ssgp_bayes.solvers.problem import (
    Moments,
    PredictionMode,
    PredictionTargets,
    Problem,
    Rows,
    Solver,
)


class BatchOperation(eqx.Module):
    """A computation that a batch layout applies to each of its members."""

    @abstractmethod
    def __call__(self, problem: Problem, order: SortOrder, y: Any, member_input: Any) -> PyTree:
        """Compute one member's result. Per-row results are in the original row order.

        ``member_input`` is the operation's additional per-member argument, such as a PRNG key.
        """

    @property
    def is_per_row(self) -> bool:
        """Whether the result's first axis is over the problem's rows."""
        return True

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the backward pass should recompute each member's matrices, to save memory."""
        return False


class MeanOperation(BatchOperation):
    def __call__(
        self, problem: Problem, order: SortOrder, y: None, member_input: None
    ) -> Float[Array, " n"]:
        return jnp.broadcast_to(problem.rows.mean, (len(problem.rows.x),))


class VarianceOperation(BatchOperation):
    def __call__(
        self, problem: Problem, order: SortOrder, y: None, member_input: None
    ) -> Float[Array, " n"]:
        rows, model = apply_lag(problem.rows, problem.lag), ObservationModel.from_problem(problem)
        return model.observe_variance(problem.kernel, rows) + problem.noise**2 + rows.y_error**2


class LogDensityOperation(BatchOperation):
    solver: Solver
    is_per_row = False

    @property
    def needs_checkpoint(self) -> bool:
        return isinstance(self.solver, DenseSolver)

    def __call__(
        self, problem: Problem, order: SortOrder, y: FloatArray, member_input: None
    ) -> Float[Array, ""]:
        rows, y = order.sort_rows((problem.rows, y))
        return self.solver.log_likelihood(problem._replace(rows=rows), jnp.asarray(y))


class LeaveOneOutOperation(BatchOperation):
    solver: Solver

    def __call__(
        self, problem: Problem, order: SortOrder, y: FloatArray, member_input: None
    ) -> Float[Array, " n"]:
        def compute_log_density(sorted_data: tuple[Rows, FloatArray]) -> Array:
            rows, sorted_y = sorted_data
            return self.solver.compute_leave_one_out(
                problem._replace(rows=rows), sorted_y
            ).log_density

        return apply_in_sorted_order(order, compute_log_density, (problem.rows, y))


class SampleOperation(BatchOperation):
    solver: Solver
    draw_count: int = eqx.field(static=True)

    def __call__(
        self, problem: Problem, order: SortOrder, y: None, member_input: PRNGKeyArray
    ) -> Float[Array, "n draws"]:
        def sample_prior(rows: Rows) -> Array:
            return self.solver.sample_prior(
                problem._replace(rows=rows), member_input, self.draw_count
            )

        return (
            apply_in_sorted_order(order, sample_prior, problem.rows)
            + jnp.asarray(problem.rows.mean)[..., None]
        )


class PredictOperation(BatchOperation):
    """Predicts at ``shared_inputs``, else at ``member_input``, else at the problem's own rows."""

    solver: Solver
    shared_inputs: FloatArray | None
    targets: PredictionTargets | None
    """Precomputed targets, if all members share both the data inputs and the target inputs."""
    derivative: bool = eqx.field(static=True)
    is_in_sample: bool = eqx.field(static=True)
    adds_mean: bool = eqx.field(static=True)
    """False if the caller must evaluate a mean function and add it to the result."""
    coordinates: dict[str, Any] | None = None
    """The targets' inputs and intervals, unless the targets are the problem's own rows."""

    @property
    def is_per_row(self) -> bool:
        return self.is_in_sample

    def __call__(
        self, problem: Problem, order: SortOrder, y: FloatArray, member_input: FloatArray | None
    ) -> Moments:
        rows = problem.rows
        target_inputs = next(x for x in (self.shared_inputs, member_input, rows.x) if x is not None)
        target_mean = (
            evaluate_mean(Times(target_inputs), rows.mean, None, self.derivative, self.is_in_sample)
            if self.adds_mean
            else 0
        )
        targets = build_targets(rows.x, target_inputs) if self.targets is None else self.targets
        coordinates = self.coordinates or {"inputs": rows.inputs, "intervals": rows.intervals}
        targets = targets._replace(**coordinates)
        return predict_moments(
            adapt_to_coordinates(self.solver, targets.intervals is not None),
            problem,
            y,
            targets,
            PredictionMode(self.derivative),
            target_mean,
        )
