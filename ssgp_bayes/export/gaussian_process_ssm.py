"""A dynamax model whose parameters are a Gaussian process's hyperparameters."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from dynamax.parameters import ParameterProperties
from jaxtyping import Array, Float
from tensorflow_probability.substrates.jax import bijectors as tfb

from ssgp_bayes.data.arrays import (
    FloatArray,
    check_count,
    check_same_index,
    is_traced,
    to_float_array,
)
from ssgp_bayes.data.times import Times, read_times
from ssgp_bayes.distributions.gaussian_process import GaussianProcess
from ssgp_bayes.distributions.lgssm_params import read_system
from ssgp_bayes.distributions.validation import read_problem
from ssgp_bayes.export.conversion import require_sorted_times, require_state_space
from ssgp_bayes.export.kernel_ssm import KernelSSM, require_known_noise
from ssgp_bayes.kalman.general.states import StateMoments, compute_emission_moments, filter_states
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.evaluate import compute_prior_variance
from ssgp_bayes.kernels.parameters import LENGTH, MEAN, NOISE, Role
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters
from ssgp_bayes.kernels.period_units import check_period_units
from ssgp_bayes.kernels.truncated import set_truncation_orders
from ssgp_bayes.solvers.dynamax import to_dynamax_parameters
from ssgp_bayes.solvers.problem import Problem
from ssgp_bayes.solvers.structure import infer_state_space_structure
from ssgp_bayes.solvers.truncation import (
    TruncationTolerance,
    collect_truncated_terms,
    select_orders,
    with_relative_noise,
)

# An automatic order covers length scales and a noise of these fractions of the starting values and
# of the prior standard deviation.
_LENGTH_MARGIN, _RELATIVE_NOISE = 0.5, 0.02
_TARGET_ERROR_NATS, _MAX_ERROR_NATS = 1e-3, 0.05
_DEFAULT_RELATIVE_NOISE = 0.3
_STEP_TOLERANCE = 1e-6


class ParamsGaussianProcess(NamedTuple):
    """The hyperparameters, or their ``ParameterProperties``."""

    kernel: dict[str, Any]
    """Each of the kernel's parameters, by path."""
    noise: Any
    mean: Any


