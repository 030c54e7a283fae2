"""Select the order of each truncated kernel from a bound on its log-likelihood error.

``select_orders`` is the only implementation of that selection. ``GaussianProcess``, ``gp_factor``,
``latent_gp``, ``to_dynamax`` and ``fit`` differ only in the parameter values that they pass to
``collect_truncated_terms``, and in their tolerance.
"""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ssgp_bayes.data.arrays import is_traced, pad_with_last_row
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.evaluate import compute_prior_variance
from ssgp_bayes.kernels.multi_output import OutputLoadings
from ssgp_bayes.kernels.truncated import TruncatedKernel, get_truncated_leaves
from ssgp_bayes.solvers import cost
from ssgp_bayes.solvers.problem import Problem
from ssgp_bayes.solvers.structure import is_within_state_limits


class TruncationTolerance(NamedTuple):
    """Limits on the truncation error of the log-likelihood."""

    target_nats: float
    maximum_nats: float = 1e30
    """The limit if no order meets ``target_nats`` and the dense solver is unavailable. The default
    accepts any finite error bound, for callers that measure the error afterward."""


NEGLIGIBLE_TOLERANCE = TruncationTolerance(1e-8, 1e-3)

MIN_SIGNAL_TO_NOISE_PER_NAT = 3000.0
"""Lower bound on a term's variance times the data's total precision, per nat of tolerance.

With uninformative data the likelihood is insensitive to truncation, but predictions follow the
prior. With this bound, truncation removes at most 1/1500 of the term's variance."""

_RELAXATION_STEP_COUNT = 6
_MIN_ORDER_GROWTH_FACTOR = 1.4


class TruncationCase(NamedTuple):
    """The inputs of a term's error bound at one parameter value. Traced values are NaN."""

    leaf: TruncatedKernel
    information: float
    """Total precision of the data, times the largest variance of each of the leaf's cofactors."""
    time_span: float


class TruncatedTerm(NamedTuple):
    """A truncated leaf of a kernel, at every parameter value that its order must cover."""

    label: str
    fixed_order: int | None
    """The order that the user set, or ``None`` if it is to be selected."""
    cases: list[TruncationCase]

    @property
    def candidate_orders(self) -> list[int]:
        leaf = self.cases[0].leaf
        return [order for order in leaf.valid_orders if order % leaf.order_step == 0]

    def compute_error_bound(self, order: int) -> float:
        """Return the largest error bound over ``cases`` at ``order``, in nats."""
        with np.errstate(invalid="ignore", over="ignore"):
            bounds = [
                leaf.estimate_truncation_error(order, information, time_span)
                for leaf, information, time_span in self.cases
            ]
            return float(np.max(bounds))

    def find_lowest_order(self, tolerance: float) -> int:
        """Return the lowest candidate order that meets ``tolerance``, or else the highest."""
        orders = self.candidate_orders
        index = bisect.bisect(
            orders, False, key=lambda order: self.compute_error_bound(order) <= tolerance
        )
        return orders[min(index, len(orders) - 1)]

    @property
    def is_traced(self) -> bool:
        return math.isnan(self.compute_error_bound(self.candidate_orders[0]))


class NoOrderError(ValueError):
    """No truncation order can be selected for a term. ``reason`` is the cause, as a clause."""

    def __init__(self, term: TruncatedTerm) -> None:
        if term.is_traced:
            self.reason = f"the order of {term.label} cannot be chosen from traced values"
            remedy = (
                "Set that kernel's order=, and increase it until the log-likelihood converges. "
                "sb.fit selects the order, and so does sb.gp_factor if the priors' arguments are "
                "not traced."
            )
        else:
            self.reason = f"no order of {term.label} meets the truncation tolerance for these data"
            remedy = (
                "Replace it with a Matérn kernel, which is exact, or set that kernel's order= to "
                "accept the truncation error."
            )
        super().__init__(
            f"The filter cannot run this kernel, because {self.reason}. {remedy} "
            f'solver="dense" is also exact, and "auto" falls back to it for up to '
            f"{cost.MAX_DENSE_ROWS:,} rows, or {cost.MAX_DENSE_ROWS_SINGLE_EVALUATION:,} with "
            "known parameters."
        )


def collect_truncated_terms(
    problems: list[Problem], min_signal_to_noise: float = 0.0
) -> dict[str, TruncatedTerm]:
    """Return the truncated terms by path prefix, with one case for each of ``problems``.

    The problems must have the same kernel structure. A term's variance times the data's total
    precision is clipped below at ``min_signal_to_noise``.
    """
    terms = {
        prefix: TruncatedTerm(leaf.format_label(prefix), leaf.order, [])
        for prefix, leaf in get_truncated_leaves(problems[0].kernel).items()
    }
    if not terms:
        return terms
    for traced_problem in problems:
        problem = jax.tree.map(_replace_tracer_with_nan, traced_problem)
        times, total_precision = problem.rows.x, _compute_total_precision(problem)
        for prefix, leaf, cofactors in problem.kernel.iter_leaves_with_cofactors():
            if prefix in terms:
                gain = math.prod(
                    _compute_max_variance(factor, problem.rows) for factor in cofactors
                )
                min_information = min_signal_to_noise / (float(leaf.variance) or math.inf)
                information = np.maximum(gain * total_precision, min_information)
                terms[prefix].cases.append(TruncationCase(leaf, information, np.ptp(times)))
    return terms


