"""Any dynamax model, against dynamax, statsmodels and the dense covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter
from lgssm_oracles import (
    FIELDS,
    DenseSystemOracle,
    compute_statsmodels_log_likelihood,
    replace_parameters,
    sample_model,
)
from marks import mark_seeds
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes.distributions.lgssm import LgssmFactor
from ssgp_bayes.distributions.lgssm_params import read_system
from ssgp_bayes.kalman.general.evaluation import (
    compute_innovations,
    compute_leave_one_out,
    compute_system_log_likelihood,
)

pytestmark = pytest.mark.compile_bound

thorough = pytest.mark.thorough
value_and_gradient = jax.jit(jax.value_and_grad(sb.lgssm_log_likelihood, argnums=(0, 1, 2)))


def make_case(name, *marks, **options):
    return pytest.param(options, id=name, marks=marks)


# These cover scalar and array blocks, both forms of R, and every fusion scope.
MODELS = [
    make_case("scalars, full", states=2, entries=2),
    make_case("arrays, diagonal, varying", states=4, entries=3, diagonal=True, varying=FIELDS),
    make_case("arrays, full, varying", thorough, states=5, entries=3, varying=FIELDS),
    make_case("scalars, full, varying", thorough, states=2, entries=3, varying=FIELDS),
    make_case("scalars, diagonal", thorough, states=3, entries=4, diagonal=True, varying="bD"),
    make_case("one of each", thorough, states=1, entries=1, varying="AR"),
    make_case("one state", thorough, states=1, entries=5, varying="c"),
    make_case("one entry", thorough, states=6, entries=1, varying="QH"),
    make_case("many states", thorough, states=17, entries=2),
    make_case("very many states", thorough, states=26, entries=2, diagonal=True),
    make_case("many entries", thorough, states=2, entries=13, varying="Hc"),
]


def assert_matches_dynamax(params, y, inputs):
    def run_dynamax(*arguments):
        return lgssm_filter(*arguments).marginal_loglik

    value, gradient = value_and_gradient(params, y, inputs)
    expected, expected_gradient = jax.jit(jax.value_and_grad(run_dynamax, argnums=(0, 1, 2)))(
        params, y, inputs
    )
    # dynamax adds 1e-9 to its variances.
    assert_allclose(value, expected, rtol=1e-7)
    pairs = zip(
        jax.tree.leaves_with_path(gradient), jax.tree.leaves(expected_gradient), strict=True
    )
    for (path, actual), expected_leaf in pairs:
        name, expected_leaf = jax.tree_util.keystr(path), np.asarray(expected_leaf)
        if (
            name.endswith("cov")
            and expected_leaf.ndim > 1
            and expected_leaf.shape[-1] == expected_leaf.shape[-2]
        ):
            expected_leaf = (expected_leaf + expected_leaf.mT) / 2
        assert_allclose(
            actual, expected_leaf, atol=1e-6 * np.abs(expected_leaf).max(), rtol=0, err_msg=name
        )


def assert_directional_derivative(oracle, params, y, inputs):
    """Compare the derivative along one random direction with a five-point finite difference."""
    rng, arguments = np.random.default_rng(0), (params, y, inputs)

    def sample_tangent(leaf):
        tangent = rng.normal(size=leaf.shape)
        return (
            tangent + tangent.mT
            if tangent.ndim > 1 and tangent.shape[-1] == tangent.shape[-2]
            else tangent
        )

    tangents, step = jax.tree.map(sample_tangent, arguments), 1e-5

    def evaluate_at(distance):
        return oracle(*jax.tree.map(lambda x, tangent: x + distance * tangent, arguments, tangents))

    expected = (
        8 * (evaluate_at(step) - evaluate_at(-step))
        - evaluate_at(2 * step)
        + evaluate_at(-2 * step)
    ) / (12 * step)
    value, gradient = value_and_gradient(*arguments)
    assert_allclose(value, evaluate_at(0), rtol=1e-10)
    assert_allclose(sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, tangents))), expected, 1e-6)


def dense_log_likelihood(*arguments):
    return DenseSystemOracle(*arguments).log_likelihood()


@pytest.mark.parametrize("seed", mark_seeds(range(2)))
@pytest.mark.parametrize("options", MODELS)
def test_value_and_gradient_match_dynamax(options, seed):
    assert_matches_dynamax(*sample_model(seed, **options))


@pytest.mark.parametrize("seed", mark_seeds(range(2)))
@pytest.mark.parametrize("options", MODELS)
def test_missing_entries_match_statsmodels(options, seed):
    assert_directional_derivative(
        compute_statsmodels_log_likelihood, *sample_model(seed, **options, missing=0.3)
    )


@pytest.mark.parametrize("options", MODELS)
def test_errors_match_the_dense_oracle(options):
    arguments = sample_model(2, **options, missing=0.3)
    system, dense = read_system(*arguments), DenseSystemOracle(*arguments)
    assert_allclose(compute_system_log_likelihood(system), dense.log_likelihood(), rtol=1e-11)
    assert_allclose(compute_innovations(system), dense.innovations(), atol=1e-9)
    for actual, expected in zip(compute_leave_one_out(system), dense.leave_one_out(), strict=True):
        assert_allclose(actual, expected, atol=1e-9, rtol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        make_case("arrays", states=4, entries=2, varying="AR"),
        make_case("scalars", thorough, states=2, entries=1),
    ],
)
def test_several_blocks_match_statsmodels(options):
    arguments = sample_model(0, **options, steps=501, missing=0.2)
    assert_directional_derivative(compute_statsmodels_log_likelihood, *arguments)


@thorough
def test_leave_one_out_over_several_blocks_matches_the_dense_oracle():
    arguments = sample_model(0, 2, 2, steps=250, missing=0.2)
    actual = compute_leave_one_out(read_system(*arguments))
    assert_allclose(actual.log_density, DenseSystemOracle(*arguments).leave_one_out()[0], rtol=1e-9)


@thorough
@pytest.mark.parametrize("varying", ["", FIELDS])
def test_single_step_matches_the_dense_oracle(varying):
    assert_directional_derivative(
        dense_log_likelihood, *sample_model(0, 3, 2, steps=1, varying=varying)
    )


def test_unstable_dynamics_match_statsmodels():
    params, y, inputs = sample_model(0, 4, 2, steps=501, varying="AR")
    params = replace_parameters(params, "dynamics", weights=2 * params.dynamics.weights)
    expected = compute_statsmodels_log_likelihood(params, y, inputs)
    value, gradient = value_and_gradient(params, y, inputs)
    assert_allclose(value, expected, rtol=1e-9)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@thorough
def test_an_unstable_state_does_not_overflow_after_the_last_step():
    params, y, inputs = sample_model(0, 1, 1, steps=2)
    params = replace_parameters(params, "dynamics", weights=np.array([[1e30]]))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(value_and_gradient(params, y, inputs)))


@pytest.mark.parametrize("R", [[[1.0, 2.0], [2.0, 4.0]], [[0.0, 0.0], [0.0, 1.0]]])
def test_singular_covariances_match_the_dense_oracle(R):
    params, y, inputs = sample_model(0, 2, 2, missing=0.2)
    params = replace_parameters(params, "dynamics", cov=np.array([[1.0, -1.0], [-1.0, 1.0]]))
    params = replace_parameters(params, "initial", cov=np.zeros((2, 2)))
    assert_directional_derivative(
        dense_log_likelihood, replace_parameters(params, "emissions", cov=np.array(R)), y, inputs
    )


def test_zero_emission_noise_matches_the_dense_oracle():
    params, y, inputs = sample_model(0, 4, 3, diagonal=True, varying=FIELDS, missing=0.2)
    params = replace_parameters(params, "emissions", cov=np.zeros(y.shape))
    assert_directional_derivative(dense_log_likelihood, params, y, inputs)


@thorough
def test_decorrelation_and_its_fallback_match_the_dense_oracle():
    params, y, inputs = sample_model(0, 2, 13, varying="Hc")
    y[[0, 7]] = np.nan
    factor = np.linalg.cholesky(params.emissions.cov)[:, :-1]
    models = [params, replace_parameters(params, "emissions", cov=factor @ factor.T)]
    for model in models:
        assert_directional_derivative(dense_log_likelihood, model, y, inputs)
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    batched = jax.vmap(value_and_gradient, (0, None, None))(batch, y, inputs)
    for i, model in enumerate(models):
        unbatched = jax.tree.leaves(value_and_gradient(model, y, inputs))
        for actual, expected in zip(jax.tree.leaves(batched), unbatched, strict=True):
            assert_allclose(actual[i], expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_log_likelihood_is_invariant_to_units(scale):
    params, y, inputs = sample_model(0, 2, 2, missing=0.2)
    initial, dynamics, emissions = params
    x_unit, y_unit = np.array([1e-9, 1e7]), scale * np.array([1.0, 1e-8])

    def rescale_group(group, unit):
        return group._replace(
            weights=unit[:, None] * group.weights / x_unit,
            bias=unit * group.bias,
            input_weights=unit[:, None] * group.input_weights,
            cov=np.outer(unit, unit) * group.cov,
        )

    other = params._replace(
        initial=initial._make([x_unit * initial.mean, np.outer(x_unit, x_unit) * initial.cov]),
        dynamics=rescale_group(dynamics, x_unit),
        emissions=rescale_group(emissions, y_unit),
    )
    jacobian = (~np.isnan(y) * np.log(y_unit)).sum()
    actual = sb.lgssm_log_likelihood(other, y * y_unit, inputs) + jacobian
    assert_allclose(actual, dense_log_likelihood(params, y, inputs), rtol=1e-12)


def test_unused_entries_may_be_nan():
    params, y, inputs = sample_model(0, 4, 3, diagonal=True, varying=FIELDS, missing=0.3)
    expected = value_and_gradient(params, y, inputs)
    for array in params.dynamics:
        array[0] = np.nan
    for array in params.emissions:
        array[np.isnan(y)] = np.nan
    assert_allclose(sb.lgssm_log_likelihood(params, y, inputs), expected[0], rtol=1e-13)
    actual = value_and_gradient(params, y, inputs)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(one, other, rtol=1e-13)


def test_a_square_noise_is_one_full_matrix_when_steps_equal_entries():
    arguments = sample_model(0, 2, 3, steps=3)
    assert read_system(*arguments).R_full.shape == (3, 3)


def test_dynamax_initial_parameters_and_none_fields_are_accepted():
    model = LinearGaussianSSM(2, 2)
    params, _ = model.initialize(jax.random.key(0))
    y = np.random.default_rng(0).normal(size=(23, 2))
    expected = model.marginal_log_prob(params, jnp.asarray(y))
    assert_allclose(sb.lgssm_log_likelihood(params, y), expected, rtol=1e-7)
    for group in ("dynamics", "emissions"):
        params = replace_parameters(params, group, bias=None, input_weights=None)
    assert_allclose(sb.lgssm_log_likelihood(params, y), expected, rtol=1e-7)


def test_a_field_may_be_a_function_of_the_step():
    params, y, inputs = sample_model(0, 2, 2, varying="A")
    table = jnp.asarray(params.dynamics.weights)
    system = read_system(
        replace_parameters(params, "dynamics", weights=lambda t: table[t]), y, inputs
    )
    assert_allclose(system.A, table)


def test_lists_data_frames_and_masked_arrays_give_the_same_value():
    params, y, inputs = sample_model(0, 2, 2, missing=0.2)
    expected = sb.lgssm_log_likelihood(params, y, inputs)
    as_lists = jax.tree.map(np.ndarray.tolist, (params, y, inputs))
    assert sb.lgssm_log_likelihood(*as_lists) == expected
    tables = pd.DataFrame(y).astype("Float64"), pd.DataFrame(inputs)
    assert sb.lgssm_log_likelihood(params, *tables) == expected
    assert sb.lgssm_log_likelihood(params, np.ma.masked_invalid(y), inputs) == expected


def test_exported_process_accepts_a_pandas_series():
    rng = np.random.default_rng(0)
    t, y = np.cumsum(rng.exponential(size=20)), rng.normal(size=20)
    kernel = sb.matern32_kernel(1.3, 2.0)
    params = sb.to_dynamax(kernel, t, noise=0.3, mean=0.5).params
    expected = sb.GaussianProcess(kernel, t, noise=0.3, mean=0.5, solver="dense").log_prob(y)
    assert_allclose(sb.lgssm_log_likelihood(params, pd.Series(y)), expected, rtol=1e-11)


def scale_parameters(params, theta):
    params = replace_parameters(params, "dynamics", weights=theta[0] * params.dynamics.weights)
    emissions = params.emissions
    return replace_parameters(
        params, "emissions", weights=theta[1] * emissions.weights, cov=theta[2] * emissions.cov
    )


@pytest.mark.parametrize(
    "options",
    [
        make_case("diagonal", states=4, entries=2, diagonal=True),
        make_case("full", thorough, states=2, entries=2),
        make_case("many entries", thorough, states=2, entries=13),
    ],
)
def test_hessian_matches_finite_differences_of_vmapped_gradients(options):
    params, y, inputs = sample_model(0, **options, missing=0.2 * (options["entries"] == 2))

    def function(theta):
        return sb.lgssm_log_likelihood(scale_parameters(params, theta), y, inputs)

    theta, steps = np.array([0.9, 1.1, 1.3]), 1e-5 * np.eye(3)
    gradients = jax.jit(jax.vmap(jax.grad(function)))(np.vstack([theta + steps, theta - steps]))
    assert_allclose(
        jax.jit(jax.hessian(function))(theta), (gradients[:3] - gradients[3:]) / 2e-5, 1e-6
    )


@thorough
def test_forward_and_reverse_mode_agree_to_second_order():
    params, y, inputs = sample_model(0, 2, 2, diagonal=True, missing=0.2)

    def function(theta):
        return sb.lgssm_log_likelihood(scale_parameters(params, theta), y, inputs)

    theta = jnp.array([0.9, 1.1, 1.3])
    assert_allclose(jax.jacfwd(function)(theta), jax.grad(function)(theta), rtol=1e-12)
    assert_allclose(jax.jacrev(jax.grad(function))(theta), jax.hessian(function)(theta), 1e-9)


@thorough
def test_batch_of_series_matches_the_dense_oracle():
    params, y, inputs = sample_model(0, 2, 2, missing=0.2)
    batch = np.stack([y, y[::-1], np.full_like(y, np.nan)])
    actual = jax.vmap(sb.lgssm_log_likelihood, (None, 0, None))(params, batch, inputs)
    assert_allclose(actual, [*(dense_log_likelihood(params, y, inputs) for y in batch[:2]), 0])


@thorough
def test_constant_matrices_are_not_stored_for_each_step():
    def measure_memory(steps):
        params, y, inputs = sample_model(0, 20, 2, steps)
        compiled = value_and_gradient.lower(params, y, inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert (measure_memory(20_000) - measure_memory(10_000)) / 10_000 < 8 * 20**2 / 2


def test_factor_exposes_its_system():
    params, y, inputs = sample_model(0, 2, 2, missing=0.2)
    site = numpyro.handlers.trace(sb.lgssm_factor).get_trace("y", params, y, inputs)["y"]
    assert isinstance(site["fn"], LgssmFactor)
    assert_allclose(site["fn"].system.emissions, y)
    assert_allclose(site["fn"].log_prob(site["value"]), dense_log_likelihood(params, y, inputs))


@pytest.mark.slow
def test_nuts_finds_the_posterior():
    rng = np.random.default_rng(0)
    params, _, _ = sample_model(0, 1, 2, diagonal=True)
    params = replace_parameters(params, "dynamics", bias=None, input_weights=None, cov=np.eye(1))
    params = replace_parameters(params, "emissions", bias=None, input_weights=None, cov=np.ones(2))
    params = replace_parameters(params, "emissions", weights=np.ones((2, 1)))
    x = np.zeros(200)
    for t in range(1, len(x)):
        x[t] = 0.7 * x[t - 1] + rng.normal()
    y = np.where(rng.random((200, 2)) < 0.2, np.nan, x[:, None] + rng.normal(size=(200, 2)))

    def build_params(coefficient):
        return replace_parameters(params, "dynamics", weights=coefficient * jnp.eye(1))

    def model():
        sb.lgssm_factor("y", build_params(numpyro.sample("coefficient", dist.Uniform(-1, 1))), y)

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    draws, grid = mcmc.get_samples()["coefficient"], np.linspace(-1, 1, 201)
    weights = jax.nn.softmax(np.array([sb.lgssm_log_likelihood(build_params(a), y) for a in grid]))
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert abs(draws.mean() - mean) < 0.2 * sd
    assert_allclose(draws.std(), sd, rtol=0.15)


@pytest.mark.parametrize(
    ("group", "field", "value", "message"),
    [
        ("initial", "mean", np.zeros((1, 3)), r"initial.mean has shape \(1, 3\)"),
        ("initial", "cov", np.ones((23, 3, 3)), r"Give it shape \(3, 3\)\."),
        ("initial", "cov", None, "initial.cov is None"),
        ("initial", "cov", np.tri(3), "initial.cov is not symmetric"),
        ("dynamics", "weights", np.ones((22, 3, 3)), "add an entry 0"),
        ("dynamics", "weights", np.full((3, 3), np.nan), "dynamics.weights is not finite"),
        ("dynamics", "bias", np.ones(2), r"\(3,\), or \(23, 3\) to vary over time"),
        ("dynamics", "cov", np.ones(3), r"dynamics.cov has shape \(3,\)"),
        ("dynamics", "cov", -np.eye(3), "dynamics.cov has a negative variance"),
        ("dynamics", "input_weights", np.ones((3, 1)), "1 columns, but there are 2 inputs"),
        ("dynamics", "input_weights", np.ones((24, 3, 2)), r"shape \(24, 3, 2\)"),
        ("emissions", "weights", np.ones((3, 2)), "23 steps of 2 entries.*3 states"),
        ("emissions", "bias", np.ones((18, 2)), r"emissions.bias has shape \(18, 2\)"),
        ("emissions", "bias", np.full((23, 2), np.nan), "bias is not finite at row 0"),
        ("emissions", "cov", np.ones((18, 2)), r"or \(2, 2\) for correlated noise"),
        ("emissions", "cov", np.ones((18, 2, 2)), r"emissions.cov has shape \(18, 2, 2\)"),
        ("emissions", "cov", np.ones(23), r"emissions.cov has shape \(23,\)"),
        ("emissions", "cov", np.array([1.0, -1.0]), "negative variance at row 1"),
    ],
)
def test_invalid_field_error_names_the_field(group, field, value, message):
    params, y, inputs = sample_model(0, 3, 2)
    with pytest.raises(ValueError, match=message):
        sb.lgssm_log_likelihood(replace_parameters(params, group, **{field: value}), y, inputs)


def test_invalid_data_error_names_the_argument():
    params, y, inputs = sample_model(0, 3, 2)
    for arguments, message in [
        ((y[None], inputs), "jax.vmap for a batch"),
        ((y[:0], inputs[:0]), r"emissions has shape \(0, 2\)"),
        ((y.T, inputs), "inputs has 23 rows, but emissions has 2"),
        ((y * np.inf, inputs), "emissions is infinite at row 0"),
        ((y, inputs * np.nan), "inputs is not finite"),
        ((y, None), "2 columns, but there are 0 inputs"),
        ((pd.DataFrame(y), pd.DataFrame(inputs)[::-1]), "different indexes"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.lgssm_log_likelihood(params, *arguments)
    with pytest.raises(TypeError, match="Give dynamax's ParamsLGSSM"):
        sb.lgssm_log_likelihood((params, None), y, inputs)
    with pytest.raises(ValueError, match="inputs has 22 rows"):
        value_and_gradient(params, y, inputs[1:])


def test_zero_predicted_variance_raises():
    params, y, inputs = sample_model(0, 2, 2)
    params = replace_parameters(params, "emissions", cov=np.zeros((2, 2)))
    params = replace_parameters(params, "initial", cov=np.zeros((2, 2)))
    with pytest.raises(ValueError, match="not a positive, finite number at row 0"):
        sb.lgssm_log_likelihood(params, y, inputs)
    assert np.isnan(value_and_gradient(params, y, inputs)[0])
