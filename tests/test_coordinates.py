"""Inputs, loadings, lags and averages in ``GaussianProcess``, against dense NumPy and peers."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from coordinate_oracles import BUILDERS, PARAMETER_COUNT, Model, sample_rows
from numpy.testing import assert_allclose

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound

SUM = "separable", "coefficient", "regional", "loadings"
MODELS = [
    *(Model((kind,)) for kind in BUILDERS if kind != "temporal"),
    *(Model((kind,), has_averages=True) for kind in BUILDERS),
    Model(("temporal",), has_lag=True),
    Model(("derivatives", "separable"), has_lag=True),
    Model(("derivatives", "regional"), has_lag=True, has_averages=True),
    Model(SUM, has_lag=True, has_averages=True),
]


def format_model(model):
    return "+".join([*model.kinds, *["lag"] * model.has_lag, *["averages"] * model.has_averages])


def list_cases():
    default_cases = {("separable", "kalman"), ("derivatives", "kalman"), ("temporal+lag", "kalman")}
    for seed, model in enumerate(MODELS):
        name = format_model(model)
        solvers = ["kalman", "dense"] + ["parallel", "dynamax"] * (seed in (0, 4, 8, 11))
        averages_derivative = model.has_averages and "derivatives" in model.kinds
        for solver in ["auto"] if averages_derivative else solvers:
            marks = [] if (name, solver) in default_cases else [pytest.mark.thorough]
            yield pytest.param(model, solver, seed, id=f"{name}-{solver}", marks=marks)


@pytest.mark.parametrize(("model", "solver", "seed"), list(list_cases()))
def test_value_gradient_and_prediction_match_dense_numpy(model, solver, seed):
    rng = np.random.default_rng(seed)
    p, direction = rng.uniform(0.7, 1.6, PARAMETER_COUNT), rng.normal(size=PARAMETER_COUNT)
    rows, y = sample_rows(rng, 14), rng.normal(size=14)
    new_rows = pd.concat([sample_rows(rng, 4, site_count=2), rows[:2]], ignore_index=True)
    y[3] = np.nan
    observed = ~np.isnan(y)

    def compute_expected(step):
        return model.compute_log_likelihood(p + step * direction, rows[observed], y[observed])

    compute = jax.value_and_grad(lambda p: model.build_process(p, rows, solver).log_prob(y))
    value, gradient = jax.jit(compute)(p)
    assert_allclose(value, compute_expected(0.0), rtol=1e-8)
    assert_allclose(gradient @ direction, oracles.estimate_derivative(compute_expected), rtol=1e-7)

    process = model.build_process(p, rows, solver)
    result = process.predict(y, new_rows["t"], **model.get_coordinates(new_rows))
    mean, covariance = model.compute_conditional(p, rows[observed], y[observed], new_rows)
    assert_allclose(result.mean, mean, atol=1e-7)
    assert_allclose(result.variance, np.diag(covariance), atol=1e-7)


@pytest.mark.thorough
def test_derivative_outputs_match_spleaf():
    from spleaf import cov, term

    rng = np.random.default_rng(0)
    t, y, output = (
        np.sort(rng.uniform(0, 100, 300)),
        rng.normal(size=300),
        rng.integers(3, size=300),
    )
    alpha, beta = [1.0, -0.6, 0.3], [0.5, 0.0, -2.0]
    indices = [np.flatnonzero(output == index) for index in range(3)]
    process = term.MultiSeriesKernel(term.Matern52Kernel(1.3, 4.0), indices, alpha, beta)
    expected = cov.Cov(t, noise=term.Jitter(0.4), process=process).loglike(y)
    inner = sb.matern52_kernel(1.3**2, 4.0)
    kernel = sb.multi_output_kernel(inner, dict(enumerate(alpha)), dict(enumerate(beta)))
    actual = sb.GaussianProcess(kernel, t, 0.4, output=output).log_prob(y)
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.thorough
def test_averages_match_smolgp():
    import smolgp

    rng = np.random.default_rng(0)
    t, y, widths = np.arange(200.0), rng.normal(size=200), rng.uniform(0.1, 0.9, 200)
    kernel = smolgp.kernels.IntegratedMatern32(scale=3.0, sigma=1.3)
    coordinates = jnp.asarray(t), jnp.asarray(widths)
    expected = smolgp.GaussianProcess(kernel, coordinates, noise=0.16).log_probability(y)
    process = sb.GaussianProcess(sb.matern32_kernel(1.3**2, 3.0), t, 0.4, integration_time=widths)
    assert_allclose(process.log_prob(y), expected, rtol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [1e-7, 1e-3, 50.0])
def test_average_of_exponential_kernel_has_closed_form_variance(width):
    import mpmath

    t, x = 2_450_000 + 1e4 * np.arange(3), mpmath.mpf(width)
    with mpmath.workdps(50):
        variance = float(2 * (x - 1 + mpmath.exp(-x)) / x**2) + 0.01
    process = sb.GaussianProcess(sb.matern12_kernel(1.0, 1.0), t, 0.1, integration_time=width)
    assert_allclose(process.log_prob(np.zeros(3)), -1.5 * np.log(2 * np.pi * variance), rtol=1e-8)


def test_too_many_sites_are_refused():
    rng = np.random.default_rng(0)
    kernel = sb.matern32_kernel(1.0, 1.0, columns="east") * sb.matern12_kernel(1.0, 1.0)
    with pytest.raises(ValueError, match="states"):
        sb.GaussianProcess(kernel, np.arange(1e5), 0.1, inputs={"east": rng.random(100_000)})


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (sb.rbf_kernel(columns="x"), {}, "reads the column 'x'. Give inputs="),
        (sb.rbf_kernel(columns="x"), {"inputs": {"z": [1, 2]}}, "inputs has 'z'"),
        (sb.rbf_kernel(columns="x"), {"inputs": {"x": ["a", "b"]}}, "holds labels"),
        (sb.rbf_kernel(columns="x"), {"inputs": {"x": [1, np.nan]}}, "is not finite"),
        (sb.rbf_kernel(), {"inputs": {"x": [1, 2]}}, "no kernel reads it"),
        (sb.rbf_kernel(), {"output": ["a", "b"]}, "nothing reads it"),
        (sb.rbf_kernel(), {"output": ["a", "b"], "lag": {"c": 1.0}}, "lag has the key 'c'"),
        (sb.rbf_kernel(), {"integration_time": [1, -1]}, "negative or not finite"),
        (sb.multi_output_kernel(sb.rbf_kernel()), {}, "Give output="),
        (
            sb.multi_output_kernel(sb.rbf_kernel(), {"c": 1}),
            {"output": ["a", "b"]},
            r"loading\[c\]",
        ),
    ],
)
def test_invalid_coordinates_are_named(kernel, arguments, message):
    with pytest.raises(ValueError, match=message):
        sb.GaussianProcess(kernel, [0.0, 1.0], 0.1, **arguments)


def test_derivative_loading_needs_a_smooth_kernel():
    with pytest.raises(ValueError, match="not differentiable"):
        sb.multi_output_kernel(sb.matern12_kernel(), 1.0, 0.5)
