"""Export a kernel's state-space form as a dynamax model or a stochastic differential equation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import (
    FloatArray,
    check_same_index,
    is_traced,
    raise_if_any_row,
    to_column,
)
from ssgp_bayes.data.times import read_times
from ssgp_bayes.data.units import strip_common_unit
from ssgp_bayes.distributions.coordinates import Coordinates
from ssgp_bayes.distributions.validation import check_observed_rows, read_problem
from ssgp_bayes.kernels.base import Kernel, list_input_columns, to_numeric_kernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.kernels.period_units import check_period_units
from ssgp_bayes.kernels.truncated import (
    TruncatedKernel,
    get_truncated_leaves,
    set_truncation_orders,
)
from ssgp_bayes.solvers import dynamax
from ssgp_bayes.solvers.problem import Problem, Rows
from ssgp_bayes.solvers.structure import describe_state_space_obstacle
from ssgp_bayes.solvers.truncation import (
    NEGLIGIBLE_TOLERANCE,
    collect_truncated_terms,
    select_orders,
)
from ssgp_bayes.statespace.process import SDE

# dynamax's diagonal boost may be this fraction of an innovation variance. The effect of its boost
# of the state covariance may be a tenth of that.
_MAX_RELATIVE_BOOST = 1e-5
# The truncation error of to_sde, as a fraction of the term's variance.
_SDE_RELATIVE_TOLERANCE = 1e-9


class DynamaxModel(NamedTuple):
    """The result of ``to_dynamax``."""

    model: Any
    """A ``LinearGaussianSSM``."""
    params: Any
    """Its ``ParamsLGSSM``."""


def to_dynamax(
    kernel: Kernel,
    t: Any,
    noise: Parameter = None,
    y_error: Any = None,
    mean: Any = 0.0,
    observed: Any = None,
    *,
    inputs: Any = None,
    output: Any = None,
) -> DynamaxModel:
    """Convert the process at sorted times ``t`` to a ``LinearGaussianSSM`` and its parameters.

    Emissions are in the data's units, and states are scaled to order 1. The emission weights
    ``H`` are ``(n, 1, d)``, so ``f = einsum("tij,tj->t", H, smoothed_means)``.

    The model's methods accept NaN, and one that cannot apply raises an error. dynamax's own
    functions do not support NaN. For those, pass the mask ``observed``, set the masked ``y`` to 0,
    and compute ``f`` with the ``H`` from a call without a mask. The other arguments are those of
    :class:`GaussianProcess`.

    Raises:
        ValueError: If the absolute 1e-9 that dynamax adds to variances would change the result.
            With traced arguments the parameters are NaN instead, as they are for unsorted times.

    Example:
        >>> model, params = sb.to_dynamax(sb.matern32_kernel(), [0.0, 0.4, 1.5], noise=0.3)
        >>> model.state_dim, params.emissions.weights.shape
        (2, (3, 1, 2))
    """
    from ssgp_bayes.export.exported_ssm import ExportedSSM

    check_same_index(t=t, y_error=y_error, mean=mean, observed=observed)
    times = Coordinates(inputs, output).attach(kernel, read_times(t))
    check_period_units(kernel, times)
    _, (noise, y_error, mean) = strip_common_unit(noise=noise, y_error=y_error, mean=mean)
    problem = read_problem(kernel, times, noise, y_error, mean)
    problem = problem._replace(kernel=_apply_selected_orders(problem))
    mask = _read_mask(observed, len(times.values))
    require_sorted_times(times.values)
    if isinstance(mask, np.ndarray):
        check_observed_rows(problem.rows, problem.noise, mask == 1)

    min_variance, state_scale = _compute_min_variance_and_state_scale(problem, mask)
    required_variance = dynamax.DIAGONAL_BOOST / _MAX_RELATIVE_BOOST
    if not is_traced(min_variance) and not min_variance >= required_variance:
        raise ValueError(_describe_small_variance(float(min_variance), required_variance))
    is_valid = (min_variance >= required_variance) & (times.values[1:] >= times.values[:-1]).all()
    params = dynamax.to_dynamax_parameters(problem, mask, jnp.where(is_valid, state_scale, jnp.nan))
    return DynamaxModel(ExportedSSM(len(params.initial.mean), mask), params)


def to_sde(kernel: Kernel) -> SDE:
    """Convert a stationary kernel to ``dx = F x dt + L dβ``, ``f = H x``, in the textbook basis.

    The result has ``F``, ``L``, ``q`` (the spectral density of ``β``), ``H`` and ``P_inf``, all
    matrices. A Matérn state is the function and its derivatives. Durations are in days.
    A truncated kernel's default ``order`` reproduces its covariance to nine digits.

    For ``d`` states and ``s`` noise dimensions, ``F`` and the stationary covariance ``P_inf`` are
    ``(d, d)``, ``L`` is ``(d, s)``, ``q`` is ``(s, s)``, and ``H`` is ``(1, d)``.

    Example:
        >>> sde = sb.to_sde(sb.matern12_kernel(variance=3.0, length_scale=2.0))
        >>> print(sde.F, sde.q, sde.P_inf)
        [[-0.5]] [[3.]] [[3.]]
    """
    kernel = to_numeric_kernel(kernel)
    if list_input_columns(kernel):
        raise ValueError(
            "kernel reads inputs, so it has no SDE with constant H. Use sb.to_dynamax."
        )
    for prefix, leaf in kernel.iter_leaves():
        leaf.check_inputs(prefix, 1)
    orders = {
        prefix: leaf.order or _select_order_without_data(prefix, leaf)
        for prefix, leaf in get_truncated_leaves(kernel).items()
    }
    require_state_space(kernel, (1,))
    form = set_truncation_orders(kernel, orders).state_space()
    assert form is not None
    return form.to_sde()


def _apply_selected_orders(problem: Problem) -> Kernel:
    kernel = problem.kernel
    require_state_space(kernel, problem.rows.x.shape)
    return set_truncation_orders(
        kernel, select_orders(kernel, collect_truncated_terms([problem]), NEGLIGIBLE_TOLERANCE)
    )


def _select_order_without_data(prefix: str, leaf: TruncatedKernel) -> int:
    unit_variance_leaf = to_numeric_kernel(leaf.replace(variance=1.0, name=None))
    rows = Rows(np.array([0.0, np.nan]), np.zeros(()), np.zeros(()))
    term = collect_truncated_terms([Problem(unit_variance_leaf, np.ones(()), rows)])[""]
    order = term.find_lowest_order(_SDE_RELATIVE_TOLERANCE)
    if not term.compute_error_bound(order) <= _SDE_RELATIVE_TOLERANCE:
        raise ValueError(
            f"Without data, no truncation order can be selected for {leaf.format_label(prefix)}. "
            "Set that kernel's order=."
        )
    return order


def require_sorted_times(t: FloatArray) -> None:
    """Raise ``ValueError`` if ``t`` is concrete and not in ascending order."""
    if isinstance(t, np.ndarray):
        remedy = "dynamax needs sorted times: sort t and the data together."
        raise_if_any_row(np.append(False, t[1:] < t[:-1]), "t goes backward", remedy)


def require_state_space(kernel: Kernel, shape: tuple[int, ...]) -> None:
    if obstacle := describe_state_space_obstacle(kernel, shape):
        raise ValueError(
            f"kernel cannot be compiled, because {obstacle}. "
            "Use a kernel with a state-space form, on one-dimensional inputs."
        )


def _read_mask(observed: Any, row_count: int) -> FloatArray:
    mask = np.ones(row_count) if observed is None else to_column(observed, "observed", row_count)
    if isinstance(mask, np.ndarray):
        remedy = "Give a mask such as ~numpy.isnan(y)."
        raise_if_any_row(~np.isin(mask, (0, 1)), "observed is neither True nor False", remedy)
    return mask


@jax.jit
def _compute_min_variance_and_state_scale(
    problem: Problem, mask: FloatArray
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the minimum innovation variance, and a state scale that keeps the smoother accurate.

    Both treat every row whose ``y_error`` is not NaN as observed, so that the state scale does not
    depend on ``mask``.
    """
    problem = jax.lax.stop_gradient(problem)
    has_y_error = 1.0 - jnp.isnan(problem.rows.y_error + jnp.zeros_like(mask))
    unscaled_params = dynamax.to_dynamax_parameters(problem, has_y_error)
    params, emission_scale = dynamax.rescale_emissions(unscaled_params, has_y_error)
    covariances = dynamax.run_dynamax_filter(params, jnp.zeros_like(mask)).filtered_covariances
    variances = dynamax.compute_innovation_variances(params, covariances) / emission_scale**2
    min_variance = jnp.where(has_y_error * mask, variances, jnp.inf).min()
    max_signal_variance = (unscaled_params.emissions.weights**2).sum(axis=(1, 2)).max()
    relative_boost = (
        dynamax.DIAGONAL_BOOST
        * max_signal_variance
        / jnp.where(has_y_error * (variances > 0), variances, jnp.inf).min()
    )
    return min_variance, jnp.sqrt(jnp.maximum(1.0, relative_boost / (0.1 * _MAX_RELATIVE_BOOST)))


def _describe_small_variance(min_variance: float, required_variance: float) -> str:
    if not min_variance > 0:
        return "The data's covariance is numerically singular. Give a positive noise or y_error."
    exponent = int(np.ceil(0.5 * np.log10(required_variance / min_variance))) + 1
    return (
        "dynamax adds 1e-9 to every variance, which would change the result: the smallest "
        f"innovation variance is {min_variance:.1e}. Rescale: multiply y, noise, y_error and mean "
        f"by 1e{exponent}, and the kernel's variance by 1e{2 * exponent}."
    )
