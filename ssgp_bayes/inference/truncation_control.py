"""Select the solver of a fit, measure its truncation error, and increase the order if necessary.

The truncation error is the standard deviation, across draws, of the error in the log-likelihood.
A constant error would not change the posterior.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ssgp_bayes.distributions.quantiles import build_prior_corner_problems
from ssgp_bayes.inference.result import Variables
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.plan import MAX_ERROR_NATS, TruncationReport
from ssgp_bayes.posterior.evidence import LogEstimate
from ssgp_bayes.solvers.problem import Problem
from ssgp_bayes.solvers.selection import (
    SolverSelection,
    check_solver_name,
    select_more_accurate_solver,
    select_reference_solver,
    select_solver,
    select_truncated_solver,
)
from ssgp_bayes.solvers.structure import describe_filter_obstacle
from ssgp_bayes.solvers.truncation import (
    MIN_SIGNAL_TO_NOISE_PER_NAT,
    TruncatedTerm,
    collect_truncated_terms,
)

ErrorFunction = Callable[[SolverSelection], np.ndarray]
"""A function that returns the log-likelihood's error at each draw, given a reference solver."""

# The bound on the error at the worst draw. Its standard deviation is several times smaller.
_TARGET_ERROR_NATS = 0.1
# A cheaper solver must be compiled, so it must save this much in total, and this fraction.
_MIN_SAVED_OPERATIONS, _MIN_SAVED_FRACTION = 4e10, 0.25
# Before sampling, the error is measured on Laplace draws, which may overestimate it.
_EARLY_ABORT_ERROR_NATS = 10 * MAX_ERROR_NATS
_UNIT_RATIO = LogEstimate(0.0, 0.0)


@dataclass(frozen=True)
class TruncationController:
    """The current solver and truncation orders of a fit, and the record of how they changed."""

    bound_model: BoundModel
    solver_name: str
    thread_count: int
    """It enters only the memory check, so that the selection is the same on any machine."""
    gradient_count: int
    """The approximate number of gradient evaluations that the method needs."""
    problem: Problem
    """The problem at the prior medians."""
    can_change_orders: bool
    selection: SolverSelection
    report: TruncationReport | None = None
    """The last measurement of the error of ``selection``."""
    evidence_ratio: LogEstimate = _UNIT_RATIO
    """The reference's evidence over that of ``selection``, from the same measurement."""
    change_count: int = 0
    restart_notes: tuple[str, ...] = ()
    """The reason for each change that was made for accuracy."""

    @classmethod
    def from_model(
        cls, bound_model: BoundModel, solver_name: str, thread_count: int, gradient_count: int
    ) -> TruncationController:
        """Return a controller with the solver that suits the prior medians."""
        check_solver_name(solver_name)
        problems = build_prior_corner_problems(bound_model.problem, 0.5)
        problem, terms = problems[0], _collect_terms(bound_model, problems)
        can_change_orders = (
            solver_name != "dense"
            and not describe_filter_obstacle(problem)
            and bound_model.has_free_parameters
            and any(term.fixed_order is None for term in terms.values())
        )
        if can_change_orders:
            target = _compute_target_nats(bound_model)
            selection = select_truncated_solver(solver_name, problem, terms, target, thread_count)
        else:
            selection = select_solver(solver_name, problems, threads=thread_count)
        return cls(
            bound_model,
            solver_name,
            thread_count,
            gradient_count,
            problem,
            can_change_orders,
            selection,
        )

    @property
    def needs_validation(self) -> bool:
        return self.can_change_orders or bool(self.selection.orders)

    def validate_orders(
        self, draws: list[Variables], compute_errors: ErrorFunction, is_after_sampling: bool
    ) -> TruncationController:
        """Return a controller with either the error at ``draws`` or a new ``selection``.

        A new selection increments ``change_count``, and the fit must then restart.

        Raises:
            ValueError: If the error is too large, and no more accurate solver is available.
        """
        if not self.needs_validation:
            return self
        model, problem, orders = self.bound_model, self.problem, self.selection.orders
        terms = _collect_terms(model, model.build_truncation_problems(draws))
        target, thread_count = _compute_target_nats(model), self.thread_count
        if not is_after_sampling and self.can_change_orders and self.change_count == 0:
            proposal = select_truncated_solver(
                self.solver_name, problem, terms, target, thread_count
            )
            if self._is_worth_compiling(proposal):
                return self._with_selection(proposal)
        if not orders:
            return self
        reference = select_reference_solver(
            problem, terms, orders, thread_count, model.row_count_ratio
        )
        errors = compute_errors(reference)
        report = summarize_truncation_error(errors, terms, self.selection, reference)
        if report.error <= MAX_ERROR_NATS or not self.can_change_orders:
            ratio = LogEstimate.from_log_weights(-np.nan_to_num(errors, nan=1e100))
            return replace(self, report=report, evidence_ratio=ratio)
        more_accurate = select_more_accurate_solver(
            self.solver_name, problem, terms, orders, target, thread_count
        )
        if more_accurate is not None:
            note = (
                f"At {_describe_selection(self.selection)} the truncation error was "
                f"{report.error:.2g} nats, so the fit was restarted."
            )
            return self._with_selection(more_accurate, note)
        if is_after_sampling or report.error > _EARLY_ABORT_ERROR_NATS:
            raise ValueError(_describe_excessive_error(terms, orders, report.error))
        return replace(self, report=report)

    def _is_worth_compiling(self, proposal: SolverSelection) -> bool:
        kernel, row_count = self.problem.kernel, len(self.problem.rows.x)
        current = self.selection.count_gradient_operations(kernel, row_count)
        saved = current - proposal.count_gradient_operations(kernel, row_count)
        total_saved = saved * self.gradient_count * self.bound_model.row_count_ratio
        return total_saved > _MIN_SAVED_OPERATIONS and saved > _MIN_SAVED_FRACTION * current

    def _with_selection(self, selection: SolverSelection, *notes: str) -> TruncationController:
        return replace(
            self,
            selection=selection,
            report=None,
            evidence_ratio=_UNIT_RATIO,
            change_count=self.change_count + 1,
            restart_notes=(*self.restart_notes, *notes),
        )


