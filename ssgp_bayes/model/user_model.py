"""A user's own NumPyro model, with a Gaussian process or a dynamax model somewhere in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import MaskedDistribution

from ssgp_bayes.data.arrays import take_rows, to_column, to_float_array
from ssgp_bayes.distributions.factor import ProcessFactor
from ssgp_bayes.distributions.gaussian_process import GaussianProcess, read_observations
from ssgp_bayes.distributions.latent import record_latent_processes
from ssgp_bayes.distributions.lgssm import LgssmFactor
from ssgp_bayes.distributions.process_inputs import ProcessInputs
from ssgp_bayes.distributions.shapes import mask_values
from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.kernels.base import bind_kernel_to_inputs
from ssgp_bayes.kernels.period_units import skip_period_check
from ssgp_bayes.kernels.truncated import set_truncation_orders
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.dataset import Dataset, PaddedRows
from ssgp_bayes.model.fitted import Draw, Orders
from ssgp_bayes.model.functions import substitute_draw
from ssgp_bayes.model.snapshot import (
    NO_SNAPSHOT,
    CodeValues,
    Snapshot,
    evaluate_kernel_code,
    evaluate_parameters,
    evaluate_site_densities,
    require_draw,
)
from ssgp_bayes.solvers.problem import Rows


class ProcessSite(NamedTuple):
    """The name, the inputs and the data of a process site, and the trace that it is in."""

    site: str
    source: ProcessInputs | LinearGaussianSystem
    y: Any
    trace: dict[str, Any]
    is_latent: bool = False
    """Whether the site is a ``latent_gp``, whose values are then ``y``."""


@dataclass(frozen=True, eq=False)
class UserModel:
    """A user's model with its arguments bound. It implements ``FittedModel`` by running it."""

    model: Callable[[], Any]
    site: str | None
    """The name of the process site, or ``None`` for the only one."""
    params: Draw
    """The values of its ``numpyro.param`` sites."""
    member: int | None = None
    """The index of the series, if the process is a batch or has several series."""
    missing_code: None = None
    likelihood: None = None
    covariate_center: None = None
    per_series_sites: tuple[str, ...] = ()
    transform: None = None
    runs_code: bool = True
    fixed: Mapping[str, float] = field(default_factory=dict)
    snapshot: Snapshot = NO_SNAPSHOT

    @cached_property
    def has_lag(self) -> bool:
        source = self.find_process(self.snapshot.draw).source
        return isinstance(source, ProcessInputs) and source.problem.lag is not None

    def find_process(
        self, draw: Draw, substitute: Callable[[Draw], Any] = substitute_draw
    ) -> ProcessSite:
        """Run the model at ``draw``, and return its process site."""
        with handlers.block(), substitute({**self.params, **draw}):
            processes = trace_processes(self._run)
        return self._select_member(self.select_process(processes))

    def select_process(self, processes: Mapping[str, Callable[[], ProcessSite]]) -> ProcessSite:
        """Return the process ``site``. If that is ``None``, prefer an observed one to a latent."""
        if not processes:
            raise ValueError(
                "The model has no sb.gp_factor or sb.lgssm_factor, no sb.latent_gp, and no "
                "GaussianProcess site with obs=. Check that model_args and model_kwargs are those "
                "of the fit, the data among them."
            )
        if self.site is not None and self.site in processes:
            return processes[self.site]()
        candidates = [read_site() for read_site in processes.values()]
        candidates = [x for x in candidates if not x.is_latent] or candidates
        if self.site is not None or len(candidates) > 1:
            raise ValueError(
                f"site is {self.site!r}, but the model's processes are "
                f"{', '.join(map(repr, processes))}. Choose one with site=."
            )
        return candidates[0]

    def _select_member(self, process_site: ProcessSite) -> ProcessSite:
        if self.member is None or not isinstance(source := process_site.source, ProcessInputs):
            return process_site
        return process_site._replace(
            source=source.select_member(self.member),
            y=source.take_observations(process_site.y, self.member),
        )

    def with_snapshot(self, dataset: Dataset, draw: Draw, process_site: ProcessSite) -> UserModel:
        """Record the model's values, given its ``process_site`` at ``draw`` for all series."""
        snapshot = Snapshot.from_code(
            draw, lambda _: _evaluate_model_code(self._select_member(process_site), dataset)
        )
        return replace(self, snapshot=snapshot)

    def check_code(self, dataset: Dataset) -> None:
        """Raise ``CodeChangedError`` if the model or its data differ from those of the fit."""
        self.snapshot.check(
            lambda draw: _evaluate_model_code(self.find_process(draw, require_draw), dataset)
        )

    def make_problem_builder(
        self, dataset: Dataset, rows: PaddedRows, orders: Orders, marginalize: bool
    ) -> Callable[[Draw], ConditionalProblem]:
        self.check_code(dataset)

        def build_problem(draw: Draw) -> ConditionalProblem:
            _, source, y, *_ = self.find_process(draw)
            assert isinstance(source, ProcessInputs)
            mean, y_error = source.problem.rows.mean, source.problem.rows.y_error
            times = jnp.asarray(source.times.values) if dataset.has_variable_times else None
            x = rows.x if times is None else times[rows.indices]
            problem = source.problem._replace(
                kernel=bind_kernel_to_inputs(
                    set_truncation_orders(source.problem.kernel, orders), dataset.times.inputs
                ),
                rows=Rows(
                    x,
                    take_rows(mean, rows.indices),
                    take_rows(y_error, rows.indices),
                    inputs=rows.inputs,
                    intervals=rows.intervals,
                ),
            )
            y = take_rows(to_column(y, "y", len(dataset.y)), rows.indices)
            y = y + np.where(np.isnan(np.asarray(rows.y)), np.nan, 0.0)
            return ConditionalProblem(
                problem, y, problem.noise, mean, source.mean_function, times=times
            )

        return build_problem

    def sample_priors(self, dataset: Dataset) -> None:
        self.check_code(dataset)
        with substitute_draw(self.params):
            self._run()

    def _run(self) -> None:
        with skip_period_check():  # The model has been fitted already.
            self.model()


