"""The posteriors of all the series in a fit, and the concatenation of their results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ssgp_bayes.data.labels import normalize_label
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.posterior.fit_state import FitState, SeriesFitState, UnavailableModel
from ssgp_bayes.posterior.groups import unlabel_draws
from ssgp_bayes.posterior.series_posterior import SeriesPosterior

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class SeriesCollection(NamedTuple):
    """One ``SeriesPosterior`` for each series. A fit without ``series`` has a single member.

    Attributes:
        members: The posterior of each series.
        dataset: The rows of all the series, with no transform.
        are_independent: Whether the series were fitted with ``pooling="none"``.
    """

    members: list[SeriesPosterior]
    dataset: Dataset
    are_independent: bool = False

    @classmethod
    def from_state(cls, state: FitState, kernel: Any, draws: xr.Dataset) -> SeriesCollection:
        """Divide ``draws`` among the series. ``kernel`` is used if there is only one."""
        arrays = {str(name): (x.dims, x.values) for name, x in draws.data_vars.items()}
        fits = state.members or (SeriesFitState(kernel, state.selection, state.model),)
        members = []
        for index, dataset in enumerate(state.split_dataset(state.dataset)):
            fit = fits[index]
            if isinstance(fit.model, UnavailableModel):
                raise ValueError(fit.model.remedy)
            sites = unlabel_draws(arrays, index, dataset.output_labels, fit.model.fixed)
            members.append(
                SeriesPosterior(
                    dataset.with_transform(fit.model.transform),
                    fit.kernel,
                    fit.selection,
                    fit.model,
                    sites,
                    state.shape,
                    state.progress,
                    series_index=index,
                    series_count=len(fits),
                    checkpoint=state.population and state.population.get_checkpoint(index),
                )
            )
        return cls(members, state.dataset, state.has_independent_series)

    @property
    def names(self) -> pd.Index | None:
        """The series' labels, or ``None`` for a fit without ``series``."""
        return self.dataset.labels.names if self.dataset.labels else None

    def select_series(self, label: Any, failed: Mapping[str, str]) -> SeriesCollection:
        """Return the collection of the series ``label``, or of every series if that is ``None``."""
        if label is None:
            return self
        member = self.members[get_series_index(self.dataset, label, failed)]
        return SeriesCollection([member.as_single_series()], member.dataset.with_transform(None))

    def iterate_series(self, label: str) -> Iterable[SeriesPosterior]:
        """Iterate over the members, with a progress bar named ``label`` if there are several."""
        is_shown = self.names is not None and self.members[0].progress
        return tqdm(self.members, label, delay=3, disable=not is_shown, leave=False, unit=" series")

    def get_observed_indices(self) -> list[np.ndarray]:
        """Return the indices of each series' observed rows among all the observed rows."""
        observed, labels = self.dataset.observed, self.dataset.labels
        indices = np.cumsum(observed) - 1
        if labels is None:
            return [indices[observed]]
        return [indices[rows] for rows in labels.group_rows(np.flatnonzero(observed))]

    def concatenate_rows(self, results: Iterable[np.ndarray]) -> np.ndarray:
        """Concatenate along the last axis, which is over observed rows, in the caller's order."""
        if self.names is None:
            return next(iter(results))
        order = np.argsort(np.concatenate(self.get_observed_indices()))
        return np.concatenate(list(results), -1)[..., order]

    def stack_series[Labeled: (xr.Dataset, xr.DataArray)](
        self, results: Sequence[Labeled]
    ) -> Labeled:
        """Stack one result for each series along a new dimension, ``series``."""
        import xarray as xr

        if self.names is None:
            return results[0]
        # The times are equal in every result, and cannot be aligned because they may repeat.
        stacked = xr.concat(
            results, self.names, join="override", coords="minimal", compat="override"
        )
        if "draws" in stacked.attrs:
            stacked.attrs["draws"] = min(result.attrs["draws"] for result in results)
        return stacked.transpose("draw", ..., missing_dims="ignore")


def get_series_index(dataset: Dataset, label: Any, failed: Mapping[str, str]) -> int:
    """Return the index of the series ``label``. ``failed`` has the errors of omitted series."""
    if dataset.labels is None:
        raise ValueError(f"series is {label!r}, but the fit has only one. Leave it out.")
    if (key := str(normalize_label(label))) in failed:
        raise ValueError(f"Series {label!r} could not be fitted: {failed[key]}")
    return dataset.labels.get_code(label)
