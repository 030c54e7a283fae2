"""Conversion of a ``Dataset`` to and from netCDF variables and JSON metadata."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ssgp_bayes.data.covariates import ColumnEncoding, Covariates
from ssgp_bayes.data.inputs import Inputs
from ssgp_bayes.data.labels import Labels
from ssgp_bayes.data.times import TimeMetadata, Times, read_times
from ssgp_bayes.model.dataset import AxisLabels, Dataset
from ssgp_bayes.posterior.encoding import Json, decode_dates, encode_dates

if TYPE_CHECKING:
    import xarray as xr


def encode_dataset(dataset: Dataset) -> tuple[xr.Dataset, Json]:
    """Return the variables that hold every row of ``dataset``, and its metadata."""
    import xarray as xr

    times, covariates = dataset.times, dataset.covariates
    t, time_dtype = (times.values, None) if times.dates is None else encode_dates(times.dates)
    y = dataset.y if dataset.emissions is None else None
    columns = {"t": t, "y": y, "y_error": dataset.y_error, "size": dataset.size}
    rows = xr.Dataset(
        {name: (("row", "dimension")[: x.ndim], x) for name, x in columns.items() if x is not None}
    )
    if covariates:
        rows["covariates"] = ("row", "covariate"), covariates.values
    if times.inputs:
        rows["inputs"] = ("row", "input"), times.inputs.values
    if times.intervals is not None:
        rows["intervals"] = ("row", "slot"), times.intervals
    if dataset.emissions is not None:
        rows["emissions"] = ("row", "emission"), dataset.emissions
    for name, labels in {"series": dataset.labels, "output": dataset.outputs}.items():
        if labels:
            rows[f"{name}_code"] = "row", labels.codes
            rows.coords[name] = np.asarray(labels.names)
    return rows, {
        "time_label": dataset.names.t,
        "time_dtype": time_dtype,
        "epoch": _encode_epoch(times),
        "time_unit": times.metadata.unit,
        "days_per_time_unit": times.metadata.days_per_unit,
        "time_scale": times.metadata.time_scale,
        "time_columns": times.metadata.columns,
        "input_names": times.inputs and times.inputs.names,
        "input_levels": times.inputs and times.inputs.levels,
        "y_label": dataset.names.y,
        "y_unit": dataset.y_unit,
        "covariate_names": covariates and covariates.names,
        "covariate_encodings": [
            {"name": column.name, "unit": column.unit, "levels": column.levels}
            for column in (covariates.encodings if covariates else ())
        ],
        "is_indexed_by_time": dataset.is_indexed_by_time,
        "is_subseries": dataset.is_subseries,
        "has_variable_times": dataset.has_variable_times,
        "is_latent": dataset.is_latent,
    }


def decode_dataset(rows: xr.Dataset, metadata: Json) -> Dataset:
    """Invert ``encode_dataset``."""
    return Dataset(
        times=_decode_times(rows["t"].values, metadata)._replace(
            inputs=_decode_inputs(rows, metadata),
            intervals=rows["intervals"].values if "intervals" in rows else None,
        ),
        y=rows["emissions" if "emissions" in rows else "y"].values,
        y_error=rows["y_error"].values,
        names=AxisLabels(metadata["time_label"], metadata["y_label"]),
        covariates=_decode_covariates(rows, metadata),
        size=rows["size"].values if "size" in rows else None,
        outputs=_decode_labels(rows, "output"),
        labels=_decode_labels(rows, "series"),
        is_subseries=metadata["is_subseries"],
        y_unit=metadata["y_unit"],
        is_indexed_by_time=metadata["is_indexed_by_time"],
        has_variable_times=metadata["has_variable_times"],
        is_latent=metadata["is_latent"],
    )


def _encode_epoch(times: Times) -> int | None:
    """Return the ticks of the epoch, which precedes the dates in one series of a pooled fit."""
    if times.dates is None or times.epoch is None:
        return None
    return int(encode_dates(times.dates.insert(0, times.epoch))[0][0])


def _decode_times(t: np.ndarray, metadata: Json) -> Times:
    dtype, epoch = metadata["time_dtype"], metadata["epoch"]
    time_axis = None if epoch is None else read_times(decode_dates([epoch], dtype))
    time_metadata = TimeMetadata(
        unit=metadata["time_unit"],
        days_per_unit=metadata["days_per_time_unit"],
        time_scale=metadata["time_scale"],
        columns=_to_optional_tuple(metadata["time_columns"]),
    )
    times = read_times(decode_dates(t, dtype) if dtype else t, like=time_axis)
    return times._replace(metadata=time_metadata)


def _decode_inputs(rows: xr.Dataset, metadata: Json) -> Inputs | None:
    if not metadata["input_names"]:
        return None
    levels = tuple(map(_to_optional_tuple, metadata["input_levels"]))
    return Inputs(rows["inputs"].values, tuple(metadata["input_names"]), levels)


def _decode_covariates(rows: xr.Dataset, metadata: Json) -> Covariates | None:
    if not metadata["covariate_names"]:
        return None
    encodings = tuple(
        ColumnEncoding(name=x["name"], unit=x["unit"], levels=_to_optional_tuple(x["levels"]))
        for x in metadata["covariate_encodings"]
    )
    return Covariates(rows["covariates"].values, tuple(metadata["covariate_names"]), encodings)


def _decode_labels(rows: xr.Dataset, name: str) -> Labels | None:
    import pandas as pd

    if name not in rows.coords:
        return None
    return Labels(rows[f"{name}_code"].values, pd.Index(rows[name].values, name=name))


def _to_optional_tuple(values: list[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else tuple(values)
