"""A model's density at many points at once: in SIMD lanes if possible, and on every thread."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ssgp_bayes.data.arrays import pad_with_last_row
from ssgp_bayes.inference.log_density import CompiledLogDensity, LogDensity, Model
from ssgp_bayes.inference.run import SearchInputs
from ssgp_bayes.inference.student_mixture import Points
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.solvers.batched import BatchedKalmanSolver
from ssgp_bayes.solvers.batching import BatchStrategy, Sequential, Vectorized, map_batch
from ssgp_bayes.solvers.kalman import KalmanSolver

# The cost of one value, as a fraction of that of a gradient.
_SIMD_VALUE_COST, _SEQUENTIAL_VALUE_COST = 0.1, 0.4
# One call must return soon after Ctrl-C, and may store several arrays for each member and row.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_BATCH_OPERATIONS = 8, 512, 4e8
_MAX_SEQUENTIAL_BATCH_SIZE = 32
_MAX_BATCH_ROW_COUNT = 4_000_000
# Small batches divide better among threads, but a call must outweigh its overhead.
_PREFERRED_BATCH_SIZE, _MIN_BATCH_OPERATIONS = 64, 8e6


class BatchedDensity:
    """Batched programs of the model of ``log_density``. The constructor starts a compilation.

    Attributes:
        value_operations: The estimated cost of the potential at one point.
        value_count: The number of points at which the potential has been evaluated.
    """

    def __init__(
        self, log_density: CompiledLogDensity, inputs: SearchInputs, workers: WorkerPool
    ) -> None:
        allows_simd = inputs.allows_simd
        value_cost = _SIMD_VALUE_COST if allows_simd else _SEQUENTIAL_VALUE_COST
        self.value_operations, self.value_count = value_cost * inputs.gradient_operations, 0
        batch_size = min(
            max(_PREFERRED_BATCH_SIZE, _MIN_BATCH_OPERATIONS / self.value_operations),
            _MAX_BATCH_OPERATIONS / self.value_operations,
            _MAX_BATCH_SIZE if allows_simd else _MAX_SEQUENTIAL_BATCH_SIZE,
            _MAX_BATCH_ROW_COUNT / max(inputs.parameterized_row_count, 1),
        )
        self._batch_size = 2 ** int(np.log2(max(batch_size, _MIN_BATCH_SIZE)))
        self._strategy = Vectorized(self._batch_size) if allows_simd else Sequential()
        if allows_simd:
            log_density = log_density.with_model(_use_simd_solver(log_density.model))
        self._log_density, self._workers = log_density, workers
        # The SIMD loop does nearly all the work, unless XLA must compute arrays for each member.
        self._optimize = not allows_simd or inputs.parameterized_row_count > 0
        self._compute_potentials = self.compile_async(LogDensity.compute_potential)

    def evaluate_potentials(self, z: Points) -> np.ndarray:
        """Return the negative log density at each row of ``z``, or infinity if it is not finite."""
        self.value_count += len(z)
        potentials = self._compute_potentials(z)
        return np.where(np.isfinite(potentials), potentials, np.inf)

    def compile_async(self, function: Callable[..., Any]) -> Callable[[Points], PyTree]:
        """Start compiling ``function(density, point)``, and return its map over any points.

        The batches do not depend on the number of threads, so neither do the results.
        """
        size = self._batch_size
        program = self._log_density.compile_async(
            _batch_function(function, self._strategy),
            np.zeros((size, self._log_density.dimension)),
            optimize=self._optimize,
        )

        def run_batch(batch: Points) -> PyTree:
            self._workers.report_progress()
            results = program(pad_with_last_row(batch, size))
            self._workers.report_progress(len(batch))
            return jax.tree.map(lambda values: values[: len(batch)], results)

        def map_points(z: Points) -> PyTree:
            results = self._workers.map(run_batch, np.split(z, range(size, len(z), size)))
            return jax.tree.map(lambda *values: np.concatenate(values), *results)

        return map_points


@cache  # Compiled programs are cached by the identity of their function.
def _batch_function(function: Callable[..., Any], strategy: BatchStrategy) -> Callable[..., Any]:
    return lambda density, z: map_batch(lambda point: function(density, point), z, strategy)


def _use_simd_solver(model: Model) -> Model:
    def replace_solver(node: Any) -> Any:
        is_solver = isinstance(node, KalmanSolver)
        return BatchedKalmanSolver(node.marginalize_static_states) if is_solver else node

    return jax.tree.map(replace_solver, model, is_leaf=lambda x: isinstance(x, KalmanSolver))
