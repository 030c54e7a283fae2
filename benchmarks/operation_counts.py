"""The operations per point of a Matérn gradient, against the peak rate of one core."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import CASES, make_data
from ssgp_bayes import matern_kernel
from ssgp_bayes.data.resources import count_cores
from ssgp_bayes.kalman.steps import forward_step
from ssgp_bayes.kalman.tangents import apply_jvp
from ssgp_bayes.kernels.base import to_numeric_kernel
from ssgp_bayes.solvers.filter_model import build_filter_inputs
from ssgp_bayes.solvers.problem import Problem, Rows

HEADER = [
    "Kernel",
    "Operations for `A`, `Q`",
    "In the recurrence",
    "ns per point",
    "Fraction of the peak",
]

_POINT_COUNT, _MATRIX_SIZE = 100_000, 2_000


def measure_peak_flops() -> float:
    """Return the operations per second and core of a large matrix product."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE))
    return (
        2 * _MATRIX_SIZE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1)) / count_cores()
    )


def iter_rows(peak_flops: float) -> Iterator[list[str]]:
    for name, nu in [("Matérn-1/2", 0.5), ("Matérn-3/2", 1.5), ("Matérn-5/2", 2.5)]:
        gradient = jax.jit(jax.value_and_grad(CASES[name].models["ssgp_bayes"]))
        call = partial(
            gradient, *jax.device_put((np.array(CASES[name].theta), *make_data(_POINT_COUNT)))
        )
        seconds = min(timeit.repeat(lambda f=call: jax.block_until_ready(f()), number=1, repeat=50))
        counts = _count_step_operations(nu)
        fraction = sum(counts) * _POINT_COUNT / seconds / peak_flops
        yield [name, *map(str, counts), f"{1e9 * seconds / _POINT_COUNT:.0f}", f"{fraction:.0%}"]


def _count_step_operations(nu: float) -> tuple[int, int]:
    """Count the operations with two tangents: one for the rate, and one for both variances."""
    zero, t = jnp.zeros(()), jnp.arange(2.0)
    problem = Problem(to_numeric_kernel(matern_kernel(nu=nu)), zero, Rows(t, zero, zero))
    model, rows = build_filter_inputs(problem, t, marginalize_static_states=True)
    leaves, structure = jax.tree.flatten(model)
    variances = model.get_variance_leaves(rows)
    perturbed_leaves = [variances, [model.state_space.processes[0].rate]]
    bundle = [
        model,
        *(
            structure.unflatten([x if any(x is y for y in each) else None for x in leaves])
            for each in perturbed_leaves
        ),
    ]

    def build_steps(bundle: Any, row: Any) -> Any:
        return apply_jvp(lambda x: x.build_step(row), bundle)

    row, state = jax.tree.map(lambda x: x[1], rows), [model.build_initial_state()] * len(bundle)
    return _count_operations(build_steps, bundle, row), _count_operations(
        partial(apply_jvp, forward_step), state, build_steps(bundle, row)
    )


def _count_operations(function: Any, *arguments: Any) -> int:
    """Count operations without fusion, which duplicates arithmetic that LLVM later merges."""
    program = jax.jit(function).lower(*arguments).compile({"xla_disable_hlo_passes": "fusion"})
    return int(program.cost_analysis()["flops"])