class GaussianProcessSSM(KernelSSM):
    """A dynamax ``SSM`` of ``y = mean + f(t) + noise``, whose parameters are the hyperparameters.

    dynamax's methods take the ``params`` from :meth:`initialize`, and emissions of shape
    ``(len(t), 1)`` in which NaN is missing. ``fit_sgd`` and ``marginal_log_prob`` also take a batch
    of such sequences, and unsorted times. Use ``jax.vmap`` for a batch in the other methods.

    Args:
        kernel: Its numbers are the starting values, and an omitted parameter starts at 1. A
            truncated kernel with no ``order`` gets one that suits half of its length scale.
        t: Times or dates. With dates, time scales are in days.
        y_error: Known standard deviations, which add to ``noise`` in quadrature.

    Example:
        >>> t = np.array([0.0, 0.4, 1.5, 1.9])
        >>> model = sb.GaussianProcessSSM(sb.matern32_kernel(1.0, 2.0), t)
        >>> params, props = model.initialize(noise=0.3)
        >>> params, losses = model.fit_sgd(params, props, np.sin(t)[:, None], num_epochs=5)
        >>> bool(losses[-1] < losses[0])
        True
    """

    def __init__(self, kernel: Kernel, t: Any, y_error: Any = None) -> None:
        check_same_index(t=t, y_error=y_error)
        self._times = read_times(t)
        check_period_units(kernel, self._times)
        self._start = read_problem(kernel, self._times, None, y_error, 0.0)
        require_state_space(self._start.kernel, self._times.values.shape)
        self._kernel, self._t = kernel, t
        self._orders = _select_orders_with_margin(kernel, self._times)
        structure = infer_state_space_structure(self._truncate(self._start.kernel))
        assert structure is not None
        self.state_dim = structure.to_positive_semidefinite_basis().state_dimension
        self.emission_dim = 1

    def initialize(
        self, key: Any = None, *, noise: float | None = None, mean: float = 0.0
    ) -> tuple[ParamsGaussianProcess, ParamsGaussianProcess]:
        """Return the starting ``params``, and their ``props``. ``key`` is unused.

        Both have the fields ``noise`` and ``mean``, and ``kernel``, which is a dict by path. The
        default ``noise`` is 0 with ``y_error``, and else 0.3 prior standard deviations. A positive
        parameter is trained on the log scale, and is frozen if it is 0. ``mean`` is trained in
        prior standard deviations, so a learning rate means the same in any units.

        Example:
            >>> model = sb.GaussianProcessSSM(sb.matern12_kernel(1.0, 2.0), [0.0, 0.4, 1.5])
            >>> params, props = model.initialize(noise=0.3)
            >>> props.kernel["length_scale"].trainable = False
        """
        start = self._start
        prior_sd = float(np.sqrt(compute_prior_variance(start.kernel, start.rows.x).max()))
        if noise is None:
            noise = 0.0 if np.any(start.rows.y_error) else _DEFAULT_RELATIVE_NOISE * prior_sd
        if np.ndim(mean) or callable(mean):
            raise ValueError("mean must be one number. Subtract any other mean from the emissions.")
        problem = read_problem(self._kernel, self._times, noise, None, mean)
        entries = get_parameter_entries(problem.kernel)
        params = ParamsGaussianProcess(
            {path: jnp.asarray(value) for path, (value, _) in entries.items()},
            jnp.asarray(problem.noise),
            jnp.asarray(problem.rows.mean),
        )
        return params, ParamsGaussianProcess(
            {path: _build_properties(*entry, scale=1.0) for path, entry in entries.items()},
            _build_properties(params.noise, NOISE, scale=1.0),
            _build_properties(params.mean, MEAN, scale=float(np.hypot(prior_sd, noise)) or 1.0),
        )

    def get_kernel(self, params: ParamsGaussianProcess) -> Kernel:
        """Return the kernel with the values of ``params.kernel``.

        Example:
            >>> model = sb.GaussianProcessSSM(sb.matern12_kernel(1.0, 2.0), [0.0, 0.4, 1.5])
            >>> sb.kernel_parameters(model.get_kernel(model.initialize()[0]))
            {'variance': 1.0, 'length_scale': 2.0}
        """
        return update_kernel_parameters(self._kernel, params.kernel)

    def to_lgssm_params(self, params: ParamsGaussianProcess) -> Any:
        """Return the ``ParamsLGSSM`` in whose basis the other methods give the states.

        Unlike :func:`to_dynamax`, it does not check that dynamax's own filter is accurate for it.

        Example:
            >>> model = sb.GaussianProcessSSM(sb.matern32_kernel(1.0, 2.0), [0.0, 0.4, 1.5])
            >>> model.to_lgssm_params(model.initialize()[0]).emissions.weights.shape
            (3, 1, 2)
        """
        return self._discretize(params, self._times)

    def marginal_log_prob(
        self, params: ParamsGaussianProcess, emissions: Any, inputs: None = None
    ) -> Float[Array, "*batch"]:
        """Return the log marginal likelihood of each sequence, in nats.

        Example:
            >>> model = sb.GaussianProcessSSM(sb.matern12_kernel(1.0, 2.0), [0, 1, 2])
            >>> params, _ = model.initialize(noise=0.5)
            >>> print(model.marginal_log_prob(params, [[0.5], [1.0], [0.2]]).round(3))
            -3.263
        """
        if inputs is not None:
            raise ValueError("A GaussianProcessSSM has no inputs. Omit inputs.")
        _, noise, rows, *_ = self._build_problem(params, self._times)
        kernel = self._truncate(self.get_kernel(params))
        process = GaussianProcess(kernel, self._t, noise, rows.y_error, rows.mean, solver="kalman")
        return process.log_prob(self._read_sequences(emissions))

    def fit_sgd(
        self, params: ParamsGaussianProcess, props: Any, emissions: Any, *args: Any, **kwargs: Any
    ) -> tuple[ParamsGaussianProcess, Float[Array, " epochs"]]:
        """Run dynamax's ``fit_sgd``, and raise ``ValueError`` if its result is not usable.

        Example:
            >>> import optax
            >>> model = sb.GaussianProcessSSM(sb.matern12_kernel(1.0, 2.0), [0, 1, 2])
            >>> options = {"optimizer": optax.adam(0.05), "num_epochs": 20}
            >>> model.fit_sgd(*model.initialize(), [0.5, 1.0, 0.2], **options)[1].shape
            (20,)
        """
        y = jnp.asarray(self._read_sequences(emissions))[..., None]
        params, losses = super().fit_sgd(params, props, y, *args, **kwargs)
        if not is_traced(losses) and not jnp.isfinite(losses).all():
            raise ValueError(
                "The loss of fit_sgd is not finite. Lower the optimizer's learning rate, and check "
                "that noise is positive and that y_error is a number wherever y is observed."
            )
        self._build_problem(params, self._times)  # It checks the truncation error.
        return params, losses

    def forecast(
        self,
        params: ParamsGaussianProcess,
        emissions: Any,
        num_forecast_timesteps: int,
        inputs: None = None,
        forecast_inputs: None = None,
    ) -> tuple[Array, Array, Array, Array]:
        """Return the means and covariances of the next states, and then those of their emissions.

        ``emissions`` may end before ``t`` does, and the forecast is then at the following times
        of ``t``. After the last, evenly spaced times or dates continue at their frequency.

        Example:
            >>> model = sb.GaussianProcessSSM(sb.matern32_kernel(1.0, 2.0), [0.0, 0.4, 1.5, 4.0])
            >>> params, _ = model.initialize()
            >>> [x.shape for x in model.forecast(params, [[0.5], [1.0], [0.2]], 1)]
            [(1, 2), (1, 2, 2), (1, 1), (1, 1, 1)]
        """
        check_count(num_forecast_timesteps, "num_forecast_timesteps", minimum=1)
        if inputs is not None or forecast_inputs is not None:
            raise ValueError("A GaussianProcessSSM has no inputs. Omit inputs and forecast_inputs.")
        y, times = jnp.asarray(to_float_array(emissions, "emissions")), self._times
        if y.shape[1:] not in ((), (1,)) or len(y) > len(times.values):
            raise ValueError(
                f"emissions has shape {y.shape}. Give one column, of at most {len(times.values)} "
                "rows."
            )
        future = slice(len(y), len(y) + num_forecast_timesteps)
        if (extra_count := future.stop - len(times.values)) > 0:
            times = _extend_times(times, extra_count, self._start.rows.y_error)
        y = jnp.pad(y.ravel(), (0, len(times.values) - len(y)), constant_values=np.nan)
        system = read_system(self._discretize(params, times), y, None)
        states = filter_states(system)[1]
        mean, covariance = compute_emission_moments(system, states, include_noise=True)
        states = StateMoments(*(moment[future] for moment in states))
        require_known_noise(system, future)
        return *states, mean[future], covariance[future]

    def _read_sequences(self, emissions: Any) -> FloatArray:
        """Return ``emissions`` with the rows on the last axis."""
        check_same_index(t=self._t, emissions=emissions)
        y = to_float_array(emissions, "emissions")
        return y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y

    def _bind_emissions(self, params: Any, emissions: Any, inputs: None) -> tuple[Any, Any, None]:
        check_same_index(t=self._t, emissions=emissions)
        return super()._bind_emissions(params, emissions, inputs)

    def _truncate(self, kernel: Kernel) -> Kernel:
        return set_truncation_orders(kernel, self._orders)

    def _build_problem(self, params: ParamsGaussianProcess, times: Times) -> Problem:
        """Return the truncated problem. Raise if concrete ``params`` need a higher order."""
        kernel, y_error = self.get_kernel(params), self._start.rows.y_error
        problem = read_problem(kernel, times, params.noise, y_error, params.mean)
        terms = {} if is_traced(problem) else collect_truncated_terms([problem])
        for prefix, term in terms.items():
            error = term.compute_error_bound(order := self._orders[prefix])
            if term.fixed_order is None and error > _MAX_ERROR_NATS:
                raise ValueError(
                    f"At these parameters, the truncation error of {term.label} at order {order} "
                    f"may be {error:.2g} nats. Give that kernel a higher order=, such as "
                    f"{term.find_lowest_order(_TARGET_ERROR_NATS)}."
                )
        return problem._replace(kernel=self._truncate(problem.kernel))

    def _discretize(self, params: ParamsGaussianProcess, times: Times) -> Any:
        require_sorted_times(times.values)
        is_own_time = np.arange(len(times.values)) < len(self._times.values)
        problem = self._build_problem(params, times)
        return to_dynamax_parameters(problem, np.ones(len(is_own_time)), scaled_steps=is_own_time)


