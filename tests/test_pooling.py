"""Several series that share their parameters, wholly or in part."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpyro.infer.util import log_density
from panel_oracles import TREE, DenseSeriesOracle, simulate_table
from scipy import stats

import ssgp_bayes as sb
from ssgp_bayes.model.multi_series import build_numpyro_model
from ssgp_bayes.model.pooling import OFFSETS, GaussianNaturalParameters
from ssgp_bayes.model.raw_columns import RawColumns
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.solvers.batching import make_buckets
from ssgp_bayes.solvers.selection import select_solver

KERNEL = oracles.to_kernel(TREE)
COUNTS = {"m31": 30, "a/b": 1, "$x$": 18}
ROWS = simulate_table(COUNTS)
T_NEW = np.array([16.0, 3.3, -1.0])
PRIOR = dist.LogNormal(-1.0, 0.7)


def build_oracle(star, noise, rows=ROWS, mean=(0.5, 2.0), **options):
    return DenseSeriesOracle(
        rows[rows.star == star], {"g": noise}, {"g": 1.0}, {"g": mean}, **options
    )


def fit(rows=ROWS, kernel=KERNEL, pooling="complete", **options):
    options = {"y_error": rows.error, "mean": dist.Normal(0.5, 2.0), "progress": False} | options
    return sb.fit(kernel, rows.t, rows.y, series=rows.star, pooling=pooling, **options)


def build_model(rows, kernel=KERNEL, pooling="complete", output=None, covariates=None, **options):
    arguments = {"noise": None, "amplitude": None, "mean": dist.Normal(0.5, 2.0), "priors": {}}
    arguments = ModelSpec(kernel, **arguments | options, likelihood=None, pooling=pooling)
    series = RawColumns.from_arguments(
        rows.t, rows.y, rows.error, None, covariates, None, rows.star, output
    ).to_dataset()
    bound_model = resolve_model(arguments, series)
    problem = bound_model.problem._replace(kernel=KERNEL, noise=1.0)
    return build_numpyro_model(bound_model, select_solver("kalman", [problem]), False)


@pytest.fixture(scope="module")
def pooled_posterior():
    return fit(noise=0.3, draws=200)


def test_predictions_and_loo_match_the_dense_oracle(pooled_posterior):
    actual, parts = pooled_posterior.predict(T_NEW), pooled_posterior.components(T_NEW)
    assert actual["mean"].dims == ("series", "time")
    assert actual["series"].values.tolist() == list(COUNTS)
    for star in COUNTS:
        mean, covariance = build_oracle(star, 0.3).predict(T_NEW, "g")
        np.testing.assert_allclose(actual["mean"].sel(series=star), mean, atol=1e-8)
        np.testing.assert_allclose(
            actual["sd"].sel(series=star) ** 2, np.diag(covariance), atol=1e-8
        )
        np.testing.assert_allclose(parts["mean"].sel(series=star).sum("component"), mean, atol=1e-8)
    expected = pd.concat([build_oracle(star, 0.3).loo() for star in COUNTS]).sort_index()
    score = pooled_posterior.loo()
    np.testing.assert_allclose(score.elpd_i, expected, atol=1e-8)
    np.testing.assert_array_equal(score.elpd_i["series"], ROWS.dropna().star)
    np.testing.assert_allclose(
        pooled_posterior.idata["log_likelihood"]["y"][0, 0], expected, atol=1e-8
    )


def test_default_times_are_those_of_the_selected_series(pooled_posterior):
    np.testing.assert_array_equal(
        pooled_posterior.predict(series="$x$")["time"], ROWS.t[ROWS.star == "$x$"]
    )
    every = pooled_posterior.predict()
    np.testing.assert_array_equal(every["time"], np.unique(ROWS.t))
    mean, _ = build_oracle("a/b", 0.3).predict(np.unique(ROWS.t), "g")
    np.testing.assert_allclose(every["mean"].sel(series="a/b"), mean, atol=1e-8)
    assert pooled_posterior.select("$x$").predict().equals(pooled_posterior.predict(series="$x$"))
    with pytest.raises(ValueError, match="'m32' is not one of the labels of series"):
        pooled_posterior.predict(series="m32")


def test_series_are_independent_given_their_parameters(pooled_posterior):
    means = pooled_posterior.groups["posterior"]["mean"].values.reshape(-1, 3)
    samples = pooled_posterior.sample(T_NEW[:1], draws=300)
    assert samples.dims == ("draw", "series", "time")
    for values in (means, samples.values[..., 0]):
        assert np.abs(np.corrcoef(values.T) - np.eye(3)).max() < 4 / np.sqrt(len(values))


@pytest.mark.thorough
def test_plots_and_saved_files_keep_the_series_labels(pooled_posterior, tmp_path):
    pooled_posterior.save(tmp_path / "saved.nc")
    loaded = sb.load(tmp_path / "saved.nc")
    assert loaded.predict(T_NEW).equals(pooled_posterior.predict(T_NEW))
    assert loaded.summary().equals(pooled_posterior.summary())
    assert repr(loaded.plan) == repr(pooled_posterior.plan)
    assert [ax.get_title("left") for ax in pooled_posterior.plot().axes] == list(COUNTS)
    assert [ax.get_title("left") for ax in pooled_posterior.plot_components().axes[:3]] == list(
        COUNTS
    )
    plt.close("all")


@pytest.mark.thorough
def test_the_density_with_series_outputs_and_covariates_matches_the_oracle():
    rows = simulate_table({"a": 30, "b": 9, "c": 2100}, ["g", "r"]).query(
        "not (star == 'b' and band == 'r')"
    )
    priors = {"coefficients": dist.Normal(0.0, 1.0)}
    model = build_model(
        rows, output=rows.band, covariates=rows[["x"]], noise=PRIOR, amplitude=PRIOR, priors=priors
    )
    assert len(model.buckets) == 2
    values = {
        "noise[g]": 0.3,
        "noise[r]": 0.4,
        "amplitude[r]": 1.7,
        "coefficients": np.array([0.4]),
    }
    actual = jax.jit(lambda values: log_density(model, (), {}, values)[0])(values)
    expected = PRIOR.log_prob(np.array([0.3, 0.4, 1.7])).sum() + stats.norm.logpdf(0.4)
    for _, series_values in rows.groupby("star"):
        means = dict.fromkeys("gr", (0.5, 2.0))
        noise, amplitude = {"g": 0.3, "r": 0.4}, {"g": 1.0, "r": 1.7}
        expected += DenseSeriesOracle(
            series_values, noise, amplitude, means, slope=(0.4, 0.0)
        ).log_likelihood()
    assert float(actual) == pytest.approx(float(expected), abs=1e-8)


def test_each_series_has_its_own_sampled_mean_and_listed_noise():
    def mean(t):
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        return numpyro.sample("level", dist.Normal(0.0, scale)) + 0 * t

    model = build_model(ROWS, mean=mean, noise={"m31": 0.2, "a/b": PRIOR, "$x$": 0.5})
    scale, level = np.array([0.5, 1.0, 2.0]), np.array([0.1, 1.2, 2.3])
    values = {"scale": scale, "level": level, "noise[a/b]": 0.4}
    actual = jax.jit(lambda values: log_density(model, (), {}, values)[0])(values)
    expected = stats.halfnorm.logpdf(scale).sum() + stats.norm.logpdf(level, 0, scale).sum()
    for star, noise, series_values in zip(COUNTS, [0.2, 0.4, 0.5], level, strict=True):
        expected += build_oracle(star, noise, mean=(series_values, 0.0)).log_likelihood()
    assert float(actual) == pytest.approx(expected + float(PRIOR.log_prob(0.4)), abs=1e-8)


def test_hierarchical_density_is_exact_for_any_gaussian_approximation():
    kernel = sb.update_kernel_parameters(KERNEL, {"kernel1.length_scale": PRIOR})
    model, rng = build_model(ROWS, kernel, "partial", noise=PRIOR), np.random.default_rng(0)
    factor = rng.standard_normal((3, 2, 2))
    model = dataclasses.replace(
        model, approximations=GaussianNaturalParameters(factor @ factor.mT, rng.normal(size=(3, 2)))
    )
    paths, centers, spreads = ["kernel1.length_scale", "noise"], [1.5, 0.3], np.array([0.4, 0.9])
    population = {f"{path}.population": x for path, x in zip(paths, centers, strict=True)}
    population |= {f"{path}.spread": x for path, x in zip(paths, spreads, strict=True)}

    def compute_log_parameters(offsets):
        frame = numpyro.handlers.substitute(
            model.sample_pooling_coordinates, population | {OFFSETS: offsets}
        )()
        return frame.center + frame.spread * frame.v

    offsets = rng.standard_normal((3, 2))
    u, jacobian = (
        np.asarray(compute_log_parameters(offsets)),
        jax.jacfwd(compute_log_parameters)(offsets).reshape(6, 6),
    )
    expected = stats.norm.logpdf(u, np.log(centers), spreads).sum() + np.linalg.slogdet(jacobian)[1]
    expected += (
        PRIOR.log_prob(np.array(centers)).sum() + stats.halfnorm.logpdf(spreads, 0, 1.5).sum()
    )
    for star, (length, noise) in zip(COUNTS, np.exp(u), strict=True):
        tree = oracles.perturb_parameter(TREE, "kernel1.length_scale", length - 2.0)
        expected += build_oracle(star, noise, tree=tree).log_likelihood()
    actual = jax.jit(lambda values: log_density(model, (), {}, values)[0])(
        population | {OFFSETS: offsets}
    )
    assert float(actual) == pytest.approx(float(expected), abs=1e-8)


@pytest.mark.parametrize("count", [100, 10_000])
def test_neither_padding_nor_buckets_grow_with_the_number_of_series(count):
    lengths = np.geomspace(20, 2000, count).astype(int)
    buckets = make_buckets([np.arange(length) for length in lengths], is_dense=False)
    assert len(buckets) <= 6
    assert sum(bucket.row_indices.size for bucket in buckets) < 1.7 * lengths.sum()


def simulate_population(count, seed):
    """Return long series that determine their parameters, and short ones that do not."""
    rng, frames = np.random.default_rng(seed), []
    truth = np.exp(np.log([2.0, 3.0, 0.3]) + [0.6, 0.4, 0.3] * rng.standard_normal((count, 3)))
    for i, (variance, length, noise) in enumerate(truth):
        t = np.sort(rng.uniform(0, 100, [140, 12][i % 4 == 3]))
        covariance = oracles.compute_matern(
            t[:, None], t, variance, length, 1.5
        ) + noise**2 * np.eye(len(t))
        y = 10 * i + np.linalg.cholesky(covariance) @ rng.standard_normal(len(t))
        frames.append(pd.DataFrame({"star": 100 + i, "t": t, "y": y, "error": 0.0}))
    return pd.concat(frames, ignore_index=True), truth


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(("count", "draws"), [(12, 500), (60, 1000)])
def test_partial_pooling_recovers_a_population(count, draws, tmp_path):
    rows, truth = simulate_population(count, seed=0)
    posterior = fit(rows, sb.matern32_kernel(), "partial", mean=None, y_error=None, draws=draws)
    assert not posterior.groups["sample_stats"]["diverging"].any()
    samples = posterior.groups["posterior"].to_dataset()
    paths = ["variance", "length_scale", "noise"]
    for path, series_values, center, spread in zip(
        paths, truth.T, [2.0, 3.0, 0.3], [0.6, 0.4, 0.3], strict=True
    ):
        for name, value in [(f"{path}.population", center), (f"{path}.spread", spread)]:
            assert 0.005 < (samples[name] < value).mean() < 0.995, name
        assert samples[path].dims == ("chain", "draw", "series")
        scores = (np.log(samples[path]).mean(["chain", "draw"]) - np.log(series_values)) / np.log(
            samples[path]
        ).std(["chain", "draw"])
        assert 0.5 < np.sqrt((scores**2).mean()) < 1.5
    assert posterior.kernel.variance == pytest.approx(
        float(samples["variance.population"].median())
    )
    series_values = posterior.select(103).kernel.length_scale
    assert series_values == pytest.approx(float(samples["length_scale"].sel(series=103).median()))
    posterior.save(tmp_path / "saved.nc")
    options = {"series": 103, "draws": 8}
    assert sb.load(tmp_path / "saved.nc").predict(**options).equals(posterior.predict(**options))


def test_series_without_data_is_reported_and_omitted():
    rows = ROWS.assign(y=ROWS.y.where(ROWS.star != "$x$"))
    with pytest.warns(sb.ConvergenceWarning, match=r"1 series could not be fitted.*\$x\$"):
        posterior = fit(rows, noise=0.3, mean={"m31": 1.0, "a/b": 2.0, "$x$": 3.0}, draws=10)
    mean, _ = build_oracle("a/b", 0.3, mean=(2.0, 0.0)).predict(T_NEW, "g")
    np.testing.assert_allclose(posterior.predict(T_NEW)["mean"].sel(series="a/b"), mean, atol=1e-8)
    with pytest.raises(ValueError, match="could not be fitted: y is all NaN"):
        posterior.predict(series="$x$")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": None}, "series needs one of"),
        ({"folder": "results"}, 'needs pooling="none"'),
        ({"pooling": "partial", "priors": {"noise.spread": dist.Normal()}}, "allows negative"),
        ({"pooling": "partial", "priors": {"mean.spread": PRIOR}}, "not a known path"),
        ({"priors": {"noise.spread": PRIOR}}, "not a known path"),
        ({"noise": 0.0, "y_error": None}, "t repeats"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_too_many_pooled_values_raise_an_error():
    t = np.arange(10_100.0)
    with pytest.raises(ValueError, match="30,300 values to sample"):
        sb.fit(sb.matern12_kernel(), t, np.sin(t), series=t, pooling="partial")
