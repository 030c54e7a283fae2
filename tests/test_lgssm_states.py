"""The states of any dynamax model, and the predictions of its posterior."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from dynamax import linear_gaussian_ssm as dynamax
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from lgssm_oracles import (
    FIELDS,
    DenseSystemOracle,
    build_statsmodels_smoother,
    replace_parameters,
    sample_model,
)
from numpy.testing import assert_allclose
from scipy import special
from test_lgssm import MODELS

import ssgp_bayes as sb
from ssgp_bayes.distributions import lgssm_sampling
from ssgp_bayes.distributions.lgssm_params import read_system

pytestmark = pytest.mark.compile_bound

MEMORIES = np.random.default_rng(0).uniform(0.6, 0.9, (2, 300))
READINGS = sample_model(1, 2, 2, missing=0.3)[1]


def assert_matches_statsmodels(params, y, inputs):
    actual = sb.lgssm_smoother(params, y, inputs)
    expected = build_statsmodels_smoother(params, y, inputs).smooth()
    means = expected.smoothed_state.T
    cross = expected.smoothed_state_autocov.T[:-1] + means[:-1, :, None] * means[1:, None]
    filtered = expected.llf, expected.filtered_state.T, expected.filtered_state_cov.T
    smoothed = means, expected.smoothed_state_cov.T, cross
    for values, expected_values in zip(actual, filtered + smoothed, strict=True):
        assert_allclose(values, expected_values, rtol=0, atol=1e-9)
    for values, expected_values in zip(sb.lgssm_filter(params, y, inputs), filtered, strict=False):
        assert_allclose(values, expected_values, rtol=0, atol=1e-9)


@pytest.mark.parametrize("options", MODELS)
def test_states_with_missing_entries_match_statsmodels(options):
    assert_matches_statsmodels(*sample_model(0, **options, missing=0.3))


@pytest.mark.parametrize("options", MODELS[:2])
def test_states_match_dynamax_over_several_blocks(options):
    arguments = jax.device_put(sample_model(0, **options, steps=700))
    actual, expected = sb.lgssm_smoother(*arguments), dynamax.lgssm_smoother(*arguments)
    assert type(actual) is type(expected)
    assert type(sb.lgssm_filter(*arguments)) is dynamax.PosteriorGSSMFiltered
    assert_allclose(actual.marginal_loglik, expected.marginal_loglik, rtol=1e-7)
    for values, expected_values in zip(actual[1:], expected[1:], strict=True):
        assert_allclose(values, expected_values, rtol=1e-7, atol=1e-7)  # dynamax adds jitter.


def test_singular_process_noise_matches_statsmodels_in_any_units():
    params, y, inputs = sample_model(0, 2, 2, missing=0.3)
    params = replace_parameters(params, "dynamics", cov=np.zeros((2, 2)))
    params = replace_parameters(params, "initial", cov=np.ones((2, 2)))
    assert_matches_statsmodels(params, y, inputs)
    fields = params.emissions._asdict()
    scaled = {name: x * (1e-16 if name == "cov" else 1e-8) for name, x in fields.items()}
    actual = sb.lgssm_smoother(replace_parameters(params, "emissions", **scaled), 1e-8 * y, inputs)
    assert_allclose(actual.smoothed_means, sb.lgssm_smoother(params, y, inputs).smoothed_means)


def test_joint_draws_have_the_smoothed_moments():
    params, y, inputs = sample_model(0, 2, 3, steps=6, varying=FIELDS, missing=0.3)
    R = np.where(np.isnan(y)[:, None] | np.isnan(y)[..., None], np.nan, params.emissions.cov)
    params = replace_parameters(params, "dynamics", cov=np.array([[1.0, 2.0], [2.0, 4.0]]))
    expected = sb.lgssm_smoother(params, y, inputs)
    system = read_system(replace_parameters(params, "emissions", cov=R), y, inputs)
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.vmap(lgssm_sampling.sample_posterior, (None, 0))(system, keys)
    means = expected.smoothed_means
    sd = np.sqrt(np.diagonal(expected.smoothed_covariances, axis1=1, axis2=2))
    z = (draws - means) / sd
    assert_allclose([z.mean(axis=0), z.std(axis=0) - 1], 0, atol=0.03)
    cross = expected.smoothed_cross_covariances - means[:-1, :, None] * means[1:, None]
    correlations = (z[:, :-1, :, None] * z[:, 1:, None]).mean(axis=0)
    assert_allclose(correlations, cross / sd[:-1, :, None] / sd[1:, None], atol=0.03)


def build_params(memory, noise=0.5):
    return make_lgssm_params(
        np.array([1.0, 0.0]),
        np.eye(2),
        jnp.array([[memory, 0.3], [0.0, 1.0]]),
        np.diag([0.4, 0.0]),
        np.array([[1.0, 0.0], [0.5, 1.0]]),
        noise**2 * np.array([[1.0, 0.4], [0.4, 2.0]]),
    )


def sensor_model(y):
    sb.lgssm_factor("y", build_params(numpyro.sample("memory", dist.Uniform())), y)


@pytest.fixture(scope="module")
def posterior():
    return sb.from_draws({"memory": MEMORIES}, sensor_model, (READINGS,), progress=False)


@pytest.fixture(scope="module")
def expected_moments():
    """Each draw's mean and covariance of the states, for three steps beyond the data."""
    y = np.pad(READINGS, ((0, 3), (0, 0)), constant_values=np.nan)
    results = [
        build_statsmodels_smoother(jax.device_get(build_params(x)), y, np.zeros((26, 0))).smooth()
        for x in MEMORIES.ravel()
    ]
    return (
        np.array([x.smoothed_state.T for x in results]),
        np.array([x.smoothed_state_cov.T for x in results]),
    )


