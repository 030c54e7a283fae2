"""The benchmarks use private interfaces, so check that each kind of job still runs."""

from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.thorough, pytest.mark.compile_bound]


@pytest.fixture(autouse=True)
def _add_project_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)


def test_smallest_benchmark_of_each_job_has_finite_outputs():
    from benchmarks.process import iter_benchmarks

    smallest = {}
    for benchmark in sorted(iter_benchmarks(), key=lambda x: x.job.point_count):
        smallest.setdefault(benchmark.job.name, benchmark)
    assert len(smallest) > 10
    for name, benchmark in smallest.items():
        outputs = jax.tree.leaves(benchmark.calls["ssgp_bayes"]()())
        assert outputs, name
        assert all(np.isfinite(output).all() for output in outputs), name


def test_operation_count_grows_with_the_state_dimension():
    from benchmarks.operation_counts import _count_step_operations

    counts = np.array([_count_step_operations(nu) for nu in (0.5, 1.5)])
    assert (counts[0] > 0).all()
    assert (counts[1] > counts[0]).all()
