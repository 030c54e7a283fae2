"""PRNG keys with a fixed implementation, so that ``jax_default_prng_impl`` changes no result."""

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, UInt32

_IMPLEMENTATION = "threefry2x32"


def make_key(seed: ArrayLike) -> PRNGKeyArray:
    return jax.random.key(seed, impl=_IMPLEMENTATION)


def wrap_key(data: UInt32[Array, " 2"]) -> PRNGKeyArray:
    return jax.random.wrap_key_data(data, impl=_IMPLEMENTATION)
