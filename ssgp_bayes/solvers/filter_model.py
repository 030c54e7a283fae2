"""Convert a ``Problem`` to the Kalman filter's inputs: a model and its rows."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ssgp_bayes.kalman.linear_terms import compute_column_scale
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.smoothing import ComponentMask
from ssgp_bayes.kalman.steps import FilterStep
from ssgp_bayes.solvers.observation_model import ObservationModel, broadcast_coordinate
from ssgp_bayes.solvers.problem import PredictionMode, Problem
from ssgp_bayes.solvers.time_steps import compute_time_steps
from ssgp_bayes.statespace.basis import ConstantProcess
from ssgp_bayes.statespace.matrix import Matrix
from ssgp_bayes.statespace.model import StateSpace, ValueFirstStateSpace
from ssgp_bayes.statespace.process import Process, TimeStep

Scalar = Float[Array, ""]

_MAX_SCALAR_COLUMNS = 2
_DEFAULT_MODE = PredictionMode()


class FilterRow(NamedTuple):
    """The arrays that the filter scans over, or one row of them. See ``Rows`` for the fields.

    A field is ``None`` if ``FilterModel`` stores one value for all rows, or does not need it.
    """

    time_step: Array
    y: Array
    time: Array | None
    mean: Array | None
    y_error: Array | None
    design: Array | None
    loading: Array | None
    derivative_order: Array | None
    inputs: Array | None


class FilterModel(ScalarStepModel):
    """The parameters that all rows share, from which each row's ``FilterStep`` is built."""

    state_space: StateSpace
    start_time: Scalar | None
    observation_model: ObservationModel
    mean: Scalar | None
    static_processes: tuple[Process, ...]
    """The processes that are marginalized as regression columns."""
    scales: tuple[Array, ...]
    """The prior standard deviations of the coefficients of each of ``static_processes``."""
    has_constant: bool = eqx.field(static=True)
    """Whether the first of ``static_processes`` is the constant ``c``, which has no loading."""
    regressor_count: int = eqx.field(static=True)
    defers_loading: bool = eqx.field(static=True)
    """Whether the smoother reads components without the loading, to center them first."""

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.state_space.block_sizes

    @property
    def column_sizes(self) -> tuple[int, ...]:
        count = sum(process.copy_count for process in self.static_processes) + self.regressor_count
        return (1,) * (1 + count) if count <= _MAX_SCALAR_COLUMNS else (1, count)

    def compute_initial_covariance(self) -> Matrix:
        step = self._build_time_step(self.start_time, jnp.zeros(()))
        return self.state_space.state_covariance(step)

    def build_step(self, row: FilterRow) -> FilterStep:
        step = self._build_time_step(row.time, row.time_step)._replace(inputs=row.inputs)
        mean = row.mean if self.mean is None else self.mean
        assert mean is not None
        observed, residual, R = self.observation_model.mask_missing_rows(row.y, mean, row)

        def observe_row(apply_loading: bool) -> tuple[Matrix, Matrix]:
            Y = self._build_columns(residual, step, row, apply_loading)
            h = self.observation_model.compute_observation_vector(
                self.state_space, step, row, apply_loading
            )
            return h, Y

        h, Y = observe_row(apply_loading=True)
        readout = observe_row(apply_loading=False) if self.defers_loading else None
        return FilterStep(*self.state_space.transition(step), h, R, Y, observed, readout=readout)

    def build_padding_row(self, last_row: FilterRow) -> FilterRow:
        return last_row._replace(time_step=jnp.zeros(()))

    def get_column_scales(self) -> tuple[Array, ...]:
        return self.scales

    def may_have_constant_steps(self, rows: FilterRow) -> bool:
        return not self.state_space.depends_on_time and self.observation_model.is_uniform(rows)

    def find_repeated_steps(self, rows: FilterRow) -> Bool[Array, " n"]:
        return jnp.pad((rows.time_step[1:] == rows.time_step[:-1]) & ~jnp.isnan(rows.y[1:]), (1, 0))

    def get_variance_leaves(self, rows: FilterRow) -> tuple[Scalar, ...]:
        process, *other_processes = self.state_space.processes
        if other_processes or process.variance_scale is None or rows.y_error is not None:
            return ()
        return process.variance_scale, self.observation_model.noise_variance

    def _build_columns(
        self, residual: Scalar, step: TimeStep, row: FilterRow, apply_loading: bool
    ) -> Matrix:
        """Build ``Y``: the residual, the static processes' scaled bases, and the design row."""
        columns = [residual]
        for index, process in enumerate(self.static_processes):
            is_constant = self.has_constant and index == 0
            basis = self.observation_model.compute_observation_vector(
                process, step, row, apply_loading and not is_constant
            )
            columns.append(basis.single_block * self.scales[index])
        if row.design is not None:
            columns.append(row.design)
        if max(self.column_sizes) > 1:
            columns[1:] = [jnp.concatenate([block.ravel() for block in columns[1:]])[None, None]]
        else:
            columns = [x for block in columns for x in (block.ravel() if block.ndim else [block])]
        return Matrix({(0, index): block for index, block in enumerate(columns)})

    def _build_time_step(self, time: Array | None, duration: Array) -> TimeStep:
        if time is None or self.start_time is None:
            return TimeStep(jnp.zeros(()), duration, jnp.zeros(()))
        return TimeStep(time, duration, time - self.start_time)


