"""Periodic, RBF and rational-quadratic kernels on the filter, and their truncation order."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from marks import mark_seeds
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.solvers import cost

pytestmark = pytest.mark.compile_bound

LONG_TIMES = np.linspace(0, 600, 6_000)


def draw_truncated_tree(seed):
    rng = np.random.default_rng(200 + seed)
    leaf = oracles.sample_leaf(rng, oracles.TRUNCATED_FAMILIES[seed % 3])
    other = oracles.sample_tree(rng, ("periodic", "matern", "linear", "brownian"), 1 + seed % 2)
    return ("+*"[seed // 3 % 2], [leaf, other]), rng


def compute_log_prob(tree, data, solver="auto"):
    process = sb.GaussianProcess(oracles.to_kernel(tree), data.t, solver=solver, **data.options)
    return process.log_prob(data.y)


@pytest.mark.parametrize("seed", mark_seeds(range(6)))
def test_default_solver_matches_the_oracle_on_random_trees(seed):
    tree, rng = draw_truncated_tree(seed)
    data = oracles.sample_irregular_data(rng, n=1_500)
    assert abs(compute_log_prob(tree, data) - oracles.compute_log_likelihood(tree, data)) < 1e-6


@pytest.mark.parametrize("seed", mark_seeds([0, 1, 2, 4]))
def test_selected_order_matches_the_oracle(seed):
    tree, rng = draw_truncated_tree(seed)
    data = oracles.sample_irregular_data(rng)
    assert (
        abs(compute_log_prob(tree, data, "kalman") - oracles.compute_log_likelihood(tree, data))
        < 1e-6
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "orders"),
    [("periodic", (1, 3, 6, 12)), ("rbf", (2, 5, 8, 12)), ("rational_quadratic", (1, 2, 5, 32))],
)
@pytest.mark.slow
def test_truncation_error_decreases_with_the_order(family, orders):
    rng = np.random.default_rng(0)
    (_, parameters), data = oracles.sample_leaf(rng, family), oracles.sample_irregular_data(rng)
    exact = oracles.compute_log_likelihood((family, parameters), data)
    errors = [
        abs(compute_log_prob((family, parameters | {"order": order}), data, "kalman") - exact)
        for order in orders
    ]
    assert (np.diff(errors) < 0).all()
    assert errors[-1] < 1e-6


@pytest.mark.thorough
@pytest.mark.parametrize("family", oracles.TRUNCATED_FAMILIES)
@pytest.mark.slow
def test_gradients_at_a_high_order_match_the_oracle(family):
    rng = np.random.default_rng(1)
    tree, data = oracles.sample_leaf(rng, family), oracles.sample_irregular_data(rng)
    order = {"order": 24 if family == "rational_quadratic" else 14}
    actual = jax.grad(lambda x: compute_log_prob((family, x | order), data, "kalman"))(tree[1])
    expected = oracles.compute_gradient(tree, data)
    assert_allclose([actual[key] for key in tree[1]], [expected[key] for key in tree[1]], rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("family", oracles.TRUNCATED_FAMILIES)
@pytest.mark.slow
def test_extreme_length_scales_give_finite_results(family):
    rng = np.random.default_rng(2)
    (_, parameters), data = oracles.sample_leaf(rng, family), oracles.sample_irregular_data(rng)
    value_and_gradient = jax.jit(
        jax.value_and_grad(lambda x: compute_log_prob((family, x | {"order": 8}), data))
    )
    for scale in (1e-12, 1e-3, 1e4, 1e12):
        value, gradients = value_and_gradient(parameters | {"length_scale": scale})
        assert np.isfinite([value, *gradients.values()]).all()
    assert_allclose(
        value, oracles.compute_log_likelihood((family, parameters | {"length_scale": 1e12}), data)
    )


@pytest.mark.parametrize("family", oracles.TRUNCATED_FAMILIES)
@pytest.mark.slow
def test_to_dynamax_selects_the_order(family):
    rng = np.random.default_rng(3)
    tree, data = oracles.sample_leaf(rng, family), oracles.sample_irregular_data(rng).sorted()
    kernel, is_observed = oracles.to_kernel(tree), ~np.isnan(data.y)
    model, params = sb.to_dynamax(kernel, data.t, observed=is_observed, **data.options)
    actual = model.marginal_log_prob(params, jnp.nan_to_num(data.y)[:, None])
    assert_allclose(actual, oracles.compute_log_likelihood(tree, data), rtol=1e-6)


def test_auto_selects_the_cheaper_solver():
    kernel = sb.rational_quadratic_kernel(alpha=5.0)
    assert sb.GaussianProcess(kernel, LONG_TIMES[:100], 0.3).solver == "dense"
    assert sb.GaussianProcess(kernel, LONG_TIMES, 0.3).solver == "kalman"


def test_insufficient_order_falls_back_to_dense_or_raises():
    kernel = sb.periodic_kernel(length_scale=1e-3, name="pulse")
    assert sb.GaussianProcess(kernel, LONG_TIMES, 0.1).solver == "dense"
    for build_invalid in (
        lambda: sb.GaussianProcess(kernel, np.arange(20_000), 0.1),
        lambda: sb.GaussianProcess(kernel, LONG_TIMES[:50], 0.1, solver="kalman"),
        lambda: sb.to_dynamax(kernel, LONG_TIMES[:50], 0.1),
    ):
        with pytest.raises(ValueError, match=r"no order of pulse \(Periodic\).*Matérn"):
            build_invalid()


def test_traced_parameters_fall_back_to_dense_or_require_an_order():
    def record_solver(t, scale, order=None, name="auto"):
        kernel = sb.rbf_kernel(1.0, scale, order=order) * sb.periodic_kernel(
            1.0, scale, order=order
        )
        solver_names.append(sb.GaussianProcess(kernel, t, 0.3, solver=name).solver)

    solver_names = []
    jax.eval_shape(lambda x: record_solver(LONG_TIMES[:4_000], x), 1.0)
    jax.eval_shape(lambda x: record_solver(LONG_TIMES, x, order=4), 1.0)
    assert solver_names == ["dense", "kalman"]
    for t, name in [(LONG_TIMES, "auto"), (LONG_TIMES[:10], "kalman")]:
        with pytest.raises(ValueError, match=r"traced values.*order="):
            jax.eval_shape(lambda x, t=t, name=name: record_solver(t, x, name=name), 1.0)


def test_gp_factor_selects_the_order_from_the_priors():
    y = np.exp(2 * np.sin(LONG_TIMES)) + 0.3 * np.random.default_rng(4).standard_normal(
        len(LONG_TIMES)
    )
    prior = dist.LogNormal(0.0, 0.4)

    def model():
        process = sb.gp_factor(
            "y", sb.periodic_kernel(1.0, prior, 2 * np.pi), LONG_TIMES, y, noise=0.3
        )
        assert process.solver == "kalman"

    density = jax.jit(lambda x: log_density(model, (), {}, {"length_scale": x})[0])
    for scale in (0.3, 1.0):
        exact = sb.GaussianProcess(
            sb.periodic_kernel(1.0, scale, 2 * np.pi, order=60), LONG_TIMES, 0.3
        )
        assert abs(density(scale) - prior.log_prob(scale) - exact.log_prob(y)) < 1e-2


def simulate_pulses(n, noise):
    rng = np.random.default_rng(5)
    t = np.sort(rng.uniform(0, 20, n))
    return t, np.exp(-((np.sin(np.pi * t) / 0.08) ** 2)) + noise * rng.standard_normal(n)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "smc", "nuts"])
def test_fit_increases_an_insufficient_order(method):
    options = {"mean": 0.0, "draws": 500, "progress": False, "method": method}
    kernel, data = sb.periodic_kernel(period=1.0), simulate_pulses(250, 0.03)
    restarted = sb.fit(kernel, *data, solver="kalman", **options)
    assert "was restarted" in restarted.plan.notes[0]
    assert restarted.plan.approximation.error <= 0.05
    assert "measured error" in str(restarted.plan)
    actual, dense = restarted.summary(), sb.fit(kernel, *data, solver="dense", **options).summary()
    error = np.hypot(*(x.get("mcse_mean", x["sd"] / 500**0.5) for x in (actual, dense)))
    assert (abs(actual["mean"] - dense["mean"]) < 4 * error).all()
    assert_allclose(actual["sd"], dense["sd"], rtol=0.15)


@pytest.mark.thorough
@pytest.mark.slow
def test_fit_keeps_a_fixed_order_and_warns():
    with pytest.warns(sb.ConvergenceWarning, match="order that was set is too low"):
        posterior = sb.fit(
            sb.periodic_kernel(period=1.0, order=2),
            *simulate_pulses(250, 0.03),
            method="laplace",
            progress=False,
        )
    assert posterior.plan.approximation.orders == {"Periodic": 2}


@pytest.mark.thorough
@pytest.mark.slow
def test_fit_raises_if_no_order_is_sufficient(monkeypatch):
    monkeypatch.setattr(type(sb.periodic_kernel()), "valid_orders", range(1, 5))
    monkeypatch.setattr(cost, "MAX_DENSE_ROWS", 100)
    kernel = sb.periodic_kernel(period=1.0, name="pulse")
    with pytest.raises(ValueError, match=r"pulse \(Periodic\) cannot be approximated.*Matérn"):
        sb.fit(kernel, *simulate_pulses(250, 0.03), method="laplace", progress=False)


def predict_densely(covariance, t, y, noise, t_new):
    cross = covariance(t_new[:, None], t)
    gain = np.linalg.solve(covariance(t[:, None], t) + noise**2 * np.eye(len(t)), cross.T).T
    return gain @ y, np.sqrt(covariance(t_new, t_new) - (gain * cross).sum(axis=1))


@pytest.mark.parametrize(("entry_point", "noise"), [("gp_factor", 300.0), ("process", 1e6)])
def test_predicted_sd_equals_the_prior_sd_with_weak_data(entry_point, noise):
    def compute_covariance(s, t):
        return np.exp(-2 * np.sin(np.pi * (s - t) / 7.0) ** 2 / 0.3**2)

    t, t_new = np.linspace(0, 200, 2000), np.array([3.0, 250.0])
    y, kernel = noise * np.sin(t**2), sb.periodic_kernel(1.0, 0.3, 7.0)
    if entry_point == "gp_factor":
        process = sb.gp_factor("y", kernel, t, y, noise=noise)
    else:
        process = sb.GaussianProcess(kernel, t, noise)
    assert process.solver == "kalman"
    _, expected_sd = predict_densely(compute_covariance, t, y, noise, t_new)
    np.testing.assert_allclose(process.predict(y, t_new).variance ** 0.5, expected_sd, rtol=1e-3)


class Burst(sb.custom.MarkovKernel):
    """A constant of unit variance, times a Gaussian envelope around time 10."""

    def covariance(self, x, y):
        return jnp.exp(-((x - 10) ** 2 + (y.T - 10) ** 2) / 8)

    def transition(self, time, time_step):
        return jnp.eye(1)

    def state_covariance(self, time):
        return jnp.eye(1)

    def readout(self, time):
        return jnp.exp(-((time - 10) ** 2) / 8) * jnp.ones(1)


def test_selected_order_accounts_for_a_factor_that_peaks_inside_the_data():
    t = np.linspace(0, 20, 120)
    envelope = np.exp(-((t - 10) ** 2) / 8)
    y, periodic = envelope * np.sin(2 * t), np.exp(-2 * np.sin(np.pi * (t[:, None] - t) / 3) ** 2)
    covariance = np.outer(envelope, envelope) * periodic + 1e-3**2 * np.eye(len(t))
    kernel = sb.periodic_kernel(1.0, 1.0, 3.0) * Burst()
    actual = sb.GaussianProcess(kernel, t, 1e-3, solver="kalman").log_prob(y)
    expected = stats.multivariate_normal(cov=covariance).logpdf(y)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
