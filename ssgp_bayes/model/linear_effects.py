"""The covariates' effect, and the Gaussian coefficients that the solver integrates out."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kalman.linear_terms import Marginal
from ssgp_bayes.kernels.parameters import MEAN as ANY_NUMBER
from ssgp_bayes.kernels.parameters import Parameter, check_support
from ssgp_bayes.model.outputs import OutputParameters
from ssgp_bayes.solvers.problem import Problem

COEFFICIENTS = "coefficients"

LowRankGaussian = tuple[FloatArray, FloatArray]
"""The mean of a Gaussian, and its loadings on standard normals along a last axis."""


def is_marginalized_prior(prior: Parameter) -> bool:
    """Return whether a solver can integrate out a mean or coefficients with this prior."""
    return type(prior) in (dist.Normal, dist.MultivariateNormal)


def read_coefficient_prior(prior: Any, count: int) -> dist.Distribution:
    """Return ``prior`` as a prior on ``count`` coefficients. A scalar prior holds for each."""
    if prior.shape() not in [(), (count,)]:
        raise ValueError(
            f"The prior of coefficients has shape {prior.shape()}, but there are {count} "
            "covariates. Give a prior on one number, or on one for each column."
        )
    check_support(prior, ANY_NUMBER, COEFFICIENTS)
    base = prior
    while type(base) in (dist.Independent, dist.ExpandedDistribution):
        base = base.base_dist
    if type(base) is dist.Normal:
        return dist.Normal(
            *(np.broadcast_to(x, count).astype(float) for x in (base.loc, base.scale))
        )
    return prior if prior.shape() else prior.expand([count])


class LinearEffect(NamedTuple):
    """The term ``(covariates − center) (loc + scale_tril b)``, where ``b`` is standard normal.

    The model's constant is the level at ``center``. The posterior's ``mean`` is the level at zero.
    """

    center: FloatArray
    loc: FloatArray
    scale_tril: FloatArray

    @classmethod
    def from_coefficients(cls, center: FloatArray, coefficients: Parameter) -> LinearEffect:
        """Build the effect from a normal prior to marginalize, or from numbers."""
        if type(coefficients) is dist.Normal:
            return cls(center, coefficients.loc, coefficients.scale * np.eye(len(center)))
        if is_marginalized_prior(coefficients):
            return cls(center, coefficients.loc, coefficients.scale_tril)
        return cls(center, coefficients, np.zeros((len(center), 0)))

    def compute_offset(self, covariates: FloatArray) -> FloatArray:
        """Return the known part of the effect at each row."""
        return (covariates - self.center) @ self.loc

    def compute_design(self, covariates: FloatArray) -> FloatArray:
        """Return the design matrix of ``b``."""
        return (covariates - self.center) @ self.scale_tril


def extract_marginalized_posterior(
    problem: Problem,
    effect: LinearEffect | None,
    marginal: Marginal,
    outputs: OutputParameters | None = None,
) -> dict[str, LowRankGaussian]:
    """Return the posterior of the coefficients and the mean, if the solver marginalized them.

    With ``outputs``, the mean has one entry for each. ``problem.rows.mean`` must be the prior mean
    of the constant, without ``effect``.
    """
    posterior: dict[str, LowRankGaussian] = {}
    shift: LowRankGaussian = (np.zeros(()), np.zeros(()))
    effect_start = len(marginal.mean) - (effect.scale_tril.shape[1] if effect else 0)
    if effect is not None:
        mean = effect.loc + effect.scale_tril @ marginal.mean[effect_start:]
        loadings = effect.scale_tril @ marginal.covariance_factor[effect_start:]
        shift = effect.center @ mean, effect.center @ loadings
        if effect.scale_tril.size:
            posterior[COEFFICIENTS] = mean, loadings
    level, scale = problem.rows.mean, problem.mean_scale
    index: int | slice = 0
    if outputs is not None:
        level, scale = outputs.level, outputs.level_scale
        index = slice(effect_start - outputs.column_count, effect_start)
    if scale is not None:
        loadings = (scale * marginal.covariance_factor[index].T).T
        posterior["mean"] = level + scale * marginal.mean[index] - shift[0], loadings - shift[1]
    return posterior
