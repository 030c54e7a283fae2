"""Read observations that arrive after a fit, and append them to the fit's dataset."""

from typing import Any, NamedTuple

import numpy as np

from ssgp_bayes.data.arrays import check_same_index, raise_if_any_row, to_column
from ssgp_bayes.data.covariates import (
    format_covariate_label,
    read_covariates,
    select_covariate_columns,
)
from ssgp_bayes.data.inputs import read_inputs
from ssgp_bayes.data.intervals import with_intervals
from ssgp_bayes.data.labels import Labels, read_labels
from ssgp_bayes.data.times import read_times
from ssgp_bayes.data.units import convert_unit
from ssgp_bayes.distributions.coordinates import Coordinates, attach_intervals
from ssgp_bayes.distributions.targets import check_new_times
from ssgp_bayes.distributions.validation import read_y_error
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import Dataset, read_size


class NewRows(NamedTuple):
    """The per-row arguments of ``Posterior.update`` and ``Posterior.estimate_effect``."""

    t: Any
    y: Any
    y_error: Any
    covariates: Any
    exposure: Any
    trials: Any
    series: Any
    output: Any
    inputs: Any
    integration_time: Any

    def to_dataset(self, fitted: Dataset, likelihood: Likelihood | None) -> Dataset:
        """Validate the rows, and return them on the axes and in the units of ``fitted``.

        The labels are those of ``fitted``, followed by any new series.
        """
        times = check_new_times(read_times(self.t, "t", like=fitted.times), fitted.times)
        row_count, columns = len(times.values), self._read_covariate_columns(fitted)
        covariate_columns = {format_covariate_label(name): x for name, x in columns.items()}
        check_same_index(
            **self._replace(covariates=None, inputs=None)._asdict()
            | Coordinates(self.inputs, self.output, None, self.integration_time).get_columns(),
            **covariate_columns,
        )
        y = convert_unit(self.y, "y", fitted.y_unit, "the fit's y")
        y = np.asarray(to_column(y if np.ndim(y) else [y], "y", row_count))
        raise_if_any_row(np.isinf(y), "y is infinite", "Use NaN to mark a missing value.")
        dataset = fitted._replace(
            times=times,
            y=y,
            y_error=self._read_y_error(fitted, likelihood, ~np.isnan(y)),
            size=self._read_size(fitted, likelihood, ~np.isnan(y)),
            labels=_read_new_labels(self.series, "series", fitted.labels, row_count),
            outputs=_read_new_labels(self.output, "output", fitted.outputs, row_count),
        )
        if fitted.outputs and dataset.outputs:
            fitted.outputs.get_code(dataset.outputs.names[-1])  # It raises for a new output.
        known = fitted.times.inputs
        inputs = read_inputs(
            self.inputs, known.names if known else (), dataset.outputs, row_count, known
        )
        if fitted.times.intervals is not None:
            require_as_fitted("integration_time", self.integration_time, True)
        times = attach_intervals(
            times._replace(inputs=inputs), self.integration_time, dataset.labels, dataset.outputs
        )
        dataset = dataset._replace(times=times)
        if fitted.covariates:
            table = read_covariates(columns, row_count, fitted.covariates.encodings)
            table.require_finite(dataset.observed, "Fill it in, or set y to NaN there.")
            dataset = dataset._replace(covariates=table)
        if likelihood is not None:
            likelihood.check_observations(y, np.ones(()) if dataset.size is None else dataset.size)
        _check_repeated_rows(fitted, dataset)
        return dataset

    def _read_covariate_columns(self, fitted: Dataset) -> dict[Any, Any]:
        require_as_fitted("covariates", self.covariates, fitted.covariates is not None)
        if (table := fitted.covariates) is None:
            return {}
        names = tuple(encoding.name for encoding in table.encodings) or table.names
        return select_covariate_columns(self.covariates, names)

    def _read_y_error(
        self, fitted: Dataset, likelihood: Likelihood | None, observed: np.ndarray
    ) -> np.ndarray:
        if self.y_error is None and not fitted.y_error.ndim:
            return fitted.y_error
        require_as_fitted("y_error", self.y_error, likelihood is None or likelihood.has_noise)
        y_error = convert_unit(self.y_error, "y_error", fitted.y_unit, "y")
        values = np.asarray(read_y_error(y_error, len(observed)))
        remedy = "Give a number there, or set y to NaN."
        raise_if_any_row(np.isnan(values) & observed, "y_error is NaN", remedy)
        return values

    def _read_size(
        self, fitted: Dataset, likelihood: Likelihood | None, observed: np.ndarray
    ) -> np.ndarray | None:
        size = None
        for name, value in {"exposure": self.exposure, "trials": self.trials}.items():
            is_fitted = likelihood and fitted.size is not None and likelihood.size_name == name
            if value is None and is_fitted and not np.ndim(np.asarray(fitted.size)):
                return fitted.size
            require_as_fitted(name, value, bool(is_fitted))
            size = read_size(likelihood, value, observed) if likelihood and is_fitted else size
        return size


