"""GaussianProcess and gp_factor under NumPyro's inference and JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density

import ssgp_bayes as sb

pytestmark = pytest.mark.compile_bound

DATA = oracles.sample_irregular_data(np.random.default_rng(0))
PARAMETERS = np.array([1.3, 2.0, 0.3, 0.2])
PRIOR = dist.LogNormal(0.0, 1.0)


def compute_log_prob(theta, t=DATA.t, y=DATA.y, solver="auto"):
    kernel = sb.matern32_kernel(theta[0], theta[1])
    return sb.GaussianProcess(kernel, t, theta[2], DATA.y_error, theta[3], solver).log_prob(y)


def compute_expected(theta, t=DATA.t, y=DATA.y):
    tree = "matern", {"variance": theta[0], "length_scale": theta[1], "nu": 1.5}
    return oracles.compute_log_likelihood(
        tree, DATA._replace(t=t, y=y, noise=theta[2], mean=theta[3])
    )


def compute_factor_log_prob(theta):
    def model():
        kernel = sb.matern32_kernel(theta[0], theta[1])
        sb.gp_factor("y", kernel, DATA.t, DATA.y, theta[2], DATA.y_error, theta[3])

    return log_density(model, (), {}, {})[0]


@pytest.fixture(scope="module")
def hessian():
    def compute_second_derivative(a, b):
        return oracles.estimate_derivative(
            lambda g: oracles.estimate_derivative(
                lambda h: compute_expected(PARAMETERS + g * a + h * b)
            )
        )

    return np.array([[compute_second_derivative(a, b) for a in np.eye(4)] for b in np.eye(4)])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "function",
    [
        compute_log_prob,
        compute_factor_log_prob,
        lambda x: compute_log_prob(x, solver="dense"),
        lambda x: compute_log_prob(x, solver="dynamax"),
    ],
    ids=["kalman", "factor", "dense", "dynamax"],
)
@pytest.mark.slow
def test_hessian_matches_finite_differences(function, hessian):
    assert_allclose(jax.jit(jax.hessian(function))(PARAMETERS), hessian, rtol=1e-6, atol=1e-6)


@pytest.mark.thorough
def test_forward_and_reverse_derivatives_agree(hessian):
    assert_allclose(
        jax.jit(jax.jacrev(jax.grad(compute_log_prob)))(PARAMETERS), hessian, rtol=1e-6, atol=1e-6
    )
    assert_allclose(
        jax.jacfwd(compute_log_prob)(PARAMETERS), jax.grad(compute_log_prob)(PARAMETERS), rtol=1e-12
    )


@pytest.mark.parametrize("function", [compute_log_prob, compute_factor_log_prob])
def test_vmap_over_large_batch_matches_oracle(function):
    batch = PARAMETERS * np.linspace(0.5, 2, 3000)[:, None]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(function)))(batch)
    assert_allclose(values[::1000], [compute_expected(x) for x in batch[::1000]], rtol=1e-10)
    expected_derivative = oracles.estimate_derivative(
        lambda h: compute_expected(batch[-1] + h * np.eye(4)[1])
    )
    assert_allclose(gradients[-1, 1], expected_derivative, rtol=1e-7)


def test_traced_times_may_be_unsorted():
    times = np.stack([DATA.t, np.sort(DATA.t)])
    expected = [compute_expected(PARAMETERS, t) for t in times]
    assert_allclose(
        [jax.jit(compute_log_prob)(PARAMETERS, t, DATA.y) for t in times], expected, rtol=1e-10
    )
    assert_allclose(
        jax.vmap(lambda t: compute_log_prob(PARAMETERS, t))(times), expected, rtol=1e-10
    )


def test_time_gradient_matches_finite_differences():
    t = np.random.default_rng(1).uniform(0, 10, len(DATA.t))
    direction = np.cos(np.arange(len(t)))
    expected_derivative = oracles.estimate_derivative(
        lambda h: compute_expected(PARAMETERS, t + h * direction), 1e-5
    )
    assert_allclose(
        jax.grad(compute_log_prob, 1)(PARAMETERS, t) @ direction, expected_derivative, rtol=1e-6
    )


def test_log_prob_maps_over_leading_axes_of_y():
    batch = np.stack([DATA.y, 2 * DATA.y, -DATA.y])
    actual = compute_log_prob(PARAMETERS, y=batch[:, None])
    assert_allclose(actual, [[compute_expected(PARAMETERS, y=y)] for y in batch], rtol=1e-10)


def test_process_is_a_pytree():
    process = sb.GaussianProcess(
        sb.matern32_kernel(*PARAMETERS[:2]), DATA.t, 0.3, DATA.y_error, 0.2
    )
    assert_allclose(
        jax.jit(lambda gp, y: gp.log_prob(y))(process, DATA.y), compute_expected(PARAMETERS)
    )


@pytest.mark.parametrize(
    "solver", ["kalman", "dense", "dynamax", pytest.param("parallel", marks=pytest.mark.thorough)]
)
def test_invalid_traced_parameter_gives_nonfinite_log_prob(solver):
    compiled = jax.jit(lambda theta: compute_log_prob(theta, solver=solver))
    for index, value in [(0, -0.01), (1, -2.0), (1, 0.0), (1, np.inf), (2, -0.3), (3, np.nan)]:
        assert not np.isfinite(compiled(jnp.asarray(PARAMETERS).at[index].set(value))), (
            index,
            value,
        )


@pytest.mark.parametrize("invalid_time", [np.nan, np.inf])
def test_nonfinite_traced_time_gives_nonfinite_log_prob(invalid_time):
    t = np.where(
        np.arange(len(DATA.t)) == np.flatnonzero(np.isfinite(DATA.y))[0], invalid_time, DATA.t
    )
    assert not np.isfinite(jax.jit(compute_log_prob)(PARAMETERS, t))


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("solver", ["kalman", "dense", "dynamax"])
def test_one_or_two_rows_match_oracle(solver, n):
    t, y = np.arange(n, dtype=float), np.array([0.5, -1.0])[:n]
    expected = oracles.compute_log_density(
        np.exp(-np.abs(t[:, None] - t)), oracles.GaussianData(t, y, 0.0, 0.0, 0.0)
    )
    assert_allclose(
        sb.GaussianProcess(sb.matern12_kernel(), t, solver=solver).log_prob(y), expected
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d,
        lambda d: d.to_numpy(),
        lambda d: pd.Series(d),
        lambda d: d.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        lambda d: list(d.to_pydatetime()),
        lambda d: [each.isoformat() for each in d],
        lambda d: d - d[0],
    ],
)
def test_date_containers_match_numeric_times(convert):
    hours = np.random.default_rng(2).permutation(500)[: len(DATA.t)]
    dates = pd.Timestamp("2021-03-01") + pd.to_timedelta(hours, "h")
    process = sb.GaussianProcess(
        sb.matern32_kernel(1.3, "48h"), convert(dates), 0.3, DATA.y_error, 0.2
    )
    assert_allclose(process.log_prob(DATA.y), compute_expected(PARAMETERS, hours / 24), rtol=1e-10)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        jnp.asarray,
        np.ma.masked_invalid,
        lambda y: y[:, None],
        lambda y: pd.Series(y, dtype="Float64"),
    ],
)
def test_y_containers_give_equal_log_prob(convert):
    assert_allclose(
        compute_log_prob(PARAMETERS, y=convert(DATA.y)), compute_expected(PARAMETERS), rtol=1e-10
    )


def test_mean_function_receives_input_row_order():
    process = sb.GaussianProcess(sb.matern32_kernel(1.3, 2.0), DATA.t, 0.3, DATA.y_error, np.sin)
    assert_allclose(process.log_prob(DATA.y), compute_expected([1.3, 2.0, 0.3, np.sin(DATA.t)]))
    assert_allclose(process.mean, np.sin(DATA.t))
    assert_allclose(process.variance, 1.3 + 0.09 + DATA.y_error**2)


def test_multidimensional_inputs_select_dense_solver():
    x = np.random.default_rng(3).normal(size=(len(DATA.y), 2))
    process = sb.GaussianProcess(sb.matern12_kernel(2.0, [1.0, 3.0]), x, **DATA.options)
    signal = 2 * np.exp(-np.linalg.norm((x[:, None] - x) / [1, 3], axis=-1))
    assert process.solver == "dense"
    assert_allclose(process.log_prob(DATA.y), oracles.compute_log_density(signal, DATA), rtol=1e-10)


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("solver", ["kalman", "dense", "dynamax"])
def test_draws_have_the_models_moments(solver, noise):
    t, count = np.array([3.0, 0.0, 1.0, 3.0, 1.2, 9.0]), 40_000
    tree = "+", [("matern", {"variance": v, "length_scale": 2 * v, "nu": 1.5}) for v in (0.5, 1.0)]
    process = sb.GaussianProcess(oracles.to_kernel(tree), t, noise, mean=t, solver=solver)
    draws = process.sample(jax.random.key(0), (2, count // 2))
    assert draws.shape == (2, count // 2, 6)
    draws, expected = (
        draws.reshape(count, 6),
        oracles.compute_covariance(tree, t) + noise**2 * np.eye(6),
    )
    assert_allclose(draws.mean(axis=0), t, atol=4 * (expected.max() / count) ** 0.5)
    assert_allclose(np.cov(draws.T), expected, atol=4 * expected.max() * (2 / count) ** 0.5)
    assert noise or np.abs(draws[:, 0] - draws[:, 3]).max() < 1e-6


def test_a_long_draw_is_the_cholesky_factor_times_the_normals():
    t, key = np.cumsum(np.random.default_rng(4).exponential(0.2, 2100)), jax.random.key(1)
    draws = [
        sb.GaussianProcess(sb.matern52_kernel(), t, 0.1, solver=s).sample(key)
        for s in ("kalman", "dense")
    ]
    assert_allclose(*draws, atol=1e-9)


def trace_sites(kernel, **options):
    model = handlers.seed(lambda: sb.gp_factor("y", kernel, DATA.t, DATA.y, **options), 0)
    return handlers.trace(model).get_trace()


def test_gp_factor_names_sites_by_path():
    kernel = sb.matern32_kernel(PRIOR, PRIOR, name="a") + sb.matern12_kernel(1.0, PRIOR)
    trace = trace_sites(kernel, noise=PRIOR, mean=dist.Normal())
    assert list(trace) == [
        "a.variance",
        "a.length_scale",
        "kernel2.length_scale",
        "noise",
        "mean",
        "y",
    ]
    assert trace["a.variance"]["value"] != trace["a.length_scale"]["value"]
    with handlers.scope(prefix="rv", divider="."):
        scoped = handlers.scope(lambda: sb.gp_factor("y", kernel, DATA.t, DATA.y, 0.1), "rv", ".")
    assert "rv.a.variance" in handlers.trace(handlers.seed(scoped, 0)).get_trace()


def test_product_kernel_has_one_free_variance():
    def make_leaf(variance=None):
        return sb.matern12_kernel(variance, 2.0)

    assert list(trace_sites(make_leaf() * make_leaf(PRIOR) * make_leaf(), noise=0.1)) == [
        "kernel2.variance",
        "y",
    ]
    assert "kernel2.kernel2.variance" in trace_sites(
        make_leaf(PRIOR) * (make_leaf() + make_leaf(PRIOR)), noise=0.1
    )
    with pytest.raises(ValueError, match=r"no value for kernel2\.kernel2\.variance\."):
        trace_sites(make_leaf(PRIOR) * (make_leaf() + make_leaf()), noise=0.1)
    with pytest.raises(ValueError, match=r"no value for kernel2\.variance\."):
        trace_sites(make_leaf(2.0) * make_leaf() * make_leaf(), noise=0.1)


@pytest.mark.thorough
@pytest.mark.slow
def test_factor_and_distribution_give_equal_posteriors():
    def factor_model(y):
        sb.gp_factor("y", sb.matern32_kernel(1.0, PRIOR), DATA.t, y, noise=0.4)

    def distribution_model(y):
        kernel = sb.matern32_kernel(1.0, numpyro.sample("length_scale", PRIOR))
        numpyro.sample("y", sb.GaussianProcess(kernel, DATA.t, noise=0.4), obs=y)

    draws = []
    for model in (factor_model, distribution_model):
        mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
        mcmc.run(jax.random.key(0), DATA.y)
        draws.append(mcmc.get_samples())
    assert_allclose(draws[0]["length_scale"], draws[1]["length_scale"], rtol=1e-6)
    simulated = Predictive(distribution_model, draws[1])(jax.random.key(1), None)["y"]
    assert simulated.shape == (50, len(DATA.t))
    assert np.isfinite(simulated).all()
