"""Detect covariates whose coefficients the data cannot identify."""

import numpy as np

from ssgp_bayes.model.dataset import Dataset
from ssgp_bayes.model.working_response import standardize_columns

# The factor by which the other columns may inflate the variance of a coefficient.
_MAX_VARIANCE_INFLATION = 1000


def diagnose_covariates(dataset: Dataset, has_intercept: bool) -> list[str]:
    """Find constant and collinear columns. Without an intercept, a constant is a valid column."""
    if dataset.covariates is None:
        return []
    columns = dataset.covariates.values[dataset.observed]
    if has_intercept:
        columns = standardize_columns(columns)
    else:
        scales = np.sqrt((columns**2).mean(axis=0))
        columns = columns / np.where(scales > 0, scales, np.inf)
    names, is_varying = (
        np.array([repr(name) for name in dataset.covariates.names]),
        columns.any(axis=0),
    )
    findings = []
    if not is_varying.all():
        findings.append(
            f"Constant covariate(s): {', '.join(names[~is_varying])}. A column of variance 0 "
            "is confounded with the intercept, so only the priors identify its coefficient. Remove "
            "it."
        )
    eigenvalues, eigenvectors = np.linalg.eigh(
        columns[:, is_varying].T @ columns[:, is_varying] / len(columns)
    )
    inflation = eigenvectors**2 @ (1 / np.maximum(eigenvalues, 1e-10))
    if (is_collinear := inflation > _MAX_VARIANCE_INFLATION).any():
        regressors = "the others and the intercept" if has_intercept else "the others"
        findings.append(
            f"Collinear covariates: {', '.join(names[is_varying][is_collinear])}. The variance "
            f"inflation factor is up to {inflation.max():.3g} (threshold "
            f"{_MAX_VARIANCE_INFLATION}). Each is nearly a linear combination of {regressors}, so "
            "the prior determines its coefficient. Predictions are valid while that relation "
            "holds. Remove one of them to identify the other coefficients."
        )
    return findings
