"""A NumPyro model as a density over one unconstrained vector, and programs compiled against it."""

import copy
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy

from ssgp_bayes.data.devices import get_default_device
from ssgp_bayes.data.keys import wrap_key
from ssgp_bayes.distributions.shapes import is_broadcastable
from ssgp_bayes.inference.angles import RotateSites
from ssgp_bayes.kernels.user_code import register_cache
from ssgp_bayes.posterior.circular import is_circular, wrap_angle

Model = Callable[[], Any]
Point = Float[Array, " dimension"]

# Each model structure needs four or five programs.
_MAX_CACHED_PROGRAMS = 64


class LogDensity(eqx.Module):
    """The posterior density of ``model``, as it is passed to a traced function."""

    model: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    """The name and unconstrained shape of each latent site, in the order of the vector ``z``."""
    rotations: dict[str, Any]
    """For each circular site, the angle that an unconstrained value of 0 maps to."""

    def unravel_sites(self, z: Point) -> dict[str, Array]:
        # The template is a list, since JAX would sort the keys of a dict.
        _, unravel = ravel_pytree([jnp.zeros(shape) for _, shape in self.shapes])
        return {name: value for (name, _), value in zip(self.shapes, unravel(z), strict=True)}

    def compute_potential(self, z: Point) -> Float[Array, ""]:
        """Return the negative unnormalized log posterior density at ``z``."""
        with handlers.block(), RotateSites(self.rotations):
            return potential_energy(self.model, (), {}, self.unravel_sites(z))

    def draw_prior(self, key: PRNGKeyArray) -> Point:
        sites, _ = _draw_unconstrained_prior(self.model, key, self.rotations)
        return ravel_pytree([sites[name] for name, _ in self.shapes])[0]

    def unconstrain_sites(self, values: Mapping[str, Array]) -> Point:
        """Return the coordinates of ``values``, and NaN for any other latent site."""
        coordinates = self.unravel_sites(
            jnp.full(sum(math.prod(x) for _, x in self.shapes), np.nan)
        )

        def set_site(site: dict[str, Any]) -> Array | None:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            name, transform = site["name"], biject_to(site["fn"].support)
            if name not in values:
                return transform(jnp.zeros_like(coordinates[name]))
            if not is_broadcastable(values[name].shape, shape := site["fn"].shape()):
                raise ValueError(
                    f"initial_values has shape {values[name].shape} for {name!r}. Give one number"
                    + (f", or shape {shape}." if shape else ".")
                )
            value: Any = jnp.broadcast_to(values[name], shape)
            value = wrap_angle(value - self.rotations[name]) if name in self.rotations else value
            coordinates[name] = transform.inv(value)
            return value

        with handlers.block(), RotateSites(self.rotations):
            handlers.substitute(self.model, substitute_fn=set_site)()
        return ravel_pytree([coordinates[name] for name, _ in self.shapes])[0]

    def replay(self, function: Model, z: Point) -> tuple[dict[str, Array], Any]:
        """Run ``function``, a part of the model, with its latent sites set from ``z``.

        Return its constrained and deterministic sites, and its return value.
        """
        results = []
        with handlers.block(), RotateSites(self.rotations):
            sites = constrain_fn(
                lambda: results.append(function()),
                (),
                {},
                self.unravel_sites(z),
                return_deterministic=True,
            )
        return sites, results[0]


