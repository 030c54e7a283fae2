"""The arguments of a prediction, validated against the fit."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import PyTree

from ssgp_bayes.data.arrays import to_host
from ssgp_bayes.data.covariates import Covariates
from ssgp_bayes.data.times import Times
from ssgp_bayes.distributions.coordinates import Coordinates, read_lag_entries
from ssgp_bayes.distributions.prediction import attach_coordinates, build_targets
from ssgp_bayes.distributions.targets import check_derivative
from ssgp_bayes.likelihoods.base import has_link
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.dataset import read_size
from ssgp_bayes.model.future import check_future_index, read_future_covariates, read_future_y_error
from ssgp_bayes.posterior.prediction_points import (
    MAX_PREDICTION_POINTS,
    PredictionPoints,
    get_distinct_times,
)
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import DrawIndices, SeriesPosterior
from ssgp_bayes.posterior.timezone_results import build_dataset
from ssgp_bayes.solvers.problem import PredictionTargets


class PredictionOptions(NamedTuple):
    """The keyword arguments that ``Posterior.predict``, ``sample`` and ``plot`` share."""

    covariates: Any = None
    include_noise: bool = False
    y_error: Any = None
    exposure: Any = None
    trials: Any = None
    scale: str | None = None
    derivative: int = 0
    output: Any = None
    component: str | None = None
    """The name of the only term of the kernel to predict."""
    needs_mean: bool = True
    """Whether it is an error that the mean is unknown at the prediction points."""
    needs_covariates: bool = True
    inputs: Any = None
    lag: Any = None
    integration_time: Any = None
    is_joint: bool = False
    """Whether the points are drawn jointly."""

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.inputs, self.output, None, self.integration_time)

    def select_component(self, name: str) -> PredictionOptions:
        """Return the options for the term ``name``, which is on the latent scale."""
        if self.include_noise or self.derivative or self.scale == "response":
            raise ValueError(
                "component selects one term of the latent function. Omit include_noise, derivative "
                "and scale."
            )
        return self._replace(
            component=name, scale="latent", needs_mean=False, needs_covariates=False
        )


class PredictionQuery:
    """The prediction points of one series, and the quantity to predict at them.

    Args:
        posterior: The series' posterior.
        points: The times and outputs to predict at.
        options: The user's keyword arguments.
        t_new: The user's argument, unconverted, whose index the other arguments must match.

    Attributes:
        is_latent: Whether the result is on the scale of the likelihood's link or of the transform.
        is_exponentiated: Whether the result is converted from the log scale to the units of ``y``.
        is_response: Whether the result is the inverse link of the latent function.
        is_simulated: Whether the result is new observations under a non-Gaussian likelihood.
        has_mean: Whether the mean is known at the points. Otherwise it counts as 0.
        build_conditional: The function from a draw of the hyperparameters to its problem.
    """

    def __init__(
        self,
        posterior: SeriesPosterior,
        points: PredictionPoints,
        options: PredictionOptions,
        t_new: Any = None,
    ) -> None:
        dataset, likelihood = posterior.dataset, posterior.model.likelihood
        dataset.require_process()
        posterior = posterior.prepare_for_targets(points.times, options.is_joint)
        self.posterior, self.include_noise = posterior, options.include_noise
        self.points, self.times, self._arguments = points, points.times, (options, t_new)
        self.point_count, self._time_count = len(self.times.values), len(points.axis.values)
        self.derivative = check_derivative(
            options.derivative, posterior.kernel, dataset.times.values
        )
        _check_options(options, posterior)
        self.is_latent = _has_latent_scale(posterior) and (
            options.scale == "latent" or self.derivative
        )
        self.is_exponentiated = dataset.transform is not None and not self.is_latent
        self.is_simulated = likelihood is not None and self.include_noise
        self.is_response = has_link(likelihood) and not (self.is_latent or self.is_simulated)
        self.y_error = self._read_y_error(options, t_new)
        self.size = self._read_size(options, t_new)
        self.covariates = self._read_covariates(options, t_new)
        data_inputs = dataset.times.values[posterior.row_index.rows]
        self._targets = build_targets(data_inputs, self.times.values, self.point_count)
        self._lag = self._read_lag(options.lag)
        self.component = options.component
        self.has_mean = (
            options.needs_mean or points.rows is not None or not posterior.has_per_row_mean()
        )
        self.build_conditional = posterior.make_problem_builder(
            points if self.has_mean else None, self.derivative
        )

    def resume_from_checkpoint(self) -> PredictionQuery | None:
        """Return this forecast without the data's rows, if the filter's final states are known."""
        posterior = self.posterior
        if posterior.checkpoint is None or self.derivative:
            return None
        rows = posterior.row_index.observed
        if self.times.values.min() <= posterior.dataset.times.values[rows[-1]]:
            return None
        return PredictionQuery(posterior.resume_after(len(rows)), self.points, *self._arguments)

    @property
    def response_factor(self) -> Any:
        """The exposure or trials that convert the response to an expected count, or else 1."""
        return 1.0 if self.size is None else self.size

    def build_targets(self, conditional: ConditionalProblem) -> tuple[PredictionTargets, Any]:
        """Return the solver's targets, and the known part of the covariates' effect at them."""
        targets = self._targets
        if conditional.times is not None:
            x, rows = np.array(targets.x), self.points.rows
            if rows is not None:  # At each draw, a row of the data is at that draw's time.
                x[: len(rows)][rows >= 0] = np.asarray(conditional.times)[rows[rows >= 0]]
            targets = build_targets(np.asarray(conditional.problem.rows.x), x)
        targets = attach_coordinates(targets, self.times)
        if self._lag is not None:  # The solver subtracts the fitted lag, and sorts the rows.
            changes = np.where(
                np.isnan(self._lag), 0.0, self._lag - np.asarray(conditional.problem.lag)
            )
            targets = targets._replace(x=targets.x - changes[targets.inputs[:, 0].astype(int)])  # type: ignore[index]
        return conditional.attach_row_terms(
            targets, self.covariates, self.points.outputs, self.derivative
        )

    def map_draws(
        self, task: Callable[[ConditionalProblem], PyTree], draw_indices: DrawIndices
    ) -> Iterator[PyTree[np.ndarray]]:
        """Apply ``task`` to the problem of each draw, and yield the results in batches."""
        return self.posterior.map_draws(task, self.build_conditional, draw_indices, "predicting")

    def compute_known_mean(self, conditional: ConditionalProblem) -> Any:
        """Return the part of the mean at the points that the solver does not marginalize."""
        mean: Any = to_host(conditional.new_mean) if self.has_mean else np.zeros(())
        if conditional.outputs is None or self.derivative:
            return mean
        return mean + to_host(conditional.outputs.level)[self.points.outputs]

    def get_noise(self, conditional: ConditionalProblem) -> Any:
        """Return the parameter ``noise``, at each point if it varies by output or in time."""
        noise, function = conditional.noise, conditional.noise_function
        if conditional.outputs:
            noise = to_host(conditional.outputs.noise)[self.points.outputs]
        return noise * to_host(function.compute_factors(self.times.values)) if function else noise

    def compute_noise_variance(self, conditional: ConditionalProblem) -> Any:
        """Return the variance of the Gaussian noise to add to the prediction, which may be 0."""
        if not self.include_noise or self.is_simulated:
            return 0.0
        return to_host(self.get_noise(conditional)) ** 2 + self.y_error**2

    def label_result(
        self, variables: dict[str, Any], leading_dimensions: list[str], **attrs: Any
    ) -> xr.Dataset:
        """Build a dataset from arrays whose last axis is over the points.

        A variable with fewer axes omits the first of the ``leading_dimensions``.
        """
        dimension, coordinates = build_coordinates(self.points.axis, slice(None))
        dataset, scale = self.posterior.dataset, "latent" if self.is_latent else "response"
        attrs |= {"t_name": dataset.names.t, "y_name": dataset.names.y, "scale": scale}
        attrs |= {"transform": dataset.transform} if dataset.transform else {}
        dimensions = [*leading_dimensions, dimension]
        if dataset.outputs and self.points.has_output_axis:
            dimensions.insert(-1, "output")
            coordinates["output"] = dataset.outputs.names
            variables = {
                name: values.reshape(*values.shape[:-1], -1, self._time_count)
                for name, values in variables.items()
            }
        if (inputs := self.times.inputs) and not self.points.has_output_axis:
            names = [x for x in inputs.names if x not in (*dimensions, *variables, "draw")]
            coordinates |= {name: (dimension, inputs.decode_column(name)) for name in names}
        arrays = {name: (dimensions[-values.ndim :], values) for name, values in variables.items()}
        attrs |= {"derivative": int(self.derivative), "include_noise": int(self.include_noise)}
        return build_dataset(arrays, coordinates, attrs)

    def _read_lag(self, lag: Any) -> np.ndarray | None:
        """Return the lag that replaces each output's fitted one, or NaN to keep that."""
        if lag is None:
            return None
        times = self.posterior.dataset.times
        if times.inputs is None or not self.posterior.model.has_lag:
            raise ValueError("The fit has no lag. Omit lag=, and shift t_new instead.")
        labels = times.inputs.output_labels
        values = np.array(list(read_lag_entries(lag, labels, times).values()), float)
        return np.where(np.isin(labels, list(map(str, lag))), values, np.nan)

    def _read_y_error(self, options: PredictionOptions, t_new: Any) -> Any:
        """Return ``y_error`` at each point. It defaults to that of the data's row there."""
        dataset = self.posterior.dataset
        has_error = np.broadcast_to(dataset.y_error > 0, dataset.y.shape)
        is_needed: Any = has_error.any()
        if dataset.outputs and self.points.outputs is not None:
            is_needed = np.isin(self.points.outputs, dataset.outputs.codes[has_error])
        if options.y_error is not None or not (self.include_noise and is_needed.any()):
            y_error = read_future_y_error(dataset, options.y_error, t_new, self.points.axis)
            return self.points.repeat_over_outputs(y_error)
        points = self.points
        if points.rows is None:
            points = points._replace(rows=(rows := points.find_rows(dataset)))
            # With several outputs, one that has no row at one of the data's times gets NaN.
            if not np.isin(self.times.values, dataset.times.values).all() or (
                not points.has_output_axis and (rows < 0).any()
            ):
                raise ValueError(
                    "The fit had y_error, so include_noise=True requires it at new times too. Give "
                    "y_error= with the new observations' standard deviations, or y_error=0 to add "
                    "only the fitted noise."
                )
        return np.where(is_needed, points.gather_rows(dataset.y_error), 0.0)

    def _read_size(self, options: PredictionOptions, t_new: Any) -> np.ndarray | None:
        """Return the exposure or trials at each point, or ``None`` if the result needs none."""
        likelihood, fitted_size = self.posterior.model.likelihood, self.posterior.dataset.size
        if likelihood is None:
            return None
        if (size := getattr(options, name := likelihood.size_name)) is not None:
            check_future_index(self.posterior.dataset, t_new, self.points.axis, **{name: size})
            return self.points.repeat_over_outputs(
                read_size(likelihood, size, np.ones(self._time_count, dtype=bool))
            )
        if not self.is_simulated or fitted_size is None:
            return None
        if self.points.rows is None:
            raise ValueError(
                f"The fit had {name}, so include_noise=True requires it at t_new too. Give {name}=."
            )
        return self.points.gather_rows(fitted_size)

    def _read_covariates(self, options: PredictionOptions, t_new: Any) -> np.ndarray | None:
        """Return the covariates at each point, or ``None`` if the fit has none."""
        dataset, covariates = self.posterior.dataset, options.covariates
        if (fitted := dataset.covariates) is None:
            return None
        if self.derivative or not options.needs_covariates:
            shape = self.point_count, len(fitted.names)
            return np.broadcast_to(self.posterior.model.covariate_center, shape)
        if covariates is None:
            if self.points.rows is not None:
                return self.points.gather_rows(fitted.values)
            raise ValueError(
                f"The fit has covariates ({', '.join(map(repr, fitted.names))}), so their values "
                "at t_new are required. Give covariates=, with one row for each time."
            )
        if isinstance(covariates, Covariates):  # The caller has read them already.
            return covariates.values
        values = read_future_covariates(dataset, covariates, t_new, self.points.axis)
        return self.points.repeat_over_outputs(values)