def select_orders(
    kernel: Kernel, terms: Mapping[str, TruncatedTerm], tolerance: TruncationTolerance
) -> dict[str, int]:
    """Return the lowest orders that meet ``tolerance.target_nats``, by path prefix.

    If those exceed the filter's state limits, the tolerance is relaxed in geometric steps up to
    ``tolerance.maximum_nats``. Orders that the user set are kept.

    Raises:
        NoOrderError: If no orders within the state limits meet ``tolerance.maximum_nats``.
    """
    free_terms = {prefix: term for prefix, term in terms.items() if term.fixed_order is None}
    orders = {
        prefix: term.fixed_order for prefix, term in terms.items() if term.fixed_order is not None
    }
    if not free_terms:
        return orders
    for term in free_terms.values():
        if not term.compute_error_bound(term.candidate_orders[-1]) <= tolerance.maximum_nats:
            raise NoOrderError(term)
    limits = np.geomspace(tolerance.target_nats, tolerance.maximum_nats, _RELAXATION_STEP_COUNT)
    for limit in dict.fromkeys(limits):
        orders |= {prefix: term.find_lowest_order(limit) for prefix, term in free_terms.items()}
        if is_within_state_limits(kernel, orders):
            return orders
    raise NoOrderError(
        max(
            free_terms.values(), key=lambda term: term.compute_error_bound(term.candidate_orders[0])
        )
    )


def increase_orders(
    kernel: Kernel,
    terms: Mapping[str, TruncatedTerm],
    current_orders: Mapping[str, int],
    target_nats: float,
) -> dict[str, int] | None:
    """Return orders above ``current_orders``, or ``None`` if none is within the state limits.

    Each order is at least what ``select_orders`` gives for ``target_nats``. In addition, the term
    with the largest error bound that can still grow does so by ``_MIN_ORDER_GROWTH_FACTOR``.
    """
    selected_orders = select_orders(kernel, terms, TruncationTolerance(target_nats))
    min_orders = {
        prefix: max(order, current_orders[prefix]) for prefix, order in selected_orders.items()
    }
    for prefix in sorted(terms, key=lambda x: -terms[x].compute_error_bound(current_orders[x])):
        if terms[prefix].fixed_order is not None:
            continue
        candidates = terms[prefix].candidate_orders
        lower_bound = math.ceil(_MIN_ORDER_GROWTH_FACTOR * current_orders[prefix])
        next_order = next((order for order in candidates if order >= lower_bound), candidates[-1])
        orders = min_orders | {prefix: max(min_orders[prefix], next_order)}
        if orders != current_orders and is_within_state_limits(kernel, orders):
            return orders
    return None


def with_relative_noise(problem: Problem, fraction: float) -> Problem:
    """Return ``problem`` with a ``noise`` of ``fraction`` times the largest prior deviation.

    The error bound needs a noise level, which a latent process does not have.
    """
    kernel, rows = jax.tree.map(_replace_tracer_with_nan, (problem.kernel, problem.rows))
    noise = fraction * _compute_max_variance(kernel, rows) ** 0.5
    return problem._replace(noise=np.asarray(noise))


def _replace_tracer_with_nan(value: Any) -> Any:
    return np.full(value.shape, np.nan) if is_traced(value) else np.asarray(value)


def _compute_total_precision(problem: Problem) -> float:
    y_error = np.broadcast_to(problem.rows.y_error, len(problem.rows.x))
    # A row whose y_error is NaN is missing, unless all are NaN because y_error was traced.
    if not np.isnan(y_error).all():
        y_error = y_error[~np.isnan(y_error)]
    with np.errstate(divide="ignore"):
        return float(np.sum(1 / (problem.noise**2 + y_error**2)))


def _compute_max_variance(kernel: Kernel, rows: Any) -> float:
    """Return the largest prior variance at any of ``rows``."""
    times = rows.x
    if isinstance(kernel, OutputLoadings) and kernel.has_derivative:
        # The data resolve angular frequencies up to about this one.
        frequency = np.pi * len(times) / (np.ptp(times) or 1.0)
        gains = [
            x * (frequency if key.startswith("derivative") else 1)
            for key, x in kernel.values.items()
        ]
        return 2 * float(np.max(np.square(gains)))
    # Padding to a power of 4 limits the number of compiled lengths.
    padded_length = 4 ** math.ceil(math.log(max(len(times), 1024), 4))
    with jax.ensure_compile_time_eval():
        padded = jax.tree.map(lambda x: pad_with_last_row(x, padded_length), (times, rows.inputs))
        variances = _compute_prior_variance_jit(kernel, *padded)
        return float(np.asarray(variances).max())


_compute_prior_variance_jit = jax.jit(compute_prior_variance)
