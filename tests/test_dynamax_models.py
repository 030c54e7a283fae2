"""GaussianProcessSSM, and each method of the model from to_dynamax, against dense NumPy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pandas as pd
import pytest
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from dynamax.ssm import SSM
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound

RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 20, 60))
Y = 2 + np.sin(T) + 0.3 * RNG.standard_normal(60)
Y[[0, 7, 30]] = np.nan
OBSERVED, KEY = ~np.isnan(Y), jax.random.key(0)
KERNEL = sb.matern32_kernel(1.3, 2.0)


def compute_log_likelihood(variance, length_scale, noise, mean, nu=1.5):
    t = T[OBSERVED]
    covariance = oracles.compute_matern(t[:, None], t, variance, length_scale, nu)
    return stats.multivariate_normal(cov=covariance + noise**2 * np.eye(len(t))).logpdf(
        Y[OBSERVED] - mean
    )


def compute_conditional(t_new, t=T, y=Y):
    """Return the mean and the variance of the function under ``KERNEL``, with a mean of 2."""
    t, y = t[~np.isnan(y)], y[~np.isnan(y)]
    cross = oracles.compute_matern(t[:, None], t_new, 1.3, 2.0, 1.5)
    covariance = oracles.compute_matern(t[:, None], t, 1.3, 2.0, 1.5) + 0.09 * np.eye(len(t))
    weights = np.linalg.solve(covariance, cross)
    return 2 + (y - 2) @ weights, 1.3 - (cross * weights).sum(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(("nu", "unit"), [(0.5, 1.0), (2.5, 1e-7)])
def test_fit_sgd_reaches_the_maximum_likelihood_and_keeps_a_frozen_parameter(nu, unit):
    model = sb.GaussianProcessSSM(sb.matern_kernel(unit**2, 3 / unit, nu=nu), T / unit)
    assert isinstance(model, SSM)
    params, props = model.initialize(noise=0.3 * unit, mean=unit)
    props.noise.trainable = False
    options = {"optimizer": optax.adam(0.05), "num_epochs": 300}
    fitted, losses = model.fit_sgd(params, props, unit * Y[:, None], **options)
    assert fitted.noise == params.noise

    best = optimize.minimize(
        lambda x: -compute_log_likelihood(*np.exp(x[:2]), 0.3, x[2], nu), np.zeros(3)
    )
    values = sb.kernel_parameters(model.get_kernel(fitted))
    actual = compute_log_likelihood(
        values["variance"] / unit**2, values["length_scale"] * unit, 0.3, fitted.mean / unit, nu
    )
    assert_allclose(actual, -best.fun, atol=0.01)
    assert_allclose(-losses[-1] * len(Y) + OBSERVED.sum() * np.log(unit), actual, atol=1e-3)


def test_likelihood_accepts_batches_and_unsorted_times():
    order = RNG.permutation(len(T))
    model = sb.GaussianProcessSSM(KERNEL, T[order], y_error=np.full(len(T), 0.4))
    params, props = model.initialize()
    assert params.noise == 0
    assert not props.noise.trainable
    batch = np.stack([Y[order], Y[order] - 2])[..., None]
    expected = [compute_log_likelihood(1.3, 2.0, 0.4, mean) for mean in (0, 2)]
    assert_allclose(model.marginal_log_prob(params, batch), expected, rtol=1e-10)
    losses = model.fit_sgd(params, props, batch, batch_size=2, num_epochs=2)[1]
    assert_allclose(losses[0], -sum(expected) / batch.size, rtol=1e-10)
    with pytest.raises(ValueError, match="t goes backward"):
        model.smoother(params, batch[0])


def build_model(name):
    if name == "export":
        return sb.to_dynamax(KERNEL, T, noise=0.3, mean=2.0)
    model = sb.GaussianProcessSSM(KERNEL, T)
    return model, model.initialize(noise=0.3, mean=2.0)[0]


class MethodChecks:
    """A check of each public method of ``LinearGaussianSSM``, under that method's name."""

    def __init__(self, model, params):
        self.model, self.params, self.y = model, params, Y[:, None]
        self.initial, self.dynamics, emissions = model.to_lgssm_params(params)
        self.h, self.keys = emissions.weights[:, 0], jax.random.split(KEY, 4000)

    def marginal_log_prob(self):
        actual = self.model.marginal_log_prob(self.params, self.y)
        assert_allclose(actual, compute_log_likelihood(1.3, 2.0, 0.3, 2.0), rtol=1e-10)

    def filter(self):
        state = self.model.filter(self.params, self.y).filtered_means[30]
        assert_allclose(2 + self.h[30] @ state, compute_conditional(T[30:31], T[:31], Y[:31])[0])

    def smoother(self):
        result = self.model.smoother(self.params, self.y)
        variance = np.einsum("ti,tij,tj->t", self.h, result.smoothed_covariances, self.h)
        actual = 2 + np.vecdot(self.h, result.smoothed_means), variance
        assert_allclose(actual, compute_conditional(T), rtol=1e-9)

    def posterior_predictive(self):
        mean, variance = compute_conditional(T)
        expected = np.stack([mean, np.sqrt(variance + 0.09)])[..., None]
        assert_allclose(self.model.posterior_predictive(self.params, self.y), expected, rtol=1e-9)

    def posterior_sample(self):
        states = jax.vmap(lambda key: self.model.posterior_sample(key, self.params, self.y))
        mean, variance = compute_conditional(T)
        z = (2 + np.vecdot(self.h, states(self.keys)) - mean) / np.sqrt(variance)
        assert_allclose([z.mean(axis=0), z.std(axis=0) - 1], 0, atol=0.065)

    def sample(self):
        y = jax.vmap(lambda key: self.model.sample(self.params, key, len(T))[1])(self.keys)[..., 0]
        covariance = oracles.compute_matern(T[:, None], T, 1.3, 2.0, 1.5) + 0.09 * np.eye(len(T))
        whitened = np.linalg.solve(np.linalg.cholesky(covariance), y.T - 2)
        assert_allclose(whitened @ whitened.T / len(y), np.eye(len(T)), atol=0.08)
        with pytest.raises(ValueError, match="num_timesteps is 5, but the model has 60 times"):
            self.model.sample(self.params, KEY, 5)

    def log_prob(self):
        states, (A, _, _, Q) = self.model.posterior_sample(KEY, self.params, self.y), self.dynamics
        errors = np.vstack([states[0], states[1:] - np.matvec(A[1:], states[:-1])]).ravel()
        factor = np.linalg.cholesky(linalg.block_diag(self.initial.cov, *Q[1:]))
        expected = stats.norm.logpdf(np.linalg.solve(factor, errors)) - np.log(np.diag(factor))
        emissions = stats.norm.logpdf(Y, 2 + np.vecdot(self.h, states), 0.3)
        actual = self.model.log_prob(self.params, states, self.y)
        assert_allclose(actual, expected.sum() + np.nansum(emissions), rtol=1e-9)

    def initial_distribution(self):
        covariance = self.model.initial_distribution(self.params).covariance()
        assert_allclose(self.h[0] @ covariance @ self.h[0], 1.3)

    def transition_distribution(self):
        actual = self.model.transition_distribution(self.params, jnp.ones(2), 3)
        assert_allclose(actual.mean(), self.dynamics.weights[3].sum(axis=1))
        with pytest.raises(ValueError, match="index of one step as inputs"):
            self.model.transition_distribution(self.params, jnp.ones(2))

    def emission_distribution(self):
        actual = self.model.emission_distribution(self.params, jnp.ones(2), 3)
        assert_allclose([actual.mean(), actual.stddev()], [[2 + 1.3**0.5], [0.3]])

    def log_prior(self):
        assert self.model.log_prior(self.params) == 0

    def emission_shape(self):
        assert self.model.emission_shape == (1,)

    def inputs_shape(self):
        assert self.model.inputs_shape is None