def summarize_truncation_error(
    errors: np.ndarray,
    terms: Mapping[str, TruncatedTerm],
    selection: SolverSelection,
    reference: SolverSelection,
) -> TruncationReport:
    """Return the report of ``errors``, the log-likelihood of ``selection`` minus ``reference``."""
    orders = {terms[prefix].label: order for prefix, order in selection.orders.items()}
    error_sd = float(np.std(np.nan_to_num(errors, nan=1e100)))
    return TruncationReport(orders, error_sd, _describe_selection(reference), len(errors))


def _compute_target_nats(bound_model: BoundModel) -> float:
    """Return the error bound for one series. The errors of several series add."""
    return _TARGET_ERROR_NATS / bound_model.row_count_ratio


def _collect_terms(bound_model: BoundModel, problems: list[Problem]) -> dict[str, TruncatedTerm]:
    # With no noise the error bound is infinite. A floor is safe, since the error is then measured.
    min_noise = bound_model.statistics.overall.first_difference_scale / 100
    problems = [problem._replace(noise=np.hypot(problem.noise, min_noise)) for problem in problems]
    return collect_truncated_terms(problems, MIN_SIGNAL_TO_NOISE_PER_NAT * _TARGET_ERROR_NATS)


def _describe_excessive_error(
    terms: Mapping[str, TruncatedTerm], orders: Mapping[str, int], error: float
) -> str:
    worst = max(terms, key=lambda prefix: terms[prefix].compute_error_bound(orders[prefix]))
    return (
        f"{terms[worst].label} cannot be approximated accurately enough for these data. At order "
        f"{orders[worst]} the truncation error is {error:.2g} nats (tolerance {MAX_ERROR_NATS}), "
        "and a higher order would exceed the limit on the order or the state size. Replace it "
        'with a Matérn kernel, which is exact, or pass solver="dense", which is exact but slow.'
    )


def _describe_selection(selection: SolverSelection) -> str:
    if not selection.orders:
        return "the dense solver"
    return f"order {', '.join(map(str, selection.orders.values()))}"
