"""Sample one mode component with preconditioned NUTS.

The chains start overdispersed around the mode, with the inverse Hessian as a dense inverse mass
matrix. Warm-up continues only while its draws yield a better preconditioner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ssgp_bayes.inference.log_density import CompiledLogDensity, draw_key
from ssgp_bayes.inference.mode_components import ModeComponent
from ssgp_bayes.inference.nuts_driver import (
    ChainGroup,
    NewModeCallback,
    RetryPolicy,
    describe_convergence_failure,
    sample_until_converged,
)
from ssgp_bayes.inference.optimization import Vector
from ssgp_bayes.inference.preconditioner import Preconditioner, fit_preconditioner
from ssgp_bayes.inference.result import InferenceResult
from ssgp_bayes.inference.transitions import (
    ChainState,
    ChainTrace,
    advance_chain,
    init_dual_averaging,
)
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.posterior.convergence import diagnose_trajectories

_ACCEPTANCE_TARGETS = (0.8, 0.9, 0.97, 0.995)
_MAX_THINNING = 8
_WARMUP_WINDOWS = (100, 100, 200, 400)
_STEP_SIZE_ADAPTATION_STEPS = 100
# The first steps depend on the starting point, so the preconditioner is not fitted to them.
_DISCARDED_STEPS = 20
_MAX_PRECONDITIONER_DRAWS = 1500
_INITIAL_DISPERSION_SD = 2.0


class NUTSSampler:
    """A sampler of mode components. The constructor starts the compilation for a single mode."""

    def __init__(self, log_density: CompiledLogDensity, workers: WorkerPool) -> None:
        z, identity = np.zeros(log_density.dimension), np.eye(log_density.dense_dimension)
        key, preconditioner = np.zeros(2, np.uint32), Preconditioner(z, z, identity)
        chain = ChainState(z, 0.0, z, key, preconditioner, 0.0, init_dual_averaging(0.0))
        self._compile_for_partition = partial(
            log_density.compile_async, advance_chain, chain, identity, 0.0, 0
        )
        self._compile_for_partition(None)
        self._workers = workers

    def run(
        self,
        component: ModeComponent,
        chain_count: int,
        draw_count: int,
        rng: np.random.Generator,
        new_mode_callback: NewModeCallback | None,
    ) -> InferenceResult | None:
        """Return the draws, or ``None`` if ``new_mode_callback`` has found a new mode.

        The result's description omits the number of draws, which mixing several modes changes.
        """
        program, weight = self._compile_for_partition(component.partition), component.mode.weight
        group = _PreconditionedChains(program, component, chain_count, self._workers, rng)
        policy = RetryPolicy(
            _ACCEPTANCE_TARGETS, _MAX_THINNING, may_repeat_warm_up=True, abort_on_divergence=False
        )
        result = sample_until_converged(group, policy, draw_count, weight, new_mode_callback)
        if result is None:
            return None
        description = (
            f"{result.thinning_note} after {group.warm_up_step_count} warm-up steps, dense mass, "
            f"target acceptance {result.target_acceptance}"
        )
        # Mixing the modes shuffles the draws, which would hide a failure within one of them.
        warnings = []
        if component.partition is not None:
            warnings = [f"Within one mode: {x}" for x in diagnose_trajectories(result.statistics)]
            if failure := describe_convergence_failure(result.z, weight, margin=1.0):
                warnings.append(
                    f"Within one mode, {failure}. Increase draws, or narrow the priors to one mode."
                )
        return InferenceResult(result.z, description, result.statistics, tuple(warnings))


class _PreconditionedChains(ChainGroup):
    """The chains of one mode component, which share a preconditioner and a step size."""

    def __init__(
        self,
        program: Callable[..., Any],
        component: ModeComponent,
        chain_count: int,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> None:
        self._program, self._component = program, component
        # Each entry stacks `z` and its gradient, with shape (2, chain, step, dimension).
        self._history: list[np.ndarray] = []
        self._set_preconditioner(Preconditioner.from_mode(component.mode))
        super().__init__([self._draw_initial_state(rng) for _ in range(chain_count)], workers)

    def warm_up(self, target_acceptance: float) -> None:
        for step_count in _WARMUP_WINDOWS:
            self._adapt_step_size(step_count, target_acceptance)
            if not self._update_preconditioner():
                return
        self._adapt_step_size(_STEP_SIZE_ADAPTATION_STEPS, target_acceptance)

    def readapt(self, target_acceptance: float, has_new_target: bool) -> None:
        has_new_preconditioner = self._update_preconditioner()
        if has_new_preconditioner or has_new_target:
            self._adapt_step_size(_STEP_SIZE_ADAPTATION_STEPS, target_acceptance)

    def _advance_chunk(
        self, chain: ChainState, step_count: int, target_acceptance: float
    ) -> tuple[ChainState, ChainTrace]:
        partition = self._component.partition
        return self._program(chain, self._inverse_factor, target_acceptance, step_count, partition)

    def _run_chains(self, step_count: int, target_acceptance: float) -> ChainTrace:
        trace = super()._run_chains(step_count, target_acceptance)
        gradient = self._preconditioner.pull_back_gradient(trace.z, trace.sampler_gradient)
        self._history.append(np.stack([trace.z, gradient]))
        return trace

    def _set_preconditioner(self, preconditioner: Preconditioner) -> None:
        self._preconditioner = preconditioner
        self._inverse_factor = np.linalg.inv(preconditioner.inverse_mass_factor)

    def _update_preconditioner(self) -> bool:
        """Fit a preconditioner to the history, and return whether it replaced the current one."""
        history = np.concatenate(self._history, axis=2)[:, :, _DISCARDED_STEPS:]
        thinned = history[:, :, :: 1 + history.shape[2] // _MAX_PRECONDITIONER_DRAWS]
        z, gradient = thinned.reshape(2, -1, history.shape[-1])
        if (preconditioner := fit_preconditioner(self._preconditioner, z, gradient)) is None:
            return False
        self._set_preconditioner(preconditioner)
        self.chains = [
            self._build_state(last_z, chain.key)
            for last_z, chain in zip(history[0, :, -1], self.chains, strict=True)
        ]
        return True

    def _adapt_step_size(self, step_count: int, target_acceptance: float) -> None:
        """Run dual averaging in each chain, and give all chains the mean of the results."""
        self.chains = [
            chain._replace(dual_averaging_state=init_dual_averaging(chain.log_step_size))
            for chain in self.chains
        ]
        self._run_warm_up_steps(step_count, target_acceptance)
        log_step_size = np.mean([chain.dual_averaging_state[1] for chain in self.chains])
        self.chains = [chain._replace(log_step_size=log_step_size) for chain in self.chains]

    def _draw_initial_state(self, rng: np.random.Generator) -> ChainState:
        """Draw an overdispersed point, and shrink it toward the mode while its density is low."""
        mode = self._component.mode
        offset = _INITIAL_DISPERSION_SD * rng.standard_normal(len(mode.z))
        for shrinkage in (1, 0.5, 0.25, 0.1, 0):
            z = mode.transform_normals(shrinkage * offset)
            potential, _ = self._component.evaluate_potential_and_gradient(z)
            if potential - mode.potential < 5 + offset @ offset:
                break
        return self._build_state(z, draw_key(rng))

    def _build_state(self, z: Vector, key: np.ndarray) -> ChainState:
        potential, gradient = self._component.evaluate_potential_and_gradient(z)
        x, x_gradient, log_jacobians = self._preconditioner.to_sampler_coordinates(z, gradient)
        return ChainState(
            x=x,
            potential=potential - log_jacobians.sum(),
            gradient=x_gradient,
            key=key,
            preconditioner=self._preconditioner,
            log_step_size=-np.log(len(z)) / 4,
            dual_averaging_state=None,
        )
