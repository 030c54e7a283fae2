"""Several outputs of one function."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from panel_oracles import TREE, DenseSeriesOracle, simulate_table

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound

KERNEL = oracles.to_kernel(TREE)
BANDS = ["g", "r", "i"]
ROWS = simulate_table({"a": 60}, BANDS)
NOISE, AMPLITUDE = {"g": 0.3, "r": 0.0, "i": 0.5}, {"g": 1.0, "r": 2.0, "i": 0.7}
MEAN = {"g": (0.5, 2.0), "r": (2.0, 0.0), "i": (3.0, 5.0)}
T_NEW = np.array([16.0, 3.3, -1.0, 7.0])


def fit(rows=ROWS, kernel=KERNEL, **options):
    fixed = {"noise": NOISE, "amplitude": AMPLITUDE, "y_error": rows.error, "progress": False}
    fixed["mean"] = {k: dist.Normal(*x) if x[1] else x[0] for k, x in MEAN.items()}
    return sb.fit(kernel, rows.t, rows.y, output=rows.band, **fixed | options)


@pytest.fixture(scope="module", params=["kalman", "dense"])
def posterior_and_oracle(request):
    priors = {"coefficients": dist.Normal(0.2, 1.5)}
    posterior = fit(solver=request.param, covariates=ROWS[["x"]], priors=priors)
    return posterior, DenseSeriesOracle(ROWS, NOISE, AMPLITUDE, MEAN, slope=(0.2, 1.5))


@pytest.mark.thorough
def test_predictions_and_loo_match_the_dense_oracle(posterior_and_oracle):
    posterior, oracle = posterior_and_oracle
    x = {"x": np.array([0.3, -1.0, 0.0, 2.0])}
    actual = posterior.predict(T_NEW, covariates=x, include_noise=True, y_error=0)
    assert actual["mean"].dims == ("output", "time")
    assert actual["output"].values.tolist() == BANDS
    components = posterior.components(T_NEW, covariates=x)
    for band in BANDS:
        mean, covariance = oracle.predict(T_NEW, band, x["x"])
        band_prediction = actual.sel(output=band)
        np.testing.assert_allclose(band_prediction["mean"], mean, atol=1e-8)
        np.testing.assert_allclose(
            band_prediction["sd"] ** 2, np.diag(covariance) + NOISE[band] ** 2, atol=1e-8
        )
        np.testing.assert_allclose(
            components["mean"].sel(output=band).sum("component"), mean, atol=1e-8
        )
    np.testing.assert_allclose(posterior.loo().elpd_i, oracle.loo(), atol=1e-8)


@pytest.mark.thorough
def test_uncentered_components_separate_the_means_from_the_covariates(posterior_and_oracle):
    posterior, oracle = posterior_and_oracle
    raw = posterior.components(T_NEW, covariates={"x": np.zeros(4)}, center=False, output="i")
    assert not raw["sd"].sel(component="covariates").any()
    weights = (oracle.rows.band == "i").to_numpy() * 25.0
    gain = np.linalg.solve(oracle.total, weights)
    mean = raw.sel(component="mean")
    np.testing.assert_allclose(mean["mean"], 3 + gain @ oracle.residual, atol=1e-8)
    np.testing.assert_allclose(mean["sd"] ** 2, 25 - gain @ weights, atol=1e-8)
    draws = posterior.groups["posterior"]["mean"]
    assert (draws.sel(output="r") == 2).all()
    assert abs(draws.sel(output="i").mean() - mean["mean"][0]) < 0.1 * mean["sd"][0]


@pytest.mark.thorough
def test_centered_covariate_component_is_zero_at_the_average_covariate(posterior_and_oracle):
    posterior, _ = posterior_and_oracle
    average = np.full(len(T_NEW), ROWS.x[ROWS.y.notna()].mean())
    centered = posterior.components(T_NEW, covariates={"x": average}).sel(component="covariates")
    np.testing.assert_allclose(centered["mean"], 0, atol=1e-8)


@pytest.mark.thorough
def test_default_times_are_those_of_the_selected_outputs(posterior_and_oracle):
    posterior, oracle = posterior_and_oracle
    rows = ROWS[ROWS.band == "r"]
    band_prediction = posterior.predict(output="r")
    np.testing.assert_array_equal(band_prediction["time"], rows.t)
    np.testing.assert_allclose(
        band_prediction["mean"], oracle.predict(rows.t, "r", rows.x)[0], atol=1e-8
    )
    all_outputs = posterior.predict()["mean"].sel(output="r")
    np.testing.assert_array_equal(all_outputs["time"], np.unique(ROWS.t))
    # The covariates are known only where that output has a row.
    np.testing.assert_array_equal(all_outputs.dropna("time")["time"], np.unique(rows.t))


@pytest.mark.thorough
def test_draws_are_joint_across_outputs():
    posterior, oracle = fit(), DenseSeriesOracle(ROWS, NOISE, AMPLITUDE, MEAN)
    draws = posterior.sample(T_NEW[:1], draws=1500)
    assert draws.dims == ("draw", "output", "time")
    mean, covariance = oracle.predict(np.full(3, T_NEW[0]), BANDS)
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws[..., 0].mean("draw") - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose(
        (np.cov(draws[..., 0].T) - covariance) / np.outer(sd, sd), 0, atol=0.1
    )
    expected = oracles.estimate_derivative(lambda h: oracle.predict(T_NEW + 0.01 + h, "i")[0])
    derivative = posterior.predict(T_NEW + 0.01, output="i", derivative=1)["mean"]
    np.testing.assert_allclose(derivative, expected, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.slow
def test_the_posterior_of_an_amplitude_matches_quadrature():
    prior = dist.LogNormal(0.0, 1.0)
    posterior = fit(amplitude=AMPLITUDE | {"r": prior})
    grid = np.linspace(1.0, 12.0, 120)
    exact = [
        DenseSeriesOracle(ROWS, NOISE, AMPLITUDE | {"r": x}, MEAN).log_likelihood() for x in grid
    ]
    exact = np.array(exact) + prior.log_prob(grid)
    weights = np.exp(exact - exact.max()) / np.exp(exact - exact.max()).sum()
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    draws = posterior.groups["posterior"]["amplitude"].sel(output="r")
    assert abs(draws.mean() - mean) < 0.1 * sd
    assert draws.std() == pytest.approx(sd, rel=0.08)
    # lp is the log-likelihood plus the log prior of the log amplitude, including all constants.
    amplitudes = draws.values[0, :5]
    expected = [
        DenseSeriesOracle(ROWS, NOISE, AMPLITUDE | {"r": x}, MEAN).log_likelihood()
        for x in amplitudes
    ]
    expected = np.array(expected) + prior.log_prob(amplitudes) + np.log(amplitudes)
    np.testing.assert_allclose(posterior.groups["sample_stats"]["lp"][0, :5], expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.thorough
def test_default_priors_are_invariant_to_output_units(tmp_path):
    rows = simulate_table({"a": 240}, ["rv", "flux"], seed=1)
    options = {"output": rows.band, "method": "map", "progress": False}
    unscaled = sb.fit(sb.matern32_kernel(), rows.t, rows.y, **options)
    y = np.where(rows.band == "flux", 1e-5 * rows.y + 1, rows.y)
    scaled = sb.fit(sb.matern32_kernel(), rows.t, y, **options)
    first, second = (x.groups["posterior"] for x in (unscaled, scaled))
    assert first["amplitude"].values.ravel() == pytest.approx([1, 2], rel=0.15)
    np.testing.assert_allclose(second["length_scale"], first["length_scale"], rtol=1e-3)
    for name in ("amplitude", "noise"):
        np.testing.assert_allclose(second[name], first[name] * [1, 1e-5], rtol=1e-3)
    scaled.save(tmp_path / "saved.nc")
    assert sb.load(tmp_path / "saved.nc").predict(T_NEW).equals(scaled.predict(T_NEW))
    assert [ax.get_title("left") for ax in scaled.plot().axes] == ["rv", "flux"]
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amplitude": {"g": 2.0}}, "first output, whose amplitude is 1"),
        ({"amplitude": {"r": -1.0}}, r"amplitude\[r\] is -1"),
        ({"amplitude": dist.Normal()}, "allows negative values"),
        ({"noise": {"z": 0.1}}, "'z' is not one of the labels of output"),
        ({"priors": {"kernel1.variance": {"g": dist.LogNormal()}}}, "one prior holds"),
    ],
)
def test_invalid_entry_error_names_the_entry(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)


def test_invalid_label_error_names_the_problem():
    for labels, message in [
        (ROWS.band[1:].to_numpy(), "one label for each row"),
        (ROWS.band.where(ROWS.index != 7), "output is missing at row 7"),
        ([1, *ROWS.band[1:]], "all text, all numbers"),
        (ROWS.band[::-1], "different indexes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sb.fit(KERNEL, ROWS.t, ROWS.y, output=labels)
    with pytest.raises(TypeError, match="no labels"):
        sb.fit(KERNEL, ROWS.t, ROWS.y, noise=NOISE)
    with pytest.raises(ValueError, match="amplitude was given, but output is None"):
        sb.fit(KERNEL, ROWS.t, ROWS.y, amplitude=2.0)
