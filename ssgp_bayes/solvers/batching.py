"""Map a function over parameter sets or series, and pad series to lengths that share compiled code.

``map_batch`` applies a function to each member of a batch, with a strategy that decides where the
members run. Series of different lengths are first padded to a few common lengths, one bucket per
length. Each bucket compiles once, so neither the fraction of padding nor the size of the compiled
program grows with the number of series.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree
from tqdm.auto import tqdm

from ssgp_bayes.data.arrays import pad_with_last_row, to_host
from ssgp_bayes.data.devices import count_devices, create_thread_pool, get_platform
from ssgp_bayes.data.resources import count_cores

type MemberFunction = Callable[[Any], PyTree]

# These limits bound the memory of one chunk of threaded results.
_MAX_CHUNK_MEMBERS, _MAX_CHUNK_ENTRIES = 32, 2_000_000
_MAX_BUCKETS, _MAX_CANDIDATE_LENGTHS = 6, 500
# A bucket costs a compilation, so it must save this fraction of the cost, and this many rows.
_MIN_SAVED_FRACTION, _MIN_SAVED_ROWS = 0.03, 2_000
_LENGTH_MULTIPLE = 16
_MIN_ROUNDED_LENGTH = 32


class BatchStrategy(Protocol):
    """An execution strategy for ``map_batch``. All strategies compute the same values."""

    def map(self, function: MemberFunction, batch: PyTree) -> PyTree:
        """Apply ``function`` to each member of ``batch``, and stack the results."""


@dataclass(frozen=True)
class Sequential:
    """Run the members one after another, in a compiled loop on one device."""

    def map(self, function: MemberFunction, batch: PyTree) -> PyTree:
        return jax.lax.map(function, batch)


@dataclass(frozen=True)
class Vectorized:
    """Run ``chunk_size`` members at a time under ``vmap``, in a compiled loop on one device."""

    chunk_size: int

    def map(self, function: MemberFunction, batch: PyTree) -> PyTree:
        return jax.lax.map(function, batch, batch_size=self.chunk_size)


@dataclass(frozen=True)
class Sharded:
    """Divide the members among the devices of ``get_device_mesh``, with a compiled loop on each."""

    def map(self, function: MemberFunction, batch: PyTree) -> PyTree:
        def run_member(member: PyTree) -> PyTree:
            # Without the barrier, XLA slices each scalar out of the batch again at every row.
            return function(
                jax.tree.map(lambda x: x if x.ndim else jax.lax.optimization_barrier(x), member)
            )

        run_shard = partial(Sequential().map, run_member)
        if (mesh := get_device_mesh()) is None:
            return run_shard(batch)
        member_count, partition = _count_members(batch), PartitionSpec("series")
        indices = pad_with_last_row(np.arange(member_count), _round_up(member_count, mesh.size))
        # check_vma rejects a scan whose initial carry is a constant, as the filter's is.
        run_shards = jax.shard_map(
            run_shard, mesh=mesh, in_specs=partition, out_specs=partition, check_vma=False
        )
        results = run_shards(jax.tree.map(lambda leaf: jnp.asarray(leaf)[indices], batch))
        replicated = jax.NamedSharding(mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x, replicated)[:member_count], results
        )


@dataclass(frozen=True)
class Threaded:
    """Run the members on a pool of host threads, outside any JAX transformation.

    The results are NumPy arrays. ``iterate_batch_chunks`` is the streaming form of this strategy.
    """

    progress_label: str | None = None

    def map(self, function: MemberFunction, batch: PyTree) -> PyTree:
        chunks = iterate_batch_chunks(function, batch, self.progress_label)
        return concatenate_chunks(chunks, _count_members(batch))


def map_batch(
    function: MemberFunction,
    batch: PyTree[Any, "members ..."],
    strategy: BatchStrategy | None = None,
) -> PyTree[Any, "members ..."]:
    """Apply ``function`` to each member of ``batch``, and stack the results on a leading axis.

    Args:
        function: Maps one member to a pytree of arrays, with the same shapes for every member.
        batch: A pytree of arrays whose leading axis is over the members.
        strategy: The execution strategy. The default is ``Sharded()``.
    """
    return (strategy or Sharded()).map(function, batch)


def iterate_batch_chunks(
    function: MemberFunction, batch: PyTree[Any, "members ..."], progress_label: str | None = None
) -> Iterator[PyTree[np.ndarray]]:
    """Apply ``function`` to each member on a thread pool, and yield stacked results in order.

    Only one chunk of results is in memory at a time. The call on the first member must do all of
    the tracing. A progress bar is shown unless ``progress_label`` is ``None``.
    """
    member_count = _count_members(batch)

    def run_member(index: int) -> PyTree:
        return jax.tree.map(np.asarray, function(jax.tree.map(lambda x: x[index], batch)))

    # NumPyro's handler stack is global, so the call that traces runs on the calling thread.
    results = [run_member(0)]
    entry_count, thread_count = sum(x.size for x in jax.tree.leaves(results)), count_cores()
    chunk_size = max(
        min(thread_count, 4), min(_MAX_CHUNK_MEMBERS, _MAX_CHUNK_ENTRIES // entry_count)
    )
    progress_bar = create_progress_bar(progress_label, member_count)
    with create_thread_pool(thread_count) as pool, progress_bar:
        for start in range(0, member_count, chunk_size):
            stop = min(start + chunk_size, member_count)
            results += pool.map(run_member, range(max(start, 1), stop))
            progress_bar.update(len(results))
            yield jax.tree.map(lambda *leaves: np.stack(leaves), *results)
            results = []


def create_progress_bar(label: str | None, total: int) -> tqdm:
    """Return a bar that appears only in a slow loop, and never if ``label`` is ``None``."""
    return tqdm(desc=label, total=total, delay=3, disable=label is None, leave=False)


def map_with_shared_leaves(function: MemberFunction, batch: PyTree) -> PyTree:
    """Apply ``vmap`` to a batch whose leaves have a leading axis of length 1 if they are shared.

    The result has the same form, so a leaf that depends only on shared leaves is not repeated.
    """
    leaves, structure = jax.tree.flatten(batch)
    batch_size = max(map(len, leaves))
    shared_results = []

    def run_member(batched_leaves: list[Any]) -> PyTree:
        remaining = iter(batched_leaves)
        member = [next(remaining) if len(leaf) > 1 else leaf[0] for leaf in leaves]
        result = function(jax.tree.unflatten(structure, member))
        batched, shared = eqx.partition(result, jax.tree.map(_is_batched, result))
        shared_results.append(jax.tree.map(lambda leaf: leaf[None], to_host(shared)))
        return batched

    batched = jax.vmap(run_member, axis_size=batch_size)([x for x in leaves if len(x) > 1])
    return eqx.combine(batched, *shared_results)


def _is_batched(leaf: Any) -> bool:
    """Return whether ``leaf`` differs between the members of the innermost ``vmap``."""
    return getattr(leaf, "batch_dim", None) is not None


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply ``function``, which must release the GIL and trace nothing, to each of ``items``."""
    if len(items) == 1:
        return [function(items[0])]
    with create_thread_pool(count_cores()) as pool:
        return list(pool.map(function, items))


