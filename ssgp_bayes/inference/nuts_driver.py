"""The NUTS driver: run chains in threads, check their diagnostics, and retry.

A subclass of ``ChainGroup`` supplies the compiled transition and its adaptation.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ssgp_bayes.inference.optimization import Vector
from ssgp_bayes.inference.transitions import MAX_CHUNK_SIZE, MAX_TREE_DEPTH, ChainTrace
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.posterior.convergence import (
    MAX_R_HAT,
    MIN_ESS,
    REACHED_MAX_DEPTH,
    compute_rhat_and_ess,
    diagnose_trajectories,
)

NewModeCallback = Callable[[Iterable[Vector]], bool]
"""A function that returns whether optimization from the given points finds a new mode."""

_CHUNK_SECONDS, _MULTIPROCESS_CHUNK_SIZE = 0.25, 10
# The final diagnostics use the constrained parameters, for which they may be slightly worse.
_DIAGNOSTIC_MARGIN = 1.15


class RetryPolicy(NamedTuple):
    """The limits on the retries of ``sample_until_converged``."""

    acceptance_targets: tuple[float, ...]
    """After a divergence, the chains re-adapt and sampling restarts at the next target."""
    max_thinning: int
    """While R-hat or ESS fails, the chains' length and thinning double, up to this factor."""
    may_repeat_warm_up: bool
    """Whether to warm up a second time if the tree depth or the BFMI fails."""
    abort_on_divergence: bool
    """Whether to return no draws after a divergence at the last acceptance target."""

    @property
    def max_retries(self) -> int:
        doubling_count = int(math.log2(self.max_thinning))
        return len(self.acceptance_targets[1:]) + int(self.may_repeat_warm_up) + doubling_count


class SamplingResult(NamedTuple):
    z: np.ndarray
    statistics: dict[str, np.ndarray]
    thinning: int
    target_acceptance: float

    @property
    def thinning_note(self) -> str:
        return f" (1 in {self.thinning} kept)" if self.thinning > 1 else ""


class ChainGroup(ABC):
    """NUTS chains on one density, which advance in parallel threads."""

    def __init__(self, chains: list[Any], workers: WorkerPool) -> None:
        self.chains, self._workers = chains, workers
        self.warm_up_step_count = 0
        self._chunk_size = 1

    @abstractmethod
    def warm_up(self, target_acceptance: float) -> None:
        """Adapt the step size and the mass matrix."""

    @abstractmethod
    def readapt(self, target_acceptance: float, has_new_target: bool) -> None:
        """Adapt again from the draws so far, before sampling continues or restarts."""

    @abstractmethod
    def _advance_chunk(
        self, chain: Any, step_count: int, target_acceptance: float
    ) -> tuple[Any, ChainTrace]:
        """Call the compiled transition. ``target_acceptance`` is 0 after the warm-up."""

    def sample(self, draw_count: int, stop_on_divergence: bool) -> ChainTrace:
        """Return ``draw_count`` draws per chain, or fewer if ``stop_on_divergence`` applies."""
        self._workers.begin_stage("sampling", draw_count * len(self.chains))
        traces = []
        for start in range(0, draw_count, MAX_CHUNK_SIZE):
            step_count = min(MAX_CHUNK_SIZE, draw_count - start)
            traces.append(self._run_chains(step_count, target_acceptance=0.0))
            if stop_on_divergence and traces[-1].diverging.any():
                break
        return _concatenate_traces(traces, axis=1)

    def _run_warm_up_steps(self, step_count: int, target_acceptance: float) -> None:
        self._workers.begin_stage("warming up", step_count * len(self.chains))
        self.warm_up_step_count += step_count
        self._run_chains(step_count, target_acceptance)

    def _run_chains(self, step_count: int, target_acceptance: float) -> ChainTrace:
        results = self._workers.map(
            lambda chain: self._run_chain(chain, step_count, target_acceptance), self.chains
        )
        self.chains = [chain for chain, _ in results]
        return ChainTrace(*map(np.stack, zip(*(trace for _, trace in results), strict=True)))

    def _run_chain(
        self, chain: Any, remaining_steps: int, target_acceptance: float
    ) -> tuple[Any, ChainTrace]:
        """Advance one chain in chunks, between which it reports progress and can be cancelled.

        The wall-clock time sets the chunk size, and the draws do not depend on it.
        """
        traces = []
        while remaining_steps:
            step_count, start_time = min(remaining_steps, self._chunk_size), time.perf_counter()
            chain, trace = self._advance_chunk(chain, step_count, target_acceptance)
            elapsed_seconds = max(time.perf_counter() - start_time, 1e-6)
            target_size = int(step_count * _CHUNK_SECONDS / elapsed_seconds)
            if jax.process_count() > 1:  # All processes must make the same sequence of calls.
                target_size = _MULTIPROCESS_CHUNK_SIZE
            self._chunk_size = max(1, min(MAX_CHUNK_SIZE, 4 * self._chunk_size, target_size))
            traces.append(ChainTrace(*(field[:step_count] for field in trace)))
            remaining_steps -= step_count
            self._workers.report_progress(step_count)
        return chain, _concatenate_traces(traces, axis=0)


