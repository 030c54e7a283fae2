"""The solver for the likelihoods of many parameter sets at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jaxtyping import Array, Float

from ssgp_bayes.kalman import batched
from ssgp_bayes.kalman.linear_terms import Marginal
from ssgp_bayes.solvers.kalman import KalmanSolver
from ssgp_bayes.solvers.problem import Problem, Solver

_uses_batched_solvers = ContextVar("uses_batched_solvers", default=False)


class BatchedKalmanSolver(KalmanSolver):
    """A ``KalmanSolver`` whose likelihood runs in SIMD lanes under ``vmap``, on a CPU.

    The likelihood has values only, and is not for differentiation.
    """

    def compute_marginal(self, problem: Problem, y: Float[Array, " n"]) -> Marginal:  # type: ignore[override]
        return batched.compute_marginal(*self._build_likelihood_inputs(problem, y))

    def log_likelihood(self, problem: Problem, y: Float[Array, " n"]) -> Float[Array, ""]:  # type: ignore[override]
        return self.compute_marginal(problem, y).log_likelihood


@contextmanager
def use_batched_solvers(is_enabled: bool) -> Iterator[None]:
    """Set whether ``adapt_solver`` batches, for the processes that a user's model builds."""
    with _uses_batched_solvers.set(is_enabled):
        yield


def adapt_solver(solver: Solver) -> Solver:
    """Return ``solver``, or its batched form under ``use_batched_solvers``."""
    if _uses_batched_solvers.get() and type(solver) is KalmanSolver:
        return BatchedKalmanSolver(solver.marginalize_static_states)
    return solver
