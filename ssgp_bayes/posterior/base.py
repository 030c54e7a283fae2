"""The fields of a ``Posterior``, which its groups of methods share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate

from ssgp_bayes.data.isolation import isolate_global_state
from ssgp_bayes.data.labels import count_longest_series_rows
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.model.plan import Plan
from ssgp_bayes.posterior.fit_state import FitState
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.solvers.selection import select_device

if TYPE_CHECKING:
    from collections.abc import Callable

    import xarray as xr

    from ssgp_bayes.posterior.series_posterior import SeriesPosterior


def isolate_on_device[Owner: PosteriorBase, **Parameters, Result](
    method: Callable[Concatenate[Owner, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Wrap ``method`` to run under ``isolate_global_state`` and the fit's ``select_device``."""

    @wraps(method)
    def run_on_device(
        self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        dataset, solver = self.fit_state.dataset, self.fit_state.selection.solver
        with select_device(solver.name, count_longest_series_rows(dataset.labels, len(dataset.y))):
            return method(self, *args, **kwargs)

    return isolate_global_state(run_on_device)


@dataclass(frozen=True, repr=False, eq=False)
class PosteriorBase:
    groups: xr.DataTree
    """The groups of ``idata``, without computing its ``log_likelihood``."""
    kernel: Kernel | None
    """The fitted kernel, at the medians of the highest-weight mode (the population's, under partial
    pooling). It is ``None`` if a saved file could not store it, and for independently fitted
    series, where ``select`` gives each series' kernel."""
    plan: Plan
    """A printable report of the fixed values, the priors, and the solver and why it was chosen."""
    fit_state: FitState

    @cached_property
    def collection(self) -> SeriesCollection:
        """The posterior of each series, which the prediction and diagnostic methods evaluate."""
        return SeriesCollection.from_state(
            self.fit_state, self.kernel, self.groups["posterior"].to_dataset()
        )

    def _select_one_series(self, series: Any) -> SeriesPosterior:
        collection = self._select_series(series)
        if collection.names is not None:
            raise ValueError("The fit has several series. Select one with series=.")
        return collection.members[0]

    def _select_series(self, series: Any) -> SeriesCollection:
        return self.collection.select_series(series, self.plan.failed)
