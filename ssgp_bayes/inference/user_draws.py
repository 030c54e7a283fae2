"""Build a posterior from the draws of a user's own NumPyro model."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, Predictive

from ssgp_bayes.data.arrays import check_count
from ssgp_bayes.data.isolation import isolate_global_state, warn_caller
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.inference.external_draws import read_external_draws
from ssgp_bayes.inference.reading import read_model
from ssgp_bayes.inference.truncation_control import (
    summarize_truncation_error,
)
from ssgp_bayes.kernels.parameters import format_precisely
from ssgp_bayes.kernels.truncated import set_truncation_orders
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.plan import Plan, TruncationReport
from ssgp_bayes.model.user_model import UserModel
from ssgp_bayes.posterior.circular import CIRCULAR_ATTRIBUTE, is_circular, unwrap_angles
from ssgp_bayes.posterior.convergence import (
    REACHED_MAX_DEPTH,
    ConvergenceWarning,
    diagnose_multimodality,
    diagnose_sampling,
)
from ssgp_bayes.posterior.groups import label_draws, to_idata
from ssgp_bayes.posterior.posterior import Posterior
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.solvers.coordinates import adapt_to_coordinates
from ssgp_bayes.solvers.selection import select_reference_solver
from ssgp_bayes.solvers.truncation import collect_truncated_terms

Arrays = dict[str, np.ndarray]

_TRUNCATION_CHECK_DRAW_COUNT = 24
_ARVIZ_STATISTIC_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}


class UserDraws(NamedTuple):
    """The draws of a user's model, and what their sampler reports."""

    variables: Arrays
    statistics: Arrays | None
    """The sampler's statistics, or ``None`` if the draws are not from chains."""
    method: str
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    modes: np.ndarray | None = None


@isolate_global_state
def from_numpyro(
    result: MCMC | tuple[Any, Mapping[str, Any]],
    model_args: tuple[Any, ...] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    site: str | None = None,
    *,
    model: Callable[..., Any] | None = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> Posterior:
    """Return the :class:`Posterior` of your own model of a Gaussian process or a dynamax model.

    It must have a ``gp_factor``, an observed ``GaussianProcess``, a ``latent_gp`` or an
    ``lgssm_factor``. A batch of processes becomes several series, numbered from 0.

    Args:
        result: An ``MCMC`` that has run, or ``(guide, params)`` after SVI.
        model_args: With ``model_kwargs``, the arguments that the model was fitted with.
        site: Which process to predict from, if the model has several.
        model: The model, if the guide is not one of NumPyro's automatic ones, which know it.
        draws: The number of draws to take from a guide, with ``seed``.

    Warns:
        ConvergenceWarning: If the chains have not converged, or a truncation order was too low.

    Example:
        >>> def model(t, y):
        ...     kernel = sb.matern12_kernel(1.0, dist.LogNormal())
        ...     sb.gp_factor("y", kernel, t, y, noise=0.5)
        >>> data = np.array([0.0, 1.0, 2.0]), np.array([0.5, 1.0, 0.2])
        >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=500, num_samples=3000)
        >>> mcmc.run(jax.random.key(0), *data)
        >>> list(sb.from_numpyro(mcmc, model_args=data).summary().index)
        ['length_scale']
    """
    arguments = tuple(model_args), dict(model_kwargs or {})
    params: Mapping[str, Any]
    if isinstance(result, MCMC):
        model, params = model or getattr(result.sampler, "model", None), {}
        variables, statistics, method = _read_mcmc(result)
    elif isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        model, params = model or getattr(result[0], "model", None), result[1]
        variables, statistics = _sample_guide(result[0], params, draws, seed, *arguments), None
        method = f"your SVI guide, {draws:,} draws"
    else:
        raise TypeError("result must be an MCMC that has run, or (guide, svi_result.params).")
    if model is None:
        raise ValueError("result does not know its model. Pass it as model=.")
    user_model = UserModel(partial(model, *arguments[0], **arguments[1]), site, params)
    return build_posterior(user_model, UserDraws(variables, statistics, method), progress)


@isolate_global_state
def from_draws(
    draws: Any,
    model: Callable[..., Any],
    model_args: tuple[Any, ...] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    site: str | None = None,
    *,
    progress: bool = True,
) -> Posterior:
    """Return the :class:`Posterior` of your own NumPyro model, from any sampler's draws.

    Args:
        draws: A dict with a ``(chain, draw, ...)`` array for each latent site, in its own units and
            not in unconstrained ones. Or ArviZ's ``DataTree``, whose ``sample_stats`` are kept.
            Deterministic sites are computed again, and other variables are ignored.
        model: The model. It and the other arguments are as in :func:`from_numpyro`.

    Warns:
        ConvergenceWarning: If the chains have not converged, or a truncation order was too low.

    Example:
        >>> def model(t, y):
        ...     kernel = sb.matern12_kernel(1.0, dist.LogNormal())
        ...     sb.gp_factor("y", kernel, t, y, noise=0.5)
        >>> draws = {"length_scale": np.random.default_rng(0).lognormal(size=(4, 500))}
        >>> dict(sb.from_draws(draws, model, ([0, 1, 2], [0.5, 1.0, 0.2])).predict([3]).sizes)
        {'time': 1}
    """
    user_model = UserModel(partial(model, *model_args, **(model_kwargs or {})), site, {})
    variables, statistics = read_external_draws(draws, user_model)
    chain_count, draw_count = next(iter(variables.values())).shape[:2]
    method = f"your sampler, {chain_count} × {draw_count:,} draws"
    return build_posterior(user_model, UserDraws(variables, statistics, method), progress)


def build_posterior(model: UserModel, draws: UserDraws, progress: bool) -> Posterior:
    """Return the checked posterior of ``model``, and emit any convergence warning."""
    if not draws.variables:
        raise ValueError("The model has no sampled site. For fixed parameters, use sb.fit.")
    process_site = model.find_process({name: x[0, 0] for name, x in draws.variables.items()})
    trace = process_site.trace
    params = {name: value for name, value in model.params.items() if name in trace}
    model = dataclasses.replace(model, site=process_site.site, params=params)
    variables = {name: draws.variables[name] for name in trace if name in draws.variables}
    priors = {name: trace[name]["fn"] for name in variables if trace[name]["type"] == "sample"}
    shape = next(iter(variables.values())).shape[:2]
    state, kernel = read_model(model, process_site, variables, shape, progress)
    dataset, selection = state.dataset, state.selection
    labeled = label_draws(variables, dataset, {})
    for name in filter(lambda name: is_circular(priors[name]), priors):
        labeled[name].attrs[CIRCULAR_ATTRIBUTE] = 1
        variables[name] = unwrap_angles(variables[name])
    idata = to_idata(labeled, draws.statistics, dataset)
    collection = SeriesCollection.from_state(state, kernel, idata["posterior"].to_dataset())
    # A latent_gp is an exact draw from its truncated kernel, and has no likelihood to compare.
    is_truncated = selection.orders and not dataset.is_latent
    truncation = _measure_truncation_error(collection) if is_truncated else None
    warnings = [
        *draws.warnings,
        *(diagnose_sampling(idata) if draws.statistics is not None else []),
    ]
    warnings += [truncation.warning] if truncation and truncation.warning else []
    plan = Plan.from_dataset(
        dataset,
        {},
        {name: format_precisely(prior) for name, prior in priors.items()},
        selection,
        truncation,
        draws.method,
        draws.notes,
        (*warnings, *diagnose_multimodality(variables, draws.modes)),
    )
    if warnings:
        warn_caller(" ".join(warnings), ConvergenceWarning)
    return Posterior(idata, kernel, dataclasses.replace(plan, warning=" ".join(warnings)), state)


def _read_mcmc(mcmc: MCMC) -> tuple[Arrays, Arrays, str]:
    if mcmc.last_state is None:
        raise ValueError("The MCMC has no draws yet. Call its run method first.")
    variables = jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))
    extra = mcmc.get_extra_fields(group_by_chain=True)
    statistics = {
        arviz_name: np.asarray(extra[name])
        for name, arviz_name in _ARVIZ_STATISTIC_NAMES.items()
        if name in extra
    }
    if "n_steps" in statistics and isinstance(mcmc.sampler, NUTS):
        # NumPyro has no public attribute for the depth. A pair is for warm-up and for sampling.
        max_depth = np.ravel(mcmc.sampler._max_tree_depth)[-1]
        statistics[REACHED_MAX_DEPTH] = statistics["n_steps"] == 2**max_depth - 1
    shape = mcmc.num_chains, mcmc.num_samples // mcmc.thinning
    statistics.setdefault("diverging", np.zeros(shape, dtype=bool))
    return (
        variables,
        statistics,
        f"your {type(mcmc.sampler).__name__}, {shape[0]} × {shape[1]:,} draws",
    )


