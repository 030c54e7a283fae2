"""The NumPyro model of several series whose parameters are completely or partially pooled."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from numpyro import handlers

from ssgp_bayes.data.arrays import FloatArray, take_rows
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.data.labels import format_entry_site
from ssgp_bayes.distributions.sampling import sample_if_prior
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.model.bound import BoundModel, split_priors
from ssgp_bayes.model.dataset import PaddedRows
from ssgp_bayes.model.linear_effects import LowRankGaussian, is_marginalized_prior
from ssgp_bayes.model.pooling import OFFSETS, GaussianNaturalParameters, Pooling, PoolingCoordinates
from ssgp_bayes.model.single_series import EP_LAPLACE_DIFFERENCE_SITE, SingleSeriesModel
from ssgp_bayes.solvers.batching import (
    concatenate_in_series_order,
    get_device_mesh,
    make_buckets,
    map_batch,
)
from ssgp_bayes.solvers.coordinates import adapt_to_coordinates
from ssgp_bayes.solvers.grid import select_grid_solver
from ssgp_bayes.solvers.problem import Solver
from ssgp_bayes.solvers.selection import SolverSelection

SiteArrays = dict[str, Any]

SERIES_MODE = "/series_mode"
"""The site that records which of its modes each series is in, if any series has several."""


class SeriesInputs(NamedTuple):
    """The data of one series, and the parts of its ``ResolvedModel`` that describe its mean."""

    rows: PaddedRows
    row_mean: FloatArray | None
    """The known mean at ``rows``, if it varies by row."""
    priors: dict[str, Any]
    fixed: dict[str, Any]

    def bind(self, template: SingleSeriesModel) -> SingleSeriesModel:
        """Return ``template`` with this series' data and mean."""
        model = template.model
        model = dataclasses.replace(
            model,
            mean=model.mean if self.row_mean is None else self.row_mean,
            priors=model.priors | self.priors,
            fixed=model.fixed | self.fixed,
        )
        return dataclasses.replace(template, model=model, rows=self.rows)


class SeriesBucket(NamedTuple):
    """Series that are padded to one length. The first axis of every array is over those series."""

    members: Int[np.ndarray, " members"]
    """The index of each series or, if any series has several modes, of each component."""
    inputs: SeriesInputs


