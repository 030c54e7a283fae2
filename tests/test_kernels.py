"""Tests of kernel formulas, expression trees and parameter paths."""

import dataclasses
import textwrap

import jax
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb

TREND = sb.linear_kernel(variance=0.05)
SEASONAL = sb.periodic_kernel(variance=1, length_scale=0.8, period=12)
LOCAL = sb.matern32_kernel(variance=0.3, length_scale=2)
COMBINED = sb.sum_kernel(TREND, sb.product_kernel(SEASONAL, LOCAL))
PATHS = {
    "kernel1.variance": 0.05,
    "kernel2.kernel1.variance": 1.0,
    "kernel2.kernel1.length_scale": 0.8,
    "kernel2.kernel1.period": 12.0,
    "kernel2.kernel2.variance": 0.3,
    "kernel2.kernel2.length_scale": 2.0,
}


def get_flat_parameters(kernel):
    return sb.kernel_parameters(kernel, flatten=True)


def test_rbf_matrix_matches_published_values():
    row = np.array([2.0, 0.915666724, 0.087873867, 0.001767653, 7.453306e-06])
    expected = row[np.abs(np.subtract.outer(range(5), range(5)))]
    x = np.linspace(-2, 2, 5)
    assert_allclose(sb.kernel_rbf(x, variance=2, length_scale=0.8), expected, rtol=3e-7)
    specification = sb.rbf_kernel(variance=2, length_scale=0.8)
    assert_allclose(sb.evaluate_kernel(specification, x), expected, rtol=3e-7)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (sb.rbf_kernel(variance=1.5, length_scale=0.7), "RBF(variance=1.5, length_scale=0.7)"),
        (
            sb.rational_quadratic_kernel(variance=1, length_scale=0.5, alpha=1.2),
            "RationalQuadratic(variance=1, length_scale=0.5, alpha=1.2)",
        ),
        (SEASONAL, "Periodic(variance=1, length_scale=0.8, period=12)"),
        (sb.rbf_kernel(length_scale=[1, 2.5]), "RBF(variance=1, length_scale=[1, 2.5])"),
        (
            sb.matern_kernel(dist.LogNormal(0, 2), "36h", nu=3.5, name="a"),
            "Matern-7/2(variance=LogNormal(0, 2), length_scale=1.5 days, name='a')",
        ),
    ],
)
def test_leaf_repr_matches_expected_text(kernel, text):
    assert str(kernel) == text


def test_tree_repr_matches_published_text():
    expected = """\
        SumKernel(
          Linear(variance=0.05)
          ProductKernel(
            Periodic(variance=1, length_scale=0.8, period=12)
            Matern-3/2(variance=0.3, length_scale=2)
          )
        )"""
    assert str(COMBINED) == str(TREND + SEASONAL * LOCAL) == textwrap.dedent(expected)


def test_published_algebra_is_exact():
    time = range(7)
    trend, seasonal, local = (sb.evaluate_kernel(k, time) for k in (TREND, SEASONAL, LOCAL))
    assert np.abs(sb.evaluate_kernel(COMBINED, time) - (trend + seasonal * local)).max() == 0


def test_published_paths_and_partial_update():
    assert list(get_flat_parameters(COMBINED).items()) == list(PATHS.items())
    updated = sb.update_kernel_parameters(COMBINED, {"kernel2.kernel1.period": 24})
    assert list(get_flat_parameters(updated).items()) == list(
        (PATHS | {"kernel2.kernel1.period": 24}).items()
    )
    assert get_flat_parameters(COMBINED) == PATHS
    assert sb.kernel_parameters(COMBINED)["kernel2"]["kernel2"] == {
        "variance": 0.3,
        "length_scale": 2,
    }


