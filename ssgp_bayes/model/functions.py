"""A ``kernel`` or a ``mean`` given as a function, which may call ``numpyro.sample``."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from ssgp_bayes.data.arrays import is_traced
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.kernels.base import Kernel, require_kernel
from ssgp_bayes.kernels.parameters import is_prior
from ssgp_bayes.kernels.paths import get_parameter_entries

_RESERVED_SITES = ("y", "noise", "mean", "coefficients", "series", "output")


class TracedCallable(NamedTuple):
    """An argument of ``fit`` that may be a function, and the sites that one run of it had.

    Attributes:
        example: The argument itself, or the function's result at one draw from its priors.
        function: The function, with the overriding priors applied.
        priors: The prior of each latent site at that draw.
        sites: The names of all the sites, sampled or not.
    """

    example: Any
    function: Callable[[], Any] | None = None
    priors: Mapping[str, Distribution] = {}
    sites: tuple[str, ...] = ()

    @classmethod
    def from_function(
        cls, function: Callable[[], Any], overrides: Mapping[str, Any], seed: int = 0
    ) -> TracedCallable:
        """Run ``function`` once, with the priors of its sites replaced by ``overrides``."""
        function = PriorOverrideHandler(function, overrides)
        with handlers.block(), handlers.trace() as sites, handlers.seed(rng_seed=make_key(seed)):
            example = function()
        for name in sites:
            if name in _RESERVED_SITES or "/" in name:
                raise ValueError(
                    f"A kernel or mean function has a site named {name!r}, but a site may not "
                    f"hold '/' or be one of {', '.join(_RESERVED_SITES)}. Rename it."
                )
        priors = {
            name: site["fn"]
            for name, site in sites.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        return cls(example, function, priors, tuple(sites))


class PriorOverrideHandler(Messenger):
    """Replace the prior of each sample site that is a key of ``priors``."""

    def __init__(self, function: Callable[..., Any] | None, priors: Mapping[str, Any]) -> None:
        self.priors = priors
        super().__init__(function)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and is_prior(self.priors.get(msg["name"])):
            msg["fn"] = self.priors[msg["name"]]


def substitute_draw(draw: Mapping[str, Any]) -> Messenger:
    """Return a handler that sets sample and param sites. Deterministic sites are recomputed."""
    return handlers.substitute(
        substitute_fn=lambda x: None if x["type"] == "deterministic" else draw.get(x["name"])
    )


def find_derived_paths(function: Callable[[], Kernel]) -> list[str]:
    """Return the paths of the kernel parameters that ``function`` computes from its sites."""
    derived_paths: list[str] = []

    def trace_function(key: jax.Array) -> None:
        # Constants are evaluated, so only what depends on the key is left traced.
        with jax.ensure_compile_time_eval(), handlers.block(), handlers.trace() as sites:
            kernel = require_kernel(handlers.seed(function, key)())
        for path, (value, _) in get_parameter_entries(kernel).items():
            if is_traced(value) and not is_prior(value):
                derived_paths.append(path)
            if path in sites and value is not sites[path]["value"]:
                raise ValueError(
                    f"The kernel function has a site named {path!r}, which is also the path of a "
                    "different value in its kernel. Rename the site."
                )

    jax.eval_shape(trace_function, make_key(0))
    return derived_paths
