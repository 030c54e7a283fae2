"""The keys under which a saved file holds NumPyro's distributions and transforms.

A key never changes once it is released. If NumPyro renames a class or an argument, only its side
of the table changes. Classes are looked up by name on use, so that a class that NumPyro removes
affects only the files that hold it.
"""

from collections.abc import Mapping
from typing import NamedTuple


class ConstructorKeys(NamedTuple):
    """The name of a NumPyro class, and the constructor argument that each file key holds."""

    class_name: str
    arguments: Mapping[str, str]


def _define_keys(class_name: str, *keys: str, **renamed_arguments: str) -> ConstructorKeys:
    """Map each of ``keys`` to the argument of that name, and each keyword to the one it names."""
    return ConstructorKeys(class_name, {key: key for key in keys} | renamed_arguments)


DISTRIBUTION_KEYS: Mapping[str, ConstructorKeys] = {
    "asymmetric_laplace": _define_keys("AsymmetricLaplace", "loc", "scale", "asymmetry"),
    "asymmetric_laplace_quantile": _define_keys(
        "AsymmetricLaplaceQuantile", "loc", "scale", "quantile"
    ),
    "beta": _define_keys("Beta", "concentration1", "concentration0"),
    "beta_proportion": _define_keys("BetaProportion", "mean", "concentration"),
    "car": _define_keys(
        "CAR", "loc", "correlation", "conditional_precision", "adj_matrix", "is_sparse"
    ),
    "categorical_logits": _define_keys("CategoricalLogits", "logits"),
    "categorical_probs": _define_keys("CategoricalProbs", "probs"),
    "cauchy": _define_keys("Cauchy", "loc", "scale"),
    "chi2": _define_keys("Chi2", "df"),
    "circulant_normal": _define_keys("CirculantNormal", "loc", "covariance_row", "covariance_rfft"),
    "dagum": _define_keys("Dagum", "concentration", "sharpness", "scale"),
    "delta": _define_keys("Delta", "v", "log_density", "event_dim"),
    "dirichlet": _define_keys("Dirichlet", "concentration"),
    "doubly_truncated_power_law": _define_keys("DoublyTruncatedPowerLaw", "alpha", "low", "high"),
    "expanded_distribution": _define_keys("ExpandedDistribution", "base_dist", "batch_shape"),
    "exponential": _define_keys("Exponential", "rate"),
    "folded_distribution": _define_keys("FoldedDistribution", "base_dist"),
    "gamma": _define_keys("Gamma", "concentration", "rate"),
    "gaussian_copula": _define_keys(
        "GaussianCopula", "marginal_dist", "correlation_matrix", "correlation_cholesky"
    ),
    "gaussian_copula_beta": _define_keys(
        "GaussianCopulaBeta",
        "concentration1",
        "concentration0",
        "correlation_matrix",
        "correlation_cholesky",
    ),
    "gaussian_random_walk": _define_keys("GaussianRandomWalk", "scale", "num_steps"),
    "gaussian_state_space": _define_keys(
        "GaussianStateSpace",
        "num_steps",
        "transition_matrix",
        "covariance_matrix",
        "precision_matrix",
        "scale_tril",
        "initial_value",
    ),
    "gompertz": _define_keys("Gompertz", "concentration", "rate"),
    "gumbel": _define_keys("Gumbel", "loc", "scale"),
    "half_cauchy": _define_keys("HalfCauchy", "scale"),
    "half_normal": _define_keys("HalfNormal", "scale"),
    "hurdle_gamma": _define_keys("HurdleGamma", "gate", "concentration", "rate"),
    "hurdle_log_normal": _define_keys("HurdleLogNormal", "gate", "loc", "scale"),
    "hurdle_logits": _define_keys("HurdleLogits", "base_dist", "gate_logits"),
    "hurdle_probs": _define_keys("HurdleProbs", "base_dist", "gate"),
    "independent": _define_keys("Independent", "base_dist", "reinterpreted_batch_ndims"),
    "interval_censored_distribution": _define_keys(
        "IntervalCensoredDistribution", "base_dist", "left_censored", "right_censored"
    ),
    "inverse_gamma": _define_keys("InverseGamma", "concentration", "rate"),
    "inverse_wishart": _define_keys(
        "InverseWishart", "concentration", "scale_matrix", "rate_matrix", "scale_tril"
    ),
    "inverse_wishart_cholesky": _define_keys(
        "InverseWishartCholesky", "concentration", "scale_matrix", "rate_matrix", "scale_tril"
    ),
    "kumaraswamy": _define_keys("Kumaraswamy", "concentration1", "concentration0"),
    "lkj": _define_keys("LKJ", "dimension", "concentration", "sample_method"),
    "lkj_cholesky": _define_keys("LKJCholesky", "dimension", "concentration", "sample_method"),
    "laplace": _define_keys("Laplace", "loc", "scale"),
    "left_censored_distribution": _define_keys("LeftCensoredDistribution", "base_dist", "censored"),
    "left_truncated_distribution": _define_keys("LeftTruncatedDistribution", "base_dist", "low"),
    "left_truncated_gamma": _define_keys("LeftTruncatedGamma", "base_dist", "low"),
    "levy": _define_keys("Levy", "loc", "scale"),
    "log_normal": _define_keys("LogNormal", "loc", "scale"),
    "log_uniform": _define_keys("LogUniform", "low", "high"),
    "logistic": _define_keys("Logistic", "loc", "scale"),
    "low_rank_multivariate_normal": _define_keys(
        "LowRankMultivariateNormal", "loc", "cov_factor", "cov_diag"
    ),
    "lower_truncated_power_law": _define_keys("LowerTruncatedPowerLaw", "alpha", "low"),
    "matrix_normal": _define_keys("MatrixNormal", "loc", "scale_tril_row", "scale_tril_column"),
    "mixture_same_family": _define_keys(
        "MixtureSameFamily", "mixing_distribution", "component_distribution"
    ),
    "multivariate_normal": _define_keys("MultivariateNormal", "loc", "scale_tril"),
    "multivariate_student_t": _define_keys("MultivariateStudentT", "df", "loc", "scale_tril"),
    "normal": _define_keys("Normal", "loc", "scale"),
    "pareto": _define_keys("Pareto", "scale", "alpha"),
    "projected_normal": _define_keys("ProjectedNormal", "concentration"),
    "relaxed_bernoulli_logits": _define_keys("RelaxedBernoulliLogits", "temperature", "logits"),
    "right_censored_distribution": _define_keys(
        "RightCensoredDistribution", "base_dist", "censored"
    ),
    "right_truncated_distribution": _define_keys("RightTruncatedDistribution", "base_dist", "high"),
    "right_truncated_gamma": _define_keys("RightTruncatedGamma", "base_dist", "high"),
    "sine_bivariate_von_mises": _define_keys(
        "SineBivariateVonMises",
        "phi_loc",
        "psi_loc",
        "phi_concentration",
        "psi_concentration",
        "correlation",
        "weighted_correlation",
    ),
    "sine_skewed": _define_keys("SineSkewed", "base_dist", "skewness"),
    "soft_laplace": _define_keys("SoftLaplace", "loc", "scale"),
    "student_t": _define_keys("StudentT", "df", "loc", "scale"),
    "transformed_distribution": _define_keys(
        "TransformedDistribution", "transforms", base_dist="base_distribution"
    ),
    "truncated_polya_gamma": _define_keys("TruncatedPolyaGamma", "batch_shape"),
    "two_sided_truncated_distribution": _define_keys(
        "TwoSidedTruncatedDistribution", "base_dist", "low", "high"
    ),
    "two_sided_truncated_gamma": _define_keys("TwoSidedTruncatedGamma", "base_dist", "low", "high"),
    "uniform": _define_keys("Uniform", "low", "high"),
    "von_mises": _define_keys("VonMises", "loc", "concentration"),
    "weibull": _define_keys("Weibull", "scale", "concentration"),
    "wishart": _define_keys(
        "Wishart", "concentration", "scale_matrix", "rate_matrix", "scale_tril"
    ),
    "wishart_cholesky": _define_keys(
        "WishartCholesky", "concentration", "scale_matrix", "rate_matrix", "scale_tril"
    ),
    "zero_sum_normal": _define_keys("ZeroSumNormal", "scale", "event_shape"),
}

