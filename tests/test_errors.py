"""Tests that invalid input raises an error that names the argument, the cause and the remedy."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import ssgp_bayes as sb

T, Y = np.arange(5.0), np.array([0.1, 0.5, -0.2, 0.3, 0.0])
KERNEL = sb.matern32_kernel(1.0, 1.0)
PRIOR = dist.LogNormal(0.0, 1.0)
DATES = pd.date_range("2020-01-01", periods=5)


def replace_row_2(values, replacement):
    return np.where(np.arange(5) == 2, replacement, values)


def call_log_prob(kernel, t, y, noise=0.1, **options):
    sb.GaussianProcess(kernel, t, noise, **options).log_prob(y)


def call_factor(kernel, t, y, noise=0.1, **options):
    sb.gp_factor("y", kernel, t, y, noise, **options)


def call_fit(kernel, t, y, **options):
    sb.fit(kernel, t, y, progress=False, **options)


@pytest.mark.parametrize("call", [call_log_prob, call_factor, call_fit])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:4]}, "y has 4 values, but t has 5 rows. Give one value"),
        ({"y_error": Y[:3]}, "y_error has 3 values, but t has 5 rows"),
        ({"mean": Y[:3]}, "mean has 3 values, but t has 5 rows"),
        ({"y": Y * np.nan}, "y has no observed value.*Give at least one"),
        ({"y": replace_row_2(Y, np.inf)}, "y is infinite at row 2. Use NaN"),
        ({"y": Y + 1j}, "y must hold real numbers"),
        ({"y": list("abcde")}, "y must hold real numbers"),
        ({"t": replace_row_2(T, np.nan)}, r"t is missing \(NaN\) at row 2.*drop such rows"),
        ({"t": DATES.where(T != 2)}, r"t is missing \(NaN\) at row 2"),
        ({"t": replace_row_2(T, np.inf)}, "t is infinite at row 2"),
        ({"t": [], "y": []}, "t has shape.*at least one row"),
        ({"t": [f"0{i}/02/2020" for i in range(1, 6)]}, "t holds neither.*format="),
        ({"noise": -1}, "noise is -1, but a standard deviation is finite and not negative"),
        ({"noise": Y**2}, "noise has shape.*y_error"),
        ({"y_error": replace_row_2(Y**2, -1)}, "y_error is negative or infinite at row 2"),
        ({"y_error": replace_row_2(Y**2, np.nan)}, "y_error is NaN where y is observed, at row 2"),
        ({"mean": replace_row_2(Y, np.nan)}, "mean is NaN where y is observed, at row 2"),
        ({"mean": np.inf}, "mean is infinite"),
        (
            {"noise": 0, "t": replace_row_2(T, 1.0)},
            "noise is 0.*t repeats at row 2.*positive noise",
        ),
        ({"solver": "quick"}, "solver is 'quick'.*'kalman'"),
        ({"solver": "kalman", "t": np.ones((5, 2))}, "solver='kalman'.*2 dimensions.*dense"),
        ({"kernel": "matern"}, "kernel is of type str, not a kernel"),
        ({"kernel": sb.matern32_kernel(1, "3 days")}, "length_scale is a duration.*plain numbers"),
        (
            {"kernel": sb.matern32_kernel(1, [1, 2]), "t": np.eye(5, 3)},
            "length_scale has 2 entries.*3 dimension",
        ),
        ({"kernel": sb.periodic_kernel(1, 1, 1), "t": np.eye(5)}, "5 dimensions, but Periodic"),
        ({"kernel": sb.linear_kernel(1, origin=3), "t": DATES}, "origin holds numbers.*dates"),
    ],
)
def test_invalid_data_raises(call, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**({"kernel": KERNEL, "t": T, "y": Y} | change))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sb.rbf_kernel(-1), "variance is -1, but a variance is finite and not negative"),
        (lambda: sb.rbf_kernel(1, 0, name="a"), r"a\.length_scale is 0, but .* positive"),
        (lambda: sb.rbf_kernel(1, np.nan), "length_scale is nan"),
        (lambda: sb.rbf_kernel([1, -2]), r"variance\[1\] is -2"),
        (lambda: sb.rbf_kernel([]), r"variance has shape \(0,\), which is empty"),
        (
            lambda: sb.periodic_kernel(period=dist.Normal(5, 1), name="season"),
            r"season\.period has the prior Normal, which allows negative.*LogNormal",
        ),
        (lambda: sb.rbf_kernel(dist.Uniform(-1, 1)), "allows negative values"),
        (lambda: sb.rbf_kernel(dist.Poisson(2)), "discrete"),
        (lambda: sb.periodic_kernel(length_scale="3 days"), "length_scale .*no unit of time"),
        (lambda: sb.periodic_kernel(period="1 eon"), "period is '1 eon'.*365.25 days"),
        (lambda: sb.periodic_kernel(period="7"), "period is '7'.*no unit"),
        (lambda: sb.matern_kernel(nu=2), "nu is 2, but it must be one of 0.5"),
        (lambda: sb.rbf_kernel(name="a.b"), "name is 'a.b'"),
        (lambda: sb.rbf_kernel(name="a/b"), "name is 'a/b'"),
        (
            lambda: sb.rbf_kernel(name="a") + KERNEL * sb.rbf_kernel(name="a"),
            "name 'a' is repeated",
        ),
        (lambda: KERNEL + sb.rbf_kernel(name="kernel1"), "name 'kernel1' is repeated"),
        (lambda: 2 * KERNEL, "not a kernel.*through its variance"),
        (lambda: sb.sum_kernel(), "no term"),
        (
            lambda: sb.update_kernel_parameters(KERNEL + KERNEL, {"kernel2.lengthscale": 2}),
            r"'kernel2\.lengthscale' is not a known path. Did you mean 'kernel2\.length_scale'",
        ),
        (
            lambda: sb.update_kernel_parameters(KERNEL + KERNEL, {"kernel2.variance": -2}),
            r"kernel2\.variance is -2",
        ),
        (lambda: sb.evaluate_kernel(sb.rbf_kernel(PRIOR), T), "variance is a prior.*gp_factor"),
        (lambda: sb.evaluate_kernel(KERNEL, T, np.eye(2)), "same number of dimensions"),
        (lambda: sb.GaussianProcess(KERNEL, T, noise=PRIOR), "noise is a prior.*gp_factor"),
        (lambda: sb.GaussianProcess(KERNEL, T, mean=PRIOR), "mean is a prior.*gp_factor"),
        (lambda: sb.gp_factor("y", sb.rbf_kernel(1.0), T, Y, 0.1), "no value for length_scale"),
        (lambda: sb.gp_factor("y", KERNEL, T, Y), "needs noise or y_error"),
        (lambda: sb.to_dynamax(KERNEL, T[::-1], 0.1), "t goes backward at row 1.*sort"),
        (lambda: sb.to_dynamax(KERNEL, T, 0.1, observed=T), "observed is neither True nor False"),
        (lambda: sb.fit(KERNEL, T, Y, method="mcmc"), "method is 'mcmc'.*'nuts'"),
        (lambda: sb.fit(KERNEL, T, Y, chains=0), "chains is 0"),
        (lambda: sb.fit(KERNEL, T, Y, priors={"nois": PRIOR}), "Did you mean 'noise'"),
        (lambda: sb.fit(KERNEL, T, Y, priors={"noise": 0.1}), "not a NumPyro distribution"),
        (lambda: sb.fit(KERNEL, T, Y, noise=dist.Normal()), "noise has the prior Normal"),
        (lambda: sb.fit(KERNEL, pd.Series(T), pd.Series(Y)[::-1]), "different indexes"),
        (lambda: sb.fit(lambda: sb.rbf_kernel(numpyro.sample("noise", PRIOR)), T, Y), "Rename"),
        (
            lambda: sb.fit(lambda: sb.rbf_kernel(2 * numpyro.sample("variance", PRIOR)), T, Y),
            "Rename",
        ),
    ],
)
def test_invalid_argument_raises(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("call", [call_log_prob, call_fit])
def test_oversized_dense_problem_raises_before_allocating(call):
    t = np.arange(2e6)
    with pytest.raises(MemoryError, match=r"GB for 2,000,000 points.*Use fewer points"):
        call(KERNEL, t, np.sin(t), solver="dense")


def test_float32_mode_raises():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="float64 has been turned off"):
        sb.GaussianProcess(KERNEL, T)
