"""Read the data and the median kernel of a user's model, which may depend on its sites."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ssgp_bayes.data.arrays import to_float_array
from ssgp_bayes.data.labels import Labels
from ssgp_bayes.data.times import Times
from ssgp_bayes.data.units import get_unit
from ssgp_bayes.distributions.process_inputs import ProcessInputs
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters
from ssgp_bayes.model.dataset import AxisLabels, Dataset
from ssgp_bayes.model.user_model import ProcessSite, UserModel
from ssgp_bayes.posterior.fit_state import FitState, SeriesFitState
from ssgp_bayes.solvers.batching import Sequential, map_batch
from ssgp_bayes.solvers.cost import FilterSize
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.selection import SolverSelection

Arrays = dict[str, np.ndarray]

# Data that depend on the model's sites are the medians over this many draws.
_DATA_DRAW_COUNT = 9


def read_model(
    model: UserModel,
    process_site: ProcessSite,
    variables: Arrays,
    shape: tuple[int, int],
    progress: bool,
) -> tuple[FitState, Kernel | None]:
    """Return the state of a fit of ``model``, and its kernel at the posterior medians.

    The kernel is ``None`` for a dynamax model, and if its parameters differ between series.
    """
    dataset, draws = read_data(model, process_site, variables), _flatten_chains(variables)
    first_draw = {name: x[0] for name, x in draws.items()}
    if not isinstance(source := process_site.source, ProcessInputs):
        size = FilterSize(len(source.initial_mean), 0)
        selection = SolverSelection(KalmanSolver(), "it is a dynamax model", size)
        model = model.with_snapshot(dataset, first_draw, process_site)
        return FitState(dataset, selection, model, shape, progress), None

    parameters, checksums = _map_draws(
        model, draws, lambda source, _: (_extract_kernel_parameters(source), _sum_times(source))
    )
    dataset = dataset._replace(has_variable_times=bool(np.ptp(checksums)))
    shared, per_series = jax.tree.map(lambda x: np.median(x, axis=0), parameters)
    selection = _get_traced_selection(model, first_draw)

    def build_kernel(index: int) -> Kernel:
        values = shared | {path: x[index] for path, x in per_series.items()}
        return update_kernel_parameters(source.kernel, values)

    def build_member(index: int, rows: np.ndarray) -> SeriesFitState:
        member = dataclasses.replace(model, member=index)
        member = member.with_snapshot(dataset.select_series(rows), first_draw, process_site)
        return SeriesFitState(build_kernel(index), selection, member)

    members: tuple[SeriesFitState, ...] = ()
    if dataset.labels and source.names is not None:
        indices = source.names.get_indexer(dataset.labels.names).tolist()
        members = tuple(map(build_member, indices, dataset.labels.group_rows(), strict=True))
    first_model = (
        members[0].model if members else model.with_snapshot(dataset, first_draw, process_site)
    )
    state = FitState(dataset, selection, first_model, shape, progress, members)
    return state, None if per_series else build_kernel(0)


def read_data(model: UserModel, process_site: ProcessSite, variables: Arrays) -> Dataset:
    """Return the model's data. Values that depend on its sites are medians over a few draws."""
    draws = {
        name: x[np.linspace(0, len(x) - 1, _DATA_DRAW_COUNT).astype(int)]
        for name, x in _flatten_chains(variables).items()
    }
    if isinstance(source := process_site.source, ProcessInputs):
        t, *columns = _map_draws(model, draws, _extract_data)
        # The median of an odd number of equal values is that value.
        times = source.times._replace(values=np.median(t, axis=0))
        dataset = _build_dataset(source, times, process_site.y, *columns)
        y_unit = get_unit(process_site.y) or source.y_unit
        return dataset._replace(y_unit=y_unit, is_latent=process_site.is_latent)
    emissions = np.median(_map_draws(model, draws, lambda _, y: y), axis=0)
    steps = Times(np.arange(len(emissions), dtype=float))
    return Dataset(steps, emissions, np.zeros(()), AxisLabels("step", "y"))


def _flatten_chains(variables: Arrays) -> Arrays:
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in variables.items()}


def _map_draws(model: UserModel, draws: Arrays, extract: Callable[[Any, Any], Any]) -> Any:
    """Return ``extract(source, y)`` of the model's process site at each of ``draws``."""

    def run_draw(draw: Arrays) -> Any:
        process_site = model.find_process(draw)
        return extract(process_site.source, process_site.y)

    return jax.device_get(map_batch(run_draw, draws, Sequential()))


def _sum_times(source: ProcessInputs) -> Any:
    """Return a checksum, which changes if any of the times does."""
    t = source.times.values
    return (t * np.random.default_rng(0).standard_normal(t.shape)).sum()


def _extract_kernel_parameters(source: ProcessInputs) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the first series' parameters, and every series' values of those that vary."""
    entries = get_parameter_entries(source.problem.kernel)
    return {path: entry.value for path, entry in entries.items()}, source.members.varying.parameters


def _extract_data(source: ProcessInputs, y: Any) -> tuple[Any, ...]:
    return source.times.values, to_float_array(y, "y"), source.members.get_column("y_error")


def _build_dataset(source: ProcessInputs, times: Times, given_y: Any, *columns: Any) -> Dataset:
    """Build the dataset from draws of the ``columns`` ``y`` and ``y_error``."""
    y, y_error = (np.median(x, axis=0) for x in columns)
    names = AxisLabels.from_columns(source.times.labels, given_y)
    series_y, labels = list(map(np.asarray, source.split_observations(y))), source.members.labels
    if source.names is None:
        return Dataset(times, series_y[0], y_error, names)
    if labels is None:  # The members of a batch are concatenated.
        y, times = np.stack(series_y), times.take(np.ravel(source.member_row_indices))
        labels = Labels(np.arange(len(series_y)).repeat(source.inputs.row_count), source.names)
    else:
        y = y.ravel()
    errors = np.broadcast_to(y_error, y.shape).flatten()
    # A series with no observed value, such as a masked member, is omitted.
    kept = np.flatnonzero([not np.isnan(values).all() for values in series_y])
    rows = np.flatnonzero(np.isin(labels.codes, kept))
    labels = Labels(np.searchsorted(kept, labels.codes[rows]), labels.names[kept])
    return Dataset(times.take(rows), y.ravel()[rows], errors[rows], names, labels=labels)


def _get_traced_selection(model: UserModel, draw: Arrays) -> SolverSelection:
    """Return the solver that the sampler used, which was chosen with every parameter traced."""
    sources: list[Any] = []
    jax.eval_shape(lambda draw: sources.append(model.find_process(draw).source), draw)
    return sources[0].selection