TRANSFORM_KEYS: Mapping[str, ConstructorKeys] = {
    "affine_transform": _define_keys("AffineTransform", "loc", "scale"),
    "cat_transform": _define_keys("CatTransform", "tseq", "dim", "lengths"),
    "compose_transform": _define_keys("ComposeTransform", "parts"),
    "discrete_cosine_transform": _define_keys("DiscreteCosineTransform", "dim", "smooth"),
    "exp_transform": _define_keys("ExpTransform"),
    "haar_transform": _define_keys("HaarTransform", "dim", "flip"),
    "independent_transform": _define_keys(
        "IndependentTransform", "base_transform", "reinterpreted_batch_ndims"
    ),
    "lower_cholesky_affine": _define_keys("LowerCholeskyAffine", "loc", "scale_tril"),
    "pack_real_fast_fourier_coefficients_transform": _define_keys(
        "PackRealFastFourierCoefficientsTransform", "transform_shape"
    ),
    "permute_transform": _define_keys("PermuteTransform", "permutation"),
    "power_transform": _define_keys("PowerTransform", "exponent"),
    "real_fast_fourier_transform": _define_keys(
        "RealFastFourierTransform", "transform_shape", "transform_ndims"
    ),
    "recursive_linear_transform": _define_keys(
        "RecursiveLinearTransform", "transition_matrix", "initial_value"
    ),
    "reshape_transform": _define_keys("ReshapeTransform", "forward_shape", "inverse_shape"),
    "simplex_to_ordered_transform": _define_keys("SimplexToOrderedTransform", "anchor_point"),
    "zero_sum_transform": _define_keys("ZeroSumTransform", "transform_ndims"),
}