def trace_processes(model: Callable[[], Any]) -> dict[str, Callable[[], ProcessSite]]:
    """Run ``model``, and return a function that reads each of its process sites, by name."""
    with handlers.trace() as trace, record_latent_processes() as records:
        model()

    def read_latent(name: str, build_process: Callable[[], ProcessInputs]) -> ProcessSite:
        return ProcessSite(name, build_process(), trace[name]["value"], trace, is_latent=True)

    processes: dict[str, Callable[[], ProcessSite]] = {}
    builders = {id(values): build_process for values, build_process in records}
    for name, site in trace.items():
        if process := _extract_process(site):
            processes[name] = partial(ProcessSite, name, *process, trace)
        elif site["type"] == "deterministic" and id(site["value"]) in builders:
            processes[name] = partial(read_latent, name, builders.pop(id(site["value"])))
    return processes


def _evaluate_model_code(process_site: ProcessSite, dataset: Dataset) -> CodeValues:
    """Return the inputs of the process, and the densities of the sites that are not processes.

    The process's log density is left out, since it depends on the solver's truncation orders.
    """
    values = evaluate_site_densities(
        {k: x for k, x in process_site.trace.items() if not _extract_process(x)}
    )
    if not isinstance(source := process_site.source, ProcessInputs):
        arrays = {  # Saved files hold these keys.
            "initial_mean": source.initial_mean,
            "initial_covariance": source.initial_covariance,
            "A": source.A,
            "b": source.b,
            "Q": source.Q,
            "H": source.H,
            "c": source.c,
            "R_diagonal": source.R_diagonal,
            "R_full": source.R_full,
            "emissions": source.emissions,
        }
        return values | {f"the model's {name}": x for name, x in arrays.items() if x is not None}
    kernel, rows = source.problem.kernel, source.problem.rows
    inputs = {
        "t": source.times.values,
        "y": to_float_array(process_site.y, "y"),
        "y_error": rows.y_error,
    }
    inputs |= {"mean": rows.mean, "noise": source.problem.noise}
    inputs |= evaluate_parameters(kernel) | evaluate_kernel_code(kernel, dataset)
    return values | {f"the model's {name}": x for name, x in inputs.items()}


def _extract_process(
    site: dict[str, Any],
) -> tuple[ProcessInputs | LinearGaussianSystem, Any] | None:
    """Return the inputs and the data of ``site``, or ``None`` if it is not an observed process."""
    process: Any = site.get("fn")
    y: Any = site.get("value")
    masks = []
    while isinstance(process, MaskedDistribution):
        masks.append(process._mask)  # NumPyro has no public attribute for it.
        process = process.base_dist
    # A site that is masked as a whole observes nothing.
    if any(mask is False for mask in masks):
        return None
    if isinstance(process, LgssmFactor):
        return process.system, process.system.emissions
    if isinstance(process, ProcessFactor):
        process, y = process.process, process.y
    if isinstance(process, GaussianProcess) and site["is_observed"] and process.source:
        for mask in masks:
            y = mask_values(read_observations(y, process.event_shape[0]), mask[..., None], "y")
        if np.shape(y)[-1:] == process.event_shape:  # Several sets of data make a batch too.
            process = process.expand(np.broadcast_shapes(process.batch_shape, np.shape(y)[:-1]))
        assert process.source is not None
        return process.source, y
    return None
