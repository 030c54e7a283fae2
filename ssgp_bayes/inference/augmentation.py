"""The exact scheme for heavy tails: NUTS over the hyperparameters and each row's precision.

Given those precisions the noise is Gaussian, so the filter still integrates out the function.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.infer.hmc import HMCState, hmc

from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.inference.log_density import LogDensity, draw_key
from ssgp_bayes.inference.nuts_driver import (
    ChainGroup,
    RetryPolicy,
    describe_convergence_failure,
    is_below_diagnostic_minimum,
    sample_until_converged,
)
from ssgp_bayes.inference.result import InferenceResult
from ssgp_bayes.inference.run import InferenceRun
from ssgp_bayes.inference.transitions import MAX_TREE_DEPTH, ChainTrace, run_transitions
from ssgp_bayes.inference.workers import WorkerPool

_WARMUP_STEPS, _TARGET_ACCEPTANCE = 300, 0.85
# The approximate draws are a fallback, so a failure here is not worth further retries.
_RETRY_POLICY = RetryPolicy(
    acceptance_targets=(_TARGET_ACCEPTANCE,),
    max_thinning=4,
    may_repeat_warm_up=False,
    abort_on_divergence=True,
)


class _Whitening(NamedTuple):
    """The mean and the covariance's Cholesky factor of the approximate posterior."""

    mean: Any
    cholesky: Any

    def unwhiten(self, whitened: Array) -> Array:
        return self.mean + self.cholesky @ whitened


def sample_augmented_posterior(
    run: InferenceRun, approximate: InferenceResult, workers: WorkerPool, rng: np.random.Generator
) -> InferenceResult | None:
    """Run NUTS from the ``approximate`` draws. Return ``None`` if the chains do not converge."""
    chain_count, draw_count, _ = approximate.z.shape
    group = _AugmentedChains(run, approximate.z, workers, rng)
    if (result := sample_until_converged(group, _RETRY_POLICY, draw_count)) is None:
        return None
    should_check = not is_below_diagnostic_minimum(chain_count, draw_count)
    if should_check and describe_convergence_failure(result.z):
        return None
    description = (
        f"NUTS, {chain_count} × {draw_count:,} draws{result.thinning_note} after "
        f"{group.warm_up_step_count} warm-up steps, from a first run on expectation propagation"
    )
    return InferenceResult(result.z, description, result.statistics)


class _AugmentedChains(ChainGroup):
    """Chains over the whitened hyperparameters and the rows' log precisions.

    Each chain adapts its own step size and diagonal mass matrix, on NumPyro's warm-up schedule.
    """

    def __init__(
        self,
        run: InferenceRun,
        approximate_z: np.ndarray,
        workers: WorkerPool,
        rng: np.random.Generator,
    ) -> None:
        z, mode_cholesky = np.concatenate(approximate_z), run.covariance_factor
        covariance = np.atleast_2d(np.cov(z.T, ddof=0)) + 1e-4 * mode_cholesky @ mode_cholesky.T
        self._whitening = whitening = _Whitening(z.mean(axis=0), np.linalg.cholesky(covariance))
        init_chain = run.compile_async(_init_chain, whitening, z[0], draw_key(rng))
        chains = [init_chain(whitening, start, draw_key(rng)) for start in approximate_z[:, -1]]
        self._program = run.compile_async(_advance_chain, whitening, chains[0], 0)
        super().__init__(chains, workers)

    def warm_up(self, target_acceptance: float) -> None:
        self._run_warm_up_steps(_WARMUP_STEPS, target_acceptance)

    def readapt(self, target_acceptance: float, has_new_target: bool) -> None:
        """Keep the adapted values, since NumPyro's kernel adapts only in its first steps."""

    def _advance_chunk(
        self, chain: HMCState, step_count: int, target_acceptance: float
    ) -> tuple[HMCState, ChainTrace]:
        return self._program(self._whitening, chain, step_count)


def _build_kernel(
    density: LogDensity, whitening: _Whitening, position: tuple[Array, Array]
) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
    """Return NumPyro's initial NUTS state at ``position``, and its transition function."""

    def compute_potential(position: tuple[Array, Array]) -> Array:
        whitened, log_precisions = position
        model = dataclasses.replace(density.model, auxiliary_log_precisions=log_precisions)
        augmented_density = dataclasses.replace(density, model=model)
        return augmented_density.compute_potential(whitening.unwhiten(whitened))

    init_kernel, sample_kernel = hmc(compute_potential, algo="NUTS")
    options = {"target_accept_prob": _TARGET_ACCEPTANCE, "max_tree_depth": MAX_TREE_DEPTH}
    return init_kernel(position, _WARMUP_STEPS, step_size=0.1, **options), sample_kernel


def _map_keys(state: HMCState, convert: Callable[[Any], Any]) -> HMCState:
    """Apply ``convert`` to both keys of ``state``. Compiled programs pass keys as raw arrays."""
    adapt_state = state.adapt_state._replace(rng_key=convert(state.adapt_state.rng_key))
    return state._replace(rng_key=convert(state.rng_key), adapt_state=adapt_state)


def _init_chain(density: LogDensity, whitening: _Whitening, z: Array, key: Array) -> HMCState:
    position = (
        jnp.linalg.solve(whitening.cholesky, z - whitening.mean),
        density.replay(density.model.estimate_auxiliary_log_precisions, z)[1],
    )
    return _map_keys(_build_kernel(density, whitening, position)[0], lambda _: key)


def _advance_chain(
    density: LogDensity, whitening: _Whitening, state: HMCState, step_count: Array
) -> tuple[HMCState, ChainTrace]:
    _, sample_kernel = _build_kernel(density, whitening, state.z)

    def take_step(state: HMCState) -> tuple[HMCState, ChainTrace]:
        state = sample_kernel(state)
        z = whitening.unwhiten(state.z[0])
        return state, ChainTrace.from_hmc_state(state, z, -state.potential_energy, state.z_grad[0])

    state = _map_keys(state, wrap_key)
    state, trace = run_transitions(take_step, state, step_count, len(whitening.mean))
    return _map_keys(state, jax.random.key_data), trace