def _sample_guide(
    guide: Any, params: Any, draws: int, seed: int, args: Any, kwargs: dict[str, Any]
) -> Arrays:
    check_count(draws, "draws", minimum=1)
    key = make_key(seed)
    if hasattr(guide, "sample_posterior"):
        drawn = guide.sample_posterior(key, params, *args, sample_shape=(draws,), **kwargs)
    else:
        drawn = Predictive(guide, params=params, num_samples=draws)(key, *args, **kwargs)
    return {name: np.asarray(values)[None] for name, values in drawn.items()}


def _measure_truncation_error(collection: SeriesCollection) -> TruncationReport:
    """Compare the log-likelihood, summed over the series, with that of a reference solver."""
    by_series = []
    for member in collection.members:
        build_problem = member.make_problem_builder()
        indices = member.select_draws(_TRUNCATION_CHECK_DRAW_COUNT).ravel()
        conditionals = [build_problem(member.get_draw(index)) for index in indices]
        by_series.append(jax.tree.map(np.asarray, conditionals))
    problems = [conditional.problem for series in by_series for conditional in series]
    longest = max(problems, key=lambda problem: len(problem.rows.x))
    terms, selection = collect_truncated_terms(problems), collection.members[0].selection
    reference = select_reference_solver(longest, terms, selection.orders, 1, len(by_series))

    def compute_error(conditional: ConditionalProblem) -> float:
        problem, y = conditional.problem, conditional.y
        exact = problem._replace(kernel=set_truncation_orders(problem.kernel, reference.orders))
        # Times that depend on the parameters are not sorted.
        solver, reference_solver = (
            adapt_to_coordinates(x.solver, True) for x in (selection, reference)
        )
        return float(solver.log_likelihood(problem, y) - reference_solver.log_likelihood(exact, y))

    errors = np.sum([list(map(compute_error, series)) for series in by_series], axis=0)
    return summarize_truncation_error(errors, terms, selection, reference)
