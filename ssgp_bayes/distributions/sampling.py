"""Sample the priors among a process's arguments, each at a NumPyro site."""

from typing import Any

import numpyro
from numpyro.distributions import Distribution

from ssgp_bayes.distributions.shapes import PerMember, check_dimension_axis, get_plate_shape
from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.parameters import Parameter, Role, is_prior, read_parameter
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters


def sample_if_prior(site: str, value: Parameter) -> Any:
    """Sample ``value`` at ``site`` if it is a prior, with its batch axes as event axes."""
    if not is_prior(value):
        return value
    return numpyro.sample(site, value.to_event() if value.batch_shape else value)


def _sample_in_plates(site: str, prior: Distribution) -> Any:
    """Sample ``prior`` per plate member or, outside plates, with its batch axes as event axes."""
    return numpyro.sample(site, prior) if get_plate_shape() else sample_if_prior(site, prior)


def sample_per_member(site: str, value: Parameter, role: Role) -> Any:
    """Replace a prior on ``noise`` or ``mean`` with one draw per member of the batch."""
    if not is_prior(value):
        return value
    return PerMember(_sample_in_plates(site, read_parameter(value, role, site, allow_batch=True)))


def get_kernel_priors(kernel: Kernel) -> dict[str, Distribution]:
    return {
        path: value for path, (value, _) in get_parameter_entries(kernel).items() if is_prior(value)
    }


def sample_kernel(kernel: Kernel) -> Kernel:
    """Replace each prior in ``kernel`` with a draw, at the site named by the parameter's path."""
    draws = {
        path: sample_if_prior(path, prior) for path, prior in get_kernel_priors(kernel).items()
    }
    return update_kernel_parameters(kernel, draws)


def sample_kernel_per_member(kernel: Kernel, dimension_count: int) -> Kernel:
    """Replace each prior in ``kernel`` with one draw per member of the enclosing plates."""
    plate_shape, entries = get_plate_shape(), get_parameter_entries(kernel)
    if not plate_shape:
        return sample_kernel(kernel)

    def sample_parameter(path: str, prior: Distribution) -> Any:
        role = entries[path].role
        count = role.entry_count or dimension_count
        if count == 1 or not role.may_be_vector or prior.event_shape:
            return numpyro.sample(path, prior)
        if prior.batch_shape[-1:] in [(1,), (count,)]:
            check_dimension_axis(prior.batch_shape, f"The prior of {path}", plate_shape)
            return numpyro.sample(path, prior.to_event(1))
        return numpyro.sample(path, prior)[..., None]

    draws = {
        path: sample_parameter(path, prior) for path, prior in get_kernel_priors(kernel).items()
    }
    return update_kernel_parameters(kernel, draws)
