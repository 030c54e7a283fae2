"""Inspect the structure of a kernel's state-space form without computing its matrices."""

from collections.abc import Mapping
from functools import reduce

import jax
import numpy as np

from ssgp_bayes.kernels.base import Kernel, to_numeric_kernel
from ssgp_bayes.kernels.multi_output import get_loading_leaves
from ssgp_bayes.kernels.truncated import get_truncated_leaves, set_truncation_orders
from ssgp_bayes.solvers import cost
from ssgp_bayes.solvers.problem import Problem
from ssgp_bayes.statespace.model import StateSpace

_MAX_ADDED_STATES = 100


@jax.jit
def _build_state_space(kernel: Kernel) -> StateSpace | None:
    return kernel.state_space()


def infer_state_space_structure(kernel: Kernel) -> StateSpace | None:
    """Return the state-space form with abstract arrays, or ``None`` if ``kernel`` has none."""
    return _build_state_space.eval_shape(kernel)


def is_within_state_limits(kernel: Kernel, orders: Mapping[str, int]) -> bool:
    """Return whether ``kernel``, truncated at ``orders``, is within the filter's state limits."""
    form = infer_state_space_structure(set_truncation_orders(kernel, orders))
    assert form is not None
    return (
        _count_dynamic_states(form) <= cost.MAX_DYNAMIC_STATES
        and form.state_dimension <= cost.MAX_TOTAL_STATES
    )


def describe_state_space_obstacle(kernel: Kernel, input_shape: tuple[int, ...]) -> str | None:
    """Return why no filter supports ``kernel`` on inputs of ``input_shape``, or else ``None``."""
    if len(input_shape) > 1:
        return f"the inputs have {input_shape[1]} dimensions"
    truncated_leaves = get_truncated_leaves(kernel)
    for prefix, leaf in kernel.iter_leaves():
        if prefix not in truncated_leaves and infer_state_space_structure(leaf) is None:
            return f"{leaf.format_label(prefix)} has no state-space form"
    min_orders = {
        prefix: leaf.order or leaf.valid_orders[0] for prefix, leaf in truncated_leaves.items()
    }
    term_count, state_count = _count_terms_and_states(set_truncation_orders(kernel, min_orders))
    if term_count > cost.MAX_TERMS or state_count > cost.MAX_TOTAL_STATES:
        return (
            f"multiplied out it has {term_count:,} term(s) and {state_count:,} states, where a "
            f"filter's limits are {cost.MAX_TERMS} and {cost.MAX_TOTAL_STATES:,}"
        )
    return None


def describe_filter_obstacle(problem: Problem) -> str | None:
    """Return why no filter supports the kernel on the rows of ``problem``, or else ``None``.

    Raises:
        ValueError: If its sites and labels need too many states, and its rows are too many for
            the dense solver.
    """
    kernel, rows = problem.kernel, problem.rows
    if rows.intervals is not None and any(
        x.has_derivative for x in get_loading_leaves(kernel).values()
    ):
        return "it averages a derivative"
    if rows.inputs is not None and rows.x.ndim == 1:
        orders = {
            prefix: x.order or x.valid_orders[0]
            for prefix, x in get_truncated_leaves(kernel).items()
        }
        form = infer_state_space_structure(set_truncation_orders(kernel, orders))
        if (
            form
            and max(_count_dynamic_states(form), form.state_dimension / 4) > cost.MAX_INPUT_STATES
        ):
            reason = (
                f"its sites and labels need {form.state_dimension:,} states, and the limits are "
                f"{cost.MAX_INPUT_STATES} that change in time and "
                f"{4 * cost.MAX_INPUT_STATES:,} in all"
            )
            if len(rows.x) <= cost.MAX_DENSE_ROWS:
                return reason
            raise ValueError(
                f"The filter cannot run this kernel, because {reason}. Round the columns to fewer "
                "distinct values, use a Matérn-1/2 kernel on time, or give independent groups as "
                "series=."
            )
    return describe_state_space_obstacle(kernel, rows.x.shape)


def check_joint_state_count(kernel: Kernel, orders: Mapping[str, int]) -> None:
    """Raise ``ValueError`` if a joint draw at the sites of ``kernel`` needs too many states."""
    form = infer_state_space_structure(to_numeric_kernel(set_truncation_orders(kernel, orders)))
    assert form is not None
    if (count := _count_dynamic_states(form)) > cost.MAX_INPUT_STATES + _MAX_ADDED_STATES:
        raise ValueError(
            f"A joint draw at these sites and labels needs {count:,} states, and the limit is "
            f"{cost.MAX_INPUT_STATES + _MAX_ADDED_STATES}. Draw at fewer new sites, or call "
            "predict."
        )


def _count_dynamic_states(form: StateSpace) -> int:
    return sum(x.copy_count * x.state_dimension for x in form.processes if x.has_dynamics)


def _count_terms_and_states(kernel: Kernel) -> tuple[int, int]:
    """Count terms and states leaf by leaf, because the expanded form may be too large to build."""

    def count_in_leaf(leaf: Kernel) -> np.ndarray:
        form = infer_state_space_structure(leaf)
        assert form is not None
        return np.array([len(form.processes), form.state_dimension], dtype=object)

    return tuple(kernel.fold_tree(count_in_leaf, reduce))
