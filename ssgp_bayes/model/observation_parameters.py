"""Read the noise, amplitude and mean of a fit, each of which may differ between labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ssgp_bayes.data.labels import format_entry_site
from ssgp_bayes.distributions.coordinates import read_lag_entries
from ssgp_bayes.distributions.validation import check_observed_rows, read_mean, read_noise
from ssgp_bayes.kernels.parameters import MEAN, NOISE, Parameter, Role, is_prior, read_parameter
from ssgp_bayes.model import default_priors
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.outputs import AMPLITUDE
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.model.statistics import DataScales, DataStatistics
from ssgp_bayes.solvers.problem import Rows


class ObservationParameters:
    """The noise, amplitude and constant mean of a model that is being resolved.

    Each is a list with one entry for each output. Without outputs it has one entry for each
    series if it was given as a dict, and otherwise a single entry. An omitted entry is ``None``.

    Attributes:
        noise: The noise standard deviations. ``apply_default_priors`` fills omitted entries.
        amplitude: The amplitudes, which are filled likewise. The list is empty without outputs.
        mean: The constant means as they were given. With outputs, they add to a mean that varies
            by row. Without outputs, such a mean leaves the list empty.
        lag: The lag of each output by site. It is empty if the model has no lag.
        default_sites: The sites that ``apply_default_priors`` gave a default prior.
    """

    def __init__(
        self, spec: ModelSpec, dataset: Dataset, row_mean: Any, has_noise: bool, has_loadings: bool
    ) -> None:
        """``row_mean`` has the values of a mean that varies by row, or is ``None``."""
        self._spec, self._dataset, self._row_mean = spec, dataset, row_mean
        self._labels = dataset.outputs or dataset.labels
        for path in ("noise", "mean"):
            if spec.has_dict(path) and self._labels is None:
                raise TypeError(
                    f"{path} is a dict, but there are no labels. Give series or output."
                )
        self.noise = (
            self._read_entries("noise", NOISE) if has_noise else self._repeat_per_output(0.0)
        )
        has_constant_mean = row_mean is None or dataset.outputs is not None
        self.mean = self._read_entries("mean", MEAN) if has_constant_mean else []
        self.amplitude = self._read_amplitude() if dataset.outputs else []
        if has_loadings:
            self.amplitude = [1.0 if entry is None else entry for entry in self.amplitude]
        self.lag = {} if spec.lag is None else self._read_lag()
        self.default_sites: set[str] = set()
        self._means_by_series: list[list[Parameter]] = []

    @property
    def listed_sites(self) -> tuple[str, ...]:
        """The sites that were given as a dict by series."""
        lists = {} if self._dataset.outputs else {"noise": self.noise, "mean": self.mean}
        return tuple(site for site, entries in lists.items() if len(entries) > 1)

    @property
    def has_zero_noise(self) -> np.ndarray:
        """Whether each row's noise is fixed at 0."""
        return self._dataset.expand_to_rows([not is_prior(x) and x == 0 for x in self.noise])

    def check_rows(self, has_noise: bool) -> None:
        """Raise if an observed row has a NaN mean or error, or repeats a time with no noise."""
        dataset = self._dataset
        x = dataset.times.values
        x = np.column_stack([x, dataset.labels.codes]) if dataset.labels else x
        errors = dataset.y_error + (~self.has_zero_noise | (not has_noise))
        mean = np.asarray(0.0 if self._row_mean is None else self._row_mean)
        is_noisy = self._labels is None and errors.all()
        check_observed_rows(
            Rows(x, mean, errors, **dataset.times.get_coordinates()),
            float(is_noisy),
            dataset.observed,
        )

    def apply_default_priors(
        self, statistics: DataStatistics, function_levels: np.ndarray | None = None
    ) -> None:
        """Give each omitted entry its default prior.

        ``function_levels`` has the mean function's average for each series, output and prior draw,
        if that function could not be subtracted from the data for ``statistics``.
        """
        labels = self._dataset.output_labels

        def apply_default(path: str, index: int, entry: Parameter, default: Parameter) -> Parameter:
            if entry is not None:
                return entry
            self.default_sites.add(format_entry_site(path, labels[index]) if labels else path)
            return default

        noise_priors = list(map(default_priors.make_noise_prior, statistics.outputs))
        self.noise = [
            apply_default("noise", i, entry, noise_priors[i if labels else 0])
            for i, entry in enumerate(self.noise)
        ]
        self.amplitude = [
            apply_default("amplitude", i, x, default_priors.make_amplitude_prior(gain))
            for i, (x, gain) in enumerate(zip(self.amplitude, statistics.gains, strict=False))
        ]
        self.default_sites |= {site for site, entry in self.lag.items() if entry is None}
        lag_prior = default_priors.make_lag_prior(statistics.overall)
        self.lag = {site: lag_prior if entry is None else entry for site, entry in self.lag.items()}
        is_listed = "mean" in self.listed_sites
        for series_index, cells in enumerate(statistics.cells):
            if function_levels is not None:
                cells = list(
                    map(_subtract_level, cells, function_levels[series_index], strict=True)
                )
            entries = [self.mean[series_index]] if is_listed else self.mean
            self._means_by_series.append(
                [
                    apply_default("mean", i, entry, default_priors.make_mean_prior(cells[i]))
                    for i, entry in enumerate(entries)
                ]
            )

    def get_shared_values(self) -> dict[str, Parameter]:
        """Return the noise, amplitudes and lags by site. A listed noise is the first series'."""
        return (
            self._key_by_site("noise", self.noise)
            | self._key_by_site("amplitude", self.amplitude)
            | self.lag
        )

    def get_series_values(self) -> tuple[dict[str, Parameter], ...]:
        """Return each series' constant means by site, and its noise if that is listed."""
        has_listed_noise = "noise" in self.listed_sites
        return tuple(
            ({"noise": self.noise[i]} if has_listed_noise else {})
            | self._key_by_site("mean", means)
            for i, means in enumerate(self._means_by_series)
        )

    def _key_by_site(self, path: str, entries: list[Parameter]) -> dict[str, Parameter]:
        sites = [format_entry_site(path, label) for label in self._dataset.output_labels]
        return dict(zip(sites or [path], entries, strict=False))

    def _repeat_per_output(self, value: Parameter) -> list[Parameter]:
        return [value] * max(1, len(self._dataset.output_labels))

    def _read_entries(self, path: str, role: Role) -> list[Parameter]:
        spec = self._spec
        if not spec.has_dict(path):
            value = spec.priors.get(path, getattr(spec, path))
            if role == MEAN and value is not None and not is_prior(value):
                value = read_mean(value, self._dataset.times)
            return self._repeat_per_output(
                read_noise(value) if role == NOISE else read_parameter(value, role, path)
            )
        assert self._labels is not None
        return [
            read_parameter(entry, role, format_entry_site(path, label))
            for label, entry in zip(
                self._labels.names, spec.get_entries(path, self._labels), strict=True
            )
        ]

    def _read_lag(self) -> dict[str, Parameter]:
        dataset, given = self._dataset, (self._spec.lag, self._spec.priors.get("lag", {}))
        lag = given[0] | given[1] if all(isinstance(x, Mapping) for x in given) else None  # type: ignore[operator]
        return read_lag_entries(lag, dataset.output_labels, dataset.times)

    def _read_amplitude(self) -> list[Parameter]:
        assert self._labels is not None
        first = self._labels.names.tolist()[0]
        for given in (self._spec.amplitude, self._spec.priors.get("amplitude")):
            if isinstance(given, Mapping) and (is_prior(x := given.get(first, 1)) or x != 1):
                raise ValueError(
                    f"amplitude is given for {first!r}, but that is the first output, whose "
                    "amplitude is 1. The kernel's variance sets its scale."
                )
        return [1.0, *self._read_entries("amplitude", AMPLITUDE)[1:]]


def _subtract_level(scales: DataScales, levels: np.ndarray) -> DataScales:
    """Return the scales of the data minus an uncertain level, given draws of that level."""
    low, median, high = map(float, np.nanquantile(levels, [0.05, 0.5, 0.95]))
    spread = math.hypot(scales.spread, (high - low) / 3.29)
    return scales._replace(center=scales.center - median, spread=spread)
