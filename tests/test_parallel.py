"""The parallel filter against the sequential one and the oracles, and its depth."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.extend import core
from marks import mark_seeds
from numpy.testing import assert_allclose
from test_likelihood import HARD_CASES, compute_value_and_gradient
from test_prediction import (
    DIFFERENTIABLE_FAMILIES,
    assert_close,
    build_process,
    make_differentiable,
    make_random_sum,
)

import ssgp_bayes as sb
from ssgp_bayes.distributions.prediction import build_targets
from ssgp_bayes.kalman import backends, parallel_blocks, parallel_scan
from ssgp_bayes.solvers import cost
from ssgp_bayes.solvers.problem import PredictionMode

pytestmark = pytest.mark.compile_bound

thorough = pytest.mark.thorough


def assert_solvers_agree(evaluate):
    """Compare each array of ``evaluate(solver)``, to 1e-8 of its largest entry."""
    actual, expected = (jax.tree.leaves(evaluate(solver)) for solver in ("parallel", "kalman"))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        assert np.isfinite(expected_leaf).all()
        assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=1e-8 * np.abs(expected_leaf).max())


def assert_gradients_and_predictions_agree(tree, data):
    t_new = np.append(np.linspace(-4, 32, 40), data.t[:5])
    data = data._replace(mean=0.4)
    assert_solvers_agree(lambda solver: compute_value_and_gradient(tree, data, solver))
    assert_solvers_agree(lambda solver: build_process(tree, data, solver).predict(data.y, t_new))


@pytest.mark.parametrize("seed", mark_seeds(range(16)))
def test_random_trees_match_the_sequential_filter(seed):
    rng = np.random.default_rng(100 + seed)
    tree = oracles.sample_tree(rng, oracles.EXACT_FAMILIES, 2 + seed % 4)
    assert_gradients_and_predictions_agree(
        tree, oracles.sample_irregular_data(rng, n=150 + 37 * seed)
    )


@pytest.mark.parametrize("seed", mark_seeds(range(9)))
@pytest.mark.slow
@pytest.mark.thorough
def test_truncated_kernels_match_the_sequential_filter(seed):
    rng = np.random.default_rng(seed)
    family, parameters = oracles.sample_leaf(rng, oracles.TRUNCATED_FAMILIES[(seed + 1) % 3])
    tree = family, parameters | {"order": 8}
    if seed >= 3:
        tree = "+*"[seed % 2], [tree, oracles.sample_leaf(rng, "matern")]
    assert_gradients_and_predictions_agree(tree, oracles.sample_irregular_data(rng, n=1_000))


@pytest.mark.parametrize("center", [True, pytest.param(False, marks=thorough)])
@pytest.mark.parametrize("seed", mark_seeds(range(3)))
@pytest.mark.slow
def test_components_match_the_dense_oracle(seed, center):
    tree, data, t_new = make_random_sum(seed, oracles.EXACT_FAMILIES if seed else ["brownian"])
    gp = build_process(tree, data, "parallel")
    problem = gp._problem._replace(mean_scale=np.array(1.5))
    mode = PredictionMode(split=True, center=center)
    actual = gp._solver.predict(problem, data.y, build_targets(data.t, t_new), mode)
    terms = [*tree[1], ("constant", {"variance": 1.5**2})]
    assert_close(actual, oracles.compute_components(terms, data, t_new, center))


@thorough
def test_derivatives_and_joint_draws_match_the_sequential_filter():
    tree, data, t_new = make_random_sum(1, DIFFERENTIABLE_FAMILIES)

    def evaluate(solver):
        gp = build_process(make_differentiable(tree), data, solver)
        arguments = gp._problem, data.y, build_targets(data.t, t_new)
        sample = gp._solver.sample_conditional(*arguments, False, jax.random.key(0))
        return gp.predict(data.y, t_new, derivative=1), sample

    assert_solvers_agree(evaluate)


def test_leave_one_out_and_innovations_match_the_dense_oracle():
    data = oracles.sample_irregular_data(np.random.default_rng(1), n=100).sorted()
    tree, observed = (
        ("matern", {"variance": 1.3, "length_scale": 2.0, "nu": 1.5}),
        ~np.isnan(data.y),
    )
    gp, signal = build_process(tree, data, "parallel"), oracles.compute_covariance(tree, data.t)
    assert_close(gp.loo(data.y), oracles.compute_leave_one_out(signal, data))
    factor = np.linalg.cholesky(oracles.compute_data_covariance(signal, data)[1])
    whitened = gp._solver.whiten_residuals(gp._problem, data.y)[0]
    assert_close(whitened[observed], np.linalg.solve(factor, (data.y - data.mean)[observed]))


@pytest.mark.parametrize("n", [1, *(pytest.param(n, marks=thorough) for n in (16, 17, 33))])
def test_small_block_counts_match_the_sequential_filter(n):
    t, y = np.random.default_rng(n).normal(size=(2, n))
    kernel = sb.matern12_kernel()
    assert_solvers_agree(lambda x: sb.GaussianProcess(kernel, t, 0.3, solver=x).log_prob(y))


@pytest.mark.parametrize("case", [*HARD_CASES, "no noise"])
def test_hard_cases_match_mpmath(case):
    variance, length_scale, noise, start, time_step = HARD_CASES.get(
        case, (1.0, 1.0, 0.0, 0.0, 0.03)
    )
    rng = np.random.default_rng(0)
    t = start + np.cumsum(rng.exponential(time_step, 40))
    precise = oracles.make_precise_matern(variance, length_scale, 2.5)
    y, expected = oracles.sample_precise_data(precise, t, noise, rng)
    gp = sb.GaussianProcess(sb.matern52_kernel(variance, length_scale), t, noise, solver="parallel")
    assert abs(gp.log_prob(y) - expected) < 1e-6


KERNELS = {
    "sum": lambda scale: sb.matern32_kernel(1.0, scale) + sb.matern12_kernel(0.1, 3.0),
    "product": lambda scale: sb.matern32_kernel(1.0, scale) * sb.cosine_kernel(1.0, 3.0),
    "zero initial variance": lambda scale: sb.brownian_kernel(scale, origin=0.0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "sum" else thorough) for x in KERNELS]
)
def test_noiseless_data_after_a_missing_row_match_the_sequential_filter(name):
    """Blocks start at noiseless rows, whose variance from a zero reference state is about 0."""
    rng = np.random.default_rng(2)
    times, y = np.cumsum(rng.exponential(0.3, 60)), np.full(121, np.nan)
    y[2::2] = np.sin(times)

    @jax.jit(static_argnums=2)
    @jax.value_and_grad
    def log_prob(scale, t, solver):
        return sb.GaussianProcess(KERNELS[name](scale), t, solver=solver).log_prob(y)

    for offset in (0.0, 1e-13, 1e-7, 1e-3):
        t = np.append(0.0, np.stack([times - offset, times], axis=1))
        assert_solvers_agree(lambda solver, t=t: log_prob(1.5, t, solver))


@pytest.mark.parametrize("predict", [False, pytest.param(True, marks=thorough)])
@pytest.mark.slow
@pytest.mark.thorough
def test_batched_hessians_match_the_sequential_filter(predict):
    data = oracles.sample_irregular_data(np.random.default_rng(3), n=70)._replace(mean=0.0)

    def sum_outputs(values, solver):
        gp = sb.GaussianProcess(sb.matern12_kernel(*values[:2]), data.t, values[2], solver=solver)
        return sum(gp.predict(data.y, [3.0, -1.0])).sum() if predict else gp.log_prob(data.y)

    hessians = jax.jit(jax.vmap(jax.hessian(sum_outputs), (0, None)), static_argnums=1)
    assert_solvers_agree(lambda x: hessians(jnp.array([[1.3, 2.0, 0.3], [0.5, 0.7, 0.1]]), x))


@pytest.mark.thorough
@pytest.mark.slow
def test_several_batches_of_blocks_match_the_sequential_filter(monkeypatch):
    monkeypatch.setattr(parallel_blocks, "_MAX_STORED_ENTRIES", 300)
    assert parallel_blocks.choose_parallel_scan_config([1, 1], [1]).parallel_block_count == 3
    tree = "matern", {"variance": 1.3, "length_scale": 2.0, "nu": 1.5}
    data = oracles.sample_irregular_data(np.random.default_rng(4), n=171)
    assert_solvers_agree(lambda solver: compute_value_and_gradient(tree, data, solver))


@thorough
@pytest.mark.parametrize("counts", [False, True])
def test_fit_finds_the_same_mode_as_the_sequential_filter(counts):
    rng = np.random.default_rng(5)
    t = rng.uniform(0, 20, 200)
    y = rng.poisson(np.exp(1 + np.sin(t)))
    options = {"method": "map", "progress": False}
    options |= {"likelihood": sb.poisson_likelihood()} if counts else {}
    actual, expected = (
        sb.fit(sb.matern32_kernel(), t, y, solver=solver, **options)
        for solver in ("parallel", "kalman")
    )
    assert actual.plan.solver == "parallel"
    assert_allclose(actual.predict()["mean"], expected.predict()["mean"], rtol=1e-4)


def compute_depth(jaxpr):
    """Return the longest dependency chain, counting a loop's body once per iteration."""
    depths = {}
    for equation in jaxpr.eqns:
        inner = max(map(compute_depth, core.jaxprs_in_params(equation.params)), default=1)
        name = equation.primitive.name
        # The only loop without a static length is the one over refinement rounds.
        iteration_counts = {
            "scan": equation.params.get("length"),
            "while": len(parallel_scan._VARIANCE_FLOORS),
        }
        before = (depths.get(x, 0) for x in equation.invars if isinstance(x, core.Var))
        after = max(before, default=0) + inner * iteration_counts.get(name, 1)
        depths |= dict.fromkeys(equation.outvars, after)
    return max(depths.values(), default=0)


