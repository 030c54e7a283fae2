"""Validate another sampler's draws against a user's NumPyro model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from ssgp_bayes.data.arrays import to_float_array
from ssgp_bayes.inference.log_density import draw_key, trace_at_origin
from ssgp_bayes.inference.result import Variables
from ssgp_bayes.model.functions import substitute_draw
from ssgp_bayes.model.user_model import UserModel
from ssgp_bayes.posterior.evidence import EVIDENCE_STATISTICS
from ssgp_bayes.solvers.batching import Sequential, map_batch


def read_external_draws(draws: Any, model: UserModel) -> tuple[Variables, Variables]:
    """Return the latent and deterministic sites, and the sampler's statistics."""
    import xarray as xr

    statistics = {}
    if isinstance(draws, xr.DataTree):
        if "sample_stats" in draws.children:
            statistics = _to_arrays(draws["sample_stats"].to_dataset())
        draws = (draws["posterior"] if "posterior" in draws.children else draws).to_dataset()
    if not isinstance(draws, Mapping):
        raise TypeError(
            f"draws is a {type(draws).__name__}. Give a dict of (chain, draw, ...) arrays, or "
            "ArviZ's DataTree."
        )
    draws = _to_arrays(draws) if isinstance(draws, xr.Dataset) else draws
    variables = _select_latent_sites(draws, _trace_site_shapes(model))
    shape = next(iter(variables.values())).shape[:2]
    # An estimate of the evidence may be of other data than the model's.
    statistics = {
        name: x
        for name, x in statistics.items()
        if x.shape == shape and name not in EVIDENCE_STATISTICS
    }
    return variables | _compute_deterministic_sites(model, variables, shape), statistics


def _to_arrays(group: Any) -> Variables:
    return {
        name: values.transpose("chain", "draw", ..., missing_dims="ignore").values
        for name, values in group.data_vars.items()
        if values.dtype.kind in "biuf"
    }


def _trace_site_shapes(model: UserModel) -> dict[str, tuple[int, ...]]:
    def read_latent_sites(key: Any) -> dict[str, Any]:
        trace = trace_at_origin(handlers.trace(model.model).get_trace, key)
        return {k: x["value"] for k, x in trace.items() if _is_latent(x)}

    sites = jax.eval_shape(read_latent_sites, draw_key(np.random.default_rng(0)))
    if not sites:
        raise ValueError("The model has no sampled site. For fixed parameters, use sb.fit.")
    return {name: site.shape for name, site in sites.items()}


def _select_latent_sites(draws: Mapping[str, Any], shapes: dict[str, tuple[int, ...]]) -> Variables:
    if missing := [name for name in shapes if name not in draws]:
        raise ValueError(
            f"draws has no {', '.join(map(repr, missing))}. Give every latent site of the model, "
            "and check that model_args and model_kwargs hold the data."
        )
    variables = {name: np.asarray(draws[name]) for name in shapes}
    leading_shape = next(iter(variables.values())).shape[:2]
    for name, values in variables.items():
        if values.ndim < 2 or not values.size or values.shape != leading_shape + shapes[name]:
            expected = ", ".join(map(str, ("chain", "draw", *shapes[name])))
            raise ValueError(
                f"draws[{name!r}] has shape {values.shape}. Give it shape ({expected}), with the "
                "same numbers of chains and draws for every site. For one chain, add an axis with "
                "[None]."
            )
        if values.dtype.kind not in "biu":
            variables[name] = np.array(to_float_array(values, f"draws[{name!r}]"))
    return variables


def _compute_deterministic_sites(
    model: UserModel, variables: Variables, shape: tuple[int, ...]
) -> Variables:
    """Run the model at every draw. Raise ``ValueError`` if one is outside a prior's support."""

    def run_draw(draw: Variables) -> tuple[Variables, Variables]:
        with handlers.block(), substitute_draw(draw):
            trace = handlers.trace(model.model).get_trace()
        is_valid = {k: x["fn"].support(x["value"]).all() for k, x in trace.items() if _is_latent(x)}
        return {k: x["value"] for k, x in trace.items() if x["type"] == "deterministic"}, is_valid

    flattened = {name: x.reshape(-1, *x.shape[2:]) for name, x in variables.items()}
    sites, is_valid = jax.device_get(map_batch(run_draw, flattened, Sequential()))
    for name, flags in is_valid.items():
        if not flags.all():
            raise ValueError(
                f"{np.sum(~flags):,} draws of {name!r} are outside the support of its prior. If "
                "the sampler ran in unconstrained coordinates, apply the postprocess_fn of "
                "numpyro.infer.util.initialize_model."
            )
    return {name: x.reshape(*shape, *x.shape[1:]) for name, x in sites.items()}


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]
