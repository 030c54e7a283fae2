"""Run a method that starts from the modes of a search, and mix its results over those modes."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from scipy.special import logsumexp, softmax

from ssgp_bayes.inference.batched_density import BatchedDensity
from ssgp_bayes.inference.importance import ImportanceSample, estimate_log_mass_by_bridge
from ssgp_bayes.inference.log_density import Model
from ssgp_bayes.inference.mode_components import (
    MAX_COMPONENTS,
    ModeComponent,
    split_into_components,
)
from ssgp_bayes.inference.nuts import NUTSSampler
from ssgp_bayes.inference.optimization import Mode
from ssgp_bayes.inference.result import InferenceResult, mix_results
from ssgp_bayes.inference.run import InferenceRun, SearchInputs, evaluate_variables
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.posterior.evidence import LogEstimate

# The modes of lowest weight are dropped while their total mass is below this.
_MAX_DROPPED_MASS = 0.005
# A warning is given if at least this much mass is omitted or poorly approximated.
_SIGNIFICANT_MASS = 0.05
# Two modes are merged if each is within this Mahalanobis distance of the other.
_OVERLAP_DISTANCE_SD = 4.0
_MIN_DRAWS_PER_MODE = 250
# The budget of one importance sample, at the cost of a gradient per draw, and bounds on its size.
_IMPORTANCE_OPERATIONS = 1e10
_MIN_IMPORTANCE_DRAWS, _MAX_IMPORTANCE_DRAWS = 100, 1500
_MAX_NEW_MODE_RESTARTS = 2


class _ComponentResult(NamedTuple):
    result: InferenceResult
    log_mass: float
    log_mass_error: float = np.nan


class ModeBasedRun(InferenceRun):
    """NUTS, SVI, Laplace's approximation or MAP on one model.

    The constructor starts all compilations, so that they overlap, and then runs the mode search.
    """

    def __init__(
        self,
        model: Model,
        options: FitOptions,
        inputs: SearchInputs,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(model, options, inputs, workers, rng)
        draw_count = _IMPORTANCE_OPERATIONS / inputs.gradient_operations
        self._importance_draw_count = int(
            np.clip(draw_count, _MIN_IMPORTANCE_DRAWS, _MAX_IMPORTANCE_DRAWS)
        )
        if self._dimension:
            if options.method == "nuts":  # It takes the longest to compile, so it starts first.
                self._sampler = NUTSSampler(self._log_density, workers)
            evaluate_batch = None
            if inputs.allows_simd and inputs.periodogram_data:
                evaluate_batch = BatchedDensity(
                    self._log_density, inputs, workers
                ).evaluate_potentials
            self._search = self._create_search(inputs, evaluate_batch)
            if options.method == "svi":
                from ssgp_bayes.inference.svi import SVIOptimizer  # optax is slow to import.

                self._optimizer = SVIOptimizer(self._log_density, workers)
        self._variables_program = self.compile_async(evaluate_variables, np.zeros(self._dimension))
        if self._dimension:
            self._run_search(self._search, inputs)

    @property
    def modes(self) -> list[Mode]:
        """Every mode that the search found, in order of decreasing weight."""
        return self._search.modes

    @property
    def mode(self) -> Mode:
        """The mode of highest weight."""
        return self.modes[0]

    @property
    def covariance_factor(self) -> np.ndarray:
        return self.mode.covariance_cholesky

    def draw_posterior(self) -> InferenceResult:
        """Apply the method to each mode component, and mix the draws by the components' masses."""
        options = self._options
        if not self._dimension:
            chain_count = options.chains if options.method == "nuts" else 1
            draw_count = 1 if options.method == "map" else options.draws
            z = np.zeros((chain_count, draw_count, 0))
            return InferenceResult(z, "exact, since no parameter needs sampling")
        if options.method == "map":
            return self._get_map_estimate()
        # The last iteration does not search for new modes, so it always has results.
        for restart_count in range(_MAX_NEW_MODE_RESTARTS + 1):
            components, omitted_mass = self._build_components()
            if options.method == "nuts":
                may_restart = restart_count < _MAX_NEW_MODE_RESTARTS
                results = self._sample_components(components, may_restart)
            else:
                results = [self._approximate_component(component) for component in components]
            if results:
                break
        result, log_masses = results[0].result, [x.log_mass for x in results]
        weights = softmax(log_masses)
        if len(results) > 1:
            result = mix_results([x.result for x in results], weights, options.draws, self._rng)
        if options.method == "nuts":
            description = f"NUTS, {options.chains} × {options.draws:,} draws{result.description}"
            error = np.linalg.norm([*weights * [x.log_mass_error for x in results], omitted_mass])
            evidence = LogEstimate(float(logsumexp(log_masses)), float(error))
            result = result._replace(description=description, evidence=evidence)
        if omitted_mass < _SIGNIFICANT_MASS:
            return result
        return result.with_warning(
            f"The posterior has more than {MAX_COMPONENTS} modes, and the draws omit at least "
            f"{omitted_mass:.0%} of its mass. If the data have no clear period, fix the period or "
            "narrow its prior."
        )

    def evaluate_potentials(self, z: np.ndarray) -> np.ndarray:
        return self._search.evaluate_potentials(z)

    def _draw_preliminary_points(self, count: int) -> np.ndarray:
        """Return the mode, and the Laplace draws at which the density is not negligible."""
        mode = self.mode
        z = np.vstack([mode.z, mode.sample(count - 1, self._rng)])
        return z[self.evaluate_potentials(z) < mode.potential + self._dimension + 5]

    def _evaluate_variables(self, z: np.ndarray) -> PyTree:
        results = self._workers.map_chunked("collecting", self._variables_program, z)
        return jax.tree.map(lambda *values: np.stack(values), *results)

    def _get_map_estimate(self) -> InferenceResult:
        mode = self.mode
        result = InferenceResult(mode.z[None, None], "MAP: the mode in unconstrained coordinates")
        if mode.weight < 1 - _SIGNIFICANT_MASS:
            return result.with_warning(
                "The posterior has several modes, and the MAP estimate describes only the "
                f"highest-weight mode, which has about {mode.weight:.0%} of the mass. Use "
                'method="nuts", which samples all of them.'
            )
        return result

    def _build_components(self) -> tuple[list[ModeComponent], float]:
        """Return the significant modes' components, and the mass beyond ``MAX_COMPONENTS``."""
        # Laplace weights can be wrong by a large factor, so their threshold is much lower.
        modes = _drop_low_weight_modes(self._search.modes, _MAX_DROPPED_MASS / 20)
        if self._options.method == "nuts":
            modes = _merge_overlapping_modes(modes)
        omitted_mass = sum(mode.weight for mode in modes[MAX_COMPONENTS:])
        components = split_into_components(modes[:MAX_COMPONENTS], self._search)
        if len(components) > 1:
            count = min(self._importance_draw_count, 2 * _MIN_IMPORTANCE_DRAWS)
            samples = [self._draw_importance_sample(x, x.mode, count) for x in components]
            weights = softmax([sample.log_mass for sample in samples])
            modes = [components[i].with_weight(weights[i]).mode for i in np.argsort(-weights)]
            modes = _drop_low_weight_modes(modes, _MAX_DROPPED_MASS)
            components = split_into_components(modes, self._search)
        return components, omitted_mass

    def _sample_components(
        self, components: list[ModeComponent], may_restart: bool
    ) -> list[_ComponentResult]:
        """Run NUTS on each component. If ``may_restart``, a new mode makes the result empty."""
        chain_count, total_draw_count = self._options.chains, self._options.draws
        callback = self._search.search_for_new_mode if may_restart else None

        def sample_component(component: ModeComponent) -> _ComponentResult | None:
            weighted_count = int(1.5 * component.mode.weight * total_draw_count)
            draw_count = min(total_draw_count, max(_MIN_DRAWS_PER_MODE, weighted_count))
            result = self._sampler.run(component, chain_count, draw_count, self._rng, callback)
            if result is None:
                return None
            assert result.statistics is not None
            log_mass, error = estimate_log_mass_by_bridge(
                component,
                result.z,
                result.statistics["lp"],
                self._importance_draw_count,
                self._workers,
                self._rng,
            )
            return _ComponentResult(result, log_mass, error)

        results: list[_ComponentResult] = []
        for component in components:
            if (result := sample_component(component)) is None:
                return []
            results.append(result)
        # A mode whose weight was underestimated is sampled again, or its draws would be repeated.
        for index, weight in enumerate(softmax([x.log_mass for x in results])):
            if weight * total_draw_count > results[index].result.z.shape[1]:
                if (result := sample_component(components[index].with_weight(weight))) is None:
                    return []
                results[index] = result
        return results

    def _approximate_component(self, component: ModeComponent) -> _ComponentResult:
        """Draw from the Laplace or SVI approximation of ``component``."""
        gaussian, draw_count = component.mode, self._options.draws
        name, description = "Laplace's", "Laplace: a Gaussian at the mode"
        warnings = []
        if self._options.method == "svi":
            gaussian, step_count, has_converged = self._optimizer.run(component, self._rng)
            name = "SVI's"
            description = f"SVI with a full-rank Gaussian guide, {step_count:,} steps"
            if not has_converged:
                warnings.append(f'SVI did not converge in {step_count:,} steps. Use method="nuts".')
        sample = self._draw_importance_sample(component, gaussian, self._importance_draw_count)
        if component.mode.weight >= _SIGNIFICANT_MASS and (reason := sample.describe_poor_fit()):
            warnings.append(
                f'{name} Gaussian fits the posterior poorly: {reason}. Use method="nuts".'
            )
        z = gaussian.sample(draw_count, self._rng)[None]
        result = InferenceResult(z, f"{description}, {draw_count:,} draws", None, tuple(warnings))
        return _ComponentResult(result, sample.log_mass)

    def _draw_importance_sample(
        self, component: ModeComponent, proposal: Mode, count: int
    ) -> ImportanceSample:
        return ImportanceSample.from_proposal(component, proposal, count, self._workers, self._rng)


def _drop_low_weight_modes(modes: list[Mode], max_dropped_mass: float) -> list[Mode]:
    """Drop the last of ``modes``, sorted by decreasing weight, up to ``max_dropped_mass``."""
    trailing_masses = np.cumsum([mode.weight for mode in reversed(modes)])
    return modes[: np.sum(trailing_masses > max_dropped_mass)]


def _merge_overlapping_modes(modes: list[Mode]) -> list[Mode]:
    """Merge each mode into an earlier one that it overlaps, since NUTS moves between those."""
    merged: list[Mode] = []
    for mode in modes:
        for index, other in enumerate(merged):
            distance = max(other.compute_distance(mode.z), mode.compute_distance(other.z))
            if distance < _OVERLAP_DISTANCE_SD:
                merged[index] = other._replace(weight=other.weight + mode.weight)
                break
        else:
            merged.append(mode)
    return sorted(merged, key=lambda mode: -mode.weight)