@pytest.mark.parametrize("task", ["gradient", pytest.param("prediction", marks=thorough)])
def test_depth_is_logarithmic_in_the_row_count(task, monkeypatch):
    # The steady-state filter also visits every row, but in loops with no static length.
    monkeypatch.setattr(backends, "STEADY_STATE_MIN_ROWS", np.inf)

    def measure_depth(n, solver):
        def evaluate(scale, t, y):
            gp = sb.GaussianProcess(sb.matern32_kernel(1.0, scale), t, 0.3, solver=solver)
            return gp.log_prob(y) if task == "gradient" else gp.predict(y, t)

        rows = jax.ShapeDtypeStruct((n,), float)
        function = jax.grad(evaluate) if task == "gradient" else evaluate
        return compute_depth(jax.make_jaxpr(function)(2.0, rows, rows).jaxpr)

    small, middle, large = (measure_depth(2**power, "parallel") for power in (8, 14, 20))
    assert 0 < large - middle == middle - small < small
    assert measure_depth(2**20, "kalman") > 100 * large


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_auto_selects_the_parallel_solver_on_an_accelerator(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    short, long = (
        sb.GaussianProcess(sb.matern32_kernel(), np.arange(n), 0.3).solver
        for n in (cost.MIN_PARALLEL_ROWS - 1, cost.MIN_PARALLEL_ROWS)
    )
    assert (short, long) == ("kalman", "kalman" if backend == "cpu" else "parallel")