def _select_orders_with_margin(kernel: Kernel, times: Times) -> dict[str, int]:
    entries = get_parameter_entries(read_problem(kernel, times, None, None, 0.0).kernel)
    lengths = {path: _LENGTH_MARGIN * x for path, (x, role) in entries.items() if role == LENGTH}
    rough = read_problem(update_kernel_parameters(kernel, lengths), times, None, None, 0.0)
    terms = collect_truncated_terms([with_relative_noise(rough, _RELATIVE_NOISE)])
    return select_orders(rough.kernel, terms, TruncationTolerance(_TARGET_ERROR_NATS))


def _build_properties(value: Any, role: Role, scale: float) -> ParameterProperties:
    """Map the starting ``value`` to 0, so that a frozen parameter is exactly unchanged."""
    if role.may_be_negative:
        bijectors = tfb.Shift(jnp.asarray(value)), tfb.Scale(jnp.asarray(scale))
        return ParameterProperties(constrainer=tfb.Chain(bijectors))
    if not value:
        return ParameterProperties(trainable=False, constrainer=tfb.Exp())
    return ParameterProperties(constrainer=tfb.Chain([tfb.Scale(jnp.asarray(value)), tfb.Exp()]))


def _extend_times(times: Times, count: int, y_error: Any) -> Times:
    """Append ``count`` times at the frequency of ``times``."""
    import pandas as pd

    remedy = "Append the future times to t, and pass only the past emissions."
    if np.ndim(y_error):
        raise ValueError(f"y_error is unknown after the last time. {remedy}")
    with pd.option_context("future.infer_freq_returns_offset", True):
        frequency = None if times.epoch is None else times.labels.inferred_freq
    if frequency:
        future = pd.date_range(times.labels[-1], periods=count + 1, freq=frequency)[1:]
        return read_times(times.labels.append(future), like=times)
    steps = np.diff(np.asarray(times.values))
    rounding_error = 4 * np.spacing(np.abs(times.values).max())
    if not (len(steps) and np.ptp(steps) < _STEP_TOLERANCE * steps.mean() + rounding_error):
        raise ValueError(f"t is not evenly spaced, so the forecast's times are unknown. {remedy}")
    values = np.append(times.values, times.values[-1] + steps.mean() * np.arange(1, count + 1))
    return times._replace(
        values=values, dates=None if times.dates is None else times.to_labels(values)
    )