def sample_until_converged(
    group: ChainGroup,
    policy: RetryPolicy,
    draw_count: int,
    mode_weight: float = 1.0,
    new_mode_callback: NewModeCallback | None = None,
) -> SamplingResult | None:
    """Warm up and sample, and retry until the diagnostics pass or ``policy`` allows no more.

    Return ``None`` if the chains disagree and ``new_mode_callback`` finds a new mode from their
    positions, or if ``policy.abort_on_divergence`` applies.
    """
    acceptance, *higher_targets = policy.acceptance_targets
    should_check = not is_below_diagnostic_minimum(len(group.chains), draw_count, mode_weight)
    may_repeat_warm_up, thinning = should_check and policy.may_repeat_warm_up, 1

    def sample(step_count: int) -> ChainTrace:
        return group.sample(step_count, bool(higher_targets) or policy.abort_on_divergence)

    group.warm_up(acceptance)
    trace = sample(draw_count)
    for _ in range(policy.max_retries):
        if trace.diverging.any() and higher_targets:
            acceptance = higher_targets.pop(0)
            group.readapt(acceptance, has_new_target=True)
            trace = sample(draw_count * thinning)
        elif trace.diverging.any() and policy.abort_on_divergence:
            break
        elif may_repeat_warm_up and diagnose_trajectories(_to_statistics(trace)):
            may_repeat_warm_up = False
            group.warm_up(acceptance)
            trace = sample(draw_count * thinning)
        elif (
            should_check
            and thinning < policy.max_thinning
            and describe_convergence_failure(trace.z[:, ::thinning], mode_weight)
        ):
            if new_mode_callback and thinning == 1 and new_mode_callback(trace.z[:, -1]):
                return None
            group.readapt(acceptance, has_new_target=False)
            trace = _concatenate_traces([trace, sample(draw_count * thinning)], axis=1)
            thinning *= 2
        else:
            break
    if policy.abort_on_divergence and trace.diverging.any():
        return None
    trace = _thin_trace(trace, thinning)
    return SamplingResult(trace.z, _to_statistics(trace), thinning, acceptance)


def is_below_diagnostic_minimum(
    chain_count: int, draw_count: int, mode_weight: float = 1.0
) -> bool:
    """Return whether too few draws were requested to pass the checks, so no retry is made."""
    return chain_count * draw_count < 2 * MIN_ESS * mode_weight or draw_count < 100


def describe_convergence_failure(
    z: np.ndarray, mode_weight: float = 1.0, margin: float = _DIAGNOSTIC_MARGIN
) -> str | None:
    """Return the R-hat or ESS that fails its threshold, or ``None`` if both pass.

    A mode with a low ``mode_weight`` supplies few of the final draws, so its thresholds are looser.
    """
    mode_weight = max(mode_weight, 0.04)
    r_hat, ess = compute_rhat_and_ess(z)
    # Most coordinates are logarithms, and the folded R-hat differs on the original scale.
    r_hat = max(r_hat, compute_rhat_and_ess(np.exp(z - z.max(axis=(0, 1))))[0])
    if not r_hat <= 1 + (MAX_R_HAT - 1) / margin / mode_weight**0.5:
        return f"R-hat is {r_hat:.3f}"
    if not ess >= MIN_ESS * margin * mode_weight:
        return f"the effective sample size is only {ess:.0f}"
    return None


def _to_statistics(trace: ChainTrace) -> dict[str, np.ndarray]:
    statistics = trace._asdict() | {
        "tree_depth": np.log2(trace.n_steps).astype(int) + 1,
        REACHED_MAX_DEPTH: trace.n_steps == 2**MAX_TREE_DEPTH - 1,
    }
    del statistics["z"], statistics["sampler_gradient"]
    return statistics


def _thin_trace(trace: ChainTrace, thinning: int) -> ChainTrace:
    """Keep one draw in ``thinning``, and flag it if any draw in its block diverged."""
    diverging = trace.diverging.reshape(len(trace.z), -1, thinning).any(axis=2)
    return ChainTrace(*(field[:, ::thinning] for field in trace))._replace(diverging=diverging)


def _concatenate_traces(traces: Iterable[ChainTrace], axis: int) -> ChainTrace:
    return ChainTrace(*(np.concatenate(field, axis) for field in zip(*traces, strict=True)))