def assert_summarizes_mixture(result, means, covariances):
    variances = np.diagonal(covariances, axis1=-2, axis2=-1)
    assert_allclose(result["mean"], means.mean(axis=0), atol=1e-9)
    assert_allclose(result["sd"] ** 2, variances.mean(axis=0) + means.var(axis=0), rtol=1e-8)
    levels = special.ndtr((result["upper"].values - means) / np.sqrt(variances)).mean(axis=0)
    assert_allclose(levels, 0.975, atol=1e-5)


def test_states_and_forecasts_average_over_the_draws(posterior, expected_moments):
    states = posterior.predict_states(horizon=3)
    assert dict(states.sizes) == {"time": 26, "state": 2}
    assert_summarizes_mixture(states, *expected_moments)

    steps, (_, _, emissions) = [25, 0, 7], build_params(0.5)
    H, (means, covariances) = emissions.weights, (x[:, steps] for x in expected_moments)
    result = posterior.predict(steps, include_noise=True)
    assert dict(result.sizes) == {"time": 3, "emission": 2}
    assert_summarizes_mixture(result, means @ H.T, H @ covariances @ H.T + emissions.cov)
    assert posterior.predict(ci_prob=[0.5, 0.9])["lower"].dims == ("ci_prob", "time", "emission")

    draws = posterior.sample(steps, draws=3000, include_noise=True)
    z = ((draws - result["mean"]) / result["sd"]).values
    assert_allclose([z.mean(axis=0), z.std(axis=0) - 1], 0, atol=0.07)


def test_residuals_match_the_dense_oracle_and_plot(posterior):
    residuals, steps = posterior.residuals(lags=3), ~np.isnan(READINGS).all(axis=1)
    oracles = [
        DenseSystemOracle(jax.device_get(build_params(x)), READINGS, np.zeros((23, 0)))
        for x in MEMORIES.ravel()
    ]
    log_densities, errors = map(np.array, zip(*(x.leave_one_out() for x in oracles), strict=True))
    weights = special.softmax(-log_densities[:, steps], axis=0)[..., None]
    expected = (weights * special.ndtr(errors[:, steps])).sum(axis=0)
    assert_allclose(residuals["loo_pit"], expected, atol=2e-3)
    expected = np.mean([x.innovations() for x in oracles], axis=0)[steps]
    assert_allclose(residuals["innovation"], expected, atol=0.15)

    figure = posterior.plot(horizon=4)
    assert [ax.lines[1].get_xdata()[-1] for ax in figure.axes] == [26, 26]
    assert len(posterior.plot(output=1).axes) == 1
    assert len(posterior.plot_residuals().axes[0].lines[0].get_xdata()) == np.sum(np.inf > READINGS)
    plt.close("all")


def test_inapplicable_arguments_raise(posterior):
    with pytest.raises(ValueError, match="t_new is not the index of a step"):
        posterior.predict([1.5])
    with pytest.raises(ValueError, match="derivative does not apply"):
        posterior.predict(derivative=1)
    with pytest.raises(ValueError, match="limited to 1,000,000 steps"):
        posterior.predict([1e15])

    def varying_model(y):
        params = build_params(numpyro.sample("memory", dist.Uniform()))
        sb.lgssm_factor("y", replace_parameters(params, "emissions", bias=np.ones(y.shape)), y)

    varying = sb.from_draws(posterior.groups, varying_model, (READINGS,), progress=False)
    with pytest.raises(ValueError, match=r"time-varying parameters.*sb\.from_draws"):
        varying.predict_states(horizon=1)


@pytest.mark.slow
@pytest.mark.thorough
def test_state_intervals_cover_the_simulated_states():
    def walk_model(y, one=np.eye(1)):  # noqa: B008
        step, noise = (numpyro.sample(x, dist.LogNormal(0.0, 0.5)) for x in ("step", "noise"))
        walk = make_lgssm_params(np.zeros(1), one, one, step**2 * one, one, noise**2 * one)
        sb.lgssm_factor("y", walk, y)

    rng, is_covered = np.random.default_rng(0), []
    for _ in range(4):
        step, noise = rng.lognormal(0, 0.5, 2)
        states = rng.normal(size=600) * np.append(1, np.full(599, step))
        states = states.cumsum()
        y = np.where(rng.random(600) < 0.2, np.nan, states + noise * rng.normal(size=600))
        band = sb.fit_numpyro(walk_model, (y,), progress=False).predict_states().sel(state=0)
        is_covered.append((band["lower"] < states) & (states < band["upper"]))
    assert 0.93 < np.mean(is_covered) < 0.97
