"""The fits whose files are in ``tests/data``, and the calls that load and query each of them."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

import ssgp_bayes as sb
from ssgp_bayes import custom

T = np.arange(16.0)
Y = np.sin(T / 2) + 0.3 * np.cos(7 * T)
COUNTS = np.round(np.exp(1 + Y))
DATES = pd.date_range("2021-03-20", periods=16, freq="17h", tz="Europe/Paris", name="when")
LABELS = np.tile(["a", "b"], 8)
NEW_TIMES = [3.5, 17.0]
OPTIONS = {"method": "map", "progress": False}
EMISSIONS = np.stack([Y, np.where(T % 5 == 2, np.nan, Y + 0.2)], axis=1)
KERNEL = sb.matern12_kernel(length_scale=3.0)


class Exponential(custom.Kernel):
    variance: float = custom.parameter(custom.VARIANCE)
    length_scale: float = custom.parameter(custom.LENGTH)
    power: int = custom.setting(2)

    def covariance(self, x, y):
        return self.variance * jnp.exp(-((jnp.abs(x - y.T) / self.length_scale) ** self.power))


class Gamma(custom.Likelihood):
    shape: float = custom.parameter(custom.SHAPE)

    def distribution(self, f, size):
        return dist.Gamma(self.shape, self.shape * jnp.exp(-f))

    def guess(self, y, size):
        return jnp.log(y)

    response = staticmethod(jnp.exp)


def sample_kernel():
    return sb.matern12_kernel(numpyro.sample("size", dist.LogNormal()) ** 2, 3.0)


def sample_trend(t):
    return numpyro.sample("rate", dist.Normal()) * t


def observe_batch(t, y):
    noise = numpyro.param("noise", 0.3)
    sb.gp_factor("y", sb.matern12_kernel(1.0, dist.LogNormal()), t, y, noise=noise)


def observe_sensors(emissions):
    correlation = numpyro.sample("correlation", dist.Beta(2.0, 2.0))
    params = make_lgssm_params(
        initial_mean=jnp.zeros(1),
        initial_cov=jnp.eye(1),
        dynamics_weights=correlation * jnp.eye(1),
        dynamics_cov=(1 - correlation**2) * jnp.eye(1),
        emissions_weights=jnp.ones((2, 1)),
        emissions_cov=jnp.array([0.1, 0.2]),
    )
    sb.lgssm_factor("y", params, emissions)


@dataclass(frozen=True)
class Case:
    fit_arguments: dict[str, Any]
    predict_arguments: dict[str, Any] = field(default_factory=lambda: {"t": NEW_TIMES})
    load_arguments: dict[str, Any] = field(default_factory=dict)

    def fit(self, **options: Any) -> sb.Posterior:
        return sb.fit(**{"kernel": KERNEL, "t": T, "y": Y} | OPTIONS | self.fit_arguments | options)

    def predict(self, posterior: sb.Posterior) -> np.ndarray:
        arguments = dict(self.predict_arguments)
        prediction = posterior.predict(arguments.pop("t"), **arguments)
        return prediction[["mean", "sd", "lower", "upper"]].to_dataarray().values


CUSTOM_CODE = {
    "kernel": Exponential(length_scale=3.0, power=1) + sb.brownian_kernel(0.1),
    "likelihood": Gamma(4.0),
}
FUNCTIONS = {"kernel": sample_kernel, "mean": sample_trend}
RELEASE_CASES = {
    "dates": Case(
        {
            "kernel": sb.brownian_kernel(0.1) + sb.periodic_kernel(1.0, 2.0, "4.5 days"),
            "t": DATES,
            "mean": T / 50,
            "solver": "kalman",
        },
        {"t": None},
    ),
    "counts_with_covariates": Case(
        {
            "y": COUNTS,
            "likelihood": sb.negative_binomial_likelihood(exposure=1 + T % 2),
            "covariates": {"x": T % 3},
        },
        {"t": NEW_TIMES, "covariates": {"x": [0.0, 2.0]}, "exposure": [1.0, 2.0]},
    ),
    "outputs": Case({"output": LABELS, "noise": {"a": 0.3}, "solver": "dense"}),
    "complete_pooling": Case({"series": LABELS, "pooling": "complete"}),
    "partial_pooling": Case({"series": LABELS, "pooling": "partial", "noise": 0.3}),
    "no_pooling": Case(
        {
            "t": DATES,
            "y": np.where(T < 14, Y, np.nan),
            "series": np.where(T < 14, LABELS, "empty"),
            "pooling": "none",
        },
        {"t": DATES[-2:]},
    ),
    "functions": Case(FUNCTIONS | {"noise": 0.3}, load_arguments=FUNCTIONS),
    "custom_classes": Case(CUSTOM_CODE | {"y": np.exp(Y), "mean": 0.0}, load_arguments=CUSTOM_CODE),
    "numpyro_batch": Case(
        {}, load_arguments={"model": observe_batch, "model_args": (T, np.stack([Y, -Y / 2]))}
    ),
}
SNAPSHOT_CASES = {
    "metadata": Case(
        {"covariates": {"shift": pd.Categorical([3, 1, 2, 1] * 4)}, "noise": 0.3},
        {"t": NEW_TIMES, "covariates": {"shift": [2, 3]}},
    ),
    "functions": RELEASE_CASES["functions"],
    "custom_classes": RELEASE_CASES["custom_classes"],
}
CATALOG_CASE = Case(
    {
        "kernel": sb.brownian_kernel(0.1) + sb.matern12_kernel(dist.LogNormal(), "3 days"),
        "t": DATES,
        "y": pd.Series(Y, DATES, name="flux"),
        "y_error": 0.1 + T / 100,
        "noise": dist.TruncatedNormal(0.3, 0.2, low=0.0),
        "mean": 0.0,
        "series": ["a/1"] * 16,
        "pooling": "none",
        "seed": 3,
    },
    {"t": DATES[-2:]},
)
