"""The solver that runs the Kalman filter as a parallel scan, for accelerators."""

from ssgp_bayes.solvers.kalman import KalmanSolver


class ParallelSolver(KalmanSolver):
    """Exact inference in logarithmic depth.

    Only prior sampling remains sequential. Whether a noiseless row is already determined depends on
    the exact covariance before it, which is not available to any block until the scan has finished.
    """

    name = "parallel"
    parallel = True
