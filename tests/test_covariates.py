"""Tests of regression on covariates, against dense generalized least squares."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes.data.covariates import select_covariate_columns

pytestmark = pytest.mark.compile_bound

RNG = np.random.default_rng(0)
DATA = oracles.sample_irregular_data(RNG, n=40)
IS_OBSERVED = ~np.isnan(DATA.y)
COVARIATES = pd.DataFrame(
    {
        "dose": RNG.normal(50, 3, 40),
        "holiday": RNG.random(40) < 0.3,
        "rain": RNG.exponential(1e-3, 40),
    }
)
X = COVARIATES.to_numpy(float)
Y = DATA.y + X @ [0.3, -1.0, 200.0]
T_NEW = np.array([30.0, 2.0, 2.0, -1.0])
NEW_COVARIATES = COVARIATES[:4][["rain", "dose", "holiday"]].assign(unused="text")
KERNEL_SPEC = "matern", {"variance": 0.8, "length_scale": 1.5, "nu": 1.5}
PRIOR_LOC, PRIOR_SCALE = np.array([1.0, 0.1, 0.0, 50.0]), np.array([20.0, 1.0, 2.0, 500.0])
PRIORS = {
    "mean": dist.Normal(PRIOR_LOC[0], PRIOR_SCALE[0]),
    "coefficients": dist.Normal(PRIOR_LOC[1:], PRIOR_SCALE[1:]),
}


def fit_model(covariates=COVARIATES, y=Y, **options):
    options = {"noise": DATA.noise, "y_error": DATA.y_error, "progress": False} | options
    return sb.fit(oracles.to_kernel(KERNEL_SPEC), DATA.t, y, covariates=covariates, **options)


def compute_joint_posterior(loc=PRIOR_LOC, prior_covariance=None):
    """Return the joint posterior mean and covariance, and the prior covariance of the observed Y.

    The 48 variables are the intercept, 3 coefficients, f at the 40 data times and f at ``T_NEW``.
    ``loc`` and ``prior_covariance`` define the prior of the first 4.
    """
    if prior_covariance is None:
        prior_covariance = np.diag(PRIOR_SCALE**2)
    covariance = np.zeros((48, 48))
    covariance[:4, :4] = prior_covariance
    covariance[4:, 4:] = oracles.compute_covariance(KERNEL_SPEC, np.append(DATA.t, T_NEW))
    design = np.hstack([np.ones((40, 1)), X, np.eye(40, 44)])[IS_OBSERVED]
    noise_variance = DATA.noise**2 + DATA.y_error[IS_OBSERVED] ** 2
    data_covariance = design @ covariance @ design.T + np.diag(noise_variance)
    gain = np.linalg.solve(data_covariance, design @ covariance).T
    prior_mean = np.pad(loc, (0, 44))
    mean = prior_mean + gain @ (Y[IS_OBSERVED] - design @ prior_mean)
    return mean, covariance - gain @ design @ covariance, data_covariance


def build_component_matrices(center):
    """Return the matrices that map the 48 joint variables to each component at ``T_NEW``.

    The components are the kernel term, the covariate effect and the mean. If ``center`` is true,
    the averages of the first two over the observed rows are moved into the mean.
    """
    matrices = np.zeros((3, 4, 48))
    matrices[0, :, 44:], matrices[1, :, 1:4], matrices[2, :, 0] = np.eye(4), X[:4], 1
    if center:
        averages = np.zeros((2, 1, 48))
        averages[0, 0, 4:44] = IS_OBSERVED / IS_OBSERVED.sum()
        averages[1, 0, 1:4] = X[IS_OBSERVED].mean(0)
        matrices += np.concatenate([-averages, averages.sum(0, keepdims=True)])
    return matrices


def assert_moments_match(actual, design, mean, covariance):
    """Compare ``actual`` with the moments of ``design @ x`` for x ~ N(mean, covariance)."""
    assert_allclose(actual["mean"], design @ mean, rtol=1e-6, atol=1e-7)
    assert_allclose(actual["sd"] ** 2, np.sum(design @ covariance * design, axis=-1), rtol=1e-6)


@pytest.fixture(scope="module")
def posterior():
    return fit_model(method="map")


@pytest.mark.parametrize(
    "solver", ["kalman", "dense", pytest.param("dynamax", marks=pytest.mark.slow)]
)
def test_coefficients_match_generalized_least_squares(solver):
    mean, covariance, _ = compute_joint_posterior()
    map_posterior = fit_model(priors=PRIORS, solver=solver, method="map")
    assert_allclose(map_posterior.summary()["mean"], mean[:4], rtol=1e-6)
    expected_labels = [f"coefficients[{name}]" for name in COVARIATES]
    assert list(map_posterior.summary().index[1:]) == expected_labels
    draws = fit_model(priors=PRIORS, solver=solver).groups["posterior"]
    samples = np.column_stack(
        [draws["mean"].values.ravel(), draws["coefficients"].values.reshape(-1, 3)]
    )
    whitened = np.linalg.solve(np.linalg.cholesky(covariance[:4, :4]), (samples - mean[:4]).T)
    assert_allclose(whitened @ whitened.T / 4000, np.eye(4), atol=0.08)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_predictions_with_default_priors_match_oracle(solver):
    posterior = fit_model(solver=solver, method="map")
    priors = posterior.fit_state.model.priors
    # The default prior of the mean applies at the covariate means, not at zero.
    uncentering_matrix = np.eye(4)
    uncentering_matrix[0, 1:] = -X[IS_OBSERVED].mean(0)
    prior_sqrt = uncentering_matrix * np.append(priors["mean"].scale, priors["coefficients"].scale)
    loc = np.append(priors["mean"].loc, np.zeros(3))
    mean, covariance, data_covariance = compute_joint_posterior(loc, prior_sqrt @ prior_sqrt.T)
    prediction = posterior.predict(T_NEW, covariates=NEW_COVARIATES)
    design = build_component_matrices(center=False).sum(0)
    assert_moments_match(prediction, design, mean, covariance)
    for center in (False, True):
        components = posterior.components(T_NEW, covariates=NEW_COVARIATES, center=center)
        assert list(components["component"].values[1:]) == ["covariates", "mean"]
        assert_moments_match(components, build_component_matrices(center), mean, covariance)
    precision = np.linalg.inv(data_covariance)
    alpha, beta = precision @ (Y[IS_OBSERVED] - loc[0]), np.diag(precision)
    expected = 0.5 * (np.log(beta / 2 / np.pi) - alpha**2 / beta)
    assert_allclose(posterior.loo().elpd_i, expected, rtol=1e-6)
    draws = posterior.sample(T_NEW, 600, covariates=NEW_COVARIATES).values
    sd = np.sqrt(np.diag(design @ covariance @ design.T))
    assert_allclose((draws.mean(0) - design @ mean) / sd, 0, atol=0.15)
    assert_allclose(draws.std(0), sd, rtol=0.12)


@pytest.mark.slow
@pytest.mark.thorough
def test_non_gaussian_coefficient_prior_is_sampled():
    nearly_normal_prior = dist.StudentT(1e5, PRIOR_LOC[1:], PRIOR_SCALE[1:])
    posterior = fit_model(priors=PRIORS | {"coefficients": nearly_normal_prior})
    mean, covariance, _ = compute_joint_posterior()
    summary, sd = posterior.summary(), np.sqrt(np.diag(covariance))[:4]
    assert_allclose((summary["mean"] - mean[:4]) / sd, 0, atol=0.1)
    assert_allclose(summary["sd"], sd, rtol=0.08)
    components = posterior.components(T_NEW, covariates=NEW_COVARIATES, draws=800)
    expected = build_component_matrices(center=True) @ mean
    assert_allclose((components["mean"] - expected) / components["sd"], 0, atol=0.15)


def test_correlated_coefficient_prior_is_marginalized(tmp_path):
    prior_covariance = np.diag(PRIOR_SCALE**2)
    prior_covariance[1, 2] = prior_covariance[2, 1] = 1.5
    coefficient_prior = dist.MultivariateNormal(PRIOR_LOC[1:], prior_covariance[1:, 1:])
    posterior = fit_model(priors=PRIORS | {"coefficients": coefficient_prior}, method="map")
    expected = compute_joint_posterior(prior_covariance=prior_covariance)[0][:4]
    assert_allclose(posterior.summary()["mean"], expected, rtol=1e-6)
    posterior.save(tmp_path / "posterior.nc")
    loaded_prior = sb.load(tmp_path / "posterior.nc").fit_state.model.priors["coefficients"]
    assert_allclose(loaded_prior.covariance_matrix, prior_covariance[1:, 1:], atol=1e-12)


def test_unnamed_columns_are_matched_by_position():
    assert select_covariate_columns({"b": 1.0, "a": 2.0}, (0, 1)) == {0: 1.0, 1: 2.0}
    assert select_covariate_columns({1: 1.0, 0: 2.0}, (0, 1)) == {0: 2.0, 1: 1.0}
    assert select_covariate_columns([1.0, 2.0], ("x",)) == {"x": [1.0, 2.0]}
    assert select_covariate_columns({0: 0.0, 1: 1.0, 2: 2.0}, (1, 2)) == {1: 1.0, 2: 2.0}
    with pytest.raises(ValueError, match=r"shape \(new times, 3\)"):
        select_covariate_columns(X[0], (0, 1, 2))


def test_coefficients_are_invariant_to_container_and_units():
    def fit_coefficients(covariates):
        posterior = fit_model(covariates, method="map")
        return posterior.groups["posterior"]["coefficients"].values.ravel()

    expected = fit_coefficients(COVARIATES)
    columns = {name: COVARIATES[name].to_numpy() for name in COVARIATES}
    for table in X, X.tolist(), columns, pl.DataFrame(columns), COVARIATES.convert_dtypes():
        assert_allclose(fit_coefficients(table), expected, rtol=1e-9)
    assert_allclose(
        fit_coefficients(X * [1e9, 1, 1e-9] + [1e15, 7, 0]) * [1e9, 1, 1e-9], expected, 1e-6
    )
    assert_allclose(
        fit_coefficients(np.where(IS_OBSERVED[:, None], X, np.nan)), expected, rtol=1e-9
    )


@pytest.mark.thorough
@pytest.mark.slow
def test_diagnose_reports_collinear_and_constant_columns():
    posterior = fit_model(
        COVARIATES.assign(double=2 * COVARIATES["dose"] + 1, one=0.1), method="map"
    )
    constant_finding, collinear_finding = (
        text for text in posterior.diagnose() if "covariate" in text
    )
    assert "'one'." in constant_finding
    assert "covariates: 'dose', 'double'." in collinear_finding
    actual, expected = posterior.predict(), fit_model(method="map").predict()
    assert_allclose(actual["mean"], expected["mean"], atol=0.02)


@pytest.mark.thorough
@pytest.mark.slow
def test_covariate_fit_supports_diagnostics_plots_and_storage(tmp_path):
    posterior = fit_model(COVARIATES.mask(np.outer(~IS_OBSERVED, [True, False, False])), draws=10)
    assert np.array_equal(np.isfinite(posterior.predict()["mean"]), IS_OBSERVED)
    assert posterior.backtest(2.0, folds=2).scores.loc["all", "rmse"] < 1.5
    assert 0.5 < posterior.residuals()["innovation"].std() < 1.5
    prior = posterior.prior_predictive(200)
    assert list(prior["prior"]["covariate"].values) == list(COVARIATES)
    assert abs(prior["prior_predictive"]["y"].mean() - np.nanmedian(Y)) < 1
    assert posterior.plot_components().axes[1].get_ylabel() == "covariates"
    assert posterior.plot_diagnostics().axes[2].get_title("left") == "coefficients[dose]"
    plt.close("all")
    posterior.save(tmp_path / "posterior.nc")
    actual = sb.load(tmp_path / "posterior.nc").predict(T_NEW, covariates=NEW_COVARIATES)
    expected = posterior.predict(T_NEW, covariates=NEW_COVARIATES)
    assert_allclose(actual.to_dataarray(), expected.to_dataarray())


OBSERVED_ROW_INDEX = np.flatnonzero(IS_OBSERVED)[3]


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (
            COVARIATES.assign(rain=COVARIATES["rain"].mask(COVARIATES.index == OBSERVED_ROW_INDEX)),
            f"'rain' is NaN at row {OBSERVED_ROW_INDEX}",
        ),
        (COVARIATES.assign(rain=np.inf), "'rain' is infinite"),
        (COVARIATES.assign(day="Monday"), "'day' must hold real numbers"),
        (COVARIATES.set_axis(["a", "b", "a"], axis=1), "several columns named 'a'"),
        (X[:-1], "has 39 values, but t has 40 rows"),
        (X[:, :0], "has 0 columns"),
        (np.zeros((40, 1001)), "1 to 1,000"),
        (COVARIATES[::-1], "different indexes"),
    ],
)
def test_fit_rejects_invalid_covariates(covariates, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_model(covariates, pd.Series(Y))


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (None, "The fit has covariates .'dose', 'holiday', 'rain'."),
        (NEW_COVARIATES[["dose", "rain"]], "lacks 'holiday'"),
        (X[:4], "matched to the fit's by name"),
        (NEW_COVARIATES.assign(dose=np.nan), "'dose' is NaN at row 0"),
        (NEW_COVARIATES[:3], "has 3 values"),
    ],
)
def test_predict_rejects_invalid_covariates(posterior, covariates, message):
    with pytest.raises(ValueError, match=message):
        posterior.predict(T_NEW, covariates=covariates)