@pytest.mark.parametrize("family", oracles.FORMULAS)
def test_covariance_matches_oracle(family):
    rng = np.random.default_rng(1)
    leaf = oracles.sample_leaf(rng, family)
    x, y = rng.uniform(-5, 12, 9), rng.uniform(-5, 12, 7)
    actual = sb.evaluate_kernel(oracles.to_kernel(leaf), x, y)
    assert_allclose(actual, oracles.compute_covariance(leaf, x, y), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("rbf", lambda r: np.exp(-(r**2) / 2)),
        ("matern12", lambda r: np.exp(-r)),
        ("matern32", lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
        ("matern52", lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)),
        ("rational_quadratic", lambda r: 1 / (1 + r**2 / 2)),
    ],
)
def test_matrix_functions_support_ard(name, formula):
    x, scales = np.random.default_rng(2).normal(size=(6, 3)), np.array([0.5, 1.0, 3.0])
    r = np.linalg.norm((x[:, None] - x) / scales, axis=-1)
    function = getattr(sb, f"kernel_{name}")
    assert_allclose(function(x, variance=2, length_scale=scales), 2 * formula(r), rtol=1e-12)
    gradient = jax.grad(lambda s: function(x, length_scale=s).sum())(scales)
    assert np.isfinite(gradient).all(), "the diagonal is at zero distance"


def test_linear_and_periodic_matrix_functions_match_formulas():
    x = np.random.default_rng(3).normal(size=(4, 2))
    assert_allclose(
        sb.kernel_linear(x, variance=2, origin=[1, 2]), 2 * (x - [1, 2]) @ (x - [1, 2]).T
    )
    assert_allclose(sb.kernel_periodic([0], [3, 12], 2, 1, 12), [[2 * np.exp(-1), 2]])


def test_operators_flatten_and_constructors_do_not():
    a, b, c = (sb.linear_kernel(v) for v in (1, 2, 3))
    flat = {"kernel1.variance": 1, "kernel2.variance": 2, "kernel3.variance": 3}
    assert (
        get_flat_parameters(a + b + c)
        == get_flat_parameters(a * b * c)
        == get_flat_parameters(sum([a, b, c]))
        == flat
    )
    assert "kernel1.kernel2.variance" in get_flat_parameters(sb.sum_kernel(sb.sum_kernel(a, b), c))
    named = sb.sum_kernel(a, b, name="pair") + c
    assert list(get_flat_parameters(named)) == [
        "pair.kernel1.variance",
        "pair.kernel2.variance",
        "kernel2.variance",
    ]


def test_name_replaces_inherited_path_prefix():
    kernel = TREND + sb.periodic_kernel(name="season") * LOCAL
    assert "season.period" in get_flat_parameters(kernel)
    assert list(get_flat_parameters(sb.linear_kernel(name="root"))) == ["root.variance"]
    assert sb.kernel_parameters(kernel)["season"] == dict.fromkeys(
        ["variance", "length_scale", "period"], 1
    )


def test_prior_is_stored_as_single_parameter():
    prior = dist.LogNormal(0, 1)
    assert (
        get_flat_parameters(sb.update_kernel_parameters(LOCAL, {"variance": prior}))["variance"]
        is prior
    )


def test_kernels_are_immutable():
    scales = np.array([1.0, 2.0])
    kernel = sb.rbf_kernel(length_scale=scales)
    scales[0] = 9
    assert get_flat_parameters(kernel)["length_scale"][0] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.variance = 2


def test_dates_are_measured_in_days():
    dates = pd.to_datetime(["2020-01-03", "2020-01-01", "2020-02-01"])
    days = np.array([2.0, 0.0, 31.0])
    dated = sb.matern32_kernel(2, pd.Timedelta(hours=72)) + sb.linear_kernel(origin="2020-01-02")
    plain = sb.matern32_kernel(2, 3) + sb.linear_kernel(origin=1)
    assert_allclose(
        sb.evaluate_kernel(dated, dates, dates[:1]), sb.evaluate_kernel(plain, days, [2])
    )
    assert_allclose(sb.kernel_linear(pd.to_datetime(["1970-01-04"])), [[9]])
