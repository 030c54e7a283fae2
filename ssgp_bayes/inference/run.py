"""The interface of one inference method on one NumPyro model, and the steps that all share."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ssgp_bayes.inference.log_density import CompiledLogDensity, LogDensity, Model, Point
from ssgp_bayes.inference.mode_search import BatchEvaluator, ModeSearch
from ssgp_bayes.inference.period_search import PeriodSearch
from ssgp_bayes.inference.result import InferenceResult, Variables
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.model.pooling import POPULATION

_REPRESENTATIVE_DRAW_COUNT = 24
# This bounds the memory of the marginalized variables' covariance factors.
_COLLECTED_CHUNK_SIZE = 512
# Up to this cost of a gradient, a few dozen values take less time than optimizing their program.
_MAX_UNOPTIMIZED_OPERATIONS = 5e6


class SearchInputs(NamedTuple):
    """What an ``InferenceRun`` needs to know about a model besides its density."""

    gradient_operations: float
    """The estimated cost of one gradient."""
    periodogram_data: list[tuple[np.ndarray, np.ndarray]]
    """Each series' sorted times and values. It is empty unless the model has a free period."""
    series_count: int = 1
    """The number of independent blocks along the first axis of the marginalized variables."""
    extra_starts: tuple[np.ndarray, ...] = ()
    """Further starting points for the mode search, in unconstrained coordinates."""
    allows_simd: bool = False
    """Whether the likelihood is that of the sequential Kalman filter on one CPU device."""
    parameterized_row_count: int = 0
    """The number of rows, if their means, noises or loadings may depend on the parameters."""
    has_gradient: bool = True
    scanned_sites: tuple[str, ...] = ()
    """The scalar sites, such as lags, in which the density may have many narrow modes."""


