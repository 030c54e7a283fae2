"""Bayesian Gaussian processes for time series, in linear time.

Importing the package turns on JAX's float64, and has no other side effect.
"""

from typing import TYPE_CHECKING, Any

import jax

from ssgp_bayes import custom, datasets
from ssgp_bayes.distributions.factor import gp_factor
from ssgp_bayes.distributions.gaussian_process import GaussianProcess
from ssgp_bayes.distributions.latent import latent_gp
from ssgp_bayes.distributions.lgssm import (
    lgssm_factor,
    lgssm_filter,
    lgssm_log_likelihood,
    lgssm_smoother,
)
from ssgp_bayes.export.conversion import to_dynamax, to_sde
from ssgp_bayes.inference.fit import fit
from ssgp_bayes.inference.loading import load
from ssgp_bayes.inference.simulation import prior_predictive
from ssgp_bayes.inference.user_draws import from_draws, from_numpyro
from ssgp_bayes.inference.user_fit import fit_numpyro
from ssgp_bayes.kernels.brownian import brownian_kernel, integrated_brownian_kernel
from ssgp_bayes.kernels.carma import carma_kernel
from ssgp_bayes.kernels.changepoint import changepoint_kernel
from ssgp_bayes.kernels.columns import categorical_kernel
from ssgp_bayes.kernels.composite import product_kernel, sum_kernel
from ssgp_bayes.kernels.constant import constant_kernel
from ssgp_bayes.kernels.cosine import cosine_kernel
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.linear import kernel_linear, linear_kernel
from ssgp_bayes.kernels.matern import (
    kernel_matern12,
    kernel_matern32,
    kernel_matern52,
    matern12_kernel,
    matern32_kernel,
    matern52_kernel,
    matern_kernel,
)
from ssgp_bayes.kernels.multi_output import multi_output_kernel
from ssgp_bayes.kernels.paths import kernel_parameters, update_kernel_parameters
from ssgp_bayes.kernels.periodic import kernel_periodic, periodic_kernel
from ssgp_bayes.kernels.rational_quadratic import (
    kernel_rational_quadratic,
    rational_quadratic_kernel,
)
from ssgp_bayes.kernels.rbf import kernel_rbf, rbf_kernel
from ssgp_bayes.kernels.rotation import rotation_kernel
from ssgp_bayes.kernels.sho import sho_kernel
from ssgp_bayes.kernels.spectral_mixture import spectral_mixture_kernel
from ssgp_bayes.kernels.spectrum import evaluate_power_spectrum
from ssgp_bayes.kernels.structural import structural_kernel
from ssgp_bayes.likelihoods.binomial import bernoulli_likelihood, binomial_likelihood
from ssgp_bayes.likelihoods.counts import negative_binomial_likelihood, poisson_likelihood
from ssgp_bayes.likelihoods.student_t import student_t_likelihood
from ssgp_bayes.model.heteroscedastic import HeteroscedasticNoise
from ssgp_bayes.posterior.comparison import compare
from ssgp_bayes.posterior.convergence import ConvergenceWarning
from ssgp_bayes.posterior.posterior import Posterior

if TYPE_CHECKING:
    from ssgp_bayes.export.gaussian_process_ssm import GaussianProcessSSM

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "GaussianProcess",
    "GaussianProcessSSM",
    "HeteroscedasticNoise",
    "Posterior",
    "bernoulli_likelihood",
    "binomial_likelihood",
    "brownian_kernel",
    "carma_kernel",
    "categorical_kernel",
    "changepoint_kernel",
    "compare",
    "constant_kernel",
    "cosine_kernel",
    "custom",
    "datasets",
    "evaluate_kernel",
    "evaluate_power_spectrum",
    "fit",
    "fit_numpyro",
    "from_draws",
    "from_numpyro",
    "gp_factor",
    "integrated_brownian_kernel",
    "kernel_linear",
    "kernel_matern12",
    "kernel_matern32",
    "kernel_matern52",
    "kernel_parameters",
    "kernel_periodic",
    "kernel_rational_quadratic",
    "kernel_rbf",
    "latent_gp",
    "lgssm_factor",
    "lgssm_filter",
    "lgssm_log_likelihood",
    "lgssm_smoother",
    "linear_kernel",
    "load",
    "matern12_kernel",
    "matern32_kernel",
    "matern52_kernel",
    "matern_kernel",
    "multi_output_kernel",
    "negative_binomial_likelihood",
    "periodic_kernel",
    "poisson_likelihood",
    "prior_predictive",
    "product_kernel",
    "rational_quadratic_kernel",
    "rbf_kernel",
    "rotation_kernel",
    "sho_kernel",
    "spectral_mixture_kernel",
    "structural_kernel",
    "student_t_likelihood",
    "sum_kernel",
    "to_dynamax",
    "to_sde",
    "update_kernel_parameters",
]

# float32 rounds a Julian date by hours, and users' arrays are converted before any call here.
jax.config.update("jax_enable_x64", True)


def __getattr__(name: str) -> Any:
    """Import ``GaussianProcessSSM`` on first use, since importing dynamax starts JAX's backend."""
    if name != "GaussianProcessSSM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ssgp_bayes.export.gaussian_process_ssm import GaussianProcessSSM

    return GaussianProcessSSM
