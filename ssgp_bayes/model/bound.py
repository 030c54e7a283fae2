"""A resolved model together with the data that it is fitted to. It is the input of inference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import equinox as eqx
import numpy as np

from ssgp_bayes.data.arrays import FloatArray, take_rows
from ssgp_bayes.kernels.base import Kernel, bind_kernel_to_time_axis
from ssgp_bayes.kernels.parameters import PERIOD, Parameter, is_prior
from ssgp_bayes.kernels.paths import get_parameter_entries, substitute_parameters
from ssgp_bayes.likelihoods.base import Likelihood, has_link
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.functions import TracedCallable
from ssgp_bayes.model.linear_effects import COEFFICIENTS, is_marginalized_prior
from ssgp_bayes.model.output_means import BoundMeanFunction
from ssgp_bayes.model.pooling import POPULATION, SPREAD, add_site_suffix
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.model.statistics import DataStatistics, compute_statistics
from ssgp_bayes.solvers.problem import Problem, Rows

# The number of partially pooled series whose parameters are used to choose a truncation order.
_MAX_SAMPLED_SERIES = 16

SiteValues = dict[str, Parameter]
"""A number or a prior for each of several sites."""


@dataclass(frozen=True)
class BoundModel:
    """The resolved model of every series in a dataset, and the statistics of that dataset.

    Attributes:
        model: The model of the first series. A mean for each row covers the whole dataset.
        dataset: The rows of all the series, with the model's transform applied.
        statistics: The scales of the data, on the scale of the likelihood's link.
        series_values: For each series, its constant means and, if that is listed, its noise.
        row_mean: The values of a mean that varies by row. For a mean function with sample sites,
            they are those at one draw from its priors.
        listed_sites: The sites that were given as a dict by series.
        default_sites: The sites that were omitted, and so have a default prior or value.
        spec: The specification that was resolved, or ``None`` if the model was loaded.
        notes: The choices that were made from the data, for the plan.
    """

    model: ResolvedModel
    dataset: Dataset
    statistics: DataStatistics
    series_values: tuple[SiteValues, ...]
    row_mean: FloatArray | None = None
    listed_sites: tuple[str, ...] = ()
    default_sites: frozenset[str] = frozenset()
    spec: ModelSpec | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def from_series_models(cls, models: Sequence[ResolvedModel], dataset: Dataset) -> BoundModel:
        """Bind one resolved model for each series to ``dataset``, with their priors unchanged."""
        model, row_mean = models[0], None
        dataset = dataset.with_transform(model.transform)
        if callable(model.mean):
            overrides = {site: model.priors[site] for site in model.overridden_sites}
            function = BoundMeanFunction(model.mean, dataset)
            row_mean = TracedCallable.from_function(function, overrides).example
        elif model.mean is not None:
            row_mean = np.empty(len(dataset.y))
            for member, rows in zip(models, dataset.get_rows_by_series(), strict=True):
                row_mean[rows] = np.asarray(member.mean)
            model = replace(model, mean=row_mean)

        pooled_sites = model.pooling.sites if model.pooling else ()
        has_listed_noise = "noise" in model.per_series_sites and "noise" not in pooled_sites
        listed = ["noise"] if has_listed_noise else []
        sites = listed + model.get_sites("mean")
        series_values = tuple({site: _get_value(x, site) for site in sites} for x in models)
        means = [values["mean"] for values in series_values if "mean" in values]
        if not all(eqx.tree_equal(mean, means[0]) for mean in means):
            listed.append("mean")

        statistics = compute_statistics(
            dataset,
            model.likelihood and model.likelihood.replace(model.priors),
            means or [_get_value(model, site) for site in model.get_sites("mean")],
            row_mean,
            is_row_mean_inferred=any(site in model.priors for site in model.mean_sites),
        )
        return cls(model, dataset, statistics, series_values, row_mean, tuple(listed))

    def get_series_model(self, index: int, rows: Any = slice(None)) -> ResolvedModel:
        """Return the model of the series at ``index``, which has ``rows`` of the dataset."""
        model = self.model
        priors, fixed = split_priors(self.series_values[index])
        mean = model.mean
        return replace(
            model,
            mean=mean if mean is None or callable(mean) else take_rows(mean, rows),
            priors={site: x for site, x in model.priors.items() if site not in fixed} | priors,
            fixed={site: x for site, x in model.fixed.items() if site not in priors} | fixed,
        )

    @cached_property
    def kernel(self) -> Kernel:
        """The kernel with its priors. A path that a function derives has an example value."""
        model = self.model
        priors = {site: x for site, x in model.priors.items() if site not in model.function_sites}
        return substitute_parameters(model.kernel, priors)

    @cached_property
    def likelihood(self) -> Likelihood | None:
        """The likelihood with its priors, or ``None`` if it is Gaussian."""
        return self.model.likelihood and self.model.likelihood.replace(self.model.priors)

    @property
    def pooling_mode(self) -> str | None:
        """The value of ``fit``'s argument ``pooling``."""
        if self.spec is not None:
            return self.spec.pooling
        return self.dataset.labels and ("partial" if self.model.pooling else "complete")

    @property
    def per_series_sites(self) -> tuple[str, ...]:
        """The sites that have a value for each series."""
        return self.model.per_series_sites

    @property
    def function_priors(self) -> SiteValues:
        """The priors of the sample sites in the user's functions."""
        model = self.model
        return {site: x for site, x in model.priors.items() if site in model.function_sites}

    def get_site_values(self) -> SiteValues:
        """Return the first series' number or prior at each site outside the user's functions."""
        model, likelihood = self.model, self.likelihood

        def get_values(path: str) -> SiteValues:
            return {site: _get_value(model, site) for site in model.get_sites(path)}

        values = {path: entry.value for path, entry in get_parameter_entries(self.kernel).items()}
        if not has_link(likelihood):
            values |= get_values("noise")
        values |= get_values("amplitude") | get_values("lag")
        if function := model.noise_function:
            entries = {path: x.value for path, x in get_parameter_entries(function.kernel).items()}
            values |= {x: model.priors.get(x, entries.get(x)) for x in function.list_sites()}
        if likelihood is not None:
            values |= likelihood.parameters
        values |= get_values("mean")
        if self.row_mean is not None:
            values["mean"] = self.row_mean
        if model.covariate_center is not None:
            values[COEFFICIENTS] = model.priors[COEFFICIENTS]
        return values

    @property
    def variable_names(self) -> list[str]:
        """Every site that can be in the posterior, in display order."""
        model = self.model
        sites = [*model.kernel_sites, *self.get_site_values(), *model.mean_sites]
        suffixes = ("", POPULATION, SPREAD) if model.pooling else ("",)
        return [add_site_suffix(x, y, model.output_labels) for x in sites for y in suffixes]

    @cached_property
    def per_series_parameters(self) -> dict[str, tuple[Parameter, ...]]:
        """Each series' number or prior, for the listed sites that need one sample site per series.

        Listed means do not, if they are all numbers or are all marginalized.
        """
        listed = {site: tuple(x[site] for x in self.series_values) for site in self.listed_sites}
        means = listed.get("mean", ())
        if all(map(is_marginalized_prior, means)) or not any(map(is_prior, means)):
            listed.pop("mean", None)
        return listed

    @property
    def has_free_parameters(self) -> bool:
        """Whether any site is inferred, other than the constant means and the coefficients."""
        linear_sites = [*self.model.get_sites("mean"), COEFFICIENTS]
        has_free_site = any(site not in linear_sites for site in self.model.priors)
        return has_free_site or any(map(is_prior, self._noise_values))

    @property
    def has_free_periods(self) -> bool:
        """Whether any period of the kernel is inferred."""
        return any(
            role == PERIOD and (is_prior(value) or path in self.model.derived_paths)
            for path, (value, role) in get_parameter_entries(self.kernel).items()
        )

    @cached_property
    def problem(self) -> Problem:
        """The longest series' observed rows, with no mean and with priors in place of numbers.

        The solver and the truncation orders are chosen for it.
        """
        dataset = self.statistics.working_dataset
        indices = max(self.dataset.get_sorted_rows_by_series(), key=len)
        rows = Rows(
            dataset.times.values[indices],
            np.zeros(()),
            take_rows(dataset.y_error, indices),
            **dataset.times.get_coordinates(indices),
        )
        is_zero = [not is_prior(value) and value == 0 for value in self._noise_values]
        noise: Any = 0.0 if dataset.expand_to_rows(is_zero).any() else self._noise_values[0]
        return Problem(bind_kernel_to_time_axis(self.kernel, dataset.times), noise, rows)

    @property
    def row_count_ratio(self) -> float:
        """The number of observed rows in the dataset, divided by the number in ``problem``."""
        return self.dataset.observed.sum() / len(self.problem.rows.x)

    def build_truncation_problems(self, draws: Sequence[Mapping[str, Any]]) -> list[Problem]:
        """Return ``problem`` at each of ``draws``, for several series if they are partially pooled.

        Its noise is the smallest ratio of any row's noise to that row's loading, so the bound on
        the truncation error holds for every output.
        """
        model, dataset = self.model, self.dataset
        groups = [np.flatnonzero(dataset.observed)]
        if model.pooling:
            groups = dataset.get_sorted_rows_by_series()
        sampled_series = np.unique(np.linspace(0, len(groups) - 1, _MAX_SAMPLED_SERIES).astype(int))
        problems = []
        for index in sampled_series:
            # The mean, the covariates and the likelihood do not enter the bound.
            series_model = replace(
                self.get_series_model(index), mean=np.zeros(()), covariate_center=None
            )
            series_model = replace(series_model.specialize(dataset, {}), likelihood=None)
            rows = dataset.take_padded_rows(groups[index], np.zeros(()))
            rows = rows._replace(y_error=np.zeros(()), indices=None)
            for draw in draws:
                values = {
                    k: x[index] if k in model.per_series_sites else x for k, x in draw.items()
                }
                kernel, noise, solver_rows, *_ = series_model.build_problem(values, rows).problem
                loading = 1.0 if solver_rows.loading is None else np.abs(solver_rows.loading)
                with np.errstate(divide="ignore"):
                    noise = np.min(np.hypot(noise, solver_rows.y_error) / loading)
                problems.append(self.problem._replace(kernel=kernel, noise=noise))
        return problems

    @property
    def _noise_values(self) -> Sequence[Parameter]:
        """The noise's number or prior for each output, for each series, or for all rows."""
        values = [_get_value(self.model, site) for site in self.model.get_sites("noise")]
        return self.per_series_parameters.get("noise", values)


def split_priors(values: SiteValues) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries of ``values`` that are priors, and those that are numbers."""
    priors = {site: value for site, value in values.items() if is_prior(value)}
    return priors, {site: float(value) for site, value in values.items() if site not in priors}


def _get_value(model: ResolvedModel, site: str) -> Parameter:
    return model.priors[site] if site in model.priors else model.fixed[site]
