"""Per-output offsets beside a mean function, and a function for each output."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 60, 32)
OUTPUT = np.tile(["a", "b"], 16)
Y = 10 * np.sin(T / 5) + 0.5 * T + 6700 * (OUTPUT == "b") + RNG.normal(size=32)
T_NEW = np.array([61.0, 20.0])
KERNEL = sb.matern32_kernel(50.0, 8.0)
OPTIONS = {"noise": 1.0, "amplitude": 1.0, "method": "map", "progress": False}
OFFSETS = {"a": (0.0, 20.0), "b": (6000.0, 1000.0)}
PRIORS = {"mean": {label: dist.Normal(*x) for label, x in OFFSETS.items()}}


def compute_trend(t):
    return 0.5 * t


def compute_covariance(x, x_outputs, offsets, t=T, outputs=OUTPUT):
    r = np.sqrt(3) * np.abs(x[:, None] - t) / 8
    variances = np.array([offsets[label][1] ** 2 for label in outputs])
    return 50 * (1 + r) * np.exp(-r) + (x_outputs[:, None] == outputs) * variances


def predict_dense(new, label, functions, offsets, rows=slice(None)):
    """Return the posterior mean of one output, from dense matrices."""

    def compute_means(t, outputs):
        return np.array([functions[k](x) + offsets[k][0] for x, k in zip(t, outputs, strict=True)])

    t, outputs, new_outputs = T[rows], OUTPUT[rows], np.full(len(new), label)
    total = compute_covariance(t, outputs, offsets, t, outputs) + np.eye(len(t))
    weights = np.linalg.solve(total, Y[rows] - compute_means(t, outputs))
    cross = compute_covariance(new, new_outputs, offsets, t, outputs)
    return compute_means(new, new_outputs) + cross @ weights


@pytest.mark.parametrize("mean", [compute_trend, compute_trend(T)], ids=["function", "rows"])
def test_each_output_keeps_its_offset(tmp_path, mean):
    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean=mean, priors=PRIORS, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    assert sb.load(tmp_path / "saved.nc", mean=mean).predict().equals(posterior.predict())
    for label in "ab":
        functions = dict.fromkeys("ab", compute_trend)
        expected = predict_dense(T[np.equal(OUTPUT, label)], label, functions, OFFSETS)
        assert_allclose(posterior.predict(output=label)["mean"], expected, atol=1e-6)


def test_zero_offsets_leave_the_mean_function_unchanged():
    priors = {"mean": {"a": 0.0, "b": 0.0}}
    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean=compute_trend, priors=priors, **OPTIONS)
    functions, offsets = dict.fromkeys("ab", compute_trend), dict.fromkeys("ab", (0.0, 0.0))
    expected = predict_dense(T_NEW, "b", functions, offsets)
    assert_allclose(posterior.predict(T_NEW, output="b")["mean"], expected, atol=1e-6)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_dict_gives_each_output_its_function(tmp_path, is_mixed):
    functions = {"a": compute_trend, "b": (lambda t: 0 * t) if is_mixed else (lambda t: t**2 / 99)}
    mean = functions | ({"b": PRIORS["mean"]["b"]} if is_mixed else {})
    priors = {"mean": {"a": PRIORS["mean"]["a"]}} if is_mixed else PRIORS
    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean=mean, priors=priors, **OPTIONS)
    posterior.save(tmp_path / "saved.nc")
    actual = sb.load(tmp_path / "saved.nc", mean=mean).predict(T_NEW)["mean"]
    derivatives = posterior.predict(T_NEW, derivative=1)["mean"]
    for label in "ab":
        before, expected, after = (
            predict_dense(T_NEW + step, label, functions, OFFSETS) for step in (-1e-3, 0, 1e-3)
        )
        assert_allclose(actual.sel(output=label), expected, atol=1e-6)
        assert_allclose(posterior.predict(T_NEW, output=label)["mean"], expected, atol=1e-6)
        assert_allclose(derivatives.sel(output=label), (after - before) / 2e-3, atol=1e-4)


@pytest.mark.thorough
def test_functions_share_a_site_of_one_name():
    def sample_trend(t):
        return numpyro.sample("rate", dist.Normal(0.0, 2.0)) * t

    mean = {"a": sample_trend, "b": lambda t: 2 * sample_trend(t)}
    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean=mean, priors=PRIORS, **OPTIONS)
    design = np.where(OUTPUT == "a", T, 2 * T)
    weights = np.linalg.solve(compute_covariance(T, OUTPUT, OFFSETS) + np.eye(32), design)
    expected = weights @ (Y - 6000 * (OUTPUT == "b")) / (weights @ design + 1 / 4)
    assert_allclose(posterior.groups["posterior"]["rate"], expected, atol=1e-3)
    assert set(posterior.prior_predictive(2)["prior"].data_vars) == {"rate", "mean"}


@pytest.mark.parametrize("has_site", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_default_offsets_allow_for_the_level_of_the_function(has_site):
    def mean(t):
        rate = numpyro.sample("rate", dist.Normal(0.0, 1.0)) if has_site else 0.5
        return 1e5 + rate * t

    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean=mean, **OPTIONS)
    offsets = posterior.groups["posterior"]["mean"].values.ravel()
    assert_allclose(offsets, [-1e5, 6700 - 1e5], atol=15)
    assert np.diff(offsets) == pytest.approx(6700, abs=1.5)


@pytest.mark.thorough
def test_the_kernel_does_not_absorb_the_offset_between_instruments():
    def mean(t):
        return numpyro.sample("size", dist.Normal(0.0, 5.0)) * jnp.sin(2 * t)

    kernel, y = sb.matern32_kernel(length_scale=8.0), Y - compute_trend(T)
    posterior = sb.fit(kernel, T, y + 3 * np.sin(2 * T), output=OUTPUT, mean=mean, **OPTIONS)
    without_function = sb.fit(kernel, T, y, output=OUTPUT, **OPTIONS)
    assert 0.5 < posterior.kernel.variance / without_function.kernel.variance < 2
    assert posterior.groups["posterior"]["size"].item() == pytest.approx(3, abs=0.75)


@pytest.mark.thorough
def test_pooled_series_have_their_own_offsets_and_sites():
    def mean(t):
        return numpyro.sample("rate", dist.Normal(0.0, 2.0)) * t

    labels = np.repeat([0, 1], 16)
    options = {"series": labels, "pooling": "complete", "priors": PRIORS, **OPTIONS}
    posterior = sb.fit(KERNEL, T, Y, output=OUTPUT, mean={"b": mean}, **options)
    for label, rate in enumerate(posterior.groups["posterior"]["rate"].values.ravel()):
        functions = {"a": lambda t: 0.0, "b": lambda t, rate=rate: rate * t}
        expected = predict_dense(T_NEW, "b", functions, OFFSETS, labels == label)
        actual = posterior.predict(T_NEW, series=label, output="b")["mean"]
        assert_allclose(actual, expected, atol=1e-6)


def test_a_dict_by_series_needs_separate_fits(tmp_path):
    mean = {"a": compute_trend, "b": 6700.0}
    options = {"series": OUTPUT, "mean": mean, "noise": 1.0, "method": "map", "progress": False}
    with pytest.raises(ValueError, match='use pooling="none"'):
        sb.fit(KERNEL, T, Y, pooling="complete", **options)
    sb.fit(KERNEL, T, Y, pooling="none", **options).save(tmp_path / "saved.nc")
    actual = sb.load(tmp_path / "saved.nc", mean=mean).predict(T_NEW)["mean"]
    functions, offsets = {"a": compute_trend, "b": lambda t: 6700.0}, dict.fromkeys("ab", (0, 0))
    for label in "ab":
        expected = predict_dense(T_NEW, label, functions, offsets, np.equal(OUTPUT, label))
        assert_allclose(actual.sel(series=label), expected, atol=1e-6)
