"""Rank models by their leave-one-out expected log predictive density."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ssgp_bayes.data.isolation import isolate_global_state
from ssgp_bayes.posterior.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd


@isolate_global_state
def compare(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """Return ArviZ's comparison of each posterior's ``loo()``, with the best model first.

    If any posterior has a ``log_evidence``, the table also has that and its standard error.

    Raises:
        ValueError: If they were fitted to different data, whose scores cannot be compared.

    Example:
        >>> nile = sb.datasets.nile()
        >>> flat = sb.fit(sb.constant_kernel(1.0), nile.index, nile)
        >>> list(sb.compare({"flat": flat, "drifting": posterior}).index)
        ['drifting', 'flat']
    """
    import arviz_stats
    import xarray as xr

    if not isinstance(posteriors, Mapping) or len(posteriors) < 2:
        raise TypeError("compare takes a dict of two or more posteriors, by name.")
    data, orders = {}, {}
    for name, posterior in posteriors.items():
        if not isinstance(posterior, Posterior):
            raise TypeError(f"{name!r} is of type {type(posterior).__name__}, not a Posterior.")
        dataset = posterior.fit_state.dataset
        dataset.require_observations("compare")
        times = dataset.times
        columns = np.column_stack([times.values, dataset.y])[dataset.observed]
        if times.epoch is not None:
            dates = np.asarray(posterior.groups["observed_data"]["time"])
            columns[:, 0] = dates.astype("datetime64[us]").astype(float)
        data[name] = columns
    # Times that a model computes do not identify a row, so the rows are then matched by y alone.
    has_variable_times = any(x.fit_state.dataset.has_variable_times for x in posteriors.values())
    for name, columns in data.items():
        columns = columns[:, -1:] if has_variable_times else columns
        orders[name] = np.lexsort(columns.T[::-1])
        data[name] = columns[orders[name]]
    first, *others = data
    for name in others:
        if not np.array_equal(data[name], data[first]):
            counts = f"{len(data[first]):,} and {len(data[name]):,} observations"
            raise ValueError(
                f"{first!r} and {name!r} were fitted to different data ({counts}), so their scores "
                "cannot be compared. Fit both to the same t and y, in the same units."
            )
    scores = {}
    for name, posterior in posteriors.items():
        score = posterior.loo()
        pointwise = {
            field: xr.DataArray(getattr(score, field).values[orders[name]], dims="row")
            for field in ("elpd_i", "pareto_k")
        }
        scores[name] = dataclasses.replace(score, **pointwise)
    # ArviZ would round each score to its standard error, which can hide the differences.
    table = arviz_stats.compare(scores, round_to=2)
    if any(posterior.log_evidence is not None for posterior in posteriors.values()):
        for column in ("log_evidence", "log_evidence_error"):
            values = [getattr(posteriors[name], column) for name in table.index]
            table[column] = np.array(values, dtype=float).round(2)
    return table
