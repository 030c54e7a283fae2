"""Invalidation of compiled code when a user's formula changes without its class changing.

JAX keys compiled code on a class and its static fields, so it does not see a change to a global
variable that a method reads.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.data.arrays import is_traced
from ssgp_bayes.kernels.parameters import format_value, get_parameter_shape, is_prior

_digests: dict[Any, bytes] = {}
_clear_functions: list[Callable[[], None]] = []


def is_user_defined(instance: Any) -> bool:
    """Return whether the class of a kernel or likelihood is from outside this package."""
    return not type(instance).__module__.startswith("ssgp_bayes.")


def has_user_class(kernel: Any, likelihood: Any) -> bool:
    """Return whether any leaf of the kernel, or the likelihood, is user-defined."""
    instances = [*(leaf for _, leaf in kernel.iter_leaves()), likelihood]
    return any(is_user_defined(x) for x in instances if x is not None)


def is_identified_by_text(prior: dist.Distribution) -> bool:
    """Return whether ``format_value`` names every class that the prior is made of."""
    if type(prior) is dist.TransformedDistribution:
        return " + LogNormal(" in format_value(prior)
    base = getattr(prior, "base_dist", None)
    is_plain = type(prior).__module__.startswith("numpyro.") and not hasattr(prior, "mixture_size")
    return is_plain and (not is_prior(base) or is_identified_by_text(base))


def register_cache(clear: Callable[[], None]) -> None:
    """Register a function that clears a cache of compiled code, besides those of JAX."""
    _clear_functions.append(clear)


def evaluate_kernel_formulas(leaf: Any, x: Float[Array, "n dimensions"]) -> dict[str, Array]:
    """Evaluate each method that defines a leaf kernel, at the sorted inputs ``x``."""
    return {"covariance": leaf.covariance(x, x)} | leaf.evaluate_state_space_formulas(x)


def evaluate_likelihood_formulas(likelihood: Any, y: Array, size: Array) -> dict[str, Array]:
    """Evaluate each method that defines a likelihood, near the ``guess`` for each ``y``."""
    f = likelihood.guess(y, size) + np.linspace(-0.5, 0.5, len(y))
    return {
        "distribution": likelihood.distribution(f, size).log_prob(y),
        "response": likelihood.response(f),
    }


def refresh_kernel(leaf: Any, dimension_count: int) -> None:
    """Clear compiled code if the formulas of a user-defined leaf kernel have changed."""
    if is_user_defined(leaf):
        example = leaf.replace(
            **{x: np.ones(get_parameter_shape(getattr(leaf, x))) for x in leaf.get_roles()}
        )
        _clear_if_changed(evaluate_kernel_formulas, example, np.ones((3, dimension_count)))


def refresh_likelihood(likelihood: Any) -> None:
    """Clear compiled code if the formulas of a user-defined likelihood have changed."""
    if likelihood is not None and is_user_defined(likelihood):
        example = likelihood.replace(dict.fromkeys(likelihood.parameters, 1.0))
        _clear_if_changed(evaluate_likelihood_formulas, example, np.ones(3), np.ones(3))


def refresh_prior(prior: dist.Distribution) -> None:
    """Clear compiled code if the density of a prior that may contain user code has changed."""
    if not is_identified_by_text(prior):
        _clear_if_changed(type(prior).log_prob, prior, np.ones(prior.shape()))


def _clear_if_changed(evaluate: Callable[..., PyTree], *arguments: PyTree) -> None:
    """Clear all compiled code if the jaxpr of ``evaluate`` differs from its previous trace."""
    try:
        # The lambda is a new function, so JAX cannot return an earlier trace.
        program = jax.make_jaxpr(lambda *traced: evaluate(*traced))(*arguments)
    except TypeError, ValueError:  # A formula that cannot be traced was never compiled.
        return
    text = re.sub(r"0x[0-9a-f]+", "", str(program))  # Callbacks print their addresses.
    digest = hashlib.sha256(text.encode())
    for constant in program.consts:
        digest.update(b"" if is_traced(constant) else np.asarray(constant).tobytes())
    leaves, structure = jax.tree.flatten(arguments)
    key = structure, tuple(map(np.shape, leaves))
    if _digests.setdefault(key, digest.digest()) != digest.digest():
        jax.clear_caches()
        for clear in _clear_functions:
            clear()
        _digests[key] = digest.digest()
