"""The kernel at the posterior medians."""

from collections.abc import Mapping

import numpy as np

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters
from ssgp_bayes.model.pooling import POPULATION
from ssgp_bayes.model.resolved import ResolvedModel


def build_median_kernel(
    kernel: Kernel,
    model: ResolvedModel,
    variables: Mapping[str, np.ndarray],
    modes: np.ndarray | None,
    series_index: int | None,
) -> Kernel:
    """Return ``kernel`` at the medians of the draws in the highest-weight mode.

    Under partial pooling they are those of one series or, for ``None``, of the population.
    """
    suffix = POPULATION if model.pooling and series_index is None else ""
    medians = {}
    for path in get_parameter_entries(kernel):
        if path not in model.mean_sites and (values := variables.get(path + suffix)) is not None:
            if model.pooling and series_index is not None:
                values = values[:, :, series_index]
            is_selected = np.ones(values.shape[:2], bool) if modes is None else modes == modes.min()
            medians[path] = np.median(values[is_selected], axis=0)
    return update_kernel_parameters(kernel, medians)