UNSUPPORTED = {"fit_em", "e_step", "m_step", "initialize_m_step_state"}
METHODS = [name for name, _ in inspect.getmembers(LinearGaussianSSM) if not name.startswith("_")]
# Other tests check these methods of GaussianProcessSSM.
HYPERPARAMETER_METHODS = {"initialize", "fit_sgd", "forecast"}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("export", name) for name in METHODS]
    + [("process", name) for name in METHODS if name not in HYPERPARAMETER_METHODS],
)
def test_every_method_is_right_or_names_an_alternative(kind, name):
    model, params = build_model(kind)
    if name in UNSUPPORTED | HYPERPARAMETER_METHODS:
        with pytest.raises(NotImplementedError, match=r"sb\.GaussianProcessSSM"):
            getattr(model, name)(params, Y[:, None])
    else:
        getattr(MethodChecks(model, params), name)()


def test_singular_process_noise_gives_finite_draws_and_densities():
    t = np.array([0.0, 1.0, 1.0, 2.5])
    model, params = sb.to_dynamax(KERNEL + sb.cosine_kernel(1.0, 3.0), t, noise=0.3)
    states, y = model.sample(params, KEY, 4)
    assert_allclose(states[1], states[2], atol=1e-12)
    assert np.isfinite(model.log_prob(params, model.posterior_sample(KEY, params, y), y))
    assert model.log_prob(params, states.at[2, 0].add(1e-3), y) == -np.inf
    with pytest.raises(ValueError, match="singular"):
        model.transition_distribution(params, states[1], 2)


def test_masked_export_ignores_masked_values_and_has_no_prediction_there():
    model, params = sb.to_dynamax(KERNEL, T, noise=0.3, mean=2.0, observed=OBSERVED)
    actual = model.marginal_log_prob(params, np.nan_to_num(Y, nan=9.0))
    assert_allclose(actual, compute_log_likelihood(1.3, 2.0, 0.3, 2.0), rtol=1e-10)
    with pytest.raises(ValueError, match="mark missing emissions with NaN"):
        model.posterior_predictive(params, Y)


