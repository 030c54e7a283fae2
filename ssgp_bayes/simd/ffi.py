"""Register a generated loop as a custom call, which XLA runs without Python.

The handler reads the structures of ``xla/ffi/api/c_api.h``, whose binary layout is stable. Each
offset below counts 64-bit words.
"""

import ctypes
import hashlib
import threading
from typing import Any

import jax

from ssgp_bayes.simd.machine_code import create_engine

_API_MINOR_VERSION, _METADATA_EXTENSION = 6, 1
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 1, 9, 14
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION, _METADATA_TRAITS, _METADATA_STATE_TYPE = 3, 4, 5
_BUFFER_DATA, _BUFFER_DIMENSIONS = 3, 5

# XLA cannot unregister a handler, so each engine must stay alive.
_engines: dict[str, Any] = {}
_registration_lock = threading.Lock()


def register_function(
    source: str,
    function: str,
    measured_arguments: tuple[int, ...],
    argument_count: int,
    result_count: int,
) -> str:
    """Compile and register ``source``, and return the target name for ``jax.ffi.ffi_call``.

    ``source`` defines ``function(*lengths, *arguments, *results)``, where ``lengths`` are those of
    the arguments at the indices ``measured_arguments``. The name is a digest of ``source``, so
    that it is valid in JAX's persistent cache.
    """
    source += _generate_handler_source(function, measured_arguments, argument_count, result_count)
    name = f"ssgp_bayes_loop_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    with _registration_lock:
        if name not in _engines:
            engine = create_engine(source)
            handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handle_call"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _engines[name] = engine
    return name


def _generate_handler_source(
    function: str, measured_arguments: tuple[int, ...], argument_count: int, result_count: int
) -> str:
    """Return ``handle_call(frame)``, which reports the API version or calls ``function``."""
    lines = ["", "define ptr @handle_call(ptr %frame) {"]

    def emit(instruction: str) -> str:
        lines.append(f"%v{len(lines)} = {instruction}")
        return f"%v{len(lines) - 1}"

    def locate_field(pointer: str, offset: int) -> str:
        return emit(f"getelementptr i64, ptr {pointer}, i64 {offset}")

    def load_field(pointer: str, offset: int, kind: str = "ptr") -> str:
        return emit(f"load {kind}, ptr {locate_field(pointer, offset)}")

    extension = load_field("%frame", _FRAME_EXTENSION)
    has_extension = emit(f"icmp ne ptr {extension}, null")
    lines += [f"br i1 {has_extension}, label %extension, label %call", "extension:"]
    extension_type = load_field(extension, _EXTENSION_TYPE, "i32")
    is_query = emit(f"icmp eq i32 {extension_type}, {_METADATA_EXTENSION}")
    lines += [f"br i1 {is_query}, label %query, label %call", "query:"]
    metadata = load_field(extension, _EXTENSION_METADATA)
    for offset, value in (
        (_METADATA_VERSION, f"<2 x i32> <i32 0, i32 {_API_MINOR_VERSION}>"),
        (_METADATA_TRAITS, "i32 0"),
        (_METADATA_STATE_TYPE, "i64 0"),
    ):
        lines.append(f"store {value}, ptr {locate_field(metadata, offset)}")
    lines += ["ret ptr null", "call:"]
    buffers = []
    for offset, count in ((_FRAME_ARGUMENTS, argument_count), (_FRAME_RESULTS, result_count)):
        buffer_array = load_field("%frame", offset)
        buffers += [load_field(buffer_array, index) for index in range(count)]
    shapes = [load_field(buffers[index], _BUFFER_DIMENSIONS) for index in measured_arguments]
    arguments = [f"i64 {load_field(shape, 0, 'i64')}" for shape in shapes]
    arguments += [f"ptr {load_field(buffer, _BUFFER_DATA)}" for buffer in buffers]
    return "\n".join(
        [*lines, f"call void @{function}({', '.join(arguments)})", "ret ptr null", "}"]
    )
