"""Choose block lengths, and make XLA's CPU backend compile the filter's loops to native code.

XLA compiles a loop that it estimates to be small into one fused call. In any other loop it
dispatches each operation on every iteration, which is 10 to 60 times slower. An undocumented
attribute overrides the estimate, and this module contains every use of it. No numerical result
depends on the attribute.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from ssgp_bayes.data.devices import get_platform

FusionScope = Literal["entries", "loop", "block"]

STEADY_STATE_MIN_ROWS = 20_000
"""Above this row count, the steady-state filter saves more time than it takes to compile."""

LANE_COUNT = 4
"""The number of segments in lanes. It is the same on every host, so that the results are too."""

# Measured. Powers of two are avoided because equal strides cause cache conflicts.
_LONG_BLOCK_LENGTH = 1008
_SHORT_BLOCK_LENGTH = 240
_STEADY_STATE_BLOCK_LENGTH = 496
_MAX_SINGLE_BLOCK_ROWS = 2000
# This keeps a block's largest array in cache, and below the size at which XLA uses threads.
_MAX_BLOCK_ENTRIES = 24_000
_MAX_FUSED_BLOCK_SIZE = 24
# Above this state dimension, a dense transition is several times faster with BLAS.
_MAX_FUSED_DENSE_STATES = 15


class ScanConfig(NamedTuple):
    """The static options that determine how a pass over the rows is split and compiled."""

    block_length: int
    fusion_scope: FusionScope | None = None
    """The code that becomes one fused call: a block's recurrence (``"loop"``), the recurrence with
    the vectorized arithmetic around it (``"block"``), or only the loop over the entries of one
    vector observation (``"entries"``)."""

    parallel_block_count: int = 0
    """The maximum number of blocks that run in parallel. If it is 0, they run sequentially."""

    use_steady_state: bool = False
    """Whether a block with constant steps updates only the mean once the gain has converged."""

    use_lanes: bool = False
    """Whether consecutive segments of the rows run in SIMD lanes. See ``segments``."""


def choose_scan_config(
    row_count: int,
    state_sizes: Sequence[int],
    column_sizes: Sequence[int],
    *,
    forward_only: bool = False,
    uses_blas: bool = False,
    may_have_constant_steps: bool = False,
) -> ScanConfig:
    """Configure the sequential filter for a model with one update per transition.

    Args:
        forward_only: True if no backward pass follows.
        uses_blas: True if a block's vectorized arithmetic contains a BLAS matrix product, which
            cannot be part of a fused call.
        may_have_constant_steps: True if consecutive rows may have the same step.
    """
    max_size, has_few_states = max(*state_sizes, *column_sizes), sum(state_sizes) <= 3
    fits_single_block = row_count <= _MAX_SINGLE_BLOCK_ROWS
    if has_few_states:
        length = row_count if fits_single_block else _LONG_BLOCK_LENGTH
    else:
        length = _SHORT_BLOCK_LENGTH
    length = min(length, max(16, _MAX_BLOCK_ENTRIES // (max_size * max(state_sizes))))
    if get_platform() != "cpu" or max(state_sizes) > _MAX_FUSED_BLOCK_SIZE:
        return ScanConfig(length)
    use_steady_state = (
        forward_only and may_have_constant_steps and row_count > STEADY_STATE_MIN_ROWS
    )
    can_fuse_block = max_size == 1 and not uses_blas
    if can_fuse_block and (not has_few_states or (forward_only and not fits_single_block)):
        length = _STEADY_STATE_BLOCK_LENGTH if use_steady_state else _SHORT_BLOCK_LENGTH
        return ScanConfig(length, "block", use_steady_state=use_steady_state)
    return ScanConfig(length, "loop", use_steady_state=use_steady_state)


def choose_vector_scan_config(state_count: int, noise_count: int, entry_count: int) -> ScanConfig:
    """Configure the filter for ``entry_count`` updates per transition, with a state that is
    augmented by ``noise_count`` correlated noise terms."""
    entries_per_row = state_count * (state_count + entry_count)
    length = min(_SHORT_BLOCK_LENGTH, max(16, _MAX_BLOCK_ENTRIES // entries_per_row))
    if get_platform() != "cpu" or max(state_count, noise_count) > _MAX_FUSED_BLOCK_SIZE:
        return ScanConfig(length)
    return ScanConfig(length, "entries" if should_use_blas(state_count) else "loop")


def should_use_blas(state_count: int) -> bool:
    """Return True if a dense transition should use BLAS, which a fused call cannot contain."""
    return state_count > _MAX_FUSED_DENSE_STATES


def fuse_call[Result](
    function: Callable[..., Result], config: ScanConfig, scope: FusionScope
) -> Callable[..., Result]:
    """Make ``function`` one fused call if ``config.fusion_scope`` is ``scope``."""
    if config.fusion_scope != scope:
        return function

    def run_body(*arguments: Any) -> Result:
        # If inner calls inherited the attributes, no jnp.where would fuse with adjacent operations.
        with set_xla_metadata(xla_cpu_small_call=None, inlineable=None):
            return function(*arguments)

    def call_fused(*arguments: Any) -> Result:
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return jax.jit(run_body)(*arguments)

    return call_fused


def guard_transformations[Result](
    function: Callable[..., Result], config: ScanConfig
) -> Callable[..., Result]:
    """Return ``partial(function, config)``, made safe under ``vmap`` and differentiation.

    Both transformations would enlarge the operations inside a fused call without bound. So a batch
    runs sequentially, and a derivative runs without fusion. A derivative also disables the
    steady-state filter, because equal steps may have different tangents.
    """
    unfused = partial(function, config._replace(fusion_scope=None, use_steady_state=False))
    if config.fusion_scope is None:
        return unfused
    guarded = jax.custom_jvp(jax.custom_batching.sequential_vmap(partial(function, config)))
    guarded.defjvp(partial(jax.jvp, unfused))
    return guarded
