"""Numerical edge cases against mpmath, seeded properties against dense NumPy, and size limits."""

from functools import partial, reduce

import jax
import mpmath
import numpy as np
import oracles
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound

ROW_COUNT = 12
T = np.cumsum(np.random.default_rng(0).exponential(0.5, ROW_COUNT))
Y = np.sin(T) + 0.1 * np.random.default_rng(1).standard_normal(ROW_COUNT)


def build_tree(variance=1.3, length_scale=1.5, level=2.0, slope=0.1):
    return "+", [
        ("matern", {"variance": variance, "length_scale": length_scale, "nu": 2.5}),
        ("sho", {"variance": 0.2 * variance, "period": 2 * length_scale, "quality": 2.0}),
        ("constant", {"variance": level}),
        ("linear", {"variance": slope, "origin": 0.0}),
    ]


@partial(jax.jit, static_argnames="solver")
@jax.value_and_grad
def log_prob(log_parameters, t, y, noise_factor, solver):
    """Differentiate with respect to the log parameters, so that the gradient is dimensionless."""
    *values, noise = jax.numpy.exp(log_parameters)
    kernel = oracles.to_kernel(build_tree(*values))
    return sb.GaussianProcess(kernel, t, noise_factor * noise, solver=solver).log_prob(y)


