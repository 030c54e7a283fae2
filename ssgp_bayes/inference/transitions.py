"""A chunk of NumPyro's NUTS transitions, as one program that takes and returns a chain's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.inference.log_density import LogDensity
from ssgp_bayes.inference.mode_components import PartitionOfUnity, compute_partition_penalty
from ssgp_bayes.inference.preconditioner import Preconditioner

MAX_CHUNK_SIZE = 250
MAX_TREE_DEPTH = 10


class ChainState(NamedTuple):
    """A chain's state. ``x``, ``potential`` and ``gradient`` are in the sampler's coordinates."""

    x: Any
    potential: Any
    gradient: Any
    key: Any
    preconditioner: Preconditioner
    log_step_size: Any
    dual_averaging_state: Any


class ChainTrace(NamedTuple):
    """A record of each transition. The sampler statistics have ArviZ's names."""

    z: Any
    lp: Any
    energy: Any
    n_steps: Any
    acceptance_rate: Any
    step_size: Any
    diverging: Any
    sampler_gradient: Any
    """The gradient of the potential in the sampler's coordinates."""

    @classmethod
    def from_hmc_state(
        cls, state: HMCState, z: Array, log_density: Array, sampler_gradient: Array
    ) -> ChainTrace:
        return cls(
            z=z,
            lp=log_density,
            energy=state.energy,
            n_steps=state.num_steps,
            acceptance_rate=state.accept_prob,
            step_size=state.adapt_state.step_size,
            diverging=state.diverging,
            sampler_gradient=sampler_gradient,
        )


def run_transitions[State](
    transition: Callable[[State], tuple[State, ChainTrace]],
    state: State,
    step_count: Array,
    dimension: int,
) -> tuple[State, ChainTrace]:
    """Apply ``transition`` ``step_count`` times, which may be traced, to avoid recompilation.

    The trace has ``MAX_CHUNK_SIZE`` rows, of which the first ``step_count`` are valid.
    """

    def record_transition(index: Array, carry: tuple[State, ChainTrace]) -> tuple[State, Any]:
        state, row = transition(carry[0])
        return state, jax.tree.map(lambda rows, value: rows.at[index].set(value), carry[1], row)

    scalars, vectors = jnp.zeros(MAX_CHUNK_SIZE), jnp.zeros((MAX_CHUNK_SIZE, dimension))
    empty_trace = ChainTrace(
        vectors, scalars, scalars, scalars.astype(int), scalars, scalars, scalars > 0, vectors
    )
    return jax.lax.fori_loop(0, step_count, record_transition, (state, empty_trace))


def advance_chain(
    density: LogDensity,
    chain: ChainState,
    inverse_factor: Array,
    target_acceptance: Array,
    step_count: Array,
    partition: PartitionOfUnity | None,
) -> tuple[ChainState, ChainTrace]:
    """Take ``step_count`` steps, and adapt the step size unless ``target_acceptance`` is 0.

    ``inverse_factor`` is the inverse of the preconditioner's ``inverse_mass_factor``.
    """
    to_z, factor = chain.preconditioner.build_transform(), chain.preconditioner.inverse_mass_factor

    def compute_log_jacobian(x: Array) -> Array:
        return jnp.sum(to_z.log_abs_det_jacobian(x, to_z(x)))

    def multiply_dense_block(matrix: Array, vector: Array) -> Array:
        return vector.at[: len(matrix)].set(matrix @ vector[: len(matrix)])

    # NUTS runs with unit mass on whitened coordinates, so that the diagonal block needs no matrix.
    def compute_potential(whitened: Array) -> Array:
        x = multiply_dense_block(factor, whitened)
        value = density.compute_potential(to_z(x)) + compute_partition_penalty(partition, to_z(x))
        return value - compute_log_jacobian(x)

    init_kernel, sample_kernel = hmc(compute_potential, algo="NUTS")
    # With the usual gamma of 0.05, a warm-up this short oscillates and ends on too small a step.
    _, update_dual_averaging = dual_averaging(gamma=jnp.maximum(1 - target_acceptance, 0.05))
    template = init_kernel(
        ParamInfo(chain.x, chain.potential, chain.gradient),
        num_warmup=0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=MAX_TREE_DEPTH,
    )

    def take_step(chain: ChainState) -> tuple[ChainState, ChainTrace]:
        state = sample_kernel(
            template._replace(
                z=multiply_dense_block(inverse_factor, chain.x),
                z_grad=multiply_dense_block(factor.T, chain.gradient),
                potential_energy=chain.potential,
                rng_key=wrap_key(chain.key),
                adapt_state=template.adapt_state._replace(step_size=jnp.exp(chain.log_step_size)),
            )
        )
        acceptance_error = target_acceptance - state.accept_prob
        adaptation = update_dual_averaging(acceptance_error, chain.dual_averaging_state)
        chain = chain._replace(
            x=multiply_dense_block(factor, state.z),
            potential=state.potential_energy,
            gradient=multiply_dense_block(inverse_factor.T, state.z_grad),
            key=jax.random.key_data(state.rng_key),
            log_step_size=jnp.where(target_acceptance > 0, adaptation[0], chain.log_step_size),
            dual_averaging_state=adaptation,
        )
        log_density = -state.potential_energy - compute_log_jacobian(chain.x)
        return chain, ChainTrace.from_hmc_state(state, to_z(chain.x), log_density, chain.gradient)

    return run_transitions(take_step, chain, step_count, len(chain.x))


def init_dual_averaging(log_step_size: float) -> Any:
    return jax.tree.map(np.asarray, dual_averaging()[0](log_step_size))
