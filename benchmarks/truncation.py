"""The error of each truncated kernel's log-likelihood at each order, against the dense solver."""

from collections.abc import Iterator

import jax
import numpy as np

POINT_COUNT, NOISE = 500, 0.1
HEADER = ["Kernel", "Order", "States", "Error in nats"]


def iter_rows() -> Iterator[list[str]]:
    import ssgp_bayes as sb

    t = np.random.default_rng(0).uniform(0, 50, POINT_COUNT)
    for exact, orders in [
        (sb.periodic_kernel(period=7.0), (2, 4, 6, 8, 12)),
        (sb.rbf_kernel(), (4, 6, 8, 10, 14)),
        (sb.rational_quadratic_kernel(alpha=2.0), (2, 4, 8, 16, 24)),
    ]:
        dense = sb.GaussianProcess(exact, t, NOISE, solver="dense")
        y = dense.sample(jax.random.key(0))
        for order in orders:
            kernel = exact.replace(order=order)
            error = sb.GaussianProcess(kernel, t, NOISE).log_prob(y) - dense.log_prob(y)
            yield [
                exact.display_name,
                str(order),
                str(len(sb.to_sde(kernel).F)),
                f"{abs(error):.0e}",
            ]