class MultiSeriesModel(eqx.Module):
    """Sample every site once, and substitute the values into each series' ``SingleSeriesModel``.

    Attributes:
        template: The model that the series have in common, without data.
        buckets: The series' inputs. A series appears once for each of its components.
        per_series_priors: The sites of the mean that are sampled for each series under one prior.
        per_series_parameters: The sites that have a different number or prior for each series.
        labels: The series' labels, if ``per_series_parameters`` needs them for site names.
        pooling: The population model, or ``None`` under complete pooling.
        approximations: The Gaussian approximations to the likelihoods, under partial pooling.
        series_count: The number of series.
    """

    template: SingleSeriesModel
    buckets: tuple[SeriesBucket, ...]
    per_series_priors: dict[str, Parameter]
    per_series_parameters: dict[str, tuple[Parameter, ...]]
    labels: tuple[str, ...] = eqx.field(static=True)
    pooling: Pooling | None
    approximations: GaussianNaturalParameters | None
    series_count: int = eqx.field(static=True)

    @property
    def offset_count(self) -> int:
        """The number of standardized offsets of the series from their population."""
        return (
            self.series_count * self.approximations.information_vector.shape[1]
            if self.approximations
            else 0
        )

    @property
    def mesh(self) -> Mesh | None:
        """The devices among which the series are divided, or ``None`` for a single device."""
        return get_device_mesh()

    def with_approximations(self, approximations: GaussianNaturalParameters) -> MultiSeriesModel:
        """Replace the approximations of a model that has one component per series."""
        if approximations.mixture is None:
            return dataclasses.replace(self, approximations=approximations)
        series_index = approximations.mixture.series_index

        def repeat_series(bucket: SeriesBucket) -> SeriesBucket:
            components = np.flatnonzero(np.isin(series_index, bucket.members))
            indices = np.searchsorted(bucket.members, series_index[components])
            return SeriesBucket(components, jax.tree.map(lambda x: x[indices], bucket.inputs))

        buckets = tuple(map(repeat_series, self.buckets))
        return dataclasses.replace(self, approximations=approximations, buckets=buckets)

    def __call__(self) -> None:
        log_densities = self._tabulate_log_densities(self._sample_sites())
        numpyro.factor("y", jax.nn.logsumexp(log_densities, axis=1).sum())

    def compute_log_densities(self, u: Float[Array, "series pooled"]) -> Float[Array, " series"]:
        """Return each series' log density at ``u``, without the population's prior."""
        return self._map_series(self._compute_log_density, self._sample_sites(u))

    def compute_marginalized_posterior(self) -> dict[str, LowRankGaussian]:
        """Return each series' posterior of its marginalized sites, with the series first.

        It also records the sites of each series as deterministic sites.
        """
        sampled = self._sample_sites()

        def trace_series(model: SingleSeriesModel, _: Array) -> tuple[SiteArrays, Any]:
            with handlers.trace() as trace:
                posterior = model.compute_marginalized_posterior()
            recorded = [*self.per_series_priors, *sampled.shared_sites]
            return {k: x["value"] for k, x in trace.items() if k not in recorded}, posterior

        results = self._map_series(trace_series, sampled)
        (sites, posterior), mode_index = self._select_components(results, sampled)
        if mode_index is not None:
            sites[SERIES_MODE] = mode_index
        for name, values in sites.items():
            is_additive = name == EP_LAPLACE_DIFFERENCE_SITE
            numpyro.deterministic(name, values.sum() if is_additive else values)
        return posterior

    def estimate_log_evidence_ratios(self, key: PRNGKeyArray) -> Float[Array, " 2"]:
        """Return two independent estimates of the exact log evidence minus that of EP."""

        def estimate_series(model: SingleSeriesModel, index: Array) -> Array:
            return model.estimate_log_evidence_ratios(jax.random.fold_in(key, index))

        sampled = self._sample_sites()
        ratios, _ = self._select_components(self._map_series(estimate_series, sampled), sampled)
        return ratios.sum(axis=0)

    def sample_periods(self) -> FloatArray:
        """Sample the shared or the population's kernel parameters, and return the periods."""
        with self.pooling.rename_to_population() if self.pooling else nullcontext():
            return self.template.sample_periods()

    def sample_pooling_coordinates(self) -> PoolingCoordinates | None:
        """Sample every site, and return the coordinates of the partially pooled parameters."""
        return self._sample_sites().coordinates

    def unconstrain(self, values: SiteArrays) -> Float[Array, "series pooled"]:
        """Map each series' values of the pooled sites to their unconstrained scale."""
        assert self.pooling is not None
        return self.pooling.sample_population(self._sample_template).unconstrain(values)

    def _compute_log_density(self, model: SingleSeriesModel, _: Array) -> Array:
        """Return one series' log-likelihood plus the log prior of the sites of its mean."""
        with handlers.trace() as trace:
            model.model.sample_mean_parameters()
        log_priors = [
            site["fn"].log_prob(site["value"]).sum()
            for name, site in trace.items()
            if site["type"] == "sample" and name not in self.per_series_parameters
        ]
        return model.compute_log_likelihood() + sum(log_priors)

    def _tabulate_log_densities(
        self, sampled: _SampledSites
    ) -> Float[Array, "series max_components"]:
        """Return the log density of each component of each series."""
        values = self._map_series(self._compute_log_density, sampled)
        if sampled.coordinates is not None:
            values += sampled.coordinates.log_weights
        mixture = self.approximations and self.approximations.mixture
        return mixture.arrange_by_series(values) if mixture else values[:, None]

    def _select_components(
        self, results: PyTree, sampled: _SampledSites
    ) -> tuple[PyTree, Array | None]:
        """Draw one component of each series. Return its results, and its index in the series.

        The offsets' low bits seed the draw, so every program makes the same choice at one point.
        Offsets of 0, as for MAP, select the most probable component.
        """
        if not (mixture := self.approximations and self.approximations.mixture):
            return results, None
        assert sampled.offsets is not None
        table, seed = self._tabulate_log_densities(sampled), sampled.offsets[0, 0].view(jnp.int64)
        noise = jax.random.gumbel(make_key(seed), table.shape)
        mode_index = jnp.argmax(table + noise * sampled.offsets.any(), axis=1)
        components = jnp.asarray(mixture.component_table)[np.arange(self.series_count), mode_index]
        return jax.tree.map(lambda x: x[components], results), mode_index

    def _sample_template(self) -> None:
        self.template.model.sample_shared_parameters(exclude=self.per_series_parameters)

    def _sample_sites(self, u: Float[Array, "series pooled"] | None = None) -> _SampledSites:
        """Sample the sites of all the series. ``u`` replaces the values that the offsets imply."""
        per_series: SiteArrays = {}
        for path, entries in self.per_series_parameters.items():
            sites = [format_entry_site(path, label) for label in self.labels]
            per_series[path] = jnp.stack(list(map(sample_if_prior, sites, entries, strict=True)))
        for site, prior in self.per_series_priors.items():
            # Each series adds its own density, since one site's prior may depend on another site.
            expanded = prior.expand((self.series_count, *prior.batch_shape)).to_event()
            per_series[site] = numpyro.sample(site, expanded.mask(False))
        if self.pooling is None or self.approximations is None:
            with handlers.trace() as trace:
                self._sample_template()
            shared = {k: x["value"] for k, x in trace.items() if x["type"] == "sample"}
            return _SampledSites(shared, per_series, tuple(trace))
        population = self.pooling.sample_population(self._sample_template)
        shape = self.series_count, self.approximations.information_vector.shape[1]
        offsets = jnp.asarray(numpyro.sample(OFFSETS, dist.Normal().expand(shape).to_event()))
        coordinates = population.transform_offsets(offsets, self.approximations)
        if mixture := self.approximations.mixture:
            per_series = {site: x[mixture.series_index] for site, x in per_series.items()}
        if u is None:
            u = jnp.asarray(coordinates.center + coordinates.spread * coordinates.v)
        return _SampledSites({}, per_series | population.constrain(u), (), coordinates, offsets)

    def _map_series(
        self, function: Callable[[SingleSeriesModel, Any], PyTree], sampled: _SampledSites
    ) -> PyTree[Array, "components ..."]:
        """Apply ``function`` to the model and the index of each component, with its sites set."""

        def run_series(member: tuple[SeriesBucket, SiteArrays]) -> PyTree:
            (index, inputs), values = member
            with handlers.block(), handlers.substitute(data=sampled.shared | values):
                return function(inputs.bind(self.template), index)

        def run_bucket(bucket: SeriesBucket) -> PyTree:
            values = {site: x[bucket.members] for site, x in sampled.per_series.items()}
            return map_batch(run_series, (bucket, values))

        return concatenate_in_series_order(
            [bucket.members for bucket in self.buckets], list(map(run_bucket, self.buckets))
        )


