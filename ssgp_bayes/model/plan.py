"""The report of a fit's priors, solver, approximations and inference method."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpyro.distributions import Distribution

from ssgp_bayes.data.durations import Duration
from ssgp_bayes.kernels.parameters import format_precisely, is_prior
from ssgp_bayes.kernels.paths import get_parameter_entries
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.linear_effects import COEFFICIENTS, is_marginalized_prior
from ssgp_bayes.model.pooling import POPULATION, SPREAD
from ssgp_bayes.solvers.cost import FilterSize
from ssgp_bayes.solvers.selection import SolverSelection

MAX_ERROR_NATS = 0.05
"""The largest accepted standard deviation, across draws, of the log-likelihood's error."""


@dataclass(frozen=True)
class TruncationReport:
    """The orders of the kernel's truncated expansions, and the measured truncation error."""

    orders: dict[str, int]
    """The truncation order of each term, by the term's label."""
    error: float
    """The standard deviation across draws of the log-likelihood's error, in nats."""
    reference: str
    """The solver or the higher orders against which the error was measured."""
    draws: int
    """The number of draws at which the error was measured."""

    @property
    def warning(self) -> str | None:
        """The warning for an error above ``MAX_ERROR_NATS``, which only a user's order can give."""
        if self.error <= MAX_ERROR_NATS:
            return None
        return (
            f"The order that was set is too low: the truncation error is {self.error:.2g} nats "
            f"(threshold {MAX_ERROR_NATS}). Increase order=, or omit it so that sb.fit chooses it."
        )

    def __str__(self) -> str:
        terms = ", ".join(f"{label} at order {order}" for label, order in self.orders.items())
        measure = f"sd over {self.draws} draws, against {self.reference}"
        return f"{terms}; measured error {self.error:.1e} nats ({measure})"


@dataclass(frozen=True)
class LikelihoodApproximationReport:
    """How the latent function was marginalized under a non-Gaussian likelihood.

    Each error is the standard deviation across draws of the log-likelihood's error, in nats.
    """

    likelihood: str
    scheme: str
    """The approximation of the marginal likelihood that the sampler evaluated."""
    laplace_error: float | None = None
    """The error of the Laplace approximation against expectation propagation."""
    error: float | None = None
    """The error of expectation propagation by importance sampling, or ``None`` if unmeasured."""
    resolution: float | None = None
    """The smallest error that importance sampling can distinguish from Monte Carlo noise."""
    reweighted_to: str | None = None
    """The target of the importance resampling, or ``None`` if the draws were not reweighted."""
    efficiency: float = 1.0
    """The effective sample size of the importance weights, as a fraction of the draws."""

    def __str__(self) -> str:
        lines = [f"{self.likelihood}; the latent function is marginalized by {self.scheme}"]
        if self.laplace_error is not None:
            lines.append(
                f"Laplace approximation error {self.laplace_error:.2g} nats, against expectation "
                "propagation"
            )
        if self.error is not None:
            lines.append(
                f"expectation propagation error {self.error:.2g} nats, by importance sampling "
                f"(resolution {self.resolution:.2g} nats)"
            )
        elif self.resolution is not None:
            lines.append(
                "expectation propagation error not measured: importance sampling was too noisy"
            )
        if self.reweighted_to:
            lines.append(f"reweighted to {self.reweighted_to}, at {self.efficiency:.0%} efficiency")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Plan:
    """The printable report of a fit: its fixed values, priors, solver and approximations."""

    rows: int
    observed: int
    time_unit: str | None
    fixed: dict[str, str]
    priors: dict[str, str]
    solver: str
    reason: str
    states: int | None
    """The state dimension, or ``None`` for the dense solver."""
    columns: int
    """The number of static states, which are marginalized as regression columns."""
    approximation: TruncationReport | None
    method: str
    notes: tuple[str, ...]
    """The restarts and other corrections that the fit made."""
    findings: tuple[str, ...] = ()
    """The problems that the fit could not correct, and any multimodality."""
    route: LikelihoodApproximationReport | None = None
    """``None`` for Gaussian data, where the latent function is marginalized exactly."""
    grouping: str = ""
    """The numbers of series and outputs, and the pooling, as a phrase of the printed report."""
    failed: dict[str, str] = field(default_factory=dict)
    """The error message of each series that was excluded, by its label as a string."""
    warning: str = ""
    """The text of the ``ConvergenceWarning`` that ``fit`` emitted, if any."""
    model_notes: tuple[str, ...] = ()
    """The transform and the seasons that were chosen from the data, each with its reason."""

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        fixed: dict[str, str],
        priors: dict[str, str],
        selection: SolverSelection,
        truncation: TruncationReport | None,
        method: str,
        notes: tuple[str, ...],
        findings: tuple[str, ...],
        pooling: str | None = None,
    ) -> Plan:
        """Build a plan, with the counts from ``dataset`` and the solver from ``selection``."""
        size = selection.size
        return cls(
            rows=len(dataset.y),
            observed=int(dataset.observed.sum()),
            time_unit=dataset.times.unit,
            fixed=fixed,
            priors=priors,
            solver=selection.solver.name,
            reason=selection.reason,
            states=size.dynamic_state_count if size else None,
            columns=size.static_state_count if size else 0,
            approximation=truncation,
            method=method,
            notes=notes,
            findings=findings,
            grouping=describe_grouping(dataset, pooling),
        )

    def __repr__(self) -> str:
        missing = f", {self.rows - self.observed:,} missing" if self.rows > self.observed else ""
        unit = f"; times and time scales in {self.time_unit}" if self.time_unit else ""
        size = "" if self.states is None else f"; {FilterSize(self.states, self.columns)}"
        sections = {
            "Data:": f"{self.observed:,} observations{missing}{self.grouping}{unit}",
            "Model:": "\n".join(self.model_notes),
            "Solver:": f"{self.solver}, because {self.reason}{size}",
            "Truncation:": self.approximation,
            "Likelihood:": self.route,
            "Method:": "\n".join([self.method, *self.notes, *self.findings]),
        }
        texts = {heading: str(value) for heading, value in sections.items() if value}
        indent = max(map(len, texts)) + 1
        lines = [
            heading.ljust(indent) + text.replace("\n", "\n" + " " * indent)
            for heading, text in texts.items()
        ]
        width = max(map(len, [*self.fixed, *self.priors]), default=0)
        for heading, sign, table in [("Fixed:", "=", self.fixed), ("Priors:", "~", self.priors)]:
            if table:
                lines.append(heading)
                lines += [f"  {site:<{width}} {sign} {text}" for site, text in table.items()]
        return "\n".join(lines)


