"""Combine the posteriors of independently fitted series into one."""

from dataclasses import replace
from typing import Any

from ssgp_bayes.data.labels import summarize_series_messages
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.plan import Plan, describe_grouping
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.posterior.fit_state import FitState, SeriesFitState
from ssgp_bayes.posterior.groups import stack_series, to_idata
from ssgp_bayes.posterior.posterior import Posterior


def combine_posteriors(
    results: list[Posterior], dataset: Dataset, progress: bool, series_spec: ModelSpec | None
) -> Posterior:
    """Return the posterior of ``dataset``, given that of each of its series."""
    assert dataset.labels is not None
    names = dataset.labels.names
    draws = stack_series([x.groups["posterior"].to_dataset() for x in results], names)
    idata = to_idata(draws, None, dataset)
    statistics: list[Any] = [x.groups.get("sample_stats") for x in results]
    if any(statistics):
        idata["sample_stats"] = stack_series([x and x.to_dataset() for x in statistics], names)
    members = tuple(
        SeriesFitState(
            x.kernel,
            x.fit_state.selection,
            x.fit_state.model,
            x.plan,
            x.fit_state.options,
            x.fit_state.spec,
        )
        for x in results
    )
    first = results[0].fit_state
    state = FitState(
        dataset,
        first.selection,
        first.model,
        first.shape,
        progress,
        members,
        fit_model=first.fit_model,
        series_spec=series_spec,
    )
    return Posterior(idata, None, _combine_plans([x.plan for x in results], dataset), state)


def _combine_plans(plans: list[Plan], dataset: Dataset) -> Plan:
    assert dataset.labels is not None
    names, findings = dataset.labels.names.tolist(), []
    for condition, texts in [
        ("may not have converged", [plan.warning for plan in plans]),
        ("have several modes", ["" if x.warning else " ".join(x.findings) for x in plans]),
    ]:
        messages = {name: text for name, text in zip(names, texts, strict=True) if text}
        summary = summarize_series_messages(messages, len(names), condition) if messages else ""
        findings.append(summary)

    def merge_tables(tables: list[dict[str, str]]) -> dict[str, str]:
        return {
            site: text if all(x.get(site) == text for x in tables) else "each series' own"
            for table in tables
            for site, text in table.items()
        }

    return replace(
        plans[0],
        rows=len(dataset.y),
        observed=int(dataset.observed.sum()),
        grouping=describe_grouping(dataset, "none"),
        fixed=merge_tables([plan.fixed for plan in plans]),
        priors=merge_tables([plan.priors for plan in plans]),
        approximation=None,
        route=None,
        notes=("This describes the first series. select(label).plan describes any other.",),
        findings=tuple(filter(None, findings)),
        warning=findings[0],
    )