def build_state_space(problem: Problem) -> StateSpace:
    state_space = problem.kernel.state_space()
    assert state_space is not None, "Solver selection rejects kernels with no state-space form."
    return state_space


def build_filter_inputs(
    problem: Problem,
    y: Float[Array, " n"],
    marginalize_static_states: bool,
    mode: PredictionMode = _DEFAULT_MODE,
    equalize_time_steps: bool = False,
) -> tuple[FilterModel, FilterRow]:
    """Split ``problem`` into shared parameters and per-row arrays.

    A scalar ``mean`` or ``y_error`` goes in the model, where its gradient is a scalar too. Set
    ``equalize_time_steps`` if the steady-state filter may run: it needs exactly equal time steps.
    """
    state_space, zero = build_state_space(problem), jnp.zeros(())
    has_derivatives = problem.rows.derivative_order is not None
    if has_derivatives:
        # The derivative is a linear function of the state only in a positive semi-definite basis.
        state_space = state_space.to_positive_semidefinite_basis()
    # The value-first basis mixes the summands' states, so components cannot be read from it.
    keeps_basis = has_derivatives or mode.split or problem.rows.inputs is not None
    state_space_type = StateSpace if keeps_basis else ValueFirstStateSpace
    static_processes: list[Process] = []
    filtered_processes: list[Process] = []
    for process in state_space.processes:
        is_marginalized = marginalize_static_states and not process.has_dynamics
        (static_processes if is_marginalized else filtered_processes).append(process)
    scales = [
        compute_column_scale(process.state_covariance(TimeStep(zero, zero, zero)).single_block)
        for process in static_processes
    ]
    if problem.mean_scale is not None:
        static_processes.insert(0, ConstantProcess(zero))
        scales.insert(0, jnp.asarray(problem.mean_scale))

    rows = problem.rows
    t, mean, y_error = map(jnp.asarray, (rows.x, rows.mean, rows.y_error))
    regressor_count = 0 if rows.design is None else rows.design.shape[1]
    noise_variance = jnp.square(problem.noise) + (0.0 if y_error.ndim else y_error**2)
    # An infinite traced time must give NaN. The filter alone would treat it as a long time step.
    noise_variance = jnp.where(jnp.isfinite(t[-1] - t[0]), noise_variance, jnp.nan)
    model = FilterModel(
        state_space=state_space_type(tuple(filtered_processes) or (ConstantProcess(zero),)),
        start_time=t[0] if state_space.depends_on_time else None,
        observation_model=ObservationModel(noise_variance),
        mean=None if mean.ndim else mean,
        static_processes=tuple(static_processes),
        scales=tuple(scales),
        has_constant=problem.mean_scale is not None,
        regressor_count=regressor_count,
        defers_loading=mode.center and rows.loading is not None,
    )
    return model, FilterRow(
        time_step=compute_time_steps(t, equalize_time_steps),
        y=y,
        time=t if state_space.depends_on_time else None,
        mean=mean if mean.ndim else None,
        y_error=y_error if y_error.ndim else None,
        design=jnp.asarray(rows.design) if regressor_count else None,
        loading=broadcast_coordinate(rows.loading, len(t)),
        derivative_order=broadcast_coordinate(rows.derivative_order, len(t)),
        inputs=None if rows.inputs is None else jnp.asarray(rows.inputs),
    )


def build_component_masks(
    problem: Problem, model: FilterModel, marginalize_static_states: bool, level_column_count: int
) -> tuple[ComponentMask, ...]:
    """Build a mask for each summand of the kernel, for any design, and for the constant.

    ``model`` must have been built with ``mode.split``, so that it is not in the value-first basis.
    """
    summands = problem.kernel.get_summands().values()
    design_component = len(summands)
    last_component = design_component + (problem.rows.design is not None)
    process_components = []
    column_components = [last_component] if model.has_constant else []
    for component, summand in enumerate(summands):
        for process in build_state_space(problem._replace(kernel=summand)).processes:
            if marginalize_static_states and not process.has_dynamics:
                column_components += [component] * process.copy_count
            else:
                process_components.append(component)
    column_components += [last_component] * level_column_count
    column_components += [design_component] * (model.regressor_count - level_column_count)
    # With no filtered process, the model has one placeholder state, which is in no component.
    state_components = [
        np.array(process_components or [-1])[process_indices]
        for process_indices in model.state_space.block_process_indices
    ]
    return tuple(
        ComponentMask(
            tuple(tuple((block == component).tolist()) for block in state_components),
            tuple(column == component for column in column_components),
        )
        for component in range(last_component + 1)
    )
