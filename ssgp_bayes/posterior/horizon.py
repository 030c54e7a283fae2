"""Convert the argument ``horizon`` to the times of a forecast."""

from typing import Any

from ssgp_bayes.data.frequency import list_future_times
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.system_prediction import list_steps


def resolve_new_times(collection: SeriesCollection, t_new: Any, horizon: Any, output: Any) -> Any:
    """Return ``t_new``, or the times within ``horizon`` of the last row of any of the series."""
    check_new_times_or_horizon(t_new, horizon)
    dataset = collection.dataset
    if horizon is None:
        return t_new
    if dataset.emissions is not None:
        return list_steps(collection.members[0], horizon)[len(dataset.y) :]
    return list_forecast_times(dataset, horizon, output)


def list_forecast_times(dataset: Dataset, horizon: Any, output: Any) -> Any:
    """Return the future times at the frequency of ``output``, or of the output with most rows."""
    rows = max(dataset.get_rows_by_series(), key=len)
    if outputs := dataset.outputs:
        groups = outputs.group_rows(rows)
        rows = max(groups, key=len) if output is None else groups[outputs.get_code(output)]
    return list_future_times(dataset.times, horizon, rows)


def check_new_times_or_horizon(t_new: Any, horizon: Any) -> None:
    if t_new is not None and horizon is not None:
        raise ValueError("t_new and horizon both set the times. Give only one of them.")
