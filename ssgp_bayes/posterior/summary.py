"""ArviZ's summary table, formatted to the precision of each interval."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats import summary

from ssgp_bayes.posterior.circular import CIRCULAR_ATTRIBUTE, unwrap_angles
from ssgp_bayes.posterior.convergence import TAIL_ESS_PROBABILITY
from ssgp_bayes.posterior.intervals import CiProb, Intervals

_FORMATS = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
_INTERVAL_WIDTH_DIGITS = 3


class Summary(pd.DataFrame):
    """A table of unrounded numbers that prints each row to three digits of its interval's width."""

    def __repr__(self) -> str:
        return self._format_table().to_string()

    def _repr_html_(self) -> str:
        return self._format_table().to_html(escape=True)

    def _format_table(self) -> pd.DataFrame:
        rows = [_format_row(row) for _, row in self.iterrows()]
        return pd.DataFrame(rows, index=self.index, columns=self.columns)


def build_summary(idata: xr.DataTree, ci_prob: CiProb) -> Summary:
    """Return ArviZ's table, with a pair of ``eti`` columns for each probability in ``ci_prob``."""
    probabilities = Intervals.from_ci_prob(ci_prob).probabilities.ravel().tolist()
    posterior = idata["posterior"].to_dataset()
    if not posterior.data_vars:
        return Summary()
    angles = {name: x for name, x in posterior.items() if CIRCULAR_ATTRIBUTE in x.attrs}
    posterior = posterior.assign(
        {k: x.copy(data=unwrap_angles(x.values)) for k, x in angles.items()}
    )
    compute_table = partial(summary, ci_kind="eti", round_to="none")
    with np.errstate(invalid="ignore", divide="ignore"):
        if posterior.sizes["chain"] * posterior.sizes["draw"] == 1:
            duplicated = posterior.isel(draw=[0, 0]).assign_coords(draw=[0, 1])
            return Summary(compute_table(duplicated, kind="stats")[["mean"]])
        first, *others = (compute_table(posterior, kind="stats", ci_prob=x) for x in probabilities)
        tables = [first, *(table.filter(regex="^eti") for table in others)]
        # R-hat and ESS do not apply to independent draws from an approximation.
        if "sample_stats" in idata.children:
            tail_interval = 1 - 2 * TAIL_ESS_PROBABILITY
            table = compute_table(posterior, kind="all", ci_prob=tail_interval)
            tables.append(table.filter(regex="^(ess_|r_hat|mcse_)"))
    return Summary(pd.concat(tables, axis=1))


def _format_row(row: pd.Series) -> list[str]:
    bounds = row[[str(name).startswith("eti") for name in row.index]]
    width = float(np.ptp(bounds.to_numpy())) if len(bounds) else 0.0
    return [
        format(value, _FORMATS[name])
        if name in _FORMATS
        else _format_number(value, width, str(name))
        for name, value in row.items()
    ]


def _format_number(value: Any, width: float, column: str) -> str:
    if not isinstance(value, float) or not math.isfinite(value) or value == 0:
        return str(value)
    digits = 7
    if column.startswith("mcse"):
        digits = 2
    elif 0 < width < math.inf:
        extra_digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(width))
        digits = min(17, _INTERVAL_WIDTH_DIGITS + max(0, extra_digits))
    if 10**digits <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".removesuffix(".")
