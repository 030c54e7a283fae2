"""Results whose ``time`` index has a time zone, which xarray cannot write to netCDF.

Only ``to_netcdf`` differs from xarray's classes. It writes UTC, with the name of the zone in the
attribute ``time_zone``. A UTC coordinate under a zoned index would also be writable, but
``resample`` would then group by UTC days.
"""

from typing import Any

import xarray as xr


class ZonedDataArray(xr.DataArray):
    __slots__ = ()

    def to_netcdf(self, *args: Any, **kwargs: Any) -> Any:
        return xr.DataArray.to_netcdf(_convert_to_utc(self), *args, **kwargs)


class ZonedDataset(xr.Dataset):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        is_variable = isinstance(key, str) and key in self.data_vars
        return ZonedDataArray(item) if is_variable else item

    def to_netcdf(self, *args: Any, **kwargs: Any) -> Any:
        return xr.Dataset.to_netcdf(_convert_to_utc(self), *args, **kwargs)


def build_dataset(
    variables: dict[str, Any], coordinates: dict[str, Any], attrs: dict[str, Any]
) -> xr.Dataset:
    """Build a dataset that ``to_netcdf`` can write, whether or not its times have a zone."""
    is_zoned = getattr(coordinates.get("time"), "tz", None) is not None
    return (ZonedDataset if is_zoned else xr.Dataset)(variables, coordinates, attrs)


def _convert_to_utc(result: Any) -> Any:
    index = result.indexes.get("time")
    if getattr(index, "tz", None) is None:
        return result
    return result.assign_coords(time=("time", index.tz_convert(None), {"time_zone": str(index.tz)}))