class CompiledLogDensity:
    """A compiler of functions of the ``LogDensity`` of ``model``, a callable pytree.

    The model's arrays are arguments of the programs, so new values need no compilation. If the
    model has a ``mesh`` of devices, the arrays and results are replicated on it. If it has an
    ``offset_count``, that many trailing coordinates are nearly independent standard normals. They
    are the diagonal block of every covariance, and the other coordinates are the dense block.
    """

    def __init__(self, model: Model) -> None:
        self._set_model(model)
        arrays, static = eqx.partition(self.model, eqx.is_array)
        sites, circular_sites = jax.eval_shape(
            lambda arrays, key: _draw_unconstrained_prior(eqx.combine(arrays, static), key, {}),
            arrays,
            draw_key(np.random.default_rng(0)),
        )
        # Internal sites, whose names start with "/", come last and so form the diagonal block.
        names = sorted(sites, key=lambda name: name.startswith("/"))
        self.shapes = tuple((name, sites[name].shape) for name in names)
        self.dimension = sum(site.size for site in sites.values())
        self.diagonal_dimension: int = getattr(model, "offset_count", 0)
        self.dense_dimension = self.dimension - self.diagonal_dimension
        self.rotations = {name: np.zeros(site.shape) for name, site in circular_sites.items()}
        """Each circular site's center. A change in place applies to every compiled program."""

    def with_model(self, model: Model) -> CompiledLogDensity:
        """Return a compiler for ``model``, which has the same sites and shares ``rotations``."""
        other = copy.copy(self)
        other._set_model(model)
        return other

    def compile_async(
        self, function: Callable[..., Any], *example_arguments: PyTree, optimize: bool = True
    ) -> Callable[..., Any]:
        """Start compiling ``function(density, *arguments)``, and return it with ``density`` bound.

        Compilation runs in the background, and the first call waits for it. Results are NumPy
        arrays. Without ``optimize``, LLVM's optimizations are skipped, which saves 40% of the time
        to compile a program that does little work.
        """
        leaves, structure = jax.tree.flatten((self._arrays, self.rotations, example_arguments))
        types = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        future = _compile_program(
            function,
            (*self._static, self.shapes),
            structure,
            types,
            self._sharding,
            optimize,
            get_default_device(),
        )
        return lambda *arguments: jax.tree.map(
            np.asarray, future.result()(self._arrays, self.rotations, arguments)
        )

    def _set_model(self, model: Model) -> None:
        self.model = jax.tree.map(
            lambda x: np.float64(x) if isinstance(x, int | float) else x, model
        )
        mesh = getattr(model, "mesh", None)
        self._sharding = mesh and jax.NamedSharding(mesh, PartitionSpec())
        leaves, structure = jax.tree.flatten(self.model)
        self._arrays = [self._put_on_devices(np.asarray(x)) for x in leaves if eqx.is_array(x)]
        self._static = structure, tuple(None if eqx.is_array(x) else x for x in leaves)

    def _put_on_devices(self, array: np.ndarray) -> Array:
        if self._sharding is None:
            return jax.device_put(array)
        # device_put would compare the processes' copies, and find that NaN differs from NaN.
        return jax.make_array_from_callback(array.shape, self._sharding, array.__getitem__)


def trace_at_origin[Result](function: Callable[[], Result], key: Array) -> Result:
    """Call ``function`` with each continuous site at the origin of its unconstrained coordinates.

    ``key`` is the raw data of the key for any other site. The values are traced if it is.
    """

    def set_site(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["is_observed"] or site["fn"].is_discrete:
            return None
        transform = biject_to(site["fn"].support)
        shape = site["kwargs"]["sample_shape"] + transform.inverse_shape(site["fn"].shape())
        return transform(jnp.zeros(shape) * key[0])

    seed = handlers.seed(rng_seed=wrap_key(key))
    with handlers.block(), seed, handlers.substitute(substitute_fn=set_site):
        return function()


def draw_key(rng: np.random.Generator) -> np.ndarray:
    """Return the raw data of a new JAX key, without compiling anything."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


@lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _compile_program(
    function: Callable[..., Any],
    static: Any,
    argument_structure: Any,
    types: Any,
    sharding: Any,
    optimize: bool,
    default_device: Any,  # Lowering reads it, so it is part of the cache's key.
) -> Future[Any]:
    model_structure, static_leaves, shapes = static

    def call_function(arrays: list[Array], rotations: Any, arguments: tuple[Any, ...]) -> Any:
        remaining_arrays = iter(arrays)
        leaves = [next(remaining_arrays) if leaf is None else leaf for leaf in static_leaves]
        return function(
            LogDensity(model_structure.unflatten(leaves), shapes, rotations), *arguments
        )

    # NumPyro's handlers are global, so tracing stays on this thread. XLA releases the GIL.
    arguments = argument_structure.unflatten([jax.ShapeDtypeStruct(*pair) for pair in types])
    shardings = {"in_shardings": sharding, "out_shardings": sharding} if sharding else {}
    lowered = jax.jit(call_function, **shardings).lower(*arguments)
    options = None if optimize else {"xla_backend_optimization_level": 0}
    return _get_compilation_pool().submit(lowered.compile, options)


register_cache(_compile_program.cache_clear)


@cache
def _get_compilation_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=4, thread_name_prefix="ssgp_bayes-compile")


def _draw_unconstrained_prior(
    model: Model, key: Array, rotations: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the unconstrained draw of every site, and of the circular sites alone."""
    sites: dict[str, Array] = {}
    circular_sites: dict[str, Array] = {}

    def draw_site(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        prior, site_key = site["fn"], jax.random.fold_in(wrap_key(key), len(sites))
        name, transform = site["name"], biject_to(prior.support)
        try:
            value = prior.sample(site_key, site["kwargs"]["sample_shape"])
            z = transform.inv(wrap_angle(value - rotations[name]) if name in rotations else value)
        except NotImplementedError:  # An improper prior cannot be sampled.
            z = jax.random.normal(site_key, transform.inverse_shape(prior.shape()))
        sites[name] = jnp.asarray(z, dtype=float)
        if is_circular(prior):
            circular_sites[name] = sites[name]
        return transform(z)

    with handlers.block(), RotateSites(rotations):
        handlers.substitute(model, substitute_fn=draw_site)()
    return sites, circular_sites
