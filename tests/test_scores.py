"""Leave-one-out and backtests score only data that the parameters were not fitted to."""

import jax
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.optim import Adam
from scipy import special, stats

import ssgp_bayes as sb

KERNEL = sb.matern32_kernel(1.0, 5.0)
T = np.arange(20.0)
COVARIANCE = oracles.compute_matern(T[:, None], T, 1.0, 5.0, 1.5)
NOISE_PRIOR = dist.LogNormal(-1.5, 1.0)
# The noise grows in the last four rows.
Y = np.sin(T / 5) + np.where(T < 16, 0.2, 0.5) * np.random.default_rng(0).standard_normal(20)


def fit(t=T, y=Y, **options):
    return sb.fit(KERNEL, t, y, progress=False, **{"mean": 0.0, "noise": 0.3} | options)


def compute_log_evidence(rows, log_noise):
    covariance = COVARIANCE[np.ix_(rows, rows)] + np.exp(2 * log_noise) * np.eye(len(rows))
    return stats.multivariate_normal(cov=covariance).logpdf(Y[rows])


def compute_log_joint(rows, log_noises):
    evidences = [compute_log_evidence(rows, x) for x in log_noises]
    return evidences + stats.norm.logpdf(log_noises, -1.5, 1.0)


@pytest.fixture(scope="module")
def point_estimate():
    return fit(noise=NOISE_PRIOR, method="map")


@pytest.fixture
def adopted():
    """Return a point estimate that cannot be refitted."""

    def model():
        sb.gp_factor("y", KERNEL, T, Y, noise=NOISE_PRIOR)

    guide = AutoDelta(model)
    result = SVI(model, guide, Adam(0.1), Trace_ELBO()).run(
        jax.random.key(0), 20, progress_bar=False
    )
    return sb.from_numpyro((guide, result.params), draws=100)


@pytest.mark.thorough
def test_loo_of_point_estimate_marginalizes_parameters(point_estimate):
    grid, rows = np.linspace(-3.5, 0.5, 81), np.arange(20)
    joint = compute_log_joint(rows, grid)
    others = [special.logsumexp(compute_log_joint(np.delete(rows, i), grid)) for i in rows]
    expected = special.logsumexp(joint) - np.array(others)
    mode = grid[joint.argmax()]
    plug_in = sum(
        compute_log_evidence(rows, mode) - compute_log_evidence(np.delete(rows, i), mode)
        for i in rows
    )
    tolerance = (plug_in - expected.sum()) / 3
    assert abs(point_estimate.loo().elpd - expected.sum()) < tolerance
    assert abs(point_estimate.idata["log_likelihood"]["y"].sum() - expected.sum()) < tolerance
    table = sb.compare({"map": point_estimate, "fixed": fit()})
    assert abs(table.loc["map", "elpd"] - expected.sum()) < tolerance


@pytest.mark.thorough
def test_backtest_refits_by_default(point_estimate):
    grid, past = np.linspace(-3.0, -0.5, 501), np.arange(16)
    mode = grid[compute_log_joint(past, grid).argmax()]
    densities = [compute_log_evidence(np.r_[past, i], mode) for i in range(16, 20)]
    result = point_estimate.backtest(4.0, folds=1)
    expected = np.mean(densities) - compute_log_evidence(past, mode)
    assert_allclose(result.scores.loc["all", "log_score"], expected, atol=0.01)
    assert not result.hyperparameters_saw_held_out


@pytest.mark.thorough
def test_scores_raise_if_refit_is_impossible(adopted):
    with pytest.raises(ValueError, match="refit=False"):
        adopted.backtest(4.0)
    assert adopted.backtest(4.0, refit=False).hyperparameters_saw_held_out
    with pytest.raises(ValueError, match="point estimate"):
        adopted.loo()
    assert "log_likelihood" not in adopted.idata.children


@pytest.mark.parametrize(
    ("t", "horizon"),
    [
        (pd.date_range(end="2021-06-30", periods=20, freq="ME"), pd.DateOffset(months=1)),
        (pd.date_range(end="2021-02-28", periods=9, freq="ME"), "1 month"),
        (pd.date_range(end="2021-01-31", periods=9, freq="ME"), "1 month"),
        (pd.date_range(end="2021-06-30", periods=20, freq="QE"), pd.DateOffset(months=3)),
        (pd.date_range(end="2021-03-31", periods=20, tz="Europe/Paris"), "1 day"),
        (pd.date_range(end="2021-11-03", periods=20, tz="Europe/Paris"), 1),
        (np.arange(20) / 10, 0.1),
        (np.round(2000 + np.arange(20) / 12, 3), 1 / 12),
    ],
)
def test_one_step_horizon_holds_out_one_point(t, horizon):
    scores = fit(t, Y[: len(t)]).backtest(horizon, folds=8).scores
    assert scores["points"].tolist() == [1] * 8 + [8]
    assert list(scores.index[:-1]) == list(t[-9:-1])
