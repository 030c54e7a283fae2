"""Migrations of a saved file's description to the current format.

Each migration is a pure function from the JSON of one format to that of the next. This module
imports nothing from the package: the names in it are those in old files, and never change.
"""

import re
from typing import Any

Json = dict[str, Any]

_FORMAT_2_KERNEL_TYPES = {
    "Brownian": "brownian",
    "Constant": "constant",
    "Cosine": "cosine",
    "IntegratedBrownian": "integrated_brownian",
    "Linear": "linear",
    "Matern": "matern",
    "Periodic": "periodic",
    "Product": "product",
    "RBF": "rbf",
    "RationalQuadratic": "rational_quadratic",
    "SHO": "sho",
    "Sum": "sum",
}
_FORMAT_2_KERNEL_SETTINGS = "nu", "order", "origin"
_FORMAT_2_LIKELIHOOD_TYPES = {
    "Bernoulli": "bernoulli",
    "Binomial": "binomial",
    "NegativeBinomial": "negative_binomial",
    "Poisson": "poisson",
    "StudentT": "student_t",
}
_FORMAT_2_METHODS = "nuts", "svi", "laplace", "map"
# The defaults of `fit`, for a MAP fit that is refitted by another method.
_DEFAULT_CHAINS_AND_DRAWS = 4, 1000
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def migrate_description(description: Json, version: int, mean: float | list[float] | None) -> Json:
    """Return the format 3 equivalent of a description in the format ``version``.

    ``mean`` is the file's variable of that name, which only format 1 needs.
    """
    if version <= 1:
        description = migrate_format_1(description, mean)
    if version <= 2:
        description = migrate_format_2(description)
    return description


def migrate_format_1(description: Json, mean: float | list[float] | None) -> Json:
    """Convert format 1, which has one series and one output, to format 2.

    Format 1 has a fixed noise under a key of its own, and a fixed scalar mean in the variable
    ``mean``.
    """
    model = dict(description["model"])
    if "site" in model:
        model["member"] = None
    else:
        is_per_row = isinstance(mean, list)
        fixed: Json = {"noise": model.pop("noise"), "mean": None if is_per_row else mean}
        model = {"ordering": [], "centre": None, "likelihood": None} | model
        model["fixed"] = {site: float(value) for site, value in fixed.items() if value is not None}
        model |= {"mean_is_by_row": is_per_row, "own": [], "pooling": None}
    return {"covariates": None} | description | {"members": [], "is_member": False, "model": model}


def migrate_format_2(description: Json) -> Json:
    """Convert format 2, whose keys are the Python names of version 0.1.0, to format 3."""
    chain_count, draw_count = description["shape"]
    plan = description["plan"]
    return {
        "dataset": _migrate_dataset(description),
        "chain_count": chain_count,
        "draw_count": draw_count,
        "series_spec": None,
        "fit": _migrate_fit(description, plan, (chain_count, draw_count)),
        "series_fits": [
            _migrate_fit(member, plan, (chain_count, draw_count))
            for member in description["members"]
        ],
    }


def _migrate_dataset(description: Json) -> Json:
    metadata = description.get("metadata") or {}
    times = metadata.get("times", {})
    time_label, y_label = description["names"]
    return {
        "time_label": time_label,
        "time_dtype": description["dates"],
        "epoch": description.get("epoch"),
        "time_unit": times.get("unit"),
        "days_per_time_unit": times.get("days_per_unit"),
        "time_scale": times.get("time_scale"),
        "time_columns": times.get("columns"),
        "input_names": None,
        "input_levels": None,
        "y_label": y_label,
        "y_unit": metadata.get("y_unit"),
        "covariate_names": description["covariates"],
        "covariate_encodings": [
            {"name": column["name"], "unit": column["unit"], "levels": column["levels"]}
            for column in metadata.get("covariates", [])
        ],
        "is_indexed_by_time": metadata.get("is_indexed_by_time", False),
        "is_subseries": description["is_member"],
        "has_variable_times": False,
        "is_latent": False,
    }


def _migrate_fit(fit: Json, shared_plan: Json, shape: tuple[int, int]) -> Json:
    """Convert the whole fit or one series. A pooled series has no plan of its own."""
    own_plan, model = fit["plan"], fit["model"]
    plan = own_plan or shared_plan
    is_dense = plan["states"] is None
    has_independent_series = any(member["plan"] for member in fit.get("members", []))
    has_options = own_plan and "site" not in model and not has_independent_series
    return {
        "plan": own_plan and _migrate_plan(own_plan),
        "options": _infer_options(plan, shape) if has_options else None,
        "solver": {
            "type": plan["solver"],
            "reason": plan["reason"],
            "marginalize_static_states": fit["use_columns"],
            "dynamic_state_count": plan["states"],
            "static_state_count": None if is_dense else plan["columns"],
            "truncation_orders": fit["orders"],
        },
        "kernel": _migrate_whole_kernel(model),
        "model": _migrate_numpyro_model(model) if "site" in model else _migrate_regression(model),
    }


