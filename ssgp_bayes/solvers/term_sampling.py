"""Joint draws of one term of a sum of kernels, given observations of the whole sum."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.kernels.composite import sum_kernel
from ssgp_bayes.kernels.constant import constant_kernel
from ssgp_bayes.solvers.kalman import append_targets
from ssgp_bayes.solvers.problem import PredictionMode, PredictionTargets, Problem, Rows, Solver


@partial(jax.jit, static_argnums=(4, 5))
def sample_term(
    solver: Solver,
    problem: Problem,
    y: FloatArray,
    targets: PredictionTargets,
    index: int,
    center: bool,
    key: PRNGKeyArray,
) -> Float[Array, " targets"]:
    """Draw the component ``index`` of a prediction with ``PredictionMode(split=True, center)``.

    By Matheron's rule, it is a prior draw plus the prediction from ``y`` minus simulated data.
    """
    term_key, other_key, noise_key = jax.random.split(key, 3)
    terms, rows = list(problem.kernel.get_summands().values()), problem.rows
    term, zero, is_observed = terms.pop(index), jnp.zeros(()), ~jnp.isnan(y)

    def sample_prior(problem: Problem, rows: Rows, key: PRNGKeyArray) -> Array:
        """Draw without noise at ``rows``, by conditioning on one missing row."""
        first_row = jax.tree.map(lambda leaf: leaf[:1] if leaf.ndim else leaf, rows)
        x = jnp.concatenate([first_row.x, rows.x])
        order = SortOrder.from_times(x) if x.ndim == 1 else SortOrder()
        targets = PredictionTargets.from_rows(rows, order)
        problem = problem._replace(rows=first_row)
        return solver.sample_conditional(problem, jnp.full(1, jnp.nan), targets, False, key)

    all_rows = append_targets(rows, targets.to_rows(False))._replace(
        mean=zero, y_error=zero, design=None, loading=None
    )
    if rows.intervals is not None or targets.intervals is not None:
        parts = (
            jnp.zeros((len(x.x), 0)) if x.intervals is None else x.intervals
            for x in (rows, targets)
        )
        all_rows = all_rows._replace(intervals=block_diag(*parts))
    values = sample_prior(
        Problem(term, problem.noise, all_rows, lag=problem.lag), all_rows, term_key
    )
    at_data, at_targets = jnp.split(values, [len(y)])
    others = problem._replace(kernel=sum_kernel(*terms, constant_kernel(zero)))
    simulated = sample_prior(others, rows, other_key)
    simulated += at_data * (1.0 if rows.loading is None else rows.loading)
    simulated += jnp.hypot(problem.noise, rows.y_error) * jax.random.normal(noise_key, y.shape)
    if center:
        at_targets -= at_data.mean(where=is_observed)
    mode = PredictionMode(split=True, center=center)
    correction = solver.predict(problem, y - simulated, targets, mode).mean[:, index]
    return at_targets * (1.0 if targets.loading is None else targets.loading) + correction
