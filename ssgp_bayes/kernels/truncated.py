"""Kernels whose state-space form is a truncated expansion."""

import numbers
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import equinox as eqx

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.statespace.model import StateSpace


class TruncatedKernel(Kernel):
    """A kernel whose state-space form is truncated at ``order``. ``covariance`` is exact."""

    order: int | None = eqx.field(default=None, static=True, kw_only=True)
    valid_orders: ClassVar[range]
    order_step: ClassVar[int] = 1
    """An automatically selected order is a multiple of this value."""

    def __check_init__(self) -> None:
        order, first, last = self.order, self.valid_orders[0], self.valid_orders[-1]
        if order is not None and not (
            isinstance(order, numbers.Integral) and order in self.valid_orders
        ):
            raise ValueError(
                f"order is {order!r}, but for {self.display_name} it must be an integer from "
                f"{first} to {last}. Omit order to select it automatically."
            )

    @abstractmethod
    def build_expansion(self, order: int) -> StateSpace:
        """Return the state-space form of the expansion, truncated at ``order``."""

    @abstractmethod
    def estimate_truncation_error(self, order: int, information: float, span: float) -> float:
        """Return an approximate bound on the log-likelihood error at ``order``, in nats.

        ``information`` is the sum of the inverse noise variances of the data, and ``span`` is their
        time range. The computation uses NumPy, and returns NaN if it depends on a value that is
        NaN.
        """

    def select_spectrum_order(self) -> int:
        """Return an order at which the expansion gives the power spectrum accurately."""
        return self.valid_orders[-1]

    def state_space(self) -> StateSpace:
        assert self.order is not None, "Solver selection must set order first."
        return self.build_expansion(self.order)


def set_truncation_orders(kernel: Kernel, orders: Mapping[str, int]) -> Kernel:
    """Return ``kernel`` with the truncation ``orders``, which are keyed by leaf prefix."""
    if not orders:
        return kernel
    return kernel.map_leaves(
        lambda prefix, leaf: leaf.replace(order=orders[prefix]) if prefix in orders else leaf
    )


def get_truncated_leaves(kernel: Kernel) -> dict[str, TruncatedKernel]:
    """Return the leaves whose state-space form is a truncated expansion, keyed by prefix."""
    return {
        prefix: leaf for prefix, leaf in kernel.iter_leaves() if isinstance(leaf, TruncatedKernel)
    }