def _infer_options(plan: Json, shape: tuple[int, int]) -> Json:
    """Infer the fit's options, which format 2 lacks, from its plan and the shape of its draws."""
    method = next((x for x in _FORMAT_2_METHODS if plan["method"].lower().startswith(x)), "nuts")
    chains, draws = _DEFAULT_CHAINS_AND_DRAWS if shape == (1, 1) else shape
    solver = "dense" if plan["states"] is None else "auto"
    return {"method": method, "chains": chains, "draws": draws, "solver": solver, "seed": 0}


def _migrate_plan(plan: Json) -> Json:
    truncation, route = plan["approximation"], plan.get("route")
    return {
        "row_count": plan["rows"],
        "observed_count": plan["observed"],
        "time_unit": plan["time_unit"],
        "grouping": plan.get("grouping", ""),
        "fixed": plan["fixed"],
        "priors": plan["priors"],
        "solver": plan["solver"],
        "solver_reason": plan["reason"],
        "dynamic_state_count": plan["states"],
        "static_state_count": plan["columns"],
        "truncation": truncation
        and {
            "orders": truncation["orders"],
            "error_nats": truncation["error"],
            "reference": truncation["reference"],
            "draw_count": truncation["draws"],
        },
        "likelihood_approximation": route
        and {
            "likelihood": route["likelihood"],
            "scheme": route["scheme"],
            "laplace_error_nats": route["laplace_error"],
            "ep_error_nats": route["error"],
            "resolution_nats": route["resolution"],
            "reweighted_to": route["reweighted_to"],
            "efficiency": route["efficiency"],
        },
        "method": plan["method"],
        "notes": plan["notes"],
        "findings": plan.get("findings", []),
        "failed": plan.get("failed", {}),
        "warning": plan.get("warning", ""),
        "model_notes": [],
    }


def _migrate_numpyro_model(model: Json) -> Json:
    return {
        "type": "numpyro",
        "site": model["site"],
        "params": _migrate_values(model["params"]),
        "series_index": model["member"],
        "snapshot": model.get("snapshot"),
    }


def _migrate_regression(model: Json) -> Json:
    mean_type = "per_row" if model["mean_is_by_row"] else "constant"
    return {
        "type": "regression",
        "likelihood": model["likelihood"] and _migrate_likelihood(model["likelihood"]),
        "mean_type": "function" if model["mean_is_function"] else mean_type,
        "priors": _migrate_values(model["priors"]),
        "fixed": model["fixed"],
        "kernel_sites": model["kernel_sites"],
        "mean_sites": model["mean_sites"],
        "per_series_sites": model["own"],
        "ordering": model["ordering"],
        "covariate_center": model["centre"],
        "pooling": model["pooling"] and _migrate_pooling(*model["pooling"]),
        "transform": None,
        "noise_function": None,
        "snapshot": model.get("snapshot"),
    }


def _migrate_pooling(
    sites: list[str], log_scale_sites: list[str], outputs: list[str], spreads: list[Any]
) -> Json:
    return {
        "sites": sites,
        "log_scale_sites": log_scale_sites,
        "output_labels": outputs,
        "spread_priors": _migrate_value(spreads),
    }


def _migrate_whole_kernel(model: Json) -> Json | None:
    if model["kernel"] is not None:
        return _migrate_kernel(model["kernel"])
    if model["expression"] == "None":
        return None
    return {"type": "printed", "text": model["expression"], "parameters": model["parameters"]}


def _migrate_kernel(kernel: Json) -> Json:
    arguments = dict(kernel["arguments"])
    header = {"type": _FORMAT_2_KERNEL_TYPES[kernel["class"]], "name": arguments.pop("name")}
    if "terms" in arguments:
        return header | {"terms": [_migrate_kernel(term) for term in arguments["terms"]]}
    arguments.pop("position", None)  # It is derived from `origin`, and was always saved as null.
    settings = {key: arguments.pop(key) for key in _FORMAT_2_KERNEL_SETTINGS if key in arguments}
    return header | {"parameters": arguments, "settings": settings}


def _migrate_likelihood(likelihood: Json) -> Json:
    parameters = _migrate_values(likelihood["parameters"])
    if likelihood["whole"] is None:
        return {"type": "custom", "label": likelihood["title"], "parameters": parameters}
    likelihood_type = _FORMAT_2_LIKELIHOOD_TYPES[likelihood["whole"]["class"]]
    return {"type": likelihood_type, "parameters": parameters}


def _migrate_values(values: Json) -> Json:
    return {key: _migrate_value(value) for key, value in values.items()}


def _migrate_value(value: Any) -> Any:
    """Convert the NumPyro constructors in ``value``. Other values are the same in both formats."""
    if isinstance(value, list):
        return [_migrate_value(element) for element in value]
    if not isinstance(value, dict) or "class" not in value:
        return value
    arguments = _migrate_values(value["arguments"])
    kind = {"prior": "distribution", "transform": "transform"}[value["kind"]]
    migrated: Json = {kind: _WORD_BOUNDARY.sub("_", value["class"]).lower(), "arguments": arguments}
    if "base_distribution" in arguments:
        arguments["base_dist"] = arguments.pop("base_distribution")
    if "positive" in arguments:
        migrated["has_positive_domain"] = arguments.pop("positive")
    return migrated
