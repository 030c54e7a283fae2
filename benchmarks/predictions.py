"""Each library's predictive moments at as many new times as observations, and its prior draw.

Each is a function of ``(theta, t, y)`` for Matérn-3/2, with the noise last in ``theta``.
"""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.models import build_celerite_matern32


def make_new_times(t: Any) -> Any:
    return jnp.linspace(t[0] - 10, t[-1] + 10, len(t))


def build_process(theta: Any, t: Any) -> Any:
    import ssgp_bayes as sb

    return sb.GaussianProcess(sb.matern32_kernel(*theta[:2]), t, theta[2])


def predict_ssgp_bayes(theta: Any, t: Any, y: Any) -> Any:
    return build_process(theta, t).predict(y, make_new_times(t))


def sample_celerite2(theta: Any, t: Any, y: Any) -> Any:
    from celerite2.jax import GaussianProcess, terms

    process = GaussianProcess(build_celerite_matern32(terms, *theta[:2]))
    process.compute(t, diag=theta[2] ** 2, check_sorted=False)
    return process.dot_tril(jax.random.normal(jax.random.key(0), t.shape))


def sample_tinygp(theta: Any, t: Any, y: Any) -> Any:
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    kernel = quasisep.Matern32(scale=theta[1], sigma=jnp.sqrt(theta[0]))
    return GaussianProcess(kernel, t, diag=theta[2] ** 2, assume_sorted=True).sample(
        jax.random.key(0)
    )


def predict_smolgp(theta: Any, t: Any, y: Any) -> Any:
    from smolgp import GaussianProcess, kernels

    kernel = kernels.Matern32(scale=theta[1], sigma=jnp.sqrt(theta[0]))
    return GaussianProcess(kernel, t, noise=theta[2] ** 2).predict(
        make_new_times(t), y, return_var=True
    )


def predict_gpjax(theta: Any, t: Any, y: Any) -> Any:
    import gpjax as gpx
    from gpjax.state_space import StateSpacePrior

    kernel = gpx.kernels.Matern32(lengthscale=theta[1], variance=theta[0])
    prior = StateSpacePrior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=1e-12)
    model = prior * gpx.likelihoods.Gaussian(obs_stddev=theta[2])
    result = model.predict(make_new_times(t)[:, None], gpx.Dataset(t[:, None], y[:, None]))
    return result.mean, result.variance


# celerite2 and tinygp build an n × m cross-covariance matrix for these variances.
MODELS = {"ssgp_bayes": predict_ssgp_bayes, "smolgp": predict_smolgp, "gpjax": predict_gpjax}
DRAWS = {
    "ssgp_bayes": lambda theta, t, _: build_process(theta, t).sample(jax.random.key(0)),
    "celerite2": sample_celerite2,
    "tinygp": sample_tinygp,
}
