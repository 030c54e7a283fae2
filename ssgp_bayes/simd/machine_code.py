"""Compile LLVM IR for the host's processor."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from ssgp_bayes.simd.float_control import get_control_source

_MAX_CACHED_LOOPS = 32
_MAX_SMALL_CARRY_SIZE, _MAX_WIDTH = 24, 16


class MachineCode:
    """The functions ``tabulate`` and ``run`` of a ``codegen.LoopSource``, which release the GIL."""

    def __init__(self, source: str) -> None:
        self._engine = create_engine(source + get_control_source(platform.machine()))
        integer, pointer = ctypes.c_int64, ctypes.c_void_p
        self.tabulate = self._load_function("tabulate", None, integer, *[pointer] * 3)
        self.run = self._load_function("run", None, integer, integer, *[pointer] * 7)
        self._flush_subnormals = self._load_function("flush_subnormals", integer)
        self._restore_control = self._load_function("restore_control", None, integer)

    @contextmanager
    def flush_subnormals(self) -> Iterator[None]:
        """Make this thread flush subnormal numbers to zero, as XLA's CPU backend does."""
        control = self._flush_subnormals()
        try:
            yield
        finally:
            self._restore_control(control)

    def _load_function(self, name: str, *signature: Any) -> Callable[..., Any]:
        return ctypes.CFUNCTYPE(*signature)(self._engine.get_function_address(name))


@lru_cache(maxsize=_MAX_CACHED_LOOPS)
def compile_async(source: str) -> Future[MachineCode]:
    """Start compiling ``source``, so that LLVM runs while XLA compiles the calling program."""
    return _get_compilation_pool().submit(MachineCode, source)


def create_engine(source: str) -> Any:
    """Compile the IR ``source`` for the host, and return the engine that owns the code."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Only the code generator runs: the graph is already simplified, and is already vectorized.
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    module = binding.parse_assembly(source, binding.create_context())
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def choose_width(carry_size: int, max_register_count: int) -> int:
    """Return the number of lanes for a loop whose carry has ``carry_size`` entries."""
    # In a small body, the work on further registers overlaps the latency of the first.
    register_count = max_register_count if carry_size <= _MAX_SMALL_CARRY_SIZE else 1
    return min(register_count * _get_register_width(), _MAX_WIDTH)


@cache
def _get_register_width() -> int:
    """Return the number of float64 lanes in the host's widest vector register."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    # SSE2 and Arm's NEON both have 128 bits.
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


@cache
def _get_compilation_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1, thread_name_prefix="ssgp_bayes-llvm")
