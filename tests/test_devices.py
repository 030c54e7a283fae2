"""The choice between the CPU and an accelerator, which these tests simulate on a CPU."""

import jax
import numpy as np
import pytest

import ssgp_bayes as sb
from ssgp_bayes.data.devices import get_default_device, get_platform
from ssgp_bayes.data.labels import count_longest_series_rows, read_labels
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.solvers.batching import Threaded, map_batch
from ssgp_bayes.solvers.selection import select_device

CPU = jax.devices("cpu")[0]


@pytest.fixture(autouse=True)
def _simulate_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def select_platform(solver_name, row_count):
    with select_device(solver_name, row_count):
        return get_platform()


@pytest.mark.parametrize(
    ("solver_name", "row_count", "expected"),
    [
        ("auto", 10_000, "cpu"),
        ("auto", 10_000_000, "gpu"),
        ("dense", 100, "cpu"),
        ("dense", 10_000, "gpu"),
        ("parallel", 100, "gpu"),
    ],
)
def test_platform_depends_on_the_solver_and_the_row_count(solver_name, row_count, expected):
    assert select_platform(solver_name, row_count) == expected
    assert get_default_device() is None


@pytest.mark.parametrize(
    ("device", "row_count", "expected"), [("gpu", 10, "gpu"), (CPU, 10_000_000, "cpu")]
)
def test_explicit_default_device_overrides_the_row_count(device, row_count, expected):
    with jax.default_device(device):
        assert select_platform("auto", row_count) == expected


def test_problem_stays_on_the_accelerator_across_processes(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert select_platform("auto", 10) == "gpu"


def test_problem_stays_on_the_accelerator_without_a_cpu_backend(monkeypatch):
    def raise_unknown_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "devices", raise_unknown_backend)
    assert select_platform("auto", 10) == "gpu"


def test_row_count_is_that_of_the_longest_series():
    assert count_longest_series_rows(read_labels(list("abbab"), "series", 5), 5) == 3
    assert count_longest_series_rows(None, 5) == 5


def test_worker_threads_inherit_the_default_device():
    def is_on_cpu(_):
        return get_platform() == "cpu"

    with jax.default_device(CPU), WorkerPool(2, progress=False) as workers:
        assert all(workers.map(is_on_cpu, range(4)))
        assert map_batch(is_on_cpu, np.arange(4), Threaded()).all()


def test_solver_follows_the_default_device():
    with jax.default_device(CPU):
        assert sb.GaussianProcess(sb.matern32_kernel(), np.arange(10_000), 0.3).solver == "kalman"


@pytest.mark.slow
def test_small_fit_and_its_predictions_run_on_the_cpu(tmp_path):
    platforms = set()

    def compute_mean(t):
        platforms.add(get_platform())
        return 0 * t

    t = np.arange(2_000.0)
    kernel = sb.matern12_kernel(length_scale=2.0)
    posterior = sb.fit(kernel, t, np.sin(t), noise=0.3, mean=compute_mean, progress=False)
    assert posterior.plan.method.startswith("SMC")
    assert posterior.plan.solver == "kalman"
    assert platforms == {"cpu"}
    platforms.clear()
    posterior.predict([0.5], draws=4)
    assert platforms == {"cpu"}
    posterior.save(tmp_path / "posterior.nc")
    loaded = sb.load(tmp_path / "posterior.nc", mean=compute_mean)
    assert loaded.fit_state.selection.solver.name == "kalman"
