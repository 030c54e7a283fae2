"""On a CPU, the sequential filter's loop over rows compiles to one fused call."""

import contextlib
import re

import jax
import numpy as np
import pytest

import ssgp_bayes as sb
from ssgp_bayes.kalman import backends

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The attribute is CPU-only.")

ROW_COUNT = 5_000
FUSION_ATTRIBUTE = 'xla_cpu_small_call="true"'
# XLA fuses some loops automatically, which would hide an attribute that no longer has an effect.
ATTRIBUTE_ONLY = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
# One covariance kernel for each fusion scope of a scalar model.
KERNELS = {
    "block": lambda scale: sb.matern32_kernel(1.0, scale) + sb.matern32_kernel(0.5, 3.0),
    "loop": lambda scale: sb.matern12_kernel(1.0, scale) * sb.periodic_kernel(order=6),
}


def compile_to_text(function, *arguments, options=None):
    return jax.jit(function).lower(*arguments).compile(options).as_text()


def compile_gradient(kernel, options):
    t = np.arange(float(ROW_COUNT))

    def log_prob(scale, y):
        return sb.GaussianProcess(kernel(scale), t, 0.3, solver="kalman").log_prob(y)

    return compile_to_text(jax.grad(log_prob), 2.0, t, options=options)


def count_dispatched_iterations(hlo):
    """Return the largest total iteration count of any loop outside a fused call."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", hlo, re.MULTILINE))

    def count_iterations(computation):
        max_count = 1
        pattern = r" (while|call|conditional)\((.*)"
        for operation, operands in re.findall(pattern, bodies[computation]):
            if operation != "call" or FUSION_ATTRIBUTE not in operands:
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', operands)
                inner = max(
                    count_iterations(x) for x in re.findall(r"%([\w.-]+)", operands) if x in bodies
                )
                max_count = max(max_count, inner * (int(count[1]) if count else 1))
        return max_count

    return count_iterations(re.search(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[1])


def test_xla_sets_the_same_attribute_on_automatically_fused_loops():
    """An attribute that XLA no longer recognizes would still appear in the compiled code."""
    assert FUSION_ATTRIBUTE in compile_to_text(
        lambda x: jax.lax.fori_loop(0, ROW_COUNT, lambda _, x: x * x, x), 1.0
    )


@pytest.mark.parametrize(
    "options", [None, ATTRIBUTE_ONLY], ids=["default passes", "attribute only"]
)
@pytest.mark.parametrize("scope", KERNELS)
def test_runtime_dispatches_blocks_and_not_rows(scope, options):
    assert count_dispatched_iterations(compile_gradient(KERNELS[scope], options)) < ROW_COUNT / 50


@pytest.mark.thorough
@pytest.mark.parametrize("scope", KERNELS)
def test_runtime_dispatches_rows_without_the_attribute(scope, monkeypatch, request):
    monkeypatch.setattr(backends, "set_xla_metadata", lambda **_: contextlib.nullcontext())
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    assert (
        count_dispatched_iterations(compile_gradient(KERNELS[scope], ATTRIBUTE_ONLY)) >= ROW_COUNT
    )
