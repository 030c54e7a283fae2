"""Read the arguments ``inputs``, ``output``, ``lag`` and ``integration_time``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ssgp_bayes.data.arrays import FloatArray, check_same_index, is_traced
from ssgp_bayes.data.durations import Duration
from ssgp_bayes.data.inputs import OUTPUT_COLUMN, Inputs, read_input_columns, read_inputs
from ssgp_bayes.data.intervals import read_integration_times, with_intervals
from ssgp_bayes.data.labels import Labels, format_entry_site, read_labels
from ssgp_bayes.data.times import Times
from ssgp_bayes.distributions.sampling import sample_if_prior
from ssgp_bayes.kernels.base import Kernel, list_input_columns, require_kernel
from ssgp_bayes.kernels.parameters import LAG, Parameter, read_parameter, to_numeric_value


class Coordinates(NamedTuple):
    """The arguments that, with its time, determine what each row of a process observes."""

    inputs: Any = None
    output: Any = None
    lag: Mapping[Any, Parameter] | None = None
    integration_time: Any = None

    @property
    def is_empty(self) -> bool:
        return all(argument is None for argument in self)

    def get_columns(self) -> dict[str, Any]:
        """Return the per-row arguments by name, for comparing their pandas indexes."""
        table = {} if self.inputs is None else read_input_columns(self.inputs)
        columns = {f"inputs[{name!r}]": column for name, column in table.items()}
        return columns | {"output": self.output, "integration_time": self.integration_time}

    def attach(self, kernel: Kernel, times: Times, series: Any = None) -> Times:
        """Return ``times`` with the inputs that ``kernel`` reads, and with the intervals."""
        names = list_input_columns(require_kernel(kernel), has_lag=self.lag is not None)
        if self.is_empty and not names:
            return times
        if self.output is not None and OUTPUT_COLUMN not in names:
            raise ValueError(
                "output was given, but nothing reads it. Use multi_output_kernel or lag."
            )
        row_count = len(times.values)
        outputs = None if self.output is None else read_labels(self.output, "output", row_count)
        labels = None if series is None else read_labels(series, "series", row_count)
        times = times._replace(inputs=read_inputs(self.inputs, names, outputs, row_count))
        return attach_intervals(times, self.integration_time, labels, outputs)

    def attach_to_new_times(self, times: Times, fitted: Inputs | None) -> Times:
        """Return the new ``times``, with the columns and the codes of the data's ``fitted``."""
        check_same_index(**self.get_columns())
        row_count, outputs = len(times.values), None
        if fitted and fitted.output_labels and self.output is not None:
            import pandas as pd

            known = Labels(np.zeros(0, int), pd.Index(fitted.output_labels, name="output"))
            labels = read_labels(
                self.output if np.ndim(self.output) else [self.output] * row_count,
                "output",
                row_count,
            )
            codes = np.array([known.get_code(str(label)) for label in labels.names])
            outputs = known._replace(codes=codes[labels.codes])
        inputs = read_inputs(
            self.inputs, fitted.names if fitted else (), outputs, row_count, fitted
        )
        return attach_intervals(times._replace(inputs=inputs), self.integration_time, None, outputs)

    def sample_lag(self) -> Coordinates:
        """Replace each prior in ``lag`` with a draw, at a site such as ``lag[g]``."""
        if not isinstance(self.lag, Mapping):
            return self
        return self._replace(
            lag={k: sample_if_prior(format_entry_site("lag", k), x) for k, x in self.lag.items()}
        )

    def read_lag(self, times: Times) -> FloatArray | None:
        """Return the lag of each output of the result of ``attach``."""
        if self.lag is None:
            return None
        assert times.inputs is not None
        entries = read_lag_entries(self.lag, times.inputs.output_labels, times)
        values = [to_numeric_value(x, LAG, site, default=0.0) for site, x in entries.items()]
        return (jnp if is_traced(values) else np).stack(values)


NO_COORDINATES = Coordinates()


def attach_intervals(
    times: Times, integration_time: Any, series: Labels | None, outputs: Labels | None
) -> Times:
    widths = None if integration_time is None else read_integration_times(integration_time, times)
    return with_intervals(times, widths, series, outputs)


def read_lag_entries(lag: Any, labels: tuple[str, ...], times: Times) -> dict[str, Parameter]:
    """Return the number or the prior of each output's lag by site, in the unit of ``times``."""
    if not (isinstance(lag, Mapping) and labels and times.values.ndim == 1):
        raise TypeError(
            "lag needs one-dimensional times and output=, and is a dict by the outputs' labels."
        )
    entries = dict.fromkeys((format_entry_site("lag", label) for label in labels), 0.0)
    for label, value in lag.items():
        if (site := format_entry_site("lag", label)) not in entries:
            raise ValueError(f"lag has the key {label!r}, but the labels of output are {labels}.")
        value = read_parameter(value, LAG, site)
        entries[site] = (
            times.convert_duration(value, site) if isinstance(value, Duration) else value
        )
    return entries
