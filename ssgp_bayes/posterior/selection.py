"""Select one series of a posterior, as a posterior of its own."""

from dataclasses import replace
from typing import Any

import xarray as xr

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.model.plan import Plan, describe_grouping
from ssgp_bayes.posterior.fit_state import FitState
from ssgp_bayes.posterior.groups import build_data_groups
from ssgp_bayes.posterior.series_collection import get_series_index


def select_series(
    groups: xr.DataTree, plan: Plan, state: FitState, label: Any
) -> tuple[xr.DataTree, Kernel | None, Plan, FitState]:
    """Return the fields of the ``Posterior`` of the series ``label``."""
    index = get_series_index(state.dataset, label, plan.failed)
    member, is_independent = state.members[index], state.has_independent_series
    dataset = state.dataset.select_series(state.dataset.get_rows_by_series()[index], is_independent)
    selected = build_data_groups(dataset)
    for name in {"posterior", "sample_stats"} & set(groups.children):
        group = groups[name].to_dataset().isel(series=index, missing_dims="ignore", drop=True)
        selected[name] = group.drop_vars([k for k, x in group.items() if x.isnull().all()])
    plan = member.plan or replace(
        plan,
        rows=len(dataset.y),
        observed=int(dataset.observed.sum()),
        grouping=f"{describe_grouping(dataset, None)}, in one series of a pooled fit",
    )
    state = state._replace(
        dataset=dataset,
        selection=member.selection,
        model=member.model,
        members=(),
        options=member.options or state.options,
        spec=member.spec,
        parent=None if is_independent else (state, label),
        series_spec=None,
        population=None,
    )
    return xr.DataTree.from_dict(dict(sorted(selected.items()))), member.kernel, plan, state
