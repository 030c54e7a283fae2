"""The conversions in the manual, read from its tables, agree with the other libraries."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import ssgp_bayes as sb

PAGE = (Path(__file__).parent.parent / "docs/conversions.md").read_text(encoding="utf-8")
# No two are equal and none is 1, so that swapped arguments or a missing exponent fail.
VALUES = {
    **{"sigma": 1.3, "v": 0.6, "scale": 1.7, "alpha": 2.2, "gamma": 0.9, "period": 3.1},
    **{"omega": 2.4, "quality": 3.5, "rho": 2.6, "tau": 4.1, "S0": 0.8, "w0": 1.9, "Q": 0.3},
    **{"a": 1.5, "b": 0.2, "c": 0.7, "d": 2.1, "Q0": 1.2, "dQ": 0.4, "f": 0.35},
}
RNG = np.random.default_rng(0)
T = np.sort(RNG.uniform(0, 10, 12))
Y = RNG.standard_normal(12)
Y_ERROR = RNG.uniform(0.2, 0.5, 12)


def parametrize_table_rows(module):
    """Parametrize a test over the rows of the manual's table whose header is ``module``."""
    table = PAGE.partition(f"| `{module}` |")[2].partition("\n\n")[0].splitlines()[2:]
    assert table
    cells = [re.fullmatch(r"\| `(.*)` \| `(.*)` \|", line).groups() for line in table]
    return pytest.mark.parametrize(
        ("reference", "converted"), cells, ids=[reference for reference, _ in cells]
    )


def evaluate_expression(expression, module):
    return eval(expression, vars(module) | VALUES)


def assert_covariance(converted, expected):
    names = vars(sb) | VALUES | {"pi": math.pi, "sqrt": math.sqrt}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    np.testing.assert_allclose(sb.evaluate_kernel(eval(converted, names), T), expected, atol=1e-9)


def make_process(**options):
    return sb.GaussianProcess(sb.matern12_kernel(1.0, 2.0), T, **options)


@parametrize_table_rows("tinygp.kernels")
def test_kernel_matches_tinygp(reference, converted):
    from tinygp import kernels

    assert_covariance(converted, evaluate_expression(reference, kernels)(T, T))


def test_likelihood_matches_tinygp():
    import jax
    from tinygp import GaussianProcess, kernels

    @jax.jit
    def compute_reference():
        return GaussianProcess(kernels.Exp(2.0), T, diag=Y_ERROR**2, mean=0.4).log_probability(Y)

    np.testing.assert_allclose(
        make_process(y_error=Y_ERROR, mean=0.4).log_prob(Y), compute_reference(), rtol=1e-9
    )


@parametrize_table_rows("celerite2.terms")
def test_kernel_matches_celerite2(reference, converted):
    from celerite2 import terms

    assert_covariance(converted, evaluate_expression(reference, terms).get_value(T[:, None] - T))


def test_likelihood_matches_celerite2():
    from celerite2 import GaussianProcess, terms

    reference = GaussianProcess(terms.RealTerm(a=1.0, c=0.5), T, yerr=Y_ERROR, mean=0.4)
    converted = make_process(y_error=Y_ERROR, mean=0.4)
    np.testing.assert_allclose(converted.log_prob(Y), reference.log_likelihood(Y), rtol=1e-9)


@parametrize_table_rows("sklearn.gaussian_process.kernels")
def test_kernel_matches_scikit_learn(reference, converted):
    from sklearn.gaussian_process import kernels

    assert_covariance(converted, evaluate_expression(reference, kernels)(T[:, None]))


def test_likelihood_and_prediction_match_scikit_learn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.Matern(2.0, nu=0.5) + kernels.WhiteKernel(0.09)
    reference = GaussianProcessRegressor(kernel, alpha=Y_ERROR**2, optimizer=None).fit(
        T[:, None], Y
    )
    converted = make_process(noise=0.3, y_error=Y_ERROR)
    np.testing.assert_allclose(
        converted.log_prob(Y), reference.log_marginal_likelihood(), rtol=1e-9
    )
    mean, sd = reference.predict([[4.0], [11.0]], return_std=True)
    np.testing.assert_allclose(converted.predict(Y, [4.0, 11.0]), [mean, sd**2 - 0.09], rtol=1e-9)


@pytest.mark.thorough
@parametrize_table_rows("gpjax.kernels")
def test_kernel_matches_gpjax(reference, converted):
    import gpjax

    assert_covariance(
        converted,
        evaluate_expression(reference, gpjax.kernels).cross_covariance(T[:, None], T[:, None]),
    )


@pytest.mark.thorough
def test_likelihood_matches_gpjax():
    import gpjax

    prior = gpjax.gps.Prior(
        mean_function=gpjax.mean_functions.Zero(), kernel=gpjax.kernels.Matern12(lengthscale=2.0)
    )
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=0.3)
    reference = gpjax.objectives.conjugate_mll(model, gpjax.Dataset(T[:, None], Y[:, None]))
    # GPJax adds a jitter of 1e-6.
    np.testing.assert_allclose(make_process(noise=0.3).log_prob(Y), reference, rtol=1e-4)