class _SampledSites(NamedTuple):
    shared: SiteArrays
    """The values of the sample sites that all series share."""
    per_series: SiteArrays
    """The values of the other sites, with the components first."""
    shared_sites: tuple[str, ...]
    """The sites, sampled or not, that the posterior holds once for all the series."""
    coordinates: PoolingCoordinates | None = None
    offsets: Float[Array, "series pooled"] | None = None


def select_likelihood_solver(
    bound_model: BoundModel, selection: SolverSelection, needs_gradient: bool
) -> Solver:
    """Return the solver of ``selection``, in the form that suits the dataset's rows."""
    dataset, model = bound_model.dataset, bound_model.model
    if model.has_lag or dataset.times.intervals is not None:
        return adapt_to_coordinates(selection.solver, True)
    if dataset.labels or dataset.times.inputs is None:
        return selection.solver
    rows = dataset.get_sorted_rows()
    is_uniform = not (
        dataset.y_error.ndim or dataset.outputs or model.likelihood or model.noise_function
    )
    times, inputs = np.asarray(dataset.times.values)[rows], dataset.times.inputs.values[rows]
    return (
        select_grid_solver(
            selection, model.kernel, times, inputs, is_uniform and not needs_gradient
        )
        or selection.solver
    )


def build_numpyro_model(
    bound_model: BoundModel,
    selection: SolverSelection,
    uses_expectation_propagation: bool,
    needs_gradient: bool = True,
) -> SingleSeriesModel | MultiSeriesModel:
    """Return the NumPyro model of all the series, on the solver of ``selection``."""
    dataset, is_dense = bound_model.dataset, selection.is_dense
    listed = bound_model.per_series_parameters
    model = bound_model.model.specialize(dataset, selection.orders)
    # The values of a mean function without sites are data, so that its code is not compiled.
    known_mean = None if model.mean_sites else bound_model.row_mean
    # Each series' value of a listed site is substituted into a placeholder.
    placeholders = dict.fromkeys(listed, dist.ImproperUniform(dist.constraints.real, (), ()))
    series_sites = {*listed, *model.get_sites("mean")}
    template_model = dataclasses.replace(
        model,
        mean=model.mean if model.mean_sites else None,
        priors={k: x for k, x in model.priors.items() if k not in series_sites} | placeholders,
        fixed={site: x for site, x in model.fixed.items() if site not in series_sites},
    )
    solver = select_likelihood_solver(bound_model, selection, needs_gradient)
    template = SingleSeriesModel(template_model, None, solver, uses_expectation_propagation)

    def take_series(index: int, indices: np.ndarray, nan_padding: np.ndarray) -> SeriesInputs:
        rows = dataset.take_padded_rows(indices, nan_padding)
        values = bound_model.series_values[index]
        priors, fixed = split_priors({k: x for k, x in values.items() if k not in listed})
        return SeriesInputs(
            rows if model.mean_sites else rows._replace(indices=None),
            None if known_mean is None else take_rows(np.asarray(known_mean), indices),
            priors,
            {site: np.asarray(value) for site, value in fixed.items()},
        )

    if dataset.labels is None:
        row_index = dataset.build_row_index(is_dense)
        return take_series(0, row_index.rows, row_index.nan_padding).bind(template)

    buckets = []
    for bucket in make_buckets(dataset.get_sorted_rows_by_series(), is_dense):
        inputs = map(take_series, *bucket, strict=True)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *inputs)
        buckets.append(SeriesBucket(bucket.series_indices, stacked))
    per_series_priors = {
        site: prior
        for site, prior in bound_model.model.priors.items()
        if site in model.mean_sites
        or (site in series_sites and site not in listed and not is_marginalized_prior(prior))
    }
    series_count, approximations = len(dataset.labels.names), None
    if model.pooling:
        shape = series_count, model.pooling.size
        approximations = GaussianNaturalParameters(np.zeros((*shape, shape[1])), np.zeros(shape))
    return MultiSeriesModel(
        template,
        tuple(buckets),
        per_series_priors,
        listed,
        tuple(map(str, dataset.labels.names)) if listed else (),
        model.pooling,
        approximations,
        series_count,
    )
