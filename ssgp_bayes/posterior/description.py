"""The JSON description of a fit in a saved file: its plan, options, solver, kernel and model.

Every key is written out here, in an ``*_encoding`` module or in a ``*_keys`` table, so renaming a
Python identifier does not change the format. To change a key, increment ``FORMAT_VERSION`` and add
a migration.
"""

from collections.abc import Sequence

import numpy as np

from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.model.plan import LikelihoodApproximationReport, Plan, TruncationReport
from ssgp_bayes.posterior.encoding import Json
from ssgp_bayes.posterior.fit_state import SeriesFitState, UnavailableModel
from ssgp_bayes.posterior.kernel_encoding import decode_kernel, encode_kernel
from ssgp_bayes.posterior.model_encoding import encode_model, has_per_row_mean
from ssgp_bayes.solvers.cost import FilterSize, should_use_parallel_filter
from ssgp_bayes.solvers.dense import DenseSolver
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.parallel import ParallelSolver
from ssgp_bayes.solvers.selection import SolverSelection, select_device


def encode_fit(fit: SeriesFitState) -> Json:
    """Convert the state of the whole fit, or of one series, to JSON."""
    if isinstance(fit.model, UnavailableModel):
        kernel, model = fit.model.saved["kernel"], fit.model.saved["model"]
    else:
        kernel, model = None, encode_model(fit.model)
    return {
        "plan": fit.plan and _encode_plan(fit.plan),
        "options": fit.options and encode_options(fit.options),
        "solver": _encode_selection(fit.selection),
        "kernel": kernel if fit.kernel is None else encode_kernel(fit.kernel),
        "model": model,
    }


def decode_fit(data: Json, mean: np.ndarray | None, shared_plan: Plan | None) -> SeriesFitState:
    """Invert ``encode_fit``, but leave the model as an ``UnavailableModel``.

    Args:
        data: The result of ``encode_fit``.
        mean: The file's variable ``mean`` at the rows of this fit, if the file has one.
        shared_plan: The plan of the whole fit, for a pooled series, which has none of its own.
    """
    own_plan = data["plan"] and _decode_plan(data["plan"])
    plan = own_plan or shared_plan
    assert plan is not None
    return SeriesFitState(
        kernel=decode_kernel(data["kernel"]),
        selection=_decode_selection(data["solver"], plan.observed),
        model=UnavailableModel("", data, mean if has_per_row_mean(data["model"]) else None),
        plan=own_plan,
        options=data["options"] and _decode_options(data["options"]),
    )


def encode_options(options: FitOptions) -> Json:
    """Convert the options that affect a fit's result to JSON."""
    seed = options.seed
    return {
        "method": options.method,
        "chains": int(options.chains),
        "draws": int(options.draws),
        "solver": options.solver,
        "seed": list(map(int, seed)) if isinstance(seed, Sequence) else int(seed),
    }


def _decode_options(data: Json) -> FitOptions:
    return FitOptions(
        method=data["method"],
        chains=data["chains"],
        draws=data["draws"],
        solver=data["solver"],
        seed=data["seed"],
        progress=True,
    )


def _encode_selection(selection: SolverSelection) -> Json:
    size = selection.size
    return {
        "type": selection.solver.name,
        "reason": selection.reason,
        "marginalize_static_states": selection.solver.marginalize_static_states,
        "dynamic_state_count": size and size.dynamic_state_count,
        "static_state_count": size and size.static_state_count,
        "truncation_orders": dict(selection.orders),
    }


def _decode_selection(data: Json, observed_count: int) -> SolverSelection:
    """Restore a selection. All filters give the same results, so the device decides among them."""
    marginalize, orders = data["marginalize_static_states"], data["truncation_orders"]
    if data["type"] == "dense":
        return SolverSelection(DenseSolver(marginalize), data["reason"], None, orders)
    with select_device("auto", observed_count):
        is_parallel = should_use_parallel_filter(observed_count)
    solver_class = ParallelSolver if is_parallel else KalmanSolver
    size = FilterSize(data["dynamic_state_count"], data["static_state_count"])
    return SolverSelection(solver_class(marginalize), data["reason"], size, orders)


def _encode_plan(plan: Plan) -> Json:
    truncation, likelihood = plan.approximation, plan.route
    return {
        "row_count": plan.rows,
        "observed_count": plan.observed,
        "time_unit": plan.time_unit,
        "grouping": plan.grouping,
        "fixed": plan.fixed,
        "priors": plan.priors,
        "solver": plan.solver,
        "solver_reason": plan.reason,
        "dynamic_state_count": plan.states,
        "static_state_count": plan.columns,
        "truncation": truncation and _encode_truncation_report(truncation),
        "likelihood_approximation": likelihood and _encode_likelihood_report(likelihood),
        "method": plan.method,
        "notes": plan.notes,
        "findings": plan.findings,
        "failed": plan.failed,
        "warning": plan.warning,
        "model_notes": plan.model_notes,
    }


def _decode_plan(data: Json) -> Plan:
    truncation, likelihood = data["truncation"], data["likelihood_approximation"]
    return Plan(
        rows=data["row_count"],
        observed=data["observed_count"],
        time_unit=data["time_unit"],
        grouping=data["grouping"],
        fixed=data["fixed"],
        priors=data["priors"],
        solver=data["solver"],
        reason=data["solver_reason"],
        states=data["dynamic_state_count"],
        columns=data["static_state_count"],
        approximation=truncation and _decode_truncation_report(truncation),
        route=likelihood and _decode_likelihood_report(likelihood),
        method=data["method"],
        notes=tuple(data["notes"]),
        findings=tuple(data["findings"]),
        failed=data["failed"],
        warning=data["warning"],
        model_notes=tuple(data["model_notes"]),
    )


def _encode_truncation_report(report: TruncationReport) -> Json:
    return {
        "orders": report.orders,
        "error_nats": report.error,
        "reference": report.reference,
        "draw_count": report.draws,
    }


def _decode_truncation_report(data: Json) -> TruncationReport:
    return TruncationReport(
        orders=data["orders"],
        error=data["error_nats"],
        reference=data["reference"],
        draws=data["draw_count"],
    )


def _encode_likelihood_report(report: LikelihoodApproximationReport) -> Json:
    return {
        "likelihood": report.likelihood,
        "scheme": report.scheme,
        "laplace_error_nats": report.laplace_error,
        "ep_error_nats": report.error,
        "resolution_nats": report.resolution,
        "reweighted_to": report.reweighted_to,
        "efficiency": report.efficiency,
    }


def _decode_likelihood_report(data: Json) -> LikelihoodApproximationReport:
    return LikelihoodApproximationReport(
        likelihood=data["likelihood"],
        scheme=data["scheme"],
        laplace_error=data["laplace_error_nats"],
        error=data["ep_error_nats"],
        resolution=data["resolution_nats"],
        reweighted_to=data["reweighted_to"],
        efficiency=data["efficiency"],
    )
