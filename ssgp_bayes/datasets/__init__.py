"""Public-domain time series. The ``attrs["credit"]`` of each cites its source."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["airline", "co2", "nile", "sunspots"]


def airline() -> pd.Series:
    """Monthly international airline passengers in thousands, 1949 to 1960, by date.

    Credit: Box and Jenkins (1976).

    Example:
        >>> airline = sb.datasets.airline()
        >>> len(airline), airline.head(2).tolist()
        (144, [112.0, 118.0])
    """
    return _read_dataset("airline.csv", "Box and Jenkins (1976)", has_dates=True)


def co2() -> pd.Series:
    """Weekly atmospheric CO2 at Mauna Loa in ppm, 1958 to 2001, by date. 59 weeks are NaN.

    Credit: Keeling and Whorf, Scripps Institution of Oceanography.

    Example:
        >>> co2 = sb.datasets.co2()
        >>> len(co2), co2.head(2).tolist()
        (2284, [316.1, 317.3])
    """
    credit = "Keeling and Whorf, Scripps Institution of Oceanography"
    return _read_dataset("co2_weekly.csv", credit, has_dates=True)


def nile() -> pd.Series:
    """The Nile's yearly flow at Aswan in 10⁸ m³, 1871 to 1970, by year.

    Credit: Cobb (1978).

    Example:
        >>> nile = sb.datasets.nile()
        >>> len(nile), nile.head(2).to_dict()
        (100, {1871: 1120.0, 1872: 1160.0})
    """
    return _read_dataset("nile.csv", "Cobb (1978)")


def sunspots() -> pd.Series:
    """The yearly sunspot number, 1700 to 2008, by year.

    Credit: NOAA National Geophysical Data Center.

    Example:
        >>> sunspots = sb.datasets.sunspots()
        >>> len(sunspots), sunspots.head(2).to_dict()
        (309, {1700: 5.0, 1701: 11.0})
    """
    return _read_dataset("sunspots_yearly.csv", "NOAA National Geophysical Data Center")


def _read_dataset(filename: str, credit: str, has_dates: bool = False) -> pd.Series:
    import pandas as pd

    with files(__name__).joinpath(filename).open("rb") as file:
        series = pd.read_csv(file, index_col=0, parse_dates=has_dates).iloc[:, 0].astype(float)
    series.attrs["credit"] = credit
    return series