class InferenceRun(ABC):
    """One method applied to one model. A subclass's constructor locates the posterior."""

    def __init__(
        self,
        model: Model,
        options: FitOptions,
        inputs: SearchInputs,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> None:
        self._options, self._workers, self._rng = options, workers, rng
        self.gradient_operations = inputs.gradient_operations
        self._log_density = CompiledLogDensity(model)
        self.compile_async = self._log_density.compile_async
        self._dimension, self._series_count = self._log_density.dimension, inputs.series_count

    @property
    def circular_sites(self) -> list[str]:
        return list(self._log_density.rotations)

    @property
    @abstractmethod
    def covariance_factor(self) -> np.ndarray:
        """A nonsingular matrix whose square approximates the covariance of the main mode."""

    @abstractmethod
    def draw_posterior(self) -> InferenceResult:
        """Apply the method, and return its draws in unconstrained coordinates."""

    @abstractmethod
    def evaluate_potentials(self, z: np.ndarray) -> np.ndarray:
        """Return the negative log density at each row of ``z``, or infinity if it is not finite."""

    @abstractmethod
    def _draw_preliminary_points(self, count: int) -> np.ndarray:
        """Return up to ``count`` approximate posterior draws, before ``draw_posterior`` runs."""

    @abstractmethod
    def _evaluate_variables(self, z: np.ndarray) -> PyTree:
        """Return the results of ``evaluate_variables``, stacked over the rows of ``z``."""

    def select_representative_draws(
        self, result: InferenceResult | None, count: int = _REPRESENTATIVE_DRAW_COUNT
    ) -> np.ndarray:
        """Return ``count`` evenly spaced draws of ``result``, or preliminary ones for ``None``."""
        if not self._dimension:
            return np.zeros((1, 0))
        if result is None:
            return self._draw_preliminary_points(count)
        z = result.z.reshape(-1, self._dimension)
        return z[np.linspace(0, len(z) - 1, count).astype(int)]

    def compute_log_density_errors(self, z: np.ndarray, reference: Model) -> np.ndarray:
        """Return the log density at each ``z`` minus that of ``reference``, with the same sites."""
        if not self._dimension:
            return np.zeros(len(z))
        program = self._log_density.with_model(reference).compile_async(
            LogDensity.compute_potential,
            np.zeros(self._dimension),
            optimize=self.gradient_operations > _MAX_UNOPTIMIZED_OPERATIONS,
        )
        reference_potentials = self._workers.map_chunked("measuring truncation error", program, z)
        return np.array(reference_potentials) - self.evaluate_potentials(z)

    def evaluate_sites(self, z: np.ndarray) -> list[Variables]:
        """Return the constrained and deterministic sites at each row of ``z``."""
        sites, _ = self._evaluate_variables(z)
        return [{name: values[index] for name, values in sites.items()} for index in range(len(z))]

    def collect_variables(self, z: np.ndarray) -> Variables:
        """Return every variable at ``z``, with leading axes ``(chain, draw)``.

        A marginalized variable is drawn from its conditional, or for MAP set to that mean.
        """
        chain_count, draw_count, dimension = z.shape
        # Samplers repeat draws, and with no parameter all draws are equal.
        unique_z, unique_indices, repeat_counts = np.unique(
            z.reshape(chain_count * draw_count, dimension),
            axis=0,
            return_inverse=True,
            return_counts=True,
        )
        collected = []
        for start in range(0, len(unique_z), _COLLECTED_CHUNK_SIZE):
            chunk = slice(start, start + _COLLECTED_CHUNK_SIZE)
            sites, marginalized = self._evaluate_variables(unique_z[chunk])
            counts = repeat_counts[chunk]
            variables = {name: np.repeat(values, counts, axis=0) for name, values in sites.items()}
            collected.append(variables | self._draw_marginalized(marginalized, counts))
        order = np.argsort(unique_indices.ravel(), kind="stable")
        inverse_order = np.argsort(order).reshape(chain_count, draw_count)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[inverse_order], *collected)

    def _draw_marginalized(self, conditionals: dict[str, Any], counts: np.ndarray) -> Variables:
        """Return ``counts[i]`` joint draws from the ``i``-th of the stacked ``conditionals``."""
        rank = max((factor.shape[-1] for _, factor in conditionals.values()), default=0)
        is_map = self._options.method == "map"
        shape = counts.sum(), self._series_count, rank
        normals = np.zeros(shape) if is_map else self._rng.standard_normal(shape)
        draws = {
            name: np.repeat(means, counts, axis=0) for name, (means, _) in conditionals.items()
        }
        # Grouping by count avoids a copy of the covariance factor for each repeated draw.
        for count in np.unique(counts):
            members = np.flatnonzero(counts == count)
            indices = (counts.cumsum() - counts)[members, None] + np.arange(count)
            for name, (means, factors) in conditionals.items():
                blocks = factors[members].reshape(len(members), 1, self._series_count, -1, rank)
                offsets = np.matvec(blocks, normals[indices])
                draws[name][indices] += offsets.reshape(*indices.shape, *means.shape[1:])
        return draws

    def _create_search(
        self,
        inputs: SearchInputs,
        evaluate_batch: BatchEvaluator | None,
        search_type: type[ModeSearch] = ModeSearch,
    ) -> ModeSearch:
        """Return a mode search, whose programs have started to compile."""
        period_search = None
        if inputs.periodogram_data:
            period_search = PeriodSearch(self._log_density, inputs.periodogram_data)
        return search_type(
            self._log_density,
            period_search,
            evaluate_batch,
            inputs.gradient_operations,
            self._workers,
            self._rng,
            inputs.scanned_sites,
        )

    def _run_search(self, search: ModeSearch, inputs: SearchInputs) -> None:
        """Run ``search``, and run it again with any circular sites centered on the best mode."""
        import_module("arviz_stats")  # Its slow import overlaps the compilation.
        search.run(self._list_extra_starts(inputs))
        if self.circular_sites:
            (sites,) = self.evaluate_sites(search.modes[0].z[None])
            self._log_density.rotations.update({name: sites[name] for name in self.circular_sites})
            search.run(self._list_extra_starts(inputs))

    def _list_extra_starts(self, inputs: SearchInputs) -> tuple[np.ndarray, ...]:
        if not (values := self._options.initial_values):
            return inputs.extra_starts
        # Under partial pooling, a path sets the center of its population.
        values = {path + suffix: x for path, x in values.items() for suffix in (POPULATION, "")}
        program = self.compile_async(LogDensity.unconstrain_sites, values, optimize=False)
        return *inputs.extra_starts, program(values)


def evaluate_variables(
    density: LogDensity, z: Point
) -> tuple[dict[str, Array], dict[str, tuple[Array, Array]]]:
    """Return the sites, and each marginalized variable's conditional mean and covariance factor."""
    return density.replay(density.model.compute_marginalized_posterior, z)
