"""Batches, plates and labelled series, against the dense oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

import ssgp_bayes as sb
from ssgp_bayes.solvers.batching import make_buckets

pytestmark = pytest.mark.compile_bound

N = 16
MEMBERS = [oracles.sample_irregular_data(np.random.default_rng(seed), N) for seed in range(3)]
T, Y, NOISE, Y_ERROR, MEAN = map(np.array, zip(*MEMBERS, strict=True))
VARIANCE, LENGTH, MEMBER_MEANS = np.array([[0.5, 1.0, 2.0], [3.0, 0.8, 1.5], [0.2, -0.4, 0.9]])
KERNEL, UNBATCHED_KERNEL = sb.matern32_kernel(VARIANCE, LENGTH), sb.matern32_kernel(1.0, 2.0)
T_NEW = np.array([30.0, -1.0, 4.2, 4.3])
PRIOR = dist.LogNormal(0.0, 0.5)
THOROUGH = pytest.mark.thorough
SOLVERS = ["kalman", pytest.param("dense", marks=THOROUGH), pytest.param("dynamax", marks=THOROUGH)]


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


def make_matern_tree(variance=1.0, length_scale=2.0):
    return "matern", {"variance": variance, "length_scale": length_scale, "nu": 1.5}


TREES = list(map(make_matern_tree, VARIANCE, LENGTH, strict=True))


def make_data(y, noise=0.3, mean=0.0, t=T[0]):
    return oracles.GaussianData(t, y, noise, 0.0, mean)


def compute_prediction(tree, data, new, derivative=False):
    mean, covariance = oracles.compute_conditional(tree, data, new, derivative)
    return mean, np.diag(covariance)


def trace_model(model, values=None):
    return handlers.trace(handlers.substitute(handlers.seed(model, 0), values or {})).get_trace()


# Batches.


@pytest.mark.parametrize("solver", SOLVERS)
def test_batch_with_per_member_arguments_matches_oracle(solver):
    process = sb.GaussianProcess(KERNEL, T[..., None], NOISE, Y_ERROR, MEAN, solver)
    pairs = list(zip(TREES, MEMBERS, strict=True))
    assert (process.batch_shape, process.event_shape) == ((3,), (N,))
    assert_close(process.log_prob(Y), [oracles.compute_log_likelihood(*pair) for pair in pairs])
    expected_loo = [
        oracles.compute_leave_one_out(oracles.compute_covariance(tree, x.t), x) for tree, x in pairs
    ]
    assert_close(process.loo(Y), expected_loo)
    mean, variance = np.stack([oracles.compute_smoothed_moments(*pair) for pair in pairs], axis=1)
    assert_close(process.predict(Y), [mean + MEAN, variance])
    assert_close(process.mean, MEAN)
    assert_close(process.variance, (VARIANCE + NOISE**2)[:, None] + Y_ERROR**2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_batch_gradients_with_traced_arguments_match_oracle(solver):
    def sum_log_prob(variance, length, noise, t, y):
        kernel = sb.matern32_kernel(variance, length)
        return sb.GaussianProcess(kernel, t, noise, Y_ERROR, MEAN, solver).log_prob(y).sum()

    actual = jax.jit(jax.grad(sum_log_prob, (0, 1, 2, 4)))(VARIANCE, 1.5, NOISE, T[..., None], Y)
    expected = [
        oracles.compute_gradient(make_matern_tree(v, 1.5), x)
        for v, x in zip(VARIANCE, MEMBERS, strict=True)
    ]
    assert_close(actual[0], [each["variance"] for each in expected])
    assert_close(actual[1], sum(each["length_scale"] for each in expected))
    assert_close(actual[2], [each["noise"] for each in expected])
    assert_close(actual[3], [each["y"] for each in expected])


def test_batch_axes_broadcast():
    process = sb.GaussianProcess(KERNEL, T[0], NOISE[:2, None], mean=MEMBER_MEANS)
    y = np.stack([Y, 2 * Y])[:, None]
    expected = [
        [
            [
                oracles.compute_log_likelihood(
                    TREES[j], make_data(each[0, j], noise, MEMBER_MEANS[j])
                )
                for j in range(3)
            ]
            for noise in NOISE[:2]
        ]
        for each in y
    ]
    assert process.batch_shape == (2, 3)
    assert_close(process.log_prob(y), expected)
    assert_close(jax.jit(lambda gp, y: gp.log_prob(y))(process, y), expected)


@pytest.mark.parametrize("is_per_member", [False, pytest.param(True, marks=THOROUGH)])
def test_batch_predictions_at_new_times_match_oracle(is_per_member):
    process = sb.GaussianProcess(KERNEL, T[0], 0.3, mean=lambda t: MEMBER_MEANS[:, None] * t)
    t_new = T_NEW + is_per_member * np.arange(3.0)[:, None]
    data = [make_data(y, mean=level * T[0]) for y, level in zip(Y, MEMBER_MEANS, strict=True)]
    for derivative in (0, 1):
        expected = np.stack(
            [compute_prediction(*x, derivative) for x in zip(TREES, data, t_new, strict=True)], 1
        )
        expected[0] += MEMBER_MEANS[:, None] * (1 if derivative else t_new)
        assert_close(
            process.predict(Y, t_new[..., None] if is_per_member else T_NEW, derivative), expected
        )


def test_expanded_process_has_independent_members():
    t, count = np.array([3.0, 0.0, 1.0, 1.2]), 20_000
    process = sb.GaussianProcess(KERNEL, t, NOISE, mean=MEMBER_MEANS[:, None]).expand((2, 3))
    assert isinstance(process, sb.GaussianProcess)
    draws = process.sample(jax.random.key(0), (2, count // 2))
    assert draws.shape == (2, count // 2, 2, 3, 4)
    blocks = [
        oracles.compute_covariance(x, t) + s**2 * np.eye(4)
        for x, s in zip(TREES, NOISE, strict=True)
    ]
    expected, draws = oracles.linalg.block_diag(*blocks * 2), draws.reshape(count, -1)
    assert_allclose(draws.mean(0), process.mean.ravel(), atol=4 * (expected.max() / count) ** 0.5)
    assert_allclose(np.cov(draws.T), expected, atol=4 * expected.max() * (2 / count) ** 0.5)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), which cannot expand to \(3,\)"):
        process.expand((3,))


@pytest.mark.parametrize("columns", [1, 2])
def test_length_scale_last_axis_is_over_dimensions(columns):
    x = np.random.default_rng(3).normal(size=(N, 2))
    scales = np.stack([LENGTH, VARIANCE], axis=1)[:, :columns]
    process = sb.GaussianProcess(sb.matern12_kernel(2.0, scales), x, 0.3)
    signals = [2 * np.exp(-np.linalg.norm((x[:, None] - x) / each, axis=-1)) for each in scales]
    assert_close(
        process.log_prob(Y[0]),
        [oracles.compute_log_density(each, make_data(Y[0])) for each in signals],
    )


def test_per_member_dates_match_oracle():
    hours = np.round(T * 24)
    dates = np.datetime64("2021-03-01") + hours.astype("timedelta64[h]")
    process = sb.GaussianProcess(sb.matern32_kernel(1.0, "48h"), dates[..., None], 0.3)
    expected = [
        oracles.compute_log_likelihood(make_matern_tree(), make_data(Y[i], t=hours[i] / 24))
        for i in range(3)
    ]
    assert_close(process.log_prob(Y), expected)
    assert_array_equal(process.source.select_member(2).times.labels, dates[2])


def test_truncation_order_covers_worst_case_member():
    def select_order(length_scale, noise):
        kernel = sb.periodic_kernel(1.0, length_scale, 5.0)
        return sb.GaussianProcess(kernel, T[0], noise, solver="kalman").source.selection.orders[""]

    assert select_order([3.0, 0.5, 2.0], 0.3) == select_order(0.5, 0.3) > select_order(3.0, 0.3)
    assert select_order(1.0, [1.0, 1e-4]) == select_order(1.0, 1e-4) > select_order(1.0, 1.0)


@THOROUGH
def test_batched_composite_kernel_matches_oracle():
    def make_tree(variance, length):
        periodic = "periodic", {"variance": 1.0, "length_scale": length, "period": 5.0}
        line = "linear", {"variance": variance / 30, "origin": 2.0}
        return "+", [("*", [make_matern_tree(variance, 9.0), periodic]), line]

    kernel = oracles.to_kernel(make_tree(VARIANCE, LENGTH))
    process = sb.GaussianProcess(kernel, T[..., None], NOISE, Y_ERROR, MEAN, "kalman")
    expected = map(
        oracles.compute_log_likelihood,
        map(make_tree, VARIANCE, LENGTH, strict=True),
        MEMBERS,
        strict=False,
    )
    assert_close(process.log_prob(Y), list(expected))


@THOROUGH
def test_dense_gradient_stores_matrices_of_one_member():
    count, t = 200, np.linspace(0, 10, 100)

    def sum_log_prob(length):
        process = sb.GaussianProcess(sb.matern32_kernel(1.0, length), t, 0.3, solver="dense")
        return process.log_prob(np.sin(t)).sum()

    compiled = jax.jit(jax.grad(sum_log_prob)).lower(np.ones(count)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * len(t) ** 2 * count / 4


@THOROUGH
def test_batch_with_noiseless_member_matches_oracle():
    t, y, noise = np.arange(4.0), np.array([0.3, -0.2, 0.5, 0.1]), np.array([0.3, 0.0])
    tree = "+", [("constant", {"variance": 1.0}), ("brownian", {"variance": 1.0, "origin": 0.0})]
    actual = sb.GaussianProcess(oracles.to_kernel(tree), t, noise).log_prob(y)
    assert_close(
        actual, [oracles.compute_log_likelihood(tree, make_data(y, each, t=t)) for each in noise]
    )


@THOROUGH
def test_batch_supports_vmap_and_hessian():
    def sum_log_prob(length):
        return sb.GaussianProcess(sb.matern32_kernel(VARIANCE, length), T[0], 0.3).log_prob(Y).sum()

    def compute_expected(length):
        return sum(
            oracles.compute_log_likelihood(make_matern_tree(VARIANCE[i], length), make_data(Y[i]))
            for i in range(3)
        )

    assert_close(jax.vmap(sum_log_prob)(LENGTH), list(map(compute_expected, LENGTH)))
    curvature = oracles.estimate_derivative(
        lambda g: oracles.estimate_derivative(lambda h: compute_expected(2 + g + h))
    )
    assert_allclose(jax.hessian(sum_log_prob)(2.0), curvature, rtol=1e-6)


# Plates.


def factor_model():
    with numpyro.plate("members", 3):
        kernel = sb.matern32_kernel(PRIOR, dist.LogNormal(np.log(LENGTH), 0.5))
        sb.gp_factor("y", kernel, T[0], Y, noise=PRIOR, mean=dist.Normal())


def distribution_model():
    with numpyro.plate("members", 3):
        variance = numpyro.sample("variance", PRIOR)
        length = numpyro.sample("length_scale", dist.LogNormal(np.log(LENGTH), 0.5))
        noise, mean = numpyro.sample("noise", PRIOR), numpyro.sample("mean", dist.Normal())
        process = sb.GaussianProcess(sb.matern32_kernel(variance, length), T[0], noise, mean=mean)
        numpyro.sample("y", process, obs=Y)


VALUES = {"variance": VARIANCE, "length_scale": LENGTH, "noise": NOISE, "mean": MEMBER_MEANS}


@pytest.mark.parametrize("model", [factor_model, distribution_model])
def test_plate_samples_per_member_parameters(model):
    assert [trace_model(model)[name]["value"].shape for name in VALUES] == [(3,)] * 4
    site = trace_model(model, VALUES)["y"]
    expected = [
        oracles.compute_log_likelihood(TREES[i], make_data(Y[i], NOISE[i], MEMBER_MEANS[i]))
        for i in range(3)
    ]
    assert_close(site["fn"].log_prob(site["value"]), expected)


def test_nested_subsampled_plates_scale_log_density():
    y, subsample = np.stack([Y, -Y]), np.array([2, 0])

    def model():
        with numpyro.plate("groups", 2, dim=-2):
            mean = numpyro.sample("mean", dist.Normal())
            with numpyro.plate("members", 3, subsample_size=2, dim=-1):
                part = numpyro.subsample(y, event_dim=1)
                sb.gp_factor(
                    "y", sb.matern32_kernel(1.0, PRIOR), T[0], part, 0.3, mean=mean[..., None]
                )

    scales, means = np.array([[1.0, 2.0], [3.0, 0.5]]), MEMBER_MEANS[:2, None]
    values = {"members": jnp.asarray(subsample), "length_scale": scales, "mean": means}
    members = [
        oracles.compute_log_likelihood(
            make_matern_tree(1.0, scales[i, j]), make_data(y[i, subsample[j]], mean=MEMBER_MEANS[i])
        )
        for i, j in np.ndindex(2, 2)
    ]
    expected = (
        1.5 * (sum(members) + PRIOR.log_prob(scales).sum()) + dist.Normal().log_prob(means).sum()
    )
    assert_close(log_density(model, (), {}, values)[0], expected)


def test_sampled_parameter_shapes_are_unambiguous():
    def model():
        with numpyro.plate("members", 3):
            sb.gp_factor(
                "y", UNBATCHED_KERNEL, T_NEW[:3], np.eye(3), noise=PRIOR, mean=dist.Normal()
            )

    data = [make_data(np.eye(3)[i], NOISE[i], MEMBER_MEANS[i], T_NEW[:3]) for i in range(3)]
    actual = trace_model(model, VALUES)["y"]["fn"].log_factor
    assert_close(
        actual, [oracles.compute_log_likelihood(make_matern_tree(), each) for each in data]
    )


@pytest.mark.parametrize(("prior", "shape"), [(PRIOR, (3,)), (PRIOR.expand([2]), (3, 2))])
def test_length_scale_prior_supports_multidimensional_inputs(prior, shape):
    x = np.random.default_rng(3).normal(size=(N, 2))

    def model():
        with numpyro.plate("members", 3):
            sb.gp_factor("y", sb.matern12_kernel(2.0, prior), x, Y, 0.3)

    trace = trace_model(model)
    scales = np.asarray(trace["length_scale"]["value"])
    signals = [2 * np.exp(-np.linalg.norm((x[:, None] - x) / each, axis=-1)) for each in scales]
    assert scales.shape == shape
    assert_close(
        trace["y"]["fn"].log_factor,
        list(map(oracles.compute_log_density, signals, map(make_data, Y), strict=True)),
    )


def test_truncation_order_covers_every_member_prior():
    def select_order(log_median):
        processes = []

        def model():
            with numpyro.plate("members", 3):
                kernel = sb.periodic_kernel(1.0, dist.LogNormal(log_median, 0.01), 5.0)
                processes.append(sb.gp_factor("y", kernel, T[0], Y, PRIOR, solver="kalman"))

        jax.eval_shape(handlers.seed(model, 0))
        return processes[0].source.selection.orders[""]

    assert select_order(np.array([1.0, -1.0, 1.0])) == select_order(-1.0) > select_order(1.0)


def test_latent_gp_in_plate_has_independent_members():
    def model():
        with numpyro.plate("members", 3):
            sb.latent_gp("f", sb.matern32_kernel(PRIOR, PRIOR), T_NEW, mean=dist.Normal())

    shape = trace_model(model)["f.normals"]["value"].shape

    def function(normals):
        return trace_model(model, VALUES | {"f.normals": normals})["f"]["value"].ravel()

    jacobian = jax.jit(jax.jacfwd(function))(np.zeros(shape)).reshape(12, -1)
    assert_close(function(np.zeros(shape)), MEMBER_MEANS.repeat(4))
    assert_close(
        jacobian @ jacobian.T,
        oracles.linalg.block_diag(*(oracles.compute_covariance(x, T_NEW) for x in TREES)),
    )


@THOROUGH
def test_factor_and_distribution_give_equal_nuts_draws():
    draws = []
    for model in (factor_model, distribution_model):
        mcmc = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
        mcmc.run(jax.random.key(0))
        draws.append(mcmc.get_samples()["length_scale"])
    assert draws[0].shape == (5, 3)
    assert_allclose(*draws, rtol=1e-6)


# Labelled series.


class RaggedTable:
    """Ragged series whose rows are interleaved. They fill two buckets."""

    def __init__(self):
        rng = np.random.default_rng(7)
        lengths = [600, 9, 1, 30, 12, 20]
        codes = pd.factorize(rng.permutation(np.arange(6).repeat(lengths)))[0]
        self.labels, self.rows = np.array(list("qbzamc"))[codes], [codes == i for i in range(6)]
        self.t, self.y, _, self.y_error, self.row_means = oracles.sample_irregular_data(
            rng, len(codes)
        )
        self.variance, self.length, self.noise, self.mean = rng.uniform(0.3, 2.0, (4, 6))
        self.trees = list(map(make_matern_tree, self.variance, self.length, strict=True))
        self.data = [
            oracles.GaussianData(self.t[rows], self.y[rows], noise, self.y_error[rows], mean)
            for rows, noise, mean in zip(self.rows, self.noise, self.mean, strict=True)
        ]

    def make_process(self, solver="auto", **changes):
        kernel = sb.matern32_kernel(self.variance, self.length)
        defaults = {"t": self.t, "noise": self.noise, "y_error": self.y_error, "mean": self.mean}
        return sb.GaussianProcess(kernel, solver=solver, series=self.labels, **defaults | changes)

    def scatter_to_rows(self, parts):
        values = np.empty(len(self.t))
        for rows, part in zip(self.rows, parts, strict=True):
            values[rows] = part
        return values


TABLE = RaggedTable()


@pytest.mark.parametrize("solver", SOLVERS)
def test_series_match_the_oracle(solver):
    process, pairs = TABLE.make_process(solver), list(zip(TABLE.trees, TABLE.data, strict=True))
    assert (process.batch_shape, process.event_shape) == ((), TABLE.t.shape)
    assert_close(
        process.log_prob(TABLE.y), sum(oracles.compute_log_likelihood(*pair) for pair in pairs)
    )
    mean, variance = np.stack([compute_prediction(*pair, T_NEW) for pair in pairs], axis=1)
    assert_close(process.predict(TABLE.y, T_NEW), [mean + TABLE.mean[:, None], variance])


def test_series_results_keep_input_row_order():
    def compute_loo(tree, data):
        is_observed, covariance = oracles.compute_data_covariance(
            oracles.compute_covariance(tree, data.t), data
        )
        inverse, result = np.linalg.inv(covariance), np.full(len(is_observed), np.nan)
        scale = np.diag(inverse) ** -0.5
        errors = scale**2 * (inverse @ (data.y - data.mean)[is_observed])
        result[is_observed] = oracles.stats.norm.logpdf(errors, scale=scale)
        return result

    process = TABLE.make_process()
    assert_close(
        process.loo(TABLE.y),
        TABLE.scatter_to_rows(map(compute_loo, TABLE.trees, TABLE.data, strict=True)),
    )
    assert_close(process.mean, TABLE.scatter_to_rows(TABLE.mean))
    assert_close(
        process.variance, TABLE.scatter_to_rows(TABLE.variance + TABLE.noise**2) + TABLE.y_error**2
    )


@THOROUGH
def test_series_predictions_include_mean_function():
    process = TABLE.make_process(mean=lambda t: 0.3 + 0.01 * t)
    data = [each._replace(mean=0.3 + 0.01 * each.t) for each in TABLE.data]
    mean, variance = zip(
        *map(oracles.compute_smoothed_moments, TABLE.trees, data, strict=True), strict=True
    )
    assert_close(
        process.predict(TABLE.y),
        [TABLE.scatter_to_rows(mean) + TABLE.row_means, TABLE.scatter_to_rows(variance)],
    )
    new = T_NEW + np.arange(6.0)[:, None]
    mean, variance = np.stack(
        list(map(compute_prediction, TABLE.trees, data, new, strict=True)), axis=1
    )
    assert_close(process.predict(TABLE.y, new[..., None]), [mean + 0.3 + 0.01 * new, variance])
    expected = sum(map(oracles.compute_log_likelihood, TABLE.trees, data, strict=True))
    assert_close(
        jax.jit(lambda gp, y: gp.log_prob(y))(process, np.stack([TABLE.y] * 2)), [expected] * 2
    )


def test_series_gradients_with_traced_times_match_oracle():
    def sum_log_prob(variance, length, t, y):
        kernel, options = sb.matern32_kernel(variance, length), (TABLE.y_error, TABLE.mean)
        return sb.GaussianProcess(kernel, t, TABLE.noise, *options, series=TABLE.labels).log_prob(y)

    actual = jax.jit(jax.grad(sum_log_prob, (0, 1)))(TABLE.variance, 1.5, TABLE.t, TABLE.y)
    expected = list(
        map(
            oracles.compute_gradient,
            [make_matern_tree(v, 1.5) for v in TABLE.variance],
            TABLE.data,
            strict=True,
        )
    )
    assert_close(actual[0], [each["variance"] for each in expected])
    assert_close(actual[1], sum(each["length_scale"] for each in expected))


def test_draws_of_series_are_independent():
    t, codes, count = np.array([3.0, 0.0, 1.0, 3.0, 1.2]), np.array([0, 1, 0, 2, 1]), 20_000
    process = sb.GaussianProcess(KERNEL, t, NOISE, mean=MEMBER_MEANS, series=7 - codes)
    draws = process.sample(jax.random.key(0), (count,))
    expected = np.diag(NOISE[codes] ** 2) + sum(
        np.outer(codes == i, codes == i) * oracles.compute_covariance(TREES[i], t) for i in range(3)
    )
    assert_allclose(
        draws.mean(axis=0), MEMBER_MEANS[codes], atol=4 * (expected.max() / count) ** 0.5
    )
    assert_allclose(np.cov(draws.T), expected, atol=4 * expected.max() * (2 / count) ** 0.5)


def test_gp_factor_with_series_matches_oracle():
    def model():
        kernel = sb.matern32_kernel(PRIOR.expand([6]), TABLE.length)
        options = {"y_error": TABLE.y_error, "mean": dist.Normal().expand([6])}
        sb.gp_factor("y", kernel, TABLE.t, TABLE.y, TABLE.noise, series=TABLE.labels, **options)

    assert trace_model(model)["variance"]["value"].shape == (6,)
    site = trace_model(model, {"variance": TABLE.variance, "mean": TABLE.mean})["y"]
    assert_close(
        site["fn"].log_factor,
        sum(map(oracles.compute_log_likelihood, TABLE.trees, TABLE.data, strict=True)),
    )


def test_padding_and_bucket_count_are_bounded():
    for count in (1_000, 5_000):
        lengths = np.random.default_rng(0).integers(20, 2_001, count)
        buckets = make_buckets(np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1]), False)
        assert len(buckets) <= 6
        assert sum(bucket.row_indices.size for bucket in buckets) < 1.25 * lengths.sum()


# One member at a time.


def test_select_member_returns_inputs_of_one_series():
    source = TABLE.make_process(mean=lambda t: 0.3 + 0.01 * t).source
    assert source.names.tolist() == list("qbzamc")
    for index, y in enumerate(source.split_observations(TABLE.y)):
        member, data = source.select_member(index), TABLE.data[index]
        assert member.names is None
        assert_array_equal([y, source.take_observations(TABLE.y, index)], [data.y] * 2)
        assert_array_equal([member.times.values, member.problem.rows.x], [data.t] * 2)
        assert_array_equal(member.problem.rows.y_error, data.y_error)
        assert (member.kernel.variance, member.problem.noise) == (TABLE.variance[index], data.noise)
        assert_close(member.mean_function(T_NEW), 0.3 + 0.01 * T_NEW)


def test_select_member_supports_traced_arguments():
    def evaluate_member(variance, slope, y):
        kernel = sb.matern32_kernel(variance, LENGTH)
        process = sb.GaussianProcess(kernel, T[..., None], NOISE, Y_ERROR, lambda t: slope * t)
        source = process.expand((2, 3)).source
        assert source.names.equals(pd.RangeIndex(6))
        member_inputs = source.select_member(4)
        return sb.GaussianProcess.from_source(member_inputs).log_prob(
            source.take_observations(y, 4)
        ), member_inputs.mean_function(T_NEW)

    value, mean = jax.jit(evaluate_member)(VARIANCE, MEMBER_MEANS[:, None], Y)
    assert_close(
        value,
        oracles.compute_log_likelihood(TREES[1], MEMBERS[1]._replace(mean=MEMBER_MEANS[1] * T[1])),
    )
    assert_close(mean, MEMBER_MEANS[1] * T_NEW)


# Errors.


def run_model(
    kernel=UNBATCHED_KERNEL, t=T[0], noise=0.3, y=Y[0], plate=None, factor=False, **options
):
    def model():
        with numpyro.plate("members", plate) if plate else handlers.scale(scale=1.0):
            if factor:
                sb.gp_factor("y", kernel, t, y, noise, **options)
            else:
                sb.GaussianProcess(kernel, t, noise, **options).log_prob(y)

    trace_model(model)


LABELS, ONES = np.array(list("ba") * (N // 2)), np.ones(N)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": ONES}, r"noise has shape \(16,\).*ambiguous.*y_error"),
        ({"noise": ONES[:, None]}, r"noise has shape \(16, 1\).*y_error"),
        ({"noise": np.ones((3, N))}, r"noise has shape \(3, 16\).*y_error"),
        ({"noise": ONES[1:], "factor": True}, r"y has shape \(16,\).*batch of shape \(15,\)"),
        ({"mean": ONES[1:]}, "mean has 15 values, but t has 16 rows"),
        ({"mean": ONES[1:, None]}, r"mean has shape \(15, 1\), but t and y have 16 rows"),
        ({"y_error": ONES[1:, None]}, r"y_error has shape \(15, 1\), but t and y have 16 rows"),
        ({"mean": MEMBER_MEANS, "y": Y}, r"mean has 3 values.*\(\*batch, 1\)"),
        ({"mean": np.ones((3, N - 1)), "kernel": KERNEL}, r"mean has shape \(3, 15\)"),
        ({"mean": ONES, "plate": N}, r"mean has shape \(16,\), which is ambiguous.*\(16, 16\)"),
        ({"y_error": ONES, "kernel": sb.rbf_kernel(ONES)}, "y_error has shape.*ambiguous"),
        ({"mean": ONES[:, None], "plate": N}, "mean has shape.*ambiguous"),
        ({"kernel": KERNEL, "noise": NOISE[:2]}, r"variance has \(3,\).*noise has \(2,\)"),
        ({"kernel": KERNEL, "plate": 2}, r"the enclosing plate has \(2,\)"),
        ({"kernel": KERNEL, "y": Y[:2]}, r"the process has \(3,\), y has \(2,\)"),
        ({"kernel": KERNEL, "factor": True}, "so that no data count twice"),
        ({"plate": 3, "factor": True}, r"Give y the shape \(3, 16\)"),
        ({"t": T, "y": Y}, r"t has 3 rows.*give t as \(\*batch, n, 1\)"),
        ({"t": np.eye(N), "plate": N}, r"t has shape \(16, 16\), which is ambiguous"),
        (
            {"kernel": sb.rbf_kernel(1.0, LENGTH), "t": np.eye(N, 3), "plate": 3},
            r"length_scale has shape \(3,\), which is ambiguous.*\(3, 1\)",
        ),
        ({"noise": [0.3, 0.0], "t": ONES}, "In member 1 of the batch, noise is 0.*t repeats"),
        ({"y_error": Y_ERROR, "y": Y[[0, 0, 0]]}, "In member 1 of the batch, y_error is NaN"),
        ({"kernel": KERNEL, "series": LABELS}, r"variance has shape \(3,\).*2 series"),
        ({"noise": ONES, "series": LABELS}, "noise has shape.*2 series.*y_error"),
        ({"mean": MEMBER_MEANS, "series": LABELS}, r"mean has shape \(3,\).*2 series in 16 rows"),
        ({"mean": pd.Series({"a": 1, "b": 2}), "series": LABELS}, "order of first appearance"),
        ({"series": LABELS[1:]}, "series has shape.*one label for each row"),
        ({"series": LABELS, "t": T[..., None]}, "series labels the rows of one long table"),
        ({"series": LABELS, "plate": 2, "factor": True}, "inside a plate"),
        ({"series": LABELS, "noise": [0.3, 0], "t": ONES}, "noise is 0.*t repeats"),
    ],
)
def test_invalid_shapes_raise(change, message):
    with pytest.raises(ValueError, match=message):
        run_model(**change)


def test_noiseless_series_may_share_times():
    t, y = np.array([0.0, 0.0, 1.0, 1.0]), np.array([0.1, 0.2, 0.3, 0.4])
    expected = sum(
        oracles.compute_log_likelihood(make_matern_tree(), make_data(y[i::2], 0.0, t=t[::2]))
        for i in (0, 1)
    )
    assert_close(sb.GaussianProcess(UNBATCHED_KERNEL, t, series=list("abab")).log_prob(y), expected)


@pytest.mark.parametrize(
    "kernel",
    [sb.matern32_kernel(VARIANCE), sb.matern32_kernel(1.0, LENGTH), UNBATCHED_KERNEL * KERNEL],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda kernel: sb.fit(kernel, T[0], Y[0]),
        lambda kernel: sb.fit(kernel * sb.matern12_kernel(), T[0], Y[0]),
        lambda kernel: sb.evaluate_kernel(kernel, T[0]),
        lambda kernel: sb.to_dynamax(kernel, np.sort(T[0]), 0.3),
        sb.to_sde,
    ],
)
def test_unbatched_functions_reject_batched_kernel(call, kernel):
    with pytest.raises(ValueError, match=r"For a batch, use sb\.GaussianProcess"):
        call(kernel)


def test_latent_gp_batch_requires_plate():
    with pytest.raises(ValueError, match=r"batch of shape \(3,\).*numpyro\.plate"):
        trace_model(lambda: sb.latent_gp("f", KERNEL, T_NEW))