def iterate_queries(
    collection: SeriesCollection, t_new: Any, options: PredictionOptions, progress_label: str
) -> Iterator[PredictionQuery]:
    """Yield one query for each series, all at the same times."""
    shared_times, names = None, collection.names
    if names is not None and t_new is None:
        shared_times = get_distinct_times(collection.dataset, options.output)
    for posterior in collection.iterate_series(progress_label):
        points = PredictionPoints.from_arguments(
            posterior.dataset, t_new, options.coordinates, shared_times
        )
        query = PredictionQuery(posterior, points, options, t_new)
        if names is not None and (total := query.point_count * len(names)) > MAX_PREDICTION_POINTS:
            raise ValueError(
                f"Predicting all {len(names):,} series takes {total:,} points, and the limit is "
                f"{MAX_PREDICTION_POINTS:,}. Select one with series=, or give fewer times as t_new."
            )
        yield query


def _has_latent_scale(posterior: SeriesPosterior) -> bool:
    return has_link(posterior.model.likelihood) or posterior.dataset.transform is not None


def _check_options(options: PredictionOptions, posterior: SeriesPosterior) -> None:
    """Raise ``ValueError`` if the options conflict with each other or with the fitted model."""
    likelihood, terms = posterior.model.likelihood, posterior.kernel.get_summands()
    if options.include_noise:
        posterior.dataset.require_observations("include_noise")
    if options.component is not None and options.component not in terms:
        raise ValueError(
            f"component is {options.component!r}, but the kernel's terms are "
            f"{', '.join(map(repr, terms))}. Draws of the mean and coefficients are in idata."
        )
    if options.scale not in ("response", "latent", None):
        raise ValueError(f'scale is {options.scale!r}. Give "response" or "latent".')
    if options.include_noise and options.derivative:
        raise ValueError(
            "include_noise=True conflicts with derivative=1, since white noise is not "
            "differentiable. Omit one of them."
        )
    size_name = "y_error" if likelihood is None or likelihood.has_noise else likelihood.size_name
    if options.derivative and options.scale == "response" and _has_latent_scale(posterior):
        raise ValueError(
            'derivative=1 differentiates the latent function, so omit scale="response". For the '
            "derivative of the rate or the probability, use "
            'posterior.sample(t_new).differentiate("time").'
        )
    if options.include_noise and options.scale == "latent" and has_link(likelihood):
        raise ValueError(
            "include_noise=True predicts observations, which are not on the latent scale. Omit "
            'scale="latent".'
        )
    if posterior.dataset.transform and options.y_error is not None and np.any(options.y_error):
        raise ValueError("y_error is on the scale of y, but the fit is of log y. Omit y_error=.")
    for name in ("y_error", "exposure", "trials"):
        if getattr(options, name) is None:
            continue
        if name != size_name or (name == "trials" and posterior.dataset.size is None):
            raise ValueError(f"The fit's likelihood has no {name}. Omit {name}=.")
        if options.include_noise:
            continue
        if likelihood is None or not likelihood.mean_scales_with_size:
            raise ValueError(f"{name} applies only to new observations. Add include_noise=True.")
        if options.scale == "latent" or options.derivative:
            raise ValueError(
                f"{name} gives expected counts, which are not on the latent scale. Omit {name}, or "
                'omit scale="latent" and derivative.'
            )
    if options.covariates is not None and posterior.dataset.covariates is None:
        raise ValueError("The fit has no covariates. Omit covariates=, or give it to sb.fit too.")


def build_coordinates(times: Times, rows: slice | np.ndarray) -> tuple[str, dict[str, Any]]:
    """Return the name of the xarray dimension over ``rows``, and its coordinate."""
    if times.values.ndim > 1:
        return "row", {"row": np.arange(len(times.values))[rows]}
    labels = times.values if times.dates is None else times.dates.rename("time")
    return "time", {"time": labels[rows]}