def assert_forecasts(model, y, t, t_new):
    params = model.initialize(noise=0.3, mean=2.0)[0]
    states, _, mean, covariance = model.forecast(params, y[:, None], len(t_new))
    expected_mean, variance = compute_conditional(t_new, t, y)
    assert_allclose([mean[:, 0], 2 + 1.3**0.5 * states[:, 0]], [expected_mean] * 2, rtol=1e-9)
    assert_allclose(covariance[:, 0, 0], variance + 0.09, rtol=1e-9)


def test_forecast_is_at_the_next_times():
    assert_forecasts(sb.GaussianProcessSSM(KERNEL, T), Y[:50], T[:50], T[50:54])
    t = 0.3 * np.arange(63)
    assert_forecasts(sb.GaussianProcessSSM(KERNEL, t[:60]), Y, t[:60], t[60:])
    months = pd.date_range("2020-01-01", periods=63, freq="MS")
    t = (months - months[0]).days.to_numpy() / 40
    model = sb.GaussianProcessSSM(sb.matern32_kernel(1.3, "80 days"), months[:60])
    assert_forecasts(model, Y, t[:60], t[60:])
    with pytest.raises(ValueError, match=r"not evenly spaced.*Append the future times"):
        assert_forecasts(sb.GaussianProcessSSM(KERNEL, T), Y, T, T[:1])


def test_forecast_states_of_a_nonstationary_kernel_are_in_the_basis_of_the_filter():
    model = sb.GaussianProcessSSM(sb.brownian_kernel(1.0), np.arange(1.0, 5.0))
    params, y = model.initialize()[0], np.ones((4, 1))
    last_state = model.filter(params, y).filtered_means[-1]
    assert_allclose(model.forecast(params, y, 20)[0], np.tile(last_state, (20, 1)))


def test_automatic_order_is_accurate_or_raises():
    model = sb.GaussianProcessSSM(sb.periodic_kernel(1.0, 1.5, 6.0), T)
    params = model.initialize(noise=0.3, mean=2.0)[0]
    dense = sb.GaussianProcess(model.get_kernel(params), T, 0.3, mean=2.0, solver="dense")
    assert_allclose(jax.jit(model.marginal_log_prob)(params, Y), dense.log_prob(Y), atol=1e-6)
    assert model.filter(params, Y).filtered_means.shape == (60, model.state_dim)
    with pytest.raises(ValueError, match=r"truncation error of Periodic.*higher order="):
        model.smoother(params._replace(kernel=params.kernel | {"length_scale": 0.2}), Y)


class Relaxation(sb.custom.MarkovKernel):
    """An exponential kernel, whose sd grows at the rate ``growth``."""

    growth: float = sb.custom.parameter(sb.custom.VARIANCE)

    def covariance(self, x, y):
        return 3 * jnp.exp(-jnp.abs(x - y.T) / 2 + self.growth * (x + y.T))

    def transition(self, time, gap):
        return jnp.exp(-gap / 2) * jnp.eye(1)

    def state_covariance(self, time):
        return 3 * jnp.eye(1)

    def readout(self, time):
        return jnp.exp(self.growth * time) * jnp.ones(1)


def test_to_sde_accepts_a_custom_kernel_only_if_it_is_stationary():
    sde = sb.to_sde(Relaxation(0.0) * sb.cosine_kernel(1.0, 5.0))
    assert_allclose(sde.F @ sde.P_inf + sde.P_inf @ sde.F.T, -sde.L @ sde.q @ sde.L.T, atol=1e-12)
    covariance = sde.H @ linalg.expm(1.2 * np.asarray(sde.F)) @ sde.P_inf @ sde.H.T
    assert_allclose(covariance, 3 * np.exp(-0.6) * np.cos(2 * np.pi * 1.2 / 5))
    with pytest.raises(ValueError, match="not known to be stationary"):
        sb.to_sde(Relaxation(1e-4))


def test_origin_on_dates_is_kept_by_every_method():
    dates, y = pd.date_range("2020-01-01", periods=12, freq="MS"), Y[8:20]
    kernel = sb.linear_kernel(1e-4, origin="2019-01-01") + sb.brownian_kernel(0.01)
    model = sb.GaussianProcessSSM(kernel, dates)
    params, process = model.initialize(noise=0.3)[0], sb.GaussianProcess(kernel, dates, 0.3)
    actual = model.marginal_log_prob(params, y), model.filter(params, y).marginal_loglik
    assert_allclose(actual, process.log_prob(y), rtol=1e-9)
    expected = process.predict(y, pd.to_datetime(["2021-01-01"])).mean
    assert_allclose(model.forecast(params, y, 1)[2][0], expected, rtol=1e-9)


def test_unknown_error_of_a_forecast_raises():
    t, y_error = 2459000 + np.arange(4) / 86400, np.array([0.3, 0.3, 0.3, np.nan])
    model = sb.GaussianProcessSSM(KERNEL, t, y_error)
    with pytest.raises(ValueError, match="y_error is NaN"):
        model.forecast(model.initialize()[0], np.ones(3), 1)
    model = sb.GaussianProcessSSM(KERNEL, t, 0.3)
    assert model.forecast(model.initialize()[0], np.ones(4), 2)[2].shape == (2, 1)