def compute_precise_log_prob(log_parameters, t, y, noise_factor):
    *values, noise = map(mpmath.exp, log_parameters)
    t, y = ([mpmath.mpf(x) for x in array[~np.isnan(y)]] for array in (t, y))
    covariance = mpmath.matrix(
        [[oracles.compute_precise_covariance(build_tree(*values), a, b) for b in t] for a in t]
    )
    covariance += (noise_factor * noise) ** 2 * mpmath.eye(len(t))
    quadratic_form = mpmath.fdot(y, mpmath.cholesky_solve(covariance, y))
    return -(quadratic_form + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2


# Each case overrides the times, y, or the values (variance, length scale, level, slope, noise).
HARD_CASES = {
    "one point": {"y": np.where(np.arange(ROW_COUNT) == 4, Y, np.nan)},
    "two points": {"y": np.where(np.arange(ROW_COUNT) % 6 == 1, Y, np.nan)},
    "a constant series": {"y": np.full(ROW_COUNT, 3.0)},
    "all zeros": {"y": np.zeros(ROW_COUNT)},
    "zero noise at distinct times": {"y": np.sin(T), "noise_factor": 0.0},
    "all times equal": {"t": np.full(ROW_COUNT, 2.0)},
    "time steps of 1e6 length scales": {"t": T + 1.5e6 * (np.arange(ROW_COUNT) // 4)},
    "a length scale of 1e9 spans": {"values": (1.3, 6e9, 2.0, 0.1, 0.3)},
    "a huge constant": {"y": 1e5 + 1e-4 * Y, "values": (1e-8, 1.5, 1e12, 1e-9, 1e-5)},
    "a huge slope": {"y": 1e4 * T + 1e-4 * Y, "values": (1e-8, 1.5, 1e-8, 1e12, 1e-5)},
}


@pytest.mark.parametrize("case", HARD_CASES)
@pytest.mark.parametrize("solver", ["auto", "dense"])
def test_hard_case_value_and_gradient_match_mpmath(solver, case):
    arguments = {
        "values": (1.3, 1.5, 2.0, 0.1, 0.3),
        "t": T,
        "y": Y,
        "noise_factor": 1.0,
    } | HARD_CASES[case]
    log_parameters = np.log(arguments.pop("values"))
    value, gradient = log_prob(log_parameters, *arguments.values(), solver)
    with mpmath.workdps(80):
        step, point = mpmath.mpf(10) ** -25, np.array([mpmath.mpf(x) for x in log_parameters])
        expected = compute_precise_log_prob(point, **arguments)
        expected_gradient = [
            (compute_precise_log_prob(point + step * x, **arguments) - expected) / step
            for x in np.eye(5)
        ]
    assert_allclose(value, float(expected), rtol=0, atol=1e-5)
    assert_allclose(gradient, [float(x) for x in expected_gradient], rtol=0, atol=1e-5)


@pytest.mark.parametrize("solver", ["kalman", "dense"])
def test_gradient_at_zero_variance_matches_numpy(solver):
    def compute_log_prob(level):
        kernel = sb.matern12_kernel() + sb.constant_kernel(level) + sb.linear_kernel(1e6)
        return sb.GaussianProcess(kernel, T, 0.3, solver=solver).log_prob(Y)

    covariance = (
        oracles.compute_matern(T[:, None], T, 1, 1, 0.5)
        + 1e6 * np.outer(T, T)
        + 0.09 * np.eye(ROW_COUNT)
    )
    weights = np.linalg.solve(covariance, np.ones(ROW_COUNT))
    assert_allclose(
        jax.grad(compute_log_prob)(0.0), ((weights @ Y) ** 2 - weights.sum()) / 2, rtol=1e-6
    )


@pytest.mark.parametrize("solver", ["kalman", "dense", "dynamax"])
@pytest.mark.parametrize("row_count", [1, 2])
def test_shortest_series_match_numpy(row_count, solver):
    matern_tree, data = (
        ("matern", build_tree()[1][0][1]),
        oracles.GaussianData(T[:row_count], Y[:row_count], 0.3, 0.0, 0.0),
    )
    actual = sb.GaussianProcess(
        oracles.to_kernel(matern_tree), data.t, 0.3, solver=solver
    ).log_prob(data.y)
    assert_allclose(actual, oracles.compute_log_likelihood(matern_tree, data), rtol=1e-10)


def rescale_tree(tree, t_unit, t_zero, y_unit):
    kind, content = tree
    if kind in "+*":
        units = [y_unit if kind == "+" or i == 0 else 1.0 for i in range(len(content))]
        return kind, [
            rescale_tree(x, t_unit, t_zero, y) for x, y in zip(content, units, strict=True)
        ]
    power = {"linear": 2, "brownian": 1, "integrated_brownian": 3}.get(kind, 0)
    factors = {"variance": y_unit**2 / t_unit**power, "period": t_unit, "origin": t_unit}
    factors["length_scale"] = 1.0 if kind == "periodic" else t_unit
    return kind, {
        name: value * factors.get(name, 1.0) + t_zero * (name == "origin")
        for name, value in content.items()
    }


@pytest.mark.parametrize("seed", mark_seeds(range(8)))
def test_likelihood_matches_numpy_for_any_size_units_and_missing_pattern(seed):
    rng = np.random.default_rng([5, seed])
    model = oracles.sample_tree(rng, oracles.EXACT_FAMILIES, 1 + seed % 3)
    n = int(rng.choice([1, 2, 3, 15, 16, 17, 241, 497]))
    for _ in range(25):  # All iterations share one compiled filter.
        t = np.round(rng.uniform(0, 12, n) * (ticks := 2 ** rng.integers(0, 20))) / ticks
        y = np.sin(t) + 0.4 * rng.standard_normal(n)
        start = rng.integers(n)
        patterns = [rng.random(n) < rng.random(), np.arange(n) < start, np.arange(n) > start]
        y[patterns[rng.integers(3)] & (np.arange(n) != start)] = np.nan
        data = oracles.GaussianData(
            t, y, rng.uniform(0.05, 1), rng.uniform(0, 0.3, n), rng.normal()
        )
        t_unit, y_unit = 2.0 ** rng.integers(-40, 40), 10.0 ** rng.uniform(-20, 20)
        t_zero = t_unit * rng.integers(2**16)
        kernel = oracles.to_kernel(rescale_tree(model, t_unit, t_zero, y_unit))
        options = {name: value * y_unit for name, value in data.options.items()}
        process = sb.GaussianProcess(kernel, t * t_unit + t_zero, solver="kalman", **options)
        actual = process.log_prob(y * y_unit) + np.isfinite(y).sum() * np.log(y_unit)
        assert_allclose(actual, oracles.compute_log_likelihood(model, data), rtol=1e-8, atol=1e-8)


DEGENERATE_CASES = {
    "one point": (T[:1], Y[:1]),
    "two points": (T[:2], Y[:2]),
    "all times equal": (np.full(ROW_COUNT, 2.0), Y),
    "a constant series": (np.arange(30.0), np.full(30, 7.0)),
    "all zeros": (np.arange(30.0), np.zeros(30)),
    "no noise": (np.arange(30.0), np.arange(30.0) / 8),
}


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_degenerate_series_are_fitted(case):
    t, y = DEGENERATE_CASES[case]
    posterior = sb.fit(sb.matern32_kernel(), t, y, progress=False)
    assert np.isfinite(posterior.summary().to_numpy(float)).all()
    band = posterior.predict(include_noise=True, ci_prob=0.999)
    assert ((band["lower"] <= y) & (y <= band["upper"])).all()


def test_size_limits_raise_before_computing():
    matern, long_times = sb.matern52_kernel(), np.arange(1e5)
    with pytest.raises(ValueError, match=r"nesting depth 33.*limits are 200 and 32"):
        reduce(lambda accumulated, _: sb.sum_kernel(accumulated, matern), range(5000), matern)
    with pytest.raises(ValueError, match=r"201 leaves.*limits are 200"):
        sb.sum_kernel(*[matern] * 201)
    for kernel, size in [
        (sb.product_kernel(*[matern] * 12), "531,441 states"),
        (sb.product_kernel(*[matern + matern] * 40), "1,099,511,627,776 term"),
    ]:
        assert sb.GaussianProcess(kernel, T, 0.1).solver == "dense"
        with pytest.raises(ValueError, match=f"{size}.*limits are 64 and 2,000"):
            sb.GaussianProcess(kernel, T, 0.1, solver="kalman")
        with pytest.raises(MemoryError, match=f"{size}.*limit is 40,000 points"):
            sb.GaussianProcess(kernel, long_times, 0.1)
    with pytest.raises(MemoryError, match="100,000 points"):
        sb.evaluate_kernel(matern, long_times)
