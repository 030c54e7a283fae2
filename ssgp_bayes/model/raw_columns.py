"""The columns that ``fit`` is given, and their conversion to a validated ``Dataset``."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ssgp_bayes.data.arrays import (
    check_observations,
    check_same_index,
    get_index,
    is_default_index,
    is_traced,
    to_column,
)
from ssgp_bayes.data.covariates import (
    ColumnEncoding,
    CovariateName,
    format_covariate_label,
    infer_encodings,
    read_covariates,
    read_named_columns,
)
from ssgp_bayes.data.inputs import read_input_columns, read_inputs
from ssgp_bayes.data.labels import Labels, read_labels
from ssgp_bayes.data.times import read_times, stack_astropy_scalars
from ssgp_bayes.data.units import convert_unit, get_unit
from ssgp_bayes.distributions.coordinates import NO_COORDINATES, Coordinates, attach_intervals
from ssgp_bayes.distributions.validation import read_y_error
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import AxisLabels, Dataset, read_size
from ssgp_bayes.model.outputs import MAX_OUTPUT_COUNT


class RawColumns(NamedTuple):
    """The data arguments of ``fit``, with their lengths checked but not yet their values.

    Independent series are split before ``to_dataset``, so that an invalid value fails only one.
    """

    t: Any
    y: Any
    y_error: Any
    mean: Any
    """The mean if it has one value per row, and otherwise ``None``."""
    size: Any
    covariates: dict[CovariateName, Any] | None
    outputs: Labels | None
    labels: Labels | None
    names: AxisLabels
    likelihood: Likelihood | None
    encodings: tuple[ColumnEncoding, ...] = ()
    """The covariates' encodings. They come from all the rows, so every series has equal columns."""
    is_indexed_by_time: bool = False
    input_names: tuple[str, ...] = ()
    """The columns that the model reads, from ``inputs`` or from the outputs."""
    inputs: dict[str, Any] | None = None
    integration_time: Any = None

    @classmethod
    def from_arguments(
        cls,
        t: Any,
        y: Any,
        y_error: Any,
        mean: Any,
        covariates: Any,
        likelihood: Likelihood | None,
        series: Any,
        output: Any,
        coordinates: Coordinates = NO_COORDINATES,
        input_names: tuple[str, ...] = (),
    ) -> RawColumns:
        """Read the labels, and check that the columns have the same length and index."""
        t = stack_astropy_scalars(t)
        table = None if covariates is None else read_named_columns(covariates)
        size, mean = likelihood and likelihood.size, mean if np.ndim(mean) else None
        columns = {"t": t, "y": y, "y_error": y_error, "mean": mean}
        columns |= {likelihood.size_name: size} if likelihood else {}
        columns |= {format_covariate_label(name): column for name, column in (table or {}).items()}
        columns |= {k: x for k, x in coordinates.get_columns().items() if k != "output"}
        if is_traced(columns):
            raise TypeError(
                "t, y or another column is traced, but fit needs their values. "
                "Under jit or vmap, use sb.gp_factor in your own NumPyro model."
            )
        check_same_index(**columns, series=series, output=output)
        row_count = (*np.shape(t), 1)[0]
        labels = None if series is None else read_labels(series, "series", row_count)
        outputs = None if output is None else read_labels(output, "output", row_count)
        if outputs and len(outputs.names) > MAX_OUTPUT_COUNT:
            raise ValueError(
                f"output has {len(outputs.names):,} labels, and the limit is {MAX_OUTPUT_COUNT}. "
                "If each has a function of its own, give them as series."
            )
        for name, column in columns.items() if labels else []:
            if np.shape(column)[:1] != (row_count,) and (np.ndim(column) or name == "y"):
                to_column(
                    column, name, row_count
                )  # Raises, since the column cannot be split by series.
        result = cls(
            t,
            y,
            y_error,
            mean,
            size,
            table,
            outputs,
            labels,
            AxisLabels.from_columns(t, y),
            likelihood,
        )
        return result._replace(
            input_names=input_names,
            inputs=None if coordinates.inputs is None else read_input_columns(coordinates.inputs),
            integration_time=coordinates.integration_time,
            encodings=infer_encodings(table or {}),
            is_indexed_by_time=any(_is_indexed_by(x, t) for x in (table or {}).values()),
        )

    def take(self, rows: Int[np.ndarray, " rows"]) -> RawColumns:
        """Select ``rows``. All output labels are kept, and the labels of empty series dropped."""

        def take_column(column: Any) -> Any:
            if not np.ndim(column):
                return column
            if hasattr(type(column), "to_pylist"):  # pyarrow takes no array as a subscript.
                return column.take(rows)
            is_plain = isinstance(column, list | tuple | range)
            return (np.asarray(column) if is_plain else getattr(column, "iloc", column))[rows]

        if labels := self.labels:
            kept, codes = np.unique(labels.codes[rows], return_inverse=True)
            labels = Labels(codes, labels.names[kept])
        return self._replace(
            **{
                name: take_column(getattr(self, name))
                for name in ("t", "y", "y_error", "mean", "size", "integration_time")
            },
            covariates=self.covariates and {k: take_column(x) for k, x in self.covariates.items()},
            inputs=self.inputs and {k: take_column(x) for k, x in self.inputs.items()},
            outputs=self.outputs and self.outputs.take(rows),
            labels=labels,
        )

    def to_dataset(self) -> Dataset:
        """Validate the values, and convert the columns to arrays."""
        times, likelihood = read_times(self.t), self.likelihood
        y = np.asarray(to_column(self.y, "y", len(times.values)))
        check_observations(y)
        times = times._replace(
            inputs=read_inputs(self.inputs, self.input_names, self.outputs, len(y))
        )
        times = attach_intervals(times, self.integration_time, self.labels, self.outputs)
        y_unit = get_unit(self.y)
        y_error = read_y_error(convert_unit(self.y_error, "y_error", y_unit, "y"), len(y))
        dataset = Dataset(
            times,
            y,
            np.asarray(y_error),
            self.names,
            outputs=self.outputs,
            labels=self.labels,
            y_unit=y_unit,
            is_indexed_by_time=self.is_indexed_by_time,
        )
        if self.covariates is not None:
            table = read_covariates(self.covariates, len(y), self.encodings)
            dataset = dataset._replace(covariates=table)
            table.require_finite(dataset.observed, "Fill it in, or set y to NaN there.")
        if likelihood is not None:
            if self.size is not None:
                dataset = dataset._replace(size=read_size(likelihood, self.size, dataset.observed))
            likelihood.check_observations(y, np.ones(()) if dataset.size is None else dataset.size)
        return dataset


def _is_indexed_by(column: Any, t: Any) -> bool:
    """Return whether ``column`` has an index whose numbers are the times ``t``."""
    index = get_index(column)
    if index is None or is_default_index(index) or index.dtype.kind not in "iuf":
        return False
    return np.array_equal(index, np.asarray(t))
