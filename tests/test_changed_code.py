"""A user's code that changes after a fit, or between two fits."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from test_user_draws import build_posterior

import ssgp_bayes as sb
from ssgp_bayes import custom

T = np.arange(30.0)
Y = np.sin(T / 5) + 0.2 * np.random.default_rng(0).normal(size=30)
KERNEL = sb.matern12_kernel(1.0, 4.0)
OPTIONS = {"method": "map", "progress": False}
CHANGED = "differ from those that were fitted"
SETTINGS = {}


@pytest.fixture(autouse=True)
def _reset_settings():
    SETTINGS.update(length=4.0, scale=0.3)


class GlobalLength(custom.Kernel):
    variance: float = custom.parameter(custom.VARIANCE)

    def covariance(self, x, y):
        return self.variance * jnp.exp(-jnp.abs(x - y.T) / SETTINGS["length"])


class GlobalTransition(custom.MarkovKernel):
    variance: float = custom.parameter(custom.VARIANCE)

    def covariance(self, x, y):
        return self.variance * jnp.exp(-jnp.abs(x - y.T) / SETTINGS["length"])

    def transition(self, time, gap):
        return jnp.exp(-gap / SETTINGS["length"]) * jnp.eye(1)

    def state_covariance(self, time):
        return self.variance * jnp.eye(1)

    def readout(self, time):
        return jnp.ones(1)


class GlobalScale(custom.Likelihood):
    def distribution(self, f, size):
        return dist.Normal(f, SETTINGS["scale"])

    def guess(self, y, size):
        return y


class GlobalPrior(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value - SETTINGS["length"])


def compute_covariance(length):
    return np.exp(-np.abs(T[:, None] - T) / length)


def compute_log_density(length, noise=0.3):
    return stats.multivariate_normal(cov=compute_covariance(length) + noise**2 * np.eye(30)).logpdf(
        Y
    )


def predict_dense(length, noise=0.3, mean=0.0):
    covariance = compute_covariance(length)
    return mean + covariance @ np.linalg.solve(covariance + noise**2 * np.eye(30), Y - mean)


def find_noise_mode(length, compute_noise=np.exp):
    """Return the noise at the mode of ``z``, which has a standard normal prior."""
    result = optimize.minimize_scalar(
        lambda z: z**2 / 2 - compute_log_density(length, compute_noise(z)), bounds=(-6, 2)
    )
    return compute_noise(result.x)


def test_changed_loop_variable_in_a_mean_function_is_detected():
    fits = {}
    for step in (20, 21):
        fits[step] = sb.fit(KERNEL, T, Y, noise=0.3, mean=lambda t: 2.0 * (t > step), **OPTIONS)  # noqa: B023
    assert_allclose(fits[21].predict()["mean"], predict_dense(4, mean=2.0 * (T > 21)), atol=1e-8)
    for use in (lambda x: x.predict(), lambda x: x.backtest(3), lambda x: sb.compare(fits)):
        with pytest.raises(ValueError, match=f"the mean function {CHANGED}"):
            use(fits[20])


def test_a_process_detects_a_changed_mean_function():
    process = sb.GaussianProcess(KERNEL, T, noise=0.3, mean=lambda t: t / SETTINGS["length"])
    SETTINGS["length"] = 1.0
    with pytest.raises(ValueError, match="values of the mean function differ"):
        process.predict(Y, [31.0])


def test_load_checks_the_mean_function(tmp_path):
    path = tmp_path / "saved.nc"
    sb.fit(KERNEL, T, Y, noise=0.3, mean=lambda t: t / 10, **OPTIONS).save(path)
    sb.load(path).save(path)
    rounded = sb.load(path, mean=lambda t: t * 0.1)
    assert_allclose(rounded.predict()["mean"], predict_dense(4, mean=T / 10), atol=1e-8)
    with pytest.raises(ValueError, match=CHANGED):
        sb.load(path, mean=lambda t: t / 10 + 1e-3 * (t == 7))
    with pytest.raises(ValueError, match="'rate', which the posterior does not have"):
        sb.load(path, mean=lambda t: t * numpyro.sample("rate", dist.Normal()))


@pytest.mark.thorough
def test_load_checks_the_model_and_its_arguments(tmp_path):
    def model(t, y, noise=0.3, width=1.0):
        sb.gp_factor("y", sb.matern12_kernel(dist.LogNormal(0.0, width), 4.0), t, y, noise)

    y = Y.copy()
    posterior = build_posterior(model, T, y, draws=3)
    posterior.save(path := tmp_path / "saved.nc")
    assert sb.load(path, model=model, model_args=(T, Y)).predict().equals(posterior.predict())
    for arguments in [(T, 10 - Y), (T, Y[::-1]), (T, Y, 0.4), (T, Y, 0.3, 2.0)]:
        with pytest.raises(ValueError, match=CHANGED):
            sb.load(path, model=model, model_args=arguments)
    y *= 2
    with pytest.raises(ValueError, match=f"the model's y {CHANGED}"):
        posterior.predict()


@pytest.mark.thorough
@pytest.mark.parametrize("kernel_class", [GlobalLength, GlobalTransition])
def test_a_process_runs_the_current_formula(kernel_class):
    for length in (4.0, 1.0):
        SETTINGS["length"] = length
        actual = sb.GaussianProcess(kernel_class(1.0), T, noise=0.3).log_prob(Y)
        assert_allclose(actual, compute_log_density(length), rtol=1e-10)


@pytest.mark.thorough
def test_a_fit_runs_the_current_formula_and_keeps_each_in_the_directory(tmp_path):
    options = {"series": ["a"] * 30, "pooling": "none", "folder": tmp_path, "mean": 0.0, **OPTIONS}
    fits, paths = {}, {}
    for length in (4.0, 40.0):
        SETTINGS["length"] = length
        fits[length] = sb.fit(GlobalLength(1.0), T, Y, noise=dist.LogNormal(), **options)
        noise = fits[length].groups["posterior"]["noise"].item()
        assert noise == pytest.approx(find_noise_mode(length), rel=0.01)
        actual = fits[length].predict(series="a")["mean"]
        assert_allclose(actual, predict_dense(length, noise), atol=1e-8)
        (paths[length],) = set(tmp_path.iterdir()) - set(paths.values())
    with pytest.raises(ValueError, match=f"GlobalLength.covariance {CHANGED}"):
        fits[4.0].predict()
    with pytest.raises(ValueError, match=f"GlobalLength.covariance {CHANGED}"):
        sb.load(paths[4.0], kernel=GlobalLength())
    SETTINGS["length"] = 4.0
    expected = predict_dense(4.0, fits[4.0].groups["posterior"]["noise"].item())
    assert_allclose(fits[4.0].predict(series="a")["mean"], expected, atol=1e-8)


@pytest.mark.thorough
def test_changed_global_in_a_likelihood_is_detected(tmp_path):
    for scale in (0.3, 1.0):
        SETTINGS["scale"] = scale
        posterior = sb.fit(KERNEL, T, Y, mean=0.0, likelihood=GlobalScale(), **OPTIONS)
        actual = posterior.predict(scale="latent")["mean"]
        assert_allclose(actual, predict_dense(4, scale), atol=1e-4)
        posterior.save(tmp_path / f"{scale}.nc")
    sb.load(tmp_path / "1.0.nc", likelihood=GlobalScale())
    with pytest.raises(ValueError, match=f"GlobalScale.distribution {CHANGED}"):
        sb.load(tmp_path / "0.3.nc", likelihood=GlobalScale())


@pytest.mark.thorough
def test_a_directory_distinguishes_the_transforms_of_a_prior(tmp_path):
    options = {"series": ["a"] * 30, "pooling": "none", "folder": tmp_path, "mean": 0.0, **OPTIONS}
    for transform in (dist.transforms.ExpTransform(), dist.transforms.SoftplusTransform()):
        prior = dist.TransformedDistribution(dist.Normal(3.0, 1e-3), transform)
        posterior = sb.fit(KERNEL, T, Y, noise=prior, **options)
        noise = posterior.groups["posterior"]["noise"].item()
        assert noise == pytest.approx(float(transform(3.0)), rel=1e-3)


@pytest.mark.thorough
def test_prior_class_uses_the_current_value_of_a_global():
    for length in (4.0, 1.0):
        SETTINGS["length"] = length
        posterior = sb.fit(KERNEL, T, Y, noise=0.3, mean=GlobalPrior(0.0, 1e-3), **OPTIONS)
        assert posterior.groups["posterior"]["mean"].item() == pytest.approx(length, abs=1e-3)


@pytest.mark.thorough
def test_a_refit_does_not_run_a_changed_kernel_function():
    def make_kernel():
        variance = numpyro.sample("size", dist.LogNormal(0.0, SETTINGS["scale"]))
        return sb.matern12_kernel(variance, SETTINGS["length"])

    posterior = sb.fit(make_kernel, T, Y, noise=0.3, mean=0.0, **OPTIONS)
    expected = posterior.predict()
    for changes in ({"length": 1.0}, {"length": 4.0, "scale": 2.0}):
        SETTINGS.update(changes)
        assert posterior.predict().equals(expected)
        with pytest.raises(ValueError, match=CHANGED):
            posterior.backtest(3)
