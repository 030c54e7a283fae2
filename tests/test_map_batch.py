"""The strategies of ``map_batch``, and the padding and reassembly of ragged series."""

import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ssgp_bayes.solvers import batching

MEMBER_COUNT = 70
BATCH = {
    "scale": np.arange(float(MEMBER_COUNT)),
    "vector": np.random.default_rng(0).standard_normal((MEMBER_COUNT, 3)),
}


@pytest.mark.parametrize(
    "strategy",
    [None, batching.Sequential(), batching.Vectorized(16), batching.Threaded()],
    ids=["sharded", "sequential", "vectorized", "threaded"],
)
def test_map_batch_stacks_results_in_member_order(strategy):
    def scale_and_sum(member):
        return member["scale"] * member["vector"], member["vector"].sum()

    scaled, sums = batching.map_batch(scale_and_sum, BATCH, strategy)
    assert_allclose(scaled, BATCH["scale"][:, None] * BATCH["vector"])
    assert_allclose(sums, BATCH["vector"].sum(axis=1))


def test_threaded_chunks_trace_on_calling_thread():
    tracing_threads = []

    @jax.jit
    def double(value):
        tracing_threads.append(threading.current_thread())
        return 2 * value

    chunks = list(batching.iterate_batch_chunks(double, BATCH["scale"]))
    assert tracing_threads == [threading.current_thread()]
    assert len(chunks) > 1
    assert_array_equal(np.concatenate(chunks), 2 * BATCH["scale"])


def test_bucket_results_return_to_row_and_series_order():
    row_counts = np.array([5, 900, 1, 17, 870, 30])
    row_indices = np.random.default_rng(1).permutation(row_counts.sum())
    groups = np.split(row_indices, row_counts.cumsum()[:-1])
    y = np.arange(float(row_counts.sum()))
    buckets = batching.make_buckets(groups, is_dense=False)
    padded_y = [y[bucket.row_indices] + bucket.nan_padding for bucket in buckets]
    assert len(buckets) == 2

    flat_row_indices = batching.compute_flat_row_indices(buckets)
    assert_array_equal(batching.concatenate_in_row_order(flat_row_indices, padded_y), y)
    sums = batching.concatenate_in_series_order(
        [bucket.series_indices for bucket in buckets], [np.nansum(x, axis=1) for x in padded_y]
    )
    assert_array_equal(sums, [y[group].sum() for group in groups])
