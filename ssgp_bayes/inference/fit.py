"""The function ``fit``, which goes from raw data to a checked posterior in one call."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ssgp_bayes.data.isolation import isolate_global_state
from ssgp_bayes.data.labels import count_longest_series_rows
from ssgp_bayes.distributions.coordinates import Coordinates
from ssgp_bayes.inference.arguments import read_arguments, resolve_joint_model
from ssgp_bayes.inference.independent import fit_independently, with_failures
from ssgp_bayes.inference.joint import emit_convergence_warning, fit_jointly
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.posterior.posterior import Posterior
from ssgp_bayes.posterior.snapshots import attach_snapshots
from ssgp_bayes.solvers.selection import select_device


@isolate_global_state
def fit(
    kernel: Kernel | Callable[[], Kernel],
    t: Any,
    y: Any,
    *,
    noise: Parameter = None,
    y_error: Any = None,
    mean: Any = None,
    priors: Mapping[str, Any] | None = None,
    method: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
    solver: str = "auto",
    covariates: Any = None,
    likelihood: Likelihood | None = None,
    series: Any = None,
    pooling: str | None = None,
    output: Any = None,
    amplitude: Parameter = None,
    folder: str | os.PathLike[str] | None = None,
    initial_values: Mapping[str, Any] | None = None,
    transform: str | None = None,
    inputs: Any = None,
    lag: Mapping[Any, Parameter] | None = None,
    integration_time: Any = None,
) -> Posterior:
    """Return the posterior of ``y = mean + f(t) + noise``, where ``f`` follows ``kernel``.

    One rule holds for the kernel's parameters, the likelihood's, ``noise`` and ``mean``: a number
    is fixed, a NumPyro distribution is its prior, and an omitted one gets a default prior.

    Args:
        kernel: A kernel, or a function of no arguments that returns one. The function may call
            ``numpyro.sample``, and its sites join the posterior.
        t: Numbers, dates or ``(n, dimensions)`` inputs, in any order. With dates, time scales are
            in days.
        y: One value a row. NaN is missing.
        noise: The standard deviation of the noise, in the units of ``y``, or a
            :class:`HeteroscedasticNoise`.
        y_error: Known standard deviations, which add to ``noise`` in quadrature.
        mean: A scalar, one value a row, or a function of the times, which may call
            ``numpyro.sample``. With ``output``, each output's offset ``mean[j]`` adds to the last
            two, and a dict may give each output a function.
        priors: Priors by path. They override whatever else was given, but with ``output``,
            ``"mean"`` sets only the offsets.
        method: ``"smc"``, ``"nuts"``, ``"svi"``, ``"laplace"`` or ``"map"``. The last is the mode
            in unconstrained coordinates, stored as one draw. ``"auto"`` chooses between the first
            two, and ``plan`` gives the reason.
        chains: The number of NUTS chains or SMC populations. The other methods give one.
        draws: The number of draws in each chain.
        seed: The same seed gives the same draws.
        progress: Whether to show a progress bar.
        solver: ``"auto"``, ``"kalman"``, ``"parallel"``, ``"dynamax"`` or ``"dense"``. If a
            truncated kernel runs on a filter, its truncation error is measured and, unless you set
            its ``order``, reduced by raising that order. ``plan`` shows the result.
        covariates: A table or ``(n, p)`` array of regressors. It adds ``coefficients``, for a unit
            of each column, and ``mean`` is the intercept.
        likelihood: For counts, binary data or outliers, such as :func:`poisson_likelihood`. The
            function and ``mean`` are then on the scale of its link.
        series: A label for each row. Each series has its own function and its own ``mean``.
        pooling: How the series share their other parameters. ``"complete"`` makes them equal.
            ``"partial"`` draws each series' ``path`` around ``path.population``, with the
            standard deviation ``path.spread``. ``"none"`` fits each series independently, and omits
            and reports any that fails.
        output: A label for each row. Output ``j`` observes ``mean[j] + amplitude[j] f(t)`` with
            ``noise[j]``. For these three, a dict gives a value or a prior for each label.
        amplitude: The positive amplitude of each output. The first output's is 1.
        folder: With ``pooling="none"``, where to save each series as it finishes. The same call
            resumes from there, and refits any series whose data or model has changed.
        initial_values: Numbers by path, which are one more starting point of the search for modes.
            A value that its prior excludes is replaced by the prior's median.
        transform: ``"log"`` fits ``log y``, and ``"auto"`` fits whichever of ``y`` and ``log y``
            has the higher evidence. The parameters, their priors and the components are on the
            fitted scale. Predictions, plots and scores are in the units of ``y``.
        inputs: A table with one row for each observation, whose columns kernels read by name. The
            labels of ``output`` are the column ``"output"``.
        lag: A dict of numbers, durations or priors by the label of ``output``. That output observes
            ``f(t − lag)``. An absent label has no lag, and ``None`` gives a default prior.
        integration_time: A number or a duration, or one for each row. The row observes the average
            of ``mean + f`` over that interval, centered on ``t``. 0 is an instant.

    Warns:
        ConvergenceWarning: If the draws may not represent the posterior, even after the fit's
            retries. ``Posterior.diagnose`` repeats it, and checks more.

    Example:
        >>> nile = sb.datasets.nile()
        >>> kernel = sb.matern32_kernel(length_scale=dist.LogNormal(2.0, 1.0))
        >>> fitted = sb.fit(kernel, nile.index, nile, noise=120.0)
        >>> sorted(fitted.summary().index)
        ['length_scale', 'mean', 'variance']
    """
    start = {} if initial_values is None else dict(initial_values)
    options = FitOptions(method, chains, draws, solver, seed, progress, start)
    options.validate()
    spec, columns = read_arguments(
        kernel,
        t,
        y,
        noise=noise,
        y_error=y_error,
        mean=mean,
        priors=priors,
        covariates=covariates,
        likelihood=likelihood,
        series=series,
        pooling=pooling,
        coordinates=Coordinates(inputs, output, lag, integration_time),
        amplitude=amplitude,
        transform=transform,
    )
    _check_folder(folder, pooling)
    row_count, dimension = (*np.shape(columns.t), 1, 1)[:2]
    row_count = count_longest_series_rows(columns.labels, row_count)
    with select_device("dense" if dimension > 1 else solver, row_count):
        if pooling == "none":
            posterior = fit_independently(spec, options, columns, folder)
        else:
            bound_model, empty_labels = resolve_joint_model(spec, columns)
            failures = [(label, "y is all NaN.") for label in empty_labels]
            posterior = with_failures(attach_snapshots(fit_jointly(bound_model, options)), failures)
    if pooling:
        failed = posterior.plan.failed
        spec = spec.drop_series([x for x in columns.labels.names if str(x) in failed])  # type: ignore[union-attr]
        state = posterior.fit_state._replace(
            series_spec=spec._replace(mean=None if np.ndim(spec.mean) else spec.mean)
        )
        posterior = replace(posterior, fit_state=state)
    return emit_convergence_warning(posterior)


def _check_folder(folder: Any, pooling: str | None) -> None:
    if folder is not None and pooling != "none":
        raise ValueError(
            f'folder holds independent fits, so it needs pooling="none", but pooling is '
            f"{pooling!r}. Use the posterior's save method."
        )
    if folder is None and pooling == "none" and jax.process_count() > 1:
        raise ValueError(
            "folder is None, but several processes share their independent fits through files. "
            "Give folder=."
        )
