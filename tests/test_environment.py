"""Threads, the number of cores, container limits and other libraries' settings change no result."""

import builtins
import io
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import arviz_base
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from packaging.requirements import Requirement

import ssgp_bayes as sb
from ssgp_bayes.data import resources
from ssgp_bayes.inference.truncation_control import TruncationController

T = np.arange(60.0)
Y = np.sin(T / 5) + 0.2 * np.random.default_rng(0).standard_normal(60)


def compute_mean(t):
    return numpyro.sample("level", dist.Normal()) + 0 * t


def fit_and_predict(seed):
    kernel = sb.matern12_kernel(0.5, 20.0)
    options = {"noise": 0.2, "method": "laplace", "draws": 100, "progress": False}
    posterior = sb.fit(kernel, T, Y, mean=compute_mean, seed=seed, **options)
    return posterior.groups["posterior"]["level"], posterior.predict([61.0])["mean"]


@pytest.mark.slow
def test_fits_in_threads_give_the_results_of_fits_in_sequence():
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(fit_and_predict, range(3)))
    for seed, results in enumerate(actual):
        for result, expected in zip(results, fit_and_predict(seed), strict=True):
            xr.testing.assert_equal(result, expected)


def compute_results(likelihood):
    y = Y if likelihood is None else np.round(np.exp(2 + Y))
    options = {"likelihood": likelihood, "chains": 2, "draws": 40, "progress": False}
    with pytest.warns(sb.ConvergenceWarning):
        posterior = sb.fit(sb.matern12_kernel(dist.HalfNormal(), 5.0), T, y, **options)
    return {
        "idata": posterior.idata,
        "summary": posterior.summary().to_xarray(),
        "loo": posterior.loo().elpd_i,
        "sample": posterior.sample([61.0], draws=5, include_noise=True),
        "predict": posterior.predict([61.0], include_noise=True),
        "prior": posterior.prior_predictive(3),
        "residuals": posterior.residuals(),
        "sensitivity": posterior.sensitivity().to_xarray(),
    }


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("likelihood", [None, sb.poisson_likelihood()], ids=["gaussian", "poisson"])
def test_settings_of_arviz_and_jax_change_no_result(likelihood):
    expected = compute_results(likelihood)
    jax.config.update("jax_default_prng_impl", "rbg")
    try:
        with arviz_base.rc_context({"data.index_origin": 1, "data.sample_dims": ["sample"]}):
            actual = compute_results(likelihood)
    finally:
        jax.config.update("jax_default_prng_impl", "threefry2x32")
    for name, result in actual.items():
        xr.testing.assert_equal(result, expected[name])


def set_core_count(monkeypatch, core_count):
    monkeypatch.setattr(os, "cpu_count", lambda: core_count)
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(core_count)), raising=False)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("method", ["smc", "nuts"])
def test_a_truncated_kernel_gives_the_same_draws_on_any_number_of_cores(method, monkeypatch):
    # The expected number of gradients decides whether a lower order is worth a second compilation.
    gradient_counts = []
    create_controller = TruncationController.from_model

    def record_gradient_count(bound_model, solver_name, thread_count, gradient_count):
        gradient_counts.append(gradient_count)
        return create_controller(bound_model, solver_name, thread_count, gradient_count)

    monkeypatch.setattr(TruncationController, "from_model", record_gradient_count)
    y = np.sin(T / 3) + 0.5 * np.random.default_rng(0).standard_normal(len(T))
    kernel = sb.rbf_kernel(dist.LogNormal(0.0, 0.5), 4.0)
    results = []
    for core_count in (1, 64):
        set_core_count(monkeypatch, core_count)
        options = {"noise": 0.5, "mean": 0.0, "solver": "kalman", "progress": False}
        results.append(sb.fit(kernel, T, y, method=method, **options))
    assert gradient_counts[0] == gradient_counts[1]
    assert results[0].plan == results[1].plan
    xr.testing.assert_equal(*(x.groups["posterior"] for x in results))


def test_a_cpu_quota_limits_the_number_of_cores(monkeypatch):
    quota_path, real_open, real_exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists

    def open_with_quota(path, *args, **kwargs):
        is_quota = path == quota_path
        return io.StringIO("300000 100000") if is_quota else real_open(path, *args, **kwargs)

    set_core_count(monkeypatch, 64)
    monkeypatch.setattr(builtins, "open", open_with_quota)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_path or real_exists(path))
    assert resources.count_cores() == 3


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_memory_limit_rejects_a_dense_matrix(membership, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    with pytest.raises(MemoryError, match=r"0\.0 GB is free"):
        sb.GaussianProcess(sb.matern12_kernel(), np.arange(3000.0), 1.0, solver="dense")


@pytest.mark.parametrize("library", [jax, numpyro])
def test_a_library_whose_internals_are_imported_has_an_upper_bound(library):
    project = tomllib.loads((Path(sb.__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    requirements = {x.name: x for x in map(Requirement, project["project"]["dependencies"])}
    major, minor, *_ = library.__version__.split(".")
    assert library.__version__ in requirements[library.__name__].specifier
    assert f"{major}.{int(minor) + 1}" not in requirements[library.__name__].specifier