def describe_grouping(dataset: Dataset, pooling: str | None) -> str:
    """Return the value of ``Plan.grouping``."""
    text = f", of {len(dataset.outputs.names)} outputs" if dataset.outputs else ""
    text += f", in {len(dataset.labels.names):,} series" if dataset.labels else ""
    return text + (f' with pooling="{pooling}"' if pooling else "")


def make_plan(
    model: BoundModel,
    selection: SolverSelection,
    truncation: TruncationReport | None,
    method: str,
    notes: tuple[str, ...],
    findings: tuple[str, ...],
    likelihood_report: LikelihoodApproximationReport | None,
    pooling: str | None,
) -> Plan:
    """Build the plan of a call to ``fit``."""
    fixed, priors = _describe_parameters(model, is_pooled=bool(pooling))
    plan = Plan.from_dataset(
        model.dataset, fixed, priors, selection, truncation, method, notes, findings, pooling
    )
    return replace(plan, route=likelihood_report, model_notes=model.notes)


def _describe_parameters(
    model: BoundModel, is_pooled: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the values of ``Plan.fixed`` and ``Plan.priors``."""
    fixed: dict[str, str] = {}
    priors = {site: format_precisely(prior) for site, prior in model.function_priors.items()}
    resolved = model.model
    computed_sites = list(resolved.derived_paths)
    if any(site in resolved.priors for site in resolved.mean_sites):
        computed_sites.append("mean")
    units = _get_time_units(model)
    for site, value in model.get_site_values().items():
        if site in computed_sites:
            priors.setdefault(site, "computed by your function")
        elif site in model.listed_sites:
            (priors if is_prior(value) else fixed)[site] = "as given for each series"
        elif is_prior(value):
            remarks = _list_prior_remarks(model, site, value, is_pooled)
            if site in units:
                remarks.append(f"in {units[site]}")
            priors[site] = _append_remarks(format_precisely(value), remarks)
        elif site == "mean" and np.ndim(value):
            fixed[site] = "one value per row"
        else:
            fixed[site] = format_precisely(value) + (f" {units[site]}" if site in units else "")
            if site in model.default_sites:
                fixed[site] += "  (held constant: only one variance of a product is identifiable)"
    if pooling := resolved.pooling:
        for site, spread in zip(pooling.sites, pooling.spreads, strict=True):
            priors[pooling.format_site(site, POPULATION)] = priors.pop(site)
            remarks = ["on the log scale"] if site in pooling.log_scale_sites else []
            text = _append_remarks(format_precisely(spread), remarks)
            priors[pooling.format_site(site, SPREAD)] = text
    return fixed, priors


def _get_time_units(model: BoundModel) -> dict[str, str]:
    """Return the unit of each time-scale parameter that does not print its own, by path."""
    time_unit = model.dataset.times.unit
    return {
        path: time_unit
        for path, (value, role) in get_parameter_entries(model.kernel).items()
        if time_unit and role.in_time_units and not isinstance(value, Duration)
    }


def _list_prior_remarks(
    model: BoundModel, site: str, prior: Distribution, is_pooled: bool
) -> list[str]:
    """Return the remarks that follow the prior of ``site`` in the printed plan."""
    resolved, remarks = model.model, []
    is_mean = site in resolved.get_sites("mean")
    if site in model.default_sites:
        remarks.append("default")
        if is_mean and is_pooled:
            remarks.append("shown for the first series")
    remarks += [f"below {upper}" for lower, upper in resolved.ordering if lower == site]
    if (is_mean or site == COEFFICIENTS) and is_marginalized_prior(prior):
        remarks.append("marginalized")
    if is_mean and resolved.covariate_center is not None and resolved.covariate_center.any():
        remarks.append("at the covariate means")
    return remarks


def _append_remarks(text: str, remarks: list[str]) -> str:
    return f"{text}  ({', '.join(remarks)})" if remarks else text