def require_as_fitted(name: str, value: Any, is_fitted: bool) -> None:
    """Raise ``ValueError`` unless the argument ``name`` is given exactly if the fit had it."""
    if value is None and is_fitted:
        raise ValueError(f"The fit had {name}, so the new rows need it too. Give {name}=.")
    if value is not None and not is_fitted:
        raise ValueError(f"The fit had no per-row {name}. Omit {name}=.")


def append_rows(old: Dataset, new: Dataset) -> Dataset:
    """Concatenate two datasets, of which ``new`` is a result of ``NewRows.to_dataset``."""

    def concatenate(first: Any, second: Any) -> Any:
        if first is None or (not first.ndim and np.array_equal(first, second)):
            return first
        return np.concatenate(
            [np.broadcast_to(first, old.y.shape), np.broadcast_to(second, new.y.shape)]
        )

    def concatenate_labels(first: Labels | None, second: Labels | None) -> Labels | None:
        return first and second and Labels(concatenate(first.codes, second.codes), second.names)

    dates, covariates = old.times.dates, old.covariates
    if dates is not None and (new_dates := new.times.dates) is not None:
        zone = getattr(dates, "tz", None)
        dates = dates.append(new_dates.tz_convert(zone) if zone else new_dates)
    if covariates and new.covariates:
        covariates = covariates._replace(
            values=np.vstack([covariates.values, new.covariates.values])
        )
    values = np.concatenate([old.times.values, new.times.values])
    inputs = new.times.inputs
    if inputs and old.times.inputs:
        inputs = inputs._replace(values=np.vstack([old.times.inputs.values, inputs.values]))
    labels, outputs = (
        concatenate_labels(old.labels, new.labels),
        concatenate_labels(old.outputs, new.outputs),
    )
    times = old.times._replace(values=values, dates=dates, inputs=inputs)
    return old._replace(
        times=with_intervals(times, np.append(old.times.widths, new.times.widths), labels, outputs),
        y=concatenate(old.y, new.y),
        y_error=concatenate(old.y_error, new.y_error),
        size=concatenate(old.size, new.size),
        covariates=covariates,
        labels=labels,
        outputs=outputs,
    )


def _read_new_labels(value: Any, name: str, fitted: Labels | None, row_count: int) -> Labels | None:
    """Read one label for each row, or a single one for all, and code them after ``fitted``."""
    require_as_fitted(name, value, fitted is not None)
    if fitted is None:
        return None
    is_single = isinstance(value, tuple) or not np.ndim(value)
    labels = read_labels([value] * row_count if is_single else value, name, row_count)
    # Reading the union checks that the old and the new labels have one type.
    union = read_labels([*fitted.names, *labels.names], name, len(fitted.names) + len(labels.names))
    return Labels(union.codes[len(fitted.names) :][labels.codes], union.names)


def _check_repeated_rows(fitted: Dataset, new: Dataset) -> None:
    """Raise if a new row equals an old one, unless the old rows at those times repeat a time."""

    def build_keys(dataset: Dataset, rows: Any) -> np.ndarray:
        codes = [x.codes[rows] for x in (dataset.labels, dataset.outputs) if x]
        codes += [dataset.times.inputs.values[rows]] if dataset.times.inputs else []
        return np.column_stack([dataset.times.values[rows], *codes, dataset.y[rows]])

    old_times, new_times = (x.times.values.reshape(len(x.y), -1)[:, 0] for x in (fitted, new))
    old_keys = build_keys(fitted, np.isin(old_times, new_times) & fitted.observed)
    if len(np.unique(old_keys[:, :-1], axis=0)) < len(old_keys):
        return  # These data have replicates, so an equal row may be another one.
    known = set(map(tuple, old_keys.tolist()))
    raise_if_any_row(
        np.array([tuple(key) in known for key in build_keys(new, slice(None)).tolist()]),
        "t and y repeat an observation of the fit",
        "Give only the rows that the fit has not seen.",
    )
