"""Operation counts of a log-likelihood gradient on each solver, and the solvers' size limits.

An operation is an abstract unit of work. A count depends only on the size of the problem, so a
budget in operations gives the same results on every machine.
"""

from typing import NamedTuple

from ssgp_bayes.data.arrays import check_matrix_memory
from ssgp_bayes.data.devices import get_platform
from ssgp_bayes.kernels.base import Kernel

MAX_DENSE_ROWS = 5_000
"""Above this row count, the dense solver runs only on request or if no filter is applicable."""
MAX_DENSE_ROWS_SINGLE_EVALUATION = 15_000
"""The limit for one evaluation at known parameters, if no truncation order meets the tolerance."""
MAX_DYNAMIC_STATES = 300
"""Automatically selected truncation orders keep the number of dynamic states within this limit."""
MAX_TOTAL_STATES, MAX_TERMS = 2_000, 64
"""Limits of every filter. Terms are counted after products of sums are expanded."""
MAX_INPUT_STATES = 500
"""The limit on the dynamic states of a kernel that reads inputs."""
MIN_PARALLEL_ROWS = 200
"""From about this row count, the parallel filter has the shorter critical path, which determines
the run time on an accelerator. The value comes from counting operations, not from timing."""

_FILTER_OVERHEAD_OPERATIONS = 50_000


class FilterSize(NamedTuple):
    """The dimensions that determine the cost of a filter."""

    dynamic_state_count: int
    static_state_count: int
    """Number of time-invariant coefficients, which are marginalized as regression columns."""

    def __str__(self) -> str:
        description = f"state size {self.dynamic_state_count}"
        if not self.static_state_count:
            return description
        noun = "static state" if self.static_state_count == 1 else "static states"
        return f"{description}, plus {self.static_state_count} marginalized {noun}"


def count_filter_operations(row_count: int, size: FilterSize) -> float:
    """Return the operation count of one gradient on a Kalman filter."""
    dynamic, static = size
    per_row = 20 + 20 * dynamic + 5 * dynamic**2 + static * (20 + 3 * dynamic + 0.3 * static)
    return _FILTER_OVERHEAD_OPERATIONS + row_count * per_row


def count_dense_operations(row_count: int, kernel: Kernel) -> float:
    """Return the operation count of one gradient on the dense solver."""
    return row_count**2 * (15 + 8 * _count_leaves(kernel) + 0.02 * row_count)


def count_non_gaussian_operations(
    gaussian_operations: float, row_count: int, uses_expectation_propagation: bool
) -> float:
    """Return the operation count of one gradient under a non-Gaussian likelihood.

    ``gaussian_operations`` is the count for the same kernel and rows with Gaussian noise.
    """
    if uses_expectation_propagation:
        return 10 * gaussian_operations + 4_000 * row_count
    return 7 * gaussian_operations + 300 * row_count


def should_use_parallel_filter(row_count: int) -> bool:
    return row_count >= MIN_PARALLEL_ROWS and get_platform() != "cpu"


def check_dense_memory(kernel: Kernel, row_count: int, thread_count: int, reason: str) -> None:
    """Raise if ``thread_count`` concurrent gradients on the dense solver would exhaust memory."""
    # A gradient stores the covariance, its Cholesky factor, its inverse and each leaf's residuals.
    matrix_count = (4 + 2 * _count_leaves(kernel)) * thread_count
    subject = f"The dense solver, used because {reason},"
    check_matrix_memory(matrix_count, row_count, row_count, subject)


def _count_leaves(kernel: Kernel) -> int:
    return len(list(kernel.iter_leaves()))