def concatenate_chunks(
    chunks: Iterable[PyTree[np.ndarray]], member_count: int
) -> PyTree[np.ndarray]:
    """Concatenate ``chunks`` into preallocated float arrays, so that no result is stored twice."""
    results, start = None, 0
    for chunk in chunks:
        if results is None:
            results = jax.tree.map(lambda x: np.empty((member_count, *x.shape[1:])), chunk)
        stop = start + _count_members(chunk)
        for result, values in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
            result[start:stop] = values
        start = stop
    return results


def get_device_mesh() -> Mesh | None:
    """Return a mesh of all devices, or ``None`` if there is one device or a mesh is already active.

    A mesh is active under NumPyro's parallel chains, and meshes cannot be nested.
    """
    if count_devices() == 1 or not jax.sharding.get_abstract_mesh().empty:
        return None
    # jax.make_mesh rejects devices with different values of slice_index, as on two hosts.
    return Mesh(np.array(jax.devices(get_platform())), ("series",), axis_types=(AxisType.Auto,))


def _count_members(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _round_up(value: Any, multiple: int) -> Any:
    return multiple * -(-value // multiple)


def round_up_length(length: int, significant_bits: int) -> int:
    """Round ``length`` up to ``significant_bits`` bits, so that similar lengths compile once."""
    multiple = 1 << max(0, length.bit_length() - significant_bits)
    return max(_MIN_ROUNDED_LENGTH, _round_up(length, multiple))


def pad_row_indices(
    row_indices: Int[np.ndarray, " rows"], padded_length: int
) -> tuple[Int[np.ndarray, " padded_length"], Float[np.ndarray, " padded_length"]]:
    """Repeat the last of ``row_indices`` up to ``padded_length``.

    Returns:
        The padded indices, and an array that is NaN at the padding and 0 elsewhere. Adding that
        array to ``y`` marks the padding as missing.
    """
    nan_padding = np.zeros(padded_length)
    nan_padding[len(row_indices) :] = np.nan
    return pad_with_last_row(row_indices, padded_length), nan_padding


class Bucket(NamedTuple):
    """Series of similar length, padded to a common length by ``pad_row_indices``."""

    series_indices: Int[np.ndarray, " members"]
    """Index of each member among all the series."""
    row_indices: Int[np.ndarray, "members length"]
    """Row indices of each member, with the last one repeated as padding."""
    nan_padding: Float[np.ndarray, "members length"]
    """NaN at the padding, and 0 elsewhere."""


def make_buckets(groups: Sequence[Int[np.ndarray, " rows"]], is_dense: bool) -> tuple[Bucket, ...]:
    """Partition series into buckets. ``groups`` has a nonempty array of row indices per series."""
    row_counts = np.array([len(row_indices) for row_indices in groups])
    lengths = _select_bucket_lengths(
        _round_up(row_counts, _LENGTH_MULTIPLE), cost_exponent=3 if is_dense else 1
    )
    bucket_indices = np.searchsorted(lengths, row_counts)

    def make_bucket(bucket_index: int, length: int) -> Bucket:
        series_indices = np.flatnonzero(bucket_indices == bucket_index)
        padded_series = [
            pad_row_indices(groups[index], length) for index in series_indices.tolist()
        ]
        return Bucket(series_indices, *map(np.array, zip(*padded_series, strict=True)))

    return tuple(make_bucket(index, length) for index, length in enumerate(lengths))


def _select_bucket_lengths(series_lengths: np.ndarray, cost_exponent: int) -> list[int]:
    """Minimize the total cost by dynamic programming, adding buckets while each saves enough.

    A series in a bucket of length ``n`` costs ``n ** cost_exponent``.
    """
    distinct = np.unique(series_lengths)
    indices = np.linspace(len(distinct) - 1, 0, min(len(distinct), _MAX_CANDIDATE_LENGTHS))
    candidates = np.unique(distinct[indices.astype(int)])
    cumulative_counts = np.searchsorted(np.sort(series_lengths), candidates, "right")
    cost_per_series = candidates.astype(float) ** cost_exponent
    # Entry (i, j) is for a bucket of length j that holds the series longer than length i.
    member_counts = cumulative_counts - cumulative_counts[:, None]
    bucket_costs = np.where(member_counts > 0, member_counts * cost_per_series, np.inf)
    # Entry j is the minimum cost, and its bucket lengths, for the series up to length j.
    min_costs = cumulative_counts * cost_per_series
    best_lengths = [[int(length)] for length in candidates]
    for _ in range(_MAX_BUCKETS - 1):
        total_costs = min_costs[:, None] + bucket_costs
        saved_cost = min_costs[-1] - total_costs[:, -1].min()
        if saved_cost < max(_MIN_SAVED_FRACTION * min_costs[-1], _MIN_SAVED_ROWS):
            break
        best_lengths = [
            [*best_lengths[previous], int(length)]
            for previous, length in zip(total_costs.argmin(axis=0), candidates, strict=True)
        ]
        min_costs = total_costs.min(axis=0)
    return best_lengths[-1]


def concatenate_in_series_order(
    series_indices: Sequence[Int[np.ndarray | Array, " members"]], results: Sequence[PyTree]
) -> PyTree[Array, "series ..."]:
    """Concatenate the ``results`` of each bucket, ordered by the buckets' ``series_indices``."""
    indices = jnp.concatenate(series_indices)

    def concatenate_leaves(*leaves: Array) -> Array:
        values = jnp.concatenate(leaves)
        return jnp.zeros_like(values).at[indices].set(values, unique_indices=True)

    return jax.tree.map(concatenate_leaves, *results)


def compute_flat_row_indices(buckets: Sequence[Bucket]) -> Int[np.ndarray, " rows"]:
    """Return the index of each original row in the flattened concatenation of ``buckets``."""
    row_indices = np.concatenate([bucket.row_indices.ravel() for bucket in buckets])
    nan_padding = np.concatenate([bucket.nan_padding.ravel() for bucket in buckets])
    unpadded_indices = np.flatnonzero(nan_padding == 0)
    flat_row_indices = np.empty_like(unpadded_indices)
    flat_row_indices[row_indices[unpadded_indices]] = unpadded_indices
    return flat_row_indices


def concatenate_in_row_order(
    flat_row_indices: Int[np.ndarray, " rows"],
    results: Sequence[PyTree[Array, "members length ..."]],
) -> PyTree[Array, "rows ..."]:
    """Concatenate the per-row ``results`` of each bucket in the original order, without padding."""

    def concatenate_leaves(*leaves: Array) -> Array:
        return jnp.concatenate([x.reshape(-1, *x.shape[2:]) for x in leaves])[flat_row_indices]

    return jax.tree.map(concatenate_leaves, *results)
